"""The types in which `keywords.py` is written. The command line reads both files, so neither imports pydantic."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

Location = str | os.PathLike[str]  # a path, a URL or a Hub id
Manifest = Any  # a `Location`, an open `Cache` or a `CacheResult`
Source = Any  # a `Location`, a source's table as a dict, or a `datasets.Dataset`


@dataclass(frozen=True)
class Flag:
    """How a keyword appears on the command line."""

    help: str
    type: type | tuple[str, ...] = str  # of each value, or the choices
    metavar: str | None = None
    multiple: bool = False
    bare: str | None = None  # the value that the flag has without one


class RecipeKeywords(TypedDict, total=False):
    """The keywords for `--recipe` and `--set`. Other keywords override the file, and `settings` override both."""

    recipe: Location | None
    settings: Mapping[str, Any] | None


class Assignments(dict[str, Any]):
    """The `settings` of a command line: its `--set`, and the Makefile's `fallbacks` for keys that nothing sets."""

    fallbacks: Mapping[str, Any] = {}
