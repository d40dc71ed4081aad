"""Open each source: stream a Hub data set, or check, hash and index files, using all cores if they are large."""

import logging
import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path

import xxhash

from cachepipe.config.data import DataSettings, FieldNames, SourceSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.data.reading.block_index import JsonLinesFile, Piece
from cachepipe.data.reading.decoding import format_of, is_plain_json_lines, read_with_retries
from cachepipe.data.reading.files import DataFile, find_files, public_name, training_files
from cachepipe.data.reading.hub import HubStream, on_hub
from cachepipe.data.reading.image_files import ImageLog, ImageReader
from cachepipe.data.reading.ordering import Chain, RowSequence
from cachepipe.data.reading.parser import REVISED, RowParser
from cachepipe.data.reading.working_copy import (
    DATASET_NAME,
    CopiedFile,
    FileToCopy,
    Fingerprints,
    WorkingCopies,
    dataset_image_reader,
    is_dataset_copy,
)
from cachepipe.errors import CachepipeError, InputError
from cachepipe.runtime.logs import size_text
from cachepipe.runtime.memo import WORTHWHILE_BYTES, file_stamp
from cachepipe.runtime.processes import hiding_main_script, run_workers
from cachepipe.runtime.signals import StoppedError

log = logging.getLogger(__name__)

_HUB_RETRY_SECONDS = 330  # the Hub counts requests in windows of five minutes
_Task = Piece | FileToCopy  # a unit of work that any process can do
BYTES_PER_WORKER = 2**27  # below this, starting a process costs more time than it saves
_MAX_WORKERS = 32


@dataclass(frozen=True)
class OpenedSource:
    """The rows of one source, and the fingerprint that identifies them in a cache or a run."""

    rows: RowSequence
    fingerprint: str
    has_images: bool
    unread_image: str  # see `ImageLog.unread`


class SourceOpener:
    """Opens the sources of one corpus, which share settings and working copies.

    `left_out` lists the test and validation files that are not read. `revised` says whether `RowState.revises` applied
    to any row opened so far.
    """

    def __init__(
        self,
        settings: DataSettings,
        storage: StorageSettings,
        names: list[str],
        pinned: Sequence[str],
        outputs: Sequence[Path],
        *,
        with_test_files: bool,
        earlier_rules: bool,
        keeps_others: bool = False,
        reads_images: bool = True,
    ) -> None:
        self._settings, self._storage, self._names, self._pinned = settings, storage, names, pinned
        self._earlier_rules, self._keeps_others, self.revised = earlier_rules, keeps_others, False
        self._reads_images = reads_images
        self.copies = WorkingCopies(Path(storage.local_dir).expanduser().absolute() / "_sources")
        found = [[] if on_hub(source) else _checked_files(source, storage, outputs) for source in settings.sources]
        every = [file.location for files in found for file in files]
        if not with_test_files:
            found = [training_files(source, files) for source, files in zip(settings.sources, found, strict=True)]
        self.left_out = sorted(set(every) - {file.location for files in found for file in files})
        is_large = sum(file.version[0] for files in found for file in files) >= WORTHWHILE_BYTES
        self._folder = storage.index_folder if is_large else None
        if self._folder or any(map(is_dataset_copy, settings.sources)):
            self.copies.use_folder(storage.index_folder)
        self._files = [[self._choose_access(file, index) for file in files] for index, files in enumerate(found)]
        if settings.shuffle or settings.max_rows is None:
            _prepare_in_parallel([task for files in self._files for task in _tasks(files)])

    def open(self, index: int, *, max_rows: int | None) -> OpenedSource:
        """Open one source. Its files are read and checked only up to `max_rows`."""
        return self._open_stream(index) if on_hub(self._settings.sources[index]) else self._open_files(index, max_rows)

    def _open_stream(self, index: int) -> OpenedSource:
        source, name = self._settings.sources[index], self._names[index]
        _refuse_settings(source, ("format", "delimiter", "quoting", "text_rows"), "on a Hub data set")
        parser = self._parser(name, "", name, self._settings.field_names(source))
        parser.image_reader = self._image_reader(source, None)
        is_set = "retry_seconds" in self._storage.model_fields_set
        seconds = self._storage.retry_seconds if is_set else _HUB_RETRY_SECONDS
        parser.image_log = images = ImageLog()
        stream = HubStream(source, parser, pinned=self._pinned, retry_seconds=seconds)
        parser.image_log = None  # later reads are not logged
        fingerprint = self._with_rules(stream.fingerprint, parser.revised)
        return OpenedSource(stream, fingerprint, stream.has_images, images.unread)

    @property
    def is_resuming(self) -> bool:
        return bool(self._pinned)

    def _open_files(self, index: int, max_rows: int | None) -> OpenedSource:
        source, files = self._settings.sources[index], self._files[index]
        opened: list[JsonLinesFile | CopiedFile] = []
        hashes: list[Fingerprints] = []
        limit = _RowLimit(max_rows, _tasks(files))
        for file in files:
            if isinstance(file, FileToCopy):
                opened.append(copied := file.copy(limit.left, self.copies))
                limit.count(copied.num_rows)
                hashes.append(copied.fingerprints)
            else:
                for piece in takewhile(lambda _: limit.left != 0, file.pieces()):
                    limit.count(file.add(piece, limit.left))
                opened.append(file)
                file_hash = file.finish()
                hashes.append(Fingerprints(current=file_hash, earlier=file_hash))
            if limit.left == 0:
                break
        if max_rows != 0 and not any(file.num_rows for file in opened):
            raise InputError(f"{public_name(source.path)} has no rows.", "Check that this is the right file.")
        earlier = _combined_hash([each.earlier for each in hashes])
        fingerprint = earlier if earlier in self._pinned else _combined_hash([each.current for each in hashes])
        rows = opened[0] if len(opened) == 1 else Chain(opened)
        images = [file.images.digest for file in opened if file.images.digest]  # a row may hold only an image's name
        fingerprint = self._with_rules(_combined_hash([fingerprint, *images]), any(file.revised for file in opened))
        return OpenedSource(rows, fingerprint, bool(images), max(file.images.unread for file in opened))

    def _with_rules(self, fingerprint: str, is_revised: bool) -> str:
        """Add a suffix to the fingerprint if the earlier rules would read the source differently."""
        self.revised |= is_revised
        return fingerprint + REVISED if is_revised and not self._earlier_rules else fingerprint

    def _choose_access(self, file: DataFile, index: int) -> JsonLinesFile | FileToCopy:
        """Choose how to read a file at any row: by indexing it in place, or through a working copy."""
        source, (size, stamp) = self._settings.sources[index], file.version
        file_format = format_of(file, source)
        names = FieldNames() if file_format == "text" else self._settings.field_names(source)
        location = DATASET_NAME if is_dataset_copy(source) else file.location
        parser = self._parser(self._names[index], file.name, location, names, file_format in ("csv", "tsv"))
        parser.image_reader = self._image_reader(source, file)
        folder = self._folder if stamp else None
        if folder and file.filesystem.local:
            stamp = file.filesystem.retrying(partial(file_stamp, Path(file.path)), file.location)
        with suppress(InputError):  # copying raises this again, unless `max_rows` is reached before this file
            if file.filesystem.retrying(lambda: is_plain_json_lines(file, source), file.location):
                return JsonLinesFile(Path(file.path), size, parser, folder, stamp)
        key = stamp, file_format, source.model_dump(exclude={"path", "weight"})
        return FileToCopy(partial(read_with_retries, file, source), size, parser, folder, key)

    def _image_reader(self, source: SourceSettings, file: DataFile | None) -> ImageReader | None:
        if not self._reads_images:
            return None
        if is_dataset_copy(source):
            return dataset_image_reader(self._settings, self._storage)
        return ImageReader.of(self._settings, self._storage, file)

    def _parser(
        self, source: str, file: str, location: str, names: FieldNames, cells_are_text: bool = False
    ) -> RowParser:
        data = self._settings
        rules = (
            data.teacher_context_field,
            data.ignored,
            self._earlier_rules,
            data.teacher_only_system,
            self._keeps_others,
            data.image_field,
        )
        return RowParser(source, file, location, names, data.skip_bad_rows, cells_are_text, *rules)


class _RowLimit:
    """Counts down the rows that a source may still give under `max_rows`.

    The first task's bytes per row predict how many more tasks will be needed, and those are prepared in parallel.
    """

    def __init__(self, max_rows: int | None, tasks: list[_Task]) -> None:
        self.left, self._tasks = max_rows, tasks

    def count(self, rows: int) -> None:
        if self.left is None:
            return
        self.left -= rows
        if self._tasks and rows:
            (first, *others), self._tasks = self._tasks, []
            ends = list(accumulate(task.size for task in others))
            _prepare_in_parallel(others[: bisect_right(ends, self.left * first.size / rows)])


def _combined_hash(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else xxhash.xxh3_128_hexdigest(" ".join(hashes).encode())


def _tasks(files: Iterable[JsonLinesFile | FileToCopy]) -> list[_Task]:
    tasks: list[_Task] = []
    for file in files:
        tasks += [file] if isinstance(file, FileToCopy) else file.pieces()
    return tasks


def _checked_files(source: SourceSettings, storage: StorageSettings, outputs: Sequence[Path]) -> list[DataFile]:
    """Find a source's files, and refuse settings that have no effect on their formats."""
    _refuse_settings(source, ("config", "revision"), "on files")
    files = find_files(source, storage, outputs)
    formats = {format_of(file, source) for file in files}
    if not formats & {"csv", "tsv"}:
        _refuse_settings(source, ("delimiter", "quoting"), "without a CSV or TSV file")
    if formats == {"text"}:
        _refuse_settings(source, tuple(source.named()), "on text files")
    if "text" not in formats:
        _refuse_settings(source, ("text_rows",), "without a text file")
    return files


def _refuse_settings(source: SourceSettings, keys: tuple[str, ...], because: str) -> None:
    """Raise InputError if the source sets one of `keys`, which have no effect on its kind of data."""
    if changed := [key for key in source.changed() if key in keys]:
        raise InputError(f"{public_name(source.path)}: {changed[0]} has no effect {because}. Leave it out.")


def _prepare_in_parallel(tasks: Sequence[_Task]) -> None:
    """Index or copy in worker processes, if there is enough data to be worth starting them.

    Each result is stored as a memo, where the caller finds it. A task that another process has locked is skipped, even
    across nodes that share the index folder. Errors are not raised here: the caller repeats the failed task, so that
    errors are reported in file order.
    """
    missing = [task for task in tasks if (path := task.memo().path) and not path.exists()]
    size = sum(task.size for task in missing)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = max(1, min(cores, _MAX_WORKERS, len(missing), size // BYTES_PER_WORKER))
    if size < BYTES_PER_WORKER or not all(
        os.access(folder, os.W_OK) for folder in {str(task.folder) for task in missing}
    ):
        return
    log.info("Checking and indexing %s of data, in %d process(es).", size_text(size), workers)
    try:
        with hiding_main_script():
            run_workers(partial(_prepare_share, missing, workers), workers)
    except StoppedError:
        raise
    except CachepipeError as error:
        log.debug("Indexing continues in the main process: %s", error)


def _prepare_share(tasks: Sequence[_Task], workers: int, index: int) -> None:
    for task in tasks[index::workers]:
        if not task.prepare():
            raise CachepipeError("found a bad row")  # stops the other workers
