"""Make a click command from a function's keywords, and print what the command returns."""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_type_hints

import click

from cachepipe.api.flags import Assignments, Flag

if TYPE_CHECKING:
    from cachepipe.results.base import Result

_OF_RECIPE = ("recipe", "settings")  # the keywords of `--recipe` and `--set`


@dataclass(frozen=True)
class Printout:
    """What a command prints: `result` with `--json`, and `text` without it."""

    result: "Result"
    text: str
    exit_code: int = 0
    then: Callable[[], None] | None = None  # runs after printing, as `serve` needs


def command(
    name: str, keywords: type, *arguments: click.Argument
) -> Callable[[Callable[..., Printout | None]], click.Command]:
    """Turn a function into a command with one flag for each of `keywords`. The function's docstring is the help.

    The function receives the `arguments`, and the keywords of the flags that were given. It returns None to print
    nothing, as ranks above 0 do.
    """
    hints = get_type_hints(keywords, include_extras=True)
    options = [_option(keyword, hint.__metadata__[0]) for keyword, hint in hints.items() if keyword not in _OF_RECIPE]
    takes_recipe = "recipe" in hints

    def decorate(function: Callable[..., Printout | None]) -> click.Command:
        @functools.wraps(function)
        def run(as_json: bool, **values: Any) -> None:
            if takes_recipe:
                values["settings"] = _settings(values.pop("assignments"), values.pop("fallbacks"))
            with redirect_stdout(sys.stderr):  # keep what libraries print out of the result
                printout = function(**{key: value for key, value in values.items() if value not in (None, ())})
            if printout:
                _show(printout, as_json=as_json)

        summary = (function.__doc__ or "").partition("\n")[0].partition(". ")[0].removesuffix(".") + "."
        parameters = [*arguments, *options, *_shared_options(takes_recipe=takes_recipe)]
        return click.Command(name, callback=run, params=parameters, help=function.__doc__, short_help=summary)

    return decorate


def _option(keyword: str, flag: Flag) -> click.Option:
    """Make an option without a default, so that leaving it out keeps the value from the recipe or the schema."""
    names = ["--" + keyword.replace("_", "-"), keyword]
    if flag.type is bool:
        return click.Option(names, is_flag=True, default=None, help=flag.help)
    kind = click.Choice(flag.type) if isinstance(flag.type, tuple) else flag.type
    if flag.bare:
        return click.Option(names, type=kind, is_flag=False, flag_value=flag.bare, help=flag.help)
    return click.Option(names, type=kind, metavar=flag.metavar, multiple=flag.multiple, help=flag.help)


def _shared_options(*, takes_recipe: bool) -> Iterator[click.Option]:
    if takes_recipe:
        yield click.Option(["--recipe"], metavar="FILE", help="A TOML recipe. Flags override it.")
        any_setting = "Override any setting of the recipe, such as storage.local_size=50GB. Repeatable."
        yield click.Option(["--set", "assignments"], multiple=True, metavar="KEY=VALUE", help=any_setting)
        yield click.Option(["--fallback", "fallbacks"], multiple=True, hidden=True)  # the Makefile's defaults
    yield click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object on stdout, and nothing else.")


def _settings(assignments: tuple[str, ...], fallbacks: tuple[str, ...]) -> Assignments:
    from cachepipe.config.recipe import parse_assignment

    settings = Assignments(map(parse_assignment, assignments))
    settings.fallbacks = dict(map(parse_assignment, fallbacks))
    return settings


def _show(printout: Printout, *, as_json: bool) -> None:
    click.echo(json.dumps(printout.result.to_dict()) if as_json else printout.text)
    if printout.then:
        printout.then()
    if printout.exit_code:
        raise click.exceptions.Exit(printout.exit_code)
