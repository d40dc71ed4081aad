"""Turn per-document sums into metrics with standard errors: overall, per group, and as differences between students.

A metric is a ratio R = sum(y) / sum(n) over m clusters of documents, each with a summed loss y and n loss tokens. The
windows of one text are correlated, and so are the replies to one prompt. Each such set forms one cluster, and the
clusters are treated as independent. To first order, the influence of a cluster on R is

    e = (y - R n) / sum(n),    and the standard error is sqrt(m / (m - 1) * sum(e^2))

This is the standard error of the ratio estimator in cluster sampling. For a perplexity exp(R), e is multiplied by
exp(R). For the difference between two students on the same documents, e is the difference of their influences, so the
difficulty of each document cancels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.significance import standard_error
from cachepipe.results.models import Group, MetricsWithErrors
from cachepipe.student.clusters import Clusters
from cachepipe.student.metrics import PERPLEXITIES, SUMS, means
from cachepipe.training.run_folder.metrics import finite_or_none

DocumentSums = NDArray[np.float64]  # [documents, SUMS]
GroupBy = Literal["source", "document"]


@dataclass(frozen=True)
class Breakdown:
    """The groups of `eval --by`."""

    by: GroupBy
    group_count: int  # including the groups that are not listed
    groups: list[list[Group]]  # for each student, the same groups in the same order

    def fields(self, student: int) -> dict[str, Any]:
        """Return this student's part, as fields of an `EvalResult`."""
        return {"by": self.by, "group_count": self.group_count, "groups": self.groups[student]}


def column(sums: DocumentSums, name: str) -> NDArray[np.float64]:
    return sums[:, SUMS.index(name)]


def metrics_of(sums: DocumentSums, clusters: Clusters) -> MetricsWithErrors:
    """Return a student's metrics on these documents, with their standard errors."""
    values, merged = _means(sums), by_cluster(sums, clusters)
    errors = {
        name: None if mean is None else standard_error(_influence(merged, name, mean)) for name, mean in values.items()
    }
    tokens = round(column(sums, "loss_tokens").sum())
    return MetricsWithErrors(
        **values, loss_tokens=tokens, documents=len(sums), clusters=len(merged), standard_errors=errors
    )


def difference(sums: DocumentSums, baseline: DocumentSums, clusters: Clusters) -> MetricsWithErrors:
    """Return a student's metrics minus a baseline's on the same documents, with paired standard errors."""
    own, others = _means(sums), _means(baseline)
    sums, baseline = by_cluster(sums, clusters), by_cluster(baseline, clusters)
    values: dict[str, Any] = dict.fromkeys(name for name in own if not name.startswith("teacher_"))
    errors = dict(values)
    for name in values:
        if own[name] is not None and others[name] is not None:
            values[name] = own[name] - others[name]
            errors[name] = standard_error(_influence(sums, name, own[name]) - _influence(baseline, name, others[name]))
    return MetricsWithErrors(**values, standard_errors=errors)


def side_by_side(students: Sequence[DocumentSums], clusters: Clusters) -> list[MetricsWithErrors]:
    """Return each student's metrics on the same documents. All but the first have their `difference` from the first."""
    first, *others = students
    results = [metrics_of(first, clusters)]
    for sums in others:
        results.append(metrics_of(sums, clusters).model_copy(update={"difference": difference(sums, first, clusters)}))
    return results


def breakdown(
    students: Sequence[DocumentSums],
    clusters: Clusters,
    sources: Sequence[str],
    by: GroupBy,
    metric: str,
    max_groups: int | None,
) -> Breakdown:
    """Measure the students per source or per document. `sources` has each document's `Document.source`.

    Groups are ordered worst first, by the highest `metric` that any student has on the group.
    """
    names, group_of = groups_of(sources, by)
    totals = np.max([np.bincount(group_of, column(sums, metric)) for sums in students], axis=0)
    badness = np.nan_to_num(totals / np.bincount(group_of, column(students[0], "loss_tokens")), nan=np.inf)

    def measure(rows: NDArray[np.intp]) -> list[MetricsWithErrors]:
        return side_by_side([sums[rows] for sums in students], clusters[rows])

    return Breakdown(by, len(names), worst_groups(names, group_of, badness, max_groups, measure))


def groups_of(sources: Sequence[str], by: GroupBy) -> tuple[Sequence[str], NDArray[np.int64]]:
    """Return the groups' names, and the number of each document's group."""
    if by == "document":
        return sources, np.arange(len(sources))
    numbers: dict[str, int] = {}
    group_of = np.fromiter((numbers.setdefault(source_name(each), len(numbers)) for each in sources), np.int64)
    return list(numbers), group_of


def worst_groups(
    names: Sequence[str],
    group_of: NDArray[np.int64],
    badness: NDArray[np.float64],
    most: int | None,
    measure: Callable[[NDArray[np.intp]], list[MetricsWithErrors]],
) -> list[list[Group]]:
    """List each model's groups, the worst first. `measure` gives each model's metrics on some of the documents."""
    members, starts = group_of.argsort(kind="stable"), np.pad(np.bincount(group_of).cumsum(), (1, 0))
    by_group = [
        [Group(name=names[group], **own.to_dict()) for own in measure(members[starts[group] : starts[group + 1]])]
        for group in np.argsort(-badness, kind="stable")[:most]
    ]
    return [list(own) for own in zip(*by_group, strict=True)]


def source_name(document: str) -> str:
    """Return the file or data set that a `Document.source` names: chats.jsonl for chats.jsonl:12."""
    name, _, row = document.rpartition(":")
    return name if name and row.isdecimal() else document


def by_cluster(sums: DocumentSums, clusters: Clusters) -> DocumentSums:
    distinct, cluster_of = np.unique(clusters, return_inverse=True)
    merged = np.zeros((len(distinct), sums.shape[1]))
    np.add.at(merged, cluster_of, sums)
    return merged


def _means(sums: DocumentSums) -> dict[str, Any]:
    return finite_or_none(means(dict(zip(SUMS, sums.sum(0).tolist(), strict=True))))


def _influence(sums: DocumentSums, name: str, value: float) -> NDArray[np.float64]:
    """Return each cluster's influence e on the metric `name`, whose mean is `value`."""
    if name in PERPLEXITIES:
        return value * _influence(sums, PERPLEXITIES[name], math.log(value))
    tokens = column(sums, "loss_tokens")
    return (column(sums, name) - value * tokens) / float(tokens.sum())
