"""What the training loop needs from the model that it trains.

An `Objective` computes losses and metrics. Its `Exporter` saves the model, and its `Costs` estimate time and memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from cachepipe.core.documents import Tokenized
from cachepipe.core.prefixes import Ids
from cachepipe.models.comparing import TOLERANCES
from cachepipe.models.costs import Activations
from cachepipe.models.processor import Processor
from cachepipe.training.data.collate import ImageGrouping, MicroBatch, PrefixGrouping
from cachepipe.training.worst import WorstDocuments

TOKENS = "/tokens"  # the suffix of the key that holds the number of tokens in a sum


class Exporter(ABC):
    """Writes a trained model in the form that users load, and checks what it wrote."""

    is_half_precision = False  # whether the files hold the weights in half precision

    @abstractmethod
    def write(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the model into an empty folder. `weights` is its state dict, as lazy tensors."""

    @abstractmethod
    def check(self, folder: Path, input_ids: Tensor, expected: Tensor, tolerance: float) -> None:
        """Load the folder, and raise `BadExportError` unless its model gives the `expected` outputs."""


@dataclass(frozen=True)
class Footprint:
    """The bytes that a forward pass takes, besides the weights."""

    activations: Activations
    loss_fixed: int
    loss_per_token: int
    logits_per_token: int
    logits_rows: int  # the most tokens whose logits exist at once
    most_per_document: int | None = None  # if only this many of a document's tokens go through the blocks


class Costs(ABC):
    """The size of a model, and the time and memory that training it takes. The model may be on the meta device."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = sum(weight.numel() for weight in model.parameters())
        self.trainable_parameters = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)

    @abstractmethod
    def flops(self, batch: MicroBatch) -> float:
        """Count the floating-point operations of a forward and a backward pass, without gradient checkpointing."""

    @abstractmethod
    def footprint(self, *, sharded: bool, traced: bool) -> Footprint:
        """Estimate the memory of a forward pass: by a rule of thumb, or by a trace, which takes a few seconds."""


class Objective(nn.Module, ABC):
    """A model and its loss as one module. DDP and FSDP wrap this module, so they see every use of every weight.

    Losses and metrics are named sums over a micro-batch's loss tokens. The loop adds them up over micro-batches and
    ranks, so every call must return the same names. If a sum covers only some of the tokens, their number is returned
    too, under the sum's name followed by `TOKENS`.
    """

    hidden_layers: Sequence[Collection[str]]  # for each cache, the stored layers that training reads
    best_metric: str  # the metric of `eval_metrics` that chooses `best/`
    higher_is_better = False  # for that metric
    skip_first = 0  # how many positions at the start of each document are not learned
    approximate: Sequence[str] = ()  # the sums of `forward` that the targets only approximate
    reads_all_states = False  # whether the stored layers are the model's input, at every position and in evaluation too
    new_parameters: Collection[str] = ()  # the names of the weights that `optimizer.new_layer_lr_ratio` applies to
    generates_text = False  # whether `generate_replies` is implemented
    calibration_tokens = 0  # how many training tokens `calibrate` needs, if it is implemented
    step = 0  # the training step that is being computed, for an objective that samples
    processor: Processor | None = None  # the model's own, if it reads images
    shares_images = False  # whether documents with images share prefixes. `prepare` finds that out
    may_share_prefixes = False  # whether the settings allow it. `prepare` finds out whether the model does

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the matrix products. Checkpoints name their tensors after the attribute `model`."""
        super().__init__()
        self.model, self.device, self.dtype = model, device, dtype
        self.gather_dtype = None if dtype == torch.float32 else dtype  # FSDP casts the weights to it, unless it is None

    @abstractmethod
    def forward(self, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the summed loss, and the detached sums to report, which include `loss`."""

    @abstractmethod
    def eval_step(self, batch: MicroBatch, worst: WorstDocuments) -> dict[str, Tensor]:
        """Return the sums for `eval_metrics`. An objective with a loss per token also adds documents to `worst`."""

    @abstractmethod
    def eval_metrics(self, sums: dict[str, float], target_kinds: Collection[str]) -> dict[str, Any]:
        """Compute the metrics of a whole evaluation, whose documents had targets of these kinds."""

    @abstractmethod
    def plain_outputs(self, input_ids: Tensor) -> Tensor:
        """Run the model on one document without our kernels, and return its outputs on the CPU."""

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """Return the modules that are sharded, compiled and checkpointed one by one."""

    @abstractmethod
    def prepare(self) -> None:
        """Finish the set-up that needs the weights on their devices. It is called once."""

    @abstractmethod
    def exporter(self) -> Exporter: ...

    @abstractmethod
    def costs(self) -> Costs: ...

    def micro_batches(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """Group documents, by index, into micro-batches of at most `budget` tokens. A longer document goes alone."""
        groups: list[list[int]] = []
        size = budget
        for index, length in enumerate(lengths):
            if (size := size + length) > budget:
                groups.append([])
                size = length
            groups[-1].append(index)
        return groups

    def prefix_grouping(self, budget: int) -> PrefixGrouping | None:
        """Return `micro_batches` for the documents' tokens, if a micro-batch computes each shared prefix once."""
        return None

    def image_grouping(self, budget: int) -> ImageGrouping | None:
        """Return `micro_batches` for documents with images, if the model has a `processor`."""
        return None

    def calibrate(self, documents: Sequence[Tensor], budget: int) -> None:
        """Measure what the model needs to know of the data before step 1. All ranks pass the same documents."""
        raise NotImplementedError

    def fixed_state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint must keep although they do not train. They are never sharded."""
        return {}

    def set_dropout(self, *, active: bool) -> None:
        """Turn dropout on before a step's passes, and off after them."""

    def generate_replies(self, documents: Sequence[Tokenized], max_new_tokens: int) -> list[tuple[str, str]]:
        """Return a prompt from each document with the model's reply, for the run's report."""
        raise NotImplementedError

    def greedy_replies(self, prompts: Sequence[Tokenized], max_new_tokens: int, *, in_lockstep: bool) -> list[Ids]:
        """Return the token ids of the model's greedy replies, each with its end token if it has one."""
        raise NotImplementedError

    def review_step(self, metrics: Mapping[str, Any]) -> None:
        """Warn of anything that a finished step's metrics reveal."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def outputs(self, input_ids: Tensor) -> Tensor:
        """Return the outputs that an export must reproduce, at the precision of the weights. All ranks call this."""
        with self.autocast() if self._has_half_weights() else nullcontext(), torch.compiler.set_stance("force_eager"):
            return self.plain_outputs(input_ids)

    def export_tolerance(self) -> float:
        """Return how far an export's outputs may be from `outputs`."""
        if self._has_half_weights() or self.exporter().is_half_precision:
            return TOLERANCES["bf16"]
        return TOLERANCES["tf32" if self.device.type == "cuda" else "fp32"]

    def _has_half_weights(self) -> bool:
        """Return whether the forward pass sees weights in bf16: frozen ones, or those that FSDP gathers."""
        gathers_in_half = isinstance(self, FSDPModule) and self.gather_dtype is not None
        return gathers_in_half or any(weight.dtype == torch.bfloat16 for weight in self.model.parameters())
