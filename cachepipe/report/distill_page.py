"""The page of `distill`: whether the student does the job, and what it saves."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from cachepipe.report.answers import answer_tables, answer_verdicts, disagreement_sections
from cachepipe.report.page import columns, page, tag, tiles
from cachepipe.results.wording import ANSWER_LABELS, figure_text, short_names
from cachepipe.runtime.durable import replace_text
from cachepipe.runtime.logs import size_text

if TYPE_CHECKING:  # `--help` imports this module, and must not load pydantic
    from cachepipe.results.answers import Answers
    from cachepipe.results.distill import DistillResult

_FEW_PROMPTS = 100  # with fewer, a share's standard error can exceed 5 points


def with_distill_page(result: DistillResult, folder: Path) -> DistillResult:
    """Write `report.html` in the job's folder, and return the result with the page's path as its `report`."""
    parts = [tiles(_headline(result)), *(tag("p", sentence) for sentence in summary(result))]
    parts += [tag("h2", "Answers"), *answer_tables(judged_models(result))]
    parts += [tag("h2", "Size and speed"), columns(cost_lines(result))]
    if speed := result.speed:
        note = f"Timed on {speed.prompts} prompts, one at a time, in {speed.engine} on: {speed.device}."
        parts.append(tag("p", note, class_="note"))
    parts += disagreement_sections("the student", result.answers)
    parts.append(
        tag("p", "Training curves and per-token figures: ", tag("a", "the run's page", href="run/report.html"))
    )
    replace_text(folder / "report.html", page("distilled model", folder.name, parts))
    return result.model_copy(update={"report": str(folder / "report.html")})


def judged_models(result: DistillResult) -> dict[str, Answers]:
    return {"the untrained student": result.answers_before, "the student": result.answers}


def summary(result: DistillResult) -> list[str]:
    """Say in plain sentences what the student learned from, and how it compares with the teacher."""
    student, teacher = short_names([result.student, result.teacher or "the data"])
    source = "replies and their probabilities" if result.learned_from == "logits" else "text alone, without logits"
    sentences = [f"The student, {student}, was trained on {result.training_documents:,} replies from {teacher}."]
    sentences.append(f"It learned from the {source}.")
    if rounds := result.on_policy:
        sentences.append(f"It then had {rounds} round{'s' * (rounds > 1)} of training on its own replies.")
    if result.answers.accuracy is None:
        sentences.append(
            "There were no gold answers, so agreeing with the teacher does not show that an answer is right."
        )
    if result.answers.teacher_accuracy == 0:
        sentences.append(
            "No answer of the teacher equals its gold answer. If they differ only in form, run the command again with "
            "another --gold-field, an --answer-pattern or a --scorer."
        )
    if result.answers.prompts < _FEW_PROMPTS:
        sentences.append(f"Only {result.answers.prompts} prompts were judged, so the figures are rough.")
    if result.answers.unfinished:
        sentences.append(f"{result.answers.unfinished:.0%} of the student's replies did not end within the limit.")
    if speedup := result.speed and result.speed.models[-1].timings[0].speedup:
        verdict = "which may be noise" if speedup.verdict == "noise" else f"so it is {speedup.verdict}"
        interval = f"95% interval: {speedup.low:.1f} to {speedup.high:.1f}"
        sentences.append(f"The student replies at {speedup.ratio:.1f}x the teacher's speed ({interval}), {verdict}.")
    return sentences


def verdicts(result: DistillResult) -> list[str]:
    return answer_verdicts({"the student": result.answers})


def cost_lines(result: DistillResult) -> list[list[str]]:
    """Tabulate size and speed, with a column for the teacher if it ran here. The first line is the header."""
    counts = [each for each in (result.teacher_parameters, result.parameters) if each]
    lines = [["", *["teacher", "student"][-len(counts) :]], ["parameters", *(f"{each:,}" for each in counts)]]
    if timed := result.speed and result.speed.models:
        lines += [
            ["weights in memory", *(size_text(each.weight_bytes) for each in timed)],
            ["prompt tokens", *(f"{each.prompt_tokens:,.0f}" for each in timed)],
            ["reply tokens", *(f"{each.timings[0].reply_tokens:,.1f}" for each in timed)],
            ["seconds per reply", *(f"{each.timings[0].latency.median:.3g}" for each in timed)],
            ["tokens per second", *(f"{each.timings[0].tokens_per_second:,.1f}" for each in timed)],
        ]
    return lines


def _headline(result: DistillResult) -> dict[str, object]:
    answers = result.answers
    name = next((each for each in ("score", "accuracy") if answers.value(each) is not None), "agreement")
    values = {"student": answers.value(name), "teacher": answers.value(f"teacher_{name}")}
    values["untrained student"] = result.answers_before.value(name)
    speedup = result.speed and result.speed.models[-1].timings[0].speedup
    return {
        **{f"{who}: {ANSWER_LABELS[name]}": figure_text(name, value) or None for who, value in values.items()},
        "prompts judged": f"{answers.prompts:,}",
        "parameters, of the teacher's": f"{result.parameters / result.teacher_parameters:.0%}"
        if result.teacher_parameters
        else None,
        "on disk": size_text(result.bytes),
        "speed, times the teacher's": f"{speedup.ratio:.1f}x" if speedup else None,
    }
