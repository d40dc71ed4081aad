"""The options of `bench` and `runs`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cachepipe.config.base import Count, Numbers, OneOrMany, Options
from cachepipe.config.models import MAX_DRAFT_DEPTH
from cachepipe.core.divergences import DivergenceName

_AnswerFigure = Literal["answers.accuracy", "answers.agreement", "answers.score"]
RankingMetric = _AnswerFigure | DivergenceName | Literal["cross_entropy", "top1_agreement"]


class BenchOptions(Options):
    model: OneOrMany = Field(default=[])
    """A model to time, as a Hub id or a folder. Further models are compared with the first."""
    draft: OneOrMany = Field(default=[])
    """An EAGLE 3, DSpark or DFlash draft. The model is timed with and without it. Needs `--engine vllm`."""
    draft_tokens: Annotated[Count, Field(le=MAX_DRAFT_DEPTH)] | None = None
    """The number of tokens that a draft proposes at a time: by default, as many as it was trained for."""
    manifest: str | None = None
    """Take the prompts from this cache, in place of `--data`: a manifest file, a folder or a URL."""
    concurrency: Numbers = Field(default=[])
    """How many replies are generated at once: by default 1. A list such as `1,8` times each of them."""
    max_prompts: Annotated[Count, Field(ge=2)] | None = None
    """Time this many prompts: by default 16, or four times the highest concurrency if that is more."""
    max_new_tokens: Count = 128
    """The maximum tokens in a reply."""
    temperature: float = Field(default=0, ge=0)
    """The sampling temperature. 0 is greedy decoding."""
    repeats: Count = 3
    """How many times each model is loaded and timed. It takes at least 2 to tell a difference from noise."""

    @property
    def concurrencies(self) -> list[int]:
        return sorted(set(self.concurrency)) or [1]

    @property
    def prompts(self) -> int:
        return self.max_prompts or max(16, 4 * self.concurrencies[-1])

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.concurrencies[0] < 1:
            raise ValueError("--concurrency counts replies, so it must be 1 or more")
        if self.draft and len(self.model) > 1:
            raise ValueError("a draft belongs to one model, so give one --model with --draft")
        if not self.draft:
            self.refuse_changed("draft_tokens", because="without --draft")
        return self


class RunsOptions(Options):
    metric: RankingMetric | None = None
    """Rank students by this held-out metric. By default each run has the metric that chose its `best/`."""
    html: str | None = None
    """Write a self-contained HTML report to this file."""
