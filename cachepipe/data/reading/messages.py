"""Read chat messages, histories, tool calls and tool schemas in the many formats that data sets use.

All are converted to the one format that chat templates expect. Throughout, `name` is the field being read, for error
messages.
"""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cachepipe.core.images import Image
from cachepipe.data.reading.fields import RowState
from cachepipe.data.reading.parts import read_parts, read_text
from cachepipe.data.reading.providers import implied_role, openai_messages, openai_tools
from cachepipe.data.reading.raw_rows import (
    BadRowError,
    decode_json,
    decode_json_list,
    lowercase_keys,
    refuse_media,
    without_nulls,
)
from cachepipe.data.reading.row_images import IMAGE_FIELDS, read_listed, refuse_images_in
from cachepipe.data.rows import (
    MESSAGE_KEY,
    TEMPLATE_KWARGS,
    Chat,
    Message,
    ToolCall,
    as_context,
    learn_flag,
    list_fields,
)

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_CALL_ROLES = ("function_call", "tool_call")
_SHAREGPT_RESULTS = ("observation", "function_response", "tool_response")
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", *_SHAREGPT_RESULTS), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_READ_KEYS = frozenset({"role", "from", "content", "value", "tool_calls", "function_call", "weight", *_REASONING_KEYS})
_BODY_KEYS = ("content", "value", "tool_calls", "function_call", *_REASONING_KEYS)
# These recognise messages as Python prints them. Parsing would fail on pandas' arrays, which print without commas.
_PYTHON_LIST = re.compile(r"\s*\[\s*\{\s*'")
_PYTHON_ROLE = re.compile(rf"'(role|from)':\s*'({'|'.join(_ROLES)})'", re.IGNORECASE)
_PYTHON_BODY = re.compile(rf"'({'|'.join(_BODY_KEYS)})':", re.IGNORECASE)

_PAIR_KEYS = (
    *(("human", "assistant"), ("user", "assistant"), ("user", "bot"), ("query", "response"), ("prompt", "response")),
    *(("question", "answer"), ("instruction", "output"), ("input", "output"), ("prompt", "completion")),
)
_PYTHON_PAIRS = re.compile(r"""\s*\[\s*(array\()?[\[(]\s*['"]""")


def read_messages(items: object, name: str, state: RowState) -> list[Message]:
    """Read a list of messages, each with `role` and `content`, ShareGPT's `from` and `value`, or an API's form."""
    if items is None:
        return []
    if not isinstance(items, list):
        refuse_python_messages(items, name)
        raise BadRowError(f"`{name}` must be a list of messages, not {items!r:.40}")
    messages: list[Message] = []
    unanswered: deque[str] = deque()  # the tools that were called and have given no result yet
    for where, item in openai_messages(items, name, state):
        speaker, message = _read_message(item, where, state)
        if message.role == "assistant":
            if speaker in _CALL_ROLES and messages and _joins_previous(messages[-1], message):
                earlier = messages.pop()
                shared = [key for key, value in message.extras.items() if earlier.extras.get(key) == value]
                state.note_unread(message.extras, shared, MESSAGE_KEY)
                message = replace(earlier, tool_calls=earlier.tool_calls + message.tool_calls)
            unanswered = deque(call.name for call in message.tool_calls)
        elif speaker in _SHAREGPT_RESULTS and unanswered:  # some templates need the name of the tool
            message = replace(message, extras={"name": unanswered.popleft(), **message.extras})
        messages.append(message)
    return messages


def read_exchange(prompt: object, prompt_name: str, reply: object, reply_name: str, state: RowState) -> list[Message]:
    """Read a prompt and a reply, each text or a list of messages. Assistant turns in the prompt are not learned."""
    if has_speaker(prompt):
        messages = as_context(read_messages(prompt, prompt_name, state))
    else:
        messages = [Message("user", read_text(prompt, prompt_name, state))]
    if has_speaker(reply):
        replies = read_messages(reply, reply_name, state)
        # In preference data, `chosen` is often the whole chat, with the prompt in it again.
        start = int(replies[0].role == "system" and messages[0].role != "system")
        again = replies[start : start + len(messages)]
        if _said(again) == _said(messages):
            return [*replies[:start], *as_context(again), *replies[start + len(messages) :]]
        return messages + replies
    return messages if reply is None else [*messages, Message("assistant", read_text(reply, reply_name, state))]


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message.role, message.content.strip()) for message in messages]


def chat_fields(chat: Chat, *, inline_images: bool = False) -> dict[str, Any]:
    """Convert a chat to the fields of a raw row. Reading those fields gives the same chat again.

    Images are `data:` URLs in a list beside the messages. With `inline_images` they are in them, as OpenAI's API asks.
    """

    def part_fields(part: str | Image) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": part.data_url()}} if inline_images else {"type": "image"}

    def call_fields(call: ToolCall) -> dict[str, Any]:
        fields = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        return fields if call.id is None else fields | {"id": call.id}

    def message_fields(message: Message) -> dict[str, Any]:
        optional = {"reasoning_content": message.reasoning, "tool_calls": list(map(call_fields, message.tool_calls))}
        content = list(map(part_fields, message.parts())) if message.images else message.content
        fields = {"role": message.role, "content": None if message.null else content, **message.extras}
        return (
            fields | {key: value for key, value in optional.items() if value} | ({} if message.learn else {"weight": 0})
        )

    images = [] if inline_images else [image.data_url() for image in chat.images]
    beside = {"tools": chat.tools, TEMPLATE_KWARGS: chat.template_kwargs, "images": images}
    return {"messages": list(map(message_fields, chat.messages))} | {key: each for key, each in beside.items() if each}


def read_reply_message(fields: Mapping[str, Any]) -> Message:
    """Read the message of a chat completion, without the server's own keys. Raises ValueError if it is malformed."""
    said = {key: fields[key] for key in ("reasoning_content", "reasoning", "tool_calls") if fields.get(key)}
    try:
        (message,) = read_messages(
            [{"role": "assistant", "content": fields.get("content"), **said}], "message", RowState()
        )
    except BadRowError as error:
        raise ValueError(str(error)) from None
    return message


def read_template_kwargs(fields: Mapping[str, Any], state: RowState) -> dict[str, Any]:
    """Read a row's chat template variables, from an object or its JSON text. Other values stay unread."""
    variables = without_nulls(decode_json(fields[TEMPLATE_KWARGS])) if TEMPLATE_KWARGS in fields else None
    if not isinstance(variables, dict):
        return {}
    state.used.add(TEMPLATE_KWARGS)
    return variables


def is_message_list(value: object) -> bool:
    """Whether the JSON in a cell is a list of messages, rather than a text that happens to be JSON."""
    first = _first_item(value)
    if _speaker(first) is None:
        return "parts" not in first and implied_role(first) is not None
    return str(_speaker(first)).lower() in _ROLES and any(key in first for key in (*_BODY_KEYS, "parts"))


def has_speaker(value: object) -> bool:
    """Whether a value looks like a list of messages, valid or not, rather than a list of content parts."""
    first = _first_item(value)
    return (_speaker(first) or implied_role(first)) is not None


def refuse_python_messages(value: object, name: str) -> None:
    """Raise BadRowError for a string that holds messages as Python prints them."""
    if isinstance(value, str) and _is_python_messages(value):
        raise BadRowError(
            f"`{name}` holds messages as Python prints them, in single quotes, and not as JSON. Write the column with "
            "json.dumps, or save the table as JSON Lines or Parquet"
        )


def _first_item(value: object) -> dict[str, Any]:
    return lowercase_keys(value[0]) if isinstance(value, list) and value and isinstance(value[0], dict) else {}


def _speaker(fields: dict[str, Any]) -> object:
    return fields.get("role") or fields.get("from")


def _read_message(item: object, name: str, state: RowState) -> tuple[str, Message]:
    """Read one message. Returns its speaker (the role as the row spells it, in lower case) and the message."""
    if not isinstance(item, dict):
        raise BadRowError(f"`{name}` must be an object with `role` and `content`, not {item!r:.40}")
    fields = state.lowercase(item, MESSAGE_KEY)
    if state.ignored:
        fields = {key: value for key, value in fields.items() if MESSAGE_KEY + key not in state.ignored}
    if "parts" in fields and all(fields.get(key) is None for key in _BODY_KEYS):  # Gemini's
        fields["content"] = fields.pop("parts")
    extras = {key: value for key, value in fields.items() if key not in _READ_KEYS and value is not None}
    shown = ""
    if extras:
        refuse_media(extras, f"{name}.")
        shown = "".join(read_listed(extras, IMAGE_FIELDS, state, f"{name}."))  # as Ollama has them
        extras = {key: value for key, value in extras.items() if key not in IMAGE_FIELDS}
    reasoning_key = next(filter(fields.get, _REASONING_KEYS), None)
    calls_key = next(filter(fields.get, ("tool_calls", "function_call")), None)
    given = _speaker(fields)
    if not given or not ("content" in fields or "value" in fields or calls_key or reasoning_key):
        raise BadRowError(
            f"`{name}` needs `role` and `content`, or `from` and `value`; fields found: {list_fields(item)}"
        )
    if (speaker := str(given).lower()) not in _ROLES:
        raise BadRowError(f"`{name}` has the role {given!r:.40}. Use one of {', '.join(_ROLES)}")
    if fields.get("weight") not in (None, 0, 1):
        raise BadRowError(f"`{name}` has the `weight` {fields['weight']!r:.40}. Use 1 to learn a turn, or 0 not to")

    content_key = "content" if fields.get("content") is not None or "value" not in fields else "value"
    content, reasoning_parts = read_parts(fields.get(content_key), f"{name}.{content_key}", state)
    null = fields.get(content_key) is None
    calls = _read_calls(fields[calls_key], f"{name}.{calls_key}", state) if calls_key else ()
    if speaker in _CALL_ROLES and not calls:
        content, calls = _read_call_turn(content, f"{name}.{content_key}", state)
        null = not content
    reasoning = read_text(fields[reasoning_key], f"{name}.{reasoning_key}", state) if reasoning_key else ""
    used = ("role" if fields.get("role") else "from", content_key, calls_key, reasoning_key, "weight")
    if spare := [key for key in _READ_KEYS.intersection(fields) if key not in used]:
        read = [fields.get(key) for key in used if key]  # a second key often holds a copy
        state.note_unread({key: fields[key] for key in spare if fields[key] not in read}, (), MESSAGE_KEY)
    if reasoning_parts != reasoning:
        reasoning += reasoning_parts
    refuse_images_in(reasoning, name, state)
    learn = fields.get("weight") != 0
    if learn and _ROLES[speaker] == "assistant" and any(learn_flag(*pair) is False for pair in extras.items()):
        learn = False
    return speaker, Message(_ROLES[speaker], shown + content, reasoning, calls, extras, null, learn)


def _joins_previous(earlier: Message, call: Message) -> bool:
    """Whether a tool call belongs to the assistant message before it.

    ShareGPT writes a turn's text and each of its calls as separate messages, where templates expect one.
    """
    return earlier.role == "assistant" and earlier.learn == call.learn and not (call.content or call.reasoning)


def _read_calls(calls: object, name: str, state: RowState) -> tuple[ToolCall, ...]:
    """Read one tool call or a list of them, or the JSON text of either."""
    calls = decode_json(calls)
    return tuple(_read_call(call, name, state) for call in (calls if isinstance(calls, list) else [calls]))


def _read_call_turn(text: str, name: str, state: RowState) -> tuple[str, tuple[ToolCall, ...]]:
    """Split a ShareGPT `function_call` turn into its text and its calls.

    The calls are JSON, bare or in `<tool_call>` tags, and may follow reasoning in `<think>` tags.
    """
    thought, tag, rest = text.partition("</think>") if text.lstrip().startswith("<think>") else ("", "", text)
    if isinstance(decode_json(rest), str) and (tagged := _TAGGED_CALL.findall(rest)):
        return thought + tag + _TAGGED_CALL.sub("", rest).rstrip(), _read_calls(
            list(map(decode_json, tagged)), name, state
        )
    return thought + tag, _read_calls(rest, name, state)


def read_tools(value: object, state: RowState, *, bare_functions: bool) -> list[dict[str, Any]] | None:
    """Read the JSON schemas of a chat's tools. Returns None if there are none.

    With `bare_functions`, a schema may lack the `{"type": "function", "function": ...}` around it.
    """
    tools = without_nulls(decode_json(value))
    if not tools:
        return None
    if isinstance(tools, dict) and openai_tools(tools) != [tools]:  # Gemini's, without a list around it
        tools = [tools]
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRowError("`tools` must be a list of JSON schemas, or its JSON text")
    if (rewritten := [each for tool in tools for each in openai_tools(tool)]) != tools and state.revises():
        tools = rewritten
    for tool in tools:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        if isinstance(parameters := decode_json(function.get("parameters")), dict):
            function["parameters"] = without_nulls(parameters)
    return [{"type": "function", "function": tool} if bare_functions and "type" not in tool else tool for tool in tools]


def _read_call(call: object, name: str, state: RowState) -> ToolCall:
    """Read one tool call, with or without the `{"function": ...}` around it."""
    outer = lowercase_keys(call) if isinstance(call, dict) else {}
    function = lowercase_keys(outer["function"]) if isinstance(outer.get("function"), dict) else outer
    if not isinstance(function.get("name"), str):
        raise BadRowError(f'each call in `{name}` must be like {{"name": ..., "arguments": ...}}, in valid JSON')
    key = "arguments" if without_nulls(function.get("arguments")) else "parameters"
    if not without_nulls(function.get(key)):
        other = next((each for each in ("args", "input") if isinstance(function.get(each), dict | str)), None)
        key = other if other and without_nulls(function[other]) else key
    given = without_nulls(function.get(key)) or {}
    state.note_unread(outer | function, ("type", "id", "index", "function", "name", key), f"{MESSAGE_KEY}tool_calls[].")
    if not isinstance(given, dict | str):
        raise BadRowError(f"the arguments in `{name}` must be an object, or its JSON text")
    arguments = decode_json(given)
    return ToolCall(function["name"], arguments if isinstance(arguments, dict) else given, outer.get("id"))


def is_history(value: object) -> bool:
    """Whether a value looks like earlier exchanges, valid or not, rather than, say, a patient's history."""
    value = decode_json_list(value, "history")
    if isinstance(value, str):
        return bool(_PYTHON_PAIRS.match(value)) or _is_python_messages(value)
    first = value[0] if isinstance(value, list) and value else None
    is_pair = isinstance(first, list) and any(isinstance(side, str) for side in first)
    return is_pair or has_speaker(value) or _pair_keys(first) is not None


def _is_python_messages(text: str) -> bool:
    return bool(_PYTHON_LIST.match(text) and _PYTHON_ROLE.search(text) and _PYTHON_BODY.search(text))


def history_messages(value: object, name: str) -> list[Any]:
    """Convert a history to raw messages. Its items are [prompt, reply] pairs, objects with both, or messages."""
    refuse_python_messages(value, name)
    items = decode_json_list(value, name) or []
    if has_speaker(items):
        return list(items)
    messages: list[Any] = []
    for item in items if isinstance(items, list) else [None]:
        others = {}
        if isinstance(item, dict) and (keys := _pair_keys(item)):
            others = lowercase_keys(item)
            item = [others.pop(key) for key in keys]
        if not (isinstance(item, list) and len(item) == 2):
            raise BadRowError(f"`{name}` must be a list of [prompt, reply] pairs or of messages, in JSON")
        if system := others.pop("system", None):  # XTuner's
            messages.append({"role": "system", "content": system})
        asked, reply = item
        messages += asked if has_speaker(asked) else [{"role": "user", "content": asked}]
        if reply is not None:
            messages += reply if has_speaker(reply) else [others | {"role": "assistant", "content": reply}]
    return messages


def _pair_keys(item: object) -> tuple[str, str] | None:
    fields = lowercase_keys(item) if isinstance(item, dict) else {}
    return next((keys for keys in _PAIR_KEYS if all(fields.get(key) is not None for key in keys)), None)
