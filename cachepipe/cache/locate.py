"""Find the cache that a folder, URL or manifest file names, and publish copies of a manifest."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from cachepipe.cache.format import records
from cachepipe.cache.format.records import Manifest, Plan, Teachers, damaged, dump_record, load_record
from cachepipe.cache.ledger import Ledger, read_record, wait_for
from cachepipe.cache.sharing import shared_plan
from cachepipe.cache.store import open_store
from cachepipe.cache.store.base import Store
from cachepipe.cache.store.local import LocalStore
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import CachepipeError, InputError
from cachepipe.runtime.durable import replace_bytes

log = logging.getLogger(__name__)
# A manifest may come from an untrusted source, and some fsspec protocols run programs or wrap other URLs.
_PORTABLE_LOCATION = re.compile(r"/.*|(s3a?|gs|gcs|hf|https?|az|abfss?|memory)://(\[[0-9a-f:]+\])?((?!::).)*")


class NoCacheError(InputError):
    """There is no cache at the location that was given."""


class SeveralCachesError(InputError):
    """The location holds one cache for each of several teachers, in the subfolders `names`."""

    location = ""
    names: Sequence[str] = ()

    @classmethod
    def of(cls, store: Store, teachers: Teachers) -> Self:
        caches = ", ".join(map(store.url, teachers.names))
        error = cls(f"{store.location} holds one cache for each teacher.", f"Give one of them: {caches}")
        error.location, error.names = store.location, teachers.names
        return error


def locate(name: str | os.PathLike[str], settings: StorageSettings) -> tuple[Store, Manifest | None]:
    """Find the store of the cache that a folder, URL or manifest file names.

    Also returns the manifest if `name` is a copy of one, and otherwise None. A copy refers to the cache in its own
    folder if that cache has the same plan. Otherwise it refers to the location that it records.
    """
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
    manifest = load_record(Manifest, data, store.location)
    if (plan := read_record(beside, Plan, records.PLAN)) and plan.id == manifest.plan.id:
        return beside, manifest
    if not _PORTABLE_LOCATION.fullmatch(manifest.location):
        raise InputError(f"{store.location} points to {manifest.location}. If you trust that, give it as the manifest.")
    log.info("Reading the cache at %s", manifest.location)
    return open_store(manifest.location, settings, named_by_user=False), manifest


def open_ledger(name: str | os.PathLike[str], settings: StorageSettings, *, timeout: float = 0) -> Ledger:
    """Open the cache that a folder, URL or manifest file names.

    With a `timeout`, wait that many seconds for the cache to appear, and later for each of its records.
    """

    def look() -> Ledger | None:
        try:
            return ledger_of(*locate(name, settings), timeout=timeout)
        except NoCacheError:
            return None

    if timeout:
        return wait_for(look, f"a cache at {open_store(os.fspath(name), settings).location}", timeout)
    return ledger_of(*locate(name, settings))


def ledger_of(store: Store, manifest: Manifest | None = None, *, timeout: float = 0) -> Ledger:
    """Open the cache in a store: read its plan and, unless one is given, its manifest, and check that they agree."""
    plan = read_record(store, Plan, records.PLAN)
    if plan is None and any(store.size(name) is not None for name in (records.MANIFEST, records.ASSETS)):
        plan = read_record(store, Plan, records.PLAN)  # a writer may have started meanwhile
        if plan is None:
            raise damaged(store.url(records.PLAN), "is missing")
    if plan is None and (teachers := read_record(store, Teachers, records.TEACHERS)):
        raise SeveralCachesError.of(store, teachers)
    if plan is None:
        advice = "If it has moved, give its new location." if manifest else "Give the --out of `cachepipe cache`."
        raise NoCacheError(f"There is no cache at {store.location}. {advice}")
    manifest = manifest or read_record(store, Manifest, records.MANIFEST)
    if manifest and (manifest.plan.id, manifest.plan.identity.comparable()) != (plan.id, plan.identity.comparable()):
        raise damaged(store.url(records.PLAN), f"and the {records.MANIFEST} that was given are of different caches")
    return Ledger(store, plan, manifest, timeout)


def published_name(given: str, location: str) -> Path:
    """Return the file that `--publish` names, or, if it names a folder, a file there named after the cache."""
    path = Path(given).expanduser()
    return path if path.suffix == ".json" else path / f"{location.rstrip('/').rpartition('/')[2]}.json"


def publishing_path(given: str, location: str) -> Path:
    """Turn `--publish`, a file or a folder, into the path for the manifest of the cache at `location`.

    An existing file is refused, unless it is an earlier manifest of the same location.
    """
    if "://" in given:
        raise InputError("--publish takes a local file or folder. A remote cache has its manifest already.")
    if (path := published_name(given, location)).exists():
        try:
            other = load_record(Manifest, path.read_bytes(), str(path)).location
        except CachepipeError:
            raise InputError(f"{path} exists and is not a manifest. Choose another --publish.") from None
        if other != location:
            raise InputError(f"{path} is the manifest of the cache at {other}. Remove it, or choose another --publish.")
    return path


def publish(manifest: Manifest, given: str) -> Path:
    """Write a copy of the manifest atomically to the file or folder `given`, and return its path.

    Local paths other than the cache's location are removed from the copy.
    """
    path = publishing_path(given, manifest.location)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_bytes(path, dump_record(manifest.model_copy(update={"plan": shared_plan(manifest.plan)})))
    return path
