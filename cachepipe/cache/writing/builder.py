"""Build a shard from newly scored documents, and from documents that are copied from another cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cachepipe.cache.format import codec, states
from cachepipe.cache.format.compact_states import ChannelStatistics
from cachepipe.cache.format.records import COMPACT_BITS, Counts, Identity, StatesRecord, TargetsRecord, file_checksum
from cachepipe.cache.format.table import EncodedDocument, content_hash, document_checksum, write_table
from cachepipe.cache.format.token_cells import TokenCell, encode_cells
from cachepipe.cache.shard import states_checksum
from cachepipe.core.documents import Document, Tokenized
from cachepipe.core.images import Spans
from cachepipe.core.sparsify import SparseRows
from cachepipe.core.targets import ExactTargets, SparseTargets
from cachepipe.core.tensor_files import TensorInfo, write_tensors
from cachepipe.errors import CachepipeError, InputError

Item = TypeVar("Item")
ROW_OVERHEAD = 57  # bytes of the fixed columns and offsets that each document adds to the table
_SAMPLED_LOSS_TOKENS = 1024
_BATCH_BYTES = 2**26  # of the documents that are taken from an iterator and encoded together
_PASS_ENTRIES = 2**17  # of sparse targets in one call of a codec, with padding. Its arrays then stay in a CPU's cache.


def shard_overhead(identity: Identity) -> int:
    """Return a close upper bound on the bytes of a shard that belong to no document."""
    stored = identity.states().values()
    return 1850 + sum(420 + 8 * record.width if states.is_quantised(record) else 150 for record in stored)


def state_bytes(stored: Mapping[str, StatesRecord], documents: float, tokens: float, loss_tokens: float) -> float:
    """Return the bytes of the `stored` states and their checksums, for this many documents and tokens."""
    return sum(
        8 * documents + states.row_bytes(record) * (loss_tokens if name == "targets" else tokens)
        for name, record in stored.items()
    )


@dataclass(frozen=True)
class StoredDocument:
    """A document as another cache stores it, to be copied without decoding."""

    encoded: EncodedDocument
    states: dict[str, dict[str, Tensor]]  # name -> suffix -> tensor
    images: Spans = ()


@dataclass(frozen=True)
class PreparedDocument:
    """A document that is ready to join a shard."""

    encoded: EncodedDocument
    # By name: the stored tensors of a compact or copied state, or else its floats, which are encoded with the shard.
    states: Mapping[str, Tensor | dict[str, Tensor]]
    size: int  # the most bytes that it adds to a shard
    top_mass: float = 0.0  # summed over its loss tokens, unless it is copied
    copied: StoredDocument | None = None
    images: Spans = ()


def require_known_ids(documents: Sequence[Tokenized], vocab_size: int) -> None:
    """Refuse a token that is in the tokenizer but beyond the model's vocabulary."""
    for document in documents:
        if (largest := max(document.input_ids.max(), document.for_teacher.input_ids.max())) >= vocab_size:
            raise InputError(
                f"{document.source} holds token {largest}, and the teacher predicts only {vocab_size} tokens. "
                "Remove that token from the row."
            )


def encode_documents(documents: Sequence[Document], identity: Identity) -> list[EncodedDocument]:
    """Encode the documents' tokens and sparse targets as rows of the table. No row depends on the other documents."""
    input_ids = [document.input_ids.numpy() for document in documents]
    loss_masks = [document.loss_mask.numpy() for document in documents]
    tokens = encode_cells(documents, identity)
    sparse = [document.targets for document in documents if isinstance(document.targets, SparseTargets)]
    targets, rows = _encode_targets(sparse, identity.targets), []
    for document, ids, loss_mask, frame in zip(documents, input_ids, loss_masks, tokens, strict=True):
        loss_tokens = int(np.count_nonzero(loss_mask))
        per_token = [document.targets, document.policy and document.policy.logprobs]
        if loss_mask[0] or any(each is not None and len(each) != loss_tokens for each in per_token):
            raise CachepipeError(f"The targets of {document.source} do not line up with its loss mask.")
        encoded: EncodedDocument = {
            "source": document.source,
            "held_out": document.split == "eval",
            "length": len(ids),
            "loss_tokens": loss_tokens,
            "content_hash": content_hash(ids, loss_mask, document.images),
            "tokens": frame,
            "targets": next(targets) if isinstance(document.targets, SparseTargets) else b"",
        }
        encoded["checksum"] = document_checksum(encoded)
        rows.append(encoded)
    return rows


def _encode_targets(documents: Sequence[SparseTargets], record: TargetsRecord) -> Iterator[bytes]:
    """Yield the bytes of each document's targets."""

    def dtypes(targets: SparseTargets) -> list[torch.dtype | None]:
        return [getattr(getattr(targets, name), "dtype", None) for name in SparseRows._fields]

    # Joining unlike documents would lose the tensors that only some have, or change how the values are rounded.
    width = max((targets.ids.shape[1] for targets in documents), default=0)
    for _, alike in groupby(documents, dtypes):
        for group in _bounded_groups(alike, lambda targets: targets.ids.shape[0] * width, _PASS_ENTRIES):
            yield from codec.sparse_codec(record).encode(_join(group), [each.ids.shape[0] for each in group])


def _join(parts: Sequence[SparseTargets]) -> SparseTargets:
    """Join the rows of targets that have the same tensors, and pad the narrower ones.

    Unlike `cat_sparse` this uses numpy, since waking torch's threads would cost more than the encoding itself.
    """
    if len(parts) == 1:
        return parts[0]
    rows, width = sum(part.ids.shape[0] for part in parts), max(part.ids.shape[1] for part in parts)
    joined: dict[str, Any] = {}
    for name in SparseRows._fields:
        if getattr(parts[0], name) is None:
            continue
        arrays = [getattr(part, name).numpy() for part in parts]
        if all(array.shape[1:] == arrays[0].shape[1:] for array in arrays):
            values = np.concatenate(arrays)
        else:
            values, start = np.full((rows, width), -np.inf if name == "log_weights" else 0, arrays[0].dtype), 0
            for array in arrays:
                values[start : start + len(array), : array.shape[1]] = array
                start += len(array)
        joined[name] = torch.from_numpy(values)
    return replace(parts[0], **joined)


def _bounded_groups(items: Iterable[Item], cost: Callable[[Item], float], limit: int) -> Iterator[list[Item]]:
    """Group consecutive items. A group ends with the item that takes its summed cost to the `limit`."""
    group, total = [], 0.0
    for item in items:
        group.append(item)
        total += cost(item)
        if total >= limit:
            yield group
            group, total = [], 0.0
    if group:
        yield group


class ShardBuilder:
    """Collects documents in memory, and writes them as one shard.

    `prepare` and `add` are separate, so that the caller can start a new shard if a document would make this one too
    big. `size` is an upper bound on the shard's bytes so far. `device` quantises states, and compact layers need their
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
        self._states: dict[str, list[Tensor | dict[str, Tensor]]] = {name: [] for name in sorted(self._records)}
        self._copied: list[StoredDocument] = []
        self._top_mass = 0.0  # summed over the loss tokens of the other documents

    def prepare(self, documents: Iterable[Document | StoredDocument]) -> Iterator[PreparedDocument]:
        """Encode documents a batch at a time, and yield them in order. They may be added to this shard or another."""
        for batch in _bounded_groups(documents, self._held_bytes, _BATCH_BYTES):
            new = self._prepare_new([document for document in batch if isinstance(document, Document)])
            for each in batch:
                if isinstance(each, Document):
                    yield next(new)
                else:
                    yield PreparedDocument(each.encoded, each.states, self._size(each.encoded), 0, each, each.images)

    def _prepare_new(self, documents: Sequence[Document]) -> Iterator[PreparedDocument]:
        rows = encode_documents(documents, self.identity)
        layers = {f"hidden.{layer}": self._prepare_layer(documents, layer) for layer in self.identity.hidden}
        for index, (document, encoded) in enumerate(zip(documents, rows, strict=True)):
            named = {name: values[index] for name, values in layers.items()}
            if isinstance(document.targets, ExactTargets):
                named["targets"] = document.targets.states
            top_mass = _top_mass(document.targets) if isinstance(document.targets, SparseTargets) else 0.0
            yield PreparedDocument(encoded, named, self._size(encoded), top_mass, images=document.images)

    def _prepare_layer(self, documents: Sequence[Document], layer: str) -> Sequence[Tensor | dict[str, Tensor]]:
        """Check each document's states at a layer, and encode them if they are compact."""
        record, values = self.identity.hidden[layer], [document.hidden[layer] for document in documents]
        for document, each in zip(documents, values, strict=True):
            if each.shape != (len(document.input_ids), record.width):
                raise CachepipeError(f"The states of {document.source} at layer {layer} have the wrong shape.")
        # Compact states are encoded as they come, since as floats they would take up to 16 times the shard's size.
        if record.codec in COMPACT_BITS:
            return states.encode_states(values, record, self._device, self._statistics[layer])
        return values

    def _size(self, encoded: EncodedDocument) -> int:
        """Return the most bytes that a document adds to a shard."""
        size = ROW_OVERHEAD + len(encoded["source"].encode()) + len(encoded["tokens"]) + len(encoded["targets"])
        return size + int(state_bytes(self._records, 1, encoded["length"], encoded["loss_tokens"]))

    def _held_bytes(self, document: Document | StoredDocument) -> float:
        """Estimate the memory that a document takes in a batch, apart from the floats of quantised states."""
        if isinstance(document, StoredDocument):
            return self._size(document.encoded)
        tokens = document.input_ids.shape[0]
        sparse = 3 * document.targets.ids.nbytes if isinstance(document.targets, SparseTargets) else 0
        return 32 * tokens + sparse + state_bytes(self._records, 1, tokens, tokens)

    def can_take(self, document: PreparedDocument) -> bool:
        """Whether the document can join this shard unchanged. Quantised states share one set of statistics."""
        if not (document.copied and self._copied):
            return True
        return all(
            torch.equal(tensor, self._copied[0].states[name][suffix])
            for name, tensors in document.copied.states.items()
            for suffix, tensor in tensors.items()
            if suffix not in states.ROW_SUFFIXES
        )

    def add(self, document: PreparedDocument) -> None:
        """Add a document that `prepare` has yielded."""
        self.documents.append(document.encoded)
        self.size += document.size
        self._top_mass += document.top_mass
        for name, values in document.states.items():
            self._states[name].append(values)
        if document.copied:
            self._copied.append(document.copied)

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
        new = iter(states.encode_states(floats, self._records[name], self._device, statistics))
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
        cells = (
            TokenCell.split(each["tokens"], self.identity) for each in self.documents if self.identity.has_policies
        )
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
            sampled_by=Counter(cell.student_id for cell in cells if cell.policy),
        )


def _top_mass(targets: SparseTargets) -> float:
    """Sum the mass of each row's top tokens, which is 1 - tail mass = -expm1(log tail mass)."""
    return -float(np.expm1(targets.log_tail_mass.numpy().clip(max=0), dtype=float).sum())
