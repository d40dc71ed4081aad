"""Work that is done ahead of its use, and that nobody waits for at exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


def in_background(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Future[Result]:
    """An error is raised where the result is asked for. An executor's threads would be joined at exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cachepipe-ahead", daemon=True).start()
    return future
