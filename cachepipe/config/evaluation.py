"""The options of `eval`, and the `[answers]` table."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from cachepipe.config.base import Count, OneOrMany, Options, Section
from cachepipe.config.models import MAX_DRAFT_DEPTH
from cachepipe.errors import InputError


class AnswerSettings(Section):
    """How a student's generated answers are judged, in `eval --generate` and in training."""

    data: OneOrMany = Field(default=[])
    """A file of prompts to answer, in place of the cache's held-out prompts."""
    held_out: bool = False
    """In training, judge the answers to the cache's held-out prompts. `data` or `best` also turns judging on."""
    best: Literal["accuracy", "agreement", "score"] | None = None
    """In training, choose `best/` by this figure, which is then measured at every evaluation."""
    prompts: Count | None = None
    """Answer only this many prompts, from the start: by default all in `eval`, and 256 in training."""
    max_new_tokens: Count | None = None
    """The maximum tokens in a reply: by default twice the teacher's longest reply, or 512 if that is unknown."""
    gold_field: str | None = None
    """The field or path that holds the right answer."""
    answer_pattern: str | None = None
    """A regular expression that extracts the answer from a longer reply."""
    scorer: str | None = None
    """Your own function that scores a reply, as `FILE:FUNCTION`."""

    @property
    def in_training(self) -> bool:
        return bool(self.data or self.held_out or self.best)

    def require_gold_source(self) -> None:
        if self.gold_field and not self.data:
            raise InputError(
                "A cache does not keep the gold field.", "Give `eval` the file with --data, or set answers.data."
            )

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return pattern

    @field_validator("scorer")
    @classmethod
    def _names_function(cls, scorer: str | None) -> str | None:
        if scorer is not None and not re.fullmatch(r".+:\w+", scorer):
            raise ValueError("write it as FILE:FUNCTION, such as checks.py:score")
        return scorer


class EvalOptions(Options):
    manifest: OneOrMany = Field(default=[])
    """The cache to evaluate on: a manifest file, a folder or a URL. By default the recipe's `train.manifests`."""
    student: OneOrMany = Field(default=[])
    """A model, adapter, quantised export or draft, as a Hub id or a folder: by default the recipe's untrained
    `student.model`. Further students are compared with the first."""
    depth: Annotated[Count, Field(le=MAX_DRAFT_DEPTH)] | None = None
    """For drafts, the most speculative tokens: by default as many as each draft was trained for."""
    teacher: str | None = None
    """Also run this teacher, and measure against its full distribution. With `--generate`, it answers too."""
    generate: bool = False
    """Have each student answer the prompts, and judge its answers."""
    split: Literal["eval", "train", "all"] = "eval"
    """The documents to evaluate on. With `--data`, it applies to the rows that have a `split` field."""
    max_tokens: Count | None = None
    """Stop after this many loss tokens."""
    by: Literal["source", "document"] | None = None
    """Also report the metrics per source or per document, worst first."""
    max_groups: Count | None = None
    """With `--by`, report only this many groups."""
    html: str | None = None
    """Write a self-contained HTML report to this file. It also shows the worst documents and answers."""

    def caches(self, eval_manifest: str | None, train_manifests: list[str]) -> list[str]:
        """Return the caches that `--manifest` names, or else the recipe's."""
        return self.manifest or ([eval_manifest] if eval_manifest else train_manifests)

    def models(self, first: str | None) -> list[str]:
        """Return the models to evaluate, given the recipe's `student.model`, which the first `--student` has set."""
        return [first or "", *self.student[1:]]

    def recipe_values(self) -> dict[str, object]:
        models = {"student.model": next(iter(self.student), None), "teacher.model": self.teacher}
        return {key: model for key, model in models.items() if model}
