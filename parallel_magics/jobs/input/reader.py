"""Reads a job's input, in a single pass."""

import enum
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.input.sources import InputErrors, once


class ReadState(enum.Enum):
    """How far the iterator has been read."""

    OPEN = "The iterator may have more."
    DRY = "It has given its last item."
    RAISED = "It has raised, and the job has yet to deal with that."
    ABANDONED = "It had more, which can no longer be had."


class ItemReader:
    """Gives the items of an iterator, and keeps those that were read and not used, or that are to run again."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.switch_to(iterator)
        self.state = ReadState.OPEN
        self.ahead: deque[Any] = deque()  # items to give before the iterator's next
        self.error: BaseException | None = None  # raised after the items in `ahead` have been given
        self.passed = InputErrors()  # the iterator's errors that the job has skipped

    def switch_to(self, iterator: Iterator[Any]) -> None:
        """Take further items from this iterator."""
        self.iterator, self._items = iterator, once(iterator)

    def read(self, count: int) -> list[Any]:
        """Return up to `count` items. If the iterator raises an `Exception`, record it in `error`."""
        items = [self.ahead.popleft() for _ in range(min(count, len(self.ahead)))]
        if len(items) < count and self.state is ReadState.OPEN:
            try:
                items += itertools.islice(self._items, count - len(items))  # keeps those before an error
            except Exception as error:
                self.note_error(error)
            if len(items) < count:
                self.note_end()
        return items

    def rest(self) -> Iterator[Any]:
        """Return an iterator over the remaining items. The caller must report its end or its error."""
        waiting = map(deque.popleft, itertools.repeat(self.ahead, len(self.ahead)))
        return itertools.chain(waiting, self._items) if self.state is ReadState.OPEN else waiting

    def note_end(self) -> None:
        """Record that the iterator is exhausted, unless it has raised or been abandoned."""
        if self.state is ReadState.OPEN:
            self.state = ReadState.DRY

    def note_error(self, error: Exception) -> None:
        self.state, self.error = ReadState.RAISED, error

    def pass_error(self, index: int) -> bool:
        """Count the iterator's error as item `index`, and read on if possible. Return False if it has not raised."""
        if self.state is not ReadState.RAISED or self.error is None:
            return False
        goes_on = self.passed.add(self.error, index, self.iterator)
        self.state, self.error = ReadState.OPEN if goes_on else ReadState.DRY, None
        return True

    def abandon(self, why: str) -> None:
        """Stop reading an unfinished iterator for good, and make `why` the input's error."""
        if self.state in (ReadState.OPEN, ReadState.RAISED):
            self.switch_to(iter(()))
            self.state, self.error = ReadState.ABANDONED, ParallelError(why)
