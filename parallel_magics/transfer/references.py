"""Numbers that both processes give to an object that has been sent, so that it can go back as the original."""

from collections.abc import Callable, Sequence
from typing import Any

from parallel_magics.transfer.pickling import Known

# Objects are numbered in three separate spaces, by how they were sent: with the job's shared data, with some items, or
# back from the running iteration.
SHARED, ITEMS, RETURNED = range(3)


def number(objects: Sequence[object], space: int, first: int = 0) -> Known:
    """Return references, by id, to `objects`, which start at position `first` of their space. No reference is 0."""
    return {id(obj): 3 * position + space for position, obj in enumerate(objects, first + 1)}


def resolver(*spaces: Sequence[Any]) -> Callable[[int], Any]:
    """Return a function that finds the object for a reference, given the list of objects for each space."""
    return lambda reference: spaces[reference % 3][reference // 3 - 1]
