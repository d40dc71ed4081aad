"""The errors that users can cause or meet. Each message gives the place and the next step."""

import importlib
from types import ModuleType


class CachepipeError(Exception):
    """A run that cannot go on. The command line prints the message alone and exits with `exit_code`."""

    exit_code = 1


class InputError(CachepipeError, ValueError):
    """A setting, model or data file that the user has to correct."""

    exit_code = 2


class DamagedCacheError(CachepipeError):
    """A file of a cache is missing, or is not what was written."""


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module.partition(".")[0], extra=extra) from error


def missing_extra(package: str, *, extra: str) -> InputError:
    return InputError(f"This needs {package}. In your copy of cachepipe, run: pip install '.[{extra}]'")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
