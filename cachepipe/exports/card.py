"""The model card of an export, in Markdown. Names and settings come from users, so they are escaped."""

import json
from pathlib import Path
from typing import Any

from cachepipe.config.recipe import Recipe
from cachepipe.core.lineage import Lineage
from cachepipe.exports.formats import FORMATS, Transformers
from cachepipe.exports.packed_check import is_engine_only
from cachepipe.exports.trained import Run
from cachepipe.models.cards import card_start, escape, table
from cachepipe.results.answers import Answers
from cachepipe.results.base import Metrics
from cachepipe.results.models import ExportResult
from cachepipe.results.wording import (
    METRIC_LABELS,
    PER_TOKEN_NOTE,
    TEXT_ONLY_NOTE,
    answer_lines,
    answers_note,
    learned_text_only,
    metric_text,
    verdict_text,
)
from cachepipe.runtime.logs import size_text
from cachepipe.training.run_folder.metrics import read_metrics
from cachepipe.version import VERSION

# The settings that decide what was learned: those that are always shown, and those shown if they were changed.
_SHOWN = ("loss.divergence", "optimizer.lr", "optimizer.schedule", "train.seed")
_SHOWN_IF_CHANGED = ("student", "lora", "loss", "optimizer", "train", "sample", "rounds")
_BAKED_IN = (
    "A prompt is baked in: the teacher saw instructions, examples or other context that this model did not. Send it "
    "only the request, without that context."
)


class _Evaluation(Metrics):
    """One held-out evaluation from the run's log."""

    step: int


def model_card(
    run: Run, lineage: Lineage, name: str, result: ExportResult, path: Path, *, has_baked_prompt: bool
) -> str:
    """Describe the export at `path`: where it came from, how good it is, and what is needed to load it."""
    format_ = FORMATS[result.format]
    task = "image-text-to-text" if run.processor else "text-generation"
    metadata: dict[str, Any] = {"pipeline_tag": task, "tags": ["distillation", "cachepipe"]}
    if isinstance(format_, Transformers):
        metadata["library_name"] = "vllm" if is_engine_only(path) else "transformers"
    step = "" if result.step is None else f", after step {result.step:,}"
    unfinished = "" if run.record.result else " The run was not finished."
    ends = run.tokenizer.convert_ids_to_tokens(run.provenance.turn_end_ids)
    summary = f"Trained with cachepipe {VERSION}. This is the run's {result.checkpoint} model{step}.{unfinished}"
    summary += f" It has {result.parameters:,} parameters, and its files take {size_text(result.bytes)}."
    lines = read_metrics(run.path)
    lead = [
        summary,
        *([_BAKED_IN] if has_baked_prompt or _learned_context(run) else []),
        *([TEXT_ONLY_NOTE] if learned_text_only(lines) else []),
        *_answers(lines, result, run.provenance.compute_dtype, lineage),
    ]
    parts = [
        *card_start(lineage, name, "\n\n".join(lead), **metadata),
        "## Held-out results, per token",
        _results(run, lines, result.step),
        "## Settings",
        table(["setting", "value"], [[key, json.dumps(value)] for key, value in _settings(run).items()]),
        "## Using it",
        format_.example(path, is_chat=bool(ends and run.tokenizer.chat_template)),
        format_.usage(run.recipe, result.dtype, path),
        *([f"A turn ends with {escape(' or '.join(ends))}, at which generation stops."] if ends else []),
        f"On {result.checked_tokens} tokens, its KL from the trained model is {result.kl:.2g}.",
    ]
    return "\n\n".join(parts) + "\n"


def _learned_context(run: Run) -> bool:
    if run.record.command == "rounds":
        teachers = [run.record.identity, *run.record.identity.get("teachers", {}).values()]
        return any("+context" in each["caches"].get("tokens_codec", "") for each in teachers)
    return run.provenance.learned_context


def _answers(lines: list[dict[str, Any]], result: ExportResult, dtype: str, lineage: Lineage) -> list[str]:
    """Describe the generated answers of the exported step, beside those from before training."""
    by_step = {line["step"]: Answers.model_validate(line["answers"]) for line in lines if "answers" in line}
    if not (own := by_step.get(result.step)):
        return ["Its generated answers were not judged in training. `cachepipe eval --generate` does that."]
    before = "before this run" if lineage.history.count("trained") > 1 else "before training"
    header, *rows = answer_lines(
        {before: by_step.get(0, own), "this model": own} if result.step else {"this model": own}
    )
    verdict = [verdict_text(own.against_teacher, "this model", "the teacher")] if own.against_teacher else []
    measured = f"Measured in training, in {dtype}, before the model was written in {result.dtype}."
    return ["## Answers", table(header, rows), *verdict, f"{escape(answers_note(own))} {measured}"]


def _results(run: Run, lines: list[dict[str, Any]], step: int | None) -> str:
    """Tabulate the held-out metrics before training, and at the last evaluation up to `step`."""
    evaluations = [
        _Evaluation.model_validate(line) for line in lines if line["kind"] == "eval" and "loss_tokens" in line
    ]
    evaluations = [each for each in evaluations if step is not None and each.step <= step]
    if not evaluations:
        return "The run has no evaluation of this model."
    after = evaluations[-1]
    before = next((each for each in reversed(evaluations) if each.step == 0), after)
    columns = [after] if before is after else [before, after]
    # A stored run may hold lower bounds from sampled targets. Those are far too low, so they are left out. Bounds from
    # bucket targets are shown, and only bucket targets make the forward KL a bound.
    has_buckets = "forward_kl" in after.approximate and not after.retokenized
    left_out = set() if has_buckets else set(after.approximate) - {"forward_kl", "top1_agreement"}
    labels = {key: label for key, label in METRIC_LABELS.items() if key not in left_out}
    rows = [[label, *(metric_text(each, key) for each in columns)] for key, label in labels.items()]
    metrics = table(["", *(f"step {each.step:,}" for each in columns)], [row for row in rows if all(row)])
    earlier = "" if after.step == step else f" The model of step {step:,} itself was not evaluated."
    note = f"Measured in training, on {after.loss_tokens:,} held-out tokens. Each metric is a mean per token. "
    note += PER_TOKEN_NOTE
    if run.record.command == "rounds":
        note += " Each column is measured on the student's own replies at that step, so the texts differ."
    return f"{metrics}\n\n{note}{earlier}"


def _settings(run: Run) -> dict[str, Any]:
    """Choose the settings to show. They come from the run's identity, which holds no paths and no secrets."""
    identity, defaults = run.record.identity, Recipe().model_dump(mode="json")
    measure, amount = run.record.length
    settings = {measure: amount} | (
        {} if measure == "rounds" else {"train.batch_tokens": run.recipe.train.batch_tokens}
    )
    for section in _SHOWN_IF_CHANGED:
        for key, value in identity.get(section, {}).items():
            if f"{section}.{key}" in _SHOWN or value != defaults[section].get(key):
                settings[f"{section}.{key}"] = value
    return settings
