"""Round tensors to a scheme's codes, and pack the codes into bytes.

Floats are rounded bit for bit as in compressed-tensors, and integers as in torchao. The libraries' own functions for
floats index with masks, which is several times slower on a CPU and makes the host wait for a GPU.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cachepipe.config.schemes import E2M1, E4M3, FloatGrid, Scheme

_EXPONENT_BITS = 0x7F800000  # of an fp32
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code. The fourth bit is the sign
_FP32 = torch.finfo(torch.float32)


@dataclass(frozen=True)
class Codes:
    """A quantised tensor [..., rows, columns], whose values are `values * scales / global_scale`."""

    values: Tensor  # [..., rows, columns]: the numbers that the codes stand for
    scales: Tensor  # [..., rows, groups]
    global_scale: Tensor | None = None  # broadcasts to the scales

    @classmethod
    def of(cls, weight: object) -> "Codes | None":
        """Return the codes of a weight that torchao has quantised, or None for any other weight."""
        return cls(weight.qdata, weight.scale) if hasattr(weight, "qdata") and hasattr(weight, "scale") else None

    def scale_of_every(self, columns: int) -> Tensor:
        """Return one scale per `columns` inputs, by repeating the scales of the larger groups."""
        return self.scales.repeat_interleave(self.values.shape[-1] // self.scales.shape[-1] // columns, -1)

    def dequantized(self) -> Tensor:
        """Return the values in fp32."""
        steps = self.scales.float() if self.global_scale is None else self.scales.float() / self.global_scale
        groups: Tensor = self.values.unflatten(-1, (steps.shape[-1], -1)) * steps[..., None]
        return groups.flatten(-2)


def largest_magnitude(matrices: Tensor) -> Tensor:
    """Return the largest magnitude [..., 1, 1] of each matrix."""
    return matrices.detach().abs().amax((-2, -1), keepdim=True).float()


def global_scale_for(largest: Tensor) -> Tensor:
    """Return the divisor at which a tensor's largest magnitude takes the largest code and the largest scale."""
    return (E4M3.largest * E2M1.largest / largest).nan_to_num(nan=1.0, posinf=1.0)


def quantize(tensor: Tensor, scheme: Scheme, global_scale: Tensor | None = None) -> Codes:
    """Round weights or activations [..., columns] to the nearest codes, in fp32. Ties go to the even code."""
    groups = tensor.detach().float().unflatten(-1, (-1, scheme.group_size or tensor.shape[-1]))
    scales = _scales(groups.abs().amax(-1), scheme, global_scale)
    steps = (scales if global_scale is None else scales / global_scale)[..., None]
    if scheme.grid:
        values = _round_to_grid_(groups / steps, scheme.grid)
    else:
        half = 2 ** (scheme.bits - 1)
        values = (groups * steps.reciprocal()).round_().clamp_(-half, half - 1)
    return Codes(values.flatten(-2), scales, global_scale)


def _scales(largest: Tensor, scheme: Scheme, global_scale: Tensor | None) -> Tensor:
    """Return each group's scale, from its largest magnitude."""
    if scheme.scale_type == "e8m0":  # 2^(floor(log2(largest * 8/7)) - 2)
        return (_power_of_two(largest.view(torch.int32) + 2**21) / 4).clamp_(min=2.0**-127)
    # The divisor is a tensor, since a GPU divides by a Python number through its reciprocal, and a CPU does not.
    scales = largest / largest.new_full((), scheme.grid.largest if scheme.grid else 2 ** (scheme.bits - 1) - 0.5)
    if scheme.has_global_scale:
        assert global_scale is not None
        scales = _round_to_grid_(global_scale * scales, E4M3)
        return scales.masked_fill_(scales == 0, 0.125)
    return scales.masked_fill_(scales == 0, _FP32.eps) if scheme.grid else scales.clamp_(min=_FP32.smallest_normal)


def _round_to_grid_(values: Tensor, grid: FloatGrid) -> Tensor:
    """Round fp32 values in place. The grid's spacing at a value follows from that value's exponent."""
    values.clamp_(-grid.largest, grid.largest)
    spacing = _power_of_two(values.view(torch.int32)).clamp_(min=grid.smallest_normal).mul_(2.0**-grid.mantissa_bits)
    return values.div_(spacing).round_().mul_(spacing)


def _power_of_two(bits: Tensor) -> Tensor:
    """Return the largest power of two that is at most the magnitude of the fp32 with these bits."""
    return (bits & _EXPONENT_BITS).view(torch.float32)


def pack(codes: Codes, scheme: Scheme) -> dict[str, Tensor]:
    """Return the tensors in which compressed-tensors stores one matrix, by the last part of their names."""
    values, scales = codes.values, codes.scales
    if scheme.grid is None:
        per_word = 32 // scheme.bits
        unsigned = functional.pad(values.int() + 2 ** (scheme.bits - 1), (0, -values.shape[1] % per_word))
        packed = _joined(unsigned.to(torch.uint8), scheme.bits).view(torch.int32)
        return {"weight_packed": packed, "weight_scale": scales, "weight_shape": torch.tensor(values.shape)}
    if scheme.grid == E4M3:
        return {"weight": values.to(torch.float8_e4m3fn), "weight_scale": scales}
    code_of_double = torch.tensor([0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7], dtype=torch.uint8)
    packed = _joined(code_of_double[(2 * values).abs_().int()] | values.signbit().to(torch.uint8) << 3, 4)
    if codes.global_scale is None:
        return {"weight_packed": packed, "weight_scale": (scales.view(torch.int32) >> 23).to(torch.uint8)}
    global_scale = {"weight_global_scale": codes.global_scale.reshape(1)}
    return {"weight_packed": packed, "weight_scale": scales.to(torch.float8_e4m3fn), **global_scale}


def unpack(tensors: dict[str, Tensor], scheme: Scheme) -> Codes:
    """Reverse `pack`."""
    scales = tensors["weight_scale"]
    if scheme.grid is None:
        unsigned = _split(tensors["weight_packed"].view(torch.uint8), scheme.bits)[:, : tensors["weight_shape"][1]]
        return Codes(unsigned.float() - 2 ** (scheme.bits - 1), scales.float())
    if scheme.grid == E4M3:
        return Codes(tensors["weight"].float(), scales.float())
    values = torch.tensor([*_FP4_VALUES, *(-each for each in _FP4_VALUES)])[_split(tensors["weight_packed"], 4).int()]
    if scheme.has_global_scale:
        return Codes(values, scales.float(), tensors["weight_global_scale"].reshape(1, 1))
    return Codes(values, torch.exp2(scales.double() - 127).float())


def _joined(codes: Tensor, bits: int) -> Tensor:
    """Put uint8 codes [rows, columns] of 4 or 8 bits into bytes. The first of two goes into the low half."""
    return codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes.contiguous()


def _split(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], 2).flatten(1) if bits == 4 else packed
