"""Messages over a Unix socket, with shared memory attached."""

import os
import pickle
import socket
import struct
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from parallel_magics.transfer.segment import Segment

_HEADER = struct.Struct("QB")  # the size of the body, and the number of descriptors
_FD_ROOM = socket.CMSG_SPACE(255 * array("i").itemsize)
_TRUNCATED = int(socket.MSG_CTRUNC)

Delivery = tuple[Any, list[Segment]]


class Channel:
    """One end of a socket pair. On a non-blocking socket no call waits, and `backlog` holds what is unsent."""

    def __init__(self, link: socket.socket) -> None:
        link.set_inheritable(False)
        self.link = link
        self.backlog: deque[tuple[memoryview, list[Segment]]] = deque()
        self._scratch = memoryview(bytearray(1 << 18))
        self._bytes = bytearray()
        self._segments: deque[Segment] = deque()

    def send(self, message: object, segments: Sequence[Segment] = ()) -> None:
        self.send_bytes(pickle.dumps(message, 5), segments)

    def send_bytes(self, body: bytes, segments: Sequence[Segment] = ()) -> None:
        used = [segment for segment in segments if segment.fd is not None]
        self.backlog.append((memoryview(_HEADER.pack(len(body), len(used)) + body), used))
        self.flush()

    def flush(self) -> None:
        while self.backlog:
            data, segments = self.backlog[0]
            fds = array("i", [segment.fd for segment in segments if segment.fd is not None])
            try:
                sent = self.link.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if fds else [])
            except BlockingIOError:
                return
            except ConnectionError:  # the reader of this channel sees its end, and deals with it
                self.backlog.clear()
                return
            if sent == len(data):
                self.backlog.popleft()
            else:
                self.backlog[0] = data[sent:], []

    def receive(self, decode: Callable[[bytearray], Any] = pickle.loads) -> list[Delivery]:
        """Read once, and return the messages that are now whole. `EOFError` means the other end has gone."""
        try:
            size, extras, flags, _ = self.link.recvmsg_into([self._scratch], _FD_ROOM)
        except ConnectionError:
            raise EOFError from None
        if not size:
            raise EOFError
        for _, _, packed in extras:
            for fd in array("i", packed):
                os.set_inheritable(fd, False)
                self._segments.append(Segment(fd))
        if flags & _TRUNCATED:
            raise OSError("too many open files to receive shared memory")
        self._bytes += self._scratch[:size]
        deliveries = []
        while len(self._bytes) >= _HEADER.size:
            length, count = _HEADER.unpack_from(self._bytes)
            end = _HEADER.size + length
            if len(self._bytes) < end:
                break
            message = decode(self._bytes[_HEADER.size : end])
            del self._bytes[:end]
            deliveries.append((message, [self._segments.popleft() for _ in range(count)]))
        return deliveries

    def close(self) -> None:
        self.backlog.clear()
        self.link.close()
