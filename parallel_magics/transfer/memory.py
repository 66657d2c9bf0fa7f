"""Which arrays and tensors are views of the same memory."""

from collections.abc import Iterable
from typing import Any

from parallel_magics.transfer import state
from parallel_magics.transfer.adapters import numpy_, torch_


def arrays_among(objects: Iterable[object]) -> list[Any]:
    """A NumPy view of each array and CPU tensor."""
    found = []
    for obj in objects:
        read = state.reader_for(type(obj))
        if read is state.read_array:
            found.append(obj)
        elif read is state.read_tensor and (view := torch_.as_array(obj)) is not None:
            found.append(view)
    return found


def any_overlap(these: list[Any], those: list[Any]) -> bool:
    return any(numpy_.overlap(this, that) for this in these for that in those)
