"""Measuring a student on documents of a cache."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from cachepipe.errors import CachepipeError
from cachepipe.models.devices import is_out_of_memory
from cachepipe.student.batches import Batcher, MicroBatch
from cachepipe.student.objective import DIVERGENCES, MEASURED_SUMS, Objective
from cachepipe.student.order import Item
from cachepipe.student.parallel import reshard
from cachepipe.student.ranks import Ranks

_TOKENS_A_RANK = 16384  # divided among the ranks at a time
_OPEN_SHARDS = 8


def evaluate(
    objective: Objective,
    items: Iterable[Item],
    batcher: Batcher,
    ranks: Ranks,
    prepare: Callable[[MicroBatch], MicroBatch] = lambda batch: batch,
) -> dict[str, Any] | None:
    """Means over the loss tokens of all ranks, in nats. None if there are none."""
    totals = torch.zeros(len(MEASURED_SUMS), dtype=torch.float64, device=ranks.device)
    kinds: set[str] = set()
    for chunk in _chunks(items, _TOKENS_A_RANK * ranks.count):
        kinds |= {entry.shard.identity.targets.kind for item in chunk for entry in item.entries}
        for batch in batcher(chunk):
            try:
                totals += objective.measure(prepare(batch))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise out_of_memory(batch) from None
    reshard(objective)
    sums = dict(zip(MEASURED_SUMS, ranks.sum(*totals.tolist()), strict=True))
    if not sums["loss_tokens"]:
        return None
    cross_entropy = sums["cross_entropy"] / sums["loss_tokens"]
    taught = sums["taught_tokens"]
    return {
        **{name: sums[name] / taught if taught else None for name in (*DIVERGENCES, "top1_agreement")},
        "cross_entropy": cross_entropy,
        "perplexity": math.inf if cross_entropy > 700 else math.exp(cross_entropy),
        "accuracy": sums["accuracy"] / sums["loss_tokens"],
        "loss_tokens": round(sums["loss_tokens"]),
        # These treat the tail as one outcome, which makes them lower bounds.
        "approximate": list(DIVERGENCES if "bucket" in kinds else DIVERGENCES[1:] if "sample" in kinds else ()),
    }


def out_of_memory(batch: MicroBatch) -> CachepipeError:
    lengths = [len(ids) for ids in batch.input_ids]
    advice = (
        "Lower --micro-batch-tokens, or"
        if len(lengths) > 1
        else "It cannot be split: cache with a lower --max-length, or"
    )
    return CachepipeError(
        f"Out of memory on a micro-batch of {len(lengths)} documents and {sum(lengths)} tokens (the longest has "
        f'{max(lengths)}). {advice} set train.gradient_checkpointing = true or train.parallel = "fsdp". '
        "--micro-batch-tokens and those two may change when you resume."
    )


def _chunks(items: Iterable[Item], tokens: int) -> Iterator[list[Item]]:
    """One list, refilled. An item keeps its whole shard open, and held-out ones lie thinly over many."""
    chunk, shards, size = [], set(), 0
    for item in items:
        chunk.append(item)
        shards.add(item.entries[0].shard)
        if (size := size + item.tokens) >= tokens or len(shards) == _OPEN_SHARDS:
            yield chunk
            chunk.clear()
            shards, size = set(), 0
    if chunk:
        yield chunk
