"""Connections between processes, as named pipes that allow only one instance.

`socket.socketpair` would listen on a port, and cannot carry handles. Windows cannot wait for many pipes at once, so a
non-blocking link has one thread to read and one to write.
"""

import ctypes
import os
import selectors
import struct
import sys
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "win32"

from parallel_magics.callbacks import do_nothing
from parallel_magics.system.windows import api

_FRAME = struct.Struct("IIQ")  # the sender's pid, and how many handles and bytes follow
_BUFFER = 1 << 18
_OVERLAPPED, _ONLY_INSTANCE, _DUPLEX, _LOCAL_ONLY = 0x40000000, 0x80000, 3, 8
_READ_WRITE, _EXISTING = 0xC0000000, 3
_CATCH_UP_SECONDS = 2.0

news = threading.Condition()  # notified when any link has become readable


class Link:
    """One end of a connection between processes: a named pipe, which carries handles too."""

    def __init__(self, fd: int, blocking: bool, is_ours: bool = False) -> None:
        self._fd, self._handle, self._blocking, self._closed = fd, api.handle_of(fd), blocking, False
        self._peer = 0  # the pid to move handles into; the creator of a pair learns it from the first frame
        self._met, self._ended = threading.Event(), threading.Event()  # `_met`: no need to wait for the peer's pid
        self._inbox: deque[tuple[bytes, list[int]]] = deque()
        self._outbox: SimpleQueue[tuple[bytes, list[int]] | None] = SimpleQueue()
        self._on_frame: Callable[[], object] = do_nothing
        if not is_ours:
            api.call("GetNamedPipeServerProcessId", api.Handle(self._handle), ctypes.byref(pid := ctypes.c_ulong()))
            self._peer = pid.value
            self._met.set()
            with suppress(BrokenPipeError):
                self._write(b"", [])
        for work in () if blocking else (self._read_all, self._write_all):
            threading.Thread(target=work, name="parallel-magics link", daemon=True).start()

    def fileno(self) -> int:
        return -1 if self._closed else self._fd

    @property
    def readable(self) -> bool:
        """Whether the reading thread has queued a frame, or has seen the other end close."""
        return bool(self._inbox) or self._ended.is_set()

    def send(self, data: bytes | memoryview, fds: Sequence[int] = ()) -> int:
        frame = bytes(data), [api.duplicate(api.handle_of(fd)) for fd in fds]
        self._write(*frame) if self._blocking else self._outbox.put(frame)
        return len(data)

    def _write(self, data: bytes, handles: list[int]) -> None:
        """Move the handles into the other process, and write one frame with them and the data."""
        moved = array("Q")
        try:
            if handles:
                with api.open_process(self._peer) as peer:
                    while handles:
                        moved.append(api.duplicate(handles.pop(0), target=peer, move=True))
        except OSError:
            for handle in handles:
                api.close(handle)
            raise BrokenPipeError from None
        frame = b"".join([_FRAME.pack(os.getpid(), len(moved), len(data)), moved, data])
        while frame:  # a short frame goes in one piece, so several processes may share an end
            frame = frame[api.write(self._handle, frame) :]

    def _write_all(self) -> None:
        """Write the queued frames until the link closes, in the writing thread. First wait for the peer's pid."""
        while frame := self._outbox.get():
            self._met.wait()
            with suppress(OSError):  # the reading thread reports a broken pipe
                self._write(*frame)

    def _read_exactly(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            data += api.read(self._handle, min(size - len(data), _BUFFER))
        return data

    def _read(self) -> tuple[bytes, list[int]]:
        """Wait for one frame, and return its data and handles. Raise `EOFError` if the other end has gone."""
        try:
            self._peer, count, size = _FRAME.unpack(self._read_exactly(_FRAME.size))
            self._met.set()
            handles, data = array("Q", self._read_exactly(8 * count)), bytes(self._read_exactly(size))
        except OSError:
            raise EOFError from None
        return data, handles.tolist()

    def _read_all(self) -> None:
        """Queue incoming frames and wake those who wait for them, in the reading thread, until the pipe ends."""
        while not self._ended.is_set():
            try:
                self._inbox.append(self._read())
            except EOFError:
                self._met.set()
                self._ended.set()
            with news:
                news.notify_all()
            with suppress(RuntimeError):  # the event loop has closed
                self._on_frame()

    def receive(self) -> tuple[bytes | memoryview, list[int]]:
        ended = self._ended.is_set()
        if not (self._blocking or self._inbox):
            raise EOFError if ended else BlockingIOError
        data, handles = self._read() if self._blocking else self._inbox.popleft()
        return data, list(map(api.descriptor_for, handles))

    def has_message(self) -> bool:
        """Return whether `receive` would return at once, as it also does when the other end has closed."""
        if not self._blocking:
            return self.readable
        waiting = ctypes.c_ulong()
        try:
            api.call("PeekNamedPipe", api.Handle(self._handle), None, 0, None, ctypes.byref(waiting), None)
        except OSError:
            return True
        return bool(waiting.value)

    def peek(self) -> bool:
        """Return True, so that the caller goes on to `receive`: polling would keep the GIL from the reading thread."""
        return True

    def catch_up(self) -> None:
        """Wait briefly until the reading thread has queued everything that an exited process has sent."""
        self._ended.wait(_CATCH_UP_SECONDS)

    def on_readable(self, loop: "AbstractEventLoop", callback: Callable[[], object] | None) -> None:
        """Have the event loop call `callback` whenever there is data to receive. None cancels that."""

        def serve() -> None:
            while callback and self._on_frame is wake and self.readable:
                callback()

        def wake() -> None:
            loop.call_soon_threadsafe(serve)

        self._on_frame = wake if callback else do_nothing
        self._on_frame()

    def on_writable(self, loop: "AbstractEventLoop", callback: Callable[[], object] | None) -> None:
        """Do nothing, since `send` always accepts all of its data."""

    def hang_up(self) -> None:
        """Disconnect the pipe for both ends, if this end created it.

        This wakes any thread that is blocked in reading it, so that the thread can end.
        """
        with suppress(OSError):  # only the creator's end can disconnect
            api.call("DisconnectNamedPipe", api.Handle(self._handle))

    def close(self) -> None:
        """Close the link. The descriptor stays open until the threads have released this object."""
        self._closed = True
        self._outbox.put(None)
        self.hang_up()

    def __del__(self, close: Any = os.close, close_handle: Any = api.close) -> None:  # modules may be gone at exit
        close(self._fd)
        for _, handles in self._inbox:
            for handle in handles:
                close_handle(handle)


def pair(blocking: bool) -> tuple[Link, int]:
    """Create a connection. Return our end, and the descriptor from which any process can make the other end."""
    name, mode = rf"\\.\pipe\parallel-magics-{os.urandom(12).hex()}", _DUPLEX | _OVERLAPPED | _ONLY_INSTANCE
    handle = api.call("CreateNamedPipeW", name, mode, _LOCAL_ONLY, 1, _BUFFER, _BUFFER, 0, None)
    try:
        theirs = api.call("CreateFileW", name, _READ_WRITE, 0, None, _EXISTING, _OVERLAPPED, None)
    except OSError:
        api.close(handle)
        raise
    return Link(api.descriptor_for(handle), blocking, is_ours=True), api.descriptor_for(theirs)


class Selector(selectors.SelectSelector):
    """A selector for links, which Windows' own `select` cannot wait for."""

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        with news:
            news.notify_all()
            return super().register(fileobj, events, data)

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        with news:
            return super().unregister(fileobj)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        with news:
            return news.wait_for(self._ready, timeout)

    def _ready(self) -> list[tuple[selectors.SelectorKey, int]]:
        keys: list[Any] = list(self.get_map().values())
        return [(key, selectors.EVENT_READ) for key in keys if key.fileobj.readable]
