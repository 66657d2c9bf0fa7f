"""A pool's background thread, which handles timeouts, stalls and idle exits even when no job's thread is waiting."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from parallel_magics.errors import tell_of_fault
from parallel_magics.pool.stalls import StallWatch
from parallel_magics.system.pauses import pause, stretched

if TYPE_CHECKING:
    from parallel_magics.pool.engine import Engine

IDLE_SECONDS = 600.0
_ROUND = 0.2  # seconds between the thread's wake-ups
# While no job runs, it sleeps up to this many seconds if there is no worker, or if waking slows the user's code.
_LONGEST_ROUND = 30.0
_LOOK = 1.0  # seconds between checks for stalls and idle workers


def start_watchdog(engine: "Engine") -> None:
    """Start the watchdog thread of a pool. The thread ends when the pool's current launcher does."""
    threading.Thread(
        target=_watch, args=[engine, engine.launcher], name="parallel-magics watchdog", daemon=True
    ).start()


def _watch(engine: "Engine", launcher: object) -> None:
    """Read the pool's channels when no other thread does, and call `_look` each second, until `launcher` ends."""
    stalls, next_look = StallWatch(), 0.0
    while engine.launcher is launcher:
        seconds = stretched(_ROUND, _LONGEST_ROUND, system_calls=10) if engine.workers else _LONGEST_ROUND
        if seconds > _ROUND:
            engine.has_news.clear()
        if seconds == _ROUND or engine.accounts or engine.launcher is not launcher:
            pause(time.sleep, _ROUND)
        elif pause(engine.has_news.wait, seconds):
            continue
        try:
            if time.perf_counter() - engine.reactor.last_pumped > _ROUND / 2:
                engine.pump(0)
            if time.perf_counter() >= next_look:
                next_look = time.perf_counter() + _LOOK
                _look(engine, stalls)
        except Exception as error:  # timeouts must go on working
            tell_of_fault("the watchdog of a pool", error)


def _look(engine: "Engine", stalls: StallWatch) -> None:
    """Report stalls, do the pool's housekeeping, and end workers that have been idle for too long."""
    with engine.reactor.locked():
        stalls.look(engine.workers, engine.scheduler.running(), engine.accounts)
        engine.do_housekeeping()
        if not engine.accounts:
            engine.end_idle_workers(IDLE_SECONDS)


def repeat(look: Callable[[], None], seconds: float, goes_on: Callable[[], bool], name: str) -> None:
    """Call `look` at this interval while `goes_on()` is true. Report its errors under `name`, and carry on."""
    while goes_on():
        pause(time.sleep, stretched(seconds, 10 * seconds))
        try:
            look()
        except Exception as error:
            tell_of_fault(name, error)
