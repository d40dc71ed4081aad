"""A student's evaluation metrics, computed from sums over tokens, and which of them a cache can give exactly."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

from cachepipe.core.divergences import DIVERGENCES, OWN_SAMPLE

log = logging.getLogger(__name__)
_AGAINST_TEACHER = (*DIVERGENCES, "top1_agreement")
PERPLEXITIES = {"perplexity": "cross_entropy", "teacher_perplexity": "teacher_cross_entropy"}
# What an evaluation adds up over loss tokens. `distill_tokens` counts those that have a teacher's target, and
# `others_tokens` those with sparse targets that the student did not sample itself. `unseen_mass` is explained in
# `losses/sampled.py`.
SUMS = (
    *_AGAINST_TEACHER,
    "cross_entropy",
    "teacher_cross_entropy",
    "accuracy",
    "loss",
    "distill_tokens",
    "others_tokens",
    "unseen_mass",
    "loss_tokens",
)


def means(sums: Mapping[str, float]) -> dict[str, float | None]:
    """Return each metric's mean per token, or None if the targets cannot give that metric."""
    tokens, distill_tokens = sums["loss_tokens"], sums["distill_tokens"]
    # The teacher's metrics are compared with the student's, so they must cover the same tokens.
    has_teachers = distill_tokens == tokens and not math.isnan(sums["teacher_cross_entropy"])
    return {
        **{name: sums[name] / distill_tokens if distill_tokens else None for name in _AGAINST_TEACHER},
        "cross_entropy": sums["cross_entropy"] / tokens,
        "perplexity": _perplexity(sums["cross_entropy"] / tokens),
        "teacher_cross_entropy": sums["teacher_cross_entropy"] / tokens if has_teachers else None,
        "teacher_perplexity": _perplexity(sums["teacher_cross_entropy"] / tokens) if has_teachers else None,
        "accuracy": sums["accuracy"] / tokens,
    }


def kinds_for_student(target_kinds: Collection[str], sums: Mapping[str, float]) -> list[str]:
    """Return the kinds of targets as they count for a student, given the `SUMS` of its evaluation."""
    is_own = not (sums["others_tokens"] or has_moved_too_far(sums["unseen_mass"], sums["loss_tokens"]))
    return [OWN_SAMPLE if kind == "sample" and is_own else kind for kind in target_kinds]


def has_moved_too_far(unseen_mass: float, tokens: float) -> bool:
    """Return whether the summed `unseen_mass` exceeds 1% per token, plus three standard errors of a fresh policy."""
    return unseen_mass > 0.01 * tokens + 3 * 0.5 * math.sqrt(tokens)


def warn_of_moved_student(consequence: str) -> None:
    log.warning(
        "The student has moved too far from the one that sampled the cache's replies, so %s. Sample again with the "
        "current student, train with a lower --lr, or cache with --exact.",
        consequence,
    )


def approximation(target_kinds: Collection[str]) -> dict[str, Any]:
    """Return the `approximate` and `retokenized` fields of `Metrics`, for targets of these kinds.

    A divergence that the targets cannot estimate without bias is a lower bound. With retokenized targets, every metric
    against the teacher is approximate.
    """
    kinds = set(target_kinds) - {"none"}
    if "projected" in kinds:
        return {"approximate": list(_AGAINST_TEACHER), "retokenized": True}
    return {"approximate": [name for name, each in DIVERGENCES.items() if not kinds.issubset(each.unbiased_on)]}


def withheld(target_kinds: Collection[str]) -> list[str]:
    """Name the divergences that are not reported, since sampled targets of these kinds greatly underestimate them."""
    sampled = {"bare sample" if kind == "projected" else kind for kind in target_kinds} & {"sample", "bare sample"}
    return [name for name, each in DIVERGENCES.items() if not sampled.issubset(each.unbiased_on)]


def _perplexity(cross_entropy: float) -> float:
    return math.inf if cross_entropy > 700 else math.exp(cross_entropy)
