"""Evaluating an objective over all ranks: its metrics on held-out documents, and a few texts that it writes."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from cachepipe.cache.reader import Entry
from cachepipe.cache.states import row_bytes
from cachepipe.documents import Tokenized
from cachepipe.durable import replace_text
from cachepipe.errors import first_line
from cachepipe.liveness import note_progress
from cachepipe.models.devices import explain_out_of_memory
from cachepipe.training.collate import Collator, MicroBatch, default_micro_batch_tokens, out_of_memory_message
from cachepipe.training.distributed import DistContext
from cachepipe.training.loader import DataLoader
from cachepipe.training.metrics import add_up, to_host
from cachepipe.training.objective import Objective
from cachepipe.training.parallel import reshard
from cachepipe.training.sampler import Example

_CHUNK_TOKENS_PER_RANK = 16384  # examples are divided among the ranks a chunk at a time
_OPEN_SHARDS = 8
KEPT_BYTES = 2**31  # the most that a rank keeps of the held-out documents
log = logging.getLogger(__name__)
EXAMPLES = "examples.json"
_EXAMPLE_COUNT = 3


def make_collator(objective: Objective, micro_batch_tokens: int | None, dist: DistContext) -> Collator:
    budget = micro_batch_tokens or default_micro_batch_tokens(dist.device)
    grouping = partial(objective.micro_batches, budget=budget)
    wanted = objective.skip_first, objective.hidden_layers, dist.device
    return Collator(grouping, dist.rank, dist.world_size, *wanted, reads_all_states=objective.reads_all_states)


@dataclass(frozen=True)
class EvalChunk:
    """Some of an evaluation's documents: this rank's micro-batches, and facts about those of all ranks."""

    micro_batches: list[MicroBatch]
    target_kinds: set[str]
    stored_bytes: int  # about, for one rank


def eval_chunks(examples: Iterable[Example], collator: Collator, dist: DistContext) -> Iterator[EvalChunk]:
    """Divide the examples among the ranks and read them, a chunk at a time. Layers are read only as a model's input."""
    collator = replace(collator, hidden_layers=collator.hidden_layers if collator.reads_all_states else (), skipped=())
    layers = {layer for each in collator.hidden_layers for layer in each}
    chunks = _chunks(examples, _CHUNK_TOKENS_PER_RANK * dist.world_size)
    while chunk := dist.together(lambda: next(chunks, None)):
        kinds = {kind for example in chunk for kind in example.target_kinds}
        size = sum(_decoded_bytes(entry, layers) for example in chunk for entry in example.entries) // dist.world_size
        yield EvalChunk(dist.together(partial(collator, chunk)), kinds, size)


class HeldOutChunks:
    """A run's held-out documents, which stay in memory after the first evaluation unless they are very many."""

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


def evaluate(
    objective: Objective,
    chunks: Iterable[EvalChunk],
    dist: DistContext,
    transform: Callable[[MicroBatch], MicroBatch] = lambda batch: batch,
) -> dict[str, Any] | None:
    """The objective's metrics over the documents, or None if they have no loss token."""
    totals: dict[str, float] = {}
    target_kinds: set[str] = set()
    loss_tokens = 0
    for chunk in chunks:
        target_kinds |= chunk.target_kinds
        batch_sums = []
        for batch in chunk.micro_batches:
            with explain_out_of_memory(out_of_memory_message(batch)):
                batch_sums.append(objective.eval_step(transform(batch)))
            loss_tokens += batch.loss_tokens
            note_progress()
        totals = {name: totals.get(name, 0) + value for name, value in to_host(add_up(batch_sums)).items()}
    reshard(objective)
    sums = dist.sum_by_name(totals | {"loss_tokens": loss_tokens})
    return objective.eval_metrics(sums, target_kinds) if sums["loss_tokens"] else None


def _decoded_bytes(entry: Entry, layers: Collection[str]) -> int:
    identity = entry.shard.identity
    states = identity.states().get("targets")
    per_token = 8 + sum(row_bytes(identity.hidden[layer]) for layer in layers)
    return per_token * entry.tokens + entry.loss_tokens * (
        16 + (row_bytes(states) if states else 12 * (identity.targets.top_k or 0))
    )


def _chunks(examples: Iterable[Example], tokens: int) -> Iterator[list[Example]]:
    """Group examples into lists of about `tokens` tokens, from only a few of the shards that are open whole.

    An example keeps its shard open, and held-out ones are spread thinly over many shards. So the same list is emptied
    and yielded again, which closes the shards of the chunk before.
    """
    chunk, shards, size = [], set(), 0
    for example in examples:
        chunk.append(example)
        if example.entries[0].shard.reading != "ranges":
            shards.add(example.entries[0].shard)
        if (size := size + example.tokens) >= tokens or len(shards) == _OPEN_SHARDS:
            yield chunk
            chunk.clear()
            shards, size = set(), 0
    if chunk:
        yield chunk


def record_replies(
    objective: Objective, documents: Iterable[Tokenized], max_new_tokens: int, folder: Path | None, when: str
) -> None:
    """Add the model's replies to `examples.json`, under the key `when`.

    Every rank takes part, since a sharded model runs only on all of them. All but rank 0 pass no folder.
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
        known = {example["prompt"]: example for example in earlier}
        examples = [known.get(prompt, {"prompt": prompt}) | {when: reply} for prompt, reply in replies]
        replace_text(path, json.dumps(examples, indent=1) + "\n")
