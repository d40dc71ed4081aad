"""Merge and validate one call's arguments into a recipe and options."""

import difflib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

from pydantic import ValidationError

from cachepipe.config import commands
from cachepipe.config.commands import Command, OptionsT
from cachepipe.config.evaluation import EvalOptions
from cachepipe.config.models import QUANTIZATION, WEIGHT_CHANGES
from cachepipe.config.recipe import Recipe, explain, merge_recipe, read_toml
from cachepipe.config.teacher import ENGINE_KEYS, TeacherSettings
from cachepipe.config.unused import check_unused
from cachepipe.errors import InputError

log = logging.getLogger(__name__)
_EVAL_GENERATE = replace(commands.EVAL, name="eval --generate")  # unlike plain `eval`, it may run an engine


class UnknownKeywordError(InputError, TypeError):
    """A keyword that is not a flag of the command. It is also a `TypeError`, which is what Python raises for one."""


@dataclass(frozen=True)
class Arguments:
    """What a user gave to a command, from the lowest priority to the highest."""

    fallbacks: Mapping[str, Any] = field(default_factory=dict)  # by recipe key; the Makefile's defaults
    recipe: str | None = None  # a TOML file
    keywords: Mapping[str, Any] = field(default_factory=dict)  # the flags, with `_` for `-`
    settings: Mapping[str, Any] = field(default_factory=dict)  # by recipe key, from `--set`


@dataclass(frozen=True)
class Resolved(Generic[OptionsT]):
    """The validated settings of one call."""

    recipe: Recipe
    options: OptionsT
    teacher_samples: bool = False  # for `sample`: whether the teacher answers, and not the student
    typed: Collection[str] = ()  # the recipe's keys that flags or `--set` gave


def resolve(command: Command[OptionsT], arguments: Arguments) -> Resolved[OptionsT]:
    """Merge and validate a call's arguments. Warns of the settings that have no effect, or refuses them."""
    options = _options(command, arguments.keywords)
    flags = {command.flags[name]: value for name, value in arguments.keywords.items() if name in command.flags}
    flags |= options.recipe_values()
    recipe = merge_recipe(arguments.recipe, flags, arguments.settings, arguments.fallbacks)
    typed = [*flags, *arguments.settings]

    teacher_samples = command is commands.SAMPLE and _teacher_samples(recipe, flags)
    generates = isinstance(options, EvalOptions) and options.generate
    variant = commands.SAMPLE_TEACHER if teacher_samples else _EVAL_GENERATE if generates else command
    check_unused(variant, recipe, typed)
    if command is commands.TRAIN and not recipe.answers.data and (keys := _in_table("data", typed)):
        log.warning("data.%s has no effect on `cachepipe train` without answers.data.", keys[0])
    if isinstance(options, EvalOptions):
        _warn_of_eval_flags(recipe, options, typed)
        _check_answer_flags(recipe, options, typed)
    elif command is commands.TRAIN and not recipe.answers.in_training and (keys := _in_table("answers", typed)):
        log.warning("answers.%s has no effect without answers.data or answers.held_out.", keys[0])

    if (command is commands.SAMPLE and not teacher_samples) or (generates and "teacher.model" not in flags):
        recipe = _with_typed_engine(recipe, _in_table("teacher", typed))
    if command in (commands.SAMPLE, commands.EVAL):
        recipe = _without_file_changes(recipe, _in_table("student", typed))
    elif arguments.recipe:
        recipe = _without_repeated_changes(recipe, _in_table("student", typed))
    return Resolved(recipe, options, teacher_samples, typed)


def _options(command: Command[OptionsT], keywords: Mapping[str, Any]) -> OptionsT:
    """Validate the keywords that set no key of the recipe."""
    known = [*command.flags, *command.options.model_fields]
    if unknown := next((name for name in keywords if name not in known), None):
        nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(unknown, known, 1))
        advice = ' Any key of a recipe goes in settings=, as in {"storage.local_size": "50GB"}.' * bool(command.reads)
        raise UnknownKeywordError(f"`cachepipe {command.name}` has no flag {unknown}.{nearest}{advice}")
    try:
        return command.options.model_validate({key: keywords[key] for key in keywords if key not in command.flags})
    except ValidationError as error:
        raise InputError("\n".join(map(explain, error.errors()))) from None


def _teacher_samples(recipe: Recipe, flags: Collection[str]) -> bool:
    """Decide which model answers in `sample`: the one that has a flag, or else the recipe's student if it has one."""
    if "teacher.model" in flags:
        if "student.model" in flags:
            raise InputError("One model answers. Give --teacher or --student, and not both.")
        return True
    if not (recipe.student.model or recipe.teacher.model):
        raise InputError("Give --teacher or --student, the model that answers.")
    if recipe.student.model and recipe.teacher.model and "student.model" not in flags:
        log.warning("The recipe's student, %s, answers. For its teacher, pass --teacher.", recipe.student.model)
    return not recipe.student.model


def _warn_of_eval_flags(recipe: Recipe, options: EvalOptions, typed: Collection[str]) -> None:
    if "student.model" not in typed and recipe.train.out and (final := Path(recipe.train.out, "final")).is_dir():
        student = Path(recipe.student.model or "").expanduser().resolve()
        if not student.is_relative_to(final.parent.resolve()):
            log.warning("This is the recipe's student before training. For the trained one, pass --student %s.", final)
    for_students = ENGINE_KEYS if options.generate else ()
    keys = [key for key in _in_table("teacher", typed) if key.partition(".")[0] not in for_students]
    if not options.teacher and keys:
        log.warning("teacher.%s has no effect on `cachepipe eval` without --teacher.", keys[0])
    if options.max_groups and not (options.by or options.html):
        log.warning("--max-groups has no effect without --by.")


def _check_answer_flags(recipe: Recipe, options: EvalOptions, typed: Collection[str]) -> None:
    """Refuse the settings for judging answers without `--generate`, and warn of those that it does not use."""
    if not options.generate and (keys := _in_table("answers", typed)):
        raise InputError(f"answers.{keys[0]} is for judging generated answers. Add --generate.")
    reads_data = options.generate and recipe.answers.data
    for key in typed:
        if key in ("answers.best", "answers.held_out", "data.sources", "data.max_rows"):
            log.warning("%s has no effect on `cachepipe eval`.", key)
        elif key.startswith("data.") and not reads_data:
            log.warning("%s has no effect on `cachepipe eval` without --generate and --data.", key)
    if reads_data and not options.caches(recipe.eval.manifest, recipe.train.manifests):
        given = {"--by": options.by, "--max-tokens": options.max_tokens}
        given |= {key: 1 for key in typed if key.startswith("loss.") or key == "train.micro_batch_tokens"}
        for name in (name for name, value in given.items() if value):
            log.warning("%s is for the per-token figures, and has no effect without --manifest.", name)


def _in_table(table: str, keys: Collection[str]) -> list[str]:
    return [key.removeprefix(f"{table}.") for key in keys if key.startswith(f"{table}.")]


def _with_typed_engine(recipe: Recipe, typed: Collection[str]) -> Recipe:
    """Ignore the recipe file's engine settings when a student samples, since they describe the teacher."""
    vllm = {
        key: value
        for key, value in recipe.teacher.vllm.items()
        if any(f"vllm.{key}.".startswith(f"{each}.") or each.startswith(f"vllm.{key}.") for each in typed)
    }
    engine = {key: getattr(recipe.teacher, key) for key in ENGINE_KEYS if key in typed} | {"vllm": vllm}
    return recipe.model_copy(update={"teacher": TeacherSettings.model_validate(engine)})


def _without_file_changes(recipe: Recipe, typed: Collection[str]) -> Recipe:
    """For `eval` and `sample`: drop the recipe file's changes to its student, such as `keep_layers`.

    They are dropped if another student is typed, or if the student is the result of a run, which has them already.
    """
    folder = Path(recipe.student.model or "").expanduser()
    is_result = folder.name in ("final", "best") and (folder.parent / "run.json").exists()
    if "model" not in typed and not (is_result or folder.match("set-aside/final*")):
        return recipe
    kept = [*typed, *QUANTIZATION] if "quantize" in typed else typed
    return recipe.model_copy(update={"student": recipe.student.unchanged(except_for=kept)})


def _without_repeated_changes(recipe: Recipe, typed: Collection[str]) -> Recipe:
    """For training: if the typed student came from a run, drop the file's weight changes that the run already made."""
    folder = Path(recipe.student.model or "").expanduser().resolve()
    runs = [parent for parent in folder.parents[:2] if (parent / "run.json").exists()]
    if "model" not in typed or not (folder.is_dir() and runs) or not (used := runs[0] / "recipe.toml").exists():
        return recipe
    made, given = read_toml(used).get("student", {}), recipe.student.changes()
    repeated = [key for key in WEIGHT_CHANGES if key in given and made.get(key) == given[key] and key not in typed]
    if not repeated:
        return recipe
    log.info("%s was made with student.%s, which is not applied again.", folder, " and student.".join(repeated))
    return recipe.model_copy(update={"student": recipe.student.unchanged(except_for=set(given) - set(repeated))})
