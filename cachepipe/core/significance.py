"""Decide whether a paired difference is more than noise, at the two-sided 5% level."""

import math

import numpy as np
from numpy.typing import NDArray


def passes_sign_test(wins: int, losses: int) -> bool:
    """Return whether a fair coin is unlikely to give such uneven counts. This is McNemar's exact test."""
    total = wins + losses
    scale = math.lgamma(total + 1) - total * math.log(2)
    counts = range(min(wins, losses) + 1)
    return 2 * sum(math.exp(scale - math.lgamma(n + 1) - math.lgamma(total - n + 1)) for n in counts) < 0.05


def standard_error(influence: NDArray[np.float64]) -> float | None:
    """Return the standard error of an estimate, given each cluster's influence on it. One cluster gives None."""
    count = len(influence)
    if count < 2:
        return None
    return float(np.hypot.reduce(influence)) * math.sqrt(count / (count - 1))  # a perplexity's square may overflow
