"""Finds two items that have met at one path, where either has written."""

import os
from typing import NamedTuple

from parallel_magics.worker.accesses import Use
from parallel_magics.worker.environment.context import current_folder

_MOST_PATHS = 200_000


class Meeting(NamedTuple):
    """Two items that may have used a path out of turn."""

    path: str
    first: int
    second: int
    first_is_sound: bool  # the second has only read

    @property
    def name(self) -> str:
        return name_of(self.path)


def name_of(path: str) -> str:
    """As a message shows it."""
    return repr(path.removeprefix(os.path.join(current_folder() or path, "")))


class Meetings:
    """Remembers the last two items that have read each path, and the last two that have written it."""

    def __init__(self) -> None:
        self._readers: dict[str, list[int]] = {}
        self._writers: dict[str, list[int]] = {}
        self._makers: dict[str, list[int]] = {}  # of files in each folder

    def add(self, item: int, path: str, use: Use, begun_after: int, position: int) -> Meeting | None:
        """The items before `begun_after` had been applied when this one began, and those before `position` are now."""
        if use < Use.REPLACE:
            _note(self._readers, path, item)
            writer = _other((self._makers if use is Use.LIST else self._writers).get(path), item, begun_after)
            return None if writer is None else Meeting(path, min(item, writer), max(item, writer), writer < item)
        _note(self._writers, path, item)
        _note(self._makers, folder := os.path.dirname(path), item)
        if (writer := _other(self._writers[path], item, begun_after)) is not None:
            return Meeting(path, min(item, writer), max(item, writer), False)
        for each in (path, folder):
            if (reader := _other(self._readers.get(each), item, position)) is not None:
                return Meeting(each, min(item, reader), max(item, reader), item < reader)
        return None


def _note(table: dict[str, list[int]], path: str, item: int) -> None:
    if len(table) >= _MOST_PATHS:  # the older half is of items that were applied long ago
        for key in list(table)[: _MOST_PATHS // 2]:
            del table[key]
    table[path] = sorted({*table.pop(path, ()), item})[-2:]


def _other(items: list[int] | None, item: int, least: int) -> int | None:
    return next((each for each in reversed(items or ()) if each != item and each >= least), None)
