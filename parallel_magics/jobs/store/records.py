"""Reads and writes segments, which are files of checksummed records.

Each segment has one writer, which only appends, so no file needs a lock.
"""

import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from parallel_magics.jobs.store.folder import private

ABOUT = bytes(16)  # the key of a segment's first record, which describes its version
_MARK = b"\xf7pm\x01"  # begins each header, so that a reader can find the next record after damage
_FIELDS = struct.Struct("<4s16sQI")  # the mark, the key, and the body's length and checksum
_HEAD = struct.Struct(_FIELDS.format + "I")  # those fields, and their own checksum
_HEAD_SIZE, _LOW_BITS = _HEAD.size, 0xFFFFFFFF
_LARGEST_SEGMENT = 64 << 20  # a drive that is mounted from a cloud sends the whole file after each write
_MOST_WAITING = 8 << 20  # the bytes that a writer queues before it flushes by itself
_WINDOW = 1 << 13  # the bytes to read at a time when looking for headers


def _head(key: bytes, body: bytes, offset: int) -> bytes:
    """Return a record's header.

    Its checksum includes its offset, so a result that holds a copy of a segment is not mistaken for records.
    """
    fields = _FIELDS.pack(_MARK, key, len(body), zlib.crc32(body))
    return fields + zlib.crc32(fields, offset & _LOW_BITS).to_bytes(4, "little")


def _heads(file: BinaryIO, offset: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Yield each record's key and its body's offset, length and checksum, up to the first invalid header."""
    window, at, unpack, crc32 = b"", 0, _HEAD.unpack_from, zlib.crc32
    while True:
        if at + _HEAD_SIZE > len(window):
            file.seek(offset)
            window, at = file.read(_WINDOW), 0
            if len(window) < _HEAD_SIZE:
                return
        mark, key, length, of_body, of_head = unpack(window, at)
        if mark != _MARK or crc32(window[at : at + _FIELDS.size], offset & _LOW_BITS) != of_head:
            return
        yield key, offset + _HEAD_SIZE, length, of_body
        at, offset = at + _HEAD_SIZE + length, offset + _HEAD_SIZE + length


def _body(file: BinaryIO, offset: int, length: int, checksum: int) -> bytes | None:
    """Read a record's body, or return None if it is damaged."""
    file.seek(offset)
    return body if zlib.crc32(body := file.read(length)) == checksum and len(body) == length else None


def _next_mark(file: BinaryIO, offset: int, size: int) -> int:
    """Return the next offset after `offset` at which a header may begin, or `size` if there is none."""
    for start in range(offset + 1, size, _WINDOW):
        file.seek(start)
        if (found := file.read(_WINDOW + len(_MARK) - 1).find(_MARK)) >= 0:
            return start + found
    return size


def about(path: str) -> bytes | None:
    """Return the body of a segment's first record, which describes its version, or None if it cannot be read.

    It lets a run compare other versions with its own, to say what has changed and to apply `reuse`.
    """
    with suppress(OSError), open(path, "rb") as file:
        for key, offset, length, checksum in _heads(file, 0):
            return _body(file, offset, length, checksum) if key == ABOUT else None
    return None


class RecordReader:
    """Indexes some segments by their headers, and reads records on demand. Of two with one key, the later wins."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self.places: dict[bytes, tuple[int, int, int, int]] = {}  # key -> segment, body offset, length, checksum
        self.damaged: set[str] = set()
        self._open: tuple[int, BinaryIO] | None = None
        for number, path in enumerate(self.paths):
            try:
                with open(path, "rb") as file:
                    self._scan(file, number)
            except FileNotFoundError:  # the user has just cleared the store
                pass
            except OSError:
                self.damaged.add(path)

    def _scan(self, file: BinaryIO, number: int) -> None:
        """Index one segment's records, skipping any damaged stretches."""
        end, size, places, is_whole = 0, os.fstat(file.fileno()).st_size, self.places, True
        while end < size:
            for key, offset, length, checksum in _heads(file, end):
                if (end := offset + length) <= size:
                    places[key] = number, offset, length, checksum
            if end != size:
                end, is_whole = _next_mark(file, end, size), False
        if not is_whole and os.fstat(file.fileno()).st_size == size:  # else another kernel is in the middle of a write
            self.damaged.add(self.paths[number])

    def read(self, key: bytes) -> bytes | None:
        """Return the body stored under this key, or None if it is missing or damaged. Damage is noted in `damaged`."""
        if (place := self.places.get(key)) is None:
            return None
        number, offset, length, checksum = place
        try:
            if not self._open or self._open[0] != number:
                self.close()
                self._open = number, open(self.paths[number], "rb")  # noqa: SIM115
            if (body := _body(self._open[1], offset, length, checksum)) is not None:
                return body
        except FileNotFoundError:
            return None
        except OSError:
            pass
        self.damaged.add(self.paths[number])
        return None

    def close(self) -> None:
        """Close the segment that is open. A later `read` opens it again."""
        if self._open:
            file, self._open = self._open[1], None
            file.close()


class Writer:
    """Appends records to segments of its own. Any thread may call it. After an error it writes no more."""

    def __init__(self, new_path: Callable[[], str], about: bytes) -> None:
        self._new_path, self._about, self._lock = new_path, about, threading.RLock()
        self._waiting: list[tuple[bytes, bytes]] = []
        self._waiting_bytes = self._size = 0
        self.paths: list[str] = []
        self.error: OSError | None = None

    def add(self, key: bytes, body: bytes) -> None:
        """Queue a record for the next `flush`, and flush now if many bytes are waiting."""
        with self._lock:
            self._waiting.append((key, body))
            self._waiting_bytes += len(body)
            if self._waiting_bytes > _MOST_WAITING:
                self.flush()

    def flush(self, sync: bool = False) -> None:
        """Append the waiting records, and close the file, since a network drive may send nothing until then."""
        with self._lock:
            records, self._waiting, self._waiting_bytes = self._waiting, [], 0
            if not records or self.error:
                return
            if not 0 < self._size < _LARGEST_SEGMENT:
                self.paths.append(self._new_path())
                self._size, records = 0, [(ABOUT, self._about), *records]
            start, self._size, parts = self._size, 0, list[bytes]()  # after an interrupt, a new segment begins
            end = start
            for key, body in records:
                parts += _head(key, body, end), body
                end += _HEAD.size + len(body)
            try:
                with open(self.paths[-1], "r+b" if start else "xb", opener=private) as file:
                    file.seek(start)
                    file.writelines([b"".join(parts)] if end - start < 2 * _MOST_WAITING else parts)
                    file.flush()
                    if sync:
                        with suppress(OSError):  # not every drive can
                            os.fsync(file.fileno())
                self._size = end
            except OSError as error:
                self.error = error.with_traceback(None)
                with suppress(OSError):
                    os.truncate(self.paths[-1], start) if start else os.remove(self.paths[-1])

    def take_back(self) -> None:
        """Delete all the segments that this writer has written, because a setback has put their results in doubt."""
        with self._lock:
            self._waiting, self._size = [], 0
            while self.paths:
                with suppress(OSError):
                    os.remove(self.paths.pop())
