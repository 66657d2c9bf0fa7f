"""The private parts of `multiprocessing`, and of `multiprocess`, which is a copy of it."""

import abc
import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from parallel_magics.transfer.kinds import loaded

C_VALUE: Any = ctypes.Array.__base__  # the base class of all ctypes values, which has no public name


def _loaded(module: str, name: str) -> list[Any]:
    """Return `module.name` from each of the two libraries that has imported that module."""
    return [each for library in ("multiprocessing", "multiprocess") for each in loaded(f"{library}.{module}", name)]


def lock_types() -> tuple[type, ...]:
    """Return the base classes of both libraries' locks and semaphores, by which to recognize one that is being sent."""
    return tuple(_loaded("synchronize", "SemLock"))


def is_lock(cls: type) -> bool:
    """Return whether the class is a lock or semaphore, which stays in the kernel while workers get a proxy for it."""
    return issubclass(cls, lock_types())


def windows_pipe_types() -> list[type]:
    """Return the classes of pipes on Windows, which need a reducer of ours. On other systems there are none."""
    return _loaded("connection", "PipeConnection")


def inheritable_types() -> tuple[type, ...]:
    """Return the types that can be sent only to a starting process. Plain pickle would send a pipe as its number."""
    queues = _loaded("queues", "Queue") + _loaded("queues", "SimpleQueue")
    pipes = _loaded("connection", "Connection") + windows_pipe_types()
    return (*lock_types(), *queues, *pipes, *_loaded("sharedctypes", "SynchronizedBase"))


def reducer_for(cls: type) -> Any:
    """Return the library's own reducer for pipes, sockets and shared values, or the plain one for a queue."""
    if windows_pipe_types() and cls in (*loaded("socket", "socket"), *_loaded("connection", "Connection")):
        return None  # on Windows, the library's reducer serves only one receiving process
    if cls.__module__ != "builtins" and not cls.__module__.startswith(("torch", "functools")):
        for pickler in _loaded("reduction", "ForkingPickler"):
            if cls in pickler._extra_reducers:
                return pickler._extra_reducers[cls]
    return (lambda obj: obj.__reduce_ex__(5)) if issubclass(cls, inheritable_types()) else None


@contextmanager
def spawning(process: object) -> Iterator[None]:
    """Make `multiprocessing` believe that `process` is being spawned, so that it allows queues to be pickled."""
    with ExitStack() as stack:
        for announce in _loaded("context", "set_spawning_popen"):
            announce(process)
            stack.callback(announce, None)
        yield


class Semaphore(abc.ABC):
    """Base class for substitutes for the C semaphore inside a `multiprocessing` lock."""

    name = None

    @abc.abstractmethod
    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the real semaphore, which is in another process, and return its result."""

    @abc.abstractmethod
    def acquire(self, block: bool = True, timeout: float | None = None) -> bool: ...

    def release(self) -> None:
        self.call("release")

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _count(self) -> Any:
        return self.call("_count")

    def _is_mine(self) -> Any:
        return self.call("_is_mine")

    def _is_zero(self) -> Any:
        return self.call("_is_zero")

    def _get_value(self) -> Any:
        return self.call("_get_value")


def semaphore_of(lock: Any) -> Any:
    """Return the C semaphore inside a lock, which the kernel acquires and releases on a worker's behalf."""
    return lock._semlock


def lock_around(cls: Any, semaphore: Semaphore) -> Any:
    """Create a lock of class `cls` that uses this semaphore.

    A worker's copy of one of the kernel's locks is unpickled by this.
    """
    lock = cls.__new__(cls)
    lock._semlock = semaphore
    lock._make_methods()
    return lock


def release_if_held(semaphore: Any) -> None:
    """Fully release a lock that this thread holds. Leave a counting semaphore alone.

    The kernel does this for a worker that has died, so that the others do not wait for the lock for ever.
    """
    while semaphore.maxvalue == 1 and semaphore._is_mine():
        semaphore.release()


def is_shared_value(value: object) -> bool:
    """Return whether a ctypes object was allocated in shared memory, as by `RawValue` or `RawArray`.

    Such an object is sent as that same memory and not as a copy, so that every process sees a write to it.
    """
    return hasattr(value, "_wrapper")


def fake_parent_process(library: Any, number: int, parent: int, sentinel: int) -> None:
    """Make `current_process` and `parent_process` answer as in a pool's worker, since code uses them to detect one."""
    process = library.current_process()
    process.name, process._identity = f"PoolWorker-{number}", (number,)
    library.process._parent_process = library.process._ParentProcess("MainProcess", parent, sentinel)


def finish_process() -> None:
    """Wait for threads, flush the queues and run the finalizers, as a `multiprocessing` process does at exit."""
    threading._shutdown()  # type: ignore[attr-defined]
    for finish in _loaded("util", "_exit_function"):
        finish()
    sys.modules["logging"].shutdown()
