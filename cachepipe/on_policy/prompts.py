"""The checked inputs of `rounds`, and the order in which its rows are taken."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cachepipe.cache.format.records import Identity
from cachepipe.config.data import DataSettings
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import TeacherSettings
from cachepipe.core.documents import Split, Tokenized
from cachepipe.data import Corpus, Renderer, Router, Row, Splitter, TeacherContext, make_renderer
from cachepipe.errors import InputError
from cachepipe.producers.teacher.base import Teacher


@dataclass(frozen=True)
class RoundsTeacher:
    """A teacher that has been checked, and has not loaded its weights."""

    name: str  # in `[[teachers]]`, or "" for a single teacher
    settings: TeacherSettings
    teacher: Teacher
    tokenizer: Any
    identity: Identity  # of its scratch cache
    positions: int | None
    context: TeacherContext


@dataclass(frozen=True)
class RoundsSpec:
    """Everything that a rank needs to make its rounds. It has been checked, and no weights have loaded yet."""

    recipe: Recipe
    scratch: Path
    teachers: Sequence[RoundsTeacher]
    data: DataSettings
    corpus: Corpus
    splitter: Splitter

    def renderer(self, teacher: RoundsTeacher) -> Renderer:
        return make_renderer(teacher.tokenizer, self.data, teacher.context, teacher.positions, self.splitter)

    def teacher_of(self, row: Row) -> int:
        """Return the index of the teacher that scores a row."""
        name = Router(self.recipe.teachers).teacher_of(row) if self.recipe.teachers else ""
        return [each.name for each in self.teachers].index(name)


@dataclass(frozen=True)
class PickedRow:
    """A usable row, rendered as a prompt to answer or, if it is `fixed`, as documents with its own reply."""

    position: int  # in the order of rows, just after this row
    documents: list[Tokenized]
    fixed: bool
    teacher: int


class Prompts:
    """The rows in a seeded order, for any number of passes. Each becomes a prompt, or keeps its own reply."""

    def __init__(self, spec: RoundsSpec) -> None:
        self._spec, self.renderers = spec, list(map(spec.renderer, spec.teachers))
        self.dropped: Counter[str] = Counter()

    def of(self, split: Split, *, start: int, taken: int) -> Iterator[PickedRow]:
        """Yield the usable rows of a split from position `start`, given that `taken` rows came before.

        The eval split ends after one pass, and the train split repeats without end.
        """
        spec, rows = self._spec, self._spec.corpus.rows or 0
        share, position, last_found = spec.recipe.rounds.fixed_share, start, start
        while position < (rows if split == "eval" else last_found + 2 * rows):
            (row,) = spec.corpus.read(index := self._index(position, rows), index + 1)
            position += 1
            if spec.splitter(row.content) != split:
                continue
            renderer = self.renderers[teacher := spec.teacher_of(row)]
            if fixed := math.floor((taken + 1) * share) > math.floor(taken * share):
                rendered = renderer.render([row])
                documents, dropped = rendered.documents, rendered.dropped
            else:
                prompt = renderer.prompt_to_answer(row, spec.recipe.sample.max_new_tokens)
                documents, dropped = ([], {prompt: 1}) if isinstance(prompt, str) else ([prompt], {})
            self.dropped.update(dropped if split == "train" and position <= rows else {})
            if documents:
                taken, last_found = taken + 1, position
                yield PickedRow(position, documents, fixed, teacher)
        if split == "train":
            needs = "a prompt and a reply" if share else "a prompt"
            raise InputError(
                f"No training row has {needs} that fits (dropped: {dict(self.dropped)}). Check the data's fields, "
                "--max-length and --eval-fraction."
            )

    def _index(self, position: int, rows: int) -> int:
        """Return the row at a position. A stride that is coprime to the number of rows visits each row once.

        Stopped runs resume by their position, so this order must not change.
        """
        epoch, offset = divmod(position, rows)
        first, stride = np.random.PCG64([self._spec.recipe.train.seed, epoch]).random_raw(2).tolist()
        while math.gcd(stride, rows) != 1:
            stride += 1
        return int((first + offset * stride) % rows)
