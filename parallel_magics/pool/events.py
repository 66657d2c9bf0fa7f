"""What the scheduler is told, and what it answers."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

Place = tuple[int, int]  # a worker and one of its lanes


@dataclass(frozen=True, slots=True)
class Chunk:
    """Items `start` to `stop` of a job. It divides only at `origin` plus a multiple of `block`."""

    job: int
    start: int
    stop: int
    origin: int
    block: int
    cargo: Any = None
    timeout: float | None = None  # for each item
    attempt: int = 0

    def block_end(self, index: int) -> int:
        return index + self.block - (index - self.origin) % self.block


@dataclass(slots=True)
class Resized:
    """The pool is to have this many workers."""

    size: int


@dataclass(slots=True)
class WorkerReady:
    """A worker can take chunks."""

    worker: int


@dataclass(slots=True)
class WorkerExited:
    """A worker has ended."""

    worker: int
    suspects: Mapping[int, range]  # for each lane, the items that may have caused it


@dataclass(slots=True)
class Submitted:
    """A job has a chunk to run."""

    chunk: Chunk


@dataclass(slots=True)
class Reported:
    """A worker has reported on its chunk."""

    place: Place
    settled: int  # how many more items have finished or failed
    ended: bool


@dataclass(slots=True)
class Abandoned:
    """The worker could not load the chunk."""

    place: Place


@dataclass(slots=True)
class Cancelled:
    """A job wants none of its items from `first` on."""

    job: int
    first: int = 0  # earlier items go on


@dataclass(slots=True)
class Trimmed:
    """The answer to `Trim`: no block starts at or after `limit`, but `running` may have."""

    place: Place
    limit: int
    running: int


@dataclass(slots=True)
class Tick:
    """Time has passed, and these items are running."""

    running: Mapping[Place, int]
    untimed: Container[Place] = ()  # they are loading or sending, which is no part of an item's time


Event = Resized | WorkerReady | WorkerExited | Submitted | Reported | Abandoned | Cancelled | Trimmed | Tick


@dataclass(slots=True)
class Start:
    """Start this worker."""

    worker: int


@dataclass(slots=True)
class Kill:
    """Kill this worker, which has ignored an interrupt."""

    worker: int


@dataclass(slots=True)
class Dismiss:
    """The worker has had its share of chunks."""

    worker: int


@dataclass(slots=True)
class Expire:
    """The running item has passed its timeout, and is about to be interrupted."""

    place: Place


@dataclass(slots=True)
class Send:
    """Send the chunk to this lane."""

    place: Place
    chunk: Chunk


@dataclass(slots=True)
class Trim:
    """Let no block of this lane start at or after `limit`."""

    place: Place
    limit: int


@dataclass(slots=True)
class Interrupt:
    """Stop the item that runs in this lane."""

    place: Place


@dataclass(slots=True)
class Lose:
    """These items end without a report."""

    chunk: Chunk
    items: range
    timed_out: bool = False


Action = Start | Kill | Dismiss | Expire | Send | Trim | Interrupt | Lose
