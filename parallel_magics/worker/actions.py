"""Notices what items do outside their worker, so that the kernel knows which of them may be run again.

It wraps the few calls that start a program, send to a server, or remove, rename and make a path. `files` adds `open`.
"""

import functools
import importlib
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from parallel_magics.transfer.origin import is_library_file
from parallel_magics.worker.messages import Action, Permission

# These modules look at the machine, or keep caches and scratch files. That is no part of an item's result.
_HOUSEKEEPERS = re.compile(
    r"^(importlib|tempfile|platform|ctypes|uuid|joblib|threadpoolctl|numba)\b|font_manager|cach(e|ing)|(file|inter)lock"
)
_MOST_PATHS = 100_000
_COUNTERS = "/proc/thread-self/io"
_BYTES_WRITTEN = re.compile(rb"^write_bytes: (\d+)", re.MULTILINE)


class Forbidden(BaseException):
    """Stops an item that is about to act outside its process without permission. The kernel runs it instead."""


class Actions:
    """What the items of one job have done outside this worker."""

    def __init__(self, permission: Permission) -> None:
        self.permission = permission
        self.lasting: Action | None = None
        self.forbidden: Action | None = None
        self.count = 0  # of the wrapped calls, which explain why the disk was written to
        self.own_paths: set[str] = set()  # the items have made these, so a second run would make them again

    def add(self, action: Action, is_repeatable: bool) -> None:
        """Raises `Forbidden`."""
        if self.permission < (Permission.REPEATABLE if is_repeatable else Permission.ANYTHING):
            self.forbid(action)
        if not is_repeatable:
            self.lasting = max(self.lasting or action, action)

    def forbid(self, action: Action) -> NoReturn:
        """Stop the running item, and leave it to the kernel."""
        self.forbidden = min(self.forbidden or action, action)
        raise Forbidden(action.words)


_actions: Actions | None = None
_running: Any = None


def listen(actions: Actions | None, running: Any) -> None:
    """From now on, add to `actions`. `running[0]` is the item that runs."""
    global _actions, _running
    _actions, _running = actions, running


def note(words: str, is_repeatable: bool, caller: FrameType | None, made: str | None = None) -> None:
    """Record what the running item is about to do, and the path that it thereby makes. Raises `Forbidden`."""
    if actions := _actions:
        excuse_disk_writes()
        if not (is_scratch := _is_housekeeping(caller)):
            actions.add(Action(_running[0], words), is_repeatable or made in actions.own_paths)
        if made and (is_scratch or is_repeatable) and len(actions.own_paths) < _MOST_PATHS:
            actions.own_paths.add(made)


def excuse_disk_writes() -> None:
    """Record that the running item has made a wrapped call, so that `DiskWrites` does not report it again."""
    if _actions:
        _actions.count += 1


def _is_housekeeping(frame: FrameType | None) -> bool:
    while frame and is_library_file(frame.f_code.co_filename):
        if _HOUSEKEEPERS.search(str(frame.f_globals.get("__name__")).lstrip("_").removeprefix("frozen_")):
            return True
        frame = frame.f_back
    return False


class DiskWrites:
    """Notices that compiled code, such as a database's, has written to disk during a block of items. Linux only."""

    def __init__(self, actions: Actions) -> None:
        self._actions, self._before = actions, (_bytes_written(), actions.count, len(sys.modules))

    def look(self, item: int) -> None:
        """An import writes its cache, and a wrapped call has been noted already."""
        actions, (written, *explanations) = self._actions, self._before
        if explanations == [actions.count, len(sys.modules)] and _bytes_written() > written:
            action = Action(item, "write to a file or a database")
            actions.lasting = max(actions.lasting or action, action)


@functools.cache
def _counters() -> int | None:
    return os.open(_COUNTERS, os.O_RDONLY) if os.access(_COUNTERS, os.R_OK) else None


def _bytes_written() -> int:
    if sys.platform == "linux" and (descriptor := _counters()) is not None:
        with suppress(OSError):
            return int(found[1]) if (found := _BYTES_WRITTEN.search(os.pread(descriptor, 512, 0))) else 0
    return 0


def _on_removal(caller: FrameType, path: Any = "", *_: Any, dir_fd: int | None = None, **__: Any) -> None:
    if dir_fd is not None or os.path.lexists(path):
        is_own = _actions is not None and os.path.realpath(os.fsdecode(path)) in _actions.own_paths
        note(f"remove or rename {os.fsdecode(path)!r}", is_own, caller)


def _on_new_folder(caller: FrameType, path: Any = "", *_: Any, **__: Any) -> None:
    if not os.path.lexists(path):
        may_exist = is_library_file(caller.f_code.co_filename) and bool(caller.f_locals.get("exist_ok"))
        note(f"make the folder {os.fsdecode(path)!r}", may_exist, caller)


def _on_program(caller: FrameType, *_: Any, **__: Any) -> None:
    note("run another program", False, caller)


def _on_sending(caller: FrameType, link: socket.socket, data: Any = b"", *_: Any, **__: Any) -> None:
    if link.family in (socket.AF_INET, socket.AF_INET6):
        note("send a request to a server", bytes(memoryview(data)[:5]).startswith((b"GET ", b"HEAD ")), caller)


def _wrap(owner: Any, name: str, before: Callable[..., None]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        if _actions:
            with suppress(TypeError, ValueError):  # the real call says what is wrong with its arguments
                before(sys._getframe(1), *arguments, **keywords)
        return real(*arguments, **keywords)

    if owner is os:
        wrapped.__module__ = "os"  # where pickle finds it
        if real in os.supports_dir_fd:
            os.supports_dir_fd.add(wrapped)
    setattr(owner, name, wrapped)


def install() -> None:
    """Wrap the calls, once in each worker."""
    for name in ("remove", "unlink", "rmdir", "rename", "replace"):
        _wrap(os, name, _on_removal)
    _wrap(os, "mkdir", _on_new_folder)
    _wrap(os, "system", _on_program)
    _wrap(subprocess.Popen, "__init__", _on_program)
    for name in ("send", "sendall", "sendto"):
        _wrap(socket.socket, name, _on_sending)
    with suppress(ImportError):
        _wrap(importlib.import_module("ssl").SSLSocket, "send", _on_sending)
