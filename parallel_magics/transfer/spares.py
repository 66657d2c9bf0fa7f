"""What the kernel has packed for one job and holds for the next, in case that reads the same data.

Nothing here is trusted: each use compares it with the data as that is then. It is let go once the notebook has let
go of the data, after a while, or when memory is short.
"""

import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from parallel_magics import system
from parallel_magics.system import collector
from parallel_magics.transfer import references
from parallel_magics.transfer.pickling import Known, Packed, Packing, pack, pack_flat
from parallel_magics.transfer.segment import LastingSegment
from parallel_magics.transfer.tracking import trees

_SECONDS = 600.0
MOST_TREES = 4
_LEAST_SEGMENT = 4 << 20
_LEAST_ROOM = 0.25  # of the memory
_HOLDERS = 3  # of a root that only we have: its tree's objects, a slice, and the call that counts

_numbers = itertools.count(1)


@dataclass(kw_only=True)
class PackedTree:
    """A tree with its pickle. Workers keep their copies under its number."""

    tree: trees.Tree
    packed: Packed
    number: int = field(default_factory=_numbers.__next__)
    used: float = 0.0
    _references: tuple[int, Known] | None = None

    def references(self, first: int) -> Known:
        if not (made := self._references) or made[0] != first:
            made = self._references = first, references.number(self.tree.objects, references.SHARED, first)
        return made[1]


def _pack_tree(root: Any) -> PackedTree | None:
    if not (survey := trees.survey(root)):
        return None
    tree = trees.Tree(survey.objects)  # first, so that a change by another thread makes it differ
    packed = pack_flat(tree.objects) if survey.is_builtin else pack(tree.objects, Packing({}, orders_sets=True), dict)
    return PackedTree(tree=tree, packed=replace(packed, sources=[]))


class Spares:
    """Holds packed trees, and the segment of the last job that had large buffers. Any thread may use it."""

    def __init__(self) -> None:
        self._trees: dict[int, PackedTree] = {}  # by the id of the root
        self._segment: tuple[LastingSegment, list[weakref.ref[Any]], float] | None = None
        self._lock = threading.RLock()

    def tree_of(self, root: Any) -> PackedTree | None:
        """None if it is no tree."""
        found = self._trees.get(id(root))
        if not (found and found.tree.is_unchanged()):
            found = None  # before the next is made
            self._trees.pop(id(root), None)
            with collector.Paused():
                found = _pack_tree(root)
        if found:
            found.used, self._trees[id(root)] = time.perf_counter(), found
            for key, _ in sorted(self._trees.copy().items(), key=lambda pair: pair[1].used)[:-MOST_TREES]:
                self._trees.pop(key, None)
        return found

    def numbers(self) -> frozenset[int]:
        """Those of the trees that workers should keep."""
        return frozenset(each.number for each in list(self._trees.values()))

    def take_segment(self) -> LastingSegment:
        with self._lock:
            spare, self._segment = self._segment, None
        return spare[0].renewed() if spare else LastingSegment()

    def keep_segment(self, segment: LastingSegment, sources: list[Any]) -> None:
        """For as long as all the objects live that its buffers have come from."""
        if segment.size >= _LEAST_SEGMENT and (sources or self._trees):
            forget = self._forgetter(weakref.ref(segment))
            try:
                self._segment = segment, [weakref.ref(each, forget) for each in sources], time.perf_counter()
            except TypeError:  # nothing would tell of its end
                return

    def _forgetter(self, segment: "weakref.ref[LastingSegment]") -> Callable[[object], None]:
        def forget(_: object) -> None:
            if (spare := self._segment) and spare[0] is segment():
                self._segment = None

        return forget

    def review(self) -> None:
        """A pool's watchdog calls it about once a second."""
        if not (self._trees or self._segment):
            return
        if (room := system.memory.room()) and room[0] < _LEAST_ROOM * room[1]:
            return self.clear()
        oldest = time.perf_counter() - _SECONDS
        for key, each in list(self._trees.items()):
            if each.used < oldest or sys.getrefcount(each.tree.objects[0]) <= _HOLDERS:
                self._trees.pop(key, None)
        if (spare := self._segment) and (spare[2] < oldest or not (spare[1] or self._trees)):
            self._segment = None

    def clear(self) -> None:
        self._trees, self._segment = {}, None


spares = Spares()
system.processes.on_fork(lambda: Spares.__init__(spares))
