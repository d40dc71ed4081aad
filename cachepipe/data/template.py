"""A tokenizer's chat template, as a repeatable function from messages to text."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from cachepipe.data.rows import Message, ToolCall
from cachepipe.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date. A run that resumes tomorrow must get the same tokens.
TEMPLATE_DATE = datetime(2025, 1, 1)


class UnusableChatError(Exception):
    """A chat that this template cannot turn into a document. `reason` is the name under which it is counted."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ChatTemplate:
    """Finds out once in which form the template wants content and tool arguments, and gives them in that form."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._content_as_parts = False
        self._arguments_as_text = False
        question = Message("user", "Probe42")
        call = Message("assistant", "", tool_calls=(ToolCall("look", {"at": "Probe43"}, "call00001"),))
        self._content_as_parts = not self._prints([question], "Probe42")
        self._arguments_as_text = not self._prints([question, call], "Probe43")

    def render(
        self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None, *, generation_prompt: bool = False
    ) -> str:
        conversation = [self._message(message) for message in messages]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    conversation,
                    tools=list(tools) if tools else None,
                    add_generation_prompt=generation_prompt,
                    tokenize=False,
                    strftime_now=TEMPLATE_DATE.strftime,
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UnusableChatError("template_rejects_chat", f"the template says: {first_line(error)}") from error

    def _prints(self, messages: Sequence[Message], text: str) -> bool:
        try:
            return text in self.render(messages)
        except UnusableChatError:
            return False

    def _message(self, message: Message) -> dict[str, Any]:
        content = [{"type": "text", "text": message.content}] if self._content_as_parts else message.content
        fields = {**message.extras, "role": message.role, "content": content}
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
