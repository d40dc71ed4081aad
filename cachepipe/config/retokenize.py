"""Settings of `retokenize`."""

from pydantic import Field, JsonValue

from cachepipe.config.derived import DerivedSettings, OneOrMany


class RetokenizeSettings(DerivedSettings):
    """How `retokenize` turns a cache into one for another tokenizer."""

    tokenizer: str | None = None
    """The student, or only its tokenizer: a Hub id or a folder."""
    data: OneOrMany = Field(default=[])
    """Where the cache's sources are now, in their order. They are read only for chats."""
    chat_template: str | None = Field(default=None, min_length=1)
    """A Jinja file to use in place of the student's chat template."""
    template_kwargs: dict[str, JsonValue] = Field(default={})
    """Variables for the student's template. It also gets those of the cache's that it reads."""
    max_length: int | None = Field(default=None, ge=2, le=2**20)
    """Cut longer documents to this many of the student's tokens. By default, to the student's positions."""
