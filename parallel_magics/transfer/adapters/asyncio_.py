"""Turns an event loop from inside one of its own callbacks, as a cell's code is."""

import asyncio
import sys
import time
from collections.abc import Callable
from typing import Any


def _owed() -> int:
    """How many more callbacks the turn that we are inside has counted on. That of nest_asyncio counts on none."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_run_once":
        frame = frame.f_back
    return int(frame.f_locals["ntodo"] - frame.f_locals["i"] - 1) if frame and "ntodo" in frame.f_locals else 0


def turn(loop: Any, until: Callable[[], object], seconds: float) -> None:
    """Run its callbacks, once at least, until the condition holds or the time is up. It runs in this thread."""
    deadline, task, ready = time.perf_counter() + seconds, asyncio.current_task(loop), loop._ready
    owed, alarm = _owed(), loop.call_later(seconds, bool)
    if task:
        asyncio._leave_task(loop, task)
    try:
        loop._run_once()
        while not until() and time.perf_counter() < deadline:
            if alarm.when() <= loop.time():
                alarm = loop.call_later(0.001, bool)  # the two clocks may differ
            loop._run_once()
    finally:
        alarm.cancel()
        if task:
            asyncio._enter_task(loop, task)
        for _ in range(owed - len(ready)):
            ready.append(alarm)
