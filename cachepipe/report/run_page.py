"""A training run as one page, from the files in its folder."""

import json
import re
import statistics
from pathlib import Path
from typing import Any, TypeVar

from markupsafe import Markup

from cachepipe.cache.sharing import without_folders
from cachepipe.data import public_name
from cachepipe.report.answers import answer_tables, disagreement_sections
from cachepipe.report.charts import curves
from cachepipe.report.drafts import payoff_lines, payoff_verdict, run_notes
from cachepipe.report.page import columns, page, pictures, table, tag, tiles
from cachepipe.report.worst import worst_sections
from cachepipe.results.answers import Answers
from cachepipe.results.base import Metrics
from cachepipe.results.models import WorstDocument
from cachepipe.results.training import CacheUse, DraftResult, TrainResult
from cachepipe.results.wording import (
    ANSWER_LABELS,
    PER_TOKEN_NOTE,
    TEXT_ONLY_NOTE,
    approximate_note,
    depths_of,
    figure_text,
    learned_text_only,
    metric_labels,
    metric_text,
    number_text,
    short_names,
)
from cachepipe.runtime.durable import replace_text
from cachepipe.training.evaluation import EXAMPLES
from cachepipe.training.run_folder.metrics import read_metrics
from cachepipe.training.worst import WORST_DOCUMENTS

RunResult = TypeVar("RunResult", bound=TrainResult)
_MAIN_FIGURES = ("accuracy", "agreement", "score")
_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'


def with_run_page(result: RunResult) -> RunResult:
    """Write `report.html` in a finished run's folder, and return the result with the page's path as its `report`."""
    folder = Path(result.run)
    lines = read_metrics(folder)

    def series(kind: str, name: str) -> list[tuple[float, float]]:
        return [(line["step"], line[name]) for line in lines if line["kind"] == kind and line.get(name) is not None]

    def by_depth(kind: str, prefix: str) -> dict[str, list[tuple[float, float]]]:
        """Return the series of a draft's first and last depth."""
        keys = [key for key in labels if key.startswith(prefix)]
        return {f"depth {key.removeprefix(prefix)}": series(kind, key) for key in keys[:1] + keys[-1:]}

    before, after, speeds = result.eval_before, result.eval_after, series("train", "tokens_per_second")
    labels = metric_labels(after or Metrics(**lines[-1] if lines else {}))
    name = "accepted_length" if "accepted_length" in labels else "forward_kl"
    name = next((each for each in labels if "acceptance" not in each and series("train", each)), name)
    first, last = (each and each.value(name) for each in (before, after))
    answers = {f"step {each.step}": each.answers for each in (before, after) if each and each.answers}
    headline = {
        **_answer_tiles(list(answers.values())),
        f"held-out {labels[name]}, per token": None if None in (first, last) else f"{first:.3g} → {last:.3g}",
        "steps": f"{result.steps:,}",
        "tokens": f"{result.tokens:,}",
        "computed tokens": f"{result.computed_tokens:,}" if result.computed_tokens < result.tokens else None,
        "tokens per second": f"{statistics.median(value for _, value in speeds):,.0f}" if speeds else None,
        "trained parameters": f"{result.trainable_parameters:,}",
    }
    charts = [
        *_answer_curves([line for line in lines if "answers" in line]),
        curves(labels[name], {"training": series("train", name), "held-out": series("eval", name)}),
        curves("Held-out greedy acceptance", by_depth("eval", "greedy_acceptance_")),
        curves("Sampled acceptance in training", by_depth("train", "sampled_acceptance_")),
        curves("Tokens per second", {"": speeds}),
        curves("Learning rate", {"": series("train", "lr")}),
        curves("Gradient norm", {"": series("train", "grad_norm")}),
        curves("Held-out top-1 agreement", {"": series("eval", "top1_agreement")}),
        curves("Total loss", {"": series("train", "loss")}),
    ]
    parts = [tiles(headline), *([tag("p", TEXT_ONLY_NOTE)] if learned_text_only(lines) else [])]
    parts += [tag("h2", "Answers"), *answer_tables(answers)] if answers else []
    parts += _payoff(result) if isinstance(result, DraftResult) else []
    parts += [tag("h2", "Curves, by step"), tag("div", *charts, class_="grid")]
    if before and after and after.loss_tokens:
        pairs = {label: (metric_text(before, key), metric_text(after, key)) for key, label in labels.items()}
        rows = {label: pair for label, pair in pairs.items() if None not in pair}
        parts += [
            tag("h2", "Held-out evaluation, per token"),
            table(rows, ["", f"step {before.step}", f"step {after.step}"]),
            *([] if "accepted_length" in labels else [tag("p", PER_TOKEN_NOTE, class_="note")]),
            *_acceptance_by_depth(after),
        ]
    if caches := result.caches:
        parts += _mix(caches, [line for line in lines if "caches" in line], name, labels)
    if after and after.answers:
        parts += disagreement_sections("the student", after.answers)
    if after:
        parts += _worst_documents(folder / WORST_DOCUMENTS, after.step, labels)
    parts += _examples(folder / EXAMPLES)
    if (recipe := folder / "recipe.toml").exists():
        text = _shared_recipe(recipe.read_text("utf-8"))
        parts += [
            tag("h2", "Recipe"),
            tag("details", tag("summary", recipe.name), tag("div", text, class_="text")),
        ]
    replace_text(folder / "report.html", page("training run", folder.name, parts))
    return result.model_copy(update={"report": str(folder / "report.html")})


def _payoff(result: DraftResult) -> list[Markup]:
    if not result.payoff:
        return []
    return [
        tag("h2", "Estimated speed-up"),
        tag("p", tag("strong", payoff_verdict(result.payoff))),
        columns(payoff_lines(result.payoff)),
        tag("p", " ".join(run_notes(result)), class_="note"),
    ]


def _acceptance_by_depth(metrics: Metrics) -> list[Markup]:
    """Render a draft's acceptance at every depth."""
    kinds = ("greedy", "sampled")
    lines = [
        [depth, *(metric_text(metrics, f"{kind}_acceptance_{depth}") or "" for kind in kinds)]
        for depth in depths_of(metrics)
    ]
    return [tag("h2", "Held-out acceptance after training"), columns([["depth", *kinds], *lines])] if lines else []


def _answer_tiles(steps: list[Answers]) -> dict[str, str]:
    """Return the headline figures of the answers, from the first evaluation to the last."""
    known = [name for name in _MAIN_FIGURES if steps and steps[-1].value(name) is not None]
    return {ANSWER_LABELS[name]: " → ".join(figure_text(name, each.value(name)) for each in steps) for name in known}


def _answer_curves(lines: list[dict[str, Any]]) -> list[Markup]:
    """Draw the main figures of the answers, if they were also judged between the first step and the last."""
    known = [
        name for name in _MAIN_FIGURES if len(lines) > 2 and all(line["answers"][name] is not None for line in lines)
    ]
    points = {name: [(line["step"], line["answers"][name]) for line in lines] for name in known}
    return [curves(f"Answers: {ANSWER_LABELS[name]}", {"": each}) for name, each in points.items()]


def _shared_recipe(text: str) -> str:
    """Remove the teacher's prompt, local folders and URLs' credentials from a run's recipe.

    `recipe_toml` writes each value on one line, and each string as JSON does.
    """

    def shared(quoted: re.Match[str]) -> str:
        return json.dumps(without_folders(public_name(json.loads(quoted[0]))), ensure_ascii=False)

    text = re.sub(r"^system_prompt = .*", "# system_prompt is left out", text, flags=re.M)
    return re.sub(_JSON_STRING, shared, text)


def _mix(
    caches: list[CacheUse], evaluations: list[dict[str, Any]], wanted: str, labels: dict[str, str]
) -> list[Markup]:
    """Render each cache's share and passes, and its held-out metric: `wanted`, or else the cross-entropy."""
    rows: list[list[str]] = [["cache", "share of the tokens", "passes", "held-out loss tokens", "held-out metric"]]
    charts = []
    names = short_names([without_folders(each.location) for each in caches])
    for number, (cache, cache_name) in enumerate(zip(caches, names, strict=True)):
        short = cache_name.removeprefix(".../") + (f" #{number + 1}" if names.count(cache_name) > 1 else "")
        own = [line["caches"][number] | {"step": line["step"]} for line in evaluations]
        last = own[-1] if own else {}
        name = wanted if last.get(wanted) is not None else "cross_entropy"
        points = [(each["step"], each[name]) for each in own if each.get(name) is not None]
        change = "none"
        if points:
            change = f"{labels[name]} {number_text(points[0][1])} → {number_text(points[-1][1])}"
            change += approximate_note(Metrics(**last), name)
            charts.append(curves(f"{short}: held-out {labels[name]}", {"": points}))
        rows.append([short, f"{cache.share:.1%}", f"{cache.passes:.3g}", f"{last.get('loss_tokens', 0):,}", change])
    return [tag("h2", "The caches of the mix"), columns(rows), tag("p"), tag("div", *charts, class_="grid")]


def _worst_documents(path: Path, step: int, labels: dict[str, str]) -> list[Markup]:
    """Render the worst documents of the evaluation at this step, if they were recorded."""
    if not path.exists() or (record := json.loads(path.read_bytes()))["step"] != step:
        return []
    label = labels.get(record["metric"], record["metric"])
    documents = [WorstDocument.model_validate(each) for each in record["documents"]]
    return [tag("h2", "The worst held-out documents"), *worst_sections(documents, label)]


def _examples(path: Path) -> list[Markup]:
    """Render what the student wrote before and after training, side by side."""
    parts = []
    for example in json.loads(path.read_bytes()) if path.exists() else []:
        texts = (
            tag(
                "div",
                tag("h3", when),
                tag("div", tag("span", example["prompt"], class_="unlearned"), example[when], class_="text"),
            )
            for when in ("before", "after")
            if when in example
        )
        parts += [*pictures(example.get("images", ())), tag("div", *texts, class_="grid")]
    return (
        [
            tag("h2", "What the student writes"),
            tag(
                "p",
                "Greedy continuations of the grey prompts. A prompt may come from the training data.",
                class_="note",
            ),
            *parts,
        ]
        if parts
        else []
    )
