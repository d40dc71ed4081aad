"""Going on with an iterator whose connection broke."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Resuming(Generic[Item]):
    """`open_at(n)` gives the items from the nth on. After a failure, the next call opens them again where they were."""

    def __init__(self, open_at: Callable[[int], Iterator[Item]], position: int = 0) -> None:
        self.position = position
        self._open_at = open_at
        self._items: Iterator[Item] | None = None

    def next(self) -> Item | None:
        """None at the end."""
        items, self._items = self._items, None
        if items is None:
            items = self._open_at(self.position)
        item = next(items, None)
        self._items = items
        self.position += item is not None
        return item
