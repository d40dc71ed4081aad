"""EAGLE 3 (Li et al. 2025, arXiv:2503.01840), with the two further norms of EAGLE 3.1."""
