"""`pm.Executor`, a replacement for `concurrent.futures.ProcessPoolExecutor`."""

import atexit
import concurrent.futures
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from parallel_magics.api.dropins.results import Outlet
from parallel_magics.backends.background.driver import Closed, OwningDriver
from parallel_magics.backends.background.submissions import MapMode, MapSubmission
from parallel_magics.options import MOST_WORKERS, whole_number

T = TypeVar("T")

_SHUT_DOWN = "cannot schedule new futures after shutdown"
_drivers: weakref.WeakSet[OwningDriver] = weakref.WeakSet()


class Executor(concurrent.futures.Executor):
    """Takes the place of `ProcessPoolExecutor`, and works with lambdas and notebook functions.

    A worker's death fails its own future with `WorkerDied`, and the executor goes on. `mp_context` is ignored,
    since workers are never forked from this process. `gpus` and `threads` are as in `pm.map`::

        with pm.Executor(4) as executor:
            futures = [executor.submit(lambda url: fetch(url), url) for url in urls]
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        gpus: str | int | Iterable[int] | None = None,
        threads: int | None = None,
    ) -> None:
        size = None if max_workers is None else whole_number("max_workers", max_workers, 1, MOST_WORKERS)
        quota = None if max_tasks_per_child is None else whole_number("max_tasks_per_child", max_tasks_per_child, 1)
        self._driver = OwningDriver(size, initializer, initargs, quota, gpus, threads)
        self._max_workers = self._driver.choice.workers  # undocumented, and read by Dask and others
        _drivers.add(self._driver)
        weakref.finalize(self, self._driver.close)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        if error := self._driver.broken:
            raise error
        future = Future[T]()
        try:
            self._driver.call(fn, args, kwargs, future, self)
        except Closed:
            raise RuntimeError(_SHUT_DOWN) from None
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[T]:
        chunk = whole_number("chunksize", chunksize, 1)
        if more:  # `buffersize`, where Python has it
            return super().map(fn, *iterables, timeout=timeout, **more)
        deadline, outlet = None if timeout is None else time.perf_counter() + timeout, Outlet(self)
        items = list(zip(*iterables, strict=False))
        mode = MapMode(star=True, chunk=chunk if chunk > 1 or self._driver.quota else None, ordered=True, eager=True)
        try:
            submission = self._driver.map(fn, items, mode, outlet)
        except Closed:
            raise RuntimeError(_SHUT_DOWN) from None
        return self._results(submission, outlet, deadline)

    def _results(self, submission: MapSubmission | None, outlet: Outlet, deadline: float | None) -> Iterator[Any]:
        """Yield a map's results, and cancel its waiting items if the reader stops early."""
        try:
            while taken := outlet.take(None if deadline is None else deadline - time.perf_counter(), TimeoutError):
                yield taken.pop()
        finally:
            if submission:
                self._driver.cancel_waiting(submission)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._driver.cancel_waiting()
        self._driver.close()
        if wait:
            self._driver.join()

    def __exit__(self, kind: Any, *_: Any) -> None:
        """Shut down, and wait for the pending calls unless the block was interrupted."""
        try:
            if kind is not KeyboardInterrupt:
                self.shutdown()
        finally:
            self._driver.terminate()
            self._driver.join()


@atexit.register
def _finish_pending_calls() -> None:
    """Wait for every executor's pending calls before Python exits, as the standard library does."""
    for driver in list(_drivers):
        driver.close()
        driver.join()
