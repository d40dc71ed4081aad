"""Convert a cache's documents to the student's tokens, and find the teacher's target for each token."""

import codecs
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.cache.format.codec import MAX_DOCUMENT_TOKENS
from cachepipe.config.data import RenderSettings
from cachepipe.core.documents import Tokenized
from cachepipe.core.prefixes import Ids
from cachepipe.data import Chat, Renderer, Row, Tokens
from cachepipe.errors import InputError
from cachepipe.producers.retokenize.alignment import align
from cachepipe.producers.retokenize.spelling import Spelling

NO_MESSAGES, CONTROL_AS_TEXT = "chat_without_messages", "control_token_as_text"  # names in the counts
UNPARSED_REPLY = "unparsed_reply"
_CUT = "Q7c1e94b0a65d3f8C"  # marks where an unfinished reply was cut off, while it is rendered
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class Aligned:
    """A document in the student's tokens, with one item per token in every array."""

    tokens: Tokenized
    rows: Ids  # the row of the cached document's targets that predicts from the same byte, or -1
    teacher_ids: Ids  # the teacher's token there
    spaces: Ids  # as in a `Pairing`

    @classmethod
    def of(cls, cached: Tokenized, ids: Ids, loss_mask: NDArray[np.bool_], partners: Ids, spaces: Ids) -> "Aligned":
        """`partners` are positions in `cached`. A position outside it, or without a target, gets no row."""
        partners = np.where((partners >= 0) & (partners < len(cached.input_ids)), partners, 0)
        rows = np.where(cached.loss_mask[partners] & loss_mask, cached.loss_mask.cumsum()[partners] - 1, -1)
        return cls(Tokenized(ids, loss_mask, cached.split, cached.source), rows, cached.input_ids[partners], spaces)

    def cut(self, length: int) -> "Aligned":
        tokens = self.tokens
        tokens = replace(tokens, input_ids=tokens.input_ids[:length], loss_mask=tokens.loss_mask[:length])
        return Aligned(tokens, self.rows[:length], self.teacher_ids[:length], self.spaces[:length])


Converted = Aligned | str  # a document, or the reason to drop it


@dataclass
class Side:
    """The tokenizer and rendering settings of either the teacher or the student."""

    tokenizer: Any
    spelling: Spelling
    settings: RenderSettings

    def __reduce__(self) -> tuple[Any, ...]:
        return Side, (self.tokenizer, self.spelling, self.settings)  # a compiled template does not pickle

    @cached_property
    def renderer(self) -> Renderer:
        return self._renderer(self.settings.learn)

    @cached_property
    def reply_renderer(self) -> Renderer:
        return self._renderer("last")

    def end_of_turn(self) -> int | None:
        """Return the token that follows a reply's text, if the template has it learned."""
        for chat in self.renderer.probe_chats()[:1]:
            learned = chat.input_ids[chat.loss_mask]
            spelled = self.spelling.spell(learned)
            end = spelled.data.lower().rfind(b"probe") + len(b"probe")
            return next(iter(learned[spelled.edges[:-1] >= end].tolist()), None)
        return None

    def left_open(self, chat: Tokenized) -> Tokenized | None:
        """Cut a chat before the marker in its last reply. Returns None if the template has left that part out."""
        spelled = self.spelling.spell(chat.input_ids[chat.loss_mask])
        if (marker := spelled.data.lower().rfind(_CUT.lower().encode())) < 0:
            return None
        return chat.cut(int((spelled.edges[1:] < marker).sum()))  # the space before the marker goes too

    def _renderer(self, learn: str) -> Renderer:
        """Make a renderer that neither truncates nor drops a chat for its length."""
        whole = {"max_length": MAX_DOCUMENT_TOKENS, "min_loss_tokens": 1, "min_characters": 0, "append_eos": False}
        return Renderer(self.tokenizer, self.settings.model_copy(update=whole | {"learn": learn}))


class Converter:
    """Turns the cached documents of one row into the student's.

    `window_length` is that of a full window of a long text, or None if windows must not be joined.
    """

    def __init__(self, teacher: Side, student: Side, window_length: int | None) -> None:
        self.teacher, self.student, self._window_length = teacher, student, window_length
        vocabulary, spelling = student.spelling.vocabulary, teacher.spelling
        self._namesakes = np.array(
            [vocabulary.get(spelling.names.get(id_, ""), -1) for id_ in range(len(spelling.pieces))]
        )
        self.renumbers = student.spelling.is_renumbering_of(spelling)
        self.controls = self._control_tokens()

    def convert(self, cached: Sequence[Tokenized], row: Row | None, altered: Counter[str]) -> list[Converted]:
        """Convert each cached document of a row. `row` is needed for a chat. Changes are counted in `altered`."""
        content = row and row.content
        if row and isinstance(content, Chat):
            return self._chat(cached, row, altered)
        if row and isinstance(content, Tokens) and isinstance(content.original, Chat):
            return [self._sampled_reply(each, row, content, content.original, altered) for each in cached]
        if row and not (cached[0].loss_mask[1:].all() or isinstance(content, Tokens)):
            raise ChangedRowError(row.location)
        if self.renumbers:
            return [self._renumbered(each) for each in cached]
        if isinstance(content, Tokens) and content.sampled:  # with no chat, only its last token may be a control token
            inner = content.input_ids[content.loss_mask][: None if content.unfinished else -1]
            if (self.teacher.spelling.is_control[inner] & (self._namesakes[inner] < 0)).any():
                return [UNPARSED_REPLY] * len(cached)
        return [outcome for windows in self._texts(cached) for outcome in self._text(windows, altered)]

    def _control_tokens(self) -> dict[int, int]:
        """Map the teacher's control tokens to the student's: the end of a turn, then by name, then EOS and BOS."""
        teacher, student = self.teacher, self.student
        teachers_end, students_end = teacher.end_of_turn(), student.end_of_turn()
        if teachers_end is not None and not teacher.spelling.is_added[teachers_end]:
            teachers_end = None  # it is plain text, such as a line break
        pairs = [  # a later one wins
            (teacher.tokenizer.bos_token_id, student.tokenizer.bos_token_id),
            (teacher.tokenizer.eos_token_id, student.tokenizer.eos_token_id),
            (teachers_end, student.tokenizer.eos_token_id),
            *(
                (id_, self._namesakes[id_])
                for id_ in np.flatnonzero(teacher.spelling.is_control & (self._namesakes >= 0))
            ),
            (teachers_end, students_end),
        ]
        return {int(old): int(new) for old, new in pairs if old is not None and new is not None}

    def _renumbered(self, cached: Tokenized) -> Aligned:
        positions = np.arange(len(cached.input_ids))
        return Aligned.of(cached, self._namesakes[cached.input_ids], cached.loss_mask, positions, 0 * positions)

    def _texts(self, cached: Sequence[Tokenized]) -> Iterator[Sequence[Tokenized]]:
        """Group the windows that follow each other in one text. Each starts with BOS, or repeats one token."""
        bos, starts = self.teacher.spelling.wrapping[0][:1], [0]
        for index, (before, window) in enumerate(pairwise(cached), 1):
            is_full = len(before.input_ids) == self._window_length and before.loss_mask[1:].all()
            is_repeated_row = np.array_equal(window.input_ids, cached[starts[-1]].input_ids)
            if is_repeated_row or not (is_full and window.input_ids[0] in (bos or before.input_ids[-1:])):
                starts.append(index)
        return (cached[start:stop] for start, stop in pairwise([*starts, len(cached)]))

    def _text(self, windows: Sequence[Tokenized], altered: Counter[str]) -> Iterator[Converted]:
        """Encode a whole text again, and divide it where the teacher's windows were."""
        teacher_ids = np.concatenate([windows[0].input_ids[:1], *(each.input_ids[1:] for each in windows)])
        teacher_mask = np.concatenate([[False], *(each.loss_mask[1:] for each in windows)])
        text = self._decode(teacher_ids, teacher_mask, altered)
        if text is None:
            yield from [NO_MESSAGES] * len(windows)
            return
        ids = np.array(self.student.tokenizer(text, verbose=False)["input_ids"], np.int64)
        found = align(self.teacher.spelling.spell(teacher_ids), self.student.spelling.spell(ids))
        owners = found.owners.clip(max=len(teacher_ids) - 1)
        loss_mask = teacher_mask[owners] | teacher_mask[1:].all()
        offsets = np.cumsum([0, *(len(each.input_ids) - 1 for each in windows)])
        starts = owners.searchsorted(offsets, "right").clip(min=1)
        starts[0], bos = 1, self.student.spelling.wrapping[0][:1]
        for window, offset, (start, stop) in zip(windows, offsets, pairwise(starts), strict=False):
            part = slice(start - 1, stop)  # with one token that is only read, as `Renderer` makes windows
            window_ids, window_mask = ids[part].copy(), loss_mask[part].copy()
            window_ids[: len(bos)], window_mask[:1] = bos, False
            yield Aligned.of(window, window_ids, window_mask, found.partners[part] - offset, found.spaces[part])

    def _decode(self, ids: Ids, loss_mask: NDArray[np.bool_], altered: Counter[str]) -> str | None:
        """Return the text of the teacher's tokens, or None if its prompt is in a template that the student lacks."""
        teacher, student = self.teacher.spelling, self.student.spelling
        (before, after), is_foreign = teacher.wrapping, teacher.is_control[ids] & (self._namesakes[ids] < 0)
        start = len(before) if ids[: len(before)].tolist() == before else 0
        start = start or int(is_foreign[0] and ids[0] == self.teacher.tokenizer.bos_token_id)
        stop = len(ids) - (len(after) if ids[len(ids) - len(after) :].tolist() == after else 0)
        if not loss_mask[1:].all() and (is_foreign & ~loss_mask)[start:stop].any():
            return None
        ending = self.controls.get(int(ids[stop - 1]), -1) if stop > start and is_foreign[stop - 1] else -1
        if self.teacher.settings.append_eos and stop > start and ids[stop - 1] == self.teacher.tokenizer.eos_token_id:
            ending = ending if (eos := self.student.tokenizer.eos_token_id) is None else eos
        has_ending = ending >= 0 and student.is_control[ending]
        stop -= int(has_ending)
        if is_foreign[start:stop].any():
            altered[CONTROL_AS_TEXT] += 1
        # A document may start or end within a character. The decoder holds back one that is not complete.
        data = teacher.text_bytes(ids[start:stop]).lstrip(_CONTINUATION_BYTES)
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
        writes_ending = has_ending and ending not in student.wrapping[1]  # or the tokenizer adds it
        return text + (student.pieces[ending].decode() if writes_ending else "")

    def _chat(self, cached: Sequence[Tokenized], row: Row, altered: Counter[str]) -> list[Converted]:
        """Render a chat for both models. With `learn = "each"` the cache may hold only some of its documents."""
        self._require_template(row)
        teachers, students = self.teacher.renderer.render([row]), self.student.renderer.render([row])
        numbers = [_number_of(each, teachers.documents) for each in cached]
        if students.dropped != teachers.dropped or len(students.documents) != len(teachers.documents):
            return [next(iter(students.dropped), "templates_keep_other_turns")] * len(cached)
        altered.update(students.altered.keys() - teachers.altered.keys())
        return [
            self._turns(each, teachers.documents[number], students.documents[number])
            for each, number in zip(cached, numbers, strict=True)
        ]

    def _sampled_reply(
        self, cached: Tokenized, row: Row, tokens: Tokens, chat: Chat, altered: Counter[str]
    ) -> Converted:
        """Parse the reply of a line from `sample`, and render it for the student. The teacher scored its ids."""
        self._require_template(row)
        whole = replace(cached, input_ids=tokens.input_ids, loss_mask=tokens.loss_mask)
        _number_of(cached, [whole])
        chat = chat.without_last_reply()
        if not (reply := self.teacher.renderer.read_reply(row, chat, tokens)):
            return UNPARSED_REPLY
        if tokens.unfinished:  # in its reasoning or its text, and perhaps within a character
            content, reasoning = (text.rstrip("\ufffd").rstrip() for text in (reply.content, reply.reasoning))
            reply = (
                replace(reply, content=f"{content} {_CUT}")
                if content
                else replace(reply, content="", reasoning=f"{reasoning} {_CUT}")
            )
        chat = replace(chat, messages=(*chat.messages, reply))
        students = self.student.reply_renderer.render([replace(row, content=chat)])
        altered.update(students.altered.keys())
        if not students.documents:
            return next(iter(students.dropped))
        rendered = self.student.left_open(students.documents[0]) if tokens.unfinished else students.documents[0]
        if rendered is None:
            return "template_drops_reasoning"
        return self._turns(cached, whole, rendered) if rendered.loss_mask.any() else "too_few_loss_tokens"

    def _turns(self, cached: Tokenized, teachers: Tokenized, students: Tokenized) -> Aligned:
        """Align each learned turn of two renderings, and end the student's where the `cached` document ends."""
        teacher_turns, student_turns = _learned_runs(teachers), _learned_runs(students)
        if len(teacher_turns) != len(student_turns):  # one template joins messages that the other keeps apart
            teacher_turns, student_turns = [np.concatenate(teacher_turns)], [np.concatenate(student_turns)]
        ids = students.input_ids
        partners, spaces, owners = np.full(len(ids), -1), np.zeros(len(ids), np.int64), np.zeros(len(ids), np.int64)
        for old, new in zip(teacher_turns, student_turns, strict=True):
            spelled = self.teacher.spelling.spell(teachers.input_ids[old]), self.student.spelling.spell(ids[new])
            found = align(*spelled, is_turn=True)
            partners[new], spaces[new] = np.where(found.partners >= 0, old[found.partners], -1), found.spaces
            owners[new] = old[found.owners.clip(max=len(old) - 1)]
        aligned = Aligned.of(cached, ids, students.loss_mask, partners, spaces)
        is_cached = students.loss_mask & (owners < len(cached.input_ids))
        is_whole = is_cached.sum() == students.loss_mask.sum()
        return aligned if is_whole else aligned.cut(int(np.flatnonzero(is_cached).max(initial=0)) + 1)

    def _require_template(self, row: Row) -> None:
        if not self.student.tokenizer.chat_template:
            raise InputError(
                f"{row.location} is a chat, and {self.student.tokenizer.name_or_path} has no chat template. Give the "
                "model's chat or instruct version to --tokenizer, or a Jinja file to --chat-template."
            )


class ChangedRowError(Exception):
    """The row at this location does not give the tokens that the cache holds."""


def _number_of(cached: Tokenized, rendered: Sequence[Tokenized]) -> int:
    """Return which of the rendered documents starts with the cached one, and learns the same turns.

    The edges of a turn may differ: only the positions that have a cached target get one.
    """
    length = len(cached.input_ids)
    for number, document in enumerate(rendered):
        if np.array_equal(document.input_ids[:length], cached.input_ids):
            pairs = ((cached, document), (document, cached))
            runs = ((run[run < length], other) for one, other in pairs for run in _learned_runs(one))
            if all(other.loss_mask[run].any() for run, other in runs if len(run)):
                return number
    raise ChangedRowError(cached.source)


def _learned_runs(document: Tokenized) -> list[Ids]:
    """Return the positions in each run of learned tokens."""
    positions = np.flatnonzero(document.loss_mask)
    return np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
