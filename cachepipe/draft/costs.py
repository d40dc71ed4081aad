"""Estimate the time and the memory that training a draft takes."""

import torch

from cachepipe.config.models import DraftSettings
from cachepipe.core.tensors import block_rows, chunk_rows
from cachepipe.draft.model import DraftModel
from cachepipe.models.costs import Activations, Saved
from cachepipe.training.data.collate import MicroBatch
from cachepipe.training.objective import Costs, Footprint


class DraftCosts(Costs):
    def __init__(
        self, model: DraftModel, settings: DraftSettings, device: torch.device, dtype: torch.dtype, exact_width: int
    ) -> None:
        super().__init__(model)
        self.parameters = model.embeddings.numel() + sum(each.numel() for each in model.state_dict().values())
        self._model, self._depth, self._anchors = model, model.architecture.depth, settings.anchors
        self._device, self._dtype, self._exact_width = device, dtype, exact_width
        self._head_width, self._trained_width = model.head_widths()

    def flops(self, batch: MicroBatch) -> float:
        """Count FLOPs in the same way as `FlopCounter`. A prompt's positions need only their keys and values."""
        lengths = [len(ids) for ids in batch.input_ids]
        learned = torch.cat([batch.documents_of(group) for group in batch.groups]).bincount(minlength=len(lengths))
        drafting = learned.clamp(max=self._anchors or max(lengths)).tolist()
        of_head = self._model.architecture.draft_vocab_size * (4 * self._head_width + 2 * self._trained_width)
        return 6 * self._model.products(lengths, drafting, self._depth) + of_head * self._depth * sum(drafting)

    def footprint(self, *, sharded: bool, traced: bool) -> Footprint:
        """Add up what autograd saves if every position drafts, up to a document's most anchors."""
        shape, size = self._model.architecture, self._dtype.itemsize
        width, vocab_size = shape.hidden_size, shape.draft_vocab_size
        saved, block_input = self._model.saved_bytes(self._dtype, self._depth)
        weights = sum(weight.numel() for weight in self._model.parameters())
        copies = weights * size * (self._dtype != torch.float32 and not sharded)
        blocks = block_rows(vocab_size, self._device) * (8 if self._exact_width else 1)
        fixed = 4 * vocab_size * (self._trained_width + blocks)
        if 0 < self._trained_width < self._head_width:  # its frozen and its trained part are copied side by side
            fixed += size * vocab_size * self._head_width
        if self._exact_width:
            fixed += size * self._exact_width * (shape.vocab_size + vocab_size)
            fixed += size * shape.vocab_size * chunk_rows(shape.vocab_size, self._dtype, self._device)
        of_states = width * len(shape.layers) * (8 + size) + size * self._exact_width
        return Footprint(
            Activations([Saved(copies / len(saved), each) for each in saved], block_input, traced=False),
            loss_fixed=fixed,
            loss_per_token=of_states + 3 * size * self._depth * self._head_width,
            logits_per_token=vocab_size * size,
            logits_rows=chunk_rows(vocab_size, self._dtype, self._device),
            most_per_document=self._anchors,
        )
