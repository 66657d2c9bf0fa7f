"""Decides how many items may run at once without exhausting memory. The caller supplies all times and readings."""

from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

_LEAST_ITEM = 32 << 20  # items that use fewer bytes are not the cause of a shortage
_MOST_RESERVE = 256 << 20
_FASTEST = 4e9  # the most bytes per second that one worker can allocate
_QUICKEST_LOOK, _SLOWEST_LOOK = 0.005, 0.1
_MEMORY_SECONDS = 5.0  # the least time for which a peak is remembered, and the length of the first `hold`


class MemoryReading(NamedTuple):
    """The memory use of the machine and of the workers at one moment."""

    time: float
    available: int
    total: int
    workers: Mapping[int, int]  # the private bytes of each worker
    running: Collection[int]


class MemoryLimit:
    """Learns how much memory items use, and lowers or raises the number of workers allowed to run them."""

    def __init__(self, workers: int) -> None:
        self.wanted = self.allowed = self.fewest = workers  # `fewest` is the lowest that `allowed` has been
        self.item_bytes = 0  # the largest item seen while workers were being limited
        self.stopped = 0  # how many items have had to start again
        self.next_look = _SLOWEST_LOOK  # seconds until the next reading is due
        self._idle_bytes: int | None = None
        self._peaks: deque[tuple[float, int]] = deque()  # (time, bytes) of recent peaks, in decreasing order of size
        self._last: MemoryReading | None = None
        self._held_until, self._patience = 0.0, _MEMORY_SECONDS

    def look(self, now: MemoryReading, item_seconds: float) -> list[int]:
        """Update the limit from a reading. Return the workers to stop at once, before the system kills one."""
        last, self._last = self._last or now, now
        reserve = min(_MOST_RESERVE, now.total // 16)
        # A lone worker is never stopped, so it needs no frequent readings.
        quickest = _QUICKEST_LOOK if max(self.allowed, len(now.running)) > 1 else _SLOWEST_LOOK
        self.next_look = min(_SLOWEST_LOOK, max(quickest, (now.available - reserve) / _FASTEST / self.allowed / 2))
        if not now.workers:
            return []
        idle = self._idle_bytes = min(*now.workers.values(), self._idle_bytes or now.total)
        used = {index: now.workers[index] - idle for index in now.running if index in now.workers}
        item = self._peak(now.time, max(used.values(), default=0), max(_MEMORY_SECONDS, 3 * item_seconds))
        if item < _LEAST_ITEM:
            self._allow(self.wanted, now.time, item)
            return []
        falling = max(0, last.available - now.available) / max(now.time - last.time, _QUICKEST_LOOK)
        large = sorted(index for index, count in used.items() if count >= _LEAST_ITEM)
        if len(large) > 1 and falling and now.available - 2 * falling * self.next_look < reserve:
            self.hold(len(large) // 2, now.time, item)
            self.stopped += len(victims := [index for index in used if index >= self.allowed])
            return victims
        self._allow((now.available + sum(used.values()) - reserve) // item, now.time, item)
        return []

    def _peak(self, time: float, size: int, seconds: float) -> int:
        """Record an item size, and return the largest recorded in the last `seconds`."""
        peaks = self._peaks
        while peaks and peaks[-1][1] <= size:
            peaks.pop()
        peaks.append((time, size))
        while peaks[0][0] < time - seconds:
            peaks.popleft()
        return peaks[0][1]

    def _allow(self, count: int, time: float, item: int) -> None:
        """Set the number of allowed workers. It cannot rise while a `hold` is in force."""
        count = max(1, min(self.wanted, count))
        if count < self.allowed or time >= self._held_until:
            self.allowed, self.fewest = count, min(self.fewest, count)
        if self.allowed < self.wanted:
            self.item_bytes = max(self.item_bytes, item)

    def hold(self, count: int, time: float, item: int = 0) -> None:
        """Lower the limit to `count` because memory has almost run out, and keep it from rising for a while.

        Each call doubles the wait before more workers are allowed.
        """
        self._held_until, self._patience = time + self._patience, 2 * self._patience
        self._allow(min(count, self.allowed), time, item)
