"""Stage one: the teacher writes a cache."""
