"""Reads a job's input, a batch at a time, and packs it."""

import itertools
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.errors import CannotSend, ParallelError
from parallel_magics.pool import sources
from parallel_magics.transfer.changes import Watch
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.pickling import Packed, Parcel, pack_flat, pack_record
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import SEVERAL_ITEMS

BATCH_BYTES = 16 << 20
READ_SECONDS = 0.02  # the items of a slow input are not kept waiting for the rest of their batch
_HEAVY = 16 << 10  # what successive batches both hold is shared, once it is this large
_BLOCKS = 1024  # seeding takes as long as a hundred tiny items, so a long input has only so many blocks
_LARGEST_BLOCK = 256


@dataclass(eq=False)
class Batch:
    """Successive items, packed. Chunks are ranges of it."""

    start: int
    block: int
    items: Any = field(default_factory=list)
    sent: Any = None  # what the workers get of each item
    parcels: list[Parcel] = field(default_factory=list)
    segment: Segment = field(default_factory=Segment)
    objects: list[Any] = field(default_factory=list)  # the originals that workers may refer to
    size: int = 0
    settled: int = 0  # how many of its items the job is done with
    watches: dict[int, Watch] = field(default_factory=dict)  # over an iterator's items, as they were when taken

    @property
    def stop(self) -> int:
        return self.start + len(self.items)

    def add(self, packed: Packed) -> None:
        self.parcels.append(packed.seal(self.segment))
        self.objects += packed.originals.values()
        self.size += packed.size


class Feed:
    """`error` holds what stopped the input early, to be raised once the items before it are done."""

    def __init__(self, iterable: Iterable[Any], iterator: Iterator[Any] | None = None) -> None:
        self._iterator = iter(iterable) if iterator is None else iterator
        self._sequence: Any = iterable if type(iterable) in (list, range) else None  # slicing these is quicker
        self.total = sources.length_of(iterable, self._iterator)
        self.stored = sources.is_stored(self._iterator)
        self.taken = 0
        self.ended = False
        self.slow = False
        self.error: BaseException | None = None
        self.unsent: list[Any] = []  # the item that could not be sent
        self.single = False  # every item is a block of its own
        self.watches = False  # keep a watch over an iterator's items
        # What to send for an item, in a list; or an empty list while the item has to wait.
        self.outgoing: Callable[[int, Any], list[Any]] | None = None
        self._ahead: list[Any] = []
        self._streams_atoms = True
        self._previous: dict[int, Any] | None = None

    def peek(self) -> list[Any]:
        """The next item in a list, or an empty list."""
        if not self._ahead:
            self._ahead = [_detached(item) for item in self._read(1)]
        return self._ahead[:1]

    def _blocks(self) -> tuple[int, int]:
        """The size of the next blocks, and the item at which that size ends.

        Both follow from the input alone, never from timing or workers, so that random numbers are repeatable.
        """
        if self.single or (self.total is None and not (self.stored or self._streams_atoms)):
            return 1, sys.maxsize
        if self.total is None:
            octave = 1 << max(9, self.taken.bit_length() - 1)
            return min(octave // 512, _LARGEST_BLOCK), 2 * octave
        fine = min(max(1, self.total // _BLOCKS), _LARGEST_BLOCK // 4)
        coarse_until = 3 * self.total // (16 * fine) * 4 * fine  # only the last quarter decides the balance
        return (4 * fine, coarse_until) if fine >= 8 and self.taken < coarse_until else (fine, sys.maxsize)

    def _read(self, count: int) -> list[Any]:
        items, self._ahead = self._ahead[:count], self._ahead[count:]
        if len(items) < count and not self.error:
            try:
                items += itertools.islice(self._iterator, count - len(items))  # keeps those before an error
            except Exception as error:
                self.error = error
        return items

    def take(self, count: int, shared: SharedData, exact: bool) -> Batch | None:
        """Up to about `count` items, in whole blocks; with `exact`, that many."""
        block, until = self._blocks()
        if exact:
            block = min(block, count)
        else:
            count = min(max(block, count - count % block), until - self.taken)
        batch = Batch(self.taken, block)
        self._fill(batch, count, shared, exact)
        self.taken = batch.stop
        return batch if batch.items else None

    def _fill(self, batch: Batch, count: int, shared: SharedData, exact: bool) -> None:
        if self.outgoing or not self.stored:
            self._fill_one_by_one(batch, count, shared, exact)
        elif self._sequence is not None:
            batch.items = batch.sent = self._sequence[batch.start : batch.start + count]
            self._ahead = list(self._sequence[batch.stop : batch.stop + 1])
            self.ended = not self._ahead
            self._pack_together(batch, shared)
        else:
            batch.items = batch.sent = self._read(count)
            self.ended = not self.peek()
            self._pack_together(batch, shared)

    def _pack_together(self, batch: Batch, shared: SharedData) -> None:
        items = batch.sent
        if type(items) is range or all_flat(items):
            batch.add(pack_flat(items))
            return
        try:
            packed = shared.pack_items(items, {"items": items})
            if self._previous is None and packed.originals:
                self._previous = self._try_next(shared)
            common = [obj for obj in packed.originals.values() if id(obj) in (self._previous or ())]
            if sum(map(_size, common)) >= _HEAVY and not self.outgoing:
                shared.add({SEVERAL_ITEMS: common})
                packed = shared.pack_items(items, {"items": items})
        except ParallelError:
            all(self._pack_alone(batch, position, shared) for position in range(len(items)))
            return
        self._previous = {id(obj): obj for obj in packed.originals.values()}
        batch.add(packed)

    def _try_next(self, shared: SharedData) -> dict[int, Any]:
        """What the next item holds, so that a large object in every item is shared from the first batch."""
        try:
            return {id(obj): obj for obj in shared.pack_items(self._ahead[:1], {}).originals.values()}
        except ParallelError:  # it is reported when its turn comes
            return {}

    def _pack_alone(self, batch: Batch, position: int, shared: SharedData) -> bool:
        """If the item cannot be sent, the input ends before it."""
        item = batch.sent[position]
        try:
            quick = None if id(item) in shared.known else pack_record(item)
            batch.add(quick or shared.pack_items([item], {"item": item}))
        except ParallelError as error:
            if isinstance(error, CannotSend):
                error.add_note(f"It is in item {batch.start + position}.")
            self.error, self.unsent, self.ended = error, [batch.items[position]], True
            del batch.items[position:], batch.sent[position:]
            return False
        return True

    def _fill_one_by_one(self, batch: Batch, count: int, shared: SharedData, exact: bool) -> None:
        """An iterator's item is packed before the next is taken, since a generator may reuse its buffer."""
        started, items, outgoing, packed = time.perf_counter(), batch.items, self.outgoing, 0
        sent = batch.sent = [] if outgoing else items
        try:
            for item in itertools.chain(self._read(len(self._ahead)), () if self.error else self._iterator):
                flat = type(item) in (int, str) or all_flat([item])
                item = item if flat else _detached(item)
                if outgoing:
                    if not (prepared := outgoing(batch.stop, item)):
                        self._ahead = [item]
                        break
                    sent += prepared
                    flat = flat and all_flat(prepared)
                items.append(item)
                if flat or self.stored:
                    batch.size += len(item) if type(item) in (str, bytes) else 0
                else:
                    self._streams_atoms = False
                    if packed < len(sent) - 1:
                        batch.add(pack_flat(sent[packed:-1]))
                    packed = len(sent)
                    if not self._pack_alone(batch, packed - 1, shared):
                        break
                    if self.watches:
                        batch.watches[packed - 1] = Watch(skip=shared.known).add(sent[-1:])
                if len(items) >= count:
                    break
                full = not exact and (batch.size >= BATCH_BYTES or time.perf_counter() - started > READ_SECONDS)
                if full and not len(items) % batch.block:
                    break
            else:
                self.ended = True
        except Exception as error:
            self.error, self.ended = error, True
        if self.stored:
            self._pack_together(batch, shared)
        elif packed < len(sent):
            batch.add(pack_flat(sent[packed:]))
        self.slow = time.perf_counter() - started > READ_SECONDS * max(1, len(items))


def _size(obj: object) -> int:
    nbytes = getattr(type(obj), "nbytes", None) and getattr(obj, "nbytes", 0)
    return max(sys.getsizeof(obj), nbytes if isinstance(nbytes, int) else 0)


class _Group:
    """Stands for a group of `itertools.groupby`, which empties when the next group is taken."""

    def __init__(self, members: Iterable[Any]) -> None:
        self.members, self.position = list(members), 0

    def __iter__(self) -> "_Group":
        return self

    def __next__(self) -> Any:
        if self.position == len(self.members):
            raise StopIteration
        self.position += 1
        return self.members[self.position - 1]


_GROUPER = type(next(itertools.groupby([0]))[1])


def _detached(item: Any) -> Any:
    if type(item) is tuple:
        parts = tuple(map(_detached, item))
        return item if all(map(operator.is_, parts, item)) else parts
    return _Group(item) if type(item) is _GROUPER else item
