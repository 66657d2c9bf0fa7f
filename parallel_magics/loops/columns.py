"""pandas iterates over a column in place, so a write to a later row would change an item that has been taken."""

from collections.abc import Iterable
from types import BuiltinMethodType, GeneratorType
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.facts import is_frame
from parallel_magics.loops.iterable import CURE, Reach
from parallel_magics.transfer.adapters import pandas_
from parallel_magics.transfer.changes import same_content
from parallel_magics.transfer.kinds import loaded


def _arrays_read(objects: Iterable[Any]) -> list[Any]:
    """Those that an iterator with these parts goes through row by row."""
    kinds, found = loaded("numpy", "ndarray") + loaded("pandas.api.extensions", "ExtensionArray"), []
    for obj in objects:
        if isinstance(obj, GeneratorType) and obj.__name__ == "iterrows" and obj.gi_frame:
            frame = obj.gi_frame.f_locals.get("self")
            blocks = pandas_.blocks(frame) if is_frame(frame) else []
            found += [blocks[0].T] if len(blocks) == 1 else []  # of several, it makes a copy
        elif isinstance(array := obj.__self__ if isinstance(obj, BuiltinMethodType) else obj, kinds) and array.ndim:
            found.append(array)
    return found


class ColumnGuard:
    """Which rows a write reaches depends on the index, so only running can tell."""

    def __init__(self, reach: Reach, carried: dict[str, Any], line: int) -> None:
        self._frames, self._line = [name for name, value in carried.items() if is_frame(value)], line
        self.arrays = [
            (array, array.copy()) for array in (_arrays_read(reach.objects.values()) if self._frames else ())
        ]

    def check(self, index: int) -> None:
        """Before this iteration is applied."""
        for array, before in self.arrays:
            if index < len(array) and (now := array[index]) is not (then := before[index]) and not _same(now, then):
                names = " or ".join(f"`{name}`" for name in self._frames)
                raise UnsafeLoop(
                    f"The loop on line {self._line} has changed {names} at position {index}, which it had yet to read. "
                    f"{CURE}"
                )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, loaded("numpy", "ndarray")):  # a row, whose layout is not its copy's
        first, second = first.tolist(), second.tolist()
    return same_content(first, second)
