"""Runs an event loop from inside one of its own callbacks, which is where a cell's code runs."""

import asyncio
import contextvars
import sys
import time
from collections.abc import Callable
from typing import Any

from parallel_magics.callbacks import do_nothing


def _owed() -> int:
    """Return how many more callbacks the enclosing `_run_once` expects to pop. nest_asyncio's version expects none."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_run_once":
        frame = frame.f_back
    return int(frame.f_locals["ntodo"] - frame.f_locals["i"] - 1) if frame and "ntodo" in frame.f_locals else 0


def _is_entered(context: contextvars.Context) -> bool:
    """Return whether code is already running in this context, which then cannot be entered again."""
    try:
        context.run(do_nothing)
    except RuntimeError:
        return True
    return False


def _run_once(loop: Any, held: list[Any]) -> None:
    """Run the ready callbacks, but move to `held` those whose context is in use further up the stack.

    ipykernel 7 runs every cell in one context. The callback of a queued cell would fail here, and the cell be lost.
    """
    for handle in [each for each in list(loop._ready) if not each.cancelled() and _is_entered(each._context)]:
        loop._ready.remove(handle)
        held.append(handle)
    loop._run_once()


def turn(loop: Any, until: Callable[[], object], seconds: float) -> None:
    """Run the loop's callbacks in this thread, at least once, until `until()` is true or `seconds` have passed."""
    deadline, task, ready = time.perf_counter() + seconds, asyncio.current_task(loop), loop._ready
    owed, alarm, held = _owed(), loop.call_later(seconds, do_nothing), list[Any]()
    if task:
        asyncio._leave_task(loop, task)
    try:
        _run_once(loop, held)
        while not until() and time.perf_counter() < deadline:
            if alarm.when() <= loop.time():
                alarm = loop.call_later(0.001, do_nothing)  # the two clocks may differ
            _run_once(loop, held)
    finally:
        alarm.cancel()
        ready.extendleft(reversed(held))
        if task:
            asyncio._enter_task(loop, task)
        # The enclosing `_run_once` will still pop `owed` callbacks, so pad the queue with a cancelled one.
        for _ in range(owed - len(ready)):
            ready.append(alarm)
