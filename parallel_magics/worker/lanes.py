"""A page of memory that one worker shares with the kernel.

A worker holds up to two chunks, one in each lane, so that it never waits for the next. For each lane the
worker writes which item it runs, and the kernel writes where to stop. Neither needs the other's attention,
so both work while C code holds the GIL, and after a crash.
"""

import faulthandler
import mmap
import os

from parallel_magics import system

LANES = 2
UNCLAIMED = -1
_SIZE = 64 * 1024  # after the first page comes the stack of a crash
_RUNNING, _LIMIT, _CANCELLED = range(3)


class Lane:
    def __init__(self, cells: memoryview) -> None:
        self.cells = cells  # hot loops store their index straight into `cells[0]`

    @property
    def running(self) -> int:
        return self.cells[_RUNNING]

    @property
    def cancelled(self) -> bool:
        return bool(self.cells[_CANCELLED])

    def reset(self, stop: int) -> None:
        self.cells[_RUNNING], self.cells[_LIMIT], self.cells[_CANCELLED] = UNCLAIMED, stop, 0

    def claim(self, index: int) -> bool:
        """The worker asks to start the block at `index`. Of a racing claim and trim, one sees the other."""
        self.cells[_RUNNING] = index
        system.memory_fence()
        return index < self.cells[_LIMIT]

    def trim(self, limit: int) -> int:
        """The kernel forbids blocks from `limit` on, and learns which item may be running."""
        self.cells[_LIMIT] = min(limit, self.cells[_LIMIT])
        system.memory_fence()
        return self.cells[_RUNNING]

    def cancel(self) -> None:
        self.cells[_CANCELLED] = 1


class Lanes:
    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, _SIZE)
        self._memory = mmap.mmap(fd, _SIZE)
        cells = memoryview(self._memory).cast("q")
        self._lanes = [Lane(cells[8 * lane : 8 * lane + 3]) for lane in range(LANES)]

    def __getitem__(self, lane: int) -> Lane:
        return self._lanes[lane]

    @staticmethod
    def record_crashes(fd: int) -> None:
        os.lseek(fd, system.PAGE, os.SEEK_SET)
        faulthandler.enable(fd, all_threads=False)

    def crash_stack(self) -> str:
        return self._memory[system.PAGE :].rstrip(b"\0").decode(errors="replace")
