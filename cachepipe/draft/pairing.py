"""Choose the rows of a micro-batch that draft, and pair their steps with the cached targets. It all runs on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from cachepipe.core.tensors import seeded_uniforms
from cachepipe.training.data.collate import LossGroup, MicroBatch


class Links(NamedTuple):
    """The M outputs that predict the loss tokens of one group. Each tensor is [M]."""

    group: LossGroup
    target_rows: Tensor  # the index of the loss token within the group
    steps: Tensor
    rows: Tensor  # the row of the micro-batch that the output starts from


@dataclass(frozen=True)
class Pairing:
    drafting: Tensor  # [A]: the rows that draft, in rising order
    weights: Tensor  # [T]: how many rows each stands for, or 0 if it was left out of a sample
    links: list[Links]


def from_every_row(batch: MicroBatch, depth: int) -> Pairing:
    """Draft from each row that has a loss token within `depth` steps."""
    positions = torch.cat([torch.arange(len(ids)) for ids in batch.input_ids])
    return _paired(batch, depth, positions, torch.ones(len(positions)))


def from_anchors(batch: MicroBatch, depth: int, most: int | None = None, seed: Sequence[int] = ()) -> Pairing:
    """Draft from the rows of `serving_rows`, up to the first token that is not learned.

    A document with more than `most` such rows gives a sample of them, with weights that keep the loss unbiased. The
    sample depends only on the `seed` and the document's tokens, and so not on ranks or micro-batches.
    """
    weights = serving_rows(batch).float()
    for ids, own in zip(batch.input_ids, weights.split([len(ids) for ids in batch.input_ids]), strict=True):
        rows = own.numpy().nonzero()[0]
        if most and len(rows) > most:
            keys = seeded_uniforms([*seed, xxhash.xxh3_64_intdigest(ids.numpy().tobytes())], len(rows))
            own.zero_()[rows[keys.numpy().argsort()[:most]]] = len(rows) / most
    is_learned = _is_learned(batch).numpy()
    index = np.arange(len(is_learned))
    learned_run = index - np.maximum.accumulate(np.where(is_learned, 0, index))  # that ends with each token
    return _paired(batch, depth, torch.from_numpy(learned_run[1:-1] - 1), weights)


def serving_rows(batch: MicroBatch) -> Tensor:
    """Mark the rows [T] from which an engine could draft: the teacher wrote the next token, and the one after it."""
    is_learned = _is_learned(batch)
    return is_learned[1:-1] & is_learned[2:]


def _is_learned(batch: MicroBatch) -> Tensor:
    """Mark the loss tokens [T + 2]. A document's first token is never one."""
    is_learned = torch.zeros(sum(map(len, batch.input_ids)) + 2, dtype=torch.bool)
    for group in batch.groups:
        is_learned[group.positions + 1] = True
    return is_learned


def _paired(batch: MicroBatch, depth: int, reach: Tensor, weights: Tensor) -> Pairing:
    """The target after token p is that of row p - 1 - j at step j, for each j below `reach[p]`."""
    links = []
    for group in (group for group in batch.groups if group.teachers):
        steps, target_rows = (reach[group.positions] > torch.arange(depth)[:, None]).nonzero().T
        rows = group.positions[target_rows] - 1 - steps
        links.append(Links(group, *(each[weights[rows] > 0] for each in (target_rows, steps, rows))))
    drafting = torch.cat([each.rows for each in links] or [reach[:0]]).unique()
    return Pairing(drafting, weights, links)
