"""Measures how many items a second a loop or a job has finished lately."""

import threading
import time
from collections import deque

_LEAST_SECONDS, _LEAST_ITEMS = 5.0, 20  # the least that a measurement covers, once that much has run


class Speed:
    """The recent rate, which the bar and the sidebar both show. A pause that a server has asked for does not count."""

    def __init__(self, done: int) -> None:
        self._lock = threading.Lock()
        self._looked, self._clock = time.perf_counter(), 0.0
        self._readings = deque([(0.0, done)])  # (clock, count) at each rise of the count

    def update(self, done: int, is_paused: bool = False) -> float | None:
        """Record that `done` items have finished, and return the rate, or None until one has."""
        with self._lock:
            now, readings = time.perf_counter(), self._readings
            self._clock, self._looked = self._clock + (0 if is_paused else now - self._looked), now
            if done > readings[-1][1]:
                readings.append((self._clock, done))
            while readings[-1][1] - readings[0][1] > _LEAST_ITEMS:
                then, count = readings[1]
                if self._clock - then < _LEAST_SECONDS or done - count < _LEAST_ITEMS:
                    break
                readings.popleft()
            then, count = readings[0]
            return (done - count) / (self._clock - then) if done > count and self._clock > then else None
