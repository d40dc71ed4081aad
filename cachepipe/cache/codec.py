"""Encode a document's tokens and sparse targets as bytes, and decode them. docs/format.md specifies the bytes.

To add a codec for sparse targets:

  1. Write the three functions of a `SparseCodec`, and enter them in `SPARSE_CODECS` under a new name.
  2. Add the name to `records.SPARSE_CODEC_NAMES`, and run `python -m docs.generate` for the manifest's schema.
  3. To make it the default for new caches, change `records.SPARSE_CODEC`.

Writers and readers use the codec that the cache's `TargetsRecord` names, so existing caches keep theirs. Never change
the bytes of a released codec. Hidden states have their own codecs, in states.py.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray

from cachepipe.cache.records import TargetsRecord
from cachepipe.documents import Tokenized
from cachepipe.targets import SparseTargets

GAP_STEPS = 32  # steps per nat; rounding adds about 4e-5 to a KL
ENTROPY_STEPS = 512  # steps per nat; the entropy enters the KL directly, so it is finer
MAX_GAP = 1000  # nats below the best token
MAX_ENTRIES = 2**27  # in one document, with its padding; this bounds what an untrusted shard can make us allocate
MAX_DOCUMENT_TOKENS = 2**20
_CONTEXT_SIZES = struct.Struct("<II")


@dataclass(frozen=True)
class SparseCodec:
    """One way to store sparse targets as bytes.

    `encode(targets)` gives the bytes of one document.
    `decode(frames, counts, record)` gives the targets of several documents back to back, from each one's bytes and
    number of loss tokens. It raises ValueError for bytes that are not valid, which the reader reports as damage.
    `typical_bytes(record)` estimates the bytes of one loss token, before any teacher has run.
    """

    encode: Callable[[SparseTargets], bytes]
    decode: Callable[[Sequence[bytes], Sequence[int], TargetsRecord], SparseTargets]
    typical_bytes: Callable[[TargetsRecord], float]


def pack(arrays: Sequence[NDArray[Any]]) -> bytes:
    """Compress arrays of integers in [0, 2^32) into one zstd frame.

    The frame holds each array's length and width in bytes, and then its byte planes: all lowest bytes, all next bytes,
    and so on. Each plane is a zstd block of its own, so that it gets its own entropy code.
    """
    header, planes = b"", []
    for array in arrays:
        width = (int(array.max(initial=0)).bit_length() + 7) // 8
        header += struct.pack("<IB", len(array), width)
        interleaved = array.astype("<u4").view(np.uint8)
        planes += [interleaved[plane::4].tobytes() for plane in range(width)]
    stream = zstandard.ZstdCompressor(level=3).compressobj(size=len(header) + sum(map(len, planes)))
    blocks = [stream.compress(part) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for part in (header, *planes)]
    return b"".join(blocks) + stream.flush()


def unpack(
    frames: Sequence[bytes], count: int, *, longest: Sequence[int]
) -> tuple[list[NDArray[Any]], NDArray[np.int64]]:
    """Decompress frames that `pack` made from `count` arrays each.

    Returns `count` uint32 arrays, each joined over all frames, and their lengths [count, frames].

    Raises ValueError for an invalid frame. If an array is longer than that frame's `longest`, it does so before it
    allocates.
    """
    decompressor, header = zstandard.ZstdDecompressor(), struct.Struct("<" + "IB" * count)
    raws, shapes = [], []
    for frame, max_length in zip(frames, longest, strict=True):
        try:
            if not 0 <= zstandard.frame_content_size(frame) <= header.size + count * 4 * max_length:
                raise ValueError("it declares too large a size")
            raws.append(memoryview(decompressor.decompress(frame)))
            shapes.append(header.unpack_from(raws[-1]))
        except (zstandard.ZstdError, struct.error) as error:
            raise ValueError(str(error)) from None
        if max(shapes[-1][::2]) > max_length or max(shapes[-1][1::2]) > 4:  # lengths and widths alternate
            raise ValueError("it declares too large an array")

    arrays, offsets, columns = [], [header.size] * len(raws), list(zip(*shapes, strict=True))
    for lengths, widths in zip(columns[::2], columns[1::2], strict=True):
        array = np.zeros(sum(lengths), np.uint32)
        for plane in reversed(range(max(widths))):
            # A frame whose values are narrower has no such plane, and gives zeros.
            joined = b"".join(
                raw[offset + plane * length : offset + (plane + 1) * length] if plane < width else bytes(length)
                for raw, offset, length, width in zip(raws, offsets, lengths, widths, strict=True)
            )
            if len(joined) != len(array):
                raise ValueError("it is shorter than it declares")
            array <<= 8
            array |= np.frombuffer(joined, np.uint8)
        offsets = [offset + length * width for offset, length, width in zip(offsets, lengths, widths, strict=True)]
        arrays.append(array)
    return arrays, np.array(columns[::2], np.int64)


def encode_tokens(input_ids: NDArray[Any], loss_mask: NDArray[Any]) -> bytes:
    """Encode a document's ids [T] and loss mask [T]. The mask is stored as the positions at which it changes."""
    switches = 1 + np.flatnonzero(loss_mask[1:] != loss_mask[:-1])
    return pack([input_ids, switches])


def decode_tokens(frames: Sequence[bytes], lengths: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Decode documents of the given `lengths` into their ids and loss masks, back to back: [sum(lengths)] each."""
    (input_ids, switches), (tokens, counts) = unpack(frames, 2, longest=lengths)
    if tokens.tolist() != list(lengths) or not ((switches > 0) & (switches < tokens.repeat(counts))).all():
        raise ValueError("its tokens do not match its index")
    starts, flips = tokens.cumsum() - tokens, np.zeros(len(input_ids), np.bool_)
    flips[starts.repeat(counts) + switches] = True
    switched = np.logical_xor.accumulate(flips)
    # One running XOR serves all documents. XOR with its value at a document's start makes each mask begin false.
    return input_ids.astype(np.int64), switched ^ switched[starts].repeat(tokens)


def join_context(tokens: bytes, view: Tokenized | None) -> bytes:
    """The codec "planes+context/1": two sizes, the document's encoded `tokens`, and those of any teacher's view."""
    sizes = _CONTEXT_SIZES.pack(len(tokens), len(view.input_ids) if view else 0)
    return sizes + tokens + (encode_tokens(view.input_ids, view.loss_mask) if view else b"")


def split_context(data: bytes) -> tuple[bytes, bytes, int]:
    """Undo `join_context`. Returns the document's frame, the view's frame, and the view's length or 0."""
    size, length = _CONTEXT_SIZES.unpack(data[: _CONTEXT_SIZES.size].ljust(_CONTEXT_SIZES.size))
    end = _CONTEXT_SIZES.size + size
    if end > len(data) or length > MAX_DOCUMENT_TOKENS or bool(length) != (end < len(data)):
        raise ValueError("its teacher's context has an impossible size")
    return data[_CONTEXT_SIZES.size : end], data[end:], length


def encode_sparse_1(targets: SparseTargets) -> bytes:
    """Encode one document's targets with the codec "sparse/1".

    A row is one loss token's target: its best token, its other top tokens, and its draws from the tail.
    Log-probabilities are rounded relative to that of the best token:

      gap       = round(GAP_STEPS * (log p_best - log p))          for each other top token
      g         = round(GAP_STEPS * (log p_best - log tail_mass))  negative if the tail outweighs the best token
      tail code = 0 without a tail, 2g + 1 if g >= 0, and -2g otherwise
      entropy   = round(ENTROPY_STEPS * tail_entropy)

    p_best is not stored, since a row sums to 1. Nor is a draw's weight, which is tail_mass / draws. The ids of the
    other top tokens, and those of the draws, are sorted within a row and stored as differences.
    """
    ids, log_weights, top_sizes = targets.ids.numpy(), targets.log_weights.numpy(), targets.top_sizes.numpy()
    is_other = targets.in_top().numpy()
    is_draw = ~is_other & (log_weights > -np.inf)
    is_other[:, 0] = False
    best, others, draws = log_weights[:, 0], np.maximum(top_sizes - 1, 0), is_draw.sum(1)
    other_deltas, order = _deltas(ids[is_other], others)
    gaps = np.rint((best.repeat(others) - log_weights[is_other][order]).clip(0, MAX_GAP) * GAP_STEPS)
    log_tail_mass = targets.log_tail_mass.numpy()
    tail_gaps = np.rint((best - log_tail_mass).clip(-MAX_GAP, MAX_GAP) * GAP_STEPS)
    tail_codes = (2 * np.abs(tail_gaps) + (tail_gaps >= 0)) * (log_tail_mass > -np.inf)
    entropies = np.rint(targets.tail_entropy.numpy().clip(0, MAX_GAP) * ENTROPY_STEPS)
    draw_deltas, _ = _deltas(ids[is_draw], draws)
    return pack([ids[:, 0], others, other_deltas, gaps, tail_codes, draws, draw_deltas, entropies])


def decode_sparse_1(frames: Sequence[bytes], counts: Sequence[int], record: TargetsRecord) -> SparseTargets:
    """Decode the "sparse/1" targets of several documents, which have `counts` loss tokens each.

    Returns sum(counts) rows, padded to the widest. With the gaps and g of `encode_sparse_1`:

      (p_best, *p_others, tail_mass) = softmax((0, *-gaps, -g) / GAP_STEPS)

    All documents are decoded in one pass, because numpy's cost for each call would otherwise dominate. The bytes may be
    untrusted, so every size and id is checked, and a bad one raises ValueError.
    """
    assert record.top_k is not None
    max_width, rows = record.top_k + 1, sum(counts)
    if max(counts) * max_width > MAX_ENTRIES:
        raise ValueError(f"it may have more than {MAX_ENTRIES} entries")
    arrays, lengths = unpack(frames, 8, longest=[count * max_width for count in counts])
    best, others, other_deltas, gaps, tail_codes, draws, draw_deltas, entropies = arrays
    others, tail_codes, draws = (array.astype(np.int64) for array in (others, tail_codes, draws))
    if len(others) != rows or len(draws) != rows:
        raise ValueError("its rows do not match its index")
    all_others, all_draws = sums_of_runs(others, counts), sums_of_runs(draws, counts)
    expected = np.array([counts, counts, all_others, all_others, counts, counts, all_draws, counts])
    width = int((1 + others + draws).max(initial=1))
    if (lengths != expected).any() or width > max_width:
        raise ValueError("its targets do not match its index")
    other_ids, draw_ids = _undo_deltas_(other_deltas, others), _undo_deltas_(draw_deltas, draws)
    if max(array.max(initial=0) for array in (best, other_ids, draw_ids)) >= record.vocab_size:
        raise ValueError("it names a token outside the vocabulary")

    # Each value is relative to the best token, and the tail counts as one outcome, so one softmax restores the row.
    other_rows, other_logits = np.arange(rows).repeat(others), gaps * (-1 / GAP_STEPS)
    tail_logits = np.where(tail_codes & 1, -(tail_codes >> 1), tail_codes >> 1) / GAP_STEPS
    tail_logits[tail_codes == 0] = -np.inf
    log_totals = np.logaddexp(np.log1p(np.bincount(other_rows, np.exp(other_logits), rows)), tail_logits)
    log_tail_mass = tail_logits - log_totals
    draw_log_weights = log_tail_mass - np.log(np.maximum(draws, 1))

    # Fill [rows, width] through its flat view. A row holds its best token, the others, the draws, and then padding.
    after_best = np.arange(1, rows * width + 1, width)
    other_indices, draw_indices = _ranges(after_best, others), _ranges(after_best + others, draws)
    ids, log_weights = np.zeros(rows * width, np.uint32), np.full(rows * width, -np.inf, np.float32)
    ids[::width], ids[other_indices], ids[draw_indices] = best, other_ids, draw_ids
    log_weights[::width] = -log_totals
    log_weights[other_indices] = (other_logits - log_totals[other_rows]).astype(np.float32)
    log_weights[draw_indices] = draw_log_weights.astype(np.float32).repeat(draws)
    return SparseTargets(
        torch.from_numpy(ids.view(np.int32).reshape(rows, width)),
        torch.from_numpy(log_weights.reshape(rows, width)),
        torch.from_numpy((1 + others).astype(np.int32)),
        torch.from_numpy(log_tail_mass.astype(np.float32)),
        torch.from_numpy((entropies / ENTROPY_STEPS).astype(np.float32)),
        "sample" if record.kind == "sample" else "bucket",
        record.temperature,
        record.vocab_size,
    )


def _typical_bytes_sparse_1(record: TargetsRecord) -> float:
    """Estimate the bytes of one loss token. A sampled row is smaller, since its draws store no probabilities."""
    assert record.top_k is not None
    return (0.8 if record.kind == "sample" else 2.8) * record.top_k


# Every sparse codec, by the name that a `TargetsRecord` gives it. A new one goes here: see the top of this file.
SPARSE_CODECS: dict[str, SparseCodec] = {
    "sparse/1": SparseCodec(encode_sparse_1, decode_sparse_1, _typical_bytes_sparse_1),
}


def sparse_codec(record: TargetsRecord) -> SparseCodec:
    """Return the codec that a record of sparse targets names."""
    return SPARSE_CODECS[str(record.codec)]


def sums_of_runs(values: NDArray[Any], lengths: Sequence[int]) -> NDArray[np.int64]:
    """Cut `values` into consecutive runs of the given `lengths`, and sum each. A run may be empty."""
    totals = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=totals[1:])
    ends = totals[[0, *accumulate(lengths)]]
    return ends[1:] - ends[:-1]


def _ranges(starts: NDArray[Any], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Concatenate range(start, start + count) for each start and count."""
    joined: NDArray[np.int64] = (starts - counts.cumsum() + counts).repeat(counts)
    joined += np.arange(len(joined))
    return joined


def _deltas(ids: NDArray[Any], counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Sort each run of `counts` ids, and replace all but its first by the difference from the one before.

    Returns the differences, and the order that sorted the ids.
    """
    rows = np.arange(len(counts)).repeat(counts)
    order = (rows << 32 | ids).argsort(kind="stable")
    deltas = ids[order]
    deltas[1:] -= deltas[:-1] * (rows[1:] == rows[:-1])
    return deltas, order


def _undo_deltas_(deltas: NDArray[np.uint32], counts: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Turn the differences of `_deltas` back into ids, in place.

    Each run's total is first subtracted from the start of the next run, so that one cumulative sum restores all runs.
    """
    starts = (counts.cumsum() - counts)[counts > 0]
    deltas[starts[1:]] -= np.add.reduceat(deltas, starts, dtype=np.uint32)[:-1]  # wraps around, and the sum wraps back
    return deltas.cumsum(dtype=np.uint32, out=deltas)
