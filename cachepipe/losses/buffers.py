"""How many rows of logits exist at once, and the memory that holds them."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The bytes for one buffer of logits, then its fewest and most rows. Each chunk costs a pass over the head's gradient.
_CPU_CHUNK = 640 * 2**20, 256, 1024
_GPU_CHUNK = 128 * 2**20, 1024, 4096
_LINE = 64  # bytes of a cache line


def chunk_rows(columns: int, dtype: torch.dtype, device: torch.device) -> int:
    budget, fewest, most = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
    rows = budget // (columns * dtype.itemsize)
    return min(most, max(fewest, 1 << rows.bit_length() >> 1))  # a power of two


class Pool:
    """On a CPU, memory is used again once its tensor is gone: touching fresh pages costs a tenth of a sweep."""

    def __init__(self, *, keeps: int, exact: bool) -> None:
        self.spare: deque[NDArray[np.uint8]] = deque(maxlen=keeps)
        self._exact = exact

    def empty(self, rows: int, columns: int, like: Tensor) -> Tensor:
        size = rows * columns * like.dtype.itemsize
        if like.device.type != "cpu" or not size:
            return like.new_empty(rows, columns)
        block = self._take(size + _LINE)
        aligned = block[-block.ctypes.data % _LINE :][:size]
        weakref.finalize(aligned, self.spare.append, block)
        return torch.from_numpy(aligned).view(like.dtype).view(rows, columns)

    def _take(self, size: int) -> NDArray[np.uint8]:
        with suppress(IndexError):
            block = self.spare.pop()
            if len(block) == size or (len(block) > size and not self._exact):
                return block
        return np.empty(size, np.uint8)  # numpy asks Linux for huge pages, and torch does not


logits_pool = Pool(keeps=4, exact=False)  # the student's logits, and those of exact teachers
gradient_pool = Pool(keeps=2, exact=True)  # a caller may keep a gradient, so it must hold no more than its own size


def logits_buffer(rows: int, columns: int, like: Tensor) -> Tensor:
    """Rows are aligned, and an odd number of cache lines apart: a round stride makes the products 10% slower."""
    line = _LINE // like.dtype.itemsize
    return logits_pool.empty(rows, (-(-columns // line) | 1) * line, like)[:, :columns]


def with_padding(rows: Tensor) -> Tensor:
    """Rows of a logits buffer together with the columns that space them, which makes them contiguous."""
    return rows.as_strided((len(rows), rows.stride(0)), rows.stride())
