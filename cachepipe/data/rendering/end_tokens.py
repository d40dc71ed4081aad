"""Remove the end tokens that replies bring with them, where the chat template writes its own."""

from collections.abc import Collection
from dataclasses import replace

from cachepipe.data.rows import Chat, Message

# Data is often prepared for another model of the family. Only the first of these could hardly be a reply's own text.
_ALWAYS = "<|endoftext|>"
_USUAL = ("<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<eos>", "</s>")


def end_tokens(end_of_turn: str, eos_token: str | None, added_tokens: Collection[str]) -> tuple[str, ...]:
    """Return the texts that would end a reply a second time. There are none if the template ends it with no token."""
    own = [token for token in added_tokens if token.strip() and token in end_of_turn]
    others = [token for token in (eos_token, *_USUAL) if token and token in added_tokens]
    return tuple(sorted({*own, *others, _ALWAYS}, key=lambda token: (-len(token), token))) if own else ()


def without_end_tokens(chat: Chat, tokens: tuple[str, ...]) -> Chat:
    """Return the chat without `tokens` at the ends of its replies. If none has any, that is the same object."""

    def trimmed(message: Message) -> Message:
        text, end = message.content, len(message.content)
        while message.role == "assistant":
            stop = end
            while stop and text[stop - 1].isspace():
                stop -= 1
            if not (token := next((token for token in tokens if text.endswith(token, 0, stop)), None)):
                break
            end = stop - len(token)
        return message if end == len(text) else replace(message, content=text[:end])

    messages = tuple(map(trimmed, chat.messages))
    return chat if messages == chat.messages else replace(chat, messages=messages)
