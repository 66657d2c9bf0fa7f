"""Runs coroutines on the event loop of the notebook's own `await`, to which its clients and locks are bound."""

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
# For each task of `complete`: whether `turn` has already raised a cancellation that asyncio has yet to deliver.
_cancelled_early: dict[object, bool] = {}


def current() -> asyncio.AbstractEventLoop:
    """Return this thread's event loop. If none is running, every job gets the same one."""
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
        raise ParallelError(
            f"The running event loop is {kind}'s, on which items cannot be awaited. Use asyncio's own event loop."
        )
    return loop


def turn(until: Callable[[], object], seconds: float) -> None:
    """Run the event loop's tasks until the condition holds or the time is up.

    To the user's code, a `for` loop that awaits acts like an `await`. So this raises `CancelledError` if that code is
    cancelled, as by a timeout.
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
    """Await the coroutine, so that it sees each cancellation only once.

    After `turn` has raised a cancellation, asyncio would throw it a second time at the next `await`.
    """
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
    """Run the coroutine to its end, and return its result. An interrupt cancels it."""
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
    """Return the value, or its result if it is a coroutine.

    The kernel needs this to run the items of an `io` job one at a time, since their function may be `async`.
    """
    return complete(value) if isinstance(value, Coroutine) else value
