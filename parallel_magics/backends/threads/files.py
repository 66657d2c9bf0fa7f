"""Makes the calls of one run use a shared file in the order of their items."""

import functools
import io
import os
import re
import threading
from collections import deque
from collections.abc import Callable
from pathlib import PurePath
from types import FrameType
from typing import Any

from parallel_magics import system
from parallel_magics.backends.checks.conflicts import FileConflict
from parallel_magics.backends.kept_calls import UsageListener
from parallel_magics.backends.threads import calls
from parallel_magics.backends.threads.calls import Attempt, AttemptState
from parallel_magics.backends.threads.turns import Turns
from parallel_magics.jobs.store.keeping import Keeping
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.names import names_in
from parallel_magics.worker import accesses
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.messages import Trace

_APPEND_MODE = re.compile(r"a[bt+]{,2}")
_EXISTENCE = ("exists", "lexists", "isfile", "is_file", "isdir", "is_dir")  # these do not look at a file's content


def _likely_appended(code: Callees) -> set[str]:
    """Return the file names that are the same for all items, if the code seems to append to any file."""
    if not any(map(_APPEND_MODE.fullmatch, code.strings)):
        return set()
    values = [home.get(name) for each, home in code.scopes for name in names_in(each).read]
    return {os.path.basename(each) for each in (*code.strings, *values) if isinstance(each, str | PurePath)}


class CallAccesses:
    """Listens to the file and environment accesses of a run's calls, to keep their uses of each file in item order.

    A call cannot be run again, so a read that has come too early only leads to a warning.
    """

    def __init__(self, turns: Turns, code: Callees) -> None:
        self._turns = turns
        self.keeping: Keeping | None = None
        self._likely_appended, self._asks_position = _likely_appended(code), "tell" in code.words
        self._held: dict[str, list[_Appended]] = {}  # by path: the diverted appends
        self._seen_by: dict[str, int] = {}  # by path: the last item that has relied on all earlier appends being there
        self._made_by: dict[str, int] = {}  # by path: the item whose diverted append has created the file
        self._users: dict[str, dict[Attempt, Use]] = {}  # by path: each call, with its strongest use
        self._visitors: dict[str, list[Attempt]] = {}  # by path: the calls that have really used it
        self._order: deque[tuple[int, str]] = deque()  # (item, path) of each first use, so that it can be forgotten
        self.too_late: deque[FileConflict] = deque()  # conflicts that the run has yet to warn of
        self.shared_path: str | None = None  # a path at which a call has had to wait

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Record the current call's read of an environment variable, if its result goes to the store."""
        if self.keeping and (call := calls.current.get()):
            UsageListener(call.emit, self.keeping.cached_reads).on_variable(name, is_set, by_user)

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> Callable[[Any], object] | None:
        """Keep the current call's use of a path in order, by waiting for earlier calls or by diverting an append."""
        if not (call := calls.current.get()) or use is Use.MAKE_FOLDER:
            return None
        if self.keeping:
            UsageListener(call.emit, self.keeping.cached_reads).on_path(path, use, caller, opens)
            if kept := self.keeping.shared_paths.spoilt_by(call.index, path, use):
                self.too_late.append(FileConflict(path, call.index, kept, False))
        if use is Use.LIST:
            return None
        with self._turns.changed:
            self._forget_applied()
            users = self._users.setdefault(path, {})
            own, users[call] = users.get(call), max(use, users.get(call, use))
            self._order += [(call.index, path)] * (own is None)
        if use is Use.APPEND and (later_item := self._seen_by.get(path, -1)) > call.index:
            self.too_late.append(FileConflict(path, call.index, later_item, False))
        stamp, can_wait = accesses.stamp(path), self._turns.can_wait(call)
        only_appends = own in (None, Use.APPEND) and not self._asks_position  # so the file's content cannot matter
        if use is Use.APPEND and opens and not call.has_turn and (only_appends or not can_wait):
            if not stamp:
                self._made_by[path] = call.index
            return functools.partial(self._divert, call, path)
        if (
            use is not Use.REPLACE
            and not (use is Use.APPEND and only_appends)
            and (maker := self._made_by.get(path, -1)) > call.index
        ):
            self.too_late.append(FileConflict(path, call.index, maker, False))
        sees_appends = not (use is Use.READ and stamp and caller.f_code.co_name in _EXISTENCE)
        # Code often asks whether a file is missing or empty before it appends, to decide whether to write a header.
        may_precede_append = sees_appends and not (opens and stamp) and os.path.basename(path) in self._likely_appended
        must_wait = use is Use.APPEND or may_precede_append or self._is_behind(call, path, use)
        for held in sorted(self._held.get(path, ()), key=lambda each: each.index) if sees_appends else ():
            if held.index <= call.index:
                held.append()
        while True:
            if must_wait and can_wait:
                self.shared_path = path if self._others(call, path, use) else self.shared_path
                self._turns.take(call)
            for later, its in self._others(call, path, use).items():
                if later.index > call.index and own is None and its is not Use.APPEND and later in self._been_at(path):
                    self._get_ahead_of(later, its, call, path, use)
            with self._turns.changed:  # an earlier item may have come to the path meanwhile
                if not (must_wait := can_wait and not call.has_turn and self._is_behind(call, path, use)):
                    self._been_at(path).append(call)
                    if sees_appends:
                        self._seen_by[path] = max(call.index, self._seen_by.get(path, -1))
                    return None

    def _others(self, call: Attempt, path: str, use: Use) -> dict[Attempt, Use]:
        """Return the other calls whose use of the path conflicts with this one, each with its use."""
        with self._turns.changed:
            users = self._users.get(path, {})
            return {each: its for each, its in users.items() if each is not call and max(use, its) > Use.READ}

    def _is_behind(self, call: Attempt, path: str, use: Use) -> bool:
        """Return whether the call must wait for an earlier one that uses the path and has not been applied."""
        return any(self._turns.position <= each.index < call.index for each in self._others(call, path, use))

    def _been_at(self, path: str) -> list[Attempt]:
        """Return the calls that have really used the path, and not only waited for it, with the latest last."""
        return self._visitors.setdefault(path, [])

    def _forget_applied(self) -> None:
        """Drop the recorded uses of paths by calls that have been applied, which can no longer conflict."""
        while self._order and self._order[0][0] < self._turns.position:
            index, path = self._order.popleft()
            self._users[path] = {each: use for each, use in self._users.get(path, {}).items() if each.index != index}
            if not self._users[path]:
                del self._users[path]
                for table in (self._visitors, self._held, self._seen_by, self._made_by):
                    table.pop(path, None)
            elif path in self._held:
                self._held[path] = [each for each in self._held[path] if each.index != index]

    def _get_ahead_of(self, later: Attempt, its: Use, call: Attempt, path: str, use: Use) -> None:
        """Handle `call` using a path that `later`, the call of a later item, has used already in the way `its`.

        If both calls replace the file, the later call's content is saved, and written again in that call's turn.
        Otherwise, or if this call cannot wait, the conflict is noted for a warning.
        """
        if not (use is its is Use.REPLACE and self._turns.can_wait(call)):
            self.too_late.append(FileConflict(path, call.index, later.index, False))
            return
        with self._turns.changed:
            while later.outcome is AttemptState.PENDING and not later.is_waiting:
                self._turns.changed.wait(0.01)
            if self._been_at(path)[-1] is later and os.path.isfile(path):
                with io.FileIO(path) as file:
                    self._turns.put_off_for(later, functools.partial(_replace, path, file.readall()))

    def _divert(self, call: Attempt, path: str, file: Any) -> None:
        """Redirect the call's appends to an anonymous file, whose content goes to the real one in the call's turn."""
        may_follow = os.path.basename(path) in self._likely_appended and call.index > self._turns.position
        may_follow |= any(each.index <= call.index for each in self._held.get(path, ()))
        spool, start = system.files.nameless(), (size := os.fstat(file.fileno()).st_size) or int(may_follow)
        os.lseek(spool, start, os.SEEK_SET)  # code checks the position to decide whether to write a header
        os.dup2(spool, file.fileno(), inheritable=False)
        held = _Appended(call.index, path, spool, start, file)
        self._held.setdefault(path, []).append(held)
        call.on_end += [held.take_in]
        if self.keeping:  # the store cannot tell from the file's size that this item has added to it
            call.on_end += [lambda: call.emit(Trace.PATH, (path, Use.APPEND, (size, 0, True))) if held.data else None]

        def append() -> None:
            """Make the append, and note a conflict if the code may have been misled about the file being empty."""
            if held.append() and self._asks_position:
                self.too_late.append(FileConflict(path, max(0, call.index - 1), max(1, call.index), False))

        self._turns.put_off(call, append)


def _replace(path: str, content: bytes) -> None:
    """Write a later call's content again in its turn, since an earlier call has overwritten it."""
    with io.FileIO(path, "w") as file:
        file.write(content)


class _Appended:
    """The data that one call has appended to a file, held until that call's turn."""

    def __init__(self, index: int, path: str, spool: int, start: int, file: Any) -> None:
        self.index, self._is_written, self._lock = index, False, threading.RLock()
        self._path, self._spool, self._start, self._file, self.data = path, spool, start, file, b""

    def take_in(self, even_if_open: bool = False) -> None:
        """Read the data into memory and close the anonymous file, if the call has closed its own or `even_if_open`.

        Thousands of calls may wait for their turn, and a file kept open for each would exhaust the descriptors.
        """
        with self._lock:
            if self._spool >= 0 and (even_if_open or self._file.closed):
                spool, self._spool = self._spool, -1
                self.data = system.files.read_at(spool, max(0, os.fstat(spool).st_size - self._start), self._start)
                os.close(spool)

    def append(self) -> bool:
        """Write the held data to the real file, once. Return whether `start` was wrong about the file being empty."""
        with self._lock:
            if self._is_written:
                return False
            with io.FileIO(self._path, "a") as real:
                self._is_written, was_empty = True, not os.fstat(real.fileno()).st_size
                self.take_in(even_if_open=True)
                real.write(self.data)
                if not self._file.closed:  # further writes go to the real file
                    os.dup2(real.fileno(), self._file.fileno(), inheritable=False)
            return was_empty != (self._start == 0)
