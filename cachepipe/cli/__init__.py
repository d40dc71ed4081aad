"""Thin commands, with their heavy imports inside. Only this package prints results or exits."""
