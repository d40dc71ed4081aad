"""Read the text of each row of a file, whatever its fields are called. A benchmark's rows need no known shape."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachepipe.config.data import FieldNames, SourceSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.data.reading.files import find_files
from cachepipe.data.reading.raw_rows import BadRowError
from cachepipe.data.reading.shapes import read_content
from cachepipe.data.reading.sources import format_of, read_with_retries
from cachepipe.data.rows import Chat, Text
from cachepipe.errors import InputError

_LABELS = ("id", "idx", "role", "from", "type")  # keys whose values say what a thing is, and are not its text


@dataclass(frozen=True)
class Passage:
    """One row's text. `others` are its fields that are not part of `content`, such as a worked solution."""

    location: str  # such as "test.jsonl:3"
    content: str
    others: list[str]


def read_passages(path: str, storage: StorageSettings) -> Iterator[Passage]:
    """Read a file, folder, glob or URL. A row of a known shape gives its text or its messages, and others all text."""
    source = SourceSettings(path=path)
    for file in find_files(source, storage):
        cells_are_text = format_of(file, source) in ("csv", "tsv")
        for number, raw_row in read_with_retries(file, source, first_rules=False):
            location = f"{file.location}:{number}"
            if isinstance(raw_row, BadRowError):
                raise InputError(f"{location}: {raw_row}.")
            texts = list(_texts(raw_row))
            content = "\n".join(texts)
            with suppress(BadRowError):
                match read_content(raw_row, FieldNames(), cells_are_text=cells_are_text):
                    case Text(text):
                        content = text
                    case Chat(messages):
                        content = "\n".join(text for each in messages for text in (each.reasoning, each.content))
            yield Passage(location, content, [text for text in texts if text not in content])


def _texts(value: Any) -> Iterator[str]:
    """Yield the strings in a value, at any depth, in order."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key.lower() not in _LABELS and not key.lower().endswith("_id"):
                yield from _texts(item)
