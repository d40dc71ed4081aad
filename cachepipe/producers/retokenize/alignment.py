"""Pair the tokens of two tokenisations of about the same text.

The texts are compared as bytes, so a boundary inside a character counts as any other. They may differ here and there:
by a BOS, a space that a tokenizer puts in, a normalised character, or a chat template's own text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cachepipe.core.prefixes import Ids
from cachepipe.producers.retokenize.spelling import SPACE, Spelled

_ANCHOR_BYTES = 16  # this many equal bytes show where two texts agree again
_GAP_BYTES = 8  # what each break in a match counts against it
_CHANCE_BYTES = 2  # such as a space that a template puts before a reply, and that reasoning has there too
_LARGEST_DIFF = 2**20  # the product of two lengths, up to which a stretch between anchors is compared word by word
_WORD = re.compile(rb"\w+|[\xc0-\xf7][\x80-\xbf]*|.", re.DOTALL)


class Block(NamedTuple):
    """Bytes that both texts have: where they start in each, and how many they are."""

    teacher: int
    student: int
    size: int


@dataclass(frozen=True)
class Pairing:
    """The position of each of the student's S tokens among the teacher's T tokens. All arrays are [S]."""

    partners: Ids  # the teacher's token that starts at the same byte, or -1
    spaces: Ids  # 1 if only the student's token has a space before that byte, -1 if only the teacher's has, or else 0
    owners: Ids  # the teacher's token that holds its last byte or comes next, or T. It never decreases.


def align(teacher: Spelled, student: Spelled, *, is_turn: bool = False) -> Pairing:
    """Pair tokens that start at the same byte of the text that both have. No token gets two partners."""
    blocks = list((_turn_blocks if is_turn else matching_blocks)(teacher.data, student.data))
    teacher_at, student_at = _tokens_by_start(teacher), _tokens_by_start(student)
    partners, spaces = np.full(len(student.is_added), -1), np.zeros(len(student.is_added), np.int64)
    is_taken = np.zeros(len(teacher.is_added), np.bool_)
    for block in blocks:
        teachers, students = teacher_at[block.teacher :][: block.size], student_at[block.student :][: block.size]
        both = (teachers >= 0) & (students >= 0)
        partners[students[both]], is_taken[teachers[both]] = teachers[both], True

    def pair(teacher_byte: int, student_byte: int, space: int) -> None:
        teachers, students = teacher_at[teacher_byte], student_at[student_byte]
        if teachers >= 0 and students >= 0 and not is_taken[teachers] and partners[students] < 0:
            partners[students], spaces[students], is_taken[teachers] = teachers, space, True

    for block in blocks:
        if block.student and student.data[block.student - 1] == SPACE:
            pair(block.teacher, block.student - 1, 1)
        if block.teacher and teacher.data[block.teacher - 1] == SPACE:
            pair(block.teacher - 1, block.student, -1)
        following = teacher_at[block.teacher + block.size]
        if following >= 0 and teacher.is_added[following]:  # such as an end of turn, which each spells in its own way
            pair(block.teacher + block.size, block.student + block.size, 0)
    return Pairing(partners, spaces, _owners(teacher, student, blocks))


def matching_blocks(teacher: bytes, student: bytes) -> Iterator[Block]:
    """Yield the stretches that both texts have, in order. The time grows only linearly with their length."""
    at_teacher = at_student = 0
    while at_teacher < len(teacher) and at_student < len(student):
        if size := _common_length(teacher, at_teacher, student, at_student):
            yield Block(at_teacher, at_student, size)
        at_teacher, at_student = at_teacher + size, at_student + size
        to_teacher, to_student = _next_anchor(teacher, at_teacher, student, at_student)
        for block in _matching_words(teacher[at_teacher:to_teacher], student[at_student:to_student]):
            yield Block(at_teacher + block.teacher, at_student + block.student, block.size)
        at_teacher, at_student = to_teacher, to_student


def _turn_blocks(teacher: bytes, student: bytes) -> list[Block]:
    """Match two renderings of a turn from their ends, unless matching from their starts is clearly better.

    One template may write reasoning that the other leaves out. That comes first, and often drafts the very answer.
    """
    forwards = list(matching_blocks(teacher, student))
    backwards = [
        Block(len(teacher) - each.teacher - each.size, len(student) - each.student - each.size, each.size)
        for each in reversed(list(matching_blocks(teacher[::-1], student.lstrip()[::-1])))
    ]
    if backwards:  # leading white space is left out of the search, where it would favour a draft, and then added
        first = backwards[0]
        size = _common_length(teacher[: first.teacher][::-1], 0, student[: first.student][::-1], 0)
        backwards[0] = Block(first.teacher - size, first.student - size, first.size + size)
    ahead, behind = (sum(block.size - _GAP_BYTES for block in blocks) for blocks in (forwards, backwards))
    return forwards if ahead > behind + _CHANCE_BYTES else backwards


def _common_length(one: bytes, start: int, other: bytes, other_start: int) -> int:
    """Count the equal bytes from these two places on."""
    most, width = min(len(one) - start, len(other) - other_start), 256
    while True:
        width = min(width, most)
        differs = np.frombuffer(one, np.uint8, width, start) != np.frombuffer(other, np.uint8, width, other_start)
        if differs.any() or width == most:
            return int(differs.argmax()) if differs.any() else most
        width *= 8


def _next_anchor(one: bytes, start: int, other: bytes, other_start: int) -> tuple[int, int]:
    """Find the nearest places from which the texts agree again for a while, or else their ends."""
    first_seen: tuple[dict[bytes, int], dict[bytes, int]] = {}, {}
    for step in range(max(len(one) - start, len(other) - other_start) - _ANCHOR_BYTES + 1):
        places = start + step, other_start + step
        anchors = one[places[0] : places[0] + _ANCHOR_BYTES], other[places[1] : places[1] + _ANCHOR_BYTES]
        for seen, anchor, place in zip(first_seen, anchors, places, strict=True):
            if len(anchor) == _ANCHOR_BYTES:
                seen.setdefault(anchor, place)
        shared = [(first_seen[0][each], first_seen[1][each]) for each in anchors if all(each in s for s in first_seen)]
        if shared:
            return min(shared, key=sum)
    return len(one), len(other)


def _matching_words(teacher: bytes, student: bytes) -> Iterator[Block]:
    """Yield the runs of words that two short stretches share. White space alone is no sign of a match."""
    if not 0 < len(teacher) * len(student) <= _LARGEST_DIFF:
        return
    words = _WORD.findall(teacher), _WORD.findall(student)
    teacher_edges, student_edges = ([0, *accumulate(map(len, each))] for each in words)
    for first, student_first, count in SequenceMatcher(None, *words, autojunk=False).get_matching_blocks():
        start, stop = teacher_edges[first], teacher_edges[first + count]
        if teacher[start:stop].strip():
            yield Block(start, student_edges[student_first], stop - start)


def _tokens_by_start(spelled: Spelled) -> Ids:
    """For each byte, and for the end, the token that starts there, or -1."""
    tokens, starts = np.full(len(spelled.data) + 1, -1), spelled.edges[:-1]
    has_bytes = spelled.edges[1:] > starts
    tokens[starts[has_bytes]] = np.flatnonzero(has_bytes)
    return tokens


def _owners(teacher: Spelled, student: Spelled, blocks: list[Block]) -> Ids:
    """Where the texts differ, the student's bytes are spread evenly over the teacher's."""
    known = [(block.student + step, block.teacher + step) for block in blocks for step in (0, block.size - 1)]
    student_bytes, teacher_bytes = zip((-1, -1), *known, (len(student.data), len(teacher.data)), strict=True)
    last_bytes = np.ceil(np.interp(student.edges[1:] - 1, student_bytes, teacher_bytes))
    return np.asarray(teacher.edges[1:].searchsorted(last_bytes, "right"), np.int64)
