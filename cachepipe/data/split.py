"""Which rows are held out. Content alone decides, so copies of a row fall on one side, in any file or cache."""

import json
import unicodedata

import xxhash

from cachepipe.data.content import Content, Message, Skipped, Text, Tokens
from cachepipe.documents import Split


def split_of(content: Content, eval_fraction: float) -> Split:
    if isinstance(content, Skipped):
        return "train"
    if isinstance(content, Tokens):
        if content.split is not None:
            return content.split
        key = content.input_ids.astype("<i8").tobytes()
    elif isinstance(content, Text):
        key = _normalised(content.text)
    else:
        key = b"\0".join(map(_message_key, content.messages))
    return "eval" if xxhash.xxh3_64_intdigest(key) < eval_fraction * 2**64 else "train"


def _message_key(message: Message) -> bytes:
    # Call ids are left out: they differ between copies of one conversation.
    calls = [json.dumps([call.name, call.arguments], sort_keys=True) for call in message.tool_calls]
    return _normalised(" ".join([message.role, message.reasoning, message.content, *calls]))


def _normalised(text: str) -> bytes:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()
