"""Read the excerpts that `prune` works on, and measure a frozen model's loss on them.

Training's collator decodes whole documents for a single step. Pruning instead truncates documents to fit its token
budget, decodes them once, and then runs many different models on them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from cachepipe.cache.format.states import StoredTargets
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.reader import load_packed
from cachepipe.core.targets import Targets
from cachepipe.core.tensors import move
from cachepipe.errors import InputError
from cachepipe.losses.chunked import Term
from cachepipe.losses.fused import fused_loss
from cachepipe.models.backbone import Backbone
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.introspection import blocks
from cachepipe.models.loading import Model
from cachepipe.training.data.loader import capped
from cachepipe.training.data.sampler import Cursor, Example, Sampler, ZippedCaches
from cachepipe.training.parallel import checkpointed

_WINDOW_UNITS = 16  # the sample is drawn from this many units, and from more only if they are too small
_DOCUMENTS = 128  # long documents are truncated, so that about this many fit in the budget
_SHORTEST_CUT = 32  # loss tokens
_TRIAL_SHARE = 1 / 8


@dataclass(frozen=True)
class Excerpt:
    """The start of a document, with the targets of its N loss tokens, on the CPU. It ends with a loss token."""

    input_ids: Tensor  # [T]
    positions: Tensor  # [N]: of the states that predict the loss tokens
    targets: Targets | StoredTargets | None


@dataclass(frozen=True)
class TrainingSample:
    """Training documents in two sets, which are disjoint unless there is only one document."""

    trial: list[Excerpt]  # a few, on which blocks are left out one by one, and the refit is checked
    calibration: list[Excerpt]  # the rest, on which widths are scored and the refit is solved
    tokens: int


def count_tokens(excerpts: Sequence[Excerpt]) -> int:
    return sum(len(excerpt.input_ids) for excerpt in excerpts)


def training_sample(ledger: Ledger, budget: int, seed: int) -> TrainingSample:
    """Read the beginnings of shuffled training documents, with at most `budget` tokens in all."""
    counts = ledger.require_manifest().counts
    documents = max(1, min(_DOCUMENTS, counts.documents - counts.eval_documents))
    longest_cut = max(_SHORTEST_CUT, budget // documents)
    sampler = Sampler(ZippedCaches.of(ledger, by_ranges=True), Cursor(), seed=seed, window_units=_WINDOW_UNITS)
    excerpts: list[Excerpt] = []
    room = budget
    while room > 0:
        example = next(sampler)
        if sampler.cursor.epoch:
            break
        excerpt = _read(example, loss_tokens=longest_cut, tokens=room)
        room -= len(excerpt.input_ids) if excerpt else example.tokens  # so that the search ends
        excerpts += [excerpt] if excerpt else []
    if not excerpts:
        raise InputError(f"The first {budget:,} tokens of a training document hold no loss token. Raise --tokens.")
    trial, total = 1, count_tokens(excerpts)
    while count_tokens(excerpts[: trial + 1]) <= _TRIAL_SHARE * total:
        trial += 1
    return TrainingSample(excerpts[:trial], excerpts[trial:] or excerpts, total)


def held_out_documents(ledger: Ledger, loss_tokens: int) -> list[Excerpt]:
    """Read the whole documents on which `eval --max-tokens` would measure."""
    if not loss_tokens:
        return []
    examples: Iterator[Example] = ZippedCaches.of(ledger, by_ranges=True).in_production_order(held_out=True)
    excerpts = (_read(each, loss_tokens=each.tokens, tokens=each.tokens) for each in capped(examples, loss_tokens))
    return [excerpt for excerpt in excerpts if excerpt]


def _read(example: Example, *, loss_tokens: int, tokens: int) -> Excerpt | None:
    """Read a document, truncated at either limit. Returns None if no loss token is left."""
    packed = load_packed(example.entries, ())
    learned = packed.loss_mask[:tokens].nonzero()[:loss_tokens, 0]
    if not len(learned):
        return None
    targets = None if packed.targets is None else packed.targets[torch.arange(len(learned))]
    return Excerpt(packed.input_ids[: int(learned[-1]) + 1], learned - 1, targets)


@dataclass(frozen=True)
class RunOptions:
    """Where and how every model of one `prune` runs."""

    device: torch.device
    dtype: torch.dtype  # of the matrix products
    layout: str = "auto"
    batch_tokens: int = 1024
    gradient_checkpointing: bool = False
    share_prefixes: bool = True
    advance: Callable[[int], object] = lambda tokens: None  # called with each batch's token count, for progress


class Runner:
    """A model that is ready to run on documents. None of its weights gets a gradient."""

    def __init__(self, model: Model, options: RunOptions) -> None:
        self.model, self.options = model.to(options.device).requires_grad_(False), options
        self.backbone = Backbone(self.model, options.device, options.layout, share_prefixes=options.share_prefixes)
        with self.autocast(), explain_model_errors(model.name_or_path, "run with these settings"):
            self.backbone.probe()

    def autocast(self) -> torch.autocast:
        dtype = self.options.dtype
        return torch.autocast(self.options.device.type, dtype, enabled=dtype != torch.float32)

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Use gradient checkpointing within this block, if the options ask for it."""
        with ExitStack() as stack:
            for block in blocks(self.model) if self.options.gradient_checkpointing else ():
                block.forward = partial(checkpointed, block.forward)
                stack.callback(delattr, block, "forward")
            yield

    def batches(self, excerpts: Sequence[Excerpt]) -> Iterator[list[Excerpt]]:
        """Group the excerpts into micro-batches, and count each as progress once it is done."""
        documents, loss_tokens = (
            [each.input_ids.numpy() for each in excerpts],
            [len(each.positions) for each in excerpts],
        )
        for indices in self.backbone.prefix_batches(documents, loss_tokens, self.options.batch_tokens):
            batch = [excerpts[index] for index in indices]
            yield batch
            self.options.advance(count_tokens(batch))

    def final_states(self, batch: Sequence[Excerpt]) -> Tensor:
        """Return the lm_head's input [N, H] for a batch's loss tokens."""
        starts = accumulate((len(each.input_ids) for each in batch[:-1]), initial=0)
        positions = torch.cat([start + each.positions for start, each in zip(starts, batch, strict=True)])
        return self.backbone.run([each.input_ids for each in batch], positions=positions)["final"]

    def targets(self, batch: Sequence[Excerpt]) -> Targets | Tensor:
        """Return a batch's targets on the device or, where the cache holds tokens only, its loss tokens [N]."""
        device = self.options.device
        if stored := [each.targets.to(device) for each in batch if each.targets is not None]:
            return Targets.cat(stored)
        return move(torch.cat([each.input_ids[each.positions + 1] for each in batch]), device)

    def summed_loss(self, batch: Sequence[Excerpt]) -> Tensor:
        """Return the sum, over a batch's loss tokens, of what `mean_loss` averages."""
        with self.autocast():
            return fused_loss(self.final_states(batch), self.backbone.lm_head(), [Term(self.targets(batch))])[0]

    @torch.no_grad()
    def mean_loss(self, excerpts: Sequence[Excerpt]) -> float:
        """Return the forward KL per token or, where the cache holds tokens only, the cross-entropy."""
        total = torch.zeros((), dtype=torch.float64, device=self.options.device)
        for batch in self.batches(excerpts):
            total += self.summed_loss(batch)
        return total.item() / sum(len(each.positions) for each in excerpts)
