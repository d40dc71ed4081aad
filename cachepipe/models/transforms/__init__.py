"""Functions from a model to a model: layer surgery, width and expert pruning, fixes for engines, and LoRA."""
