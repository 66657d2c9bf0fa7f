"""Measures, while a loop runs, whether the workers are making it faster."""

import math
import time
from typing import NamedTuple

from parallel_magics.backends.processes.checked import CheckedRun
from parallel_magics.jobs.run import Setback

_FORGIVEN_SECONDS, _FORGIVEN_SHARE = 0.01, 0.03  # a smaller loss is not worth ending a run for
_FORGIVEN_WITHOUT_TOTAL = 0.03  # a loop of unknown length starts with smaller blocks, which cost more
_MANY_RANGES = 60  # after so many, the chunks will grow no more
# Workers slow each other, so their clocks overstate plain Python's time. A run therefore also counts as losing if the
# kernel's overhead is more than this share of the workers' time.
_MOST_OVERHEAD = 0.75
_ITERATION_SECONDS = 3e-7  # what a worker's code adds to each iteration, which is too little to time as it happens
# Workers cannot repay a run if their part of an item is both under this share of the kernel's, and under the seconds
# that sending an object costs. That cost does not matter if the kernel's part takes over `_QUICK_ITEM` seconds.
_LEAST_SHARE, _SENDING_SECONDS, _QUICK_ITEM = 0.25, 1.5e-4, 0.005
# One statement may be slow just once, so that must hold in this many timings in a row, each of these seconds or more.
_TIMES_IN_A_ROW, _LEAST_TIMED = 3, 0.02


class _Reading(NamedTuple):
    """A measurement of a run's times, in seconds, taken when `position` items had been applied."""

    wall: float
    busy: float  # the time that the kernel and all the workers have spent, added up
    overhead: float  # the kernel's CPU time outside the loop's own code
    working: float  # the workers' time in the loop's own code
    serial: float  # the time that plain Python would have needed
    position: int


class Payoff:
    """Compares the time that a run has taken with the time that plain Python would have needed for the same items.

    The count starts once the workers have started and loaded their data, since that cost cannot be won back.
    """

    def __init__(self, run: CheckedRun, workers: int, may_discard: bool) -> None:
        """`may_discard` says that items which have been sent are safe to run again in the kernel."""
        self._run, self._workers, self._first = run, workers, run.ledger.position
        self._may_discard = may_discard
        self._start: _Reading | None = None
        self._ranges = 0  # how many result ranges have been applied
        self._previous = self._first, 0.0  # the position and the kernel's seconds at the last timing
        self._lopsided = 0  # how many timings in a row have found that the kernel has nearly all the work
        self.item_seconds = 0.0  # the estimated time of one item in plain Python

    @property
    def _earliest_end(self) -> int:
        """The first item that the kernel could take over."""
        run = self._run
        return run.ledger.position if self._may_discard and not run.may_have_acted else run.feed.taken

    def give_up(self, setback: Setback) -> None:
        """End the run as soon as that is safe.

        Results that are not yet applied are discarded if possible, since applying them may be what makes the run slow.
        """
        if (end := self._earliest_end) < self._run.feed.taken and self._run.end == math.inf:
            self._run.set_back(setback, end)
        else:
            self._run.wind_down(setback)

    def is_losing(self, kernel_seconds: float) -> bool:
        """Return whether the run is so much slower than plain Python that it should end.

        Call this after each result range, with the kernel's time so far in the loop's own statements and its input.
        """
        run, effort, now = self._run, self._run.effort, time.perf_counter()
        waits = effort.cpu_seconds < effort.seconds / 2  # otherwise any idle time may be a wait for a free core
        seconds = effort.seconds if waits else min(effort.seconds, effort.cpu_seconds)
        working = seconds * max(0, 1 - effort.bookkeeping / (effort.seconds or 1))
        working = max(working / 2, working - _ITERATION_SECONDS * effort.items)
        busy, overhead = time.thread_time() + seconds, time.thread_time() - kernel_seconds
        position, self._ranges = run.ledger.position, self._ranges + 1
        if self._start is None:
            if len(run.workers) >= self._workers or self._ranges > 2 * self._workers:
                applied = (position - self._first) / max(1, effort.items)
                self._start = _Reading(
                    now, busy, overhead, working * applied, kernel_seconds + working * applied, position
                )
            return False
        wall = min(now - self._start.wall, busy - self._start.busy)  # any further time went to other programs
        serial = max(0, kernel_seconds + working - self._start.serial)
        count = max(1, position - self._start.position)
        self.item_seconds, total = serial / count, None if run.feed.may_end_early else run.feed.total
        loss = max(wall - serial, overhead - self._start.overhead - _MOST_OVERHEAD * (working - self._start.working))
        coming = loss * (1 if total is None else (total - self._earliest_end) / count)
        # The first chunks are small, so their overhead per item is high. A long loop can afford to wait for large ones.
        ahead = self.item_seconds * (position if total is None else total - position)
        whole = wall + (ahead if self._ranges < _MANY_RANGES else min(ahead, 4 * wall))
        if self._has_little_for_workers(kernel_seconds, working / max(1, effort.items)):
            return True
        forgiven = _FORGIVEN_WITHOUT_TOTAL if total is None else _FORGIVEN_SECONDS
        return loss > forgiven + _FORGIVEN_SHARE * whole and coming > _FORGIVEN_SECONDS

    def _has_little_for_workers(self, kernel_seconds: float, each_in_workers: float) -> bool:
        """Return whether the kernel has nearly all the work, as in a training loop whose workers only make its data.

        The clock cannot show the loss of such a run, since the kernel's own statements are slowed by it too.
        """
        position, (before, earlier) = self._run.ledger.position, self._previous
        if (seconds := kernel_seconds - earlier) < _LEAST_TIMED:
            return False
        self._previous = position, kernel_seconds
        each = seconds / max(1, position - before)
        if each < _QUICK_ITEM and each_in_workers < min(_SENDING_SECONDS, _LEAST_SHARE * each):
            self._lopsided += 1
        else:
            self._lopsided = 0
        return self._lopsided >= _TIMES_IN_A_ROW
