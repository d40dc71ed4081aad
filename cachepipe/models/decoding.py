"""Continue a changing batch of texts one token at a time, after computing their shared prefixes once."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import count

import torch
from torch import Tensor

from cachepipe.core.tensors import move
from cachepipe.models.backbone import Backbone
from cachepipe.models.packing import Packing
from cachepipe.models.prefix_cache import PrefixCache

_SPARE_COLUMNS = 128  # the least room for further tokens in a new allocation


class Decoder:
    """Holds each text's keys and values in a slot. The texts always fill the first slots, so idle slots cost no work.

    `logits` [texts, V] predicts each text's next token. The backbone must share prefixes. No text may grow beyond
    `max_length` tokens.
    """

    def __init__(
        self, backbone: Backbone, prompts: Sequence[Tensor], kept: PrefixCache | None, max_length: int = sys.maxsize
    ) -> None:
        self._backbone, self._lm_head, self._kept, self._max_length = backbone, backbone.lm_head(), kept, max_length
        self._lengths = torch.zeros(0, dtype=torch.int64)
        self._layers: list[_Layer] = []
        self.logits = self._prefill(prompts)

    def add(self, prompts: Sequence[Tensor]) -> None:
        """Put prompts in the slots after the current texts. This takes one forward pass, however many there are."""
        self.logits = torch.cat([self.logits, self._prefill(prompts)])

    def drop(self, slots: Collection[int]) -> list[int]:
        """Free these slots, and move the last texts into the gaps. Returns the former slot of each remaining text."""
        remaining = len(self._lengths) - len(slots)
        last = (slot for slot in range(remaining, len(self._lengths)) if slot not in slots)
        order = [next(last) if slot in slots else slot for slot in range(remaining)]
        self._lengths = self._lengths[order]
        self.logits = self.logits[move(torch.tensor(order, dtype=torch.int64), self.logits.device)]
        if gaps := [slot for slot in slots if slot < remaining]:
            moves, columns = torch.tensor([[order[gap] for gap in gaps], gaps]), int(self._lengths[gaps].max())
            on_device = cache(lambda device: move(moves, device))
            for layer in self._layers:
                sources, targets = on_device(layer.tensors[0].device)
                for tensor in layer.tensors:
                    tensor[targets, :, :columns] = tensor[sources, :, :columns]
        return order

    def append(self, tokens: Tensor) -> None:
        """Add a token [texts] to each text, and update `logits`."""
        positions, self._lengths = self._lengths, self._lengths + 1
        layers, longest = iter(self._layers), int(self._lengths.max())

        @cache
        def columns_and_mask(window: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
            hidden = torch.arange(min(longest, window)) >= self._lengths.view(-1, 1, 1, 1)
            mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
            return move((positions % window).view(-1, 1, 1, 1), device), move(mask, device)

        def attend(attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
            # The texts arrive packed, as [1, heads, texts, width].
            keys, values = next(layers).reserve(len(tokens), longest)
            columns, mask = columns_and_mask(window, keys.device, keys.dtype)
            for tensor, new in ((keys, key.transpose(0, 2)), (values, value.transpose(0, 2))):
                tensor.scatter_(2, columns.expand(new.shape), new.to(tensor.dtype))
            return attention(query.transpose(0, 2), keys, values, mask).transpose(0, 1)

        packing = Packing(tokens, positions, self._lengths.tolist(), [1] * len(tokens), attend=attend)
        self.logits = self._predict(packing, None)

    def _prefill(self, prompts: Sequence[Tensor]) -> Tensor:
        """Store the prompts' keys and values in the next slots, and return their logits."""
        first, lengths = len(self._lengths), torch.tensor([len(prompt) for prompt in prompts])
        self._lengths = torch.cat([self._lengths, lengths])
        packing = self._backbone.pack(prompts, self._kept)
        rows = torch.arange(len(packing.input_ids)) if packing.token_rows is None else torch.tensor(packing.token_rows)
        numbers, longest, last_tokens = count(), int(self._lengths.max()), lengths.cumsum(0) - 1

        @cache
        def column_rows(window: int, device: torch.device) -> Tensor:
            """Return the row [prompts, columns] of the latest token that belongs in each column."""
            columns, last_positions = min(window, int(lengths.max())), lengths[:, None] - 1
            ages = (last_positions - torch.arange(columns)) % columns
            return move(rows[last_tokens[:, None] - ages.minimum(last_positions)], device)  # unused columns are masked

        def keep(key: Tensor, value: Tensor, window: int) -> None:
            if (number := next(numbers)) == len(self._layers):
                self._layers.append(_Layer(key, value, min(window, self._max_length)))
            tensors, visible = (
                self._layers[number].reserve(len(self._lengths), longest),
                column_rows(window, key.device),
            )
            for tensor, new in zip(tensors, (key, value), strict=True):
                tensor[first:, :, : visible.shape[1]] = new[visible].transpose(1, 2)

        return self._predict(replace(packing, on_keys=keep), last_tokens)

    def _predict(self, packing: Packing, positions: Tensor | None) -> Tensor:
        final = self._backbone.run_packed(packing, positions=positions)["final"]
        return self._lm_head.logits(final).to(self._backbone.device)


class _Layer:
    """One attention layer's keys and values [slots, heads, columns, width], which are written in place.

    Position p is in column p % window, so a sliding window overwrites its oldest token. Attention does not depend on
    the order of the keys.
    """

    def __init__(self, key: Tensor, value: Tensor, most_columns: int) -> None:
        """Start empty, with the heads, width, dtype and device of `key` and `value` [rows, heads, width]."""
        self.tensors = [each.new_zeros(0, each.shape[1], 0, each.shape[2]) for each in (key, value)]
        self._most_columns = most_columns

    def reserve(self, slots: int, length: int) -> list[Tensor]:
        """Return views of the keys and values for `slots` texts of up to `length` tokens.

        Most replies end far below their limit, so room for the limit would waste memory. If the tensors are too small,
        they are replaced by ones with a quarter to spare, and without the idle slots.
        """
        columns = min(length, self._most_columns)
        if slots > self.tensors[0].shape[0] or columns > self.tensors[0].shape[2]:
            room = min(columns + max(_SPARE_COLUMNS, columns // 4), self._most_columns)
            for number, old in enumerate(each[:slots, :, :columns] for each in self.tensors):
                self.tensors[number] = old.new_zeros(slots, old.shape[1], room, old.shape[3])
                self.tensors[number][: len(old), :, : old.shape[2]] = old
        return [tensor[:slots, :, :columns] for tensor in self.tensors]
