"""Turn rows into documents (token ids, a loss mask and a split), and count what was dropped or altered."""

import copy
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cachepipe.config.data import RenderSettings
from cachepipe.core.documents import CONSTRAINED, Rendered, Tokenized
from cachepipe.core.grammar import Grammar, Grammars
from cachepipe.core.images import ImageTokens
from cachepipe.data.rendering.image_spans import expanded, find_spans, fitted, refuse_stray_tokens
from cachepipe.data.rendering.split import Splitter
from cachepipe.data.rendering.stops import StopTokens
from cachepipe.data.rendering.template import UnusableChatError
from cachepipe.data.rendering.template_set import TemplateSet, template_fingerprint
from cachepipe.data.rendering.turns import MaskedChat, assistant_turns, ending_with_turn, render_checked
from cachepipe.data.rows import (
    BROKEN_REPLY,
    REJECTIONS,
    Chat,
    Message,
    Row,
    Skipped,
    Text,
    Tokens,
    images_of,
    list_fields,
)
from cachepipe.errors import InputError

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

log = logging.getLogger(__name__)

# Enough rows to keep the tokenizer's threads busy. Its results take about 100 bytes per token until they become arrays.
_BATCH_ROWS = 256


@dataclass(frozen=True)
class _RowOutcome:
    """The result of rendering one row: its documents, how they were altered, and why any were dropped."""

    documents: list[Tokens] = field(default_factory=list)
    altered: set[str] = field(default_factory=set)
    dropped: list[str] = field(default_factory=list)  # one reason for the whole row, or one per dropped document


_TOO_LONG = _RowOutcome(dropped=["prompt_too_long"])


class Renderer:
    """Turns rows into documents with one tokenizer.

    Rendering is deterministic: a row gives the same documents in any batch and on any date. If the settings name a chat
    template, the constructor installs it on the tokenizer. Rows with images need the model's `processor`.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", settings: RenderSettings, processor: ImageTokens | None = None
    ) -> None:
        self._tokenizer, self._processor = tokenizer, processor
        self._settings = settings
        self.splitter = Splitter(settings.eval_fraction)  # `make_renderer` sets one fitted to the data
        self._teacher_positions = settings.max_length  # `ContextRenderer` raises this
        self._logged_reasons: set[str] = set()
        self.has_teacher = True  # whether a teacher will read the documents
        self._templates = TemplateSet(tokenizer, settings)
        if settings.append_eos and tokenizer.eos_token_id is None:
            raise InputError(f"{tokenizer.name_or_path} has no end token. Leave out data.append_eos.")
        self.template_fingerprint = template_fingerprint(tokenizer)

    def render(self, rows: Sequence[Row]) -> Rendered:
        """Return the documents of these rows in their order, with counts of what was dropped or altered."""
        documents: list[Tokenized] = []
        dropped: Counter[str] = Counter()
        altered: Counter[str] = Counter()
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = rows[start : start + _BATCH_ROWS]
            for row, outcome in zip(batch, self._render_batch(batch), strict=True):
                outcome = self._without_stray_tokens(row, outcome)
                dropped.update(outcome.dropped)
                minimum = self._settings.min_loss_tokens
                kept = [tokens for tokens in outcome.documents if np.count_nonzero(tokens.loss_mask) >= minimum]
                if len(kept) < len(outcome.documents):
                    dropped["too_few_loss_tokens"] += len(outcome.documents) - len(kept)
                if kept:
                    split = self.splitter(row.content)
                    grammar, policy = (
                        self._grammar(row),
                        row.content.policy if isinstance(row.content, Tokens) else None,
                    )
                    for each in kept:
                        own = policy and policy.first(int(each.loss_mask.sum()))  # the reply may have been truncated
                        beside = grammar, own, each.images
                        documents.append(Tokenized(each.input_ids, each.loss_mask, split, row.location, None, *beside))
                    altered.update(sorted(outcome.altered) + [CONSTRAINED] * bool(grammar))
        sources = dict(Counter(row.source for row in rows))
        return Rendered(documents, len(rows), dict(dropped), dict(altered), sources, self.unread(rows))

    def unread(self, rows: Sequence[Row]) -> dict[str, int]:
        """For each field or message key, count the rows in which it has a value but no effect."""
        counts: Counter[str] = Counter()
        for row in rows:
            names = set(row.unread)
            if isinstance(row.content, Chat):
                names |= self._templates.unread_names(row, row.content)
            counts.update(sorted(name for name in names if name.lower() not in self._settings.ignored))
        return dict(counts)

    def prompt(self, row: Row) -> Tokenized | str:
        """Return the prompt for generating the row's last reply, or the reason to drop the row.

        The prompt is never truncated to `max_length`, and its loss mask is all false.
        """
        if reason := self._drop_reason(row):
            return reason
        tokens = None
        try:
            if isinstance(row.content, Chat):
                tokens = self._chat_prompt(row, row.content)
            elif isinstance(row.content, Tokens):
                tokens = _first(own := self._with_own_spans(row.content), len(own.prompt_ids()))
            if tokens and self._processor:
                refuse_stray_tokens(tokens.input_ids, tokens.images, self._processor)
        except UnusableChatError as error:
            return self._drop(row, error).dropped[0]
        if tokens is None or len(tokens.input_ids) == 0:
            return "no_prompt"
        split, nothing = self.splitter(row.content), np.zeros(len(tokens.input_ids), dtype=np.bool_)
        return Tokenized(tokens.input_ids, nothing, split, row.location, images=tokens.images)

    def prompt_to_answer(self, row: Row, max_new_tokens: int | None) -> Tokenized | str:
        """Return a prompt that leaves room for a reply, or the reason to drop the row. Plain text is continued."""
        if isinstance(row.content, Text):
            rendered = self._without_eos.render([row])
            prompt = rendered.documents[0] if rendered.documents else next(iter(rendered.dropped), "no_prompt")
            if "windowed" in rendered.altered:
                return "prompt_too_long"
        else:
            prompt = self.prompt(row)
        if isinstance(prompt, str):
            return prompt
        if (room := self._settings.max_length - len(prompt.input_ids)) <= 0:
            return "prompt_too_long"
        return prompt if min(room, max_new_tokens or 1) <= self.reply_room(prompt) else "teacher_context_too_long"

    def reply_room(self, prompt: Tokenized) -> int:
        """Return how many tokens fit after a prompt, both in `max_length` and in the teacher's positions."""
        room = self._settings.max_length - len(prompt.input_ids)
        return min(room, self._teacher_positions - len(prompt.for_teacher.input_ids))

    def read_reply(self, row: Row, chat: Chat, tokens: Tokens) -> Message | None:
        """Parse a generated reply to `chat` (the learned part of `tokens`) into reasoning, text and tool calls.

        Returns None if the reply does not follow the template, or if the template's turns cannot be found.
        """
        try:
            return self._templates.reply_parser(row, chat).parse(chat, tokens)
        except (UnusableChatError, InputError):
            return None

    def probe_chats(self) -> list[Tokens]:
        """Render a small chat with each of the tokenizer's templates. The text of every message is "Probe"."""
        chats = self._templates.probe_chats()
        return [document for outcome in self._tokenize_chats(chats) for document in outcome.documents]

    def stop_tokens(self) -> StopTokens:
        """Return the tokens that stop a reply under the tokenizer's templates, and those that must not."""
        return self._templates.stop_tokens()

    def assistant_header(self) -> str:
        """Return the text that the template writes between a question and its reply, or "" if unknown."""
        return self._templates.assistant_header()

    def _render_batch(self, rows: Sequence[Row]) -> list[_RowOutcome]:
        """Return the outcome of each row. Texts and chats are collected first, so that they are tokenised together."""
        outcomes: dict[int, _RowOutcome] = {}
        texts: dict[int, str] = {}
        chats: dict[int, MaskedChat] = {}
        notes_on_chats: dict[int, set[str]] = {}
        for index, row in enumerate(rows):
            if reason := self._drop_reason(row):
                outcomes[index] = _RowOutcome(dropped=[reason])
            elif isinstance(row.content, Text):
                texts[index] = row.content.text
            elif isinstance(row.content, Tokens):
                outcomes[index] = self._render_tokens(row, row.content)
            elif isinstance(row.content, Chat):
                try:
                    chat = self._templates.without_end_tokens(row, row.content)
                    notes_on_chats[index] = _notes_on_chat(chat, trimmed=chat is not row.content)
                    self._require_learnable(row, chat)
                    if self._settings.learn == "each":
                        outcomes[index] = self._render_each_turn(row, chat)
                    elif chat.images:  # alone, since finding its spans may drop it
                        (outcomes[index],) = self._tokenize_chats([self._mask_chat(row, chat)])
                    else:
                        chats[index] = self._mask_chat(row, chat)
                except UnusableChatError as error:
                    outcomes[index] = self._drop(row, error)
        windows = [self._window_length(rows[index]) for index in texts]
        outcomes.update(zip(texts, self._tokenize_texts(list(texts.values()), windows), strict=True))
        outcomes.update(zip(chats, self._tokenize_chats(list(chats.values())), strict=True))
        for index, notes in notes_on_chats.items():
            if notes:
                outcomes[index] = replace(outcomes[index], altered=outcomes[index].altered | notes)
        return [outcomes[index] for index in range(len(rows))]

    def _render_tokens(self, row: Row, tokens: Tokens) -> _RowOutcome:
        notes = self._notes_on_sampled(row, tokens)
        try:
            if (grammar := self._grammar(row)) and not grammar.admits(tokens.input_ids[tokens.loss_mask]):
                raise UnusableChatError(BROKEN_REPLY, "its reply breaks its constraint")
            return self._cut(self._with_own_spans(tokens), notes)
        except UnusableChatError as error:
            return self._drop(row, error)

    def _with_own_spans(self, tokens: Tokens) -> Tokens:
        """Return the ids and the mask, with this model's tokens for each image."""
        own = _as_document(tokens)
        own = fitted(own, self._processor) if self._processor else own
        return Tokens(own.input_ids, own.loss_mask, images=own.images)

    def _without_stray_tokens(self, row: Row, outcome: _RowOutcome) -> _RowOutcome:
        try:
            for tokens in outcome.documents:
                if self._processor:
                    refuse_stray_tokens(tokens.input_ids, tokens.images, self._processor)
        except UnusableChatError as error:
            return self._drop(row, error)
        return outcome

    def _drop_reason(self, row: Row) -> str | None:
        """Return the reason to drop a row before it is rendered, if there is one."""
        content = row.content
        if images_of(content) and not self._processor:
            raise InputError(
                f"{row.location} has an image, which this command cannot use here.",
                "Use cache, sample, train, eval or distill. There, a Hub data set needs an image in its first rows.",
            )
        if images_of(content) and self._settings.learn == "everything":
            raise InputError(f"{row.location} has an image, which cannot be learned. Leave out --learn everything.")
        if isinstance(content, Tokens):
            self._check_ids(row, content)
            return self._other_text_reason(row, content)
        if isinstance(content, Skipped):
            return content.reason
        if isinstance(content, Text) and not content.text.strip():
            return "blank_content"
        if not self._settings.min_characters:
            return None
        return "too_few_characters" if content.characters < self._settings.min_characters else None

    def _grammar(self, row: Row) -> Grammar | None:
        """Compile the constraint under which a row's reply was sampled, if there was one."""
        constraint = row.content.constraint if isinstance(row.content, Tokens) else None
        return self._grammars.compile(constraint) if constraint else None

    def _window_length(self, row: Row) -> int:
        """Return the length of the windows into which a row of plain text is split."""
        return self._settings.max_length

    def _tokenize_texts(self, texts: list[str], windows: list[int]) -> list[_RowOutcome]:
        """Tokenise plain texts in one batch, and split each into windows of the length given for it."""
        if not texts:
            return []
        encoded = self._encode(texts, add_special_tokens=True)["input_ids"]
        if self._settings.append_eos:
            eos = [self._tokenizer.eos_token_id]
            encoded = [ids if ids[-1:] == eos else ids + eos for ids in encoded]
        return list(map(self._split_into_windows, (np.array(ids, dtype=np.int64) for ids in encoded), windows))

    def _split_into_windows(self, input_ids: NDArray[np.int64], max_length: int) -> _RowOutcome:
        """Split a text into windows of at most `max_length`, so that each token after the first is learned once.

        Each window starts with one token that is not learned. That token is BOS if the text starts with BOS, because a
        model trained with BOS predicts badly without it. Otherwise it is the last token of the previous window.
        """
        has_bos = len(input_ids) > 0 and input_ids[0] == self._bos_id
        windows = []
        for start in range(0, max(len(input_ids) - 1, 1), max_length - 1):
            window = input_ids[start : start + max_length].copy()
            if has_bos:
                window[0] = input_ids[0]
            windows.append(Tokens(window, loss_mask=np.arange(len(window)) > 0))
        return _RowOutcome(windows, {"windowed"} if len(windows) > 1 else set())

    def _tokenize_chats(self, chats: Sequence[MaskedChat]) -> list[_RowOutcome]:
        """Tokenise rendered chats in one batch, build their loss masks, and truncate them to `max_length`."""
        if not chats:
            return []
        return [self._cut(tokens, chat.altered) for tokens, chat in zip(self._encode_chats(chats), chats, strict=True)]

    def _encode_chats(self, chats: Sequence[MaskedChat]) -> list[Tokens]:
        processor, found = self._processor, []
        chats = [expanded(chat, processor) if processor and chat.images else chat for chat in chats]
        # The template has written the special tokens, BOS included.
        encoded = self._encode([chat.text for chat in chats], add_special_tokens=False)
        for index, chat in enumerate(chats):
            input_ids = np.array(encoded["input_ids"][index], dtype=np.int64)
            loss_mask = chat.loss_mask(encoded[index]) if chat.spans else np.zeros(len(input_ids), np.bool_)
            spans = find_spans(input_ids, chat.images, processor) if processor else ()
            found.append(Tokens(input_ids, loss_mask, images=spans))
        return found

    def _require_learnable(self, row: Row, chat: Chat) -> None:
        """Raise UnusableChatError if the chat has nothing to learn under the setting `learn`."""
        if chat.rejected:
            raise UnusableChatError(chat.rejected, REJECTIONS[chat.rejected])
        replies = [message for message in chat.messages if message.role == "assistant"]
        if self._settings.learn == "everything":
            if all(message.blank for message in chat.messages):
                raise UnusableChatError("blank_content", "its messages are blank")
            return
        if not replies:
            raise UnusableChatError("no_assistant_turn", f"it has no reply; fields found: {list_fields(row.fields)}")
        if self._settings.learn == "last":
            replies = [chat.messages[index] for index in assistant_turns(chat.messages)[-1]]
        if not any(reply.learn for reply in replies):
            raise UnusableChatError(
                "no_turn_to_learn", "its replies are marked as not to be learned, or are within its prompt"
            )
        if all(reply.blank for reply in replies if reply.learn):
            raise UnusableChatError("blank_content", "its replies are blank")

    def _mask_chat(self, row: Row, chat: Chat) -> MaskedChat:
        """Render a chat as one text, with the spans to learn under the setting `learn`."""
        if self._settings.learn == "last":
            chat = ending_with_turn(chat, assistant_turns(chat.messages)[-1])
        masked = self._templates.turn_finder(row, chat).mask(chat)
        return masked.learn_everything() if self._settings.learn == "everything" else masked

    def _render_each_turn(self, row: Row, chat: Chat) -> _RowOutcome:
        """Make one document per assistant turn, holding the chat up to the end of that turn.

        Many templates keep only the last turn's reasoning, so this is the way to learn the reasoning of every turn.
        """
        finder = self._templates.turn_finder(row, chat)
        total = _RowOutcome()
        past_limit = False
        for turn in assistant_turns(chat.messages):
            replies = [reply for reply in chat.messages[turn.start : turn.stop] if reply.learn]
            if all(reply.blank for reply in replies):
                total.altered.update(["blank_turn_not_learned"] if replies else [])
                continue
            try:
                if past_limit:
                    outcome = _TOO_LONG
                else:
                    (outcome,) = self._tokenize_chats([finder.mask(ending_with_turn(chat, turn))])
            except UnusableChatError as error:
                outcome = self._drop(row, error)
            # A prompt shrinks only when a user's message lets the template drop the reasoning before it. So once a
            # prompt that ends with a user's message is too long, all later ones are, and need not be rendered.
            past_limit = past_limit or (outcome is _TOO_LONG and chat.messages[turn.start - 1].role == "user")
            total.documents.extend(outcome.documents)
            total.altered.update(outcome.altered)
            total.dropped.extend(outcome.dropped)
        return total

    def _chat_prompt(self, row: Row, chat: Chat) -> Tokens | None:
        """Tokenise the chat with a generation prompt in place of its last reply. Returns None if it is blank."""
        chat = self._templates.without_end_tokens(row, chat.without_last_reply())
        if all(message.blank for message in chat.messages):
            return None
        template = self._templates.template(row, chat)
        text = template.render(chat.messages, chat.tools, generation_prompt=True, with_images=True)
        # Templates leave out messages only where user and assistant do not alternate, so only then is that checked.
        if any(message.role != role for message, role in zip(chat.messages, cycle(["user", "assistant"]))):
            render_checked(template, chat, range(len(chat.messages)), generation_prompt=True)
        return self._encode_chats([MaskedChat(text, [], set(), [], tuple(chat.images))])[0]

    def _cut(self, tokens: Tokens, altered: set[str]) -> _RowOutcome:
        """Truncate a document to `max_length`, and never inside an image.

        The document is dropped instead if it would lose all of its learned tokens, or if it would lose any and
        `when_too_long` is "drop".
        """
        limit, loss_mask = self._settings.max_length, tokens.loss_mask
        if len(loss_mask) <= limit:
            return _RowOutcome([tokens], altered)
        if loss_mask.any() and not loss_mask[:limit].any():
            return _TOO_LONG
        if self._settings.when_too_long == "drop" and loss_mask[limit:].any():
            return _RowOutcome(dropped=["too_long"])
        return _RowOutcome([_first(tokens, limit)], altered | {"cut"})

    def _encode(self, texts: list[str], *, add_special_tokens: bool) -> "BatchEncoding":
        encoded: BatchEncoding = self._tokenizer(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return encoded

    def _check_ids(self, row: Row, tokens: Tokens) -> None:
        """Raise InputError if a row has a token id beyond the tokenizer's range."""
        if (largest := tokens.input_ids.max(initial=0)) > self._largest_id:
            raise InputError(
                f"{row.location}: `input_ids` holds {largest}, but the ids of {self._tokenizer.name_or_path} end at "
                f"{self._largest_id}. Tokenise the data with this model's tokenizer."
            )

    def _other_text_reason(self, row: Row, tokens: Tokens) -> str | None:
        """Return a reason to drop a row from `sample` whose ids do not decode to its stored reply."""
        if tokens.decoded is None:
            return None
        decoded = str(self._tokenizer.decode(tokens.input_ids[tokens.loss_mask].tolist()))
        if "".join(decoded.split()) == "".join(tokens.decoded.split()):
            return None
        detail = (
            f"with {self._tokenizer.name_or_path} its `input_ids` do not decode to the text in `decoded`, so "
            "they come from another tokenizer or the line was edited"
        )
        return self._drop(row, UnusableChatError("ids_are_other_text", detail)).dropped[0]

    def _notes_on_sampled(self, row: Row, tokens: Tokens) -> set[str]:
        """Return the `altered` counts for a row from `sample`, and warn if its context is now missing."""
        doubts = {}
        if tokens.written_with_context and self.has_teacher and not self._has_context(row):
            doubts["written_with_context"] = (
                "it was generated with context that the teacher does not get now. To distil that context, set the "
                "same --system-prompt, --examples, data.teacher_context_field or "
                "data.teacher_only_system as for `sample`"
            )
        for reason in doubts.keys() - self._logged_reasons:
            self._logged_reasons.add(reason)
            log.warning("Check %s and rows like it (%s): %s.", row.location, reason, doubts[reason])
        return {*doubts, *(["unfinished_reply"] if tokens.unfinished else [])}

    def _has_context(self, row: Row) -> bool:
        return False

    def _drop(self, row: Row, error: UnusableChatError) -> _RowOutcome:
        """Drop a row. The first row dropped for each reason is logged, to show the user what to correct."""
        if error.reason not in self._logged_reasons:
            self._logged_reasons.add(error.reason)
            log.warning("Dropping %s and rows like it (%s): %s.", row.location, error.reason, error)
        return _RowOutcome(dropped=[error.reason])

    @cached_property
    def _without_eos(self) -> "Renderer":
        """A copy of this renderer that appends no EOS, for text that a model will continue."""
        other = copy.copy(self)
        other._settings = self._settings.model_copy(update={"append_eos": False})
        return other

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer)

    @cached_property
    def _largest_id(self) -> int:
        return max(self._tokenizer.get_vocab().values())

    @cached_property
    def _bos_id(self) -> int | None:
        """The token that the tokenizer puts before every text, if any."""
        bare, whole = (self._encode(["a"], add_special_tokens=add)["input_ids"][0] for add in (False, True))
        return None if whole[:1] == bare[:1] else int(whole[0])


def _as_document(tokens: Tokens) -> Tokenized:
    return Tokenized(tokens.input_ids, tokens.loss_mask, "train", "", images=tokens.images)


def _first(tokens: Tokens, count: int) -> Tokens:
    kept = _as_document(tokens).first(count)
    return Tokens(kept.input_ids.copy(), kept.loss_mask.copy(), images=kept.images)


def _notes_on_chat(chat: Chat, *, trimmed: bool) -> set[str]:
    """Return the `altered` counts for a chat. `trimmed` means that an end token was stripped from a reply."""
    asks_nothing = any(message.role == "user" and message.blank for message in chat.messages)
    return {note for note, applies in (("end_token_removed", trimmed), ("empty_prompt", asks_nothing)) if applies}
