"""The attention of a block draft's slots, without a tokens x tokens matrix.

A slot sees its document's context before its anchor, and the slots of its own anchor. The anchors of a document go
through sdpa in *tiles* of a few dozen. A tile's keys are the context before its last anchor, followed by its own slots,
so its mask has a bounded number of rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cachepipe.core.tensors import NEG_INF
from cachepipe.draft.dflash.architecture import Visibility
from cachepipe.draft.model import Rows

# A slot meets every slot of its tile, and most of those are masked. A GPU gains more from having few launches.
_CPU_TILE_SLOTS, _GPU_TILE_SLOTS = 128, 1024
_MASK_ALIGNMENT = 16  # sdpa on a GPU would copy a mask whose rows are not aligned


@dataclass(frozen=True)
class _Tile:
    document: int
    slots: slice  # of all A x S
    first: int  # the position of its first anchor
    last: int  # and of its last one


class Slots:
    """The S slots of each of the A anchors, anchor by anchor."""

    def __init__(self, rows: Rows, size: int) -> None:
        self._lengths, self._size, device = rows.lengths, size, rows.positions.device
        anchors = rows.positions[rows.drafting] + 1
        self._anchors = anchors.repeat_interleave(size)  # [A x S]: the position of each slot's anchor
        self.positions = (anchors[:, None] + torch.arange(size, device=device)).flatten()
        self._tiles = list(self._divide(rows, _CPU_TILE_SLOTS if device.type == "cpu" else _GPU_TILE_SLOTS))
        self._masks: dict[tuple[int, Visibility], Tensor] = {}

    def _divide(self, rows: Rows, tile_slots: int) -> Iterator[_Tile]:
        starts, step = [0, *accumulate(rows.lengths)], max(1, tile_slots // self._size)
        bounds = torch.searchsorted(rows.drafting_on_host, torch.tensor(starts)).numpy()
        drafting = rows.drafting_on_host.numpy()
        for document, start in enumerate(starts[:-1]):
            for begin in range(bounds[document], bounds[document + 1], step):
                end = min(begin + step, int(bounds[document + 1]))
                first, last = (int(drafting[index]) + 1 - start for index in (begin, end - 1))
                yield _Tile(document, slice(begin * self._size, end * self._size), first, last)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # every batch has other tiles
    def attend(self, query: Tensor, own: Tensor, context: Tensor, visibility: Visibility) -> Tensor:
        """Attend from `query` [A x S, heads, d]. Returns the same shape.

        `own` [A x S, 2, kv_heads, d] and `context` [T, 2, kv_heads, d] hold the keys and the values.
        """
        if not self._tiles:  # every weight must still get a gradient
            return query + 0 * (own.sum() + context.sum())
        sizes = [tile.slots.stop - tile.slots.start for tile in self._tiles]
        documents, outputs = context.split(self._lengths), []
        for tile, queries, of_slots in zip(self._tiles, query.split(sizes), own.split(sizes), strict=True):
            start = max(0, tile.first + 1 - visibility.window) if visibility.window else 0
            # A key head is shared by its group of query heads without a copy. The group is sdpa's batch: with keys
            # that repeat over its heads, its GPU kernel can mask the last query wrongly (pytorch#191937).
            queries = queries.unflatten(1, (own.shape[2], -1)).permute(2, 1, 0, 3)
            keys, values = (
                each.transpose(0, 1).expand(len(queries), -1, -1, -1)
                for each in torch.cat([documents[tile.document][start : tile.last], of_slots]).unbind(1)
            )
            output = scaled_dot_product_attention(queries, keys, values, self._mask(tile, start, visibility, query))
            outputs.append(output.permute(2, 1, 0, 3).flatten(1, 2))
        return torch.cat(outputs)

    def _mask(self, tile: _Tile, start: int, visibility: Visibility, like: Tensor) -> Tensor:
        """Return the tile's additive mask. In training the blocks share it, since sdpa saves it."""
        if (mask := self._masks.get((tile.slots.start, visibility))) is not None:
            return mask
        anchors, positions = self._anchors[tile.slots], self.positions[tile.slots]
        context = torch.arange(start, tile.last, device=like.device)
        distances = positions[:, None] - torch.cat([context, positions])
        is_hidden = torch.cat([context >= anchors[:, None], anchors != anchors[:, None]], 1)
        if visibility.is_causal:
            is_hidden |= distances < 0
        if visibility.window:
            is_hidden |= distances.abs() >= visibility.window
        queries, keys = is_hidden.shape
        mask = like.new_zeros(queries, keys + -keys % _MASK_ALIGNMENT)[:, :keys].masked_fill_(is_hidden, NEG_INF)
        if torch.is_grad_enabled():
            self._masks[tile.slots.start, visibility] = mask
        return mask
