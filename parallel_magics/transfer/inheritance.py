"""Lets the locks, queues, pipes and shared values of `multiprocessing` cross in a pool's `initargs`.

They expect to be inherited by a fork, or pickled while a process is spawned. Descriptors we can pass. A lock
that was made for forking has no name by which another process could open it, so it stays in the kernel,
where a thread works it on behalf of each worker thread.
"""

import os
import pickle
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from parallel_magics.transfer import mapped
from parallel_magics.transfer.adapters import multiprocessing_
from parallel_magics.transfer.recipes import Recipe, Refused
from parallel_magics.transfer.segment import Segment

MOST_DESCRIPTORS = 250  # Linux passes 253 in one message
_SLICE = 0.2  # of a wait for a lock, after which the kernel sees whether the worker still lives

passed: list[Segment] = []  # in a worker, the descriptors that came with the initializer
_links = threading.local()


class _Passed:
    """Stands for a descriptor."""

    def __init__(self, number: int) -> None:
        self._number = number

    def detach(self) -> int:
        return os.dup(passed[self._number].fd or 0)


class Bequest:
    """The kernel's side: what one pool's workers inherit."""

    DupFd = _Passed  # with `duplicate_for_child`, what `multiprocessing` asks of a process that is being spawned

    def __init__(self) -> None:
        self.descriptors: list[Segment] = []
        self._locks: list[Any] = []
        self._door = -1  # the descriptor through which workers hand in their links
        self._reception: socket.socket | None = None

    def duplicate_for_child(self, fd: int) -> int:
        if len(self.descriptors) == MOST_DESCRIPTORS:
            raise Refused(f"one of more than {MOST_DESCRIPTORS} pipes")
        self.descriptors.append(Segment(os.dup(fd)))
        return len(self.descriptors) - 1

    def reducer_for(self, cls: type) -> Any:
        if multiprocessing_.is_lock(cls):
            return self._reduce_lock
        return multiprocessing_.reducer_for(cls) or mapped.for_variables(cls)

    def _reduce_lock(self, lock: Any) -> Recipe:
        if self._reception is None:
            self._reception, door = socket.socketpair()
            with door:
                self._door = self.duplicate_for_child(door.fileno())
            threading.Thread(
                target=self._receive, args=[self._reception], name="parallel-magics locks", daemon=True
            ).start()
        self._locks.append(inner := multiprocessing_.semaphore_of(lock))
        remote = _RemoteSemaphore(self._door, len(self._locks) - 1, inner.kind, inner.maxvalue)
        return multiprocessing_.lock_around, (type(lock), remote)

    def _receive(self, reception: socket.socket) -> None:
        with reception:
            while descriptors := socket.recv_fds(reception, 1, 1)[1]:
                link = socket.socket(fileno=descriptors[0])
                link.set_inheritable(False)
                threading.Thread(target=self._serve, args=[link], name="parallel-magics locks", daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        """A lock that a worker holds when it dies is released."""
        with link, link.makefile("rb") as requests, suppress(EOFError, OSError):
            while True:
                number, method, arguments = pickle.load(requests)
                try:
                    answer = getattr(self._locks[number], method)(*arguments)
                except Exception as error:
                    answer = error
                link.sendall(pickle.dumps(answer))
        for lock in self._locks:
            multiprocessing_.release_if_held(lock)

    def close(self) -> None:
        self.descriptors.clear()
        if self._reception:
            with suppress(OSError):
                self._reception.shutdown(socket.SHUT_RDWR)


class _Link:
    """One worker thread's connection to the thread that acts for it."""

    def __init__(self, door: int) -> None:
        self.pid = os.getpid()
        self.socket, theirs = socket.socketpair()
        self.answers = self.socket.makefile("rb")
        with theirs, socket.socket(fileno=_Passed(door).detach()) as entrance:
            socket.send_fds(entrance, [b"."], [theirs.fileno()])

    def __del__(self) -> None:
        self.answers.close()
        self.socket.close()


class _RemoteSemaphore(multiprocessing_.Semaphore):
    def __init__(self, door: int, number: int, kind: int, maxvalue: int) -> None:
        self._door, self._number, self.kind, self.maxvalue = door, number, kind, maxvalue

    def call(self, method: str, *arguments: object) -> Any:
        link, _links.own = getattr(_links, "own", None), None  # an interrupt leaves it out of step
        if link is None or link.pid != os.getpid():
            link = _Link(self._door)
        link.socket.sendall(pickle.dumps((self._number, method, arguments)))
        answer, _links.own = pickle.load(link.answers), link
        if isinstance(answer, Exception):
            raise answer
        return answer

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.call("acquire", block, min(_SLICE, deadline - time.monotonic())):
            if not block or time.monotonic() >= deadline:
                return False
        return True
