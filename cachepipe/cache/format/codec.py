"""Encode documents' tokens and sparse targets as bytes, and decode them. docs/format.md specifies the bytes.

Each function takes many documents at once, because numpy's per-call overhead would otherwise dominate.

To add a codec for sparse targets:

  1. Write its functions in sparse_codecs.py, and enter them in `SPARSE_CODECS` under a new name.
  2. Add the name to `config.teacher.SparseCodecName`, and run `python -m docs.generate`.
  3. To make it the default for new caches, change `records.SPARSE_CODEC`.

Writers and readers use the codec that the cache's `TargetsRecord` names, so existing caches keep theirs. Never change
the bytes of a released codec. Hidden states have their own codecs, in states.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.cache.format import sparse_codecs
from cachepipe.cache.format.packing import pack, unpack
from cachepipe.cache.format.records import TargetsRecord
from cachepipe.core.targets import SparseTargets

MAX_DOCUMENT_TOKENS = 2**20


@dataclass(frozen=True)
class SparseCodec:
    """One way to store sparse targets as bytes.

    `encode(targets, counts)` takes the concatenated targets of several documents and each document's number of loss
    tokens, and returns one frame of bytes per document. A frame must not depend on the other documents or on padding.

    `decode(frames, counts, record)` is the inverse. It raises ValueError for invalid bytes, which the reader reports
    as damage.

    `typical_bytes(record)` estimates the bytes per loss token, before any teacher has run.
    """

    encode: Callable[[SparseTargets, Sequence[int]], list[bytes]]
    decode: Callable[[Sequence[bytes], Sequence[int], TargetsRecord], SparseTargets]
    typical_bytes: Callable[[TargetsRecord], float]


def encode_tokens(input_ids: Sequence[NDArray[Any]], loss_masks: Sequence[NDArray[Any]]) -> list[bytes]:
    """Encode each document's ids [T] and loss mask [T]. A mask is stored as the positions at which it changes."""
    if not input_ids:
        return []
    switches = [(mask[1:] != mask[:-1]).nonzero()[0] for mask in loss_masks]
    lengths = [list(map(len, input_ids)), list(map(len, switches))]
    return pack([np.concatenate(input_ids), 1 + np.concatenate(switches)], lengths)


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


def _typical_bytes(sampled: float, record: TargetsRecord) -> float:
    """Estimate the bytes per loss token. A sampled row fills few of its K entries, and takes `sampled` * K bytes."""
    assert record.top_k is not None
    return (sampled if record.kind == "sample" else 2.8) * record.top_k


# Every sparse codec, by the name that a `TargetsRecord` gives it. A new one goes here: see the top of this file.
SPARSE_CODECS: dict[str, SparseCodec] = {
    "sparse/1": SparseCodec(sparse_codecs.encode_sparse_1, sparse_codecs.decode_sparse_1, partial(_typical_bytes, 0.8)),
    "sparse/2": SparseCodec(sparse_codecs.encode_sparse_2, sparse_codecs.decode_sparse_2, partial(_typical_bytes, 0.9)),
}


def sparse_codec(record: TargetsRecord) -> SparseCodec:
    """Return the codec that a record of sparse targets names."""
    return SPARSE_CODECS[str(record.codec)]
