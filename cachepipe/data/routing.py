"""Match the names of sources against patterns, for `select --source` and to send each row to its teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from cachepipe.config.teacher import RoutedTeacher
from cachepipe.data.reading.corpus import Corpus
from cachepipe.data.rows import Row
from cachepipe.errors import InputError

_CHECKED_ROWS = 4096


def matching_patterns(patterns: tuple[str, ...], source: str) -> list[str]:
    """Return the patterns that match a row's location, such as "web/part-1.jsonl:12"."""
    name, _, line = source.rpartition(":")
    by_line = [each for each in patterns if ":" in each and _matches(each, source)]
    return [*_patterns_for_name(patterns, name or line), *by_line]


@lru_cache(4096)
def _patterns_for_name(patterns: tuple[str, ...], name: str) -> list[str]:
    return [pattern for pattern in patterns if _matches(pattern, name)]


def _matches(pattern: str, source: str) -> bool:
    """Whether a pattern matches the source, or some of the folders and the file that it names."""
    pattern = pattern.removeprefix("./").rstrip("/")
    return f"/{pattern}/" in f"/{source}/" or fnmatchcase(f"/{source}/", f"*/{pattern}/*")


@dataclass(frozen=True)
class Router:
    """Sends each row to exactly one of several teachers."""

    teachers: Sequence[RoutedTeacher]

    def teacher_of(self, row: Row) -> str:
        """Return the name of a row's teacher. A line from `sample` also matches by its `origin`."""
        locations = [row.location, *filter(None, [row.origin])]
        names = [
            each.label for each in self.teachers if any(matching_patterns(tuple(each.source), at) for at in locations)
        ]
        if len(names) == 1:
            return names[0]
        origin = f", which answers {row.origin}," if row.origin else ""
        if names:
            cure = "Change their `source` in [[teachers]], so that only one matches."
            raise InputError(f"{row.location}{origin} has two teachers, {names[0]} and {names[1]}.", cure)
        raise InputError(f"{row.location}{origin} has no teacher.", "Add its name to a `source` in [[teachers]].")

    def check(self, corpus: Corpus) -> None:
        """Route a sample of the rows. If that is all rows, also refuse a teacher that gets none."""
        rows = corpus.sample(_CHECKED_ROWS)
        used = set(map(self.teacher_of, rows))
        for teacher in self.teachers if len(rows) == corpus.rows else ():
            if teacher.label not in used:
                patterns = ", ".join(teacher.source)
                raise InputError(f"No row is from {patterns}.", f"Correct or remove the teacher {teacher.label}.")
