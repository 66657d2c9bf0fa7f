"""Memory that one worker shares with the kernel.

A worker holds up to two chunks, one in each lane, so that it never waits for the next. For each lane the
worker writes which item it runs, and the kernel writes where to stop. Neither needs the other's attention,
so both work while C code holds the GIL, and after a crash.
"""

import enum
import sys
import threading

LANES = 2
UNCLAIMED = -1
_RUNNING, _LIMIT, _CANCELLED, _STAGE, _PACKING, _JOB = range(6)


_fence = threading.RLock()


def _memory_fence() -> None:
    """Order a write to shared memory before a later read of it: taking a lock is an atomic instruction."""
    with _fence:
        pass


class Stage(enum.IntEnum):
    """What a worker is doing with a chunk, which says what to blame if it goes wrong."""

    SHARED = 0  # loading the job's functions and data
    ITEMS = 1  # loading the chunk's items
    RUNNING = 2
    BETWEEN = 3  # in our own code, between two blocks of items
    RESULTS = 4  # pickling or unpickling results
    PAUSED = 5  # the debugger waits for the user


class Lane:
    """The shared memory for one chunk that a worker holds: which item is running, and where to stop."""

    def __init__(self, cells: memoryview) -> None:
        self.cells = cells  # hot loops store their index straight into `cells[0]`

    @property
    def running(self) -> int:
        """The index of the item that the worker has last claimed, or `UNCLAIMED`."""
        return self.cells[_RUNNING]

    @property
    def cancelled(self) -> bool:
        return bool(self.cells[_CANCELLED])

    @property
    def stage(self) -> Stage:
        """What the worker's main thread is doing. The reporter thread may be packing results at the same time."""
        return Stage(self.cells[_STAGE])

    @property
    def packing(self) -> bool:
        """Whether the worker is pickling results."""
        return bool(self.cells[_PACKING])

    def enter(self, stage: Stage) -> None:
        """Record what the worker does from now on, so that `blame` can tell the cause if it dies."""
        self.cells[_STAGE] = stage

    def set_packing(self, packing: bool) -> None:
        """Record whether results are being pickled, so that a crash then is not blamed on the running item alone."""
        self.cells[_PACKING] = packing

    @property
    def job(self) -> int:
        """The id of the run that the chunk belongs to, or of a loader worker's epoch."""
        return self.cells[_JOB]

    def assign(self, job: int) -> None:
        """Assign a loader worker to an epoch.

        Such a worker uses one lane, and works only for the epoch written here.
        """
        self.cells[_JOB] = job

    def reset(self, job: int, stop: int) -> None:
        """Prepare the lane for a new chunk that ends before item `stop`."""
        cells = self.cells
        cells[_JOB] = job
        cells[_RUNNING], cells[_LIMIT], cells[_CANCELLED], cells[_STAGE], cells[_PACKING] = UNCLAIMED, stop, 0, 0, 0

    def claim(self, index: int) -> bool:
        """Claim the block of items at `index` for the worker, and return whether it may run.

        If a claim races with a `trim`, at least one of them sees the other.
        """
        self.cells[_RUNNING] = index
        _memory_fence()
        return index < self.cells[_LIMIT]

    def trim(self, limit: int) -> int:
        """Forbid the worker to start blocks from `limit` on, and return the item that it may be running."""
        self.cells[_LIMIT] = min(limit, self.cells[_LIMIT])
        _memory_fence()
        return self.cells[_RUNNING]

    def blame(self) -> tuple[Stage, range]:
        """Return what a dead worker was doing, and the items that may have caused its death."""
        if self.running == UNCLAIMED:
            return Stage.BETWEEN, range(0)
        if self.stage in (Stage.SHARED, Stage.ITEMS):
            return self.stage, range(sys.maxsize)
        if self.packing:
            return Stage.RESULTS, range(self.running + 1)
        return Stage.RUNNING, range(self.running, self.running + 1)

    def cancel(self) -> None:
        """Mark the chunk as cancelled, so that its worker stops it and obeys an interrupt. This sends no interrupt."""
        self.cells[_CANCELLED] = 1
