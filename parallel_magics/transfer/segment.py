"""Shared memory for large buffers."""

import os
from pickle import PickleBuffer

from parallel_magics import system

LARGE = 64 * 1024  # smaller buffers are quicker to send through the socket

Span = tuple[int, int]  # offset and size


class Segment:
    """An append-only file in memory. It is made on first use, and lives while a process holds or maps it."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = fd
        self.size = 0

    def add(self, buffer: bytes | PickleBuffer) -> Span:
        if self.fd is None:
            self.fd = system.nameless_file()
        view = PickleBuffer(buffer).raw()
        offset, written = self.size, 0
        while written < len(view):
            written += os.pwrite(self.fd, view[written:], offset + written)
        self.size += -(-written // system.PAGE) * system.PAGE  # whole pages, so a dirty page has one owner
        return offset, written

    def map(self) -> memoryview | None:
        """A writable view. Writes to it stay in this process."""
        return None if self.fd is None else system.map_private(self.fd)

    def detach(self) -> int:
        """Hand the descriptor over to the caller."""
        assert self.fd is not None
        fd, self.fd = self.fd, None
        return fd

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # `os` may be gone at exit
        if self.fd is not None:
            close(self.fd)
