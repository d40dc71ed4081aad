"""`cache --reuse`: check that an older cache has this teacher's targets, and copy the documents that it has."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cachepipe.cache.assets import read_statistics
from cachepipe.cache.format.records import ROUTE_KEY, Identity
from cachepipe.cache.format.table import EncodedDocument, document_checksum
from cachepipe.cache.format.token_cells import TokenCell, encode_policies
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.cache.lookup import DocumentIndex
from cachepipe.cache.reader import Entry, UnitReader, decode_documents, entries_of
from cachepipe.cache.sharing import local_teacher
from cachepipe.cache.store.local import LocalStore
from cachepipe.cache.writing.builder import StoredDocument
from cachepipe.cache.writing.copying import read_states, reading_for
from cachepipe.cache.writing.output import CacheOutput
from cachepipe.cache.writing.producer import Batch
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import CacheSettings
from cachepipe.core.documents import Document, Tokenized
from cachepipe.core.images import Spans
from cachepipe.errors import InputError
from cachepipe.producers.teacher.base import Scorer, TeacherAssets, Upcoming
from cachepipe.runtime.background import map_ahead
from cachepipe.runtime.output import differences

log = logging.getLogger(__name__)
# Prefixes of the keys in an identity's `data` that only choose rows and splits, and change no document's tokens.
_NOT_OF_TOKENS = (
    "sources.",
    "max_rows",
    "max_tokens",
    "shuffle",
    "seed",
    "eval_fraction",
    "when_exhausted",
    "selection",
    ROUTE_KEY,
)


def open_reused(recipe: Recipe, output: CacheOutput) -> Ledger | None:
    """Open the cache that --reuse names, which need not be finished. Returns None if the new cache is finished."""
    existing = output.existing
    if existing and existing.manifest:
        return None
    if not recipe.cache.reuse:
        for parent in existing.plan.parents if existing else ():
            log.warning(
                "This cache was begun with --reuse %s. Without it, the teacher scores all that is left.", parent.name
            )
        return None
    reused = open_ledger(recipe.cache.reuse, recipe.storage)
    output.require_apart([reused.store.location])
    if not reused.committed_units():
        raise InputError(f"{reused.store.location} has no finished unit to reuse. Leave --reuse out.")
    return reused


def with_codecs_of(cache: CacheSettings, older: Identity) -> CacheSettings:
    """Use an older cache's codecs wherever the settings name none."""
    codecs = _hidden_dtype(older)
    if cache.exact and older.targets.kind == "exact":
        codecs["exact_dtype"] = str(older.targets.codec).removesuffix("/1")
    elif older.targets.sparse and not cache.exact:
        codecs["codec"] = str(older.targets.codec)
    return cache.model_copy(update={key: value for key, value in codecs.items() if key not in cache.model_fields_set})


def require_reusable(reused: Ledger, identity: Identity, existing: Ledger | None) -> None:
    """Refuse, and name each difference, unless the older cache holds what this teacher would give."""
    older = reused.plan.identity
    if older.is_projected:
        raise InputError(
            f"{reused.store.location} is retokenized, so its targets are not the teacher's own. Reuse its parent."
        )
    if older.context_dropped:
        raise InputError(
            f"{reused.store.location} was made with --drop-context, so it no longer says what the teacher read for its "
            "targets. Reuse its parent."
        )
    before, now = older.tokenizer.name, identity.tokenizer.name
    texts = {"tokenizer": f"the tokenizer was that of {before}, and is now another, that of {now}"}
    if (earlier := local_teacher(reused.plan)) and identity.teacher:
        before, now = earlier.name, identity.teacher.name
        texts["teacher.weights"] = f"the teacher was {before}, and is now {now}, which has other weights"
    changes = [
        texts.get(change.key, str(change))
        for change in differences(_what_decides_targets(older), _what_decides_targets(identity))
    ]
    if older.processor and identity.processor and older.processor.fingerprint != identity.processor.fingerprint:
        changes.append(f"the image processor had other settings, with the processor_kwargs {older.processor.changes}")
    if not changes and existing and existing.find_assets() and not _same_statistics(reused, existing):
        changes = [f"its compact states have other statistics than those that {existing.store.location} began with"]
    if changes:
        raise InputError(
            f"{reused.store.location} cannot be reused, because it was made differently:\n  "
            + "\n  ".join(changes)
            + "\n"
            "Give the teacher and the settings that it was made with, or leave --reuse out."
        )


def report_reuse(index: DocumentIndex, identity: Identity, sample: Sequence[Tokenized]) -> None:
    """Log how much of a sample the older cache has. If that is suspiciously little, name the settings that differ."""
    older, location = index.ledger.plan.identity, index.ledger.store.location
    if (before := float(str(older.data["eval_fraction"]))) > (now := float(str(identity.data["eval_fraction"]))):
        log.warning(
            "The new cache holds out %g of the rows, and %s held out %g. Its students may train on those, so evaluate "
            "them on the new cache, or pass --eval-fraction %s.",
            *(now, location, before, before),
        )
    if identity.teacher and (
        any(each.grammar for each in sample) or (index.ledger.manifest and index.ledger.manifest.counts.constrained)
    ):
        log.warning(
            "Replies that were sampled under a constraint are scored again, as are %s's units with any.", location
        )
        return
    lacking = [document.source for document, place in zip(sample, index.find(sample), strict=True) if not place]
    found = f"{location} has {len(sample) - len(lacking):,} of {len(sample):,} sampled documents"
    known = {source.fingerprint for source in older.sources}
    unchanged = tuple(f"{each.name}{end}" for each in identity.sources if each.fingerprint in known for end in ":/")
    changes = differences(_what_decides_tokens(older), _what_decides_tokens(identity))
    if changes and (2 * len(lacking) > len(sample) or any(source.startswith(unchanged) for source in lacking)):
        log.warning(
            "%s, and the teacher scores the rest. Rows may have other tokens than they had, because:\n  %s\n"
            "To copy those too, stop, and set what it was made with.",
            found,
            "\n  ".join(map(str, changes)),
        )
    else:
        level = logging.WARNING if len(lacking) == len(sample) else logging.INFO
        log.log(level, "%s. The teacher scores the rest.", found)


def _what_decides_tokens(identity: Identity) -> dict[str, Any]:
    data = {key: value for key, value in identity.data.items() if not key.startswith(_NOT_OF_TOKENS)}
    return {"the chat template": identity.template, "data": data}


def _what_decides_targets(identity: Identity) -> dict[str, Any]:
    """Return the fields of an identity that decide its targets, under the names of their settings."""
    fields, targets = identity.comparable(), identity.targets
    cache: dict[str, Any] = {"tokens_only": targets.kind == "none", "exact": targets.kind == "exact"}
    if targets.sparse:
        cache |= {"top_k": targets.top_k, "tail": targets.kind, "codec": targets.codec}
    cache |= {"seed": identity.seed} if targets.kind == "sample" else {}
    cache |= {"exact_dtype": str(targets.codec).removesuffix("/1")} if cache["exact"] else {}
    cache |= {"temperature": targets.temperature, "hidden": sorted(identity.hidden) or None}
    cache |= _hidden_dtype(identity)
    return {
        "teacher": fields["teacher"],
        "tokenizer": fields["tokenizer"],
        "cache": cache,
        "vocab_size": targets.vocab_size,
    }


def _hidden_dtype(identity: Identity) -> dict[str, str]:
    """Return the `hidden_dtype` setting, if there are hidden states. All layers have one codec."""
    record = next(iter(identity.hidden.values()), None)
    return {"hidden_dtype": record.codec.removesuffix("/1")} if record else {}


def _same_statistics(one: Ledger, other: Ledger) -> bool:
    theirs = read_statistics(other)
    return all(
        torch.equal(each.mean, theirs[layer].mean) and torch.equal(each.spread, theirs[layer].spread)
        for layer, each in read_statistics(one).items()
    )


@dataclass(frozen=True)
class _Copy:
    """A document that the older cache has. Its states are read only when it is written."""

    encoded: EncodedDocument  # as the new cache stores it
    entry: Entry | None  # if it has states
    images: Spans

    def load(self) -> StoredDocument:
        return StoredDocument(self.encoded, read_states(self.entry) if self.entry else {}, self.images)


@dataclass(frozen=True, kw_only=True)
class _MergedBatch(Batch):
    """A batch that the teacher has `scored`, with copied documents in between."""

    copies: Sequence[_Copy | None]  # in the unit's order. None stands for the next scored document.
    scored: Batch
    threads: int  # for reading states

    @property
    def tokens(self) -> int:
        copied: int = sum(copy.encoded["length"] for copy in self.copies if copy)
        return copied + self.scored.tokens

    def collect(self) -> Iterator[Document | StoredDocument]:
        scored = iter(self.scored.collect())
        loaded = map_ahead(_Copy.load, filter(None, self.copies), self.threads)
        return (next(loaded) if copy else next(scored) for copy in self.copies)


class ReusingScorer(Scorer):
    """Copies the documents that the older cache has. The teacher is loaded only when one is missing there."""

    def __init__(self, index: DocumentIndex, identity: Identity, load_teacher: Callable[[], Scorer]) -> None:
        self._index, self._identity, self._load_teacher = index, identity, load_teacher
        self._older = index.ledger
        self._threads = 1 if isinstance(self._older.store, LocalStore) else 16
        self._teacher: Scorer | None = None
        # The last argument and result of `_divide`. An engine recognises the documents that it has started early by the
        # identity of their list, so `upcoming` and the next `score` must give it the same list object.
        self._divided: tuple[Sequence[Tokenized], list[_Copy | None], list[Tokenized]] = (), [], []

    def score(self, documents: Sequence[Tokenized], upcoming: Upcoming = tuple) -> Iterator[Batch]:
        """Yield all documents in order. Each batch but the last ends with a document that the teacher has scored."""
        copies, lacking = self._divide(documents)
        positions = [position for position, copy in enumerate(copies) if copy is None]
        start = done = 0
        if lacking:
            self._teacher = self._teacher or self._load_teacher()
            for scored in self._teacher.score(lacking, lambda: self._divide(upcoming())[1]):
                done += len(scored.documents)
                yield self._merged(copies[start : positions[done - 1] + 1], scored)
                start = positions[done - 1] + 1
        yield self._merged(copies[start:], Batch())

    def assets(self) -> TeacherAssets:
        return TeacherAssets(parent=self._older)

    def close(self) -> None:
        if self._teacher:
            self._teacher.close()

    def _merged(self, copies: Sequence[_Copy | None], scored: Batch) -> Batch:
        copied = sum(len(copy.encoded["tokens"]) + len(copy.encoded["targets"]) for copy in copies if copy)
        merged = _MergedBatch(size=copied + scored.size, copies=copies, scored=scored, threads=self._threads)
        return replace(merged, teacher_tokens=scored.teacher_tokens, computed_tokens=scored.computed_tokens)

    def _divide(self, documents: Sequence[Tokenized]) -> tuple[list[_Copy | None], list[Tokenized]]:
        """Return each document's copy if the older cache has one, and the documents that it lacks."""
        if documents is not self._divided[0]:
            by_unit = defaultdict[int, dict[int, int]](dict)  # unit -> position here -> number there
            for position, place in enumerate(self._index.find(documents)):
                if place:
                    by_unit[place[0]][position] = place[1]
            found: dict[int, _Copy] = {}
            for of_unit in map_ahead(lambda item: self._read(documents, *item), by_unit.items(), self._threads):
                found |= of_unit
            lacking = [document for position, document in enumerate(documents) if position not in found]
            self._divided = documents, [found.get(position) for position in range(len(documents))], lacking
        return self._divided[1:]

    def _read(self, documents: Sequence[Tokenized], unit: int, numbers: dict[int, int]) -> dict[int, _Copy]:
        """Read the hash matches in one older unit, and return those that really are equal, by position."""
        if (commit := self._older.find_commit(unit)) is None:  # a repair has removed it since
            return {}
        if self._identity.teacher:  # a cache does not store which constraint shaped a document's targets
            numbers = {position: number for position, number in numbers.items() if not documents[position].grammar}
            if commit.counts.constrained or not numbers:
                return {}
        reading = reading_for(self._older, len(numbers) / commit.counts.documents)
        all_entries = entries_of(UnitReader(self._older).shards(commit, reading))
        entries = [all_entries[number] for number in numbers.values()]
        encoded = [entry.shard.table.document(entry.number) for entry in entries]
        input_ids, loss_mask = (each.numpy() for each in decode_documents(entries, encoded))
        copies, start = {}, 0
        for position, entry, stored in zip(numbers, entries, encoded, strict=True):
            document, span = documents[position], slice(start, start + entry.tokens)
            start = span.stop
            view, its_view = document.teacher_view, entry.teacher_view()
            same_view = _has_tokens(view, its_view.input_ids, its_view.loss_mask) if its_view else view is None
            if (
                same_view
                and document.images == entry.images()
                and _has_tokens(document, input_ids[span], loss_mask[span])
            ):
                with_states = entry if self._has_states else None
                copies[position] = _Copy(self._relabelled(stored, document), with_states, document.images)
        return copies

    @cached_property
    def _has_states(self) -> bool:
        return bool(self._identity.states())

    def _relabelled(self, stored: EncodedDocument, document: Tokenized) -> EncodedDocument:
        """Give a stored document the source, the split and the policy that it has now, in the new cache's codec."""
        (policy,) = encode_policies([document.policy])
        cell = TokenCell.split(stored["tokens"], self._older.plan.identity)._replace(policy=policy).join(self._identity)
        encoded = stored | {"source": document.source, "held_out": document.split == "eval", "tokens": cell}
        return encoded if encoded == stored else encoded | {"checksum": document_checksum(encoded)}


def _has_tokens(document: Tokenized | None, input_ids: NDArray[Any], loss_mask: NDArray[Any]) -> bool:
    if document is None:
        return False
    return np.array_equal(document.input_ids, input_ids) and np.array_equal(document.loss_mask, loss_mask)
