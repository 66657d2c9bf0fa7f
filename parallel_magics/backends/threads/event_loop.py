"""Runs coroutines on the loop that the notebook's own `await` uses, since its clients and locks are bound to that."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.reporting.output import shell
from parallel_magics.transfer.adapters import asyncio_

_CLEAN_UP_SECONDS = 0.5

_own = threading.local()


def current() -> asyncio.AbstractEventLoop:
    """This thread's. If none runs, it is the same from job to job."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        if shell() and threading.current_thread() is threading.main_thread():
            from IPython.core.async_helpers import get_asyncio_loop

            loop = get_asyncio_loop()
        else:
            loop = _own.loop = getattr(_own, "loop", None) or asyncio.new_event_loop()
    if not isinstance(loop, asyncio.BaseEventLoop):
        kind = type(loop).__module__
        raise ParallelError(f"The running event loop is {kind}'s, which cannot be turned from a job. Use asyncio's.")
    return loop


def turn(until: Callable[[], object], seconds: float) -> None:
    """Let its tasks run, until the condition holds or the time is up."""

    async def inside() -> None:
        asyncio_.turn(loop, until, seconds)

    if (loop := current()).is_running():
        asyncio_.turn(loop, until, seconds)
    else:
        loop.run_until_complete(inside())


def complete(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Returns what the coroutine does. An interrupt cancels it."""
    values, errors = list[Any](), list[BaseException]()

    async def caught() -> None:
        try:
            values.append(await coroutine)
        except BaseException as error:  # a task would throw an interrupt out of the loop itself
            errors.append(error)

    task = current().create_task(caught())
    try:
        while not task.done():
            turn(task.done, 1.0)
    except BaseException:
        task.cancel()
        turn(task.done, _CLEAN_UP_SECONDS)
        raise
    if errors:
        raise errors.pop()
    return values.pop()


def outcome(value: Any) -> Any:
    """The value, once it has been awaited if it is a coroutine."""
    return complete(value) if isinstance(value, Coroutine) else value
