"""Recognise a raw row's shape from its fields, and read its content.

A shape is one of the usual layouts of training data, such as `messages`, ShareGPT or Alpaca.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cachepipe.config.data import FieldNames, Shape
from cachepipe.data.reading.fields import RowFields, RowState
from cachepipe.data.reading.logs import (
    adopt_request,
    find_request,
    find_response,
    read_log,
    refuse_lone_response,
    rejection_along,
    rejection_of,
    take_request,
)
from cachepipe.data.reading.messages import (
    has_speaker,
    history_messages,
    is_history,
    is_message_list,
    read_exchange,
    read_messages,
    read_template_kwargs,
    read_tools,
    refuse_python_messages,
)
from cachepipe.data.reading.parts import read_text
from cachepipe.data.reading.paths import Place, find
from cachepipe.data.reading.raw_rows import (
    BadRowError,
    MissingFieldError,
    decode_json,
    decode_json_list,
    is_empty,
    refuse_media,
)
from cachepipe.data.reading.row_images import listing_field, read_row_images, refuse_images_in, row_fields, with_images
from cachepipe.data.reading.token_ids import read_tokens
from cachepipe.data.rows import BAD_LABEL, Chat, Content, Message, Skipped, Text, as_boolean, is_filled, list_fields

# The fields that each shape needs. A row has the first shape whose fields are all non-empty.
_SHAPES: dict[Shape, tuple[str, ...]] = {
    "tokens": ("input_ids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "exchange": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
}
# Other usual names, for a row that has none of those above.
_OTHER_CHATS = ("conversation", "contents")
_TRACES = ("trajectory", "traj", "trace", "history", "steps", "turns", "dialog", "dialogue", "chat", "input")
_OTHER_EXCHANGES = (
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("problem", "solution"),
    ("input", "output"),
)
_OTHER_SYSTEMS = ("systeminstruction", "system_instruction", "system_prompt")
_LABELS = ("label", "kto_tag")
_LIST_FIELDS = frozenset({"input_ids", "loss_mask", "labels", "messages", "conversations", "history"})


def read_content(
    raw_row: Mapping[str, Any], names: FieldNames, *, cells_are_text: bool = False, state: RowState | None = None
) -> Content:
    """Read the content of one raw row. Raises BadRowError if it has no known shape or breaks that shape's rules.

    With `cells_are_text`, as in CSV, lists are JSON text and an empty cell is an absent value. `state` records which
    fields were read.
    """
    if all(map(is_empty, raw_row.values())):
        return Skipped("blank_content")
    if cells_are_text:
        raw_row = _decode_cells(raw_row, names)
    return _ShapeReader(raw_row, names, cells_are_text, state or RowState()).read()


class _ShapeReader:
    """Reads one row that is not blank."""

    def __init__(self, raw_row: Mapping[str, Any], names: FieldNames, cells_are_text: bool, state: RowState) -> None:
        self._names, self._cells_are_text, self._state = names, cells_are_text, state
        self._row = RowFields(raw_row, names.field_paths, state)
        self._fields = self._row.values
        self._rejection = ""  # set if the reply comes from a failed or truncated API response

    def read(self) -> Content:
        names, fields = self._names, self._fields
        first = names.messages_field or next(iter(names.prompt_fields), "")
        if nested := self._state.moved.get(first.lower()):
            adopt_request(nested, self._row)
        if names.named_shape is None and (logged := read_log(self._row, cells_are_text=self._cells_are_text)):
            refuse_media(fields)
            self._rejection = logged.rejection
            return self._chat(logged.messages)
        shape = names.named_shape or _recognise_shape(fields)
        if shape != "text" or names.named_shape is None:
            refuse_media(fields)
        if shape is None:
            return self._read_other_names()
        if shape in ("exchange", "alpaca"):
            return self._read_prompt_and_reply(shape)
        name = names.text_field or names.messages_field or _SHAPES[shape][0]
        value = self._row.require(name)
        if shape == "text":
            refuse_images_in(text := read_text(value, name, self._state), name, self._state)
            is_named = names.named_shape and not self._state.image_field  # the user has asked for the text alone
            if not is_named and (listed := listing_field(fields, row_fields(self._state))):
                raise BadRowError(
                    f"it has `{listed}` beside plain text, and an image needs a chat. Give it a prompt and a reply, or "
                    f"put `{listed}` in data.ignore_fields"
                )
            return Text(text)
        if shape == "tokens":
            return Skipped("blank_content") if value is None else read_tokens(fields, self._state)
        return self._chat(self._messages(name), bare_functions=shape == "sharegpt")

    def _messages(self, name: str) -> list[Message]:
        return read_messages(decode_json_list(self._row.take(name), name), name, self._state)

    def _side(self, name: str) -> object:
        """Return a prompt or a reply: text, or a list of messages. In a table, that list is its JSON text."""
        value = self._row.take(name)
        if self._cells_are_text:
            refuse_python_messages(value, name)
            decoded = decode_json_list(value, name)
            return decoded if is_message_list(decoded) else value
        return [value] if isinstance(value, dict) and has_speaker([value]) else value

    def _reply(self, name: str) -> object:
        """Return the reply in a field. The field may also hold a whole API response, or be nested in one."""
        reply = self._side(name)
        if name.lower() in self._state.moved or isinstance(reply, dict):
            place = self._row.place(name)
            assert place
            if isinstance(place.value, dict) and (response := find_response(place)):
                reply, self._rejection = response.reply, response.rejection
            else:
                self._rejection = rejection_along(place)
        return reply

    def _chat_field(self, *names: str) -> str | None:
        """Return the first of these fields that holds messages."""
        return next(
            (name for name in names if self._row.is_available(name) and has_speaker(decode_json(self._fields[name]))),
            None,
        )

    def _other_exchange(self, reply_name: str | None) -> tuple[str, str] | None:
        """Return the names of the row's prompt and reply fields, if they are one of `_OTHER_EXCHANGES`.

        A row that has only a `question` is a bare prompt.
        """
        fields, context_field = self._fields, self._state.context_field
        pairs = [(prompt, reply_name or reply) for prompt, reply in _OTHER_EXCHANGES if prompt != context_field]
        pairs = [pair for pair in pairs if pair[0] in fields and pair[0] != pair[1].lower()]
        whole = [(prompt, reply) for prompt, reply in pairs if reply.lower() in fields]
        filled = [(prompt, reply) for prompt, reply in whole if is_filled(fields[prompt])]
        replied = [(prompt, reply) for prompt, reply in filled if is_filled(fields[reply.lower()])]
        return next(iter(replied or filled or whole or (pairs[:1] if fields.keys() == {"question"} else [])), None)

    def _read_other_names(self) -> Chat:
        if name := self._chat_field(*_OTHER_CHATS):
            return self._chat(self._messages(name))
        if pair := self._other_exchange(None):
            return self._chat(self._exchange(self._side(pair[0]), pair[0], self._reply(pair[1]), pair[1]))
        if name := self._chat_field(*_TRACES):
            if tools := find(self._row.row, "agent.tool_definitions"):  # ATIF's
                self._row.move(tools, "tools")
            place = self._row.place(name)
            assert place
            return self._chat(read_messages(take_request(place, self._row), name, self._state))
        if name := next((name for name in ("conversation", "history") if self._has_history(name)), None):
            return self._chat(self._history(name))
        refuse_lone_response(self._row)
        if listed := listing_field(self._fields, row_fields(self._state)):
            texts = {name for name, value in self._fields.items() if isinstance(value, str | list | dict) and value}
            if texts <= {listed, "id", "label"}:  # any other text might be a prompt or a reply
                return self._chat([Message("user", "")])
        raise MissingFieldError(
            f"no field to read; fields found: {list_fields(self._row.row.value)}. A row needs `text`, `messages`, "
            "`conversations`, `prompt` and `completion`, `instruction` and `output`, `question` and `answer`, or "
            "`input_ids`. For other names, set data.text_field, data.messages_field, or data.prompt_field and "
            "data.reply_field. Each takes a path such as `data.messages`"
            + ". If the image is the whole prompt, add an empty `prompt`"
            * bool(listed)
        )

    def _read_prompt_and_reply(self, shape: Shape) -> Chat:
        names, fields = self._names, self._fields
        listed = [names.prompt_field] if isinstance(names.prompt_field, str) else names.prompt_field
        if listed and listed[0].lower() not in fields:
            listed = names.prompt_fields
        reply_name = self._reply_name(shape, listed or [])
        reply = self._reply(reply_name)
        if listed and len(listed) > 1:
            return self._chat(self._exchange(self._joined(listed), listed[0], reply, reply_name))
        if shape == "exchange" and self._is_alpaca(listed[0] if listed else None, reply_name):
            shape = "alpaca"
        name = listed[0] if listed else _SHAPES[shape][0]
        lacks_prompt = not listed and shape == "exchange" and name not in fields
        if lacks_prompt and (chat := self._read_without_prompt(reply, reply_name)):
            return chat
        self._row.require(name)
        if shape == "alpaca":
            return self._chat(self._alpaca(self._side(name), reply, reply_name))
        return self._chat(self._exchange(self._side(name), name, reply, reply_name))

    def _reply_name(self, shape: Shape, prompt_names: list[str]) -> str:
        """Return the reply's field: the one in the settings, or else the usual partner of the prompt's."""
        if self._names.reply_field or shape == "alpaca":
            return self._names.reply_field or "output"
        if prompt_names and is_empty(self._fields.get("completion")):
            lowered = list(map(self._last_key, prompt_names))
            for prompt, reply in (_SHAPES["alpaca"], *_OTHER_EXCHANGES):
                fits = prompt in lowered and reply not in lowered and isinstance(self._fields.get(reply), str)
                if fits and self._row.is_available(reply):
                    return reply
        return "completion"

    def _is_alpaca(self, prompt_name: str | None, reply_name: str) -> bool:
        """Whether a row read as a prompt and a reply is really Alpaca, whose prompt has several fields."""
        fields = self._fields
        if prompt_name is None:
            has_instruction = is_empty(fields.get("prompt")) and not is_empty(fields.get("instruction"))
            return self._names.shape is None and has_instruction
        if self._last_key(prompt_name) != "instruction":
            return False
        if any(not is_empty(fields.get(name)) for name in {"input", "history"} - {reply_name.lower()}):
            return True
        return isinstance(fields.get("instruction"), str) and self._has_alpaca_context()

    def _last_key(self, name: str) -> str:
        """Return a field's name in lower case, without the path to it."""
        return str(place.steps[-1] if (place := self._state.moved.get(name.lower())) else name).lower()

    def _has_alpaca_context(self) -> bool:
        return self._row.is_available("context") and isinstance(self._fields["context"], str)

    def _joined(self, names: list[str]) -> str:
        """Join the texts of several fields with blank lines. A row needs only one of them."""
        if not any(name.lower() in self._fields for name in names):
            self._row.require(names[0])
        return _paragraphs([read_text(self._row.take(name), name, self._state) for name in names])

    def _read_without_prompt(self, reply: object, reply_name: str) -> Chat | None:
        """Read a row that has a named reply field but no `prompt`. Returns None if no prompt is found."""
        state = self._state
        if is_message_list(reply) and (whole := read_messages(reply, reply_name, state))[0].role != "assistant":
            return self._chat(whole)
        if name := self._chat_field("messages", "conversations", *_OTHER_CHATS):
            if is_empty(reply):
                return self._chat(self._messages(name), bare_functions=name == "conversations")
            if self._messages(name)[-1].role == "assistant":
                raise BadRowError(f"`{name}` ends with a reply, and `{reply_name}` is another. Keep one of them")
            messages = self._exchange(decode_json(self._row.take(name)), name, reply, reply_name)
            return self._chat(messages, bare_functions=name == "conversations")
        if request := find_request(self._row.row):
            return self._chat(self._exchange(take_request(request, self._row), request.name, reply, reply_name))
        if pair := self._other_exchange(self._names.reply_field):
            return self._chat(self._exchange(self._side(pair[0]), pair[0], self._reply(pair[1]), pair[1]))
        return None

    def _exchange(self, prompt: object, prompt_name: str, reply: object, reply_name: str) -> list[Message]:
        """Read `history`, then a prompt and a reply. If the prompt is a list of messages, skip `history`."""
        has_history = not has_speaker(prompt) and self._has_history("history") and self._state.revises()
        earlier = self._history("history") if has_history else []
        return earlier + read_exchange(prompt, prompt_name, reply, reply_name, self._state)

    def _has_history(self, name: str) -> bool:
        return self._row.is_available(name) and is_history(self._fields[name])

    def _history(self, name: str) -> list[Message]:
        return read_messages(history_messages(self._row.take(name), name), name, self._state)

    def _alpaca(self, instruction: object, output: object, output_name: str) -> list[Message]:
        """Read the exchanges in `history`, then `instruction`, `input` and `context` as one prompt, then the output."""
        state = self._state
        fields = {name: value for name, value in self._fields.items() if name != output_name.lower()}
        earlier = self._history("history") if self._row.is_available("history") else []
        parts = [read_text(instruction, "instruction", state), read_text(state.take(fields, "input"), "input", state)]
        parts += [self._row.take("context")] if self._has_alpaca_context() else []
        return earlier + self._exchange(_paragraphs(parts), "instruction", output, output_name)

    def _chat(self, messages: list[Message], *, bare_functions: bool = False) -> Chat:
        """Build a chat from the messages and the row's system prompt, tools, label and template variables."""
        fields, state = self._fields, self._state
        given = state.take(fields, "system")
        if self._cells_are_text and find(Place(given), "[0].text") and state.revises():  # Anthropic's list of parts
            given = decode_json(given)
        system = read_text(given, "system", state)
        if not system.strip() and not any(first.role in ("system", "developer") for first in messages[:1]):
            system = self._other_system()
        if system.strip() and not any(first.role == "system" and first.content == system for first in messages[:1]):
            messages = [Message("system", system), *messages]
        messages = with_images(messages, read_row_images(fields, state), state)
        rejection = self._rejection or self._own_rejection(messages)
        chat = Chat(tuple(messages), self._tools(bare_functions), read_template_kwargs(fields, state), rejection)
        for name in filter(self._row.is_available, _LABELS):
            if (label := as_boolean(fields[name])) is not None:
                state.used.add(name)
                return replace(chat, rejected=rejection if label else BAD_LABEL)
        return chat

    def _tools(self, bare_functions: bool) -> list[dict[str, Any]] | None:
        fields, state = self._fields, self._state
        tools = read_tools(state.take(fields, "tools"), state, bare_functions=bare_functions)
        tools = tools or read_tools(state.take(fields, "functions"), state, bare_functions=True)
        if not tools and "toolconfig" in fields:  # Bedrock's
            listed = Place(decode_json(fields["toolconfig"])).get("tools")
            if listed and state.revises():
                state.used.add("toolconfig")
                return read_tools(listed, state, bare_functions=False)
        return tools

    def _own_rejection(self, messages: list[Message]) -> str:
        """Return the reason to reject a chat, if the row or a learned reply has a bad `finish_reason`."""
        if not (replies := [message.extras for message in messages if message.role == "assistant" and message.learn]):
            return ""
        self._state.used.add("finish_reason")
        rejection = next(filter(None, map(rejection_of, [self._fields, *replies])), "")
        return rejection if rejection and self._state.revises() else ""

    def _other_system(self) -> str:
        """Read a system prompt under another name, as text or Gemini's `parts`. Returns "" if none."""
        for name in filter(self._row.is_available, _OTHER_SYSTEMS):
            value = self._fields[name]
            parts = wrapper.get("parts") if isinstance(wrapper := decode_json(value), dict) else value
            with suppress(BadRowError):
                if text := read_text(parts, name, RowState()):
                    self._state.used.add(name)
                    return text
        return ""


def _paragraphs(parts: list[str]) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _decode_cells(raw_row: Mapping[str, Any], names: FieldNames) -> dict[str, Any]:
    """Turn empty cells into nulls, and parse the JSON in the fields that hold lists."""
    list_names = _LIST_FIELDS | {names.messages_field.lower()} if names.messages_field else _LIST_FIELDS
    cells = {key: cell or None for key, cell in raw_row.items()}
    return {key: decode_json_list(cell, key) if key.lower() in list_names else cell for key, cell in cells.items()}


def _recognise_shape(fields: Mapping[str, Any]) -> Shape | None:
    """Return the first shape whose fields are all non-empty.

    Failing that, return the first shape with some non-empty field (a bare prompt, for example), and then the first
    whose main field is present but empty.
    """
    filled = {key for key, value in fields.items() if not is_empty(value)}
    for shape, needed in _SHAPES.items():
        if shape != "text" and filled.issuperset(needed):
            return shape
    candidates = [shape for shape, needed in _SHAPES.items() if needed[0] in fields]
    if "text" in filled:
        # If the row has both a prompt field and a reply field, `text` is just a copy of them. But a `prompt` without a
        # reply field may only record how the text was generated, so in that case `text` is read.
        candidates = [shape for shape in ("exchange", "alpaca", "text") if fields.keys() >= set(_SHAPES[shape])]
    partly_filled = [shape for shape in candidates if filled.intersection(_SHAPES[shape])]
    return next(iter(partly_filled or candidates), None)
