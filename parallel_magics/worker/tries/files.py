"""Records items' use of files and environment variables, and makes items take turns at a file that they share."""

import copy
import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import is_library_file
from parallel_magics.worker import accesses, actions
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.actions import Actions
from parallel_magics.worker.cached_reads import CachedReads
from parallel_magics.worker.messages import Action, Checks, Permission, Trace
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.tries.folders import may_act_on_answer
from parallel_magics.worker.tries.undo import TURN, UndoLog

_NAP = 0.0005
_WORDS = {Use.APPEND: "add to", Use.UPDATE: "change", Use.REMOVE: "remove or rename", Use.MAKE_FOLDER: "make"}


def tell_of(path: Any) -> Any:
    """Report a write to `path` that compiled code could hide, and return the path.

    A loop's generated code calls this as `_pm_writes(path)`.
    """
    accesses.tell(path, Use.REPLACE, sys._getframe(1))
    return path


def _may_exist(caller: FrameType) -> bool:
    """Return whether a folder is being made by a library call with `exist_ok=True`.

    Such a call does no harm if another item, or another try of this one, has made the folder already.
    """
    return is_library_file(caller.f_code.co_filename) and bool(caller.f_locals.get("exist_ok"))


class ItemAccesses:
    """The `Listener` for one job's items. Reports each access to the kernel, and logs how to undo changes."""

    def __init__(self, checks: Checks, item_actions: Actions, on_overhead: Callable[[float], object]) -> None:
        self._checks, self._actions, self._on_overhead = checks, item_actions, on_overhead
        self._log = UndoLog(checks.folder) if checks.folder else None
        self.running: Any = [0]  # holds the number of the running item
        self._item, self._seen = -1, set[object]()
        self._set_variables: set[str] = set()  # environment variables set by the running block
        self.cached_reads = CachedReads()
        accesses.forget_folders()

    def for_rerun(self, item_actions: Actions, running: Any) -> "ItemAccesses":
        """Return a listener with the same undo log, for an item that runs again by itself and so waits for no turn."""
        other = copy.copy(self)
        other._checks, other._actions = self._checks._replace(shared_paths=frozenset()), item_actions
        other.running, other._item, other._set_variables = running, -1, set()
        return other

    def _is_new(self, access: object) -> bool:
        """Record an access, and return whether it is the running item's first of that kind."""
        if self._item != self.running[0]:
            self._item, self._seen = self.running[0], set()
        is_new = access not in self._seen
        self._seen.add(access)
        return is_new

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> None:
        """Handle one use of a path, and count the time that this takes, which plain Python would not spend."""
        started = time.perf_counter()
        self._track(path, use, caller, opens)
        self._on_overhead(time.perf_counter() - started)

    def _track(self, path: str, use: Use, caller: FrameType, opens: bool) -> None:
        """Report a read or prepare for a change, after waiting for the item's turn if the path is shared."""
        is_read, shared = use < Use.REPLACE, self._checks.shared_paths
        # A change also affects items that list the file's folder.
        if shared and (path in shared or (not is_read and os.path.dirname(path) in shared)):
            self._wait_for_turn()
        elif shared and accesses.as_folder(path) in shared:
            self._wait_for_turn(unless_folder=path)
        if use is Use.READ and not (opens or os.path.isfile(path)) and may_act_on_answer(caller):
            self._report_once(accesses.as_folder(path))
        if not is_read:
            actions.excuse_disk_writes()
        # Changes made after an ordered statement are undone separately.
        offset = capture.locate()[1] if capture.locate else 0
        is_covered = not self._is_new((path, use, offset))
        if is_covered or (use is not Use.REPLACE and (path, Use.REPLACE, offset) in self._seen):
            return
        if is_read:
            if use is Use.LIST or not os.path.isdir(path):
                capture.emit(Trace.PATH, read := (path, use, accesses.stamp(path, use)))
                self._report_entries(path, use, caller)
                self.cached_reads.note(Trace.PATH, read)
        elif not (os.path.exists(path) and not os.path.isfile(path) and use < Use.REMOVE):  # such as a pipe
            self._before_change(path, use, offset, caller)

    def _report_once(self, path: str) -> None:
        """Report a read of a path, unless the running item has had it reported."""
        if self._is_new(path):
            capture.emit(Trace.PATH, (path, Use.READ, accesses.stamp(path)))

    def _report_entries(self, folder: str, use: Use, caller: FrameType) -> None:
        """For a store, count a folder's files as read if the code may ask `os.scandir` for their sizes or times."""
        if self._checks.is_kept and use is Use.LIST and {"scandir", "stat"} <= names_in(caller.f_code).mentioned:
            with suppress(OSError):
                for name in os.listdir(folder):
                    self._report_once(os.path.join(folder, name))

    def _before_change(self, path: str, use: Use, offset: int, caller: FrameType) -> None:
        """Log how to undo a change to a path, and report it. Raise `Forbidden` if it is not permitted."""
        is_harmless = use is Use.MAKE_FOLDER and _may_exist(caller)
        action = Action(self._item, f"{_WORDS.get(use, 'write to')} {os.path.basename(path)!r}")
        is_scratch = (is_harmless and os.path.isdir(path)) or actions.is_housekeeping(caller)
        if self._actions.permission is Permission.NOTHING and not is_scratch:
            self._actions.forbid(action)
        is_new = not os.path.lexists(path)
        can_be_undone = self._log and self._log.add(self._item, offset, path, use, is_harmless)
        if is_new and use is not Use.MAKE_FOLDER:  # undoing the creation also undoes every later change
            self._seen.add((path, Use.REPLACE, offset))
        if not (can_be_undone or is_scratch):
            self._actions.add(action, is_repeatable=use in (Use.REPLACE, Use.MAKE_FOLDER))
        if use is not Use.MAKE_FOLDER:
            capture.emit(Trace.PATH, (path, use, accesses.stamp(path) if use is Use.APPEND else None))
        if use is Use.REMOVE and offset and os.path.isdir(path):  # an earlier step may use a file inside it
            capture.emit(Trace.PATH, (accesses.as_folder(path), use, None))

    def _wait_for_turn(self, unless_folder: str = "") -> None:
        """Wait until the kernel has applied all items before the running one, or one has made `unless_folder`."""
        assert self._checks.folder is not None
        while not os.path.isdir(unless_folder):
            with suppress(OSError), io.FileIO(os.path.join(self._checks.folder, TURN)) as file:
                if int.from_bytes(file.read(8), "little") >= self.running[0]:
                    break
            time.sleep(_NAP)

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Report an item's first read of an environment variable, or note for `end_block` that the user set one."""
        if is_set and by_user:
            self._set_variables.add(name)
        elif (
            not is_set and (by_user or self._checks.is_kept) and self._is_new(name) and name not in self._set_variables
        ):
            capture.emit(Trace.VARIABLE, read := (name, os.environ.get(name), by_user))
            self.cached_reads.note(Trace.VARIABLE, read)

    def end_block(self) -> None:
        """Report the environment variables that the block has set, and what cached functions have read."""
        for name in sorted(self._set_variables):
            capture.emit(Trace.SETS_VARIABLE, (name, os.environ.get(name)))
        self._set_variables.clear()
        for kind, read in self.cached_reads.events():
            capture.emit(kind, read)
        self._item = -1
