"""Turn timings into spreads, and into speed-ups with 95% intervals.

A speed is sum(w) / sum(s), over cells that each did some work w in s seconds. There is a cell for each repeat and
prompt. To first order, the influence of a cell on the speed's logarithm is

    e = w / sum(w) - s / sum(s)

For the ratio of two speeds, e is the difference of the two models' influences. The comparison is thus paired: a long
prompt, or a repeat during which the machine was busy, cancels if it slows both models alike.

Two kinds of noise remain. The machine's speed drifts between one load and the next, and other prompts would give
another ratio. Summing e over each of m repeats, or over each of m groups of prompts, gives a margin for that kind:

    t(m - 1) * sqrt(m / (m - 1) * sum(e^2))

The two margins are added in quadrature, which errs on the wide side. Prompts that are answered at once slow each
other, so they form one group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.significance import standard_error
from cachepipe.core.student_t import t_quantile
from cachepipe.results.comparing import Speedup, Spread, Verdict
from cachepipe.timing.timer import Measurement

Cells = NDArray[np.float64]  # [repeats, prompts]


@dataclass(frozen=True)
class Speed:
    """Work per second, in cells."""

    work: Cells
    seconds: Cells

    @classmethod
    def of_replies(cls, repeats: Sequence[Measurement]) -> "Speed":
        """Return the inverse of the mean latency."""
        latencies = np.array([each.latencies for each in repeats])
        return cls(np.ones_like(latencies), latencies)

    @classmethod
    def of_tokens(cls, repeats: Sequence[Measurement]) -> "Speed":
        """Return the tokens per second. A repeat's seconds are divided among its replies by their latencies."""
        tokens = np.array([[len(reply) for reply in each.replies] for each in repeats], np.float64)
        return cls(
            tokens, np.array([np.multiply(each.latencies, each.seconds / sum(each.latencies)) for each in repeats])
        )

    @property
    def value(self) -> float:
        return float(self.work.sum() / self.seconds.sum())

    @property
    def influences(self) -> Cells:
        return self.work / float(self.work.sum()) - self.seconds / float(self.seconds.sum())


def spread(repeats: Sequence[Sequence[float]]) -> Spread:
    p10, median, p90 = np.quantile(seconds := np.array(repeats), [0.1, 0.5, 0.9]).tolist()
    return Spread(mean=float(seconds.mean()), p10=p10, median=median, p90=p90)


def speedup(speed: Speed, baseline: Speed, concurrency: int) -> Speedup:
    """Return how many times higher a speed is than the baseline's, and whether the difference is only noise."""
    ratio, influences = speed.value / baseline.value, speed.influences - baseline.influences
    repeats, prompts = influences.shape
    if repeats == 1:
        return Speedup(ratio=ratio, low=None, high=None, verdict="unknown")
    by_group = np.add.reduceat(influences.sum(0), np.arange(0, prompts, concurrency))
    factor = math.exp(math.hypot(_margin(influences.sum(1)), _margin(by_group)))
    low, high = ratio / factor, ratio * factor
    verdict: Verdict = "faster" if low > 1 else "slower" if high < 1 else "noise"
    return Speedup(ratio=ratio, low=low, high=high, verdict=verdict)


def _margin(influences: NDArray[np.float64]) -> float:
    error = standard_error(influences)
    assert error is not None  # there are at least two repeats, and two groups of prompts
    return t_quantile(len(influences) - 1) * error
