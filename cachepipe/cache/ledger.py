"""A cache's records: finding them, reading them, and adding to them."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import islice
from typing import TypeVar

from cachepipe.cache import records
from cachepipe.cache.records import Assets, Commit, Counts, End, Identity, Manifest, Plan, damaged, seal, unseal
from cachepipe.cache.store import open_store
from cachepipe.cache.store.base import HTTP, Store
from cachepipe.cache.store.local import LocalStore
from cachepipe.config.recipe import differences
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import CachepipeError, InputError
from cachepipe.retries import StoreError
from cachepipe.signals import StoppedError, stop_requested
from cachepipe.version import VERSION

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")
Owned = TypeVar("Owned", Commit, Assets, End)

# A manifest may come from a stranger, and some fsspec protocols run programs or wrap other URLs.
_PORTABLE_LOCATION = re.compile(r"/.*|(s3a?|gs|gcs|hf|https?|az|abfss?|memory)://(\[[0-9a-f:]+\])?((?!::).)*")


class NoCacheError(InputError):
    """There is no cache where one was named."""


@dataclass(frozen=True)
class Ledger:
    """A finished cache has a manifest. A growing one is read by its records' known names, without listing."""

    store: Store
    plan: Plan
    manifest: Manifest | None = None
    patience: float = 0  # seconds to wait for a record of a growing cache

    def finished(self) -> Manifest:
        if self.manifest is None:
            raise CachepipeError(
                f"The cache at {self.store.location} is not finished: it has no {records.MANIFEST}. Run `cachepipe "
                "cache` again to finish it, or train with --follow while it is being written."
            )
        return self.manifest

    def units(self) -> int | None:
        """None while a stream's end has not been reached."""
        if self.manifest:
            return len(self.manifest.unit_documents)
        if self.plan.units is not None:
            return self.plan.units
        end = self._find(End, records.END)
        return end.units if end else None

    def find_commit(self, unit: int) -> Commit | None:
        name = records.commit_name(unit)
        commit = self._find(Commit, name)
        if commit is None:
            if self.manifest:
                raise damaged(self.store.place(name), "is missing")
            return None
        expected = self.manifest.unit_documents[unit] if self.manifest else commit.counts.documents
        if commit.unit != unit or {sum(shard.documents for shard in commit.shards), commit.counts.documents} != {
            expected
        }:
            raise damaged(self.store.place(name), "does not describe this unit")
        return commit

    def commit(self, unit: int) -> Commit | None:
        """Waits for the unit of a growing cache. None if it lies past the end of the stream."""

        def look() -> tuple[Commit | None] | None:
            if self.manifest and unit >= len(self.manifest.unit_documents):
                return (None,)
            if found := self.find_commit(unit):
                return (found,)
            return (None,) if (units := self.units()) is not None and unit >= units else None

        return _wait(look, f"unit {unit} ({self.store.place(records.commit_name(unit))})", self.patience)[0]

    def find_assets(self) -> Assets | None:
        return self._find(Assets, records.ASSETS)

    def assets(self) -> Assets:
        if self.patience and not self.manifest:
            return _wait(self.find_assets, self.store.place(records.ASSETS), self.patience)
        if assets := self.find_assets():
            return assets
        raise damaged(self.store.place(records.ASSETS), "is missing")

    def committed_units(self) -> list[int]:
        """The units that have a commit by now."""
        if self.manifest:
            return list(range(len(self.manifest.unit_documents)))
        if self.store.protocol not in HTTP:
            matches = (re.fullmatch(r"commits/(\d{8})\.json", name) for name in self.store.listing("commits"))
            return sorted(int(match[1]) for match in matches if match)
        found: list[int] = []
        units = self.units()
        for start in range(0, records.MAX_UNITS if units is None else units, 256):
            batch = range(start, start + 256 if units is None else min(units, start + 256))
            sizes = in_threads(lambda unit: self.store.size(records.commit_name(unit)), batch, self.store)
            present = [unit for unit, size in zip(batch, sizes, strict=True) if size is not None]
            if units is None and not present:
                break
            found += present
        return found

    def finish(self) -> "Ledger":
        """Write the manifest from the commits, which must all be there."""
        units = self.units()
        assert units is not None
        unit_documents = []

        def counts() -> Iterator[Counts]:
            for unit, commit in enumerate(in_threads(self.find_commit, range(units), self.store)):
                if commit is None:
                    raise CachepipeError(f"Unit {unit} of {self.store.location} is not committed. Run again.")
                unit_documents.append(commit.counts.documents)
                yield commit.counts

        total = Counts.total(counts())
        if not total.documents:
            raise nothing_kept(total.rows, total.dropped)
        manifest = Manifest(location=self.store.location, plan=self.plan, counts=total, unit_documents=unit_documents)
        self.store.replace(records.MANIFEST, seal(manifest))
        return Ledger(self.store, self.plan, manifest)

    def _find(self, kind: type[Owned], name: str) -> Owned | None:
        record = read_record(self.store, kind, name)
        if record and record.plan != self.plan.id:
            raise damaged(self.store.place(name), "belongs to another cache")
        return record


def read_record(store: Store, kind: type[records.Kind], name: str) -> records.Kind | None:
    data = store.read(name)
    return None if data is None else unseal(kind, data, store.place(name))


def nothing_kept(rows: int, dropped: dict[str, int]) -> InputError:
    reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.items())
    advice = "Check the data's fields and --max-length."
    if "no_assistant_turn" in dropped:
        advice = "Name the replies' field with --reply-field, or have a model write them with `cachepipe sample`."
    return InputError(f"All {rows} rows were dropped ({reasons}). {advice}")


def locate(name: str | os.PathLike[str], settings: StorageSettings) -> tuple[Store, Manifest | None]:
    """The store of the cache that a manifest file, folder or URL names, and the manifest if a file was named."""
    name = os.fspath(name).rstrip("/") or "/"
    store = open_store(name, settings)
    if isinstance(store, LocalStore):
        if not store.root.is_file():
            return store, None
        beside, file = open_store(str(store.root.parent), settings), store.root.name
    elif name.endswith(".json"):
        parent, _, file = name.rpartition("/")
        beside = open_store(parent, settings)
    else:
        return store, None
    if file in (records.MANIFEST, records.PLAN) and beside.size(records.PLAN) is not None:
        return beside, None
    data = beside.read(file)
    if data is None:
        raise NoCacheError(f"There is no manifest at {store.location}. Give a cache's folder, URL or manifest.")
    if not file.endswith(".json") or (b'"unit_documents"' not in data and b'"checksum"' not in data):
        raise InputError(f"{store.location} is not a manifest. Give the folder that `cachepipe cache` wrote.")
    manifest = unseal(Manifest, data, store.location)
    if (plan := read_record(beside, Plan, records.PLAN)) and plan.id == manifest.plan.id:
        return beside, manifest
    if not _PORTABLE_LOCATION.fullmatch(manifest.location):
        raise InputError(f"{store.location} points to {manifest.location}. If you trust that, give it as the manifest.")
    log.info("Reading the cache at %s", manifest.location)
    return open_store(manifest.location, settings, named_by_user=False), manifest


def open_ledger(name: str | os.PathLike[str], settings: StorageSettings, *, patience: float = 0) -> Ledger:
    def look() -> Ledger | None:
        try:
            return ledger_of(*locate(name, settings), patience=patience)
        except NoCacheError:
            return None

    if patience:
        return _wait(look, f"a cache at {open_store(os.fspath(name), settings).location}", patience)
    return ledger_of(*locate(name, settings))


def ledger_of(store: Store, manifest: Manifest | None = None, *, patience: float = 0) -> Ledger:
    plan = read_record(store, Plan, records.PLAN)
    if plan is None and any(store.size(name) is not None for name in (records.MANIFEST, records.ASSETS)):
        plan = read_record(store, Plan, records.PLAN)  # a writer may have started meanwhile
        if plan is None:
            raise damaged(store.place(records.PLAN), "is missing")
    if plan is None:
        moved = "If the cache has moved, give its new place." if manifest else "Give the --out of `cachepipe cache`."
        raise NoCacheError(f"There is no cache at {store.location}. {moved}")
    manifest = manifest or read_record(store, Manifest, records.MANIFEST)
    if manifest and (manifest.plan.id, manifest.plan.identity.comparable()) != (plan.id, plan.identity.comparable()):
        raise damaged(store.place(records.PLAN), f"and the {records.MANIFEST} that was given are of different caches")
    return Ledger(store, plan, manifest, patience)


def existing_cache(store: Store) -> Ledger | None:
    """For a writer. It does not move in beside files that bear a cache's names and have no plan."""
    if isinstance(store, LocalStore) and store.root.is_file():
        raise InputError(f"--out {store.location} is a file. Give a folder.")
    if store.size(records.PLAN) is None:
        store.require_writable_protocol()
        names = [name for name in (records.MANIFEST, "config.json", "run.json") if store.size(name) is not None]
        names += [name for folder in ("assets", "shards", "commits") for name in store.listing(folder)]
        if store.size(records.PLAN) is None:  # another node may have started meanwhile
            if names:
                raise InputError(
                    f"{store.location} already holds {names[0]}, but no {records.PLAN}. Choose another --out or, if it "
                    "is a damaged cache, run `cachepipe repair` on it."
                )
            return None
    return ledger_of(store)


def new_plan(identity: Identity, *, unit_rows: int, units: int | None, order_seed: int | None, **names: str) -> Plan:
    if units is not None and units > records.MAX_UNITS:
        raise InputError(f"That makes {units} units, and a cache holds {records.MAX_UNITS}. Raise --unit-rows.")
    provenance = {"cachepipe": VERSION, "created": datetime.now(UTC).isoformat(timespec="seconds"), **names}
    provenance |= {package: version(package) for package in ("torch", "transformers")}
    with suppress(OSError, subprocess.CalledProcessError):
        provenance["git_commit"] = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], text=True, stderr=subprocess.DEVNULL
        ).strip()
    plan_id = records.json_checksum([identity.comparable(), unit_rows, order_seed])
    return Plan(
        id=plan_id, identity=identity, unit_rows=unit_rows, units=units, order_seed=order_seed, provenance=provenance
    )


def adopt_plan(store: Store, draft: Plan, *, unit_rows: int | None = None) -> Ledger:
    """Create the plan if it is absent. Whoever comes later takes over its sizes, unless `unit_rows` insists."""
    store.create(records.PLAN, seal(draft))
    ledger = ledger_of(store)
    require_same(ledger, draft.identity, unit_rows=unit_rows)
    return ledger


def require_same(ledger: Ledger, identity: Identity, *, unit_rows: int | None) -> None:
    old = ledger.plan.identity.comparable() | {"unit_rows": ledger.plan.unit_rows}
    changes = differences(old, identity.comparable() | {"unit_rows": unit_rows or ledger.plan.unit_rows})
    for index, source in enumerate(identity.sources):
        changes = [line.replace(f"sources.{index}.content", f"the data in {source.name}") for line in changes]
    if changes:
        raise InputError(
            f"{ledger.store.location} holds a cache that was started differently:\n  " + "\n  ".join(changes) + "\n"
            "Go back to what it was started with to resume it, or choose another --out."
        )


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], store: Store) -> Iterator[Result]:
    """`map`, with a remote store's requests overlapped and only a bounded number of results held."""
    if isinstance(store, LocalStore):
        yield from map(function, items)
        return
    remaining = iter(items)
    with ThreadPoolExecutor(16) as pool:
        while batch := list(islice(remaining, 256)):
            yield from pool.map(function, batch)


def _wait(look: Callable[[], Result | None], what: str, seconds: float) -> Result:
    start, delay, announced = time.monotonic(), 0.05, False
    while True:
        try:
            if (found := look()) is not None:
                return found
        except StoreError as error:
            if not (error.transient and seconds):
                raise
        waited = time.monotonic() - start
        if waited >= seconds:
            raise CachepipeError(
                f"Waited {seconds:g} s for {what}. Check that `cachepipe cache` is running, or raise "
                "train.follow_timeout."
            )
        if stop_requested():
            raise StoppedError
        if waited > 2 and not announced:
            announced = True
            log.info("Waiting for %s", what)
        time.sleep(delay)
        delay = min(2 * delay, 2)
