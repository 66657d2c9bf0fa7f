"""Caches large data that the kernel has packed for one job, in case the next job reads the same data.

A cached copy is compared with the current data before each use. It is dropped when the notebook has dropped the data,
after a while, or when memory is short. A tree is a large container of plain data (see `tracking/trees.py`).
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

_SECONDS = 600.0  # how long an unused copy is kept
MOST_TREES = 4
_LEAST_SEGMENT = 4 << 20
_LEAST_ROOM = 0.25  # the cache is cleared when less than this fraction of memory is free
# The reference count of a root that only we hold: from `Tree.objects`, a `Slice`, and the call that counts.
_HOLDERS = 3

_numbers = itertools.count(1)


@dataclass(kw_only=True)
class PackedTree:
    """A `Tree` with its pickle. Workers cache their copies under its number."""

    tree: trees.Tree
    packed: Packed
    number: int = field(default_factory=_numbers.__next__)
    used: float = 0.0  # when a job last used it, by `perf_counter`
    _references: tuple[int, Known] | None = None

    def references(self, first: int) -> Known:
        """Return the references to the tree's objects, when they start at position `first` of the shared data."""
        if not (made := self._references) or made[0] != first:
            made = self._references = first, references.number(self.tree.objects, references.SHARED, first)
        return made[1]


def _pack_tree(root: Any) -> PackedTree | None:
    """Snapshot and pickle a large container, or return None if it is not plain data."""
    if not (survey := trees.survey(root)):
        return None
    tree = trees.Tree(survey.objects)  # before pickling, so that a change by another thread is detected later
    packed = pack_flat(tree.objects) if survey.is_builtin else pack(tree.objects, Packing({}, orders_sets=True), dict)
    return PackedTree(tree=tree, packed=replace(packed, sources=[]))


class DataCache:
    """A thread-safe cache of packed trees, and of the segment of the last job that had large buffers."""

    def __init__(self) -> None:
        self._trees: dict[int, PackedTree] = {}  # by the id of the root
        self._segment: tuple[LastingSegment, list[weakref.ref[Any]], float] | None = None
        self._lock = threading.RLock()

    def tree_of(self, root: Any) -> PackedTree | None:
        """Return the packed container, from the cache if it is unchanged. Return None if it is not plain data."""
        found = self._trees.get(id(root))
        if not (found and found.tree.is_unchanged()):
            found = None  # free the old copy before making the new one
            self._trees.pop(id(root), None)
            with collector.Paused():
                found = _pack_tree(root)
        if found:
            found.used, self._trees[id(root)] = time.perf_counter(), found
            for key, _ in sorted(self._trees.copy().items(), key=lambda pair: pair[1].used)[:-MOST_TREES]:
                self._trees.pop(key, None)
        return found

    def numbers(self) -> frozenset[int]:
        """Return the numbers of the trees that workers should keep."""
        return frozenset(each.number for each in list(self._trees.values()))

    def take_segment(self) -> LastingSegment:
        """Remove the cached segment for one job to use, or make a new one. `keep_segment` puts it back."""
        with self._lock:
            cached, self._segment = self._segment, None
        return cached[0].renewed() if cached else LastingSegment()

    def keep_segment(self, segment: LastingSegment, sources: list[Any]) -> None:
        """Cache a large segment for as long as all of `sources`, the objects that its buffers came from, live."""
        if segment.size >= _LEAST_SEGMENT and (sources or self._trees):
            forget = self._forgetter(weakref.ref(segment))
            try:
                self._segment = segment, [weakref.ref(each, forget) for each in sources], time.perf_counter()
            except TypeError:  # without a weak reference we could not know when the source is freed
                return

    def _forgetter(self, segment: "weakref.ref[LastingSegment]") -> Callable[[object], None]:
        """Return a weak reference callback that drops this segment from the cache, if it is still there."""

        def forget(_: object) -> None:
            if (cached := self._segment) and cached[0] is segment():
                self._segment = None

        return forget

    def review(self) -> None:
        """Drop what is old or unused, or everything if memory is short. A pool calls this about once a second."""
        if not (self._trees or self._segment):
            return
        if (room := system.memory.room()) and room[0] < _LEAST_ROOM * room[1]:
            return self.clear()
        oldest = time.perf_counter() - _SECONDS
        for key, each in list(self._trees.items()):
            if each.used < oldest or sys.getrefcount(each.tree.objects[0]) <= _HOLDERS:
                self._trees.pop(key, None)
        if (cached := self._segment) and (cached[2] < oldest or not (cached[1] or self._trees)):
            self._segment = None

    def clear(self) -> None:
        self._trees, self._segment = {}, None


data_cache = DataCache()
system.processes.on_fork(lambda: DataCache.__init__(data_cache))
