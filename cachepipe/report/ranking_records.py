"""Read what `runs` needs from a run's folder, in whatever state the run is. This module imports no torch."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, JsonValue

from cachepipe.config.migrate import command_of, engine_record, migrate_identity
from cachepipe.config.recipe import Recipe, load_recipe
from cachepipe.errors import InputError
from cachepipe.results.comparing import CurvePoint, RunStatus
from cachepipe.runtime.durable import lock_file

RUN = "run.json"
ANSWERS = "answers."  # starts the name of a metric that is a figure of the generated answers


class _Totals(BaseModel):
    steps: int
    tokens: int


class _Record(BaseModel):
    """The part of `run.json` that a ranking reads."""

    command: str | None = None
    identity: dict[str, Any]
    length: tuple[str, int]
    result: _Totals | None
    not_finite_at: int | None = None


class Best(BaseModel):
    """The content of `best/best.json`."""

    step: int
    metric: str


class _Line(BaseModel, extra="allow"):
    """A line of `metrics.jsonl`."""

    kind: str
    step: int
    tokens: int = 0  # so far
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class StoredRun:
    """What a run's folder holds."""

    path: Path
    command: str
    status: RunStatus
    identity: dict[str, Any]
    settings: dict[str, JsonValue]  # by dotted key
    best: Best | None
    lines: list[dict[str, Any]]  # of `metrics.jsonl`, without those of the training steps
    progress: list[tuple[int, int, float]]  # steps, tokens and seconds so far: at the start, and at each logged step

    def evaluations(self, metric: str) -> list[dict[str, Any]]:
        """Return the lines that gave a finite value of this metric, with that number as their `value`."""
        name, lines = metric.removeprefix(ANSWERS), [line for line in self.lines if line["kind"] == "eval"]
        values = [(line.get("answers", {}) if metric.startswith(ANSWERS) else line).get(name) for line in lines]
        pairs = zip(lines, values, strict=True)
        return [line | {"value": value} for line, value in pairs if isinstance(value, int | float)]

    def curve(self, metric: str) -> list[CurvePoint]:
        steps, tokens, seconds = zip(*self.progress, strict=True)
        return [
            CurvePoint(
                step=line["step"],
                tokens=round(np.interp(line["step"], steps, tokens)),
                seconds=float(np.interp(line["step"], steps, seconds)),
                value=line["value"],
            )
            for line in self.evaluations(metric)
        ]


def read_stored_run(path: Path) -> StoredRun:
    """Read a run. Raises an `InputError` if one of its records is damaged."""
    try:
        record = _Record.model_validate(json.loads((path / RUN).read_bytes()))
        identity = migrate_identity(record.identity)
        best = Best.model_validate_json(file.read_bytes()) if (file := path / "best/best.json").exists() else None
        lines = _read_lines(path / "metrics.jsonl")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"Its {RUN}, best.json or metrics.jsonl is damaged, or is not cachepipe's.") from None
    progress = _progress([line for line in lines if line.kind == "train"], record.result)
    return StoredRun(
        path=path,
        command=record.command or command_of(identity, record.length[0]),
        status=_status(path, record, last_step=progress[-1][0]),
        identity=identity,
        settings=_settings(path / "recipe.toml", identity),
        best=best,
        lines=[line.model_dump() for line in lines if line.kind != "train"],
        progress=progress,
    )


def _read_lines(path: Path) -> list[_Line]:
    """Read the metrics. The last line is left out if it is still being written, or if a kill truncated it."""
    *whole, rest = (path.read_bytes() if path.exists() else b"").split(b"\n")
    lines = [_Line.model_validate(json.loads(line)) for line in whole if line.strip()]
    with suppress(ValueError):
        lines.append(_Line.model_validate(json.loads(rest)))
    return lines


def _progress(lines: list[_Line], totals: _Totals | None) -> list[tuple[int, int, float]]:
    """Add up the training time. Steps that `log.every` left out are taken to be as fast as a logged neighbour."""
    if totals and totals.steps > (lines[-1].step if lines else 0):
        speed = lines[-1].tokens_per_second if lines else None
        lines = [*lines, _Line(kind="train", step=totals.steps, tokens=totals.tokens, tokens_per_second=speed)]
    progress = [(0, 0, 0.0)]
    for line in lines:
        _, tokens, seconds = progress[-1]
        seconds += (line.tokens - tokens) / line.tokens_per_second if line.tokens_per_second else 0
        progress.append((line.step, line.tokens, seconds))
    return progress


def _status(path: Path, record: _Record, *, last_step: int) -> RunStatus:
    """Tell how a run ended. A run that is told to stop saves its last step, and one that is killed does not."""
    if record.result:
        return "finished"
    if _is_locked(path / ".lock"):
        return "running"
    newest = max(path.glob("checkpoints/step-" + "[0-9]" * 8), default=None)
    if record.not_finite_at or not newest or (newest / "saved-on-error").exists():
        return "failed"
    return "stopped" if int(newest.name.removeprefix("step-")) >= last_step else "failed"


def _is_locked(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
            lock_file(file.fileno(), wait=False, shared=True)
    except BlockingIOError:
        return True
    return False


def _settings(path: Path, identity: dict[str, Any]) -> dict[str, JsonValue]:
    """Return a run's settings. The teacher's prompt and the engine's paths are replaced by hashes."""
    if not path.exists():  # the run ended while its model was loading
        tables = {name: identity[name] for name in Recipe.model_fields if isinstance(identity.get(name), dict)}
        tables.pop("data", None)  # an identity may hold the teacher's prompt there
    else:
        recipe = load_recipe(path)
        tables = recipe.model_dump(mode="json", include=recipe.model_fields_set - {"log"})
        for routed, values in zip(recipe.teachers, tables.pop("teachers", []), strict=True):
            tables[f"teachers.{routed.label}"] = values
        for teacher in (values for name, values in tables.items() if name.startswith("teacher")):
            prompt = teacher["system_prompt"]
            teacher["system_prompt"] = prompt and f"sha256 {hashlib.sha256(prompt.encode()).hexdigest()[:8]}"
            teacher["vllm"] = engine_record(teacher["vllm"])
        tables.get("train", {}).pop("out", None)
    return {f"{table}.{key}": value for table, values in tables.items() for key, value in values.items()}
