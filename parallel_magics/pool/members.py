"""A worker as its pool knows it, on this machine or another."""

import abc
from collections import deque
from typing import Any, NamedTuple

from parallel_magics.telemetry.lanes import Lane, Stage
from parallel_magics.telemetry.numbers import new_number
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.spares import spares
from parallel_magics.worker.messages import Gpu
from parallel_magics.worker.spares import KeepOnly


class Remains(NamedTuple):
    """What a dead worker was doing in one lane."""

    on_purpose: bool  # so no item is to blame
    stage: Stage = Stage.BETWEEN
    suspects: range = range(0)
    frames: list[Frame] = []  # noqa: RUF012
    exact: bool = False  # the frames are from that very moment
    since: float | None = None


class Member(abc.ABC):
    """A pool's handle on one worker, through which it is steered and looked at."""

    lanes: list[Lane]
    page: Page | None

    def __init__(self, index: int, gpu: Gpu | None) -> None:
        self.index, self.serial, self.gpu = index, new_number(), gpu
        self.host: str | None = None  # unless it is this machine
        self.pid: int | None = None  # until it says hello
        self.ready = False  # it can take chunks
        self.done = 0
        self.worked = False  # it has taken up a chunk
        self.resident = False  # it holds `per_worker` state
        self.stalled: dict[str, Any] | None = None  # in which job and item, and since when
        self.ended: tuple[float, str] | None = None  # when it died, and of what
        self.expiry: list[Frame] = []  # its stack when an item last timed out
        self.closed: list[int] = []  # jobs that have ended, which it learns with its next chunk
        self.replies: deque[Any] = deque()  # to commands, and the debugger's prompts
        self.modules: set[str] = set()  # those that a job or a preload has had it import
        self.is_importing = False
        self.trees: set[int] = set()  # those that it may have kept
        self.shares: dict[int, int] = {}  # for each job that it has open, how many parcels it has been sent

    @abc.abstractmethod
    def assign(self, lane: int, job: int, stop: int) -> None:
        """A chunk is about to be sent for this lane."""

    @abc.abstractmethod
    def trim(self, lane: int, limit: int) -> int | None:
        """The item that may be running, or None if the answer comes later."""

    @abc.abstractmethod
    def note_expiry(self, lane: int) -> None: ...

    @abc.abstractmethod
    def interrupt(self, lane: int) -> None: ...

    @abc.abstractmethod
    def kill(self) -> None:
        """On purpose: it may just have turned to another job's item, which is not to blame."""

    @abc.abstractmethod
    def stack(self, item: int) -> list[Frame]: ...

    @abc.abstractmethod
    def stalled_for(self, position: object, usual: float) -> float | None:
        """It is asked about once a second. `position` changes whenever the worker makes progress."""

    @abc.abstractmethod
    def remains(self, lane: int) -> Remains: ...

    def trees_to_keep(self) -> KeepOnly | None:
        """What to send it, if the kernel has let go of one that it may have."""
        if self.trees <= (numbers := spares.numbers()):
            return None
        self.trees &= numbers
        return KeepOnly(numbers)

    def entry(self, pool: int) -> dict[str, Any]:
        """For the status board."""
        who = {"id": str(self.serial), "role": "pool", "pool": pool, "index": self.index, "pid": self.pid}
        ended = self.ended and self.ended[1]
        state = {"ready": self.ready, "stalled": self.stalled, "ended": ended, "done": ended and self.done}
        return who | state | {"host": self.host}
