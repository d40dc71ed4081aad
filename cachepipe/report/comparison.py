"""Put what `eval` measured into tables and sentences, for both the terminal and its page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cachepipe.core.student_t import t_quantile
from cachepipe.results.wording import METRIC_LABELS, approximate_note, number_text

if TYPE_CHECKING:  # `--help` imports this module, and must not load pydantic
    from cachepipe.results.answers import Answers
    from cachepipe.results.models import Comparison, EvalResult, MetricsWithErrors

PAGE_GROUPS = 50
Lines = list[list[str]]  # a table, whose first line is its header


def students_of(result: EvalResult | Comparison) -> dict[str, EvalResult]:
    """Return each student's result, by the letter that stands for it in tables. A single student's letter is empty."""
    from cachepipe.results.models import EvalResult

    if isinstance(result, EvalResult):
        return {"": result}
    return {chr(ord("A") + n) if n < 26 else f"#{n + 1}": each for n, each in enumerate(result.students)}


def is_about_drafts(result: EvalResult | Comparison) -> bool:
    return next(iter(students_of(result).values())).draft is not None


def answers_of(result: EvalResult | Comparison) -> dict[str, Answers]:
    """Return each student's answers by its name in tables. Without `--generate` there are none."""
    return {letter or "the student": each.answers for letter, each in students_of(result).items() if each.answers}


def _with_error(metrics: MetricsWithErrors, name: str, sign: str = "") -> str:
    """Format a metric with its standard error, if it has one."""
    if (value := metrics.value(name)) is None:
        return "not finite"
    error = metrics.standard_errors[name]
    return number_text(value, sign) + ("" if error is None else f" ± {number_text(error)}")


def measured_on(result: EvalResult | Comparison) -> str:
    first = next(iter(students_of(result).values()))
    against = "the live teacher" if result.dense else "the cache"
    count, clusters = first.documents or 0, first.clusters or 0
    documents = f"{count:,} document{'s' * (count > 1)}"
    if clusters < count:
        documents += f" from {clusters:,} distinct text{'s or prompts' if clusters > 1 else ' or prompt'}"
    which = {"eval": "held out", "train": "for training, not held out", "all": "training documents included"}
    split = f"--split {result.split}: {which[result.split]}"
    return f"{first.loss_tokens:,} loss tokens in {documents} ({split}), against {against}"


def error_note(result: EvalResult | Comparison) -> str:
    if next(iter(students_of(result).values())).clusters == 1:
        return "One text or one prompt gives no standard error."
    both = f"both {'drafts' if is_about_drafts(result) else 'students'}"
    paired = f" For a difference it is paired, since {both} read the same documents." if "students" in result else ""
    return "± is one standard error over texts and prompts." + paired


def metric_lines(result: EvalResult | Comparison) -> Lines:
    """Return a line for each metric, with a column for each student and for each difference from the first."""
    students = students_of(result)
    parts: list[MetricsWithErrors] = list(students.values())
    rows = [(label, name, parts) for name, label in METRIC_LABELS.items()]
    if from_cache := [each.from_cache for each in students.values() if each.from_cache]:
        rows.append(("forward KL from the cache", "forward_kl", from_cache))
    lines = [["", *header(list(students)), ""]]
    for label, name, own in rows:
        if any(each.value(name) is not None for each in own):
            lines.append([label, *cells(own, name), approximate_note(own[0], name).strip()])
    return lines


def group_lines(result: EvalResult | Comparison, most: int, label: str = "") -> tuple[str, Lines] | None:
    """Return a title and a table of the `most` worst groups, or None without `--by`. `label` names the metric."""
    students = students_of(result)
    first = next(iter(students.values()))
    if not ((by := first.by) and first.ranked_by):
        return None
    name, rows = first.ranked_by, list(zip(*(each.groups or [] for each in students.values()), strict=True))[:most]
    label, counts = label or METRIC_LABELS[name], ["documents", "loss_tokens"] if by == "source" else ["loss_tokens"]
    lines = [[by, *(count.replace("_", " ") for count in counts), *(each or label for each in header(list(students)))]]
    lines += [[row[0].name, *(f"{row[0][count]:,}" for count in counts), *cells(row, name)] for row in rows]
    which = "first" if len(rows) == first.group_count else f"{len(rows):,} of {first.group_count:,}"
    return f"{label[0].upper()}{label[1:]}{approximate_note(first, name)} by {by}, the worst {which}", lines


def verdicts(result: EvalResult | Comparison) -> list[str]:
    """Say for each further student whether it is better than the first, by a paired t-test at the 5% level."""
    (first, baseline), *others = students_of(result).items()
    name = baseline.ranked_by
    assert name
    return [verdict(letter, first, student, name, METRIC_LABELS[name]) for letter, student in others]


def verdict(
    letter: str, first: str, student: EvalResult, name: str, label: str, *, higher_is_better: bool = False
) -> str:
    """Say whether the `student` with this letter is better than the first in the metric `name`."""
    assert student.difference and student.clusters
    change, error = student.difference.value(name), student.difference.standard_errors[name]
    if change is None:
        outcome = f"{letter} and {first} cannot be compared"
    elif error is None:
        outcome = f"One text or one prompt cannot tell {letter} from {first}"
    elif abs(change) <= t_quantile(student.clusters - 1) * error:
        outcome = f"{letter} and {first} do not differ clearly"
    else:
        outcome = f"{letter} is {'better' if (change > 0) == higher_is_better else 'worse'} than {first}"
    return f"{outcome}: in {label}, {letter} - {first} is {_with_error(student.difference, name, '+')}."


def header(letters: list[str]) -> list[str]:
    return [*letters, *(f"{letter} - {letters[0]}" for letter in letters[1:])]


def cells(students: Sequence[MetricsWithErrors], name: str) -> list[str]:
    differences = (each.difference for each in students[1:])
    return [
        *(_with_error(each, name) if name in each else "" for each in students),
        *(_with_error(each, name, "+") if each and name in each else "" for each in differences),
    ]
