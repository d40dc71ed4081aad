"""Read a cache's documents in their stored form, whole or truncated, so that a `Writer` can copy them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from cachepipe.cache.format.records import Identity
from cachepipe.cache.format.states import ROW_SUFFIXES
from cachepipe.cache.format.table import document_checksum
from cachepipe.cache.format.token_cells import TokenCell
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.reader import Entry, empty_states, load_packed
from cachepipe.cache.shard import Reading
from cachepipe.cache.store.local import LocalStore
from cachepipe.cache.writing.builder import StoredDocument, encode_documents
from cachepipe.core.documents import Document, Tokenized
from cachepipe.core.targets import SparseTargets


def reading_for(ledger: Ledger, share: float) -> Reading:
    """Choose how to read a unit, given the `share` of its documents that will be copied."""
    if share < 1 / 4:
        return "ranges"
    return "table" if isinstance(ledger.store, LocalStore) else "whole"


def read_states(entry: Entry) -> dict[str, dict[str, torch.Tensor]]:
    """Read and check the stored tensors of all of a document's states."""
    stored = {name: empty_states([entry], name).by_document()[0] for name in entry.shard.identity.states()}
    for name, tensors in stored.items():
        entry.shard.read_states(name, entry.number, tensors)
    return stored


def without_context(documents: Sequence[StoredDocument], identity: Identity) -> list[StoredDocument]:
    """Remove the teacher's view from documents of a cache that has context. Their targets are not touched."""
    new_identity, stripped = identity.storing(context=False, policies=identity.has_policies), []
    for document in documents:
        cell = TokenCell.split(document.encoded["tokens"], identity)
        encoded = document.encoded | {"tokens": cell.join(new_identity)}
        stripped.append(replace(document, encoded=encoded | {"checksum": document_checksum(encoded)}))
    return stripped


def read_stored(entry: Entry, max_length: int | None = None) -> StoredDocument | None:
    """Read and check a document, and keep its first `max_length` tokens. Returns None if none is a loss token.

    A target depends only on earlier tokens, so truncation leaves it valid. Decoded targets encode to the same values.
    """
    if max_length is None or entry.tokens <= max_length:
        return StoredDocument(entry.shard.table.document(entry.number), read_states(entry), entry.images())
    identity = entry.shard.identity
    packed = load_packed([entry], (), with_targets=identity.targets.sparse)
    whole = Tokenized(packed.input_ids.numpy(), packed.loss_mask.numpy(), entry.split, packed.sources[0])
    kept = replace(whole, images=entry.images()).first(max_length)
    if not (loss_tokens := int(kept.loss_mask.sum())):
        return None
    targets = packed.targets[:loss_tokens] if isinstance(packed.targets, SparseTargets) else None
    view, policy = entry.teacher_view(), packed.policy and packed.policy.first(loss_tokens)
    if (view := view and view.cut(loss_tokens)) and len(view.images) < len(kept.images):
        kept = kept.cut(loss_tokens)  # the view ends with its last loss token, and must have the same images
    [encoded] = encode_documents([Document.of(replace(kept, teacher_view=view, policy=policy), targets)], identity)
    states = read_states(entry)
    for name, tensors in states.items():
        for suffix in tensors.keys() & ROW_SUFFIXES:
            tensors[suffix] = tensors[suffix][: loss_tokens if name == "targets" else len(kept.input_ids)].clone()
    return StoredDocument(encoded, states, kept.images)
