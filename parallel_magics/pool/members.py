"""A worker as its pool knows it, on this machine or another."""

import abc
from collections import deque
from typing import Any, NamedTuple

from parallel_magics.telemetry.lanes import Lane, Stage
from parallel_magics.telemetry.numbers import new_number
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.data_cache import data_cache
from parallel_magics.worker.data_cache import KeepOnly
from parallel_magics.worker.messages import Gpu


class Remains(NamedTuple):
    """What a worker was doing in one lane when it died."""

    on_purpose: bool  # it was killed deliberately, so no item is to blame
    stage: Stage = Stage.BETWEEN
    suspects: range = range(0)  # the items that may have caused the death
    frames: list[Frame] = []  # noqa: RUF012
    exact: bool = False  # `frames` was captured at the moment of death, and is not an earlier sample
    since: float | None = None  # when it began the item that was running


class Member(abc.ABC):
    """A pool's handle on one worker, used to control and inspect it."""

    lanes: list[Lane]
    page: Page | None

    def __init__(self, index: int, gpu: Gpu | None) -> None:
        self.index, self.serial, self.gpu = index, new_number(), gpu
        self.host: str | None = None  # None for this machine
        self.pid: int | None = None  # None until the worker's first message
        self.ready = False  # it can take chunks
        self.done = 0  # how many items it has finished
        self.worked = False  # it has taken up a chunk
        self.resident = False  # it holds `per_worker` state
        self.stalled: dict[str, Any] | None = None  # the job and item in which it has stalled, and since when
        self.ended: tuple[float, str] | None = None  # when it died, and why
        self.expiry: list[Frame] = []  # its stack when an item last timed out
        self.closed: list[int] = []  # jobs that have ended; the worker is told with its next chunk
        self.replies: deque[Any] = deque()  # its replies to commands, and the debugger's prompts
        self.modules: set[str] = set()  # the modules that it has imported for a job or a preload
        self.is_importing = False
        self.trees: set[int] = set()  # the numbers of the `Tree` objects that it may have cached
        # For each job that it has open, how many `Parcel`s of shared data it has been sent.
        self.shares: dict[int, int] = {}

    @abc.abstractmethod
    def assign(self, lane: int, job: int, stop: int) -> None:
        """Prepare a lane for a chunk that is about to be sent."""

    @abc.abstractmethod
    def trim(self, lane: int, limit: int) -> int | None:
        """Forbid blocks from `limit` on. Return the item that may be running, or None if the answer comes later."""

    @abc.abstractmethod
    def note_expiry(self, lane: int) -> None:
        """Save in `expiry` the stack of an item that has timed out, so that its error can show where it was."""

    @abc.abstractmethod
    def interrupt(self, lane: int) -> None:
        """Cancel the chunk in this lane, and interrupt its running item."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Kill the worker deliberately, so that no item is blamed: it may have just started another job's item."""

    @abc.abstractmethod
    def stack(self, item: int) -> list[Frame]:
        """Return the worker's stack while it runs this item."""

    @abc.abstractmethod
    def stalled_for(self, position: object, usual: float) -> float | None:
        """Return how many seconds the worker has been stalled, or None if it is not.

        This is called about once a second. `position` must change whenever the worker makes progress, and `usual` is
        how long an item usually takes.
        """

    @abc.abstractmethod
    def remains(self, lane: int) -> Remains:
        """Return what the dead worker was doing in this lane."""

    def trees_to_keep(self) -> KeepOnly | None:
        """Return a command that frees the worker's cached copies of data that the kernel has dropped, if any."""
        if self.trees <= (numbers := data_cache.numbers()):
            return None
        self.trees &= numbers
        return KeepOnly(numbers)

    def entry(self, pool: int) -> dict[str, Any]:
        """Return this worker's entry for the status board."""
        who = {"id": str(self.serial), "role": "pool", "pool": pool, "index": self.index, "pid": self.pid}
        ended = self.ended and self.ended[1]
        state = {"ready": self.ready, "stalled": self.stalled, "ended": ended, "done": ended and self.done}
        return who | state | {"host": self.host}
