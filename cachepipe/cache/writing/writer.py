"""Write a unit's shards on a background thread, and commit the unit once they are all stored."""

import shutil
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import torch

from cachepipe.cache.assets import read_statistics
from cachepipe.cache.format import records
from cachepipe.cache.format.records import Commit, Counts, FileRecord, ShardRecord, dump_record
from cachepipe.cache.images import store_images
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.store.base import unique_suffix
from cachepipe.cache.writing.builder import ShardBuilder, StoredDocument
from cachepipe.core.documents import Document
from cachepipe.core.images import Image
from cachepipe.errors import CachepipeError
from cachepipe.runtime.retries import StoreError

_MIN_BACKLOG_BYTES = 2**26


class Writer:
    """Writes one worker's units, one after another, on a background thread.

    Call `add` for a unit's documents, and then `commit` or `abandon`. Those calls block when the thread is more than a
    unit, or a shard's worth of bytes, behind. An error on the thread is raised by a later call, and stops the run.

    `device` quantises the states.
    """

    def __init__(self, ledger: Ledger, *, rank: int, shard_size: int, device: torch.device | None = None) -> None:
        self._ledger, self._store, self._shard_size = ledger, ledger.store, shard_size
        self._new_shard = partial(ShardBuilder, ledger.plan.identity, device, read_statistics(ledger))
        self._scratch = ledger.store.scratch() / f"rank_{rank}-{unique_suffix()}"
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cachepipe-writer")
        self._backlog: deque[tuple[Future[None], int]] = deque()  # each task, and the bytes that it holds
        self._last_commit: Future[None] | None = None
        self._error: BaseException | None = None
        self._start_unit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Commit the finished units, even if the run failed, and remove the files of an unfinished one."""
        self._thread.shutdown()
        shutil.rmtree(self._scratch, ignore_errors=True)
        with suppress(CachepipeError):
            self._discard()
        if error is None:
            self._raise_error()

    def add(self, unit: int, documents: Callable[[], Iterable[Document | StoredDocument]], size: int) -> None:
        """Queue documents of a unit. `documents` is called on the writer's thread, and holds `size` bytes until then.

        It is a function so that the caller need not wait for the teacher's results. `size` may be approximate.
        The documents of one call are encoded together, which is several times faster for short ones.
        """
        self._submit(lambda: self._add(unit, documents()), size)

    def commit(self, unit: int, row_counts: Counts) -> None:
        """Queue the unit's commit. `row_counts` says how many source rows were read, dropped and altered."""
        if self._last_commit:
            self._last_commit.result()
        self._last_commit = self._submit(lambda: self._commit(unit, row_counts), 0)

    def abandon(self) -> None:
        """Drop the current unit, because another worker has committed it."""
        self._submit(self._discard, 0)

    def drain(self) -> None:
        """Wait until everything that is queued has been written."""
        self._submit(lambda: None, 0).result()
        self._raise_error()

    def _submit(self, task: Callable[[], None], size: int) -> Future[None]:
        """Queue a task that holds `size` bytes, after waiting until the backlog has room for it."""
        room = max(self._shard_size, _MIN_BACKLOG_BYTES) - size
        while self._backlog and (self._backlog[0][0].done() or sum(held for _, held in self._backlog) > room):
            self._backlog.popleft()[0].result()
        self._raise_error()
        self._backlog.append((self._thread.submit(self._run, task), size))
        return self._backlog[-1][0]

    def _run(self, task: Callable[[], None]) -> None:
        """Run a task on the writer's thread, and keep its error for the caller's thread."""
        if self._error is None:  # after a failure nothing may be committed
            try:
                task()
            except OSError as error:
                self._error = StoreError(f"Cannot write in {self._scratch}: {error}. Fix that, then run again.")
            except BaseException as error:
                self._error = error

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _start_unit(self) -> None:
        self._builder = self._new_shard()
        self._shards: list[ShardRecord] = []
        self._counts: list[Counts] = []
        self._uncommitted: list[str] = []
        self._images: dict[str, FileRecord] = {}  # by key. They are never discarded, since other units may have them.

    def _add(self, unit: int, documents: Iterable[Document | StoredDocument]) -> None:
        """Encode documents into the current shard, and start a new shard whenever the next would not fit."""
        images: dict[str, Image] = {}
        for document in self._new_shard().prepare(documents):
            if self._builder.size + document.size > self._shard_size or not self._builder.can_take(document):
                self._flush(unit)
            self._builder.add(document)
            images |= {span.image.key: span.image for span in document.images if span.image.key not in self._images}
        self._images |= zip(images, store_images(self._store, images.values()), strict=True)

    def _flush(self, unit: int) -> None:
        """Write the current shard, unless it is empty, and move its files into the store."""
        if not self._builder.documents:
            return
        self._scratch.mkdir(parents=True, exist_ok=True)
        written = self._builder.write(self._scratch / f"{unit:08d}-{unique_suffix()}")
        table, *others = (self._put_file(path, checksum) for path, checksum in written.items())
        states = others[0] if others else None
        self._shards.append(ShardRecord(documents=len(self._builder.documents), table=table, states=states))
        self._counts += [self._builder.counts(), Counts(shard_bytes=table.size + (states.size if states else 0))]
        self._builder = self._new_shard()

    def _put_file(self, path: Path, checksum: str) -> FileRecord:
        """Move a finished file into the store, and note it for removal if its unit is not committed."""
        file = FileRecord(name=f"shards/{path.name}", size=path.stat().st_size, checksum=checksum)
        if not file.size:
            raise StoreError(f"The disk kept 0 bytes of {path}. Run again.")
        self._uncommitted.append(file.name)
        self._store.put_file(path, file.name)
        return file

    def _commit(self, unit: int, row_counts: Counts) -> None:
        """Write the last shard, and create the unit's commit unless another worker already has."""
        self._flush(unit)
        images = list(self._images.values())
        of_images = Counts(images=len(images), image_bytes=sum(file.size for file in images))
        counts = Counts.total([row_counts, of_images, *self._counts])
        commit = Commit(plan=self._ledger.plan.id, unit=unit, shards=self._shards, counts=counts, images=images)
        files = self._uncommitted
        self._start_unit()  # from here the files must stay: a commit that reports an error may still have landed
        if not self._store.create(records.commit_name(unit), dump_record(commit)):
            self._uncommitted = files  # another worker committed the unit first
            self._discard()

    def _discard(self) -> None:
        """Delete the current unit's files from the store, and start afresh."""
        for name in self._uncommitted:
            self._store.delete(name)
        self._start_unit()
