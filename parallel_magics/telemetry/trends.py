"""Distinguishes steady memory growth from a warm-up, a single jump or fluctuation."""

import itertools
from collections import deque
from typing import NamedTuple

WINDOWS = (20.0, 120.0)  # seconds; the short one finds a fast leak soon
LEAST_GROWTH = 100e6
_PARTS = 5


class Point(NamedTuple):
    """One reading of a process's memory."""

    time: float
    memory: int
    done: int  # how many items or batches the process had finished


class Climb(NamedTuple):
    """A steady rise in memory, and the time and the items that it took."""

    growth: int
    seconds: float
    items: int


class Trend:
    """Keeps a process's readings, and finds a steady climb in them."""

    def __init__(self) -> None:
        self._points: deque[Point] = deque()

    def add(self, point: Point) -> None:
        """Keep a reading unless the last was just now, and drop those that are too old for any window."""
        if not self._points or point.time - self._points[-1].time >= WINDOWS[0] / 40:
            self._points.append(point)
        while point.time - self._points[0].time > 1.1 * WINDOWS[-1]:
            self._points.popleft()

    def climb(self) -> Climb | None:
        """Return the steady growth over the longest window that shows one, or None."""
        return next(filter(None, map(self._climb_over, reversed(WINDOWS))), None)

    def _climb_over(self, seconds: float) -> Climb | None:
        """Return the steady growth over the last `seconds`, if there is any.

        The window is cut into parts. Each part's minimum must exceed the previous one's, and the rises must not taper
        off.
        """
        last = self._points[-1]
        start = last.time - seconds
        if self._points[0].time > start or last.memory - min(point.memory for point in self._points) < LEAST_GROWTH:
            return None
        parts: list[list[Point]] = [[] for _ in range(_PARTS)]
        for point in self._points:
            if point.time > start:
                parts[min(_PARTS - 1, int(_PARTS * (point.time - start) / seconds))].append(point)
        if not all(parts):
            return None
        floors = [min(part, key=lambda point: point.memory) for part in parts]
        rises = [high.memory - low.memory for low, high in itertools.pairwise(floors)]
        if sum(rises) < LEAST_GROWTH or min(rises) < 0.3 * sum(rises) / len(rises) or rises[-1] < 0.5 * rises[0]:
            return None
        return Climb(
            growth=sum(rises), seconds=floors[-1].time - floors[0].time, items=floors[-1].done - floors[0].done
        )
