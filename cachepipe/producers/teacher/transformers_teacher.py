"""A teacher that runs in transformers, in the worker's own process."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device

from cachepipe.cache.assets import Padding
from cachepipe.cache.format.records import Identity
from cachepipe.cache.writing.builder import require_known_ids
from cachepipe.config.teacher import CacheSettings, TeacherSettings
from cachepipe.core.documents import Tokenized
from cachepipe.core.tensors import move
from cachepipe.errors import CachepipeError
from cachepipe.models.backbone import Backbone
from cachepipe.models.devices import DTYPE_NAMES, compute_dtype, is_out_of_memory
from cachepipe.models.hub_kernels import is_expandable
from cachepipe.models.image_backbone import ImageBackbone, probed_for_images
from cachepipe.models.loading import ModelSource
from cachepipe.models.placement import WeightPlacement, load_teacher_backbone, memory_limits, place_weights
from cachepipe.models.processor import Processed, Processor
from cachepipe.producers.teacher.base import ScoredBatch, TeacherAssets, Upcoming, model_identity
from cachepipe.producers.teacher.target_builder import build_targets, predicting_positions
from cachepipe.runtime.background import in_background

log = logging.getLogger(__name__)
_SORTED_BATCHES = 8  # a model that needs padding gets documents of similar length from this many batches


@dataclass(frozen=True)
class TransformersTeacher:
    """A `Teacher` that can store every kind of target, and the hidden states of any layer."""

    source: ModelSource
    settings: TeacherSettings

    def identity(self, tokenizer: Any, cache: CacheSettings, device: torch.device, sparse_codec: str) -> Identity:
        dtype = DTYPE_NAMES[compute_dtype(self.settings.dtype, device)]
        ran: dict[str, Any] = {"dtype": dtype, "engine": "transformers", "engine_version": version("transformers")}
        if self.settings.hub_kernels and is_expandable(self.source.config):  # those kernels round activations too
            ran["engine_changes"] = {"hub_kernels": True}
        return model_identity(self.source, tokenizer, cache, sparse_codec, **ran)

    def placement(self, devices: list[torch.device], *, planned: bool) -> WeightPlacement | None:
        if devices[0].type == "cpu":
            return None
        memory = memory_limits(self.settings, devices, planned=planned)
        return place_weights(self.source, compute_dtype(self.settings.dtype, devices[0]), memory)

    def load(
        self, identity: Identity, devices: list[torch.device], processor: Processor | None = None
    ) -> "TransformersScorer":
        if devices[0].type == "cuda":
            torch.cuda.set_device(devices[0])
        source = self.source.with_images(bool(processor))
        backbone = load_teacher_backbone(source, self.settings, devices, list(identity.hidden))
        return TransformersScorer(
            backbone, identity, self.settings.batch_tokens, probed_for_images(backbone, processor)
        )


class TransformersScorer:
    """A `Scorer` that packs documents into batches, runs the backbone, and hands its states to `build_targets`."""

    def __init__(
        self, backbone: Backbone, identity: Identity, batch_tokens: int | None, for_images: ImageBackbone | None = None
    ) -> None:
        self.backbone, self.identity, self._for_images = backbone, identity, for_images
        self._pixels: Processed = {}  # of the current window
        self._ahead: Future[Processed] | None = None  # those of the documents that probably come next
        self.batch_tokens = batch_tokens or default_batch_tokens(backbone.device)
        self._padded_lm_head = backbone.lm_head()
        self.lm_head = self._padded_lm_head.cut(identity.targets.vocab_size)
        self._lm_head_checked = False
        self._kept = backbone.prefix_cache(identity.hidden)

    def assets(self) -> TeacherAssets:
        if not self.identity.hidden:
            return TeacherAssets(self.lm_head if self.identity.states() else None)
        embeddings = self.backbone.model.get_input_embeddings()
        with align_module_device(embeddings, "cpu" if embeddings.weight.is_meta else None):
            size, weight = self.identity.targets.vocab_size, embeddings.weight.detach()
            padding = Padding(weight[size:], self._padded_lm_head.weight.detach()[size:])
            return TeacherAssets(self.lm_head, weight[:size], padding=padding)

    def forget_prefixes(self) -> None:
        """Drop the kept prefixes, so that not even the rounding of later targets depends on earlier documents."""
        self._kept = self.backbone.prefix_cache(self.identity.hidden)

    def close(self) -> None:
        """The model is freed with this object."""

    def score(self, documents: Sequence[Tokenized], upcoming: Upcoming = tuple) -> Iterator[ScoredBatch]:
        """Score the documents in order, a window at a time. After running out of memory, smaller batches are tried."""
        start = 0
        while start < len(documents):
            budget = self.batch_tokens * (_SORTED_BATCHES if self.backbone.layout == "padded" else 1)
            texts = (documents[index].for_teacher.keyed_ids for index in range(start, len(documents)))
            stop = start + self.backbone.leading_batch(texts, budget, self._kept)
            self._process_images(documents, start, stop, upcoming)
            if (scored := self._score_window(documents[start:stop])) is not None:
                yield scored
                start = stop

    def _process_images(self, documents: Sequence[Tokenized], start: int, stop: int, upcoming: Upcoming) -> None:
        """Get the pixels of a window's images, and start on those of as many further documents."""
        if self._for_images:
            process, count = self._for_images.processor.process, stop - start
            self._pixels = process(documents[start:stop], self._ahead.result() if self._ahead else {})
            self._ahead = in_background(process, documents[stop : stop + count] or upcoming()[:count], self._pixels)

    def _groups(self, documents: Sequence[Tokenized]) -> list[list[int]]:
        """Divide a window into batches, by index. Documents with images have batches of their own."""
        texts = [index for index, each in enumerate(documents) if not each.images]
        groups = [texts] if texts else []
        if self.backbone.layout == "padded":
            batches = self.backbone.batches(_lengths([documents[index] for index in texts]), self.batch_tokens)
            groups = [[texts[at] for at in batch] for batch in batches]
        if self._for_images and (shown := [index for index, each in enumerate(documents) if each.images]):
            batches = self._for_images.batches([documents[index].for_teacher for index in shown], self.batch_tokens)
            groups += [[shown[at] for at in batch] for batch in batches]
        return groups

    def _score_window(self, documents: Sequence[Tokenized]) -> ScoredBatch | None:
        """Score in the batches that suit the model, and restore the order. Returns None if memory ran out."""
        groups, parts, before = self._groups(documents), [], replace(self.backbone.counts)
        for group in groups:
            batch = [documents[index] for index in group]
            try:
                parts.append(self._score_batch(batch))
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink(batch)  # out here, the failed batch's tensors are free
            return None
        order = torch.tensor([index for group in groups for index in group]).argsort().tolist()
        scored = [document for part in parts for document in part.documents]
        finite = [flags for part in parts for flags in part.finite]
        copied = [event for part in parts for event in part.copied]
        return ScoredBatch(
            [scored[index] for index in order],
            sum(part.size for part in parts),
            [finite[index] for index in order],
            copied,
            teacher_tokens=sum(_lengths(documents)),
            computed_tokens=self.backbone.counts.computed - before.computed,
        )

    @torch.no_grad()
    def _score_batch(self, documents: Sequence[Tokenized]) -> ScoredBatch:
        record = self.identity.targets
        require_known_ids(documents, record.vocab_size)
        input_ids = [torch.from_numpy(document.for_teacher.input_ids) for document in documents]
        if record.kind == "exact" and not self._lm_head_checked:  # students will rebuild the logits from the states
            self.backbone.check_lm_head(input_ids[0][:16])
            self._lm_head_checked = True
        positions, layers = predicting_positions(documents), self.identity.hidden
        wanted = None if layers else positions
        if self._for_images and documents[0].images:
            shown = self._for_images.processor.with_pixels([each.for_teacher for each in documents], self._pixels)
            for document, own in zip(documents, shown, strict=True):
                if not np.array_equal(document.for_teacher.input_ids, own.input_ids):
                    raise CachepipeError(f"The tokens for an image of {document.source} depend on more than its size.")
            states = self._for_images.run(input_ids, [each.images for each in shown], layers, positions=wanted)
        else:
            states = self.backbone.run(input_ids, layers, positions=wanted, kept=self._kept)
        final = states["final"][move(positions, states["final"].device)] if layers else states["final"]
        return build_targets(documents, final, states, self.lm_head, self.identity)

    def _shrink(self, batch: Sequence[Tokenized]) -> None:
        """Free memory after `batch` ran out of it: drop the kept prefixes, and halve the batch size."""
        tokens = sum(_lengths(batch))
        if self._kept and self._kept.give_up_half() and len(batch) == 1:
            torch.cuda.empty_cache()
            return
        if len(batch) == 1:
            raise CachepipeError(
                f"Out of memory on {batch[0].source} alone ({tokens} tokens). Give the teacher more room with "
                "teacher.devices_per_worker and teacher.device_memory, or start a cache with a lower --max-length."
            )
        self.batch_tokens = max(1, min(tokens, self.batch_tokens) // 2)
        torch.cuda.empty_cache()
        log.warning("Out of memory on %d tokens; going on with batches of %d.", tokens, self.batch_tokens)


def default_batch_tokens(device: torch.device) -> int:
    return 16384 if device.type == "cuda" else 2048


def _lengths(documents: Sequence[Tokenized]) -> list[int]:
    return [len(document.for_teacher.input_ids) for document in documents]
