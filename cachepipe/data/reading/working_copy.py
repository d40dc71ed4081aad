"""Copy data that has no random access to a local file that can be read at any row.

The rows of a compressed, remote, CSV or Parquet file are parsed once and pickled in blocks. JSON Lines would not do as
the format of this copy: it cannot hold bytes, dates or the original line numbers, and every read would parse the rows
again. The copies of a large corpus stay in the index folder until its cache is finished, so that other processes and
restarts can use them.

A `datasets.Dataset` has no path to put in a recipe, so its raw rows are written to a JSON Lines file in the same
folder. That file is then an ordinary source, and is removed with the other copies.
"""

import base64
import fcntl
import io
import json
import os
import pickle
import re
import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from cachepipe.config.data import DataSettings, FieldNames, SourceSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.data.reading.block_index import Block, BlockIndex, has_current_images
from cachepipe.data.reading.decoding import rows_of
from cachepipe.data.reading.image_files import ImageLog, ImageReader
from cachepipe.data.reading.parser import RowParser
from cachepipe.data.reading.raw_rows import BadRowError, BareMessages, NumberedRows, RawRow, checked_json
from cachepipe.data.reading.row_images import IMAGE_FIELDS
from cachepipe.data.rows import Row
from cachepipe.errors import CachepipeError, InputError
from cachepipe.runtime.durable import lock_file
from cachepipe.runtime.memo import Memo, remove_unused

BLOCK_BYTES = 32 * 1024

DATASET_NAME = "dataset"
_COPY_NAME = re.compile(r"cachepipe-[0-9a-f]{32}\.dataset\.jsonl")  # a name that `remove_unused` cleans up
_BATCH_ROWS = 256
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class Fingerprints(NamedTuple):
    """The two hashes that a cache or a run may have stored for the same rows."""

    current: str
    earlier: str  # hashes a bare list of messages as a bad row. Used only to resume work that stored this hash.


@dataclass(frozen=True)
class _CopyIndex:
    """What is needed to read a working copy."""

    blocks: list[Block]
    rows: int
    size: int  # of the file, after the last block
    fingerprints: Fingerprints
    revised: bool  # see `RowState.revises`
    images: ImageLog

    @classmethod
    def from_memo(cls, stored: dict[str, Any]) -> "_CopyIndex":
        blocks, fingerprints = list(map(Block._make, stored["blocks"])), Fingerprints(*stored["fingerprints"])
        return cls(
            blocks, stored["rows"], stored["size"], fingerprints, stored["revised"], ImageLog(**stored["images"])
        )


class CopiedFile:
    """The rows of one file, readable at any index from the working copy at `path`.

    The fingerprints cover only the rows that were copied, so with `max_rows` the rest of a remote file is never
    downloaded.
    """

    def __init__(self, path: Path, index: _CopyIndex) -> None:
        self.path, self.num_rows, self.fingerprints, self.revised = path, index.rows, index.fingerprints, index.revised
        self._blocks, self.images = BlockIndex(), replace(index.images, files={})
        self._blocks.extend(index.blocks)

    def read(self, start: int, stop: int) -> list[Row]:
        if start >= min(stop, self.num_rows):
            return []
        rows: list[bytes] | None = None
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            rows = self._blocks.read(file, start, stop, lambda data, _: pickle.loads(data))
        if rows is None:
            self.path.unlink(missing_ok=True)  # so that the next run makes it again
            raise CachepipeError(f"{self.path}, a working copy of the data, was removed or changed.", "Run again.")
        return [pickle.loads(row) for row in rows]


def _copy_rows(numbered_rows: NumberedRows, parser: RowParser, file: IO[bytes]) -> _CopyIndex:
    """Parse and hash the rows, and append them to a working copy. A block is a pickled list of pickled rows."""
    current_hash, earlier_hash = xxhash.xxh3_128(), xxhash.xxh3_128()
    parser.image_log = images = ImageLog()

    def batches() -> Iterator[list[bytes]]:
        batch, batch_bytes = [], 0
        for number, raw_row in numbered_rows:
            try:
                content = b"bad" if isinstance(raw_row, BadRowError) else checked_json(raw_row)
            except BadRowError as error:
                raw_row, content = error, b"bad"
            current_hash.update(content)
            earlier_hash.update(b"bad" if isinstance(raw_row, BareMessages) else content)
            batch.append(pickle.dumps(parser.parse(number, raw_row)))
            if (batch_bytes := batch_bytes + len(batch[-1])) >= BLOCK_BYTES:
                yield batch
                batch, batch_bytes = [], 0
        if batch:
            yield batch

    blocks, rows = [], 0
    for batch in batches():
        data = pickle.dumps(batch)
        blocks.append(Block.of(data, file.tell(), rows))
        file.write(data)
        rows += len(batch)
    file.flush()
    parser.check_named_fields()
    fingerprints = Fingerprints(current_hash.hexdigest(), earlier_hash.hexdigest())
    return _CopyIndex(blocks, rows, file.tell(), fingerprints, parser.revised, images)


@dataclass(frozen=True)
class FileToCopy:
    """A file that needs a working copy. If `folder` is set, the copy is kept there and looked up by `key`."""

    read_rows: Callable[[], NumberedRows]
    size: int
    parser: RowParser
    folder: Path | None
    key: object

    def memo(self, max_rows: int | None = None) -> Memo:
        parser = self.parser  # the names are part of the key, because each pickled row stores them
        return Memo(self.folder, "blocks", self.key, parser.source, parser.file, *parser.rules(), max_rows)

    def prepare(self) -> bool:
        """Copy the whole file, unless another process is doing so. A bad row raises InputError."""
        self._kept(None, wait=False)
        return True

    def copy(self, max_rows: int | None, copies: "WorkingCopies") -> CopiedFile:
        """Return a copy of the first `max_rows` rows, reusing a kept copy if there is one."""
        if self.folder is None:
            return copies.append(islice(self.read_rows(), max_rows), self.parser)
        whole = self.memo().load()
        limit = None if max_rows is None or (whole and whole["rows"] <= max_rows) else max_rows
        copies.kept.append(path := self._path(limit))
        return CopiedFile(path, _CopyIndex.from_memo(self._kept(limit, wait=True)))

    def _path(self, max_rows: int | None) -> Path:
        path = self.memo(max_rows).path
        assert path
        return path.with_suffix(".copy")

    def _kept(self, max_rows: int | None, *, wait: bool) -> Any:
        """Return the kept copy's `_CopyIndex` as JSON, first writing the copy if it is missing or incomplete."""
        path = self._path(max_rows)

        def is_there(index: dict[str, Any]) -> bool:
            with suppress(OSError):
                os.utime(path)
                return bool(path.stat().st_size == index["size"]) and has_current_images(index)
            return False

        return self.memo(max_rows).get(partial(self._write, path, max_rows), wait=wait, valid=is_there)

    def _write(self, path: Path, max_rows: int | None) -> dict[str, Any]:
        # A killed run leaves this file behind, and the next attempt on the same node overwrites it.
        partial_path = path.with_suffix(f".{os.uname().nodename}.part")
        with _partial_file(partial_path) as file:
            index = _copy_rows(islice(self.read_rows(), max_rows), self.parser, file)
            file.close()
            partial_path.replace(path)
        return vars(index) | {"images": vars(index.images)}


class WorkingCopies:
    """The working copies of one corpus. Only the current user can read them.

    Copies that are not kept share one scratch file, which is deleted with this object. An unpickled instance holds no
    lock and deletes nothing.
    """

    def __init__(self, scratch_folder: Path) -> None:
        self.kept: list[Path] = []
        self.datasets: list[Path] = []  # what `source_of_dataset` wrote
        self._folder = scratch_folder
        self._scratch: tuple[Path, int] | None = None
        self._in_use: int | None = None  # a lock that all users of kept copies share

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_scratch": None, "_in_use": None}

    def append(self, numbered_rows: NumberedRows, parser: RowParser) -> CopiedFile:
        """Copy rows to the end of the scratch file."""
        with _explaining_write_errors(self._folder, "storage.local_dir"):
            path, descriptor = self._scratch = self._scratch or self._create_scratch()
            with open(descriptor, "ab", closefd=False) as file:
                return CopiedFile(path, _copy_rows(numbered_rows, parser, file))

    def use_folder(self, folder: Path) -> None:
        """Take a shared lock on the index folder. If no other run holds one, first delete old files."""
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            self._in_use = os.open(folder / "in-use", os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, self._in_use)
            with suppress(BlockingIOError):
                lock_file(self._in_use, wait=False)
                remove_unused(folder)
            lock_file(self._in_use, shared=True)

    def remove_kept(self) -> None:
        """Delete this corpus's kept copies, unless another run is using the folder."""
        if self._in_use is not None:
            with suppress(OSError):
                lock_file(self._in_use, wait=False)
                for path in (*self.kept, *self.datasets):
                    path.unlink(missing_ok=True)
                lock_file(self._in_use, shared=True)

    def _create_scratch(self) -> tuple[Path, int]:
        """Remove the scratch files that killed runs left, then create and lock a new one."""
        self._folder.mkdir(parents=True, exist_ok=True)
        # An unlocked file belongs to a killed run, unless it is empty: another run may be about to lock that one. On a
        # file system without locks, `flock` fails and nothing is removed.
        for path in self._folder.glob("*.rows"):
            with suppress(OSError), path.open("r+b") as file:
                if path.stat().st_size:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
        descriptor, name = tempfile.mkstemp(".rows", dir=self._folder)
        weakref.finalize(self, _remove, Path(name), descriptor, os.getpid())
        lock_file(descriptor)
        return Path(name), descriptor


@contextmanager
def _partial_file(path: Path) -> Iterator[IO[bytes]]:
    """Create a file in the index folder that only this user can read. It is deleted unless the caller renames it."""
    with _explaining_write_errors(path.parent, "storage.index_dir"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
                yield file
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def _explaining_write_errors(folder: Path, setting: str) -> Iterator[None]:
    """Turn an OSError into a message that names `folder` and the `setting` that moves it."""
    try:
        yield
    except OSError as error:
        raise CachepipeError(
            f"Cannot write a working copy of the data in {folder}: {error.strerror}. Free some space, or set {setting}."
        ) from error


def _remove(path: Path, descriptor: int, owner: int) -> None:
    """Close a scratch file, and delete it unless this process is a fork of its owner."""
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
    os.close(descriptor)


def source_of_dataset(dataset: Any, storage: StorageSettings, data: DataSettings | None = None) -> SourceSettings:
    """Write the rows of a `datasets.Dataset` to a file, in iteration order, and return that file as a source.

    The fingerprint depends only on the rows. Their locations are "dataset:1", "dataset:2" and so on.
    """
    _require_rows(dataset)
    folder, content_hash = storage.index_folder, xxhash.xxh3_128()
    partial_path = folder / f"cachepipe-{secrets.token_hex(16)}.part"
    with _partial_file(partial_path) as file:
        for number, row in enumerate(_dataset_rows(dataset), 1):
            if isinstance(row, BadRowError):
                raise InputError(f"{DATASET_NAME}:{number}: {row}.")
            if number == 1 and any(isinstance(value, bytes) for value in row.values()):
                _refuse_bytes_as_text(row, data or DataSettings())
            row = _with_encoded_images(row, data or DataSettings())
            line = json.dumps(row, ensure_ascii=False, default=_to_json).encode(errors="backslashreplace") + b"\n"
            content_hash.update(line)
            file.write(line)
        file.close()
        name = xxhash.xxh3_128_hexdigest(content_hash.digest(), seed=os.getuid())  # users may share the folder
        path = partial_path.replace(folder / f"cachepipe-{name}.dataset.jsonl")
    return SourceSettings(path=str(path))


@contextmanager
def keeping_datasets(sources: Iterable[SourceSettings], storage: StorageSettings) -> Iterator[None]:
    """Keep these copies of `Dataset`s until the block succeeds. Otherwise their first reader would remove them."""
    copies = WorkingCopies(storage.index_folder)
    copies.datasets += [Path(source.path) for source in sources]
    copies.use_folder(storage.index_folder)
    yield
    copies.remove_kept()


def is_dataset_copy(source: SourceSettings) -> bool:
    """Whether `source_of_dataset` made this source."""
    return bool(_COPY_NAME.fullmatch(Path(source.path).name))


def _require_rows(dataset: Any) -> None:
    import datasets

    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = ", ".join(map(str, dataset)) or "none"
        raise InputError(f"The data has splits ({splits}). Pass one, as in dataset[{next(iter(dataset), 'train')!r}].")
    if isinstance(dataset, datasets.IterableDataset):
        raise InputError(
            "An IterableDataset is not supported, because it may be endless or give different rows when a run resumes.",
            "To stream a data set, pass its name on the Hub. Otherwise convert it with "
            "datasets.Dataset.from_generator(lambda: iter(dataset)).",
        )
    if not isinstance(dataset, datasets.Dataset):
        raise InputError(f"The data must be a path or a datasets.Dataset, not a {type(dataset).__name__}.")
    if not len(dataset):
        raise InputError("The Dataset has no rows. Check its filters.")


def _refuse_bytes_as_text(row: RawRow, data: DataSettings) -> None:
    """Parse a row while it still has its bytes. In the copy they are a placeholder, which would pass for text."""
    names = FieldNames(**data.named())
    context, ignored = data.teacher_context_field, data.ignored
    parser = RowParser(DATASET_NAME, "", DATASET_NAME, names, False, context_field=context, ignored=ignored)
    parser.image_field, parser.image_reader = data.image_field, dataset_image_reader(data, StorageSettings())
    parser.parse(1, row)


def dataset_image_reader(data: DataSettings, storage: StorageSettings) -> ImageReader:
    """A `Dataset` lies in no folder, so its rows may name the images in the current one."""
    return ImageReader.of(data, storage, None, ".")


def _with_encoded_images(row: dict[str, Any], data: DataSettings) -> dict[str, Any]:
    """Write the images in the fields that will be read as base64, which JSON can hold."""

    def encoded(value: Any, is_image: bool) -> Any:
        if isinstance(value, list):
            return [encoded(each, is_image) for each in value]
        if isinstance(value, dict):
            return {key: encoded(each, is_image or key in IMAGE_FIELDS) for key, each in value.items()}
        if is_image and hasattr(value, "getbands"):  # a `PIL.Image`, from a data set's transform
            picture = value if value.mode in _PNG_MODES else value.convert("RGB")
            picture.save(file := io.BytesIO(), "PNG", exif=value.getexif())
            value = file.getvalue()
        is_bytes = is_image and isinstance(value, bytes)
        return f"data:;base64,{base64.b64encode(value).decode()}" if is_bytes else value

    if data.named_shape == "text":
        return row
    names = (*IMAGE_FIELDS, (data.image_field or "").lower())
    return {
        key: value if key.lower() in data.ignored else encoded(value, key.lower() in names)
        for key, value in row.items()
    }


def _dataset_rows(dataset: Any) -> Iterator[RawRow]:
    """Yield the rows. The dataset's column selection and transform apply, but its tensor format does not."""
    settings = dataset.format
    if settings["type"] == "custom":
        yield from dataset
        return
    tables = dataset.with_format("arrow", None if settings["output_all_columns"] else settings["columns"])
    yield from rows_of(batch for table in tables.iter(_BATCH_ROWS) for batch in table.to_batches())


def _to_json(value: Any) -> object:
    """Convert a value that JSON cannot hold: an array to a list, and anything else to text."""
    if isinstance(value, bytes):  # such as audio, which is never read
        return f"{len(value)} bytes"
    return value.tolist() if hasattr(value, "tolist") else str(value)
