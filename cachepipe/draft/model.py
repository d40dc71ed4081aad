"""What the shared loss, metrics and checks need from a method's model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from cachepipe.core.tensors import move, seeded_uniforms
from cachepipe.draft.architecture import Architecture
from cachepipe.draft.layers import Rope
from cachepipe.kernels.blocks import BlockOps, LigerOps
from cachepipe.losses.draft import DraftHead


@dataclass(frozen=True)
class Rows:
    """The T rows of some packed documents, and the A of them that draft. The others only supply keys and values.

    Row t has the teacher's states up to token t, and the token t + 1 that the teacher then chose. Its step j predicts
    token t + 2 + j. A block draft calls token t + 1 the *anchor*.
    """

    lengths: list[int]
    positions: Tensor  # [T]: within the document
    drafting: Tensor  # [A]: in rising order, and never a document's last
    drafting_on_host: Tensor

    @classmethod
    def of(cls, lengths: list[int], drafting: Tensor, device: torch.device) -> Self:
        positions = torch.cat([torch.arange(length) for length in lengths])
        return cls(lengths, move(positions, device), move(drafting, device), drafting)


class DraftModel(nn.Module, ABC):
    """`embeddings` [V, H] are the teacher's, and stay frozen. `token_ids` are its ids of the lm_head's rows.

    The attributes have the names that the weights have in an export. The residual stream is fp32 until `fuse` is
    called, and then has the dtype of the products.
    """

    architecture_type: ClassVar[type[Architecture]]
    step_decay: ClassVar[float]  # step j weighs this to the power of j, since it matters only if those before were kept

    embeddings: Tensor
    token_ids: Tensor
    layers: nn.ModuleList

    def __init__(self, architecture: Architecture, embeddings: Tensor, token_ids: Tensor) -> None:
        super().__init__()
        self.architecture, self.ops, self.rope = architecture, BlockOps(), Rope(architecture)
        self.register_buffer("embeddings", embeddings, persistent=False)
        self.register_buffer("token_ids", token_ids, persistent=False)

    def fuse(self, active: bool) -> None:
        self.ops = LigerOps() if active else BlockOps()

    @abstractmethod
    def forward(self, input_ids: Tensor, states: Sequence[Tensor], rows: Rows, depth: int) -> Tensor:
        """Draft from tokens [T] and each layer's states [T, H]. Returns the input of `head`, as [depth, A, width].

        Each step is given the text's own earlier tokens. Where it reaches past the end of a row's document, its output
        means nothing, and affects no other row.
        """

    @abstractmethod
    def head(self) -> DraftHead:
        """Return the matrix that turns the outputs into logits. Call it for each batch, as FSDP swaps the weights."""

    @abstractmethod
    def head_widths(self) -> tuple[int, int]:
        """Return the number of columns of `head`, and of those that train."""

    @abstractmethod
    def set_lm_head(self, weight: Tensor) -> None:
        """Start the lm_head from these rows of the teacher's."""

    def confidence(self, outputs: Tensor) -> Tensor | None:
        """Return the logits [M] of the draft's own estimate that each output's guess is accepted, if it makes one."""
        return None

    def fixed_state(self) -> dict[str, Tensor]:
        """Return the vocabulary, and whatever else does not train but must stay with the weights that did."""
        return {"token_ids": self.token_ids}

    @abstractmethod
    def products(self, lengths: Sequence[int], drafting: Sequence[int], depth: int) -> float:
        """Count the multiplications before the head, for documents of these lengths and numbers of drafting rows."""

    @abstractmethod
    def saved_bytes(self, dtype: torch.dtype, depth: int) -> tuple[list[int], int]:
        """Estimate what autograd saves for a drafting row in each call of a block, and the size of a call's input."""


@torch.no_grad()
def probe_logits(model: DraftModel, input_ids: Tensor, device: torch.device) -> Tensor:
    """Return the logits of two steps from these tokens and fixed random states, in fp32 on the CPU."""
    shape = len(model.architecture.layers), len(input_ids), model.architecture.hidden_size
    states = (seeded_uniforms([0], shape[0] * shape[1] * shape[2]) - 0.5).float().view(shape).to(device)
    rows = Rows.of([len(input_ids)], torch.arange(len(input_ids) - 1), device)
    outputs = model(input_ids.to(device), list(states), rows, 2).flatten(0, 1)
    logits: Tensor = outputs @ model.head().weight.to(outputs.dtype).T
    return logits.float().cpu()
