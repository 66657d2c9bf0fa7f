"""Makes a background thread wake less often while its waking would slow the user's code.

Some code, such as a loop of NumPy's random draws, releases the GIL for a moment every few microseconds. A thread that
waits for the GIL is woken at each release, nearly always too late to get it, and the user's code pays a system call
each time. A few threads that wake several times a second can thus slow such a loop by a fifth.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from parallel_magics.system.machine import thread_waits

T = TypeVar("T")

_PAUSE_PER_WAKING = 0.001  # seconds; about 200 times what one waking costs the user's code
_MEMORY = 0.75  # the share of the count that outlasts a pause, since a thread may get the GIL at once by luck
_wakings = 0.0  # how often the system has lately woken any one of our threads before it got the GIL


def stretched(seconds: float, longest: float, system_calls: int = 1) -> float:
    """Return how long to pause in place of `seconds`, so that waking costs the user's code little.

    `system_calls` is about how many the work between two pauses makes, since each must get the GIL again.
    """
    return max(seconds, min(longest, _wakings * _PAUSE_PER_WAKING * system_calls))


def pause(block: Callable[[Any], T], seconds: float | None) -> T:
    """Return `block(seconds)`, which sleeps or waits for something, and note how hard the GIL was to get after it."""
    global _wakings
    before = thread_waits() or 0
    result = block(seconds)
    _wakings = max((thread_waits() or 0) - before, _MEMORY * _wakings)
    return result


def forget_wakings() -> None:
    """Go back to the usual pauses, since other code is about to run."""
    global _wakings
    _wakings = 0.0
