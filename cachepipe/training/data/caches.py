"""The caches of a run, and what follows from their counts: the run's steps, passes and bytes to read."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

from cachepipe.cache.format.records import Counts, StatesRecord
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import SeveralCachesError, locate, open_ledger
from cachepipe.cache.writing.builder import state_bytes
from cachepipe.config.recipe import Changes, Recipe, required
from cachepipe.config.training import TrainSettings
from cachepipe.core.documents import Tokenized
from cachepipe.errors import InputError
from cachepipe.training.data.held_out import TextKeys
from cachepipe.training.data.sampler import no_training_documents

log = logging.getLogger(__name__)
_FEW_STEPS = 10
_UNEVEN = 4  # how many times more passes over one cache than over another earn a warning


@dataclass(frozen=True)
class Schedule:
    """How long a run is, and how it divides its tokens among its data sets. Only a mix has several."""

    sizes: list[int]  # training tokens per data set, or 0 if unknown
    weights: list[Fraction]
    steps: int
    tokens: int

    @property
    def epoch_tokens(self) -> int:
        return sum(self.sizes)

    def passes(self) -> list[float]:
        shares = (float(weight / sum(self.weights)) for weight in self.weights)
        return [self.tokens * share / size for share, size in zip(shares, self.sizes, strict=True)]

    def log(self, ledgers: Sequence[Ledger], settings: TrainSettings) -> None:
        """Warn of a run with very few steps. For a mix, log the passes over each cache, and warn if they are uneven."""
        if not settings.steps and self.steps < _FEW_STEPS:
            log.warning(
                "The run has only about %d step(s): %s has %s tokens, and a step takes %s. Lower --batch-tokens, or "
                "raise %s.",
                self.steps,
                *(("it", f"{self.tokens:,}") if settings.max_tokens else ("the data", f"{self.epoch_tokens:,}")),
                *(f"{settings.batch_tokens:,}", "--max-tokens" if settings.max_tokens else "--epochs"),
            )
        if len(self.sizes) == 1:
            return
        passes = self.passes()
        for ledger, times in zip(ledgers, passes, strict=True):
            log.info("%.3g passes over %s", times, ledger.store.location)
        if max(passes) > max(2, _UNEVEN * min(passes)):
            most, least = (ledgers[passes.index(pick(passes))].store.location for pick in (max, min))
            log.warning(
                "These weights make %.3g passes over %s, and only %.3g over %s. A weight is a cache's share of the "
                "tokens. Leave --weight out to go through all equally often.",
                *(max(passes), most, min(passes), least),
            )


@dataclass(frozen=True)
class TrainingData:
    """The caches that a run trains and evaluates on."""

    ledgers: Sequence[Ledger]
    eval_ledger: Ledger | None = None
    eval_tokens: int = 0
    run_folder: Path | None = None  # where the held-out documents of a mix are recorded
    answered: Sequence[Tokenized] = ()  # further prompts that the run evaluates on, each with one token of a reply
    text_keys: TextKeys | None = None  # recognises those prompts in another letter case or spacing

    @property
    def all_ledgers(self) -> list[Ledger]:
        """The training caches, followed by the evaluation cache if there is one."""
        return [*self.ledgers, *filter(None, [self.eval_ledger])]

    @property
    def has_images(self) -> bool:
        return any(ledger.plan.identity.has_images for ledger in self.all_ledgers)

    def fingerprints(self) -> dict[str, Any]:
        """Identify the caches, for a run's identity."""
        if not self.ledgers:
            return {}
        eval_cache = self.eval_ledger and self.eval_ledger.plan.id
        return {"caches": [ledger.plan.id for ledger in self.ledgers], "eval_cache": eval_cache}

    def locations(self) -> Changes:
        """Return the caches' locations as settings. Unlike the names that the user typed, they hold no credentials."""
        return {
            "train": {"manifests": [ledger.store.location for ledger in self.ledgers]},
            "eval": {"manifest": self.eval_ledger and self.eval_ledger.store.location},
        }

    def schedule(self, settings: TrainSettings, *, sized: bool = True) -> Schedule:
        """Work out the run's length. Pass `sized=False` for growing caches, whose sizes are not known yet."""
        ledgers = self.ledgers if settings.combine == "mix" else self.ledgers[:1]
        sizes, mean_length = [0], 0.0
        if sized:
            counts = [expected_counts(ledger) for ledger in ledgers]
            sizes = [each.tokens - each.eval_tokens for each in counts]
            if 0 in sizes:
                raise no_training_documents(ledgers[sizes.index(0)])
            mean_length = sum(sizes) / sum(each.documents - each.eval_documents for each in counts)
        if settings.max_tokens:  # the warm-up follows from the steps, and must not depend on --follow
            mean_length = self.mean_length()
        weights = [Fraction(each) for each in (settings.weights or sizes if len(sizes) > 1 else [1])]
        step_tokens = max(mean_length, settings.batch_tokens + mean_length / 2)
        if settings.max_tokens:
            return Schedule(sizes, weights, math.ceil(settings.max_tokens / step_tokens), settings.max_tokens)
        if settings.steps:
            step_tokens = min(step_tokens, sum(sizes) or step_tokens)  # a step ends with the epoch
            return Schedule(sizes, weights, settings.steps, round(settings.steps * step_tokens))
        epochs = settings.epochs or 1
        return Schedule(sizes, weights, epochs * math.ceil(sum(sizes) / step_tokens), epochs * sum(sizes))

    def evaluated_tokens(self, settings: TrainSettings) -> float:
        """Estimate how many tokens one evaluation reads, including those that have no loss."""
        if self.eval_ledger:
            whole = expected_counts(self.eval_ledger)
            sizes = [(whole.tokens, whole.loss_tokens)]
        else:
            ledgers = self.ledgers if settings.combine == "mix" else self.ledgers[:1]
            sizes = [(each.eval_tokens, each.eval_loss_tokens) for each in map(expected_counts, ledgers)]
        return sum(tokens * min(1, self.eval_tokens / len(sizes) / learned) for tokens, learned in sizes if learned)

    def mean_length(self) -> float:
        """Estimate the tokens per document from each cache's first unit, so that --follow gets the same estimate."""
        first = Counts.total(map(_first_counts, self.ledgers))
        return first.tokens / max(1, first.documents)

    def longest_document(self) -> int:
        return max(expected_counts(ledger).longest_document for ledger in self.ledgers)

    def is_sorted(self) -> bool:
        """Return whether stage one found that neighbouring rows of some cache are alike."""
        return any(ledger.plan.provenance.get("row_order") == "sorted" for ledger in self.ledgers)

    def used_states(self, hidden_layers: Sequence[Collection[str]]) -> list[dict[str, StatesRecord]]:
        """Return, for each cache, the stored states that training reads."""
        used = []
        for number, ledger in enumerate(self.ledgers):
            names = ["targets", *(f"hidden.{layer}" for layer in (hidden_layers[number] if hidden_layers else ()))]
            used.append({name: each for name, each in ledger.plan.identity.states().items() if name in names})
        return used

    def bytes_per_pass(self, hidden_layers: Sequence[Collection[str]]) -> list[tuple[float, float]]:
        """Return the bytes that one pass reads from each cache: of its tables, and of its states."""
        sizes = []
        for ledger, used in zip(self.ledgers, self.used_states(hidden_layers), strict=True):
            counts, identity = expected_counts(ledger), ledger.plan.identity
            tables = (
                counts.shard_bytes
                + counts.image_bytes
                - state_bytes(identity.states(), counts.documents, counts.tokens, counts.loss_tokens)
            )
            trained = counts.tokens - counts.eval_tokens, counts.loss_tokens - counts.eval_loss_tokens
            sizes.append((tables, state_bytes(used, 0, *trained)))
        return sizes


def check_combination(settings: TrainSettings) -> None:
    """Refuse a run without caches, or with several that its settings cannot combine."""
    caches = len(required(settings.manifests, "--manifest", "train.manifests"))
    if caches > 1 and settings.combine is None:
        raise InputError(
            "With several caches, say --combine join (teachers of the same documents) or --combine mix (other data)."
        )
    if settings.weights and caches == 1:
        raise InputError("A weight has no effect on a single cache. Leave it out.")
    if settings.weights and len(settings.weights) != caches:
        raise InputError(f"There are {caches} caches and {len(settings.weights)} weights. Give one for each.")
    if settings.follow and settings.combine == "mix" and caches > 1:
        raise InputError("--combine mix needs the caches' sizes, so it cannot --follow. Wait until they are finished.")


def with_teachers_caches(recipe: Recipe, several: SeveralCachesError) -> Recipe:
    """Replace a `--manifest` that holds one cache for each teacher with a mix of those caches, or else raise."""
    settings, manifests = recipe.train, list[str]()
    for name in settings.manifests:
        is_folder = locate(name, recipe.storage)[0].location == several.location
        manifests += [f"{name.rstrip('/')}/{each}" for each in several.names] if is_folder else [name]
    if manifests == settings.manifests or settings.combine == "join" or settings.weights:
        raise several
    if settings.follow:
        raise InputError(several.problem, "Mixing them needs their sizes, so leave out --follow.")
    return recipe.updated({"train": {"manifests": manifests, "combine": "mix"}})


def open_caches(recipe: Recipe, run_folder: Path, *, dry_run: bool) -> TrainingData:
    """Open a run's caches. For a `dry_run` they need not be finished."""
    settings = recipe.train
    timeout = settings.follow_timeout if settings.follow and not dry_run else 0
    ledgers = [open_ledger(name, recipe.storage, timeout=timeout) for name in settings.manifests]
    eval_ledger = open_ledger(recipe.eval.manifest, recipe.storage) if recipe.eval.manifest else None
    for ledger in () if settings.follow or dry_run else ledgers:
        ledger.require_manifest()
    if eval_ledger:
        eval_ledger.require_manifest()
    return TrainingData(ledgers, eval_ledger, recipe.eval.max_tokens, run_folder)


def expected_counts(ledger: Ledger) -> Counts:
    """Return a cache's counts. For a growing cache, extrapolate from its first unit."""
    if ledger.manifest:
        return ledger.manifest.counts
    first, units = _first_counts(ledger), ledger.units() or len(ledger.committed_units())
    longest = ledger.plan.identity.data["max_length"]
    return Counts.model_validate(
        {name: value * units for name, value in first if isinstance(value, int)} | {"longest_document": longest}
    )


def _first_counts(ledger: Ledger) -> Counts:
    """Wait for the first unit in production order that has training documents, and return its counts."""
    for unit in ledger.plan.production_order(ledger.plan.units) if ledger.plan.units is not None else count():
        if (commit := ledger.wait_for_commit(unit)) is None:
            break
        if commit.counts.documents > commit.counts.eval_documents:
            return commit.counts
    raise no_training_documents(ledger)
