"""Numbers that both sides give to an object which has crossed, so that it can go back as the original."""

from collections.abc import Callable, Sequence
from typing import Any

from parallel_magics.transfer.pickling import Known

# An object crossed with the job's shared data, with some items, or back from the running iteration.
SHARED, ITEMS, RETURNED = range(3)


def number(objects: Sequence[object], space: int, first: int = 0) -> Known:
    """References to `objects`, which stand in their space's list from position `first`. None is 0."""
    return {id(obj): 3 * position + space for position, obj in enumerate(objects, first + 1)}


def resolver(*spaces: Sequence[Any]) -> Callable[[int], Any]:
    return lambda reference: spaces[reference % 3][reference // 3 - 1]
