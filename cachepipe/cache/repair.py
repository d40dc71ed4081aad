"""`cachepipe repair`: deleting what is damaged, so that the next `cachepipe cache` rebuilds only that."""

import logging
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from cachepipe.cache.format import records
from cachepipe.cache.format.records import Assets, Commit, Manifest, Plan, dump_record
from cachepipe.cache.ledger import Ledger, read_record
from cachepipe.cache.locate import locate
from cachepipe.cache.store.base import Store
from cachepipe.cache.verify import verify
from cachepipe.config.commands import RepairOptions
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import DamagedCacheError, InputError
from cachepipe.results.inspection import RepairResult
from cachepipe.runtime.background import map_ahead

log = logging.getLogger(__name__)
# The files that cachepipe writes. Any other file in a cache's folder is never deleted.
_CACHE_FILE = re.compile(
    r"shards/[0-9]{8}-\w+\.(arrow|safetensors)|assets/[0-9a-f]{12}(/.+|-padding\.safetensors)"
    r"|images/[0-9a-f]{2}/[0-9a-f]{32}|_tmp/(rank_[0-9]+/|(assets|record|probe)-).+"
)


def repair_cache(manifest: str, storage: StorageSettings, options: RepairOptions) -> RepairResult:
    """Repair the cache in the folder or at the URL that `manifest` names."""
    store, manifest_copy = locate(manifest, storage)
    if manifest_copy is not None:
        raise InputError(
            f"Repair deletes files, so name the cache itself and not a copy of its manifest: {store.location}"
        )
    return repair(store, min_age_seconds=options.min_age * 3600, dry_run=options.dry_run, force=options.force)


def repair(store: Store, *, min_age_seconds: float, dry_run: bool = False, force: bool = False) -> RepairResult:
    """Restore a lost plan, and delete damaged records, their files, and old files that no record lists.

    An unlisted file that is younger than `min_age_seconds` is kept. If several units, and more than half of all units,
    would be lost, nothing is deleted without `force`.
    """
    store.require_writable_protocol()
    restored = _restore_plan(store, dry_run=dry_run)
    if restored and dry_run:
        return RepairResult(problems=restored, retired=[], removed=[], spared=[], dry_run=dry_run)
    findings = verify(store, quick=False)
    if findings.ledger is None:
        raise DamagedCacheError(
            f"{store.url(records.PLAN)} is damaged, and the cache has no copy of it.",
            f"Put back a copy of it or of {records.MANIFEST}, and repair again.",
        )
    # The manifest goes first: it must never promise a unit that is gone.
    bad_records = list(dict.fromkeys([records.MANIFEST, *findings.bad_records])) if findings.bad_records else []
    # Listing before reading the commits means that a unit committed in between keeps its files.
    listed = store.listing("shards") | store.listing("assets") | store.listing("_tmp")
    listed |= store.listing("images") if findings.ledger.plan.identity.has_images else {}
    written = {name: file.written for name, file in listed.items() if _CACHE_FILE.fullmatch(name)}
    growing = Ledger(store, findings.ledger.plan)

    # Each shard's commit is requested by name, since a listing that failed may look like an empty one.
    commits = map_ahead(lambda unit: _unless_damaged(growing.find_commit, unit), _units_of(written), store.threads)
    files = {records.commit_name(commit.unit): commit.files() + commit.images for commit in commits if commit}
    if assets := _unless_damaged(growing.find_assets):
        files[records.ASSETS] = assets.files()
    kept = {file.name for record in files if record not in bad_records for file in files[record]}
    invalidated = {file.name for record in bad_records for file in files.get(record, [])}
    cutoff = time.time() - min_age_seconds
    unlisted = sorted(written.keys() - kept)
    to_delete = [name for name in unlisted if written[name] <= cutoff or name in invalidated]
    too_young = sorted(set(unlisted) - set(to_delete))

    # A unit is lost if its commit is bad, or if it has shards to delete and no commit.
    lost = {name for name in bad_records if name.startswith("commits/")}
    lost |= {records.commit_name(unit) for unit in _units_of(to_delete)} - files.keys()
    units = len(lost | {records.commit_name(unit) for unit in _units_of(kept)})
    if len(lost) > max(1, units / 2) and not (force or dry_run):
        raise InputError(
            f"{len(lost)} of the {units} units look damaged or uncommitted, as they do in a copy that is not finished "
            "or on a disk that is not mounted. Nothing was removed. If they are really lost, repair with --force."
        )
    if not dry_run:
        for name in (*bad_records, *to_delete):
            store.delete(name)
    if not (bad_records or findings.ledger.manifest):
        log.info("The cache is not finished. To complete it, rerun the command that wrote it.")
    problems = [*restored, *findings.damage]  # without the advice, which is to run this command
    return RepairResult(problems=problems, retired=bad_records, removed=to_delete, spared=too_young, dry_run=dry_run)


def _unless_damaged(read: Callable[..., records.Kind | None], *args: object) -> records.Kind | None:
    """Read a record with `read(*args)`, and treat a damaged one as absent."""
    with suppress(DamagedCacheError):
        return read(*args)
    return None


def _units_of(names: Iterable[str]) -> set[int]:
    """Return the units to which the shards among these file names belong."""
    return {int(match[1]) for name in names if (match := re.match(r"shards/([0-9]{8})-", name))}


def _restore_plan(store: Store, *, dry_run: bool) -> list[str]:
    """Restore the plan if it is damaged, missing or from another cache. Returns the problems that were found.

    The manifest and the assets' index each hold a copy of the plan. The commits say which plan is the right one.
    """
    plan: Plan | None = _unless_damaged(read_record, store, Plan, records.PLAN)
    manifest: Manifest | None = _unless_damaged(read_record, store, Manifest, records.MANIFEST)
    assets: Assets | None = _unless_damaged(read_record, store, Assets, records.ASSETS)
    commits = (_unless_damaged(read_record, store, Commit, name) for name in sorted(store.listing("commits")))
    wanted = next((commit.plan for commit in commits if commit), plan and plan.id)
    if plan and plan.id == wanted:
        return []
    for copy in (manifest and manifest.plan, assets and assets.plan_copy):
        if copy and wanted in (None, copy.id):
            if not dry_run:
                store.replace(records.PLAN, dump_record(copy))
            return [f"{store.url(records.PLAN)} is damaged, missing or from another cache. Repair restores it."]
    return []
