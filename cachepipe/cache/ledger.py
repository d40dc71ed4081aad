"""The `Ledger`, which reads a cache's records, and waits for them if the cache is still being written."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from cachepipe.cache.format import records
from cachepipe.cache.format.records import (
    Assets,
    Commit,
    Counts,
    End,
    Manifest,
    Plan,
    damaged,
    dump_record,
    load_record,
)
from cachepipe.cache.images import ImageTally
from cachepipe.cache.mirror import check_size
from cachepipe.cache.row_warnings import cure_of, unread_text
from cachepipe.cache.store.base import HTTP, Store
from cachepipe.errors import CachepipeError, InputError
from cachepipe.results.caching import CacheResult
from cachepipe.runtime.background import map_ahead
from cachepipe.runtime.liveness import note_progress
from cachepipe.runtime.retries import StoreError
from cachepipe.runtime.signals import StoppedError, stop_requested

log = logging.getLogger(__name__)
Result = TypeVar("Result")
Owned = TypeVar("Owned", Commit, Assets, End)


@dataclass(frozen=True)
class Ledger:
    """The handle of one cache: its store, its plan and, once it is finished, its manifest.

    A cache without a manifest is "growing". Its records are requested by name, so a reader never has to list files.
    The `find_` methods return None for a record that does not exist yet, while the other methods wait for it.
    """

    store: Store
    plan: Plan
    manifest: Manifest | None = None
    timeout: float = 0  # seconds to wait for a record of a growing cache

    def require_manifest(self) -> Manifest:
        """Return the manifest, or raise if the cache is not finished."""
        if self.manifest is None:
            raise CachepipeError(
                f"The cache at {self.store.location} is not finished: it has no {records.MANIFEST}. Run `cachepipe "
                "cache` again to finish it, or train with --follow while it is being written."
            )
        return self.manifest

    def summary(self) -> CacheResult:
        """Return the location and the counts of a finished cache. Raises if the cache is not finished."""
        counts, hidden = self.require_manifest().counts, list(self.plan.identity.hidden)
        return CacheResult(**counts.summary(), hidden=hidden, complete=True, location=self.store.location)

    def units(self) -> int | None:
        """Return the number of units, or None for a stream whose end has not been reached."""
        if self.manifest:
            return len(self.manifest.unit_documents)
        if self.plan.units is not None:
            return self.plan.units
        end = self._find(End, records.END)
        return end.units if end else None

    def find_commit(self, unit: int) -> Commit | None:
        """Read and check a unit's commit. Returns None if a growing cache does not have it yet."""
        name = records.commit_name(unit)
        commit = self._find(Commit, name)
        if commit is None:
            if self.manifest:
                raise damaged(self.store.url(name), "is missing")
            return None
        expected = self.manifest.unit_documents[unit] if self.manifest else commit.counts.documents
        in_shards = sum(shard.documents for shard in commit.shards)
        if commit.unit != unit or commit.counts.documents != expected or in_shards != expected:
            raise damaged(self.store.url(name), "does not describe this unit")
        return commit

    def wait_for_commit(self, unit: int) -> Commit | None:
        """Read a unit's commit, and wait for it if the cache is growing. Returns None if there is no such unit."""

        def look() -> Commit | End | None:
            """Return the commit, or the cache's end if the unit lies past it, or None to keep waiting."""
            may_exist = self.manifest is None or unit < len(self.manifest.unit_documents)
            if may_exist and (commit := self.find_commit(unit)):
                return commit
            units = self.units()
            return End(plan=self.plan.id, units=units) if units is not None and unit >= units else None

        found = wait_for(look, f"unit {unit} ({self.store.url(records.commit_name(unit))})", self.timeout)
        return found if isinstance(found, Commit) else None

    def find_assets(self) -> Assets | None:
        """Read the assets' record, or return None if it is absent."""
        return self._find(Assets, records.ASSETS)

    def assets(self) -> Assets:
        """Read the assets' record, and wait for it if the cache is growing."""
        if self.timeout and not self.manifest:
            return wait_for(self.find_assets, self.store.url(records.ASSETS), self.timeout)
        if assets := self.find_assets():
            return assets
        raise damaged(self.store.url(records.ASSETS), "is missing")

    def committed_units(self) -> list[int]:
        """List the units that are committed so far, in ascending order.

        A web server cannot list files, so each commit is requested, in batches of 256. A stream of unknown length is
        assumed to end at the first batch that has no commit.
        """
        if self.manifest:
            return list(range(len(self.manifest.unit_documents)))
        if self.store.protocol not in HTTP:
            matches = (re.fullmatch(r"commits/(\d{8})\.json", name) for name in self.store.listing("commits"))
            return sorted(int(match[1]) for match in matches if match)
        found: list[int] = []
        units = self.units()
        limit = records.MAX_UNITS if units is None else units
        for start in range(0, limit, 256):
            batch = range(start, min(start + 256, limit))
            sizes = map_ahead(lambda unit: self.store.size(records.commit_name(unit)), batch, self.store.threads)
            present = [unit for unit, size in zip(batch, sizes, strict=True) if size is not None]
            if units is None and not present:
                break
            found += present
        return found

    def has_constrained(self) -> bool:
        """Return whether any document so far was sampled under a constraint."""
        return any(each.constrained for each in self._counts_so_far())

    def is_sampled_by(self, student_id: str) -> bool:
        """Return whether this student sampled every document so far."""
        return self.plan.identity.has_policies and all(
            each.sampled_by.get(student_id, 0) == each.documents for each in self._counts_so_far()
        )

    def _counts_so_far(self) -> Iterable[Counts]:
        if self.manifest:
            return [self.manifest.counts]
        return (each.counts for each in filter(None, map(self.find_commit, self.committed_units())))

    def refuse_constrained(self, reader: str, advice: str) -> None:
        """Refuse a `reader` that runs a teacher on these documents, if any were sampled under a constraint."""
        if self.has_constrained():
            raise InputError(
                f"{self.store.location} has replies that were sampled with --choices or --json-schema. A cache does "
                f"not store the constraint, so {reader} would use the teacher's unconstrained distribution.",
                advice,
            )

    def refuse_images(self, reader: str, advice: str = "Use a cache of text alone.") -> None:
        """Refuse a `reader` that takes only tokens. A model would read an image's placeholders, and not complain."""
        if self.plan.identity.has_images:
            raise InputError(f"{self.store.location} has images, which {reader} does not support.", advice)

    def finish(self) -> "Ledger":
        """Check that every unit and file is present, write the manifest, and return the finished cache's ledger."""
        units = self.units()
        assert units is not None
        unit_documents = []
        folders, images = ["shards", *["images"] * self.plan.identity.has_images], ImageTally()
        sizes = {name: file.size for folder in folders for name, file in self.store.listing(folder).items()}

        def counts() -> Iterator[Counts]:
            for unit, commit in enumerate(map_ahead(self.find_commit, range(units), self.store.threads)):
                if commit is None:
                    raise CachepipeError(f"Unit {unit} of {self.store.location} is not committed. Run again.")
                for file in (*commit.files(), *commit.images):
                    if sizes.get(file.name) != file.size:  # the listing may be older than the commit
                        check_size(self.store.size(file.name), file, self.store)
                unit_documents.append(commit.counts.documents)
                yield images.add(commit)

        total = images.correct(Counts.total(counts()))
        if not total.documents:
            problem = str(nothing_kept(total.rows, total.dropped, total.unread))
            raise InputError(problem, f"Delete {self.store.location} before you try other settings.")
        manifest = Manifest(location=self.store.location, plan=self.plan, counts=total, unit_documents=unit_documents)
        self.store.replace(records.MANIFEST, dump_record(manifest))
        return Ledger(self.store, self.plan, manifest)

    def _find(self, kind: type[Owned], name: str) -> Owned | None:
        """Read a record if it is there, and check that it belongs to this cache's plan."""
        record = read_record(self.store, kind, name)
        if record and record.plan != self.plan.id:
            raise damaged(self.store.url(name), "belongs to another cache")
        return record


def read_record(store: Store, kind: type[records.Kind], name: str) -> records.Kind | None:
    """Read and check a record, or return None if it is absent."""
    data = store.read(name)
    return None if data is None else load_record(kind, data, store.url(name))


def nothing_kept(rows: int, dropped: dict[str, int], unread: dict[str, int] | None = None) -> InputError:
    """Return the error for data whose rows were all dropped, with advice for the most common reason."""
    reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.items())
    left_out = f" Fields that were not read: {unread_text(unread)}." if unread else ""
    return InputError(f"All {rows} rows were dropped ({reasons}). {cure_of(dropped)}{left_out}")


def wait_for(look: Callable[[], Result | None], what: str, seconds: float) -> Result:
    """Call `look`, with growing pauses, until it returns something other than None. Gives up after `seconds`.

    A store's transient errors count as "not yet", unless `seconds` is 0. `what` names the awaited thing in messages.
    """
    start, delay, announced = time.monotonic(), 0.05, False
    while True:
        note_progress()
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
