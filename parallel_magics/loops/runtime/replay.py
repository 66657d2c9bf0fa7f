"""Keeps what a loop has read ahead, since a file or a video cannot be asked for the same data again."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from parallel_magics.loops.worker.task import Raised, unwrap


class Read(NamedTuple):
    """One call that read from a source: its source text, and what it returned or raised."""

    call: str
    outcome: Any


class ReplayBuffer:
    """Wraps a loop's calls such as `file.readline()`, so that data which the prologue has read ahead is not lost.

    The results that were read for unapplied iterations are put back, and are returned before the source is read again.
    """

    def __init__(self, reads: Iterable[Read] = ()) -> None:
        self._backlog: defaultdict[str, deque[Read]] = defaultdict(deque)
        # The reads so far. Callers replace this list to start a new record.
        self.made: list[Read] = []
        self.put_back(reads)

    @property
    def owed(self) -> set[str]:
        """The source text of each call that has results waiting to be replayed.

        While there are any, the loop's code must make those calls through `read`, or it would skip that data.
        """
        return {call for call, reads in self._backlog.items() if reads}

    def put_back(self, reads: Iterable[Read]) -> None:
        """Queue these reads to be replayed in order, ahead of any that are already waiting."""
        for read in reversed(list(reads)):
            self._backlog[read.call].appendleft(read)

    def read(self, call: str, make: Callable[[], Any]) -> Any:
        """Return the next waiting result of this call, or else call `make`. Record the outcome in `made`."""
        if backlog := self._backlog.get(call):
            self.made.append(read := backlog.popleft())
            return unwrap(read.outcome)
        try:
            self.made.append(Read(call, make()))
        except Exception as error:
            self.made.append(Read(call, Raised(error)))
            raise
        return self.made[-1].outcome
