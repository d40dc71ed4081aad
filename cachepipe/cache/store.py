"""Where a cache's files live: a folder, or any fsspec URL. Names are relative to the cache."""

import errno
import os
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from cachepipe.cache.records import MAX_RECORD_BYTES, damaged
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import InputError, first_line, missing_extra
from cachepipe.retries import StoreError, with_retries

Result = TypeVar("Result")
TOKEN_VARIABLE = "CACHEPIPE_TOKEN"
HTTP = ("http", "https")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_FIRST_CONTACT_SECONDS = 10  # a store that has never answered is more likely mistyped than down


def open_store(url: str, settings: StorageSettings, *, named_by_user: bool = True) -> "Store":
    if "://" not in url or url.startswith("file://"):
        return LocalStore(Path(os.path.expanduser(url.removeprefix("file://"))), settings)  # noqa: PTH111
    # The URL is not repeated in these messages, since it may hold a secret.
    try:
        parts = urlsplit(url)
    except ValueError:
        raise InputError("The cache's URL is malformed. Write it as protocol://host/path.") from None
    if parts.query or parts.fragment or (":" in parts.netloc and "@" in parts.path):
        raise InputError("A cache's URL cannot hold a query or a secret with a slash. Put them in storage.options.")
    return RemoteStore(url, settings, named_by_user=named_by_user)


def bearer_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must be one line of printable ASCII.")
    return token or None


def attempt_name() -> str:
    return uuid.uuid4().hex[:12]


class Store(ABC):
    location: str  # safe to print and to store: it holds no credentials
    settings: StorageSettings
    protocol = "file"

    def place(self, name: str) -> str:
        return f"{self.location}/{name}"

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small record, or None if it is absent."""

    @abstractmethod
    def size(self, name: str) -> int | None: ...

    @abstractmethod
    def listing(self, folder: str) -> dict[str, float]:
        """The names of all files below a folder, with the times at which they were written."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Write atomically if the name is free. False if somebody else has it."""

    @abstractmethod
    def replace(self, name: str, data: bytes) -> None:
        """Write atomically."""

    @abstractmethod
    def take(self, path: Path, name: str) -> None:
        """Move a finished file from `scratch` into the cache, durably."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def scratch(self) -> Path:
        """A local folder for unfinished files."""

    def require_writable_protocol(self) -> None:
        if self.protocol in (*HTTP, "hf"):
            raise InputError(f"{self.location} can only be read. Write to a folder or a bucket, and upload from there.")

    def check_writable(self) -> None:
        """Refuse, before any work is done, a store on which two workers could both commit one unit."""
        name = f"_tmp/probe-{attempt_name()}"
        exclusive = self.create(name, b"first") and not self.create(name, b"second")
        self.delete(name)
        if not exclusive:
            raise InputError(f"{self.location} cannot create a file only if it is absent. Use another store.")

    def _confirm(self, name: str, size: int) -> None:
        if (kept := self.size(name)) != size:
            self.delete(name)
            raise StoreError(f"The store kept {kept or 0} of the {size} bytes of {self.place(name)}. Run again.")


class LocalStore(Store):
    def __init__(self, root: Path, settings: StorageSettings) -> None:
        self.root = Path(os.path.realpath(root))
        self.location = str(self.root)
        self.settings = settings

    def path(self, name: str) -> Path:
        path = Path(os.path.realpath(self.root / name))
        if not path.is_relative_to(self.root):
            raise InputError(
                f"{self.place(name)} leads out of the cache through a link, which is never followed. Put the file "
                "itself there, or mount its folder there."
            )
        if os.path.lexists(path) and not path.is_file():
            raise damaged(self.place(name), "is not a plain file")
        return path

    def read(self, name: str) -> bytes | None:
        if (size := self.size(name)) is None:
            return None
        if size > MAX_RECORD_BYTES:
            raise damaged(self.place(name), f"is larger than the limit of {MAX_RECORD_BYTES} bytes")
        with suppress(FileNotFoundError):
            return self._attempt("read", name, self.path(name).read_bytes)
        return None

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.path(name).stat().st_size
        return None

    def listing(self, folder: str) -> dict[str, float]:
        found = {}
        for parent, _, names in os.walk(self.root / folder):
            for name in names:
                with suppress(FileNotFoundError):
                    path = Path(parent, name)
                    found[path.relative_to(self.root).as_posix()] = path.lstat().st_mtime
        return found

    def create(self, name: str, data: bytes) -> bool:
        def link(draft: Path, path: Path) -> bool:
            try:
                os.link(draft, path)
            except FileExistsError:
                return path.samefile(draft)  # NFS may repeat a request that succeeded
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise InputError(
                        f"{self.location} has no hard links, which commits need. Use another file system, or the "
                        "bucket's own URL in place of a mount."
                    ) from None
                raise
            return True

        return self._publish(name, data, link)

    def replace(self, name: str, data: bytes) -> None:
        self._publish(name, data, Path.replace)

    def take(self, path: Path, name: str) -> None:
        size = path.stat().st_size
        self._attempt("write", name, lambda: self._settle(path, name, Path.replace))
        self._confirm(name, size)

    def delete(self, name: str) -> None:
        path = self.root / name
        if path.parent.resolve().is_relative_to(self.root):
            self._attempt("delete", name, lambda: path.unlink(missing_ok=True))

    def scratch(self) -> Path:
        return self.root / "_tmp"

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    def _publish(self, name: str, data: bytes, put: Callable[[Path, Path], Result]) -> Result:
        def write() -> Result:
            draft = self.scratch() / f"record-{attempt_name()}"
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                if draft.stat().st_size != len(data):
                    raise StoreError(f"The store did not keep all of {self.place(name)}. Run again.")
                return self._settle(draft, name, put)
            finally:
                draft.unlink(missing_ok=True)

        return self._attempt("write", name, write)

    def _settle(self, draft: Path, name: str, put: Callable[[Path, Path], Result]) -> Result:
        path = self.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        sync(draft)
        result = put(draft, path)
        sync(path.parent)
        return result

    def _attempt(self, verb: str, name: str, operation: Callable[[], Result]) -> Result:
        # A failed write is never retried here: after a failed fsync, a second one succeeds without the data.
        seconds = min(self.settings.retry_seconds, _FIRST_CONTACT_SECONDS) if verb == "read" else 0
        return with_retries(operation, what=f"{verb} {self.place(name)}", seconds=seconds)


class RemoteStore(Store):
    def __init__(self, url: str, settings: StorageSettings, *, named_by_user: bool) -> None:
        self._url = url.rstrip("/")
        parts = urlsplit(self._url)
        self.protocol = parts.scheme
        # In these the @ marks a revision or an account, not a password.
        keep_at = self.protocol in ("hf", "abfs", "abfss") and ":" not in parts.netloc
        self.location = f"{parts.scheme}://{parts.netloc if keep_at else parts.netloc.rpartition('@')[2]}{parts.path}"
        self.settings = settings
        self._named_by_user = named_by_user
        self._answered = False
        self._connection: tuple[int, Any, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_connection": None}

    def read(self, name: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder, suppress(FileNotFoundError):
            self.download(name, path := Path(folder, "record"), limit=MAX_RECORD_BYTES)
            return path.read_bytes()
        return None

    def download(self, name: str, path: Path, *, limit: int) -> None:
        from fsspec.callbacks import Callback

        def refuse_excess(size: int | None, value: int) -> None:
            if max(size or 0, value) > limit:
                raise damaged(self.place(name), f"is larger than the {limit} bytes that it may have")

        def get(fs: Any, remote: str) -> None:
            fs.get_file(remote, str(path), callback=Callback(hooks={"limit": refuse_excess}))

        self._attempt("read", name, get)

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return int(self._attempt("read", name, lambda fs, remote: fs.size(remote)) or 0)
        return None

    def listing(self, folder: str) -> dict[str, float]:
        def find(fs: Any, remote: str) -> dict[str, float]:
            found = {}
            for path, info in fs.find(remote, detail=True).items():
                written = info.get("LastModified") or fs.modified(path)
                found[folder + path.removeprefix(remote)] = written.timestamp()
            return found

        with suppress(FileNotFoundError):
            return self._attempt("list", folder, find)
        return {}

    def create(self, name: str, data: bytes) -> bool:
        # A lost race arrives as many kinds of error, and so does a lost reply to our own success: read it back.
        def put(fs: Any, remote: str) -> None:
            try:
                fs.pipe_file(remote, data, mode="create")
            except Exception:
                if not fs.exists(remote):
                    raise

        self._write(name, put)
        kept = self.read(name)
        if kept is None or (kept != data and data.startswith(kept)):
            self._confirm(name, len(data))
        return kept == data

    def replace(self, name: str, data: bytes) -> None:
        self._write(name, lambda fs, remote: fs.pipe_file(remote, data))
        self._confirm(name, len(data))

    def take(self, path: Path, name: str) -> None:
        self._write(name, lambda fs, remote: fs.put_file(str(path), remote))
        self._confirm(name, path.stat().st_size)
        path.unlink()

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._attempt("delete", name, lambda fs, remote: fs.rm_file(remote))

    def scratch(self) -> Path:
        return Path(self.settings.local_dir).expanduser() / "_tmp"

    def _write(self, name: str, operation: Callable[[Any, str], object]) -> None:
        self.require_writable_protocol()
        try:
            self._attempt("write", name, operation)
        except FileNotFoundError as error:
            raise InputError(f"Cannot write to {self.location}: {first_line(error)}. Create the bucket.") from None

    def _attempt(self, verb: str, name: str, operation: Callable[[Any, str], Result]) -> Result:
        fs, root = self._connect()
        seconds = self.settings.retry_seconds
        result = with_retries(
            lambda: operation(fs, f"{root}/{name}"),
            what=f"{verb} {self.place(name)}",
            seconds=seconds if self._answered else min(seconds, _FIRST_CONTACT_SECONDS),
        )
        self._answered = True
        return result

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if self._connection is None or self._connection[0] != os.getpid():  # a file system does not survive a fork
            options: dict[str, Any] = deepcopy(self.settings.options)
            if self.protocol in HTTP:
                options = self._http_options(options)
            try:
                fs, root = fsspec.core.url_to_fs(
                    self._url, **{"use_listings_cache": False, "skip_instance_cache": True, **options}
                )
            except (ImportError, ValueError, TypeError) as error:
                if isinstance(error, ImportError) and self.protocol in _EXTRAS:
                    raise missing_extra(f"support for {self.protocol}://", extra=_EXTRAS[self.protocol]) from None
                raise InputError(f"Cannot open {self.location}: {first_line(error)}") from None
            self._connection = os.getpid(), fs, root.rstrip("/")
        return self._connection[1:]

    def _http_options(self, options: dict[str, Any]) -> dict[str, Any]:
        from aiohttp import ClientTimeout

        if not self._named_by_user:
            options = {}
        elif token := bearer_token():
            options["headers"] = {"Authorization": f"Bearer {token}", **options.get("headers", {})}
        # aiohttp's default limits a whole download to five minutes; only silence should count.
        timeout = ClientTimeout(total=None, sock_connect=30, sock_read=60)
        return {**options, "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})}}


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
