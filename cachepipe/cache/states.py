"""Hidden states as the tensors of a safetensors shard."""

import torch
from torch import Tensor

from cachepipe.cache.records import StatesRecord

_DTYPES = {"bf16/1": torch.bfloat16, "fp32/1": torch.float32, "int8/1": torch.int8}


def row_bytes(record: StatesRecord) -> int:
    return record.width * _DTYPES[record.codec].itemsize + (4 if record.codec == "int8/1" else 0)


def shapes(record: StatesRecord, rows: int) -> dict[str, tuple[torch.dtype, list[int]]]:
    """The tensors that store `rows` states, by the suffix of their names."""
    tensors = {"": (_DTYPES[record.codec], [rows, record.width])}
    if record.codec == "int8/1":
        channels = torch.float32, [record.width]
        tensors |= {".scale": (torch.float32, [rows]), ".mean": channels, ".spread": channels}
    return tensors


def encode_states(documents: list[Tensor], record: StatesRecord) -> dict[str, Tensor]:
    """The states [T, H] of a shard's documents, by the suffix of the tensors' names.

    int8 first standardises each channel over the shard, since a few huge channels would set every row's scale.
    """
    if record.codec != "int8/1":
        return {"": torch.cat([states.to(_DTYPES[record.codec]) for states in documents])}
    rows = max(1, sum(map(len, documents)))
    mean = (torch.stack([states.sum(0, dtype=torch.float64) for states in documents]).sum(0) / rows).float()
    squares = torch.stack([(states - mean).square().sum(0, dtype=torch.float64) for states in documents]).sum(0)
    spread = (squares / rows).sqrt().float().clamp(min=1e-20)
    values, scales = [], []
    for states in documents:
        standard = (states - mean) / spread
        scales.append(standard.abs().amax(1).clamp(min=1e-20) / 127)
        values.append(standard.div_(scales[-1][:, None]).round_().to(torch.int8))
    return {"": torch.cat(values), ".scale": torch.cat(scales), ".mean": mean, ".spread": spread}


def select_rows(tensors: dict[str, Tensor], rows: slice) -> dict[str, Tensor]:
    return {suffix: tensor[rows] if suffix in ("", ".scale") else tensor for suffix, tensor in tensors.items()}


def decode_states(tensors: dict[str, Tensor]) -> Tensor:
    """A new fp32 tensor [rows, H]."""
    states = tensors[""].to(torch.float32, copy=True)
    if ".scale" in tensors:
        states.mul_(tensors[".scale"][:, None]).mul_(tensors[".spread"]).add_(tensors[".mean"])
    return states
