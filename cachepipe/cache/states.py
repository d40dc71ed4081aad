"""Hidden states as the tensors of a safetensors shard. On a host they keep their stored dtype."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from cachepipe.cache.records import StatesRecord
from cachepipe.targets import ExactTargets, LMHead
from cachepipe.tensor_files import TensorInfo
from cachepipe.tensors import move

_DTYPES = {"bf16/1": torch.bfloat16, "fp32/1": torch.float32, "int8/1": torch.int8}
ROW_SUFFIXES = ("", ".scale")  # of the tensors with a row for each token; the others hold for a whole shard


def row_bytes(record: StatesRecord) -> int:
    return record.width * _DTYPES[record.codec].itemsize + (4 if record.codec == "int8/1" else 0)


def layout(record: StatesRecord, rows: int) -> dict[str, TensorInfo]:
    """The tensors that store `rows` states, by the suffix of their names."""
    tensors = {"": TensorInfo(_DTYPES[record.codec], (rows, record.width))}
    if record.codec == "int8/1":
        channels = TensorInfo(torch.float32, (record.width,))
        tensors |= {".scale": TensorInfo(torch.float32, (rows,)), ".mean": channels, ".spread": channels}
    return tensors


def narrowed(states: Tensor, record: StatesRecord) -> Tensor:
    """Convert a teacher's states to the float dtype that stores them, on their device. int8 needs a whole shard."""
    return states if record.codec == "int8/1" else states.to(_DTYPES[record.codec])


def encode_states(
    documents: list[Tensor], record: StatesRecord, device: torch.device | None = None
) -> list[dict[str, Tensor]]:
    """Encode the states [T, H] of a shard's documents: for each, its tensors by suffix. Both are on the CPU.

    If `device` is a GPU it does int8's arithmetic, for which a CPU core is several times too slow to keep up with it.
    """
    if record.codec != "int8/1":
        return [{"": narrowed(states, record).contiguous()} for states in documents]
    if device is not None and device.type == "cuda":
        # On a stream of its own, it does not wait for the batches that the teacher has queued.
        # The writer's thread must choose the GPU too, or leaving the stream would open a context on the first one.
        with suppress(torch.OutOfMemoryError), torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
            return _encode_int8(documents, device)
    return _encode_int8(documents, torch.device("cpu"))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the writer's CUDA stream. It is always the same one, since torch pools memory by stream."""
    return torch.cuda.Stream(device)


def _encode_int8(documents: list[Tensor], device: torch.device) -> list[dict[str, Tensor]]:
    """Quantise a shard's states to int8:

        z = (state - mean) / spread,   scale = max(|z|) / 127,   code = round(z / scale)

    `mean` and `spread` are each channel's, over the shard. Without them, a few huge channels would set every scale.
    """

    def on_device() -> Iterator[Tensor]:  # a document at a time, to leave the teacher its memory
        return (states.to(device, non_blocking=True) for states in documents)

    rows = max(1, sum(map(len, documents)))
    mean = (torch.stack([states.sum(0, dtype=torch.float64) for states in on_device()]).sum(0) / rows).float()
    squares = torch.stack([(states - mean).square().sum(0, dtype=torch.float64) for states in on_device()]).sum(0)
    spread = (squares / rows).sqrt().float().clamp(min=1e-20)
    encoded, shared = [], {".mean": mean.cpu(), ".spread": spread.cpu()}
    for states in on_device():
        standard = (states - mean) / spread
        scale = standard.abs().amax(1).clamp(min=1e-20) / 127
        codes = standard.div_(scale[:, None]).round_().to(torch.int8)
        encoded.append({"": codes.cpu().contiguous(), ".scale": scale.cpu(), **shared})
    return encoded


@dataclass(frozen=True, eq=False)
class StoredStates:
    """The states of several documents back to back, still encoded. Selecting rows only notes which they are."""

    tensors: dict[str, Tensor]  # by suffix. Those that hold for a whole shard have a row for each document.
    lengths: list[int]
    rows: Tensor | None = None

    def __getitem__(self, rows: Tensor) -> Self:
        """Select rows by their indices."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def by_document(self) -> list[dict[str, Tensor]]:
        """Return views of each document's tensors."""
        split = [each.split(self.lengths) if suffix in ROW_SUFFIXES else each for suffix, each in self.tensors.items()]
        return [dict(zip(self.tensors, views, strict=True)) for views in zip(*split, strict=True)]

    def decode(self, device: torch.device) -> Tensor:
        """Copy the stored bytes to a device, and make the states [rows, H] there. int8 gives fp32."""
        tensors = {suffix: move(tensor, device) for suffix, tensor in self.tensors.items()}
        rows = slice(None) if self.rows is None else move(self.rows, device)
        if ".scale" not in tensors:
            return tensors[""][rows]
        documents = move(torch.repeat_interleave(torch.tensor(self.lengths)), device)[rows]
        states = tensors[""][rows].float().mul_(tensors[".scale"][rows, None])
        return states.mul_(tensors[".spread"][documents]).add_(tensors[".mean"][documents])


@dataclass(frozen=True, eq=False)
class StoredTargets:
    """Exact targets whose states are still encoded."""

    states: StoredStates
    lm_head: LMHead
    temperature: float

    def __getitem__(self, rows: Tensor) -> Self:
        return replace(self, states=self.states[rows])

    def to(self, device: torch.device) -> ExactTargets:
        return ExactTargets(self.states.decode(device), self.lm_head, self.temperature, len(self.lm_head.weight))
