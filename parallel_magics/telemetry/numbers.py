"""Unique ids for the workers, pools, runs and rows on one board."""

import itertools

_EACH = 1_000_000_000  # how many ids each process has to itself
_count, _first = itertools.count(), 0


def new_number() -> int:
    return _first + next(_count)


def set_apart(process: int) -> None:
    """Give this process its own range of ids, as a background cell needs because it shares the kernel's board."""
    global _first
    _first = (process + 1) * _EACH
