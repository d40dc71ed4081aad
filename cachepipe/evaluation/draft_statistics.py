"""Turn drafts' per-document counts into metrics with standard errors. Each is a ratio of sums, as in `statistics.py`.

An accepted length is the tokens that the rounds yield over the number of rounds. `speedup` is the tokens per pass at
the draft's best number of speculative tokens, times a constant from the cost model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.significance import standard_error
from cachepipe.core.student_t import t_quantile
from cachepipe.evaluation.statistics import Breakdown, GroupBy, by_cluster, groups_of, worst_groups
from cachepipe.results.drafts import Payoff
from cachepipe.results.models import MetricsWithErrors
from cachepipe.student.clusters import Clusters

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class DraftCounts:
    """What a greedy engine would do with one draft on each document."""

    loss_tokens: Numbers  # [documents]
    greedy_tokens: Numbers  # [documents]: the loss tokens that are the teacher's best
    produced: (
        Numbers  # [documents]: the loss tokens that follow another one, each of which takes a pass without a draft
    )
    rounds: Numbers  # [documents, depth]: with 1, 2 and more speculative tokens
    yielded: Numbers  # [documents, depth]: the accepted tokens, and the teacher's own in each round
    payoff: Payoff | None = None

    def __getitem__(self, documents: NDArray[np.intp]) -> Self:
        arrays: dict[str, Any] = {name: each[documents] for name, each in vars(self).items() if name != "payoff"}
        return replace(self, **arrays)

    def lengths(self) -> dict[int, float]:
        """Return the tokens per pass for each number of speculative tokens."""
        return dict(enumerate((self.produced.sum() / self.rounds.sum(0)).tolist(), 1))

    def ratios(self) -> dict[str, tuple[Numbers, Numbers]]:
        """Return each metric's numerator and denominator, by document."""
        lengths = list(zip(self.yielded.T, self.rounds.T, strict=True))
        ratios = {"accepted_length": lengths[-1]}
        ratios |= {f"accepted_length_{tokens}": each for tokens, each in enumerate(lengths, 1)}
        if self.payoff:
            best = self.payoff.by_tokens[self.payoff.best_tokens - 1]
            ratios["speedup"] = self.produced * (best.speedup / best.tokens_per_pass), self.rounds[:, best.tokens - 1]
        return ratios | {"greedy_share": (self.greedy_tokens, self.loss_tokens)}


class _Estimate(NamedTuple):
    value: float
    influence: Numbers  # [clusters]

    def minus(self, other: "_Estimate") -> "_Estimate":
        return _Estimate(self.value - other.value, self.influence - other.influence)


def drafts_side_by_side(drafts: Sequence[DraftCounts], clusters: Clusters) -> list[MetricsWithErrors]:
    """Return each draft's metrics on the same documents. All but the first have their `difference` from the first."""
    first, *others = (_estimates(each, clusters) for each in drafts)
    sizes = {
        "loss_tokens": round(drafts[0].loss_tokens.sum()),
        "documents": len(clusters),
        "clusters": len(np.unique(clusters)),
    }
    results = [_with_errors(first, **sizes)]
    for own in others:
        changes = {name: own[name].minus(first[name]) for name in own if name in first and name != "greedy_share"}
        results.append(_with_errors(own, **sizes, difference=_with_errors(changes)))
    return results


def winner(drafts: Sequence[DraftCounts], clusters: Clusters) -> int | None:
    """Return the draft whose speed-up is clearly above each other's, by paired t-tests at the 5% level, if any is."""
    if not all(each.payoff for each in drafts):
        return None
    speedups = [_estimates(each, clusters)["speedup"] for each in drafts]
    best = int(np.argmax([each.value for each in speedups]))
    for lead in (speedups[best].minus(each) for number, each in enumerate(speedups) if number != best):
        error = standard_error(lead.influence)
        if error is None or lead.value <= t_quantile(len(lead.influence) - 1) * error:
            return None
    return best


def draft_breakdown(
    drafts: Sequence[DraftCounts],
    clusters: Clusters,
    sources: Sequence[str],
    by: GroupBy,
    metric: str,
    max_groups: int | None,
) -> Breakdown:
    """Measure the drafts per source or per document, from the lowest `metric` that any of them has on a group."""
    names, group_of = groups_of(sources, by)
    values = [np.divide(*(np.bincount(group_of, sums) for sums in each.ratios()[metric])) for each in drafts]

    def measure(rows: NDArray[np.intp]) -> list[MetricsWithErrors]:
        return drafts_side_by_side([each[rows] for each in drafts], clusters[rows])

    return Breakdown(by, len(names), worst_groups(names, group_of, -np.min(values, axis=0), max_groups, measure))


def _estimates(counts: DraftCounts, clusters: Clusters) -> dict[str, _Estimate]:
    estimates = {}
    for name, ratio in counts.ratios().items():
        above, below = by_cluster(np.stack(ratio, 1), clusters).T
        value = float(above.sum() / below.sum())
        estimates[name] = _Estimate(value, (above - value * below) / below.sum())
    return estimates


def _with_errors(estimates: Mapping[str, _Estimate], **fields: Any) -> MetricsWithErrors:
    values = {name: each.value for name, each in estimates.items()}
    errors = {name: standard_error(each.influence) for name, each in estimates.items()}
    return MetricsWithErrors(**values | fields, standard_errors=errors)
