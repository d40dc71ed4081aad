"""Assign each row to the train or the eval split, by a hash of its prompt.

A chat's key is its first user message. So several replies to one prompt, a chat and a sample of it, and the growing
prefixes of one conversation all get the same split, in every file and every command.

That key fails when many rows start alike, as with "Hi" or few-shot examples, because they would all land in one split.
So common openings are found in a sample of the data, and a row with a common opening uses a longer key.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import xxhash

from cachepipe.core.documents import Split
from cachepipe.core.images import keyed_ids
from cachepipe.data.rows import Chat, Content, Message, Row, Skipped, Text, Tokens

# What is hashed. New work uses "prompt". The other rules exist so that older work resumes with the same split: "row"
# (the whole row) for a cache, and "whole prompt" (everything before the last reply) for `sample` and `rounds`.
SplitRule = Literal["prompt", "row", "whole prompt"]
SAMPLE_ROWS = 256
# An opening is common if this share of the rows has it, and this many different prompts follow it.
_OPENING_SHARE, _FEWEST_PROMPTS = 0.02, 8
# A whole prompt, such as "Write a story", is common if this share of the rows has it, and at least this many rows. The
# threshold is higher because such rows are split by their replies, which puts the prompt in both splits.
_COMMON_PROMPT_SHARE, FEWEST_COMMON_ROWS = 0.25, 16

# By default, data of up to 5,000 rows holds out a tenth of its prompts, but at most 50.
SMALL_DATA_ROWS, _SMALL_DATA_SHARE, _ENOUGH_HELD_OUT = 5000, 0.1, 50


@dataclass(frozen=True)
class Splitter:
    """Holds out about `eval_fraction` of the rows. A tokenised or sampled row may name its own split."""

    eval_fraction: float
    common_openings: frozenset[int] = frozenset()
    common_prompts: frozenset[int] = frozenset()
    rule: SplitRule = "prompt"

    @classmethod
    def fitted(
        cls, eval_fraction: float, sample_rows: Callable[[int], Sequence[Row]], rule: SplitRule = "prompt"
    ) -> Self:
        """Return a splitter that knows the data's common keys. `sample_rows(n)` returns about n rows."""
        if rule != "prompt":
            return cls(eval_fraction, rule=rule)
        rows = sample_rows(SAMPLE_ROWS) if 0 < eval_fraction < 1 else ()
        return cls.of(eval_fraction, [row.content for row in rows])

    @classmethod
    def of(cls, eval_fraction: float, sample: Sequence[Content]) -> Self:
        """Return a splitter that knows the openings and the whole prompts that are common in `sample`."""
        keyed = [keys for each in sample if (keys := list(dict.fromkeys(_prompt_keys(each))))]
        rows = Counter(key for keys in keyed for key in keys)
        continued = {key for keys in keyed for key in keys[:-1]}  # a conversation's earlier prefixes count once
        prompts = Counter(key for keys in {tuple(keys) for keys in keyed if keys[-1] not in continued} for key in keys)
        replies = Counter(keys[-1] for keys in keyed)
        return cls(
            eval_fraction,
            frozenset(
                key for key, n in prompts.items() if n >= _FEWEST_PROMPTS and rows[key] > _OPENING_SHARE * len(sample)
            ),
            frozenset(
                key for key, n in replies.items() if n >= FEWEST_COMMON_ROWS and n > _COMMON_PROMPT_SHARE * len(sample)
            ),
        )

    def holding_out_enough(self, contents: Iterable[Content]) -> Self:
        """Raise the fraction until enough rows are held out to evaluate on. `contents` is all of the data."""
        own = (
            each
            for each in contents
            if not (isinstance(each, Skipped) or (isinstance(each, Tokens | Chat) and each.split))
        )
        keys = sorted(set(map(self._key, own)))
        if not (share := int(_SMALL_DATA_SHARE * len(keys))):
            return self
        last = keys[min(max(2, share), _ENOUGH_HELD_OUT) - 1]  # a standard error needs at least two
        return replace(self, eval_fraction=max(self.eval_fraction, (last * 10**5 // 2**64 + 1) / 10**5))

    def __call__(self, content: Content) -> Split:
        if isinstance(content, Skipped):
            return "train"
        if isinstance(content, Tokens | Chat) and content.split is not None:
            return content.split
        return "eval" if self._key(content) < self.eval_fraction * 2**64 else "train"

    def _key(self, content: Text | Chat | Tokens) -> int:
        """Return the shortest key that is not common. Longer keys are hashed only if they may be needed."""
        if self.rule != "prompt":
            if isinstance(content, Chat) and self.rule == "whole prompt":
                content = content.without_last_reply()
            if isinstance(content, Tokens) and (content.sampled or self.rule == "whole prompt"):
                return _hash(content.prompt_ids().astype("<i8").tobytes())
            return _whole_key(content)
        keys: list[int] = []
        for key in _prompt_keys(content):
            keys.append(key)
            if not (self.common_prompts or key in self.common_openings):
                break
        if not keys or keys[-1] in self.common_prompts:
            return _whole_key(content)
        return next((key for key in keys if key not in self.common_openings), keys[-1])


def _prompt_keys(content: Content) -> Iterator[int]:
    """Yield a row's keys, shortest first: its first user message, then everything before each reply."""
    if isinstance(content, Tokens) and not isinstance(content.original, Chat):
        if content.sampled or len(content.prompt_ids()) > 1:  # in plain text, only the first token is not learned
            yield from (
                _hash(keyed_ids(content.input_ids, content.images)[:end].astype("<i8").tobytes())
                for end in content.prompt_ends()
            )
        return
    chat = content.original if isinstance(content, Tokens) else content
    if not (isinstance(chat, Chat) and (first := next((each for each in chat.messages if each.role == "user"), None))):
        return
    yield _hash(_message_key(first))
    digest, messages = xxhash.xxh3_64(), chat.without_last_reply().messages
    for index, message in enumerate(messages):
        digest.update(b"\0" * bool(index) + _message_key(message))
        if message.role != "assistant" and (index + 1 == len(messages) or messages[index + 1].role == "assistant"):
            yield digest.intdigest()


def _whole_key(content: Content) -> int:
    if isinstance(content, Tokens):
        return _hash(keyed_ids(content.input_ids, content.images).astype("<i8").tobytes())
    if isinstance(content, Chat):
        return _hash(b"\0".join(map(_message_key, content.messages)))
    return _hash(normalised(content.text) if isinstance(content, Text) else b"")


def _hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)


def _message_key(message: Message) -> bytes:
    # Call ids are left out: they differ between copies of one conversation.
    calls = [json.dumps([call.name, call.arguments], sort_keys=True) for call in message.tool_calls]
    return normalised(" ".join([message.role, message.reasoning, message.content, *calls]))


def normalised(text: str) -> bytes:
    """Encode text so that Unicode form, letter case and white space make no difference."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()
