"""Measures, while a loop runs, whether the workers are making it faster."""

import math
import time
from typing import NamedTuple

from parallel_magics.backends.processes.checked import CheckedRun
from parallel_magics.jobs.run import Setback

_FORGIVEN_SECONDS, _FORGIVEN_SHARE = 0.01, 0.03  # a smaller loss is not worth ending a run for
_ITERATION_SECONDS = 3e-7  # what a worker's code adds to each iteration, which is too little to time as it happens


class _Reading(NamedTuple):
    """A measurement of a run's times, in seconds, taken when `position` items had been applied."""

    wall: float
    busy: float  # the time that the kernel and all the workers have spent, added up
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
        busy = time.thread_time() + seconds
        position, self._ranges = run.ledger.position, self._ranges + 1
        if self._start is None:
            if len(run.workers) >= self._workers or self._ranges > 2 * self._workers:
                applied = (position - self._first) / max(1, effort.items)
                self._start = _Reading(now, busy, kernel_seconds + working * applied, position)
            return False
        wall = min(now - self._start.wall, busy - self._start.busy)  # any further time went to other programs
        serial = max(0, kernel_seconds + working - self._start.serial)
        count = max(1, position - self._start.position)
        self.item_seconds, total = serial / count, run.feed.total
        coming = (wall - serial) * (1 if total is None else (total - self._earliest_end) / count)
        # The first chunks are small, so their overhead per item is high. A long loop can afford to wait for large ones.
        whole = wall + self.item_seconds * (position if total is None else total - position)
        return wall - serial > _FORGIVEN_SECONDS + _FORGIVEN_SHARE * whole and coming > _FORGIVEN_SECONDS
