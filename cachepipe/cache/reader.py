"""Reading documents from a cache."""

import operator
import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, SupportsIndex, overload

from cachepipe.cache.assets import read_head
from cachepipe.cache.entries import Entry, entries_of
from cachepipe.cache.ledger import Ledger, open_ledger
from cachepipe.cache.records import Commit
from cachepipe.cache.shard import Document, Shard
from cachepipe.config.storage import StorageSettings
from cachepipe.targets import Head

_OPEN_UNITS = 16


class UnitReader:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def shards(self, commit: Commit, *, fresh: bool = False) -> list[Shard]:
        identity = self.ledger.plan.identity
        return [Shard(self.ledger.store, shard, identity, lambda: self._head, fresh=fresh) for shard in commit.shards]

    def entries(self, unit: int) -> list[Entry] | None:
        """The unit's documents in source order, or None past the end of a stream."""
        commit = self.ledger.commit(unit)
        return None if commit is None else entries_of(self.shards(commit))

    @cached_property
    def _head(self) -> Head:
        return read_head(self.ledger)


class Cache:
    """The documents of a finished cache: all splits, in source order. It suits a DataLoader."""

    def __init__(self, ledger: Ledger) -> None:
        self._starts = [0, *accumulate(ledger.finished().unit_documents)]
        self._reader = UnitReader(ledger)
        self._open: OrderedDict[int, list[Entry]] = OrderedDict()

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: SupportsIndex) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> list[Document]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Document | list[Document]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no document {position} in a cache of {len(self)}.")
        position %= len(self)
        unit = bisect_right(self._starts, position) - 1
        entries = self._open.pop(unit, None) or self._reader.entries(unit) or []
        self._open[unit] = entries
        if len(self._open) > _OPEN_UNITS:
            self._open.popitem(last=False)
        return entries[position - self._starts[unit]].load()

    def __iter__(self) -> Iterator[Document]:
        for unit in range(len(self._starts) - 1):
            for entry in self._reader.entries(unit) or []:
                yield entry.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._reader.ledger,)

    def __repr__(self) -> str:
        return f"<Cache of {len(self)} documents at {self._reader.ledger.store.location}>"


def open_cache(manifest: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> Cache:
    """Open a manifest file, or the folder or URL of a cache. No shard is touched until a document is read."""
    return Cache(open_ledger(manifest, StorageSettings(options=dict(storage_options or {}))))
