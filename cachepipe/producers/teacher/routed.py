"""`cachepipe cache` with `[[teachers]]`: a folder with one cache for each teacher, which run one after another."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cachepipe.cache.format import records
from cachepipe.cache.format.records import Counts, Teachers, dump_record
from cachepipe.cache.ledger import read_record
from cachepipe.cache.locate import ledger_of
from cachepipe.cache.row_warnings import OTHER_TEACHER
from cachepipe.cache.store import open_store
from cachepipe.cache.store.base import Store
from cachepipe.cache.writing.output import CacheOutput
from cachepipe.config.recipe import Recipe, required
from cachepipe.data import Router
from cachepipe.errors import InputError
from cachepipe.producers.teacher.build_cache import run_cache_job
from cachepipe.producers.teacher.estimate import estimate
from cachepipe.producers.teacher.job import CacheJob, prepare
from cachepipe.producers.teacher.units import Route
from cachepipe.results.caching import CacheEstimate, CacheResult

log = logging.getLogger(__name__)
_SUMMED = ("documents", "reused_documents", "tokens", "loss_tokens", "teacher_tokens", "computed_tokens", "shard_bytes")


def build_routed_caches(recipe: Recipe) -> CacheResult:
    """Write each teacher's cache. Returns their totals, with each cache's own summary under `teachers`."""
    store, jobs = _prepare(recipe, None)
    store.replace(records.TEACHERS, dump_record(Teachers(names=list(jobs))))
    results = {name: run_cache_job(job) for name, job in _one_by_one(jobs)}
    for job in jobs.values():
        job.data.release()
    total = Counts.total(ledger_of(job.output.store).require_manifest().counts for job in jobs.values())
    shared = _of_all_rows(list(results.values()))
    return CacheResult(**total.summary() | shared, complete=True, location=store.location, teachers=results)


def estimate_routed_caches(recipe: Recipe, gpus: int | None) -> CacheEstimate:
    """Estimate each teacher's cache. Returns their totals, with each cache's own estimate under `teachers`."""
    estimates = {name: estimate(job, gpus) for name, job in _one_by_one(_prepare(recipe, gpus)[1])}
    parts = list(estimates.values())
    total = _of_all_rows(parts) | {name: sum(each[name] for each in parts) for name in _SUMMED}
    seconds = [each.seconds for each in parts if each.seconds is not None]
    total |= {"seconds": sum(seconds) if seconds else None, "placement": None, "teachers": estimates}
    if (free := parts[0].free_bytes) is not None:
        total["fits"] = total["shard_bytes"] <= free
    return parts[0].model_copy(update=total)


def _prepare(recipe: Recipe, gpus: int | None) -> tuple[Store, dict[str, CacheJob]]:
    """Check every teacher before the first one runs."""
    cache = recipe.cache
    for key in {"like", "tokens_only", "max_tokens", "publish"}.intersection(cache.changed()):
        raise InputError(f"cache.{key} does not work with [[teachers]].", "Leave it out.")
    out = required(cache.out, "--out", "cache.out").rstrip("/")
    store, router, jobs = open_store(out, recipe.storage), Router(recipe.teachers), {}
    earlier, recipes = read_record(store, Teachers, records.TEACHERS), recipe.by_teacher()
    if earlier is None and CacheOutput(store).existing:
        raise InputError(f"{store.location} is the cache of a single teacher.", "Choose another --out.")
    if earlier and (lacking := set(earlier.names) - recipes.keys()):
        raise InputError(
            f"{store.location} was begun with the teacher {min(lacking)}.", "Keep it, or choose another --out."
        )
    reused = _reused_caches(recipe)
    for name, own in recipes.items():
        reuse = reused.get(name)
        jobs[name] = prepare(
            own.updated({"cache": {"out": f"{out}/{name}", "reuse": reuse}}), gpus, Route(router, name)
        )
    return store, jobs


def _reused_caches(recipe: Recipe) -> dict[str, str]:
    """Map teachers' names to their caches in the folder that --reuse names, or that holds the cache that it names."""
    if not recipe.cache.reuse:
        return {}
    given = recipe.cache.reuse.rstrip("/")
    for folder in filter(None, (given, given.rpartition("/")[0])):
        if older := read_record(open_store(folder, recipe.storage), Teachers, records.TEACHERS):
            return {name: f"{folder}/{name}" for name in older.names}
    raise InputError("With [[teachers]], --reuse takes a folder that was made with [[teachers]] too.")


def _one_by_one(jobs: dict[str, CacheJob]) -> Iterator[tuple[str, CacheJob]]:
    """Yield each job, and free its teacher's memory before the next."""
    for number, (name, job) in enumerate(jobs.items(), 1):
        log.info("Teacher %d of %d: %s", number, len(jobs), name)
        yield name, job
        gc.collect()  # a model's modules form reference cycles
        torch.cuda.empty_cache()


def _of_all_rows(parts: Sequence[CacheResult | CacheEstimate]) -> dict[str, Any]:
    """Return the fields of the total that describe the rows. Every cache has read all rows."""
    fields = {
        name: sum((Counter(each[name]) for each in parts), Counter()) for name in ("dropped", "altered", "unread")
    }
    del fields["dropped"][OTHER_TEACHER]
    return {name: dict(counts) for name, counts in fields.items()} | {"rows": parts[0].rows, "hidden": parts[0].hidden}
