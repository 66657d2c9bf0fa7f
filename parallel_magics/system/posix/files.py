"""The POSIX calls for private files, shared memory and the board's mailbox."""

import ctypes
import mmap
import os
import select
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from parallel_magics.system import machine

assert sys.platform != "win32"

import fcntl

_MOST_MAPS = 20_000  # Linux allows a process 65,530, and libraries need some

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

read_at = os.pread
write_at = os.pwrite


def nameless() -> int:
    """Create an anonymous file and return its descriptor. It has no name to leak, and takes no room in /dev/shm."""
    if machine.LINUX and hasattr(_libc, "memfd_create"):  # conda's Python lacks `os.memfd_create`
        if (fd := int(_libc.memfd_create(b"parallel-magics", 1))) < 0:  # 1 is MFD_CLOEXEC
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def open_private(path: str, flags: int) -> int:
    """Open a file without following a symbolic link. If it is created, only this user can access it."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def path_of(fd: int) -> str:
    """Return the current path of an open file, by which, for example, a worker can open the same file again."""
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.path.realpath(f"/proc/self/fd/{fd}")


def is_own(facts: os.stat_result) -> bool:
    """Return whether the file with this `stat` result belongs to the current user."""
    return facts.st_uid == os.getuid()


def descriptor_from(handle: int) -> int:
    """Return a new descriptor for an operating system handle, which on POSIX is itself a descriptor.

    Only Windows needs this and `handle_from`, to pass a `multiprocessing` pipe to a worker. They are here to match.
    """
    return os.dup(handle)


def handle_from(fd: int) -> int:
    """Convert a descriptor to an operating system handle. The caller gives up the descriptor."""
    return fd


def redirect(number: int, fd: int) -> None:
    """Make all further writes to the descriptor `number` append to the file `fd`, to capture what C code prints."""
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    os.dup2(fd, number)


def tail_of(fd: int) -> int:
    """Return a descriptor whose plain writes go to the end of the file, whatever `write_at` does earlier in it.

    `faulthandler` is given it, so that a stack dump does not overwrite the fields at the start of a process's page.
    """
    os.lseek(fd, 0, os.SEEK_END)
    return fd


def unbuffer_c_stdout() -> None:
    """Make `printf` write at once, so that its text belongs to the item that is running."""
    stream = ctypes.c_void_p.in_dll(_libc, "stdout" if sys.platform == "linux" else "__stdoutp")
    _libc.setvbuf(stream, None, 2, 0)  # 2 is _IONBF


def map_private(fd: int) -> memoryview:
    """Map a whole file copy-on-write. Unlike `mmap.mmap`, this holds no descriptor."""
    size = os.fstat(fd).st_size
    if len(machine.private_maps) >= _MOST_MAPS:
        with mmap.mmap(fd, size) as view:
            return memoryview(bytearray(view))
    memory = _map(fd, size, mmap.MAP_PRIVATE)
    # Finalizers run in reverse order, so the map is unregistered before it is unmapped.
    machine.note_private_map(memory, ctypes.addressof(memory), size)
    return memoryview(memory).cast("B")


def map_shared(fd: int, size: int, offset: int = 0) -> memoryview:
    """Map part of a file so that other processes see our writes, and we see theirs."""
    return memoryview(_map(fd, size, mmap.MAP_SHARED, offset)).cast("B")


def _map(fd: int, size: int, flags: int, offset: int = 0) -> ctypes.Array[ctypes.c_ubyte]:
    """Map a file through libc, so that no descriptor is held. The memory is unmapped when the result is collected."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memory


class Mailbox:
    """A named pipe at a new path, which receives the requests that the user's other processes `post`."""

    def __init__(self, path: Path) -> None:
        os.mkfifo(path, 0o600)
        self._fd = open_private(str(path), os.O_RDWR | os.O_NONBLOCK)

    def collect(self, seconds: float) -> bytes:
        """Wait up to `seconds` for requests or for `wake`, and return the bytes received."""
        waiter = select.poll()
        waiter.register(self._fd, select.POLLIN)
        return os.read(self._fd, 1 << 16) if waiter.poll(1000 * seconds) else b""

    def wake(self) -> None:
        """Make a waiting `collect` return, from any thread."""
        with suppress(BlockingIOError):
            os.write(self._fd, b"\n")


def post(path: Path, line: bytes) -> None:
    """Send a line to the `Mailbox` at `path` without blocking. The line is lost if the pipe is full."""
    fd = open_private(str(path), os.O_RDWR | os.O_NONBLOCK)
    try:
        with suppress(BlockingIOError):
            os.write(fd, line)
    finally:
        os.close(fd)
