"""Save a quantised model's folder.

`save_for_transformers` writes what `from_pretrained` loads correctly for every family: linear layers in torchao's
format for integers and in compressed-tensors' for floats, and fused experts as their rounded values. `save_packed`
packs the experts too, for vLLM.
"""

import json
import re
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TorchAoConfig

from cachepipe.config.schemes import Scheme
from cachepipe.core.tensor_files import TensorInfo, write_tensors
from cachepipe.errors import import_extra
from cachepipe.models.hub_kernels import no_new_kernels
from cachepipe.models.introspection import fused_experts
from cachepipe.models.lazy import read
from cachepipe.models.loading import Model
from cachepipe.models.quantization.layers import INPUT_SCALE, fused_groups, weight_codes
from cachepipe.models.quantization.packed import EXPERTS_FILE, Matrix, packed_tensors, stored_layers, write_layers_file
from cachepipe.models.quantization.rounding import Codes
from cachepipe.models.weight_files import save_model, save_pretrained

_SCALE_DTYPES = {"e4m3": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}


def require_library(scheme: Scheme) -> None:
    """Raise if the package that `save_for_transformers` needs for this scheme is missing."""
    if scheme.grid is None:
        import_extra("torchao.quantization", extra="qat")


def trained_matrices(model: Model, schemes: Mapping[str, Scheme], state: Mapping[str, Tensor]) -> dict[str, Matrix]:
    """Describe the codes that training has used. `model` has the unrounded weights, and `state` the input scales."""
    groups = fused_groups(schemes)

    def codes(name: str, *, is_transposed: bool) -> Codes:
        weight = read(model.get_parameter(name))
        others = [each for each in groups[name] if each != name and schemes[name].has_global_scale]
        fused = [weight, *(read(model.get_parameter(each)) for each in others)] if weight.ndim == 2 else []
        return weight_codes(weight.mT if is_transposed else weight, schemes[name], fused)

    matrices = {}
    for name, scheme in schemes.items():
        is_transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
        input_scale = read(state[name + INPUT_SCALE]) if scheme.is_calibrated else None
        own = partial(codes, name, is_transposed=is_transposed)
        matrices[name] = Matrix(scheme, model.get_parameter(name).shape, own, input_scale, is_transposed)
    return matrices


def save_for_transformers(model: Model, matrices: Mapping[str, Matrix], folder: Path) -> None:
    """Save a plain model with these codes in place of its weights. The experts' codes go into a file of their own."""
    experts = {name: matrix for name, matrix in matrices.items() if len(matrix.shape) == 3}
    linear = {name: matrix for name, matrix in matrices.items() if name not in experts}
    layers = {name: stored_layers(model, name) for name in experts}
    # Under their fused names: transformers takes any expert with a name of its own for a packed one.
    floats = {
        name: {name: (experts[name].weight() if name in experts else weight.detach()).to(weight.dtype)}
        for owner, layer in fused_experts(model).items()
        for name, weight in layer.named_parameters(owner)
    }
    scheme = next(iter(matrices.values())).scheme
    if scheme.grid:
        layers |= _save_compressed(model, linear, folder, floats, scheme)
    else:
        _save_with_torchao(model, set(linear), scheme, folder, floats)
    if experts:
        tensors: dict[str, Tensor] = {}
        for name, matrix in experts.items():
            tensors |= packed_tensors(matrix, layers[name], torch.float32)
        infos = {name: TensorInfo(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
        write_tensors(folder / EXPERTS_FILE, infos, lambda name: [tensors[name]])
    if layers:
        write_layers_file(folder, {name: matrices[name] for name in layers}, layers)


def save_packed(model: Model, matrices: Mapping[str, Matrix], folder: Path) -> None:
    """Save a plain model as compressed-tensors, with these codes in place of its weights."""
    layers = _save_compressed(model, matrices, folder, {}, next(iter(matrices.values())).scheme)
    write_layers_file(folder, matrices, layers)


def _save_with_torchao(
    model: Model, names: set[str], scheme: Scheme, folder: Path, floats: Mapping[str, Mapping[str, Tensor]]
) -> None:
    """transformers saves only a model that it quantised itself while loading, so the floats are saved and loaded."""
    torchao = import_extra("torchao.quantization", extra="qat")
    granularity = torchao.PerGroup(scheme.group_size) if scheme.group_size else torchao.PerAxis(0)
    weights = torchao.IntxWeightOnlyConfig(weight_dtype=getattr(torch, f"int{scheme.bits}"), granularity=granularity)
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    config = TorchAoConfig(weights, modules_to_not_convert=[name for name in linear if f"{name}.weight" not in names])
    with tempfile.TemporaryDirectory(dir=folder) as tmp, no_new_kernels(model):
        save_model(model, Path(tmp), floats)
        quantized = type(model).from_pretrained(tmp, dtype=model.dtype, quantization_config=config, use_kernels=False)
        quantized._weight_conversions = None  # those of the temporary folder would keep the experts fused
        save_pretrained(quantized, folder)


def _save_compressed(
    model: Model,
    matrices: Mapping[str, Matrix],
    folder: Path,
    floats: Mapping[str, Mapping[str, Tensor]],
    scheme: Scheme,
) -> dict[str, list[str]]:
    """Write the packed `matrices`, the `floats` and the config. Returns the matrices' `stored_layers`."""
    layers = {name: stored_layers(model, name) for name in matrices}
    packed = {name: packed_tensors(matrix, layers[name], model.dtype) for name, matrix in matrices.items()}
    save_model(model, folder, {**floats, **packed})
    path, schemes = folder / "config.json", {name: matrix.scheme for name, matrix in matrices.items()}
    config = json.loads(path.read_bytes()) | {"quantization_config": _config(model, schemes, layers, scheme)}
    if floats:  # vLLM fails on most families' experts under these names, and skips some in silence
        config["loads_in_vllm"] = False
    if any(each.needs_bf16 for each in schemes.values()):
        for part in filter(None, (config, config.get("text_config"))):
            part["dtype"] = "bfloat16"
    path.write_text(json.dumps(config, indent=2) + "\n")
    return layers


def _config(
    model: Model, schemes: Mapping[str, Scheme], layers: Mapping[str, list[str]], default: Scheme
) -> dict[str, Any]:
    """Return the `quantization_config`. The narrowest scheme applies to every linear layer that is not named."""

    def targets(name: str, stored: list[str]) -> list[str]:
        """transformers knows a layer by its name in the model, and vLLM by its name in the checkpoint."""
        if model.get_parameter(name).ndim == 2:
            own = [name.removesuffix(".weight"), *stored]
            # vLLM wants all three parts of its fused projection named, even in a block that lacks one.
            return own + [each.replace(".q_proj", f".{part}_proj") for each in own for part in "kv"]
        tail = re.sub(r"^.*?(\.\d+\.)", r"\1", stored[0].partition(".{}")[0])  # from the block's number on
        return [f"re:.*{re.escape(tail)}\\..*"]

    main, *others = sorted(set(schemes.values()) or [default], key=lambda each: each.bits)
    groups = [group_config(main) | {"targets": ["Linear"]}]
    for scheme in others:
        named = [each for name in schemes if schemes[name] == scheme for each in targets(name, layers[name])]
        groups.append(group_config(scheme) | {"targets": list(dict.fromkeys(named))})
    every = [f"{name}.weight" for name, layer in model.named_modules() if _may_be_linear(layer)]
    every += [f"{name}.down_proj" for name in fused_experts(model)]
    ignored = [each for name in every if name not in schemes for each in targets(name, stored_layers(model, name))]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if others else main.packed_format,
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(ignored)),
    }


def _may_be_linear(layer: nn.Module) -> bool:
    """Return whether an engine may build this module as a linear layer, as it does with routers."""
    weight = getattr(layer, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim == 2 and not isinstance(layer, nn.Embedding)


def group_config(scheme: Scheme) -> dict[str, Any]:
    """Describe a scheme as a config group of compressed-tensors, without its targets."""
    shared = {"num_bits": scheme.bits, "type": "float" if scheme.grid else "int", "symmetric": True}
    if scheme.group_size:
        shared |= {"strategy": "tensor_group" if scheme.has_global_scale else "group", "group_size": scheme.group_size}
    if scheme.scale_type in _SCALE_DTYPES:
        shared["scale_dtype"] = _SCALE_DTYPES[scheme.scale_type]
    inputs = {"strategy": "token", "dynamic": "local" if scheme.has_global_scale else True} | shared
    return {
        "format": scheme.packed_format,
        "weights": {"strategy": "channel", "dynamic": False} | shared,
        "input_activations": inputs if scheme.rounds_inputs else None,
    }
