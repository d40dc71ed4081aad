"""Recognise the shape of a record from its fields, and read it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cachepipe.config.rendering import FieldNames, Shape
from cachepipe.data.content import BadRowError, Chat, Content, Message, Skipped, Text
from cachepipe.data.fields import decoded, is_empty, list_fields, lowered, refuse_media
from cachepipe.data.messages import is_message_list, read_messages, read_text
from cachepipe.data.token_rows import read_tokens
from cachepipe.data.tools import read_tools

# In order of precedence: the fields without which a row is not of that shape.
_SHAPES: dict[Shape, tuple[str, ...]] = {
    "tokens": ("input_ids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "exchange": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
}
_LIST_FIELDS = frozenset({"input_ids", "loss_mask", "labels", "messages", "conversations", "history"})


def read_record(record: Mapping[str, Any], names: FieldNames, *, cells_are_text: bool = False) -> Content:
    """The content of one record. With `cells_are_text`, lists are JSON text and an empty cell is an absent value."""
    if all(map(is_empty, record.values())):
        return Skipped("blank_content")
    if cells_are_text:
        record = _from_cells(record, names)
    fields = lowered(record)
    shape = names.named_shape or _recognise(fields)
    if shape != "text" or names.named_shape is None:
        refuse_media(fields)
    if shape is None:
        raise BadRowError(
            f"no field to read; fields found: {list_fields(record)}. A row needs `text`, `messages`, `conversations`, "
            "`prompt` and `completion`, `instruction` and `output`, or `input_ids`. For other names, set "
            "data.text_field, data.messages_field, or data.prompt_field and data.reply_field"
        )
    name = names.text_field or names.messages_field or names.prompt_field or _SHAPES[shape][0]
    if name.lower() not in fields:
        raise BadRowError(f"no field {name!r}; fields found: {list_fields(record)}. Correct the name or the row")
    value = _value(record, fields, name)

    if shape == "text":
        return Text(read_text(value, name))
    if shape == "tokens":
        return Skipped("blank_content") if value is None else read_tokens(fields)
    if shape == "exchange":
        reply = names.reply_field or "completion"
        messages = _exchange(value, name, _value(record, fields, reply), reply)
    elif shape == "alpaca":
        messages = _alpaca(fields)
    else:
        messages = read_messages(value, name)
    return _chat(messages, fields, shape)


def _from_cells(record: Mapping[str, Any], names: FieldNames) -> dict[str, Any]:
    lists = _LIST_FIELDS | {names.messages_field.lower()} if names.messages_field else _LIST_FIELDS
    values = {}
    for key, cell in record.items():
        value = decoded(cell) if cell and cell.lstrip().startswith("[") else cell
        values[key] = (value if key.lower() in lists or is_message_list(value) else cell) if cell else None
    return values


def _recognise(fields: Mapping[str, Any]) -> Shape | None:
    """The first shape that the row fills; else one that it half fills, such as a bare prompt; else an empty one."""
    filled = {key for key, value in fields.items() if not is_empty(value)}
    for shape, needed in _SHAPES.items():
        if filled.issuperset(needed):
            return shape
    present = [shape for shape, needed in _SHAPES.items() if needed[0] in fields]
    half_filled = [shape for shape in present if filled.intersection(_SHAPES[shape])]
    return next(iter(half_filled or present), None)


def _value(record: Mapping[str, Any], fields: Mapping[str, Any], name: str) -> Any:
    """The exact name comes first, so the user can choose between two that differ only in case."""
    return fields.get(name.lower()) if record.get(name) is None else record[name]


def _exchange(prompt: object, prompt_name: str, reply: object, reply_name: str) -> list[Message]:
    """Each side is text or a list of messages. Assistant turns within the prompt are not learned."""
    if is_message_list(prompt):
        given = read_messages(prompt, prompt_name)
        messages = [replace(message, learn=False) if message.role == "assistant" else message for message in given]
    else:
        messages = [Message("user", read_text(prompt, prompt_name))]
    if is_message_list(reply):
        return messages + read_messages(reply, reply_name)
    return messages if reply is None else [*messages, Message("assistant", read_text(reply, reply_name))]


def _alpaca(fields: Mapping[str, Any]) -> list[Message]:
    history = fields.get("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRowError("`history` must be a list of [instruction, output] pairs")
    parts = [read_text(fields.get(name), name) for name in ("instruction", "input")]
    prompt = "\n\n".join(part for part in parts if part.strip())
    earlier = [message for asked, reply in history for message in _exchange(asked, "history", reply, "history")]
    return earlier + _exchange(prompt, "instruction", fields.get("output"), "output")


def _chat(messages: list[Message], fields: Mapping[str, Any], shape: Shape) -> Chat:
    system = read_text(fields.get("system"), "system")
    if system.strip() and not any(first.role == "system" and first.content == system for first in messages[:1]):
        messages = [Message("system", system), *messages]
    tools = read_tools(fields.get("tools"), bare_functions=shape == "sharegpt")
    return Chat(tuple(messages), tools or read_tools(fields.get("functions"), bare_functions=True))
