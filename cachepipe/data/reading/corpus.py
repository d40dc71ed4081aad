"""Open all the sources of a run as one sequence of rows: chained or mixed, then shuffled and limited as asked."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from cachepipe.config.data import DataSettings, SourceSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.core.shuffling import derive_seed
from cachepipe.data.reading.files import public_name
from cachepipe.data.reading.hub import on_hub
from cachepipe.data.reading.ordering import Chain, Mixture, RowSequence, Shuffled
from cachepipe.data.reading.sources import SourceOpener
from cachepipe.data.reading.working_copy import DATASET_NAME, WorkingCopies, is_dataset_copy
from cachepipe.data.rows import Row
from cachepipe.errors import InputError

log = logging.getLogger(__name__)
_RUN_ROWS = 8


@dataclass(frozen=True)
class SourceInfo:
    """What a cache or a run stores about one of its sources."""

    name: str  # for display; no two are the same
    fingerprint: str  # a hash of the content, or a Hub data set's commit
    has_images: bool = False


class Corpus:
    """The rows of all sources in their final order, limited to `max_rows`.

    It holds only the sources' indexes and not their rows, so it is cheap to send to a worker.
    """

    def __init__(
        self, order: RowSequence, sources: list[SourceInfo], max_rows: int | None, copies: WorkingCopies | None = None
    ) -> None:
        self.sources, self._copies = sources, copies
        self._order = order
        self._max_rows = sys.maxsize if max_rows is None else max_rows
        self._reached_max_rows = False

    @property
    def rows(self) -> int | None:
        """The number of rows. For a stream it is None until `read` has reached the end, or `max_rows`."""
        if self._order.num_rows is not None:
            return min(self._order.num_rows, self._max_rows)
        return self._max_rows if self._reached_max_rows else None

    @property
    def has_images(self) -> bool:
        return any(source.has_images for source in self.sources)

    def read(self, start: int, stop: int) -> list[Row]:
        """Return the rows from `start` up to `stop`, counted from 0. Returns fewer at the end."""
        rows = self._order.read(min(start, self._max_rows), min(stop, self._max_rows))
        self._reached_max_rows |= stop >= self._max_rows
        return rows

    def sample(self, rows: int) -> list[Row]:
        """Return about `rows` rows: short runs spread evenly over the corpus, or the start of a stream."""
        if self.rows is None or self.rows <= rows:
            return self.read(0, rows)
        runs = rows // _RUN_ROWS
        starts = (self.rows * run // runs for run in range(runs))
        return [row for start in starts for row in self.read(start, start + _RUN_ROWS)]

    def remove_copies(self) -> None:
        """Delete the working copies that were kept for other processes and restarts. Call this when done."""
        if self._copies:
            self._copies.remove_kept()


def open_corpus(
    settings: DataSettings,
    storage: StorageSettings | None = None,
    *,
    pinned: Sequence[str] = (),
    outputs: Sequence[Path] = (),
    keeps_others: bool = False,
) -> Corpus:
    """Open the sources that the settings name, and put their rows in order.

    Files are checked here, so that a bad row is found before a model loads.

    `pinned` holds the source fingerprints of the work being resumed. A Hub data set among them is read at its stored
    commit. `outputs` are the paths that the command writes, which are never read as data. With `keeps_others`, each
    row also holds the fields that `sample` carries through.
    """
    if not settings.sources:
        raise InputError("No data was given. Pass --data FILE, or set data.sources in the recipe.")
    names = _display_names(settings.sources)
    opener_of = partial(
        SourceOpener, settings, storage or StorageSettings(), names, pinned, outputs, keeps_others=keeps_others
    )
    corpus = _open_as_pinned(opener_of, names, settings, pinned)
    if pinned and settings.skip_bad_rows and corpus.has_images and not _is_pinned(corpus, pinned):
        without = _open_as_pinned(partial(opener_of, reads_images=False), names, settings, pinned)
        return without if _is_pinned(without, pinned) else corpus  # that work has skipped such rows as bad ones
    return corpus


def _open_as_pinned(
    opener_of: Callable[..., SourceOpener], names: list[str], settings: DataSettings, pinned: Sequence[str]
) -> Corpus:
    """Open the sources by today's rules, unless only the earlier ones give the fingerprints in `pinned`."""

    def open_as_stored() -> Corpus | None:
        """Open the sources with test files and the earlier rules. Returns None unless that matches `pinned`."""
        with suppress(InputError):
            earlier = _open_sources(opener_of(with_test_files=True, earlier_rules=True), names, settings)
            return earlier if _is_pinned(earlier, pinned) else None
        return None

    try:
        opener = opener_of(with_test_files=False, earlier_rules=False)
        corpus = _open_sources(opener, names, settings)
    except InputError:
        if pinned and (earlier := open_as_stored()):
            return earlier
        raise
    if (
        pinned
        and not _is_pinned(corpus, pinned)
        and (opener.left_out or opener.revised)
        and (earlier := open_as_stored())
    ):
        return earlier
    if not opener.left_out:
        return corpus
    log.warning(
        "Left out %d test or validation files: %s. To read them too, give a glob such as 'folder/*.jsonl'.",
        len(opener.left_out),
        ", ".join(opener.left_out[:5]),
    )
    return corpus


def _is_pinned(corpus: Corpus, pinned: Sequence[str]) -> bool:
    return all(source.fingerprint in pinned for source in corpus.sources)


def _open_sources(opener: SourceOpener, names: list[str], settings: DataSettings) -> Corpus:
    parts: list[RowSequence] = []
    infos: list[SourceInfo] = []
    rows_left = None if settings.shuffle else settings.max_rows  # a shuffle draws from all rows
    for index, name in enumerate(names):
        opened = opener.open(index, max_rows=rows_left)
        if opened.unread_image and not opener.is_resuming:
            raise InputError(
                f"{name} has images in `{opened.unread_image}`, which no model would see.",
                "Name that field in data.image_field to show them, or in data.ignore_fields to leave them out.",
            )
        parts.append(opened.rows)
        infos.append(SourceInfo(name, opened.fingerprint, opened.has_images))
        if rows_left is not None and not settings.weighted:
            rows_left -= opened.rows.num_rows or 0
    order: RowSequence
    if settings.weighted:
        order = _mix(parts, infos, settings)
    else:
        order = Shuffled(Chain(parts), derive_seed(settings.seed)) if settings.shuffle else Chain(parts)
    opener.copies.datasets += [Path(source.path) for source in settings.sources if is_dataset_copy(source)]
    return Corpus(order, infos, settings.max_rows, opener.copies)


def source_paths(settings: DataSettings) -> dict[str, str]:
    """Return each source's path or URL, without secrets, for a plan's provenance. `retokenize` reads them."""

    def path(source: SourceSettings) -> str:
        is_local = "://" not in source.path and not on_hub(source)
        return str(Path(source.path).expanduser().absolute()) if is_local else public_name(source.path)

    return {f"source.{index}": path(source) for index, source in enumerate(settings.sources)}


def _mix(parts: list[RowSequence], infos: list[SourceInfo], settings: DataSettings) -> Mixture:
    """Interleave the sources by weight, and warn about each one whose rows are not used exactly once."""
    if settings.shuffle:
        parts = [Shuffled(part, derive_seed(settings.seed, index)) for index, part in enumerate(parts)]
    weights = [source.weight or 1.0 for source in settings.sources]
    mixture = Mixture(parts, weights, when_exhausted=settings.when_exhausted, seed=settings.seed)
    if mixture.num_rows is not None and (settings.max_rows is None or mixture.num_rows < settings.max_rows):
        for info, part, taken in zip(infos, parts, mixture.rows_per_source(), strict=True):
            if taken != part.num_rows:
                message = "The mixture takes %d rows from %s, which has %d: data.when_exhausted is %r."
                log.warning(message, taken, info.name, part.num_rows, settings.when_exhausted)
    return mixture


def _display_names(sources: Sequence[SourceSettings]) -> list[str]:
    """Give each source a unique short name.

    The name is the last part of the path, or the last two parts if that is ambiguous. Names that still clash get a
    number.
    """

    def name(source: SourceSettings, parts: int) -> str:
        if is_dataset_copy(source):
            return DATASET_NAME
        path = PurePosixPath(public_name(source.path))
        base = source.path if on_hub(source) else "/".join(path.parts[-parts:]).lstrip("/") or "."
        return "/".join(filter(None, (base, source.config, source.split)))

    uses = Counter(name(source, 1) for source in sources)
    names = [name(source, 1 if uses[name(source, 1)] == 1 else 2) for source in sources]
    return [each if names.count(each) == 1 else f"{each}#{index}" for index, each in enumerate(names)]
