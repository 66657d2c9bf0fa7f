"""Notices which files the items open for writing, so that the kernel can tell when two open the same one."""

import functools
import os
import re
import sys
from contextlib import suppress
from typing import Any

from parallel_magics.transfer.origin import is_library_file
from parallel_magics.worker.messages import FileWrite

MOST_PATHS = 100_000  # that are remembered
_WRITES = os.O_WRONLY | os.O_RDWR
_CACHE_OR_LOCK = re.compile(
    r"cach(?:e|ing)|(?<![a-z])(?:file|inter)?lock|joblib\._store|importlib\._boot", re.IGNORECASE
)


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
    if writes:
        _install()


@functools.cache
def _install() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: Any) -> None:
    """Python calls this for every audited event, `id()` among them, so the first test comes alone."""
    if event == "open":
        with suppress(Exception):  # it would be raised by the user's `open`
            _on_open(*arguments)


def _on_open(file: Any, _: object, flags: int) -> None:
    if not (writes := _writes) or not flags & _WRITES or flags & os.O_EXCL or isinstance(file, int):
        return
    path, caller = os.path.realpath(os.fsdecode(file)), sys._getframe(2)
    if path.endswith((".lock", ".lck")) or (os.path.exists(path) and not os.path.isfile(path)) or path == os.devnull:
        return
    if is_library_file(caller.f_code.co_filename):
        where = path.removeprefix(os.getcwd())
        if _CACHE_OR_LOCK.search(f"{where} {caller.f_globals.get('__name__')}") or is_library_file(path):
            return
    writes.add(FileWrite(path=path, item=_running[0], empties=bool(flags & os.O_TRUNC)))
