"""Keeps the workers supplied with a job's chunks, as far as its consumer has room."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable

from parallel_magics.jobs.input import pace
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.ledger import Ledger
from parallel_magics.jobs.throttle import Throttle
from parallel_magics.options import Options
from parallel_magics.pool.accounts import Cargo, RunAccount
from parallel_magics.pool.engine import Engine
from parallel_magics.pool.events import Chunk
from parallel_magics.pool.modules import own_modules
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.transfer.segment import Segment

_TURN = 0.02  # seconds that one `top_up` may spend on items that are found in the store
_MOST_KEPT, _MOST_KEPT_BYTES = 256, 1 << 20  # limits on a packet, while items keep being found in the store
_LATENCY = 0.02  # the most seconds from sending an item to its start, in a worker that is ready


class Supply:
    """Reads packets from the feed into the ledger and submits them to the pool, with any items that must run again."""

    def __init__(
        self,
        engine: Engine,
        account: RunAccount,
        ledger: Ledger,
        options: Options,
        speed: pace.Pace,
        on_packet: Callable[[Packet], object],
        throttle: Throttle,
    ) -> None:
        self._engine, self._account, self._ledger, self._feed = engine, account, ledger, ledger.feed
        self._options, self._pace, self._on_packet = options, speed, on_packet
        self._throttle = throttle
        if throttle.interval:
            self._options = dataclasses.replace(options, chunk=1)
        self.opened = False  # the pool has been told of the job
        self._began = time.perf_counter()
        self.halted = False  # nothing more is sent
        self.packing = 0.0  # seconds that the kernel has spent packing items
        self._again: deque[tuple[int, int]] = deque()  # the index and attempt of items to send one by one
        self._whole: list[Chunk] = []  # chunks to send again unchanged
        self._modules_checked = 0
        self.sift: Callable[[Packet], list[int]] | None = None  # returns the items that are not in the store
        self._kept = 0  # how many items to take next, while all are found in the store
        self.is_reading_kept = False  # there is more to read from the store, so the run must not sleep

    def send_alone(self, items: range, attempt: int) -> None:
        """Queue these items to be sent again, each packed by itself, so that a fault points to one item."""
        self._again += ((index, attempt) for index in items)

    def send_again(self, chunk: Chunk) -> None:
        """Queue a chunk to be sent again as it is, by the next `top_up`."""
        self._whole.append(chunk)

    def send_nothing(self) -> None:
        """Submit a chunk with no items, so that a worker gets the job and can answer questions about it."""
        self._submit([self._chunk(range(0), 1, Cargo([], Segment(), first_object=0, length=0), attempt=0)])

    def top_up(self, end: float) -> None:
        """Send chunks until the workers have enough. No item from `end` on is sent."""
        feed, options, self.is_reading_kept = self._feed, self._options, False
        if not self._engine.is_local:
            self._account.items_left = self._items_left()
        if self.halted or not (self._again or self._whole or (not feed.ended and end == math.inf)):
            return
        self._pace.workers = self._engine.size_for(self._pace.workers)
        chunks, self._whole, started = [each for each in self._whole if each.start < end], [], time.perf_counter()
        wanted = self._pace.chunks_wanted(started - self._began) - self._chunks_out
        if is_paced := bool(self._throttle.interval or self._throttle.wait):
            wanted = int(self._may_start())
        while self._again and len(chunks) + is_paced <= wanted:
            index, attempt = self._again.popleft()
            if index < end:
                cargo = self._ledger.packet_of(index).cargo_of(index)
                chunks.append(self._chunk(range(index, index + 1), 1, cargo, attempt))
        wanted -= len(chunks)
        while wanted > 0 and not feed.ended and end == math.inf and (room := self._room()):
            remaining = None if feed.total is None else max(0, feed.total - feed.taken)
            count = min(room, options.chunk or self._pace.chunk_size(remaining))
            largest = self._pace.largest_block or (None if self._ledger.packets else 1)
            if not (self._account.spec.checks_changes or self._account.spec.eager):
                feed.least_block = self._pace.quick_block
            if not (packet := self._take(max(count, min(room, self._kept)), largest)):
                break
            if not self._enter(packet):
                break
            if self.sift and not self._is_all_to_run(packet, count, self.sift(packet)):
                self.is_reading_kept = time.perf_counter() - started > _TURN
                if self._again or self.is_reading_kept:
                    break
                continue
            chunks.append(self._chunk(range(packet.start, packet.stop), packet.block, packet.cargo(), attempt=0))
            wanted -= 1
            if time.perf_counter() - started > 0.001:  # packing is slow, so do not keep the workers waiting
                self._submit(chunks)
                if feed.slow:
                    return
        self._submit(chunks)
        if wanted > 0 and self._again and self.sift and not is_paced:
            self.top_up(end)

    @property
    def _chunks_out(self) -> int:
        """How many of this job's chunks are in the pool."""
        return self._engine.chunks_of(self._account) if self.opened else 0

    def _items_left(self) -> int:
        """Estimate the number of items left, so that a cluster can scale. Each chunk in the pool counts as one.

        An input of unknown length is assumed to have as many items left as have been taken.
        """
        feed = self._feed
        untaken = 0 if feed.ended else max(1, feed.taken if feed.total is None else feed.total - feed.taken)
        return untaken + self._chunks_out

    def _is_all_to_run(self, packet: Packet, count: int, missing: list[int]) -> bool:
        """Return whether the packet can be sent whole: none of it is in the store, and it has at most `count` items.

        Otherwise queue the `missing` items to be sent one by one.
        """
        length = len(packet.items)
        self._kept = 0 if missing else min(2 * length, _MOST_KEPT, length * _MOST_KEPT_BYTES // (packet.size or 1))
        if len(missing) == length <= count:
            return True
        self._again += ((index, 0) for index in missing)
        return False

    def _may_start(self) -> bool:
        """Return whether a throttled job may send an item now.

        The item must be able to start at once, since several that waited for a worker would start together.
        """
        throttle, engine, account = self._throttle, self._engine, self._account
        if not (self._again or self._feed.peek()):
            return True  # it only finds the end
        if throttle.wait or (sent := self._chunks_out) >= self._pace.workers:
            return False
        begun = (
            self._ledger.done - self._ledger.kept + self._ledger.retries
        )  # an estimate, since a remote worker's lanes are reported too late
        if sent and engine.is_local:
            starting = (Stage.SHARED, Stage.ITEMS)
            begun = sum(engine.survey(lambda _, at: bool(at and at.job == account.id and at.stage not in starting)))
        return sent - begun <= _LATENCY / (throttle.interval or math.inf)

    def _take(self, count: int, largest_block: int | None) -> Packet | None:
        """Read about `count` items from the input into a new packet in the ledger. Return None if there are none."""
        feed, exact = self._feed, self._options.chunk is not None
        if not (size := feed.measure(count, exact, largest_block)):
            return None
        packet = Packet(start=feed.taken, block=size[0], shared=self._account.shared)
        self._ledger.take(packet, lambda: feed.fill(packet, size[1], exact))
        return packet if packet.items else None

    def _enter(self, packet: Packet) -> bool:
        """Record a new packet's size and packing time, and return whether `on_packet` allows it to be sent."""
        self._pace.note_size(len(packet.items), packet.size)
        self.packing += packet.seconds
        return bool(self._on_packet(packet))

    def _chunk(self, items: range, block: int, cargo: Cargo, attempt: int) -> Chunk:
        return Chunk(
            job=self._account.id,
            start=items.start,
            stop=items.stop,
            origin=items.start,
            block=block,
            cargo=cargo,
            timeout=self._options.timeout,
            attempt=attempt,
        )

    def _submit(self, chunks: list[Chunk]) -> None:
        """Submit the chunks to the pool and empty the list. Warn of any of the user's modules that has been edited."""
        if not chunks:
            return
        if self._throttle.interval:
            self._throttle.note_start()
        if self.opened:
            self._engine.submit(chunks)
        else:
            self.opened = True
            self._engine.open(self._account, self._pace.workers, chunks)
        chunks.clear()
        if modules := self._account.shared.own_modules[self._modules_checked :]:
            self._modules_checked += len(modules)
            own_modules.warn_of_edits(modules)

    def _room(self) -> int:
        """Return how many more items may be taken now."""
        ledger, feed, chunk, workers = self._ledger, self._feed, self._options.chunk, self._pace.workers
        if not feed.bounded:
            return pace.MOST_AHEAD + (chunk or 0)
        if len(ledger.packets) > workers:
            files = sum(packet.segment.fd is not None for packet in ledger.packets) if ledger.bytes > 1 << 20 else 0
            if ledger.bytes > pace.MOST_BYTES_AHEAD or files > max(pace.MOST_PACKETS_WITH_FILES, workers):
                return 0
        room = max(0, self._pace.items_ahead(ledger.consumed, feed.stored) - (feed.taken - ledger.consumed))
        if chunk and not self._pace.window:  # never a short chunk, which would move the blocks
            return chunk if room or len(ledger.packets) <= workers else 0
        return room
