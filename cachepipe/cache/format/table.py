"""Write and safely read a shard's Arrow file, which has one row per encoded document."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from cachepipe.cache.format.records import damaged
from cachepipe.core.images import ImageSpan, inside_spans, keyed_ids
from cachepipe.errors import CachepipeError, first_line

EncodedDocument = dict[str, Any]  # a document's value in each column of the table
ReadRange = Callable[[int, int], memoryview]
_Buffer = tuple[int, int]  # its offset in the file, and its size
_MAX_METADATA_BYTES = 2**20
_SCHEMA = pa.schema(
    [
        pa.field("source", pa.large_string(), nullable=False),
        pa.field("held_out", pa.bool_(), nullable=False),
        pa.field("length", pa.uint32(), nullable=False),
        pa.field("loss_tokens", pa.uint32(), nullable=False),
        pa.field("content_hash", pa.uint64(), nullable=False),
        pa.field("tokens", pa.large_binary(), nullable=False),
        pa.field("targets", pa.large_binary(), nullable=False),
        pa.field("checksum", pa.uint64(), nullable=False),
        pa.field("state_checksums", pa.large_binary(), nullable=False),
    ]
)
_NUMBERS = {field.name: field.type.bit_width for field in _SCHEMA if pa.types.is_primitive(field.type)}


def document_checksum(encoded: EncodedDocument) -> int:
    """Hash a document's columns, other than the checksums themselves."""
    numbers = encoded["held_out"], encoded["length"], encoded["loss_tokens"], encoded["content_hash"]
    digest = xxhash.xxh3_64(struct.pack("<?IIQ", *numbers))
    for part in (encoded["source"].encode(), encoded["tokens"], encoded["targets"]):
        digest.update(part)
    return digest.intdigest()


def content_hash(input_ids: NDArray[Any], loss_mask: NDArray[np.bool_], images: Sequence[ImageSpan] = ()) -> int:
    """Hash a document. An image counts by its key and not by its span, so the hash is the same for every processor."""
    if images:
        kept = ~inside_spans(len(input_ids), images)
        return xxhash.xxh3_64_intdigest(
            keyed_ids(input_ids, images)[kept].astype("<i8").tobytes() + loss_mask[kept].tobytes()
        )
    return xxhash.xxh3_64_intdigest(input_ids.astype("<u4").tobytes() + loss_mask.tobytes())


def write_table(documents: list[EncodedDocument], path: Path) -> None:
    """Write documents as an Arrow file with one uncompressed record batch."""
    with path.open("wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        writer.write_batch(pa.RecordBatch.from_pylist(documents, _SCHEMA))


class Table:
    """A shard's table, which reads only the cells that are requested.

    `read(start, stop)` gives the file's bytes. A column's buffer of up to `keep_bytes` is read whole, and kept. Offsets
    are checked against their buffers, and values only by `document_checksum`.
    """

    def __init__(self, read: ReadRange, size: int, url: str, *, documents: int, keep_bytes: int) -> None:
        self._read, self._url, self._documents, self._keep_bytes = read, url, documents, keep_bytes
        self._kept: dict[_Buffer, memoryview] = {}
        with _not_a_shard(url):
            buffers = iter(_buffers(read, size))
            self._offsets: dict[str, _Buffer] = {}
            self._values: dict[str, _Buffer] = {}
            for name in _SCHEMA.names:
                next(buffers)  # marks the nulls, of which there are none
                if name not in _NUMBERS:
                    self._offsets[name] = next(buffers)
                self._values[name] = next(buffers)

    def column(self, name: str) -> NDArray[Any]:
        """Return one of the columns of numbers, or `held_out`."""
        data = self._bytes(self._values[name], 0, -(-self._documents * _NUMBERS[name] // 8), keep=True)
        if name == "held_out":
            return np.unpackbits(np.frombuffer(data, np.uint8), count=self._documents, bitorder="little").astype(bool)
        return np.frombuffer(data, f"<u{_NUMBERS[name] // 8}")

    def cell(self, name: str, number: int) -> Any:
        """Return one document's value in a column."""
        values = self._values[name]
        if name == "held_out":
            return bool(self._bytes(values, number // 8, number // 8 + 1)[0] >> number % 8 & 1)
        if width := _NUMBERS.get(name, 0) // 8:
            return int.from_bytes(self._bytes(values, number * width, (number + 1) * width), "little")
        start, stop = struct.unpack("<qq", self._bytes(self._offsets[name], 8 * number, 8 * number + 16))
        data = bytes(self._bytes(values, start, stop))
        return data.decode(errors="replace") if name == "source" else data

    def keep_column(self, name: str) -> None:
        """Read a column of bytes whole, so that its cells need no further reads."""
        for buffer in (self._offsets[name], self._values[name]):
            self._bytes(buffer, 0, 0, keep=True)

    def sources(self) -> list[str]:
        """Return the whole column of sources."""
        offsets = np.frombuffer(self._bytes(self._offsets["source"], 0, 8 * self._documents + 8), "<i8").tolist()
        data = bytes(self._bytes(self._values["source"], 0, offsets[-1]))
        return [data[start:stop].decode(errors="replace") for start, stop in pairwise(offsets)]

    def document(self, number: int) -> EncodedDocument:
        """Return a document's columns, other than the checksums of its states, after checking them."""
        encoded = {name: self.cell(name, number) for name in _SCHEMA.names[:-1]}
        if document_checksum(encoded) != encoded["checksum"]:
            raise damaged(self._url, f"has a document, number {number}, that fails its checksum")
        return encoded

    def _bytes(self, buffer: _Buffer, start: int, stop: int, *, keep: bool = False) -> memoryview:
        offset, size = buffer
        if not 0 <= start <= stop <= size:
            raise damaged(self._url, "is not a shard: a cell lies outside its column")
        if buffer not in self._kept:
            if size > self._keep_bytes and not keep:
                return self._read(offset + start, offset + stop)
            self._kept[buffer] = self._read(offset, offset + size)
        return self._kept[buffer][start:stop]


def load_table(path: Path, url: str, *, documents: int) -> Table:
    """Read a whole Arrow file into memory, and check that it is a shard of that many documents.

    `url` names the file in messages. It is not memory-mapped: truncating a mapped file kills its readers.
    """
    data = memoryview(path.read_bytes())
    table = Table(lambda start, stop: data[start:stop], len(data), url, documents=documents, keep_bytes=len(data))
    with _not_a_shard(url, OSError, pa.ArrowException):
        reader = pa.ipc.open_file(pa.py_buffer(data))
        if not reader.schema.equals(_SCHEMA) or reader.num_record_batches != 1:
            raise ValueError("it has other columns or batches")
        batch = reader.get_batch(0)
        if batch.num_rows != documents or any(column.null_count for column in batch.columns):
            raise ValueError("its documents are not those that were committed")
        batch.validate(full=True)
    return table


@contextmanager
def _not_a_shard(url: str, *more_errors: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (ValueError, StopIteration, struct.error, *more_errors)
    try:
        yield
    except (MemoryError, CachepipeError):  # Arrow's MemoryError is also an ArrowException, but it is not damage
        raise
    except errors as error:
        raise damaged(url, f"is not a shard: {first_line(error)}") from None


def _buffers(read: ReadRange, size: int) -> list[_Buffer]:
    """List the buffers of an Arrow file's first record batch, from its metadata. pyarrow does not expose their offsets.

    Raises ValueError for a compressed batch, since Arrow would allocate whatever size such a buffer claims.
    """

    def metadata(start: int, stop: int) -> _FlatBuffer:
        if not 0 <= start <= stop <= min(size, start + _MAX_METADATA_BYTES):
            raise ValueError("its metadata lie outside it")
        return _FlatBuffer(read(start, stop))

    footer = metadata(size - 10 - metadata(size - 10, size).number("i", 0), size - 10)
    blocks = footer.field(footer.follow(0), 3)  # Footer.recordBatches
    start, length = struct.unpack_from("<qi", footer.data, footer.follow(blocks) + 4)
    message = metadata(start, start + length)
    root = message.follow(8)
    batch = message.follow(message.field(root, 2))  # Message.header
    # RecordBatch.compression, or its older form in Message.custom_metadata
    if message.number("i", 0) != -1 or message.field(batch, 3) or message.field(root, 4):
        raise ValueError("it uses Arrow's compression")
    vector = message.follow(message.field(batch, 2))  # RecordBatch.buffers
    pairs = message.data[vector + 4 : vector + 4 + 16 * message.number("I", vector)]
    buffers = [(start + length + offset, count) for offset, count in struct.iter_unpack("<QQ", pairs)]
    if any(offset + count > size for offset, count in buffers):
        raise ValueError("a column lies outside it")
    return buffers


@dataclass(frozen=True)
class _FlatBuffer:
    """Reads the encoding of Arrow's metadata: https://flatbuffers.dev/internals/"""

    data: memoryview

    def number(self, kind: str, at: int) -> int:
        return int(struct.unpack_from("<" + kind, self.data, at)[0])

    def follow(self, at: int) -> int:
        """Return the position that the relative offset at `at` points to."""
        return at + self.number("I", at)

    def field(self, table: int, index: int) -> int:
        """Return the position of a table's field, or 0 if it is absent."""
        slots = table - self.number("i", table)
        offset = self.number("H", slots + 4 + 2 * index) if 4 + 2 * index < self.number("H", slots) else 0
        return offset and table + offset
