"""The data loader of `rounds`. The student writes each round's documents, and the teacher scores them."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cachepipe.cache.format.records import Counts, Identity, commit_name
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.store import open_store
from cachepipe.cache.writing.plan import adopt_plan, new_plan
from cachepipe.cache.writing.writer import Writer
from cachepipe.config.data import DataSettings
from cachepipe.config.recipe import Recipe
from cachepipe.config.training import TrainSettings
from cachepipe.core.documents import Policy, Reply, Split, Tokenized
from cachepipe.core.shuffling import permutation
from cachepipe.data import Corpus, Renderer, Splitter, TeacherContext, make_renderer
from cachepipe.errors import InputError
from cachepipe.models.devices import available_devices
from cachepipe.models.generation import generate
from cachepipe.producers.teacher.base import Teacher, store_assets
from cachepipe.producers.teacher.engine_scorer import EngineScorer
from cachepipe.producers.teacher.transformers_teacher import TransformersScorer
from cachepipe.results.training import CacheUse
from cachepipe.sampling.prompt_checks import warn_of_cut_replies
from cachepipe.student.objective import DistillObjective
from cachepipe.training.data.collate import Collator
from cachepipe.training.data.loader import Batch, capped
from cachepipe.training.data.sampler import Example, ZippedCaches
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective

log = logging.getLogger(__name__)
SCRATCH_CACHE = "rounds-cache"  # in the run's folder


@dataclass(frozen=True)
class RoundsSpec:
    """Everything that a rank needs to make its rounds. It has been checked, and no weights have loaded yet."""

    recipe: Recipe
    scratch: Path
    teacher: Teacher
    tokenizer: Any
    identity: Identity
    data: DataSettings
    corpus: Corpus
    teacher_positions: int | None
    splitter: Splitter
    context: TeacherContext

    def renderer(self) -> Renderer:
        return make_renderer(self.tokenizer, self.data, self.context, self.teacher_positions, self.splitter)


@dataclass(frozen=True)
class PickedRow:
    """A usable row, rendered as a prompt to answer or, if it is `fixed`, as documents with its own reply."""

    position: int  # in the order of rows, just after this row
    documents: list[Tokenized]
    fixed: bool


class Prompts:
    """The rows in a seeded order, for any number of passes. Each becomes a prompt, or keeps its own reply."""

    def __init__(self, spec: RoundsSpec) -> None:
        self._spec, self.renderer = spec, spec.renderer()
        self.dropped: Counter[str] = Counter()

    def of(self, split: Split, *, start: int, taken: int) -> Iterator[PickedRow]:
        """Yield the usable rows of a split from position `start`, given that `taken` rows came before.

        The eval split ends after one pass, and the train split repeats without end.
        """
        spec, rows = self._spec, self._spec.corpus.rows or 0
        share, position, last_found = spec.recipe.rounds.fixed_share, start, start
        while position < (rows if split == "eval" else last_found + 2 * rows):
            (row,) = spec.corpus.read(index := self._index(position, rows), index + 1)
            position += 1
            if spec.splitter(row.content) != split:
                continue
            if fixed := math.floor((taken + 1) * share) > math.floor(taken * share):
                rendered = self.renderer.render([row])
                documents, dropped = rendered.documents, rendered.dropped
            else:
                prompt = self.renderer.prompt_to_answer(row, spec.recipe.sample.max_new_tokens)
                documents, dropped = ([], {prompt: 1}) if isinstance(prompt, str) else ([prompt], {})
            self.dropped.update(dropped if split == "train" and position <= rows else {})
            if documents:
                taken, last_found = taken + 1, position
                yield PickedRow(position, documents, fixed)
        if split == "train":
            needs = "a prompt and a reply" if share else "a prompt"
            raise InputError(
                f"No training row has {needs} that fits (dropped: {dict(self.dropped)}). Check the data's fields, "
                "--max-length and --eval-fraction."
            )

    def _index(self, position: int, rows: int) -> int:
        """Return the row at a position. A stride that is coprime to the number of rows visits each row once.

        Stopped runs resume by their position, so this order must not change.
        """
        epoch, offset = divmod(position, rows)
        first, stride = np.random.PCG64([self._spec.recipe.train.seed, epoch]).random_raw(2).tolist()
        while math.gcd(stride, rows) != 1:
            stride += 1
        return int((first + offset * stride) % rows)


class OnPolicyLoader:
    """A `DataLoader` that makes each round's documents on demand, with the student's current weights.

    Each rank answers and scores its share of a round as one unit of a scratch cache, which all ranks then read.
    """

    same_eval_examples = False

    def __init__(
        self, spec: RoundsSpec, objective: Objective, collator: Collator, dist: DistContext, _: TrainSettings
    ) -> None:
        assert isinstance(objective, DistillObjective)
        recipe = spec.recipe
        self._spec, self._objective, self._collator, self._dist = spec, objective, collator, dist
        self._settings, self._prompts, self._position = recipe.rounds, Prompts(spec), 0
        self.expected_steps = self._settings.rounds * self._settings.steps
        devices = available_devices(recipe.teacher.devices, role="teacher")
        span = 1 if recipe.teacher.server else recipe.teacher.span
        own = [devices[(dist.local_rank * span + index) % len(devices)] for index in range(span)]
        self._scorer = spec.teacher.load(spec.identity, own)
        self._teacher_device = own[0]
        if dist.device.type == "cuda":
            torch.cuda.set_device(dist.device)
        self._ledger = dist.on_main(self._fresh_cache)
        self._cache = ZippedCaches.of(self._ledger)
        self._next_unit = 0
        self._own_units: dict[Split, int] = {}
        self._replies = self._cut_replies = self._cut_at_warning = 0  # on this rank, since the start or the resume

    def state_dict(self) -> dict[str, Any]:
        return {"place": self._position}  # stored checkpoints have this key

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state.get("place", 0)

    def length_used(self, steps_done: int) -> int:
        return math.ceil(steps_done / self._settings.steps)

    def batches(self, steps_done: int) -> Iterator[Batch]:
        settings, rows = self._settings, self._spec.corpus.rows or 1
        position = self._position
        for number in range(steps_done // settings.steps, settings.rounds):
            epoch, already_dropped = position // rows, self._prompts.dropped.total()
            picked = list(
                islice(self._prompts.of("train", start=position, taken=number * settings.prompts), settings.prompts)
            )
            position = self._position = picked[-1].position
            if self._prompts.dropped.total() > already_dropped:
                log.info("Rows dropped so far: %s", dict(self._prompts.dropped))
            examples = self._produce("train", picked)
            examples = [examples[index] for index in permutation(len(examples), self._spec.recipe.train.seed, number)]
            for step in range(settings.steps):
                own, last = examples[step :: settings.steps], step == settings.steps - 1
                progress = (number * settings.steps + step) / self.expected_steps
                tokens = sum(example.tokens for example in own)
                # A run cannot resume inside a round, since the weights that wrote its replies would be gone.
                yield Batch(self._collator(own), tokens, progress, epoch, ends_epoch=False, resumable=last)

    def eval_examples(self) -> Iterator[Example]:
        picked = list(islice(self._prompts.of("eval", start=0, taken=0), self._settings.eval_prompts))
        return capped(iter(self._produce("eval", picked)), self._spec.recipe.eval.max_tokens)

    def prompt_documents(self) -> Iterator[Tokenized]:
        for split in ("eval", "train"):
            yield from (row.documents[0] for row in Prompts(self._spec).of(split, start=0, taken=0))

    def probe_document(self) -> Tokenized:
        return next(self.prompt_documents())

    def mixed_caches(self) -> list[CacheUse]:
        return []

    def _fresh_cache(self) -> Ledger:
        folder = self._spec.scratch
        shutil.rmtree(folder, ignore_errors=True)
        identity = self._spec.identity.storing(context=self._spec.identity.has_context, policies=True)
        plan = new_plan(identity, unit_rows=self._settings.prompts, units=None, order_seed=None)
        ledger = adopt_plan(open_store(str(folder), self._spec.recipe.storage), plan)
        store_assets(ledger, self._spec.tokenizer, self._scorer)
        return ledger

    def _produce(self, split: Split, picked: Sequence[PickedRow]) -> list[Example]:
        """Answer, score and commit this rank's share of the rows, and return every rank's documents."""
        dist = self._dist
        share = picked[len(picked) * dist.rank // dist.world_size : len(picked) * (dist.rank + 1) // dist.world_size]
        units = range(self._next_unit, self._next_unit + dist.world_size)
        self._next_unit = units.stop
        # After this call every rank's unit is committed, and no rank still reads the previous round.
        dist.together(lambda: self._write_unit(units[dist.rank], share))
        self._drop(self._own_units.get(split))
        self._own_units[split] = units[dist.rank]
        examples = [example for unit in units for example in self._cache.examples(unit, held_out=None) or []]
        on_policy = [not row.fixed for row in picked for _ in row.documents]
        return [example._replace(on_policy=flag) for example, flag in zip(examples, on_policy, strict=True)]

    def _write_unit(self, unit: int, share: Sequence[PickedRow]) -> None:
        replies = iter(self._answer([(row.position, row.documents[0]) for row in share if not row.fixed]))
        to_score = [each for row in share for each in (row.documents if row.fixed else [next(replies)])]
        if isinstance(self._scorer, TransformersScorer):  # a resumed run must repeat an unbroken one exactly
            self._scorer.forget_prefixes()
        shard_size, device = self._spec.recipe.cache.shard_size, self._teacher_device
        with Writer(self._ledger, rank=self._dist.rank, shard_size=shard_size, device=device) as writer:
            for scored in self._scorer.score(to_score):
                writer.add(unit, scored.collect, scored.size)
            writer.commit(unit, Counts(rows=len(share)))

    def _answer(self, prompts: Sequence[tuple[int, Tokenized]]) -> list[Tokenized]:
        spec, objective = self._spec, self._objective
        eos_ids = objective.eos_ids(spec.tokenizer)
        with objective.autocast():
            replies = generate(
                objective.backbone,
                [prompt.input_ids for _, prompt in prompts],
                [(spec.recipe.sample.seed, position) for position, _ in prompts],
                spec.recipe.sample,
                max_length=[len(prompt.input_ids) + self._reply_room(prompt) for _, prompt in prompts],
                eos_ids=eos_ids,
                vocab_size=spec.identity.targets.vocab_size,
            )
        self._replies += len(replies)
        self._cut_replies += sum(reply.ids[-1] not in eos_ids for reply in replies)
        if self._cut_replies > 10 * self._cut_at_warning:  # warn at the first, and then at each tenfold increase
            self._cut_at_warning = cut = self._cut_replies
            warn_of_cut_replies(cut, self._replies, spec.recipe.sample, spec.data.max_length, by_engine=False)
        return [self._answered(prompt, reply) for (_, prompt), reply in zip(prompts, replies, strict=True)]

    def _answered(self, prompt: Tokenized, reply: Reply) -> Tokenized:
        document = prompt.followed_by(reply.ids)
        if reply.logprobs is None or not self._spec.recipe.sample.is_unaltered:
            return document
        return replace(document, policy=Policy(self._objective.student.spec.id, reply.logprobs))

    def _reply_room(self, prompt: Tokenized) -> int:
        """Return how many tokens fit after a prompt, within the limits of the data and of a scoring engine."""
        room = self._prompts.renderer.reply_room(prompt)
        if isinstance(self._scorer, EngineScorer) and (longest := self._scorer.longest_text):
            return min(room, max(1, longest - len(prompt.for_teacher.input_ids)))
        return room

    def _drop(self, unit: int | None) -> None:
        if unit is not None and (commit := self._ledger.find_commit(unit)):
            for name in (commit_name(unit), *(file.name for file in commit.files())):
                self._ledger.store.delete(name)
