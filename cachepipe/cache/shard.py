"""Building a shard from documents, and reading one back.

A shard is an Arrow table of encoded documents (table.py) and, if the cache holds hidden states or exact targets, a
safetensors file of states beside it (states.py).
"""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from cachepipe.cache import codec, states
from cachepipe.cache.assets import LazyLMHead
from cachepipe.cache.compact_states import ChannelStatistics
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.mirror import checked_path
from cachepipe.cache.ranges import open_checked, open_ranges
from cachepipe.cache.records import Counts, Identity, ShardRecord, StatesRecord, damaged, file_checksum
from cachepipe.cache.store.local import LocalStore
from cachepipe.cache.table import EncodedDocument, Table, document_checksum, load_table, write_table
from cachepipe.documents import Document
from cachepipe.errors import CachepipeError, first_line
from cachepipe.targets import ExactTargets, SparseTargets
from cachepipe.tensor_files import ReadInto, TensorInfo, bytes_of, read_header, write_tensors

ROW_OVERHEAD = 57  # bytes of the fixed columns and offsets that each document adds to the table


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
        self._states: dict[str, list[Tensor]] = {name: [] for name in sorted(identity.states())}
        # Compact states are encoded as they come, since as floats they would take up to 16 times the shard's size.
        self._compact: dict[str, list[dict[str, Tensor]]] = {f"hidden.{each}": [] for each in identity.compact_layers()}
        self._top_mass = 0.0  # summed over the loss tokens

    def encode(self, document: Document) -> tuple[EncodedDocument, int]:
        """Encode a document's tokens and sparse targets. Also returns the most bytes that it adds to a shard."""
        input_ids, loss_mask = document.input_ids.numpy(), document.loss_mask.numpy()
        if loss_mask[0] or (document.targets is not None and len(document.targets) != loss_mask.sum()):
            raise CachepipeError(f"The targets of {document.source} do not line up with its loss mask.")
        encoded: EncodedDocument = {
            "source": document.source,
            "held_out": document.split == "eval",
            "length": len(input_ids),
            "loss_tokens": int(loss_mask.sum()),
            "content_hash": xxhash.xxh3_64_intdigest(input_ids.astype("<u4").tobytes() + loss_mask.tobytes()),
            "tokens": codec.encode_tokens(input_ids, loss_mask),
            "targets": b"",
        }
        if self.identity.has_context:
            encoded["tokens"] = codec.join_context(encoded["tokens"], document.teacher_view)
        if isinstance(document.targets, SparseTargets):
            encoded["targets"] = codec.sparse_codec(self.identity.targets).encode(document.targets)
        encoded["checksum"] = document_checksum(encoded)
        size = ROW_OVERHEAD + len(document.source.encode()) + len(encoded["tokens"]) + len(encoded["targets"])
        return encoded, size + int(state_bytes(self.identity.states(), 1, encoded["length"], encoded["loss_tokens"]))

    def add(self, document: Document, encoded: EncodedDocument, size: int) -> None:
        """Add a document, together with what `encode` returned for it."""
        self.documents.append(encoded)
        self.size += size
        for layer, values in document.hidden.items():
            name, record = f"hidden.{layer}", self.identity.hidden[layer]
            if values.shape != (encoded["length"], record.width):
                raise CachepipeError(f"The states of {document.source} at layer {layer} have the wrong shape.")
            if name in self._compact:
                self._compact[name].append(states.encode_compact(values, record, self._statistics[layer], self._device))
            else:
                self._states[name].append(values)
        if isinstance(document.targets, ExactTargets):
            self._states["targets"].append(document.targets.states)
        elif isinstance(document.targets, SparseTargets):
            # top mass = 1 - tail mass = -expm1(log tail mass)
            self._top_mass -= float(np.expm1(document.targets.log_tail_mass.numpy().clip(max=0), dtype=float).sum())

    def write(self, stem: Path) -> dict[Path, str]:
        """Write `stem`.arrow and, if there are states, `stem`.safetensors. Returns their paths and checksums."""
        infos: dict[str, TensorInfo] = {}
        pieces: dict[str, list[Tensor]] = {}
        # The states' checksums are computed only now, since int8 states depend on the whole shard.
        documents = [{**encoded, "state_checksums": b""} for encoded in self.documents]
        for name, by_document in self._states.items():
            record = self.identity.states()[name]
            stored = self._compact.get(name) or states.encode_states(by_document, record, self._device)
            for suffix, info in states.layout(record, sum(len(each[""]) for each in stored)).items():
                infos[name + suffix] = info
                pieces[name + suffix] = [
                    each[suffix] for each in stored[: None if suffix in states.ROW_SUFFIXES else 1]
                ]
            for encoded, tensors in zip(documents, stored, strict=True):
                encoded["state_checksums"] += _states_checksum(tensors)
        table_path, states_path = stem.with_suffix(".arrow"), stem.with_suffix(".safetensors")
        write_table(documents, table_path)
        written = {table_path: file_checksum(table_path)}
        return written | ({states_path: write_tensors(states_path, infos, pieces.__getitem__)} if infos else {})

    def counts(self) -> Counts:
        """Count the documents and tokens that were added."""
        held_out = [encoded for encoded in self.documents if encoded["held_out"]]
        return Counts(
            documents=len(self.documents),
            tokens=sum(encoded["length"] for encoded in self.documents),
            loss_tokens=sum(encoded["loss_tokens"] for encoded in self.documents),
            eval_documents=len(held_out),
            eval_tokens=sum(encoded["length"] for encoded in held_out),
            eval_loss_tokens=sum(encoded["loss_tokens"] for encoded in held_out),
            longest_document=max(encoded["length"] for encoded in self.documents),
            head_mass_millionths=round(self._top_mass * 1e6),
        )


Reading = Literal["whole", "fresh", "ranges"]


class Shard:
    """An open shard. `held_out`, `lengths`, `loss_tokens` and `content_hashes` have a value for each document.

    A document is checked against its own checksums when it is read. How much else is read depends on `reading`:

    - "whole": each file is checked whole on its first use, a remote one through a local copy
    - "fresh": the same, but a local copy is not trusted
    - "ranges": only the index, and then the bytes of each document that is asked for
    """

    def __init__(self, ledger: Ledger, record: ShardRecord, lm_head: LazyLMHead, reading: Reading = "whole") -> None:
        self.store, self.identity = ledger.store, ledger.plan.identity
        self.record, self.lm_head, self.reading = record, lm_head, reading
        self.url = self.store.url(record.table.name)
        self._state_records = self.identity.states()
        document_bytes = (record.table.size + (record.states.size if record.states else 0)) // max(1, record.documents)
        if reading == "ranges":
            read = partial(_read_range, open_ranges(self.store, record.table))
            keep_bytes = document_bytes // 16  # a column that is this small costs less than a request for each cell
            self.table = Table(read, record.table.size, self.url, documents=record.documents, keep_bytes=keep_bytes)
        else:
            with checked_path(self.store, record.table, fresh=reading == "fresh") as path:
                self.table = load_table(path, self.url, documents=record.documents)
        self.is_remote = reading == "ranges" and not isinstance(self.store, LocalStore)  # each read is a request
        # How many of its documents are worth reading at once: to overlap requests, or to hash on several cores.
        self.read_threads = 16 if self.is_remote else 4 if document_bytes > 2**20 else 1
        self.held_out = self.table.column("held_out")
        self.lengths = self.table.column("length").astype(np.int64)
        self.loss_tokens = self.table.column("loss_tokens").astype(np.int64)
        if not ((self.loss_tokens < self.lengths) & (self.lengths <= codec.MAX_DOCUMENT_TOKENS)).all():
            raise damaged(self.url, "has an impossible index")
        # For each stored state, the row at which each document starts, and then the number of rows.
        rows = {name: self.loss_tokens if name == "targets" else self.lengths for name in self._state_records}
        self._starts = {name: np.concatenate([[0], np.cumsum(counts)]) for name, counts in rows.items()}
        self._states: tuple[ReadInto, dict[str, TensorInfo], dict[str, Tensor]] | None = None
        self._opening = threading.Lock()

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def content_hashes(self) -> NDArray[np.uint64]:
        return self.table.column("content_hash")

    def source(self, number: int) -> str:
        """Return where a document came from, such as "chats.jsonl:12"."""
        return str(self.table.cell("source", number))

    def read_states(self, name: str, number: int, out: dict[str, Tensor]) -> None:
        """Read and check one state of a document: "hidden.<layer>" or "targets". `out` has its tensors, by suffix."""
        read_into, infos, shared = self.open_states()
        rows = slice(*self._starts[name][number : number + 2].tolist())
        for suffix, tensor in out.items():
            if suffix in states.ROW_SUFFIXES:
                infos[name + suffix][rows].read(read_into, tensor)
                continue
            if name + suffix not in shared:
                shared[name + suffix] = infos[name + suffix].read(read_into)
            tensor.copy_(shared[name + suffix])
        offset = 8 * sorted(self._state_records).index(name)  # 8 bytes for each state, in the order of their names
        if _states_checksum(out) != self.table.cell("state_checksums", number)[offset : offset + 8]:
            assert self.record.states
            with checked_path(self.store, self.record.table):  # the damage may be in the checksum itself
                raise damaged(self.store.url(self.record.states.name), f"fails the checksum of document {number}")

    def statistics(self, layer: str) -> ChannelStatistics:
        """Read the channel statistics of a quantised layer. The shard must be open whole, so that they are checked."""
        read_into, infos, _ = self.open_states()
        return ChannelStatistics(*(infos[f"hidden.{layer}.{key}"].read(read_into) for key in ("mean", "spread")))

    def open_states(self) -> tuple[ReadInto, dict[str, TensorInfo], dict[str, Tensor]]:
        """Open the file of states, once. Returns its reader, its tensors, and a place for those that rows share."""
        with self._opening:
            if self._states is None:
                self._states = *self._open_states(), {}
            return self._states

    def _open_states(self) -> tuple[ReadInto, dict[str, TensorInfo]]:
        if (file := self.record.states) is None:
            raise damaged(self.url, "has no hidden states beside it")
        if self.reading == "ranges":
            read_into = open_ranges(self.store, file)
        else:
            read_into = open_checked(self.store, file, fresh=self.reading == "fresh")
        try:
            infos = read_header(read_into, file.size)
        except CachepipeError:
            raise
        except ValueError as error:
            raise damaged(self.store.url(file.name), f"is not a safetensors file: {first_line(error)}") from None
        for name, record in self._state_records.items():
            for suffix, expected in states.layout(record, int(self._starts[name][-1])).items():
                if name + suffix not in infos or replace(infos[name + suffix], offset=0) != expected:
                    raise damaged(self.store.url(file.name), f"does not hold {name + suffix} as its table describes it")
        return read_into, infos


def _read_range(read_into: ReadInto, start: int, stop: int) -> memoryview:
    read_into(start, buffer := memoryview(bytearray(stop - start)))
    return buffer


def _states_checksum(tensors: dict[str, Tensor]) -> bytes:
    """Hash the stored tensors of one document's state into 8 bytes."""
    digest = xxhash.xxh3_64()
    for suffix in sorted(tensors):
        digest.update(bytes_of(tensors[suffix]))
    return digest.intdigest().to_bytes(8, "little")
