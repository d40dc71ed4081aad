"""`cachepipe prune`: cut a student from a larger model, guided by a cache alone.

prune.py     the command, and its output folder
sizes.py     checks the requested sizes against the model
runner.py    reads excerpts from the cache, and measures a model's loss on them
depth.py     chooses the blocks to keep
gates.py     chooses the neurons, heads and channels to keep
experts.py   chooses the experts to keep, and corrects the routers
refit.py     refits the output projections by least squares
"""
