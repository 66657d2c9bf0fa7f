"""The backend that runs items one at a time in this process.

It is used with `serial`, after a setback that workers cannot retry, and inside a worker so that processes do not
multiply.
"""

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

_TURN = 0.05  # seconds of running items between two updates of the progress bar


class LeavesLoop(BaseException):
    """Raised by a `KernelRun`'s `work` to end the run after the current item, as at a loop's `break`."""


class KernelRun(Run):
    """A run that calls `work` on each item whenever the consumer waits. Nothing is copied or read ahead."""

    def __init__(
        self, spec: RunSpec, delivery: Delivery, work: Callable[[Any], Any], seeding: BorrowedGenerators | None = None
    ) -> None:
        super().__init__(spec, delivery)
        self._work, self._seeding, self._nothing_shared = work, seeding, SharedData({})
        self._again: list[tuple[int, int]] = []  # (index, attempt) of items that were taken and must still run
        self._block_starts = range(0)  # where blocks would start in a pool's chunk, so that seeds match
        self._deadline, self._patches = 0.0, Patches()

    @property
    def where(self) -> str:
        """The words by which the job's closing line says where the items ran."""
        return "in the kernel"

    def keep_in(self, keeping: Keeping) -> None:
        """Attach a store, and start watching which files and environment variables the items use."""
        super().keep_in(keeping)
        accesses.watch_in_kernel(self._patches, keeping.work.namespace)

    def _advance(self) -> None:
        # Do nothing, since this must not block. Items run in `_wait`.
        pass

    def _retry(self, items: range, attempt: int) -> None:
        self._again += ((index, attempt) for index in items)

    def _wait(self) -> None:
        """Run items for a short time, since in this backend the waiting thread does the work."""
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
        """Take the next item, and queue it to run unless the store already has its result."""
        packet = Packet(start=self.feed.taken, block=1, shared=self._nothing_shared)
        self.ledger.take(packet, lambda: self.feed.fill_unpacked(packet, 1))
        self._again += ((index, 0) for index in keeping.sift(packet))

    def _end_turn(self) -> None:
        """Make `_wait` return after the current item, because an interrupt has arrived."""
        self._deadline = 0

    def _run_next(self) -> None:
        """Read and run new items until the time is up or, with a seed, until the block ends."""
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
        """Return how many items of the block remain from `index` on, and whether `index` starts the block."""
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
        """Run the items that `give` supplies, and record their results or failure in the ledger.

        `give` passes items to a function, one after another, for as long as that function returns True.
        """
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
        except LeavesLoop:
            values.append(None)
            self.stop(start + len(values), None)
        except Exception as error:
            self.raise_if_cancel(error)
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
