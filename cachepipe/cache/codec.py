"""A document's tokens and sparse targets as bytes. docs/format.md describes them for other readers."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray

from cachepipe.cache.records import TargetsRecord
from cachepipe.targets import SparseTargets

GAP_STEPS = 32  # to a nat: rounding adds about 4e-5 to a KL
ENTROPY_STEPS = 512  # to a nat: it enters the KL directly, so it is finer
MAX_GAP = 1000  # nats below the best token
MAX_ENTRIES = 2**27  # in one document, with its padding; this bounds what a stranger's shard can make us allocate
_HEADER = struct.Struct("<IB")


def pack(arrays: Sequence[NDArray[Any]]) -> bytes:
    """Arrays of integers in [0, 2^32) as one zstd frame, with a block, and so a code table, for each byte plane."""
    header, planes = b"", []
    for array in arrays:
        width = (int(array.max(initial=0)).bit_length() + 7) // 8
        header += _HEADER.pack(len(array), width)
        planes += [plane.tobytes() for plane in array.astype("<u4").view(np.uint8).reshape(-1, 4).T[:width]]
    stream = zstandard.ZstdCompressor(level=3).compressobj(size=len(header) + sum(map(len, planes)))
    blocks = [stream.compress(part) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for part in (header, *planes)]
    return b"".join(blocks) + stream.flush()


def unpack(data: bytes, count: int, *, longest: int) -> list[NDArray[np.int64]]:
    """The inverse of `pack`. Raises ValueError, before it allocates, for an array longer than `longest`."""
    try:
        if not 0 <= zstandard.frame_content_size(data) <= count * (_HEADER.size + 4 * longest):
            raise ValueError("it declares too large a size")
        raw = zstandard.decompress(data)
        shapes = [_HEADER.unpack_from(raw, index * _HEADER.size) for index in range(count)]
    except (zstandard.ZstdError, struct.error) as error:
        raise ValueError(str(error)) from None
    arrays, offset = [], count * _HEADER.size
    for length, width in shapes:
        if length > longest or width > 4:
            raise ValueError("it declares too large an array")
        planes = np.frombuffer(raw, np.uint8, length * width, offset).reshape(width, length)
        array = planes[-1].astype(np.int64) if width else np.zeros(length, np.int64)
        for plane in planes[-2::-1]:
            array <<= 8
            array |= plane
        offset += length * width
        arrays.append(array)
    return arrays


def encode_tokens(input_ids: NDArray[Any], loss_mask: NDArray[Any]) -> bytes:
    return pack([input_ids, np.flatnonzero(np.diff(loss_mask, prepend=False))])


def decode_tokens(data: bytes, tokens: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    input_ids, switches = unpack(data, 2, longest=tokens)
    if len(input_ids) != tokens or not ((switches > 0) & (switches < tokens)).all():
        raise ValueError("its tokens do not match its index")
    flips = np.zeros(tokens, np.bool_)
    flips[switches] = True
    return input_ids, np.logical_xor.accumulate(flips)


def encode_targets(targets: SparseTargets) -> bytes:
    ids, log_weights = targets.ids.numpy().astype(np.int64), targets.log_weights.numpy()
    in_head = targets.in_head().numpy()
    others = in_head & (np.arange(ids.shape[1]) > 0)
    drawn = ~in_head & (log_weights > -np.inf)
    best = log_weights[:, 0]
    gaps = np.rint(np.clip(best[:, None] - log_weights, 0, MAX_GAP) * GAP_STEPS)
    other_deltas, order = _deltas(ids, others)
    log_tail_mass = targets.log_tail_mass.numpy()
    tail_gaps = np.rint(np.clip(best - log_tail_mass, -MAX_GAP, MAX_GAP) * GAP_STEPS).astype(np.int64)
    tail_codes = np.where(log_tail_mass > -np.inf, np.where(tail_gaps < 0, -2 * tail_gaps, 2 * tail_gaps + 1), 0)
    entropies = np.rint(np.clip(targets.tail_entropy.numpy(), 0, MAX_GAP) * ENTROPY_STEPS)
    return pack(
        [
            ids[:, 0],
            others.sum(1),
            other_deltas,
            gaps[others][order],
            tail_codes,
            drawn.sum(1),
            _deltas(ids, drawn)[0],
            entropies,
        ]
    )


def decode_targets(data: bytes, rows: int, record: TargetsRecord) -> SparseTargets:
    assert record.top_k is not None
    most = record.top_k + 1
    if rows * most > MAX_ENTRIES:
        raise ValueError(f"it may have more than {MAX_ENTRIES} entries")
    best, others, other_deltas, gaps, tail_codes, draws, draw_deltas, entropies = unpack(data, 8, longest=rows * most)
    if (
        {len(array) for array in (best, others, tail_codes, draws, entropies)} != {rows}
        or {len(other_deltas), len(gaps)} != {others.sum()}
        or len(draw_deltas) != draws.sum()
        or (width := int((1 + others + draws).max(initial=1))) > most
    ):
        raise ValueError("its targets do not match its index")
    after_best = np.arange(1, rows * width + 1, width)
    other_slots, other_ids = _undo_deltas(other_deltas, others, after_best)
    draw_slots, draw_ids = _undo_deltas(draw_deltas, draws, after_best + others)
    if max(array.max(initial=0) for array in (best, other_ids, draw_ids)) >= record.vocab_size:
        raise ValueError("it names a token outside the vocabulary")

    # Each value is relative to the best token, and the tail counts as one outcome, so one softmax restores the row.
    other_rows, other_logits = np.arange(rows).repeat(others), gaps / -GAP_STEPS
    tail_logits = np.where(tail_codes % 2, -(tail_codes // 2), tail_codes // 2) / GAP_STEPS
    tail_logits[tail_codes == 0] = -np.inf
    log_totals = np.logaddexp(np.log1p(np.bincount(other_rows, np.exp(other_logits), rows)), tail_logits)
    log_tail_mass = tail_logits - log_totals

    ids, log_weights = np.zeros((rows, width), np.int32), np.full((rows, width), -np.inf, np.float32)
    ids[:, 0], log_weights[:, 0] = best, -log_totals
    ids.ravel()[other_slots], log_weights.ravel()[other_slots] = other_ids, other_logits - log_totals[other_rows]
    draw_log_weights = (log_tail_mass - np.log(np.maximum(draws, 1))).astype(np.float32)
    ids.ravel()[draw_slots], log_weights.ravel()[draw_slots] = draw_ids, draw_log_weights.repeat(draws)
    return SparseTargets(
        torch.from_numpy(ids),
        torch.from_numpy(log_weights),
        torch.from_numpy((1 + others).astype(np.int32)),
        torch.from_numpy(log_tail_mass.astype(np.float32)),
        torch.from_numpy((entropies / ENTROPY_STEPS).astype(np.float32)),
        "sample" if record.kind == "sample" else "bucket",
        record.temperature,
        record.vocab_size,
    )


def _deltas(ids: NDArray[np.int64], chosen: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """The chosen ids, sorted within each row, as differences that restart with each row; and the order used."""
    rows, flat = np.nonzero(chosen)[0], ids[chosen]
    order = np.argsort(rows << 32 | flat, kind="stable")
    flat = flat[order]
    return np.where(np.diff(rows, prepend=-1) > 0, flat, np.diff(flat, prepend=0)), order


def _undo_deltas(
    deltas: NDArray[np.int64], counts: NDArray[np.int64], firsts: NDArray[Any]
) -> tuple[NDArray[Any], ...]:
    """Each entry's slot, counted on from its row's in `firsts`, and its id."""
    starts, sums = counts.cumsum() - counts, np.zeros(len(deltas) + 1, np.int64)
    deltas.cumsum(out=sums[1:])
    return np.arange(len(deltas)) + (firsts - starts).repeat(counts), sums[1:] - sums[starts].repeat(counts)
