"""The base class of all results, and the metrics that several of them hold."""

from operator import not_
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Thumbnails = Annotated[tuple[str, ...], Field(exclude_if=not_, repr=False)]  # small copies of images, as `data:` URLs


class Result(BaseModel):
    """A command's result. `result.tokens` and `result["tokens"]` are the same."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return self.model_dump(exclude_unset=True)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return getattr(self, key)

    def __contains__(self, key: str) -> bool:
        return key in self.model_fields_set


class Metrics(Result):
    """Means per loss token, in nats. A metric that the cache cannot give is None.

    `approximate` names the metrics that are only bounds. A draft has further metrics, such as `accepted_length`, and
    `greedy_acceptance_1` for each depth.
    """

    model_config = ConfigDict(extra="allow")

    forward_kl: float | None = None
    reverse_kl: float | None = None
    jsd: float | None = None
    tvd: float | None = None
    skew_kl: float | None = None
    top1_agreement: float | None = None
    cross_entropy: float | None = None
    perplexity: float | None = None
    teacher_cross_entropy: float | None = None
    teacher_perplexity: float | None = None
    accuracy: float | None = None
    loss_tokens: int | None = None
    approximate: list[str] = []
    retokenized: bool = False

    def value(self, name: str) -> float | None:
        """Return a metric by its name, or None if it was not measured."""
        value: float | None = getattr(self, name, None)
        return value
