"""Get the image that a row refers to: from its own bytes, from base64, from a file, or from a URL.

Data may come from anyone, and a cache is shared with its images. So a row can name only a file in its source's folder,
unless the user allows other folders or URLs.
"""

import base64
import binascii
import os
import posixpath
import re
import stat
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

import xxhash

from cachepipe.config.data import DataSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.core.images import MAX_IMAGE_BYTES, BadImageError, Image, image_key
from cachepipe.data.reading.files import IMAGE_NAME, DataFile, SourceFileSystem, public_name
from cachepipe.data.reading.raw_rows import BadRowError, lowercase_keys
from cachepipe.errors import InputError

# The keys under which APIs and `datasets` put an image, or an object that holds one. The first that is filled counts.
SOURCE_KEYS = (
    *("bytes", "base64", "data", "image", "image_url", "source", "inlinedata", "inline_data", "filedata", "file_data"),
    *("url", "uri", "fileuri", "file_uri", "path"),
)
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|UklGR|R0lGOD|Qk|SUkqA|TU0AK)[A-Za-z0-9+/=\s]{40,}")  # by magic number
_REMEMBERED = 2**14  # images that were checked. A row is parsed when its file is indexed, and whenever it is read.
_whole_keys: set[str] = set()
_OUTSIDE = "lies outside the data's folder. To allow that, name its folder in data.image_folders"


@dataclass
class ImageLog:
    """The images that some rows have. A file's stored index is valid only while they are unchanged."""

    digest: str = ""  # of their keys in order, or empty if there are none
    files: dict[str, list[int] | None] = field(default_factory=dict)  # each path that was tried -> its `_stamp`
    unread: str = ""  # a field of a chat that holds an image, and is not read

    def add(self, key: str) -> None:
        self.digest = xxhash.xxh3_128_hexdigest((self.digest + key).encode())

    def is_current(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self.files.items())


@dataclass(frozen=True)
class ImageReader:
    """Reads the images of one file's rows."""

    folders: tuple[str, ...]  # the local folders that rows may name, and in which a relative path is looked up in turn
    allows_urls: bool
    retry_seconds: float
    remote: DataFile | None = None  # a data file in a bucket or on a server, beside which relative paths lie

    @classmethod
    def of(cls, data: DataSettings, storage: StorageSettings, file: DataFile | None, *own_folders: str) -> Self:
        """Make the reader for a data `file`, which is None for rows that lie in no file."""
        is_local = file is not None and file.filesystem.local
        if file and is_local:
            own_folders = posixpath.dirname(file.path), file.path.removesuffix(file.name) if file.name else ""
        for name in data.image_folders:
            if not Path(name).expanduser().is_dir():
                raise InputError(f"data.image_folders: {name} is not a folder.")
        folders = (str(Path(name).expanduser().resolve()) for name in (*own_folders, *data.image_folders) if name)
        remote = None if is_local else file
        return cls(tuple(dict.fromkeys(folders)), data.allow_image_urls, storage.retry_seconds, remote)

    def rules(self) -> tuple[object, ...]:
        return self.folders, self.allows_urls

    def read(self, value: object, name: str, log: ImageLog) -> Image:
        """Read and check the image in the field `name`. Raises BadRowError if it is missing, broken or not allowed."""
        source = image_source(value)
        if not isinstance(source, str | bytes):
            raise BadRowError(f"`{name}` must be an image's path, URL, base64 or bytes, not {value!r:.40}")
        is_named = isinstance(source, str) and not (_DATA_URL.match(source) or _BARE_BASE64.fullmatch(source))
        try:
            image = self._named(str(source), log) if is_named else _checked(Image.of(_decoded(source)))
        except BadImageError as error:
            shown = f" {public_name(str(source))!r:.200}" if is_named else ""
            raise BadRowError(f"the image{shown} in `{name}` {error}") from None
        return image

    def finds_image(self, value: object) -> bool:
        """Whether a value is plainly an image: a cell of an `Image` column, a `data:` URL, or a local file's name."""
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, Mapping) and first.keys() == {"bytes", "path"}:
            return not first["path"] or bool(IMAGE_NAME.search(str(first["path"])))
        if not isinstance(first, str):
            return False
        is_name = IMAGE_NAME.search(first[-5:]) and "://" not in first
        return first.startswith("data:image/") or bool(is_name and any(map(_stamp, self._allowed_paths(first))))

    def _named(self, name: str, log: ImageLog) -> Image:
        if name.lower().startswith("file://"):
            name = unquote(urlsplit(name).path) or name[len("file://") :]
        elif "://" in name:
            if not self.allows_urls:
                raise BadImageError("is a URL. To fetch such images, set data.allow_image_urls = true")
            if "::" in urlsplit(name).path or not re.match("(https?|s3|gs|gcs|hf)://", name):
                raise BadImageError("has a kind of URL that is not read. Use http, https, s3, gs or hf")
            with _fetching():
                filesystem = SourceFileSystem(name, StorageSettings(retry_seconds=self.retry_seconds))
                return _fetch(DataFile("", public_name(name), filesystem.root, filesystem))
        if self.remote and not self.folders:
            name = name.replace("\\", "/")
            if posixpath.isabs(name) or ".." in unquote(name).split("/"):
                raise BadImageError(_OUTSIDE)
            name = quote(name) if self.remote.filesystem.protocol.startswith("http") else name
            path = posixpath.join(posixpath.dirname(self.remote.path.partition("?")[0]), posixpath.normpath(name))
            with _fetching():
                return _fetch(DataFile("", public_name(path), path, self.remote.filesystem))
        return self._local(name, log)

    def _local(self, name: str, log: ImageLog) -> Image:
        if not (paths := self._allowed_paths(name)):
            raise BadImageError(_OUTSIDE)
        for path in paths:
            log.files[path] = stamp = _stamp(path)
            if stamp:
                return _file_image(Path(os.path.realpath(path)), tuple(stamp))
        raise BadImageError(f"does not exist at {paths[0]!r:.300}. Name any other folder in data.image_folders")

    def _allowed_paths(self, name: str) -> list[str]:
        """Return the paths that a name may mean. It may have Windows' separators, and macOS decomposes accents."""
        plain = name.replace("\\", "/")
        names = (
            [] if "\0" in name else [plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)]
        )
        paths = dict.fromkeys(posixpath.join(folder, each) for folder in self.folders for each in names)
        return [path for path in paths if any(map(Path(os.path.realpath(path)).is_relative_to, self.folders))]


def image_source(value: object) -> object:
    """Unwrap the objects around an image. Returns None if they hold none, as in `{"type": "image"}`."""
    while isinstance(value, Mapping):
        fields = lowercase_keys(value)
        value = next((fields[key] for key in SOURCE_KEYS if fields.get(key)), None)
    return value or None


def _decoded(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    text = "".join(source[match.end() if (match := _DATA_URL.match(source)) else 0 :].split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise BadImageError("is not valid base64") from None


def _checked(image: Image) -> Image:
    if image.key not in _whole_keys:
        image.check()
        if len(_whole_keys) == _REMEMBERED:
            _whole_keys.clear()
        _whole_keys.add(image.key)
    return image


@lru_cache(_REMEMBERED)
def _file_image(path: Path, stamp: tuple[int, ...]) -> Image:
    """Check a file, and return an image that holds only its path. `stamp` keeps a changed file out of the memo."""
    try:
        with path.open("rb") as file:
            image = Image.of(file.read(MAX_IMAGE_BYTES + 1))
    except OSError as error:
        raise BadImageError(f"cannot be read ({error.strerror})") from None
    image.check()
    return replace(image, read=partial(_read_again, path, image.key))


def _read_again(path: Path, key: str) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        if image_key(data := file.read(MAX_IMAGE_BYTES)) == key:
            return data
    raise InputError(f"{path} changed while it was in use.", "Restore it and run again, or choose another --out.")


def _stamp(path: str) -> list[int] | None:
    """Return numbers that change when a file does, or None unless it is a regular file."""
    with suppress(OSError):
        if stat.S_ISREG((status := Path(path).stat()).st_mode):
            return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def _fetch(file: DataFile) -> Image:
    def download() -> Any:
        with file.open(seekable=False) as stream:
            data = b""
            while len(data) <= MAX_IMAGE_BYTES and (chunk := stream.read(2**22)):
                data += chunk
            return data

    return _checked(Image.of(file.filesystem.retrying(download, file.location)))


@contextmanager
def _fetching() -> Iterator[None]:
    """Make a permanent failure a bad image. One that may pass still stops the run, so that no row is lost to it."""
    try:
        yield
    except InputError as error:
        raise BadImageError(f"cannot be fetched: {error.problem.rstrip('.')}") from None
