"""The teacher of `eval --teacher`, which runs once for all the students."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from cachepipe.cache.ledger import Ledger
from cachepipe.config.recipe import Recipe
from cachepipe.core.documents import Tokenized
from cachepipe.core.prefixes import PrefixTree, TokenCounts
from cachepipe.core.targets import ExactTargets, LMHead
from cachepipe.data import read_teacher_context
from cachepipe.errors import InputError
from cachepipe.models.backbone import Backbone
from cachepipe.models.devices import available_devices, is_out_of_memory
from cachepipe.models.image_backbone import ImageBackbone, probed_for_images
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.models.placement import load_teacher_backbone
from cachepipe.runtime.logs import size_text
from cachepipe.student.tokenizer import checked_processor, checked_tokenizer
from cachepipe.training.data.collate import MicroBatch, TeacherOutputs

log = logging.getLogger(__name__)


class LiveTeacher:
    """Replaces a micro-batch's cached targets with the teacher's full distribution.

    With a `file`, each document's final hidden states are stored there, and are read back for the next student.
    """

    def __init__(
        self,
        backbone: Backbone,
        lm_head: LMHead,
        temperature: float,
        file: IO[bytes] | None,
        for_images: ImageBackbone | None = None,
    ) -> None:
        self._for_images = for_images
        self._backbone, self._lm_head, self._temperature, self._file = backbone, lm_head, temperature, file
        self._offsets: dict[int, int] = {}  # in the file, by the document's number
        self._dtype = lm_head.weight.dtype  # of the stored states
        self._kept = backbone.prefix_cache()

    @property
    def counts(self) -> TokenCounts:
        return self._backbone.counts

    def rescore(self, batch: MicroBatch, budget: int) -> MicroBatch:
        """Return the batch with the teacher's targets. The teacher runs on up to `budget` tokens at a time."""
        (group,) = batch.groups
        counts = batch.documents_of(group).bincount(minlength=len(batch.input_ids)).tolist()
        if self._file and all(number in self._offsets for number in batch.numbers):
            states = torch.cat([self._read(self._file, *each) for each in zip(batch.numbers, counts, strict=True)])
        else:
            states = self._run(batch, counts, budget)
            if self._file:
                self._write(self._file, batch.numbers, states.cpu().split(counts))
        targets = ExactTargets(states, self._lm_head, self._temperature, len(self._lm_head.weight))
        return replace(batch, groups=[replace(group, teachers=[TeacherOutputs(0, targets, {})])])

    @torch.no_grad()
    def _run(self, batch: MicroBatch, counts: list[int], budget: int) -> Tensor:
        """Return the states [N, H] that predict the loss tokens. `counts` has each document's number of them."""
        views, images = batch.teacher_views or [None] * len(counts), batch.images or [()] * len(counts)
        texts, start = [], 0  # what the teacher reads, with a mask that is true for the batch's loss tokens
        for index, in_batch in enumerate(batch.groups[0].positions.split(counts)):
            ids, learned = batch.input_ids[index].numpy(), (in_batch - start + 1).numpy()
            text, start = views[index] or Tokenized.prompt(ids, images[index], batch.sources[index]), start + len(ids)
            if views[index]:  # it has the same loss tokens at other positions, and only leading ones are skipped
                learned = np.flatnonzero(text.loss_mask)[text.loss_mask.sum() - len(learned) :]
            texts.append(replace(text, loss_mask=np.isin(np.arange(len(text.input_ids)), learned)))
        for_images = self._for_images if batch.images else None
        texts = for_images.processor.with_pixels(texts) if for_images else texts
        input_ids, states = [torch.from_numpy(text.input_ids) for text in texts], dict[int, Tensor]()
        for group in for_images.batches(texts, budget) if for_images else self._batches(input_ids, budget):
            positions = torch.from_numpy(np.concatenate([texts[index].loss_mask for index in group]).nonzero()[0] - 1)
            own, spans = [input_ids[index] for index in group], [texts[index].images for index in group]
            if for_images:
                final = for_images.run(own, spans, positions=positions)["final"]
            else:
                final = self._final_states(own, positions)
            states |= dict(zip(group, final.split([counts[index] for index in group]), strict=True))
        return torch.cat([states[index] for index in range(len(texts))])

    def _final_states(self, texts: list[Tensor], positions: Tensor) -> Tensor:
        """Run the teacher. If memory runs out, kept prefixes make room."""
        while True:
            try:
                return self._backbone.run(texts, positions=positions, kept=self._kept)["final"]
            except Exception as error:
                if not (is_out_of_memory(error) and self._kept and self._kept.give_up_half()):
                    raise

    def _batches(self, texts: list[Tensor], budget: int) -> Iterator[list[int]]:
        """Group the texts for the teacher. Each group is formed after the one before has run and kept its prefixes."""
        if not self._kept:
            yield from self._backbone.batches([len(ids) for ids in texts], budget)
            return
        order = PrefixTree.of([ids.numpy() for ids in texts]).order
        while order:
            count = self._backbone.leading_batch((texts[index].numpy() for index in order), budget, self._kept)
            yield order[:count]
            order = order[count:]

    def _write(self, file: IO[bytes], numbers: list[int], documents: tuple[Tensor, ...]) -> None:
        for number, states in zip(numbers, documents, strict=True):
            self._offsets[number], self._dtype = file.seek(0, 2), states.dtype
            file.write(states.flatten().view(torch.uint8).numpy().tobytes())

    def _read(self, file: IO[bytes], number: int, rows: int) -> Tensor:
        states = torch.empty(rows, self._lm_head.weight.shape[1], dtype=self._dtype)
        file.seek(self._offsets[number])
        file.readinto(states.flatten().view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return states


def cache_teacher(recipe: Recipe, ledger: Ledger) -> ModelSource:
    """Return the recipe's teacher, after checking that it can read what the cache's teacher read.

    By default the cache's own teacher sees images as it did for the cache.
    """
    ledger.refuse_constrained("--teacher", "Leave out --teacher.")
    if ledger.plan.identity.context_dropped:
        raise InputError(
            f"{ledger.store.location} was made with --drop-context, so the teacher cannot read what it read for the "
            "targets. Leave out --teacher, or evaluate on the cache that still has the context."
        )
    settings, record = recipe.teacher, ledger.plan.identity.processor
    source, own = teacher_source(settings, recipe.storage), ledger.plan.identity.teacher
    if record and own and own.fingerprint == source.fingerprint and "processor_kwargs" not in settings.model_fields_set:
        source = replace(source, settings=source.settings.model_copy(update={"processor_kwargs": record.changes}))
    checked_tokenizer(source := source.with_images(bool(record)), [ledger])
    return source


@contextmanager
def open_live_teacher(recipe: Recipe, ledger: Ledger, temperature: float, *, kept_tokens: int) -> Iterator[LiveTeacher]:
    """Load the recipe's teacher. It keeps the states of `kept_tokens` tokens in a temporary file, if they fit."""
    settings, identity, source = recipe.teacher, ledger.plan.identity, cache_teacher(recipe, ledger)
    if identity.teacher and identity.teacher.fingerprint != source.fingerprint:
        log.warning("%s is not the teacher that wrote this cache, %s.", source.name, identity.teacher.name)
    if any(identity.data.get(key) != own for key, own in read_teacher_context(recipe, identity.data).record().items()):
        given = "teacher.examples" if settings.examples else "teacher.system_prompt"
        log.warning("%s has no effect on a cache's documents: the teacher reads what the cache holds.", given)
    devices = available_devices(settings.devices, role="teacher")[: settings.devices_per_worker]
    backbone = load_teacher_backbone(source, settings, devices)
    for_images = probed_for_images(backbone, checked_processor(source, source.tokenizer(), [ledger]))
    lm_head = backbone.lm_head().cut(identity.targets.vocab_size)
    folder = Path(recipe.storage.local_dir).expanduser()
    if size := kept_tokens * lm_head.weight[0].nbytes:
        folder.mkdir(parents=True, exist_ok=True)
        if size <= shutil.disk_usage(folder).free / 2:
            with tempfile.TemporaryFile(dir=folder) as file:  # it has no name, so a kill leaves nothing behind
                yield LiveTeacher(backbone, lm_head, temperature, file, for_images)
            return
        log.warning(
            "The teacher runs again for each student, since %s has too little room for %s of its states. Set "
            "storage.local_dir, or lower --max-tokens.",
            *(folder, size_text(size)),
        )
    yield LiveTeacher(backbone, lm_head, temperature, None, for_images)
