"""Makes a background thread wake less often while its waking would slow the user's code.

Some code, such as a loop of NumPy's random draws, releases the GIL for a moment every few microseconds. A thread that
waits for the GIL is woken at each release, nearly always too late to get it, and the user's code pays a system call
each time. A few threads that wake some times a second can thus slow such a loop by a fifth.
"""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_USUAL_COST = 0.00015  # the most CPU seconds that an undisturbed wait takes
_MEMORY = 0.85  # the share of `slowing` that outlasts a cheap wait, since a thread may get the GIL at once by luck


class Pauses:
    """The waits of one background thread. Their CPU time shows how hard the GIL is to get."""

    def __init__(self, most: float = 10) -> None:
        self.slowing = 1.0  # the factor by which the thread should lengthen its intervals, up to `most`
        self._most = most

    def wait(self, block: Callable[[float], T], seconds: float) -> T:
        """Return `block(seconds)`, which sleeps or waits for something, and update `slowing`."""
        before = time.thread_time()
        result = block(seconds)
        cost = (time.thread_time() - before) / _USUAL_COST
        self.slowing = min(self._most, max(1.0, cost, _MEMORY * self.slowing))
        return result
