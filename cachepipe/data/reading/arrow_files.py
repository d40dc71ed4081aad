"""Decode Parquet and Arrow files into raw rows."""

import json
from collections.abc import Iterable, Iterator
from itertools import product
from typing import IO, Any

import pyarrow as pa

from cachepipe.data.reading.raw_rows import BadRowError, NumberedRows, RawRow
from cachepipe.errors import first_line

_BATCH_ROWS = 256


def read_parquet(file: IO[bytes]) -> NumberedRows:
    """Yield the rows of a Parquet file, reading one row group at a time."""
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True)
    groups = (table.iter_batches(_BATCH_ROWS, [group], use_threads=False) for group in range(table.num_row_groups))
    return enumerate(rows_of(batch for group in groups for batch in group), 1)


def read_arrow(file: IO[bytes]) -> NumberedRows:
    """Yield the rows of an Arrow file in the stream format, which `datasets` writes, or the file format (Feather)."""
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    if not is_file:
        return enumerate(rows_of(pa.ipc.open_stream(file)), 1)
    reader = pa.ipc.open_file(file)
    return enumerate(rows_of(map(reader.get_batch, range(reader.num_record_batches))), 1)


def rows_of(batches: Iterable[Any]) -> Iterator[RawRow]:
    """Yield the rows of Arrow batches, converting at most _BATCH_ROWS at a time."""
    for batch in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            raise pa.ArrowInvalid("two columns have the same name")
        json_columns = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield from _convert_batch(batch.slice(start, _BATCH_ROWS), json_columns)


def _convert_batch(batch: Any, json_columns: list[Any]) -> list[RawRow]:
    """Convert a batch to dicts. If that fails, convert each row alone, so that only the broken rows are lost."""
    try:
        rows: list[Any] = batch.to_pylist(maps_as_pydicts="strict")
        for row, column in product(rows, json_columns):
            row[column.name] = _parse_json_values(row[column.name], column.type)
        return rows
    except (ValueError, KeyError, OverflowError, RecursionError) as error:
        if batch.num_rows == 1:
            return [BadRowError(f"a value cannot be read ({first_line(error)}). Correct or remove the row")]
        return [_convert_batch(batch.slice(index, 1), json_columns)[0] for index in range(batch.num_rows)]


def _parse_json_values(value: Any, arrow_type: Any) -> Any:
    """Parse the parts of a value that have Arrow's JSON type. It stores mixed types, such as a tool's arguments."""
    if value is None:
        return None
    if isinstance(arrow_type, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(arrow_type):
        return {field.name: _parse_json_values(value[field.name], field.type) for field in arrow_type}
    return [_parse_json_values(item, arrow_type.value_type) for item in value] if isinstance(value, list) else value
