"""A loop's input, which holds an item back while an earlier item may still write something that it reads.

A "slot" is an iteration's own element of a container that the loop changes, such as `a[i]`. The feed reads an item's
slots when it sends the item.
"""

import ast
import copy
import itertools
import numbers
import operator
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from types import GeneratorType
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.jobs.input import sources
from parallel_magics.jobs.input.feed import READ_SECONDS, Feed, detached
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.input.reader import ItemReader
from parallel_magics.loops.analysis.facts import is_bulk, is_dataframe
from parallel_magics.loops.analysis.iterable import Reach, reach_of
from parallel_magics.loops.analysis.slots import LABELS_AT, ROW_AT, Access, Slots
from parallel_magics.loops.runtime.prologue import Prologue
from parallel_magics.loops.worker.task import Raised, unwrap
from parallel_magics.transfer.adapters import pandas_
from parallel_magics.transfer.generators import is_generator, is_seeded
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.transfer.tracking.state import has_identity
from parallel_magics.worker.environment import rng

_ANY = object()  # a part of a key that may match any other
_MANY, _READ_SECONDS = 32, 3e-7  # the fewest items to read in bulk, and our own overhead for each
_FILES = "the files"  # files are tracked as a container of this name, whose keys are paths
Key = tuple[Hashable, ...]


class _Subscripts:
    """Gives back whatever it is subscripted with, slices too."""

    def __getitem__(self, key: Any) -> Any:
        return key


_SUBSCRIPTS = _Subscripts()


def _label_at(axis: Any, position: Any) -> Any:
    """Return the label at a position of a pandas axis.

    Return `_ANY` for a position that is negative or past the end, since an earlier item may extend the axis.
    """
    return axis[position] if isinstance(position, numbers.Integral) and 0 <= int(position) < len(axis) else _ANY


def _labels(dataframe: Any, access: Access, parts: tuple[Any, ...]) -> Key:
    """Return the key of an access to a dataframe or series as labels, with `_ANY` where it may reach any label."""
    if not all(axis.nlevels == 1 and axis.dtype.kind != "M" for axis in dataframe.axes):
        return (_ANY,)
    positions = {LABELS_AT: 2, ROW_AT: 1}.get(access.family, 0)
    parts = (*map(_label_at, dataframe.axes, parts[:positions]), *parts[positions:])
    key = tuple(part if isinstance(part, str | numbers.Number) else _ANY for part in parts)
    if access.writes and access.family != "plain" and dataframe.ndim == 2:
        if key[0] is not _ANY and key[0] not in dataframe.index:  # a new row may change the type of every column
            return (_ANY,)
        if parts[1:] and type(listed := parts[1]) is list and not all(label in dataframe.columns for label in listed):
            return (_ANY,)
        if key[1:] and key[1] is not _ANY and key[1] not in dataframe.columns:  # a new column changes every row
            return _ANY, key[1]
    return key


def _normal(container: Any, access: Access, key: Any) -> Key:
    """Normalize a subscript into a `Key`.

    If two subscripts may name the same element, each part that both keys have is equal, or is `_ANY` in one of them.
    """
    if isinstance(container, dict | set):
        return (key,)
    parts = key if type(key) is tuple and is_bulk(container) else (key,)
    if not parts or any(part is Ellipsis or part is None for part in parts):
        return (_ANY,)
    if is_dataframe(container) and access.family != "position":
        return _labels(container, access, parts)
    shape = container.shape if is_bulk(container) else (len(container),)
    return tuple(
        operator.index(part) % length
        if type(part) is not bool and isinstance(part, numbers.Integral) and length
        else _ANY
        for part, length in zip(parts, shape, strict=False)
    ) or (_ANY,)


def _may_match(one: Key, other: Key) -> bool:
    return all(a is _ANY or b is _ANY or a is b or a == b for a, b in zip(one, other, strict=False))


class _PendingWrites:
    """The elements and files that unapplied items may write, indexed by container and the first part of the key."""

    def __init__(self) -> None:
        self._buckets: dict[str, dict[Hashable, deque[Key]]] = {}
        self._order: deque[tuple[int, str, Hashable]] = deque()

    def add(self, index: int, container: str, key: Key) -> None:
        """Record that item `index` may write this element of the container."""
        self._buckets.setdefault(container, {}).setdefault(key[0], deque()).append(key)
        self._order.append((index, container, key[0]))

    def release(self, applied: int) -> None:
        """Forget the writes of the items before index `applied`."""
        while self._order and self._order[0][0] < applied:
            _, container, first = self._order.popleft()
            self._buckets[container][first].popleft()
            if not self._buckets[container][first]:
                del self._buckets[container][first]

    def may_write(self, container: str, key: Key) -> bool:
        buckets = self._buckets.get(container, {})
        near = buckets.values() if key[0] is _ANY else [buckets.get(key[0], ()), buckets.get(_ANY, ())]
        return any(_may_match(key, other) for bucket in near for other in bucket)


_MOST_LISTED = 10_000_000  # the most items that are listed so that another process can resume a loop


class LoopFeed(Feed):
    """The feed of a loop.

    In place of a whole item, it may send only the loop variables and elements that workers need.
    """

    watches = True  # record each item's state, to notice an iterator that overwrites the items it has given

    def __init__(
        self, iterable: Iterable[Any], namespace: dict[str, Any], iterator: Iterator[Any] | None = None, done: int = 0
    ) -> None:
        """Wrap an iterable. If the loop began in the kernel, pass its `iterator` and the number of items `done`."""
        is_new, iterator = iterator is None, iter(iterable) if iterator is None else iterator
        self.reach, self.was_iterator = reach_of(iterator, namespace), iterator is iterable
        super().__init__(iterable if is_new else iterator, iterator)
        # The loop's line, for messages, and whether items are sent whole.
        self.line, self._whole = 0, False
        self.reading_seconds = 0.0  # time that the iterator has spent producing items
        self._twin = _twin_of(iterable, iterator, done)  # a second iterator, and the index of its next item
        self._range = iterable if type(iterable) is range and is_new else None
        self._reread = None if self._range is not None else _rereadable(iterable, iterator, is_new, done)
        # Whether items can be taken early without side effects.
        self.is_pure = self.stored or self._twin is not None or type(iterator) is itertools.count
        # The seeded generators from which the iterator may draw.
        self.generators = [
            each
            for each in rng.named_generators(filter(is_generator, self.reach.objects.values()))
            if is_seeded(each.source)
        ]
        self.forget_plan()

    def peek(self) -> list[Any]:
        """Return the next item in a list, and note whether making the first one drew from a global generator."""
        if self.is_pure or self.taken or self.reader.ahead:
            return super().peek()
        states, first = rng.GeneratorStates(), super().peek()
        self.generators += states.drawn_from()
        return first

    def begin_with(self, item: Any, total: int | None) -> None:
        """Put back an item that was already taken from the iterator. `total` counts it and the items before it.

        A candidate loop takes an item before it knows whether that one will run as plain Python or begin a job.
        """
        self.reader.ahead.append(item)
        self.total = total
        if self._twin and self._twin[1] is not None:
            self._twin = self._twin[0], self._twin[1] + 1

    def items_from(self, index: int) -> Sequence[Any] | None:
        """Return the items from `index` on without consuming any, or None if they are too many or cannot be reread.

        A background cell hands them to the kernel, so that its stopped loop can be resumed there.
        """
        if self._reread is None or index < self._reread[1] or (self.total or 0) - index > _MOST_LISTED:
            return self._range[index:] if self._range is not None else None
        source, first = self._reread
        again = sources.twin_of(source) if isinstance(source, Iterator) else None
        return list(itertools.islice(again or source, index - first, None))

    def rest_of_range(self) -> range | None:
        """Return the items that are yet to be taken, if the input is a range. The caller may take them from there."""
        return None if self._range is None else self._range[self.taken :]

    def catch_up_with_range(self) -> None:
        """Move the reader past the items that have been taken from `rest_of_range`."""
        if (rest := self.rest_of_range()) is not None:
            self.reader = ItemReader(iter(rest))

    @property
    def can_read_afresh(self) -> bool:
        """Whether `read_afresh` will work, which a loop needs if it may change rows that it has yet to read."""
        return self._twin is not None

    def read_afresh(self) -> None:
        """Drop the items that were read ahead, if the input can be read again, since the loop may have changed it."""
        if self._twin and not self.has_gaps:
            (twin, position), ahead = self._twin, self.reader.ahead
            self.reader, self._twin, position = ItemReader(twin), None, position or 0
            self.reader.ahead.extend(itertools.islice(ahead, max(0, position - self.taken)))
            try:
                deque(itertools.islice(twin, max(0, self.taken - position)), maxlen=0)
            except RuntimeError as error:  # a dict has changed its size
                self.reader.note_error(error)
            self._twin = _twin_of(twin, twin, self.taken + len(self.reader.ahead))

    def overwrites_items(self) -> bool:
        """Return whether taking a second item changes the first. If it does, replace the first with an earlier copy.

        Such an iterator reuses one object, so reading ahead would spoil the items that have not run yet.
        """
        ahead = self.reader.ahead
        if self.is_pure or self.generators or len(ahead) != 1 or all_flat(ahead):
            return False
        with suppress(Exception):
            watch, copied = Watch().add(ahead), copy.deepcopy(ahead[0])
            ahead.extend(list(map(detached, self.reader.read(2))))
            if watch.changed():
                ahead[0] = copied
                return True
        return False

    def release(self) -> None:
        """Drop all references to the input and to the plan, permanently."""
        super().release()
        self._reread = self._range = None
        self.reach, self._twin, self.generators = Reach(), None, []
        self.forget_plan()

    def forget_plan(self) -> None:
        """Reset everything that depends on the current plan and run."""
        self._pending, self.outgoing = _PendingWrites(), None
        self.prologue: Prologue | None = None
        # Says whether items that an iterator has just produced may be sent, given the first one's index and the count.
        self.may_send: Callable[[int, int], bool] = lambda *_: True
        self.may_read_many: Callable[[], bool] = lambda: False  # whether to read many items for each `may_send`
        self._is_shut = False  # `may_send` has refused, so nothing more is read
        self._held: tuple[int, Access] | None = None  # the latest item that had to wait, and for which read
        self._applied = 0
        # For each read, how many items it has held back until all earlier ones were applied.
        self.lone_items = Counter[ast.expr]()
        self._cleared = 0  # items before this index do not wait again if they are put back

    def refresh(self, packet: Packet) -> None:
        """Replace each item that the iterator has overwritten since it was sent with the copy that was sent."""
        watches, packet.watches = packet.watches, {}
        stale = [position for position, watch in watches.items() if watch.changed()]
        if stale and packet.sent is not packet.items and not self._whole:
            raise UnsafeLoop(f"The iterable of the loop on line {self.line} reuses its items. Yield copies.")
        packet.restore(stale)

    def as_taken(self, packet: Packet, index: int) -> Any:
        """Return an item as it was when it was taken, even if the iterator has overwritten it since."""
        self.refresh(packet)
        return packet.item(index)

    def prepare_with(
        self, prepare: Callable[..., Any], slots: Slots, namespace: Mapping[str, Any], whole: bool
    ) -> None:
        """Start using `prepare` to find what each item reads and writes, and hold items back when those conflict.

        Unless items are sent `whole`, workers get only some loop variables and the values of the elements that they
        read.
        """
        self._prepare, self._slots, self._namespace, self._whole = prepare, slots, namespace, whole
        self.outgoing = self._outgoing
        self.single = self.single or bool(slots.reads or slots.paths)

    def applied(self, count: int) -> None:
        """Record that the first `count` iterations have been applied, so that items waiting for them can be sent."""
        self._applied = count
        self._pending.release(count)
        if self.prologue:
            self.prologue.applied(count)

    def read_into(self, packet: Packet, count: int, use: Callable[[Any], bool]) -> None:
        """Read up to `count` items into the packet, but stop if `may_send` refuses one or the prologue must wait."""
        if self._is_shut:
            return
        use = use if self.stored else self._checking(packet, use)
        if not (prologue := self.prologue):
            super().read_into(packet, count, use)
        elif not prologue.waits or prologue.has_run(self.taken):
            prologue.note_start()
            try:
                super().read_into(packet, count, lambda item: use(item) and not prologue.waits)
            finally:
                prologue.note_pause()

    def fill(self, packet: Packet, count: int, exact: bool) -> None:
        """Add up to `count` items to the packet, reading in bulk if the iterator gives simple immutable values."""
        is_plain = not (self.stored or self.outgoing or self.prologue or self._is_shut or exact)
        if not (is_plain and self._gives_atoms and count >= _MANY and self.may_read_many()):
            return super().fill(packet, count, exact)
        items, started = packet.items, time.perf_counter()
        packet.sent = items
        self.read_while_plain(packet, count, started + READ_SECONDS)
        self.reading_seconds += max(0, time.perf_counter() - started - _READ_SECONDS * len(items))
        if not items:
            return super().fill(packet, count, exact)
        if not self.may_send(packet.start, len(items)):
            self.reader.ahead.extendleft(reversed(items))
            items.clear()
            self._is_shut, self.ended = True, False
        self._pack_together(packet)

    def _checking(self, packet: Packet, use: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """Wrap `use` to time the iterator, and to put an item back if producing it changed the shared data."""
        asked = time.perf_counter()

        def checked(item: Any) -> bool:
            nonlocal asked
            self.reading_seconds += time.perf_counter() - asked
            if not self.may_send(packet.stop - 1, 1):
                self.reader.ahead.appendleft(packet.items.pop())
                self._is_shut = True
                return False
            goes_on, asked = use(item), time.perf_counter()
            return goes_on

        return checked

    def _keys(self, accesses: list[Access], keys: Iterable[Callable[[], Any]]) -> Iterator[tuple[str, Key]]:
        """Yield each access's container name and normalized key, and where needed a key for the element's identity."""
        for access, evaluate in zip(accesses, keys, strict=True):
            container, normal = self._namespace[access.container], (_ANY,)
            with suppress(Exception):  # the statement itself raises it, if the iteration gets there
                key = evaluate()
                hash(found := _normal(container, access, key))
                normal = found  # type: ignore[assignment]
                inside = (access.deep or not access.writes) and isinstance(container, dict | list)
                if inside and has_identity(held := container[key]):  # two elements may be the same object
                    yield "", (id(held),)
            yield access.container, normal

    def _outgoing(self, index: int, item: Any) -> list[Any]:
        """Return a list holding what to send for this item, or an empty list if it must wait for an earlier item."""
        if self._whole and isinstance(item, Iterator):  # unpacking the item would consume it
            return [item]
        given = self.prologue.values_for(index, item) if self.prologue else ()
        targets, values, reads, writes, paths = self._prepare(item, _SUBSCRIPTS, unwrap, *given)
        if index >= self._cleared:
            files = {
                path: access for access, each in zip(self._slots.paths, paths, strict=True) for path in _real(each)
            }
            for path, access in files.items():
                if self._pending.may_write(_FILES, (path,)):
                    self._held = index, access
                    return []
            for read, key in zip(self._slots.reads, reads, strict=True):
                if any(self._pending.may_write(*each) for each in self._keys([read], [key])):
                    self._held = index, read
                    return []
            if self._held and self._held[0] == index <= self._applied:
                self.lone_items[self._held[1].node] += 1
            for key in self._keys(self._slots.writes, writes):
                self._pending.add(index, *key)
            for path in files:
                self._pending.add(index, _FILES, (path,))
            self._cleared = index + 1
        return [item if self._whole else (*targets, *given, *map(_read, values))]


def _rereadable(iterable: Any, iterator: Iterator[Any], is_new: bool, done: int) -> tuple[Any, int] | None:
    """Return a source that gives the items again without running user code, and its first item's index, or None.

    `items_from` lists the remaining items from it.
    """
    if twin := sources.twin_of(iterator):
        return twin, done
    return (iterable, 0) if is_new and iterable is not iterator and sources.is_stored(iterator) else None


def _twin_of(iterable: Any, iterator: Iterator[Any], done: int) -> tuple[Iterator[Any], int | None] | None:
    """Return a second iterator over the same data, and the index of its next item, or None if there can be none.

    The index is None if the second iterator starts again from the beginning of the data. `read_afresh` switches to it
    when the items that were read ahead may be out of date.
    """
    if twin := sources.twin_of(iterator):
        return twin, done
    if isinstance(iterable, dict | ItemsView | ValuesView) and sources.is_stored(iterator):
        return iter(iterable), None
    if isinstance(iterator, GeneratorType) and iterator.__name__ == "iterrows" and iterator.gi_frame:
        frame: Any = iterator.gi_frame.f_locals.get("self")
        if is_dataframe(frame) and len(pandas_.blocks(frame)) == 1:  # with several blocks, pandas reads a copy
            rows = frame.iterrows()
            return itertools.chain(list(itertools.islice(rows, 1)), rows), None
    return None


def _real(evaluate: Callable[[], Any]) -> list[str]:
    """Return a list holding the real path that `evaluate` gives, or an empty list for a non-path such as a buffer."""
    with suppress(Exception):  # the statement itself raises it, if the iteration gets there
        return [os.path.realpath(os.fsdecode(evaluate()))]
    return []


def _read(evaluate: Callable[[], Any]) -> Any:
    """Return the result of `evaluate`, or its exception wrapped in `Raised`."""
    try:
        return evaluate()
    except Exception as error:
        return Raised(error.with_traceback(None))
