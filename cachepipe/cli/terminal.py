"""Format each command's result for a terminal."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

import click

from cachepipe.cli.tables import columns, table
from cachepipe.report import comparison
from cachepipe.report.answers import answer_verdicts
from cachepipe.results.wording import (
    ANSWER_LABELS,
    METRIC_LABELS,
    answer_lines,
    answers_note,
    cache_rows,
    count_rows,
    figure_text,
    metric_labels,
    metric_text,
)
from cachepipe.runtime.logs import printable, size_text

if TYPE_CHECKING:
    from cachepipe.results.caching import CacheEstimate, CacheResult, ImportResult
    from cachepipe.results.inspection import InspectResult, Preview, RepairResult, Server
    from cachepipe.results.models import Comparison, EvalResult, ExportResult, PruneResult, SampleResult
    from cachepipe.results.training import TrainPlan, TrainResult

SHOWN_GROUPS = 20
_WIDTH_LABELS = {"mlp_size": "MLP size", "heads": "heads", "kv_heads": "key-value heads", "hidden_size": "hidden size"}


def describe_cache(result: CacheResult) -> str:
    tables = [
        table({"cache": each.location, **count_rows(each)}) for each in (*(result.teachers or {}).values(), result)
    ]
    return "\n\n".join(tables)


def describe_import(result: ImportResult) -> str:
    alignment = result.alignment and result.alignment.describe()
    return table({"cache": result.location, **count_rows(result), "alignment": alignment})


def describe_estimate(estimate: CacheEstimate) -> str:
    scope = "the whole source" if estimate.rows else "only these rows, since the source's length is not known"
    free, read = estimate.free_bytes, estimate.teacher_tokens
    rows = {
        "estimate": f"from {estimate.sampled_rows:,} rows, for {scope}",
        **count_rows(estimate),
        "teacher's tokens": f"{read:,} covered, {estimate.computed_tokens:,} computed" if read else None,
        "free space": None if free is None else size_text(free) + ("" if estimate.fits else ", which is too little"),
        "time": None if estimate.seconds is None else timedelta(seconds=round(estimate.seconds)),
    }
    if placement := estimate.placement:
        sizes = {"GPUs": placement.gpu_bytes, "the host": placement.cpu_bytes, "the disk": placement.disk_bytes}
        where = ", ".join(f"{size_text(size)} on {place}" for place, size in sizes.items() if size)
        rows["teacher"] = f"{estimate.workers} worker(s) of {placement.gpus} GPU(s), each with {where}"
        rows["fits"] = f"no. {placement.advice}" if placement.advice else "yes"
    own = [f"{name}:\n{describe_estimate(each)}\n\n" for name, each in (estimate.teachers or {}).items()]
    return "".join([*own, *["in all:\n"] * bool(own), table(rows)])


def describe_inspection(result: InspectResult, shown_number: int | None = None) -> str:
    """Return the cache's table, a line for each problem, and the document that `--show` asked for."""
    text = "\n".join([table(cache_rows(result)), *(printable(f"  {problem}") for problem in result.problems)])
    return f"{text}\n\n{_describe_document(shown_number, result.document)}" if result.document else text


def _describe_document(number: int | None, preview: Preview) -> str:
    """Return a document's text, coloured by the loss mask, and then a line for each learned token."""
    heading = printable(f"Document {number}: {preview.source}, {preview.split} split. Learned tokens are green.")
    coloured = "".join(
        click.style(printable(text), fg="green" if learned else None, dim=not learned) for text, learned in preview.runs
    )
    read = ["The teacher read:", "", printable(preview.teacher_text), ""] if preview.teacher_text else []
    listed = [f"{each.file}: {each.width} x {each.height} pixels, {each.tokens:,} tokens" for each in preview.images]
    read = [*listed, "", *read] if listed else read
    lines = [heading, "", coloured, "", *read, "position  token                 the teacher's best guesses"]
    for position, token in enumerate(preview.tokens):
        if token.learned:
            guesses = "  ".join(f"{text!r} {probability:.2f}" for text, probability in token.guesses)
            lines.append(printable(f"{position:>8}  {token.text!r:<20}  {guesses}").rstrip())
    return "\n".join(lines)


def describe_repair(result: RepairResult) -> str:
    verb = "Would remove" if result.dry_run else "Removed"
    lines = list(result.problems or ["Nothing is damaged."])
    lines += [f"{verb} {name}" for name in (*result.retired, *result.removed)]
    if result.spared:
        lines.append(f"Kept {len(result.spared)} uncommitted files that are younger than --min-age.")
    if result.retired and not result.dry_run:
        lines.append("To rebuild what is missing, rerun the command that wrote the cache, such as `cachepipe cache`.")
    return printable("\n".join(lines))


def describe_server(server: Server) -> str:
    token = f"\nIts token is in {server.token_file}" if server.token_file else ""
    return printable(f"Serving {server.location} at {server.url}{token}")


def describe_plan(plan: TrainPlan, trained: str) -> str:
    """Describe a dry run. `trained` is the word for the model, such as "student"."""
    devices = f"{plan.world_size} x {size_text(plan.device_memory_bytes)}, {plan.device}"
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in plan.memory_parts.items() if size)
    rows: dict[str, object] = {
        trained: f"{plan.parameters:,} parameters, of which {plan.trainable_parameters:,} are trained",
        "devices": devices + (f", {plan.parallel}" if plan.parallel else ""),
        "steps": f"about {plan.steps:,} of {plan.batch_tokens:,} tokens ({plan.tokens:,} in all{_computed(plan)})",
        "micro-batches": f"at least {plan.micro_batches} per step and device, of up to {plan.micro_batch_tokens:,} "
        f"tokens, with{'' if plan.gradient_checkpointing else 'out'} gradient checkpointing",
    }
    for number, cache in enumerate(plan.caches, 1):
        guessed = "" if cache.complete else " (not finished, so estimated from its first unit)"
        read = f"{cache.passes:.3g} passes, {size_text(cache.bytes_to_read)} to read"
        rows[f"cache {number}" if len(plan.caches) > 1 else "cache"] = f"{read}: {cache.location}{guessed}"
    memory_advice = plan.advice and f"Less than a tenth of the memory stays free. {plan.advice}"
    rows |= {
        "checkpoint": size_text(plan.checkpoint_bytes),
        "disk": f"up to {size_text(plan.disk_bytes)}, with {size_text(plan.free_bytes)} free",
        "peak memory": f"{'about' if plan.memory_traced else 'roughly'} {size_text(plan.peak_memory_bytes)} on "
        f"each device ({parts})",
        "fits": "yes" if plan.fits else " ".join(filter(None, ("no.", plan.disk_advice, memory_advice))),
    }
    return table(rows)


def _computed(result: TrainPlan | TrainResult) -> str:
    return f", {result.computed_tokens:,} computed" if result.computed_tokens < result.tokens else ""


def describe_run(result: TrainResult) -> str:
    rows: dict[str, object] = {"steps": f"{result.steps:,} ({result.tokens:,} tokens{_computed(result)})"}
    if (before := result.eval_before) and (after := result.eval_after):
        if before.answers and after.answers:
            for name in ("accuracy", "agreement", "score", "valid_json", "valid_tool_calls", "unfinished"):
                old, new = (figure_text(name, each.value(name)) for each in (before.answers, after.answers))
                if old and new:
                    rows[f"answers: {ANSWER_LABELS[name]}"] = f"{old} at step {before.step}, then {new}"
        for name, label in metric_labels(after).items():
            is_minor = name in after.approximate or name.startswith("teacher_")
            is_wanted = name == "forward_kl" or "acceptance" in name or not is_minor
            if is_wanted and None not in (first := before.value(name), after.value(name)):
                rows[f"held-out {label}"] = f"{first:.4f} at step {before.step}, then {metric_text(after, name)}"
    paths = {"model": result.model, "adapter": result.adapter, "best": result.best, "report": result.report}
    return table(rows | paths)


def describe_rounds(result: TrainResult) -> str:
    note = "\n\nEach evaluation scores the student's own replies at that step, so the texts differ."
    return describe_run(result) + (note if result.eval_after else "")


def describe_evaluation(result: EvalResult | Comparison) -> str:
    students = comparison.students_of(result)
    rows: dict[str, object] = {f"student {letter}".strip(): each.student for letter, each in students.items()}
    if not (answers := comparison.answers_of(result)):
        return _per_token(result, rows, result.report)
    notes = [answers_note(next(iter(answers.values()))), *answer_verdicts(answers)]
    parts = [table(rows | {"report": result.report}), columns(answer_lines(answers)), printable("\n".join(notes))]
    return "\n\n".join([*parts, f"Per token:\n{_per_token(result, {}, None)}"] if result.cache else parts)


def _per_token(result: EvalResult | Comparison, heading: dict[str, object], report: str | None) -> str:
    rows = heading | {"cache": result.cache}
    metrics, several = comparison.metric_lines(result), "students" in result
    if not several:
        rows |= {label: " ".join(cells).strip() for label, *cells in metrics[1:]}
    parts = [table(rows | {"measured on": comparison.measured_on(result), "report": report})]
    parts += [columns(metrics)] if several else []
    if groups := comparison.group_lines(result, SHOWN_GROUPS):
        title, lines = groups
        parts.append(f"{title}:\n{columns(lines)}")
    return "\n\n".join([*parts, "\n".join([comparison.error_note(result), *comparison.verdicts(result)])])


def describe_export(result: ExportResult) -> str:
    rows: dict[str, object] = {
        "model": result.model,
        "from": result.checkpoint + ("" if result.step is None else f", after step {result.step:,}"),
        "format": f"{result.format}, {result.dtype}, {size_text(result.bytes)}",
        "checked": f"KL {result.kl:.2g} from the trained model, on {result.checked_tokens} tokens",
        "card": result.card,
    }
    return table(rows)


def describe_samples(result: SampleResult) -> str:
    rows: dict[str, object] = {
        "file": result.out,
        "replies": f"{result.documents:,}, of which {result.unfinished:,} were truncated by the length limit",
        "tokens": f"{result.tokens:,}, of which {result.loss_tokens:,} were sampled",
        "dropped": ", ".join(f"{reason}: {count:,}" for reason, count in result.dropped.items()) or "none",
    }
    if result.unparsed:
        rows["unparsed"] = f"{result.unparsed:,} replies do not follow the chat template, and have no message"
    return table(rows)


def describe_pruning(result: PruneResult) -> str:
    rows: dict[str, object] = {"parameters": f"{result.parameters_before:,}, then {result.parameters:,}"}
    kept, depth = result.kept_layers, result.layers_before
    if removed := [str(index) for index in range(depth) if index not in kept]:
        rows["blocks"] = f"{depth}, then {len(kept)} (without {', '.join(removed)})"
    if result.widths and result.widths_before:
        for name, size in result.widths.items():
            if size != result.widths_before[name]:
                rows[_WIDTH_LABELS[name]] = f"{result.widths_before[name]:,}, then {size:,}"
    if result.kept_experts:
        rows["experts"] = f"{result.experts_before}, then {max(map(len, result.kept_experts))} in each block"
    if refit := result.refit:
        name = "router correction" if result.kept_experts else "refit"
        rows[name] = "kept" if refit.kept else "dropped, since it did not lower the loss on training documents"
    if (before := result.eval_before) and (after := result.eval_after):
        for name, label in METRIC_LABELS.items():
            if name in after:
                texts = metric_text(before, name, note=False), metric_text(after, name)
                rows[f"held-out {label}"] = ", then ".join(text or "not finite" for text in texts)
    return table(rows | {"model": result.model})
