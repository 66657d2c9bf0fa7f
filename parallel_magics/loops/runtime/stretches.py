"""Batches of a loop's items, which Python's own loop goes through with no code of ours between them.

An interrupt or another thread may end a batch after the running item. The batch then tells which items have begun.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol


class Stretch(Protocol):
    """One batch of items for a loop that runs in the kernel."""

    items: Iterator[Any]
    cut: Callable[[], object]  # ends the batch; it is a single call of C code, so no other thread can come between

    def begun(self) -> Sequence[Any]:
        """Return the items that the loop has taken so far."""

    def has_met_end(self) -> bool:
        """Return whether the input has no items after these. Call this once the loop has gone through the batch."""


class FromIterator:
    """Takes each item only when the loop asks for it, since the loop's body may change what comes next."""

    def __init__(self, iterator: Iterator[Any], count: int | None) -> None:
        """Without a `count`, the batch has all the remaining items, and cannot be cut."""
        self._turns, self._begun = [iterator] * (count or 0), list[Any]()
        self.items: Iterator[Any] = itertools.filterfalse(
            self._begun.append, iterator if count is None else map(next, self._turns)
        )
        self.cut: Callable[[], object] = self._turns.clear
        self._is_whole = count is None

    def begun(self) -> Sequence[Any]:
        return self._begun

    def has_met_end(self) -> bool:
        return self._is_whole or len(self._begun) < len(self._turns)


class FromRange:
    """Gives a part of a range, whose numbers need not be noted one by one. That would slow a quick loop by half."""

    def __init__(self, remaining: range, count: int) -> None:
        self._remaining, self._numbers, self._cut_off = remaining, remaining[:count], list[int]()
        self.items: Iterator[Any] = iter(self._numbers)
        self.cut: Callable[[], object] = functools.partial(self._cut_off.extend, self.items)

    def begun(self) -> range:
        self.cut()
        return self._numbers[: len(self._numbers) - len(self._cut_off)]

    def has_met_end(self) -> bool:
        return not self._remaining[len(self.begun()) :]
