"""Turn a call's keywords into a recipe."""

import difflib
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_type_hints

from cachepipe.config.recipe import Recipe, merge_recipe
from cachepipe.config.unused import warn_of_unused
from cachepipe.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


class UnknownKeywordError(InputError, TypeError):
    """A keyword that is no flag of the command. It is also the error that Python raises for one."""


class Assignments(dict[str, Any]):
    """The `settings` of a command line: its `--set`, and the Makefile's `fallbacks` for keys that nothing sets."""

    fallbacks: Mapping[str, Any] = {}


def recipe_keys(flags: type) -> dict[str, str]:
    """Return the recipe's key for each keyword that sets one."""
    hints = get_type_hints(flags, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def listing(flags: type) -> Callable[[Function], Function]:
    """Show each of `flags` in a function's signature, in place of its `**flags`, so that a notebook completes them."""

    def decorate(function: Function) -> Function:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        listed = [inspect.Parameter(name, keyword, default=None) for name in get_type_hints(flags)]
        parameters = sorted([*listed, *own], key=lambda parameter: parameter.kind)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate


def recipe_of(
    command: str, flags: type, keywords: Mapping[str, Any], more: Mapping[str, Any] | None = None
) -> tuple[Recipe, list[str]]:
    """Return the recipe of a call, and the keys that the call itself sets. A keyword that is None sets nothing.

    `more` has further flags, by their keys in the recipe.
    """
    keys = recipe_keys(flags)
    known = get_type_hints(flags)
    if name := next((name for name in keywords if name not in known), None):
        nearest = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))
        raise UnknownKeywordError(
            f"`cachepipe {command}` has no flag {name}.{nearest} Any key of a recipe goes in settings=, as in "
            '{"storage.local_size": "50GB"}.'
        )
    given = {keys[name]: plain(value) for name, value in keywords.items() if name in keys and value is not None}
    given |= more or {}
    settings = keywords.get("settings")
    if isinstance(settings, Assignments):
        assignments, fallbacks = dict(settings), settings.fallbacks
    else:
        assignments, fallbacks = _dotted({} if settings is None else settings), {}
    recipe = merge_recipe(location(keywords.get("recipe"), "recipe"), given, assignments, fallbacks)
    warn_of_unused(command, recipe, typed := [*given, *assignments])
    return recipe, typed


def plain(value: Any) -> Any:
    """Turn a value into what a recipe's file could hold: paths and open caches into text, and sequences into lists."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if hasattr(value, "state_dict"):
        raise InputError(
            "Give a model as a Hub id or a folder, which its save_pretrained writes. To train one that is in memory, "
            "use cachepipe.CacheTrainer."
        )
    return getattr(value, "location", value)


def locations(value: Any, name: str) -> list[str]:
    """Return the paths or names of a keyword that takes one or several."""
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [location(each, name) or "" for each in values]


def location(value: Any, name: str) -> str | None:
    """Return the text of a path, URL or name, which the keyword `name` holds."""
    if (text := plain(value)) is None or isinstance(text, str):
        return text
    raise InputError(f"{name} must be a path or a name, and not {type(value).__name__}.")


def _dotted(settings: object) -> dict[str, Any]:
    """Also take a recipe's tables, such as {"loss": {"beta": 0.1}}, without wiping their other keys."""
    if not (isinstance(settings, Mapping) and all(isinstance(key, str) for key in settings)):
        raise InputError('settings must be a dict such as {"loss.beta": 0.1}.')
    dotted: dict[str, Any] = {}
    for key, value in plain(settings).items():
        is_table = "." not in key and isinstance(value, dict)
        dotted |= {f"{key}.{name}": item for name, item in value.items()} if is_table else {key: value}
    return dotted
