"""From a record of any format to a checked row: the limits, and what happens to a broken one."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from cachepipe.config.rendering import FieldNames
from cachepipe.data.content import BadRowError, Skipped
from cachepipe.data.fields import list_fields
from cachepipe.data.rows import Row
from cachepipe.data.shapes import read_record
from cachepipe.errors import InputError

log = logging.getLogger(__name__)

MAX_ROW_BYTES = 64 * 2**20
MAX_NESTING = 100
_WARNINGS = 5
_NOTED_FIELDS = 1000

# A reader hands on a broken row as a value, so that it can go on to the next one.
Record = dict[str, Any] | BadRowError


def too_large() -> BadRowError:
    return BadRowError(f"the row is larger than the limit of {MAX_ROW_BYTES // 2**20} MiB. Split or remove it")


def too_deep() -> BadRowError:
    return BadRowError(f"the row is nested too deeply: the limit is {MAX_NESTING} levels. Correct or remove it")


def check_nesting(record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        values = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise too_deep()


def checked_bytes(record: dict[str, Any]) -> bytes:
    """The record as JSON, once it is known to be within the limits and to hold only whole characters."""
    try:
        data = json.dumps(record, ensure_ascii=False, default=str).encode()
    except RecursionError:
        raise too_deep() from None
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        if "\udc80" <= character <= "\udcff":  # how the readers of text carry a byte that they could not decode
            raise BadRowError(f"the byte {ord(character) & 0xFF:#x} is not UTF-8. Save the file as UTF-8") from None
        raise BadRowError(f"{character!a} is half of a character. Complete or remove it") from None
    if len(data) > MAX_ROW_BYTES:
        raise too_large()
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:
        check_nesting(record)
    return data


@dataclass
class RowMaker:
    """Makes the rows of one file or stream."""

    source: str
    file: str  # its name within a source of several files, or empty
    location: str  # for messages
    names: FieldNames
    skip_bad_rows: bool
    cells_are_text: bool = False
    warnings_left: int = _WARNINGS

    def row(self, number: int, record: Record) -> Row:
        try:
            if isinstance(record, BadRowError):
                raise record
            content = read_record(record, self.names, cells_are_text=self.cells_are_text)
            return Row(self.source, number, tuple(record), content, self.file)
        except (BadRowError, RecursionError) as error:
            problem = f"{self.location}:{number}: {error if isinstance(error, BadRowError) else too_deep()}."
            if self.cells_are_text and "no field" in problem:
                problem += " The first line must name the columns, with no title above it."
        if not self.skip_bad_rows:
            raise InputError(f"{problem} To skip and count such rows, set data.skip_bad_rows.")
        if self.warnings_left:
            self.warnings_left -= 1
            log.warning("Skipping %s%s", problem, "" if self.warnings_left else " More there will only be counted.")
        return Row(self.source, number, (), Skipped("bad_row"), self.file)

    def note_fields(self, fields: dict[str, None], row: Row) -> None:
        """Gathers what `check_reply_field` needs, in bounded room."""
        if self.names.reply_field is not None and (len(fields) < _NOTED_FIELDS or self.names.reply_field in row.fields):
            fields |= dict.fromkeys(row.fields if len(fields) < _NOTED_FIELDS else [self.names.reply_field])

    def check_reply_field(self, fields: dict[str, None]) -> None:
        """A row may lack its reply, so a misspelt name shows only in the whole file. A file of bare prompts is fine."""
        reply = self.names.reply_field
        if reply is not None and len(fields) > 1 and reply.casefold() not in {f.strip().casefold() for f in fields}:
            raise InputError(
                f"{self.location}: no row has the field {reply!r}; fields found: {list_fields(tuple(fields))}. "
                "Correct data.reply_field."
            )
