"""Reads a job's input, a packet at a time, and packs it."""

import itertools
import operator
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from parallel_magics.errors import CannotSend, ParallelError, UnsafeLoop, headline
from parallel_magics.jobs.input import sources
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.pickling import pack_flat
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.worker.messages import SEVERAL_ITEMS

PACKET_BYTES = 16 << 20
READ_SECONDS = 0.02  # the items of a slow input are not kept waiting for the rest of their packet
_HEAVY = 16 << 10  # what successive packets both hold is shared, once it is this large
_BLOCKS = 1024  # seeding takes as long as a hundred tiny items, so a long input has only so many blocks
_LARGEST_BLOCK = 256
_HEAD = 64  # a stream's first items are blocks of their own, since their results may turn out to be large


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
        self.single = False  # every item is a block of its own
        self.bounded = False
        self.watches = False  # keep a watch over an iterator's items
        # What to send for an item, in a list; or an empty list while the item has to wait.
        self.outgoing: Callable[[int, Any], list[Any]] | None = None
        self._ahead: deque[Any] = deque()  # read, and not yet taken
        self._gaps: deque[range] = deque()  # after a rewind, the items that need not run again
        self._raised: BaseException | None = None  # by the input, after the items ahead
        self._unsendable: ParallelError | None = None  # about the first item ahead
        self._dry = self._abandoned = False
        self.passed = sources.InputErrors()
        self._gives_atoms = True
        self._previous: dict[int, Any] | None = None

    @property
    def error(self) -> BaseException | None:
        return self._unsendable or self._raised

    @property
    def unsent(self) -> list[Any]:
        """The item that could not be sent, if that is the error."""
        return [self._ahead[0]] if self._unsendable else []

    def peek(self) -> list[Any]:
        """The next item in a list, or an empty list."""
        if not self._ahead:
            self._ahead += map(_detached, self._read(1))
        return [self._ahead[0]] if self._ahead else []

    def pass_error(self) -> bool:
        """Let the error take the place of an item, and go on if the input can. False if it is no item's."""
        if isinstance(self._unsendable, UnsafeLoop) or (self._abandoned and not self._unsendable):
            return False
        if self._unsendable:
            self._ahead.popleft()
        elif self._raised:
            self._dry |= not self.passed.add(self._raised, self.taken, self._iterator)
            self._raised = None
        self._unsendable, self.ended = None, False
        self._advance(self.taken + 1)
        return True

    def pause(self) -> None:
        """The job has stopped. What it would have taken stays as it is now, whatever becomes of the list."""
        if self._sequence is not None:
            self._iterator, self._sequence = iter(self._sequence[self.taken :]), None
            self._ahead.clear()

    def let_go(self, why: str) -> None:
        """Nothing more will be read."""
        if not self._dry:
            self._iterator, self._raised, self._abandoned = iter(()), ParallelError(why), True

    def rewind(self, owed: dict[int, Any]) -> list[range]:
        """Take these items again, before the rest. Returns the ranges between, which it passes over."""
        for gap in self._gaps:  # of an earlier rewind
            owed = owed | {index: self._ahead.popleft() for index in range(self.taken, gap.start)}
            self.taken = gap.stop
        if self._raised and not self._abandoned:
            self.let_go(
                f"The input raised {headline(self._raised)}, so it cannot be read on. Start a new job for the rest."
            )
        bounds = [*sorted(owed), self.taken]
        self._gaps = deque(range(low + 1, high) for low, high in itertools.pairwise(bounds) if low + 1 < high)
        self._ahead.extendleft(owed[index] for index in reversed(bounds[:-1]))
        self.taken, self.ended, self._unsendable, self._previous = bounds[0], False, None, None
        return list(self._gaps)

    def refresh(self, packet: Packet) -> None:
        """Results of this packet are about to be opened."""

    def as_taken(self, packet: Packet, index: int) -> Any:
        """The item, which its iterator may have overwritten since."""
        if not self.stored and packet.differs(index - packet.start):
            with suppress(Exception):
                packet.restore([index - packet.start])
        return packet.item(index)

    def _blocks(self) -> tuple[int, int]:
        """The size of the next blocks, and the item at which that size ends.

        Both follow from the input alone, never from timing or workers, so that random numbers are repeatable.
        """
        if self.single or (self.total is None and not (self.stored or self._gives_atoms)):
            return 1, sys.maxsize
        if self.total is None:
            octave = 1 << max(9, self.taken.bit_length() - 1)
            return min(octave // 512, _LARGEST_BLOCK), 2 * octave
        fine = min(max(1, self.total // _BLOCKS), _LARGEST_BLOCK // 4)
        if fine > 4 and self.bounded and self.taken < _HEAD:
            return 1, _HEAD
        coarse_until = 3 * self.total // (16 * fine) * 4 * fine  # only the last quarter decides the balance
        return (4 * fine, coarse_until) if fine >= 8 and self.taken < coarse_until else (fine, sys.maxsize)

    def _read(self, count: int) -> list[Any]:
        items = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        if len(items) < count and not (self._raised or self._dry):
            try:
                items += itertools.islice(self._iterator, count - len(items))  # keeps those before an error
                self._dry = len(items) < count
            except Exception as error:
                self._raised = error
        return items

    def take(self, count: int, shared: SharedData, exact: bool, largest_block: int | None) -> Packet | None:
        """Up to about `count` items, in whole blocks; with `exact`, that many.

        A bounded feed gives no long block while `largest_block` is unknown.
        """
        block, until = self._blocks()
        if exact:
            block = min(block, count)
        else:
            if self.bounded and block > 4:
                if largest_block is None:
                    return None
                block = min(block, largest_block)
            count = min(max(block, count - count % block), until - self.taken)
        packet = Packet(self.taken, block, shared)
        try:
            self._fill(packet, min(count, self._gaps[0].start - self.taken) if self._gaps else count, exact)
        except KeyboardInterrupt:
            self._ahead.extendleft(reversed(packet.items))
            if not self.stored:
                self.let_go("The interrupt came while the input was being read, so it cannot be read on.")
            raise
        self._advance(packet.stop)
        return packet if packet.items else None

    def _advance(self, index: int) -> None:
        self.taken = self._gaps.popleft().stop if self._gaps and self._gaps[0].start == index else index

    def _fill(self, packet: Packet, count: int, exact: bool) -> None:
        if self._sequence is not None and not self.outgoing:
            packet.items = packet.sent = self._sequence[packet.start : packet.start + count]
            self._ahead = deque(self._sequence[packet.stop : packet.stop + 1])
            self.ended = not self._ahead
            self._pack_together(packet)
            return
        self._sequence = None
        if self.outgoing or not self.stored:
            self._fill_one_by_one(packet, count, exact)
        else:
            packet.items = packet.sent = self._read(count)
            self.ended = not self.peek()
            self._pack_together(packet)

    def _pack_together(self, packet: Packet) -> None:
        started = time.perf_counter()
        self._pack_all(packet)
        packet.seconds = time.perf_counter() - started

    def _pack_all(self, packet: Packet) -> None:
        items, shared = packet.sent, packet.shared
        if type(items) is range or all_flat(items):
            packet.add(pack_flat(items))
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
            all(self._pack_alone(packet, position) for position in range(len(items)))
            return
        self._previous = {id(obj): obj for obj in packed.originals.values()}
        packet.add(packed)

    def _try_next(self, shared: SharedData) -> dict[int, Any]:
        """What the next item holds, so that a large object in every item is shared from the first packet."""
        try:
            following = list(itertools.islice(self._ahead, 1))
            return {id(obj): obj for obj in shared.pack_items(following, {}).originals.values()}
        except ParallelError:  # it is reported when its turn comes
            return {}

    def _pack_alone(self, packet: Packet, position: int) -> bool:
        """If the item cannot be sent, the packet ends before it."""
        try:
            packet.add_alone(position)
        except ParallelError as error:
            if isinstance(error, CannotSend):
                error.add_note(f"It is in item {packet.start + position}.")
            if self._sequence is not None:
                self.taken = packet.stop
                self.pause()
            self._ahead.extendleft(reversed(packet.items[position:]))
            self._unsendable, self.ended = error, True
            del packet.items[position:], packet.sent[position:]
            return False
        return True

    def _next_items(self) -> Iterator[Any]:
        waiting = map(deque.popleft, itertools.repeat(self._ahead, len(self._ahead)))
        return waiting if self._raised or self._dry else itertools.chain(waiting, self._iterator)

    def _fill_one_by_one(self, packet: Packet, count: int, exact: bool) -> None:
        """An iterator's item is packed before the next is taken, since a generator may reuse its buffer."""
        started, items, outgoing, packed = time.perf_counter(), packet.items, self.outgoing, 0
        sent = packet.sent = [] if outgoing else items
        try:
            for item in self._next_items():
                flat = type(item) in (int, str) or all_flat([item])
                item = item if flat else _detached(item)
                if outgoing:
                    if not (prepared := outgoing(packet.stop, item)):
                        self._ahead.appendleft(item)
                        break
                    sent += prepared
                    flat = flat and all_flat(prepared)
                items.append(item)
                if flat or self.stored:
                    packet.size += len(item) if type(item) in (str, bytes) else 0
                else:
                    self._gives_atoms = False
                    if packed < len(sent) - 1:
                        packet.add(pack_flat(sent[packed:-1]))
                    packed = len(sent)
                    if not self._pack_alone(packet, packed - 1):
                        break
                    if self.watches:
                        packet.watches[packed - 1] = Watch(skip=packet.shared.known).add(sent[-1:])
                if len(items) >= count:
                    break
                full = not exact and (packet.size >= PACKET_BYTES or time.perf_counter() - started > READ_SECONDS)
                if full and not len(items) % packet.block:
                    break
            else:
                self.ended, self._dry = True, not self._raised
        except Exception as error:
            self._raised, self.ended = error, True
        if self.stored:
            self._pack_together(packet)
        elif packed < len(sent):
            packet.add(pack_flat(sent[packed:]))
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
