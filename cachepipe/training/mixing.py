"""A mix of caches: how far a run has gone through each, and one held-out split that none of them teaches."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cachepipe.cache.ledger import Ledger
from cachepipe.cache.records import Identity, Record, dump_record, json_checksum, load_record
from cachepipe.config.data import RenderSettings
from cachepipe.config.student import TrainSettings
from cachepipe.durable import replace_bytes
from cachepipe.errors import DamagedCacheError
from cachepipe.training.data import TrainingData
from cachepipe.training.distributed import DistContext
from cachepipe.training.sampler import Cursor, Example, ZippedCaches

log = logging.getLogger(__name__)
_FILE = "held-out.json"


class HeldOut(Record):
    """Documents that are held out in some cache of a mix.

    They are known by their tokens. Caches of the same sources may have rendered a row differently, so there they are
    also known by their row.
    """

    caches: list[str] = []  # noqa: RUF012  # the ids of those that were read
    content_hashes: set[int] = set()  # noqa: RUF012
    rows: dict[str, set[str]] = {}  # noqa: RUF012  # by a hash of the cache's sources

    def without(self, examples: list[Example]) -> list[Example]:
        """Return the examples that are not among these documents."""
        if not self.rows:
            return examples
        shards = {example.entries[0].shard for example in examples}
        rows = {shard: self.rows.get(_sources_hash(shard.identity), ()) for shard in shards}
        return [
            example
            for example in examples
            for shard, number, *_ in example.entries[:1]
            if int(shard.content_hashes[number]) not in self.content_hashes and example.source not in rows[shard]
        ]


def held_out_elsewhere(ledgers: Sequence[Ledger], dist: DistContext, run_folder: Path | None) -> HeldOut:
    """Collect the documents that one cache of a mix holds out, and that another may train on.

    A row's split follows from its content and `eval_fraction`, and a larger fraction holds out all that a smaller one
    does. So only the caches above the smallest fraction are read, and none if all have the same. The result is kept in
    the run's folder, for the next start.
    """
    default = RenderSettings().eval_fraction
    fractions = [float(str(ledger.plan.identity.data.get("eval_fraction", default))) for ledger in ledgers]
    larger = [ledger for ledger, fraction in zip(ledgers, fractions, strict=True) if fraction > min(fractions)]
    caches, path = [ledger.plan.id for ledger in larger], run_folder and run_folder / _FILE

    def collect() -> HeldOut:
        with suppress(FileNotFoundError, DamagedCacheError):
            if path and (kept := load_record(HeldOut, path.read_bytes(), str(path))).caches == caches:
                return kept
        held_out = HeldOut(caches=caches)
        for ledger in larger:
            log.info(
                "Reading which documents %s holds out, so that no other cache teaches them.", ledger.store.location
            )
            rows = held_out.rows.setdefault(_sources_hash(ledger.plan.identity), set())
            for example in ZippedCaches.of(ledger).in_production_order(held_out=True):
                shard, number, *_ = example.entries[0]
                held_out.content_hashes.add(int(shard.content_hashes[number]))
                rows.add(example.source)
        if path:
            replace_bytes(path, dump_record(held_out))
        return held_out

    return dist.on_main(collect) if larger else HeldOut()


def mixed_caches(data: TrainingData, settings: TrainSettings, position: dict[str, Any]) -> list[dict[str, Any]]:
    """Describe each cache of a mix: its share of the tokens, and the passes over it up to the loader's `position`.

    The list is empty for a run that is not a mix.
    """
    if settings.combine != "mix" or len(data.ledgers) == 1:
        return []
    schedule, cursors = data.schedule(settings), position.get("cursors", [()] * len(data.ledgers))
    return [
        {
            "location": ledger.store.location,
            "share": float(weight / sum(schedule.weights)),
            "passes": Cursor(*cursor).tokens / size,
        }
        for ledger, weight, size, cursor in zip(data.ledgers, schedule.weights, schedule.sizes, cursors, strict=True)
    ]


def _sources_hash(identity: Identity) -> str:
    return json_checksum([source.fingerprint for source in identity.sources])
