"""Read a file at any row through an index of checksummed blocks, and build that index for local JSON Lines.

A JSON Lines file is indexed in place. A large one is divided into pieces, which different processes can scan.
"""

import hashlib
import io
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import xxhash

from cachepipe.data.reading import raw_rows
from cachepipe.data.reading.image_files import ImageLog
from cachepipe.data.reading.json_files import nonblank_lines, parse_line
from cachepipe.data.reading.parser import MAX_WARNINGS, RowParser
from cachepipe.data.rows import Row, Skipped
from cachepipe.errors import InputError
from cachepipe.runtime.memo import Memo

# The index has 40 bytes for each block of whole lines, and a read fetches and checks whole blocks.
BLOCK_BYTES = 64 * 1024
PIECE_BYTES = 2**25

Record = TypeVar("Record")


class Block(NamedTuple):
    """A range of bytes that holds whole rows."""

    offset: int
    size: int
    rows_before: int
    lines_before: int  # 0 in a working copy, whose rows store their own line numbers
    checksum: int

    @classmethod
    def of(cls, data: bytes, offset: int, rows_before: int, lines_before: int = 0) -> "Block":
        return cls(offset, len(data), rows_before, lines_before, xxhash.xxh3_64_intdigest(data))


class BlockIndex:
    """The blocks of one file, in order. They are stored in flat arrays, so the index is small to pickle."""

    def __init__(self) -> None:
        self._table = array("Q")  # the fields of each block in turn
        self._rows_before = array("Q")  # one column of the table, to search

    def extend(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._table.extend(block)
            self._rows_before.append(block.rows_before)

    def read(
        self, file: BinaryIO, start: int, stop: int, split: Callable[[bytes, int], Iterable[Record]]
    ) -> list[Record] | None:
        """Return the records of rows `start` to `stop`, or None if a block has changed since it was indexed.

        `split(data, lines_before)` divides a block's bytes into one record per row.
        """
        records: list[Record] = []
        width = len(Block._fields)
        for number in range(bisect_right(self._rows_before, start) - 1, bisect_left(self._rows_before, stop)):
            offset, size, rows_before, lines_before, checksum = self._table[number * width : (number + 1) * width]
            file.seek(offset)
            data = file.read(size)
            if xxhash.xxh3_64_intdigest(data) != checksum:
                return None
            records += islice(split(data, lines_before), max(0, start - rows_before), stop - rows_before)
        return records


@dataclass(frozen=True)
class PieceIndex:
    """The result of scanning one `Piece`. Rows and lines are counted from the start of the piece."""

    blocks: list[Block]
    rows: int
    lines: int
    bad_rows: list[int]  # the first few
    fields: list[str]  # for `RowParser.check_named_fields`
    revised: bool  # see `RowState.revises`
    images: ImageLog

    @classmethod
    def from_memo(cls, stored: dict[str, Any]) -> "PieceIndex":
        return replace(
            cls(**stored), blocks=list(map(Block._make, stored["blocks"])), images=ImageLog(**stored["images"])
        )


@dataclass(frozen=True)
class Piece:
    """The lines of a file that start in the `size` bytes from offset `start`."""

    path: Path
    start: int
    size: int
    parser: RowParser
    folder: Path | None  # where the index is stored, if anywhere
    stamp: object  # changes when the file does

    def memo(self) -> Memo:
        return Memo(self.folder, "lines", self.stamp, self.start, self.size, *self.parser.rules())

    def prepare(self) -> bool:
        """Index the piece, unless another process is doing so. Returns False if a bad row will stop the run."""
        index = self.memo().get(partial(self._scan, None), wait=False, valid=has_current_images)
        return self.parser.skip_bad_rows or not (index and index["bad_rows"])

    def index(self, max_rows: int | None) -> PieceIndex:
        """Return the index of at least the first `max_rows` rows, scanning the piece if no index is stored."""
        if max_rows is None:
            return PieceIndex.from_memo(self.memo().get(partial(self._scan, None), valid=has_current_images))
        limited = Memo(self.folder, self.memo().path, max_rows)
        if (whole := self.memo().load()) and not any(whole["images"].values()):
            return PieceIndex.from_memo(whole)  # with images, its hash would depend on rows past the limit
        return PieceIndex.from_memo(limited.get(partial(self._scan, max_rows), valid=has_current_images))

    def _scan(self, max_rows: int | None) -> dict[str, Any]:
        """Parse the rows, and return a `PieceIndex` as JSON for the memo.

        Bad rows are recorded but not reported, because their line numbers in the whole file are not known yet.
        """
        parser = replace(self.parser, skip_bad_rows=True, warnings_left=0, seen_fields={}, revised=False)
        parser.image_log = images = ImageLog()
        blocks: list[Block] = []
        bad_rows: list[int] = []
        rows = lines = 0
        with _reading(self.path) as file:
            file.seek(max(0, self.start - 1))
            _skip_rest_of_line(file, b"" if self.start else b"\n")
            while rows != max_rows and (self.parser.skip_bad_rows or not bad_rows):
                offset = file.tell()
                if not (block := file.read(max(0, min(BLOCK_BYTES, self.start + self.size - offset)))):
                    break
                if not block.endswith(b"\n"):  # a block ends with a whole line
                    block += file.readline(raw_rows.MAX_ROW_BYTES + 1)
                blocks.append(Block.of(block, offset, rows, lines))
                for number, line in islice(nonblank_lines(io.BytesIO(block)), max_rows and max_rows - rows):
                    content = parser.parse(number, parse_line(line)).content
                    if isinstance(content, Skipped) and content.reason == "bad_row" and len(bad_rows) < MAX_WARNINGS:
                        bad_rows.append(rows)
                    rows += 1
                lines += block.removesuffix(b"\n").count(b"\n") + 1
                _skip_rest_of_line(file, block)  # if the last line exceeded the size limit
        index = PieceIndex(blocks, rows, lines, bad_rows, list(parser.seen_fields), parser.revised, images)
        return vars(index) | {"images": vars(images)}


class JsonLinesFile:
    """A local, uncompressed JSON Lines file that can be read at any row. It holds no open file, so it pickles.

    Pass each of its `pieces` to `add`, in order, and then call `finish`.
    """

    def __init__(self, path: Path, size: int, parser: RowParser, folder: Path | None, stamp: object) -> None:
        self.num_rows, self._lines, self.revised = 0, 0, False
        self._path, self._size, self._parser, self._folder, self._stamp = path, size, parser, folder, stamp
        self._blocks = BlockIndex()
        self.images = ImageLog()  # without the files

    def pieces(self) -> list[Piece]:
        return [
            Piece(self._path, start, min(PIECE_BYTES, self._size - start), self._parser, self._folder, self._stamp)
            for start in range(0, self._size, PIECE_BYTES)
        ]

    def add(self, piece: Piece, max_rows: int | None) -> int:
        """Append up to `max_rows` rows of the next piece, report any bad ones, and return the number added."""
        index, first_row = piece.index(max_rows), self.num_rows
        self._blocks.extend(
            block._replace(rows_before=first_row + block.rows_before, lines_before=self._lines + block.lines_before)
            for block in index.blocks
        )
        self.num_rows += index.rows if max_rows is None else min(index.rows, max_rows)
        self._lines += index.lines
        self._parser.seen_fields |= dict.fromkeys(index.fields)
        self.revised |= index.revised
        if index.images.digest:
            self.images.add(index.images.digest)
        self.images.unread = self.images.unread or index.images.unread
        for row in index.bad_rows:  # parsing the row again reports it, now with its line in the whole file
            self.read(first_row + row, first_row + row + 1)
        return self.num_rows - first_row

    def finish(self) -> str:
        """Check that the fields named in the settings occur in the file, and return the hash of its bytes."""
        self._parser.check_named_fields()
        self._parser.warnings_left = 0  # `add` has warned about the bad rows

        def hash_file() -> str:
            with _reading(self._path) as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()

        return str(Memo(self._folder, "hash", self._stamp).get(hash_file))

    def read(self, start: int, stop: int) -> list[Row]:
        stop = min(stop, self.num_rows)
        if start >= stop:
            return []
        with _reading(self._path) as file:
            same_size = file.seek(0, io.SEEK_END) == self._size
            lines = self._blocks.read(file, start, stop, _numbered_lines) if same_size else None
        if lines is None:
            raise InputError(
                f"{self._path} changed while it was in use.",
                "Restore the original file and run again, or start a new cache from the new file.",
            )
        return [self._parser.parse(number, parse_line(line)) for number, line in lines]


def has_current_images(index: dict[str, Any]) -> bool:
    """Whether the image files are unchanged since a stored index was made."""
    return ImageLog(**index["images"]).is_current()


def _numbered_lines(data: bytes, lines_before: int) -> Iterator[tuple[int, bytes]]:
    return nonblank_lines(io.BytesIO(data), lines_before + 1)


@contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Put it back, or check its permissions.") from error


def _skip_rest_of_line(file: BinaryIO, read: bytes) -> None:
    """Advance to the start of the next line, unless the bytes last `read` ended with a newline."""
    while not read.endswith(b"\n") and (read := file.readline(BLOCK_BYTES)):
        pass
