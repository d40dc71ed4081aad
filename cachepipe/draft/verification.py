"""Simulate how a greedy engine verifies a draft's tokens. On the teacher's greedy replies, this matches vLLM."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Guesses:
    """How a draft does from each row of a micro-batch from which an engine could draft."""

    rows: list[int]  # in rising order
    right: list[int]  # how many of the row's guesses, from the first, are the teacher's best tokens

    def verifications(self, tokens: int) -> Iterator[tuple[int, int]]:
        """Yield each row from which an engine would draft this many tokens, and how many of them it would keep.

        The teacher writes a reply's first token itself. It then accepts drafted tokens up to the first that is not its
        own best token, and adds one token. The draft continues from there.
        """
        next_row = 0
        for row, right in zip(self.rows, self.right, strict=True):
            if row >= next_row:
                yield row, (kept := min(right, tokens))
                next_row = row + kept + 1
