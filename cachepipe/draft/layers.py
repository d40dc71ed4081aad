"""The parts of a transformer block that all drafts share."""

from functools import cache

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.configuration_llama import LlamaConfig

from cachepipe.core.tensors import at_least_fp32, move
from cachepipe.draft.architecture import Architecture
from cachepipe.kernels.blocks import BlockOps, LigerOps


class Rope:
    """RoPE as Llama has it, with any scaling. It is not a module, so that its frequencies keep their precision."""

    def __init__(self, architecture: Architecture) -> None:
        with torch.device("cpu"):
            frequencies, self._gain = _frequencies(architecture)
        self._on = cache(lambda device, dtype: move(frequencies.to(dtype), device))

    def __call__(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines [N, d / 2], for heads of this dtype."""
        angles = positions[:, None] * self._on(positions.device, torch.promote_types(dtype, torch.float32))
        return angles.cos() * self._gain, angles.sin() * self._gain


def _frequencies(architecture: Architecture) -> tuple[Tensor, float]:
    head_dim, theta, scaling = architecture.head_dim, architecture.rope_theta, architecture.rope_scaling
    if not scaling:
        return theta ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim), 1.0
    sizes = {"head_dim": head_dim, "max_position_embeddings": architecture.max_position_embeddings}
    config = LlamaConfig.from_dict(sizes | {"rope_parameters": {**scaling, "rope_theta": theta}})
    frequencies, gain = ROPE_INIT_FUNCTIONS[str(scaling["rope_type"])](config)
    return frequencies, gain


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(architecture.hidden_size, architecture.intermediate_size, bias=False)
        self.up_proj = nn.Linear(architecture.hidden_size, architecture.intermediate_size, bias=False)
        self.down_proj = nn.Linear(architecture.intermediate_size, architecture.hidden_size, bias=False)

    def forward(self, inputs: Tensor, ops: BlockOps) -> Tensor:
        output: Tensor = self.down_proj(ops.gated(self.gate_proj(inputs), self.up_proj(inputs)))
        return output


class Norm(nn.Module):
    """An RMSNorm over `width` channels, by default those of the residual stream."""

    def __init__(self, architecture: Architecture, width: int | None = None) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width or architecture.hidden_size)), architecture.rms_norm_eps

    def forward(self, inputs: Tensor, ops: BlockOps) -> Tensor:
        return ops.rms_norm(in_stream(inputs, ops), self.weight, self.eps)


def in_stream(tensor: Tensor, ops: BlockOps) -> Tensor:
    """Convert to the dtype of the residual stream."""
    is_half = isinstance(ops, LigerOps) and torch.is_autocast_enabled(tensor.device.type)
    return for_products(tensor) if is_half else at_least_fp32(tensor)


def for_products(tensor: Tensor) -> Tensor:
    """Convert to autocast's dtype once. Each layer that reads the tensor would otherwise keep a copy of its own."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor
