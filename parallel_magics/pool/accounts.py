"""What the pool knows of a job, and what it puts in the job's inbox."""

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
    first_object: int
    length: int


class Arrival(NamedTuple):
    """A worker's report on a chunk."""

    report: Report
    memory: memoryview | None
    worker: Member
    chunk: Chunk


class Answer(NamedTuple):
    """A worker's answer to a question of the job's."""

    message: Finished
    memory: memoryview | None
    worker: Member


class Loss(NamedTuple):
    """Items that a death or a timeout has ended. Of several, any may be the cause."""

    chunk: Chunk
    items: range
    worker: int
    stage: Stage
    cause: str | None  # None for a timeout
    frames: list[Frame]
    exact: bool = True  # the frames are from that very moment
    began: float | None = None
    host: str | None = None


class Stall(NamedTuple):
    """A worker makes no progress and uses no CPU."""

    item: int | None  # None while the worker starts
    worker: int
    stage: Stage
    seconds: float
    frames: list[Frame]
    foreign: bool = False  # the item is another job's, behind which this one waits


class Breakpoint(NamedTuple):
    """An item has stopped in the debugger."""

    worker: Member
    item: int


@dataclass(eq=False, kw_only=True)
class RunAccount:
    """All that a pool knows of one run of a job: what to tell its workers, and where to put their answers."""

    id: int
    spec: JobSpec
    shared: SharedData
    stop_early: bool  # a failure cancels earlier items too
    inbox: deque[Arrival | Answer | Loss | Stall | Breakpoint | str | ParallelError] = field(default_factory=deque)
    asked: set[Member] = field(default_factory=set)  # those that owe it an answer
    usual_seconds: float = 0.0  # of an item
    items_left: int = 0  # as far as a cluster should plan for


class Setup(Protocol):
    """What each new worker does before it takes chunks."""

    shared: SharedData
    call: Any  # its function and arguments

    def command(self) -> tuple[Initialize, list[Segment]]: ...

    def conclude(self, message: Initialized, memory: memoryview | None) -> ParallelError | None: ...

    def failed(self, words: str) -> ParallelError: ...
