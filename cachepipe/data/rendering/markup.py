"""Find the text that a chat template adds to the messages, so that it can be taken out again."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from cachepipe.data.rendering.template import ChatTemplate, UnusableChatError, named_templates
from cachepipe.data.rows import Message, ToolCall

_SLOT = "Probe46"  # stands for a message's own text
_PARAMETERS = {"type": "object", "properties": {_SLOT: {"type": "string", "description": _SLOT}}, "required": [_SLOT]}
_TOOLS = [{"type": "function", "function": {"name": _SLOT, "description": _SLOT, "parameters": _PARAMETERS}}]


def markup_pattern(tokenizer: Any, variables: Mapping[str, Any]) -> re.Pattern[str]:
    """Return a pattern that matches special tokens, the headers of turns, and the prompts that a template adds."""
    added = tokenizer.added_tokens_decoder.values()
    markers = sorted(
        (token.content for token in added if token.special or re.fullmatch(r"[<\[].*[>\]]", token.content)),
        key=len,
        reverse=True,
    )
    any_marker = "|".join(map(re.escape, markers)) or "(?!)"
    # Text between two messages is cut before each marker, since a template combines these parts in many ways.
    parts = {part for text in _between_messages(tokenizer, variables) for part in re.split(f"(?={any_marker})", text)}
    worded = sorted((part for part in parts if re.search(r"\w", part)), key=lambda part: (-len(part.strip()), part))
    return re.compile("|".join([*map(_loosely, worded), any_marker]))


def _between_messages(tokenizer: Any, variables: Mapping[str, Any]) -> Iterator[str]:
    """Render a few chats, and yield all that stands around their messages."""
    system, question, reply, result = (Message(role, _SLOT) for role in ("system", "user", "assistant", "tool"))
    thought = Message("assistant", _SLOT, reasoning=_SLOT)
    call = Message("assistant", "", tool_calls=(ToolCall(_SLOT, {_SLOT: _SLOT}, "call00001"),))
    chats = [[question, reply, question, reply], [system, question, thought], [question, call, result, reply]]
    for name, jinja in named_templates(tokenizer).items():
        template = ChatTemplate(tokenizer, jinja, variables, needs_tools=name == "tool_use")
        for messages, tools in product(chats, (None, _TOOLS)):
            with suppress(UnusableChatError):
                yield from template.render(messages, tools).split(_SLOT)


def _loosely(text: str) -> str:
    """Match `text` with any white space between its words, since a tokenizer may add some, but not inside a word."""
    start = r"\b" if re.match(r"\s*\w", text) else ""
    end = r"\b" if re.search(r"\w\s+$", text) else ""
    return start + r"\s*".join(map(re.escape, text.split())) + end
