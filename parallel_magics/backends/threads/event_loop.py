"""Runs coroutines on the loop that the notebook's own `await` uses, since its clients and locks are bound to that."""

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.reporting.output import shell
from parallel_magics.transfer.adapters import asyncio_

_CLEAN_UP_SECONDS = 0.5

_own = threading.local()
_cancelled_early: dict[object, bool] = {}  # for each task of `complete`: `turn` has raised a cancel that is pending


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
    """Let its tasks run, until the condition holds or the time is up.

    To the user's code a loop that awaits is an `await`, so this raises if that code is cancelled, as by a timeout.
    """

    async def inside() -> None:
        asyncio_.turn(loop, until, seconds)

    if not (loop := current()).is_running():
        loop.run_until_complete(inside())
    elif (task := asyncio.current_task(loop)) and task in _cancelled_early:
        cancels = task.cancelling()
        asyncio_.turn(loop, lambda: until() or task.cancelling() > cancels, seconds)
        if task.cancelling() > cancels:
            _cancelled_early[task] = True
            raise asyncio.CancelledError
    else:
        asyncio_.turn(loop, until, seconds)


@types.coroutine
def _cancelled_once(coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Await the coroutine. asyncio would throw a cancel that `turn` has raised a second time, at the next `await`."""
    task, step, value = asyncio.current_task(), coroutine.send, None
    while True:
        _cancelled_early[task] = False
        try:
            awaited = step(value)
        except StopIteration as end:
            return end.value
        finally:
            is_pending = _cancelled_early.pop(task)
        if is_pending:
            with suppress(asyncio.CancelledError):
                yield
        try:
            step, value = coroutine.send, (yield awaited)
        except BaseException as error:
            step, value = coroutine.throw, error


def complete(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Returns what the coroutine does. An interrupt cancels it."""
    values, errors = list[Any](), list[BaseException]()

    async def caught() -> None:
        try:
            values.append(await _cancelled_once(coroutine))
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
