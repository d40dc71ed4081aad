"""A JSON Lines file: scanned once, then read at any row."""

import codecs
import io
import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from cachepipe.config.rendering import FieldNames
from cachepipe.data.content import BadRowError
from cachepipe.data.rows import Row
from cachepipe.data.shapes import list_fields, read_record
from cachepipe.errors import InputError, first_line

# The index has 32 bytes for each block of whole lines, and a read fetches and checks whole blocks.
BLOCK_BYTES = 256 * 1024

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


class JsonLinesFile:
    """Checks and indexes the first `max_rows` rows, and hashes the whole file. Holds no handle, so it pickles."""

    def __init__(self, path: Path, *, name: str, field_names: FieldNames, max_rows: int | None) -> None:
        self.name = name
        self.rows = 0
        self._path = path
        self._field_names = field_names
        self._offsets = array("Q", [0])  # one more than there are blocks
        self._first_rows = array("Q")
        self._first_lines = array("Q")
        self._checksums = array("Q")
        try:
            with path.open("rb") as file:
                self.fingerprint = self._scan(file, max_rows)
                self._size = file.tell()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    def read(self, start: int, stop: int) -> list[Row]:
        """Rows `start` to `stop`, which must lie within `rows`."""
        block = bisect_right(self._first_rows, start) - 1
        skipped = self._first_rows[block]
        try:
            with self._path.open("rb") as file:
                lines = islice(self._lines_from(file, block), start - skipped, stop - skipped)
                return [self._row(number, line) for number, line in lines]
        except OSError as error:
            raise InputError(f"Cannot read {self._path} any more: {error.strerror}. Put it back.") from error

    def _scan(self, file: BinaryIO, max_rows: int | None) -> str:
        content_hash = xxhash.xxh3_128()
        fields: dict[str, None] = {}
        next_line = 1
        while self.rows != max_rows and (lines := file.readlines(BLOCK_BYTES)):
            block = b"".join(lines)
            content_hash.update(block)
            self._offsets.append(self._offsets[-1] + len(block))
            self._first_rows.append(self.rows)
            self._first_lines.append(next_line)
            self._checksums.append(xxhash.xxh3_64_intdigest(block))
            for number, line in islice(_numbered(lines, next_line), None if max_rows is None else max_rows - self.rows):
                row = self._row(number, line)
                if not fields or self._field_names.reply_field in row.fields:
                    fields = dict.fromkeys(row.fields)
                self.rows += 1
            next_line += len(lines)
        while rest := file.read(BLOCK_BYTES):
            content_hash.update(rest)
        if self.rows == 0 and max_rows != 0:
            raise InputError(f"{self._path} has no rows. Give a JSON Lines file with one object on each line.")
        self._check_reply_field(tuple(fields))
        return content_hash.hexdigest()

    def _check_reply_field(self, fields: tuple[str, ...]) -> None:
        """A row may lack its reply, so a misspelt name shows only in the whole file. A file of bare prompts is fine."""
        reply_field = self._field_names.reply_field
        if reply_field is not None and reply_field not in fields and len(fields) > 1:
            raise InputError(
                f"{self._path}: no row has the field {reply_field!r}; fields found: {list_fields(fields)}. "
                "Correct data.reply_field."
            )

    def _lines_from(self, file: BinaryIO, first_block: int) -> Iterator[tuple[int, bytes]]:
        same_size = file.seek(0, io.SEEK_END) == self._size
        file.seek(self._offsets[first_block])
        for block in range(first_block, len(self._checksums)):
            data = file.read(self._offsets[block + 1] - self._offsets[block])
            if not same_size or xxhash.xxh3_64_intdigest(data) != self._checksums[block]:
                raise InputError(
                    f"{self._path} changed while it was in use. Put back the file as it was and run again, "
                    "or start a new cache from the new file."
                )
            yield from _numbered(io.BytesIO(data), self._first_lines[block])

    def _row(self, number: int, line: bytes) -> Row:
        try:
            record = _parse(line)
            return Row(self.name, number, tuple(record), read_record(record, self._field_names))
        except BadRowError as error:
            raise InputError(f"{self._path}:{number}: {error}.") from None
        except RecursionError:
            raise InputError(f"{self._path}:{number}: the row is nested too deeply. Correct or remove it.") from None


def _numbered(lines: Iterable[bytes], first: int) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank. Splitting bytes rather than text leaves U+2028 inside its string."""
    for number, line in enumerate(lines, first):
        if content := line.removeprefix(codecs.BOM_UTF8).rstrip():
            yield number, content


def _parse(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line.decode())
        if _SURROGATE_ESCAPE.search(line):  # valid JSON can spell half a character, which no tokenizer accepts
            json.dumps(record, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        raise BadRowError(f"byte {error.start + 1} is not UTF-8. Save the file as plain JSON Lines in UTF-8") from None
    except UnicodeEncodeError as error:
        raise BadRowError(f"{error.object[error.start]!a} is half of a character. Complete or remove it") from None
    except ValueError as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise BadRowError(f"not valid JSON ({cause}). Each line must be one whole JSON object, in UTF-8") from None
    if not isinstance(record, dict):
        raise BadRowError(f'a row must be a JSON object such as {{"text": "..."}}, one a line, not {record!r:.40}')
    return record
