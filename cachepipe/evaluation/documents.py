"""The cache and the documents that `eval` measures on."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.config.evaluation import EvalOptions
from cachepipe.config.recipe import Recipe, required
from cachepipe.errors import InputError
from cachepipe.evaluation.statistics import GroupBy
from cachepipe.student.clusters import Clusters, clusters_of
from cachepipe.training.data.held_out import prompt_hashes
from cachepipe.training.data.loader import capped
from cachepipe.training.data.sampler import Example, ZippedCaches


def open_eval_cache(recipe: Recipe, options: EvalOptions) -> Ledger:
    named = options.caches(recipe.eval.manifest, recipe.train.manifests)
    name, *others = required(named, "--manifest or --data" if options.generate else "--manifest", "train.manifests")
    if others:
        raise InputError("eval measures against one cache at a time. Give one --manifest.")
    ledger = open_ledger(name, recipe.storage)
    ledger.require_manifest()
    return ledger


@dataclass(frozen=True)
class EvalDocuments:
    """The documents of a cache that the options choose."""

    options: EvalOptions
    ledger: Ledger

    @property
    def group_by(self) -> GroupBy | None:
        return self.options.by or ("source" if self.options.html else None)

    @property
    def loss_tokens(self) -> int:
        """The approximate number of tokens to measure."""
        counts = self.ledger.require_manifest().counts
        held_out, whole = counts.eval_loss_tokens, counts.loss_tokens
        in_split = {"eval": held_out, "train": whole - held_out, "all": whole}[self.options.split]
        return min(in_split, self.options.max_tokens or whole)

    def require_some(self) -> None:
        if not self.loss_tokens:
            split, location = self.options.split, self.ledger.store.location
            raise InputError(f"The {split} split of {location} is empty.", "Give --split all.")

    def examples(self, clustering: "Clustering") -> Iterator[Example]:
        """Yield the documents, numbered from 0, and add them to `clustering`. They are the same each time."""
        split, max_tokens = self.options.split, self.options.max_tokens
        held_out = {"eval": True, "train": False, "all": None}[split]
        found = ZippedCaches.of(self.ledger, by_ranges=split == "eval").in_production_order(held_out=held_out)
        for number, example in enumerate(capped(found, max_tokens) if max_tokens else found):
            clustering.add(example)
            yield example._replace(number=number)


class Clustering:
    """Collects the hashes by which documents are clustered."""

    def __init__(self) -> None:
        self._rows, self._prompts = array("Q"), list[Sequence[int]]()

    def add(self, example: Example) -> None:
        self._rows.append(xxhash.xxh3_64_intdigest(example.source.encode()))
        self._prompts.append(array("Q", prompt_hashes(example.entries[0].tokenized())))

    def clusters(self) -> Clusters:
        """Return each document's cluster, in the order in which they were added."""
        return clusters_of(np.frombuffer(self._rows, np.uint64), self._prompts)
