"""What stage one asks of a teacher, and the simplest one, which stores tokens alone.

A new kind of teacher implements `Teacher` and `Scorer`, and is chosen in `job.choose_teacher`. If it can give the
states that enter its lm_head, `target_builder.py` turns them into every kind of target.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from cachepipe.cache.records import Identity, Origin, TargetsRecord
from cachepipe.config.teacher import CacheSettings
from cachepipe.documents import Document, Tokenized
from cachepipe.errors import CachepipeError
from cachepipe.models.placement import WeightPlacement
from cachepipe.models.vocabulary import id_range, vocabulary_fingerprint
from cachepipe.targets import LMHead


@dataclass(frozen=True)
class ScoredBatch:
    """Documents with their targets. Their tensors may still be on their way from a GPU, so read them by `collect`."""

    documents: list[Document]
    size: int  # the bytes that they hold
    finite: list[Tensor] = field(default_factory=list)  # for each document, [T]: where the teacher's output is finite
    copied: list[torch.cuda.Event] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(document.input_ids) for document in self.documents)

    def collect(self) -> list[Document]:
        """Wait for the copies, and return the documents. Refuses NaN and Inf."""
        for event in self.copied:
            event.synchronize()
        for document, finite in zip(self.documents, self.finite, strict=False):
            if not finite.all():
                raise CachepipeError(
                    f"The teacher gave NaN or Inf on {document.source}. Finished units are kept. Check that row and "
                    "the teacher's weights, or try another teacher.attention or teacher.dtype."
                )
        return self.documents


class Scorer(Protocol):
    """A teacher that is ready to run, in one worker."""

    def score(self, documents: Sequence[Tokenized]) -> Iterator[ScoredBatch]:
        """Give the documents their targets, in order, a batch at a time."""

    def assets(self) -> tuple[LMHead | None, Tensor | None]:
        """The lm_head and the input embeddings, each only if the cache keeps it."""


class Teacher(Protocol):
    """A teacher before any weights load. It is pickled for each worker."""

    def identity(self, tokenizer: Any, cache: CacheSettings, device: torch.device, sparse_codec: str) -> Identity:
        """What its cache will hold, as far as that does not depend on the data. Refuses what it cannot store."""

    def placement(self, devices: list[torch.device], *, planned: bool) -> WeightPlacement | None:
        """Where its weights would go on a worker's GPUs, which are not here if they are only `planned`."""

    def load(self, identity: Identity, devices: list[torch.device]) -> Scorer: ...


class TokensOnly:
    """Both a `Teacher` and its `Scorer`, for a cache without targets."""

    def identity(self, tokenizer: Any, cache: CacheSettings, device: torch.device, sparse_codec: str) -> Identity:
        return tokens_identity(tokenizer, cache.seed)

    def placement(self, devices: list[torch.device], *, planned: bool) -> None:
        return None

    def load(self, identity: Identity, devices: list[torch.device]) -> Scorer:
        return self

    def score(self, documents: Sequence[Tokenized]) -> Iterator[ScoredBatch]:
        size = sum(document.input_ids.nbytes + document.loss_mask.nbytes for document in documents)
        yield ScoredBatch([Document.of(document, None) for document in documents], size)

    def assets(self) -> tuple[None, None]:
        return None, None


def tokens_identity(tokenizer: Any, seed: int) -> Identity:
    """The identity of a cache without targets or data, to which a teacher adds its own fields."""
    vocabulary = tokenizer.get_vocab()
    return Identity(
        teacher=None,
        tokenizer=Origin(name=tokenizer.name_or_path, fingerprint=vocabulary_fingerprint(vocabulary)),
        template=None,
        sources=[],
        data={},
        seed=seed,
        targets=TargetsRecord(kind="none", vocab_size=id_range(vocabulary)),
    )
