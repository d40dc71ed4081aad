"""Add context that only the teacher sees: a system prompt, example chats, or a part of each row.

A row is rendered twice. The version without the context is the document. The version with the context is the document's
`teacher_view`, and must have exactly the same learned tokens.
"""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.config.data import RenderSettings
from cachepipe.config.migrate import EXAMPLES_KEY, PROMPT_ONCE_KEY, prompt_record
from cachepipe.core.documents import Rendered, Tokenized
from cachepipe.core.images import ImageTokens
from cachepipe.data.rendering.renderer import Renderer
from cachepipe.data.rendering.split import Splitter
from cachepipe.data.rows import Chat, Message, Row, Text, Tokens
from cachepipe.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)
_REPEATED = "has_system_prompt"
_LONGEST = 2**20  # the most tokens that a cache stores for one document


@dataclass(frozen=True)
class TeacherContext:
    """What the teacher sees with every row. It is false if there is nothing."""

    system_prompt: str = ""
    examples: tuple[Message, ...] = ()
    examples_hash: dict[str, str] | None = None
    repeats_prompt: bool = False  # show the prompt even if the row has it too, as some stored work did

    def __bool__(self) -> bool:
        return bool(self.system_prompt or self.examples)

    def record(self) -> dict[str, Any]:
        """Return the context's entries for an identity. They hold hashes, since identities are shared."""
        once = {PROMPT_ONCE_KEY: True} if self.system_prompt and not self.repeats_prompt else {}
        return prompt_record(self.system_prompt) | once | ({EXAMPLES_KEY: self.examples_hash} if self.examples else {})

    def text(self, *own: str) -> str:
        """Join the system prompt and a row's `own` texts, the first of which is its system message."""
        return _paragraphs("" if self.is_in(own[0]) else self.system_prompt, *own)

    def is_in(self, system_message: str) -> bool:
        """Whether a row's system message already has the system prompt, as whole lines."""
        if self.repeats_prompt or not (self.system_prompt and system_message):
            return False
        return _trimmed_lines(self.system_prompt) in _trimmed_lines(system_message)

    def around(self, row: Row, chat: Chat, *, has_system_role: bool = True) -> Chat:
        """Return a chat as the teacher reads it: the system message, the examples, and then the chat's own turns.

        The row's context field ends the system message. With examples it starts the chat's first user message instead,
        so that all rows share the examples as a prefix. Without a system role, the first user message has it all.
        """
        first, *others = chat.messages
        own, turns = (first, others) if first.is_system else (Message("system", ""), [first, *others])
        is_in_turn = bool(self.examples and turns and turns[0].role == "user")
        text = self.text(_paragraphs(row.teacher_system, own.content), "" if is_in_turn else row.context)
        turns = [*self.examples, *(_prefixed(row.context, turns) if is_in_turn else turns)]
        if not first.is_system and (not text or (turns[0].role == "user" and not has_system_role)):
            return replace(chat, messages=tuple(_prefixed(text, turns)))
        return replace(chat, messages=(replace(own, content=text), *turns))


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _trimmed_lines(text: str) -> str:
    return "\n".join(["", *map(str.strip, text.strip().splitlines()), ""])


def _prefixed(text: str, turns: list[Message]) -> list[Message]:
    return [replace(turns[0], content=f"{text}\n\n{turns[0].content}"), *turns[1:]] if text.strip() else turns


def make_renderer(
    tokenizer: "PreTrainedTokenizerBase",
    settings: RenderSettings,
    context: TeacherContext | None,
    positions: int | None,
    splitter: Splitter,
    processor: ImageTokens | None = None,
) -> Renderer:
    """Return a renderer that adds the teacher's context, if any. `positions` is the teacher's context length."""
    context = TeacherContext() if context is None else context
    if context or settings.has_teacher_context:
        renderer: Renderer = ContextRenderer(tokenizer, settings, context, positions, processor)
    else:
        renderer = Renderer(tokenizer, settings, processor)
    renderer.splitter = splitter
    return renderer


class ContextRenderer(Renderer):
    """A `Renderer` whose documents and prompts have a `teacher_view`.

    `TeacherContext.around` says where the context goes in a chat. For plain text, it is prepended as plain text.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        settings: RenderSettings,
        context: TeacherContext,
        positions: int | None,
        processor: ImageTokens | None = None,
    ) -> None:
        if settings.learn == "everything":
            raise InputError("--learn everything would learn the teacher's context too. Leave one of them out.")
        super().__init__(tokenizer, settings, processor)
        self._context = context
        self._teacher_positions = min(max(positions or _LONGEST, settings.max_length), _LONGEST)
        uncut = {"chat_template": None, "max_length": _LONGEST, "min_loss_tokens": 1}
        self._teacher_renderer = Renderer(tokenizer, settings.model_copy(update=uncut), processor)

    def render(self, rows: Sequence[Row]) -> Rendered:
        documents: list[Tokenized] = []
        dropped, altered, unread = Counter[str](), Counter[str](), Counter[str]()
        for row in rows:
            rendered = super().render([row])
            dropped.update(rendered.dropped)
            unread.update(rendered.unread)
            found = rendered.documents
            if found and self._has_context(row):
                outcomes = list(map(self._fitted, found, self._views(row, found)))
                dropped.update(each for each in outcomes if isinstance(each, str))
                found = [each for each in outcomes if not isinstance(each, str)]
                pairs = zip(rendered.documents, outcomes, strict=True)
                if any(not isinstance(new, str) and len(new.input_ids) < len(old.input_ids) for old, new in pairs):
                    altered["cut_for_teacher_context"] += 1
            if found and self._settings.teacher_context_field and not row.context.strip():
                altered["no_teacher_context"] += 1
            if found and self._settings.teacher_only_system and not row.teacher_system.strip():
                altered["no_system_message"] += 1
            if found and self._is_repeated(row):
                altered[_REPEATED] += 1
            altered.update(rendered.altered if found else {})
            documents += found
        sources = dict(Counter(row.source for row in rows))
        return Rendered(documents, len(rows), dict(dropped), dict(altered), sources, dict(unread))

    def prompt(self, row: Row) -> Tokenized | str:
        prompt = super().prompt(row)
        if isinstance(prompt, str) or not self._has_context(row):
            return prompt
        view = self._prompt_view(row, prompt)
        return view if isinstance(view, str) else replace(prompt, teacher_view=view)

    def _window_length(self, row: Row) -> int:
        """Shorten a text's windows to leave room for the context, so that no text is truncated."""
        room = self._teacher_positions - len(self._text_context(row)) if self._has_context(row) else _LONGEST
        return (
            min(room, self._settings.max_length) if room > self._settings.min_loss_tokens else self._settings.max_length
        )

    def _views(self, row: Row, documents: list[Tokenized]) -> list[Tokenized | str]:
        """Return what the teacher reads for each of a row's documents, or the reason to drop it."""
        if isinstance(row.content, Text):
            return [self._before_text(row, document) for document in documents]
        if isinstance(row.content, Tokens):  # a sampled reply, whose ids must stay as they were drawn
            (document,) = documents
            start = int(document.loss_mask.argmax())
            view = self._prompt_view(row, replace(document, input_ids=document.input_ids[:start]))
            return [view if isinstance(view, str) else view.followed_by(document.input_ids[start:])]
        assert isinstance(row.content, Chat)
        rendered = self._teacher_renderer.render([replace(row, content=self._with_context(row, row.content))])
        candidates, views = deque(rendered.documents), list[Tokenized | str]()
        for document in documents:
            learned = _learned(document)
            while candidates and not np.array_equal(_learned(candidates[0])[: len(learned)], learned):
                candidates.popleft()
            reason = next(iter(rendered.dropped), "teacher_context_changes_reply")
            views.append(candidates.popleft().cut(len(learned)) if candidates else reason)
        return views

    def _prompt_view(self, row: Row, prompt: Tokenized) -> Tokenized | str:
        original = row.content.original if isinstance(row.content, Tokens) else row.content
        if isinstance(original, Chat):
            if original is not row.content:
                self._require_same_prompt(replace(row, content=original), prompt)
            return self._teacher_renderer.prompt(replace(row, content=self._with_context(row, original)))
        if isinstance(original, Text):
            return self._before_text(row, replace(prompt, loss_mask=np.zeros(len(prompt.input_ids), np.bool_)))
        raise InputError(
            f"{row.location} has only token ids, so the teacher's context cannot be added. Give messages or text, "
            "or the output of `cachepipe sample`."
        )

    def _require_same_prompt(self, row: Row, stored: Tokenized) -> None:
        """Raise InputError if the messages of a row from `sample` do not render to its stored prompt."""
        again = self._teacher_renderer.prompt(row)
        if isinstance(again, str) or not np.array_equal(again.input_ids, stored.input_ids):
            raise InputError(
                f"{row.location}: its `messages` do not give the prompt in its `input_ids`, so the teacher's context "
                "cannot be added. Use the same tokenizer, --chat-template and data.template_kwargs as for `sample`."
            )

    def _has_context(self, row: Row) -> bool:
        return bool(self._context or row.context.strip() or row.teacher_system.strip())

    def _fitted(self, document: Tokenized, view: Tokenized | str) -> Tokenized | str:
        """Attach a view to its document, and truncate both to fit the teacher's context length."""
        if isinstance(view, str):
            return view
        if len(document.images) > len(view.images):  # an image after the last loss token, where the view has ended
            document = document.cut(int(document.loss_mask.sum()))
        joined, fitting = replace(document, teacher_view=view), int(view.loss_mask[: self._teacher_positions].sum())
        if len(view.input_ids) <= self._teacher_positions:
            return joined
        needed = int(view.loss_mask.sum()) if self._settings.when_too_long == "drop" else self._settings.min_loss_tokens
        return joined.cut(fitting) if fitting >= needed else "teacher_context_too_long"

    def _with_context(self, row: Row, chat: Chat) -> Chat:
        if self._is_repeated(row) and _REPEATED not in self._logged_reasons:
            self._logged_reasons.add(_REPEATED)
            log.warning(
                "%s and rows like it already have the teacher's system prompt. The teacher reads it once, and the "
                "student reads it too. To hide it from the student, set data.teacher_only_system = true.",
                row.location,
            )
        return self._context.around(row, chat, has_system_role=self._templates.template(row, chat).writes_system)

    def _is_repeated(self, row: Row) -> bool:
        """Whether the student's own chat has the teacher's system prompt."""
        chat = row.content.original if isinstance(row.content, Tokens) else row.content
        return isinstance(chat, Chat) and chat.messages[0].is_system and self._context.is_in(chat.messages[0].content)

    def _text_context(self, row: Row) -> list[int]:
        if self._context.examples:
            raise InputError(
                f"{row.location} is plain text, and --examples are turns of a chat. Leave one of them out."
            )
        text = self._context.text("", row.context)
        return list(self._encode([f"{text}\n\n"], add_special_tokens=False)["input_ids"][0])

    def _before_text(self, row: Row, document: Tokenized) -> Tokenized:
        context, at = self._text_context(row), int(document.input_ids[0] == self._bos_id)
        input_ids, loss_mask = (
            np.insert(document.input_ids, at, context),
            np.insert(document.loss_mask, at, [False] * len(context)),
        )
        return replace(document, input_ids=input_ids, loss_mask=loss_mask)


def _learned(document: Tokenized) -> NDArray[np.int64]:
    return document.input_ids[document.loss_mask]
