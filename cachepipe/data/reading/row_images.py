"""Put a row's images into its messages: those of content parts, of a message's own list, and of the row's list.

While a row is read, an image is its `image_text` in a message's content. A part that names no image is `PENDING` there,
until the row's list fills it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cachepipe.core.images import SHOWN_AS, Image
from cachepipe.data.reading.fields import RowState
from cachepipe.data.reading.image_files import image_source
from cachepipe.data.reading.raw_rows import BadRowError, decode_json_list, is_empty
from cachepipe.data.rows import IMAGE_TEXT, Message, image_text

IMAGE_FIELDS = ("images", "image", "image_url")
PENDING = "Q7c1e94b0a65d3f8P"
# LLaVA's data puts a marker on a line of its own. Any line break that a model needs is its template's to write.
_MARKER = re.compile(rf"{PENDING}|\n{SHOWN_AS}\s*\Z|{SHOWN_AS}\n?")
_SHOWING_ROLES = ("user", "tool")


def read_image(value: object, name: str, state: RowState) -> str:
    """Read one image, and return the text that stands for it in a message."""
    if state.image_reader is None:
        raise BadRowError(f"`{name}` holds an image, where only text is read")
    image = state.image_reader.read(value, name, state.image_log)
    state.images[image.key] = image
    return image_text(image)


def read_listed(fields: Mapping[str, Any], names: Sequence[str], state: RowState, within: str = "") -> list[str]:
    """Read the image, or the list of images, in the first of these fields that is filled."""
    name = listing_field(fields, names)
    if name is None:
        return []
    value = decode_json_list(fields[name], name)
    return [read_image(each, within + name, state) for each in (value if isinstance(value, list) else [value])]


def read_row_images(fields: Mapping[str, Any], state: RowState) -> list[str]:
    """Read the images that a row lists beside its messages."""
    state.used.update(filter(None, [listing_field(fields, row_fields(state))]))
    return read_listed(fields, row_fields(state), state)


def row_fields(state: RowState) -> Sequence[str]:
    """Return the fields that may list a row's images. `sample` writes `images`, whatever the field was called."""
    return [state.image_field, "images"] if state.image_field else IMAGE_FIELDS


def listing_field(fields: Mapping[str, Any], names: Sequence[str]) -> str | None:
    def is_filled(value: object) -> bool:
        return not is_empty(decode_json_list(value, "images")) and (image_source(value) is not None)

    return next((name for name in names if is_filled(fields.get(name))), None)


def with_images(messages: Sequence[Message], listed: Sequence[str], state: RowState) -> list[Message]:
    """Put the row's `listed` images at their markers, or else before the first user message. Sets `Message.images`."""
    pending = sum(message.content.count(PENDING) for message in messages)
    if not (listed or pending or state.images):
        return list(messages)
    pattern, waiting = _MARKER if listed and not pending else re.compile(PENDING), iter(listed)
    markers = sum(len(pattern.findall(each.content)) for each in messages if each.role in _SHOWING_ROLES)
    if markers and markers != len(listed):
        raise BadRowError(f"its messages mark {markers} image(s), and it lists {len(listed)}. Give one for each marker")
    filled = []
    for message in messages:
        content = message.content
        if markers and message.role in _SHOWING_ROLES:
            content = pattern.sub(lambda _: next(waiting), content)
        elif not markers and message.role == "user":
            content = "".join(waiting) + content
        images = images_in(content, state)
        if PENDING in content or (images and message.role not in _SHOWING_ROLES):
            raise BadRowError(f"a message of the {message.role} holds an image. Only a user or a tool can show one")
        filled.append(replace(message, content=content, images=images, null=message.null and not content))
    if next(waiting, None):
        raise BadRowError("it has an image, but no user message to show it in")
    return filled


def images_in(text: str, state: RowState) -> tuple[Image, ...]:
    """Return the images of this row that a text holds, in order."""
    return tuple(state.images[key] for key in IMAGE_TEXT.findall(text) if key in state.images)


def refuse_images_in(text: str, name: str, state: RowState) -> None:
    if PENDING in text or (state.images and images_in(text, state)):
        raise BadRowError(f"`{name}` holds an image, which only a message of a user or a tool can show")
