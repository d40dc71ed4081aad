"""How many rows of logits exist at once, and the memory that holds them."""

import numpy as np
import torch
from torch import Tensor

# The bytes for one buffer of logits, then its fewest and most rows. Each chunk costs a pass over the head's gradient.
_CPU_CHUNK = 640 * 2**20, 256, 1024
_GPU_CHUNK = 128 * 2**20, 1024, 4096
_LINE = 64  # bytes of a cache line


def chunk_rows(columns: int, dtype: torch.dtype, device: torch.device) -> int:
    budget, fewest, most = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
    rows = budget // (columns * dtype.itemsize)
    return min(most, max(fewest, 1 << rows.bit_length() >> 1))  # a power of two


def logits_buffer(rows: int, columns: int, like: Tensor) -> Tensor:
    """Rows are aligned, and an odd number of cache lines apart: a round stride makes the products 10% slower."""
    line = _LINE // like.dtype.itemsize
    return empty(rows, (-(-columns // line) | 1) * line, like)[:, :columns]


def empty(rows: int, columns: int, like: Tensor) -> Tensor:
    """numpy asks Linux for huge pages, and torch does not. Touching small ones would cost up to a tenth of a sweep."""
    size = rows * columns * like.dtype.itemsize
    if like.device.type != "cpu" or not size:
        return like.new_empty(rows, columns)
    memory = np.empty(size + _LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _LINE :][:size]).view(like.dtype).view(rows, columns)
