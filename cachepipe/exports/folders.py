"""Write a trained model as a folder: in transformers' own format, or with its codes packed by compressed-tensors."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cachepipe.config.schemes import Scheme
from cachepipe.models.lazy import lazy_copy
from cachepipe.models.loading import Model
from cachepipe.models.quantization.layers import without_input_scales
from cachepipe.models.quantization.packed import LAYERS_FILE, Matrix, PackedFolder
from cachepipe.models.quantization.rounding import Codes
from cachepipe.models.quantization.saving import save_for_transformers, save_packed
from cachepipe.models.saving import convert_weights_, precise_parts
from cachepipe.models.transforms.lora import base_weights, save_adapter
from cachepipe.models.transforms.surgery import rebuild
from cachepipe.models.weight_files import save_pretrained

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def write_transformers(model: Model, dtype: str, folder: Path) -> None:
    """Write the model with its floats in `dtype`. Quantised weights keep their codes, and an adapter stays separate."""
    weights = model.state_dict()
    if adapters := getattr(model, "peft_config", None):
        save_adapter(adapters["default"], weights, folder, None, None)
    save_pretrained(_converted(model, base_weights(weights), dtype), folder)


def write_quantized(model: Model, matrices: Mapping[str, Matrix], dtype: str, folder: Path, *, packed: bool) -> None:
    """Write a QAT student with its trained codes, and its other floats in `dtype`. If `packed`, so are its experts."""
    config = copy.deepcopy(model.config)
    del config.quantization_config
    state = without_input_scales(model.state_dict())
    weights = {name: matrices[name].weight() if name in matrices else lazy_copy(each) for name, each in state.items()}
    plain = rebuild(model, config, weights)
    convert_weights_(plain, DTYPES[dtype])
    (save_packed if packed else save_for_transformers)(plain, matrices, folder)


def saved_matrices(model: Model, folder: Path, scheme: Scheme) -> dict[str, Matrix]:
    """Return the codes of a model that a run saved in `folder`: those that torchao has loaded, and those on disk."""
    matrices = {
        name: Matrix(scheme, weight.shape, partial(replace, codes))
        for name, weight in model.state_dict().items()
        if (codes := Codes.of(weight))
    }
    return matrices | (PackedFolder(str(folder)).matrices if (folder / LAYERS_FILE).exists() else {})


def _converted(model: Model, weights: dict[str, Tensor], dtype: str) -> Model:
    """Rebuild the model with its float `weights` in `dtype`."""
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config(decoder=True)):
        part.dtype = DTYPES[dtype]
    precise = precise_parts(model, DTYPES[dtype])
    by_address: dict[Any, Tensor] = {}  # tied weights stay one tensor
    converted = {}
    for name, weight in weights.items():
        key = name if Codes.of(weight) else (weight.data_ptr(), weight.shape)
        if key not in by_address:
            keep = not weight.is_floating_point() or any(part in name for part in precise)
            by_address[key] = weight if keep else weight.to(DTYPES[dtype])
        converted[name] = by_address[key]
    built = rebuild(model, config, converted)
    built.hf_quantizer = getattr(model, "hf_quantizer", None)  # it knows how to save codes
    return built
