"""The `[data]` table: where the rows are, and how they become documents."""

from pathlib import PurePath
from typing import Annotated

from pydantic import BeforeValidator, Field, JsonValue

from cachepipe.config.rendering import FieldNames, RenderSettings


class SourceSettings(FieldNames):
    """One file of rows. Field names given here take the place of those in `[data]`."""

    path: str = Field(min_length=1)
    """A JSON Lines file in UTF-8."""


def _as_sources(value: object) -> object:
    items = [value] if isinstance(value, str | PurePath) else value
    if not isinstance(items, list | tuple):
        return items
    return [{"path": str(item)} if isinstance(item, str | PurePath) else item for item in items]


class DataSettings(RenderSettings):
    """The rows that the teacher reads. Field names given here apply to every source that names none."""

    sources: Annotated[list[SourceSettings], BeforeValidator(_as_sources)] = Field(default=[])
    """The files to read, in order: each a path, or a table with `path` and its own field names."""

    max_rows: int | None = Field(default=None, ge=1)
    """Use only this many rows, counted from the start of the first source."""

    def field_names(self, source: SourceSettings) -> FieldNames:
        """The names that apply to one source: its own, completed by the defaults where they are of the same shape."""
        if source.named() and not (source.names_exchange and self.names_exchange):
            return FieldNames(**source.named())
        return FieldNames(**self.named() | source.named())

    def identity(self) -> dict[str, JsonValue]:
        """The settings that change the documents and differ from their defaults. A moved file is the same data."""
        identity: dict[str, JsonValue] = self.model_dump(mode="json", exclude={"sources"}, exclude_defaults=True)
        for index, source in enumerate(self.sources):
            identity |= {f"sources.{index}.{key}": name for key, name in source.named().items()}
        return identity
