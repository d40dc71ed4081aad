"""Replies from a chat endpoint. They have no token ids, so each line is a plain chat."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from cachepipe.cache.format.records import json_checksum
from cachepipe.config.recipe import Recipe
from cachepipe.data import (
    BROKEN_REPLY,
    CARRIED,
    Chat,
    Corpus,
    Message,
    Row,
    Skipped,
    Splitter,
    TeacherContext,
    Tokens,
    as_context,
    chat_fields,
    count_unread,
    ending_of,
)
from cachepipe.engines.base import TOKEN_SERVERS
from cachepipe.engines.chat_server import ChatReply, ChatSampling, ChatServer, list_models
from cachepipe.engines.connection import Connection, RefusedError
from cachepipe.errors import InputError
from cachepipe.models.loading import teacher_source
from cachepipe.sampling.constraints import ReplyRule
from cachepipe.sampling.lines import Chunk, Line, fields_of_row

log = logging.getLogger(__name__)
REQUESTS = 16  # few, since a hosted API limits the rate
_REPLIES_PER_SAVE = 16
_BAD_REQUESTS = (400, 413, 422)


def gives_only_text(recipe: Recipe) -> bool:
    """Whether the teacher must be asked through its server's chat endpoint. This may ask the server what it is."""
    teacher = recipe.teacher
    if not teacher.server or teacher.text_only:
        return bool(teacher.server)
    cards = list_models(connection := Connection(teacher.server, teacher.server_timeout))
    if not cards or {str(card.get("owned_by")) for card in cards} - TOKEN_SERVERS:
        log.info("%s is not vLLM or SGLang, so its replies are written as text.", connection.name)
        return True
    try:
        teacher_source(teacher, recipe.storage).tokenizer()
    except InputError as error:
        log.warning("%s\nWithout the teacher's files, the server's replies are written as text.", error.problem)
        return True
    return False


@dataclass(frozen=True)
class TextJob:
    """Everything that is decided before the first request."""

    recipe: Recipe
    corpus: Corpus
    context: TeacherContext
    rule: ReplyRule
    splitter: Splitter | None  # None leaves the held-out split to `cache`

    def ask(self, server: ChatServer, start: int) -> Iterator[Chunk]:
        """Request the replies to the rows from `start` on."""
        settings = self.recipe.sample
        size = max(1, (settings.batch_size or _REPLIES_PER_SAVE) // settings.samples)
        while rows := self.corpus.read(start, start + size):
            pending, dropped = [], []
            for number, row in enumerate(rows, start):
                if isinstance(chat := self._prompt(row), str):
                    dropped.append(chat)
                    continue
                shown = self.context.around(row, chat)
                shown = replace(shown, template_kwargs=self.recipe.data.template_kwargs | chat.template_kwargs)
                for repeat in range(settings.samples):
                    wait = server.reply(shown, self._sampling(settings.seed, number, repeat))
                    pending.append(partial(self._line, row, chat, wait))
            yield Chunk(len(rows), dropped, count_unread(rows), len(pending), partial(_wait_for_all, pending))
            start += len(rows)

    def _prompt(self, row: Row) -> Chat | str:
        """Return a row's chat up to the reply that is wanted, or the reason to drop the row."""
        content = row.content.original if isinstance(row.content, Tokens) else row.content
        if isinstance(content, Skipped):
            return content.reason
        if not isinstance(content, Chat):
            raise InputError(
                f"{row.location} is plain text or token ids, and a chat endpoint answers only chats.",
                "Name the prompts' field with --prompt-field.",
            )
        if content.characters < self.recipe.data.min_characters:
            return "too_few_characters"
        messages = tuple(as_context(content.without_last_reply().messages))
        split = row.content.split if isinstance(row.content, Tokens) else content.split
        chat = replace(content, messages=messages, rejected="", split=split)
        return "no_prompt" if all(message.blank for message in messages) else chat

    def _sampling(self, *seed: int) -> ChatSampling:
        settings, data = self.recipe.sample, self.recipe.data
        limits = [settings.max_new_tokens, data.max_length if "max_length" in data.model_fields_set else None]
        tokens, small_seed = min(filter(None, limits), default=None), int(json_checksum(seed)[:7], 16)
        return ChatSampling(
            settings.temperature, settings.top_p, tokens, small_seed, self._schema, bool(self.rule.choices)
        )

    @cached_property
    def _schema(self) -> dict[str, Any] | None:
        """The schema for `response_format`. A choice is wrapped in an object, since some servers take only those."""
        if not self.rule.choices:
            return json.loads(self.rule.schema) if self.rule.schema else None
        properties = {"answer": {"type": "string", "enum": list(self.rule.choices)}}
        return {"type": "object", "properties": properties, "required": ["answer"], "additionalProperties": False}

    def _line(self, row: Row, chat: Chat, wait: Callable[[], ChatReply]) -> Line | str:
        try:
            reply = wait()
        except RefusedError as error:
            if error.status not in _BAD_REQUESTS:
                raise
            if self.recipe.data.skip_bad_rows:
                return "failed_response"
            advice = "If only such rows are at fault, use --skip-bad-rows and a new --out."
            raise InputError(f"{row.location}: {error}\n{advice}") from None
        if (ending := ending_of(reply.finish_reason)) is None:
            return "failed_response"
        message, is_finished = reply.message, ending == "stop"
        if message.blank:
            return "no_reply"
        if self._schema and is_finished:
            if (checked := self._checked(message, self._schema)) is None:
                return BROKEN_REPLY
            message = checked
        answered = replace(chat, messages=(*chat.messages, message))
        fields = chat_fields(answered) | {"origin": row.location, "finish_reason": ending}
        fields |= {"split": self.splitter(answered)} if self.splitter else {}
        fields |= {CARRIED: []} | fields_of_row(row, self.recipe.data.teacher_context_field)
        return Line(fields, reply.prompt_tokens + reply.reply_tokens, reply.reply_tokens, is_finished)

    def _checked(self, message: Message, schema: dict[str, Any]) -> Message | None:
        """Return a reply as the student should learn it, or None if it breaks the rule. A server may ignore that."""
        from jsonschema import Draft202012Validator

        if message.content.strip() in self.rule.choices:
            return replace(message, content=message.content.strip())
        try:
            value = json.loads(message.content, parse_constant=int)  # so NaN and Infinity are refused
        except ValueError:
            return None
        if not Draft202012Validator(schema).is_valid(value):
            return None
        return replace(message, content=value["answer"]) if self.rule.choices else message


def _wait_for_all(pending: Sequence[Callable[[], Line | str]]) -> list[Line | str]:
    return [wait() for wait in pending]
