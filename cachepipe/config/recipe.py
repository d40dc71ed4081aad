"""Load a recipe from a TOML file and the command line, validate it, and write or compare its settings."""

import difflib
import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, field_validator
from pydantic_core import ErrorDetails

from cachepipe.config.base import Section
from cachepipe.config.data import DataSettings
from cachepipe.config.derived import RetokenizeSettings, SelectSettings
from cachepipe.config.distill import DistillSettings
from cachepipe.config.evaluation import AnswerSettings
from cachepipe.config.migrate import migrate_recipe
from cachepipe.config.models import (
    DraftSettings,
    ExportSettings,
    LoraSettings,
    PruneSettings,
    StudentSettings,
)
from cachepipe.config.storage import StorageSettings
from cachepipe.config.teacher import CacheSettings, ImportSettings, RoutedTeacher, TeacherSettings
from cachepipe.config.training import (
    LENGTHS,
    EvalSettings,
    LogSettings,
    LossSettings,
    OptimizerSettings,
    RoundsSettings,
    SampleSettings,
    TrainSettings,
)
from cachepipe.errors import InputError

Value = TypeVar("Value")
Changes = Mapping[str, Mapping[str, Any]]  # table -> key -> value


class Recipe(Section):
    """Every setting, in sections. Each command reads only the sections that it needs."""

    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    teachers: list[RoutedTeacher] = Field(default=[])
    data: DataSettings = Field(default_factory=DataSettings)
    cache: CacheSettings = Field(default_factory=CacheSettings)
    select: SelectSettings = Field(default_factory=SelectSettings)
    imports: ImportSettings = Field(default_factory=ImportSettings)
    retokenize: RetokenizeSettings = Field(default_factory=RetokenizeSettings)
    storage: StorageSettings = Field(default_factory=StorageSettings)
    student: StudentSettings = Field(default_factory=StudentSettings)
    prune: PruneSettings = Field(default_factory=PruneSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    loss: LossSettings = Field(default_factory=LossSettings)
    draft: DraftSettings = Field(default_factory=DraftSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    answers: AnswerSettings = Field(default_factory=AnswerSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    export: ExportSettings = Field(default_factory=ExportSettings)
    sample: SampleSettings = Field(default_factory=SampleSettings)
    rounds: RoundsSettings = Field(default_factory=RoundsSettings)
    distill: DistillSettings = Field(default_factory=DistillSettings)

    def updated(self, changes: Changes) -> "Recipe":
        """Return the recipe with these values, which then count as set."""
        return self.model_copy(update={name: getattr(self, name).model_copy(update=changes[name]) for name in changes})

    def by_teacher(self) -> dict[str, "Recipe"]:
        """Map the name of each of `teachers` to a recipe that has that teacher as its `teacher`."""
        if self.teachers and self.teacher.model:
            raise InputError("There are both a --teacher (teacher.model) and [[teachers]].", "Leave one of them out.")
        try:
            own = {each.label: TeacherSettings.model_validate(each.over(self.teacher)) for each in self.teachers}
        except ValidationError as error:
            raise InputError(f"[[teachers]] with [teacher]: {explain(error.errors()[0])}") from None
        return {name: self.model_copy(update={"teacher": teacher}) for name, teacher in own.items()}

    @field_validator("teachers")
    @classmethod
    def _distinct_names(cls, teachers: list[RoutedTeacher]) -> list[RoutedTeacher]:
        names = [each.label.lower() for each in teachers]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two are called {repeated}. Give each its own source, and a `name` if those are alike")
        return teachers


def load_recipe(
    path: str | Path | None = None,
    flags: Mapping[str, object] | None = None,
    assignments: Sequence[str] = (),
    fallbacks: Sequence[str] = (),
) -> Recipe:
    """`merge_recipe`, with the `assignments` and `fallbacks` as a command line has them: "section.key=value"."""
    return merge_recipe(path, flags or {}, *(dict(map(parse_assignment, each)) for each in (assignments, fallbacks)))


def merge_recipe(
    path: str | Path | None,
    flags: Mapping[str, object],
    assignments: Mapping[str, object],
    fallbacks: Mapping[str, object] | None = None,
) -> Recipe:
    """Merge the settings and validate them. Raises an `InputError` with a line for each wrong one.

    From the lowest priority to the highest, they come from:

    - `fallbacks`: a map from "section.key" to a value, used only for keys that nothing else sets
    - `path`: a TOML file
    - `flags`: a map like the first
    - `assignments`: another, from `--set`
    """
    tree = migrate_recipe(read_toml(Path(path).expanduser())) if path else {}
    for overrides in (flags, assignments):
        # The ways to give a run's length exclude each other, so giving one here clears earlier values of all.
        if any(f"train.{key}" in overrides for key in LENGTHS):
            for key in LENGTHS:
                _assign(tree, f"train.{key}", None)
        for key, value in overrides.items():
            _assign(tree, key, value)
    for key, value in (fallbacks or {}).items():
        _assign(tree, key, value, overwrite=False)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        problems = "\n".join(explain(detail) for detail in error.errors())
        raise InputError(f"{problems}\n(in {path} or on the command line)" if path else problems) from None


def required(value: Value | None, flag: str, key: str) -> Value:
    """Return a setting that a command needs. If it is empty, tell the user which flag or recipe key gives it."""
    if not value:
        raise InputError(f"Give {flag}, or set {key} in a recipe.")
    return value


def recipe_toml(recipe: Recipe, sections: Sequence[str]) -> str:
    """Return these sections as TOML that `--recipe` can read, with every default written out."""
    dumped = recipe.model_dump(mode="json", exclude_none=True)
    tables = [(f"[{name}]", dumped[name]) for name in sections if name != "teachers"]
    if "teachers" in sections:  # their defaults come from [teacher], so they are not written out
        own = (each.model_dump(mode="json", exclude_none=True, exclude_unset=True) for each in recipe.teachers)
        tables += [("[[teachers]]", values) for values in own]
    lines = ([title, *(f"{key} = {_toml_value(value)}" for key, value in values.items())] for title, values in tables)
    return "\n\n".join(map("\n".join, lines)) + "\n"


def _toml_value(value: object) -> str:
    """Format one value as inline TOML. Strings, numbers and booleans are written as in JSON."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml_value(key)} = {_toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Give the path of a .toml file.") from None
    except UnicodeDecodeError:
        raise InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"The recipe {path} is nested too deeply. Check that it is the file you mean.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"The recipe {path} is not valid TOML: {error}. Put text in quotes, and use single quotes for backslashes."
        ) from None


def parse_assignment(text: str) -> tuple[str, object]:
    """Split "section.key=value" into its key and value. The value is read as TOML if it can be, and as text if not."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text}: write it as section.key=value, such as optimizer.lr=3e-4.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value  # bare text, such as a path


def _assign(tree: dict[str, Any], key: str, value: object, *, overwrite: bool = True) -> None:
    """Set a dotted key in nested dicts, creating the tables on the way."""
    *tables, name = key.split(".")
    for table in tables:
        tree = tree.setdefault(table, {})
        if not isinstance(tree, dict):
            raise InputError(f"Cannot set {key}: {table} is not a table.")
    if overwrite or name not in tree:
        tree[name] = value


def _dotted_keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    """List every table and setting under `model`, as dotted keys."""
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += _dotted_keys(kind, f"{prefix}{name}.")
    return keys


def explain(detail: ErrorDetails) -> str:
    """Turn one of pydantic's errors into a sentence that names the setting."""
    key = ".".join(part for part in detail["loc"] if isinstance(part, str))
    if detail["type"] == "extra_forbidden":
        known = _dotted_keys(Recipe)
        # Prefer a setting of the same name in another section, such as optimizer.lr for train.lr.
        suffix = "." + key.rpartition(".")[2].replace("-", "_")
        elsewhere = [name for name in known if name.endswith(suffix)]
        nearest = elsewhere or difflib.get_close_matches(key, known, n=1, cutoff=0)
        return f"{key} is not a setting. Did you mean {' or '.join(nearest)}?"
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}.".removeprefix(": ")
    if detail["type"] == "less_than_equal" and detail["ctx"]["le"] == 1:
        return f"{key} is a share from 0 to 1, so write 10% as 0.1, not as {detail['input']!r}."
    given = "" if key.startswith("storage.options") else f", not {detail['input']!r}"  # they may hold secrets
    return f"{key}: {detail['msg']}{given}."
