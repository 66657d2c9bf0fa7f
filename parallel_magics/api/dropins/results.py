"""The objects through which `Pool` and `Executor` deliver results that arrive later."""

import multiprocessing
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from parallel_magics.errors import Failure, hide_our_frames

Callback = Callable[[Any], object] | None


class AsyncResult:
    """The pending result of a `Pool` method such as `apply_async`. It mirrors `multiprocessing.pool.AsyncResult`."""

    def __init__(self, pool: object, callback: Callback, error_callback: Callback) -> None:
        self._pool, self._callbacks = pool, (callback, error_callback)  # keeps the pool alive until the result arrives
        self._done = threading.Event()
        self._number_left = 1  # undocumented, and widely polled for progress; here it counts items
        self._value: Any = None
        self._error: BaseException | None = None

    def ready(self) -> bool:
        return self._done.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._done.wait(timeout)

    def get(self, timeout: float | None = None) -> Any:
        try:
            if not self._done.wait(timeout):
                raise multiprocessing.TimeoutError
            if self._error is not None:
                raise self._error
        except BaseException as error:
            hide_our_frames(error)
            raise
        return self._value

    def _settle(self, value: Any, error: BaseException | None) -> None:
        """Store the value or the error, call the matching callback, and wake whoever waits."""
        self._value, self._error, self._number_left = value, error, 0
        try:
            if callback := self._callbacks[error is not None]:
                callback(value if error is None else error)
        except Exception:  # a failing callback must not end the thread that delivers the other results
            traceback.print_exc()
        self._pool = None
        self._done.set()

    def _settle_by(self, future: "Future[Any]") -> None:
        """Take the value or the error from a finished future. This is the future's done callback."""
        error = future.exception()
        self._settle(future.result() if error is None else None, error)


class Collector:
    """Gathers a map's results. As in the standard library, a failure is raised once all items have run."""

    def __init__(self, result: AsyncResult, total: int) -> None:
        self._result, result._number_left = result, total
        self._parts: dict[int, list[Any]] = {}
        self._first: Failure | None = None

    def receive(self, start: int, values: list[Any], failure: Failure | None) -> None:
        """Collect the results from item `start` on, and remember the failure with the lowest index."""
        self._parts[start] = values
        self._result._number_left -= len(values)
        if failure and (self._first is None or failure.index < self._first.index):
            self._first = failure

    def conclude(self, error: BaseException | None) -> None:
        """End the map: give the `AsyncResult` its earliest failure, or else `error`, or else the list of results."""
        error = self._first.error if self._first else error
        values: list[Any] = []
        for start in sorted(self._parts):
            values += self._parts[start]
        self._result._settle(values if error is None else None, error)


class ResultIterator:
    """The iterator that `Pool.imap` returns. Raises a failed item's exception in its turn, and can then continue."""

    def __init__(self, outlet: "Outlet") -> None:
        self._outlet = outlet

    def __iter__(self) -> "ResultIterator":
        return self

    def next(self, timeout: float | None = None) -> Any:
        try:
            for value in self._outlet.take(timeout, multiprocessing.TimeoutError):
                return value
        except BaseException as error:
            hide_our_frames(error)
            raise
        raise StopIteration

    __next__ = next


class _Raised:
    """Marks an exception among the results that wait to be taken."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        if isinstance(error, StopIteration):  # it would silently end the caller's loop
            self.error = RuntimeError("an item raised StopIteration")
            self.error.__cause__ = error


class Outlet:
    """A queue that carries the results of `Pool.imap` or `Executor.map` from the pool's thread to their reader."""

    def __init__(self, pool: object) -> None:
        self._pool = pool  # keeps the pool alive; None once the map has ended
        self._values: deque[Any] = deque()
        self._changed = threading.Condition()

    def receive(self, start: int, values: list[Any], failure: Failure | None) -> None:
        """Queue newly finished results, or a failed item's error, and wake the reader."""
        with self._changed:
            self._values += [_Raised(failure.error)] if failure else values
            self._changed.notify_all()

    def conclude(self, error: BaseException | None) -> None:
        """Mark the end of the map. The reader gets `error`, if any, after the queued results."""
        with self._changed:
            self._values += [] if error is None else [_Raised(error)]
            self._pool = None
            self._changed.notify_all()

    def take(self, timeout: float | None, lateness: type[Exception]) -> list[Any]:
        """Return the next result in a list, or an empty list after the last. Raise `lateness` on a timeout."""
        with self._changed:
            if not self._changed.wait_for(lambda: bool(self._values) or self._pool is None, timeout):
                raise lateness
            if not self._values:
                return []
            if type(value := self._values.popleft()) is _Raised:
                raise value.error
            return [value]
