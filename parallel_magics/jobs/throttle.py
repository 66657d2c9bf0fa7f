"""Decides when a job's next item may start, given its `rate` and any pause that a server has asked for."""

import time

# At intervals below `_SHORT` seconds, waking up takes much of the interval, so up to `_SLACK` of lateness is made up.
_SHORT = 0.02
_SLACK = 0.005

_latest: dict[float, float] = {}  # the last start time for each interval, so that a rate also holds across jobs


class Throttle:
    """Spaces the starts of items evenly."""

    def __init__(self, rate: float | None, paused_until: float = 0.0) -> None:
        self.interval = 1 / rate if rate else 0.0
        self._next = _latest[self.interval] + self.interval if self.interval in _latest else 0.0
        self._paused_until = paused_until

    @property
    def wait(self) -> float:
        """The seconds until an item may start."""
        until = max(self._next, self._paused_until)
        return until and max(0.0, until - time.perf_counter())

    @property
    def pause(self) -> float:
        """The seconds that are left of a server's pause, which the progress bar and the monitor show."""
        return max(0.0, self._paused_until - time.perf_counter())

    def pause_for(self, seconds: float) -> None:
        """Let no item start for this many seconds, as a server has asked. A longer pause stays in force."""
        self._paused_until = max(self._paused_until, time.perf_counter() + seconds)

    def take_back(self) -> None:
        """Let the next item start one interval sooner, because the last one was skipped and made no request."""
        self._next -= self.interval

    def note_start(self) -> None:
        """Record that an item starts now, so that the next one waits for its interval."""
        if self.interval:
            now = _latest[self.interval] = time.perf_counter()
            self._next = max(self._next, now - (_SLACK if self.interval < _SHORT else 0)) + self.interval
