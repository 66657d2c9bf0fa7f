"""Decides when a busy process counts as stalled."""

import time
from contextlib import suppress

from parallel_magics import system

LEAST_SECONDS = 10.0
USUAL_TIMES = 10  # an item is suspect once it has taken this many times as long as usual
_MOST_BEYOND = 20.0  # the most seconds to wait beyond the usual time
# CPU time that does not count as activity: clock ticks, and our own reporter thread.
_NOISE_SECONDS, _NOISE_SHARE = 0.03, 0.01


def patience(usual: float, may_be_meant: bool) -> float:
    """Return how many seconds a process may be inactive, given that an item usually takes `usual` seconds.

    With `may_be_meant`, the process is in a wait that may be intended, such as for a server. It is then given more
    time, until a first item shows what is normal.
    """
    if may_be_meant and not usual:
        return 3 * LEAST_SECONDS
    return max(LEAST_SECONDS, min(USUAL_TIMES * usual, usual + _MOST_BEYOND))


def _cpu_seconds(pid: int, with_children: bool, thread: int | None) -> float:
    """Return the CPU time used by a process, or by its `thread` alone, optionally adding that of its descendants."""
    import psutil

    total = 0.0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        total += (
            sum(each.user_time + each.system_time for each in process.threads() if each.id == thread) if thread else 0
        )
        for each in (*([] if thread else [process]), *(process.children(recursive=True) if with_children else ())):
            with suppress(psutil.Error):
                total += sum(each.cpu_times()[:4])
    return total


class StallDetector:
    """Measures how long a process has made no progress while neither it nor its children used any CPU."""

    def __init__(self) -> None:
        self._position: object = None
        self._since = time.perf_counter()
        self._own: float | None = None  # the process's CPU time, read once two checks find the same position
        # The CPU time including its children. They are slow to list, so this is read only when the process is idle.
        self._family: float | None = None

    def stalled_for(self, pid: int, position: object, usual: float, thread: int | None = None) -> float | None:
        """Return how many seconds the process has been stalled, or None if it has not stalled.

        Any change of `position` counts as progress. With a `thread`, the process's other threads are ignored.
        """
        now = time.perf_counter()
        if position != self._position:
            self._position, self._since, self._own, self._family = position, now, None, None
            return None
        own, noise = _cpu_seconds(pid, False, thread), _NOISE_SECONDS + _NOISE_SHARE * (now - self._since)
        if self._own is None:
            self._own = own
        elif own - self._own > noise:
            self._own, self._family, self._since = own, None, now
        elif now - self._since > LEAST_SECONDS / 2:
            family = _cpu_seconds(pid, True, thread)
            if self._family is None:
                self._family = family
                return None
            if abs(family - self._family) > noise:
                self._own, self._family, self._since = own, family, now
            elif now - self._since >= patience(usual, system.machine.waits_for_time_or_data(pid, thread)):
                return now - self._since
        return None
