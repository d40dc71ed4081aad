"""Turn a raw row into a `Row`: recognise its shape from its fields, and read its content.

A shape is one of the usual layouts of training data, such as `messages`, ShareGPT or Alpaca.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cachepipe.config.data import FieldNames, Shape
from cachepipe.data.reading.messages import (
    has_speaker,
    is_message_list,
    read_messages,
    read_text,
    read_tools,
    refuse_python_messages,
)
from cachepipe.data.reading.raw_rows import (
    BadRowError,
    RawRow,
    decode_json_list,
    is_empty,
    lowercase_keys,
    refuse_media,
    too_deep_error,
)
from cachepipe.data.reading.token_ids import read_tokens
from cachepipe.data.rows import Chat, Content, Message, Row, Skipped, Text, as_context, list_fields
from cachepipe.errors import InputError

log = logging.getLogger(__name__)


# The fields that each shape needs. A row has the first shape that it fills.
_SHAPES: dict[Shape, tuple[str, ...]] = {
    "tokens": ("input_ids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "exchange": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
}
_LIST_FIELDS = frozenset({"input_ids", "loss_mask", "labels", "messages", "conversations", "history"})


MAX_WARNINGS = 5
_MAX_SEEN_FIELDS = 1000


@dataclass
class RowParser:
    """Parses the raw rows of one file or stream, and reports or skips the broken ones."""

    source: str  # the source's name for display
    file: str  # the file's name within a source of several files, or empty
    location: str  # the path or URL, for messages
    names: FieldNames
    skip_bad_rows: bool
    cells_are_text: bool = False  # true for CSV and TSV
    context_field: str | None = None
    warnings_left: int = MAX_WARNINGS
    seen_fields: dict[str, None] = field(default_factory=dict)  # an ordered set, for `check_named_fields`

    def rules(self) -> tuple[object, ...]:
        """The settings that decide what a row becomes."""
        return self.names.named(), self.skip_bad_rows, *filter(None, [self.context_field])

    def parse(self, number: int, raw_row: RawRow) -> Row:
        """Parse one row. A broken one raises InputError, or with `skip_bad_rows` becomes a `Skipped` row."""
        try:
            if isinstance(raw_row, BadRowError):
                raise raw_row
            context, others = _take_context(raw_row, self.context_field) if self.context_field else ("", raw_row)
            content = read_content(others, self.names, cells_are_text=self.cells_are_text)
            self._note_fields(raw_row)
            return Row(self.source, number, tuple(raw_row), content, self.file, context)
        except (BadRowError, RecursionError) as error:
            problem = f"{self.location}:{number}: {error if isinstance(error, BadRowError) else too_deep_error()}."
            if self.cells_are_text and "no field" in problem:
                problem += " The first line must name the columns, with no title above it."
        if not self.skip_bad_rows:
            raise InputError(f"{problem} To skip and count such rows, set data.skip_bad_rows.")
        if self.warnings_left:
            self.warnings_left -= 1
            log.warning("Skipping %s%s", problem, "" if self.warnings_left else " Further ones will only be counted.")
        return Row(self.source, number, (), Skipped("bad_row"), self.file)

    def check_named_fields(self) -> None:
        """Raise InputError if no row parsed so far has the field that `reply_field` or `context_field` names.

        Any one row may lack these, so a misspelt name shows only in the whole file. A file with just one field may hold
        bare prompts, and so needs no reply.
        """
        seen = {name.strip().casefold() for name in self.seen_fields}
        named = {"reply_field": len(seen) > 1 and self.names.reply_field, "teacher_context_field": self.context_field}
        for key, name in named.items():
            if name and seen and name.casefold() not in seen:
                raise InputError(
                    f"{self.location}: no row has the field {name!r}; fields found: {list_fields(self.seen_fields)}. "
                    f"Correct data.{key}."
                )

    def _note_fields(self, raw_row: dict[str, Any]) -> None:
        """Remember a row's field names. To bound memory, only the named ones are added past _MAX_SEEN_FIELDS."""
        if named := [name for name in (self.names.reply_field, self.context_field) if name]:
            is_full = len(self.seen_fields) >= _MAX_SEEN_FIELDS
            self.seen_fields.update(dict.fromkeys(raw_row.keys() & named if is_full else raw_row))


def _take_context(raw_row: dict[str, Any], name: str) -> tuple[str, dict[str, Any]]:
    """Return a row's text for the teacher, and the row without it, if a shape would show that field to the student."""
    value = _field_value(raw_row, lowercase_keys(raw_row), name)
    if isinstance(value, int | float):  # an answer is often a number, and pandas writes a missing value as NaN
        value = None if value != value else json.dumps(value)
    if isinstance(value, list) and all(isinstance(part, str) for part in value):  # such as passages or steps
        value = "\n\n".join(value)
    if name.lower() in ("system", "input"):
        raw_row = {key: each for key, each in raw_row.items() if key.lower() != name.lower()}
    return read_text(value, name), raw_row


def read_content(raw_row: Mapping[str, Any], names: FieldNames, *, cells_are_text: bool = False) -> Content:
    """Read the content of one raw row. Raises BadRowError if it has no known shape or breaks that shape's rules.

    With `cells_are_text`, as in CSV, lists are JSON text and an empty cell is an absent value.
    """
    if all(map(is_empty, raw_row.values())):
        return Skipped("blank_content")
    if cells_are_text:
        raw_row = _decode_cells(raw_row, names)
    fields = lowercase_keys(raw_row)
    shape = names.named_shape or _recognise_shape(fields)
    if shape != "text" or names.named_shape is None:
        refuse_media(fields)
    if shape is None:
        raise BadRowError(
            f"no field to read; fields found: {list_fields(raw_row)}. A row needs `text`, `messages`, `conversations`, "
            "`prompt` and `completion`, `instruction` and `output`, or `input_ids`. For other names, set "
            "data.text_field, data.messages_field, or data.prompt_field and data.reply_field"
        )
    reply_name = names.reply_field or ("output" if shape == "alpaca" else "completion")
    if shape == "exchange" and _is_alpaca(fields, names):
        shape = "alpaca"
    name = names.text_field or names.messages_field or names.prompt_field or _SHAPES[shape][0]
    if name.lower() not in fields:
        raise BadRowError(f"no field {name!r}; fields found: {list_fields(raw_row)}. Correct the name or the row")
    value = _field_value(raw_row, fields, name)

    if shape == "text":
        return Text(read_text(value, name))
    if shape == "tokens":
        return Skipped("blank_content") if value is None else read_tokens(fields)
    if shape in ("messages", "sharegpt"):
        return _build_chat(read_messages(decode_json_list(value, name), name), fields, shape)
    reply = _field_value(raw_row, fields, reply_name)
    if cells_are_text:
        value, reply = _text_or_messages(value, name), _text_or_messages(reply, reply_name)
    if shape == "alpaca":
        return _build_chat(_read_alpaca(value, reply, reply_name, fields), fields, shape)
    return _build_chat(_read_exchange(value, name, reply, reply_name), fields, shape)


def _decode_cells(raw_row: Mapping[str, Any], names: FieldNames) -> dict[str, Any]:
    """Turn empty cells into nulls, and parse the JSON in the fields that hold lists."""
    list_names = _LIST_FIELDS | {names.messages_field.lower()} if names.messages_field else _LIST_FIELDS
    cells = {key: cell or None for key, cell in raw_row.items()}
    return {key: decode_json_list(cell, key) if key.lower() in list_names else cell for key, cell in cells.items()}


def _text_or_messages(cell: object, name: str) -> object:
    """Read a prompt or reply cell: a list of messages if its text is one in JSON, else the text itself."""
    refuse_python_messages(cell, name)
    value = decode_json_list(cell, name)
    return value if is_message_list(value) else cell


def _is_alpaca(fields: Mapping[str, Any], names: FieldNames) -> bool:
    """Whether a row that the settings call an exchange is an Alpaca row, whose prompt has several parts."""
    if names.prompt_field is None:
        return names.shape is None and is_empty(fields.get("prompt")) and not is_empty(fields.get("instruction"))
    others = {"input", "history"} - {(names.reply_field or "").lower()}
    return names.prompt_field.lower() == "instruction" and any(not is_empty(fields.get(name)) for name in others)


def _recognise_shape(fields: Mapping[str, Any]) -> Shape | None:
    """Return the first shape that the row fills.

    Failing that, return the first that it half fills, as a bare prompt does, and then one whose field is there but
    empty.
    """
    filled = {key for key, value in fields.items() if not is_empty(value)}
    for shape, needed in _SHAPES.items():
        if shape != "text" and filled.issuperset(needed):
            return shape
    candidates = [shape for shape, needed in _SHAPES.items() if needed[0] in fields]
    if "text" in filled:
        # Beside an exchange with one side empty, `text` is only a copy of it. But a `prompt` with no field for the
        # reply may only say how the text was made, so there the text is read.
        candidates = [shape for shape in ("exchange", "alpaca", "text") if fields.keys() >= set(_SHAPES[shape])]
    partly_filled = [shape for shape in candidates if filled.intersection(_SHAPES[shape])]
    return next(iter(partly_filled or candidates), None)


def _field_value(raw_row: Mapping[str, Any], fields: Mapping[str, Any], name: str) -> Any:
    """Look up a field in any letter case. The exact name wins, so users can choose between two that differ in case."""
    return fields.get(name.lower()) if raw_row.get(name) is None else raw_row[name]


def _read_exchange(prompt: object, prompt_name: str, reply: object, reply_name: str) -> list[Message]:
    """Read a prompt and a reply, each text or a list of messages. Assistant turns in the prompt are not learned."""
    if has_speaker(prompt):
        messages = as_context(read_messages(prompt, prompt_name))
    else:
        messages = [Message("user", read_text(prompt, prompt_name))]
    if has_speaker(reply):
        return messages + read_messages(reply, reply_name)
    return messages if reply is None else [*messages, Message("assistant", read_text(reply, reply_name))]


def _read_alpaca(instruction: object, output: object, output_name: str, fields: Mapping[str, Any]) -> list[Message]:
    """Read an Alpaca row: the pairs in `history`, then `instruction` and `input` as one prompt, then the output."""
    fields = {name: value for name, value in fields.items() if name != output_name.lower()}
    history = decode_json_list(fields.get("history"), "history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRowError("`history` must be a list of [instruction, output] pairs")
    parts = [read_text(instruction, "instruction"), read_text(fields.get("input"), "input")]
    prompt = "\n\n".join(part for part in parts if part.strip())
    earlier = [message for asked, reply in history for message in _read_exchange(asked, "history", reply, "history")]
    return earlier + _read_exchange(prompt, "instruction", output, output_name)


def _build_chat(messages: list[Message], fields: Mapping[str, Any], shape: Shape) -> Chat:
    """Make a chat of the messages and the row's `system`, `tools` and `functions` fields."""
    system = read_text(fields.get("system"), "system")
    if system.strip() and not any(first.role == "system" and first.content == system for first in messages[:1]):
        messages = [Message("system", system), *messages]
    tools = read_tools(fields.get("tools"), bare_functions=shape == "sharegpt")
    return Chat(tuple(messages), tools or read_tools(fields.get("functions"), bare_functions=True))
