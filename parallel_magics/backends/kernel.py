"""The backend whose items run in this process: with `serial`, or inside a worker, so that processes do not multiply."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from parallel_magics.backends import kept_calls
from parallel_magics.backends.seeding import BorrowedGenerators
from parallel_magics.errors import add_note, describe_item, hide_our_frames
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.run import Delivery, Kind, Run, RunSpec
from parallel_magics.jobs.store.keeping import Keeping
from parallel_magics.patches import Patches
from parallel_magics.pool import interrupts
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker import accesses

_TURN = 0.05  # of running items, between two looks at the progress bar


class Enough(BaseException):
    """The work raises this once it has done the last item that is wanted, as at a loop's `break`."""


class KernelRun(Run):
    """A run that calls `work` on each item where the consumer would wait. Nothing is copied, and nothing read ahead."""

    def __init__(
        self, spec: RunSpec, delivery: Delivery, work: Callable[[Any], Any], seeding: BorrowedGenerators | None = None
    ) -> None:
        super().__init__(spec, delivery)
        self._work, self._seeding, self._nothing_shared = work, seeding, SharedData({})
        self._again: list[tuple[int, int]] = []  # an item and its attempt
        self._block_starts = range(0)  # of the items that a pool would have been sent together
        self._deadline, self._patches = 0.0, Patches()

    @property
    def where(self) -> str:
        return "in the kernel"

    def keep_in(self, keeping: Keeping) -> None:
        super().keep_in(keeping)
        accesses.watch_in_kernel(self._patches, keeping.work.namespace)

    def _advance(self) -> None:
        pass

    def _retry(self, items: range, attempt: int) -> None:
        self._again += ((index, attempt) for index in items)

    def _wait(self) -> None:
        self._deadline = 0 if self.delivery.kind is Kind.STREAM else time.perf_counter() + _TURN
        interrupts.checkpoint(self._end_turn)
        if self.keeping and not (self._again or self._resting or self.feed.ended):
            self._sift_next(self.keeping)
            return
        if self._resting or (self.throttle.wait and (self._again or self.feed.peek())):
            time.sleep(self.nap)
            return
        if self.throttle.interval and (self._again or self.feed.peek()):
            self._deadline = 0
            self.throttle.note_start()
        if self._again:
            index, attempt = self._again.pop(0)
            packet = self.ledger.packet_of(index)
            self._run(packet, index, attempt, lambda use: use(packet.item(index)), starts_block=True)
        elif not self.feed.ended:
            self._run_next()

    def _sift_next(self, keeping: Keeping) -> None:
        packet = Packet(start=self.feed.taken, block=1, shared=self._nothing_shared)
        self.ledger.take(packet, lambda: self.feed.fill_unpacked(packet, 1))
        self._again += ((index, 0) for index in keeping.sift(packet))

    def _end_turn(self) -> None:
        self._deadline = 0

    def _run_next(self) -> None:
        start, count, starts_block = self.feed.taken, sys.maxsize // 2, False
        if self._seeding:
            count, starts_block = self._left_of_block(start)
        packet = Packet(start=start, block=1, shared=self._nothing_shared)

        def read(use: Callable[[Any], bool]) -> None:
            self.ledger.take(packet, functools.partial(self.feed.read_into, packet, count, use))

        self._run(packet, start, 0, read, starts_block)
        if self._seeding:
            self.feed.note_kinds(packet.items)

    def _left_of_block(self, index: int) -> tuple[int, bool]:
        """How many items its block has from `index` on, and whether that is the first."""
        starts, chunk = self._block_starts, self.options.chunk
        if not starts.start <= index < starts.stop:
            block, count = self.feed.measure(chunk or 1, chunk is not None, sys.maxsize) or (1, 1)
            starts = self._block_starts = range(index, index + count, block)
        return min(starts.step - (index - starts.start) % starts.step, starts.stop - index), index in starts

    def _run(
        self,
        packet: Packet,
        start: int,
        attempt: int,
        give: Callable[[Callable[[Any], bool]], object],
        starts_block: bool,
    ) -> None:
        """`give` passes items to a function, one after another, for as long as that returns True."""
        work, values, now = self._work, list[Any](), time.perf_counter
        if self.keeping:
            work = kept_calls.around(work, self.keeping, packet, start, has_seed=bool(self._seeding))
        if self._seeding:
            work = self._seeding.around(work, start if starts_block else None, attempt)

        def use(item: Any) -> bool:
            values.append(work(item))
            return now() < self._deadline

        try:
            give(use)
        except Enough:
            values.append(None)
            self.stop(start + len(values), None)
        except Exception as error:
            index = start + len(values)
            hide_our_frames(error)
            add_note(error, f"Raised by {describe_item(index, packet.item(index))}.")
            self.fail(index, error, attempt)
        finally:
            if self._seeding:
                self._seeding.give_back()
            if values:
                self.ledger.add_values(packet, start, values)

    def close(self) -> None:
        self._patches.undo()
        if self._seeding:
            self._seeding.close()
