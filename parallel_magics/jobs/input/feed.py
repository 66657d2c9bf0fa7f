"""Numbers a job's items, and groups them into packets: consecutive items that are pickled together."""

import gc
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from parallel_magics.errors import CannotSend, ParallelError, UnsafeLoop, headline
from parallel_magics.jobs.input import sources
from parallel_magics.jobs.input.blocks import Blocks, blocks_at
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.input.packing import Packer
from parallel_magics.jobs.input.reader import ItemReader, ReadState
from parallel_magics.system import collector
from parallel_magics.transfer.kinds import ATOMS, all_flat
from parallel_magics.transfer.pickling import Packed, pack_flat
from parallel_magics.transfer.tracking.changes import Watch

PACKET_BYTES = 16 << 20
READ_SECONDS = 0.02  # after reading for this long, a packet is sent unfilled, so a slow input delays no item
_HUGE = 1_000_000  # items; the garbage collector takes a tenth of a second to search a container of so many
_MOST_UNTIMED = 32  # items between two reads of the clock
_CUT_SHORT = "The interrupt came while the input was being read, so it cannot be read on."


class Feed:
    """Gives a job its items in packets and, after a rewind, gives the unfinished ones again.

    An item that has been read is always either in a packet or in the reader's `ahead`, so an interrupt loses none.
    """

    watches = False  # whether to record the state of each item of an iterator, to detect changes

    def __init__(self, iterable: Iterable[Any], iterator: Iterator[Any] | None = None) -> None:
        self.reader = ItemReader(iter(iterable) if iterator is None else iterator)
        self._sequence: Any = iterable if type(iterable) in (list, range) else None  # slicing these is quicker
        self.total = sources.length_of(iterable, self.reader.iterator)
        self.stored = sources.is_stored(self.reader.iterator)  # the items already exist in memory
        if type(iterable) in (list, tuple, set, frozenset, dict) and (self.total or 0) >= _HUGE:
            collector.age_objects()
        self.taken = 0  # the index of the next item to go into a packet
        self.ended = False  # no items remain, though `error` may be set
        self.slow = False  # the latest packet took over `READ_SECONDS` for each item to read and pack
        self.single = False  # every item is a block of its own
        self.bounded = False  # limit how far ahead of the consumer the input is read
        self.may_end_early = False  # the loop has a `break`, so far fewer than `total` items may run
        self.least_block = 1  # where random numbers need not be repeatable, quick items may have longer blocks
        self.packs_in_bulk = False  # pickle plain items in bulk, since they are quick and none has changed
        # Returns what to send for an item, in a list of one, or an empty list if the item has to wait.
        self.outgoing: Callable[[int, Any], list[Any]] | None = None
        self._gaps: deque[range] = deque()  # after a rewind, the items that need not run again
        self._unsendable: Exception | None = None  # why the next item cannot be sent
        self._gives_atoms = True  # no item so far has needed a parcel of its own, as a mutable one does
        self._lists = sources.lists_read_by(self.reader.iterator)
        self._paused: list[tuple[list[Any], list[Any]]] = []  # each input list with a copy, while the job is stopped
        self._packer = Packer()

    @property
    def error(self) -> BaseException | None:
        """The error that has ended the input early. It is raised once the items before it are done."""
        return self._unsendable or self.reader.error

    @property
    def unsent(self) -> list[Any]:
        """A list of the item that could not be sent, if that is the error, and otherwise an empty list.

        The job names that item in the failure that it reports.
        """
        return [self.reader.ahead[0]] if self._unsendable else []

    def reads(self, container: object) -> bool:
        """Return whether the feed reads its items from this very container.

        Workers must not record changes to such a container, since the changes could alter the items that follow.
        """
        return any(each is container for each in (*self._lists, *gc.get_referents(self.reader.iterator)))

    def peek(self) -> list[Any]:
        """Return the next item in a list without taking it, or an empty list at the end."""
        ahead = self.reader.ahead
        if not ahead:
            try:
                ahead += map(detached, self.reader.read(1))
            except BaseException:
                self._cut_short()
                raise
        return [ahead[0]] if ahead else []

    def _cut_short(self) -> None:
        """Abandon a lazy input after an interrupt during a read, since it cannot safely be read further."""
        if not self.stored:
            self.reader.abandon(_CUT_SHORT)

    def pass_error(self) -> bool:
        """Count the error as one item, and continue if the input can. Return False if the error cannot be skipped."""
        if isinstance(self._unsendable, UnsafeLoop):
            return False
        if self._unsendable:
            self.reader.ahead.popleft()
        elif not self.reader.pass_error(self.taken):
            return False
        self._unsendable, self.ended = None, False
        self.advance(self.taken + 1)
        return True

    def pause(self) -> None:
        """Copy the input's lists when the job stops, since items are known by position and the user may edit them."""
        self._paused = self._paused or [(each, each[:]) for each in self._lists]
        self.stop_slicing()

    def stop_slicing(self) -> None:
        """Read a list or a range through an iterator from now on.

        This must come before items are put back or read one at a time, which slicing does not allow for.
        """
        if self._sequence is not None:
            iterator: Any = iter(self._sequence)
            iterator.__setstate__(self.taken)
            self.reader, self._sequence = ItemReader(iterator), None

    def ignore_edits(self) -> bool:
        """Continue with the lists as they were at the pause. Return whether one has been edited since."""
        lists, self._paused = self._paused, []
        if all(len(now) == len(then) and all(map(operator.is_, now, then)) for now, then in lists):
            return False
        self.reader.switch_to(sources.over_copies(self.reader.iterator, {id(now): then for now, then in lists}))
        return True

    def release(self) -> None:
        """Drop all references to the input, permanently."""
        self.reader, self._sequence, self._packer = ItemReader(iter(())), None, Packer()
        self._unsendable, self.outgoing, self._lists, self._paused = None, None, [], []

    def end_at(self, index: int) -> None:
        """End the input before item `index`, both now and for any resume."""
        self.release()
        self.taken, self.ended, self._gaps = index, True, deque()

    def give_up_after_error(self) -> None:
        """Abandon an input that has stopped its job by raising, so that a resume does not read it again."""
        if self.reader.state is ReadState.RAISED and self.reader.error:
            why = f"The input raised {headline(self.reader.error)}, so it cannot be read on."
            self.reader.abandon(f"{why} Start a new job for the rest.")

    @property
    def has_gaps(self) -> bool:
        """Whether the feed still has to skip items that need not run again.

        While it does, the remaining items are not consecutive, so they cannot be run in bulk or read again from the
        input.
        """
        return bool(self._gaps)

    def rewind(self, owed: dict[int, Any]) -> list[range]:
        """Put the `owed` items back, ahead of the rest. Return the ranges between them, which the feed will skip."""
        reader = self.reader
        for gap in self._gaps:  # of an earlier rewind
            owed = owed | {index: reader.ahead.popleft() for index in range(self.taken, gap.start)}
            self.taken = gap.stop
        bounds = [*sorted(owed), self.taken]
        self._gaps = deque(range(low + 1, high) for low, high in itertools.pairwise(bounds) if low + 1 < high)
        reader.ahead.extendleft(owed[index] for index in reversed(bounds[:-1]))
        self.taken, self.ended, self._unsendable, self._packer = bounds[0], False, None, Packer()
        return list(self._gaps)

    def refresh(self, packet: Packet) -> None:
        """Do nothing. A loop's feed restores overwritten items here, before the packet's results are unpickled."""

    def as_taken(self, packet: Packet, index: int) -> Any:
        """Return an item as it was when it was taken, even if its iterator has overwritten it since.

        A failure reports this value, and a resume runs it again.
        """
        if not self.stored and packet.differs(index - packet.start):
            with suppress(Exception):
                packet.restore([index - packet.start])
        return packet.item(index)

    def measure(self, count: int, exact: bool, largest_block: int | None) -> tuple[int, int] | None:
        """Return the next packet's block size and its length, which is about `count` items, or just that if `exact`.

        Return None if a bounded feed would give a long block while `largest_block` is still unknown.
        """
        single = self.single or (self.total is None and not (self.stored or self._gives_atoms))
        total = None if self.may_end_early else self.total
        block, until = Blocks(size=1) if single else blocks_at(self.taken, total, self.bounded)
        is_lengthened = not single and self.least_block > block
        block = self.least_block if is_lengthened else block
        if exact:
            return min(block, count), count
        if self.bounded and block > 4:
            if largest_block is None:
                return None
            block = min(block, largest_block)
        return block, min(max(block, count if is_lengthened else count - count % block), until - self.taken)

    def advance(self, index: int) -> None:
        """Record that the items before `index` have been taken, and skip a gap that starts there."""
        self.taken = self._gaps.popleft().stop if self._gaps and self._gaps[0].start == index else index

    def _before_gap(self, count: int) -> int:
        """Limit `count`, so that a packet ends before the next range of items that need not run again."""
        return min(count, self._gaps[0].start - self.taken) if self._gaps else count

    def read_into(self, packet: Packet, count: int, use: Callable[[Any], bool]) -> None:
        """Add up to `count` items to the packet, unpacked. The next is read only once `use` has returned True."""
        self._sequence, items, in_input = None, packet.items, True
        stop, count = len(items) + self._before_gap(count), len(items)
        try:
            for item in self.reader.rest():
                items.append(item)
                in_input, count = False, count + 1
                if not use(item) or count >= stop:
                    return
                in_input = True
            self.reader.note_end()
        except BaseException as error:
            if not in_input:
                raise
            if not isinstance(error, Exception):
                self._cut_short()
                raise
            self.reader.note_error(error)
        self.ended = True

    def read_while_plain(self, packet: Packet, count: int, deadline: float) -> None:
        """Add up to `count` simple items to the packet, unpacked, more quickly than `read_into` can.

        Stop at the deadline, or at an item that is not of a type in `ATOMS` or a tuple of those. That item is put back
        before the iterator can overwrite it.
        """
        self._sequence, items, are_atoms, rest = None, packet.items, ATOMS.issuperset, self.reader.rest()
        stop, size = len(items) + self._before_gap(count), 1
        try:
            while size := min(2 * size, _MOST_UNTIMED, stop - len(items)):
                wanted = len(items) + size
                for item in itertools.islice(rest, size):
                    items.append(item)
                    if not (are_atoms(map(type, item)) if type(item) is tuple else type(item) in ATOMS):
                        return self.reader.ahead.appendleft(items.pop())
                if len(items) < wanted:
                    self.reader.note_end()
                    self.ended = True
                if self.ended or time.perf_counter() > deadline:
                    return None
        except Exception as error:
            self.reader.note_error(error)
            self.ended = True
        except BaseException:
            self._cut_short()
            raise

    def note_kinds(self, items: list[Any]) -> None:
        """Note the types of items that a backend does not pack, so that it gets the same blocks as other backends."""
        self._gives_atoms = self._gives_atoms and all_flat(items)

    def fill(self, packet: Packet, count: int, exact: bool) -> None:
        """Add up to `count` items to the packet, and pickle them. With `exact`, time and size set no limit."""
        if self._sequence is not None and not self.outgoing:
            packet.items = packet.sent = self._sequence[packet.start : packet.start + count]
            self.reader.ahead = deque(self._sequence[packet.stop : packet.stop + 1])
            self.ended = not self.reader.ahead
            self._pack_together(packet)
        elif self.outgoing or not self.stored:
            self._fill_one_by_one(packet, count, exact)
        else:
            packet.items = packet.sent = self.reader.read(self._before_gap(count))
            self.ended = not self.peek()
            self._pack_together(packet)

    def fill_unpacked(self, packet: Packet, count: int) -> None:
        """Add up to `count` items to the packet, without pickling them. A slow iterator gives one at a time.

        This is for runs that send no packet to a pool, such as those in the kernel or its threads.
        """
        items, outgoing, deadline = packet.items, self.outgoing, time.perf_counter() + READ_SECONDS
        sent = packet.sent = [] if outgoing else items

        def use(item: Any) -> bool:
            items[-1] = detached(item)
            if outgoing:
                if not (prepared := self._outgoing_last(packet, outgoing)):
                    return False
                sent.extend(prepared)
            return time.perf_counter() < deadline

        self.read_into(packet, count, use)

    def _pack_together(self, packet: Packet) -> None:
        """Pack the packet's items in one pickle or, if that fails, one by one up to the one that cannot be sent."""
        started, following = time.perf_counter(), list(itertools.islice(self.reader.ahead, 1))
        if not self._packer.pack(packet, following, may_share=not self.outgoing, in_bulk=self.packs_in_bulk):
            all(self._pack_alone(packet, position) for position in range(len(packet.sent)))
        packet.seconds = time.perf_counter() - started

    def _pack_alone(self, packet: Packet, position: int) -> bool:
        """Pack one item by itself. If it cannot be sent, end the packet before it and return False."""
        try:
            packet.add_alone(position)
        except ParallelError as error:
            if isinstance(error, CannotSend):
                error.add_note(f"It is in item {packet.start + position}.")
            self._refuse(packet, position, error)
            return False
        return True

    def _refuse(self, packet: Packet, position: int, error: Exception) -> None:
        """End the packet before an item that cannot be sent, and put that item and the later ones back."""
        if self._sequence is not None:
            self.taken = packet.stop
            self.stop_slicing()
        self.reader.ahead.extendleft(reversed(packet.items[position:]))
        self._unsendable, self.ended = error, True
        del packet.items[position:], packet.sent[position:]

    def _fill_one_by_one(self, packet: Packet, count: int, exact: bool) -> None:
        """Fill the packet, packing an iterator's item before the next is read: a generator may reuse its buffer."""
        started, items, outgoing, packed = time.perf_counter(), packet.items, self.outgoing, 0
        sent = packet.sent = [] if outgoing else items

        def use(item: Any) -> bool:
            nonlocal packed
            if not (flat := type(item) in (int, str) or all_flat([item])):
                item = items[-1] = detached(item)
            if outgoing:
                if not (prepared := self._outgoing_last(packet, outgoing)):
                    return False
                sent.extend(prepared)
                flat = flat and all_flat(prepared)
            if flat or self.stored or self._may_join(item):
                packet.size += len(item) if type(item) in (str, bytes) else 0
            else:
                self._gives_atoms = False
                if packed < len(sent) - 1:
                    packet.add(self._joined(packet, sent[packed:-1]))
                packed, first = len(sent), len(packet.objects)
                if not self._pack_alone(packet, packed - 1):
                    return False
                if self.watches:
                    packet.watches[packed - 1] = Watch(set(map(id, packet.objects[first:])), packet.shared.known).add(
                        sent[-1:]
                    )
            if exact or len(items) % packet.block:
                return True
            return packet.size < PACKET_BYTES and time.perf_counter() - started <= READ_SECONDS

        self.read_into(packet, count, use)
        if self.stored:
            self._pack_together(packet)
        elif packed < len(sent):
            packet.add(self._joined(packet, sent[packed:]))
        self.slow = time.perf_counter() - started > READ_SECONDS * max(1, len(items))

    def _may_join(self, item: Any) -> bool:
        """Return whether the item can be packed together with its neighbours, as a plain value can."""
        return False

    def _joined(self, packet: Packet, items: list[Any]) -> Packed:
        """Pack together consecutive items that need no parcel of their own. This is a hook for subclasses."""
        return pack_flat(items)

    def _outgoing_last(self, packet: Packet, outgoing: Callable[[int, Any], list[Any]]) -> list[Any]:
        """Return what to send for the packet's last item, in a list. If there is nothing, put the item back."""
        try:
            if not (prepared := outgoing(packet.stop - 1, packet.items[-1])):
                self.reader.ahead.appendleft(packet.items.pop())
        except Exception as error:  # the item cannot be unpacked into the loop's targets
            self._refuse(packet, len(packet.items) - 1, error)
            return []
        return prepared


class Group:
    """A copy of a group from `itertools.groupby`, whose original becomes empty when the next group is taken."""

    def __init__(self, members: Iterable[Any]) -> None:
        self.members, self.position = list(members), 0

    def __iter__(self) -> "Group":
        return self

    def __next__(self) -> Any:
        if self.position == len(self.members):
            raise StopIteration
        self.position += 1
        return self.members[self.position - 1]


_GROUPER = type(next(itertools.groupby([0]))[1])


def detached(item: Any) -> Any:
    """Return the item with each `itertools.groupby` group in it copied, so that reading on does not empty it."""
    if type(item) is tuple:
        parts = tuple(map(detached, item))
        return item if all(map(operator.is_, parts, item)) else parts
    return Group(item) if type(item) is _GROUPER else item
