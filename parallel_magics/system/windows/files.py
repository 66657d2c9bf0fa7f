"""The Windows calls for private files, shared memory and the board's mailbox."""

import ctypes
import mmap
import os
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

assert sys.platform == "win32"

from parallel_magics.system.windows import api

_APPEND_ONLY = 0x100084  # FILE_APPEND_DATA, with the rights to wait and to ask its size
_PIECE = 16 << 20
_LOOK_SECONDS = 0.1


def read_at(fd: int, size: int, offset: int) -> bytes:
    return api.read(api.handle_of(fd), size, offset)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> int:
    return api.write(api.handle_of(fd), data if isinstance(data, bytes) else data[:_PIECE].tobytes(), offset)


def nameless() -> int:
    """Create a temporary file that is deleted with its last handle. Windows keeps it in memory while there is room."""
    path = os.path.join(tempfile.gettempdir(), f"parallel-magics-{os.urandom(12).hex()}")
    return open_private(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY | os.O_SHORT_LIVED)


def open_private(path: str, flags: int) -> int:
    """Open a file, relying on its folder's permissions: the folders that we use are in the user's profile."""
    return os.open(path, flags | os.O_BINARY)


def path_of(fd: int) -> str:
    """Return an open file's present path, or "" if it has none, so that a worker can open the same file."""
    path = ctypes.create_unicode_buffer(1 << 15)
    with suppress(OSError):
        api.call("GetFinalPathNameByHandleW", api.Handle(api.handle_of(fd)), path, len(path), 0)
    return path.value


def is_own(facts: os.stat_result) -> bool:
    """Return whether the user owns a file, as a board must be before it is trusted.

    This is always True, since `stat` gives no owner on Windows. The folders that we use are in the user's profile.
    """
    return True


def descriptor_from(handle: int) -> int:
    """Return a new descriptor for a copy of the handle, since a link carries only descriptors."""
    return api.descriptor_for(api.duplicate(handle))


def handle_from(fd: int) -> int:
    """Convert a descriptor that came over a link to the handle that Windows' calls need, and close the descriptor."""
    try:
        return api.duplicate(api.handle_of(fd))
    finally:
        os.close(fd)


def redirect(number: int, fd: int) -> None:
    """Make all further writes to the descriptor `number` append to the file `fd`."""
    os.dup2(tail := tail_of(fd), number)
    os.close(tail)


def tail_of(fd: int) -> int:
    """Return a descriptor that can only append, since on Windows `read_at` and `write_at` move the file position."""
    return api.descriptor_for(api.duplicate(api.handle_of(fd), access=_APPEND_ONLY))


def unbuffer_c_stdout() -> None:
    """Make `printf` write at once, so that its text belongs to the item that is running."""
    runtime = ctypes.CDLL("ucrtbase")
    stream = runtime["__acrt_iob_func"]
    stream.restype = ctypes.c_void_p
    runtime.setvbuf(ctypes.c_void_p(stream(1)), None, 4, ctypes.c_size_t(0))  # 4 is _IONBF


def map_private(fd: int) -> memoryview:
    """Map a whole file copy-on-write."""
    return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))


def map_shared(fd: int, size: int, offset: int = 0) -> memoryview:
    """Map part of a file so that other processes see each write, as a worker's page needs."""
    return memoryview(mmap.mmap(fd, size, offset=offset))


class Mailbox:
    """Receives the requests of the user's other processes.

    A named pipe would not lie in the user's own folder. So this is a plain file, read ten times a second.
    """

    def __init__(self, path: Path) -> None:
        self._fd, self._woken = open_private(str(path), os.O_RDWR | os.O_CREAT | os.O_EXCL), threading.Event()

    def collect(self, seconds: float) -> bytes:
        """Wait up to `seconds` for requests or for `wake`, and return the bytes received."""
        deadline = time.perf_counter() + seconds
        while not (mail := os.read(self._fd, 1 << 16)) and (left := deadline - time.perf_counter()) > 0:
            if self._woken.wait(min(left, _LOOK_SECONDS)):
                self._woken.clear()
                break
        return mail

    def wake(self) -> None:
        """Make `collect` return early, from another thread, so that its caller can do other work."""
        self._woken.set()


def post(path: Path, line: bytes) -> None:
    """Send a line to the `Mailbox` at `path`."""
    with open(path, "ab") as file:
        file.write(line)
