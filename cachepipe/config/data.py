"""The `[data]` table: where the source rows are, and how they become documents."""

from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from cachepipe.config.base import Names, Section

Shape = Literal["tokens", "messages", "sharegpt", "exchange", "alpaca", "text"]


class FieldNames(Section):
    """Which fields of a row to read. With none named, each row's shape is recognised from its fields.

    A name may be a path into the row, such as `body.messages` or `turns[0].text`.
    """

    shape: Shape | None = None
    """The shape of every row, for rows whose fields fit more than one shape."""

    text_field: str | None = None
    """The field or path that holds plain text, if it is not `text`."""

    messages_field: str | None = None
    """The field or path that holds a list of chat messages, if it is not `messages`."""

    prompt_field: str | list[str] | None = None
    """The field or path that holds the prompt, if it is not `prompt`. Several fields are joined in order."""

    reply_field: str | None = None
    """The field or path that holds the reply, if it is not `completion` or Alpaca's `output`."""

    @field_validator("prompt_field")
    @classmethod
    def _one_name_is_no_list(cls, names: str | list[str] | None) -> str | list[str] | None:
        if names == []:
            raise ValueError("it is empty; name a field, or leave it out")
        return names[0] if isinstance(names, list) and len(names) == 1 else names

    @property
    def prompt_fields(self) -> list[str]:
        """The fields of the prompt. Commas separate them, though a row's own field with such a name comes first."""
        if isinstance(self.prompt_field, str):
            return [name.strip() for name in self.prompt_field.split(",") if name.strip()]
        return self.prompt_field or []

    @property
    def field_paths(self) -> list[str]:
        """The names of all fields that are named, with that of the text, the messages or the prompt first."""
        return list(filter(None, (self.text_field, self.messages_field, *self.prompt_fields, self.reply_field)))

    @property
    def names_exchange(self) -> bool:
        """Whether these settings describe an exchange: a row with one prompt and one reply."""
        return self.prompt_field is not None or self.reply_field is not None or self.shape == "exchange"

    @property
    def named_shape(self) -> Shape | None:
        """The shape that these settings state or imply, or None if it is to be recognised from each row."""
        if self.text_field is not None:
            return "text"
        if self.messages_field is not None:
            return "sharegpt" if self.shape == "sharegpt" else "messages"
        return "exchange" if self.names_exchange else self.shape

    def named(self) -> dict[str, Any]:
        """Return those of the shape and the field names that are set."""
        return {key: name for key in FieldNames.model_fields if (name := getattr(self, key)) is not None}

    @model_validator(mode="after")
    def _check_one_shape(self) -> Self:
        shapes = [self.text_field is not None, self.messages_field is not None, self.names_exchange]
        if sum(shapes) > 1 or self.shape not in (None, self.named_shape):
            keys = " and ".join(self.named())
            raise ValueError(f"{keys} name different shapes of row. Keep the settings of one shape")
        return self


class RenderSettings(FieldNames):
    """How rows are rendered and tokenised, which tokens are learned, and which documents are held out or dropped."""

    # The template's path is left out of a cache's identity, so that the file may move. Its text has a fingerprint.
    # Likewise, images count by their content, wherever they were found.
    NOT_IN_IDENTITY: ClassVar[frozenset[str]] = frozenset({"chat_template", "image_folders", "allow_image_urls"})

    chat_template: str | None = Field(default=None, min_length=1)
    """A Jinja file to use in place of the tokenizer's chat template. It runs in a sandbox."""

    template_kwargs: dict[str, JsonValue] = Field(default={})
    """Variables for the chat template, such as `{ enable_thinking = false }`."""

    learn: Literal["assistant", "last", "each", "everything"] = "assistant"
    """The turns that get a loss: all `assistant` turns, the `last`, `each` as its own document, or `everything`."""

    teacher_context_field: str | None = Field(default=None, min_length=1)
    """A field or path in each row, such as a worked solution, that the teacher sees and the student does not."""

    teacher_only_system: bool = False
    """Move each chat's own system message to the teacher, so that the student learns to answer without it."""

    max_length: int = Field(default=2048, ge=2, le=2**20)
    """The maximum tokens per document. Longer text is split into windows, and a longer chat is truncated."""

    when_too_long: Literal["cut", "drop"] = "cut"
    """Whether to `cut` or `drop` a chat or a row of token ids whose loss tokens do not fit in `max_length`."""

    append_eos: bool = False
    """End each plain text with the tokenizer's end token, so that the student learns to stop there."""

    eval_fraction: float = Field(default=0.01, ge=0, le=1)
    """The fraction held out: by default 0.01. For 5,000 rows or fewer it is 0.1, capped at about 50 prompts."""

    min_characters: int = Field(default=0, ge=0)
    """Drop and count rows whose text, or whose messages together, have fewer characters than this."""

    min_loss_tokens: int = Field(default=1, ge=1)
    """Drop and count documents with fewer tokens to learn than this."""

    ignore_fields: Names = Field(default=[])
    """Fields or paths to leave out without a warning, named as in that warning, such as `id` or `messages[].name`."""
    image_field: str | None = Field(default=None, min_length=1)
    """The field that holds a row's image or its list of images, if it is not `images`, `image` or `image_url`."""
    image_folders: Names = Field(default=[])
    """Folders in which rows may name images, besides their source's own. A relative path is also looked up in these."""
    allow_image_urls: bool = False
    """Fetch the images that rows give as URLs. Allow this only for data that you trust."""

    @property
    def ignored(self) -> tuple[str, ...]:
        """The names in `ignore_fields`, in lower case."""
        return tuple(name.lower() for name in self.ignore_fields)

    @property
    def has_teacher_context(self) -> bool:
        """Whether rows may hold something that only the teacher sees."""
        return bool(self.teacher_context_field or self.teacher_only_system)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_loss_tokens >= self.max_length:
            raise ValueError("min_loss_tokens must be below max_length, or every document would be dropped")
        return self


class SourceSettings(FieldNames):
    """One source of rows. Field names given here override those in `[data]`."""

    path: str = Field(min_length=1)
    """A file, folder, glob or URL, or a Hub data set as `owner/name`."""

    format: Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text"] | None = None
    """The files' format, if their names do not show it."""

    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    """What separates the cells of a CSV or TSV file, if its header does not show it."""

    quoting: bool | None = None
    """Whether quotes enclose cells in a CSV or TSV file. With `false` they are text, and each line is one row."""

    text_rows: Literal["line", "paragraph", "file"] = "line"
    """What makes one row of a text file: a `line`, a `paragraph` between blank lines, or the whole `file`."""

    config: str | None = Field(default=None, min_length=1)
    """The configuration of a Hub data set."""

    split: str | None = Field(default=None, min_length=1)
    """The split of a Hub data set or a `save_to_disk` folder, if it is not `train`."""

    revision: str | None = Field(default=None, min_length=1)
    """The branch, tag or commit of a Hub data set. A resumed run keeps the commit that it started with."""

    weight: float | None = Field(default=None, gt=0)
    """This source's share of a mixture's rows, relative to the others. Give one for every source, or for none."""


def _as_sources(value: object) -> object:
    """Accept a bare path for a source's table, and a single path for the list of sources."""
    items = [value] if isinstance(value, str | PurePath) else value
    if not isinstance(items, list | tuple):
        return items
    return [{"path": str(item)} if isinstance(item, str | PurePath) else item for item in items]


class DataSettings(RenderSettings):
    """The rows that the teacher reads. Field names given here apply to every source that names none."""

    sources: Annotated[list[SourceSettings], BeforeValidator(_as_sources)] = Field(default=[])
    """A file, folder, glob, URL or Hub data set. In a recipe, a source may also be a table with its own settings."""

    max_rows: int | None = Field(default=None, ge=1)
    """Use only this many rows, counted after mixing and shuffling and before any are dropped."""

    skip_bad_rows: bool = False
    """Skip broken rows and count them as `bad_row`, instead of stopping at the first."""

    shuffle: bool = False
    """Take the rows in a seeded random order. A Hub data set is shuffled within windows of 10,000 rows."""

    seed: int = Field(default=0, ge=0)
    """The seed of the shuffle and the mixture."""

    when_exhausted: Literal["stop", "continue", "repeat"] = "stop"
    """When a source of a mixture runs out: `stop`, `continue` with the others, or `repeat` it until all have."""

    @property
    def weighted(self) -> bool:
        """Whether the sources are mixed by weight, rather than read one after another."""
        return any(source.weight is not None for source in self.sources)

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
        if self.weighted and (len(self.sources) == 1 or any(source.weight is None for source in self.sources)):
            raise ValueError("a mixture needs two sources or more, each with a weight; add what is missing")
        if self.sources and not self.weighted:
            self.refuse_changed("when_exhausted", because="unless the sources have weights")
            if not self.shuffle:
                self.refuse_changed("seed", because="without shuffle or weights")
        return self

    def field_names(self, source: SourceSettings) -> FieldNames:
        """Return the field names to use for one source.

        A source that names no field takes those of `[data]`, and one that names any uses only its own. The exception is
        when both describe a prompt and a reply: then `[data]` fills in what the source leaves out.
        """
        if source.named() and not (source.names_exchange and self.names_exchange):
            return FieldNames(**source.named())
        return FieldNames(**self.named() | source.named())

    def identity(self) -> dict[str, JsonValue]:
        """Return the settings that affect the documents, to compare on resuming. Defaults are written out.

        Paths and revisions are left out: a file that has moved is still the same data. So are settings without a value.
        """
        excluded = {"sources", *self.NOT_IN_IDENTITY}
        if not self.teacher_only_system:  # as in the identities from before this setting
            excluded.add("teacher_only_system")
        identity: dict[str, JsonValue] = self.model_dump(mode="json", exclude=excluded, exclude_none=True)
        for index, source in enumerate(self.sources):
            own = source.model_dump(mode="json", exclude={"path", "revision"}, exclude_none=True)
            identity |= {f"sources.{index}.{key}": value for key, value in own.items()}
        return identity
