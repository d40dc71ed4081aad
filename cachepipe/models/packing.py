"""Lay documents out as the one sequence of a forward pass, in which a shared prefix appears only once.

Each position of that sequence is a row. A document contributes only the tokens after its shared prefix, at their true
positions. In attention those tokens are the queries, and the keys and values are gathered from the rows of the whole
document. Autograd sums the gradients of a row that several documents use.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cachepipe.core.prefixes import Ids, PrefixTree, running_sizes
from cachepipe.core.tensors import move
from cachepipe.models.prefix_cache import PrefixCache

_NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Packing:
    """The input of a forward pass. A document without tokens of its own is left out of the lists."""

    input_ids: Tensor  # [rows]
    position_ids: Tensor  # [rows]
    lengths: list[int]  # of each document, in the order of the rows
    own: list[int]  # how many of each document's last tokens are rows
    order: Sequence[int] = ()  # each document's index among those that were given
    # The remaining fields are for shared prefixes. Rows from a `PrefixCache` are numbered after the computed rows.
    document_rows: list[Ids] = field(default_factory=list)  # the row of each token, for each document in `lengths`
    token_rows: Ids | None = None  # the same for all documents, concatenated in the caller's order
    with_kept: Callable[[Tensor], Tensor] | None = None  # appends the kept rows to a tensor of computed rows
    # Sees each layer's keys and values [rows, heads, width], and its window.
    on_keys: Callable[[Tensor, Tensor, int], None] | None = None
    attend: Callable[..., Tensor] | None = None  # replaces attention, for decoding
    has_own_masks: bool = False  # whether a document's mask depends on its tokens, and not only on its length
    on_mask: Callable[[Any], None] | None = None  # sees each mask that the model requests

    @classmethod
    def separate(cls, documents: Sequence[Tensor]) -> "Packing":
        """Concatenate whole documents."""
        lengths = [len(document) for document in documents]
        positions = torch.cat([torch.arange(length) for length in lengths])
        return cls(torch.cat(list(documents)), positions, lengths, lengths, range(len(lengths)))

    @classmethod
    def shared(cls, documents: Sequence[Tensor], kept: PrefixCache | None = None) -> "Packing":
        """Pack each prefix once, and leave out the prefixes that `kept` has. `kept` may take in new prefixes."""
        texts = [document.numpy() for document in documents]
        tree, slots = PrefixTree.of(texts), [kept.slots(text) if kept else _NO_ROWS for text in texts]
        is_shared = any(tree.shared) or any(map(len, slots))
        rows, before, computed = [_NO_ROWS] * len(texts), _NO_ROWS, 0
        starts: dict[int, int] = {}  # a document that has rows of its own -> the position of the first
        for index, shared in zip(tree.order if is_shared else range(len(texts)), tree.shared, strict=True):
            prefix = before[:shared] if shared > len(slots[index]) else -1 - slots[index]  # negative for now
            own = len(texts[index]) - len(prefix)
            before = rows[index] = np.concatenate([prefix, np.arange(computed, computed + own)])
            computed += own
            if own:
                starts[index] = len(prefix)

        token_rows = np.concatenate(rows)
        read, numbers = np.unique(-1 - token_rows[token_rows < 0], return_inverse=True)
        token_rows[token_rows < 0] = computed + numbers
        rows = np.split(token_rows, np.cumsum([len(text) for text in texts[:-1]], dtype=np.int64))
        return cls(
            torch.cat([documents[index][start:] for index, start in starts.items()]),
            torch.cat([torch.arange(start, len(texts[index])) for index, start in starts.items()]),
            [len(texts[index]) for index in starts],
            [len(texts[index]) - start for index, start in starts.items()],
            list(starts),
            [rows[index] for index in starts] if is_shared else [],
            token_rows if is_shared else None,
            kept.exchange(texts, rows, read) if kept else None,
        )

    def of_tokens(self, values: Tensor, positions: Tensor | None = None) -> Tensor:
        """Turn values [rows, ...] into those of the documents' tokens, or of the tokens at `positions`."""
        values = self.with_kept(values) if self.with_kept else values
        if self.token_rows is None:
            return values if positions is None else values[move(positions, values.device)]
        rows = self.token_rows if positions is None else self.token_rows[positions.numpy()]
        return gather_rows(values, move(torch.from_numpy(rows), values.device))


def fitting_documents(documents: Iterable[Ids], budget: int, kept: PrefixCache | None) -> int:
    """Return how many documents from the start fit in a batch, and at least 1. Without `kept`, nothing is shared."""
    sizes = running_sizes(documents, lambda ids: len(kept.slots(ids))) if kept else accumulate(map(len, documents))
    return max(1, sum(1 for _ in takewhile(lambda size: size <= budget, sizes)))


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values[rows]`. The gradients of a repeated row are summed in fp32, since there may be hundreds."""
    gathered: Tensor = _GatherRows.apply(values, rows)  # type: ignore[no-untyped-call]
    return gathered


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = values.shape
        return values.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.new_zeros(ctx.shape, dtype=dtype).index_add_(0, ctx.saved_tensors[0], gradient.to(dtype))
        return total.to(gradient.dtype), None
