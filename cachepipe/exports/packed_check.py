"""Check a compressed-tensors export against the trained student: layer by layer exactly, and as a whole by KL."""

import json
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from cachepipe.config.models import ModelSettings
from cachepipe.errors import first_line
from cachepipe.models.comparing import TOLERANCES, mean_kl, plain_logits
from cachepipe.models.quantization.packed import Matrix, PackedFolder, packed_parts
from cachepipe.models.quantization.rounding import Codes, quantize, unpack
from cachepipe.models.quantization.saving import group_config
from cachepipe.models.saving import BadExportError, check_logits, saved_source

# With rounded activations, two runs of one model differ by about twice the KL of that rounding. The limit leaves room
# for the few tokens on which this is measured.
_NOISE_FACTOR, _LEAST_KL_LIMIT = 10, 0.01


class UnloadableError(BadExportError):
    """transformers fails while it loads or runs the export."""


def check_layers(folder: Path, trained: Mapping[str, Matrix]) -> None:
    """Require the trained codes in the files, and that compressed-tensors makes the trained layers from them."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    packed = PackedFolder(str(folder))
    for name, matrix in trained.items():
        scheme = matrix.scheme
        described = QuantizationScheme(targets=["Linear"], **group_config(scheme))
        compressor = BaseCompressor.get_value_from_registry(scheme.packed_format)
        for layer, codes in packed_parts(matrix, packed.layers(name)):
            tensors = packed.tensors(layer)
            if not scheme.grid:
                codes = replace(codes, scales=codes.scales.to(tensors["weight_scale"].dtype))
            if not _are_equal(unpack(tensors, scheme), codes):
                raise BadExportError(f"{layer} does not have the trained codes and scales")
            weight = compressor.decompress(tensors, described)["weight"]
            if not torch.equal(weight, codes.dequantized().to(weight.dtype)):
                raise BadExportError(f"compressed-tensors unpacks other weights for {layer}")
            if scheme.rounds_inputs and not _rounds_alike(matrix, described, tensors, weight.shape[1]):
                raise BadExportError(f"compressed-tensors rounds the inputs of {layer} differently")


def _are_equal(found: Codes, expected: Codes) -> bool:
    pairs = zip(vars(found).values(), vars(expected).values(), strict=True)
    return all(own is other or torch.equal(own.float(), other.float()) for own, other in pairs)


def _rounds_alike(matrix: Matrix, described: Any, tensors: dict[str, Tensor], width: int) -> bool:
    from compressed_tensors.quantization import QuantizationStatus, forward_quantize

    inputs = torch.randn(1, 4, width, generator=torch.Generator().manual_seed(0))
    if matrix.input_scale is not None:
        inputs *= 500 / matrix.input_scale  # a fifth of the calibrated range
    layer = SimpleNamespace(quantization_status=QuantizationStatus.COMPRESSED, **tensors)
    found = forward_quantize(layer, inputs, "input", described.input_activations)
    return torch.equal(found, quantize(inputs, matrix.scheme, matrix.input_scale).dequantized())


def check_in_transformers(
    folder: Path, input_ids: Tensor, unrounded: Tensor, rounded: Tensor, settings: ModelSettings
) -> None:
    """Require `from_pretrained` to give the trained logits, which are known with and without rounded activations."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every expert that it cannot place
    try:
        with redirect_stderr(StringIO()):  # compressed-tensors draws several progress bars
            model = saved_source(folder, settings).load_in_transformers("auto")
            found, found_rounded = (plain_logits(model, input_ids, rounds_inputs=each) for each in (False, True))
    except Exception as error:
        raise UnloadableError(f"it does not load and run ({first_line(error.__cause__ or error)})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    noise = check_logits(found, unrounded, TOLERANCES["bf16"]) + mean_kl(unrounded, rounded)
    kl, limit = mean_kl(rounded, found_rounded), max(_NOISE_FACTOR * noise, _LEAST_KL_LIMIT)
    if kl > limit or not found_rounded.isfinite().all():
        raise BadExportError(f"with rounded activations its KL from the trained model is {kl:.3g}, above {limit:.3g}")


def stored_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))


def mark_engine_only(folder: Path) -> None:
    """Record in the folder's config that transformers does not load it correctly."""
    config = stored_config(folder) | {"loads_in_transformers": False}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def is_engine_only(folder: Path) -> bool:
    return not stored_config(folder).get("loads_in_transformers", True)
