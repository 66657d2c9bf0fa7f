"""A cheap mark of some memory's content, to compare with a later one in the same process."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

from parallel_magics import system
from parallel_magics.transfer.segment import LARGE


def checksum(address: int, size: int, content: Callable[[], Any]) -> int:
    """Large buffers arrive mapped copy-on-write, so until they are written to, none need be read."""
    if size >= LARGE and system.machine.is_untouched(address, size):
        return -1
    return zlib.crc32(content())


def digest(parts: Iterable[bytes]) -> int:
    """Of many small buffers."""
    return hash(tuple(map(zlib.crc32, parts)))
