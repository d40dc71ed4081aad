"""All the sources of a run, as one sequence of rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cachepipe.config.data import DataSettings
from cachepipe.data.jsonl import JsonLinesFile
from cachepipe.data.rows import Row
from cachepipe.errors import InputError


@dataclass(frozen=True)
class SourceInfo:
    name: str  # for display
    fingerprint: str  # a hash of the content


class Corpus:
    """Sources one after another. It holds only their indexes, so it is cheap to send to a worker."""

    def __init__(self, files: Sequence[JsonLinesFile]) -> None:
        self._files = list(files)
        self.rows: int | None = sum(file.rows for file in files)
        self.sources = [SourceInfo(file.name, file.fingerprint) for file in files]

    def read(self, start: int, stop: int) -> list[Row]:
        """Rows `start` up to `stop`, counted from 0; fewer at the end."""
        rows: list[Row] = []
        for file in self._files:
            first, last = max(start, 0), min(stop, file.rows)
            if first < last:
                rows += file.read(first, last)
            start, stop = start - file.rows, stop - file.rows
        return rows


def open_corpus(settings: DataSettings) -> Corpus:
    """Hash, count, index and check the sources in one pass, so that a broken row is found before a model loads."""
    if not settings.sources:
        raise InputError("No data was given. Pass --data FILE, or set data.sources in the recipe.")
    paths = [_local_file(source.path) for source in settings.sources]
    uses = Counter(path.name for path in set(paths))
    files: list[JsonLinesFile] = []
    rows_left = settings.max_rows
    for path, source in zip(paths, settings.sources, strict=True):
        name = path.name if uses[path.name] == 1 else f"{path.parent.name}/{path.name}"
        files.append(JsonLinesFile(path, name=name, field_names=settings.field_names(source), max_rows=rows_left))
        if rows_left is not None:
            rows_left -= files[-1].rows
    return Corpus(files)


def _local_file(given: str) -> Path:
    try:
        path = Path(given).expanduser().absolute()
        if path.is_file():
            return path
        problem = "is not a regular file" if path.exists() else "does not exist"
    except (OSError, RuntimeError) as error:
        problem = f"cannot be opened ({error})"
    raise InputError(f"The data source {given} {problem}. Give the path of a local JSON Lines file.")
