"""Slabs: blocks of shared memory for batches, reused once neither the worker nor the kernel holds a view of them."""

import ctypes
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pickle import PickleBuffer
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.transfer.segment import Segment

_ALIGNMENT = 64
_MOST_SPARE = 16  # free slabs in a worker
_MOST_UNSENT = 200  # each holds a descriptor, and Linux passes at most 253 in one message
_MOST_MAPPED = 1000  # slabs per worker; a kernel that keeps more batches than this gets copies


class SlabPosition(NamedTuple):
    """Where a buffer lies in a worker's slabs."""

    slab: int
    offset: int
    size: int


class SlabChanges(NamedTuple):
    """The slabs that a worker has added or dropped since its last message. A descriptor comes with each new one."""

    new: list[int]
    dropped: list[int]


def _lease(memory: memoryview, on_release: Callable[[Any], None], token: object) -> Any:
    """Return a buffer over `memory` that calls `on_release(token)` once it and all views of it are gone."""
    lease = (ctypes.c_ubyte * len(memory)).from_buffer(memory)
    weakref.finalize(lease, on_release, token).atexit = False
    return lease


class _Slab:
    """One piece of shared memory that batches are written to."""

    def __init__(self, number: int, size: int) -> None:
        unit = max(system.machine.PAGE, 1 << max(0, size.bit_length() - 3))  # round up, so that similar batches fit too
        self.number, self.size, self.users = number, -(-size // unit) * unit, 0
        self.file: Segment | None = Segment(fd := system.files.nameless())  # None once sent to the kernel
        os.ftruncate(fd, self.size)
        self.memory = system.files.map_shared(fd, self.size)
        self.address = ctypes.addressof(ctypes.c_ubyte.from_buffer(self.memory))


class WorkerSlabs:
    """Allocates a worker's slabs, lends them to the kernel, and reuses those that come back."""

    def __init__(self) -> None:
        self._slabs: dict[int, _Slab] = {}
        self._free: list[_Slab] = []
        self._held: dict[int, _Slab] = {}  # those that this process has a view of
        self._released: deque[_Slab] = deque()  # the garbage collector may append at any moment
        self._numbers = itertools.count()
        self._dropped: list[int] = []

    def _take(self, size: int) -> _Slab:
        """Return the smallest free slab that fits without much waste, or else a new one."""
        self.give_back(())
        if fitting := [slab for slab in self._free if size <= slab.size <= 4 * size]:
            # Among equal sizes, the most recently freed slab is likeliest to be in the CPU cache.
            self._free.remove(slab := min(reversed(fitting), key=lambda slab: slab.size))
            return slab
        slab = _Slab(next(self._numbers), size)
        self._slabs[slab.number] = slab
        return slab

    def allocate(self, size: int) -> Any:
        """Return shared memory in which to build a batch without a copy, or None if too many slabs are held."""
        if len(self._held) - len(self._released) >= _MOST_UNSENT:
            return None
        slab = self._take(size)
        slab.users, self._held[slab.number] = 1, slab
        return _lease(slab.memory, self._released.append, slab)

    def lend(self, buffers: Sequence[bytes | PickleBuffer]) -> tuple[list[SlabPosition], list[int], list[Segment]]:
        """Lend buffers to the kernel, copying those that are not yet in a slab.

        Return their positions, and the numbers and descriptors of the slabs that the kernel has not seen before.
        """
        views = [PickleBuffer(buffer).raw() for buffer in buffers]
        found = [self._locate(view) for view in views]
        sizes = [0 if place else len(view) + -len(view) % _ALIGNMENT for view, place in zip(views, found, strict=True)]
        spare = self._take(sum(sizes)) if any(sizes) else None
        places = []
        for view, place, offset in zip(views, found, itertools.accumulate(sizes, initial=0), strict=False):
            if place is None and spare:
                spare.memory[offset : offset + len(view)] = view
                place = SlabPosition(slab=spare.number, offset=offset, size=len(view))
            places += [place] if place else []
        new, files = [], []
        for number in {place.slab for place in places}:
            slab = self._slabs[number]
            slab.users += 1
            if slab.file:
                new.append(number)
                files.append(slab.file)
                slab.file = None
        return places, new, files

    def _locate(self, view: memoryview) -> SlabPosition | None:
        """Return the buffer's position if it already lies in a slab from `allocate`."""
        if view.readonly or not self._held:
            return None
        address = ctypes.addressof(ctypes.c_ubyte.from_buffer(view))
        slab = next((slab for slab in self._held.values() if 0 <= address - slab.address < slab.size), None)
        return SlabPosition(slab=slab.number, offset=address - slab.address, size=len(view)) if slab else None

    def give_back(self, numbers: Iterable[int]) -> None:
        """Take back the slabs with these numbers from the kernel, and any that this process has finished with.

        Free slabs beyond the limit are dropped.
        """
        slabs = [self._slabs[number] for number in numbers]
        while self._released:
            slabs.append(self._held.pop(self._released.popleft().number))
        for slab in slabs:
            slab.users -= 1
            if not slab.users:
                self._free.append(slab)
        while len(self._free) > _MOST_SPARE:
            self._dropped.append(self._slabs.pop(self._free.pop(0).number).number)

    def take_dropped(self) -> list[int]:
        """Return the numbers of the slabs dropped since the last call, so that the kernel can unmap them."""
        dropped, self._dropped = self._dropped, []
        return dropped


class Mirror:
    """The kernel's memory maps of one worker's slabs."""

    def __init__(self) -> None:
        self._maps: dict[int, memoryview] = {}
        self._freed: deque[int] = deque()

    def follow(self, changes: SlabChanges, files: list[Segment]) -> None:
        """Map the worker's new slabs, and forget those that it has dropped."""
        for number, file in zip(changes.new, files, strict=True):
            assert file.fd is not None
            self._maps[number] = system.files.map_shared(file.fd, os.fstat(file.fd).st_size)
        for number in changes.dropped:
            self._maps.pop(number, None)

    def borrow(self, places: list[SlabPosition]) -> list[memoryview]:
        """Return views of the buffers at these positions. A slab counts as freed once all its views are gone."""
        numbers = {place.slab for place in places}
        leases = {n: memoryview(_lease(self._maps[n], self._freed.append, n)).cast("B") for n in numbers}
        views = [leases[number][offset : offset + size] for number, offset, size in places]
        return views if len(self._maps) < _MOST_MAPPED else [memoryview(bytearray(view)) for view in views]

    def take_freed(self) -> list[int]:
        """Return the numbers of the slabs freed since the last call, so that the worker can reuse them."""
        return [self._freed.popleft() for _ in range(len(self._freed))]
