"""Numbers that tell apart the workers, pools, runs and rows on one status board."""

import itertools

_EACH = 1_000_000_000  # numbers for one process
_count, _first = itertools.count(), 0


def new_number() -> int:
    return _first + next(_count)


def set_apart(process: int) -> None:
    """A background cell's process shares its kernel's board, and so takes its numbers from a range of its own."""
    global _first
    _first = (process + 1) * _EACH
