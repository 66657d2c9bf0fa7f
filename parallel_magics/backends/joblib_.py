"""The joblib backend, which runs joblib's tasks on the default pool."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib import cpu_count
from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase, SequentialBackend

from parallel_magics.backends.background.driver import Driver, OwningDriver
from parallel_magics.backends.background.submissions import CallsSubmission, Outbox
from parallel_magics.errors import add_note
from parallel_magics.jobs import failures, pools
from parallel_magics.options import Options
from parallel_magics.telemetry.text import glance
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.reducers import mapped
from parallel_magics.worker.mapping import FunctionItem, JoblibTasks, joblib_tasks

# Options that we accept and ignore, since they change no result.
_HAVE_NO_EFFECT = {"context", "idle_worker_timeout", "prefer", "require", "temp_folder", "verbose"}
_MOST_SHARED = 32  # arrays that one series of calls sends as shared data


class _JoblibCalls(CallsSubmission):
    """The calls of one `joblib.Parallel`. A large array that several tasks take is sent once, as shared data."""

    chunk = 1  # joblib has already batched the tasks

    def __init__(self, choice: pools.PoolChoice, outbox: Outbox, most_copied: float) -> None:
        """Set up the calls so that arrays of more than `most_copied` bytes are shared and read-only."""
        super().__init__(choice, outbox)
        self._most_copied = most_copied
        self.run.shared.item_reducers = mapped.for_variables  # joblib's users collect results in a writable memmap
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._views: dict[int, tuple[Any, Any]] = {}  # by id: the view, and the array to keep that id in use

    def add(self, call: FunctionItem, future: "Future[Any]", owner: object) -> None:
        """Queue one batch of joblib's tasks, with its large arrays made read-only and a name for messages."""
        [tasks] = call.args
        tasks.items = [
            (function, tuple(map(self._share, args)), {name: self._share(value) for name, value in kwargs.items()})
            for function, args, kwargs in tasks.items
        ]
        first = FunctionItem(*tasks.items[0])
        name = f"{getattr(first.function, '__name__', 'task')}({', '.join(map(glance, first.args[:4]))})"
        more = f" and {len(tasks) - 1} more" if len(tasks) > 1 else ""
        super().add(call._replace(args=(JoblibTasks(tasks, name + more),)), future, owner)
        self.label = f"joblib: {name.partition('(')[0]}"

    def _share(self, array: Any) -> Any:
        """Return a read-only view of a large array, and any other value unchanged.

        The second time that an array is seen, its view is added to the shared data.
        """
        if type(array) not in loaded("numpy", "ndarray") or array.nbytes <= self._most_copied or array.dtype.hasobject:
            return array
        if id(array) in self._views:
            return self._views[id(array)][0]
        view = array.view()
        view.flags.writeable = False
        if id(array) in self._seen and len(self._views) < _MOST_SHARED:
            self.run.shared.add({f"array {len(self._views)}": view})
            self._views[id(array)] = view, array
        self._seen[id(array)] = array
        return view


def _most_copied(max_nbytes: int | None, mmap_mode: str | None) -> float:
    """Return the size in bytes above which an array is shared instead of copied.

    With mode "c" a task may write to its array and no other task sees the change, so a copy behaves the same.
    """
    if max_nbytes is None or mmap_mode in (None, "c", "copyonwrite"):
        return math.inf
    if mmap_mode not in ("r", "readonly"):
        raise ValueError(
            f"The parallel_magics backend does not take mmap_mode={mmap_mode!r}. "
            "For tasks to write to one array, pass them an np.memmap."
        )
    return max_nbytes


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """The joblib backend named "parallel_magics", which hands joblib's tasks to the default pool."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(self, **options: Any) -> None:
        known = {name: options.pop(name, None) for name in ("nesting_level", "inner_max_num_threads")}
        super().__init__(**known)  # before 1.5, joblib accepts no other options here
        self._given = options
        self._lock = threading.Lock()
        self._driver: Driver | None = None
        self._owner: OwningDriver | None = None  # owns the workers that have run an initializer
        self._calls = 0  # active calls of `Parallel`, which may overlap if they return generators

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return how many workers `n_jobs` stands for: None is one, -1 is all CPUs, -2 all but one, and so on."""
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0")
        return 1 if n_jobs is None else n_jobs if n_jobs > 0 else max(1, int(cpu_count()) + 1 + n_jobs)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **given: Any) -> int:
        """Check and store the options of a `Parallel`, and return its number of workers. With one, joblib runs it."""
        if (workers := self.effective_n_jobs(n_jobs)) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self.parallel, given = parallel, self._given | given
        self._initializer, self._initargs = given.pop("initializer", None), given.pop("initargs", ())
        most_copied = _most_copied(given.pop("max_nbytes", None), given.pop("mmap_mode", None))
        self._calls_type = functools.partial(_JoblibCalls, most_copied=most_copied)
        if unknown := given.keys() - _HAVE_NO_EFFECT:
            raise TypeError(f"The parallel_magics backend does not take {min(unknown)}.")
        self._options = Options.parse({"workers": workers, "threads": self.inner_max_num_threads})
        return workers

    def start_call(self) -> None:
        """Count a call of `Parallel` as active, until joblib calls `stop_call`."""
        with self._lock:
            self._calls += 1

    def submit(self, func: Any, callback: Callable[["Future[Any]"], object] | None = None) -> "Future[Any]":
        """Queue a batch of tasks, and return its future. `callback` gets that future once it is done."""
        future = Future[Any]()
        if callback:
            future.add_done_callback(callback)
        try:
            with self._lock:
                driver = self._driver = self._driver or Driver(self._choose_pool(), self._calls_type)
            driver.call(joblib_tasks, (func,), {}, future, self)
        except Exception as error:  # if raised in the driver's thread, it would leave joblib waiting
            future.set_exception(error)
        return future

    def apply_async(self, func: Any, callback: Callable[["Future[Any]"], object] | None = None) -> "Future[Any]":
        """Submit a task. Before 1.5, joblib calls this instead of `submit`."""
        return self.submit(func, callback)

    def _choose_pool(self) -> pools.PoolChoice:
        """Return the default pool, or a private one if there is an initializer, which must not affect other jobs."""
        if self._initializer is None:
            return pools.pool.choose(self._options)
        workers, threads = self._options.workers, self._options.threads
        self._owner = self._owner or OwningDriver(workers, self._initializer, self._initargs, None, None, threads)
        return self._owner.choice

    def retrieve_result_callback(self, out: "Future[Any]") -> Any:
        """Return a finished batch's results to joblib, or raise its error with a note of the worker's frames."""
        if (error := out.exception()) and (frames := failures.frames_of(error)):  # joblib drops the traceback
            add_note(error, failures.located("A worker raised it", frames))
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Stop all unfinished tasks. joblib calls this after an error or an interrupt."""
        self._end(Driver.terminate)

    def stop_call(self) -> None:
        """Note that a call of `Parallel` has ended, and close the driver after the last one."""
        with self._lock:
            self._calls -= 1
        if self._calls <= 0:
            self._end(Driver.close)

    def terminate(self) -> None:
        """Reset joblib's batch sizes, and end the private pool, if there is one and no call is active."""
        self.reset_batch_stats()
        if self._owner and self._calls <= 0:
            self._owner.terminate()
            self._owner = None

    def _end(self, how: Callable[[Driver], None]) -> None:
        """Close or terminate the current driver, leaving the workers running for later jobs."""
        with self._lock:
            driver, self._driver = self._driver, None
        if driver:
            how(driver)
