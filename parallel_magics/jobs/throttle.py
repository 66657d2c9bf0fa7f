"""When the next item of a job may start: by its `rate`, and after a pause that a server has asked for."""

import time

_SHORT = 0.02  # between two starts; below this a late start is made up for, since waking takes a good part of it
_SLACK = 0.005

_latest: dict[float, float] = {}  # the last start at each rate, so that one job after another keeps to it too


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
        """The seconds that are left of a pause."""
        return max(0.0, self._paused_until - time.perf_counter())

    def pause_for(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.perf_counter() + seconds)

    def take_back(self) -> None:
        """The item that started last has asked nothing of anybody, so the next may have its turn."""
        self._next -= self.interval

    def note_start(self) -> None:
        if self.interval:
            now = _latest[self.interval] = time.perf_counter()
            self._next = max(self._next, now - (_SLACK if self.interval < _SHORT else 0)) + self.interval
