"""Keep a run from learning what it evaluates on, however its caches were split.

There are two checks. `HeldOut` recognises whole documents from a shard's index, so the loader can drop them.
`EvaluatedPrompts` recognises prompts, which are the tokens before a span of loss tokens. The index does not show those,
so a training document is checked as it is decoded, and loses all its loss tokens if it matches.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from cachepipe.cache.format.records import Identity, Record, dump_record, json_checksum, load_record
from cachepipe.cache.ledger import Ledger
from cachepipe.core.documents import Tokenized
from cachepipe.errors import DamagedCacheError, InputError
from cachepipe.runtime.durable import replace_bytes
from cachepipe.training.data.sampler import Example, ZippedCaches
from cachepipe.training.distributed import DistContext

log = logging.getLogger(__name__)
_HELD_OUT_FILE = "held-out.json"
SAMPLED_DOCUMENTS = 128  # of each cache's training documents
NOTHING_LEFT = "Every training document is also evaluated on, so none is left to train on."
_NOTABLE_LEFT_OUT, _MOST_LEFT_OUT = 0.05, 0.5  # shares of the training documents
# A prompt is common in a cache if this share of a sample has it, and this many documents. Both are well below those at
# which `Splitter` puts a prompt on both sides, since its sample is another.
_COMMON_SHARE, _FEWEST_DOCUMENTS = 0.1, 8
TextKeys = Callable[[NDArray[np.int64], NDArray[np.bool_]], list[int]]  # hashes the normalised text of each prompt


class HeldOut(Record):
    """Documents that a run evaluates on, or that some cache of its mix holds out.

    A document is recognised by the hash of its tokens. Two caches of the same sources may have rendered a row
    differently, so between those it is also recognised by its row.
    """

    caches: list[str] = []  # noqa: RUF012  # the ids of those that were read
    content_hashes: set[int] = set()  # noqa: RUF012
    rows: dict[str, set[str]] = {}  # noqa: RUF012  # by a hash of the cache's sources

    def add(self, example: Example) -> None:
        shard, number, *_ = example.entries[0]
        self.content_hashes.add(int(shard.content_hashes[number]))
        self.rows.setdefault(_sources_key(shard.identity), set()).add(example.source)

    def has(self, example: Example) -> bool:
        shard, number, *_ = example.entries[0]
        if int(shard.content_hashes[number]) in self.content_hashes:
            return True
        rows = self.rows.get(_sources_key(shard.identity))
        return rows is not None and example.source in rows


def held_out_elsewhere(ledgers: Sequence[Ledger], dist: DistContext, run_folder: Path | None) -> HeldOut:
    """Collect the documents that one cache of a mix holds out, and that another may train on.

    A row's split follows from its content and `eval_fraction`, and a larger fraction holds out all that a smaller one
    does. So only the caches above the smallest fraction are read, and none if all have the same. The result is kept in
    the run's folder, for the next start.
    """
    fractions = [float(str(ledger.plan.identity.data["eval_fraction"])) for ledger in ledgers]
    larger = [ledger for ledger, fraction in zip(ledgers, fractions, strict=True) if fraction > min(fractions)]
    caches, path = [ledger.plan.id for ledger in larger], run_folder and run_folder / _HELD_OUT_FILE

    def collect() -> HeldOut:
        with suppress(FileNotFoundError, DamagedCacheError):
            if path and (kept := load_record(HeldOut, path.read_bytes(), str(path))).caches == caches:
                return kept
        held_out = HeldOut(caches=caches)
        for ledger in larger:
            log.info(
                "Reading which documents %s holds out, so that no other cache teaches them.", ledger.store.location
            )
            for example in ZippedCaches.of(ledger).in_production_order(held_out=True):
                held_out.add(example)
        if path:
            replace_bytes(path, dump_record(held_out))
        return held_out

    return dist.on_main(collect) if larger else HeldOut()


def _sources_key(identity: Identity) -> str:
    return _checksum(tuple(source.fingerprint for source in identity.sources))


@cache
def _checksum(fingerprints: tuple[str, ...]) -> str:
    return json_checksum(fingerprints)


@dataclass(frozen=True)
class EvaluatedPrompts:
    """Hashes of the prompts that a run evaluates on."""

    prompts: frozenset[int] = frozenset()  # the hash of each evaluated document's last prompt
    earlier_turns: frozenset[int] = frozenset()  # and of its tokens up to the end of each earlier reply
    common: int = 0  # how many evaluated prompts are left in the training data
    texts: frozenset[int] = frozenset()  # the `text_keys` of the prompts that the student answers
    text_keys: TextKeys | None = None
    met: set[str] = field(default_factory=set)  # the training documents that have matched on this rank

    @classmethod
    def of(
        cls,
        evaluated: Iterable[Tokenized],
        training_samples: Sequence[Sequence[Tokenized]],
        answered: Sequence[Tokenized] = (),
        text_keys: TextKeys | None = None,
    ) -> Self:
        """Hash the prompts of the `evaluated` documents, and the text of the `answered` prompts.

        An evaluated document's prompt that is common in some cache, such as "Write a story", is left out, since it does
        not identify a document.
        """
        own, answered = list(map(_hashes_of, evaluated)), [each.collapsed() for each in answered]
        prompts, common = frozenset(key for starts, _ in own for key in starts[-1:]), set()
        for sample in training_samples:
            counts = Counter(key for each in sample for key in _hashes_of(each)[0])
            common |= {key for key in prompts if counts[key] >= max(_FEWEST_DOCUMENTS, _COMMON_SHARE * len(sample))}
        rare = [each for each in answered if common.isdisjoint(_hashes_of(each)[0])]
        texts = frozenset(text_keys(each.input_ids, each.loss_mask)[-1] for each in rare if text_keys)
        earlier_turns = frozenset(key for _, ends in own for key in ends[:-1])
        return cls(prompts - common, earlier_turns, len(common), texts, text_keys)

    def __bool__(self) -> bool:
        return bool(self.prompts or self.earlier_turns or self.texts)

    def has(self, document: Tokenized) -> bool:
        """As `matches`, for a document that may have images."""
        own = document.collapsed()
        return self.matches(own.input_ids, own.loss_mask)

    def matches(self, input_ids: NDArray[np.int64], loss_mask: NDArray[np.bool_]) -> bool:
        """Return whether a document has a reply to an evaluated prompt, or is a prefix of an evaluated conversation."""
        if self.text_keys and not self.texts.isdisjoint(self.text_keys(input_ids, loss_mask)):
            return True
        starts, ends = _hashes(input_ids, loss_mask)
        return not (self.prompts.isdisjoint(starts) and self.earlier_turns.isdisjoint(ends[-1:]))

    def check_what_is_left(self, sample: Sequence[Tokenized], is_evaluated: Sequence[bool], cure: str) -> None:
        """Refuse to drop most of the training data, judging by a `sample` of it. `cure` is the advice to give."""
        others = [each for each, flag in zip(sample, is_evaluated, strict=True) if not flag]
        if sample and not others:
            raise InputError(f"{NOTHING_LEFT} {cure}")
        share = sum(map(self.has, others)) / max(1, len(others))
        problem = (
            f"About {share:.0%} of the training documents have a prompt that is evaluated on, and cannot be learned."
        )
        if share > _MOST_LEFT_OUT:
            raise InputError(f"{problem} {cure}")
        if share > _NOTABLE_LEFT_OUT:
            log.warning("%s %s", problem, cure)
        if self.common:
            log.info("%d held-out prompts are common in the data, so only their replies are held out.", self.common)


def prompt_hashes(document: Tokenized) -> list[int]:
    """Hash each prefix of a document that ends where a reply starts. Plain text has no such prefix.

    Earlier replies may have no loss tokens, so a reply is also taken to start after any occurrence of the two tokens
    that precede the last reply.
    """
    document = document.collapsed()
    input_ids, starts = document.input_ids, np.flatnonzero(np.diff(document.loss_mask.astype(np.int8)) > 0) + 1
    if not len(starts) or (last := starts[-1]) == 1:
        return []
    alike = (input_ids[: last - 1] == input_ids[last - 2]) & (input_ids[1:last] == input_ids[last - 1])
    digest, hashes = xxhash.xxh3_64(), []
    for start, stop in pairwise([0, *np.union1d(np.flatnonzero(alike) + 2, starts)]):
        digest.update(input_ids[start:stop].tobytes())
        hashes.append(digest.intdigest())
    return hashes


def _hashes_of(document: Tokenized) -> tuple[list[int], list[int]]:
    own = document.collapsed()
    return _hashes(own.input_ids, own.loss_mask)


def _hashes(input_ids: NDArray[np.int64], loss_mask: NDArray[np.bool_]) -> tuple[list[int], list[int]]:
    """Hash the prefixes that end where a span of loss tokens starts, and those that end where one ends.

    Plain text has no prompt, so its first span has no start.
    """
    edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False)).tolist()
    digest, hashes = xxhash.xxh3_64(), []
    for start, stop in zip([0, *edges], edges, strict=False):
        digest.update(input_ids[start:stop].tobytes())
        hashes.append(digest.intdigest())
    return hashes[2 if edges[:1] == [1] else 0 :: 2], hashes[1::2]
