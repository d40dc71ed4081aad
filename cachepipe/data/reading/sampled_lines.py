"""The fields that `sample` carries from a source row to its lines, and how a reader passes over them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cachepipe.data.reading.fields import RowState
from cachepipe.data.reading.raw_rows import decode_json
from cachepipe.data.reading.row_images import row_fields
from cachepipe.data.reading.token_ids import CARRIED, SAMPLED_FIELDS, TEACHER_SYSTEM, read_split
from cachepipe.data.rows import Chat, Content

OWN_FIELDS = ("input_ids", "loss_mask", "split", *SAMPLED_FIELDS)  # all that `sample` may write


def carried_names(raw_row: Mapping[str, Any]) -> list[Any] | None:
    """Return the names of the fields that a line from `sample` only carries, or None if the row has no such list."""
    names = decode_json(raw_row[CARRIED]) if CARRIED in raw_row and "origin" in raw_row else None
    return names if isinstance(names, list) else None


def with_own_split(content: Content, line: Mapping[str, Any], state: RowState) -> Content:
    """Read what `sample` writes beside a plain chat."""
    state.used.update(["origin", "finish_reason", "split", CARRIED, TEACHER_SYSTEM])
    return replace(content, split=read_split(line)) if isinstance(content, Chat) else content


def fields_to_carry(
    raw_row: Mapping[str, Any], carried: Collection[Any], state: RowState
) -> tuple[tuple[str, Any], ...]:
    """Return a row's fields, except for those that `sample` writes anew and the lists, objects and images read."""

    def is_carried(name: str, value: object) -> bool:
        if name in carried or name.lower() not in state.used:
            return True
        is_image = bool(state.images) and name.lower() in row_fields(state)
        return name.lower() not in OWN_FIELDS and not isinstance(value, list | dict) and not is_image

    return tuple((name, value) for name, value in raw_row.items() if is_carried(name, value))
