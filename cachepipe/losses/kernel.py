"""The Triton kernels. Each overwrites a chunk of raw logits with a loss's gradient, a program for each row.

They compute what `gradients.py` does, in registers, so that no fp32 copy of the logits goes through memory. The
raw logits must be rows of a `logits_buffer`, whose padding is read and written too: with it, accesses are 16 bytes wide
for any size of vocabulary.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cachepipe.losses import gradients
from cachepipe.targets import LMHead, SparseTargets

_LAUNCH = {"BLOCK": 4096, "num_warps": 16}
_VECTOR = tl.constexpr(8)  # neighbouring columns that one thread loads together
_NEG_INF = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)  # subtracting it from -inf gives -inf, where subtracting -inf would give NaN
_LOG_ZERO = tl.constexpr(gradients.LOG_ZERO)


class Logits(NamedTuple):
    """A model's logits for a chunk, as the kernels take them: the raw ones, and what turns them into logits."""

    raw: Tensor  # [N, V]: hidden @ weight.T
    stride: int
    vocab: int
    bias: Tensor | None
    scale: float
    softcap: float | None
    inverse_temperature: float

    @classmethod
    def of(cls, raw: Tensor, lm_head: LMHead, temperature: float) -> "Logits":
        bias = None if lm_head.bias is None else lm_head.bias.detach().contiguous()
        softcap = None if lm_head.softcap is None else float(lm_head.softcap)
        return cls(raw, raw.stride(0), raw.shape[1], bias, float(lm_head.scale), softcap, 1 / temperature)


def cross_entropy_(student: Logits, ids: Tensor, weigh: gradients.Weigh) -> None:
    """As `gradients.cross_entropy_`: one kernel reads the logits before `weigh`, and another overwrites them."""
    ids = ids.int().contiguous()
    logprobs, log_totals = (ids.new_empty(shape, dtype=torch.float32) for shape in (ids.shape, len(ids)))
    _launch(logprobs_kernel, student, ids, logprobs, log_totals, ids.shape[1], ENTRIES=_slots(ids))
    if (weights := weigh(logprobs)) is not None:
        arguments = ids, weights.float().contiguous(), log_totals, ids.shape[1]
        _launch(cross_entropy_kernel, student, *arguments, ENTRIES=_slots(ids))


def bucket_(student: Logits, targets: SparseTargets, divergence: str, beta: float, weight: float) -> Tensor:
    """As `gradients.bucket_`. Returns each row's divergence."""
    losses = student.raw.new_empty(len(student.raw), dtype=torch.float32)
    teacher = [targets.ids, targets.log_weights, targets.top_sizes, targets.log_tail_mass]
    arguments = *(tensor.contiguous() for tensor in teacher), losses, targets.ids.shape[1], float(beta), float(weight)
    _launch(bucket_kernel, student, *arguments, DIVERGENCE=divergence, ENTRIES=_slots(targets.ids))
    return losses


def dense_(student: Logits, teacher: Logits, divergence: str, beta: float, weight: float) -> Tensor:
    """As `gradients.dense_`. Returns each row's divergence."""
    losses = student.raw.new_empty(len(student.raw), dtype=torch.float32)
    _launch(dense_kernel, student, teacher, losses, float(beta), float(weight), DIVERGENCE=divergence)
    return losses


def _slots(ids: Tensor) -> int:
    """Return the kernel's padded width. Each power of two is compiled anew, so narrow batches share one."""
    return int(triton.next_power_of_2(max(128, ids.shape[1])))


def _launch(kernel: Any, student: Logits, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device(student.raw.get_device()):  # -1 for the interpreter, which changes nothing
        kernel[(len(student.raw),)](student, *arguments, **constants, **_LAUNCH)


@triton.jit
def _row(model: Logits) -> tl.tensor:
    """A pointer to this program's row of raw logits."""
    return model.raw + tl.program_id(0).to(tl.int64) * model.stride


@triton.jit
def _logits(model: Logits, columns: tl.tensor) -> tl.tuple:
    """The logits over the temperature, and the cap's slope. Past the vocabulary, or for a raw logit of -inf, -inf."""
    raw = tl.load(_row(model) + columns, mask=columns < model.stride, other=0.0).to(tl.float32)
    real = columns < model.vocab
    logits = raw
    if model.bias is not None:
        logits += tl.load(model.bias + columns, mask=real, other=0.0).to(tl.float32)
    logits *= model.scale
    slope = tl.full(logits.shape, 1.0, tl.float32)
    if model.softcap is not None:
        squashed = 2 * tl.sigmoid(logits * (2 / model.softcap)) - 1  # tanh
        logits = model.softcap * squashed
        slope = 1 - squashed * squashed
    return tl.where(real & (raw != _NEG_INF), logits * model.inverse_temperature, _NEG_INF), slope


@triton.jit
def _store(model: Logits, columns: tl.tensor, values: tl.tensor) -> None:
    tl.store(_row(model) + columns, values, mask=columns < model.stride)


@triton.jit
def _logsumexp(model: Logits, BLOCK: tl.constexpr) -> tl.tensor:
    """In one pass over the row. Each thread keeps its own running maximum and sum."""
    tile = tl.arange(0, BLOCK // _VECTOR)[:, None] * _VECTOR + tl.arange(0, _VECTOR)[None, :]
    best = tl.full([BLOCK // _VECTOR], _LOWEST, tl.float32)
    sums = tl.zeros([BLOCK // _VECTOR], tl.float32)
    for start in range(0, model.vocab, BLOCK):
        logits, _ = _logits(model, start + tile)
        higher = tl.maximum(best, tl.max(logits, 1))
        sums = sums * tl.exp(best - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        best = higher
    row_best = tl.max(best, 0)
    return row_best + tl.log(tl.sum(sums * tl.exp(best - row_best), 0))


@triton.jit
def _store_softmax(model: Logits, log_total: tl.tensor, weight: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Overwrite the row with weight x exp(logits - log_total) x slope."""
    tl.debug_barrier()  # every thread has read what it needs before any raw logit is overwritten
    for start in range(0, model.vocab, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits, slope = _logits(model, columns)
        _store(model, columns, weight * tl.exp(logits - log_total) * slope)
    tl.debug_barrier()  # and single columns may now be written again


@triton.jit
def _over_outcomes(
    teacher_logprobs: tl.tensor, student_logprobs: tl.tensor, beta: tl.tensor, DIVERGENCE: tl.constexpr
) -> tl.tuple:
    """The functions of `divergences.py`: each outcome's part of the divergence D, and its t = dD/d(log q)."""
    teacher, student = tl.exp(teacher_logprobs), tl.exp(student_logprobs)
    teacher_logprobs = tl.where(teacher_logprobs == _NEG_INF, _LOG_ZERO, teacher_logprobs)
    student_logprobs = tl.where(student_logprobs == _NEG_INF, _LOG_ZERO, student_logprobs)
    if DIVERGENCE == "forward_kl":
        logprob_grads = -teacher
        losses = teacher * (teacher_logprobs - student_logprobs)
    elif DIVERGENCE == "reverse_kl":
        logprob_grads = student * (student_logprobs - teacher_logprobs)
        losses = logprob_grads
    elif DIVERGENCE == "tvd":
        logprob_grads = tl.where(student < teacher, -student, 0.0)
        losses = tl.where(teacher < student, 0.0, teacher - student)  # unlike `maximum`, this keeps a NaN
    elif DIVERGENCE == "skew_kl":
        mixture = tl.maximum(beta * teacher + (1 - beta) * student, 1e-37)
        logprob_grads = (beta - 1) * student * (teacher / mixture)
        losses = teacher * (teacher_logprobs - tl.log(mixture)) + 0 * student  # which keeps a NaN
    else:
        tl.static_assert(DIVERGENCE == "jsd", "this divergence has no branch in the kernel")
        mixture = tl.log(tl.maximum(beta * teacher + (1 - beta) * student, 1e-37))
        logprob_grads = (1 - beta) * student * (student_logprobs - mixture)
        losses = logprob_grads + beta * teacher * (teacher_logprobs - mixture)
    return losses, logprob_grads


@triton.jit(do_not_specialize=["entries"])
def logprobs_kernel(
    student: Logits,
    ids_pointer: tl.tensor,
    logprobs_pointer: tl.tensor,
    log_totals_pointer: tl.tensor,
    entries: tl.tensor,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    listed = tl.arange(0, ENTRIES) < entries
    slots = tl.program_id(0).to(tl.int64) * entries + tl.arange(0, ENTRIES)
    picked, _ = _logits(student, tl.load(ids_pointer + slots, mask=listed, other=0))
    log_total = _logsumexp(student, BLOCK)
    tl.store(logprobs_pointer + slots, picked - log_total, mask=listed)
    tl.store(log_totals_pointer + tl.program_id(0), log_total)


@triton.jit(do_not_specialize=["entries"])
def cross_entropy_kernel(
    student: Logits,
    ids_pointer: tl.tensor,
    weights_pointer: tl.tensor,
    log_totals_pointer: tl.tensor,
    entries: tl.tensor,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    listed = tl.arange(0, ENTRIES) < entries
    first = tl.program_id(0).to(tl.int64) * entries
    slots = first + tl.arange(0, ENTRIES)
    ids = tl.load(ids_pointer + slots, mask=listed, other=0)
    picked, slope = _logits(student, ids)
    log_total = tl.load(log_totals_pointer + tl.program_id(0))
    total_weight = tl.sum(tl.load(weights_pointer + slots, mask=listed, other=0.0), 0)

    # The listed columns are written again, whole, so that softmax minus weight is rounded once and not twice.
    # An id that is listed twice gets the same value from both of its entries.
    merged = tl.zeros([ENTRIES], tl.float32)
    for other in range(entries):  # comparing all pairs at once takes so many registers that few rows run together
        merged += tl.where(ids == tl.load(ids_pointer + first + other), tl.load(weights_pointer + first + other), 0.0)
    gradient = (total_weight * tl.exp(picked - log_total) - merged) * slope
    _store_softmax(student, log_total, total_weight, BLOCK)
    tl.store(_row(student) + ids, gradient, mask=listed)


@triton.jit(do_not_specialize=["entries"])
def bucket_kernel(
    student: Logits,
    ids_pointer: tl.tensor,
    logprobs_pointer: tl.tensor,
    sizes_pointer: tl.tensor,
    tail_pointer: tl.tensor,
    losses_pointer: tl.tensor,
    entries: tl.tensor,
    beta: tl.tensor,
    weight: tl.tensor,
    DIVERGENCE: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    listed = tl.arange(0, ENTRIES) < tl.load(sizes_pointer + row)
    slots = row * entries + tl.arange(0, ENTRIES)
    ids = tl.load(ids_pointer + slots, mask=listed, other=0)
    picked, slope = _logits(student, ids)
    picked = tl.where(listed, picked, _NEG_INF)

    # The tail is summed on its own, since one minus the top tokens' mass rounds to nothing for a confident student.
    tl.debug_barrier()
    tl.store(_row(student) + ids, _NEG_INF, mask=listed)
    tl.debug_barrier()
    tail_logit = _logsumexp(student, BLOCK)
    best = tl.maximum(tl.max(picked, 0), tail_logit)
    log_total = best + tl.log(tl.sum(tl.exp(picked - best), 0) + tl.exp(tail_logit - best))
    top_logprobs, tail_logprob = picked - log_total, tail_logit - log_total

    teacher_logprobs = tl.load(logprobs_pointer + slots, mask=listed, other=_NEG_INF)
    top_losses, top_logprob_grads = _over_outcomes(teacher_logprobs, top_logprobs, beta, DIVERGENCE)
    tail_loss, tail_logprob_grad = _over_outcomes(tl.load(tail_pointer + row), tail_logprob, beta, DIVERGENCE)
    tl.store(losses_pointer + row, tl.sum(top_losses, 0) + tail_loss)
    total = tl.sum(top_logprob_grads, 0) + tail_logprob_grad
    tail_gradient = tail_logprob_grad - tl.exp(tail_logprob) * total
    _store_softmax(student, tl.maximum(tail_logit, _LOWEST), weight * tail_gradient, BLOCK)
    tl.store(_row(student) + ids, weight * (top_logprob_grads - tl.exp(top_logprobs) * total) * slope, mask=listed)


@triton.jit
def dense_kernel(
    student: Logits,
    teacher: Logits,
    losses_pointer: tl.tensor,
    beta: tl.tensor,
    weight: tl.tensor,
    DIVERGENCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    student_total, teacher_total = _logsumexp(student, BLOCK), _logsumexp(teacher, BLOCK)
    total = -1.0  # in forward KL t = -p, so no pass is needed to add them up
    if DIVERGENCE != "forward_kl":
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, student.vocab, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            teacher_logprobs = _logits(teacher, columns)[0] - teacher_total
            sums += _over_outcomes(teacher_logprobs, _logits(student, columns)[0] - student_total, beta, DIVERGENCE)[1]
        total = tl.sum(sums, 0)

    tl.debug_barrier()
    row_losses = tl.zeros([BLOCK], tl.float32)
    for start in range(0, student.vocab, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits, slope = _logits(student, columns)
        logprobs = logits - student_total
        losses, logprob_grads = _over_outcomes(_logits(teacher, columns)[0] - teacher_total, logprobs, beta, DIVERGENCE)
        row_losses += losses
        _store(student, columns, weight * (logprob_grads - tl.exp(logprobs) * total) * slope)
    tl.store(losses_pointer + tl.program_id(0), tl.sum(row_losses, 0))
