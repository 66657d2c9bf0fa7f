"""Cheap checksums of memory, for comparing with later ones in the same process."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

from parallel_magics import system
from parallel_magics.transfer.segment import LARGE


def checksum(address: int, size: int, content: Callable[[], Any]) -> int:
    """Return a checksum of `content()`, or -1 for a large buffer that is known not to have been written to.

    Large buffers arrive mapped copy-on-write, so the operating system can tell that without their being read.
    """
    if size >= LARGE and system.machine.is_untouched(address, size):
        return -1
    return zlib.crc32(content())


def digest(parts: Iterable[bytes]) -> int:
    """Return one checksum for many small buffers, to tell later whether any of them has changed."""
    return hash(tuple(map(zlib.crc32, parts)))
