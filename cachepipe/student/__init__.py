"""Stage two: students learn from a cache."""
