"""Render chats as text with one Jinja template, converting each message to the format that the template expects."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from cachepipe.data.rows import MESSAGE_KEY, Chat, Message, ToolCall, is_filled, learn_flag
from cachepipe.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date. A run that resumes tomorrow must get the same tokens.
TEMPLATE_DATE = datetime(2025, 1, 1)

# transformers passes no functions into a template, so a macro of the same name overrides `strftime_now`.
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuUVwWxXyYzZ"]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('{directive}', '{TEMPLATE_DATE.strftime(directive)}')" for directive in _DIRECTIVES)
    + " }}{% endmacro %}\n"
)

# A `tool_use` template is only ever given chats with tools, and may fail without any.
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
_PROBE_TOOLS = [{"type": "function", "function": {"name": "locate", "description": "Locate.", "parameters": _CITY}}]

_IMAGE_PART = {"type": "image"}
_THOUGHT = "Probe47"
_HIDDEN_CLOSE = "Q7c1e94b0a65d3f8T"  # stands for the end of a reasoning block while the template runs

OPEN, CLOSE = "<think>", "</think>"
_REASONING_FIELDS = (
    "reasoning_content",
    "thinking",
    "reasoning",
    "thought",
    "tool_plan",
)  # the names that templates read
_INLINE = re.compile(rf"\s*(?P<open>{OPEN})?(?P<reasoning>.*?){CLOSE}(?:\s*\n| )?", re.DOTALL)


@dataclass(frozen=True)
class ReasoningForm:
    """Where one template expects a reply's reasoning. With "unknown", replies are passed on unchanged.

    A row has its reasoning either in a separate field or inline as `<think>...</think>`. Given the wrong form, a
    template drops the reasoning, or writes it as part of the answer after an empty block.
    """

    place: Literal["unknown", "field", "part", "inline"] = "unknown"
    takes_inline: bool = False  # whether the template writes a block inside the content as its own reasoning
    removes_inline: bool = False  # whether it removes that block even from the last reply
    opening: str = ""  # the start of a block, if the generation prompt ends with it

    def convert(self, reply: Message, *, is_last: bool) -> Message:
        """Move a reply's reasoning into `content` if `place` is "inline", and otherwise into `reasoning`."""
        if self.place == "unknown" or (self.removes_inline and not is_last):
            return reply
        block = _INLINE.match(reply.content) if CLOSE in reply.content else None
        # A lone closing tag ends a block only if the generation prompt opened one. Otherwise it is ordinary text.
        if block and not block["open"] and (not self.opening or OPEN in block["reasoning"]):
            block = None
        if block and block["open"] and self.takes_inline and not reply.reasoning:
            return reply
        if block:
            given, inline = reply.reasoning.strip(), block["reasoning"].strip()
            reasoning = given if inline in given else f"{given}\n\n{inline}".lstrip()
            reply = replace(reply, content=reply.content[block.end() :], reasoning=reasoning)
        if self.place != "inline" or not (block or reply.reasoning.strip()):
            return reply
        opening = self.opening or OPEN + "\n"
        gap = opening.removeprefix(OPEN)
        content = f"{opening}{reply.reasoning.strip()}{gap}{CLOSE}{gap * 2}{reply.content}"
        return replace(reply, content=content, reasoning="", null=False)


class UnusableChatError(Exception):
    """A chat cannot be turned into a document. `reason` is the key under which the dropped row is counted."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ChatTemplate:
    """Writes chats as text with one Jinja template.

    Templates differ in the form that they expect for roles, content, reasoning and tool arguments. The constructor
    renders a few probe chats to find out, and `render` then converts every message to that form. `needs_tools` is for
    a `tool_use` template.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", jinja: str, arguments: Mapping[str, Any], *, needs_tools: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._jinja = _FIXED_CLOCK + jinja if "strftime_now" in jinja else jinja
        self._arguments = arguments
        self.words = frozenset(re.findall(r"\w+", jinja))
        self.eos_token = str(tokenizer.eos_token or "")
        self._needs_tools = needs_tools
        # The probes below render with these defaults, and each one settles a flag for those after it.
        self._content_as_parts = False
        self._arguments_as_text = False
        self._omits_null_content = False
        self._developer_as_system = False
        self._reasoning_forms = {False: ReasoningForm(), True: ReasoningForm()}  # by whether the reply has calls
        question = Message("user", "Probe42")
        call = Message("assistant", "", tool_calls=(ToolCall("look", {"at": "Probe43"}, "call00001"),), null=True)
        self._content_as_parts = not self.renders([question], "Probe42")
        self._arguments_as_text = not self.renders([question, call], "Probe43")
        self.writes_tool_calls = self.renders([question, call], "Probe43")
        self._omits_null_content = True  # try it: some templates fail on a message without content
        self._omits_null_content = self.renders([question, call], "Probe43")
        self._developer_as_system = not self.renders([Message("developer", "Probe44"), question], "Probe44")
        self.writes_system = self.renders([Message("system", "Probe44"), question], "Probe44")
        # Templates write tool schemas into the system turn, often with separate code for a chat that has its own.
        exchange = [question, Message("assistant", "Probe45")]
        self._writes_tools = self.renders(exchange, "locate", _PROBE_TOOLS)
        self._writes_tools_with_system = self.renders([Message("system", "Probe44"), *exchange], "locate", _PROBE_TOOLS)
        for reply in (exchange[1], replace(call, null=False)):
            self._reasoning_forms[bool(reply.tool_calls)] = self._find_reasoning_form(question, reply)

    def drops_tools(self, chat: Chat) -> bool:
        """Whether the chat has tool schemas that the template does not write."""
        if not chat.tools:
            return False
        has_system = chat.messages[0].role in ("system", "developer")
        return not (self._writes_tools_with_system if has_system else self._writes_tools)

    def render(
        self,
        messages: Sequence[Message],
        tools: list[dict[str, Any]] | None = None,
        *,
        generation_prompt: bool = False,
        with_images: bool = False,
    ) -> str:
        """Write the messages as text. Raises UnusableChatError if the template fails on them.

        With `generation_prompt`, the text ends with the prompt for the assistant's next turn. With `with_images`, the
        template gets each image as a part. Otherwise an image is only its `image_text`.
        """
        conversation = [self._message_fields(message, is_last=False) for message in messages[:-1]]
        conversation += [self._message_fields(message, is_last=not generation_prompt) for message in messages[-1:]]
        for fields, message in zip(conversation, messages, strict=True):
            if with_images and message.images:
                parts = message.parts()
                fields["content"] = [{"type": "text", "text": x} if isinstance(x, str) else _IMAGE_PART for x in parts]
        if self._needs_tools and not tools:
            tools = _PROBE_TOOLS
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    conversation,
                    tools=list(tools) if tools else None,
                    add_generation_prompt=generation_prompt,
                    tokenize=False,
                    chat_template=self._jinja,
                    **self._arguments,
                )
            ).replace(_HIDDEN_CLOSE, CLOSE)
        except Exception as error:  # a template is a program, and can raise anything
            cause = first_line(error).rstrip(".")
            raise UnusableChatError("template_rejects_chat", f"the template says: {cause}") from error

    def renders(
        self, messages: Sequence[Message], containing: str = "", tools: list[dict[str, Any]] | None = None
    ) -> bool:
        """Whether the template accepts these messages, and its output holds the text `containing`."""
        try:
            return containing in self.render(messages, tools)
        except UnusableChatError:
            return False

    def added_tokens_in(self, text: str) -> list[str]:
        """Return the tokenizer's added tokens in a text, in order. Those of white space are left out."""
        present = sorted((token for token in self._added_tokens if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []

    @cached_property
    def _added_tokens(self) -> list[str]:
        return [token for token in {*self._tokenizer.get_added_vocab(), self.eos_token} if token.strip()]

    def _find_reasoning_form(self, question: Message, reply: Message) -> ReasoningForm:
        """Try each place for the reasoning of a reply of this kind, and return the one that the template reads."""

        def written(form: ReasoningForm, *replies: Message) -> str:
            self._reasoning_forms[bool(reply.tool_calls)] = form
            try:
                text = self.render([question, *replies], generation_prompt=not replies)
            except UnusableChatError:
                return ""
            return text.partition(question.content)[2]

        unknown, reasoned = ReasoningForm(), replace(reply, reasoning=_THOUGHT)
        opened = re.search(rf"{OPEN}\s*$", written(unknown))
        opening = opened[0] if opened else ""
        from_field = written(unknown, reasoned)
        from_inline = written(unknown, replace(reply, content=f"{OPEN}{_THOUGHT}{CLOSE}{reply.content}"))
        if _THOUGHT in from_field:
            return ReasoningForm("field", takes_inline=from_inline == from_field, opening=opening)
        from_part = written(ReasoningForm("part"), reasoned)
        if _THOUGHT in from_part and not re.search("[\"']thinking[\"']", from_part):  # not the list's repr
            return ReasoningForm("part", opening=opening)
        if CLOSE in written(unknown, reply):
            # The template always writes an empty block, so reasoning is dropped, and counted as such.
            return ReasoningForm("field", opening=opening)
        if OPEN in self._jinja or CLOSE in self._jinja:
            return ReasoningForm(
                "inline", takes_inline=True, removes_inline=_THOUGHT not in from_inline, opening=opening
            )
        return unknown

    def _message_fields(self, message: Message, *, is_last: bool) -> dict[str, Any]:
        """Convert a message to the dict that this template expects."""
        form = self._reasoning_forms[bool(message.tool_calls)] if message.role == "assistant" else ReasoningForm()
        message = form.convert(message, is_last=is_last)
        # Some templates strip reasoning even from the last reply. Hide the closing tag from them, to keep it.
        text = message.content.replace(CLOSE, _HIDDEN_CLOSE) if form.removes_inline and is_last else message.content
        content: str | list[dict[str, str]] = [{"type": "text", "text": text}] if self._content_as_parts else text
        if form.place == "part" and message.reasoning:
            content = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": text}]
            message = replace(message, reasoning="", null=False)
        role = "system" if message.role == "developer" and self._developer_as_system else message.role
        fields = {**message.extras, "role": role, "content": content}
        if message.null and message.tool_calls and self._omits_null_content:
            del fields["content"]
        if message.reasoning:
            fields |= {name: fields.get(name) or message.reasoning for name in _REASONING_FIELDS}
        if message.tool_calls:
            fields["tool_calls"] = [self._tool_call_fields(call) for call in message.tool_calls]
        return fields

    def _tool_call_fields(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments
        if self._arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return fields if call.id is None else {**fields, "id": call.id}


def unread_keys(chat: Chat, template: ChatTemplate, *, learns_everything: bool) -> set[str]:
    """Return the names of the non-empty message keys that affect neither the loss mask nor the rendered text."""
    unread, for_template = set(), set()
    for message in chat.messages:
        is_reply = message.role == "assistant"
        if not is_reply:
            unread.update(["weight"] if learns_everything and not message.learn else [])
            unread.update(["reasoning"] if message.reasoning.strip() else [])
        for key, value in message.extras.items():
            is_obeyed = learn_flag(key, value) == (message.learn if is_reply else learns_everything)
            if is_filled(value) and not is_obeyed and not _links_to_call(chat, message, key):
                for_template.add(key)
    unread.update(key for key in for_template if not _changes_text(chat, template, key))
    return {MESSAGE_KEY + key for key in unread}


def _links_to_call(chat: Chat, message: Message, key: str) -> bool:
    """Whether a key of a tool result only repeats the name or the id of a call in the chat."""
    if message.role != "tool" or key not in ("name", "tool_call_id"):
        return False
    return any(message.extras[key] in (call.name, call.id) for each in chat.messages for call in each.tool_calls)


def _changes_text(chat: Chat, template: ChatTemplate, key: str) -> bool:
    """Whether removing this key changes the rendered text. Many templates use `name`, but only for tools."""
    if key not in template.words:
        return False
    without = [
        replace(message, extras={name: value for name, value in message.extras.items() if name != key})
        for message in chat.messages
    ]
    try:
        return template.render(without, chat.tools) != template.render(chat.messages, chat.tools)
    except UnusableChatError:
        return True
