"""Make a source of a `datasets.Dataset`, by writing its rows to a JSON Lines file that any process can read.

The file is named by its content, and lies with the working copies. It is removed with them, once the work is done.
"""

import json
import os
import re
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from cachepipe.config.data import SourceSettings
from cachepipe.config.storage import StorageSettings
from cachepipe.data.reading.arrow_files import rows_of
from cachepipe.data.reading.raw_rows import BadRowError, RawRow
from cachepipe.data.reading.working_copy import writing_copy
from cachepipe.errors import InputError

DATASET_NAME = "dataset"
_COPY_NAME = re.compile(r"cachepipe-[0-9a-f]{32}\.dataset\.jsonl")  # `memo.remove_unused` clears out such names
_BATCH_ROWS = 256


def source_of_dataset(dataset: Any, storage: StorageSettings) -> SourceSettings:
    """Return a source with the rows that iterating over a `datasets.Dataset` gives, in that order.

    Its fingerprint depends only on those rows, and its documents come from "dataset:1", "dataset:2" and so on.
    """
    _require_rows(dataset)
    folder, content_hash = storage.index_folder, xxhash.xxh3_128()
    partial_path = folder / f"cachepipe-{secrets.token_hex(16)}.part"
    with writing_copy(folder, "storage.index_dir"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial_path, "wb", opener=partial(os.open, mode=0o600)) as file:
                for number, row in enumerate(_rows(dataset), 1):
                    if isinstance(row, BadRowError):
                        raise InputError(f"{DATASET_NAME}:{number}: {row}.")
                    line = json.dumps(row, ensure_ascii=False, default=_plain).encode(errors="backslashreplace") + b"\n"
                    content_hash.update(line)
                    file.write(line)
            name = xxhash.xxh3_128_hexdigest(content_hash.digest(), seed=os.getuid())  # users may share the folder
            path = partial_path.replace(folder / f"cachepipe-{name}.dataset.jsonl")
        finally:
            partial_path.unlink(missing_ok=True)
    return SourceSettings(path=str(path))


def is_dataset_copy(source: SourceSettings) -> bool:
    """Whether `source_of_dataset` made this source."""
    return bool(_COPY_NAME.fullmatch(Path(source.path).name))


def _require_rows(dataset: Any) -> None:
    import datasets

    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = ", ".join(map(str, dataset)) or "none"
        raise InputError(f"The data has splits ({splits}). Give one, as in dataset[{next(iter(dataset), 'train')!r}].")
    if isinstance(dataset, datasets.IterableDataset):
        raise InputError(
            "An IterableDataset may never end, or give other rows when a run resumes. Give the data set's name on the "
            "Hub, which is streamed, or datasets.Dataset.from_generator(lambda: iter(dataset))."
        )
    if not isinstance(dataset, datasets.Dataset):
        raise InputError(f"Data is a path or a datasets.Dataset, and not a {type(dataset).__name__}.")
    if not len(dataset):
        raise InputError("The Dataset has no rows. Check its filters.")


def _rows(dataset: Any) -> Iterator[RawRow]:
    """Yield the rows. A format's choice of columns counts, and so does a transform, but not its kind of array."""
    settings = dataset.format
    if settings["type"] == "custom":
        yield from dataset
        return
    tables = dataset.with_format("arrow", None if settings["output_all_columns"] else settings["columns"])
    yield from rows_of(batch for table in tables.iter(_BATCH_ROWS) for batch in table.to_batches())


def _plain(value: Any) -> object:
    """Convert what JSON lacks: an array to a list, and anything else to text."""
    if isinstance(value, bytes):  # such as an image, which is never read
        return f"{len(value)} bytes"
    return value.tolist() if hasattr(value, "tolist") else str(value)
