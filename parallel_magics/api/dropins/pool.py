"""`pm.Pool`, a replacement for `multiprocessing.Pool`."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NoReturn, Self

from parallel_magics.api.dropins.results import AsyncResult, Callback, Collector, Outlet, ResultIterator
from parallel_magics.backends.background.driver import Closed, OwningDriver
from parallel_magics.backends.background.submissions import MapMode, Receiver
from parallel_magics.jobs.pools import OwnWorkers, PoolChoice
from parallel_magics.options import MOST_WORKERS, whole_number

Function = Callable[..., Any]


class Pool(OwnWorkers):
    """Takes the place of `multiprocessing.Pool`, and works with lambdas and notebook functions.

    A worker's death fails its own task with `WorkerDied`. `context` is ignored, since workers are never forked
    from this process. `gpus` and `threads` are as in `pm.map`::

        with pm.Pool(4, initializer=load_model) as pool:
            labels = pool.map(lambda image: model(image), images)
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        *,
        gpus: str | int | Iterable[int] | None = None,
        threads: int | None = None,
    ) -> None:
        size = None if processes is None else whole_number("processes", processes, 1, MOST_WORKERS)
        if maxtasksperchild is not None and (not isinstance(maxtasksperchild, int) or maxtasksperchild < 1):
            raise ValueError(f"maxtasksperchild must be a positive int or None, not {maxtasksperchild!r}")
        self._driver = OwningDriver(size, initializer, initargs, maxtasksperchild, gpus, threads)
        self._processes = self._driver.choice.workers  # undocumented, and widely read
        weakref.finalize(self, self._driver.terminate)

    def _choice(self) -> PoolChoice:
        """Return this pool's workers, for a job that names it in its `pool` option."""
        self._check_running()
        return self._driver.choice

    def _check_running(self) -> None:
        if self._driver.closed:
            raise ValueError("Pool not running")

    def apply(self, func: Function, args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}) -> Any:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Function,
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        result, future = AsyncResult(self, callback, error_callback), Future[Any]()
        future.add_done_callback(result._settle_by)
        try:
            self._driver.call(func, args, kwds, future, None)
        except Closed:
            self._check_running()
        return result

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.map_async(func, iterable, chunksize).get()

    def starmap(self, func: Function, iterable: Iterable[Iterable[Any]], chunksize: int | None = None) -> Any:
        return self.starmap_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self._collect(func, iterable, False, chunksize, AsyncResult(self, callback, error_callback))

    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self._collect(func, iterable, True, chunksize, AsyncResult(self, callback, error_callback))

    def _collect(
        self, func: Function, iterable: Iterable[Any], star: bool, chunk: int | None, result: AsyncResult
    ) -> AsyncResult:
        """Submit a map whose results are delivered to `result` as one list."""
        self._check_running()
        items = iterable if type(iterable) is range else list(iterable)
        if chunk is not None and items:
            chunk = whole_number("chunksize", chunk, 1)
        elif self._driver.quota:  # `maxtasksperchild` counts chunks, so use the standard library's chunk size
            chunk = -(-len(items) // (4 * self._processes))
        self._submit(
            func,
            items,
            MapMode(star=star, chunk=chunk or None, ordered=False, eager=False),
            Collector(result, len(items)),
        )
        return result

    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> ResultIterator:
        return self._stream(func, iterable, chunksize, ordered=True)

    def imap_unordered(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> ResultIterator:
        return self._stream(func, iterable, chunksize, ordered=False)

    def _stream(self, func: Function, iterable: Iterable[Any], chunk: int, ordered: bool) -> ResultIterator:
        """Submit a map, and return an iterator that yields its results as they arrive."""
        chunk, outlet = whole_number("chunksize", chunk, 1), Outlet(self)
        mode = MapMode(
            star=False, chunk=chunk if chunk > 1 or self._driver.quota else None, ordered=ordered, eager=True
        )
        self._submit(func, iterable, mode, outlet)
        return ResultIterator(outlet)

    def _submit(self, func: Function, items: Iterable[Any], mode: MapMode, receiver: Receiver) -> None:
        """Hand a map to the background thread, which passes its results to `receiver`. Raise if the pool is closed."""
        try:
            self._driver.map(func, items, mode, receiver)
        except Closed:
            self._check_running()

    def close(self) -> None:
        """Take no more tasks. The workers exit once they have done those that were given."""
        self._driver.close()

    def terminate(self) -> None:
        """Stop the workers now. A result that has not come raises `ParallelError`."""
        self._driver.terminate()
        self._driver.join()

    def join(self) -> None:
        """Wait for the workers to exit, after `close` or `terminate`."""
        if not self._driver.closed:
            raise ValueError("Pool is still running")
        self._driver.join()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def __repr__(self) -> str:
        return f"<pm.Pool of {self._processes} workers, {'closed' if self._driver.closed else 'running'}>"
