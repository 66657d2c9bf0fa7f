"""Finds out which arrays and tensors are views of the same memory."""

import bisect
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from parallel_magics.transfer.adapters import numpy_, torch_
from parallel_magics.transfer.handlers import tracker_for
from parallel_magics.transfer.tracking.trackers import ArrayTracker, RecordTracker, TensorTracker


def arrays_among(objects: Iterable[object]) -> list[Any]:
    """Return a NumPy view of each array, row with fields and CPU tensor among the objects.

    Their addresses show whether a change to one object would also change another, as with a slice of an array.
    """
    found = []
    for obj in objects:
        kind = type(tracker_for(type(obj)))
        if kind is ArrayTracker:
            found.append(obj)
        elif kind is RecordTracker:
            found.append(obj[...])  # type: ignore[index]
        elif kind is TensorTracker and (view := torch_.as_array(obj)) is not None:
            found.append(view)
    return found


class Extents:
    """Arrays, each with a tag, sorted by address so that those which overlap another are found quickly."""

    def __init__(self, arrays: Iterable[tuple[Any, int]]) -> None:
        self._entries = sorted(((*numpy_.bounds(array), tag, array) for array, tag in arrays), key=itemgetter(0))
        self._widest = max((entry[1] for entry in self._entries), default=0)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def overlapping(self, array: Any, above: int = -1) -> bool:
        """Return whether `array` shares memory with an array whose tag is greater than `above`."""
        low, size = numpy_.bounds(array)
        first = bisect.bisect(self._entries, low - self._widest, key=itemgetter(0))
        last = bisect.bisect(self._entries, low + size - 1, key=itemgetter(0))
        return any(tag > above and numpy_.overlap(array, other) for _, _, tag, other in self._entries[first:last])
