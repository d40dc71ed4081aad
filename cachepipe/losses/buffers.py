"""How many rows of logits exist at once, and the memory that holds them."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The bytes for one buffer of logits, then its fewest and most rows. Each chunk costs a pass over the head's gradient.
_CPU_CHUNK = 640 * 2**20, 256, 1024
_GPU_CHUNK = 128 * 2**20, 1024, 4096
_LINE = 64  # bytes of a cache line
spare_blocks: dict[int, NDArray[np.uint8]] = {}


def chunk_rows(columns: int, dtype: torch.dtype, device: torch.device) -> int:
    budget, fewest, most = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
    rows = budget // (columns * dtype.itemsize)
    return min(most, max(fewest, 1 << rows.bit_length() >> 1))  # a power of two


def logits_buffer(rows: int, columns: int, like: Tensor) -> Tensor:
    """Rows are aligned, and an odd number of cache lines apart: a round stride makes the products 10% slower."""
    line = _LINE // like.dtype.itemsize
    return empty(rows, (-(-columns // line) | 1) * line, like)[:, :columns]


def with_padding(rows: Tensor) -> Tensor:
    """Rows of a logits buffer together with the columns that space them, which makes them contiguous."""
    return rows.as_strided((len(rows), rows.stride(0)), rows.stride())


def empty(rows: int, columns: int, like: Tensor) -> Tensor:
    """On a CPU, the memory is used again once the tensor is gone: touching fresh pages costs a tenth of a sweep."""
    size = rows * columns * like.dtype.itemsize
    if like.device.type != "cpu" or not size:
        return like.new_empty(rows, columns)
    block = _take(size + _LINE)
    aligned = block[-block.ctypes.data % _LINE :][:size]
    weakref.finalize(aligned, spare_blocks.__setitem__, id(block), block)
    return torch.from_numpy(aligned).view(like.dtype).view(rows, columns)


def _take(size: int) -> NDArray[np.uint8]:
    for key, block in sorted(spare_blocks.copy().items(), key=lambda item: len(item[1])):
        if len(block) >= size and spare_blocks.pop(key, None) is not None:  # another thread may have been quicker
            return block
    spare_blocks.clear()  # so we never hold more than was once in use together
    return np.empty(size, np.uint8)  # numpy asks Linux for huge pages, and torch does not
