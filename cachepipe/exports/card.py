"""The model card of an export, in Markdown. Names and settings come from users, so they are escaped."""

import html
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import transformers
import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from transformers.utils.hub import cached_file

from cachepipe.config.recipe import Recipe
from cachepipe.exports.trained import Run
from cachepipe.logs import printable
from cachepipe.report.wording import METRIC_LABELS, metric_text
from cachepipe.student.provenance import ModelName
from cachepipe.version import VERSION

# The settings that decide what was learned: those that are always shown, and those shown if they were changed.
_SHOWN = ("loss.divergence", "optimizer.lr", "optimizer.schedule", "train.seed")
_SHOWN_IF_CHANGED = ("student", "lora", "loss", "optimizer", "train", "sample", "rounds")


def model_card(run: Run, name: str, result: dict[str, Any]) -> str:
    """Describe the export that `result` sums up: where it came from, how good it is, and what it needs to load."""
    student, origins = run.provenance.student, run.provenance.origins
    metadata: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["distillation", "cachepipe"]}
    metadata |= {"library_name": "transformers"} if result["format"] != "gguf" else {}
    metadata |= {"base_model": student.name} if student.revision else {}
    models = [("teacher", teacher) for teacher in origins.teachers] + [("student", student)]
    step = "" if result["step"] is None else f", after step {result['step']:,}"
    unfinished = "" if run.record["result"] else " The run was not finished."
    ends = run.tokenizer.convert_ids_to_tokens(run.provenance.turn_end_ids)
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {_escape(name)}",
        f"Trained with cachepipe {VERSION}. This is the run's {result['checkpoint']} model{step}.{unfinished}",
        "## Models",
        _table(["role", "model", "revision", "licence"], [[role, *_describe(model)] for role, model in models]),
        "The licences are those that the models' own cards state. Check their terms, and those of the data.",
        "## Data",
        "\n".join(f"- {_escape(_short(source))}" for source in origins.sources) or "The caches name no source.",
        "## Held-out results",
        _results(run, result["step"]),
        "## Settings",
        _table(["setting", "value"], [[key, json.dumps(value)] for key, value in _settings(run).items()]),
        "## Using it",
        _requirements(run.recipe, result),
        *([f"A turn ends with {_escape(' or '.join(ends))}, at which generation stops."] if ends else []),
        f"On {result['checked_tokens']} tokens, its KL from the trained model is {result['kl']:.2g}.",
    ]
    return "\n\n".join(parts) + "\n"


def _describe(model: ModelName) -> list[str]:
    return [model.name if model.revision else Path(model.name).name, model.revision or "", _licence(model)]


def _licence(model: ModelName) -> str:
    """Read the licence from the metadata of a model's own card."""
    folder = Path(model.name).expanduser()
    try:
        if model.revision:
            card = Path(str(cached_file(model.name, "README.md", revision=model.revision)))
        elif not (card := folder / "README.md").exists() and folder.exists():
            return "none stated"
        block = REGEX_YAML_BLOCK.search(card.read_text("utf-8-sig"))
        metadata = dict((block and yaml.safe_load(block[2])) or {})
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        return "unknown: its card could not be read"
    stated = metadata.get("license_name") or metadata.get("license") or "none stated"
    return ", ".join(map(str, stated)) if isinstance(stated, list) else str(stated)


def _results(run: Run, step: int | None) -> str:
    before, after = run.evaluation(0), run.evaluation(step)
    if after is None:
        return "The run has no evaluation of this model."
    columns = [after] if before in (None, after) else [before, after]
    rows = [[label, *(each and metric_text(each, key) for each in columns)] for key, label in METRIC_LABELS.items()]
    table = _table(["", *(f"step {each['step']:,}" for each in columns if each)], [row for row in rows if all(row)])
    earlier = "" if after["step"] == step else f" The model of step {step:,} itself was not evaluated."
    note = f"Measured in training, on {after['loss_tokens']:,} held-out tokens. Each figure is a token's mean."
    return f"{table}\n\n{note}{earlier}"


def _settings(run: Run) -> dict[str, Any]:
    """The run's settings, from its identity, which holds no location and no secret."""
    identity, defaults = run.record["identity"], Recipe().model_dump(mode="json")
    measure, amount = run.record["length"]
    settings = {measure: amount} | (
        {} if measure == "rounds" else {"train.batch_tokens": run.recipe.train.batch_tokens}
    )
    for table in _SHOWN_IF_CHANGED:
        for key, value in identity.get(table, {}).items():
            if f"{table}.{key}" in _SHOWN or value != defaults[table].get(key):
                settings[f"{table}.{key}"] = value
    return settings


def _requirements(recipe: Recipe, result: dict[str, Any]) -> str:
    if result["format"] == "gguf":
        return f"It is a GGUF file in {result['dtype']}, for llama.cpp."
    needs = "It also has the older config keys that transformers 4.57 reads, where that has the architecture."
    if result["format"] == "compressed-tensors":
        needs = f"Its {recipe.student.quantize} weights need compressed-tensors, which vLLM comes with."
    elif recipe.student.quantize:
        needs = f"Its {recipe.student.quantize} weights need torchao" + (
            ", and its adapter peft." if recipe.lora.rank else "."
        )
    loads = f"It was written, and loaded again with `from_pretrained`, by transformers {transformers.__version__}."
    return f"Its floats are in {result['dtype']}. {loads} {needs}"


def _short(name: str) -> str:
    """Leave out the folders of a local path, which say nothing to a reader and may be private."""
    path = PurePosixPath(name)
    return path.name if name.startswith(("/", "~", ".")) or (path.suffix and "://" not in name) else name


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [list(map(_escape, header)), ["---"] * len(header), *(list(map(_escape, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape(text: str) -> str:
    """Write text so that Markdown shows it as it is, on one line. An underscore inside a word means nothing there."""
    line = html.escape(" ".join(printable(text).split()), quote=False)
    return re.sub(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])", lambda match: "\\" + match[0], line)
