"""The images of a cache. Each is one file that is named by its checksum, so every unit that has an image shares it."""

from array import array
from collections.abc import Iterable

import numpy as np

from cachepipe.cache.format.records import Commit, Counts, FileRecord, damaged, image_name
from cachepipe.cache.mirror import check_size
from cachepipe.cache.store.base import Store
from cachepipe.core.images import Image, image_key
from cachepipe.runtime.background import map_ahead


def read_image(store: Store, key: str, size: int) -> bytes:
    """Read an image's file. Raises DamagedCacheError unless it is the one that was written."""
    data = store.read(name := image_name(key))
    check_size(None if data is None else len(data), FileRecord(name=name, size=size, checksum=key), store)
    if data is None or image_key(data) != key:
        raise damaged(store.url(name), "fails its checksum")
    return data


def store_images(store: Store, images: Iterable[Image]) -> list[FileRecord]:
    """Write the images that the cache lacks, and return the records of all."""

    def put(image: Image) -> FileRecord:
        if store.size(name := image_name(image.key)) != image.size:
            store.replace(name, image.read())  # two workers may both write it, with the same bytes
        return FileRecord(name=name, size=image.size, checksum=image.key)

    return list(map_ahead(put, images, store.threads))


class ImageTally:
    """Counts the distinct images of several units, in 16 bytes for each that a unit lists."""

    def __init__(self) -> None:
        self._keys, self._sizes = array("Q"), array("Q")

    def add(self, commit: Commit) -> Counts:
        """Note a unit's images, and return its counts."""
        self._keys.extend(int(file.checksum[:16], 16) for file in commit.images)
        self._sizes.extend(file.size for file in commit.images)
        return commit.counts

    def correct(self, total: Counts) -> Counts:
        """Return the sum of the units' counts, with an image that several units have counted once."""
        firsts = np.unique(self._keys, return_index=True)[1]
        return total.model_copy(update={"images": len(firsts), "image_bytes": int(np.array(self._sizes)[firsts].sum())})
