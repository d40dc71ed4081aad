"""DFlash (arXiv:2602.06036), which guesses a block of tokens in one pass."""
