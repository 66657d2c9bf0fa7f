"""Notices which files the items open for writing, so that the kernel can tell when two open the same one."""

import functools
import io
import os
import re
import sys
from contextlib import suppress
from operator import or_
from types import FrameType, ModuleType
from typing import Any

from parallel_magics.transfer.origin import is_library_file, module_dict
from parallel_magics.worker import actions
from parallel_magics.worker.messages import FileWrite

MOST_PATHS = 100_000  # that are remembered
_OPEN = open
_WRITES = os.O_WRONLY | os.O_RDWR
_FLAGS = {
    "w": os.O_WRONLY | os.O_TRUNC,
    "a": os.O_WRONLY | os.O_APPEND,
    "x": os.O_WRONLY | os.O_EXCL,
    "+": os.O_RDWR,
}  # by the letters of a mode
_CACHE_OR_LOCK = re.compile(r"cach(?:e|ing)|(?<![a-z])(?:file|inter)?lock|joblib\._store", re.IGNORECASE)


class FileWrites:
    """The files that one job's items have opened for writing in this worker, and that have yet to be reported."""

    def __init__(self) -> None:
        self._unsent: list[FileWrite] = []
        self._seen: dict[tuple[str, bool], list[int]] = {}  # two items are all that it takes

    def add(self, write: FileWrite) -> None:
        if len(self._seen) >= MOST_PATHS:
            self._seen.clear()
        items = self._seen.setdefault((write.path, write.empties), [])
        if len(items) < 2 and write.item not in items:
            items.append(write.item)
            self._unsent.append(write)

    def take(self) -> tuple[FileWrite, ...]:
        writes = tuple(self._unsent)
        del self._unsent[: len(writes)]  # the courier takes them while the main thread adds
        return writes


_writes: FileWrites | None = None
_running: Any = None


def listen(writes: FileWrites | None, running: Any) -> None:
    """From now on, add to `writes`. `running[0]` is the item that runs."""
    global _writes, _running
    _writes, _running = writes, running


def tell_of(path: Any) -> Any:
    """The running item is about to replace this file, by whatever means. Returns the path."""
    if _writes and (write := _announce(path, os.O_WRONLY | os.O_TRUNC, None)):
        _writes.add(write)
    return path


class _Opener:
    """Takes the place of `open` or `os.open`. Like those, and unlike a function, it does not bind as a method.

    An audit hook would see a little more. But Python calls one for each `id()`, which made packing half as slow again.
    """

    def __init__(self, real: Any, module: ModuleType) -> None:
        functools.update_wrapper(self, real)
        self._real, self.__module__ = real, module.__name__

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        write = None
        if _writes and keywords.get("dir_fd") is None:
            how = arguments[1] if len(arguments) > 1 else keywords.get("mode" if self._real is _OPEN else "flags", "")
            flags = how if isinstance(how, int) else functools.reduce(or_, (_FLAGS.get(c, 0) for c in str(how)), 0)
            if flags & _WRITES:
                file = arguments[0] if arguments else keywords.get("file", keywords.get("path"))
                write = _announce(file, flags, sys._getframe(1))
        opened = self._real(*arguments, **keywords)
        if _writes and write:
            _writes.add(write)
        return opened


def install() -> None:
    """Once in each worker."""
    opener = _Opener(_OPEN, io)
    for name in ("builtins", "io", "bz2", "tarfile"):  # the last two keep their own name for it
        attributes = module_dict(sys.modules.get(name))
        attributes.update({key: opener for key, value in attributes.items() if value is _OPEN})
    low = _Opener(os.open, os)
    if os.open in os.supports_dir_fd:
        os.supports_dir_fd.add(low)
    vars(os)["open"] = low
    actions.install()


def _announce(file: Any, flags: int, caller: FrameType | None) -> FileWrite | None:
    """Note the action before it happens. Returns the write, if another item's could get in its way."""
    with suppress(OSError, TypeError, ValueError):  # such as a descriptor, or a buffer
        path, empties = os.path.realpath(os.fsdecode(file)), bool(flags & os.O_TRUNC)
        is_special = path == os.devnull or (os.path.exists(path) and not os.path.isfile(path))
        if is_special or path.endswith((".lock", ".lck")) or _is_a_librarys_own(path, caller):
            actions.excuse_disk_writes()
            return None
        is_repeatable = empties or not flags & (os.O_APPEND | os.O_EXCL | os.O_RDWR)  # as `Path.touch` is
        words = f"{'write' if is_repeatable else 'add'} to {os.fsdecode(file)!r}"
        actions.note(words, is_repeatable, caller, made=path if empties or not is_repeatable else None)
        return None if flags & os.O_EXCL else FileWrite(path=path, item=_running[0], empties=empties)
    return None


def _is_a_librarys_own(path: str, caller: FrameType | None) -> bool:
    if caller is None or not is_library_file(caller.f_code.co_filename):
        return False
    words = f"{path.removeprefix(os.getcwd())} {caller.f_globals.get('__name__')}"
    return bool(_CACHE_OR_LOCK.search(words)) or is_library_file(path)
