"""Estimate a cache's size and time from a sample."""

import time
from contextlib import closing
from dataclasses import asdict, dataclass

import torch

from cachepipe.cache.store.local import LocalStore
from cachepipe.cache.writing.builder import ROW_OVERHEAD, encode_documents, shard_overhead, state_bytes
from cachepipe.cache.writing.driver import share_left
from cachepipe.core.documents import Document, Tokenized
from cachepipe.engines.prefix_cache import USUAL_BLOCK_SIZE, PrefixCachePlanner
from cachepipe.models.packing import Packing, fitting_documents
from cachepipe.models.prefix_cache import PrefixCache
from cachepipe.producers.teacher.engine_scorer import EngineScorer
from cachepipe.producers.teacher.job import CacheJob
from cachepipe.producers.teacher.target_builder import first_predicting_position
from cachepipe.producers.teacher.teachers import ServerTeacher
from cachepipe.producers.teacher.transformers_teacher import default_batch_tokens
from cachepipe.producers.teacher.units import distinct_images, kept_sample, row_counts, starts_of
from cachepipe.results.caching import CacheEstimate, TeacherPlacement

_COUNTED_ROWS = 4096  # tokenising is cheap, and lengths vary far more than the bytes of a token do
_FALLBACK_ROWS = 256  # sampled instead, if every counted row is dropped
_SCORED_TOKENS = 4096
_KEPT_TOKENS = 2**14  # of prefixes: about what a teacher of 8B parameters has room for


@dataclass(frozen=True)
class _Measured:
    """What running the teacher on a few documents has shown."""

    token_bytes: float  # per token
    target_bytes: float  # per sparse target
    seconds: float  # per computed token
    block_size: int | None  # of an engine's prefix cache, if it is read
    can_share: bool  # false if the teacher computed every token, although the documents share prefixes


def estimate(job: CacheJob, gpus: int | None = None) -> CacheEstimate:
    """Estimate a cache's tokens, size and time, by tokenising a sample and running the teacher on part of it.

    The totals are for the whole data, or for the sample alone if the data is a stream of unknown length. With
    `gpus`, which need not exist here, the teacher does not run: the size is a typical one, and `seconds` is None.
    """
    sample = job.data.sample(_COUNTED_ROWS)
    kept = sample.documents or kept_sample(job.data, _FALLBACK_ROWS, _COUNTED_ROWS).documents
    factor = (job.data.rows or sample.rows) / sample.rows
    tokens = factor * sum(len(document.input_ids) for document in sample.documents)
    loss_tokens = factor * sum(int(document.loss_mask.sum()) for document in sample.documents)

    places = job.reused.find(sample.documents) if job.reused else [None] * len(sample.documents)
    lacking = [document for document, place in zip(sample.documents, places, strict=True) if place is None]

    identity, placement = job.plan.identity, job.teacher.placement(job.placement.workers[0], planned=bool(gpus))
    measured = None if gpus else _measure(job, kept)
    read = factor * sum(len(document.for_teacher.input_ids) for document in lacking)
    computed = read
    if not measured or measured.can_share:
        block_size = measured.block_size if measured else _expected_block_size(job)
        unit_documents = max(1, round(job.plan.unit_rows * len(lacking) / sample.rows))
        computed = factor * _computed_tokens(job, lacking, unit_documents, block_size)
    images, image_bytes = (round(factor * each) for each in distinct_images(sample.documents))
    if not measured:
        size, seconds = max(0, job.bytes_per_row * factor * sample.rows - image_bytes), None
    else:
        size = measured.token_bytes * tokens + measured.target_bytes * loss_tokens
        size += factor * sum(ROW_OVERHEAD + len(document.source) for document in sample.documents)
        size += state_bytes(identity.states(), factor * len(sample.documents), tokens, loss_tokens)
        size += shard_overhead(identity) * max(job.plan.units or 1, size / job.recipe.cache.shard_size)
        on_cpu = job.placement.workers[0][0].type == "cpu"  # there, a node's workers share the cores that were timed
        copies = job.placement.nodes * (1 if on_cpu else len(job.placement.workers))
        seconds = measured.seconds * computed / (1 if job.recipe.teacher.server else copies)

    free = job.output.store.free_bytes() if isinstance(job.output.store, LocalStore) else None
    return CacheEstimate(
        dry_run=True,
        complete=False,
        rows=job.data.rows,
        sampled_rows=sample.rows,
        documents=round(factor * len(sample.documents)),
        reused_documents=round(factor * (len(sample.documents) - len(lacking))),
        tokens=round(tokens),
        loss_tokens=round(loss_tokens),
        teacher_tokens=round(read) if identity.teacher else 0,
        computed_tokens=round(computed) if identity.teacher else 0,
        dropped={reason: round(factor * count) for reason, count in sample.dropped.items()},
        altered={reason: round(factor * count) for reason, count in sample.altered.items()},
        unread={name: round(factor * rows) for name, rows in row_counts(sample).unread.items()},
        hidden=list(identity.hidden),
        shard_bytes=round(size),
        images=images,
        image_bytes=image_bytes,
        free_bytes=free,
        fits=None if free is None else (size + image_bytes) * share_left(job.output.existing) <= free,
        seconds=seconds,
        workers=len(job.placement.workers),
        placement=TeacherPlacement(**asdict(placement), advice=placement.advice()) if placement else None,
    )


def _measure(job: CacheJob, documents: list[Tokenized]) -> _Measured:
    """Score some truncated documents."""
    chosen = starts_of(documents, _SCORED_TOKENS)
    with closing(job.teacher.load(job.plan.identity, job.placement.workers[0], job.data.processor)) as scorer:
        start = time.perf_counter()
        batches = list(scorer.score(chosen))
        scored = [each for batch in batches for each in batch.collect() if isinstance(each, Document)]
        seconds = time.perf_counter() - start
    block_size = scorer.planner.block_size if isinstance(scorer, EngineScorer) else None
    read = sum(len(document.for_teacher.input_ids) for document in chosen)
    computed = sum(batch.computed_tokens for batch in batches) or read  # without a teacher, none are counted
    can_share = computed < read or _computed_tokens(job, chosen, len(chosen), block_size) == read
    rows = encode_documents(scored, job.plan.identity)
    tokens, loss_tokens = (sum(row[column] for row in rows) for column in ("length", "loss_tokens"))
    token_bytes, target_bytes = (sum(len(row[column]) for row in rows) for column in ("tokens", "targets"))
    return _Measured(token_bytes / tokens, target_bytes / loss_tokens, seconds / computed, block_size, can_share)


def _expected_block_size(job: CacheJob) -> int | None:
    """Return the block size of the prefix cache that an engine would read, without starting the engine."""
    if job.plan.identity.hidden:
        return None
    if isinstance(job.teacher, ServerTeacher):
        return job.teacher.block_size
    given = job.recipe.teacher.vllm
    return int(str(given.get("block_size") or USUAL_BLOCK_SIZE)) if given.get("enable_prefix_caching", True) else None


def _computed_tokens(job: CacheJob, documents: list[Tokenized], unit_documents: int, block_size: int | None) -> int:
    """Return how many tokens the teacher would compute for these documents, by laying out its batches or requests."""
    settings, texts = job.recipe.teacher, [document.for_teacher.keyed_ids for document in documents]
    if not settings.share_prefixes:
        return sum(map(len, texts))
    if settings.runs_in != "transformers":
        lookups = map(PrefixCachePlanner(block_size).plan, texts, map(first_predicting_position, documents))
        return sum(map(len, texts)) - sum(lookup.cached for lookup in lookups)
    budget = settings.batch_tokens or default_batch_tokens(job.placement.workers[0][0])
    kept, computed = PrefixCache(_KEPT_TOKENS), 0
    for start in range(0, len(texts), unit_documents):
        unit = texts[start : start + unit_documents]
        while unit:
            count = fitting_documents(unit, budget, kept)
            computed += len(Packing.shared(list(map(torch.from_numpy, unit[:count])), kept).input_ids)
            unit = unit[count:]
    return computed
