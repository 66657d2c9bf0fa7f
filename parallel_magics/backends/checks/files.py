"""Tracks the files that one run's workers change, lets items take turns at them, and undoes discarded changes."""

import io
import os
import shutil
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter

from parallel_magics import system
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.tries.undo import CLAIMS, TURN, Entry, UndoReader

_CLOCK_LAG = 20_000_000  # nanoseconds by which a file system's clock may be behind
_root: str | None = None


def _private_folder() -> str | None:
    """Return this process's temporary folder, which is removed when it exits. Return None if it cannot be made."""
    global _root
    if not (_root and os.path.isdir(_root)):  # the system may clear old files
        try:
            _root = tempfile.mkdtemp(prefix="parallel-magics-")
            system.processes.remove_after_exit(_root)
        except OSError:
            if _root:
                shutil.rmtree(_root, ignore_errors=True)
            return None
    return _root


def _note_folders(folders: set[str], entries: list[Entry]) -> None:
    """Add the folders that an item has made to `folders`, and take out those that it has removed or renamed."""
    for each in entries:
        if each.use is Use.MAKE_FOLDER:
            folders.add(each.path)
        elif each.use is Use.REMOVE:
            folders.discard(each.path)


class ChangedFiles:
    """Follows the workers' undo log, so that an item's changes to files can be undone until the item is applied."""

    def __init__(self, run: int, gives_turns: bool, orders_times: bool) -> None:
        """Choose the run's folder. With `gives_turns`, create the file that tells workers which item's turn it is.

        With `orders_times`, the files' modification times are made to follow the order of the items.
        """
        self._orders_times, self._started, self._newest = orders_times, time.time_ns(), 0
        self.folder = (root := _private_folder()) and os.path.join(root, f"{os.getpid()}-{run}")
        self._reader = UndoReader(self.folder) if self.folder else None
        self._entries: defaultdict[int, list[Entry]] = defaultdict(list)
        self._needed_folders: set[str] = set()  # made by applied items, so an undo must not remove them
        self._turn, self._position = None, -1
        self._claims: io.FileIO | None = None
        self.failed_at: tuple[int, int] | None = None  # (item, offset) at which an ordered statement raised
        if self.folder and gives_turns:
            os.mkdir(self.folder, 0o700)
            self._turn = io.FileIO(os.path.join(self.folder, TURN), "w")

    def read_log(self) -> list[Entry]:
        """Read the entries that workers have logged since the last call, and return them.

        The caller looks in them for two items that have used the same path.
        """
        entries = self._reader.new_entries() if self._reader else []
        for each in entries:
            self._entries[each.item].append(each)
        return entries

    def claim(self, path: str) -> None:
        """Keep workers from changing a path that the kernel is about to use, until `release_claims`."""
        with suppress(OSError):
            if self.folder and not self._claims:
                os.makedirs(self.folder, 0o700, exist_ok=True)
                self._claims = io.FileIO(os.path.join(self.folder, CLAIMS), "a")
            if self._claims:
                self._claims.write(os.fsencode(path) + b"\0")

    def release_claims(self) -> None:
        """Let workers change the claimed paths again."""
        if self._claims and self._claims.tell():
            self._claims.truncate(self._claims.seek(0))

    def has_written(self, item: int) -> bool:
        """Return whether the item has file changes to undo, in which case a resume cannot keep its result."""
        return item in self._entries

    def advance(self, position: int) -> None:
        """Record that the items before `position` are applied: tell waiting workers, and drop those items' backups."""
        if position == self._position:
            return
        self._position = position
        if self._turn:
            self._turn.seek(0)
            self._turn.write(position.to_bytes(8, "little"))
        for item in sorted(each for each in self._entries if each < position):
            self._settle(item)

    def _settle(self, item: int) -> None:
        """Make an item's changes final: put its files' times in order, and delete its backup copies."""
        _note_folders(self._needed_folders, entries := self._entries.pop(item))
        for path in dict.fromkeys(each.path for each in entries) if self._orders_times else ():
            self._make_newest(path)
        for each in entries:
            if each.copy:
                shutil.rmtree(each.copy, ignore_errors=True)  # it may be the copy of a folder
                with suppress(OSError):
                    os.remove(each.copy)

    def _make_newest(self, path: str) -> None:
        """Make an item's file newer than those of earlier items, so that code can find the latest checkpoint.

        A time from before the run is left alone, since the item has chosen it, as `shutil.copy2` does.
        """
        with suppress(OSError):
            facts = os.lstat(path)
            if stat.S_ISLNK(facts.st_mode) or not self._started - _CLOCK_LAG <= facts.st_mtime_ns <= time.time_ns():
                return
            if facts.st_mtime_ns > self._newest:
                self._newest = facts.st_mtime_ns
            else:
                self._newest = max(time.time_ns(), self._newest + 1000)
                os.utime(path, ns=(facts.st_atime_ns, self._newest))

    def undo(self, is_thrown_away: Callable[[int], bool]) -> Iterator[OSError]:
        """Undo the file changes of the discarded items, latest first, and yield any errors.

        Those items must have stopped running.
        """
        self.read_log()
        items = [each for each in self._entries if is_thrown_away(each)]
        entries = [entry for item in items for entry in self._entries.pop(item)]
        if self.failed_at and (item := self.failed_at[0]) in self._entries:  # its worker ran past the failed step
            entries += [each for each in self._entries[item] if each.offset >= self.failed_at[1]]
            self._entries[item] = [each for each in self._entries[item] if each.offset < self.failed_at[1]]
        needed = set(self._needed_folders if entries else ())
        for item in sorted(self._entries):
            _note_folders(needed, self._entries[item])
        # Workers that met at a path may have logged out of order. The earliest entry restores it, so only that counts.
        errors: dict[str, OSError] = {}
        for each in sorted(entries, key=attrgetter("time"), reverse=True):
            if each.use is not Use.MAKE_FOLDER or not (each.existed or each.path in needed):
                try:
                    each.undo()
                except OSError as error:
                    errors[each.path] = error
                else:
                    if not each.is_notice:
                        errors.pop(each.path, None)
        yield from errors.values()

    def close(self) -> None:
        """Delete the run's folder, with its undo log and backup copies."""
        for file in filter(None, (self._turn, self._claims)):
            file.close()
        if self.folder and os.path.isdir(self.folder):
            shutil.rmtree(self.folder, ignore_errors=True)
