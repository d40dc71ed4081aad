"""Check chat messages, and bring the ways in which people write them to one form."""

import contextlib
import json
from typing import Any

from cachepipe.data.content import BadRowError, Chat, Message, ToolCall

ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_READ_KEYS = frozenset({"role", "content", "tool_calls", *_REASONING_KEYS})


def read_chat(messages: object, tools: object, *, name: str) -> Chat:
    """A chat from the value of the field `name`, and the row's `tools`."""
    if messages is None:
        return Chat(())
    if not isinstance(messages, list):
        raise BadRowError(f"`{name}` must be a list of messages, not {messages!r:.40}")
    return Chat(tuple(_message(item, f"{name}[{index}]") for index, item in enumerate(messages)), _tools(tools))


def read_text(value: object, name: str) -> str:
    """Text, given as it is or as a list of text parts. Null is empty text."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if not isinstance(value, list):
        raise BadRowError(f"`{name}` must be text, not {value!r:.40}. Put it in quotes")
    for part in value:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            found = f"a part of type {part['type']!r}" if isinstance(part, dict) and "type" in part else repr(part)
            raise BadRowError(f'`{name}` holds {found:.60}. Only text and {{"type": "text", "text": "..."}} are read')
    return "".join(part["text"] for part in value)


def _message(item: object, name: str) -> Message:
    if not isinstance(item, dict):
        raise BadRowError(f"`{name}` must be an object with `role` and `content`, not {item!r:.40}")
    reasoning_key = next((key for key in _REASONING_KEYS if item.get(key)), None)
    if "role" not in item or not ("content" in item or item.get("tool_calls") or reasoning_key):
        raise BadRowError(f"`{name}` needs `role` and `content`; fields found: {', '.join(map(repr, item)):.300}")
    if item["role"] not in ROLES:
        raise BadRowError(f"`{name}` has the role {item['role']!r:.40}. Use one of {', '.join(ROLES)}")
    if item["role"] == "assistant" and item.get("weight") not in (None, 1):
        raise BadRowError(f"`{name}` has a `weight`, but every assistant turn is learned alike. Remove it")
    calls = item.get("tool_calls") or []
    if not isinstance(calls, list):
        raise BadRowError(f"`{name}.tool_calls` must be a list")
    return Message(
        role=item["role"],
        content=read_text(item.get("content"), f"{name}.content"),
        reasoning=read_text(item[reasoning_key], f"{name}.{reasoning_key}") if reasoning_key else "",
        tool_calls=tuple(_tool_call(call, name) for call in calls),
        extras={key: value for key, value in item.items() if key not in _READ_KEYS and value is not None},
        null=item.get("content") is None,
    )


def _tool_call(call: Any, name: str) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRowError(f'each of `{name}.tool_calls` must be like {{"function": {{"name": ..., "arguments": ...}}}}')
    given = function.get("arguments") or {}
    if not isinstance(given, dict | str):
        raise BadRowError(f"the arguments in `{name}.tool_calls` must be an object, or its JSON text")
    decoded = _decoded(given)
    return ToolCall(function["name"], decoded if isinstance(decoded, dict) else given, call.get("id"))


def _tools(value: object) -> list[dict[str, Any]] | None:
    tools = _decoded(value)
    if not tools:
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRowError("`tools` must be a list of JSON schemas, or its JSON text")
    return tools


def _decoded(value: object) -> object:
    """APIs and tables store nested JSON as text, which a template would put in quotes a second time."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value
