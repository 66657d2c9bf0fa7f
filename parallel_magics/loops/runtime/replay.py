"""Keeps what a loop has read ahead, since a file or a video cannot be asked for it again."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from parallel_magics.loops.worker.task import Raised, unwrap


class Read(NamedTuple):
    """One call of a reader, as text, and what it gave or raised."""

    call: str
    outcome: Any


class ReplayBuffer:
    """Makes a loop's reads. Those that were made for iterations which did not count are given again first."""

    def __init__(self, reads: Iterable[Read] = ()) -> None:
        self._backlog: defaultdict[str, deque[Read]] = defaultdict(deque)
        self.made: list[Read] = []
        self.put_back(reads)

    @property
    def owed(self) -> set[str]:
        """The calls for which it has results."""
        return {call for call, reads in self._backlog.items() if reads}

    def put_back(self, reads: Iterable[Read]) -> None:
        for read in reversed(list(reads)):
            self._backlog[read.call].appendleft(read)

    def read(self, call: str, make: Callable[[], Any]) -> Any:
        if backlog := self._backlog.get(call):
            self.made.append(read := backlog.popleft())
            return unwrap(read.outcome)
        try:
            self.made.append(Read(call, make()))
        except Exception as error:
            self.made.append(Read(call, Raised(error)))
            raise
        return self.made[-1].outcome
