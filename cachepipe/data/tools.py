"""Check tool calls and the schemas of tools, and bring them to the form that chat templates expect."""

import re
from typing import Any

from cachepipe.data.content import BadRowError, ToolCall
from cachepipe.data.fields import decoded, lowered, without_nulls

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_calls(calls: object, name: str) -> tuple[ToolCall, ...]:
    """One call or a list of them, or the JSON text of either."""
    calls = decoded(calls)
    return tuple(_call(call, name) for call in (calls if isinstance(calls, list) else [calls]))


def read_call_turn(text: str, name: str) -> tuple[str, tuple[ToolCall, ...]]:
    """The words and the calls of a ShareGPT `function_call` turn: JSON, bare or in tags, after any reasoning."""
    thought, tag, rest = text.partition("</think>") if text.lstrip().startswith("<think>") else ("", "", text)
    if isinstance(decoded(rest), str) and (tagged := _TAGGED_CALL.findall(rest)):
        return thought + tag + _TAGGED_CALL.sub("", rest).rstrip(), read_calls(list(map(decoded, tagged)), name)
    return thought + tag, read_calls(rest, name)


def read_tools(value: object, *, bare_functions: bool) -> list[dict[str, Any]] | None:
    """With `bare_functions`, a schema may lack the `{"type": "function", "function": ...}` around it."""
    tools = without_nulls(decoded(value))
    if not tools:
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRowError("`tools` must be a list of JSON schemas, or its JSON text")
    return [{"type": "function", "function": tool} if bare_functions and "type" not in tool else tool for tool in tools]


def _call(call: object, name: str) -> ToolCall:
    outer = lowered(call) if isinstance(call, dict) else {}
    function = lowered(outer["function"]) if isinstance(outer.get("function"), dict) else outer
    if not isinstance(function.get("name"), str):
        raise BadRowError(f'each call in `{name}` must be like {{"name": ..., "arguments": ...}}, in valid JSON')
    given = without_nulls(function.get("arguments")) or without_nulls(function.get("parameters")) or {}
    if not isinstance(given, dict | str):
        raise BadRowError(f"the arguments in `{name}` must be an object, or its JSON text")
    arguments = decoded(given)
    return ToolCall(function["name"], arguments if isinstance(arguments, dict) else given, outer.get("id"))
