"""Where each item of a job stands. It outlives a stop, so that the job can be resumed."""

import bisect
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from parallel_magics.errors import Failure
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.reporting.output import Pending
from parallel_magics.jobs.reporting.timeline import Timeline
from parallel_magics.transfer.pickling import Parcel
from parallel_magics.transfer.segment import Segment


@dataclass(eq=False)
class Piece:
    """Successive items that have finished, or one that has failed and is let pass."""

    start: int
    stop: int
    packet: Packet | None  # None for a failure of the input
    parcel: Parcel | None = None  # until it is opened
    memory: memoryview | None = None
    values: Any = None
    failure: Failure | None = None
    attempt: int = 0
    size: int = 0


class Ledger:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.packets: list[Packet] = []  # taken, and not yet consumed
        self.pieces: dict[int, Piece] = {}  # not yet consumed
        self.failures: dict[int, Failure] = {}
        self.forgotten_failures = 0  # a pool's, which their callers have been given
        self.timeline = Timeline()
        self.output: Pending = defaultdict(deque)
        self.position = 0  # every item before this has been consumed
        self.done = 0  # how many have finished
        self.consumed = 0
        self.bytes = 0
        self._earlier: set[Packet] = set()
        self._later: dict[int, int] = {}  # the bounds of what was consumed out of order

    def packet_of(self, index: int) -> Packet:
        return self.packets[bisect.bisect(self.packets, index, key=lambda packet: packet.start) - 1]

    def is_open(self, index: int) -> bool:
        return bool(self.packets) and self.packet_of(index).start <= index < self.packet_of(index).stop

    def held(self) -> list[Packet]:
        """With those from before a resume, whose results still wait."""
        return [*self.packets, *(packet for packet in self._earlier if packet.stop > self.position)]

    def add_packet(self, packet: Packet) -> None:
        self.packets.append(packet)
        self.bytes += packet.size

    def add(self, piece: Piece) -> None:
        self.pieces[piece.start] = piece
        self.bytes += piece.size
        self.done += 0 if piece.failure else piece.stop - piece.start

    def discard(self, piece: Piece) -> None:
        del self.pieces[piece.start]
        self.bytes -= piece.size
        self.done -= 0 if piece.failure else piece.stop - piece.start

    def open(self, piece: Piece) -> None:
        if piece.parcel and piece.packet:
            piece.values = piece.packet.open(piece.parcel, piece.memory)[0]
            piece.parcel = piece.memory = None

    def split(self, piece: Piece, at: int, offset: int) -> Piece:
        """Cut an open piece before item `at`, whose values begin at `offset`. Returns the second part."""
        rest = Piece(at, piece.stop, piece.packet, values=piece.values[offset:])
        self.pieces[at], piece.stop, piece.values = rest, at, piece.values[:offset]
        return rest

    def consume(self, piece: Piece) -> None:
        start, stop = piece.start, piece.stop
        del self.pieces[start]
        self.bytes -= piece.size
        self.consumed += stop - start
        self._later[start] = stop
        while self.position in self._later:
            self.position = self._later.pop(self.position)
        if packet := piece.packet:
            packet.settled += stop - start
            if packet.settled == len(packet.items) and packet in self.packets:
                self.bytes -= packet.size
                self.packets.remove(packet)

    def finished(self) -> list[Piece]:
        """The pieces that wait with results, opened. One that cannot be opened has not finished."""
        for piece in self.pieces.values():
            with suppress(Exception, SystemExit):
                self.feed.refresh(piece.packet) if piece.packet else None
                self.open(piece)
        return [piece for piece in self.pieces.values() if not (piece.failure or piece.parcel)]

    def pause(self) -> None:
        """The job has stopped. Items that can be packed anew need not hold on to shared memory."""
        self.feed.pause()
        for packet in self.packets if self.feed.stored else ():
            packet.parcels, packet.segment, packet.alone = [], Segment(), {}

    def reopen(self, piece: Piece) -> None:
        """Its items are owed again."""
        self.discard(piece)
        if piece.packet and piece.packet not in self.packets:  # it is from before a resume
            packet = Packet(
                piece.start, 1, piece.packet.shared, list(map(piece.packet.item, range(piece.start, piece.stop)))
            )
            bisect.insort(self.packets, packet, key=lambda each: each.start)

    def rewind(self, keep_results: bool = True, again: bool = False) -> None:
        """Make the feed give all that has not finished; with `again`, also the failures that were let pass."""
        kept = set(self.finished() if keep_results else ())
        for piece in [*self.pieces.values()]:
            if piece.packet and piece not in kept:
                self.reopen(piece)
        spans = [*self._later.items(), *((piece.start, piece.stop) for piece in self.pieces.values())]
        settled = {index for start, stop in spans if self.is_open(start) for index in range(start, stop)}
        owed = {
            index: self.feed.as_taken(packet, index)
            for packet in self.packets
            for index in range(max(packet.start, self.position), packet.stop)
            if index not in settled
        }
        if again:
            passed = {index: each.item for index, each in self.failures.items() if index not in self.feed.passed.places}
            passed = {index: item for index, item in passed.items() if index < self.feed.taken and index not in owed}
            self.consumed -= len(passed.keys() - self.pieces.keys())
            for index in passed.keys() & self.pieces.keys():
                del self.pieces[index]
            owed |= passed
        for index in [*owed, self.feed.taken]:
            self.failures.pop(index, None)
            self.output.pop(index, None)
        self._restart(self.feed.rewind(owed))

    def _restart(self, gaps: list[range]) -> None:
        """What the feed passes over has been consumed, unless it waits here."""
        starts = sorted(self.pieces)
        self.position, self._later, self.packets = min([self.feed.taken, *starts]), {}, []
        self._earlier = {piece.packet for piece in self.pieces.values() if piece.packet}
        self.bytes = sum(piece.size for piece in self.pieces.values())
        for gap in [range(self.position, self.feed.taken), *gaps]:
            start = gap.start
            for first in starts[bisect.bisect_left(starts, gap.start) : bisect.bisect_left(starts, gap.stop)]:
                if start < first:
                    self._later[start] = first
                start = self.pieces[first].stop
            if start < gap.stop:
                self._later[start] = gap.stop
