"""Draw the next tokens of several texts, each with its own random numbers and grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cachepipe.config.training import SampleSettings
from cachepipe.core.documents import Reply
from cachepipe.core.grammar import Cursor, Grammar, apply_masks_
from cachepipe.core.images import Spans
from cachepipe.core.prefixes import Ids
from cachepipe.core.tensors import seeded_uniforms
from cachepipe.errors import CachepipeError
from cachepipe.runtime.liveness import note_progress


@dataclass(eq=False)
class Text:
    """A prompt and its reply so far."""

    ids: Ids
    start: int  # of the reply
    end: int  # the length at which the text is finished
    seed: Sequence[int]
    grammar: Grammar | None
    images: Spans = ()
    logprobs: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))

    def room(self, max_length: float = np.inf) -> int:
        """Return how many more tokens the text may get before it is finished or has `max_length` tokens."""
        return max(0, int(min(self.end, max_length)) - len(self.ids))

    def uniforms(self, count: int) -> Tensor:
        """Return the random numbers for the next `count` tokens."""
        drawn = len(self.ids) - self.start
        return seeded_uniforms(self.seed, drawn + count)[drawn:]

    def cursor(self) -> Cursor | None:
        return self.grammar.cursor(self.ids[self.start :].tolist()) if self.grammar else None

    def extend(self, ids: ArrayLike, logprobs: ArrayLike, eos_ids: Sequence[int]) -> None:
        """Add tokens up to and including the first EOS, which finishes the text."""
        eos_positions = np.flatnonzero(np.isin(ids, eos_ids))
        new = slice(eos_positions[0] + 1 if len(eos_positions) else None)
        self.ids = np.append(self.ids, np.asarray(ids, np.int64)[new])
        self.logprobs = np.append(self.logprobs, np.asarray(logprobs, np.float32)[new])
        if len(eos_positions):
            self.end = len(self.ids)

    def reply(self) -> Reply:
        return Reply(self.ids[self.start :], self.logprobs)


@dataclass(frozen=True)
class Sampler:
    """Samples ids below `vocab_size` by inverting the CDF. A temperature of 0 selects the most likely token."""

    settings: SampleSettings
    vocab_size: int
    eos_ids: Sequence[int]
    model_name: str
    banned_ids: Sequence[int] = ()  # the tokens that may stand only in an image

    def draw(self, scores: Tensor, uniforms: Tensor, cursors: Sequence[Cursor | None]) -> tuple[Tensor, Tensor]:
        """Return a token [batch] for each row of `scores`, and its log-probability, without waiting for the device.

        Each row uses one of `uniforms` [batch]. A row with a cursor draws only a token that the cursor allows, and the
        caller must then advance the cursor. The log-probability is NaN if the row's logits are not finite.
        """
        note_progress()
        logits, temperature, top_p = scores[:, : self.vocab_size], self.settings.temperature, self.settings.top_p
        finite = logits.amax(1).isfinite()
        if self.banned_ids:
            logits = logits.clone()
            for id_ in self.banned_ids:
                logits[:, id_ : id_ + 1] = -torch.inf
        if any(cursors):
            logits = apply_masks_(logits.clone(), [cursor.mask() if cursor else None for cursor in cursors])
        if temperature:
            probs = (logits.double() / temperature).softmax(1)
            if top_p < 1:  # keep the smallest set of top tokens whose mass reaches top_p
                falling, ids = probs.sort(dim=1, descending=True, stable=True)
                probs = probs.scatter(1, ids, falling * (falling.cumsum(1) - falling < top_p))
            cdf = probs.cumsum(1)
            chosen = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)
            logprobs = (probs.gather(1, chosen.clamp_(max=logits.shape[1] - 1)) / cdf[:, -1:]).log().float()
        else:
            chosen = logits.argmax(1, keepdim=True)
            logprobs = torch.zeros_like(chosen, dtype=torch.float32)
        return chosen[:, 0], logprobs[:, 0].masked_fill(~finite, torch.nan)

    def require_finite(self, logprobs: ArrayLike) -> None:
        """Raise if any of the log-probabilities from `draw` came from logits that were not finite."""
        if np.isnan(logprobs).any():
            raise CachepipeError(f"{self.model_name} gave NaN or Inf while sampling. Check its weights.")
