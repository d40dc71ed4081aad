"""`cachepipe cache`: run a teacher on the data, as a `Producer` for `write_cache`."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

import torch

from cachepipe.cache.format.compact_states import ChannelStatistics
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import ledger_of
from cachepipe.cache.reader import UnitReader
from cachepipe.cache.row_warnings import warn_of_rows
from cachepipe.cache.writing.driver import write_cache
from cachepipe.cache.writing.producer import Batch, Producer, Workers
from cachepipe.config.recipe import Recipe
from cachepipe.core.documents import Rendered, Tokenized
from cachepipe.producers.teacher.base import Scorer, score_all, store_assets
from cachepipe.producers.teacher.estimate import estimate
from cachepipe.producers.teacher.job import CacheJob, prepare
from cachepipe.producers.teacher.reuse import ReusingScorer
from cachepipe.producers.teacher.units import kept_sample, row_counts, starts_of
from cachepipe.results.caching import CacheEstimate, CacheResult

_CALIBRATION_ROWS, _CALIBRATION_TOKENS = 256, 8192


def build_cache(recipe: Recipe) -> CacheResult:
    """Run the teacher on the units that the cache lacks, and return the cache's summary."""
    job = prepare(recipe)
    result = run_cache_job(job)
    job.data.release()
    return result


def run_cache_job(job: CacheJob) -> CacheResult:
    result = write_cache(job.output, job.plan.identity, partial(TeacherProducer, job))
    if job.reused:
        job.reused.remove()
    if result.rows > job.warned_rows:
        warn_of_rows(ledger_of(job.output.store).require_manifest().counts)
    return result


def estimate_cache(recipe: Recipe, gpus: int | None) -> CacheEstimate:
    """Estimate a cache from a sample of its rows, for this machine or for `gpus` GPUs."""
    return estimate(prepare(recipe, gpus), gpus)


class TeacherProducer(Producer[Rendered]):
    """Renders each unit's rows to tokens, and scores them with the teacher."""

    command = "cache"
    room_advice = "Make room, choose another --out, or store less with --max-rows."
    _scorer: Scorer  # set by `running`

    def __init__(self, job: CacheJob) -> None:
        workers = Workers(len(job.placement.workers), job.placement.node, job.placement.nodes)
        super().__init__(job.plan, workers, tokens=job.data.rows and job.data.rows * job.tokens_per_row)
        self.job = job

    def expected_bytes(self, limit: float) -> float:
        """Return a typical size or, if that is near the limit, a size measured by running the teacher on a sample."""
        typical = self.job.bytes_per_row * (self.job.data.rows or 0)
        if 3 * typical <= limit:
            return typical
        measured = estimate(self.job)
        gc.collect()
        torch.cuda.empty_cache()  # or this process would keep the teacher's GPU memory from its workers
        return measured.shard_bytes + measured.image_bytes

    @contextmanager
    def running(self, worker: int) -> Iterator[torch.device]:
        job, devices = self.job, self.job.placement.workers[worker]
        load = partial(job.teacher.load, job.plan.identity, devices, job.data.processor)
        with closing(ReusingScorer(job.reused, job.plan.identity, load) if job.reused else load()) as self._scorer:
            yield devices[0]

    def write_assets(self, ledger: Ledger) -> None:
        job = self.job
        statistics = None if job.reused else self._calibrate(ledger)  # a reused cache's statistics are copied
        store_assets(ledger, job.tokenizer, self._scorer, statistics=statistics, teacher_shape=job.teacher_shape)

    def load(self, unit: int, unit_rows: int) -> Rendered | None:
        rendered = self.job.data.load(unit, unit_rows)
        return rendered if rendered.rows else None

    def batches(self, loaded: Rendered, upcoming: Callable[[], Rendered | None]) -> Iterator[Batch]:
        def next_documents() -> Sequence[Tokenized]:
            return rendered.documents if (rendered := upcoming()) else ()

        yield from self._scorer.score(loaded.documents, next_documents)
        yield Batch(counts=row_counts(loaded))

    def stream_rows(self) -> int | None:
        return self.job.data.rows

    def _calibrate(self, ledger: Ledger) -> dict[str, ChannelStatistics]:
        """Measure the channel statistics of each compact layer, by running the teacher on a sample.

        If a repair has removed the statistics from a cache that has shards, they are read from a shard instead.
        """
        if not (layers := ledger.plan.identity.compact_layers()):
            return {}
        for commit in filter(None, map(ledger.find_commit, ledger.committed_units())):
            for shard in UnitReader(ledger).shards(commit):
                return {layer: shard.statistics(layer) for layer in layers}
        sample = kept_sample(self.job.data, _CALIBRATION_ROWS, _CALIBRATION_ROWS)
        scored = score_all(self._scorer, starts_of(sample.documents, _CALIBRATION_TOKENS))
        return {layer: ChannelStatistics.of([document.hidden[layer] for document in scored]) for layer in layers}
