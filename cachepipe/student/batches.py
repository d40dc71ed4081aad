"""From a step's documents to the micro-batches of one rank."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from cachepipe.cache.shard import Document
from cachepipe.student.order import Item
from cachepipe.targets import Targets

Grouping = Callable[[Sequence[int]], list[list[int]]]  # lengths -> the indices in each micro-batch


@dataclass(frozen=True)
class Teaching:
    """What one cache says about some rows."""

    cache: int
    targets: Targets | None
    hidden: dict[str, Tensor]  # tap -> [N, H], at the same positions as the student's states


@dataclass(frozen=True)
class Part:
    """The loss rows of the documents that have the same teachers."""

    positions: Tensor  # [N]: where, in the packed tokens, the state that predicts each loss token is
    labels: Tensor  # [N]
    teachings: list[Teaching]


@dataclass(frozen=True)
class MicroBatch:
    input_ids: list[Tensor]
    parts: list[Part]
    sources: list[str]

    @property
    def loss_tokens(self) -> int:
        return sum(len(part.labels) for part in self.parts)

    @classmethod
    def filler(cls) -> "MicroBatch":
        """For a rank with less to do than the others, which must still take part in their collectives."""
        nothing = torch.zeros(0, dtype=torch.int64)
        return cls([torch.zeros(2, dtype=torch.int64)], [Part(nothing, nothing, [])], [])


@dataclass(frozen=True)
class Batcher:
    """Every rank works out the whole division from the documents' lengths, and decodes only its own share."""

    grouping: Grouping
    rank: int
    ranks: int
    skip_first: int = 0
    taps: Sequence[Collection[str]] = ()  # for each cache, the stored taps to read

    def __call__(self, items: Sequence[Item]) -> list[MicroBatch]:
        shares: list[list[Item]] = [[] for _ in range(self.ranks)]
        loads = [0] * self.ranks
        for item in sorted(items, key=lambda item: -item.tokens):
            lightest = loads.index(min(loads))
            shares[lightest].append(item)
            loads[lightest] += item.tokens
        groups = [self.grouping([item.tokens for item in share]) for share in shares]
        own = [self._pack([shares[self.rank][index] for index in group]) for group in groups[self.rank]]
        return own + [MicroBatch.filler()] * (max(map(len, groups)) - len(own))

    def _pack(self, items: list[Item]) -> MicroBatch:
        input_ids, parts, sources, start = [], [], [], 0
        for caches, alike in groupby(sorted(items, key=lambda item: item.caches), key=lambda item: item.caches):
            versions = [
                [
                    entry.load(self.taps[cache] if self.taps else ())
                    for cache, entry in zip(caches, item.entries, strict=True)
                ]
                for item in alike
            ]
            documents = [version[0] for version in versions]
            learned = [document.loss_mask.nonzero()[:, 0] for document in documents]
            learned = [tokens[tokens >= self.skip_first] for tokens in learned]
            positions = []
            for document, tokens in zip(documents, learned, strict=True):
                positions.append(start + tokens - 1)
                start += len(document.input_ids)
            labels = [document.input_ids[tokens] for document, tokens in zip(documents, learned, strict=True)]
            teachings = [
                _teaching(cache, own, learned) for cache, own in zip(caches, zip(*versions, strict=True), strict=True)
            ]
            parts.append(Part(torch.cat(positions), torch.cat(labels), teachings))
            input_ids += [document.input_ids for document in documents]
            sources += [document.source for document in documents]
        return MicroBatch(input_ids, parts, sources)


def _teaching(cache: int, documents: Sequence[Document], learned: Sequence[Tensor]) -> Teaching:
    pairs = list(zip(documents, learned, strict=True))
    rows = [_last(doc.targets, len(tokens)) for doc, tokens in pairs if doc.targets is not None]
    hidden = {tap: torch.cat([doc.hidden[tap][tokens - 1] for doc, tokens in pairs]) for tap in documents[0].hidden}
    return Teaching(cache, Targets.cat(rows) if rows else None, hidden)


def _last(targets: Targets, rows: int) -> Targets:
    return targets if rows == len(targets) else targets[len(targets) - rows :]
