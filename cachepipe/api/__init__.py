"""The commands as Python functions. `cli/` calls these, and only formats what they return."""
