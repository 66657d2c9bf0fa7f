"""Gathers what a run's workers have noticed, and words what the user must be told of it."""

import math
import os
from collections.abc import Container

from parallel_magics.errors import ParallelWarning
from parallel_magics.pool.members import Member
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.environment.context import current_folder
from parallel_magics.worker.files import MOST_PATHS
from parallel_magics.worker.messages import Change, FileWrite, Findings, Unfollowed

_MOST_FILES_TOLD = 3


class Notes:
    """The findings of one run's workers. Each thing is told once."""

    def __init__(self, shared: SharedData, ordered_paths: Container[str]) -> None:
        self._shared, self._ordered_paths = shared, ordered_paths
        self.unsettled: set[Member] = set()  # they have more to say at the end
        self.drawn: set[str | int] = set()
        self.changes: list[Change] = []  # that have yet to be told
        self.warnings: list[ParallelWarning] = []  # the same
        self.remark = ""  # for the closing line
        self.collided = math.inf  # the later of the last two items that have emptied one file
        self._is_forgotten = False
        self._told: set[object] = set()
        self._writes: dict[tuple[str | None, str], FileWrite] = {}  # by host and path; one that empties it, if any
        self._emptied: set[str] = set()

    def forget(self) -> None:
        """The run's tries have been thrown away, so nothing that they did is told, and no generator moves on."""
        self.remark, self.drawn, self._is_forgotten = "", set(), True

    def add(self, findings: Findings, worker: Member) -> None:
        if self._is_forgotten:
            return
        for change in findings.changes:
            if change.variable not in self._told:
                self._told.add(change.variable)
                self.changes.append(change)
        for setting in findings.unfollowed:
            self._on_unfollowed(setting)
        for write in findings.writes:
            self.on_write(write, worker.host)
        self.drawn.update(findings.drawn)
        (self.unsettled.add if findings.unsettled else self.unsettled.discard)(worker)

    def _on_unfollowed(self, setting: Unfollowed) -> None:
        is_used = setting.library == "sys" or setting.library.partition(".")[0] in self._shared.libraries
        if is_used and setting not in self._told:
            self._told.add(setting)
            words = f"Workers run without the notebook's setting of {setting.name} ({setting.why.rstrip('.')})."
            self.warnings.append(ParallelWarning(f"{words} If it matters, set it in the function."))

    def on_write(self, write: FileWrite, host: str | None) -> None:
        if len(self._writes) >= MOST_PATHS:
            self._writes.clear()
        other = self._writes.setdefault((host, write.path), write)
        if write.empties:
            self._writes[host, write.path] = write
        if other.item == write.item or write.path in self._ordered_paths or write.path in self._emptied:
            return
        name = write.path.removeprefix(os.path.join(current_folder() or write.path, ""))
        if not (write.empties or other.empties):
            self.remark = self.remark or f" Several items wrote to {name!r}, in no fixed order."
        elif len(self._emptied) < _MOST_FILES_TOLD:
            self._emptied.add(write.path)
            first, second = sorted((other.item, write.item))
            self.collided = second
            self.warnings.append(
                ParallelWarning(
                    f"Items {first} and {second} both opened {name!r} for writing, and that empties it. They run in no "
                    "fixed order, so the file, and what is read from it, may be wrong.\n"
                    "Give each item a path of its own, or return the data and write it afterwards."
                )
            )
