"""A loaded teacher of `rounds`, with the scratch cache through which the ranks share its targets."""

from collections.abc import Sequence
from functools import partial

import torch

from cachepipe.cache.format.records import Counts, commit_name
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.store import open_store
from cachepipe.cache.writing.plan import adopt_plan, new_plan
from cachepipe.cache.writing.writer import Writer
from cachepipe.core.documents import Split, Tokenized
from cachepipe.models.devices import available_devices
from cachepipe.on_policy.prompts import RoundsSpec
from cachepipe.producers.teacher.base import store_assets
from cachepipe.producers.teacher.engine_scorer import EngineScorer
from cachepipe.producers.teacher.transformers_teacher import TransformersScorer
from cachepipe.training.data.sampler import Example, ZippedCaches
from cachepipe.training.distributed import DistContext


class RoundScorer:
    """Each rank scores its share of a round as one unit of the scratch cache, which all ranks then read.

    The scratch folder must be empty at the start.
    """

    def __init__(self, spec: RoundsSpec, number: int, dist: DistContext) -> None:
        self._recipe, self._teacher, self._dist = spec.recipe, spec.teachers[number], dist
        self._folder, settings = spec.scratch / self._teacher.name, self._teacher.settings
        devices, span = available_devices(settings.devices, role="teacher"), 1 if settings.server else settings.span
        own = [devices[(dist.local_rank * span + index) % len(devices)] for index in range(span)]
        self._scorer, self._device = self._teacher.teacher.load(self._teacher.identity, own), own[0]
        if dist.device.type == "cuda":
            torch.cuda.set_device(dist.device)
        self._ledger = dist.on_main(self._fresh_cache)
        self._cache = ZippedCaches({number: self._ledger})
        self._next_unit = 0
        self._own_units: dict[Split, int] = {}

    @property
    def longest_text(self) -> int | None:
        """The most tokens that a scoring engine takes, if there is such a limit."""
        return self._scorer.longest_text if isinstance(self._scorer, EngineScorer) else None

    def score(self, split: Split, documents: Sequence[Tokenized]) -> list[Example]:
        """Score and commit this rank's documents, and return those of all ranks. All ranks must call this."""
        dist = self._dist
        units = range(self._next_unit, self._next_unit + dist.world_size)
        self._next_unit = units.stop
        # After this call every rank's unit is committed, and no rank still reads the previous round.
        dist.together(partial(self._write_unit, units[dist.rank], documents))
        self._drop(self._own_units.get(split))
        self._own_units[split] = units[dist.rank]
        return [example for unit in units for example in self._cache.examples(unit, held_out=None) or []]

    def close(self) -> None:
        self._scorer.close()

    def _fresh_cache(self) -> Ledger:
        identity = self._teacher.identity.storing(context=self._teacher.identity.has_context, policies=True)
        plan = new_plan(identity, unit_rows=self._recipe.rounds.prompts, units=None, order_seed=None)
        ledger = adopt_plan(open_store(str(self._folder), self._recipe.storage), plan)
        store_assets(ledger, self._teacher.tokenizer, self._scorer)
        return ledger

    def _write_unit(self, unit: int, documents: Sequence[Tokenized]) -> None:
        if isinstance(self._scorer, TransformersScorer):  # a resumed run must repeat an unbroken one exactly
            self._scorer.forget_prefixes()
        shard_size = self._recipe.cache.shard_size
        with Writer(self._ledger, rank=self._dist.rank, shard_size=shard_size, device=self._device) as writer:
            for scored in self._scorer.score(documents):
                writer.add(unit, scored.collect, scored.size)
            writer.commit(unit, Counts(rows=len(documents)))

    def _drop(self, unit: int | None) -> None:
        if unit is not None and (commit := self._ledger.find_commit(unit)):
            for name in (commit_name(unit), *(file.name for file in commit.files())):
                self._ledger.store.delete(name)
