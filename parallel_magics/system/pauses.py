"""Makes a background thread wake less often while its waking would slow the user's code.

Some code, such as a loop of NumPy's random draws, releases the GIL for a moment every few microseconds. A thread that
waits for the GIL is woken at each release, nearly always too late to get it, and the user's code pays a system call
each time. A few threads that wake several times a second can thus slow such a loop by a fifth.
"""

from collections.abc import Callable
from typing import TypeVar

from parallel_magics.system.machine import thread_waits

T = TypeVar("T")

_USUAL_WAKINGS = 10  # the most times that the system wakes a thread in one undisturbed pause
_MEMORY = 0.75  # the share of `slowing` that outlasts such a pause, since a thread may get the GIL at once by luck


class Pauses:
    """The pauses of one background thread. How often it is woken in vain shows how hard the GIL is to get."""

    def __init__(self, most: float = 10) -> None:
        self.slowing = 1.0  # the factor by which the thread should lengthen its intervals, up to `most`
        self._most = most

    def wait(self, block: Callable[[float], T], seconds: float) -> T:
        """Return `block(seconds)`, which sleeps or waits for something, and update `slowing`."""
        before = thread_waits() or 0
        result = block(seconds)
        wakings = (thread_waits() or 0) - before
        self.slowing = min(self._most, max(1.0, wakings / _USUAL_WAKINGS, _MEMORY * self.slowing))
        return result
