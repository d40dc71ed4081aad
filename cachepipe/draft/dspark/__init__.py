"""DSpark (arXiv:2607.05147): DFlash, with heads that see the token before each guess."""
