"""Uses the trackers to read an object's state, and to tell whether its identity matters when it is sent."""

from typing import Any

from parallel_magics.transfer.handlers import tracker_for
from parallel_magics.transfer.kinds import by_type
from parallel_magics.transfer.origin import comes_by_value, is_importable
from parallel_magics.transfer.reducers.sets import FrozenSetInOrder
from parallel_magics.transfer.tracking.trackers import (
    ClassTracker,
    DataFrameTracker,
    FunctionTracker,
    MethodTracker,
    Reader,
)

objects_in = DataFrameTracker(tracker_for).mutable_cells


@by_type
def reader_for(cls: type) -> Reader | None:
    """Return the function that reads the state of this type's objects, or None if the type is not tracked."""
    return tracker.read if (tracker := tracker_for(cls)) else None


def has_identity(obj: Any) -> bool:
    """Return whether a copy of this object, when it is sent back, should resolve to the original."""
    if (tracker := tracker_for(type(obj))) is None:
        return False
    if (kind := type(tracker)) is FunctionTracker:
        return not is_importable(obj)
    if kind is ClassTracker:
        return comes_by_value(obj)
    return kind is not MethodTracker and type(obj) not in (tuple, frozenset, FrozenSetInOrder)
