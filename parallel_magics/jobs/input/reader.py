"""Reads a job's input, once."""

import enum
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.input.sources import InputErrors


class ReadState(enum.Enum):
    """How far the iterator has been read."""

    OPEN = "The iterator may have more."
    DRY = "It has given its last item."
    RAISED = "It has raised, and the job has yet to deal with that."
    ABANDONED = "It had more, which can no longer be had."


class ItemReader:
    """Gives the items of an iterator, and keeps those that were read and not used, or that are to run again."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator, self.state = iterator, ReadState.OPEN
        self.ahead: deque[Any] = deque()
        self.error: BaseException | None = None  # it comes after the items ahead
        self.passed = InputErrors()

    def read(self, count: int) -> list[Any]:
        items = [self.ahead.popleft() for _ in range(min(count, len(self.ahead)))]
        if len(items) < count and self.state is ReadState.OPEN:
            try:
                items += itertools.islice(self.iterator, count - len(items))  # keeps those before an error
            except Exception as error:
                self.note_error(error)
            if len(items) < count:
                self.note_end()
        return items

    def rest(self) -> Iterator[Any]:
        """All that is left, an item at a time. The caller notes how it ends."""
        waiting = map(deque.popleft, itertools.repeat(self.ahead, len(self.ahead)))
        return itertools.chain(waiting, self.iterator) if self.state is ReadState.OPEN else waiting

    def note_end(self) -> None:
        if self.state is ReadState.OPEN:
            self.state = ReadState.DRY

    def note_error(self, error: Exception) -> None:
        self.state, self.error = ReadState.RAISED, error

    def pass_error(self, index: int) -> bool:
        """Let the iterator's error take the place of item `index`. False if it is no error of the iterator's."""
        if self.state is not ReadState.RAISED or self.error is None:
            return False
        goes_on = self.passed.add(self.error, index, self.iterator)
        self.state, self.error = ReadState.OPEN if goes_on else ReadState.DRY, None
        return True

    def abandon(self, why: str) -> None:
        """Nothing more will be read."""
        if self.state in (ReadState.OPEN, ReadState.RAISED):
            self.iterator, self.state, self.error = iter(()), ReadState.ABANDONED, ParallelError(why)
