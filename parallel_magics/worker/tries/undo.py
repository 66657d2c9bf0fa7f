"""The log with which the kernel undoes the file changes of discarded attempts.

A worker writes each entry before it changes the file, so the log is complete even if the worker is killed.
"""

import io
import itertools
import os
import pickle
import shutil
import stat
import time
from contextlib import suppress
from typing import NamedTuple

from parallel_magics.worker.accesses import Use

_LARGEST_UPDATED = 256 << 20  # bytes; backing up a larger file would take far longer than changing a part of it
_LONGEST_WAIT = 10.0  # seconds
_MOST_FILES = 1000  # in a folder that is backed up
CLAIMS = "claims"  # in a run's folder: the paths that the kernel's present iteration uses, each ended by a zero byte
LOG, TURN = ".log", "turn"  # in a run's folder: the logs' suffix, and the file that says which item's turn it is


class Entry(NamedTuple):
    """A log record of a change that an item is about to make to a path, with what is needed to undo it."""

    time: float
    item: int
    offset: int  # how many values the item had recorded by then
    path: str
    use: Use
    existed: bool
    is_harmless: bool = False  # the change is a library's `mkdir` with `exist_ok=True`
    copy: str | None = None  # the path of a backup of the old file
    length: int = 0  # the old size of a file that is appended to
    modified: int = 0  # that file's old modification time, in nanoseconds
    is_notice: bool = False  # this entry only announces the one that follows, and has nothing to undo

    def undo(self) -> None:
        """Restore the path to its state before the change. May raise `OSError`."""
        if self.is_notice:
            return
        if self.use is Use.MAKE_FOLDER:
            with suppress(OSError):  # the folder may hold files that must stay
                os.rmdir(self.path)
        elif not self.existed:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.path) if os.path.isdir(self.path) else os.remove(self.path)
        elif self.use is Use.APPEND:
            os.truncate(self.path, self.length)
            os.utime(self.path, ns=(time.time_ns(), self.modified))
        elif self.copy is None:
            os.makedirs(self.path, exist_ok=True)
        elif os.path.isdir(self.copy) and not os.path.islink(self.copy):
            shutil.copytree(self.copy, self.path, symlinks=True, dirs_exist_ok=True)
        else:
            if self.use is Use.REMOVE and os.path.lexists(self.path):
                os.remove(self.path)
            shutil.copy2(self.copy, self.path, follow_symlinks=False)


class UndoLog:
    """One worker's part of a run's undo log."""

    def __init__(self, folder: str) -> None:
        self._folder, self._stem = folder, os.path.join(folder, f"{os.getpid()}")
        self._numbers = itertools.count()

    def add(self, item: int, offset: int, path: str, use: Use, is_harmless: bool) -> bool:
        """Back up a path that is about to change, and log it. Return False if the change could not be undone.

        A notice is logged before the backup. So either the kernel sees the notice before it applies an earlier item, or
        that item has already finished and the backup includes its writes. The time is taken after the backup, so the
        earliest backup contains no attempt's change. Likewise, either the kernel sees the notice before one of its own
        statements uses the path, or the worker sees its claim, and waits.
        """
        try:
            with suppress(FileExistsError):
                os.mkdir(self._folder, 0o700)
            with io.FileIO(self._stem + LOG, "a") as log:
                notice = Entry(0.0, item, offset, path, use, existed=False, is_harmless=is_harmless, is_notice=True)
                log.write(pickle.dumps(notice) if use is not Use.MAKE_FOLDER else b"")
                self._wait_for_kernel(path)
                if entry := self._saved(notice._replace(existed=os.path.lexists(path), is_notice=False)):
                    log.write(pickle.dumps(entry._replace(time=time.perf_counter())))
        except OSError:
            return False
        return entry is not None

    def _wait_for_kernel(self, path: str) -> None:
        """Wait while an ordered statement may be using the path, but not for ever: it may be waiting for workers."""
        claims, deadline = os.path.join(self._folder, CLAIMS), time.perf_counter() + _LONGEST_WAIT
        while os.access(claims, os.F_OK) and time.perf_counter() < deadline:
            with io.FileIO(claims) as file:
                if os.fsencode(path) not in file.readall().split(b"\0"):
                    return
            time.sleep(0.001)

    def _saved(self, entry: Entry) -> Entry | None:
        """Save what is needed to undo a change, and return the completed entry.

        Return None for a file or a folder that is too large to copy.
        """
        if not entry.existed or entry.use is Use.MAKE_FOLDER:
            return entry
        copy = f"{self._stem}-{next(self._numbers)}"
        if stat.S_ISDIR((facts := os.lstat(entry.path)).st_mode):
            if not os.listdir(entry.path):
                return entry
            if entry.use is not Use.REMOVE or not _is_small(entry.path):
                return None
            return entry._replace(copy=shutil.copytree(entry.path, copy, symlinks=True))
        if entry.use is Use.APPEND:
            return entry._replace(length=facts.st_size, modified=facts.st_mtime_ns)
        if facts.st_size > (_LARGEST_UPDATED if entry.use is Use.UPDATE else shutil.disk_usage(self._folder).free / 4):
            return None
        shutil.copy2(entry.path, copy, follow_symlinks=False)
        return entry._replace(copy=copy)


def _is_small(folder: str) -> bool:
    """Return whether a folder that is about to be renamed can be backed up quickly."""
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)
    sizes = [os.lstat(path).st_size for path in itertools.islice(paths, _MOST_FILES + 1)]
    return len(sizes) <= _MOST_FILES and sum(sizes) <= _LARGEST_UPDATED


class UndoReader:
    """Reads the entries of all workers of a run, as they come."""

    def __init__(self, folder: str) -> None:
        self._folder, self._read = folder, dict[str, int]()

    def new_entries(self) -> list[Entry]:
        """Return the entries logged since the last call. One that is half written is left for the next call."""
        entries: list[Entry] = []
        if not os.access(self._folder, os.F_OK):  # no item has written anything
            return entries
        with suppress(FileNotFoundError):
            for name in [each for each in os.listdir(self._folder) if each.endswith(LOG)]:
                with open(os.path.join(self._folder, name), "rb") as log, suppress(EOFError, pickle.UnpicklingError):
                    log.seek(self._read.get(name, 0))
                    while True:
                        entries.append(pickle.load(log))
                        self._read[name] = log.tell()
        return entries
