"""The types that `reading/` produces and `rendering/` consumes.

A `Row` is one row of source data. Its content is a `Text`, a `Chat`, `Tokens` or `Skipped`, whatever file format and
field names it came from.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.documents import Policy, Split
from cachepipe.core.grammar import Constraint
from cachepipe.core.images import SHOWN_AS, Image, Spans

MESSAGE_KEY = "messages[]."  # prefixes a message's key in warnings, whichever field holds the messages
TEMPLATE_KWARGS = "chat_template_kwargs"
BAD_LABEL, FAILED, UNFINISHED = "rejected_label", "failed_response", "unfinished_response"
# An image's place in the content of a message. It holds the image's key, so a hash of the content covers the image.
_IMAGE_TEXT = "Q7c1e94b0a65d3f8I{}I"
IMAGE_TEXT = re.compile(_IMAGE_TEXT.format("([0-9a-f]{32})"))
BROKEN_REPLY = "breaks_constraint"
REJECTIONS = {
    BAD_LABEL: "its label is false, which marks its reply as a bad one",
    FAILED: "its request failed, or its response was blocked",
    UNFINISHED: "its reply was cut off before its end",
}
# The keys that other trainers use to mask a turn, each with the value that means "learn this turn".
_LEARN_FLAGS = dict.fromkeys(("loss", "loss_weight", "loss_mask", "step_loss_mask"), True)
_LEARN_FLAGS |= dict.fromkeys(("train", "training", "trainable"), True) | {"masked": False}


@dataclass(frozen=True)
class Text:
    """Plain text. Every token except the first is learned."""

    text: str

    @property
    def characters(self) -> int:
        return len(self.text.strip())


@dataclass(frozen=True)
class ToolCall:
    """An assistant's call to a tool."""

    name: str
    arguments: dict[str, Any] | str  # a string only if the arguments are not a JSON object
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """One message of a chat. Its role is system, developer, user, assistant or tool."""

    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)  # such as `name` and `tool_call_id`; the template gets them
    null: bool = False  # the content was null or absent, which some templates write differently from empty text
    learn: bool = True  # false for `weight: 0`, or a flag that `learn_flag` knows
    images: tuple[Image, ...] = ()  # `content` has the `image_text` of each, in this order

    @property
    def shown(self) -> str:
        """The content as people read it, with a marker for each image."""
        return "".join(part if isinstance(part, str) else SHOWN_AS for part in self.parts())

    def parts(self) -> list[str | Image]:
        """Return the content as texts and images, in order and without empty texts."""
        parts: list[str | Image] = []
        rest = self.content
        for image in self.images:
            before, _, rest = rest.partition(image_text(image))
            parts += [before, image]
        return [part for part in (*parts, rest) if part]

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def blank(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.tool_calls)


@dataclass(frozen=True)
class Chat:
    """A conversation, with the JSON schemas of the tools that the assistant may call."""

    messages: tuple[Message, ...]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own variables for the template
    rejected: str = ""  # a key of REJECTIONS if the reply must not be learned. The prompt is still usable.
    split: Split | None = None  # set if a line from `sample` names its own split

    @property
    def characters(self) -> int:
        return sum(len(message.shown.strip()) + len(message.reasoning.strip()) for message in self.messages)

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    def without_last_reply(self) -> "Chat":
        """Return the chat without the assistant messages at its end."""
        messages = self.messages
        while messages and messages[-1].role == "assistant":
            messages = messages[:-1]
        return replace(self, messages=messages)


@dataclass(frozen=True)
class Tokens:
    """Token ids, and a loss mask that is true for the tokens to learn."""

    input_ids: NDArray[np.int64]  # [T]
    loss_mask: NDArray[np.bool_]  # [T]
    split: Split | None = None  # set if the row names its own split
    sampled: bool = False  # the row comes from `sample`
    original: Text | Chat | None = None  # the text or chat that a sampled row stores beside its ids
    unfinished: bool = False  # generation stopped at the length limit
    decoded: str | None = None  # the reply's text, as a sampled row stores it
    written_with_context: bool = False  # the generating model saw context that is not in these ids
    constraint: Constraint | None = None  # under which the reply was sampled
    policy: Policy | None = None  # if a student sampled the reply
    images: Spans = ()

    def prompt_ids(self) -> NDArray[np.int64]:
        """Return the ids before the last span of learned tokens, or all ids if none is learned."""
        return self.input_ids[: self.prompt_ends()[-1]]

    def prompt_ends(self) -> list[int]:
        """Return the position at which each span of learned tokens starts, or the length if none is learned."""
        starts: list[int] = (np.flatnonzero(self.loss_mask[1:] & ~self.loss_mask[:-1]) + 1).tolist()
        return starts or [len(self.input_ids)]


@dataclass(frozen=True)
class Skipped:
    """The content of a row that gives no document. The row stays in the sequence, so that it is counted."""

    reason: str


Content = Text | Chat | Tokens | Skipped


@dataclass(frozen=True)
class Row:
    """One parsed row of source data, and where it came from."""

    source: str  # the source's name for display
    line: int  # from 1, as an editor counts; the row's number in a format without lines
    fields: tuple[str, ...]  # the names of all its fields, for error messages
    content: Content
    file: str = ""  # within a source of several files
    context: str = ""  # text that only the teacher sees
    unread: tuple[str, ...] = ()  # the non-empty fields and nested keys that were not read into `content`
    teacher_system: str = ""  # the chat's own system message, if it was moved to the teacher
    others: tuple[tuple[str, Any], ...] = ()  # the fields that `sample` carries through, if the corpus keeps them
    origin: str = ""  # for a line from `sample`, the location of the row that it answers

    @property
    def location(self) -> str:
        """The row's file and line, such as "chats.jsonl:12"."""
        return f"{self.source}/{self.file}:{self.line}" if self.file else f"{self.source}:{self.line}"


def images_of(content: Content) -> list[Image]:
    if isinstance(content, Tokens):
        return [span.image for span in content.images]
    return content.images if isinstance(content, Chat) else []


def image_text(image: Image) -> str:
    return _IMAGE_TEXT.format(image.key)


def count_unread(rows: Iterable[Row]) -> dict[str, int]:
    """For each field that was not read, count the rows in which it has a value."""
    return dict(Counter(name for row in rows for name in row.unread))


def as_context(messages: Iterable[Message]) -> list[Message]:
    """Return the messages with every assistant message excluded from the loss."""
    return [replace(message, learn=False) if message.role == "assistant" else message for message in messages]


def is_filled(value: object) -> bool:
    """Whether a value has content. Null, NaN and blank text are empty, as are lists and objects of only those."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    if isinstance(value, dict | list):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def as_boolean(value: object) -> bool | None:
    """Read a boolean, or the text "true" or "false" as in a CSV cell. Returns None for any other value."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def learn_flag(key: str, value: object) -> bool | None:
    """Read a message's flag, such as `loss` or `masked`, and return whether the message is to be learned.

    Returns None if `key` is not such a flag, or if its value is not boolean.
    """
    if key not in _LEARN_FLAGS:
        return None
    flag = bool(value) if value in (0, 1) else as_boolean(value)
    return None if flag is None else flag == _LEARN_FLAGS[key]


def list_fields(names: Iterable[str]) -> str:
    """Format field names for an error message, in at most 300 characters."""
    return ", ".join(map(repr, names))[:300] or "none"
