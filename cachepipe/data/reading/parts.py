"""Read the content of a message or a field: a string, or a list of parts. `name` is the field, for error messages."""

from typing import Any

from cachepipe.data.reading.fields import RowState
from cachepipe.data.reading.image_files import SOURCE_KEYS, image_source
from cachepipe.data.reading.raw_rows import BadRowError, lowercase_keys, media_error, refuse_media, without_nulls
from cachepipe.data.reading.row_images import PENDING, read_image

PART_KEY = "messages[].content[]."
_TEXT_KINDS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_REASONING_KINDS = ("reasoning", "thinking")
_TEXT_KEYS = ("text", "value", "content")
_PROVIDER_KEYS = ("cache_control", "signature", "thoughtsignature", "thought_signature")  # only the API reads these
_WITHOUT_TEXT = ("redacted_thinking", "refusal")
_MEDIA_KEYS = ("inlinedata", "inline_data", "filedata", "file_data")  # Gemini's


def read_text(value: object, name: str, state: RowState) -> str:
    """Read text that is given as a string or as a list of text parts. Null is empty text."""
    text, reasoning = read_parts(value, name, state)
    if reasoning:
        raise BadRowError(f"`{name}` holds a reasoning part, which is read only in a message. Give it a `role`")
    return text


def read_parts(value: object, name: str, state: RowState) -> tuple[str, str]:
    """Return the text and the reasoning in a string or a list of parts."""
    if isinstance(value, str):
        return value, ""
    if value is None:
        return "", ""
    if not isinstance(value, list):
        raise BadRowError(f"`{name}` must be text, not {value!r:.40}. Put it in quotes")
    parts = [_read_part(part, name, state) for part in value]
    return (
        "".join(text for text, is_reasoning in parts if not is_reasoning),
        "".join(text for text, is_reasoning in parts if is_reasoning),
    )


def _read_part(part: object, name: str, state: RowState) -> tuple[str, bool]:
    """Return a part's text, and whether it is reasoning. Raises BadRowError for audio, video and unknown parts."""
    fields = state.lowercase(part, PART_KEY) if isinstance(part, dict) else {}
    kind = str(fields.get("type") or "").lower()
    if any(medium in kind for medium in ("audio", "video")):
        raise media_error(f"`{name}` holds a part of type {kind!r:.40}")
    refuse_media(fields, f"{name}[].")
    if _is_image(kind, fields):
        state.note_unread(fields, ("type", *SOURCE_KEYS, *_PROVIDER_KEYS), PART_KEY)
        return PENDING if image_source(fields) is None else read_image(fields, name, state), False
    if any(map(fields.get, ("image", "images", "image_url"))):
        raise BadRowError(f'`{name}` holds an image in a part of another type. Give it a part of the type "image"')
    if kind in _TEXT_KINDS and isinstance(fields.get("text"), str):
        state.note_unread(fields, ("type", "text", *_PROVIDER_KEYS), PART_KEY)
        return fields["text"], False
    if any(map(fields.get, _MEDIA_KEYS)):
        raise media_error(f"`{name}` holds a file")
    if (thought := _bedrock_reasoning(fields)) is not None:
        state.note_unread(fields, ("reasoningcontent",), PART_KEY)
        return thought, True
    keys = (*_TEXT_KEYS, *_REASONING_KINDS) if kind in _REASONING_KINDS else _TEXT_KEYS
    key = next((key for key in keys if isinstance(fields.get(key), str)), None)
    if key and kind in ("", *_TEXT_KINDS, *_REASONING_KINDS):
        state.note_unread(fields, ("type", "thought", key, *_PROVIDER_KEYS), PART_KEY)
        return fields[key], kind in _REASONING_KINDS or fields.get("thought") is True
    filled = {key for key, value in fields.items() if value is not None}
    if kind in _WITHOUT_TEXT or (filled and filled <= {"cachepoint", "thought", *_PROVIDER_KEYS}):
        state.note_unread(fields, ("type", "cachepoint", "thought", *_PROVIDER_KEYS), PART_KEY)
        return "", False
    found = f"a part of type {kind!r}" if kind else repr(without_nulls(part))
    raise BadRowError(
        f'`{name}` holds {found:.60}. Only text and {{"type": "text", "text": "..."}} are read, and reasoning, '
        "tool calls and their results in messages"
    )


def _is_image(kind: str, fields: dict[str, Any]) -> bool:
    if kind:
        return kind in ("image", "image_url", "input_image")
    files = [lowercase_keys(fields[key]) for key in _MEDIA_KEYS if isinstance(fields.get(key), dict)]
    is_image_file = any(str(each.get("mimetype") or each.get("mime_type")).startswith("image/") for each in files)
    return is_image_file or (bool(fields.get("image") or fields.get("image_url")) and not fields.get("text"))


def _bedrock_reasoning(fields: dict[str, Any]) -> str | None:
    match fields.get("reasoningcontent"):
        case {"reasoningText": {"text": str(text)}}:
            return text
    return None
