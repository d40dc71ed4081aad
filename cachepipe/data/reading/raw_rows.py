"""Raw rows: the dicts that a file decodes to, before their shape is known.

This module has the limits on a raw row's size and depth, the errors for bad rows, and helpers that read fields
regardless of letter case and of the nulls that columnar formats add.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

MAX_ROW_BYTES = 64 * 2**20
MAX_NESTING = 100

_MEDIA = frozenset({"audio", "audios", "audio_url", "video", "videos", "video_url"})


class BadRowError(Exception):
    """One row is invalid. `RowParser` adds the file and the line to the message."""


class MissingFieldError(BadRowError):
    """A row lacks the field that a setting names, or has no field of any known shape."""


class NotAnObjectError(BadRowError):
    """A row is valid JSON but not an object, such as a string. `read_passages` can still use its `value`."""

    value: Any


class BareMessages(dict[str, Any]):
    """A row that was a bare list of messages. The list is stored under `messages`."""


class RowWithUnnamedCells(dict[str, Any]):
    """A CSV or TSV row that had values in unnamed columns. Those values are left out of the dict."""


# A decoder yields the error of a broken row instead of raising it, so that it can continue with the next row.
RawRow = dict[str, Any] | BadRowError
NumberedRows = Iterator[tuple[int, RawRow]]  # each with its line, or its number in a format without lines, from 1


def too_large_error() -> BadRowError:
    return BadRowError(f"the row is larger than the limit of {MAX_ROW_BYTES // 2**20} MiB. Split or remove it")


def too_deep_error() -> BadRowError:
    return BadRowError(f"the row is nested too deeply: the limit is {MAX_NESTING} levels. Correct or remove it")


def check_nesting(raw_row: dict[str, Any]) -> None:
    """Raise BadRowError if lists and objects are nested more than MAX_NESTING deep. Does not recurse."""
    level: list[Any] = [raw_row]
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise too_deep_error()


def checked_json(raw_row: dict[str, Any]) -> bytes:
    """Encode a raw row as JSON. Raises BadRowError if it is too large, too deep or not valid Unicode."""
    try:
        data = json.dumps(raw_row, ensure_ascii=False, default=str).encode()
    except RecursionError:
        raise too_deep_error() from None
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        if "\udc80" <= character <= "\udcff":  # how "surrogateescape" keeps a byte that it cannot decode
            raise BadRowError(f"the byte {ord(character) & 0xFF:#x} is not UTF-8. Save the file as UTF-8") from None
        raise BadRowError(f"{character!a} is half of a character. Complete or remove it") from None
    if len(data) > MAX_ROW_BYTES:
        raise too_large_error()
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:  # with fewer brackets it cannot be too deep
        check_nesting(raw_row)
    return data


def lowercase_keys(raw_row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with their names in lower case.

    If two names collide, a non-null value wins. If both have values, the name that was already in lower case wins.
    """
    fields: dict[str, Any] = {}
    for key, value in raw_row.items():
        name = key.lower()
        if fields.get(name) is None or (name == key and value is not None):
            fields[name] = value
    return fields


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def without_nulls(value: Any) -> Any:
    """Remove the keys whose value is null, at every depth.

    Parquet and Arrow give each object the keys of all others in its column, so a null key means an absent one.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def decode_json(value: object) -> Any:
    """Parse a string that holds JSON. Return any other value unchanged.

    APIs and tables store nested JSON as text, which a chat template would put in quotes a second time.
    """
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def decode_json_list(value: object, name: str) -> Any:
    """Parse a string that holds a JSON list. Return any other value unchanged. `name` is the field, for errors."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    items = decode_json(value)
    try:
        json.dumps(items, ensure_ascii=False).encode()
    except UnicodeEncodeError:  # valid JSON can spell half a character, which no tokenizer accepts
        raise BadRowError(f"`{name}` holds half of a character. Complete or remove it") from None
    return items


def refuse_media(fields: Mapping[str, Any], within: str = "") -> None:
    """Raise BadRowError if a field holds audio or video. `within` prefixes its name in the message."""
    for name in sorted(_MEDIA.intersection(fields)):
        if not is_empty(fields[name]):
            raise media_error(f"`{within}{name}` is not empty")


def media_error(finding: str) -> BadRowError:
    return BadRowError(f"{finding}, but only text and images are supported. Use rows without audio, video or files")
