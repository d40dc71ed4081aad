"""Records from JSON Lines, and from one JSON array of any size."""

import codecs
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO, Any

from cachepipe.data import records
from cachepipe.data.content import BadRowError
from cachepipe.data.records import Record
from cachepipe.errors import InputError, first_line

CHUNK_CHARACTERS = 2**18
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_WORD = 16  # of the things that look broken when cut short, such as -Infinity or an escape


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BadRowError(f"the field {key!r:.40} appears twice in one object. Keep one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
_LENIENT = json.JSONDecoder()


def bounded_lines(file: IO[bytes]) -> Iterator[bytes]:
    """A line over the limit is cut just past it. Splitting bytes rather than text leaves U+2028 inside its string."""
    while line := file.readline(records.MAX_ROW_BYTES + 1):
        yield line
        while len(line) > records.MAX_ROW_BYTES and not line.endswith(b"\n"):
            line = file.readline(records.MAX_ROW_BYTES + 1)


def filled_lines(lines: Iterable[bytes], first: int = 1) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(lines, first):
        if len(line) > records.MAX_ROW_BYTES:
            yield number, line
        elif content := line.removeprefix(codecs.BOM_UTF8).rstrip():
            yield number, content


def parse_line(line: bytes) -> Record:
    if len(line) > records.MAX_ROW_BYTES:
        return records.too_large()
    try:
        record = _as_object(_DECODER.decode(line.decode()))
        if _SURROGATE_ESCAPE.search(line):  # valid JSON can spell half a character, which no tokenizer accepts
            records.checked_bytes(record)
        elif line.count(b"[") + line.count(b"{") > records.MAX_NESTING:
            records.check_nesting(record)
    except BadRowError as error:
        return error
    except RecursionError:
        return records.too_deep()
    except UnicodeDecodeError as error:
        return BadRowError(f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8")
    except ValueError as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        return BadRowError(f"not valid JSON ({cause}). Each line must be one whole JSON object, in UTF-8")
    return record


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRowError(f'a row must be a JSON object such as {{"text": "..."}}, not {value!r:.40}')
    return value


def line_records(file: IO[bytes]) -> Iterator[tuple[int, Record]]:
    return ((number, parse_line(line)) for number, line in filled_lines(bounded_lines(file)))


def refuse_array(file: io.BufferedReader, location: str) -> None:
    """Read by lines, an array would be all bad rows, or lose some. One bad first row among others is no array."""
    head = file.peek(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    first, _, rest = head.partition(b"\n")
    left_open = first.rstrip().endswith((b"[", b"{", b","))
    if first.startswith(b"[") and (left_open or (first[1:].lstrip().startswith(b"{") and not rest.strip())):
        raise InputError(
            f'{location} starts a JSON array, where JSON Lines has one object on each line. Set format = "json" for '
            "this source, or end the file's name in .json."
        )


def starts_array(file: io.BufferedReader) -> bool:
    return file.peek(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def array_records(file: IO[bytes], location: str) -> Iterator[tuple[int, Record]]:
    """Items count from 1. Broken syntax cannot be skipped, since nothing says where the next item starts."""
    text = _ArrayText(file, location)
    text.take("[")
    if text.peek() == "]":
        text.take("]")
    else:
        for number in count(1):
            yield number, text.item(number)
            if text.take(",]") == "]":
                break
    if text.peek():
        raise text.broken("more follows the end of the array")


class _ArrayText:
    """A window on the text, of a chunk or one item."""

    def __init__(self, file: IO[bytes], location: str) -> None:
        self._file = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline="")
        self._location = location
        self._text, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise self.broken(f"expected {' or '.join(expected)} and found {found or 'the end of the file'}")
        self._at += 1
        return found

    def item(self, number: int) -> Record:
        self.peek()
        while True:
            try:
                _, end = _LENIENT.raw_decode(self._text, self._at)
                if len(self._text) - end > _LONGEST_WORD or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_WORD
                if cut and len(self._text) - self._at > records.MAX_ROW_BYTES:
                    raise InputError(f"{self._location}, item {number}: {records.too_large()}.") from None
                if not (cut and self._read_more()):
                    self._at = error.pos
                    raise self.broken(f"{error.msg}, in item {number}") from None
            except RecursionError:
                raise InputError(f"{self._location}, item {number}: {records.too_deep()}.") from None
            except ValueError as error:
                raise self.broken(f"{first_line(error)}, in item {number}") from None
        start, self._at = self._at, end
        return parse_line(self._text[start:end].encode(errors="surrogateescape"))

    def broken(self, cause: str) -> InputError:
        line = 1 + self._lines_before + self._text.count("\n", 0, self._at)
        return InputError(f"{self._location}:{line}: not a valid JSON array ({cause}). Correct the file.")

    def _read_more(self) -> bool:
        """Doubling keeps the parsing of a long item linear."""
        if more := self._file.read(max(CHUNK_CHARACTERS, len(self._text) - self._at)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
