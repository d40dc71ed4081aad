"""Building a shard, from documents that a teacher has scored and from those that another cache has stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cachepipe.cache import codec, states
from cachepipe.cache.compact_states import ChannelStatistics
from cachepipe.cache.records import COMPACT_BITS, Counts, Identity, StatesRecord, file_checksum
from cachepipe.cache.shard import states_checksum
from cachepipe.cache.table import EncodedDocument, content_hash, document_checksum, write_table
from cachepipe.documents import Document
from cachepipe.errors import CachepipeError
from cachepipe.targets import ExactTargets, SparseTargets
from cachepipe.tensor_files import TensorInfo, write_tensors

ROW_OVERHEAD = 57  # bytes of the fixed columns and offsets that each document adds to the table
_SAMPLED_LOSS_TOKENS = 1024


def shard_overhead(identity: Identity) -> int:
    """Return a close upper bound on the bytes of a shard that belong to no document."""
    stored = identity.states().values()
    return 1850 + sum(420 + 8 * record.width if states.is_quantised(record) else 150 for record in stored)


def state_bytes(stored: Mapping[str, StatesRecord], documents: float, tokens: float, loss_tokens: float) -> float:
    """Return the bytes that these states of so many documents and tokens take, with their checksums."""
    return sum(
        8 * documents + states.row_bytes(record) * (loss_tokens if name == "targets" else tokens)
        for name, record in stored.items()
    )


@dataclass(frozen=True)
class StoredDocument:
    """A document as another cache stores it, to be copied without decoding."""

    encoded: EncodedDocument
    states: dict[str, dict[str, Tensor]]  # name -> suffix -> tensor


def encode_document(document: Document, identity: Identity) -> EncodedDocument:
    """Encode a document's tokens and sparse targets as a row of the table."""
    input_ids, loss_mask = document.input_ids.numpy(), document.loss_mask.numpy()
    if loss_mask[0] or (document.targets is not None and len(document.targets) != loss_mask.sum()):
        raise CachepipeError(f"The targets of {document.source} do not line up with its loss mask.")
    encoded: EncodedDocument = {
        "source": document.source,
        "held_out": document.split == "eval",
        "length": len(input_ids),
        "loss_tokens": int(loss_mask.sum()),
        "content_hash": content_hash(input_ids, loss_mask),
        "tokens": codec.encode_tokens(input_ids, loss_mask),
        "targets": b"",
    }
    if identity.has_context:
        encoded["tokens"] = codec.join_context(encoded["tokens"], document.teacher_view)
    if isinstance(document.targets, SparseTargets):
        encoded["targets"] = codec.sparse_codec(identity.targets).encode(document.targets)
    encoded["checksum"] = document_checksum(encoded)
    return encoded


class ShardBuilder:
    """Collects documents in memory, and writes them as one shard.

    `encode` and `add` are separate, so that the caller can start a new shard if a document would make this one too big.
    `size` is an upper bound on the shard's bytes so far. `device` quantises states, and compact layers need their
    `statistics`.
    """

    def __init__(
        self,
        identity: Identity,
        device: torch.device | None = None,
        statistics: Mapping[str, ChannelStatistics] | None = None,
    ) -> None:
        self.identity, self._device, self._statistics = identity, device, statistics or {}
        self.documents: list[EncodedDocument] = []
        self.size = shard_overhead(identity)
        self._records = identity.states()
        # Each document's states: as floats, or as its stored tensors if it is compact or copied.
        self._states: dict[str, list[Tensor | dict[str, Tensor]]] = {name: [] for name in sorted(self._records)}
        self._copied: list[StoredDocument] = []
        self._top_mass = 0.0  # summed over the loss tokens of the other documents

    def encode(self, document: Document | StoredDocument) -> tuple[EncodedDocument, int]:
        """Encode a document's tokens and sparse targets. Also returns the most bytes that it adds to a shard."""
        encoded = document.encoded if isinstance(document, StoredDocument) else encode_document(document, self.identity)
        size = ROW_OVERHEAD + len(encoded["source"].encode()) + len(encoded["tokens"]) + len(encoded["targets"])
        return encoded, size + int(state_bytes(self._records, 1, encoded["length"], encoded["loss_tokens"]))

    def can_take(self, document: Document | StoredDocument) -> bool:
        """Whether the document can join this shard unchanged. Quantised states share one set of statistics."""
        if not (isinstance(document, StoredDocument) and self._copied):
            return True
        return all(
            torch.equal(tensor, self._copied[0].states[name][suffix])
            for name, tensors in document.states.items()
            for suffix, tensor in tensors.items()
            if suffix not in states.ROW_SUFFIXES
        )

    def add(self, document: Document | StoredDocument, encoded: EncodedDocument, size: int) -> None:
        """Add a document, together with what `encode` returned for it."""
        self.documents.append(encoded)
        self.size += size
        if isinstance(document, StoredDocument):
            self._copied.append(document)
            for name, tensors in document.states.items():
                self._states[name].append(tensors)
            return
        for layer, values in document.hidden.items():
            name, record = f"hidden.{layer}", self.identity.hidden[layer]
            if values.shape != (encoded["length"], record.width):
                raise CachepipeError(f"The states of {document.source} at layer {layer} have the wrong shape.")
            # Compact states are encoded as they come, since as floats they would take up to 16 times the shard's size.
            if record.codec in COMPACT_BITS:
                self._states[name].append(states.encode_compact(values, record, self._statistics[layer], self._device))
            else:
                self._states[name].append(values)
        if isinstance(document.targets, ExactTargets):
            self._states["targets"].append(document.targets.states)
        elif isinstance(document.targets, SparseTargets):
            self._top_mass += _top_mass(document.targets)

    def write(self, stem: Path) -> dict[Path, str]:
        """Write `stem`.arrow and, if there are states, `stem`.safetensors. Returns their paths and checksums."""
        infos: dict[str, TensorInfo] = {}
        pieces: dict[str, list[Tensor]] = {}
        # The states' checksums are computed only now, since int8 states depend on the whole shard.
        documents = [{**encoded, "state_checksums": b""} for encoded in self.documents]
        for name in self._states:
            record, stored = self._records[name], self._stored_states(name)
            for suffix, info in states.layout(record, sum(len(each[""]) for each in stored)).items():
                infos[name + suffix] = info
                pieces[name + suffix] = [
                    each[suffix] for each in stored[: None if suffix in states.ROW_SUFFIXES else 1]
                ]
            for encoded, tensors in zip(documents, stored, strict=True):
                encoded["state_checksums"] += states_checksum(tensors)
        table_path, states_path = stem.with_suffix(".arrow"), stem.with_suffix(".safetensors")
        write_table(documents, table_path)
        written = {table_path: file_checksum(table_path)}
        return written | ({states_path: write_tensors(states_path, infos, pieces.__getitem__)} if infos else {})

    def _stored_states(self, name: str) -> list[dict[str, Tensor]]:
        """Return each document's tensors of one state. New int8 states take the statistics of any copied ones."""
        floats = [each for each in self._states[name] if isinstance(each, Tensor)]
        copied = self._copied[0].states[name] if self._copied else {}
        statistics = ChannelStatistics(copied[".mean"], copied[".spread"]) if ".mean" in copied else None
        new = iter(states.encode_states(floats, self._records[name], self._device, statistics) if floats else ())
        return [next(new) if isinstance(each, Tensor) else each for each in self._states[name]]

    def _copied_top_mass(self) -> float:
        """Estimate the copied documents' summed top mass from a few, since decoding takes far longer than copying."""
        record, copied = self.identity.targets, [each.encoded for each in self._copied]
        if not (record.sparse and copied):
            return 0.0
        loss_tokens = sum(encoded["loss_tokens"] for encoded in copied)
        sample = copied[:: max(1, loss_tokens // _SAMPLED_LOSS_TOKENS)]
        frames, counts = ([encoded[column] for encoded in sample] for column in ("targets", "loss_tokens"))
        targets = codec.sparse_codec(record).decode(frames, counts, record)
        return _top_mass(targets) / len(targets) * int(loss_tokens)

    def counts(self) -> Counts:
        """Count the documents and tokens that were added."""
        held_out = [encoded for encoded in self.documents if encoded["held_out"]]
        return Counts(
            documents=len(self.documents),
            tokens=sum(encoded["length"] for encoded in self.documents),
            loss_tokens=sum(encoded["loss_tokens"] for encoded in self.documents),
            reused_documents=len(self._copied),
            eval_documents=len(held_out),
            eval_tokens=sum(encoded["length"] for encoded in held_out),
            eval_loss_tokens=sum(encoded["loss_tokens"] for encoded in held_out),
            longest_document=max(encoded["length"] for encoded in self.documents),
            head_mass_millionths=round((self._top_mass + self._copied_top_mass()) * 1e6),
        )


def _top_mass(targets: SparseTargets) -> float:
    """Sum the mass of each row's top tokens, which is 1 - tail mass = -expm1(log tail mass)."""
    return -float(np.expm1(targets.log_tail_mass.numpy().clip(max=0), dtype=float).sum())
