"""The `[storage]` table: how remote caches are reached, and where their shards are copied."""

from pathlib import Path

from pydantic import ByteSize, Field, JsonValue

from cachepipe.config.base import Section


class StorageSettings(Section):
    """How caches are reached. Nothing here is ever written to a cache or a run's folder."""

    options: dict[str, JsonValue] = Field(default={}, repr=False)
    """Keyword arguments for the fsspec file system, such as `endpoint_url`."""
    retry_seconds: float = Field(default=120, ge=0)
    """How long a transient error is retried, with back-off."""
    local_dir: str = "~/.cache/cachepipe"
    """Where a node keeps copies of remote shards, and shards on their way to a remote cache. Best its own disk."""
    local_size: ByteSize = Field(default=ByteSize(20 * 10**9), gt=0)
    """The most disk space that the copies of remote shards may take, such as `"50GB"`."""
    index_dir: str | None = None
    """Where data's indexes and models' hashes are kept: best a disk that nodes share. By default in `local_dir`."""

    @property
    def index_folder(self) -> Path:
        return Path(self.index_dir or Path(self.local_dir, "index")).expanduser().absolute()
