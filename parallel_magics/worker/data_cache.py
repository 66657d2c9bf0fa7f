"""A worker's cached copies of large plain data (`Tree` objects), kept from one job to the next."""

from collections.abc import Container
from typing import NamedTuple

from parallel_magics.transfer.tracking.trees import Tree

_trees: dict[int, Tree] = {}  # by the kernel's number. A job removes those it uses, so no two jobs share one.


def take(number: int) -> Tree | None:
    """Remove a cached copy and return it. Return None if there is none, or if an item has changed it."""
    tree = _trees.pop(number, None)
    return tree if tree and tree.is_unchanged() else None


def put_back(trees: dict[int, Tree]) -> None:
    """Cache a finished job's copies for the next job."""
    _trees.update(trees)


def keep_only(numbers: Container[int]) -> None:
    """Drop every cached copy except those with these numbers."""
    for number in [each for each in _trees if each not in numbers]:
        del _trees[number]


class KeepOnly(NamedTuple):
    """A command to drop every cached copy except these, because the kernel has dropped the others."""

    numbers: frozenset[int]

    def run(self, *_: object) -> None:
        """Drop the copies, in the worker that receives this command."""
        keep_only(self.numbers)
