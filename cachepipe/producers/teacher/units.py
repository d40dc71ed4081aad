"""Load a unit's documents from the data's sources or from another cache, and take samples of them for estimates."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, pairwise
from typing import Any, Protocol

from cachepipe.cache.format.records import Counts
from cachepipe.cache.ledger import Ledger, nothing_kept
from cachepipe.cache.reader import UnitReader, entries_of
from cachepipe.cache.row_warnings import OTHER_TEACHER, warn_of_rows
from cachepipe.config.data import DataSettings
from cachepipe.core.documents import Rendered, Tokenized
from cachepipe.core.shuffling import permutation
from cachepipe.data import Corpus, Renderer, Router, Row, Splitter, TeacherContext, fitted, make_renderer
from cachepipe.errors import InputError
from cachepipe.models.processor import Processor

log = logging.getLogger(__name__)
_SCANNED_ROWS = 4096
_SAMPLE_LOSS_TOKENS = 384  # of one document, so that a sample for the teacher holds many
_FIRST_ROWS, _RUN_ROWS = 256, 8
_COMPARED_TOKENS, _FEWEST_COMPARED = 256, 100


class UnitSource(Protocol):
    """The data of a cache as tokenised documents, a unit at a time."""

    @property
    def rows(self) -> int | None:
        """The number of rows. It is None for a stream that has not been read to its end."""

    def load(self, unit: int, unit_rows: int) -> Rendered:
        """Return the documents of one unit. Past the end of a stream, there are no rows."""

    def sample(self, rows: int) -> Rendered:
        """Return about that many rows, for estimates."""

    @property
    def processor(self) -> Processor | None:
        """The teacher's processor, if the data has images."""

    def release(self) -> None:
        """Remove the data's working copies from the disk, once the cache is finished."""


@dataclass(frozen=True)
class Route:
    """Which of several teachers a cache is for."""

    router: Router
    teacher: str


@dataclass
class CorpusUnits:
    """Reads rows from the data's sources, and renders them to tokens."""

    corpus: Corpus
    tokenizer: Any
    settings: DataSettings
    splitter: Splitter
    context: TeacherContext | None = None
    positions: int | None = None  # the teacher's
    has_teacher: bool = True
    route: Route | None = None
    processor: Processor | None = None

    @cached_property
    def renderer(self) -> Renderer:
        renderer = make_renderer(
            self.tokenizer, self.settings, self.context, self.positions, self.splitter, self.processor
        )
        renderer.has_teacher = self.has_teacher
        return renderer

    def __reduce__(self) -> tuple[Any, ...]:
        # A compiled template does not pickle. The tokenizer carries the user's own, so its file is not read again.
        settings = self.settings.model_copy(update={"chat_template": None})
        of_teacher = self.context, self.positions, self.has_teacher, self.route, self.processor
        return CorpusUnits, (self.corpus, self.tokenizer, settings, self.splitter, *of_teacher)

    @property
    def rows(self) -> int | None:
        return self.corpus.rows

    def load(self, unit: int, unit_rows: int) -> Rendered:
        return self._render(self.corpus.read(unit * unit_rows, (unit + 1) * unit_rows))

    def sample(self, rows: int) -> Rendered:
        return self._render(self.corpus.sample(rows))

    def _render(self, rows: list[Row]) -> Rendered:
        route = self.route
        own = [row for row in rows if route.router.teacher_of(row) == route.teacher] if route else rows
        rendered, others = self.renderer.render(own), len(rows) - len(own)
        return (
            replace(rendered, rows=len(rows), dropped=rendered.dropped | {OTHER_TEACHER: others})
            if others
            else rendered
        )

    def release(self) -> None:
        self.corpus.remove_copies()


@dataclass(frozen=True)
class CachedUnits:
    """Takes the tokens of another cache, for --like."""

    ledger: Ledger
    processor: Processor | None = None  # the new teacher's, whose spans the images get

    @property
    def rows(self) -> int:
        return self.ledger.require_manifest().counts.rows

    def load(self, unit: int, unit_rows: int) -> Rendered:
        commit = self.ledger.wait_for_commit(unit)
        if commit is None or unit_rows != self.ledger.plan.unit_rows:
            raise InputError(f"{self.ledger.store.location} has other units than this cache. Choose another --out.")
        documents = [entry.tokenized() for entry in entries_of(UnitReader(self.ledger).shards(commit))]
        if self.processor:
            documents = [fitted(document, self.processor) for document in documents]
        counts = commit.counts
        return Rendered(documents, counts.rows, counts.dropped, counts.altered, counts.source_rows, counts.unread)

    def sample(self, rows: int) -> Rendered:
        units, unit_rows = len(self.ledger.require_manifest().unit_documents), self.ledger.plan.unit_rows
        parts = [
            self.load(unit, unit_rows) for unit in self.ledger.plan.production_order(units)[: -(-rows // unit_rows)]
        ]
        total = Counts.total(map(row_counts, parts))
        documents = [document for part in parts for document in part.documents]
        return Rendered(documents, total.rows, total.dropped, total.altered, total.source_rows, total.unread)

    def release(self) -> None:
        """Do nothing, since the local copies of remote shards have their own size limit."""


def row_counts(rendered: Rendered) -> Counts:
    """Return how many of a unit's rows were read, dropped and altered."""
    return Counts(
        rows=rendered.rows,
        dropped=rendered.dropped,
        altered=rendered.altered,
        source_rows=rendered.source_rows,
        unread=rendered.unread,
    )


def distinct_images(documents: Sequence[Tokenized]) -> tuple[int, int]:
    """Return the number of different images in the documents, and their bytes."""
    images = {span.image for document in documents for span in document.images}
    return len(images), sum(image.size for image in images)


def rows_for_tokens(open_rows: Callable[[int], CorpusUnits], max_tokens: int) -> int:
    """Estimate how many rows make `max_tokens`. `open_rows(n)` opens the first n rows, and reads no further.

    More and more rows are opened, until a sample from all over them reaches the budget. A stream is judged by its
    start.
    """
    limit = _FIRST_ROWS
    while True:
        units = open_rows(limit)
        rows = min(limit, _SCANNED_ROWS) if units.rows is None else units.rows
        found, tokens = _scan(units, rows, max_tokens)
        if found:
            return found
        if units.rows is not None and units.rows < limit:
            log.warning("The data has fewer tokens than --max-tokens asks for, so all of it is cached.")
            return limit
        estimate = math.ceil(max_tokens * rows / max(1, tokens))
        if rows < limit:  # a stream
            return estimate
        limit = min(math.ceil(1.2 * estimate), 64 * limit)


def _scan(units: CorpusUnits, rows: int, max_tokens: int) -> tuple[int | None, int]:
    """Estimate the tokens of `rows` rows. The rows are divided into stretches, and the start of each is tokenised.

    Returns the number of rows that reach `max_tokens`, or None if all have fewer, and the tokens counted until then.
    """
    runs, total = -(-rows // _RUN_ROWS), 0
    stretches = min(runs, _SCANNED_ROWS // _RUN_ROWS)
    for first, stop in pairwise(runs * number // stretches for number in range(stretches + 1)):
        tokens = (stop - first) * sum(len(document.input_ids) for document in units.load(first, _RUN_ROWS).documents)
        if total + tokens >= max_tokens:
            return math.ceil(_RUN_ROWS * (first + (stop - first) * (max_tokens - total) / tokens)), total
        total += tokens
    return None, total


def warn_of_sample(units: UnitSource, sample: Rendered, existing: Ledger | None) -> int:
    """Warn about dropped and altered rows before the teacher loads. Returns how many rows the warnings cover.

    For a finished cache, the counts of all its rows are used. With --like no rows are read, so there is no warning.
    """
    if not isinstance(units, CorpusUnits):
        return units.rows or 0
    if existing and existing.manifest:
        warn_of_rows(existing.manifest.counts)
        return existing.manifest.counts.rows
    counts = row_counts(sample).model_copy(update={"documents": len(sample.documents)})
    warn_of_rows(counts, is_sample=sample.rows != units.rows)
    return sample.rows


def looks_sorted(sample: Sequence[Tokenized]) -> bool:
    """Whether neighbouring rows share clearly more tokens than distant ones. The sample holds runs of rows."""
    rows = [set(each.input_ids[:_COMPARED_TOKENS].tolist()) for each in {each.source: each for each in sample}.values()]
    if len(rows) < _FEWEST_COMPARED:
        return False

    def overlap(first: int, second: int) -> float:
        one, other = rows[first], rows[second % len(rows)]
        return len(one & other) / len(one | other)

    margins = [overlap(index, index + 1) - overlap(index, index + len(rows) // 2) for index in range(len(rows))]
    # A sign test. In a random order this sum has a mean of 0, and a standard deviation of sqrt(len(rows)).
    return sum((margin > 0) - (margin < 0) for margin in margins) > 4.5 * math.sqrt(len(rows))


def kept_sample(unit_source: UnitSource, rows: int, unit_rows: int) -> Rendered:
    """Sample the data for estimates, reading on until a document is kept. Refuses data that keeps none."""
    sample = unit_source.sample(rows)
    total = Counts()
    for unit in count():
        if sample.documents:
            break
        if unit_source.rows is not None and total.rows >= unit_source.rows:
            raise nothing_kept(total.rows, total.dropped, total.unread)
        sample = unit_source.load(unit, unit_rows)
        total = Counts.total([total, row_counts(sample)])
    return sample


def starts_of(documents: list[Tokenized], tokens: int) -> list[Tokenized]:
    """Truncate documents and take them in a shuffled order, until they have that many tokens."""
    chosen: list[Tokenized] = []
    for index in permutation(len(documents), 0):
        chosen.append(documents[index].cut(_SAMPLE_LOSS_TOKENS))
        if sum(len(document.input_ids) for document in chosen) >= tokens:
            break
    return chosen
