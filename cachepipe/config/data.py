"""The `[data]` table: where the rows are, and how they become documents."""

from pathlib import PurePath
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from cachepipe.config.base import Section


class FieldNames(Section):
    """Which fields of a row to read. With none named, each row's shape is recognised from its fields."""

    text_field: str | None = None
    """The field that holds plain text, if it is not `text`."""

    messages_field: str | None = None
    """The field that holds a list of chat messages, if it is not `messages`."""

    prompt_field: str | None = None
    """The field that holds the user's side of one exchange, if it is not `prompt`."""

    reply_field: str | None = None
    """The field that holds the assistant's side of one exchange, if it is not `completion`."""

    @property
    def names_exchange(self) -> bool:
        return self.prompt_field is not None or self.reply_field is not None

    def named(self) -> dict[str, str]:
        """The field settings that are set."""
        return {key: name for key in FieldNames.model_fields if (name := getattr(self, key)) is not None}

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.text_field is not None) + (self.messages_field is not None) + self.names_exchange > 1:
            raise ValueError(
                f"{' and '.join(self.named())} name different shapes of row. "
                "Keep text_field, or messages_field, or prompt_field and reply_field"
            )
        return self


class SourceSettings(FieldNames):
    """One file of rows. Field names given here take the place of those in `[data]`."""

    path: str = Field(min_length=1)
    """A JSON Lines file in UTF-8."""


def _as_sources(value: object) -> object:
    items = [value] if isinstance(value, str | PurePath) else value
    if not isinstance(items, list | tuple):
        return items
    return [{"path": str(item)} if isinstance(item, str | PurePath) else item for item in items]


class DataSettings(FieldNames):
    """The rows that the teacher reads. Field names given here apply to every source that names none."""

    sources: Annotated[list[SourceSettings], BeforeValidator(_as_sources)] = Field(default=[])
    """The files to read, in order: each a path, or a table with `path` and its own field names."""

    max_length: int = Field(default=2048, ge=2, le=2**20)
    """The most tokens in a document: longer text is split into windows, and a longer chat is cut."""

    max_rows: int | None = Field(default=None, ge=1)
    """Use only this many rows, counted from the start of the first source."""

    eval_fraction: float = Field(default=0.01, ge=0, le=1)
    """The share of rows held out for evaluation, chosen by a hash of their content."""

    min_loss_tokens: int = Field(default=1, ge=1)
    """Drop and count documents with fewer tokens to learn than this."""

    @model_validator(mode="after")
    def _room_to_learn(self) -> Self:
        if self.min_loss_tokens >= self.max_length:
            raise ValueError("min_loss_tokens must be below max_length, or every document would be dropped")
        return self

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
