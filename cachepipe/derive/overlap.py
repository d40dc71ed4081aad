"""Find the documents that share words with a benchmark, by the 13-gram test of Brown et al. 2020 (arXiv:2005.14165)."""

import logging
import re
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from cachepipe.cache.ledger import Ledger
from cachepipe.config.storage import StorageSettings
from cachepipe.data import markup_pattern, public_name, read_passages
from cachepipe.errors import InputError
from cachepipe.student.tokenizer import cached_tokenizer

log = logging.getLogger(__name__)
PHRASE_WORDS = 13
MAX_WORDS = 20_000_000  # in all files together; each takes about 20 bytes of memory
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = 24


class _Separators(dict[int, int]):
    """A table for `str.translate` that turns all but letters, their marks and numbers into spaces."""

    def __missing__(self, code: int) -> int:
        self[code] = code if unicodedata.category(chr(code))[0] in "LMN" else ord(" ")
        return self[code]


_SEPARATORS = _Separators()


@dataclass(frozen=True)
class WordReader:
    """Turns text or a cache's tokens into words, without case, punctuation or the chat template's own text."""

    tokenizer: Any
    markup: re.Pattern[str]

    @classmethod
    def of(cls, ledger: Ledger) -> "WordReader":
        tokenizer, variables = cached_tokenizer(ledger), ledger.plan.identity.data.get("template_kwargs")
        return cls(tokenizer, markup_pattern(tokenizer, variables if isinstance(variables, dict) else {}))

    def words(self, text: str) -> list[str]:
        return unicodedata.normalize("NFKC", self.markup.sub(" ", text)).casefold().translate(_SEPARATORS).split()

    def texts(self, documents: Sequence[NDArray[np.int64]]) -> list[str]:
        lists = [input_ids.tolist() for input_ids in documents]
        if self.tokenizer.is_fast:  # many times as fast as the method below
            return list(self.tokenizer.backend_tokenizer.decode_batch(lists, skip_special_tokens=False))
        return list(self.tokenizer.batch_decode(lists, clean_up_tokenization_spaces=False))


@dataclass(frozen=True)
class Match:
    """Words that a document shares with a row, and where that row is."""

    phrase: str
    location: str


class PhraseIndex:
    """The phrases of some files: each run of 13 words in a row, and each shorter row as a whole.

    Words are numbered from 1, and phrases are found by a hash of their numbers and then compared, so a match is exact.
    """

    def __init__(self, paths: Sequence[str], reader: WordReader, storage: StorageSettings) -> None:
        self._reader = reader
        self._numbers: dict[str, int] = {}
        self._locations: list[str] = []
        self.fingerprints: list[str] = []  # of each file's words
        words, ends = array("I"), [0]
        for path in paths:
            digest, first, rows, short_questions = xxhash.xxh3_128(), len(words), 0, 0
            for passage in read_passages(path, storage):
                parts = [reader.words(part) for part in passage.parts]
                rows, short_questions = (
                    rows + bool(parts),
                    short_questions + (len(parts) > 1 and len(parts[0]) < PHRASE_WORDS),
                )
                others = (each for each in map(reader.words, passage.others) if len(each) >= PHRASE_WORDS)
                for row in filter(None, (list(chain.from_iterable(parts)), *others)):
                    words.extend([self._numbers.setdefault(word, len(self._numbers) + 1) for word in row])
                    digest.update(f"{' '.join(row)}\n".encode())
                    ends.append(len(words))
                    self._locations.append(passage.location)
                if len(words) > MAX_WORDS:
                    raise InputError(f"--without takes at most {MAX_WORDS:,} words. {passage.location} is past that.")
            if len(words) == first:
                raise InputError(f"No row of {public_name(path)} has any words. Check that it is the file you mean.")
            log.info("%s has %s rows, with %s words.", public_name(path), f"{rows:,}", f"{len(words) - first:,}")
            if short_questions:
                log.warning(
                    "%s of them begin with a field or a message of under %d words. That is found only together with "
                    "what follows it there. To find short questions alone, add a file that has only them.",
                    f"{short_questions:,}",
                    PHRASE_WORDS,
                )
            self.fingerprints.append(digest.hexdigest())
        self._words, self._ends = np.frombuffer(words, np.uint32), np.array(ends)
        self._phrases = self._hash_phrases()
        # Most of a document's phrases are ruled out by one look into this table.
        self._may_occur = np.zeros(2**_FILTER_BITS, np.bool_)
        for hashes, _ in self._phrases.values():
            self._may_occur[hashes >> np.uint64(64 - _FILTER_BITS)] = True

    def matches(self, documents: Sequence[NDArray[np.int64]]) -> dict[int, Match]:
        """Return, by their index, the documents that hold one of the phrases."""
        words: list[str] = []
        starts = []
        for text in self._reader.texts(documents):
            starts.append(len(words))
            words += [*self._reader.words(text), ""]  # no phrase has this word, so none spans two documents
        numbers = list(map(self._numbers.get, words, repeat(0)))
        sequence, found = np.array(numbers, np.uint64), {}
        hashes = np.zeros(len(sequence) + 1, np.uint64)
        for length in range(1, max(self._phrases) + 1):
            hashes = _extended(hashes[:-1], sequence[length - 1 :])
            if length not in self._phrases:
                continue
            known, origins = self._phrases[length]
            positions = self._may_occur[hashes >> np.uint64(64 - _FILTER_BITS)].nonzero()[0]
            places = known.searchsorted(hashes[positions]).clip(max=len(known) - 1)
            is_hit = known[places] == hashes[positions]
            positions, hit_origins = positions[is_hit], origins[places[is_hit]]
            owners = np.searchsorted(starts, positions, "right") - 1
            for owner, position, origin in zip(owners.tolist(), positions.tolist(), hit_origins.tolist(), strict=True):
                span = slice(position, position + length)
                if owner not in found and numbers[span] == self._words[origin : origin + length].tolist():
                    row = int(self._ends.searchsorted(origin, "right")) - 1
                    found[owner] = Match(" ".join(words[span]), self._locations[row])
        return found

    def _hash_phrases(self) -> dict[int, tuple[NDArray[np.uint64], NDArray[np.int32]]]:
        """For each length, return the phrases' sorted hashes, and where in `_words` each of them starts."""
        lengths, phrases = np.diff(self._ends), {}
        for length in np.unique(lengths.clip(max=PHRASE_WORDS)).tolist():
            if length < PHRASE_WORDS:
                starts = self._ends[:-1][lengths == length]
            else:
                starts = (np.arange(len(self._words)) + length <= self._ends[1:].repeat(lengths)).nonzero()[0]
            hashes = np.zeros(len(starts), np.uint64)
            for offset in range(length):
                hashes = _extended(hashes, self._words[starts + offset])
            hashes, first = np.unique(hashes, return_index=True)
            phrases[length] = hashes, starts[first].astype(np.int32)
        return phrases


def _extended(hashes: NDArray[np.uint64], numbers: NDArray[Any]) -> NDArray[np.uint64]:
    """Hash phrases that are one word longer. The sum and the product wrap around."""
    return np.asarray((hashes + numbers) * _MULTIPLIER)
