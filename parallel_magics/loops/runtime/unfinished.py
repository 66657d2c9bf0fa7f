"""Undoes what a failed iteration did in the kernel, so that a resume can run it from its first line."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from parallel_magics.loops.runtime import finals
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.loops.worker.history import Mark
from parallel_magics.transfer.handlers import tracker_for
from parallel_magics.transfer.kinds import same_value
from parallel_magics.transfer.tracking.changes import Delta, Watch, apply_delta

_LARGEST_COPIED = 256 << 20  # bytes of an array or a tensor


class Unfinished:
    """A snapshot of some variables and an item, with which a failed iteration's ordered statements can be undone.

    Make it before those statements run, call `settle` after them, and call `take_back` when the loop resumes.
    """

    def __init__(self, variables: Variables, names: Iterable[str], item: object) -> None:
        self._variables, self._before = variables, {name: variables.get(name, Mark.GONE) for name in names}
        self._after: dict[str, Any] = {}
        self._watch = Watch().add([item, *self._before.values()])
        self._earlier: dict[int, Delta] = {}
        self.is_whole = True  # everything that the statements changed can be undone
        for key, (obj, _, state, _) in self._watch.entries.items():
            with suppress(Exception):
                if _can_be_copied(obj):
                    self._earlier[key] = obj, *tracker_for(type(obj)).save(obj, state, state)  # type: ignore[union-attr, misc]

    def settle(self) -> None:
        """Reduce the snapshot to what the statements changed. Call this once they have run."""
        now = {name: self._variables.get(name, Mark.GONE) for name in self._before}
        self._after = {name: value for name, value in now.items() if not same_value(value, self._before[name])}
        self._before = {name: self._before[name] for name in self._after}
        changed = [id(obj) for obj, _ in self._watch.changed()]
        self._earlier = {key: self._earlier[key] for key in changed if key in self._earlier}
        self._watch.entries = {key: self._watch.entries[key] for key in self._earlier}
        self.is_whole = len(self._earlier) == len(changed)

    def take_back(self) -> None:
        """Undo the statements' changes, except in variables and objects that the user has changed since."""
        edited = {id(obj) for obj, _ in self._watch.changed()}
        for key in self._earlier.keys() - edited:
            apply_delta(*self._earlier[key])
        for name, value in self._after.items():
            if same_value(self._variables.get(name, Mark.GONE), value):
                finals.bind(self._variables, name, self._before[name])


def _can_be_copied(obj: Any) -> bool:
    """Return whether an object's state can be saved for undoing.

    A very large array is excluded, and so is a file, since restoring its position would not undo a write.
    """
    return not (isinstance(obj, io.IOBase) or (hasattr(type(obj), "nbytes") and obj.nbytes > _LARGEST_COPIED))
