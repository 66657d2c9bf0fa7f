"""Sends the locks, queues, pipes and shared values of `multiprocessing`, in a pool's `initargs` or a dataset.

They expect to be inherited by a fork, or pickled while a process is spawned. We can pass file descriptors. But a lock
that was made for forking has no name by which another process could open it. So it stays in the kernel, where one
thread for each worker thread acquires and releases it on that thread's behalf.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from parallel_magics import system
from parallel_magics.transfer.adapters import multiprocessing_
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.recipes import Recipe, Refused
from parallel_magics.transfer.reducers import mapped
from parallel_magics.transfer.segment import Segment

MOST_DESCRIPTORS = 250  # Linux passes 253 in one message
_SLICE = 0.2  # seconds of each wait for a lock, after which the kernel can notice that the worker has died

passed: list[Segment] = []  # in a worker, the descriptors that came with the initializer
_links = threading.local()  # in a worker, `own` is each thread's `_Link`


class _Passed:
    """A placeholder for a file descriptor, by its position in `passed`."""

    def __init__(self, number: int) -> None:
        self._number = number

    def detach(self) -> int:
        """Return a duplicate of the descriptor for the caller to own. `multiprocessing` calls this when unpickling."""
        return os.dup(passed[self._number].fd or 0)


def _pipe(cls: type, end: _Passed, readable: bool, writable: bool) -> Any:
    """Rebuild a Windows pipe connection in a worker, from the descriptor that was passed."""
    return cls(system.files.handle_from(end.detach()), readable, writable)


def _in_background(work: Callable[[Channel], None], channel: Channel) -> None:
    threading.Thread(target=work, args=[channel], name="parallel-magics locks", daemon=True).start()


class InheritedResources:
    """Holds the descriptors and locks that one pool's workers inherit, and operates those locks on their behalf."""

    DupFd = _Passed  # `multiprocessing` expects this and `duplicate_for_child` of a process that is being spawned

    def __init__(self) -> None:
        self.descriptors: list[Segment] = []
        self._locks: list[Any] = []
        self._connector = -1  # the number of the descriptor over which workers send us their connections
        self._listener: Channel | None = None

    def duplicate_for_child(self, fd: int) -> int:
        """Add a copy of the descriptor to those that workers get, and return its position."""
        if len(self.descriptors) == MOST_DESCRIPTORS:
            raise Refused(f"one of more than {MOST_DESCRIPTORS} pipes")
        self.descriptors.append(Segment(os.dup(fd)))
        return len(self.descriptors) - 1

    def reducer_for(self, cls: type) -> Any:
        """Return the reducer for a class of lock, queue, pipe or shared memory, or None for any other."""
        if multiprocessing_.is_lock(cls):
            return self._reduce_lock
        if cls in multiprocessing_.windows_pipe_types():  # their own reducer serves one process only
            return self._reduce_pipe
        return multiprocessing_.reducer_for(cls) or mapped.for_variables(cls)

    def _reduce_pipe(self, pipe: Any) -> Recipe:
        """Send a Windows pipe as a descriptor that every worker gets, from which `_pipe` rebuilds it."""
        copy = Segment(system.files.descriptor_from(pipe.fileno()))
        return _pipe, (type(pipe), _Passed(self.duplicate_for_child(copy.fd or 0)), pipe.readable, pipe.writable)

    def _reduce_lock(self, lock: Any) -> Recipe:
        """Send a lock as a proxy for the kernel's. The first one starts the thread that accepts workers."""
        if self._listener is None:
            self._listener, connector = Channel.pair(blocking=True)
            self._connector = self.duplicate_for_child(connector.fd or 0)
            _in_background(self._receive, self._listener)
        self._locks.append(inner := multiprocessing_.semaphore_of(lock))
        remote = _RemoteSemaphore(self._connector, len(self._locks) - 1, inner.kind, inner.maxvalue)
        return multiprocessing_.lock_around, (type(lock), remote)

    def _receive(self, listener: Channel) -> None:
        """Start a serving thread for each connection that a worker thread sends."""
        with closing(listener), suppress(EOFError, OSError):
            while True:
                for _, [end] in listener.receive():
                    _in_background(self._serve, Channel.adopt(end.detach()))

    def _serve(self, channel: Channel) -> None:
        """Answer one worker thread's calls on the locks. When it disconnects or dies, release those that it held."""
        with closing(channel), suppress(EOFError, OSError):
            while True:
                for request, _ in channel.receive():
                    channel.send(self._answer(*request))
        for lock in self._locks:
            multiprocessing_.release_if_held(lock)

    def _answer(self, number: int, method: str, arguments: tuple[object, ...]) -> object:
        """Call a method of the lock with this number. Return its result, or the exception that it raised."""
        try:
            return getattr(self._locks[number], method)(*arguments)
        except Exception as error:
            return error

    def close(self) -> None:
        self.descriptors.clear()
        if self._listener:
            self._listener.link.hang_up()


class _Link:
    """One worker thread's connection to the kernel thread that operates locks for it."""

    def __init__(self, connector: int) -> None:
        self.pid = os.getpid()
        self._channel, theirs = Channel.pair(blocking=True)
        with closing(Channel.adopt(_Passed(connector).detach())) as channel:
            channel.send(None, [theirs])

    def ask(self, request: object) -> Any:
        """Have the kernel make one call on a lock, and wait for its answer."""
        self._channel.send(request)
        while not (deliveries := self._channel.receive()):
            pass
        return deliveries[0][0]

    def __del__(self) -> None:
        self._channel.close()


class _RemoteSemaphore(multiprocessing_.Semaphore):
    """A worker's proxy for a lock in the kernel, which forwards each call there."""

    def __init__(self, connector: int, number: int, kind: int, maxvalue: int) -> None:
        self._connector, self._number, self.kind, self.maxvalue = connector, number, kind, maxvalue

    def call(self, method: str, *arguments: object) -> Any:
        # An interrupt could leave an answer unread on the link, so the link is kept only after a complete exchange.
        link, _links.own = getattr(_links, "own", None), None
        if link is None or link.pid != os.getpid():
            link = _Link(self._connector)
        answer, _links.own = link.ask((self._number, method, arguments)), link
        if isinstance(answer, Exception):
            raise answer
        return answer

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        deadline = time.perf_counter() + (float("inf") if timeout is None else timeout)
        while not self.call("acquire", block, min(_SLICE, deadline - time.perf_counter())):
            if not block or time.perf_counter() >= deadline:
                return False
        return True
