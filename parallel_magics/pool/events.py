"""The events that the scheduler receives, and the actions that it returns."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

LaneId = tuple[int, int]  # a worker and one of its lanes


@dataclass(frozen=True, slots=True)
class Chunk:
    """Items `start` to `stop` of a job. A chunk can be split only at `origin` plus a multiple of `block`."""

    job: int
    start: int
    stop: int
    origin: int
    block: int
    cargo: Any = None  # the packed items, a `Cargo`, which the scheduler only passes on
    timeout: float | None = None  # for each item
    attempt: int = 0

    def block_end(self, index: int) -> int:
        """Return the index just past the block that contains `index`.

        That is the first place after `index` at which the scheduler may hand the rest of the chunk to another worker.
        """
        return index + self.block - (index - self.origin) % self.block


@dataclass(slots=True)
class Resized:
    """The pool should have this many workers."""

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

    place: LaneId
    settled: int  # how many more items have finished or failed
    ended: bool  # this is the chunk's last report


@dataclass(slots=True)
class Abandoned:
    """The worker could not load the chunk."""

    place: LaneId


@dataclass(slots=True)
class Cancelled:
    """A job has cancelled its items from `first` on."""

    job: int
    first: int = 0  # earlier items still run


@dataclass(slots=True)
class Trimmed:
    """The answer to `Trim`: no new block will start at or after `limit`, but item `running` may have started."""

    place: LaneId
    limit: int
    running: int


@dataclass(slots=True)
class Tick:
    """Time has passed, and these items are running."""

    running: Mapping[LaneId, int]
    untimed: Container[LaneId] = ()  # lanes that are loading or sending, which does not count towards a timeout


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
    """Tell this worker to exit, because it has run its quota of chunks."""

    worker: int


@dataclass(slots=True)
class Expire:
    """Record that the running item has exceeded its timeout, just before it is interrupted."""

    place: LaneId


@dataclass(slots=True)
class Send:
    """Send the chunk to this lane."""

    place: LaneId
    chunk: Chunk


@dataclass(slots=True)
class Trim:
    """Forbid this lane to start a block at or after `limit`."""

    place: LaneId
    limit: int


@dataclass(slots=True)
class Interrupt:
    """Stop the item that runs in this lane."""

    place: LaneId


@dataclass(slots=True)
class Lose:
    """Tell the job that these items have ended without a result."""

    chunk: Chunk
    items: range
    timed_out: bool = False


Action = Start | Kill | Dismiss | Expire | Send | Trim | Interrupt | Lose
