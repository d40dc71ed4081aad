"""The results of the commands that read a cache: `inspect`, `repair` and `serve`."""

import atexit
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Self

from pydantic import PrivateAttr

from cachepipe.results.base import Result
from cachepipe.results.caching import Alignment, CacheResult


class TargetsSummary(Result):
    """The kind of targets that a cache holds."""

    kind: str
    vocab_size: int
    temperature: float
    top_k: int | None = None
    codec: str | None = None
    width: int | None = None  # of the states in an exact cache


class Token(Result):
    """One decoded token. A learned token has `guesses`: the teacher's top tokens and their probabilities."""

    text: str
    learned: bool
    guesses: list[tuple[str, float]]


class ShownImage(Result):
    """One image of a document. `file` is its path in the cache, and `tokens` the length of the teacher's span."""

    file: str
    width: int
    height: int
    bytes: int
    tokens: int


class Preview(Result):
    """A decoded document."""

    source: str  # where the document came from, such as file:line
    split: str
    runs: list[tuple[str, bool]]  # (text, learned) for each stretch of tokens with the same loss mask
    tokens: list[Token]
    cut: bool  # whether the document has more tokens than are shown
    teacher_text: str | None  # the teacher's whole input, if the teacher had extra context
    images: list[ShownImage]


class InspectResult(CacheResult):
    """What a cache holds, and what is wrong with it. `ok` is None if nothing was checked."""

    ok: bool | None
    problems: list[str]
    quick: bool
    id: str | None
    created: str | None
    sources: list[str]
    teacher: str | None
    teacher_revision: str | None
    teacher_dtype: str | None
    engine: str | None
    engine_version: str | None
    teacher_context: bool
    teacher_context_dropped: bool
    retokenized: bool
    tokenizer: str | None
    targets: TargetsSummary | None
    units: int | None
    committed_units: int
    alignment: Alignment | None
    document: Preview | None = None  # with `show`


class RepairResult(Result):
    """What a repair found and did, or would do in a dry run."""

    problems: list[str]
    retired: list[str]  # the records that were deleted
    removed: list[str]  # the files that were deleted, since no remaining record lists them
    spared: list[str]  # unlisted files that were kept, since a worker may be about to commit them
    dry_run: bool


class Server(Result):
    """A running server. It stops when it is closed, at the end of a `with` block, or when the program exits."""

    url: str
    location: str
    token_file: str | None
    _running: Future[None] = PrivateAttr()
    _cleanup: ExitStack = PrivateAttr()

    def attach(self, running: Future[None], cleanup: ExitStack) -> Self:
        """Attach the future of the server's thread, and the callbacks that stop the server."""
        self._running, self._cleanup = running, cleanup
        atexit.register(cleanup.close)  # this reference also keeps the token file if the caller drops the result
        return self

    def wait(self) -> None:
        """Block until the server is closed. Raises the server's error if it failed."""
        self._running.result()

    def close(self) -> None:
        """Stop serving, free the port, and remove the token file."""
        atexit.unregister(self._cleanup.close)
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
