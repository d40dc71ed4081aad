"""A local JSON Lines file: scanned once, then read where it lies, at any row."""

import io
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import xxhash

from cachepipe.data import records
from cachepipe.data.json_records import filled_lines, parse_line
from cachepipe.data.records import RowMaker
from cachepipe.data.rows import Row
from cachepipe.errors import InputError

# The index has 40 bytes for each block of whole lines, and a read fetches and checks whole blocks.
BLOCK_BYTES = 64 * 1024


class JsonLinesFile:
    """Checks and indexes the first `max_rows` rows, and hashes the whole file. Holds no handle, so it pickles."""

    def __init__(self, path: Path, maker: RowMaker, *, max_rows: int | None) -> None:
        self.rows = 0
        self._path = path
        self._maker = maker
        self._offsets = array("Q")
        self._sizes = array("Q")
        self._first_rows = array("Q")
        self._first_lines = array("Q")
        self._checksums = array("Q")
        try:
            with path.open("rb") as file:
                self.fingerprint = self._scan(file, max_rows)
                self._size = file.tell()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        maker.warnings_left = 0  # the scan has given them

    def read(self, start: int, stop: int) -> list[Row]:
        if start >= (stop := min(stop, self.rows)):
            return []
        block = bisect_right(self._first_rows, start) - 1
        skipped = self._first_rows[block]
        try:
            with self._path.open("rb") as file:
                lines = islice(self._lines_from(file, block), start - skipped, stop - skipped)
                return [self._maker.row(number, parse_line(line)) for number, line in lines]
        except OSError as error:
            raise InputError(f"Cannot read {self._path} any more: {error.strerror}. Put it back.") from error

    def _scan(self, file: BinaryIO, max_rows: int | None) -> str:
        content_hash = xxhash.xxh3_128()
        fields: dict[str, None] = {}
        next_line = 1
        while self.rows != max_rows and (block := file.read(BLOCK_BYTES) + file.readline(records.MAX_ROW_BYTES + 1)):
            content_hash.update(block)
            self._offsets.append(file.tell() - len(block))
            self._sizes.append(len(block))
            self._first_rows.append(self.rows)
            self._first_lines.append(next_line)
            self._checksums.append(xxhash.xxh3_64_intdigest(block))
            lines = filled_lines(io.BytesIO(block), next_line)
            for number, line in islice(lines, None if max_rows is None else max_rows - self.rows):
                self._maker.note_fields(fields, self._maker.row(number, parse_line(line)))
                self.rows += 1
            next_line += block.count(b"\n") + (not block.endswith(b"\n"))
            while not block.endswith(b"\n") and (block := file.readline(BLOCK_BYTES)):  # the rest of an oversized line
                content_hash.update(block)
        while rest := file.read(BLOCK_BYTES):
            content_hash.update(rest)
        self._maker.check_reply_field(fields)
        return content_hash.hexdigest()

    def _lines_from(self, file: BinaryIO, first_block: int) -> Iterator[tuple[int, bytes]]:
        same_size = file.seek(0, io.SEEK_END) == self._size
        for block in range(first_block, len(self._checksums)):
            file.seek(self._offsets[block])
            data = file.read(self._sizes[block])
            if not same_size or xxhash.xxh3_64_intdigest(data) != self._checksums[block]:
                raise InputError(
                    f"{self._path} changed while it was in use. Put back the file as it was and run again, "
                    "or start a new cache from the new file."
                )
            yield from filled_lines(io.BytesIO(data), self._first_lines[block])
