"""Choose the scheme of each matrix in a model's blocks. No weights are read."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from cachepipe.config.models import StudentSettings
from cachepipe.config.schemes import SCHEMES, Scheme, scheme_names
from cachepipe.errors import InputError
from cachepipe.models.introspection import blocks, blocks_name, fused_experts, linear_layers
from cachepipe.models.loading import Model
from cachepipe.models.quantization.layers import fused_groups
from cachepipe.models.transforms.surgery import matching

_ROUTER = re.compile(r"router|(^|_)gate$")  # the name of a module beside the experts


def choose_schemes(model: Model, settings: StudentSettings) -> dict[str, Scheme]:
    """Map the name of each parameter that is to be quantised to its scheme.

    These are the blocks' linear layers and fused experts. Routers, the embeddings and the lm_head stay in floats.
    """
    scheme = settings.scheme
    assert scheme
    inputs = {
        f"{name}.weight": layer.in_features
        for name, layer in linear_layers(model).items()
        if not (_is_router(model, name) or _is_read_directly(model, name, scheme))
    }
    groups = fused_groups(inputs)
    for name, layer in fused_experts(model).items() if settings.quantize_experts else ():
        own = {f"{name}.{key}": weight for key, weight in layer.named_parameters(recurse=False) if weight.ndim == 3}
        inputs |= {key: weight.shape[1 if layer.is_transposed else 2] for key, weight in own.items()}
        groups |= {key: list(own) for key in own}
    if scheme.grid and has_other_experts(model):
        raise InputError(
            f"The experts of a {model.config.model_type} model cannot be stored beside {scheme.name} layers.",
            f"Give --quantize {scheme_names(grid=None)}, which leaves them in floats.",
        )
    if not inputs:
        raise InputError(f"The blocks of a {model.config.model_type} model have no linear layer to quantise.")

    chosen: dict[str, Scheme | None] = dict.fromkeys(inputs, scheme)
    fp8 = replace(SCHEMES["fp8"], rounds_inputs=scheme.rounds_inputs)
    for key, patterns, higher in (("keep_fp8", settings.keep_fp8, fp8), ("keep_float", settings.keep_float, None)):
        for pattern in patterns:
            found = matching(model, [pattern], key=f"student.{key}")
            if not (names := [name for name in inputs if model.get_parameter(name) in found]):
                raise InputError(f"student.{key}: {pattern!r} matches only parameters that are never quantised.")
            chosen |= dict.fromkeys(names, higher)
    for name, own_scheme in chosen.items():
        if other := next((each for each in groups[name] if chosen[each] != own_scheme), None):
            raise InputError(
                f"vLLM runs {name} and {other} together, so they need the same precision.",
                "Make student.keep_fp8 and student.keep_float match both, or neither.",
            )
        if own_scheme and own_scheme.group_size and inputs[name] % own_scheme.group_size:
            size = "student.group_size" if own_scheme.served_group_sizes else f"{own_scheme.name}'s group size"
            raise InputError(
                f"{size}, which is {own_scheme.group_size}, must divide the {inputs[name]} inputs of {name}.",
                "Choose another scheme, or name such layers in student.keep_float.",
            )
    if scheme not in chosen.values():
        raise InputError(f"student.keep_fp8 and student.keep_float leave nothing to quantise to {scheme.name}.")
    return {name: each for name, each in chosen.items() if each}


def has_other_experts(model: Model) -> bool:
    """Return whether a model has 3-D experts without transformers' interface for them, which cannot be quantised."""
    known = {weight for layer in fused_experts(model).values() for weight in layer.parameters()}
    return any("expert" in name and each.ndim == 3 and each not in known for name, each in model.named_parameters())


def describe_schemes(model: Model, schemes: Mapping[str, Scheme]) -> str:
    """Say how much of the blocks' matrix weights each precision has, as in "90.9% nvfp4, 9.1% fp8"."""
    sizes = Counter[str]()
    for name, weight in blocks(model).named_parameters(blocks_name(model)):
        if weight.ndim > 1:
            sizes[schemes[name].name if name in schemes else "floats"] += weight.numel()
    return ", ".join(f"{size / sizes.total():.1%} {name}" for name, size in sizes.most_common())


def unsupported_share(model: Model) -> float:
    """Return the fraction of the blocks' matrix weights, without the routers', that no scheme can quantise."""
    layers = [*linear_layers(model).values(), *fused_experts(model).values()]
    supported = {weight for layer in layers for weight in layer.parameters()}
    named = blocks(model).named_parameters(blocks_name(model))
    matrices = [each for name, each in named if each.ndim > 1 and not _is_router(model, name.rpartition(".")[0])]
    return sum(each.numel() for each in matrices if each not in supported) / sum(each.numel() for each in matrices)


def _is_read_directly(model: Model, name: str, scheme: Scheme) -> bool:
    """Return whether transformers or vLLM would not run a quantised layer as training does.

    - A Mamba mixer multiplies by `dt_proj.weight` itself, and vLLM quantises none of that mixer's layers.
    - vLLM folds latent attention's `kv_b_proj` into other matrices, by passing it an identity that it would round.
    - vLLM keeps part of sparse attention's indexer in floats.
    """
    parent, _, layer = name.rpartition(".")
    if not scheme.grid:
        return layer == "dt_proj"
    in_mixer = isinstance(getattr(model.get_submodule(parent), "dt_proj", None), nn.Linear)
    return in_mixer or layer == "kv_b_proj" or parent.endswith(".indexer")


def _is_router(model: Model, name: str) -> bool:
    parts = name.split(".")
    return any(
        _ROUTER.search(part) and hasattr(model.get_submodule(".".join(parts[:depth])), "experts")
        for depth, part in enumerate(parts)
    )
