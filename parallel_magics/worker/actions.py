"""Detects items' side effects outside their worker, so that the kernel knows which items are safe to run again.

The few calls that start a program or send to a server are wrapped. Most changes to files can be undone, and do not
count.
"""

import functools
import importlib
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any, NamedTuple, NoReturn

from parallel_magics import system
from parallel_magics.transfer.origin import is_library_file
from parallel_magics.worker.messages import Action, Permission

# These modules inspect the machine, or keep caches and scratch files, which is not part of an item's result.
_HOUSEKEEPERS = re.compile(
    r"^(importlib|tempfile|platform|ctypes|uuid|joblib|threadpoolctl|numba)\b|font_manager|cach(e|ing)|(file|inter)lock"
)
_COUNTERS = "/proc/thread-self/io"
_WRITES = re.compile(rb"^syscw: (\d+).*?^write_bytes: (\d+)", re.MULTILINE | re.DOTALL)


class Forbidden(BaseException):
    """Stops an item that is about to act outside its process without permission. The kernel runs it instead."""


class Actions:
    """The side effects that one job's items have had outside this worker."""

    def __init__(self, permission: Permission, is_doubtful: Callable[[], bool]) -> None:
        """While `is_doubtful()` says that the running item may be discarded, it may do nothing irreversible."""
        self.permission, self._is_doubtful = permission, is_doubtful
        self.lasting: Action | None = None  # the last item's action among those that must not be repeated
        self.forbidden: Action | None = None  # the action of the first item that was stopped
        # The first block has shown signs of a side effect, so it must not be run again to compare results.
        self.may_have_acted = False
        self.has_acted_unseen = False  # compiled code has made a write call, which nothing could undo
        self.sleeps = 0  # how many times the main thread has called `time.sleep`
        self.count = 0  # how many wrapped calls were made; they account for writes to disk

    def add(self, action: Action, is_repeatable: bool) -> None:
        """Record an action that is about to happen, or raise `Forbidden` if it is not permitted."""
        if self.permission < (Permission.REPEATABLE if is_repeatable else Permission.ANYTHING):
            self.forbid(action)
        if not is_repeatable and self._is_doubtful():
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
    """Record side effects in `actions` from now on. `running[0]` holds the index of the running item."""
    global _actions, _running
    _actions, _running = actions, running


def _note(words: str, is_repeatable: bool, caller: FrameType | None) -> None:
    """Record what the running item is about to do, or raise `Forbidden` if it is not permitted."""
    if actions := _actions:
        excuse_disk_writes()
        if not is_housekeeping(caller):
            actions.add(Action(_running[0], words), is_repeatable)


def excuse_disk_writes() -> None:
    """Record that the running item has made a wrapped call, so that `DiskWrites` does not report it again."""
    if _actions:
        _actions.count += 1


def is_housekeeping(frame: FrameType | None) -> bool:
    """Return whether a call comes from a library's own housekeeping, such as an import, a cache or a lock.

    What such a call writes or starts does not count as a side effect of the item.
    """
    while frame and is_library_file(frame.f_code.co_filename):
        if _HOUSEKEEPERS.search(str(frame.f_globals.get("__name__")).lstrip("_").removeprefix("frozen_")):
            return True
        frame = frame.f_back
    return False


class DiskWrites:
    """Notices that compiled code, such as a database's, has written to disk during a block of items. Linux only."""

    def __init__(self, actions: Actions) -> None:
        self._actions, self._before = actions, self._read(actions)

    @staticmethod
    def _read(actions: Actions) -> tuple["_Writes", int, int]:
        """Return this thread's writes so far, the number of wrapped calls, and the number of imported modules."""
        return _writes(), actions.count, len(sys.modules)

    def look(self, item: int) -> None:
        """Record any writes since the last call, or since this object was created, as an action of `item`.

        Skip that if a module was imported, which writes bytecode, or if a wrapped call has already been recorded.
        """
        actions, (before, count, modules) = self._actions, self._before
        self._before = self._read(actions)
        if (count, modules) != self._before[1:]:
            return
        now = self._before[0]
        actions.has_acted_unseen |= now.calls > before.calls
        # With no write call, the cause may be only a file's time of access, or our own page for the monitor.
        if now.size > before.size and (now.calls > before.calls or system.machine.maps_users_file()):
            action = Action(item, "write to a file or a database")
            actions.lasting = max(actions.lasting or action, action)


_CHANCE_WAITS = 2  # this many unexplained waits may be only page faults
reporter_turns = [0]  # how many times the reporter thread has woken


class Waits:
    """Detects signs of a side effect in compiled code: a block of items wrote, or waited other than in `sleep`."""

    def __init__(self, actions: Actions) -> None:
        self._actions, self._before = actions, (system.machine.thread_waits(), actions.count, actions.sleeps)
        self._turns, self._writes = reporter_turns[0], _writes().calls

    def look(self) -> None:
        """Set `may_have_acted` if there has been any such sign since this object was created.

        Waits caused by the reporter thread, which takes the GIL ten times a second, are discounted.
        """
        actions, (waits, count, sleeps) = self._actions, self._before
        explained = actions.sleeps - sleeps + 8 * (reporter_turns[0] - self._turns)
        others = (system.machine.thread_waits() or 0) - (waits or 0) - explained
        # A page fault also counts as a wait, so a few are tolerated. A network request causes several, unless its
        # connection stays open, in which case there is a socket besides the one to the kernel.
        is_unknown = waits is None or others > _CHANCE_WAITS or (others > 0 and system.machine.open_sockets() > 1)
        actions.may_have_acted |= is_unknown or actions.count > count or _writes().calls > self._writes


def _on_sleep(*_: Any) -> None:
    """Count a `time.sleep` of the main thread, so that `Waits` does not take it for a side effect."""
    if _actions and threading.current_thread() is threading.main_thread():
        _actions.sleeps += 1


@functools.cache
def _counters() -> int | None:
    """Return a descriptor for the thread's I/O counters in /proc, or None if they cannot be read."""
    return os.open(_COUNTERS, os.O_RDONLY) if os.access(_COUNTERS, os.R_OK) else None


class _Writes(NamedTuple):
    """What this thread has written so far: the number of system calls, and the bytes that are bound for a disk."""

    calls: int = 0
    size: int = 0


def _writes() -> _Writes:
    """Return what this thread has written so far, or zeros if the system does not say."""
    if sys.platform == "linux" and (descriptor := _counters()) is not None:
        with suppress(OSError):
            if found := _WRITES.search(os.pread(descriptor, 512, 0)):
                return _Writes(int(found[1]), int(found[2]))
    return _Writes()


def _on_program(caller: FrameType, *_: Any, **__: Any) -> None:
    """Record that the running item is about to start another program."""
    _note("run another program", False, caller)


def _on_sending(caller: FrameType, link: socket.socket, data: Any = b"", *_: Any, **__: Any) -> None:
    """Record that the running item is about to send over a network. HTTP GET and HEAD count as safe to repeat."""
    if link.family in (socket.AF_INET, socket.AF_INET6):
        _note("send a request to a server", bytes(memoryview(data)[:5]).startswith((b"GET ", b"HEAD ")), caller)


def _wrap(owner: Any, name: str, before: Callable[..., None]) -> None:
    """Replace a function or method with one that first calls `before`, while actions are being recorded."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        if _actions:
            with suppress(TypeError, ValueError):  # let the real call report bad arguments
                before(sys._getframe(1), *arguments, **keywords)
        return real(*arguments, **keywords)

    setattr(owner, name, _Builtin(wrapped, owner.__name__) if isinstance(owner, ModuleType) else wrapped)


class _Builtin:
    """A wrapper that behaves like a built-in function: it does not bind as a method, and is pickled by name."""

    def __init__(self, function: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, function)
        self._function, self.__module__ = function, module

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self._function.__name__


def install() -> None:
    """Wrap the calls that sleep, start a program or send to a server. Call this once in each worker."""
    _wrap(time, "sleep", _on_sleep)
    _wrap(os, "system", _on_program)
    _wrap(subprocess.Popen, "__init__", _on_program)
    for name in ("send", "sendall", "sendto"):
        _wrap(socket.socket, name, _on_sending)
    with suppress(ImportError):
        _wrap(importlib.import_module("ssl").SSLSocket, "send", _on_sending)
