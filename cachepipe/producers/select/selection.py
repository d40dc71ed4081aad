"""Decide which documents `select` keeps, and which of the parent's units make each new unit.

A budget of tokens is met by giving each document a seeded rank in [0, 1), and keeping those below a threshold. So the
sample is even over the whole cache, a smaller budget gives a part of a larger one's sample, and nothing is kept in
memory for each document. A half-written selection resumes by deciding all this again, so the rules must not change.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cachepipe.cache.format.records import Commit
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.reader import Entry, UnitReader, entries_of, load_packed
from cachepipe.cache.shard import Reading
from cachepipe.cache.writing.copying import reading_for
from cachepipe.config.derived import SelectSettings
from cachepipe.core.tensors import seeded_uniforms
from cachepipe.data import matching_patterns
from cachepipe.errors import InputError
from cachepipe.producers.select.overlap import CONTEXT_TOKENS, Excerpt, Match, PhraseIndex
from cachepipe.runtime.background import map_ahead
from cachepipe.runtime.logs import progress

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_BATCH_TOKENS = 2**16
_FEWEST_UNITS = 16
# A rank's level is its fp32 form without the lowest bits: 4,096 levels for each halving, so small samples are as exact.
_LEVEL_SHIFT = 11
_LEVELS = int(np.float32(1).view(np.uint32) >> _LEVEL_SHIFT) + 1


class Window(Entry):
    """A document that is one of several `windows` of a text, with its `place` among them."""

    windows: list[Entry]
    place: int


@dataclass(frozen=True)
class Chosen:
    """The documents of one of the parent's units that pass --source and whose rank is below the limit."""

    entries: list[Entry]
    levels: NDArray[np.int64]  # of each entry's rank
    other_source: int  # how many were left out for their source
    over_budget: int


@dataclass(frozen=True)
class Selection:
    """The rules by which documents are kept. A document is kept only if its rank's level is below `limit`."""

    parent: Ledger
    settings: SelectSettings
    phrases: PhraseIndex | None
    limit: int = _LEVELS

    @property
    def share(self) -> float:
        """The approximate share of the documents that lie below the limit."""
        return min(1.0, float(np.uint32(self.limit << _LEVEL_SHIFT).view(np.float32)))

    def commit(self, unit: int) -> Commit:
        commit = self.parent.find_commit(unit)
        assert commit
        return commit

    def open(self, unit: int, reading: Reading) -> list[Entry]:
        return entries_of(UnitReader(self.parent).shards(self.commit(unit), reading))

    def choose(self, unit: int) -> Chosen:
        entries = self.open(unit, reading_for(self.parent, self.share))
        if self.phrases and not self.phrases.reader.first_rule:
            entries = list(_with_windows(entries))
        is_wanted = np.ones(len(entries), np.bool_)
        if self.settings.sources:
            is_wanted[:] = [bool(self.patterns_for(source)) for source in sources_of(entries)]
        ranks = seeded_uniforms([self.settings.seed, unit], len(entries)).numpy().astype(np.float32)
        levels = ranks.view(np.uint32).astype(np.int64) >> _LEVEL_SHIFT
        kept = (is_wanted & (levels < self.limit)).nonzero()[0]
        wanted = int(is_wanted.sum())
        return Chosen(
            [entries[index] for index in kept.tolist()], levels[kept], len(entries) - wanted, wanted - len(kept)
        )

    def patterns_for(self, source: str) -> Sequence[str]:
        """Return those patterns of --source that match a document's source, such as "web/part-1.jsonl:12"."""
        return matching_patterns(tuple(self.settings.sources), source)

    def length(self, entry: Entry) -> int:
        return min(entry.tokens, self.settings.max_length or entry.tokens)

    def kept_lengths(self, entries: Sequence[Entry]) -> list[int]:
        """Return how many tokens each document gives: 0 if it overlaps, or if it is cut before any learned token."""
        dropped = set(self.overlaps(entries))
        if cut := {index: entry for index, entry in enumerate(entries) if self.length(entry) < entry.tokens}:
            masks = load_packed(list(cut.values()), (), with_targets=False).loss_mask
            for index, mask in zip(cut, masks.split([entry.tokens for entry in cut.values()]), strict=True):
                dropped |= set() if mask[: self.settings.max_length].any() else {index}
        return [0 if index in dropped else self.length(entry) for index, entry in enumerate(entries)]

    def overlaps(self, entries: Sequence[Entry]) -> dict[int, Match]:
        """Return, by their index, the documents whose kept tokens share words with a file of --without."""
        if not (self.phrases and entries):
            return {}
        around = [_neighbours(entry) for entry in entries]
        needed = list(dict.fromkeys(chain(entries, *chain.from_iterable(around))))
        packed = load_packed(needed, (), with_targets=False).input_ids.split([entry.tokens for entry in needed])
        tokens = {entry: input_ids.numpy() for entry, input_ids in zip(needed, packed, strict=True)}
        excerpts = []
        for entry, (earlier, later) in zip(entries, around, strict=True):
            own = tokens[entry][: self.settings.max_length]
            # A window's first token is BOS, or repeats the last token of the window before.
            before, after = (
                np.concatenate([own[:0], *(tokens[each][1:] for each in side)])
                for side in (earlier, later if len(own) == entry.tokens else [])
            )
            if earlier:
                before, own = np.concatenate([tokens[earlier[0]][:1], before]), own[1:]
            excerpts.append(Excerpt(before[-CONTEXT_TOKENS:], own, after[:CONTEXT_TOKENS]))
        return self.phrases.matches(excerpts)


@dataclass(frozen=True)
class UnitGroups:
    """The parent's units that make each new unit, and the approximate tokens selected from each parent's unit."""

    starts: list[int]  # each group's first unit, and then the number of the parent's units
    tokens: NDArray[np.float64]  # 0 only where no document passes --source


def survey(selection: Selection) -> tuple[Selection, UnitGroups]:
    """Read the parent's indexes, to set the limit that meets the budget and to merge nearly empty units."""
    settings, manifest = selection.settings, selection.parent.require_manifest()
    units = len(manifest.unit_documents)
    mean = manifest.counts.tokens / units
    if not (settings.sources or settings.max_tokens):
        return selection, UnitGroups(list(range(units + 1)), np.full(units, mean))
    tokens = _tokens_by_unit(selection)
    if settings.max_tokens:
        selection = replace(selection, limit=_limit_for(selection, settings.max_tokens, float(tokens.sum())))
    tokens *= selection.share
    enough, starts, gathered = min(mean / 2, tokens.sum() / _FEWEST_UNITS), [0], 0.0
    for unit, count in enumerate(tokens.tolist()):
        if gathered >= enough and count:
            starts.append(unit)
            gathered = 0.0
        gathered += count
    return selection, UnitGroups([*starts, units], tokens)


def spans(entries: Sequence[Entry], max_tokens: float = _BATCH_TOKENS) -> Iterator[slice]:
    """Divide documents into slices that are large enough to decode efficiently."""
    start = tokens = 0
    for stop, entry in enumerate(entries, 1):
        tokens += entry.tokens
        if tokens >= min(max_tokens, _BATCH_TOKENS) or stop == len(entries):
            yield slice(start, stop)
            start, tokens = stop, 0


def sources_of(entries: Sequence[Entry]) -> list[str]:
    """Return the source of each document of a whole unit."""
    return [source for shard in dict.fromkeys(entry.shard for entry in entries) for source in shard.table.sources()]


def _with_windows(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yield the documents of a whole unit, and each window of a longer text as a `Window`."""
    for _, pairs in groupby(zip(sources_of(entries), entries, strict=True), key=lambda pair: pair[0]):
        of_row = [entry for _, entry in pairs]
        if len(of_row) == 1 or any(entry.loss_tokens != entry.tokens - 1 for entry in of_row):
            yield from of_row
            continue
        for place, entry in enumerate(of_row):
            window = Window(*entry)
            window.windows, window.place = of_row, place
            yield window


def _neighbours(entry: Entry) -> tuple[list[Entry], list[Entry]]:
    """Return the windows before a document and after it, as far as a phrase may reach into them."""
    if not isinstance(entry, Window):
        return [], []
    count, place = -(-CONTEXT_TOKENS // max(1, entry.windows[0].loss_tokens)), entry.place
    return entry.windows[max(0, place - count) : place], entry.windows[place + 1 : place + 1 + count]


def _tokens_by_unit(selection: Selection) -> NDArray[np.float64]:
    """Count each unit's tokens that pass --source. Refuses a pattern that matches nothing."""

    def count(unit: int) -> tuple[int, set[str], list[str]]:
        entries = selection.open(unit, "ranges")
        if not selection.settings.sources:
            return sum(map(selection.length, entries)), set(), []
        sources = sources_of(entries)
        matched = [selection.patterns_for(source) for source in sources]
        tokens = sum(selection.length(entry) for entry, patterns in zip(entries, matched, strict=True) if patterns)
        return tokens, set().union(*matched), sources[:1] + sources[-1:]

    totals, unmatched, examples = [], list(selection.settings.sources), dict[str, str]()
    for tokens, matched, sources in _each_unit(selection, count, "index"):
        totals.append(tokens)
        unmatched = [pattern for pattern in unmatched if pattern not in matched]
        examples |= {source.rpartition(":")[0]: source for source in sources if len(examples) < 8}
    if unmatched:
        raise InputError(
            f"--source {unmatched[0]} matches no document of {selection.parent.store.location}. Give a name or a "
            f"pattern such as 'web-*'. Its documents have sources such as {', '.join(islice(examples.values(), 8))}."
        )
    return np.array(totals, np.float64)


def _limit_for(selection: Selection, budget: int, available: float) -> int:
    """Return the highest limit below which the kept documents have at most `budget` tokens."""

    def count(trial: Selection, unit: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        chosen = trial.choose(unit)
        lengths = [length for span in spans(chosen.entries) for length in trial.kept_lengths(chosen.entries[span])]
        return chosen.levels, np.array(lengths, np.int64)

    # Only a little more than the budget is read. If --without drops too much of that, more is tried.
    share = 1.5 * budget / available
    while available > budget:
        trial = replace(selection, limit=int(np.float32(min(1, share)).view(np.uint32) >> _LEVEL_SHIFT) + 1)
        by_level = np.zeros(trial.limit, np.int64)
        for levels, lengths in _each_unit(selection, partial(count, trial), "sample"):
            np.add.at(by_level, levels, lengths)
        limit = int(by_level.cumsum().searchsorted(budget, "right"))
        if limit < trial.limit:
            if not by_level[:limit].any():
                raise InputError(f"--max-tokens {budget} is less than the sample's first document. Raise it.")
            return limit
        if share >= 1:
            break
        share *= 4
    log.warning("No more tokens are left than --max-tokens asks for, so all of them are kept.")
    return _LEVELS


def _each_unit(selection: Selection, function: Callable[[int], Result], name: str) -> Iterator[Result]:
    units = len(selection.parent.require_manifest().unit_documents)
    with progress(name, total=units, unit="unit") as bar:
        for result in map_ahead(function, range(units), selection.parent.store.threads):
            yield result
            bar.update()
