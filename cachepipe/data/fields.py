"""The fields of a record or a message, however their names are cased and whichever format added nulls to them."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from cachepipe.data.content import BadRowError

_MEDIA = frozenset({"image", "images", "image_url", "audio", "audios", "audio_url", "video", "videos", "video_url"})


def lowered(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with its names in lower case. Of two that then collide, one with a value wins, then the lower one."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = key.lower()
        if fields.get(name) is None or (name == key and value is not None):
            fields[name] = value
    return fields


def list_fields(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))[:300] or "none"


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def without_nulls(value: Any) -> Any:
    """Parquet and Arrow give each object the keys of all others in its column, so a null key is an absent one."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def decoded(value: object) -> Any:
    """APIs and tables store nested JSON as text, which a template would put in quotes a second time."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def decoded_list(value: object, name: str) -> Any:
    """The list that a text spells in JSON; any other value as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    items = decoded(value)
    try:
        json.dumps(items, ensure_ascii=False).encode()
    except UnicodeEncodeError:  # valid JSON can spell half a character, which no tokenizer accepts
        raise BadRowError(f"`{name}` holds half of a character. Complete or remove it") from None
    return items


def refuse_media(fields: Mapping[str, Any], within: str = "") -> None:
    for name in sorted(_MEDIA.intersection(fields)):
        if not is_empty(fields[name]):
            raise media_error(f"`{within}{name}` is not empty")


def media_error(finding: str) -> BadRowError:
    return BadRowError(f"{finding}, but images, audio and video are not supported. Use rows that are only text")
