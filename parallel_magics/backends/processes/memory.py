"""Runs fewer of a job's items at a time when they would exhaust the memory."""

import time

from parallel_magics import system
from parallel_magics.jobs.input.pace import Pace
from parallel_magics.jobs.reporting.progress import counted
from parallel_magics.pool.engine import Engine
from parallel_magics.pool.memory_limit import MemoryLimit, MemoryReading
from parallel_magics.telemetry.text import size

_FIRST_LOOK = 0.005  # seconds until the first reading, so that a shorter job does not pay for one


class MemoryGuard:
    """Monitors memory while a run waits, and resizes the pool or kills workers as its `MemoryLimit` decides."""

    def __init__(self, engine: Engine, pace: Pace, is_tried: bool) -> None:
        """Schedule the first reading.

        The reading comes later if items have already run in the kernel (`is_tried`), since they are then known not to
        take all the memory at once.
        """
        self._engine, self._pace, self._memory_limit = engine, pace, MemoryLimit(pace.workers)
        self.due = time.perf_counter() + _FIRST_LOOK * (10 if is_tried else 1)
        self.alone: list[tuple[int, int]] = []  # (index, attempt) of the items that wait to run with no other

    @property
    def wanted(self) -> int:
        """How many workers the job would use if memory were not short, which is the number in its closing line."""
        return self._memory_limit.wanted

    def look(self, item_seconds: float) -> None:
        """Read the memory use, kill the workers that the limit picks, and resize the pool if necessary."""
        engine, memory_limit, now = self._engine, self._memory_limit, time.perf_counter()
        if not (room := system.memory.room()):
            self.due = float("inf")
            return
        with engine.reactor.locked():
            own = {
                n: system.memory.private_to(each.pid) for n, each in engine.workers.items() if each.ready and each.pid
            }
            reading = MemoryReading(
                now, *room, {n: count for n, count in own.items() if count}, engine.scheduler.running()
            )
            victims = [engine.workers[index] for index in memory_limit.look(reading, item_seconds)]
            for worker in victims:
                worker.kill()
        self._follow()
        self.due = now + memory_limit.next_look

    def on_kill(self) -> None:
        """Drop to one worker for a while, because the system has killed a worker for lack of memory."""
        self._memory_limit.hold(1, time.perf_counter())
        self._follow()

    def _follow(self) -> None:
        """Resize the pool to the number of workers that the memory limit allows."""
        if self._pace.workers != self._memory_limit.allowed:
            self._pace.workers = self._memory_limit.allowed
            self._engine.resize(self._memory_limit.allowed)

    def close(self) -> None:
        """Restore the pool's size, which matters for a pool that the user has created."""
        if self._memory_limit.allowed < self._memory_limit.wanted:
            self._engine.reactor.soon(lambda: setattr(self._engine.scheduler, "size", self._memory_limit.wanted))

    @property
    def remark(self) -> str:
        """The closing line's note that fewer items ran at a time for lack of memory, or an empty string."""
        memory_limit = self._memory_limit
        if memory_limit.fewest == memory_limit.wanted:
            return ""
        why = f", since an item takes about {size(memory_limit.item_bytes)}" if memory_limit.item_bytes else ""
        again = f" {counted(memory_limit.stopped, 'item')} had to start again." if memory_limit.stopped else ""
        return f" Memory was short{why}, so only {memory_limit.fewest} ran at a time.{again}"
