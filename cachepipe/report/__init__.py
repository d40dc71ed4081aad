"""Showing a cache or a run to people."""
