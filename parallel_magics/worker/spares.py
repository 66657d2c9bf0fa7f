"""The copies of trees that a worker keeps from one job to the next."""

from collections.abc import Container
from typing import NamedTuple

from parallel_magics.transfer.tracking.trees import Tree

_trees: dict[int, Tree] = {}  # by the kernel's number. A job takes its own out, so that no other shares them.


def take(number: int) -> Tree | None:
    """Unless an item has changed it."""
    tree = _trees.pop(number, None)
    return tree if tree and tree.is_unchanged() else None


def put_back(trees: dict[int, Tree]) -> None:
    _trees.update(trees)


def keep_only(numbers: Container[int]) -> None:
    for number in [each for each in _trees if each not in numbers]:
        del _trees[number]


class KeepOnly(NamedTuple):
    """A command: the kernel has let go of the other trees."""

    numbers: frozenset[int]

    def run(self, *_: object) -> None:
        keep_only(self.numbers)
