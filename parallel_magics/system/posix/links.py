"""A byte stream between two processes, which can carry file descriptors too."""

import os
import selectors
import socket
import sys
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform != "win32"

_FD_ROOM = socket.CMSG_SPACE(255 * array("i").itemsize)
_TRUNCATED = int(socket.MSG_CTRUNC)

Selector = selectors.DefaultSelector


class Link:
    """One end of a connection between processes. Unless `blocking`, a call that would wait raises `BlockingIOError`."""

    def __init__(self, fd: int, blocking: bool) -> None:
        """Wrap a socket's descriptor, and take ownership of it."""
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._socket.setblocking(blocking)
        self._scratch: memoryview | None = None
        self.fileno = self._socket.fileno  # negative once it is closed

    def send(self, data: bytes | memoryview, fds: Sequence[int] = ()) -> int:
        """Send data, and return how many bytes were sent. The descriptors go with the first byte."""
        extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        return self._socket.sendmsg([data], extras)

    def receive(self) -> tuple[bytes | memoryview, list[int]]:
        """Return the next bytes and descriptors, or raise `EOFError` if the other end has gone.

        The bytes are valid only until the next call.
        """
        scratch = self._scratch = self._scratch or memoryview(bytearray(1 << 18))
        try:
            size, extras, flags, _ = self._socket.recvmsg_into([scratch], _FD_ROOM)
        except ConnectionError:
            raise EOFError from None
        if not size:
            raise EOFError
        fds = [fd for _, _, packed in extras for fd in array("i", packed)]
        for fd in fds:
            os.close(fd) if flags & _TRUNCATED else os.set_inheritable(fd, False)
        if flags & _TRUNCATED:
            raise OSError("too many open files to receive shared memory")
        return scratch[:size], fds

    def has_message(self) -> bool:
        """Return whether `receive` would return at once, so that a busy process can check its mail without waiting."""
        return self.peek()

    def peek(self) -> bool:
        """Return whether `receive` would return at once. If not, first yield the CPU to other processes.

        A worker calls this in a tight loop when it expects its next chunk at once.
        """
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            os.sched_yield()
            return False
        except ConnectionError:
            pass
        return True

    def catch_up(self) -> None:
        """Wait until everything that an exited process has sent can be received. A socket needs no waiting."""

    def on_readable(self, loop: "AbstractEventLoop", callback: Callable[[], object] | None) -> None:
        """Have the event loop call `callback` whenever there is data to receive. None cancels that."""
        loop.add_reader(self, callback) if callback else loop.remove_reader(self)

    def on_writable(self, loop: "AbstractEventLoop", callback: Callable[[], object] | None) -> None:
        """Have the event loop call `callback` whenever there is room to send. None cancels that."""
        loop.add_writer(self, callback) if callback else loop.remove_writer(self)

    def hang_up(self) -> None:
        """Shut the connection down for every thread and process that holds either end.

        Unlike `close`, this wakes a thread that is waiting to receive, so that it can end.
        """
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def pair(blocking: bool) -> tuple[Link, int]:
    """Create a connection. Return our end, and the descriptor from which any process can make the other end."""
    ours, theirs = socket.socketpair()
    return Link(ours.detach(), blocking), theirs.detach()
