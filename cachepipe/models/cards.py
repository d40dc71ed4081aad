"""Read a model's lineage from its files, and write the part of a model card that shows a lineage."""

import html
import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from transformers.utils.hub import cached_file

from cachepipe.core.lineage import FILE, NO_LICENCE, Ancestor, Lineage
from cachepipe.models.loading import ModelSource
from cachepipe.runtime.logs import printable

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")  # a folder in the Hub's local cache
_UNTELLING_NAME = re.compile(r"(final|best|checkpoint|step|adapter|merged)?[-_]?\d*")


def lineage_of(source: ModelSource) -> Lineage:
    """Read a model's lineage. The model itself is the last of the `bases`, unless its entry would add nothing."""
    own = read_lineage(str(source.folder or source.name), source.revision, is_teacher=source.role == "teacher")
    base = source.adapter_base
    if base in (None, str(source.folder)) or own.history or any(model.name == base for model in own.bases):
        return own
    return stated_lineage(str(base)) + own


def read_lineage(name: str, revision: str | None, *, is_teacher: bool = False) -> Lineage:
    """Read the lineage of a Hub model if `revision` is given, and otherwise of a folder, which need not exist."""
    if revision:
        return _with_files(Ancestor(name=name, is_on_hub=True, revision=revision), name)
    folder = Path(name).expanduser().resolve()
    if snapshot := _SNAPSHOT.search(str(folder)):
        model = Ancestor(name=snapshot[1].replace("--", "/"), is_on_hub=True, revision=snapshot[2])
        return _with_files(model, str(folder)) if (folder / "README.md").exists() else Lineage(models=(model,))
    shown = "a local model" if _UNTELLING_NAME.fullmatch(folder.name) else folder.name
    if not folder.is_dir():
        return Lineage(models=(Ancestor(name=shown),))
    lineage = _with_files(Ancestor(name=shown), str(folder))
    *earlier, own = lineage.models
    if not lineage.history:
        return lineage
    # cachepipe made this model, so the name of its source model is more informative than the name of its folder.
    if own.licence != NO_LICENCE or is_teacher:
        origin = next((each.name for each in reversed(earlier) if each.role in ("student", "architecture")), shown)
        earlier.append(own.model_copy(update={"name": f"{origin} ({', '.join(lineage.history)})"}))
    return lineage.model_copy(update={"models": tuple(earlier)})


def with_licences(lineage: Lineage) -> Lineage:
    """Return the lineage with missing licences filled in, by downloading the cards of its Hub models."""
    completed = lineage.model_copy(update={"models": ()})
    for model in lineage.models:
        read = Lineage(models=(model,))
        if model.is_on_hub and model.licence is None:
            read = _with_files(model.model_copy(update={"role": "student"}), model.name)
            read = read if model.role == "student" else read.as_role(model.role)
        completed = completed + read.model_copy(update={"history": ()})
    return completed.model_copy(update={"history": lineage.history})


def _with_files(model: Ancestor, location: str) -> Lineage:
    """Read a model's licence from its card, and its ancestors from `lineage.json` or, failing that, from the card."""
    is_folder = location != model.name
    find = partial(cached_file, location, revision=None if is_folder else model.revision)
    try:
        card = find("README.md", _raise_exceptions_for_missing_entries=not is_folder)
        record = find(FILE, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False)
        block = card and REGEX_YAML_BLOCK.search(Path(card).read_text("utf-8-sig"))
        metadata = dict((block and yaml.safe_load(block[2])) or {})
        earlier = Lineage.model_validate_json(Path(record).read_bytes()) if record else None
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        return Lineage(models=(model,))
    if earlier is None and not model.is_on_hub:
        stated = (stated_lineage(name) for name in _listed(metadata.get("base_model")) if _is_hub_id(name))
        earlier = _without_record(Path(location)) or sum(stated, Lineage())
    licence = ", ".join(_listed(metadata.get("license_name") or metadata.get("license"))) or NO_LICENCE
    earlier = earlier or Lineage()
    return earlier.model_copy(update={"models": (*earlier.models, model.model_copy(update={"licence": licence}))})


def stated_lineage(name: str) -> Lineage:
    """Return the lineage of a folder or a Hub id, without contacting the Hub. `with_licences` fetches Hub cards."""
    if _is_hub_id(name):
        return Lineage(models=(Ancestor(name=name, is_on_hub=True),))
    return read_lineage(name, None)


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def _without_record(folder: Path) -> Lineage | None:
    """Reconstruct the lineage of a trained or pruned model that has no `lineage.json`, from its run's records."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        run = json.loads((folder.parent / "provenance/provenance.json").read_bytes())
        if re.fullmatch(r"final|best(-.*)?", folder.name):
            teachers = (named_lineage(each["name"], each["revision"]) for each in run["origins"]["teachers"])
            student = named_lineage(run["student"]["name"], run["student"]["revision"], is_teacher=False)
            return student.after("trained", teachers, run["origins"]["sources"])
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        whole = json.loads((folder / "prune.json").read_bytes())["result"]["student"]
        return stated_lineage(whole).after("pruned", (), ())
    return None


def named_lineage(name: str, revision: str | None, *, is_teacher: bool = True) -> Lineage:
    """Return the lineage of a model that is known only by name and revision, without contacting the Hub."""
    return Lineage.of_one(name, revision) if revision else read_lineage(name, None, is_teacher=is_teacher)


def _listed(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]


def card_start(lineage: Lineage, title: str, summary: str, **metadata: Any) -> list[str]:
    """Return the first paragraphs of a model card in Markdown: its metadata, its title, its models and its data."""
    metadata |= {"base_model": lineage.hub_base} if lineage.hub_base else {}
    steps = [f"{step} again" if (step,) == lineage.history[:n][-1:] else step for n, step in enumerate(lineage.history)]
    rows = [
        [model.role, model.name, model.revision or "", model.licence or "unknown: its card could not be read"]
        for model in sorted(lineage.models, key=lambda model: not model.role.startswith("teacher"))
    ]
    return [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {escape(title)}",
        summary,
        "## Models",
        table(["role", "model", "revision", "licence"], rows),
        "The licences are those that the models' own cards state. Check their terms, and those of the data.",
        *([f"It was {escape(', then '.join(steps))}."] if len(steps) > 1 else []),
        "## Data",
        "\n".join(f"- {escape(source)}" for source in lineage.sources) or "The caches name no source.",
    ]


def write_card(lineage: Lineage, folder: Path, title: str, summary: str, **metadata: Any) -> None:
    """Write `lineage.json` and a short card, for a model that needs no export."""
    lineage.write(folder)
    (folder / "README.md").write_text("\n\n".join(card_start(lineage, title, summary, **metadata)) + "\n", "utf-8")


def table(header: list[str], rows: list[list[Any]]) -> str:
    """Format a Markdown table, escaping each cell."""
    lines = [list(map(escape, header)), ["---"] * len(header), *(list(map(escape, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(text: str) -> str:
    """Escape text for Markdown and put it on one line. Underscores inside a word need no escaping."""
    line = html.escape(" ".join(printable(text).split()), quote=False)
    return re.sub(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])", lambda match: "\\" + match[0], line)
