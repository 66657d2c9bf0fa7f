"""Divides an input into blocks: consecutive items that share one seeding of the random generators.

The bounds depend only on the input, never on timing or workers, so that random numbers are repeatable.
"""

import sys
from typing import NamedTuple

_BLOCKS = 1024  # seeding takes as long as a hundred tiny items, so a long input has a limited number of blocks
_LARGEST = 256
_HEAD = 64  # a stream's first items are blocks of their own, since their results may turn out to be large


class Blocks(NamedTuple):
    """The size of the blocks from some item on, and the item at which that size ends."""

    size: int
    until: int = sys.maxsize


def blocks_at(index: int, total: int | None, bounded: bool) -> Blocks:
    """Return the block size at item `index` of an input of `total` items, or of unknown length if that is None.

    `bounded` means that the job limits how far it reads ahead. A long input then starts with blocks of one item.
    """
    if total is None:
        octave = 1 << max(9, index.bit_length() - 1)
        return Blocks(size=min(octave // 512, _LARGEST), until=2 * octave)
    fine = min(max(1, total // _BLOCKS), _LARGEST // 4)
    if fine > 4 and bounded and index < _HEAD:
        return Blocks(size=1, until=_HEAD)
    coarse_until = 3 * total // (16 * fine) * 4 * fine  # only the last quarter needs small blocks for balance
    return Blocks(size=4 * fine, until=coarse_until) if fine >= 8 and index < coarse_until else Blocks(size=fine)
