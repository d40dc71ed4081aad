"""Rows to documents: token ids, a loss mask and a split, with an account of all that was dropped or changed."""

import json
import logging
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from cachepipe.config.data import DataSettings
from cachepipe.data.content import Chat, Skipped, Text, Tokens
from cachepipe.data.rows import Row
from cachepipe.data.shapes import list_fields
from cachepipe.data.split import split_of
from cachepipe.data.template import ChatTemplate, UnusableChatError
from cachepipe.data.turns import MaskedChat, Span, TurnFinder
from cachepipe.documents import Rendered, Tokenized
from cachepipe.errors import InputError

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# Enough rows to keep the tokenizer's threads busy. Its results take about 100 bytes a token until they become arrays.
_BATCH_ROWS = 256

Piece = tuple[NDArray[np.int64], NDArray[np.bool_]]  # the ids and the loss mask of one document


@dataclass(frozen=True)
class _Outcome:
    """What became of one row."""

    pieces: list[Piece] = field(default_factory=list)
    altered: set[str] = field(default_factory=set)
    dropped: str | None = None


class Renderer:
    """The same row always gives the same documents, whatever rows are rendered with it and whenever."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", settings: DataSettings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._explained: set[str] = set()
        self.template_fingerprint: str | None = None
        if tokenizer.chat_template:
            identity = json.dumps([tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token], sort_keys=True)
            self.template_fingerprint = xxhash.xxh3_128_hexdigest(identity.encode())

    def render(self, rows: Sequence[Row]) -> Rendered:
        """The documents of these rows, in their order."""
        documents: list[Tokenized] = []
        dropped: Counter[str] = Counter()
        altered: Counter[str] = Counter()
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = rows[start : start + _BATCH_ROWS]
            outcomes = self._texts(batch) | self._chats(batch) | self._token_rows(batch)
            for index, row in enumerate(batch):
                outcome = _Outcome(dropped=row.content.reason) if isinstance(row.content, Skipped) else outcomes[index]
                if outcome.dropped is not None:
                    dropped[outcome.dropped] += 1
                    continue
                split = split_of(row.content, self._settings.eval_fraction)
                kept = [
                    piece for piece in outcome.pieces if np.count_nonzero(piece[1]) >= self._settings.min_loss_tokens
                ]
                documents += [Tokenized(input_ids, loss_mask, split, row.place) for input_ids, loss_mask in kept]
                if len(kept) < len(outcome.pieces):
                    dropped["too_few_loss_tokens"] += len(outcome.pieces) - len(kept)
                if kept and outcome.altered:
                    altered.update(sorted(outcome.altered))
        return Rendered(documents, len(rows), dict(dropped), dict(altered), dict(Counter(row.source for row in rows)))

    def prompt(self, row: Row) -> Tokenized | None:
        """What a model is given to write the row's last reply itself, never cut; None if the row has no prompt."""
        if isinstance(row.content, Chat):
            input_ids = self._chat_prompt(row, row.content)
        elif isinstance(row.content, Tokens):
            self._check_ids(row, row.content)
            mask = row.content.loss_mask
            reply_starts = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
            input_ids = row.content.input_ids[: reply_starts[-1] if len(reply_starts) else None]
        else:
            return None
        if input_ids is None or len(input_ids) == 0:
            return None
        split = split_of(row.content, self._settings.eval_fraction)
        return Tokenized(input_ids, np.zeros(len(input_ids), dtype=np.bool_), split, row.place)

    def _texts(self, rows: Sequence[Row]) -> dict[int, _Outcome]:
        texts = {index: row.content.text for index, row in enumerate(rows) if isinstance(row.content, Text)}
        outcomes = {index: _Outcome(dropped="blank_content") for index, text in texts.items() if not text.strip()}
        if wanted := [index for index in texts if index not in outcomes]:
            encoded = self._encode([texts[index] for index in wanted], add_special_tokens=True)
            for index, ids in zip(wanted, encoded["input_ids"], strict=True):
                windows = self._windows(np.array(ids, dtype=np.int64))
                outcomes[index] = _Outcome(windows, {"windowed"} if len(windows) > 1 else set())
        return outcomes

    def _windows(self, input_ids: NDArray[np.int64]) -> list[Piece]:
        """Every token but the text's first is learned once. Each window starts with one token that is only read."""
        # A model that was trained with BOS first predicts badly without it; others get the token before.
        has_bos = len(input_ids) > 0 and input_ids[0] == self._bos_id
        windows = []
        for start in range(0, max(len(input_ids) - 1, 1), self._settings.max_length - 1):
            window = input_ids[start : start + self._settings.max_length].copy()
            if has_bos:
                window[0] = input_ids[0]
            windows.append((window, np.arange(len(window)) > 0))
        return windows

    def _chats(self, rows: Sequence[Row]) -> dict[int, _Outcome]:
        outcomes: dict[int, _Outcome] = {}
        chats: dict[int, MaskedChat] = {}
        for index, row in enumerate(rows):
            if isinstance(row.content, Chat):
                try:
                    chats[index] = self._masked(row, row.content)
                except UnusableChatError as error:
                    self._explain(row, error)
                    outcomes[index] = _Outcome(dropped=error.reason)
        if chats:
            # The template has written the special tokens, BOS included.
            encoded = self._encode([chat.text for chat in chats.values()], add_special_tokens=False)
            for position, (index, chat) in enumerate(chats.items()):
                input_ids = np.array(encoded["input_ids"][position], dtype=np.int64)
                outcomes[index] = self._cut(input_ids, _token_mask(encoded[position], chat.spans), chat.altered)
        return outcomes

    def _masked(self, row: Row, chat: Chat) -> MaskedChat:
        replies = [message for message in chat.messages if message.role == "assistant"]
        if not replies:
            raise UnusableChatError("no_assistant_turn", f"it has no reply; fields found: {list_fields(row.fields)}")
        if all(reply.blank for reply in replies):
            raise UnusableChatError("blank_content", "its replies are blank")
        self._require_template(row)
        return self._turn_finder.mask(chat)

    def _chat_prompt(self, row: Row, chat: Chat) -> NDArray[np.int64] | None:
        messages = list(chat.messages)
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if all(message.blank for message in messages):
            return None
        self._require_template(row)
        try:
            text = self._template.render(messages, chat.tools, generation_prompt=True)
        except UnusableChatError as error:
            self._explain(row, error)
            return None
        return np.array(self._encode([text], add_special_tokens=False)["input_ids"][0], dtype=np.int64)

    def _token_rows(self, rows: Sequence[Row]) -> dict[int, _Outcome]:
        outcomes = {}
        for index, row in enumerate(rows):
            if isinstance(row.content, Tokens):
                self._check_ids(row, row.content)
                outcomes[index] = self._cut(row.content.input_ids, row.content.loss_mask, set())
        return outcomes

    def _cut(self, input_ids: NDArray[np.int64], loss_mask: NDArray[np.bool_], altered: set[str]) -> _Outcome:
        limit = self._settings.max_length
        if len(input_ids) <= limit:
            return _Outcome([(input_ids, loss_mask)], altered)
        if loss_mask.any() and not loss_mask[:limit].any():
            return _Outcome(dropped="prompt_too_long")
        return _Outcome([(input_ids[:limit].copy(), loss_mask[:limit].copy())], altered | {"cut"})

    def _encode(self, texts: list[str], *, add_special_tokens: bool) -> "BatchEncoding":
        encoded: BatchEncoding = self._tokenizer(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return encoded

    def _check_ids(self, row: Row, tokens: Tokens) -> None:
        if (largest := tokens.input_ids.max(initial=0)) > self._largest_id:
            raise InputError(
                f"{row.place}: `input_ids` holds {largest}, but the ids of {self._tokenizer.name_or_path} end at "
                f"{self._largest_id}. Tokenise the data with this model's tokenizer."
            )

    def _require_template(self, row: Row) -> None:
        if self.template_fingerprint is None:
            raise InputError(
                f"{row.place} is a chat, but {self._tokenizer.name_or_path} has no chat template. Use the model's chat "
                "or instruct version, put a chat_template.jinja in its folder, or give the rows as `text`."
            )

    def _explain(self, row: Row, error: UnusableChatError) -> None:
        """A count alone does not say what to correct, so the first row of each reason is named."""
        if error.reason not in self._explained:
            self._explained.add(error.reason)
            logger.warning("Dropping %s and rows like it (%s): %s.", row.place, error.reason, str(error).rstrip("."))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _turn_finder(self) -> TurnFinder:
        try:
            if not getattr(self._tokenizer, "is_fast", False):
                raise UnusableChatError("no_offsets", "its tokenizer does not report where each token lies in the text")
            return TurnFinder(self._template)
        except UnusableChatError as error:
            raise InputError(
                f"Cannot find the assistant's turns in chats for {self._tokenizer.name_or_path}: "
                f"{str(error).rstrip('.')}. Give the rows as `input_ids` with a `loss_mask`, or as `text`."
            ) from error

    @cached_property
    def _largest_id(self) -> int:
        return max(self._tokenizer.get_vocab().values())

    @cached_property
    def _bos_id(self) -> int | None:
        """The token that the tokenizer puts before every text, if any."""
        bare, whole = (self._encode(["a"], add_special_tokens=add)["input_ids"][0] for add in (False, True))
        return None if whole[:1] == bare[:1] else int(whole[0])


def _token_mask(encoding: Any, spans: Sequence[Span]) -> NDArray[np.bool_]:
    """True for the tokens that overlap a span. Bisecting costs far less than fetching every token's offsets."""
    tokens = range(len(encoding))
    loss_mask = np.zeros(len(tokens), dtype=np.bool_)
    last = 1  # nothing predicts the first token
    for start, end in spans:
        first = bisect_right(tokens, start, last, key=lambda token: encoding.token_to_chars(token)[1])
        last = bisect_left(tokens, end, first, key=lambda token: encoding.token_to_chars(token)[0])
        loss_mask[first:last] = True
    return loss_mask
