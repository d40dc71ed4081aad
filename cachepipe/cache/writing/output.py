"""`CacheOutput`: the destination of every command that writes a cache."""

import logging
import shlex
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cachepipe.cache.format import records
from cachepipe.cache.format.records import Identity
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import ledger_of, publish, publishing_path
from cachepipe.cache.store import open_store
from cachepipe.cache.store.base import Store
from cachepipe.cache.store.local import LocalStore
from cachepipe.cache.verify import verify
from cachepipe.cache.writing.readme import write_readme
from cachepipe.config.derived import DerivedSettings
from cachepipe.config.recipe import required
from cachepipe.config.storage import StorageSettings
from cachepipe.config.teacher import CacheSettings
from cachepipe.errors import DamagedCacheError, InputError
from cachepipe.results.caching import CacheResult
from cachepipe.runtime.output import Change, Earlier, Output, differences

log = logging.getLogger(__name__)
CHECKED_UNITS = 256  # how many of the latest commits are checked on resuming. `Ledger.finish` checks all.
_OWN_FOLDERS = ("assets", "shards", "images", "commits", "_tmp")
_OTHERS_FILES = (records.MANIFEST, records.TEACHERS, "config.json", "run.json")
_DATA_KEYS = ("sources", "data", "template", "unit_rows")  # identity keys that may differ with --reuse


@dataclass(frozen=True)
class CacheOutput(Output[CacheResult]):
    """The cache at --out, with the settings by which it is written."""

    noun = "a cache"

    store: Store
    shard_size: int = 2**29
    publish: str | None = None
    unit_rows: int | None = None  # if set, an existing cache must have the same
    can_reuse: bool = False  # whether the command has --reuse
    node: int = 0

    @classmethod
    def open(cls, settings: CacheSettings | DerivedSettings, table: str, storage: StorageSettings) -> "CacheOutput":
        """Open the `out` of the settings in the recipe's `table`, and check their `publish`. Writes nothing."""
        store = open_store(required(settings.out, "--out", f"{table}.out"), storage)
        if settings.publish:
            publishing_path(settings.publish, store.location)
        unit_rows = settings.unit_rows if isinstance(settings, CacheSettings) else None
        return cls(store, settings.shard_size, settings.publish, unit_rows)

    @property
    def location(self) -> str:
        return self.store.location

    def locked(self) -> AbstractContextManager[None]:
        """Take no lock. Each record is created only if it is absent, so a second command helps the first."""
        return nullcontext()

    @cached_property
    def existing(self) -> Ledger | None:
        """The cache that was in the store when this was first read, or None if the store is free.

        Refuses a store that has no plan but holds files with the names of a cache, a model or a run, since a new cache
        would mix with them.
        """
        store = self.store
        if isinstance(store, LocalStore) and store.root.is_file():
            raise InputError(f"--out {store.location} is a file. Give a folder.")
        if store.size(records.PLAN) is None:
            store.require_writable_protocol()
            names = [name for name in _OTHERS_FILES if store.size(name) is not None]
            names += [name for folder in ("assets", "shards", "commits") for name in store.listing(folder)]
            if store.size(records.PLAN) is None:  # another node may have started meanwhile
                if names:
                    raise InputError(
                        f"{store.location} already holds {names[0]}, but no {records.PLAN}. Choose another --out or, "
                        "if it is a damaged cache, run `cachepipe repair` on it."
                    )
                return None
        return ledger_of(store)

    def require_apart(self, inputs: Iterable[str | Path | None]) -> None:
        """Refuse an output that is one of the models or caches in `inputs`, or that would mix its files with one."""
        for name in map(str, filter(None, inputs)):
            is_local = "://" not in name
            if is_local and not Path(name).expanduser().exists():  # a Hub id
                continue
            source = str(Path(name).expanduser().resolve()) if is_local else name
            if source == self.location or _is_in_own_folder(self.location, source):
                raise InputError(f"--out lies in {source}, which is read and never changed. Give a new --out.")
            if _is_in_own_folder(source, self.location):
                raise InputError(f"--out would write over {source}, which is read and never changed. Give a new --out.")

    def describe(self, identity: Identity) -> dict[str, Any]:
        """Return a cache's identity in the form that `finished` compares."""
        names = [source.name for source in identity.sources]
        return identity.comparable() | {"unit_rows": self.unit_rows, "source_names": names}

    def earlier(self) -> Earlier[CacheResult] | None:
        if (ledger := self.existing) is None:
            return None
        identity = ledger.plan.identity.comparable() | {"unit_rows": ledger.plan.unit_rows}
        return Earlier(identity, ledger.summary() if ledger.manifest else None)

    def changes(self, earlier: Earlier[CacheResult], identity: Any) -> list[Change]:
        """Compare two identities. Sources may be renamed, and a `unit_rows` that is not set matches any."""
        new = {**identity, "unit_rows": identity["unit_rows"] or earlier.identity["unit_rows"]}
        names = enumerate(new.pop("source_names"))
        labels = {f"sources.{index}.content": f"the data in {name}" for index, name in names}
        return [
            replace(change, text=str(replace(change, key=labels[change.key]))) if change.key in labels else change
            for change in differences(earlier.identity, new)
        ]

    def advice(self, changes: list[Change]) -> str:
        advice = super().advice(changes)
        if self.can_reuse and all(change.key.partition(".")[0] in _DATA_KEYS for change in changes):
            return f"{advice} With --reuse {shlex.quote(self.location)}, the new cache copies what is scored already."
        return advice

    def require_same(self, identity: Identity) -> None:
        """Refuse a cache that was started with another identity. Unlike `finished`, this checks no files."""
        if earlier := self.earlier():
            self.refuse_changes(earlier, self.describe(identity))

    def damage(self, result: CacheResult | None) -> str | None:
        """Check the records and the files' sizes. Without a `result`, only the latest units are checked.

        Only node 0 checks a finished cache, since that takes a request for each file.
        """
        if self.existing is None or (result and self.node):
            return None
        findings = verify(self.store, quick=True, latest=None if result else CHECKED_UNITS)
        # Assets that a repair has removed are rebuilt, like the units that it has removed.
        is_repaired = findings.bad_records == [records.ASSETS] and not result and not self.existing.find_assets()
        return findings.problems[0] if findings.problems and not is_repaired else None

    def on_damage(self, damage: str) -> None:
        raise DamagedCacheError(damage)

    def announce(self, ledger: Ledger) -> None:
        """Write a finished cache's README.md, and publish its manifest if `publish` is set."""
        write_readme(ledger)
        if self.publish:
            manifest = ledger.require_manifest().model_copy(update={"location": self.location})
            log.info("Published the manifest as %s", publish(manifest, self.publish))


def _is_in_own_folder(location: str, cache: str) -> bool:
    """Whether `location` lies in one of the folders that a cache at `cache` writes and repairs."""
    return f"{location}/".startswith(tuple(f"{cache}/{folder}/" for folder in _OWN_FOLDERS))
