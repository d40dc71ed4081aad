"""Other tools' teacher outputs, turned into ordinary caches."""
