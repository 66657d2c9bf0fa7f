"""Shared memory for large buffers."""

import os
from collections import deque
from pickle import PickleBuffer

from parallel_magics import system

LARGE = 64 * 1024  # smaller buffers are quicker to send through the link

_PIECE = 1 << 16

Span = tuple[int, int]  # offset and size


class Segment:
    """An append-only file in memory, created on first use, that lives while any process holds or maps it."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = fd
        self.size = 0

    def add(self, buffer: bytes | PickleBuffer) -> Span:
        """Append a buffer, and return its offset and size. An `OSError` leaves the segment unchanged."""
        if self.fd is None:
            self.fd = system.files.nameless()
        view = PickleBuffer(buffer).raw()
        offset, written = self.size, 0
        try:
            while written < len(view):
                written += system.files.write_at(self.fd, view[written:], offset + written)
        except OSError:
            if offset:
                os.ftruncate(self.fd, min(offset, os.fstat(self.fd).st_size))
            else:
                os.close(self.detach())
            raise
        # Round up to whole pages, so that a written page belongs to only one buffer.
        self.size += -(-written // system.machine.PAGE) * system.machine.PAGE
        return offset, written

    def map(self) -> memoryview | None:
        """Map the segment copy-on-write, so that writes stay in this process. Return None if it has no file."""
        return None if self.fd is None else system.files.map_private(self.fd)

    def detach(self) -> int:
        """Hand the descriptor over to the caller, so that it is not closed when the segment is freed."""
        assert self.fd is not None
        fd, self.fd = self.fd, None
        return fd

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # `os` may be gone at exit
        if self.fd is not None:
            close(self.fd)


class LastingSegment(Segment):
    """A segment that is reused from job to job. A buffer that it already holds is compared instead of copied."""

    def __init__(self) -> None:
        super().__init__()
        self._unused: dict[int, deque[Span]] = {}  # by size: spans of the previous use that are not yet matched
        self._used: list[Span] = []
        self.files = 0  # how many files it has discarded; until that changes, a span keeps its content

    def renewed(self) -> "LastingSegment":
        """Return the segment to use next: this one, or a new one if over half is waste, as nothing is overwritten."""
        if self.size > 2 * sum(size + system.machine.PAGE for _, size in self._used):
            return LastingSegment()
        self._unused = {}
        for span in self._used:
            self._unused.setdefault(span[1], deque()).append(span)
        self._used = []
        return self

    def add(self, buffer: bytes | PickleBuffer) -> Span:
        """Return the span of an identical buffer from the previous use if one is next in line, or else append."""
        view = PickleBuffer(buffer).raw()
        candidates = self._unused.get(len(view))
        span = candidates.popleft() if candidates else None
        if not (span and self._holds(span[0], view)):
            if not self._used and self.size and 2 * len(view) >= self.size:  # the old file would be mostly waste
                os.close(self.detach())
                self.size, self._unused = 0, {}
                self.files += 1
            span = super().add(buffer)
        self._used.append(span)
        return span

    def _holds(self, offset: int, view: memoryview) -> bool:
        """Return whether the file already has these bytes at this offset."""
        assert self.fd is not None
        pieces = ((start, view[start : start + _PIECE]) for start in range(0, len(view), _PIECE))
        return all(system.files.read_at(self.fd, len(piece), offset + at).startswith(piece) for at, piece in pieces)
