"""Hidden states as the tensors of a safetensors shard. On a host they keep their stored dtype."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Self, TypeVar

import torch
from torch import Tensor

from cachepipe.cache import compact_states
from cachepipe.cache.compact_states import ChannelStatistics
from cachepipe.cache.records import COMPACT_BITS, StatesRecord
from cachepipe.targets import ExactTargets, LMHead
from cachepipe.tensor_files import TensorInfo
from cachepipe.tensors import move

Result = TypeVar("Result")
_FLOATS = {"bf16/1": torch.bfloat16, "fp32/1": torch.float32}
ROW_SUFFIXES = ("", ".scale")  # of the tensors with a row for each token; the others hold for a whole shard


def row_bytes(record: StatesRecord) -> int:
    return sum(info.nbytes for suffix, info in layout(record, 1).items() if suffix in ROW_SUFFIXES)


def is_quantised(record: StatesRecord) -> bool:
    return record.codec not in _FLOATS


def layout(record: StatesRecord, rows: int) -> dict[str, TensorInfo]:
    """The tensors that store `rows` states, by the suffix of their names."""
    if not is_quantised(record):
        return {"": TensorInfo(_FLOATS[record.codec], (rows, record.width))}
    codes, channels = TensorInfo(torch.int8, (rows, record.width)), TensorInfo(torch.float32, (record.width,))
    if bits := COMPACT_BITS.get(record.codec):
        codes = TensorInfo(torch.uint8, (rows, compact_states.packed_width(record.width, bits)))
    return {"": codes, ".scale": TensorInfo(torch.float32, (rows,)), ".mean": channels, ".spread": channels}


def narrowed(states: Tensor, record: StatesRecord) -> Tensor:
    """Convert a teacher's states to the float dtype that stores them, on their device. The writer quantises."""
    return states if is_quantised(record) else states.to(_FLOATS[record.codec])


def encode_states(
    documents: list[Tensor],
    record: StatesRecord,
    device: torch.device | None = None,
    statistics: ChannelStatistics | None = None,
) -> list[dict[str, Tensor]]:
    """Encode the states [T, H] of a shard's documents: for each, its tensors by suffix. Both are on the CPU.

    int8 measures its `statistics` on these documents, unless the shard has some already.
    """
    if not is_quantised(record):
        return [{"": narrowed(states, record).contiguous()} for states in documents]
    if record.codec in COMPACT_BITS:
        raise ValueError(f"{record.codec} needs the cache's statistics: use encode_compact")
    return _quantising(lambda place: _encode_int8(documents, place, statistics), device)


def encode_compact(
    states: Tensor, record: StatesRecord, statistics: ChannelStatistics, device: torch.device | None = None
) -> dict[str, Tensor]:
    """Encode one document's states [T, H] in 4 or 2 bits. Unlike int8, that needs no other document."""
    bits = COMPACT_BITS[record.codec]
    return _quantising(
        lambda place: compact_states.encode(states.to(place, non_blocking=True), statistics, bits), device
    )


def _quantising(work: Callable[[torch.device], Result], device: torch.device | None) -> Result:
    """Do the work on `device` if that is a GPU with room, since a CPU core is several times too slow to keep up."""
    if device is not None and device.type == "cuda":
        # On a stream of its own, it does not wait for the batches that the teacher has queued.
        # The writer's thread must choose the GPU too, or leaving the stream would open a context on the first one.
        with suppress(torch.OutOfMemoryError), torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
            return work(device)
    return work(torch.device("cpu"))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the writer's CUDA stream. It is always the same one, since torch pools memory by stream."""
    return torch.cuda.Stream(device)


def _encode_int8(
    documents: list[Tensor], device: torch.device, statistics: ChannelStatistics | None
) -> list[dict[str, Tensor]]:
    """Quantise a shard's states to int8:

        z = (state - mean) / spread,   scale = max(|z|) / 127,   code = round(z / scale)

    `mean` and `spread` are each channel's, over the shard. Without them, a few huge channels would set every scale.
    """

    def on_device() -> Iterator[Tensor]:  # a document at a time, to leave the teacher its memory
        return (states.to(device, non_blocking=True) for states in documents)

    if statistics:
        mean, spread = statistics.mean.to(device), statistics.spread.to(device)
    else:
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
    bits: int | None = None  # of a compact codec

    def __getitem__(self, rows: Tensor) -> Self:
        """Select rows by their indices."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def by_document(self) -> list[dict[str, Tensor]]:
        """Return views of each document's tensors."""
        split = [each.split(self.lengths) if suffix in ROW_SUFFIXES else each for suffix, each in self.tensors.items()]
        return [dict(zip(self.tensors, views, strict=True)) for views in zip(*split, strict=True)]

    def decode(self, device: torch.device) -> Tensor:
        """Copy the stored bytes to a device, and make the states [rows, H] there. Quantised ones give fp32."""
        tensors = {suffix: move(tensor, device) for suffix, tensor in self.tensors.items()}
        rows = slice(None) if self.rows is None else move(self.rows, device)
        if ".scale" not in tensors:
            return tensors[""][rows]
        documents = move(torch.repeat_interleave(torch.tensor(self.lengths)), device)[rows]
        codes, scale = tensors[""][rows], tensors[".scale"][rows]
        if self.bits:
            states = compact_states.decode_standardised(codes, scale, tensors[".mean"].shape[1], self.bits)
        else:
            states = codes.float().mul_(scale[:, None])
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
