"""Find documents in a cache by their tokens, through an index on the disk. Memory does not grow with the cache."""

import shutil
import socket
import sqlite3
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cachepipe.cache.format.records import json_checksum
from cachepipe.cache.format.table import content_hash
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.reader import UnitReader, entries_of
from cachepipe.cache.store.base import unique_suffix
from cachepipe.core.documents import Tokenized
from cachepipe.errors import CachepipeError, first_line
from cachepipe.runtime.background import map_ahead
from cachepipe.runtime.durable import locked, sync
from cachepipe.runtime.logs import progress

Place = tuple[int, int]  # a unit, and a document's number in it


@dataclass(frozen=True)
class DocumentIndex:
    """A SQLite table that maps each document's hash to its place in the cache. It takes about 40 bytes per document.

    Hashes can collide, so the caller must compare the document that it finds. The file is kept until `remove` is
    called, so that a node's workers and a resumed run share it.
    """

    ledger: Ledger
    path: Path

    @classmethod
    def of(cls, ledger: Ledger, *, user: str) -> "DocumentIndex":
        """Return the index of the units committed so far. `user` names its owner, such as a new cache's location."""
        folder = Path(ledger.store.settings.local_dir).expanduser().absolute() / "reuse"
        name = json_checksum([ledger.plan.id, ledger.committed_units()])
        return cls(ledger, folder / json_checksum([socket.gethostname(), user]) / f"{name}.sqlite")

    def find(self, documents: Sequence[Tokenized]) -> list[Place | None]:
        """For each document, return the likely place of one with the same tokens, mask, images and view, or None."""
        self._build()
        keys = [
            _key(content_hash(each.input_ids, each.loss_mask, each.images), each.teacher_view) for each in documents
        ]
        with self._connect(f"{self.path.as_uri()}?immutable=1") as database:
            query = "SELECT unit, number FROM places WHERE key = ? LIMIT 1"
            return [database.execute(query, (key,)).fetchone() for key in keys]

    def _build(self) -> None:
        """Build the SQLite file from the shards' hashes, unless it already exists."""
        if self.path.exists():
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.path.parent):
            if self.path.exists():
                return
            for left in self.path.parent.iterdir():  # left by a run that was killed, or that reused another cache
                left.unlink()
            tmp, units = self.path.with_suffix(f".{unique_suffix()}"), self.ledger.committed_units()
            with self._connect(tmp.as_uri()) as database, progress("index", total=len(units), unit="unit") as bar:
                database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE places (key, unit, number)")
                for places in map_ahead(self._places, units, self.ledger.store.threads):
                    database.executemany("INSERT INTO places VALUES (?, ?, ?)", places)
                    bar.update()
                database.execute("CREATE INDEX by_key ON places (key)")
                database.commit()
            sync(tmp)
            tmp.replace(self.path)

    def remove(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)

    def _places(self, unit: int) -> Iterator[tuple[int, int, int]]:
        """Read a unit's hashes eagerly, and return an iterator over its rows for the table."""
        commit, has_context = self.ledger.find_commit(unit), self.ledger.plan.identity.has_context
        shards = UnitReader(self.ledger).shards(commit, "table" if has_context else "ranges") if commit else []
        hashes = [each for shard in shards for each in shard.content_hashes.tolist()]
        views = [entry.teacher_view() for entry in entries_of(shards)] if has_context else [None] * len(hashes)
        keys = array("q", map(_key, hashes, views))
        return ((key, unit, number) for number, key in enumerate(keys))

    @contextmanager
    def _connect(self, uri: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(uri, uri=True)) as database:
                yield database
        except sqlite3.Error as error:
            raise CachepipeError(
                f"The index of {self.ledger.store.location} failed: {first_line(error)}. Remove {self.path.parent}, "
                "check that its disk and TMPDIR have room, and run again."
            ) from None


def _key(own_hash: int, view: Tokenized | None) -> int:
    """Combine the hashes of a document and of what its teacher read, as a signed 64-bit number."""
    view_hash = content_hash(view.input_ids, view.loss_mask, view.images) if view else 0
    return (own_hash + 3 * view_hash) % 2**64 - 2**63
