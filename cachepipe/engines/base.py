"""What an inference engine offers. Each request starts at once, and returns a function that waits for its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from cachepipe.errors import CachepipeError
from cachepipe.models.generation import Ids


class EngineError(CachepipeError):
    """An engine refused a request, or its answer cannot be right."""


@dataclass(frozen=True)
class Sampling:
    """How one reply is drawn. No other rule applies, whatever defaults the model ships with."""

    temperature: float
    top_p: float
    max_new_tokens: int
    eos_ids: Sequence[int]
    seed: int


class Engine(Protocol):
    """An engine gives either states or replies, depending on how it was started."""

    name: str  # for messages

    @property
    def max_length(self) -> int | None:
        """The most tokens in one text, if the engine says."""

    def states(self, texts: Sequence[Ids]) -> Callable[[], list[Tensor]]:
        """The final states [T, H] of each text, on the CPU."""

    def reply(self, prompt: Ids, sampling: Sampling) -> Callable[[], Ids]:
        """The ids of a reply, with the token that ends it."""

    def close(self) -> None:
        """Drop what is in flight, and give back any memory."""


def require_echo(engine: str, sent: Ids, echoed: Sequence[int] | None) -> None:
    """Refuse an answer that is not about the very tokens that were sent."""
    if echoed is None or list(echoed) != sent.tolist():
        raise EngineError(
            f"{engine} was sent {len(sent)} tokens, and answered for {len(echoed or ())} that are not the same. "
            "Check that nothing cuts or changes a prompt on its way."
        )
