"""Losses on tensors alone."""
