"""Choose the scheme of each matrix in a model's blocks. No weights are read."""

import re
from dataclasses import replace

from cachepipe.config.models import StudentSettings
from cachepipe.config.schemes import SCHEMES, Scheme
from cachepipe.errors import InputError
from cachepipe.models.introspection import blocks, fused_experts, linear_layers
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
        if not _is_router(model, name)
    }
    groups = fused_groups(inputs)
    for name, layer in fused_experts(model).items() if settings.quantize_experts else ():
        own = {f"{name}.{key}": weight for key, weight in layer.named_parameters(recurse=False) if weight.ndim == 3}
        inputs |= {key: weight.shape[1 if layer.is_transposed else 2] for key, weight in own.items()}
        groups |= {key: list(own) for key in own}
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
    if not any(chosen.values()):
        raise InputError("student.keep_float leaves nothing to quantise.")
    return {name: each for name, each in chosen.items() if each}


def unsupported_share(model: Model) -> float:
    """Return the fraction of the blocks' matrix weights that no scheme can quantise."""
    layers = [*linear_layers(model).values(), *fused_experts(model).values()]
    supported = {weight for layer in layers for weight in layer.parameters()}
    matrices = [weight for weight in blocks(model).parameters() if weight.ndim > 1]
    return sum(each.numel() for each in matrices if each not in supported) / sum(each.numel() for each in matrices)


def _is_router(model: Model, name: str) -> bool:
    parts = name.split(".")
    return any(
        _ROUTER.search(part) and hasattr(model.get_submodule(".".join(parts[:depth])), "experts")
        for depth, part in enumerate(parts)
    )
