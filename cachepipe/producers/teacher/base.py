"""The interfaces of a teacher, and the simplest teacher, which stores only tokens.

A new kind of teacher implements `Teacher` and `Scorer`, and is chosen in `teachers.choose_teacher`. If the teacher can
give the states that enter its lm_head, `target_builder.py` turns them into every kind of target. `sample` chooses its
engine separately, in `sampling/repliers.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from cachepipe.cache.assets import Padding, write_assets
from cachepipe.cache.format.records import Identity, TeacherRecord
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.writing.plan import tokens_identity
from cachepipe.cache.writing.producer import Batch
from cachepipe.config.teacher import CacheSettings
from cachepipe.core.documents import Document, Tokenized
from cachepipe.core.targets import LMHead
from cachepipe.engines.drafting import teacher_build
from cachepipe.errors import CachepipeError, InputError
from cachepipe.models.cards import lineage_of
from cachepipe.models.introspection import layer_widths, lm_head_layer
from cachepipe.models.loading import ModelSource
from cachepipe.models.placement import WeightPlacement
from cachepipe.models.processor import Processor
from cachepipe.models.vocabulary import save_tokenizer

# Returns the documents that will probably be scored next, if they are ready, so that an engine can start them early.
Upcoming = Callable[[], Sequence[Tokenized]]


@dataclass(frozen=True)
class ScoredBatch(Batch):
    """Documents with their targets. The tensors may still be in transit from a GPU, so read them through `collect`."""

    documents: Sequence[Document] = ()
    finite: list[Tensor] = field(default_factory=list)  # for each document, [T]: where the teacher's output is finite
    copied: list[torch.cuda.Event] = field(default_factory=list)

    def collect(self) -> Sequence[Document]:
        """Wait for the copies, and return the documents. Refuses NaN and Inf."""
        for event in self.copied:
            event.synchronize()
        for document, finite in zip(self.documents, self.finite, strict=False):
            if not finite.numpy().all():
                raise CachepipeError(
                    f"The teacher gave NaN or Inf on {document.source}. Finished units are kept. Check that row and "
                    "the teacher's weights, or try another teacher.attention or teacher.dtype."
                )
        return self.documents


@dataclass(frozen=True)
class TeacherAssets:
    """The teacher's weights that a cache keeps, or the `parent` cache from which to copy them."""

    lm_head: LMHead | None = None
    embeddings: Tensor | None = None
    parent: Ledger | None = None
    padding: Padding | None = None


class Scorer(Protocol):
    """A teacher that is ready to run, in one worker."""

    def score(self, documents: Sequence[Tokenized], upcoming: Upcoming = tuple) -> Iterator[Batch]:
        """Yield the documents with their targets, in order. The teacher reads each document's `for_teacher`."""

    def assets(self) -> TeacherAssets:
        """Return the weights that the cache must keep for its states."""

    def close(self) -> None:
        """Stop any engine."""


class Teacher(Protocol):
    """A teacher before any weights load. It is pickled for each worker."""

    def identity(self, tokenizer: Any, cache: CacheSettings, device: torch.device, sparse_codec: str) -> Identity:
        """Return the cache's identity, without the data's fields. Refuses settings that this teacher cannot meet."""

    def placement(self, devices: list[torch.device], *, planned: bool) -> WeightPlacement | None:
        """Return where the weights would go on a worker's GPUs. `planned` GPUs need not exist on this machine."""

    def load(self, identity: Identity, devices: list[torch.device], processor: Processor | None = None) -> Scorer:
        """Load the weights or start the engine, on one worker's devices. Documents with images need a `processor`."""


class TokensOnly:
    """Both a `Teacher` and its `Scorer`, for a cache without targets."""

    def identity(self, tokenizer: Any, cache: CacheSettings, device: torch.device, sparse_codec: str) -> Identity:
        return tokens_identity(tokenizer, cache.seed)

    def placement(self, devices: list[torch.device], *, planned: bool) -> None:
        return None

    def load(self, identity: Identity, devices: list[torch.device], processor: Processor | None = None) -> Scorer:
        return self

    def score(self, documents: Sequence[Tokenized], upcoming: Upcoming = tuple) -> Iterator[ScoredBatch]:
        size = sum(document.input_ids.nbytes + document.loss_mask.nbytes for document in documents)
        yield ScoredBatch([Document.of(document, None) for document in documents], size)

    def assets(self) -> TeacherAssets:
        return TeacherAssets()

    def close(self) -> None:
        """There is nothing to stop."""


def model_identity(
    source: ModelSource, tokenizer: Any, cache: CacheSettings, sparse_codec: str, **ran: Any
) -> Identity:
    """Return the identity of a model's cache, without the data's fields. `ran` describes the dtype and the engine."""
    base = tokens_identity(tokenizer, cache.seed)
    lm_head = lm_head_layer(source.meta_model)
    widths = layer_widths(source.meta_model, cache.hidden, role="teacher")
    hidden = {layer: {"width": width, "codec": f"{cache.hidden_dtype}/1"} for layer, width in widths.items()}
    if not cache.exact and "exact_dtype" in cache.changed():
        raise InputError("cache.exact_dtype has no effect without --exact. Leave it out.")
    targets: dict[str, Any] = {"kind": cache.tail, "top_k": cache.top_k, "codec": sparse_codec}
    if cache.exact:
        targets = {"kind": "exact", "width": lm_head.in_features, "codec": f"{cache.exact_dtype}/1"}
    targets |= {"vocab_size": min(base.targets.vocab_size, lm_head.out_features), "temperature": cache.temperature}
    teacher = TeacherRecord(
        name=source.name,
        fingerprint=source.fingerprint,
        revision=source.revision,
        lineage=lineage_of(source),
        build=teacher_build(source),
        **ran,
    )
    return Identity.model_validate(dict(base) | {"teacher": teacher, "targets": targets, "hidden": hidden})


def score_all(scorer: Scorer, documents: Sequence[Tokenized]) -> list[Document]:
    """Run the teacher on a sample, and wait for the results. Documents that a scorer only copies are left out."""
    return [each for batch in scorer.score(documents) for each in batch.collect() if isinstance(each, Document)]


def store_assets(ledger: Ledger, tokenizer: Any, scorer: Scorer, **more: Any) -> None:
    """Store a cache's tokenizer and the teacher's weights that its states need. `more` goes to `write_assets`."""
    write_assets(ledger, partial(save_tokenizer, tokenizer), **vars(scorer.assets()), **more)
