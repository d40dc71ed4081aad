"""What the commands share: flags that stand for settings of the recipe, and printing."""

import functools
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import click

from cachepipe.logs import printable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Outcome:
    """What a command has to say, as one object for `--json` and as text for people."""

    fields: dict[str, Any]
    text: str
    exit_code: int = 0
    then: Callable[[], None] | None = None  # for a command that goes on after it has spoken


def setting(flag: str, key: str, description: str, **options: Any) -> Decorator:
    """A flag that sets `key` of the recipe."""
    if not options.get("multiple"):
        options["default"] = None
    if options.get("type") in (int, float):
        options.setdefault("metavar", "N" if options["type"] is int else "X")
    return click.option(flag, key.replace(".", "__"), help=description, **options)


def stacked(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda done, decorator: decorator(done), reversed(decorators), function)


def with_recipe(command: Callable[..., Outcome | None]) -> Callable[..., None]:
    """Adds --recipe, --set and --json. The command gets the recipe first, and its outcome is printed."""

    @click.option("--recipe", "recipe_file", metavar="FILE", help="A TOML recipe. Flags override it.")
    @click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any setting, such as storage.local_size=50GB."
    )
    @click.option("--fallback", "fallbacks", multiple=True, hidden=True)  # the Makefile's defaults
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout, and nothing else.")
    @functools.wraps(command)
    def run(
        recipe_file: str | None,
        assignments: tuple[str, ...],
        fallbacks: tuple[str, ...],
        as_json: bool,
        **arguments: Any,
    ) -> None:
        from cachepipe.config.recipe import load_recipe

        flags = {
            name.replace("__", "."): list(value) if isinstance(value, tuple) else value
            for name, value in arguments.items()
            if "__" in name and value is not None and value != ()
        }
        recipe = load_recipe(recipe_file, flags, assignments, fallbacks)
        with redirect_stdout(sys.stderr):  # libraries print too
            outcome = command(recipe, **{name: value for name, value in arguments.items() if "__" not in name})
        show(outcome, as_json=as_json)

    return run


def show(outcome: Outcome | None, *, as_json: bool) -> None:
    if outcome is None:
        return
    click.echo(json.dumps(outcome.fields) if as_json else outcome.text)
    if outcome.then:
        outcome.then()
    if outcome.exit_code:
        raise click.exceptions.Exit(outcome.exit_code)


def table(rows: dict[str, object]) -> str:
    shown = {name: value for name, value in rows.items() if value is not None}
    width = max(map(len, shown))
    return "\n".join(f"{name:<{width}}  {printable(str(value))}" for name, value in shown.items())


manifest_argument = click.argument("manifest")
student_flag = setting("--student", "student.model", "A Hub id or a folder.", metavar="MODEL")
teacher_flag = setting("--teacher", "teacher.model", "A Hub id or a folder.", metavar="MODEL")
data_flags = stacked(
    setting(
        "--data",
        "data.sources",
        "A file, folder, glob, URL or Hub data set. Repeat it for several.",
        multiple=True,
        metavar="SOURCE",
    ),
    setting("--text-field", "data.text_field", "The field that holds plain text.", metavar="NAME"),
    setting("--prompt-field", "data.prompt_field", "The field that holds the prompt.", metavar="NAME"),
    setting("--reply-field", "data.reply_field", "The field that holds the reply.", metavar="NAME"),
    setting(
        "--chat-template", "data.chat_template", "A Jinja file to use in place of the tokenizer's.", metavar="FILE"
    ),
    setting(
        "--learn",
        "data.learn",
        "What is learned in a chat. [assistant]",
        type=click.Choice(["assistant", "last", "each", "everything"]),
    ),
    setting("--shuffle", "data.shuffle", "Shuffle the rows, before --max-rows applies.", is_flag=True),
    setting("--skip-bad-rows", "data.skip_bad_rows", "Skip and count broken rows.", is_flag=True),
    setting("--max-length", "data.max_length", "The most tokens in a document. [2048]", type=int),
    setting("--max-rows", "data.max_rows", "Use only this many rows.", type=int),
    setting("--eval-fraction", "data.eval_fraction", "The share of rows held out. [0.01]", type=float),
)
