"""Turn the marks of a student's replies into figures with standard errors, comparisons and disagreements."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.significance import passes_sign_test, standard_error
from cachepipe.core.student_t import t_quantile
from cachepipe.data import images_of
from cachepipe.results.answers import AnswerFigures, Answers, Disagreement, Estimate, Verdict
from cachepipe.student.answers.marking import Marker, Marks
from cachepipe.student.answers.prompts import Prompt, PromptSet
from cachepipe.student.answers.replies import Reply
from cachepipe.student.clusters import Clusters

Values = NDArray[np.float64]  # [prompts], with NaN where the figure does not apply
_RANKING = ("score", "accuracy", "agreement")  # the first of these that is known decides which student is better
_MOST_FIELDS, _MOST_DISAGREEMENTS, _LONGEST_TEXT = 20, 20, 1000


@dataclass(frozen=True)
class Judged:
    """A student's figures, with the values for each prompt that a comparison needs."""

    answers: Answers
    values: dict[str, Values]
    clusters: Clusters

    def compared_with(self, first: "Judged") -> Answers:
        """Return the figures with their paired differences from another student's on the same prompts."""
        names = [name for name in self.values if name in AnswerFigures.model_fields]
        changes = {name: self.values[name] - first.values[name] for name in names}
        difference = AnswerFigures(**_with_errors(changes, self.clusters))
        return self.answers.model_copy(
            update={"difference": difference, "against_first": _verdict(changes, self.clusters)}
        )


def judge(prompts: PromptSet, replies: Sequence[Reply], marker: Marker, max_new_tokens: int) -> Judged:
    """Judge a student's reply to each of the prompts."""
    marks = [marker.marks(prompt, reply) for prompt, reply in zip(prompts.items, replies, strict=True)]
    values = {name: np.array([each.figures[name] for each in marks], np.float64) for name in marks[0].figures}
    clusters = prompts.clusters()
    from_teacher = {name: values[name] - values[f"teacher_{name}"] for name in ("score", "accuracy")}
    answers = Answers(
        prompts=len(marks),
        sources=prompts.sources,
        skipped=prompts.skipped,
        max_new_tokens=max_new_tokens,
        **_with_errors(values, clusters),
        field_agreement=_by_field([each.field_agreement for each in marks], clusters),
        field_accuracy=_by_field([each.field_accuracy for each in marks], clusters),
        against_teacher=_verdict(from_teacher, clusters),
        disagreements=_disagreements(prompts.items, replies, marks),
    )
    return Judged(answers, values, clusters)


def _with_errors(values: Mapping[str, Values], clusters: Clusters) -> dict[str, Any]:
    """Return each figure's mean by its name, and `standard_errors`."""
    estimates = {name: _estimate(each, clusters) for name, each in values.items()}
    errors = {name: each and each.standard_error for name, each in estimates.items()}
    return {name: each and each.value for name, each in estimates.items()} | {"standard_errors": errors}


def _estimate(values: Values, clusters: Clusters) -> Estimate | None:
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    influence = _cluster_sums(values - known.mean(), clusters) / len(known)
    return Estimate(value=float(known.mean()), standard_error=standard_error(influence))


def _cluster_sums(values: Values, clusters: Clusters) -> Values:
    is_known = ~np.isnan(values)
    return np.bincount(np.unique(clusters[is_known], return_inverse=True)[1], values[is_known]).astype(np.float64)


def _verdict(changes: Mapping[str, Values], clusters: Clusters) -> Verdict | None:
    """Test paired differences: by their signs if each prompt is a win, a loss or a tie, and otherwise by a t-test."""
    for name in (name for name in _RANKING if name in changes):
        if not (estimate := _estimate(change := changes[name], clusters)):
            continue
        sums, error = _cluster_sums(change, clusters), estimate.standard_error
        if np.isin(sums, (-1, 0, 1)).all():
            is_clear = passes_sign_test(int((sums > 0).sum()), int((sums < 0).sum()))
        else:
            is_clear = error is not None and abs(estimate.value) > t_quantile(len(sums) - 1) * error
        return Verdict(
            figure=name,
            outcome="noise" if not is_clear else "better" if estimate.value > 0 else "worse",
            difference=estimate.value,
            standard_error=error,
            better_on=int((change > 0).sum()),
            worse_on=int((change < 0).sum()),
        )
    return None


def _by_field(marks: Sequence[Mapping[str, bool]], clusters: Clusters) -> dict[str, Estimate]:
    """For each of the most common fields, estimate the share of equal values among the prompts that have it."""
    common = Counter(name for each in marks for name in each).most_common(_MOST_FIELDS)
    values = {name: np.array([each.get(name) for each in marks], np.float64) for name, _ in common}
    return {name: estimate for name, each in values.items() if (estimate := _estimate(each, clusters))}


def _disagreements(prompts: Sequence[Prompt], replies: Sequence[Reply], marks: Sequence[Marks]) -> list[Disagreement]:
    """List a few failures: first those where only the teacher is right, then other wrong answers, then the rest."""
    figures = [each.figures for each in marks]
    failed = [index for index, each in enumerate(figures) if False in (each["agreement"], each["accuracy"])]
    failed.sort(key=lambda index: (not figures[index]["right_to_wrong"], bool(figures[index]["accuracy"])))
    return [_disagreement(prompts[index], replies[index], marks[index]) for index in failed[:_MOST_DISAGREEMENTS]]


def _disagreement(prompt: Prompt, reply: Reply, marks: Marks) -> Disagreement:
    right, teacher_right = marks.figures["accuracy"], marks.figures["teacher_accuracy"]
    return Disagreement(
        source=prompt.source,
        prompt=_shortened(prompt.text),
        images=tuple(image.thumbnail() for image in images_of(prompt.row.content)),
        reply=_shortened(reply.answer),
        finished=reply.is_finished,
        teacher=_shortened(prompt.teacher.answer) if prompt.teacher else None,
        gold=prompt.gold_text and _shortened(prompt.gold_text),
        right=None if right is None else bool(right),
        teacher_right=None if teacher_right is None else bool(teacher_right),
    )


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}"
