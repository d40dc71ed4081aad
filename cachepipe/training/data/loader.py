"""The `DataLoader` protocol, and the loader that reads batches from caches."""

import logging
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from itertools import chain, count, takewhile, zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from cachepipe.config.training import FEWEST_SHUFFLE_UNITS, TrainSettings
from cachepipe.core.documents import Tokenized
from cachepipe.errors import InputError
from cachepipe.results.training import CacheUse
from cachepipe.runtime.background import one_ahead
from cachepipe.training.data.caches import TrainingData
from cachepipe.training.data.collate import Collator, MicroBatch
from cachepipe.training.data.held_out import (
    NOTHING_LEFT,
    SAMPLED_DOCUMENTS,
    EvaluatedPrompts,
    HeldOut,
    held_out_elsewhere,
)
from cachepipe.training.data.sampler import Cursor, Example, Sampler, ZippedCaches
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective

log = logging.getLogger(__name__)
_SAMPLED_UNITS = 16
_ANSWERS_CURE = "Check that answers.data does not hold the training prompts. "
_CURE = (
    "Evaluate on other prompts: give another eval.manifest, or split the cache again with `cachepipe cache --reuse`. "
    "eval.max_tokens = 0 trains on all, without evaluation."
)


@dataclass(frozen=True)
class Batch:
    """The data of one step."""

    micro_batches: list[MicroBatch]  # this rank's
    tokens: int  # of all ranks
    progress: float  # the share of the run that lies before this step
    epoch: int
    ends_epoch: bool
    resumable: bool = True  # whether a checkpoint can be taken after it


class DataLoader(Protocol):
    """Gives the loop its batches and its held-out documents, and can resume from its `state_dict`."""

    expected_steps: int
    same_eval_examples: bool  # whether `eval_examples` always yields the same documents, once it has yielded any

    def batches(self, steps_done: int) -> Iterator[Batch]:
        """Yield the rest of the run's batches, starting from the loader's state after `steps_done` steps."""

    def length_used(self, steps_done: int) -> int:
        """Return how much of the run's length is used up, in its own measure: steps, epochs, tokens or rounds."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last batch that was yielded, as JSON values."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def eval_examples(self) -> Iterator[Example]:
        """Yield the held-out documents."""

    def prompt_documents(self) -> Iterator[Tokenized]:
        """Yield documents to take example prompts from. They are always the same, and held out where possible."""

    def training_documents(self) -> Iterator[Tokenized]:
        """Yield a fixed sample of the training documents, in a random order."""

    def probe_document(self) -> Tokenized:
        """Return a document to check exports on, preferably a held-out one."""

    def mixed_caches(self) -> list[CacheUse]:
        """Describe how far the run has read each cache of a mix. The list is empty if the run is not a mix."""

    def close(self) -> None:
        """Stop any engine that the loader has started."""


class CacheLoader:
    """A `DataLoader` over finished or growing caches. It reads one step ahead, on a thread."""

    same_eval_examples = True

    def __init__(
        self,
        data: TrainingData,
        objective: Objective,
        collator: Collator,
        dist: DistContext,
        settings: TrainSettings,
    ) -> None:
        self._collator, self._dist, self._settings, self._eval_tokens = collator, dist, settings, data.eval_tokens
        ledgers, numbered = data.ledgers, dict(enumerate(data.ledgers))
        # A mix interleaves data sets of one cache each. A join is one data set with several teachers.
        groups = [{number: ledger} for number, ledger in numbered.items()] if settings.combine == "mix" else [numbered]
        used = dict(enumerate(data.used_states(objective.hidden_layers)))
        with_states = {number for number, names in used.items() if names}
        # A single rank that needs all of a few files gains nothing from range reads, so it reads and checks them whole.
        needs_all = dist.world_size == 1 and settings.shuffle_units <= FEWEST_SHUFFLE_UNITS
        whole = {number for number in used if needs_all and used[number] == ledgers[number].plan.identity.states()}
        self._datasets = [
            ZippedCaches(group, by_ranges=with_states - whole, with_states=with_states) for group in groups
        ]
        self._eval_dataset = data.eval_ledger and ZippedCaches.of(data.eval_ledger, by_ranges=True)
        self._answered, self._text_keys = data.answered, data.text_keys
        self._state: dict[str, Any] = {}
        # A growing cache has no size yet.
        self._schedule = data.schedule(settings, sized=not settings.follow)
        self.expected_steps = self._schedule.steps
        if dist.is_main:
            self._schedule.log(ledgers, settings)
        self._held_out = held_out_elsewhere(ledgers if len(groups) > 1 else [], dist, data.run_folder)

    def length_used(self, steps_done: int) -> int:
        if self._settings.steps:
            return steps_done
        taken = sum(Cursor(*cursor).tokens for cursor in self._state.get("cursors", ()))
        if self._settings.max_tokens:  # the last document may have reached past the end
            trained: int = taken - self._state.get("left_out_tokens", 0)
            return min(trained, int(self._state.get("tokens_before_last", 0)) + 1)
        # In a mix, an epoch's last document may reach past its end.
        overshoot = max(each.primary.require_manifest().counts.longest_document for each in self._datasets)
        return math.ceil((taken - overshoot * (len(self._datasets) > 1)) / self._schedule.epoch_tokens)

    def close(self) -> None:
        """Do nothing, since reading needs no engine."""

    def mixed_caches(self) -> list[CacheUse]:
        if len(self._datasets) == 1:
            return []
        weights, cursors = self._schedule.weights, self._state.get("cursors", [()] * len(self._datasets))
        return [
            CacheUse(
                location=dataset.primary.store.location,
                share=float(weight / sum(weights)),
                passes=Cursor(*cursor).tokens / size,
            )
            for dataset, weight, size, cursor in zip(
                self._datasets, weights, self._schedule.sizes, cursors, strict=True
            )
        ]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)

    def batches(self, steps_done: int) -> Iterator[Batch]:
        evaluated = self._evaluated_prompts()
        collator = replace(self._collator, evaluated=evaluated) if evaluated else self._collator
        for batch, position in one_ahead(self._read_batches(steps_done, collator)):
            self._state |= position
            yield batch
        met = round(self._dist.sum(len(evaluated.met))[0]) if evaluated else 0
        if left_out := self._state.get("left_out_documents", 0) + met:
            log.info("%s training documents were left out, since they or their prompts are held out.", f"{left_out:,}")

    def _evaluated_prompts(self) -> EvaluatedPrompts:
        """Mark the documents that the run evaluates on as held out, and return their prompts.

        A growing cache that is split by prompt needs no check until it has a held-out document.
        """
        # A stored run that began without this check continues without it, since a refusal would stop it from resuming.
        if not self._eval_tokens or not self._state.setdefault("checks_evaluated", "cursors" not in self._state):
            return EvaluatedPrompts()
        if self._settings.follow and not self._eval_dataset and "eval_units" not in self._state:
            if self._datasets[0].primary.plan.provenance.get("split") == "prompt":
                return EvaluatedPrompts.of([], [], self._answered, self._text_keys)
            # With another split, a prompt that is held out later may already have been learned. So fix the units now.
            self._state["eval_units"] = self._dist.on_main(self._ready_units)
            if self._dist.is_main and not any(self.eval_examples()):
                log.warning("No held-out document is ready, so this run has no evaluation. Use `cachepipe eval` later.")

        def collect() -> tuple[HeldOut, EvaluatedPrompts]:
            documents = []
            for example in self.eval_examples():
                self._held_out.add(example)
                documents.append(example.entries[0].tokenized())
            has_prompts = any(not each.loss_mask[1] for each in (*self._answered, *documents))
            samples = self._training_samples() if has_prompts or self._eval_dataset else []
            tokenized = [[example.entries[0].tokenized() for example in sample] for sample in samples]
            prompts = EvaluatedPrompts.of(documents, tokenized, self._answered, self._text_keys)
            known = [self._held_out.has(example) for sample in samples for example in sample]
            cure = _ANSWERS_CURE * bool(self._answered) + _CURE
            prompts.check_what_is_left([each for sample in tokenized for each in sample], known, cure)
            return self._held_out, prompts

        self._held_out, prompts = self._dist.on_main(collect)
        return prompts

    def _training_samples(self) -> list[list[Example]]:
        """Sample each data set's training documents. For a growing cache, wait for only one unit."""
        units = 1 if self._settings.follow else max(4, _SAMPLED_UNITS // len(self._datasets))
        return [training_sample(dataset, units) for dataset in self._datasets]

    def training_documents(self) -> Iterator[Tokenized]:
        in_turn = chain.from_iterable(zip_longest(*self._training_samples()))
        return (example.entries[0].tokenized() for example in in_turn if example)

    def eval_examples(self) -> Iterator[Example]:
        if self._eval_dataset:
            return capped(self._eval_dataset.in_production_order(held_out=None), self._eval_tokens)
        datasets = [dataset.by_ranges() for dataset in self._datasets]
        if self._settings.follow and "eval_units" not in self._state:
            # Scores must stay comparable, so the first units that offer documents are kept for the whole run.
            ready = self._dist.on_main(self._ready_units)
            if ready is not None and not any(datasets[0].in_production_order(held_out=True, units=ready)):
                return iter(())
            self._state["eval_units"] = ready
        units, tokens = self._state.get("eval_units"), self._eval_tokens / len(self._datasets)
        return (
            example
            for dataset in datasets
            for example in capped(dataset.in_production_order(held_out=True, units=units), tokens)
        )

    def prompt_documents(self) -> Iterator[Tokenized]:
        dataset = self._datasets[0].by_ranges()
        units = dataset.primary.plan.production_order(dataset.primary.units() or 1)
        for unit in units[: 1 if self._settings.follow else 4]:
            entries = [example.entries[0] for example in dataset.examples(unit, held_out=None) or []]
            for entry in sorted(entries, key=lambda entry: not entry.held_out):
                yield entry.tokenized()

    def probe_document(self) -> Tokenized:
        held_out = None if self._settings.follow else next(self.eval_examples(), None)
        if held_out:
            return held_out.entries[0].tokenized()
        dataset = self._datasets[0].by_ranges()
        units = dataset.primary.plan.production_order(dataset.primary.units() or 0) or count()
        examples = next(filter(None, (dataset.examples(unit, held_out=None) for unit in units)))
        return max((example.entries[0] for example in examples), key=lambda entry: entry.held_out).tokenized()

    def _ready_units(self) -> int | None:
        """Count the units, in production order, that are committed without a gap. Returns None if all are."""
        ledger = self._datasets[0].primary
        committed, units = set(ledger.committed_units()), ledger.units()
        ready = len(list(takewhile(committed.__contains__, ledger.plan.production_order(units or len(committed)))))
        return None if ready == units else ready

    def _read_batches(self, steps_done: int, collator: Collator) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Yield each batch with the loader's position after it. Every rank iterates over all ranks' documents."""
        settings, cursors = self._settings, self._state.get("cursors", [()] * len(self._datasets))
        samplers = [
            Sampler(dataset, Cursor(*cursor), seed=settings.seed, window_units=settings.shuffle_units)
            for dataset, cursor in zip(self._datasets, cursors, strict=True)
        ]
        taken, epoch_tokens = sum(sampler.cursor.tokens for sampler in samplers), self._schedule.epoch_tokens
        # Each data set's tokens over its weight, in whole numbers. The one that is furthest behind goes next.
        common = math.lcm(*(weight.numerator for weight in self._schedule.weights))
        strides = [int(common / weight) for weight in self._schedule.weights]
        ahead = [sampler.cursor.tokens * stride for sampler, stride in zip(samplers, strides, strict=True)]
        last_token = settings.max_tokens or (math.inf if settings.steps else (settings.epochs or 1) * epoch_tokens)

        left_out = {key: self._state.get(key, 0) for key in ("left_out_documents", "left_out_tokens")}

        def used() -> int:
            """Return the tokens that count towards the run's length. Dropped documents count only for epochs."""
            return int(taken - left_out["left_out_tokens"] * bool(settings.max_tokens))

        def epoch() -> int:
            """Return the current epoch: by the tokens taken, or for a growing cache by reading on to its end."""
            if epoch_tokens:
                return taken // epoch_tokens
            samplers[0].advance_to_example()
            return samplers[0].cursor.epoch

        def finished() -> bool:
            return used() >= last_token or steps_done >= (settings.steps or math.inf)

        last_kept = taken
        while not finished():
            current, examples, tokens = epoch(), [], 0
            progress = steps_done / settings.steps if settings.steps else used() / last_token
            while tokens < settings.batch_tokens and used() < last_token and epoch() == current:
                index = ahead.index(min(ahead)) if len(ahead) > 1 else 0
                taken += (example := next(samplers[index])).tokens
                ahead[index] += example.tokens * strides[index]
                if self._held_out.has(example):
                    left_out["left_out_documents"] += 1
                    left_out["left_out_tokens"] += example.tokens
                else:
                    examples.append(example)
                    tokens += example.tokens
            if not examples:  # the rest of the epoch was all held out
                if taken - last_kept >= (epoch_tokens or 1):
                    raise InputError(f"{NOTHING_LEFT} {_CURE}")
                continue
            last_kept = taken
            steps_done += 1
            position: dict[str, Any] = (
                {"tokens_before_last": used() - examples[-1].tokens} if settings.max_tokens else {}
            )
            position |= left_out if left_out["left_out_documents"] else {}
            # The last step must not wait for data.
            ends_epoch = (settings.length[0] == "epochs" or not finished()) and epoch() > current
            batch = Batch(collator(examples), tokens, progress, current, ends_epoch)
            yield batch, position | {"cursors": [astuple(sampler.cursor) for sampler in samplers]}


def training_sample(dataset: ZippedCaches, units: int = _SAMPLED_UNITS) -> list[Example]:
    """Sample training documents from the first few units of a cache."""
    found = list(dataset.by_ranges().in_production_order(held_out=False, units=units))
    return random.Random(0).sample(found, min(len(found), SAMPLED_DOCUMENTS))


def beginnings(documents: Iterable[Tokenized], tokens: int) -> list[Tensor]:
    """Return the token ids of the first documents, up to `tokens` in all. None takes more than an eighth of those."""
    taken: list[Tensor] = []
    longest = tokens // 8
    for document in documents:
        taken.append(torch.tensor(document.input_ids[: min(longest, tokens)], dtype=torch.int64))
        if not (tokens := tokens - len(taken[-1])):
            break
    return taken


def capped(examples: Iterator[Example], loss_tokens: float) -> Iterator[Example]:
    """Yield whole documents up to a total of `loss_tokens`, and always at least one."""
    total = 0
    for example in examples:
        if total and total + example.entries[0].loss_tokens > loss_tokens:
            return
        total += example.entries[0].loss_tokens
        yield example
