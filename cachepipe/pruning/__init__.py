"""`cachepipe prune`: cut a student from a larger model, guided by a cache alone. It starts at `run.prune_model`."""
