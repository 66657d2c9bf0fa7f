"""The ledger, which records the state of each item of a job. It outlives a stop, so that the job can be resumed."""

import bisect
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from parallel_magics.errors import Failure
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.reporting.output import Pending
from parallel_magics.jobs.reporting.timeline import Timeline
from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.transfer.pickling import Parcel
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import OutputEvent

_NO_INPUT = Feed(iter(int, 0))


class Counts(NamedTuple):
    """The numbers of items that users see as a job's progress."""

    done: int
    failed: int
    total: int | None
    waiting: int = 0  # in a stopped loop, the iterations that have finished and are not yet applied
    kept: int = 0  # how many of the done or waiting items came from a store


@dataclass(eq=False, kw_only=True)
class ResultRange:
    """The results of consecutive finished items, or one failure that `errors="continue"` has let pass."""

    start: int
    stop: int
    packet: Packet | None  # None for a failure of the input
    parcel: Parcel | None = None  # the pickled results, until `Ledger.open` turns them into `values`
    memory: memoryview | None = None
    values: Any = None
    failure: Failure | None = None
    attempt: int = 0
    size: int = 0
    is_kept: bool = False  # the results came from a store


class UnfinishedItems(Protocol):
    """Items that a stopped run could not stop, and that may finish later."""

    def enter(self, ledger: "Ledger") -> None:
        """Add to the ledger the items that have finished since the stop."""


class Ledger:
    """Records the state of each item of a job, so that none is lost and none is delivered twice.

    An item is in the feed, in a packet (taken, and running), in a `ResultRange` (finished), or consumed. The ledger
    does not care where a result came from: a worker, the kernel, or anything else that has it.
    """

    def __init__(self) -> None:
        self.feed = _NO_INPUT
        self.packets: list[Packet] = []  # taken, and not yet consumed
        self.ranges: dict[int, ResultRange] = {}  # finished and not yet consumed, by their first index
        self.failures: dict[int, Failure] = {}
        self.forgotten_failures = 0  # the number of failures that `forget_failure` has dropped
        self.timeline = Timeline()
        self.output: Pending = defaultdict(deque)  # the items' output that is not shown yet
        self.position = 0  # every item before this has been consumed
        self.done = 0  # how many have finished
        self.consumed = 0
        self.bytes = 0  # the packed size of the packets and the unconsumed results, which limits reading ahead
        self.retries = 0
        self.paused_until = 0.0  # the end of a pause that a server asked for, which also applies to a resume
        self.kept = 0  # how many of those that have finished came from a store
        self.repeats: dict[bytes, int | list[int]] = {}  # for a store: the positions of the items with each digest
        self.traces: dict[int, list[OutputEvent]] = {}  # what unconsumed items have used, kept for a resume
        self.last_writers: Any = None  # the store's `LastWriters`, since the items that share a file may span runs
        self.gone_files: set[str] = set()  # files that items in the store had written, and that are now missing
        self.replaced_files: dict[str, int] = {}  # for a store: by path, the start of the last run that replaced it
        self.unfinished_calls: UnfinishedItems | None = None  # calls in threads that have outlived a stopped run
        self.may_take_back = False  # whether the consumer can discard results that it has taken out of order
        self._passed: list[tuple[int, Packet]] = []  # a heap of packets consumed out of order, by their `stop`
        self._earlier: set[Packet] = set()  # packets from before a rewind, whose results had not been consumed
        self._rewound = 0  # the items before this one were first taken before a resume
        self._later: dict[int, int] = {}  # start -> stop, for each range that was consumed out of order

    @property
    def has_input(self) -> bool:
        return self.feed is not _NO_INPUT

    @property
    def total(self) -> int | None:
        """The number of items, or None if it is unknown.

        Once the input ends, the real count replaces its `len`: a dataframe's `len` counts rows, but it yields columns.
        """
        feed = self.feed
        return feed.taken if feed.total is not None and feed.ended and not feed.error else feed.total

    @property
    def failed(self) -> int:
        return len(self.failures) + self.forgotten_failures

    @property
    def waiting(self) -> int:
        """How many items have finished and are not consumed."""
        return sum(
            result_range.stop - result_range.start
            for result_range in list(self.ranges.values())
            if not result_range.failure
        )

    def forget_failure(self, index: int) -> None:
        """Drop a failure that has been passed to whoever made the call, but keep counting it."""
        self.forgotten_failures += self.failures.pop(index, None) is not None

    def listed_failures(self) -> list[Failure]:
        return [failure for _, failure in sorted(self.failures.items())]

    def delivered(self) -> Iterator[int]:
        """Return the indices of the items whose results have been consumed, in order and without the failures.

        A consumer uses them to tell which item each of its collected values belongs to.
        """
        later = itertools.starmap(range, sorted(self._later.items()))
        return (index for index in itertools.chain(range(self.position), *later) if index not in self.failures)

    def is_consumed(self, index: int) -> bool:
        return index < self.position or any(start <= index < stop for start, stop in self._later.items())

    def packet_of(self, index: int) -> Packet:
        """Return the packet that holds this item. The answer is right only if `is_open(index)`."""
        return self.packets[bisect.bisect(self.packets, index, key=lambda packet: packet.start) - 1]

    def is_open(self, index: int) -> bool:
        """Return whether the item is in a packet that has been taken and is not yet fully consumed."""
        return bool(self.packets) and self.packet_of(index).start <= index < self.packet_of(index).stop

    def held(self) -> list[Packet]:
        """Return the packets in use, including those from before a rewind whose results are not yet consumed.

        Before a loop's iteration changes an object, the guards look in these for a later item that holds it too.
        """
        return [*self.packets, *(packet for packet in self._earlier if packet.stop > self.position)]

    def take(self, packet: Packet, fill: Callable[[], object]) -> None:
        """Record a packet as taken, after `fill` has moved items into it from the feed.

        The items that were moved count as taken even if `fill` raises.
        """
        packet.begun_after = self.position
        try:
            fill()
        finally:
            with Uninterrupted():
                self.feed.advance(packet.stop)
                if packet.items:
                    self.packets.append(packet)
                    self.bytes += packet.size

    def add_values(self, packet: Packet, start: int, values: list[Any], count: int = 0) -> None:
        """Record the results of consecutive items, which were never pickled.

        A loop passes `count`, the number of items, since its values are not one for each item.
        """
        self.add(ResultRange(start=start, stop=start + (count or len(values)), packet=packet, values=values))

    def let_pass(self, failure: Failure, packet: Packet | None) -> None:
        """Record a failure in place of its item's result, so that the job can continue."""
        with Uninterrupted():
            self.failures[failure.index] = failure
            self.add(
                ResultRange(
                    start=failure.index, stop=failure.index + 1, packet=packet, values=[failure], failure=failure
                )
            )

    def add(self, result_range: ResultRange) -> None:
        """Record a range as finished and waiting for the consumer, and count it."""
        self.ranges[result_range.start] = result_range
        self.bytes += result_range.size
        self.done += 0 if result_range.failure else result_range.stop - result_range.start
        self.kept += result_range.stop - result_range.start if result_range.is_kept else 0

    def discard(self, result_range: ResultRange) -> None:
        """Undo `add`: drop an unconsumed range, and take it off the counts."""
        del self.ranges[result_range.start]
        self.bytes -= result_range.size
        self.done -= 0 if result_range.failure else result_range.stop - result_range.start
        self.kept -= result_range.stop - result_range.start if result_range.is_kept else 0

    def open(self, result_range: ResultRange) -> None:
        """Unpickle a range's results into its `values`, unless that has been done."""
        if result_range.parcel and result_range.packet:
            result_range.values = result_range.packet.open(result_range.parcel, result_range.memory)[0]
            result_range.parcel = result_range.memory = None

    def split(self, result_range: ResultRange, at: int, offset: int) -> ResultRange:
        """Split an unpickled range before item `at`, whose values begin at `offset`. Return the second part.

        The consumer can then take the first part alone, as when it stops in the middle of a range.
        """
        rest = ResultRange(
            start=at,
            stop=result_range.stop,
            packet=result_range.packet,
            values=result_range.values[offset:],
            is_kept=result_range.is_kept,
        )
        self.ranges[at], result_range.stop, result_range.values = rest, at, result_range.values[:offset]
        return rest

    def consume(self, result_range: ResultRange) -> None:
        """Record that the consumer has taken this range, and drop its packet once all its items are consumed."""
        start, stop = result_range.start, result_range.stop
        with Uninterrupted():
            del self.ranges[start]
            self.bytes -= result_range.size
            self.consumed += stop - start
            self._later[start] = stop
            while self.position in self._later:
                self.position = self._later.pop(self.position)
            if packet := result_range.packet:
                packet.settled += stop - start
                if packet.settled == len(packet.items) and packet in self.packets:
                    self.bytes -= packet.size
                    self.packets.remove(packet)
                    if self.may_take_back and packet.stop > self.position:
                        bare = Packet(start=packet.start, block=1, shared=packet.shared, items=packet.items)
                        heapq.heappush(self._passed, (packet.stop, bare))
            while self._passed and self._passed[0][0] <= self.position:
                heapq.heappop(self._passed)

    def skip(self, count: int) -> None:
        """Record that the kernel has itself run and applied the next `count` items, with no packet or result range."""
        with Uninterrupted():
            self.position, self.done, self.consumed = self.position + count, self.done + count, self.consumed + count
            self.feed.advance(self.position)

    def finished(self) -> list[ResultRange]:
        """Unpickle and return the unconsumed ranges, leaving out failures and those that cannot be unpickled.

        These are the results that a stopped job can still give to the user, and that a resume need not compute again.
        """
        if self.unfinished_calls:
            with Uninterrupted():
                self.unfinished_calls.enter(self)
        ranges = list(self.ranges.values())
        for result_range in ranges:
            with suppress(Exception, SystemExit):
                if result_range.packet:
                    self.feed.refresh(result_range.packet)
                self.open(result_range)
        return [result_range for result_range in ranges if not (result_range.failure or result_range.parcel)]

    def pause(self) -> None:
        """Record that the job has stopped, and free the shared memory of items that can be pickled again."""
        self.feed.pause()
        for packet in self.packets if self.feed.stored else ():
            packet.parcels, packet.segment, packet.alone = [], Segment(), {}

    def release(self) -> None:
        """Free the items of a job that will never run again. The counts and the unconsumed results stay."""
        if self.ranges:
            self.ranges = {result_range.start: result_range for result_range in self.finished()}
        for result_range in self.ranges.values():
            result_range.packet = None
        self.packets, self._passed, self._earlier, self.unfinished_calls, self.repeats = [], [], set(), None, {}
        self.feed.release()

    def end_here(self) -> None:
        """End the input at `position`, and discard all later items, because the consumer wants no more."""
        for result_range in list(self.ranges.values()):
            self.discard(result_range)
        for index in [index for index in self.failures if index >= self.position]:
            del self.failures[index]
        self.packets, self._earlier, self.bytes, self.unfinished_calls = [], set(), 0, None
        self.output.clear()
        self.feed.end_at(self.position)

    def reopen(self, result_range: ResultRange) -> None:
        """Discard a range's results, so that its items count as unfinished again."""
        self.discard(result_range)
        if result_range.packet and result_range.packet not in self.packets:  # it is from before a resume
            items = list(map(result_range.packet.item, range(result_range.start, result_range.stop)))
            packet = Packet(start=result_range.start, block=1, shared=result_range.packet.shared, items=items)
            bisect.insort(self.packets, packet, key=lambda each: each.start)

    def take_back(self) -> None:
        """Throw away the results from `position` on, after a setback, and make the feed give those items again."""
        if self.may_take_back:
            for start, stop in self._later.items():
                if start >= self._rewound:
                    self.consumed -= stop - start
                    self.done -= sum(index not in self.failures for index in range(start, stop))
            self._later = {start: stop for start, stop in self._later.items() if start < self._rewound}
            self.packets = sorted([*self.packets, *(each for _, each in self._passed)], key=lambda each: each.start)
        self.feed.stop_slicing()
        self._rewind(keep_results=False, again=False)

    def rewind(self, keep_results: bool = True, again: bool = False) -> None:
        """Prepare for a resume, by making the feed give the unfinished items again.

        Without `keep_results`, items whose results are not yet consumed run again too. With `again`, so do the failures
        that `errors="continue"` has let pass.
        """
        self._rewound = self.feed.taken
        self.feed.give_up_after_error()
        self._rewind(keep_results, again)

    def _rewind(self, keep_results: bool, again: bool) -> None:
        """Rewind the feed to the unfinished items. Without `keep_results`, unconsumed results are discarded too."""
        kept = set(self.finished() if keep_results else ())
        with Uninterrupted():
            for result_range in [*self.ranges.values()]:
                if result_range.packet and result_range not in kept:
                    self.reopen(result_range)
        spans = [
            *self._later.items(),
            *((result_range.start, result_range.stop) for result_range in self.ranges.values()),
        ]
        settled = {index for start, stop in spans if self.is_open(start) for index in range(start, stop)}
        owed = {
            index: self.feed.as_taken(packet, index)
            for packet in self.packets
            for index in range(max(packet.start, self.position), packet.stop)
            if index not in settled
        }
        with Uninterrupted():
            self._owe(owed, again)

    def _owe(self, owed: dict[int, Any], again: bool) -> None:
        """Put the `owed` items back in the feed and, with `again`, the failed items that can be run again."""
        if again:
            passed = {
                index: each.item for index, each in self.failures.items() if index not in self.feed.reader.passed.places
            }
            passed = {index: item for index, item in passed.items() if index != self.feed.taken and index not in owed}
            self.consumed -= len(passed.keys() - self.ranges.keys())
            for index in passed.keys() & self.ranges.keys():
                del self.ranges[index]
            owed |= passed
        for index in [*owed, self.feed.taken]:
            self.failures.pop(index, None)
            self.output.pop(index, None)
        self._restart(self.feed.rewind(owed))

    def _restart(self, gaps: list[range]) -> None:
        """Reset the ledger's position after a rewind.

        The `gaps` are the ranges that the feed skips. Their items count as consumed, unless they are still in `ranges`.
        """
        starts = sorted(self.ranges)
        self.position, self._later, self.packets = min([self.feed.taken, *starts]), {}, []
        self._passed = []
        self._earlier = {result_range.packet for result_range in self.ranges.values() if result_range.packet}
        self.bytes = sum(result_range.size for result_range in self.ranges.values())
        for gap in [range(self.position, self.feed.taken), *gaps]:
            start = gap.start
            for first in starts[bisect.bisect_left(starts, gap.start) : bisect.bisect_left(starts, gap.stop)]:
                if start < first:
                    self._later[start] = first
                start = self.ranges[first].stop
            if start < gap.stop:
                self._later[start] = gap.stop
