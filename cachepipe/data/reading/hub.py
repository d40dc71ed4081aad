"""Stream a data set from the Hugging Face Hub, at one fixed commit."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cachepipe.config.data import SourceSettings
from cachepipe.data.reading.files import suffixes
from cachepipe.data.reading.logs import ENDING_KEYS
from cachepipe.data.reading.parser import REVISED, RowParser
from cachepipe.data.reading.raw_rows import BadRowError, RawRow, checked_json
from cachepipe.data.reading.row_images import IMAGE_FIELDS
from cachepipe.data.rows import Row, images_of
from cachepipe.errors import InputError
from cachepipe.runtime.retries import Result, ResumableIterator, StoreError, with_retries
from cachepipe.runtime.signals import StoppedError, stop_requested

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FIRST_ROWS = 1000
_WITH_IMAGES = "+images"  # a suffix on the fingerprint, since some stored work has skipped such rows as bad
_REVISABLE = frozenset({"history", "tools", "toolconfig", *ENDING_KEYS})
_FIRST_CONTACT_SECONDS = 5  # a mistyped path on a machine without network should not take minutes to be refused


def on_hub(source: SourceSettings) -> bool:
    """Whether a source is a Hub data set: it sets `config` or `revision`, or is `owner/name`, and is not local."""
    path = source.path
    if source.config or source.revision:
        return "://" not in path and not Path(path).expanduser().exists()
    return bool(_HUB_ID.fullmatch(path)) and not any(suffixes(path)) and not Path(path).parent.exists()


def resolve_revision(name: str, revision: str | None) -> str:
    """Ask the Hub for the commit that a branch or tag points to."""
    from huggingface_hub import HfApi

    return str(HfApi().dataset_info(name, revision=revision, timeout=30).sha)


def load_stream(name: str, config: str | None, split: str, commit: str) -> Any:
    """Open one split as a streaming `datasets.IterableDataset`."""
    import datasets

    stream = datasets.load_dataset(name, config, split=split, revision=commit, streaming=True)
    return stream.decode(False) if stream.features else stream  # an image then comes as its encoded bytes


class HubStream:
    """The rows of a Hub data set. `num_rows` is None until a read reaches the end.

    Reading forwards fetches each row once. Reading before the start of the previous read reopens the stream. If
    `pinned` has a fingerprint of this data set, the commit in that fingerprint is read.
    """

    def __init__(
        self, source: SourceSettings, parser: RowParser, *, pinned: Sequence[str], retry_seconds: float
    ) -> None:
        self.num_rows: int | None = None
        self._source, self._parser, self._seconds = source, parser, retry_seconds
        self._split = source.split or "train"
        prefix = f"{source.path}:{source.config or ''}:{self._split}:{source.revision or ''}@"
        pinned_commit = next((each.removeprefix(prefix) for each in pinned if each.startswith(prefix)), None)
        pinned_commit = pinned_commit and pinned_commit.removesuffix(REVISED).removesuffix(_WITH_IMAGES)
        self._commit = pinned_commit or self._retrying(
            lambda: resolve_revision(source.path, source.revision), first_contact=True
        )
        self.fingerprint = prefix + self._commit
        self._cursor: ResumableIterator[dict[str, Any]] | None = None
        self._buffer: list[dict[str, Any]] = []  # the raw rows just before the cursor
        if not (first := self.read(0, 1)):
            raise InputError(f"{parser.location} has no rows. Check its config and split.")
        # One row shows all columns. Checking nested paths, and whether `RowState.revises` applies, takes more rows.
        if parser.follows_paths or not _REVISABLE.isdisjoint(name.lower() for name in first[0].fields):
            self._parser = replace(parser, skip_bad_rows=True, warnings_left=0)  # it shares `seen_fields`
            self.read(0, _FIRST_ROWS)
            parser.revised, self._parser = self._parser.revised, parser
        parser.check_named_fields()
        self.has_images = self._shows_images(first[0])
        self.fingerprint += _WITH_IMAGES * self.has_images

    def _shows_images(self, first: Row) -> bool:
        """Whether the first row has an image or, if the stream has a column for them, one of the first rows does."""
        columns = {name.lower() for name in first.fields} - {*self._parser.ignored}
        has_column = bool(self._parser.image_field or columns.intersection(IMAGE_FIELDS))
        rows = self.read(0, _FIRST_ROWS) if has_column and not images_of(first.content) else [first]
        return any(images_of(row.content) for row in rows)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cursor": None, "_buffer": []}

    def read(self, start: int, stop: int) -> list[Row]:
        """Return the rows from `start` up to `stop`. One more is fetched, to learn whether the stream ends there."""
        if self.num_rows is not None and start >= min(stop, self.num_rows):
            return []
        if self._cursor is None or start < self._cursor.next_index - len(self._buffer):
            # Skip only rows that are known to exist, because `skip` does not report where the stream ended.
            known_rows = self.num_rows or (self._cursor.next_index if self._cursor else 0)
            self._cursor, self._buffer = ResumableIterator(self._open_at, min(start, known_rows)), []
        cursor = self._cursor
        buffer_start = cursor.next_index - len(self._buffer)
        del self._buffer[: start - buffer_start]
        while cursor.next_index <= stop and cursor.next_index != self.num_rows:
            if stop_requested():
                raise StoppedError
            if (raw_row := self._retrying(cursor.next)) is None:
                self.num_rows = cursor.next_index
            elif cursor.next_index > start:
                self._buffer.append(raw_row)
        wanted = enumerate(self._buffer[: stop - start], start + 1)
        return [self._parser.parse(number, _checked(raw_row)) for number, raw_row in wanted]

    def _open_at(self, start: int) -> Iterator[dict[str, Any]]:
        stream = load_stream(self._source.path, self._source.config, self._split, self._commit)
        yield from stream.skip(start) if start else stream

    def _retrying(self, operation: Callable[[], Result], *, first_contact: bool = False) -> Result:
        """Run an operation with retries. A permanent failure raises InputError.

        On `first_contact` so does a network error, because the "data set" may be a mistyped local path.
        """
        what = f"read {self._source.path} from the Hub (there is no such local path)"
        seconds = min(self._seconds, _FIRST_CONTACT_SECONDS) if first_contact else self._seconds
        try:
            return with_retries(operation, what=what, seconds=seconds)
        except (FileNotFoundError, StoreError) as error:
            if isinstance(error, StoreError) and error.transient and not first_contact:
                raise
            cause = " ".join(str(error.__cause__ or error).split())[:400]
            raise InputError(
                f"Cannot {what}: {cause}\nCheck the name, config, split and revision, the network and HF_TOKEN."
            ) from None


def _checked(raw_row: dict[str, Any]) -> RawRow:
    """Return the raw row, or its error if it breaks the limits."""
    try:
        checked_json(raw_row)
    except BadRowError as error:
        return error
    return raw_row
