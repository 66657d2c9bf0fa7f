"""Detects a loop's writes to dataframe rows or columns that were already read for later items.

pandas iterates over a column in place, so a write to a later row changes an item that we may have taken already.
"""

from collections.abc import Iterable
from types import BuiltinMethodType, GeneratorType
from typing import Any

from parallel_magics.jobs.run import Setback
from parallel_magics.loops.analysis.facts import is_dataframe
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.transfer.adapters import numpy_, pandas_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.tracking.changes import same_content


def _arrays_read(objects: Iterable[Any]) -> list[Any]:
    """Return the arrays that an iterator reads row by row, given the objects that it refers to."""
    kinds, found = loaded("numpy", "ndarray") + loaded("pandas.api.extensions", "ExtensionArray"), []
    for obj in objects:
        if isinstance(obj, GeneratorType) and obj.__name__ == "iterrows" and obj.gi_frame:
            dataframe = obj.gi_frame.f_locals.get("self")
            blocks = pandas_.blocks(dataframe) if is_dataframe(dataframe) else []
            found += [blocks[0].T] if len(blocks) == 1 else []  # with several blocks, `iterrows` reads a copy
        elif isinstance(array := obj.__self__ if isinstance(obj, BuiltinMethodType) else obj, kinds) and array.ndim:
            found.append(array)
    return found


def _may_hold(dataframe: Any, array: Any) -> bool:
    """Return whether the array may be part of the dataframe's data.

    Only such arrays are copied, since another, such as a memory-mapped file, may be too large. pandas' extension arrays
    hide their memory, so they are judged by size.
    """
    plain = loaded("numpy", "ndarray")
    return any(
        numpy_.overlap(array, block)
        if isinstance(array, plain) and isinstance(block, plain)
        else array.size <= block.size
        for block in pandas_.blocks(dataframe)
    )


class ColumnGuard:
    """Finds a write to a row that the loop has yet to read, or to a column of which workers have a copy.

    Which rows a write reaches depends on the index, so only running can tell.
    """

    def __init__(self, reach: Reach, plan: Plan) -> None:
        dataframes = plan.dataframes
        self._copies = [each for each in plan.columns if each.may_grow or each.may_be_written]
        self.arrays: list[tuple[str, Any, Any]] = []
        for array in _arrays_read(reach.objects.values()) if dataframes else ():
            if names := sorted({f"`{name}`" for name, dataframe in dataframes if _may_hold(dataframe, array)}):
                self.arrays.append((" or ".join(names), array, array.copy()))

    def __bool__(self) -> bool:
        return bool(self.arrays or self._copies)

    def check(self, index: int) -> Setback | None:
        """Return the reason why iteration `index` must not be applied, or None if it may be."""
        for name in (each.variable for each in self._copies if each.is_stale()):
            return Setback(f"it changes a column of `{name}` that it also reads, or adds a row", variable=name)
        for names, array, before in self.arrays:
            if index < len(array) and (now := array[index]) is not (then := before[index]) and not _same(now, then):
                return Setback(f"it changes {names} in rows that it has yet to read", "Loop over a copy.")
        return None


def _same(first: Any, second: Any) -> bool:
    """Return whether a row or value still equals its copy from before the loop, so that no write has reached it."""
    if isinstance(first, loaded("numpy", "ndarray")):  # a row, whose memory layout differs from its copy's
        first, second = first.tolist(), second.tolist()
    return same_content(first, second)
