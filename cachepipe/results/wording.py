"""Describe caches and metrics in words, for the terminal, the HTML pages and the model cards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from cachepipe.core.divergences import DIVERGENCES
from cachepipe.runtime.logs import size_text

if TYPE_CHECKING:  # `--help` imports this module, and must not load pydantic
    from cachepipe.results.answers import AnswerFigures, Answers, Estimate, Verdict
    from cachepipe.results.base import Metrics
    from cachepipe.results.caching import DocumentCounts
    from cachepipe.results.inspection import InspectResult, TargetsSummary

_LISTED_SOURCES = 20
_EXACT_COUNTS = ("source_rows", "aligned_tokens", "head_mass")
METRIC_LABELS = {
    **{name: divergence.label for name, divergence in DIVERGENCES.items()},
    "cross_entropy": "cross-entropy",
    "teacher_cross_entropy": "teacher's cross-entropy",
    "perplexity": "perplexity",
    "teacher_perplexity": "teacher's perplexity",
    "top1_agreement": "top-1 agreement",
}
ANSWER_LABELS = {
    "accuracy": "accuracy",
    "agreement": "agreement with the teacher",
    "score": "score",
    "right_to_wrong": "wrong where the teacher is right",
    "wrong_to_right": "right where the teacher is wrong",
    "answer_found": "the pattern finds an answer",
    "valid_json": "valid JSON",
    "valid_tool_calls": "valid tool calls",
    "unfinished": "replies that do not end",
    "repetition": "repetition",
    "length": "length in tokens",
}
PER_TOKEN_NOTE = "Per-token figures follow a given text, and do not show whether the student's own answers are right."
TEXT_ONLY_NOTE = "The student learned from the text alone, by cross-entropy, and not from a teacher's probabilities."


def depths_of(metrics: Metrics) -> range:
    """Return the depths at which a draft's run was measured. A student has none."""
    return range(1, 1 + sum(name.startswith("sampled_acceptance_") for name in metrics.model_extra or ()))


def metric_labels(metrics: Metrics) -> dict[str, str]:
    """Return the label of each metric to show. A draft has others, of its first two depths and its last."""
    if not (depths := depths_of(metrics)):
        return METRIC_LABELS
    by_depth = {
        f"{kind}_acceptance_{depth}": f"{kind} acceptance at depth {depth}"
        for kind in ("greedy", "sampled")
        for depth in (*depths[:2], depths[-1])
        if f"{kind}_acceptance_{depth}" in (metrics.model_extra or ())
    }
    return {"accepted_length": "accepted length", **by_depth, "vocabulary_coverage": "teacher mass in the vocabulary"}


def learned_text_only(lines: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether a run trained on cross-entropy alone, judging by the lines of its `metrics.jsonl`."""
    names = {name for line in lines if line["kind"] == "train" for name in line}
    return "cross_entropy" in names and names.isdisjoint([*DIVERGENCES, "hidden_loss", "sampled_acceptance_1"])


def short_names(paths: Sequence[str]) -> list[str]:
    """Leave out the leading folders that all these paths share."""
    parts = [path.rstrip("/").split("/") for path in paths]
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*(each[:-1] for each in parts), strict=False))))
    return ["/".join(each[shared:]) for each in parts]


def targets_text(targets: TargetsSummary) -> str:
    if targets.kind == "none":
        return "none (tokens only)"
    kind = {
        "sample": f"top + tail sample, K = {targets.top_k}, {targets.codec}",
        "bucket": f"top {targets.top_k} + tail mass, {targets.codec}",
        "exact": f"exact, {str(targets.codec).removesuffix('/1')}",
    }[targets.kind]
    return f"{kind}, temperature {targets.temperature:g}, vocabulary {targets.vocab_size:,}"


def metric_text(metrics: Metrics, name: str, *, note: bool = True) -> str | None:
    """Format a metric, with a `note` if it is approximate. Returns None if it was not measured."""
    if (value := metrics.value(name)) is None:
        return None
    return number_text(value) + (approximate_note(metrics, name) if note else "")


def number_text(value: float, sign: str = "") -> str:
    return f"{value:{sign}z{'.4f' if abs(value) < 1000 else '.4g'}}"


def approximate_note(metrics: Metrics, name: str) -> str:
    why = "the cache is retokenized" if metrics.retokenized else "a lower bound"
    return f" (approximate: {why})" if name in metrics.approximate else ""


def figure_text(name: str, value: float | None, error: float | None = None, sign: str = "") -> str:
    """Format a figure of the answers with its standard error. An unknown figure gives an empty text.

    An error of 0 is left out. It means that all prompts gave the same value, which with few prompts is no certainty.
    """
    style = {"length": ".1f", "score": ".3f"}.get(name, ".1%")
    return "" if value is None else f"{value:{sign}z{style}}" + (f" ± {error:{style}}" if error else "")


def answer_lines(students: Mapping[str, Answers]) -> list[list[str]]:
    """Tabulate the answers of named students, beside the teacher's. The first line is the header."""

    def cell(figures: AnswerFigures, name: str, key: str = "", sign: str = "") -> str:
        return figure_text(name, figures.value(key or name), figures.standard_errors.get(key or name), sign)

    def field_cell(estimate: Estimate | None) -> str:
        return figure_text("agreement", estimate.value, estimate.standard_error) if estimate else ""

    (first, baseline), own = next(iter(students.items())), students.values()
    differences = {f"{name} - {first}": each.difference for name, each in students.items() if each.difference}
    lines = [["", "teacher", *students, *differences]]
    for name, label in ANSWER_LABELS.items():
        changes = (cell(each, name, sign="+") for each in differences.values())
        lines.append([label, cell(baseline, name, f"teacher_{name}"), *(cell(each, name) for each in own), *changes])
    for kind in ("accuracy", "agreement"):
        for name in baseline[f"field_{kind}"]:
            cells = (field_cell(each[f"field_{kind}"].get(name)) for each in own)
            lines.append([f"{kind} of field {name}", "", *cells, *[""] * len(differences)])
    lines = [line for line in lines if any(line[1:])]
    return lines if any(line[1] for line in lines[1:]) else [[line[0], *line[2:]] for line in lines]


def answers_note(answers: Answers) -> str:
    sources = f" from {', '.join(answers.sources[:_LISTED_SOURCES])}" if answers.sources else ""
    skipped = f" {sum(answers.skipped.values()):,} other rows could not be answered." if answers.skipped else ""
    return (
        f"Greedy answers of up to {answers.max_new_tokens:,} tokens, to {answers.prompts:,} "
        f"prompt{'s' * (answers.prompts > 1)}{sources}. ± is one standard error over prompts.{skipped}"
    )


def verdict_text(verdict: Verdict, name: str, other: str) -> str:
    """Say whether the model `name` answers better than the `other`, or whether the difference may be noise."""
    outcome = f"{name} is {verdict.outcome} than {other}"
    if verdict.outcome == "noise":
        outcome = f"the difference between {name} and {other} may be noise"
    amount = figure_text(verdict.figure, verdict.difference, verdict.standard_error, "+")
    counts = f"better on {verdict.better_on:,} prompt{'s' * (verdict.better_on != 1)}, worse on {verdict.worse_on:,}"
    return f"In {ANSWER_LABELS[verdict.figure]}, {outcome}: {amount} ({counts})."


def count_rows(counts: DocumentCounts) -> dict[str, object]:
    """Return the labelled lines that describe a cache's counts. A line whose value is None is not shown."""

    def listed(by_name: dict[str, int]) -> str:
        return ", ".join(f"{name}: {count:,}" for name, count in by_name.items())

    # An estimate lacks some of the counts.
    held_out = f" ({counts['eval_documents']:,} held out)" if "eval_documents" in counts else ""
    source_rows, aligned, top_mass = (getattr(counts, name, None) for name in _EXACT_COUNTS)
    each = f", {counts.shard_bytes / counts.loss_tokens:.1f} bytes per learned token" if counts.loss_tokens else ""
    if each and counts.hidden and counts.tokens > counts.loss_tokens:  # states are stored for all tokens
        each = f", {counts.shard_bytes / counts.tokens:.1f} bytes per token, learned or not"
    return {
        "documents": f"{counts.documents:,}{held_out}",
        "copied": f"{counts.reused_documents:,} of them, from another cache" if counts.reused_documents else None,
        "tokens": f"{counts.tokens:,}, of which {counts.loss_tokens:,} are learned",
        "rows by source": listed(source_rows) if source_rows and len(source_rows) > 1 else None,
        "dropped": listed(counts.dropped) or "none",
        "altered": listed(counts.altered) or None,
        "not read": listed(counts.unread) or None,
        "shards": size_text(counts.shard_bytes) + each,
        "images": f"{counts.images:,}, in {size_text(counts.image_bytes)}" if counts.images else None,
        "aligned": f"{aligned / counts.loss_tokens:.1%} of the learned tokens have the teacher's target"
        if aligned
        else None,
        "top mass": top_mass and f"{top_mass:.3f}",
    }


def cache_rows(summary: InspectResult) -> dict[str, object]:
    """Return the labelled lines that describe a cache, from the summary that `inspect` makes."""
    progress = f"{summary.committed_units} of {summary.units or 'an unknown number of'} units"
    healthy = "ok, by the records and sizes alone" if summary.quick else "ok"
    sources, unlisted = summary.sources[:_LISTED_SOURCES], len(summary.sources) - _LISTED_SOURCES
    context = "the teacher saw text that the student does not, and the shards hold it"
    if not summary.teacher_context:
        context = (
            "the teacher had extra context, which this cache does not store" if summary.teacher_context_dropped else ""
        )
    return {
        "cache": summary.location,
        "id": summary.id,
        "created": summary.created,
        "sources": ", ".join(sources) + (f", and {unlisted:,} more" if unlisted > 0 else "") or None,
        "tokenizer": summary.tokenizer,
        "teacher": summary.teacher,
        "revision": summary.teacher_revision,
        "dtype": summary.teacher_dtype,
        "engine": " ".join(filter(None, (summary.engine, summary.engine_version))) or None,
        "context": context or None,
        "targets": summary.targets and targets_text(summary.targets),
        "retokenized": f"for {summary.tokenizer}" if summary.retokenized else None,
        "hidden states": ", ".join(summary.hidden) or None,
        **count_rows(summary),
        "alignment": summary.alignment and summary.alignment.describe(),
        "state": f"{'complete' if summary.complete else 'not finished'}, {progress}",
        "health": {True: healthy, False: "DAMAGED", None: "not checked here; run cachepipe inspect"}[summary.ok],
    }
