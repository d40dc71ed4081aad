"""A document is one sequence of tokens: `Tokenized` before the teacher has scored it, and `Document` after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachepipe.core.grammar import Grammar
from cachepipe.core.images import SHOWN_AS, ImageSpan, Spans, inside_spans, keyed_ids
from cachepipe.core.targets import Targets

Split = Literal["train", "eval"]
CONSTRAINED = "constrained_reply"  # the `altered` count of the documents that have a grammar


class Reply(NamedTuple):
    """The tokens [N] that a model generated, and the log-probability [N] with which it sampled each, if known."""

    ids: NDArray[np.int64]
    logprobs: NDArray[np.float32] | None = None

    def first(self, tokens: int) -> "Reply":
        return Reply(self.ids[:tokens], None if self.logprobs is None else self.logprobs[:tokens])


class Policy(NamedTuple):
    """The student that sampled a document's loss tokens, and the log-probability [N] that it gave each of them."""

    student_id: str  # see `Lineage.student_id`
    logprobs: NDArray[np.float32]

    def first(self, tokens: int) -> "Policy":
        return Policy(self.student_id, self.logprobs[:tokens])


@dataclass(frozen=True)
class Tokenized:
    """A document without teacher outputs. `loss_mask[t]` is true if token t is a loss token, and false at t = 0."""

    input_ids: NDArray[np.int64]  # [T]
    loss_mask: NDArray[np.bool_]  # [T]
    split: Split
    source: str  # where it came from, such as "chats.jsonl:12"
    # The teacher's input, if the teacher gets extra context. It has the same loss tokens, in the same order.
    teacher_view: "Tokenized | None" = None
    grammar: Grammar | None = None  # that the loss tokens were sampled under. It shapes the targets, and is not stored.
    policy: Policy | None = None  # if a student sampled the loss tokens
    images: Spans = ()  # the teacher's view has the same images

    @classmethod
    def prompt(cls, input_ids: NDArray[np.int64], images: Spans = (), source: str = "a prompt") -> "Tokenized":
        """Return a document without loss tokens."""
        return cls(input_ids, np.zeros(len(input_ids), np.bool_), "eval", source, images=images)

    @property
    def for_teacher(self) -> "Tokenized":
        return self.teacher_view or self

    @property
    def keyed_ids(self) -> NDArray[np.int64]:
        """The ids by which prefixes are compared. Those of different images differ."""
        return keyed_ids(self.input_ids, self.images)

    @property
    def text_ids(self) -> NDArray[np.int64]:
        """The ids without the images' spans. A model can read these without any pixels."""
        return self.with_spans([self.input_ids[:0]] * len(self.images)).input_ids

    def collapsed(self) -> "Tokenized":
        """Return the document with one key in place of each image's span, which is the same for every model."""
        if not self.images:
            return self
        kept = ~inside_spans(len(self.input_ids), self.images)
        return Tokenized(self.keyed_ids[kept], self.loss_mask[kept], self.split, self.source)

    def shown(self, decode: Callable[[list[int]], Any]) -> str:
        """Return the text as people read it, with a marker in place of each image's span."""
        edges = [0, *(edge for span in self.images for edge in (span.start, span.stop)), len(self.input_ids)]
        texts = (self.input_ids[start:stop].tolist() for start, stop in zip(edges[::2], edges[1::2], strict=True))
        return SHOWN_AS.join(map(decode, texts))

    def with_spans(self, ids: Sequence[NDArray[np.int64]]) -> "Tokenized":
        """Return the document with these `ids` as the span of each image. Its other tokens stay."""
        input_ids, loss_mask, spans, end, shift = [], [], [], 0, 0
        for span, own in zip(self.images, ids, strict=True):
            input_ids += [self.input_ids[end : span.start], own]
            loss_mask += [self.loss_mask[end : span.start], np.zeros(len(own), np.bool_)]
            spans.append(ImageSpan(span.image, span.start + shift, span.start + shift + len(own)))
            end, shift = span.stop, spans[-1].stop - span.stop
        return replace(
            self,
            input_ids=np.concatenate([*input_ids, self.input_ids[end:]]),
            loss_mask=np.concatenate([*loss_mask, self.loss_mask[end:]]),
            images=tuple(spans),
        )

    def first(self, tokens: int) -> "Tokenized":
        """Return the first `tokens` tokens, or fewer if that would cut an image, without a view or a policy."""
        end = min([tokens, *(span.start for span in self.images if span.stop > tokens)])
        images = tuple(span for span in self.images if span.stop <= end)
        return Tokenized(self.input_ids[:end], self.loss_mask[:end], self.split, self.source, images=images)

    def cut(self, loss_tokens: int) -> "Tokenized":
        """Return the document truncated after its first `loss_tokens` loss tokens."""
        end = int(self.loss_mask.cumsum().searchsorted(loss_tokens)) + 1
        view = self.teacher_view and self.teacher_view.cut(loss_tokens)
        policy = self.policy and self.policy.first(loss_tokens)
        return replace(self.first(end), teacher_view=view, grammar=self.grammar, policy=policy)

    def followed_by(self, reply: NDArray[np.int64]) -> "Tokenized":
        """Return this prompt with `reply` appended. Only the tokens of the reply are loss tokens."""
        input_ids = np.concatenate([self.input_ids, reply])
        loss_mask, view = np.arange(len(input_ids)) >= len(self.input_ids), self.teacher_view
        return replace(self, input_ids=input_ids, loss_mask=loss_mask, teacher_view=view and view.followed_by(reply))


@dataclass(frozen=True)
class Rendered:
    """The documents made from a range of source rows, with counts of the rows that were dropped or altered."""

    documents: list[Tokenized]
    rows: int
    dropped: dict[str, int] = field(default_factory=dict)  # reason -> count
    altered: dict[str, int] = field(default_factory=dict)  # kept but changed, such as "cut" -> count
    source_rows: dict[str, int] = field(default_factory=dict)  # source name -> rows read from it
    unread: dict[str, int] = field(default_factory=dict)  # ignored field -> rows in which it has a value


@dataclass(frozen=True, eq=False)
class Document:
    """A document with its teacher outputs, as a cache stores it.

    `targets` has a row for each t where `loss_mask[t]` is true: the teacher's distribution after tokens 0 to t-1.
    """

    input_ids: Tensor  # [T] int64
    loss_mask: Tensor  # [T] bool
    split: Split
    source: str
    targets: Targets | None = field(repr=False)  # None in a cache of tokens only
    hidden: dict[str, Tensor] = field(default_factory=dict, repr=False)  # layer -> [T, H], unshifted
    teacher_view: Tokenized | None = field(default=None, repr=False)  # set if the teacher had extra context
    policy: Policy | None = field(default=None, repr=False)  # set if a student sampled the loss tokens
    images: Spans = field(default=(), repr=False)  # with the spans that the teacher's processor wrote

    @classmethod
    def of(cls, tokenized: Tokenized, targets: Targets | None, hidden: dict[str, Tensor] | None = None) -> "Document":
        """Join a tokenized document with its teacher outputs. The tokens are shared, not copied."""
        input_ids, loss_mask = torch.from_numpy(tokenized.input_ids), torch.from_numpy(tokenized.loss_mask)
        beside = tokenized.teacher_view, tokenized.policy, tokenized.images
        return cls(input_ids, loss_mask, tokenized.split, tokenized.source, targets, hidden or {}, *beside)

    def tokenized(self) -> Tokenized:
        """Return the document without its teacher outputs."""
        ids, mask = self.input_ids.numpy(), self.loss_mask.numpy()
        return Tokenized(ids, mask, self.split, self.source, self.teacher_view, None, self.policy, self.images)
