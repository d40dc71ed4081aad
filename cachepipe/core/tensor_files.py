"""Read rows of a safetensors file's tensors, and write such a file piece by piece.

The safetensors library reads only local files, and writes only tensors that are all in memory at once. The format is an
8-byte header length, a JSON header, and then the concatenated bytes of the tensors.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch
import xxhash
from torch import Tensor

ReadInto = Callable[[int, memoryview], None]  # fills the buffer with a file's bytes from that offset
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_HEADER_BYTES = 10**8  # the format's own limit


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's dtype and shape, and where its bytes start in its file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> "TensorInfo":
        """Return the info of a contiguous range of rows. A scalar is returned unchanged."""
        if not self.shape:
            return self
        start, stop, _ = rows.indices(self.shape[0])
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def read(self, read_into: ReadInto, out: Tensor | None = None) -> Tensor:
        """Read the tensor into `out`, which must be contiguous, or into a new one."""
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu") if out is None else out
        if self.nbytes:
            read_into(self.offset, bytes_of(out))
        return out


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, without copying it."""
    return tensor.detach().view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def read_header(read_into: ReadInto, file_size: int) -> dict[str, TensorInfo]:
    """List a file's tensors by name. Raises ValueError if the header is broken, or does not fit the file."""
    read_into(0, memoryview(prefix := bytearray(min(8, file_size))))
    start = 8 + int.from_bytes(prefix, "little")
    if start > min(file_size, _MAX_HEADER_BYTES):
        raise ValueError("its header is larger than the file")
    read_into(8, memoryview(text := bytearray(start - 8)))
    try:
        entries = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
        tensors = {
            name: TensorInfo(_DTYPES[entry["dtype"]], tuple(entry["shape"]), start + entry["data_offsets"][0])
            for name, entry in entries.items()
        }
        end = start
        for info in sorted(tensors.values(), key=lambda info: (info.offset, info.nbytes)):
            if info.offset != end or not all(type(size) is int and size >= 0 for size in (info.offset, *info.shape)):
                raise ValueError("its tensors do not lie back to back")
            end += info.nbytes
    except (KeyError, TypeError, AttributeError, IndexError, RecursionError):
        raise ValueError("its header does not describe tensors") from None
    if end != file_size:
        raise ValueError("its tensors do not fill it")
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, TensorInfo], pieces: Callable[[str], Iterable[Tensor]]) -> str:
    """Write a file, and return its 128-bit XXH3 hash. `pieces(name)` yields a tensor's rows, on the CPU."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # so that every tensor is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        info = tensors[name]
        offsets = [end, end := end + info.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[info.dtype], "shape": info.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    contents = (bytes_of(piece.to(tensors[name].dtype).contiguous()) for name in names for piece in pieces(name))
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:
        for data in chain([memoryview(len(text).to_bytes(8, "little") + text)], contents):
            digest.update(data)
            file.write(data)
    return digest.hexdigest()
