"""Shared memory for batches. A slab is used again once no view of it lives, in the worker or in the kernel."""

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
_MOST_UNSENT = 200  # each holds a descriptor, and Linux passes 253 in one message
_MOST_MAPPED = 1000  # of one worker's; a kernel that keeps more batches gets copies


class SlabPosition(NamedTuple):
    """Where a buffer lies in a worker's slabs."""

    slab: int
    offset: int
    size: int


class SlabChanges(NamedTuple):
    """What the kernel has yet to learn of a worker's slabs. A descriptor comes with each new one."""

    new: list[int]
    dropped: list[int]


def _lease(memory: memoryview, on_release: Callable[[Any], None], token: object) -> Any:
    """An object over the same memory, which every view keeps alive."""
    lease = (ctypes.c_ubyte * len(memory)).from_buffer(memory)
    weakref.finalize(lease, on_release, token).atexit = False
    return lease


class _Slab:
    """One piece of shared memory that batches are written to."""

    def __init__(self, number: int, size: int) -> None:
        unit = max(system.machine.PAGE, 1 << max(0, size.bit_length() - 3))  # batches of a like size fit it too
        self.number, self.size, self.users = number, -(-size // unit) * unit, 0
        self.file: Segment | None = Segment(fd := system.files.nameless())  # until the kernel has it
        os.ftruncate(fd, self.size)
        self.memory = system.files.map_shared(fd, self.size)
        self.address = ctypes.addressof(ctypes.c_ubyte.from_buffer(self.memory))


class WorkerSlabs:
    """A worker's slabs."""

    def __init__(self) -> None:
        self._slabs: dict[int, _Slab] = {}
        self._free: list[_Slab] = []
        self._held: dict[int, _Slab] = {}  # those that this process has a view of
        self._released: deque[_Slab] = deque()  # the collector may add to it at any moment
        self._numbers = itertools.count()
        self._dropped: list[int] = []

    def _take(self, size: int) -> _Slab:
        self.give_back(())
        if fitting := [slab for slab in self._free if size <= slab.size <= 4 * size]:
            self._free.remove(slab := min(reversed(fitting), key=lambda slab: slab.size))  # the latest is in cache
            return slab
        slab = _Slab(next(self._numbers), size)
        self._slabs[slab.number] = slab
        return slab

    def allocate(self, size: int) -> Any:
        """Memory to build a batch in, so that it need not be copied. None if too much is held already."""
        if len(self._held) - len(self._released) >= _MOST_UNSENT:
            return None
        slab = self._take(size)
        slab.users, self._held[slab.number] = 1, slab
        return _lease(slab.memory, self._released.append, slab)

    def lend(self, buffers: Sequence[bytes | PickleBuffer]) -> tuple[list[SlabPosition], list[int], list[Segment]]:
        """Where each buffer lies for the kernel, and the slabs that are new to it, with their descriptors."""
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
        if view.readonly or not self._held:
            return None
        address = ctypes.addressof(ctypes.c_ubyte.from_buffer(view))
        slab = next((slab for slab in self._held.values() if 0 <= address - slab.address < slab.size), None)
        return SlabPosition(slab=slab.number, offset=address - slab.address, size=len(view)) if slab else None

    def give_back(self, numbers: Iterable[int]) -> None:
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
        dropped, self._dropped = self._dropped, []
        return dropped


class Mirror:
    """The kernel's maps of one worker's slabs."""

    def __init__(self) -> None:
        self._maps: dict[int, memoryview] = {}
        self._freed: deque[int] = deque()

    def follow(self, changes: SlabChanges, files: list[Segment]) -> None:
        for number, file in zip(changes.new, files, strict=True):
            assert file.fd is not None
            self._maps[number] = system.files.map_shared(file.fd, os.fstat(file.fd).st_size)
        for number in changes.dropped:
            self._maps.pop(number, None)

    def borrow(self, places: list[SlabPosition]) -> list[memoryview]:
        numbers = {place.slab for place in places}
        leases = {n: memoryview(_lease(self._maps[n], self._freed.append, n)).cast("B") for n in numbers}
        views = [leases[number][offset : offset + size] for number, offset, size in places]
        return views if len(self._maps) < _MOST_MAPPED else [memoryview(bytearray(view)) for view in views]

    def take_freed(self) -> list[int]:
        return [self._freed.popleft() for _ in range(len(self._freed))]
