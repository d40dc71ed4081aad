"""A tokenizer's chat template, as a repeatable function from messages to text."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from cachepipe.data.content import Chat, Message, ToolCall
from cachepipe.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date. A run that resumes tomorrow must get the same tokens.
TEMPLATE_DATE = datetime(2025, 1, 1)

# transformers passes no functions into a template, so a macro of the same name hides the clock.
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuUVwWxXyYzZ"]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('{directive}', '{TEMPLATE_DATE.strftime(directive)}')" for directive in _DIRECTIVES)
    + " }}{% endmacro %}\n"
)

# A `tool_use` template is only ever given chats with tools, and may fail without any.
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
_SOME_TOOLS = [{"type": "function", "function": {"name": "locate", "description": "Locate.", "parameters": _CITY}}]


class UnusableChatError(Exception):
    """A chat that this template cannot turn into a document. `reason` is the name under which it is counted."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ChatTemplate:
    """Finds out once in which form the template wants roles, content and tool arguments, and gives them so."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", source: str, arguments: Mapping[str, Any], *, needs_tools: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._source = _FIXED_CLOCK + source if "strftime_now" in source else source
        self._arguments = arguments
        self._needs_tools = needs_tools
        self._content_as_parts = False
        self._arguments_as_text = False
        self._omits_null_content = False
        self._developer_as_system = False
        question = Message("user", "Probe42")
        call = Message("assistant", "", tool_calls=(ToolCall("look", {"at": "Probe43"}, "call00001"),), null=True)
        self._content_as_parts = not self._prints([question], "Probe42")
        self._arguments_as_text = not self._prints([question, call], "Probe43")
        self.writes_tool_calls = self._prints([question, call], "Probe43")
        self._omits_null_content = True
        if not self._prints([question, call], "Probe43"):  # the template fails on a message without content
            self._omits_null_content = False
        self._developer_as_system = not self._prints([Message("developer", "Probe44"), question], "Probe44")
        # Templates write the schemas into the system turn, often by one branch for a given turn and one for their own.
        exchange = [question, Message("assistant", "Probe45")]
        self._writes_tools = self._prints(exchange, "locate", _SOME_TOOLS)
        self._writes_tools_with_system = self._prints([Message("system", "Probe44"), *exchange], "locate", _SOME_TOOLS)

    def drops_tools(self, chat: Chat) -> bool:
        """Whether the chat has schemas of tools that the template does not write."""
        if not chat.tools:
            return False
        has_system = chat.messages[0].role in ("system", "developer")
        return not (self._writes_tools_with_system if has_system else self._writes_tools)

    def render(
        self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None, *, generation_prompt: bool = False
    ) -> str:
        conversation = [self._message(message) for message in messages]
        if self._needs_tools and not tools:
            tools = _SOME_TOOLS
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    conversation,
                    tools=list(tools) if tools else None,
                    add_generation_prompt=generation_prompt,
                    tokenize=False,
                    chat_template=self._source,
                    **self._arguments,
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UnusableChatError("template_rejects_chat", f"the template says: {first_line(error)}") from error

    def _prints(self, messages: Sequence[Message], text: str, tools: list[dict[str, Any]] | None = None) -> bool:
        try:
            return text in self.render(messages, tools)
        except UnusableChatError:
            return False

    def _message(self, message: Message) -> dict[str, Any]:
        content = [{"type": "text", "text": message.content}] if self._content_as_parts else message.content
        role = "system" if message.role == "developer" and self._developer_as_system else message.role
        fields = {**message.extras, "role": role, "content": content}
        if message.null and message.tool_calls and self._omits_null_content:
            del fields["content"]
        if message.reasoning:
            fields["reasoning_content"] = fields["thinking"] = fields["reasoning"] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = [self._tool_call(call) for call in message.tool_calls]
        return fields

    def _tool_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments
        if self._arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return fields if call.id is None else {**fields, "id": call.id}
