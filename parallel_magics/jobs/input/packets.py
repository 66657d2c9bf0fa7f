"""Packets: consecutive items of a job, with their pickled form."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.pool.accounts import Cargo
from parallel_magics.transfer import references
from parallel_magics.transfer.pickling import OF_ITEMS, Packed, Parcel, pack_record, unpack
from parallel_magics.transfer.scope import Scope
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking.changes import Watch


@dataclass(eq=False, kw_only=True)
class Packet:
    """Holds successive items from when they are taken until they are consumed. Chunks are ranges of it."""

    start: int
    block: int  # how many consecutive items share one seeding of the random generators
    shared: SharedData
    begun_after: int = 0  # the items before this had been consumed when it was taken
    items: Any = field(default_factory=list)
    sent: Any = None  # what the workers get of each item
    parcels: list[Parcel] = field(default_factory=list)
    segment: Segment = field(default_factory=Segment)
    objects: list[Any] = field(default_factory=list)  # the originals that workers may refer to
    size: int = 0  # in bytes, when packed
    seconds: float = 0.0  # the time spent on packing
    settled: int = 0  # how many of its items have been consumed
    # For each item that was packed by itself, by position: its parcel, and the index of its first entry in `objects`.
    alone: dict[int, tuple[Parcel, int]] = field(default_factory=dict)
    watches: dict[int, Watch] = field(default_factory=dict)  # the state of an iterator's items when taken, by position

    @property
    def stop(self) -> int:
        return self.start + len(self.items)

    def item(self, index: int) -> Any:
        """Return the item with this index in the whole job, not in the packet."""
        return self.items[index - self.start]

    def add(self, packed: Packed) -> None:
        """Append pickled items as a parcel, and keep their original objects for results to refer to."""
        self.parcels.append(packed.seal(self.segment))
        self.objects += packed.originals.values()
        self.size += packed.size

    def add_tree(self, packed: Packed, objects: list[Any]) -> None:
        """Add items of plain data that were pickled in bulk.

        `packed` holds the list of items, followed by the mutable `objects` inside them.
        """
        self.add(packed)
        self.parcels[-1] = self.parcels[-1]._replace(tree=OF_ITEMS)
        self.objects += objects

    def _pack(self, position: int) -> Packed:
        """Pickle the one item at this position, by a quicker way if it is a plain record."""
        item = self.sent[position]
        quick = None if id(item) in self.shared.known else pack_record(item)
        return quick or self.shared.pack_items([item], {"item": item})

    def add_alone(self, position: int) -> None:
        """Pack the item at this position in a parcel of its own."""
        first, started = len(self.objects), time.perf_counter()
        self.add(self._pack(position))
        self.seconds += time.perf_counter() - started
        self.alone[position] = self.parcels[-1], first

    def cargo(self) -> Cargo:
        """Return the packed data that sends the whole packet to a worker."""
        return Cargo(parcels=self.parcels, segment=self.segment, first_object=0, length=len(self.items))

    def cargo_of(self, index: int) -> Cargo:
        """Return the packed data that sends one item by itself, for example for a retry."""
        if found := self.alone.get(index - self.start):
            return Cargo(parcels=[found[0]], segment=self.segment, first_object=found[1], length=1)
        packed, segment, first = self._pack(index - self.start), Segment(), len(self.objects)
        self.objects += packed.originals.values()
        return Cargo(parcels=[packed.seal(segment)], segment=segment, first_object=first, length=1)

    def open(self, parcel: Parcel, memory: memoryview | None) -> tuple[Any, list[Any]]:
        """Unpickle a parcel, resolving its references to the shared data and to this packet's objects."""
        resolve = references.resolver(self.shared.objects, self.objects)
        return unpack(parcel, memory, Scope(self.shared.namespace, reuse_classes=True), resolve)

    def differs(self, position: int) -> bool:
        """Return whether an iterator's item no longer pickles as it did when it was taken.

        That shows that the iterator has overwritten the item, as one does that reuses a buffer.
        """
        if position not in self.alone:
            return False
        then = self.alone[position][0].loose(self.segment.map())
        try:
            now = self._pack(position)
        except ParallelError:
            return True
        return then.data != now.data or list(map(bytes, then.buffers)) != [
            buffer.raw().tobytes() for buffer in now.buffers
        ]

    def restore(self, positions: Iterable[int]) -> None:
        """Put the copies that were sent in place of these items, which their iterator has since overwritten."""
        for position in positions:
            parcel, first = self.alone[position]
            (self.items[position],), copies = self.open(parcel, self.segment.map())
            self.objects[first : first + len(copies)] = copies
