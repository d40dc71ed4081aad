"""Write the files that follow from the settings and the records: `python -m docs.generate`. A test checks them."""

import inspect
import json
import re
import textwrap
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, ByteSize

from cachepipe.cache.format.records import FORMAT, Manifest
from cachepipe.config.commands import COMMANDS, TOOLS, DryRunOptions
from cachepipe.config.data import SourceSettings
from cachepipe.config.distill import DistillOptions
from cachepipe.config.evaluation import EvalOptions
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import RoutedTeacher, TeacherSettings

ROOT = Path(__file__).parents[1]
KEYWORDS_HEADER = f'''\
"""Each function's keywords, which are also its command's flags.

Do not edit: `python -m docs.generate` writes this file from `config/commands.py` and the settings' fields.
`All...Keywords` adds the keyword that decides a function's return type, which its overloads declare themselves.
"""
# ruff: noqa: E501
# fmt: off

from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict

from cachepipe.api.flags import Flag, Location, Manifest, RecipeKeywords, Source

Tool = Literal[{json.dumps(TOOLS)[1:-1]}]
'''
COMMANDS_HEADER = """\
# Commands

<!-- Written by `python -m docs.generate` from cachepipe/config/commands.py. -->

Every command has a [Python function](api.md) whose keywords are its flags, with `_` for `-`. Most flags set a
key of the [recipe](settings.md). These flags are shared:

| flag | meaning |
|---|---|
| `--recipe FILE` | A TOML recipe. Flags override it. `demo` has no recipe. |
| `--set KEY=VALUE` | Override any setting of the recipe, such as `storage.local_size=50GB`. Repeatable. |
| `--json` | Print the function's result as one JSON object on stdout. Progress always goes to stderr. |

A command exits with 0 on success, with 2 if its input is wrong, and with 1 if it is stopped or otherwise fails.
"""
SETTINGS_HEADER = """\
# Settings

<!-- Written by `python -m docs.generate` from the schema in cachepipe/config. -->

A recipe is a TOML file with the tables below. `--recipe FILE` applies first, then flags, then `--set table.key=value`.
Paths are relative to the working directory. A list of names or numbers may also be written as `0,2,4`.

An unknown key is an error. A command ignores the tables of the file that it does not read, and the
[command reference](commands.md) lists those that it does. Otherwise an unused setting causes a warning or an error.

Settings marked †, and all of `[log]` and `[storage]`, may change when a training run resumes.
"""
# Python values that stand for more than their text, by the keyword that takes them.
OBJECTS = {"manifest": "Manifest", "like": "Manifest", "reuse": "Manifest", "data": "Source", "test": "Source"}
METAVARS = dict.fromkeys(("system_prompt", "examples", "json_schema", "test"), "FILE")
METAVARS |= {"choices": "A,B,C", "answer_pattern": "REGEX", "scorer": "FILE:FUNCTION"}
BARE = {"for_draft": "eagle3"}  # the flags that may stand without a value, or be True in Python
# Keywords that decide a function's return type. The function declares them itself, for its overloads.
OVERLOADED = {DryRunOptions: "dry_run", DistillOptions: "dry_run", EvalOptions: "student"}


def fields_of(command):
    """Return the field behind each of a command's keywords."""
    command.options.model_rebuild()
    fields = {}
    for keyword, key in command.flags.items():
        table, name = key.split(".")
        Recipe.model_fields[table].annotation.model_rebuild()
        fields[keyword] = Recipe.model_fields[table].annotation.model_fields[name]
    options = command.options.model_fields
    return fields | options if OVERLOADED.get(command.options) == "dry_run" else options | fields


def alternatives(annotation):
    """Flatten unions and `Annotated`, to the types that a value may have and the metadata that they carry."""
    if get_origin(annotation) not in (Union, UnionType, Annotated):
        return [] if annotation is NoneType else [annotation]
    return [each for part in get_args(annotation) for each in alternatives(part)]


def choices_of(field):
    return tuple(
        each for kind in alternatives(field.annotation) if get_origin(kind) is Literal for each in get_args(kind)
    )


def default_of(field):
    """Return a field's default as a user would type it, or None if there is none to show."""
    if field.is_required() or field.default in (None, [], {}):
        return None
    if isinstance(field.default, ByteSize):
        return f'"{field.default.human_readable(decimal=field.default % 2**20 > 0).replace(".0", "")}"'
    return json.dumps(field.default)


def meaning_of(field, override=None):
    return override or " ".join(field.description.split())


def flag_of(keyword, field):
    """Return a keyword's Python type, the type of each value on the command line, its metavar, and if it repeats."""
    kinds = alternatives(field.annotation)
    items = [each for kind in kinds if get_origin(kind) is list for each in alternatives(get_args(kind)[0])]
    parses_text = any(isinstance(each, BeforeValidator) for each in (*kinds, *field.metadata))
    if choices := choices_of(field):
        literal = f"Literal[{json.dumps(choices)[1:-1]}]"
        if keyword in BARE:
            return f"bool | {literal}", choices, None, False
        return (literal, str, f"[{'|'.join(choices)}]", False) if parses_text else (literal, choices, None, False)
    if bool in kinds:
        return "bool", bool, None, False
    if ByteSize in kinds:
        return "int | str", str, "SIZE", False
    if int in kinds:
        return ("int | str", str, "N", False) if parses_text else ("int", int, "N", False)
    if float in (*kinds, *items):
        return "float | Sequence[float]" if items else "float", float, "X", bool(items)
    one = "int | str" if int in items or keyword == "hidden" else "str" if keyword.endswith("_field") else "Location"
    one = OBJECTS.get(keyword, one)
    metavar = METAVARS.get(keyword, keyword.rpartition("_")[2].upper())
    return f"{one} | Sequence[{one}]" if items else one, str, metavar, bool(items)


def shown_default(command, keyword, field):
    """Return the default to show for a flag. A description that has its own words for the default gets none."""
    is_described = "default" in meaning_of(field, command.help.get(keyword))
    return None if is_described or isinstance(field.default, bool) else (default_of(field) or "").strip('"') or None


def keywords_module():
    classes = []
    for command in COMMANDS:
        lines = {}
        for keyword, field in fields_of(command).items():
            python, kind, metavar, multiple = flag_of(keyword, field)
            text = meaning_of(field, command.help.get(keyword)).replace("`", "") + " Repeatable." * multiple
            text += f" [default: {default}]" if (default := shown_default(command, keyword, field)) else ""
            kind = kind.__name__ if isinstance(kind, type) else f"({json.dumps(kind)[1:-1]})"
            flag = [json.dumps(text), kind, *([json.dumps(metavar)] if metavar else []), *["multiple=True"] * multiple]
            flag += [f'bare="{BARE[keyword]}"'] if keyword in BARE else []
            lines[keyword] = f"    {keyword}: Annotated[{python} | None, Flag({', '.join(flag)})]\n"
        name, base = command.name.title(), "RecipeKeywords" if command.reads else "TypedDict"
        own = lines.pop(OVERLOADED.get(command.options), None)
        classes.append(f"class {name}Keywords({base}, total=False):\n{''.join(lines.values())}")
        classes += [f"class All{name}Keywords({name}Keywords, total=False):\n{own}"] if own else []
    return "\n\n".join([KEYWORDS_HEADER, *classes])


def commands_page():
    from cachepipe.cli.main import main  # only now, since it reads the keywords that were just written

    sections = []
    for command in COMMANDS:
        parsed = main.commands[command.name]
        summary, _, examples = inspect.cleandoc(parsed.help).partition("\b\n")
        arguments = "".join(f" {each.name.upper()}" for each in parsed.params if each.param_type_name == "argument")
        lines = [f"## `cachepipe {command.name}{arguments}`", "", summary.strip(), ""]
        lines += ["```sh", textwrap.dedent(examples.partition("\n")[2]), "```", ""]
        lines += ["| flag | recipe key | default | meaning |", "|---|---|---|---|"]
        for keyword, field in fields_of(command).items():
            key, default = command.flags.get(keyword), shown_default(command, keyword, field)
            meaning = with_choices(meaning_of(field, command.help.get(keyword)), field)
            cells = (f"`{each}`" if each else "" for each in ("--" + keyword.replace("_", "-"), key, default))
            lines.append(f"| {' | '.join(cells)} | {meaning}{' Repeatable.' * flag_of(keyword, field)[3]} |")
        whole = [f"`[{name}]`" for name in command.reads if "." not in name]
        partly = [
            f"`[{table}]`" for table in dict.fromkeys(name.split(".")[0] for name in command.reads if "." in name)
        ]
        reads = (f" It reads {', '.join(whole)}" + f", and parts of {', '.join(partly)}" * bool(partly) + ".") * bool(
            whole
        )
        sections.append("\n".join([*lines, "", f"Python: `cachepipe.{command.function}`.{reads}"]) + "\n")
    return "\n".join([COMMANDS_HEADER, *sections])


def with_choices(meaning, field):
    choices = [f"`{choice}`" for choice in choices_of(field)]
    are_named = all(choice in meaning or choice == f"`{field.default}`" for choice in choices)
    return meaning if are_named else f"{meaning} One of {', '.join(choices)}."


def section(title, model, *, of_runs=True, beyond=()):
    model.model_rebuild()
    lines = [f"## `{title}`", "", " ".join(model.__doc__.split()), "", "| key | default | meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        if name in beyond:
            continue
        mark = " †" * (of_runs and name in model.changeable())
        default = None if re.search("[Bb]y default|default is", meaning_of(field)) else default_of(field)
        lines.append(
            f"| `{name}`{mark} | {f'`{default}`' if default else ''} | {with_choices(meaning_of(field), field)} |"
        )
    return "\n".join(lines) + "\n"


def settings_page():
    tables = []
    for name, field in Recipe.model_fields.items():
        if name == "teachers":
            tables.append(section("[[teachers]]", RoutedTeacher, beyond=TeacherSettings.model_fields))
            continue
        tables.append(section(f"[{name}]", field.annotation, of_runs=name != "teacher"))
        if name == "data":
            tables.append(section("[[data.sources]]", SourceSettings))
    return "\n".join([SETTINGS_HEADER, *tables])


def manifest_schema():
    schema = Manifest.model_json_schema()
    envelope = {"checksum": {"type": "string", "pattern": "^[0-9a-f]{32}$"}, "format": {"const": FORMAT}}
    schema |= {"properties": envelope | schema["properties"], "required": [*envelope, *schema["required"]]}
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"


GENERATED = {
    "cachepipe/api/keywords.py": keywords_module,
    "docs/commands.md": commands_page,
    "docs/settings.md": settings_page,
    "manifests/manifest.schema.json": manifest_schema,
}

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (ROOT / name).write_text(make())
