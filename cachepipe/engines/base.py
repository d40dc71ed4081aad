"""The interface of an inference engine. A request starts at once, and returns a function that waits for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from cachepipe.core.documents import Reply
from cachepipe.core.grammar import Constraint
from cachepipe.core.images import Spans
from cachepipe.core.prefixes import Ids
from cachepipe.errors import CachepipeError

TOKEN_SERVERS = frozenset({"vllm", "sglang"})  # the servers that take token ids, and not only messages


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
    constraint: Constraint | None = None
    logprobs: bool = False  # whether to ask vLLM for the log-probability of each sampled token

    def structured_outputs(self) -> dict[str, str]:
        """Return the constraint as vLLM takes it. Its own `choice` would allow any tokenisation of each choice."""
        if self.constraint is None:
            return {}
        return {"json": self.constraint.schema} if self.constraint.schema else {"grammar": self.constraint.lark}


class States(NamedTuple):
    """An engine's answer for one text. The `rows` [T - cached, H] are on the CPU."""

    rows: Tensor
    cached: int  # leading tokens that the engine says it took from its prefix cache


class Engine(Protocol):
    """An engine gives either states or replies, depending on how it was started."""

    name: str  # for messages
    cure_for_length: str  # what to do about a text that is longer than `max_length`
    block_size: int | None  # of its prefix cache, or None if `states` cannot read one. Known after the first answer.

    @property
    def max_length(self) -> int | None:
        """The most tokens in one text, if the engine says."""

    def states(
        self, texts: Sequence[Ids], salt: str | None = None, images: Sequence[Spans] = ()
    ) -> Callable[[], list[States]]:
        """Request the final states of each text. With a `salt`, the engine may skip prefixes that were sent with it.

        `images` may have those of each text.
        """

    def reply(self, prompt: Ids, sampling: Sampling, images: Spans = ()) -> Callable[[], Reply]:
        """Request a reply, including the token that ends it."""

    def close(self) -> None:
        """Cancel the requests in flight, and free any memory."""


def require_echo(engine: str, sent: Ids, echoed: Sequence[int] | None) -> None:
    """Refuse an answer that does not echo exactly the tokens that were sent."""
    if echoed is None or list(echoed) != sent.tolist():
        raise EngineError(
            f"{engine} was sent {len(sent)} tokens, and answered for {len(echoed or ())} that are not the same. "
            "Check that nothing cuts or changes a prompt on its way."
        )


def checked_reply(
    engine: str,
    reply: Sequence[int],
    logprobs: Sequence[float] | None,
    reason: object,
    sampling: Sampling,
    vocab_size: int,
) -> Reply:
    """Return a reply. Refuses one that a model of `vocab_size` tokens cannot have generated under `sampling`."""
    if reason not in ("stop", "length"):
        raise EngineError(f"{engine} gave up on a reply ({reason!s:.40}). Run again to resume.")
    if bad := [id_ for id_ in reply if type(id_) is not int or not 0 <= id_ < vocab_size]:
        problem = f"holds {bad[0]!r:.40}, which is not one of the model's {vocab_size} token ids"
    elif len(reply) > sampling.max_new_tokens:
        problem = f"has {len(reply)} tokens, where at most {sampling.max_new_tokens} were asked for"
    elif not set(sampling.eos_ids).isdisjoint(reply[:-1]):
        problem = "goes on after a stop token"
    elif logprobs is not None and (len(logprobs) != len(reply) or not all(-np.inf < x < 1e-3 for x in logprobs)):
        problem = "lacks a log-probability for each token, as with another logprobs_mode than the default"
    else:
        return Reply(np.array(reply, np.int64), None if logprobs is None else np.minimum(logprobs, 0, dtype=np.float32))
    raise EngineError(f"{engine} gave a reply that {problem}. Check its model, and that nothing changes a request.")
