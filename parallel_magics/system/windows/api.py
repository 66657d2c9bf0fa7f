"""Wrappers for the kernel32 functions that Python's standard library lacks."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

import msvcrt

_END_OF_FILE, _PENDING = 38, 997
_ENDED = (109, 232, 233, 995)  # a pipe is broken, closing or disconnected, or the call was cancelled
_MOVE, _SAME_ACCESS = 1, 2
_MOST_AT_ONCE = 1 << 30

Handle = wintypes.HANDLE
SELF = -1  # stands for this process's handle

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
for _name in ("CreateEventW", "CreateFileW", "CreateJobObjectW", "CreateNamedPipeW", "OpenEventW", "OpenProcess"):
    getattr(_kernel32, _name).restype = ctypes.c_ssize_t


class _Overlapped(ctypes.Structure):
    """OVERLAPPED, by which a read and a write can wait on one pipe at once."""

    _fields_ = (("own", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", Handle))


def call(name: str, *arguments: object) -> int:
    """Call a kernel32 function, and raise `OSError` if it returns 0 or -1. Pass each handle as a `Handle`."""
    if (result := int(getattr(_kernel32, name)(*arguments))) in (0, -1):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def close(handle: int) -> None:
    _kernel32.CloseHandle(Handle(handle))


def wait(handle: int) -> None:
    """Block until the handle is signalled: its event is set, or its process has ended."""
    _kernel32.WaitForSingleObject(Handle(handle), -1)


@contextmanager
def opened(name: str, *arguments: object) -> Iterator[int]:
    """Call a kernel32 function that returns a handle, and close the handle after the block."""
    handle = call(name, *arguments)
    try:
        yield handle
    finally:
        close(handle)


def open_process(pid: int) -> Any:
    """Return a context manager for a process handle, with the right to pass handles to that process or take them."""
    return opened("OpenProcess", 0x40, False, pid)


def duplicate(handle: int, source: int = SELF, target: int = SELF, move: bool = False, access: int = 0) -> int:
    """Copy a handle from process `source` into `target`. `move` closes the original, and `access` sets its rights."""
    copy, options = Handle(), _MOVE * move | _SAME_ACCESS * (not access)
    call("DuplicateHandle", Handle(source), Handle(handle), Handle(target), ctypes.byref(copy), access, False, options)
    return copy.value or 0


def handle_of(fd: int) -> int:
    """Return a descriptor's handle, which the descriptor still owns."""
    return msvcrt.get_osfhandle(fd)


def descriptor_for(handle: int) -> int:
    """Return a new descriptor that takes ownership of the handle."""
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def read(handle: int, size: int, offset: int = 0) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    return ctypes.string_at(buffer, _transfer(_kernel32.ReadFile, handle, buffer, size, offset))


def write(handle: int, data: bytes, offset: int = 0) -> int:
    return _transfer(_kernel32.WriteFile, handle, data, len(data), offset)


def _transfer(function: Any, handle: int, buffer: Any, size: int, offset: int) -> int:
    """Read or write with overlapped I/O, and return the number of bytes.

    The wait releases the GIL, and lets other threads use the same pipe meanwhile.
    """
    count = wintypes.DWORD()
    with opened("CreateEventW", None, True, False, None) as event:
        request = ctypes.byref(_Overlapped(offset=offset, event=event))
        accepted = function(Handle(handle), buffer, min(size, _MOST_AT_ONCE), None, request)
        if (accepted or ctypes.get_last_error() == _PENDING) and _kernel32.GetOverlappedResult(
            Handle(handle), request, ctypes.byref(count), True
        ):
            return count.value
        error = ctypes.get_last_error()
    if error == _END_OF_FILE:
        return 0
    raise BrokenPipeError if error in _ENDED else ctypes.WinError(error)
