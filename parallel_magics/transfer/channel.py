"""Messages between two processes, with shared memory attached."""

import pickle
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.transfer.segment import Segment

_HEADER = struct.Struct("QB")  # the size of the body, and the number of descriptors

Delivery = tuple[Any, list[Segment]]


class Channel:
    """A connection to another process that sends and receives whole messages.

    On a non-blocking link no call waits, and `backlog` holds what has not been sent yet.
    """

    def __init__(self, link: system.links.Link) -> None:
        self.link = link
        self.backlog: deque[tuple[memoryview, list[Segment]]] = deque()
        self._bytes = bytearray()
        self._segments: deque[Segment] = deque()

    @classmethod
    def pair(cls, blocking: bool = False) -> tuple["Channel", Segment]:
        """Create a connection. Return our end, and the descriptor that another process can `adopt`."""
        ours, theirs = system.links.pair(blocking)
        return cls(ours), Segment(theirs)

    @classmethod
    def adopt(cls, fd: int, blocking: bool = True) -> "Channel":
        """Open the other end of a connection, from the descriptor that `pair` returned."""
        return cls(system.links.Link(fd, blocking))

    def send(self, message: object, segments: Sequence[Segment] = ()) -> None:
        self.send_bytes(pickle.dumps(message, 5), segments)

    def send_bytes(self, body: bytes, segments: Sequence[Segment] = ()) -> None:
        """Send a message that is already serialized, with those of the segments that have a file."""
        used = [segment for segment in segments if segment.fd is not None]
        self.backlog.append((memoryview(_HEADER.pack(len(body), len(used)) + body), used))
        self.flush()

    def flush(self) -> None:
        """Send as much of the backlog as the link accepts."""
        while self.backlog:
            data, segments = self.backlog[0]
            try:
                sent = self.link.send(data, [segment.fd for segment in segments if segment.fd is not None])
            except BlockingIOError:
                return
            except ConnectionError:  # whoever reads this channel will see it close, and handles that
                self.backlog.clear()
                return
            if sent == len(data):
                self.backlog.popleft()
            else:
                self.backlog[0] = data[sent:], []

    def receive(self, decode: Callable[[bytearray], Any] = pickle.loads) -> list[Delivery]:
        """Read once, and return the messages that are now complete. Raise `EOFError` if the other end has closed."""
        data, fds = self.link.receive()
        self._segments += map(Segment, fds)
        self._bytes += data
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
        self._segments.clear()
        self.link.close()


class Bell(Channel):
    """A channel within one process, by which any thread can wake the thread that is waiting on channels."""

    def __init__(self) -> None:
        ours, theirs = system.links.pair(blocking=False)
        super().__init__(ours)
        # The writing end, which `ring` uses.
        self._rope = system.links.Link(theirs, blocking=False)

    def ring(self) -> None:
        """Wake the waiting thread, by making this channel readable."""
        with suppress(OSError):  # the buffer is already full of wake-ups, or the link is closed
            self._rope.send(b".")

    def silence(self) -> None:
        """Discard pending wake-ups, so that the next wait blocks again."""
        with suppress(OSError, EOFError):
            self.link.receive()

    def close(self) -> None:
        super().close()
        self._rope.close()
