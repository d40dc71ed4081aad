"""Reading documents from a cache.

`UnitReader` opens a unit's shards and gives an `Entry` for each document, without decoding any. `load_packed` decodes
many entries at once, which is how training reads. `Cache` is the public API, which decodes one `Document` at a time.
"""

import operator
import os
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, count, pairwise, repeat, zip_longest
from typing import Any, NamedTuple, SupportsIndex, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachepipe.cache.assets import LazyLMHead, cached_tokenizer, read_embeddings, read_lm_head
from cachepipe.cache.format import codec, states
from cachepipe.cache.format.packing import sums_of_runs
from cachepipe.cache.format.records import COMPACT_BITS, Commit, Counts, damaged
from cachepipe.cache.format.states import StoredStates, StoredTargets
from cachepipe.cache.format.table import EncodedDocument, content_hash
from cachepipe.cache.format.token_cells import StoredImage, TokenCell, decode_policy
from cachepipe.cache.images import read_image
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.cache.shard import Reading, Shard
from cachepipe.cache.sharing import local_teacher
from cachepipe.cache.store.base import Store
from cachepipe.config.storage import StorageSettings
from cachepipe.core.documents import Document, Policy, Split, Tokenized
from cachepipe.core.images import Image, ImageSpan, Spans, check_spans
from cachepipe.core.targets import ExactTargets, LMHead, SparseTargets
from cachepipe.results.caching import CacheResult
from cachepipe.runtime.background import map_ahead

_CPU = torch.device("cpu")
_OPEN_UNITS = 16  # how many units a `Cache` keeps open for indexing
_OPEN_INDEXES = 64


@dataclass(frozen=True, eq=False)
class Packed:
    """Several documents, back to back. Their states stay encoded until they reach their device.

    `targets` has a row for each t where `loss_mask[t]` is true, as in a `Document`. The mask is false at the start of
    each document, so no target is ever paired with a state of the document before.
    """

    input_ids: Tensor  # [T] int64
    loss_mask: Tensor  # [T] bool
    sources: list[str]
    targets: SparseTargets | StoredTargets | None
    hidden: dict[str, StoredStates]  # layer -> [T, H]
    policy: Policy | None = None  # of all loss tokens, if one student sampled them
    images: Sequence[Spans] = ()  # each document's, if the cache has images

    def documents(self, lengths: Sequence[int]) -> list[Tokenized]:
        """Return views of the documents, which have these lengths. Their splits are not known here."""
        ends = np.cumsum(lengths)[:-1]
        columns = np.split(self.input_ids.numpy(), ends), np.split(self.loss_mask.numpy(), ends), self.sources
        rows = zip_longest(*columns, self.images)
        return [Tokenized(ids, mask, "train", source, images=images or ()) for ids, mask, source, images in rows]


class Entry(NamedTuple):
    """A reference to one document of an open shard, with its sizes. Nothing is decoded until it is loaded."""

    shard: Shard
    number: int  # within the shard
    tokens: int
    loss_tokens: int
    held_out: bool  # in the eval split

    @property
    def split(self) -> Split:
        return "eval" if self.held_out else "train"

    def load(self, hidden_layers: Collection[str] | None = None) -> Document:
        """Decode the document, with the hidden states of `hidden_layers`, or of all stored layers if that is None."""
        packed = load_packed([self], self.shard.identity.hidden if hidden_layers is None else hidden_layers)
        targets = None if packed.targets is None else packed.targets.to(_CPU)
        if isinstance(targets, ExactTargets):
            targets = replace(targets, states=targets.states.float())
        hidden = {layer: stored.decode(_CPU).float() for layer, stored in packed.hidden.items()}
        beside = self.teacher_view(), packed.policy, next(iter(packed.images), ())
        return Document(packed.input_ids, packed.loss_mask, self.split, packed.sources[0], targets, hidden, *beside)

    def tokenized(self) -> Tokenized:
        """Decode only the document's tokens and loss mask."""
        packed = load_packed([self], (), with_targets=False)
        input_ids, loss_mask = packed.input_ids.numpy(), packed.loss_mask.numpy()
        beside = self.teacher_view(), None, packed.policy, next(iter(packed.images), ())
        return Tokenized(input_ids, loss_mask, self.split, packed.sources[0], *beside)

    def images(self) -> Spans:
        """Return the document's images without decoding it. They are checked only when it is loaded."""
        if not self.shard.identity.has_images:
            return ()
        with suppress(ValueError):
            return self._spans(self.shard.table.cell("tokens", self.number))
        return self.tokenized().images  # this names the damage

    def _spans(self, cell: bytes) -> Spans:
        return stored_spans(self.shard.store, TokenCell.split(cell, self.shard.identity).images)

    def teacher_view(self) -> Tokenized | None:
        """Decode what the teacher read, if that was more than the document. Training never needs it."""
        if not self.shard.identity.has_context:
            return None
        encoded = self.shard.table.document(self.number)
        try:
            own, frame, length, _, stored = TokenCell.split(encoded["tokens"], self.shard.identity)
            if not length:
                return None
            input_ids, loss_mask = codec.decode_tokens([own, frame], [self.tokens, length])
            learned, view = input_ids[loss_mask], slice(self.tokens, None)
            if not np.array_equal(learned[: self.loss_tokens], learned[self.loss_tokens :]):
                raise ValueError("the teacher's view learns other tokens")
            if input_ids.max() >= self.shard.identity.targets.vocab_size:
                raise ValueError("the teacher's view does not match the vocabulary")
            pairs = zip(stored_spans(self.shard.store, stored), stored, strict=True)
            check_spans(
                images := tuple(span.moved(each.view_start - each.start) for span, each in pairs), loss_mask[view]
            )
        except ValueError as error:
            raise damaged(self.shard.url, f"has a bad document {self.number}: {error}") from None
        return Tokenized(input_ids[view], loss_mask[view], self.split, encoded["source"], images=images)


def stored_spans(store: Store, images: Sequence[StoredImage]) -> Spans:
    """Return a document's spans. An image's file is read, and checked, only when its bytes are needed."""

    def span(stored: StoredImage) -> ImageSpan:
        read = partial(read_image, store, key := stored.key.hex(), stored.size)
        return ImageSpan(Image(key, stored.size, stored.width, stored.height, read), stored.start, stored.stop)

    return tuple(map(span, images))


def entries_of(shards: Iterable[Shard]) -> list[Entry]:
    """List the documents of some shards, in order."""
    entries: list[Entry] = []
    for shard in shards:
        columns = shard.lengths.tolist(), shard.loss_tokens.tolist(), shard.held_out.tolist()
        entries += map(Entry, repeat(shard), count(), *columns)
    return entries


def load_packed(
    entries: Sequence[Entry], hidden_layers: Collection[str], *, with_targets: bool = True, pin: bool = False
) -> Packed:
    """Read, check and decode one or more documents, with the hidden states of `hidden_layers`.

    The documents must be of one cache, and may be from any of its shards. With `pin`, states are read directly into
    pinned memory.
    """
    first = entries[0].shard
    record, names = first.identity.targets, [f"hidden.{layer}" for layer in hidden_layers]
    names += ["targets"] * (with_targets and record.kind == "exact")
    stored = {name: empty_states(entries, name, pin=pin) for name in names}
    parts = {name: each.by_document() for name, each in stored.items()}

    def read(index: int) -> EncodedDocument:
        shard, number = entries[index][:2]
        document = shard.table.document(number)
        for name in names:
            shard.read_states(name, number, parts[name][index])
        return document

    threads = first.read_threads if len(entries) > 1 and (names or first.reading == "ranges") else 1
    encoded = list(map_ahead(read, range(len(entries)), threads))
    targets: SparseTargets | StoredTargets | None = None
    policy, images = None, list[Spans]()
    try:
        input_ids, loss_mask = decode_documents(entries, encoded)
        if first.identity.has_images:
            images = [entry._spans(each["tokens"]) for entry, each in zip(entries, encoded, strict=True)]
            for spans, own in zip(images, loss_mask.split([entry.tokens for entry in entries]), strict=True):
                check_spans(spans, own.numpy())
        if first.identity.has_policies:
            cells = [TokenCell.split(each["tokens"], first.identity) for each in encoded]
            policy = decode_policy(cells, [entry.loss_tokens for entry in entries])
        if with_targets and record.sparse:
            frames = [each["targets"] for each in encoded]
            targets = codec.sparse_codec(record).decode(frames, [entry.loss_tokens for entry in entries], record)
    except ValueError as error:
        *others, last = entries
        # Decode the documents one by one, so that the bad one raises with its number. Otherwise it is the last one.
        for entry in others:
            load_packed([entry], (), with_targets=with_targets)
        raise damaged(last.shard.url, f"has a bad document {last.number}: {error}") from None
    if "targets" in stored:
        targets = StoredTargets(stored["targets"], first.lm_head.loaded, record.temperature)
    hidden = {layer: stored[f"hidden.{layer}"] for layer in hidden_layers}
    return Packed(input_ids, loss_mask, [each["source"] for each in encoded], targets, hidden, policy, images)


def read_tokens(entries: Sequence[Entry], *, whole_columns: bool = False) -> list[NDArray[np.int64]]:
    """As `read_documents`, but return only the `keyed_ids`."""
    return [each.keyed_ids for each in read_documents(entries, whole_columns=whole_columns)]


def read_documents(entries: Sequence[Entry], *, whole_columns: bool = False) -> list[Tokenized]:
    """Read and check only the tokens, masks and spans of documents, which may be from several caches.

    With `whole_columns`, a shard that is read by ranges gives all its tokens in one request, and keeps them. That suits
    a caller that needs the tokens of many more documents than it loads.
    """
    shards = list({entry.shard: None for entry in entries})
    threads = max(shard.read_threads if shard.is_remote else 1 for shard in shards)
    list(map_ahead(lambda shard: shard.table.keep_column("tokens"), shards if whole_columns else [], threads))
    cells = list(
        map_ahead(lambda each: each.shard.table.cell("tokens", each.number), entries, 1 if whole_columns else threads)
    )
    lengths = [entry.tokens for entry in entries]
    with suppress(ValueError):
        pairs = zip(entries, cells, strict=True)
        parts = [TokenCell.split(cell, entry.shard.identity) for entry, cell in pairs]
        input_ids, loss_mask = codec.decode_tokens([each.frame for each in parts], lengths)
        documents = []
        for entry, part, (start, stop) in zip(entries, parts, pairwise([0, *accumulate(lengths)]), strict=True):
            check_spans(images := stored_spans(entry.shard.store, part.images), loss_mask[start:stop])
            documents.append(Tokenized(input_ids[start:stop], loss_mask[start:stop], entry.split, "", images=images))
        hashes = [content_hash(each.input_ids, each.loss_mask, each.images) for each in documents]
        if hashes == [int(entry.shard.content_hashes[entry.number]) for entry in entries]:
            return documents
    return [entry.tokenized() for entry in entries]  # this checks whole documents, and names a damaged one


def decode_documents(entries: Sequence[Entry], encoded: Sequence[EncodedDocument]) -> tuple[Tensor, Tensor]:
    """Decode the documents' ids [T] and loss masks [T], and check them against the index and the vocabulary."""
    lengths = [entry.tokens for entry in entries]
    frames = [TokenCell.split(each["tokens"], entries[0].shard.identity).frame for each in encoded]
    input_ids, loss_mask = codec.decode_tokens(frames, lengths)
    counts_match = sums_of_runs(loss_mask, lengths).tolist() == [entry.loss_tokens for entry in entries]
    if not counts_match or input_ids.max() >= entries[0].shard.identity.targets.vocab_size:
        raise ValueError("its tokens do not match its index or the vocabulary")
    return torch.from_numpy(input_ids), torch.from_numpy(loss_mask)


def empty_states(entries: Sequence[Entry], name: str, *, pin: bool = False) -> StoredStates:
    """Allocate the tensors into which these documents' states are read."""
    lengths = [entry.loss_tokens if name == "targets" else entry.tokens for entry in entries]
    record, tensors = entries[0].shard.identity.states()[name], {}
    for suffix, info in states.layout(record, sum(lengths)).items():
        shape = info.shape if suffix in states.ROW_SUFFIXES else (len(entries), *info.shape)
        tensors[suffix] = torch.empty(shape, dtype=info.dtype, pin_memory=pin)
    return StoredStates(tensors, lengths, bits=COMPACT_BITS.get(record.codec))


class UnitReader:
    """Opens the units of one cache. Its shards share one copy of the teacher's output layer."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._lm_head = LazyLMHead(ledger)

    def shards(self, commit: Commit, reading: Reading = "whole") -> list[Shard]:
        """Open the shards that a commit lists.

        An index that was read by ranges has no checksum, so it must add up to the commit's counts. If it does not, or
        if the store cannot read ranges, the whole files are read and checked, which identifies any damaged file.
        """
        if reading == "ranges" and self.ledger.store.reads_ranges():
            shards = [Shard(self.ledger, record, self._lm_head, reading) for record in commit.shards]
            if index_matches(shards, commit.counts):
                return shards
        whole: Reading = "whole" if reading == "ranges" else reading
        return [Shard(self.ledger, record, self._lm_head, whole) for record in commit.shards]

    def entries(self, unit: int) -> list[Entry] | None:
        """List a unit's documents in source order, or return None past the last unit. Waits if the cache is growing."""
        commit = self.ledger.wait_for_commit(unit)
        return None if commit is None else entries_of(self.shards(commit))


def index_matches(shards: Sequence[Shard], counts: Counts) -> bool:
    """Whether the indexes of a unit's shards add up to its counts."""
    return (
        sum(shard.lengths.sum() for shard in shards),
        sum(shard.loss_tokens.sum() for shard in shards),
        sum(shard.lengths[shard.held_out].sum() for shard in shards),
    ) == (counts.tokens, counts.loss_tokens, counts.eval_tokens)


class Cache:
    """A finished cache as a map-style dataset of `Document`s. It has all splits, in source order."""

    def __init__(self, ledger: Ledger) -> None:
        self._starts = [0, *accumulate(ledger.require_manifest().unit_documents)]
        self.ledger, self._reader = ledger, UnitReader(ledger)
        self._cached_entries = lru_cache(_OPEN_UNITS)(self._reader.entries)

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: SupportsIndex) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> list[Document]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Document | list[Document]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no document {number} in a cache of {len(self)}.")
        number %= len(self)
        unit = bisect_right(self._starts, number) - 1
        entries = self._cached_entries(unit) or []
        return entries[number - self._starts[unit]].load()

    def __iter__(self) -> Iterator[Document]:
        for unit in range(len(self._starts) - 1):
            for entry in self._reader.entries(unit) or []:
                yield entry.load()

    @property
    def location(self) -> str:
        """The cache's folder or URL."""
        return self.ledger.store.location

    @property
    def teacher(self) -> str | None:
        """The teacher's Hub id or folder, or None if the cache names no teacher."""
        teacher = local_teacher(self.ledger.plan)
        return teacher.name if teacher else None

    @cached_property
    def tokenizer(self) -> Any:
        """The cache's transformers tokenizer, with its chat template. It is loaded on first use, and runs no code."""
        return cached_tokenizer(self.ledger)

    @property
    def counts(self) -> CacheResult:
        """The numbers of documents, tokens, bytes and dropped rows, as `build_cache` returns them."""
        return self.ledger.summary()

    def lm_head(self) -> LMHead:
        """Read the teacher's output layer, from a cache that was made with --hidden or --exact."""
        return read_lm_head(self.ledger)

    def embeddings(self) -> Tensor:
        """Read the teacher's input embeddings [V, H], from a cache that was made with --hidden."""
        return read_embeddings(self.ledger)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the open shards and the tokenizer, so that each DataLoader worker opens them itself."""
        return Cache, (self.ledger,)

    def __repr__(self) -> str:
        return f"<Cache of {len(self)} documents at {self.location}>"


def open_cache(
    manifest: str | os.PathLike[str] | CacheResult, *, storage_options: Mapping[str, Any] | None = None
) -> Cache:
    """Open a finished cache from its manifest file, folder or URL, or from the result of the function that wrote it.

    No shard is read until a document is requested.
    """
    location = manifest.location if isinstance(manifest, CacheResult) else manifest
    return Cache(open_ledger(location, StorageSettings(options=dict(storage_options or {}))))


class CacheSplit:
    """The documents of one split, in source order, without their hidden states.

    Unlike a `Cache`, it reads only a unit's index and the document itself, and never a whole shard.
    """

    def __init__(self, ledger: Ledger, split: Split, starts: list[int] | None = None) -> None:
        self.ledger, self._split, self._reader = ledger, split, UnitReader(ledger)
        self._starts = starts or [0, *accumulate(self._sizes())]
        self._entries = lru_cache(_OPEN_INDEXES)(self._open)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Document:
        number = range(len(self))[index]
        unit = bisect_right(self._starts, number) - 1
        return self._entries(unit)[number - self._starts[unit]].load(hidden_layers=())

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheSplit, (self.ledger, self._split, self._starts)

    def _sizes(self) -> list[int]:
        commits = map_ahead(self.ledger.find_commit, self.ledger.committed_units(), self.ledger.store.threads)
        counts = (commit.counts for commit in commits if commit)
        return [
            each.eval_documents if self._split == "eval" else each.documents - each.eval_documents for each in counts
        ]

    def _open(self, unit: int) -> list[Entry]:
        commit = self.ledger.find_commit(unit)
        assert commit
        return [entry for entry in entries_of(self._reader.shards(commit, "ranges")) if entry.split == self._split]
