"""Detects changes in a tree, meaning a large container of plain data.

A tree is read in a few passes of C code, whereas a `Watch` would visit each part in Python.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, compress, cycle, islice, repeat
from operator import is_
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import cpython, numpy_, torch_
from parallel_magics.transfer.kinds import ATOMS, is_value_type, loaded, numpy_nan
from parallel_magics.transfer.origin import is_importable
from parallel_magics.transfer.reducers.sets import SetInOrder, keeps_its_order

ROOTS = frozenset({list, dict, set, tuple})
LEAST = 4096  # the fewest members for which a container is treated as a tree

_MUTABLE = frozenset({list, dict, set})
_BRANCHES = _MUTABLE | {tuple, frozenset}
_DEEPEST = 16
_SLICE = 4096  # objects whose parts are read at once, and so stay in the processor's cache


class TreeSurvey(NamedTuple):
    """The objects that make up a tree, as found by `survey`."""

    objects: list[Any]  # the root, and then every mutable object in it
    is_builtin: bool  # whether plain `pickle` sends the tree correctly


def _of_types(objects: Iterable[Any], types: frozenset[type] | set[type]) -> list[Any]:
    return list(compress(objects, map(types.__contains__, map(type, objects))))


def _leaf_types() -> set[type]:
    """Return the array and tensor classes, which a tree compares by checksum and does not look inside."""
    return {*loaded("numpy", "ndarray"), *loaded("torch", "Tensor")}


def _parts_of(containers: list[Any]) -> list[Any]:
    """Return the members of all the containers, followed by the values of the dicts among them."""
    parts = list(chain.from_iterable(containers))
    parts += chain.from_iterable(map(dict.values, compress(containers, map(is_, map(type, containers), repeat(dict)))))
    return parts


def survey(root: Any) -> TreeSurvey | None:
    """List a tree's objects. Return None unless it holds only values, built-in containers, small arrays and tensors."""
    found, level, leaves, is_builtin = {id(root): root}, [root], _leaf_types(), True
    for _ in range(_DEEPEST):
        parts = _parts_of(level)
        types = set(map(type, parts))
        # In a table of tuples, the identity of the rows does not matter, so go straight to their members.
        if types == {tuple} and len(found) == 1 and level[0] is root:
            types = set(map(type, parts := list(chain.from_iterable(parts))))
        others = types - ATOMS - _BRANCHES
        if not all(cls.__hash__ is not None and is_value_type(cls) and is_importable(cls) for cls in others - leaves):
            return None
        is_builtin = is_builtin and not (others or (float in types and any(map(is_, parts, repeat(numpy_nan())))))
        if not (inner := types & (_BRANCHES | leaves)):
            objects = [root, *_of_types(list(found.values())[1:], _MUTABLE | leaves)]
            all_sets = _of_types(found.values(), {set, frozenset})
            return TreeSurvey(objects=objects, is_builtin=is_builtin and all(map(keeps_its_order, all_sets)))
        parts, before = _of_types(parts, inner), len(found)
        found.update(zip(map(id, parts), parts, strict=True))
        level = list(islice(found.values(), before, None))
        if inner & leaves:
            if _mark(_of_types(level, leaves)) is None:
                return None
            level = _of_types(level, _BRANCHES)
    return None


def _mark(leaves: list[Any]) -> object:
    """Return a checksum of arrays and tensors, or None if one is too large or has state besides its elements."""
    marks = [
        adapter.mark_of_small(some)
        for adapter, types in ((numpy_, loaded("numpy", "ndarray")), (torch_, loaded("torch", "Tensor")))
        if (some := _of_types(leaves, set(types)))
    ]
    return None if None in marks else marks


class Slice:
    """A snapshot of some of a tree's containers."""

    def __init__(self, containers: list[Any]) -> None:
        self.containers, self._lengths, parts = containers, array("I", map(len, containers)), _parts_of(containers)
        first, count = parts[: self._lengths[0]], len(containers)
        is_table = len(first) * count == sum(self._lengths) and all(map(is_, cycle(first), parts[: len(first) * count]))
        self._head = first, count if is_table else 1  # rows that have the same keys share one copy of them
        self._rest = parts[len(first) * self._head[1] :]

    @property
    def _parts(self) -> list[Any]:
        """All the parts that the containers had at the snapshot, in the order of `_parts_of`."""
        return self._head[0] * self._head[1] + self._rest

    def is_unchanged(self) -> bool:
        """Return whether each container still holds the very same objects, in the same order."""
        then = cpython.addresses(self._head[0]) * self._head[1] + cpython.addresses(self._rest)
        return then == cpython.addresses(_parts_of(self.containers)) and self._lengths == array(
            "I", map(len, self.containers)
        )

    def as_they_were(self) -> Iterator[tuple[Any, list[Any]]]:
        """Yield each container with the parts that it had: for a dict, the keys and then the values.

        Once `is_unchanged` has failed, a `Watch` uses this to find which of the containers have changed.
        """
        members, values = iter(self._parts), iter(self._parts[sum(self._lengths) :])
        for container, length in zip(self.containers, self._lengths, strict=True):
            yield container, [*islice(members, length), *islice(values, length * (type(container) is dict))]


class Tree:
    """A snapshot of the objects that `survey` has found, to compare with later."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects, self.leaves = objects, _of_types(objects, _leaf_types())
        containers = _of_types(objects, _BRANCHES | {SetInOrder}) if self.leaves else objects
        rest = (containers[start : start + _SLICE] for start in range(1, len(containers), _SLICE))
        self.slices = list(map(Slice, (containers[:1], *rest)))
        self._mark = _mark(self.leaves)

    def is_unchanged(self) -> bool:
        return all(each.is_unchanged() for each in self.slices) and self._mark == _mark(self.leaves)
