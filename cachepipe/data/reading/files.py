"""Find and open the files of a source: a file, folder, glob or `save_to_disk` folder, local or at a URL."""

import glob
import json
import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cachepipe.config.data import SourceSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import InputError, explain_missing_protocol, first_line
from cachepipe.runtime.output import without_outputs
from cachepipe.runtime.retries import Result, StoreError, with_retries

log = logging.getLogger(__name__)

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet", ".arrow": "arrow"}
FORMATS |= {".feather": "arrow", ".csv": "csv", ".tsv": "tsv", ".txt": "text", ".text": "text"}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?)$", re.IGNORECASE)  # that rows may name
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified", "mtime")  # fsspec's names
_HTTP = ("http", "https")
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_ANY_TEST = re.compile(r"(?<![a-z])(test(ing)?|val|valid|validation|dev|eval|evaluation)(?![a-z])", re.IGNORECASE)
_PLAIN_TEST = re.compile(r"(^|/)(test|validation)([./]|[-_]\d)", re.IGNORECASE)  # applies if no file is named "train"


def suffixes(name: str) -> tuple[str | None, str | None]:
    """Return the format and the compression that a file's name gives. Either may be None."""
    path = PurePosixPath(name.lower().partition("::")[0] if "://" in name else name.lower())
    compression = COMPRESSIONS.get(path.suffix)
    return FORMATS.get((path.with_suffix("") if compression else path).suffix), compression


def public_name(path: str) -> str:
    """Remove the password and the signed query from a URL, so that it can be shown and stored. A path is unchanged."""
    if "://" not in path:
        return path
    return "::".join(re.sub(r"(?<=://)[^/]*@", "", link).partition("?")[0] for link in path.split("::"))


@dataclass(frozen=True)
class DataFile:
    """One file of a source."""

    name: str  # within its source; empty if the source is this one file
    location: str  # the path or URL without its secrets, for messages
    path: str = field(repr=False)  # as the file system takes it, which may include secrets
    filesystem: "SourceFileSystem"

    @cached_property
    def version(self) -> tuple[int, object]:
        """The file's size, and a value that changes when its content does. They are 0 and None if unknown."""
        with suppress(OSError, StoreError):  # reading the file retries, and reports any failure
            info = with_retries(lambda: self.filesystem.fs.info(self.path), what=f"read {self.location}", seconds=0)
            marks = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
            size = Path(self.path).stat().st_size if self.filesystem.local else int(info.get("size") or 0)
            return size, [self.location, size, *marks] if marks else None
        return 0, None

    def open(self, *, seekable: bool) -> IO[bytes]:
        """Open the file. Over HTTP it is streamed unless `seekable`, so the server needs no range requests."""
        if self.filesystem.local:
            return Path(self.path).open("rb")
        options = {"block_size": 0} if self.filesystem.protocol in _HTTP and not seekable else {}
        file: IO[bytes] = self.filesystem.fs.open(self.path, "rb", **options)
        return file


class SourceFileSystem:
    """The fsspec file system of one source, with retries, and with the URL's secrets kept out of error messages."""

    def __init__(self, path: str, storage: StorageSettings) -> None:
        import fsspec

        self.location, self._seconds = public_name(path), storage.retry_seconds
        self.protocol = self.location.partition("://")[0] if "://" in path else "file"
        self.local = self.protocol == "file" and "::" not in path
        # `storage.options` are meant for object stores. Over HTTP, fsspec would pass them as request arguments.
        options = {} if self.local else deepcopy(storage.options)
        if self.protocol in _HTTP:
            options = {key: value for key, value in options.items() if key in ("headers", "ssl")}
        self._secrets = re.findall(r"(?<=://)[^/]*@|\?.+", path) if "://" in path else []
        try:
            self.fs, self.root = fsspec.core.url_to_fs(path, skip_instance_cache=True, **options)
        except (ImportError, ValueError, TypeError, OSError) as error:
            explain_missing_protocol(self.protocol, error)
            raise InputError(f"Cannot open {self.location}: {self._redact(first_line(error))}. Check it.") from None

    def retrying(self, operation: Callable[[], Result], location: str) -> Result:
        """Run an operation, with retries unless the source is local. A permanent failure raises InputError."""
        try:
            return with_retries(operation, what=f"read {location}", seconds=0 if self.local else self._seconds)
        except FileNotFoundError:
            raise InputError(f"The data source {location} does not exist. Check the path.") from None
        except StoreError as error:
            message = self._redact(str(error))
            raise (StoreError(message, transient=True) if error.transient else InputError(message)) from None

    def _redact(self, message: str) -> str:
        for secret in self._secrets:
            message = message.replace(secret, "...")
        return message


def find_files(source: SourceSettings, storage: StorageSettings, outputs: Collection[Path] = ()) -> list[DataFile]:
    """List a source's files in reading order, excluding `outputs` and the outputs of other cachepipe commands."""
    filesystem = SourceFileSystem(source.path, storage)
    return filesystem.retrying(lambda: _find(filesystem, source, outputs), filesystem.location)


def training_files(source: SourceSettings, files: list[DataFile]) -> list[DataFile]:
    """Drop the files of a folder that are named as a test or validation split. A glob keeps every match."""
    has_train = any(_TRAIN.search(file.name) for file in files)
    named = _ANY_TEST if has_train else _PLAIN_TEST
    kept = [file for file in files if _TRAIN.search(file.name) or not named.search(file.name)]
    return files if glob.has_magic(source.path) or not kept else kept


def _find(filesystem: SourceFileSystem, source: SourceSettings, outputs: Collection[Path]) -> list[DataFile]:
    """Make one attempt at `find_files`. File names are relative to the folder, or to a glob's fixed prefix."""
    fs, location, root = filesystem.fs, filesystem.location, filesystem.root.rstrip("/")
    if filesystem.local and Path(root).resolve() in outputs:
        raise InputError(f"{location} is both read and written by this command. Choose another place to write to.")

    def inputs(names: list[str]) -> list[str]:
        return without_outputs(names, root, outputs) if filesystem.local else names

    if filesystem.protocol not in _HTTP and fs.isdir(root):
        if (saved := _saved_files(filesystem, root, source.split)) is not None:
            return [DataFile(name, f"{location}/{name}", f"{root}/{name}", filesystem) for name in saved]
        names = _data_names(location, source, inputs(_walk(filesystem, root)))
    elif filesystem.protocol in _HTTP or fs.isfile(root):
        names = [""]  # the source is one file
    elif fs.exists(root):
        raise InputError(f"The data source {location} is not a regular file. Save the data to a file first.")
    elif glob.has_magic(root):
        pattern, root = root, re.split(r"[*?[]", root)[0].rpartition("/")[0]
        matches = [path.removeprefix(root + "/") for path in fs.glob(pattern)]
        names = inputs([name for name in matches if not _has_part_starting(name, ".") and fs.isfile(f"{root}/{name}")])
    else:
        raise FileNotFoundError
    if source.split is not None:
        raise InputError(f"{location} has no splits: it is not a save_to_disk folder. Name the split's files.")
    if not names or all(IMAGE_NAME.search(name or root) for name in names):
        raise InputError(
            f"{location} has no data files ({', '.join(FORMATS)}). Check it, or set its format.",
            'To use pictures, list them in such a file, in rows like {"image": "cat.jpg", "prompt": "Who is this?"}.',
        )
    if names == [""]:
        return [DataFile("", location, filesystem.root, filesystem)]
    shown = root if filesystem.local else f"{filesystem.protocol}://{root.lstrip('/')}"
    return [DataFile(name, f"{shown}/{name}", f"{root}/{name}", filesystem) for name in sorted(names, key=_natural_key)]


def _walk(filesystem: SourceFileSystem, root: str) -> list[str]:
    """List all files below a folder, relative to it."""
    if filesystem.local:  # unlike fsspec's `find`, this follows links to folders
        return [name for name in glob.glob("**", root_dir=root, recursive=True) if not Path(root, name).is_dir()]  # noqa: PTH207
    return [path.removeprefix(root + "/") for path in filesystem.fs.find(root)]


def _has_part_starting(name: str, prefix: str) -> bool:
    """Whether the file's own name, or that of a folder on its path, starts with `prefix`."""
    return any(part.startswith(prefix) for part in name.split("/"))


def _data_names(location: str, source: SourceSettings, names: list[str]) -> list[str]:
    """Choose the data files among a folder's files, and warn about the others unless they are hidden."""
    visible = [name for name in names if not _has_part_starting(name, ".")]
    readable = [name for name in visible if source.format or suffixes(name)[0]]
    public = [name for name in readable if not _has_part_starting(name, "_")]
    kept = [name for name in public if not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    if left_out := sorted(name for name in set(visible) - set(kept) if not IMAGE_NAME.search(name)):
        log.warning("%s: left out %d files that are not data: %s", location, len(left_out), ", ".join(left_out[:5]))
    texts = [name for name in kept if suffixes(name)[0] == "text"]
    if not source.format and 0 < len(texts) < len(kept):
        raise InputError(
            f"{location} holds {texts[0]} beside data in other formats. Say which files you mean with a "
            "pattern, such as 'folder/*.jsonl'."
        )
    return kept


def _saved_files(filesystem: SourceFileSystem, root: str, split: str | None) -> list[str] | None:
    """List the Arrow files of a `save_to_disk` folder in their own order. Returns None for any other folder.

    The list comes from `state.json`, because the folder may also hold Arrow files left by `Dataset.map`.
    """

    def read_key(name: str, key: str) -> Any:
        if not filesystem.fs.isfile(f"{root}/{name}"):
            return None
        metadata = json.loads(filesystem.fs.cat_file(f"{root}/{name}"))
        return metadata.get(key) if isinstance(metadata, dict) else None

    location, folder = filesystem.location, ""
    if splits := read_key("dataset_dict.json", "splits"):
        split = split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(f"{location} has no split {split!r}. Set its split to one of: {', '.join(splits)}.")
        log.info("%s: reading the split %r, of %s.", location, split, ", ".join(splits))
        folder = f"{split}/"
    elif split is not None:
        return None
    files = read_key(f"{folder}state.json", "_data_files")
    if files is None and folder:
        raise InputError(f"{location} lacks {folder}state.json. Copy or save the data set again.")
    return None if files is None else [folder + file["filename"] for file in files]


def _natural_key(name: str) -> tuple[list[Any], str]:
    """A sort key that compares runs of digits as numbers, so that part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))], name
