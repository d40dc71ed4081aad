"""Estimate a model's training FLOPs and activation memory per token, from its shapes alone."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from cachepipe.core.tensors import autocast_dtype
from cachepipe.errors import first_line
from cachepipe.kernels.blocks import TracedOps
from cachepipe.models import attention
from cachepipe.models.failures import UNSUPPORTED_INPUT_ERRORS
from cachepipe.models.fused_blocks import FusedBlocks
from cachepipe.models.introspection import (
    EXPERT_COUNT_KEYS,
    block_input,
    blocks,
    config_setting,
    lm_head_layer,
    text_config,
)
from cachepipe.models.lazy import replace_weights
from cachepipe.models.loading import Model
from cachepipe.models.packing import Packing
from cachepipe.models.placement import quantized_bits

log = logging.getLogger(__name__)
_TRACED_TOKENS = 251  # a prime, so that a tensor's size reveals whether it is quadratic in the sequence length


@dataclass(frozen=True)
class FlopCounter:
    """Counts the FLOPs of a forward and backward pass, following Chowdhery et al. 2022 (arXiv:2204.02311).

    A weight costs 6 FLOPs per token that uses it, or 4 if it is frozen. Attention costs 12 x its width per pair of a
    query and a visible key.
    """

    per_token: float
    per_loss_token: float  # the lm_head runs only on loss tokens
    per_pair: float
    windows: dict[float, int]  # attention window -> number of blocks with that window

    @classmethod
    def of(cls, model: Model) -> "FlopCounter":
        config, head = text_config(model), lm_head_layer(model).weight
        per_token = sum(share * weight.numel() * (4 + 2 * weight.requires_grad) for weight, share in _matrices(model))
        window = config_setting(config, "sliding_window") or math.inf
        kinds = config_setting(config, "layer_types") or ["sliding_attention"] * len(blocks(model))
        attending = [kind for kind in kinds if "attention" in kind and "linear" not in kind]
        heads, head_width = config_setting(config, "num_attention_heads") or 0, config_setting(config, "head_dim")
        width = heads * head_width if head_width else head.shape[1] * bool(heads)
        windows = Counter(window if "sliding" in kind else math.inf for kind in attending)
        return cls(per_token, head.numel() * (4 + 2 * head.requires_grad), 12 * width, windows)

    def __call__(self, lengths: Sequence[int], loss_tokens: int) -> float:
        """Count for whole documents. The count is additive, so that of shared prefixes can be subtracted."""
        pairs = sum(
            count * min(length, window) * (length - min(length, window) / 2)
            for window, count in self.windows.items()
            for length in lengths
        )
        return self.per_token * sum(lengths) + self.per_loss_token * loss_tokens + self.per_pair * pairs


class BlockWeights(NamedTuple):
    """The sizes of the blocks' matrices, under the names that a cache's `TeacherShape` has for them."""

    dense_weights: int
    expert_weights: int
    expert_share: float | None
    weight_bits: int | None

    @classmethod
    def of(cls, model: Model) -> "BlockWeights":
        matrices = _matrices(model)
        return cls(
            dense_weights=sum(weight.numel() for weight, share in matrices if share >= 1),
            expert_weights=sum(weight.numel() for weight, share in matrices if share < 1),
            expert_share=next((share for _, share in matrices if share < 1), None),
            weight_bits=quantized_bits(getattr(model.config, "quantization_config", None) or {}),
        )


@dataclass(frozen=True)
class Saved:
    """The bytes that one block's forward pass saves for the backward pass."""

    fixed: float = 0  # copies of weights in another dtype
    per_token: float = 0
    per_pair: float = 0  # per pair of tokens in a document, if attention saves its scores

    def bytes(self, tokens: int, document_tokens: int) -> float:
        return self.fixed + tokens * (self.per_token + self.per_pair * document_tokens)


@dataclass(frozen=True)
class Activations:
    """A model's activation memory. `traced` is false for an estimate from `rough_activations`."""

    blocks: list[Saved]
    block_input_bytes: int  # per token; all that a block saves with gradient checkpointing
    traced: bool


def rough_activations(model: Model, dtype: torch.dtype, weight_dtype: torch.dtype | None) -> Activations:
    """Estimate activation memory by a rule of thumb: each matrix saves 1.3 times the size of its input and output."""
    width, depth, size = lm_head_layer(model).in_features, len(blocks(model)), dtype.itemsize
    matrices = _matrices(model)
    sides = sum(share * sum(weight.shape[-2:]) * math.prod(weight.shape[:-2]) for weight, share in matrices)
    copies = sum(weight.numel() * size for weight, _ in matrices if (weight_dtype or weight.dtype) != dtype)
    per_pair = 8 * (config_setting(text_config(model), "num_attention_heads") or 0)
    is_eager = text_config(model)._attn_implementation == "eager"
    block = Saved(copies / depth, 1.3 * size * sides / depth, per_pair * is_eager)
    return Activations([block] * depth, width * (weight_dtype or torch.float32).itemsize, traced=False)


def traced_activations(
    model: Model, dtype: torch.dtype, weight_dtype: torch.dtype | None, *, fused: bool
) -> Activations | None:
    """Measure activation memory by running a meta-device model on fake tensors. The model is unusable afterwards.

    The forward pass runs in `dtype`, with fused blocks if `fused` is true. `weight_dtype` overrides the dtype of the
    weights. Returns None if the model's code cannot run on fake tensors.
    """
    sizes: list[dict[int, Tensor]] = [{}]  # each block's saved tensors, keyed by storage address
    inputs: list[int] = []
    config = text_config(model)
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # it logs errors before raising

    def enter_block(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs.append(block_input(args, kwargs).nbytes // _TRACED_TOKENS)
        sizes.append({})

    def keep(tensor: Tensor) -> Tensor:
        if not any(_address(tensor) in each for each in sizes) and _address(tensor) not in weights:
            sizes[-1][_address(tensor)] = tensor
        return tensor

    def fake(tensor: Tensor) -> Tensor:
        return torch.empty(
            tensor.shape, dtype=(weight_dtype if isinstance(tensor, nn.Parameter) else None) or tensor.dtype
        )

    if fused:
        FusedBlocks(model, TracedOps(), dtype).switch(active=True)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), ExitStack() as stack:
            replace_weights(model, fake)
            weights = {_address(weight) for weight in model.parameters()}
            for block in blocks(model):
                stack.enter_context(block.register_forward_pre_hook(enter_block, with_kwargs=True))
            stack.enter_context(lm_head_layer(model).register_forward_pre_hook(lambda *_: sizes.append({})))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor))
            stack.enter_context(torch.autocast("cpu", dtype, enabled=dtype != torch.float32))
            stack.enter_context(_LikeRealKernels())
            input_ids = torch.zeros(1, _TRACED_TOKENS, dtype=torch.int64)
            packing = Packing.separate([input_ids[0]])
            with attention.documents(packing, eager=config._attn_implementation == "eager", varlen=False):
                # With fake tensors, the model's own attention would build a full mask.
                config._attn_implementation = attention.PER_DOCUMENT
                model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids, dtype=torch.bool), use_cache=False)
    except UNSUPPORTED_INPUT_ERRORS as error:
        log.info("The model cannot be traced (%s), so its activation memory is a rough estimate.", first_line(error))
        return None
    weight_sizes = {weight.numel() for weight in model.parameters() if weight.ndim > 1}
    return Activations([_saved(each.values(), weight_sizes) for each in sizes[1:-1]], max(inputs), traced=True)


class _LikeRealKernels(TorchFunctionMode):
    """Makes sdpa and grouped matmul save the same tensors under fake tensors as their real GPU kernels do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention":
            dtype = autocast_dtype(torch.device("cpu"), args[0].dtype)
            return _FlashAttention.apply(*(each.to(dtype) for each in args[:3]))  # type: ignore[no-untyped-call]
        if name == "_grouped_mm":  # used by fused experts
            with torch.autocast("cpu", enabled=False):
                return args[0] @ args[1][0]
        return func(*args, **kwargs or {})


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, tokens, _ = query.shape
        output = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, output)
        return output


def _saved(tensors: Iterable[Tensor], weight_sizes: set[int]) -> Saved:
    fixed = per_token = per_pair = 0.0
    for tensor in tensors:
        size = tensor.untyped_storage().nbytes()
        if size // tensor.element_size() in weight_sizes:
            fixed += size
        elif size % _TRACED_TOKENS**2 == 0:
            per_pair += size / _TRACED_TOKENS**2 * (size // tensor.element_size() > _TRACED_TOKENS**2)  # not a mask
        else:
            per_token += size / _TRACED_TOKENS
    return Saved(fixed, per_token, per_pair)


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _matrices(model: Model) -> list[tuple[Tensor, float]]:
    """List the matrices in the blocks, each with the fraction that one token uses, which is below 1 for experts."""
    config = text_config(model)
    chosen = config_setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    experts = config_setting(config, *EXPERT_COUNT_KEYS)
    share = chosen / experts if isinstance(chosen, int) and isinstance(experts, int) and experts else 1.0
    return [
        (weight, share if ".experts." in f".{name}" or (weight.ndim == 3 and len(weight) == experts) else 1.0)
        for name, weight in blocks(model).named_parameters()
        if weight.ndim > 1
    ]
