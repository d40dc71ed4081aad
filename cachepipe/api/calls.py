"""What every function does around its stage: resolve the keywords, and leave the caller's process as it was."""

import gc
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar, get_type_hints

from cachepipe.api.flags import Assignments
from cachepipe.config.commands import Command, OptionsT
from cachepipe.config.recipe import Recipe
from cachepipe.config.resolving import Arguments, Resolved, resolve
from cachepipe.errors import CachepipeError, InputError
from cachepipe.results.base import Result
from cachepipe.runtime.logs import StderrHandler, quiet_libraries

Function = TypeVar("Function", bound=Callable[..., Any])
Datasets = dict[tuple[str, int], Any]  # by the recipe's key, and the index in that key's list
_TAKE_DATASETS = ("data.sources", "answers.data")


def listing(keywords: type) -> Callable[[Function], Function]:
    """Show each keyword in a function's signature, in place of `**keywords`, so that a notebook completes them."""

    def decorate(function: Function) -> Function:
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *positional, _ = signature.parameters.values()
        listed = [inspect.Parameter(name, kind, default=None) for name in get_type_hints(keywords)]
        function.__signature__ = signature.replace(parameters=[*positional, *listed])  # type: ignore[attr-defined]
        return function

    return decorate


@contextmanager
def calling(
    command: Command[OptionsT], keywords: Mapping[str, Any], *, uses_torch: bool = True
) -> Iterator[Resolved[OptionsT]]:
    """Resolve a function's keywords, and restore the caller's logging and torch state after the block.

    The block shows its progress, and an `OSError` from it becomes a `CachepipeError`. Wrong keywords are refused before
    torch is imported, which takes seconds.
    """
    arguments, datasets = _arguments(command, keywords)
    with ExitStack() as stack:
        _show_log(stack)
        call = resolve(command, arguments)
        if uses_torch:
            from cachepipe.runtime.processes import hiding_main_script

            stack.enter_context(hiding_main_script())
            _keep_torch_settings(stack)
        try:
            yield replace(call, recipe=_with_datasets(call.recipe, datasets, stack)) if datasets else call
        except OSError as error:
            raise CachepipeError(f"{error}. Fix that, then run again.") from error


def location(value: Any, name: str) -> str:
    """Return the text of the path, URL or open cache that the argument `name` holds."""
    if isinstance(text := _plain(value), str):
        return text
    raise InputError(f"{name} must be a path or a name, and not {type(value).__name__}.")


def _arguments(command: Command[Any], keywords: Mapping[str, Any]) -> tuple[Arguments, Datasets]:
    """Turn Python values into what a command line could hold. Also returns the `Dataset`s among them."""
    given = {name: value for name, value in keywords.items() if value is not None}
    file, settings = (given.pop("recipe", None), given.pop("settings", {})) if command.reads else (None, {})
    fallbacks = settings.fallbacks if isinstance(settings, Assignments) else {}
    settings = settings if isinstance(settings, Assignments) else _dotted(settings)
    datasets: Datasets = {}
    for name in [name for name in given if command.flags.get(name) in _TAKE_DATASETS]:
        key, value = command.flags[name], given[name]
        sources = list(value) if isinstance(value, list | tuple) else [value]
        if any(hasattr(each, "keys") and not _is_dataset(each) and "path" not in each for each in sources):
            raise InputError(
                f"{name}= takes paths and Datasets. Make one of rows with datasets.Dataset.from_list or from_pandas."
            )
        own = {(key, index): each for index, each in enumerate(sources) if _is_dataset(each)}
        # A Dataset has a placeholder until the recipe says where its copy goes.
        given[name] = [str(index) if (key, index) in own else each for index, each in enumerate(sources)]
        if own and key in settings:
            raise InputError(f"Give {name}= or {key} in settings=, and not both.")
        datasets |= own
    recipe = None if file is None else location(file, "recipe")
    return Arguments(fallbacks, recipe, _plain(given), settings), datasets


def _plain(value: Any) -> Any:
    """Turn a value into what a recipe's file could hold: text for a path or a cache, and lists for sequences."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if hasattr(value, "state_dict"):
        raise InputError(
            "Give a model as a Hub id or a folder, which its save_pretrained writes. To train one that is in memory, "
            "use cachepipe.CacheTrainer."
        )
    if isinstance(value, Result):  # the output of an earlier call stands for what that call wrote
        return next((value[key] for key in ("url", "location", "model", "out") if key in value), value)
    return getattr(value, "location", value)


def _dotted(settings: object) -> dict[str, Any]:
    """Flatten whole tables, such as {"loss": {"beta": 0.1}}, so that they do not wipe the table's other keys."""
    if not (isinstance(settings, Mapping) and all(isinstance(key, str) for key in settings)):
        raise InputError('settings must be a dict such as {"loss.beta": 0.1}.')
    dotted: dict[str, Any] = {}
    for key, value in _plain(settings).items():
        is_table = "." not in key and isinstance(value, dict)
        dotted |= {f"{key}.{name}": item for name, item in value.items()} if is_table else {key: value}
    return dotted


def _is_dataset(value: object) -> bool:
    """Whether a value's class comes from `datasets`, without importing that slow package."""
    return any(kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


def _with_datasets(recipe: Recipe, datasets: Datasets, stack: ExitStack) -> Recipe:
    """Copy each `Dataset` to a file that lasts as long as the `stack`, and put the file in place of its placeholder."""
    from cachepipe.data import keeping_datasets, source_of_dataset

    copies = {place: source_of_dataset(dataset, recipe.storage, recipe.data) for place, dataset in datasets.items()}
    stack.enter_context(keeping_datasets(copies.values(), recipe.storage))
    sources, tests = list(recipe.data.sources), list(recipe.answers.data)
    for (key, index), copy in copies.items():
        if key == "data.sources":
            sources[index] = copy
        else:
            tests[index] = copy.path
    return recipe.updated(
        ({"data": {"sources": sources}} if sources else {}) | ({"answers": {"data": tests}} if tests else {})
    )


def _show_log(stack: ExitStack) -> None:
    """Log as a command does, unless the program has chosen a level or a handler."""
    stack.enter_context(quiet_libraries())
    logger = logging.getLogger("cachepipe")
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logger.level or logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(handler := StderrHandler())
        stack.callback(logger.removeHandler, handler)


def _keep_torch_settings(stack: ExitStack) -> None:
    """Give the stage torch's default modes, and restore the caller's modes and random state afterwards."""
    import torch

    def free_gpus() -> None:  # the next call's workers or engine will need the memory
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    has_cuda = torch.cuda.is_initialized()
    stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count()) if has_cuda else []))
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    if has_cuda:
        stack.callback(torch.cuda.set_device, torch.cuda.current_device())
    stack.callback(free_gpus)
