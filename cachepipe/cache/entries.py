"""Documents that have been found in a shard, and decoding them, one alone or many in one pass."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cachepipe.cache import codec
from cachepipe.cache.records import damaged
from cachepipe.cache.shard import Document, Shard
from cachepipe.documents import Split, Tokenized
from cachepipe.targets import ExactTargets, Targets


@dataclass(frozen=True, eq=False)
class Packed:
    """Documents back to back. The loss mask is false at the start of each, so the position rule holds throughout."""

    input_ids: Tensor  # [T] int64
    loss_mask: Tensor  # [T] bool
    sources: list[str]
    targets: Targets | None
    hidden: dict[str, Tensor]  # tap -> [T, H]


class Entry(NamedTuple):
    """A document that has been found but not decoded."""

    shard: Shard
    row: int
    tokens: int
    loss_tokens: int
    held_out: bool

    @property
    def split(self) -> Split:
        return "eval" if self.held_out else "train"

    def load(self, taps: Collection[str] | None = None) -> Document:
        """With all stored taps, or only those named."""
        alone = load_packed([self], self.shard.identity.hidden if taps is None else taps)
        return Document(alone.input_ids, alone.loss_mask, self.split, alone.sources[0], alone.targets, alone.hidden)

    def text(self) -> Tokenized:
        alone = load_packed([self], (), with_targets=False)
        return Tokenized(alone.input_ids.numpy(), alone.loss_mask.numpy(), self.split, alone.sources[0])


def entries_of(shards: Iterable[Shard]) -> list[Entry]:
    return [
        Entry(shard, row, *sizes)
        for shard in shards
        for row, sizes in enumerate(
            zip(shard.lengths.tolist(), shard.loss_tokens.tolist(), shard.held_out.tolist(), strict=True)
        )
    ]


def load_packed(entries: Sequence[Entry], taps: Collection[str], *, with_targets: bool = True) -> Packed:
    """One or more documents of one cache, from any of its shards."""
    rows = [entry.shard.row(entry.row) for entry in entries]
    try:
        input_ids, loss_mask = _tokens(entries, rows)
        targets = _targets(entries, rows) if with_targets else None
    except ValueError as error:
        *others, last = entries
        for entry in others:  # the bad document names itself; if none of these does, it is the last
            load_packed([entry], (), with_targets=with_targets)
        raise damaged(last.shard.place, f"has a bad document {last.row}: {error}") from None
    hidden = {tap: _states(entries, f"hidden.{tap}") for tap in taps}
    return Packed(input_ids, loss_mask, [row["source"] for row in rows], targets, hidden)


def _tokens(entries: Sequence[Entry], rows: Sequence[dict[str, Any]]) -> tuple[Tensor, Tensor]:
    lengths = [entry.tokens for entry in entries]
    input_ids, loss_mask = codec.decode_tokens([row["tokens"] for row in rows], lengths)
    if (
        codec.sums_of_runs(loss_mask, lengths).tolist() != [entry.loss_tokens for entry in entries]
        or input_ids.max() >= entries[0].shard.identity.targets.vocab_size
    ):
        raise ValueError("its tokens do not match its index or the vocabulary")
    return torch.from_numpy(input_ids), torch.from_numpy(loss_mask)


def _targets(entries: Sequence[Entry], rows: Sequence[dict[str, Any]]) -> Targets | None:
    record = entries[0].shard.identity.targets
    if record.sparse:
        return codec.decode_targets([row["targets"] for row in rows], [entry.loss_tokens for entry in entries], record)
    if record.kind == "exact":
        return ExactTargets(_states(entries, "targets"), entries[0].shard.head(), record.temperature, record.vocab_size)
    return None


def _states(entries: Sequence[Entry], name: str) -> Tensor:
    parts = [entry.shard.read_states(name, entry.row) for entry in entries]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
