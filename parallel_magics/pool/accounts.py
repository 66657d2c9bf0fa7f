"""What a pool knows about a run of a job, and the messages that it puts in the run's inbox."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from parallel_magics.errors import ParallelError
from parallel_magics.pool.events import Chunk
from parallel_magics.pool.members import Member
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.pickling import Parcel
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import Finished, Initialize, Initialized, JobSpec, Report


class Cargo(NamedTuple):
    """The packed items of a chunk."""

    parcels: list[Parcel]
    segment: Segment
    first_object: int  # the reference number of the items' first object, within their `Packet`
    length: int  # how many items are packed together


class Arrival(NamedTuple):
    """A worker's report on a chunk, as delivered to the job."""

    report: Report
    memory: memoryview | None
    worker: Member
    chunk: Chunk


class Answer(NamedTuple):
    """A worker's answer to a question that the job asked with `Engine.ask`."""

    message: Finished
    memory: memoryview | None
    worker: Member


class Loss(NamedTuple):
    """Items that were ended by a worker's death or by a timeout. If there are several, any may be the cause."""

    chunk: Chunk
    items: range
    worker: int
    stage: Stage
    cause: str | None  # None for a timeout
    frames: list[Frame]
    exact: bool = True  # `frames` was captured at the moment of the loss, and is not an earlier sample
    began: float | None = None  # when the worker began the item that was running, if that is known
    host: str | None = None


class Stall(NamedTuple):
    """A notice that a worker is making no progress and using no CPU."""

    item: int | None  # None while the worker starts
    worker: int
    stage: Stage
    seconds: float
    frames: list[Frame]
    foreign: bool = False  # the item belongs to another job, which holds this one up


class Breakpoint(NamedTuple):
    """A notice that an item has stopped in the debugger."""

    worker: Member
    item: int


@dataclass(eq=False, kw_only=True)
class RunAccount:
    """Everything a pool knows about one run of a job: what to send its workers, and where to put their answers."""

    id: int
    spec: JobSpec
    shared: SharedData
    stop_early: bool  # a failure cancels earlier items too
    inbox: deque[Arrival | Answer | Loss | Stall | Breakpoint | str | ParallelError] = field(default_factory=deque)
    asked: set[Member] = field(default_factory=set)  # the workers that have not yet answered `Engine.ask`
    usual_seconds: float = 0.0  # how long an item usually takes
    items_left: int = 0  # how many more items a cluster should scale for


class Setup(Protocol):
    """A pool's initializer, which each new worker runs before it takes chunks."""

    shared: SharedData
    call: Any  # the initializer and its arguments

    def command(self) -> tuple[Initialize, list[Segment]]:
        """Return the message that makes a worker run the initializer, and the segments to send with it."""

    def conclude(self, message: Initialized, memory: memoryview | None) -> ParallelError | None:
        """Show the initializer's output, and return the error to raise if it failed."""

    def failed(self, words: str) -> ParallelError:
        """Return the error for a pool whose workers cannot be initialized, with `words` as the reason."""
