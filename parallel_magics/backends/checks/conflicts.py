"""Finds file conflicts: two items that have used the same path, where at least one has written to it."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from parallel_magics.worker.accesses import Use
from parallel_magics.worker.environment.context import current_folder

_MOST_PATHS = 200_000


class FileConflict(NamedTuple):
    """A conflict between two items that may have used a path in the wrong order."""

    path: str
    first: int
    second: int
    first_is_sound: bool  # the second item has only read the path, so the first need not run again

    @property
    def name(self) -> str:
        """The path as a message shows it."""
        return name_of(self.path)


class KernelFiles(NamedTuple):
    """Regular expressions for the paths that a loop's ordered statements may write, and for those that they may read.

    A worker runs its whole part of an iteration first. So it must not use such a path after an ordered statement.
    """

    written: Sequence[str] = ()
    read: Sequence[str] = ()
    held_open: Sequence[str] = ()  # the kernel may write to these at any line, since nothing reports that

    def is_held_open(self, path: str) -> bool:
        return any(re.search(each, path) for each in self.held_open)

    def may_conflict_with(self, path: str, use: Use) -> bool:
        """Return whether it may matter that a worker's use of a path comes before the kernel's statements."""
        if use is Use.LIST:
            return bool(self.written)
        if use is Use.REMOVE and path.endswith(os.sep):
            return bool(self.written or self.read)
        return any(re.search(each, path) for each in (*self.written, *(self.read if use >= Use.REPLACE else ())))


# The empty pattern matches every path.
NO_FILES, ANY_FILES = KernelFiles(), KernelFiles(written=[""])


def name_of(path: str) -> str:
    """Return the path for a message: quoted, and relative if it is inside the current folder."""
    return repr(path.removeprefix(os.path.join(current_folder() or path, "")))


class FileConflicts:
    """Detects conflicts by remembering the last two items that read each path, and the last two that wrote it."""

    def __init__(self) -> None:
        self._readers: dict[str, list[int]] = {}
        self._writers: dict[str, list[int]] = {}
        self._listers: dict[str, list[int]] = {}
        self._makers: dict[str, list[int]] = {}  # by folder: the items that have made or changed something in it

    def add(self, item: int, path: str, use: Use, begun_after: int, position: int) -> FileConflict | None:
        """Record an item's use of a path, and return the conflict that this reveals, if any.

        The items before `begun_after` had been applied when this item began. Those before `position` are applied now.
        To make a folder conflicts only with asking for it, under `accesses.as_folder`, and with listing its parent.
        """
        if use < Use.REPLACE:
            _note(self._listers if use is Use.LIST else self._readers, path, item)
            writer = _other((self._makers if use is Use.LIST else self._writers).get(path), item, begun_after)
            return None if writer is None else FileConflict(path, min(item, writer), max(item, writer), writer < item)
        _note(self._writers, path, item)
        _note(self._makers, folder := os.path.dirname(path.rstrip(os.sep)), item)
        if use is not Use.MAKE_FOLDER and (writer := _other(self._writers[path], item, begun_after)) is not None:
            return FileConflict(path, min(item, writer), max(item, writer), False)
        for each, readers in (path, self._readers), (path, self._listers), (folder, self._listers):
            if (reader := _other(readers.get(each), item, position)) is not None:
                return FileConflict(each, min(item, reader), max(item, reader), item < reader)
        return None


def _note(table: dict[str, list[int]], path: str, item: int) -> None:
    """Add the item to the path's entry, which keeps the two highest indexes."""
    if len(table) >= _MOST_PATHS:  # the older half belongs to items that were applied long ago
        for key in list(table)[: _MOST_PATHS // 2]:
            del table[key]
    table[path] = sorted({*table.pop(path, ()), item})[-2:]


def _other(items: list[int] | None, item: int, least: int) -> int | None:
    """Return the highest of `items` that is not `item` and is at least `least`, or None."""
    return next((each for each in reversed(items or ()) if each != item and each >= least), None)
