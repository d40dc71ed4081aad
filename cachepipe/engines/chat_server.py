"""A model behind an OpenAI-compatible chat endpoint. It takes messages and gives text, so it needs no tokenizer."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from cachepipe.config.teacher import TeacherSettings
from cachepipe.data import Chat, Message, chat_fields, read_reply_message
from cachepipe.engines.base import TOKEN_SERVERS, EngineError
from cachepipe.engines.connection import Connection, RefusedError, wait_for_answer
from cachepipe.errors import InputError, first_line
from cachepipe.runtime.background import DaemonPool

# These servers fill in what a request leaves out from their own defaults. Others refuse keys that they do not know.
_NO_OTHER_RULES: dict[str, dict[str, float]] = {
    **{kind: {"top_k": -1, "min_p": 0, "repetition_penalty": 1} for kind in TOKEN_SERVERS},
    "llamacpp": {"top_k": 0, "min_p": 0, "repeat_penalty": 1},
}
_OPENAI_OWNERS = ("openai", "system")  # its newer models refuse `max_tokens`


@dataclass(frozen=True)
class ChatSampling:
    """How one reply is drawn. `schema` is a JSON Schema, and `strict` is OpenAI's flag for it."""

    temperature: float
    top_p: float
    max_new_tokens: int | None
    seed: int
    schema: dict[str, Any] | None = None
    strict: bool = False


@dataclass(frozen=True)
class ChatReply:
    """A server's reply, with the token counts that the server reports, or 0."""

    message: Message
    finish_reason: str
    prompt_tokens: int
    reply_tokens: int


def list_models(connection: Connection) -> list[dict[str, Any]] | None:
    """Return the entries of `/v1/models`, or None if the server has no such list."""
    with suppress(RefusedError, json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
        return [{"id": card["id"], **card} for card in json.loads(connection.request("/v1/models")[1])["data"]]
    return None


class ChatServer:
    """Sends chats to one of a server's models, up to `requests` at once."""

    def __init__(self, settings: TeacherSettings, requests: int) -> None:
        self._connection = connection = Connection(str(settings.server), settings.server_timeout)
        self.name, cards = connection.name, list_models(connection)
        self._model = wanted = str(settings.served_name or settings.model)
        card = next((card for card in cards or () if wanted in _names(card)), None)
        if card:
            self._model = card["id"]
        elif cards and not settings.served_name:  # llama.cpp would answer under any name
            listed = ", ".join(repr(card["id"])[:100] for card in cards[:5])
            raise InputError(
                f"{self.name} serves {listed}, and not {wanted!r}.",
                "Give one of its names as --teacher, or set teacher.served_name to the name to ask for.",
            )
        self._owner = str((card or next(iter(cards or [{}]))).get("owned_by"))
        path = urlsplit(str(settings.server)).path.rstrip("/")
        is_own_prefix = cards is None and path and not path.endswith("/v1")  # such as /v1beta/openai
        self._route = "/chat/completions" if is_own_prefix else "/v1/chat/completions"
        self._pool = DaemonPool(requests)

    def reply(self, chat: Chat, sampling: ChatSampling) -> Callable[[], ChatReply]:
        """Request the next message of a chat. Returns a function that waits for it."""
        return partial(wait_for_answer, self._pool.submit(partial(self._ask, self._body(chat, sampling))))

    def close(self) -> None:
        self._connection.closed = True
        self._pool.close()

    def _body(self, chat: Chat, sampling: ChatSampling) -> dict[str, Any]:
        body: dict[str, Any] = chat_fields(chat, inline_images=True)
        body |= {"model": self._model, "seed": sampling.seed} | _NO_OTHER_RULES.get(self._owner, {})
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        for message in body["messages"]:
            message.pop("weight", None)
            for function in (call["function"] for call in message.get("tool_calls", ())):
                if not isinstance(function["arguments"], str):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        if sampling.max_new_tokens:
            body["max_completion_tokens" if self._owner in _OPENAI_OWNERS else "max_tokens"] = sampling.max_new_tokens
        if sampling.schema:
            described = {"name": "reply", "schema": sampling.schema, "strict": sampling.strict}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return body

    def _ask(self, body: dict[str, Any]) -> ChatReply:
        data = self._connection.request(self._route, body)[1]
        try:
            answer = json.loads(data)
            (choice,), usage = answer["choices"], answer.get("usage") or {}
            counts = (int(usage.get(key) or 0) for key in ("prompt_tokens", "completion_tokens"))
            return ChatReply(read_reply_message(choice["message"]), str(choice["finish_reason"]), *counts)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
            raise EngineError(
                f"{self.name} sent an answer that is not a chat completion ({self._connection.without_key(cause)}). "
                "Check its log, and run again to resume."
            ) from None


def _names(card: dict[str, Any]) -> list[object]:
    aliases = card.get("aliases")
    return [card["id"], card.get("root"), *(aliases if isinstance(aliases, list) else ())]
