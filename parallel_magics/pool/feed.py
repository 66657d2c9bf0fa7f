"""Reads a job's input, a batch at a time, and packs it."""

import itertools
import operator
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.errors import CannotSend, ParallelError
from parallel_magics.pool import sources
from parallel_magics.transfer.changes import Watch
from parallel_magics.transfer.kinds import ATOMS, all_flat
from parallel_magics.transfer.pickling import Packed, Parcel, pack_flat
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import SEVERAL_ITEMS

BATCH_BYTES = 16 << 20
READ_SECONDS = 0.02  # the items of a slow input are not kept waiting for the rest of their batch
_HEAVY = 16 << 10  # what successive batches both hold is shared, once it is this large
_BLOCKS = 1024  # seeding takes as long as a hundred tiny items, so a long input has only so many blocks


@dataclass(eq=False)
class Batch:
    """Successive items, packed. Chunks are ranges of it."""

    start: int
    block: int
    items: Any = field(default_factory=list)
    parcels: list[Parcel] = field(default_factory=list)
    segment: Segment = field(default_factory=Segment)
    objects: list[Any] = field(default_factory=list)  # the originals that workers may refer to
    size: int = 0
    settled: int = 0  # how many of its items the job is done with
    watch: Watch | None = None  # over an iterator's items, as they were when taken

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
        self._range = iterable if type(iterable) is range else None
        self.total = sources.length_of(iterable, self._iterator)
        self.stored = sources.is_stored(self._iterator)
        self.taken = 0
        self.ended = False
        self.slow = False
        self.error: BaseException | None = None
        self.unsent: list[Any] = []  # the item that could not be sent
        self.single = False  # every item is a block of its own
        self.watches = False  # keep a watch over an iterator's items
        self._ahead: list[Any] = []
        self._streams_atoms = True
        self._previous: dict[int, Any] | None = None

    def peek(self) -> list[Any]:
        """The next item in a list, or an empty list."""
        if not self._ahead:
            self._ahead = self._read(1)
        return self._ahead[:1]

    def is_ready(self) -> bool:
        """False while the next item has to wait for an earlier one."""
        return True

    def block(self) -> int:
        """It depends on the input alone, never on timing or workers, so that random numbers are repeatable."""
        if self.single:
            return 1
        if self.total is not None:
            return min(max(1, self.total // _BLOCKS), _BLOCKS)
        return min(self._octave() // 512 or 1, 256) if self.stored or self._streams_atoms else 1

    def _octave(self) -> int:
        return 1 << max(0, self.taken.bit_length() - 1)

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
        block = min(self.block(), count) if exact else self.block()
        if not exact:
            count = max(block, count - count % block)
            if self.total is None and self.taken >= 512:  # the next octave has other blocks
                count = min(count, 2 * self._octave() - self.taken)
        batch = Batch(self.taken, block)
        self.fill(batch, count, shared, exact)
        self.taken = batch.stop
        return batch if batch.items else None

    def fill(self, batch: Batch, count: int, shared: SharedData, exact: bool) -> None:
        if self._range is not None:
            batch.items = self._range[batch.start : batch.start + count]
            batch.add(pack_flat(batch.items))
            self.ended = not self._range[batch.stop :]
        elif self.stored:
            items = self._read(count)
            self.ended = not self.peek()
            self.pack_stored(batch, items, shared)
        else:
            self._fill_from_iterator(batch, count, shared, exact)

    def pack_stored(self, batch: Batch, items: list[Any], shared: SharedData) -> None:
        batch.items = items
        if all_flat(items):
            batch.add(pack_flat(items))
            return
        try:
            packed = shared.pack_items(items, {"items": items})
            if self._previous is None and packed.originals and not self.ended:
                self._previous = self._try_first(self._ahead[:1], shared)
            common = [obj for obj in packed.originals.values() if id(obj) in (self._previous or ())]
            if sum(map(_size, common)) >= _HEAVY:
                shared.add({SEVERAL_ITEMS: common})
                packed = shared.pack_items(items, {"items": items})
        except ParallelError:
            batch.items = []
            for item in items:
                if not self._add_one(batch, item, shared):
                    break
            return
        self._previous = {id(obj): obj for obj in packed.originals.values()}
        batch.add(packed)

    def _try_first(self, items: list[Any], shared: SharedData) -> dict[int, Any]:
        """What the next item holds, so that a large object in every item is shared from the first batch."""
        try:
            return {id(obj): obj for obj in shared.pack_items(items, {}).originals.values()}
        except ParallelError:  # it is reported when its turn comes
            return {}

    def _add_one(self, batch: Batch, item: Any, shared: SharedData) -> bool:
        try:
            batch.add(shared.pack_items([item], {"item": item}))
        except ParallelError as error:
            if isinstance(error, CannotSend):
                error.add_note(f"It is in item {batch.stop}.")
            self.error, self.unsent, self.ended = error, [item], True
            return False
        batch.items.append(item)
        return True

    def _fill_from_iterator(self, batch: Batch, count: int, shared: SharedData, exact: bool) -> None:
        """An item that can change is packed before the next is taken, since a generator may reuse it."""
        started, items, packed = time.perf_counter(), batch.items, 0
        source = itertools.chain(self._read(len(self._ahead)), () if self.error else self._iterator)
        try:
            for item in source:
                if type(item) in ATOMS or all_flat([item]):
                    items.append(item)
                    batch.size += len(item) if type(item) in (str, bytes) else 0
                else:
                    self._streams_atoms, item = False, _detached(item)
                    if packed < len(items):
                        batch.add(pack_flat(items[packed:]))
                    packed = len(items) + 1
                    if not self._add_one(batch, item, shared):
                        break
                    if self.watches:
                        batch.watch = (batch.watch or Watch(skip=shared.known)).add([item])
                if len(items) >= count:
                    break
                if not exact and not len(items) % batch.block:
                    if batch.size >= BATCH_BYTES or time.perf_counter() - started > READ_SECONDS:
                        break
            else:
                self.ended = True
        except Exception as error:
            self.error, self.ended = error, True
        if packed < len(items):
            batch.add(pack_flat(items[packed:]))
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
