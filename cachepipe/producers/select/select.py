"""`cachepipe select`: copy part of a cache into a new one, without a model."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cachepipe.cache.assets import copy_tokenizer, write_assets
from cachepipe.cache.format.records import CONTEXT_DROPPED_KEY, Counts, Identity
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.cache.reader import Entry
from cachepipe.cache.writing.copying import read_stored, without_context
from cachepipe.cache.writing.driver import write_cache
from cachepipe.cache.writing.output import CacheOutput
from cachepipe.cache.writing.plan import derived_plan
from cachepipe.cache.writing.producer import Batch, Producer, Workers
from cachepipe.config.derived import SelectSettings
from cachepipe.config.migrate import CONTEXT_KEYS
from cachepipe.config.recipe import Recipe
from cachepipe.core.documents import CONSTRAINED
from cachepipe.producers.select.overlap import PhraseIndex, WordReader
from cachepipe.producers.select.selection import Selection, UnitGroups, spans, survey
from cachepipe.results.caching import CacheResult
from cachepipe.runtime.background import map_ahead

log = logging.getLogger(__name__)
SELECTION_KEY = "selection"  # in an identity's `data`
_REPORTED_MATCHES = 5
_BATCH_BYTES = 2**26


def select(recipe: Recipe, manifest: str) -> CacheResult:
    """Write the selected documents of a cache to a new one, or resume that. Returns the new cache's summary."""
    settings, parent = recipe.select, open_ledger(manifest, recipe.storage)
    parent.require_manifest()
    output = CacheOutput.open(settings, "select", recipe.storage)
    output.require_apart([parent.store.location])
    reader = WordReader.of(parent, output.existing) if settings.without else None
    phrases = PhraseIndex(settings.without, reader, recipe.storage) if reader else None
    identity = _identity(parent, settings, phrases)
    result = write_cache(output, identity, lambda: _Copier(identity, *survey(Selection(parent, settings, phrases))))
    if parent.summary().eval_documents and not result.eval_documents:
        log.warning("No held-out document was selected. Evaluate on the original cache, %s.", parent.store.location)
    return result


def _identity(parent: Ledger, settings: SelectSettings, phrases: PhraseIndex | None) -> Identity:
    """Return the parent's identity, with the selection added. The parent's id covers any earlier selection."""
    chosen = settings.model_dump(include={"max_length", "max_tokens"}, exclude_none=True)
    chosen |= {"seed": settings.seed} if settings.max_tokens else {}
    chosen |= {"sources": sorted(set(settings.sources))} if settings.sources else {}
    chosen |= {"without": sorted(set(phrases.fingerprints))} if phrases else {}
    identity = _without_context(parent) if settings.drop_context else parent.plan.identity
    return identity.model_copy(update={"data": identity.data | {SELECTION_KEY: {"parent": parent.plan.id, **chosen}}})


def _without_context(parent: Ledger) -> Identity:
    """Return the parent's identity without the teacher's context or its hashes, which could reveal it.

    The name of the context's field stays, since `retokenize` must hide that field when it reads the rows again.
    """
    identity = parent.plan.identity
    if not identity.has_context:
        log.info("%s holds no context of the teacher's, so there is none to drop.", parent.store.location)
        return identity
    data = {key: value for key, value in identity.data.items() if key not in CONTEXT_KEYS}
    data |= {CONTEXT_DROPPED_KEY: True} if identity.teacher else {}
    return identity.storing(context=False, policies=identity.has_policies).model_copy(update={"data": data})


class _Copier(Producer[range]):
    """Copies the selected documents. A new unit is made from a range of the parent's, and counts all their rows."""

    command = "select"

    def __init__(self, identity: Identity, selection: Selection, groups: UnitGroups) -> None:
        plan = derived_plan(selection.parent, identity, len(groups.starts) - 1)
        super().__init__(plan, Workers(selection.settings.workers or 1), tokens=float(groups.tokens.sum()))
        self.selection, self.groups = selection, groups
        self.reported = 0  # overlaps that have been logged

    def expected_bytes(self, limit: float) -> float:
        counts = self.selection.parent.require_manifest().counts
        return counts.shard_bytes * float(self.groups.tokens.sum()) / counts.tokens

    def write_assets(self, ledger: Ledger) -> None:
        parent = self.selection.parent
        write_assets(ledger, partial(copy_tokenizer, parent), parent=parent)

    def load(self, unit: int, unit_rows: int) -> range:
        return range(*self.groups.starts[unit : unit + 2])

    def batches(self, loaded: range, upcoming: Callable[[], range | None]) -> Iterator[Batch]:
        for old in loaded:
            counts = self.selection.commit(old).counts
            if not self.groups.tokens[old]:
                yield Batch(counts=Counts(rows=counts.rows, dropped={"other_source": counts.documents}))
                continue
            chosen = self.selection.choose(old)
            dropped = {"other_source": chosen.other_source, "over_budget": chosen.over_budget}
            constrained = {CONSTRAINED: min(counts.constrained, len(chosen.entries))}  # `--reuse` relies on this count
            yield Batch(counts=Counts(rows=counts.rows, dropped=dropped, altered=constrained))
            token_bytes, rows = counts.shard_bytes / max(1, counts.tokens), set[str]()
            aligned_share = counts.aligned_tokens / max(1, counts.loss_tokens)
            for span in spans(chosen.entries, _BATCH_BYTES / max(1, token_bytes)):
                yield self._copy(chosen.entries[span], token_bytes, aligned_share, rows)

    def _copy(self, entries: Sequence[Entry], token_bytes: float, aligned_share: float, rows: set[str]) -> Batch:
        """Read the documents that no benchmark overlaps. `rows` gathers the source rows that have been counted."""
        overlaps = self.selection.overlaps(entries)
        for index, match in sorted(overlaps.items())[: max(0, _REPORTED_MATCHES - self.reported)]:
            self.reported += 1
            more = " Further ones will only be counted." if self.reported == _REPORTED_MATCHES else ""
            source = entries[index].shard.source(entries[index].number)
            log.info('Dropping %s, which shares "%.200s" with %s.%s', source, match.phrase, match.location, more)
        clean = [entry for index, entry in enumerate(entries) if index not in overlaps]
        read = partial(read_stored, max_length=self.selection.settings.max_length)
        stored = list(map_ahead(read, clean, entries[0].shard.read_threads))
        documents = list(filter(None, stored))
        if self.selection.settings.drop_context and (parent := self.selection.parent.plan.identity).has_context:
            documents = without_context(documents, parent)
        new_rows = {document.encoded["source"] for document in documents} - rows
        rows |= new_rows
        cut = (new and new.encoded["length"] < old.tokens for old, new in zip(clean, stored, strict=True))
        counts = Counts(
            dropped={"overlap": len(overlaps), "too_few_loss_tokens": len(clean) - len(documents)},
            altered={"cut": sum(map(bool, cut))},
            aligned_tokens=round(aligned_share * sum(document.encoded["loss_tokens"] for document in documents)),
            source_rows=Counter(map(self._source_name, new_rows)),
        )
        return Batch(documents, round(token_bytes * sum(map(self.selection.length, clean))), counts=counts)

    def _source_name(self, source: str) -> str:
        """Return the name of the data source that a document's source, such as "web/part-1.jsonl:12", is in."""
        file = source.rpartition(":")[0]
        names = (each.name for each in self.selection.parent.plan.identity.sources)
        return max((name for name in names if f"{file}/".startswith(f"{name}/")), key=len, default=file)
