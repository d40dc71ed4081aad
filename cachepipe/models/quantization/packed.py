"""Lay a model's codes out as compressed-tensors does, and read them back.

`quantized_layers.json` lists each quantised parameter with its scheme and the names under which it is stored. With
it, cachepipe loads the folder itself. transformers runs 4-bit floats only in bf16, never rounds the inputs of fused
experts, and misreads some packed experts.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file

from cachepipe.config.schemes import SCHEMES, Scheme, SchemeName
from cachepipe.errors import InputError
from cachepipe.models.lazy import lazy_tensor, read
from cachepipe.models.quantization.layers import add_rounding_, roundings
from cachepipe.models.quantization.rounding import Codes, pack, unpack
from cachepipe.models.weight_files import find_weight_files, open_weights

LAYERS_FILE = "quantized_layers.json"
# Holds the codes of experts that the model's own files have as floats. Loaders would read any *.safetensors.
EXPERTS_FILE = "expert_codes.tensors"
_INPUT_SCALE = "input_global_scale"
_SUFFIXES = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_global_scale", _INPUT_SCALE)


@dataclass(frozen=True)
class Matrix:
    """A quantised parameter, whose codes are computed or read on demand."""

    scheme: Scheme
    shape: Sequence[int]  # of the parameter
    codes: Callable[[], Codes]  # [out, in], or [experts, out, in]
    input_scale: Tensor | None = None
    is_transposed: bool = False  # whether the parameter is [experts, in, out]

    def weight(self) -> Tensor:
        """Return the parameter's rounded values, as a lazy tensor in fp32."""

        def read_rows(rows: slice) -> Tensor:
            values = self.codes().dequantized()[rows]
            return values.mT.contiguous() if self.is_transposed else values

        return lazy_tensor(self.shape, torch.float32, read_rows)


def stored_layers(model: Any, name: str) -> list[str]:
    """Return the layers under whose names a checkpoint stores a parameter. `{}` stands for an expert's number.

    Engines read packed experts one by one, with the gate apart from the up projection. They get the names of the
    family's own checkpoints or, if those hold fused experts, the usual ones.
    """
    shape = model.get_parameter(name).shape
    stored = revert_weight_conversion(model, {name: torch.empty(shape, device="meta")})
    if len(shape) == 2:
        return [key.removesuffix(".weight") for key in stored]
    if all(each.ndim == 2 for each in stored.values()):
        return sorted({re.sub(r"\.\d+(\.\w+)\.weight$", r".{}\1", key) for key in stored})  # gate before up
    owner, _, parameter = name.rpartition(".")
    return [f"{owner}.{{}}.{part}" for part in {"gate_up_proj": ("gate_proj", "up_proj")}.get(parameter, [parameter])]


def packed_parts(matrix: Matrix, layers: Sequence[str]) -> Iterator[tuple[str, Codes]]:
    """Split a matrix into the 2-D parts that are stored, and yield each with its layer's name."""
    codes = matrix.codes()
    if codes.values.ndim == 2:
        (layer,) = layers
        yield layer, codes
        return
    for expert, (values, scales) in enumerate(zip(codes.values, codes.scales, strict=True)):
        global_scale = None if codes.global_scale is None else codes.global_scale[expert]
        for layer, *part in zip(layers, values.chunk(len(layers)), scales.chunk(len(layers)), strict=True):
            yield layer.format(expert), Codes(part[0], part[1], global_scale)


def packed_tensors(matrix: Matrix, layers: Sequence[str], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the tensors that store a matrix. The scales of integers take `dtype`, which their kernels need."""
    tensors: dict[str, Tensor] = {}
    for layer, codes in packed_parts(matrix, layers):
        own = pack(codes if matrix.scheme.grid else replace(codes, scales=codes.scales.to(dtype)), matrix.scheme)
        own |= {} if matrix.input_scale is None else {_INPUT_SCALE: matrix.input_scale}
        tensors |= {f"{layer}.{suffix}": tensor for suffix, tensor in own.items()}
    return tensors


class _Entry(BaseModel):
    """One parameter in `quantized_layers.json`."""

    scheme: SchemeName
    group_size: int | None
    rounds_inputs: bool
    shape: list[int]
    is_transposed: bool
    layers: list[str]

    def parts(self) -> list[list[str]]:
        """List the stored layers of each expert, or of the one matrix."""
        experts = self.shape[0] if len(self.shape) == 3 else 1
        return [[layer.format(expert) for layer in self.layers] for expert in range(experts)]


class _LayersFile(BaseModel):
    format: Literal[1]
    parameters: dict[str, _Entry]


def write_layers_file(folder: Path, matrices: Mapping[str, Matrix], layers: Mapping[str, list[str]]) -> None:
    entries = {
        name: _Entry(
            scheme=each.scheme.name,
            group_size=each.scheme.group_size,
            rounds_inputs=each.scheme.rounds_inputs,
            shape=[*each.shape],
            is_transposed=each.is_transposed,
            layers=layers[name],
        )
        for name, each in matrices.items()
    }
    (folder / LAYERS_FILE).write_text(_LayersFile(format=1, parameters=entries).model_dump_json() + "\n")


class PackedFolder:
    """A model's folder or Hub repository that has a `quantized_layers.json`. Its tensors are read on demand."""

    def __init__(self, location: str, revision: str | None = None) -> None:
        find = partial(cached_file, location, revision=revision, _raise_exceptions_for_missing_entries=False)
        try:
            self._entries = _LayersFile.model_validate_json(Path(str(find(LAYERS_FILE))).read_bytes()).parameters
        except ValidationError:
            raise InputError(
                f"The {LAYERS_FILE} of {location} is damaged, or from a later release.",
                "Copy it again, or upgrade cachepipe.",
            ) from None
        files = [*find_weight_files(location, revision), *map(Path, filter(None, [find(EXPERTS_FILE)]))]
        self._tensors = {name: tensor for path in files for name, tensor in open_weights(path).items()}
        for layer in self._stored_layers():
            if f"{layer}.weight_scale" not in self._tensors:
                raise InputError(f"{location} has no codes for {layer}. Copy all the files of its folder.")
        self.matrices = {name: self._matrix(entry) for name, entry in self._entries.items()}

    def layers(self, name: str) -> list[str]:
        """Return the `stored_layers` of a parameter."""
        return self._entries[name].layers

    def tensors(self, layer: str) -> dict[str, Tensor]:
        """Read the tensors of one stored layer, by the last part of their names."""
        names = {suffix: f"{layer}.{suffix}" for suffix in _SUFFIXES}
        return {suffix: read(self._tensors[name]) for suffix, name in names.items() if name in self._tensors}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the lazy weights of the plain model that has the rounded values."""
        packed = {f"{layer}.{suffix}" for layer in self._stored_layers() for suffix in _SUFFIXES}
        floats = {name: tensor for name, tensor in self._tensors.items() if name not in packed}
        return floats | {name: matrix.weight() for name, matrix in self.matrices.items()}

    def round_inputs_(self, model: nn.Module) -> None:
        """Make a model with the weights of `state_dict` round its inputs as it did in training."""
        schemes = {name: each.scheme for name, each in self.matrices.items() if each.scheme.rounds_inputs}
        add_rounding_(model, schemes, rounds_weights=False)
        for name, rounding in roundings(model).items():
            scale, device = self.matrices[name].input_scale, model.get_parameter(name).device
            rounding.input_scale = scale if scale is None or device.type == "meta" else scale.to(device)

    def _stored_layers(self) -> list[str]:
        return [layer for entry in self._entries.values() for layers in entry.parts() for layer in layers]

    def _matrix(self, entry: _Entry) -> Matrix:
        scheme = replace(SCHEMES[entry.scheme], group_size=entry.group_size, rounds_inputs=entry.rounds_inputs)
        parts = entry.parts()

        def codes() -> Codes:
            found = [[unpack(self.tensors(layer), scheme) for layer in layers] for layers in parts]
            if len(entry.shape) == 2:
                return found[0][0]
            global_scales = [own[0].global_scale for own in found if own[0].global_scale is not None]
            return Codes(
                torch.stack([torch.cat([each.values for each in own]) for own in found]),
                torch.stack([torch.cat([each.scales for each in own]) for own in found]),
                torch.stack(global_scales) if global_scales else None,
            )

        input_scale = read(self._tensors[f"{parts[0][0]}.{_INPUT_SCALE}"]) if scheme.is_calibrated else None
        return Matrix(scheme, entry.shape, codes, input_scale, entry.is_transposed)
