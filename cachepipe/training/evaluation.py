"""Evaluate an objective on all ranks: its metrics on held-out documents, and a few example replies."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from cachepipe.cache.format.states import row_bytes
from cachepipe.cache.reader import Entry
from cachepipe.core.documents import Tokenized
from cachepipe.errors import first_line
from cachepipe.models.devices import explain_out_of_memory
from cachepipe.runtime.durable import replace_text
from cachepipe.runtime.liveness import note_progress
from cachepipe.training.data.collate import Collator, MicroBatch, default_micro_batch_tokens, out_of_memory_message
from cachepipe.training.data.loader import DataLoader
from cachepipe.training.data.sampler import Example
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective
from cachepipe.training.parallel import reshard
from cachepipe.training.run_folder.metrics import add_up, to_host
from cachepipe.training.worst import WorstDocuments

_CHUNK_TOKENS_PER_RANK = 16384  # examples are divided among the ranks a chunk at a time
_OPEN_SHARDS = 8
KEPT_BYTES = 2**31  # the most that a rank keeps of the held-out documents
log = logging.getLogger(__name__)
EXAMPLES = "examples.json"
_EXAMPLE_COUNT = 3


def make_collator(objective: Objective, micro_batch_tokens: int | None, dist: DistContext) -> Collator:
    """Make the collator that reads and groups documents as this objective needs them."""
    budget = micro_batch_tokens or default_micro_batch_tokens(dist.device)
    by_prefix = objective.prefix_grouping(budget)
    return Collator(
        partial(objective.micro_batches, budget=budget),
        dist.rank,
        dist.world_size,
        skip_first=objective.skip_first,
        hidden_layers=objective.hidden_layers,
        device=dist.device,
        reads_all_states=objective.reads_all_states,
        prefix_grouping=by_prefix if all(dist.gather(by_prefix is not None)) else None,  # all must divide a step alike
        processor=objective.processor,
        image_grouping=objective.image_grouping(budget),
        shares_images=objective.shares_images,
    )


@dataclass(frozen=True)
class EvalChunk:
    """Some of an evaluation's documents: this rank's micro-batches, and facts about those of all ranks."""

    micro_batches: list[MicroBatch]
    target_kinds: set[str]
    cache: int  # the number of the cache that they are all from; in a join, of the first
    stored_bytes: int  # an estimate, per rank


def eval_chunks(examples: Iterable[Example], collator: Collator, dist: DistContext) -> Iterator[EvalChunk]:
    """Divide the examples among the ranks, and read them a chunk at a time.

    Stored layers are read only if they are the model's input.
    """
    collator = replace(collator, hidden_layers=collator.hidden_layers if collator.reads_all_states else (), skipped=())
    layers = {layer for each in collator.hidden_layers for layer in each}
    # A chunk holds its pixels, which take tens of kilobytes per token.
    tokens = default_micro_batch_tokens(dist.device) if collator.processor else _CHUNK_TOKENS_PER_RANK
    chunks = _chunks(examples, tokens * dist.world_size)
    while chunk := dist.together(lambda: next(chunks, None)):
        kinds = {kind for example in chunk for kind in example.target_kinds}
        size = sum(_decoded_bytes(entry, layers) for example in chunk for entry in example.entries) // dist.world_size
        yield EvalChunk(dist.together(partial(collator, chunk)), kinds, chunk[0].caches[0], size)


class HeldOutChunks:
    """A run's held-out documents. They stay in memory after the first evaluation, unless they exceed `KEPT_BYTES`."""

    def __init__(self, loader: DataLoader, collator: Collator, dist: DistContext) -> None:
        self._loader, self._collator, self._dist = loader, collator, dist
        self._kept: list[EvalChunk] = []

    def __iter__(self) -> Iterator[EvalChunk]:
        if self._kept:
            yield from self._kept
            return
        chunks: list[EvalChunk] = []
        room = KEPT_BYTES if self._loader.same_eval_examples else -1
        for chunk in eval_chunks(self._loader.eval_examples(), self._collator, self._dist):
            room -= chunk.stored_bytes
            chunks = [*chunks, chunk] if room >= 0 else []
            yield chunk
        self._kept = chunks


@dataclass(frozen=True)
class Evaluation:
    """An objective's metrics over all documents and over those of each cache, and the worst of the documents."""

    metrics: dict[str, Any]
    by_cache: dict[int, dict[str, Any]]  # a cache that has no loss token among them is left out
    worst: WorstDocuments


def evaluate(objective: Objective, chunks: Iterable[EvalChunk], dist: DistContext) -> Evaluation | None:
    """Evaluate on all ranks. Every rank gets the same result, which is None if there are no loss tokens."""
    totals: dict[int, dict[str, float]] = {}
    kinds: dict[int, set[str]] = {}
    worst = WorstDocuments()
    for chunk in chunks:
        batch_sums = []
        for batch in chunk.micro_batches:
            with explain_out_of_memory(out_of_memory_message(batch)):
                batch_sums.append(objective.eval_step(batch, worst))
            note_progress()
        loss_tokens = sum(batch.loss_tokens for batch in chunk.micro_batches)
        sums = to_host(add_up(batch_sums)) | {"loss_tokens": loss_tokens}
        totals[chunk.cache] = {name: totals.get(chunk.cache, {}).get(name, 0) + sums[name] for name in sums}
        kinds.setdefault(chunk.cache, set()).update(chunk.target_kinds)
    reshard(objective)
    totals = {cache: dist.sum_by_name(sums) for cache, sums in totals.items()}
    if not (totals := {cache: sums for cache, sums in totals.items() if sums["loss_tokens"]}):
        return None
    overall = {name: sum(sums[name] for sums in totals.values()) for name in next(iter(totals.values()))}
    return Evaluation(
        objective.eval_metrics(overall, set().union(*kinds.values())),
        {cache: objective.eval_metrics(sums, kinds[cache]) for cache, sums in totals.items()},
        WorstDocuments.merged(dist.gather(worst)),
    )


def _decoded_bytes(entry: Entry, layers: Collection[str]) -> int:
    if entry.images():  # pixels are far larger than anything else, so they are processed again for each evaluation
        return 2**62
    identity = entry.shard.identity
    states = identity.states().get("targets")
    per_token = 8 + sum(row_bytes(identity.hidden[layer]) for layer in layers)
    return per_token * entry.tokens + entry.loss_tokens * (
        16 + (row_bytes(states) if states else 12 * (identity.targets.top_k or 0))
    )


def _chunks(examples: Iterable[Example], tokens: int) -> Iterator[list[Example]]:
    """Group examples into lists of about `tokens` tokens, each from one cache and from only a few open shards.

    An example keeps its shard open, and held-out examples are spread thinly over many shards. So one list is cleared
    and yielded again each time, which closes the shards of the previous chunk.
    """
    chunk: list[Example] = []
    for _, of_one_cache in groupby(examples, key=attrgetter("caches")):
        shards, size = set(), 0
        for example in of_one_cache:
            chunk.append(example)
            if example.entries[0].shard.reading != "ranges":
                shards.add(example.entries[0].shard)
            if (size := size + example.tokens) >= tokens or len(shards) == _OPEN_SHARDS:
                yield chunk
                chunk.clear()
                shards, size = set(), 0
        if chunk:
            yield chunk
            chunk.clear()


def record_replies(
    objective: Objective, documents: Iterable[Tokenized], max_new_tokens: int, folder: Path | None, when: str
) -> None:
    """Add the model's replies to `examples.json`, under the key `when`.

    Every rank must call this, since a sharded model needs all of them. Only rank 0 passes a `folder`.
    """
    chosen = list(islice(documents, _EXAMPLE_COUNT))
    try:
        replies = objective.generate_replies(chosen, max_new_tokens)
    except Exception as error:  # the examples only illustrate the report, so the run goes on without them
        log.warning("The model cannot write example texts: %s", first_line(error))
        return
    finally:
        reshard(objective)
    if folder:
        path = folder / EXAMPLES
        earlier = json.loads(path.read_bytes()) if when != "before" and path.exists() else []
        known = {(each["prompt"], *each.get("images", ())): each for each in earlier}
        examples = []
        for document, (prompt, reply) in zip(chosen, replies, strict=False):
            images = [span.image.thumbnail() for span in document.first(int(document.loss_mask.argmax())).images]
            new = {"prompt": prompt} | ({"images": images} if images else {})
            examples.append(known.get((prompt, *images), new) | {when: reply})
        replace_text(path, json.dumps(examples, indent=1) + "\n")
