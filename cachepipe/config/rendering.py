"""The half of the `[data]` table that says how a row becomes documents."""

from typing import Self

from pydantic import Field, model_validator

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


class RenderSettings(FieldNames):
    max_length: int = Field(default=2048, ge=2, le=2**20)
    """The most tokens in a document: longer text is split into windows, and a longer chat is cut."""

    eval_fraction: float = Field(default=0.01, ge=0, le=1)
    """The share of rows held out for evaluation, chosen by a hash of their content."""

    min_loss_tokens: int = Field(default=1, ge=1)
    """Drop and count documents with fewer tokens to learn than this."""

    @model_validator(mode="after")
    def _room_to_learn(self) -> Self:
        if self.min_loss_tokens >= self.max_length:
            raise ValueError("min_loss_tokens must be below max_length, or every document would be dropped")
        return self
