"""Attention that keeps packed documents apart, without a tokens x tokens mask.

The model requests its masks as usual and receives a `PackedMask`, which it passes to each layer. The `PackedMask`
carries the layer's masking rule, such as a sliding window. Because it is an argument of the layer, it is still
available when gradient checkpointing reruns the layer in the backward pass.

A document with a shared prefix has more keys than queries (see `packing.py`). Its queries are its last positions.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from cachepipe.core.tensors import autocast_dtype, move
from cachepipe.models.packing import Packing, gather_rows

PER_DOCUMENT = "cachepipe_documents"
QUERY_BLOCK = 512
_PLAIN_OPTIONS = {"position_ids", "cache_position", "s_aux"}  # tensors that need no slicing per query block
_current: ContextVar[tuple[Packing, bool, bool]] = ContextVar("documents")
# The kernel supports grouped-query attention. torch 2.11 always allows it, and later versions need `enable_gqa`.
_GROUPED_QUERIES = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@contextmanager
def documents(packing: Packing, *, eager: bool, varlen: bool) -> Iterator[None]:
    """Set the layout of the packed documents for the forward passes within this context.

    With `varlen`, a single kernel call handles all documents. Otherwise each document goes through sdpa or, with
    `eager`, through the model's own attention function, which implements soft caps and attention sinks.
    """
    AttentionInterface.register(PER_DOCUMENT, _attend)
    AttentionMaskInterface.register(PER_DOCUMENT, PackedMask)
    token = _current.set((packing, eager, varlen))
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def one_document_per_row() -> Iterator[None]:
    """Stop transformers from searching this thread's batches for packed documents, which would sync the GPU."""
    search, thread = masking_utils.find_packed_sequence_indices, threading.get_ident()
    replaced: Any = masking_utils
    replaced.find_packed_sequence_indices = lambda ids: None if threading.get_ident() == thread else search(ids)
    try:
        yield
    finally:
        replaced.find_packed_sequence_indices = search


class PackedMask:
    """Replaces an attention mask. `request` holds the arguments that the model passed to the mask function."""

    def __init__(self, **request: Any) -> None:
        self.packing, self.eager, varlen = _current.get()
        self._request, own, lengths = request, self.packing.own, self.packing.lengths
        # A sliding window includes the current token. Models with chunked attention are never packed.
        self.window: int = request.get("local_size") or sys.maxsize
        self.lookback = self.window - 1 if max(lengths) > self.window else -1  # -1 is no limit
        # With use_vmap, the model has a mask function of its own.
        self.is_plain = not (request.get("use_vmap") or self.packing.has_own_masks)
        # Each document's number of keys. The part of a shared prefix that lies outside the window is left out.
        self.lengths = [min(length, new + self.window - 1) for length, new in zip(lengths, own, strict=True)]
        self.key_rows = None  # the row of each key, if prefixes are shared
        if rows := self.packing.document_rows:
            visible = [each[-length:] for each, length in zip(rows, self.lengths, strict=True)]
            self.key_rows = move(torch.from_numpy(np.concatenate(visible)), request["device"])
        self.starts = None  # the offsets of the documents' queries and keys, if the variable-length kernel is used
        if varlen and self.is_plain and not self.packing.attend:
            offsets = [[0, *accumulate(sizes)] for sizes in (own, self.lengths)]
            self.starts = move(torch.tensor(offsets, dtype=torch.int32), request["device"])
        # Consecutive documents of equal sizes go through attention as one batch: (queries, keys, documents).
        self.runs = [(*sizes, len(list(run))) for sizes, run in groupby(zip(own, self.lengths, strict=True))]
        if self.packing.has_own_masks:
            self.runs = [(length, length, 1) for length in lengths]
        if self.packing.on_mask:
            self.packing.on_mask(self)
        self._masks: dict[tuple[int, int, torch.device], Tensor | None] = {}
        self._bands: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def allows(self, query: int, key: int) -> bool:
        """Return whether the model's own rule lets one row attend to another."""
        indices = torch.tensor([0, 0, query, key], device=self._request["device"])
        return bool(self._request["mask_function"](*indices))

    def in_blocks(self, length: int) -> bool:
        """Return whether to process a document's queries in blocks, to avoid a T x T mask or score matrix."""
        has_square = self.eager or 0 <= self.lookback < length - 1
        return has_square and length > 2 * QUERY_BLOCK and self.is_plain

    def band(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """Return the additive mask [1, 1, queries, keys], where the queries are the last of the key positions.

        The masks of all blocks are views of one tensor.
        """
        reach = max(self.lengths) if self.lookback < 0 else self.lookback
        if (key := (like.dtype, like.device)) not in self._bands:
            seen = (
                torch.ones(QUERY_BLOCK, reach + QUERY_BLOCK, dtype=torch.bool, device=like.device).triu_().tril_(reach)
            )
            self._bands[key] = like.new_zeros(seen.shape).masked_fill_(~seen, torch.finfo(like.dtype).min)
        return self._bands[key][None, None, :queries, reach + queries - keys : reach + queries]

    def mask(self, start: int, length: int, device: torch.device) -> Tensor | None:
        """Return the mask for the document that starts at a row, or None if sdpa's `is_causal` is sufficient."""
        start *= self.packing.has_own_masks
        if (start, length, device) not in self._masks:
            alone: dict[str, Any] = {"q_length": length, "kv_length": length, "attention_mask": None, "device": device}
            alone |= {"q_offset": start, "kv_offset": start} if start else {}
            self._masks[start, length, device] = (eager_mask if self.eager else sdpa_mask)(**self._request | alone)
        return self._masks[start, length, device]


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the lengths differ in every batch
def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: PackedMask, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each document. Takes [1, heads, tokens, width], and returns [1, tokens, heads, width]."""
    layout, packing = attention_mask, attention_mask.packing
    attend: Any = sdpa_attention_forward
    if layout.eager:
        attend = sys.modules[type(module).__module__].eager_attention_forward
    if packing.attend:
        return packing.attend(
            lambda *inputs: attend(module, *inputs, **options)[0], query, key, value, layout.window
        ), None
    is_plain = layout.is_plain and not any(torch.is_tensor(options[name]) for name in options.keys() - _PLAIN_OPTIONS)
    if packing.document_rows or packing.with_kept or packing.on_keys:
        if not is_plain:
            raise NotImplementedError("its attention has a mask or a bias of its own")
        key, value = _gathered(key, value, layout)
    if layout.starts is not None and options.get("position_bias") is None:
        return _attend_varlen(query, key, value, layout, options.get("scaling")), None
    query_sizes, key_sizes = ([run[side] * run[2] for run in layout.runs] for side in (0, 1))
    parts = query.split(query_sizes, 2), key.split(key_sizes, 2), value.split(key_sizes, 2)
    outputs = []
    for (queries, keys, count), start, *run in zip(layout.runs, accumulate([0, *key_sizes[:-1]]), *parts, strict=True):
        batch = (each.squeeze(0).unflatten(1, (count, -1)).transpose(0, 1) for each in run)
        if queries < keys or (is_plain and layout.in_blocks(keys)):
            # On a GPU, sdpa with both a mask and grouped queries would save a score for each key of the prefix.
            repeats_keys = layout.eager or (queries < keys and query.device.type != "cpu")
            output = _attend_in_blocks(attend if repeats_keys else _sdpa, module, layout, options, *batch)
        else:
            output = attend(module, *batch, layout.mask(start, keys, query.device), **options)[0]
        outputs.append(output.flatten(0, 1))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None


def _gathered(key: Tensor, value: Tensor, layout: PackedMask) -> list[Tensor]:
    """Turn the keys and values of the computed rows into those of whole documents, each [1, heads, tokens, width]."""
    packing, dtype = layout.packing, autocast_dtype(key.device, key.dtype)
    rows = [each.squeeze(0).transpose(0, 1).to(dtype) for each in (key, value)]
    if packing.with_kept:
        rows = list(map(packing.with_kept, rows))
    if packing.on_keys:
        packing.on_keys(rows[0], rows[1], layout.window)
    if layout.key_rows is not None:
        rows = [gather_rows(each, layout.key_rows.to(each.device)) for each in rows]
    return [each.transpose(0, 1)[None] for each in rows]


def _attend_in_blocks(
    attend: Any,
    module: nn.Module,
    layout: PackedMask,
    options: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """Attend one block of queries at a time, to only its visible keys. Returns [batch, tokens, heads, width]."""
    if not layout.eager:  # cast once here, or autocast would make a copy for each block
        query, key, value = (each.to(autocast_dtype(each.device, each.dtype)) for each in (query, key, value))
    outputs, start = [], key.shape[2] - query.shape[2]
    for block in query.split(QUERY_BLOCK, 2):
        stop = start + block.shape[2]
        seen = slice(0 if layout.lookback < 0 else max(0, start - layout.lookback), stop)
        mask = layout.band(block.shape[2], stop - seen.start, query)
        if query.is_cuda and not layout.eager:  # sdpa's kernels need an aligned mask, and check only its strides
            mask = mask.clone()
        outputs.append(attend(module, block, key[:, :, seen], value[:, :, seen], mask, **options)[0])
        start = stop
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _sdpa(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> tuple[Tensor, None]:
    """Call sdpa with a mask. Unlike transformers' wrapper, this does not copy the keys for each query head."""
    output = scaled_dot_product_attention(query, key, value, mask, scale=options.get("scaling"), enable_gqa=True)
    return output.transpose(1, 2), None


def _attend_varlen(query: Tensor, key: Tensor, value: Tensor, layout: PackedMask, scale: float | None) -> Tensor:
    """Attend within all documents in one launch of torch's flash attention, which needs a GPU and half precision.

    Where a document has more keys than queries, the kernel aligns its causal mask and window with the last key.
    """
    assert layout.starts is not None
    query_starts, key_starts = layout.starts.to(query.device)
    longest = max(layout.packing.own), max(layout.lengths)
    dtype = autocast_dtype(query.device, query.dtype)
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    options: dict[str, Any] = {"scale": scale, "window_size": (layout.lookback, 0), **_GROUPED_QUERIES}
    output = varlen_attn(query, key, value, query_starts, key_starts, *longest, **options)
    assert isinstance(output, Tensor)
    return output[None]
