"""A recipe: a TOML file, then flags, then `--set`, checked against one schema."""

import difflib
import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from cachepipe.config.base import Section
from cachepipe.config.data import DataSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.config.student import (
    EvalSettings,
    LogSettings,
    LoraSettings,
    LossSettings,
    OptimizerSettings,
    RoundsSettings,
    SampleSettings,
    StudentSettings,
    TrainSettings,
)
from cachepipe.config.teacher import CacheSettings, ImportSettings, TeacherSettings
from cachepipe.errors import InputError

Value = TypeVar("Value")


class Recipe(Section):
    """Everything that the commands can be told. Each command reads the sections that concern it."""

    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    cache: CacheSettings = Field(default_factory=CacheSettings)
    imports: ImportSettings = Field(default_factory=ImportSettings)
    storage: StorageSettings = Field(default_factory=StorageSettings)
    student: StudentSettings = Field(default_factory=StudentSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    loss: LossSettings = Field(default_factory=LossSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    sample: SampleSettings = Field(default_factory=SampleSettings)
    rounds: RoundsSettings = Field(default_factory=RoundsSettings)


def load_recipe(
    path: str | Path | None = None,
    flags: Mapping[str, object] | None = None,
    assignments: Sequence[str] = (),
    fallbacks: Sequence[str] = (),
) -> Recipe:
    """`flags` maps "section.key" to a value; the others hold "section.key=value". A fallback yields to all."""
    tree = _read(Path(path)) if path else {}
    for layer in (dict(flags or {}), dict(_assignment(text) for text in assignments)):
        # The two ways to give a run's length replace each other across layers.
        for given, other in (("steps", "epochs"), ("epochs", "steps")):
            if f"train.{given}" in layer and f"train.{other}" not in layer:
                _assign(tree, f"train.{other}", None)
        for key, value in layer.items():
            _assign(tree, key, value)
    for key, value in map(_assignment, fallbacks):
        _assign(tree, key, value, overwrite=False)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        problems = "\n".join(_explain(detail) for detail in error.errors())
        raise InputError(f"{problems}\n(in {path} or on the command line)" if path else problems) from None


def required(value: Value | None, flag: str, key: str) -> Value:
    if not value:
        raise InputError(f"Give {flag}, or set {key} in a recipe.")
    return value


def recipe_toml(recipe: Recipe, sections: Sequence[str]) -> str:
    """These sections, with every default written out, as a file that `--recipe` reads."""
    dumped = recipe.model_dump(mode="json", exclude_none=True)
    tables = (
        "\n".join([f"[{name}]", *(f"{key} = {_toml(value)}" for key, value in dumped[name].items())])
        for name in sections
    )
    return "\n\n".join(tables) + "\n"


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A line for each leaf in which two nested settings differ."""
    lines = []
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            lines += differences(before, after, f"{prefix}{key}.")
        elif before != after:
            was, now = ("unset" if value is None else json.dumps(value) for value in (before, after))
            lines.append(f"{prefix}{key} was {was}, and is now {now}")
    return lines


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Give the path of a .toml file.") from None
    except UnicodeDecodeError:
        raise InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"The recipe {path} is not valid TOML: {error}. Text needs quotes, and a path with backslashes single ones."
        ) from None


def _assignment(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text}: write it as section.key=value, such as optimizer.lr=3e-4.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value  # bare text, such as a path


def _assign(tree: dict[str, Any], key: str, value: object, *, overwrite: bool = True) -> None:
    *tables, name = key.split(".")
    for table in tables:
        tree = tree.setdefault(table, {})
        if not isinstance(tree, dict):
            raise InputError(f"Cannot set {key}: {table} is not a table.")
    if overwrite or name not in tree:
        tree[name] = value


def _keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += _keys(kind, f"{prefix}{name}.")
    return keys


def _explain(detail: ErrorDetails) -> str:
    key = ".".join(part for part in detail["loc"] if isinstance(part, str))
    if detail["type"] == "extra_forbidden":
        known = _keys(Recipe)
        elsewhere = [name for name in known if name.endswith("." + key.rpartition(".")[2].replace("-", "_"))]
        nearest = difflib.get_close_matches(key, elsewhere or known, n=1, cutoff=0)[0]
        return f"{key} is not a setting. Did you mean {nearest}?"
    if detail["type"] == "value_error":
        return f"{key}: {detail['msg'].removeprefix('Value error, ')}."
    if detail["type"] == "less_than_equal" and detail["ctx"]["le"] == 1:
        return f"{key} is a share from 0 to 1, so write 10% as 0.1, not as {detail['input']!r}."
    given = "" if key.startswith("storage.options") else f", not {detail['input']!r}"
    return f"{key}: {detail['msg']}{given}."
