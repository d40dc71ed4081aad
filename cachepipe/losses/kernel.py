"""The one Triton kernel: a row of products becomes its gradient in place, for forward KL and cross-entropy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cachepipe.targets import Head

BLOCK = 4096


@triton.jit  # type: ignore[untyped-decorator]
def _logits(products, bias_pointer, columns, mask, scale, softcap, HAS_BIAS: tl.constexpr, HAS_CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    """The head's logits, and their slope with respect to the scaled products."""
    logits = tl.load(products + columns, mask=mask, other=0.0).to(tl.float32)
    if HAS_BIAS:
        logits += tl.load(bias_pointer + columns, mask=mask, other=0.0).to(tl.float32)
    logits *= scale
    slope = tl.full(logits.shape, 1.0, tl.float32)
    if HAS_CAP:
        squashed = 2 * tl.sigmoid(2 * logits / softcap) - 1  # tanh
        logits = softcap * squashed
        slope = 1 - squashed * squashed
    return logits, slope


@triton.jit  # type: ignore[untyped-decorator]
def softmax_gradient(  # type: ignore[no-untyped-def]
    products_pointer,
    bias_pointer,
    ids_pointer,
    weights_pointer,
    logprobs_pointer,
    row_stride,
    vocab,
    entries,
    scale,
    softcap,
    temperature,
    total_weight,
    HAS_BIAS: tl.constexpr,
    HAS_CAP: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    products = products_pointer + row * row_stride
    slots = tl.arange(0, ENTRIES)
    listed = slots < entries
    ids = tl.load(ids_pointer + row * entries + slots, mask=listed, other=0)
    weights = tl.load(weights_pointer + row * entries + slots, mask=listed, other=0.0)
    picked, picked_slope = _logits(products, bias_pointer, ids, listed, scale, softcap, HAS_BIAS, HAS_CAP)

    # Each lane keeps its own running maximum and sum. Starting from a finite value makes -inf logits harmless.
    best = tl.full([BLOCK], -1e30, tl.float32)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocab, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits, _ = _logits(products, bias_pointer, columns, columns < vocab, scale, softcap, HAS_BIAS, HAS_CAP)
        logits = tl.where(columns < vocab, logits / temperature, float("-inf"))
        higher = tl.maximum(best, logits)
        sums = sums * tl.exp(best - higher) + tl.exp(logits - higher)
        best = higher
    row_best = tl.max(best, 0)
    log_total = row_best + tl.log(tl.sum(sums * tl.exp(best - row_best), 0))
    logprobs = picked / temperature - log_total
    tl.store(logprobs_pointer + row * entries + slots, logprobs, mask=listed)

    tl.debug_barrier()  # every thread has read the listed products before any is overwritten
    for start in range(0, vocab, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits, slope = _logits(products, bias_pointer, columns, columns < vocab, scale, softcap, HAS_BIAS, HAS_CAP)
        gradient = total_weight * tl.exp(logits / temperature - log_total) * slope
        tl.store(products + columns, gradient.to(products_pointer.dtype.element_ty), mask=columns < vocab)

    # The listed columns are written again, whole, so that softmax minus weight is rounded once and not twice.
    # An id that is listed twice gets the same value from both of its entries.
    tl.debug_barrier()
    merged = tl.sum(tl.where(ids[:, None] == ids[None, :], weights[None, :], 0.0), 1)
    listed_gradient = (total_weight * tl.exp(logprobs) - merged) * picked_slope
    tl.store(products + ids, listed_gradient.to(products_pointer.dtype.element_ty), mask=listed)


def gradient_(
    products: Tensor, head: Head, ids: Tensor, weights: Tensor, total_weight: float, temperature: float
) -> Tensor:
    """Overwrite `products` [N, V] with total_weight x softmax - `weights` [N, W] at `ids`, times the cap's slope.

    Gives the student's log-probabilities at `ids`.
    """
    ids, weights = ids.int().contiguous(), weights.float().contiguous()
    logprobs = torch.empty_like(weights)
    with torch.cuda.device(products.get_device()):  # -1 for the interpreter, which changes nothing
        softmax_gradient[(len(products),)](
            products,
            products if head.bias is None else head.bias.detach().contiguous(),
            ids,
            weights,
            logprobs,
            products.stride(0),
            products.shape[1],
            ids.shape[1],
            float(head.scale),
            float(head.softcap or 1),
            float(temperature),
            float(total_weight),
            HAS_BIAS=head.bias is not None,
            HAS_CAP=head.softcap is not None,
            ENTRIES=triton.next_power_of_2(max(2, ids.shape[1])),
            BLOCK=BLOCK,
            num_warps=16,
        )
    return logprobs
