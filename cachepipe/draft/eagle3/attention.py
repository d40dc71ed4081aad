"""Attention over the unrolled steps of packed documents, without a tokens x tokens matrix.

At step j, the query of row t sees the step-0 keys of rows up to t, and its own row's keys of steps 1 to j, under one
softmax. A flash kernel cannot take that mask. But the row's own keys can be summed up as a single key, a *sink*:

    its score is the log-sum-exp of their scores, and its value is their softmax's mean value

So each document gets one more key at its front, and each head a few more channels. In those the query carries its
sink's score, the sink's key holds ones, and its value holds a one, which reads out the share that the sink got. The
rest is plain causal attention, and autograd gives the exact gradient.

A document that is longer than a sliding window needs a mask, and so goes in tiles of queries.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from cachepipe.core.tensors import at_least_fp32
from cachepipe.draft.model import Rows

_EXTRA_CHANNELS = 8  # flash kernels want a multiple of 8
_TILE_QUERIES = 1024


def attend_first_step(query: Tensor, key: Tensor, value: Tensor, rows: Rows, window: int | None = None) -> Tensor:
    """Causal attention of `query` [A, heads, d] to `key` and `value` [T, kv_heads, d]. Returns [A, heads, d]."""
    heads = query.shape[1]
    key, value = _repeated(key, heads), _repeated(value, heads)
    output: Tensor = _causal(query, rows.drafting, key, value, rows, query.shape[2] ** -0.5, window, sinks=0)
    return output


def with_sinks(key: Tensor, value: Tensor, rows: Rows, heads: int) -> tuple[Tensor, Tensor]:
    """Move each document's step-0 keys and values one slot on, and put its sink in front: [T, heads, d + 8].

    The last row's fall off, and no query needs them.
    """
    width, is_first = key.shape[2], (rows.positions == 0)[:, None, None]
    channels = torch.arange(width + _EXTRA_CHANNELS, device=key.device)
    sinks = (channels == width) | (channels == width + 1), channels == width
    key, value = (
        _repeated(torch.where(is_first, sink.to(each.dtype), pad(each.roll(1, 0), (0, _EXTRA_CHANNELS))), heads)
        for each, sink in zip((key, value), sinks, strict=True)
    )
    return key, value


def attend_later_step(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], rows: Rows, window: int | None = None
) -> Tensor:
    """Attention at step j > 0. The first key and value are from `with_sinks`, and the others [A, kv_heads, d]."""
    width, scale = query.shape[2], query.shape[2] ** -0.5
    step = len(keys) - 1
    seen = slice(-min(step, window or step), None)  # of the row's own keys
    grouped = at_least_fp32(query).unflatten(1, (keys[1].shape[1], -1))  # [A, kv_heads, group, d]
    scores = torch.stack([(grouped * key[:, :, None]).sum(3) for key in keys[seen]]) * scale
    shares = scores.softmax(0)[..., None]
    own = sum(share * value[:, :, None] for share, value in zip(shares, values[seen], strict=True))
    assert isinstance(own, Tensor)

    # The sink's score takes two channels, so that it keeps 16 bits in bf16.
    sink_score = scores.logsumexp(0).flatten(1)[..., None] / scale
    coarse = sink_score.detach().to(query.dtype)
    widened = pad(torch.cat([query, coarse, (sink_score - coarse).to(query.dtype)], 2), (0, _EXTRA_CHANNELS - 2))
    reach = window and max(0, window - step)  # the query stands `step` positions after its row
    output: Tensor = _causal(widened, rows.drafting + 1, keys[0], values[0], rows, scale, reach, sinks=1)
    return (output[..., :width] + output[..., width : width + 1] * own.flatten(1, 2)).to(query.dtype)


def _repeated(tensor: Tensor, heads: int) -> Tensor:
    """Give each query head a key head of its own. In fp32 on a GPU, grouped heads would make sdpa keep its scores."""
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # every batch has other lengths
def _causal(
    query: Tensor, slots: Tensor, key: Tensor, value: Tensor, rows: Rows, scale: float, reach: int | None, *, sinks: int
) -> Tensor:
    """Attend within each document, from queries that stand in these `slots` of the T.

    With a `reach`, a query sees only the keys that are fewer slots behind it, and the document's first `sinks` keys.
    """
    spread = query.new_zeros(len(key), *query.shape[1:]).index_copy(0, slots, query)
    outputs = []
    for document in zip(*(each.split(rows.lengths) for each in (spread, key, value)), strict=True):
        queries, keys, values = (each.transpose(0, 1)[None] for each in document)
        if reach is None or keys.shape[2] - sinks <= reach:
            output = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
        else:
            output = _windowed(queries, keys, values, scale, reach, sinks)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).index_select(0, slots)


def _windowed(queries: Tensor, keys: Tensor, values: Tensor, scale: float, reach: int, sinks: int) -> Tensor:
    """Attend within one document [1, heads, length, d], a tile of queries at a time."""
    outputs, slots = [], torch.arange(keys.shape[2], device=keys.device)
    for number, tile in enumerate(queries.split(_TILE_QUERIES, 2)):
        start, stop = number * _TILE_QUERIES, number * _TILE_QUERIES + tile.shape[2]
        near = torch.cat([slots[:sinks], slots[max(sinks, start + 1 - reach) : stop]])
        behind = slots[start:stop, None] - near
        is_seen = (near < sinks) | ((behind >= 0) & (behind < reach))
        near_keys, near_values = keys.index_select(2, near), values.index_select(2, near)
        outputs.append(scaled_dot_product_attention(tile, near_keys, near_values, is_seen, scale=scale))
    return torch.cat(outputs, 2)
