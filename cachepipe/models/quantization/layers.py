"""Make a model's linear layers and fused experts round their weights and inputs, as a serving engine does.

Gradients pass straight through the rounding (Bengio et al. 2013, arXiv:1308.3432). The model keeps its classes and
its parameters. Each quantised matrix gets a `Rounding` module beside it, named after the parameter.
"""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from cachepipe.config.schemes import Scheme
from cachepipe.core.tensors import autocast_dtype
from cachepipe.models.devices import forward_name
from cachepipe.models.quantization.rounding import Codes, global_scale_for, largest_magnitude, quantize

_SUFFIX = "_rounding"
INPUT_SCALE = f"{_SUFFIX}.input_scale"  # follows a parameter's name in the state dict
# vLLM joins the layers of each of these sets into one matrix, which has a single scheme and a single global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj"),
    ("gate_proj", "up_proj"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, original: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Rounding(nn.Module):
    """Rounds one weight, [out, in] or [experts, out, in], and its inputs.

    The weight's global scale follows the current weights of all the `fused` layers. FSDP gathers a whole block, so it
    needs no communication. The inputs' global scale is a buffer that `calibrating` sets. Experts share that one, as
    vLLM's kernels do.
    """

    input_scale: Tensor | None

    def __init__(self, scheme: Scheme, fused: Iterable[nn.Module], *, is_transposed: bool, rounds_weight: bool) -> None:
        super().__init__()
        self.scheme, self.is_transposed, self.rounds_weight = scheme, is_transposed, rounds_weight
        self.fused: tuple[Any, ...] = tuple(fused)  # in a tuple, so that they do not become submodules
        self.quantization_enabled = True  # for the inputs. The layers of compressed-tensors have the same switch
        self.largest_input: Tensor | None = None  # while calibrating
        self.kept: list[Tensor] | None = None  # within `rounded_once`
        self.register_buffer("input_scale", torch.full((1,), math.nan) if scheme.is_calibrated else None)

    def weight(self, weight: Tensor) -> Tensor:
        """Return the rounded weight, in the dtype of the matrix products."""
        if not self.rounds_weight:
            return weight
        if self.kept:
            return self.kept[0]
        rounded = self.rounded_weight(weight).to(autocast_dtype(weight.device, weight.dtype))
        if self.kept is not None:
            self.kept.append(rounded)
        return _straight_through(weight, rounded)

    def rounded_weight(self, weight: Tensor) -> Tensor:
        fused = [layer.weight for layer in self.fused]
        values = weight_codes(weight.mT if self.is_transposed else weight, self.scheme, fused).dequantized()
        return values.mT if self.is_transposed else values

    def inputs(self, inputs: Tensor) -> Tensor:
        """Return the rounded inputs [..., in]."""
        if self.largest_input is not None and inputs.numel():
            self.largest_input = self.largest_input.maximum(inputs.detach().abs().amax().float())
        if not (self.scheme.rounds_inputs and self.quantization_enabled and inputs.numel()):
            return inputs
        scale = None if self.input_scale is None else self.input_scale.to(inputs.device)
        rounded = quantize(inputs, self.scheme, scale).dequantized()
        return _straight_through(inputs, rounded.to(autocast_dtype(inputs.device, inputs.dtype)))


def _straight_through(original: Tensor, rounded: Tensor) -> Tensor:
    result: Tensor = _StraightThrough.apply(original, rounded)  # type: ignore[no-untyped-call]
    return result


def weight_codes(weight: Tensor, scheme: Scheme, fused: Iterable[Tensor] = ()) -> Codes:
    """Round a weight [..., out, in]. It shares its global scale with the `fused` weights, which may include it."""
    if not scheme.has_global_scale:
        return quantize(weight, scheme)
    largest = torch.stack([largest_magnitude(each) for each in [*fused] or [weight]]).amax(0)
    return quantize(weight, scheme, global_scale_for(largest))


def fused_groups(names: Iterable[str]) -> dict[str, list[str]]:
    """Map each of these parameters to all those that vLLM joins it with, itself included."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        groups[parent, *next((each for each in _FUSED if layer in each), (layer,))].append(name)
    return {name: group for group in groups.values() for name in group}


def add_rounding_(model: nn.Module, schemes: Mapping[str, Scheme], *, rounds_weights: bool = True) -> None:
    """Make the layers of these parameters round. Without `rounds_weights`, the weights must be rounded already."""
    groups = fused_groups(schemes)
    for name, scheme in schemes.items():
        owner, _, parameter = name.rpartition(".")
        layer = model.get_submodule(owner)
        is_linear = isinstance(layer, nn.Linear)
        fused = [model.get_submodule(each.removesuffix(".weight")) for each in groups[name] if is_linear]
        is_transposed = getattr(layer, "is_transposed", False)
        rounding = Rounding(scheme, fused, is_transposed=is_transposed, rounds_weight=rounds_weights)
        layer.add_module(parameter + _SUFFIX, rounding)
        vars(layer)[forward_name(layer)] = partial(_linear if is_linear else _experts, layer)


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    rounding: Rounding = layer.weight_rounding
    return functional.linear(rounding.inputs(inputs), rounding.weight(layer.weight), layer.bias)


def _experts(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run transformers' grouped experts on a stand-in for the layer, which has the rounded weights."""
    first, activation = ("gate_up_proj", "_apply_gate") if layer.has_gate else ("up_proj", "act_fn")
    up, down = (getattr(layer, name + _SUFFIX) for name in (first, "down_proj"))
    stand_in, activate = copy.copy(layer), getattr(layer, activation)
    vars(stand_in)[first], vars(stand_in)["down_proj"] = up.weight(getattr(layer, first)), down.weight(layer.down_proj)
    vars(stand_in)[activation] = lambda projected: down.inputs(activate(projected))
    output: Tensor = ALL_EXPERTS_FUNCTIONS["grouped_mm"](stand_in, up.inputs(hidden_states), top_k_index, top_k_weights)
    return output.to(hidden_states.dtype)


def roundings(model: nn.Module) -> dict[str, Rounding]:
    """Return the model's `Rounding` modules, by the names of their parameters."""
    return {name.removesuffix(_SUFFIX): each for name, each in model.named_modules() if isinstance(each, Rounding)}


def input_scales(model: nn.Module) -> dict[str, Tensor]:
    """Return the calibrated scales, by their names in the state dict."""
    return {name: scale for name, scale in model.named_buffers() if name.endswith(INPUT_SCALE)}


def without_input_scales(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the part of a state dict that the plain model has."""
    return {name: tensor for name, tensor in state.items() if not name.endswith(INPUT_SCALE)}


@contextmanager
def unrounded_inputs(model: nn.Module) -> Iterator[None]:
    """Round only the weights within this block.

    A rounded input turns a difference in its last bit into a whole step of the grid, and later layers magnify that. So
    checks that compare two ways of running a model must leave the inputs alone.
    """
    layers = [each for each in model.modules() if isinstance(each, Rounding) or hasattr(each, "quantization_scheme")]
    before = [getattr(layer, "quantization_enabled", True) for layer in layers]
    for layer in layers:
        vars(layer)["quantization_enabled"] = False
    try:
        yield
    finally:
        for layer, enabled in zip(layers, before, strict=True):
            vars(layer)["quantization_enabled"] = enabled


@contextmanager
def calibrating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Set the inputs' global scales from the largest magnitudes that the layers see within this block.

    Layers that vLLM fuses get the same scale, and so do the same projections of a list of experts.
    """
    calibrated = {name: each for name, each in roundings(model).items() if each.input_scale is not None}
    groups: dict[str, list[Rounding]] = defaultdict(list)
    for name, group in fused_groups(calibrated).items():
        groups[re.sub(r"experts\.\d+\.", "experts.", group[0])].append(calibrated[name])
        calibrated[name].largest_input = torch.zeros((), device=device)
    with unrounded_inputs(model):
        yield
    for members in groups.values():
        largest = torch.stack([each.largest_input for each in members if each.largest_input is not None]).amax()
        for each in members:
            assert each.input_scale is not None
            each.input_scale.copy_(global_scale_for(largest))
            each.largest_input = None


@contextmanager
def rounded_once(model: nn.Module) -> Iterator[None]:
    """Keep each rounded weight until the block ends, so that generation does not round it again for every token."""
    layers = roundings(model).values()
    for each in layers:
        each.kept = []
    try:
        yield
    finally:
        for each in layers:
            each.kept = None


@torch.no_grad()
def round_weights_(model: nn.Module) -> None:
    """Replace the weights with their rounded values, for a model that will not train."""
    layers = roundings(model)
    for group in {group[0]: group for group in fused_groups(layers).values()}.values():
        weights = [model.get_parameter(name) for name in group]
        rounded = [layers[name].rounded_weight(weight) for name, weight in zip(group, weights, strict=True)]
        for name, weight, values in zip(group, weights, rounded, strict=True):
            weight.copy_(values)
            layers[name].rounds_weight = False
