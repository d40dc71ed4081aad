"""The table of divergences, from which the recipe's schema, the flags, the loss and the metrics are derived.

To add a divergence, write its function and add it to `DIVERGENCES`. Also add a branch to `kernels/losses.py`:
evaluation measures every divergence, so one without a kernel would force it onto the slower torch path.

Below, p is the teacher's distribution and q the student's. Each function returns two tensors [N, C] over C outcomes:
each outcome's part of the divergence D, and t = dD/d(log q). Since q is a softmax, the gradient on the logits is t - q
* sum(t). Any multiple of q in t cancels in this gradient, so it is omitted.

A sample from p gives an unbiased estimate of sum(p * f(r)), where r = q / p, with low variance if f grows slowly. A
divergence of that form also has a `per_weight` function, which takes log r and returns f and t / p. Reverse KL has no
such function, because its f = r log r grows too fast. Its estimate needs a token that the student sampled too.

This module imports no torch, so that `--help` can read the table.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Distribution(NamedTuple):
    """Probabilities [N, C] and their logarithms, which are finite even where a probability is 0."""

    probs: Tensor
    logprobs: Tensor


def forward_kl(teacher: Distribution, student: Distribution, beta: float) -> tuple[Tensor, Tensor]:
    """KL(p, q) = sum(p * log(p / q)), with t = -p."""
    return (teacher.logprobs - student.logprobs).mul_(teacher.probs), -teacher.probs


def reverse_kl(teacher: Distribution, student: Distribution, beta: float) -> tuple[Tensor, Tensor]:
    """KL(q, p) = sum(q * log(q / p)), with t = q * log(q / p)."""
    logprob_grads = (student.logprobs - teacher.logprobs).mul_(student.probs)
    return logprob_grads, logprob_grads


def jsd(teacher: Distribution, student: Distribution, beta: float) -> tuple[Tensor, Tensor]:
    """beta * KL(p, m) + (1 - beta) * KL(q, m) for m = beta * p + (1 - beta) * q, with t = (1 - beta) * q * log(q / m).

    This is the generalised Jensen-Shannon divergence that GKD uses (Agarwal et al. 2024, arXiv:2306.13649).
    """
    mixture_logprobs = (teacher.logprobs + math.log(beta)).logaddexp(student.logprobs + math.log1p(-beta))
    logprob_grads = (student.logprobs - mixture_logprobs).mul_(student.probs).mul_(1 - beta)
    return (teacher.logprobs - mixture_logprobs).mul_(teacher.probs).mul_(beta).add_(logprob_grads), logprob_grads


def jsd_per_weight(log_ratios: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """f = H(beta) - beta * (log(1 + s) + s * log(1 + 1 / s)), for s = r (1 - beta) / beta and the binary entropy H."""
    entropy = -beta * math.log(beta) - (1 - beta) * math.log1p(-beta)
    log_s = log_ratios + math.log((1 - beta) / beta)
    s = log_s.clamp(-60, 60).exp()
    logprob_grads = -beta * s * s.reciprocal().log1p()
    return entropy - beta * log_s.logaddexp(log_s.new_zeros(())) + logprob_grads, logprob_grads


def tvd(teacher: Distribution, student: Distribution, beta: float) -> tuple[Tensor, Tensor]:
    """Total variation, sum(max(p - q, 0)), with t = -q where q < p.

    It is one minus the chance that speculative sampling accepts the student's token (Leviathan et al. 2023,
    arXiv:2211.17192).
    """
    return (teacher.probs - student.probs).clamp_(min=0), -student.probs * (student.probs < teacher.probs)


def tvd_per_weight(log_ratios: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """f = 1 - min(r, 1)."""
    ratios = log_ratios.clamp(max=0).exp()
    return 1 - ratios, -ratios * (log_ratios < 0)


def skew_kl(teacher: Distribution, student: Distribution, beta: float) -> tuple[Tensor, Tensor]:
    """KL(p, m) for m = beta * p + (1 - beta) * q, with t = -(1 - beta) * p * q / m.

    This is the skew KL of DistiLLM (Ko et al. 2024, arXiv:2402.03898).
    """
    parts, logprob_grads = skew_kl_per_weight(student.logprobs - teacher.logprobs, beta)
    return parts.mul_(teacher.probs), logprob_grads.mul_(teacher.probs)


def skew_kl_per_weight(log_ratios: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """f = -log(beta + (1 - beta) * r)."""
    log_s = log_ratios + math.log((1 - beta) / beta)
    return -math.log(beta) - log_s.logaddexp(log_s.new_zeros(())), -log_s.sigmoid()


@dataclass(frozen=True)
class Divergence:
    """One row of the table: a divergence's functions, and the targets from which it can be estimated."""

    label: str  # its name in reports
    function: Callable[[Distribution, Distribution, float], tuple[Tensor, Tensor]]
    # The values of `TargetsRecord.content`, and `OWN_SAMPLE`, for which the estimate is unbiased. With other content,
    # the tail is treated as one outcome, which gives a lower bound.
    unbiased_on: tuple[str, ...]
    per_weight: Callable[[Tensor, float], tuple[Tensor, Tensor]] | None = None


OWN_SAMPLE = "own sample"  # targets of the content "sample", for replies that the student itself sampled
_WITH_PROBABILITIES = ("exact", OWN_SAMPLE, "sample")
DIVERGENCES = {
    "forward_kl": Divergence("forward KL", forward_kl, unbiased_on=(*_WITH_PROBABILITIES, "bare sample")),
    "reverse_kl": Divergence("reverse KL", reverse_kl, unbiased_on=("exact", OWN_SAMPLE)),
    "jsd": Divergence("JSD", jsd, unbiased_on=_WITH_PROBABILITIES, per_weight=jsd_per_weight),
    "tvd": Divergence("total variation", tvd, unbiased_on=_WITH_PROBABILITIES, per_weight=tvd_per_weight),
    "skew_kl": Divergence("skew KL", skew_kl, unbiased_on=_WITH_PROBABILITIES, per_weight=skew_kl_per_weight),
}

if TYPE_CHECKING:
    DivergenceName = str
else:
    DivergenceName = Literal[*DIVERGENCES]
