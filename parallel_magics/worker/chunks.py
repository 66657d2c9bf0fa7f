"""Runs the items of one chunk."""

import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from parallel_magics import system
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.page import Page
from parallel_magics.transfer import references
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.reducers import withheld
from parallel_magics.worker import accesses, actions
from parallel_magics.worker.debugging.debugger import debugger
from parallel_magics.worker.messages import VARIES, Action, RunChunk
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.reports import INTERVAL, Reporter, ReporterThread
from parallel_magics.worker.session import Runner, Session
from parallel_magics.worker.tries import repeats

_WORTH_A_LOOK = 0.005  # after a block that took more seconds than this, check for lost changes at once
_WORTH_A_COUNT = 0.0002  # a shorter block is unlikely to have written to disk
_BRIEF = 0.01  # a shorter chunk cannot have taken much memory


class ChunkRun:
    """Runs one chunk, block by block, until it ends, an item fails, or the kernel shortens or cancels it."""

    def __init__(
        self, command: RunChunk, session: Session, page: Page, channel: Channel, reporter_thread: ReporterThread
    ) -> None:
        self._command, self._session, self._lane, self._reporter_thread = (
            command,
            session,
            page.lanes[command.lane],
            reporter_thread,
        )
        self._page, self._reporter = page, Reporter(channel, session, command, page)
        self._interruptible, self._copies = False, list[Any]()
        self._block_seconds = _WORTH_A_COUNT  # how long the latest block took

    def interrupt(self, frame: FrameType | None) -> None:
        """Handle SIGINT: raise `KeyboardInterrupt` if this chunk was cancelled, and not only the other lane's."""
        if not (self._interruptible and self._lane.cancelled):
            return
        while frame:
            if frame.f_code.co_name == "_find_and_load":  # a half-imported library would spoil later jobs
                return
            frame = frame.f_back
        self._interruptible = False
        self._reporter.work.cutoff = self._reporter.work.done
        raise KeyboardInterrupt

    def run(self, prepare: Callable[[], Runner], memory: memoryview | None) -> None:
        """Load the job with `prepare`, run the chunk's items, and send the final report."""
        command, session, lane = self._command, self._session, self._lane
        numbers: dict[int, int] = {}
        error = unloaded = None
        capture.room = session.output_room
        if lane.claim(command.start):
            started = time.perf_counter()
            self._page.activate(command.lane)
            self._reporter_thread.attend(self._reporter)
            try:
                runner = prepare()
                lane.enter(Stage.ITEMS)
                items, copies = session.open_items(command.items, memory)
            except BaseException as raised:
                error, unloaded = (None, None) if lane.cancelled else (raised, lane.stage)
            else:
                numbers = references.number(
                    copies if session.spec.checks_changes else (), references.ITEMS, command.first_object
                )
                if numbers:
                    session.known.update(numbers)
                self._reporter.items, self._copies = items, copies
                error = self._run_items(runner, items, mutable=bool(numbers) and not session.changes.plain_items)
            lane.enter(Stage.RESULTS)
            self._reporter_thread.dismiss()
            # Free memory before reporting, or the next job would count it as used by its own items.
            if time.perf_counter() > started + _BRIEF:
                system.memory.heap.trim()
        self._reporter.flush(error, ended=True, unloaded=unloaded)
        capture.locate, session.output_room = None, capture.room
        for key in numbers:
            session.known.pop(key, None)
        session.changes.plain_items = None
        error = None  # break the reference cycle between the traceback and this frame

    def _run_items(self, runner: Runner, items: Any, mutable: bool) -> BaseException | None:
        """Run the items, continuing after failures if the job allows. Return the error that ends the chunk, if any."""
        reporter, start = self._reporter, self._command.start
        while True:
            with self._reporter_thread.lock:
                runner.begin(work := reporter.begin(start, mutable))
            capture.locate = self._locate
            try:
                self._run_blocks(runner, items)
                self._check(force=work.halted or bool(self._session.changes.plain_items))
                return None
            except BaseException as error:
                if self._lane.stage is not Stage.RUNNING:
                    raise  # e.g. an exit in a result's `__reduce__`; the kernel finds out which item caused it
                if self._lane.cancelled:
                    if self._session.changes.plain_items:
                        self._session.check(force=True)
                    return None
                # Displaying its figures may have failed after the item returned.
                work.cutoff = min(work.done, self._lane.running - start)
                self._check(force=not self._session.spec.tolerant)
                if self._session.spec.holds_failures:
                    debugger.hold((self._command.job, start + work.done), error, self._session.namespace)
                start += work.done + 1
                if not self._session.spec.tolerant or start == self._command.stop:
                    return error
                self._flush(error)

    def _check(self, force: bool = False) -> None:
        """Look for changes to shared data, since the kernel applies only results that such a check has covered.

        Without `force`, the session may put the check off, to limit the share of the time that checks take.
        """
        session, started = self._session, time.perf_counter()
        session.check(force or bool(session.spec.checks.shared_paths))  # another item may wait for this one
        session.bookkeeping += time.perf_counter() - started
        if not session.changes.unchecked:
            self._reporter.work.checked = self._reporter.work.done

    def _locate(self) -> tuple[int, int]:
        """Return the running item's index and number of values so far, by which its output is put in order."""
        running, work = self._lane.running, self._reporter.work
        return running, len(work.values) - work.end_of(min(running - self._reporter.start, work.done))

    def _flush(self, error: BaseException | None = None) -> None:
        """Send the finished results, and `error` if an item has failed, without ending the chunk."""
        self._lane.enter(Stage.RESULTS)
        with self._reporter_thread.lock:
            if error is not None or self._reporter.stuck or not self._reporter.flush_briefly():
                self._reporter.flush(error)

    def _listen(self) -> None:
        """Start recording the next block's accesses, side effects and edits to shared data."""
        session, running = self._session, self._reporter.work.running
        if session.spec.checks_changes:
            session.accesses.running, accesses.for_all_threads = running, session.accesses
            actions.listen(session.actions, running)
        if session.journal:
            session.journal.begin_block()

    def _report_traces(self, start: int) -> None:
        """Report the random draws, accesses and reads of a finished block, as events of its first item."""
        session, count = self._session, max(1, self._lane.running + 1 - start)
        capture.locate = lambda: (start, 0)
        session.generators.end(count)
        session.accesses.end_block()
        session.bookkeeping += session.journal.end_block() if session.journal else 0
        capture.locate = self._locate

    def _repeat(self, item: Any, index: int, count: int, most_seconds: float) -> None:
        """Run an item again, and leave it to the kernel if its result differs.

        Call this after the job's first block, which had `count` items. Nothing is repeated if they took more than
        `most_seconds` each.
        """
        session, reporter, started = self._session, self._reporter, time.perf_counter()
        if self._block_seconds < most_seconds * count and reporter.work.done and not reporter.has_sent:
            with self._reporter_thread.lock:
                if repeats.varies(session, item, index, reporter.work, self._copies):
                    session.actions.forbidden = Action(index, VARIES)
            session.bookkeeping += time.perf_counter() - started

    def _run_blocks(self, runner: Runner, items: Any) -> None:
        """Run the remaining items block by block, with the checks and reports that are due between blocks."""
        command, session, lane, reporter = self._command, self._session, self._lane, self._reporter
        start, origin, work, spec = reporter.start, command.origin, reporter.work, session.spec
        disk: actions.DiskWrites | None = None  # reused for successive blocks, since reading the counters is slow
        while not work.halted and (spec.tolerant or not reporter.failed) and lane.claim(start):
            stop = min(command.stop, start + command.block - (start - origin) % command.block)
            first, entered = not session.has_run, time.perf_counter()
            session.changes.unchecked = session.has_run = True
            work.ready = stop - reporter.start - 1
            session.generators.begin(start, command.attempt)
            if command.block == 1 or start == reporter.start:  # within longer blocks, the reporter thread updates this
                reporter.describe(start)
            counts_writes = spec.checks_changes and self._block_seconds >= _WORTH_A_COUNT
            waits = actions.Waits(session.actions) if first and spec.checks_changes else None
            disk = (disk or actions.DiskWrites(session.actions)) if counts_writes else None
            began = time.perf_counter()
            try:
                lane.enter(Stage.RUNNING)
                self._interruptible, debugger.lane = True, lane
                self._listen()
                if not lane.cancelled:  # the signal may have come already
                    withheld.forget_touches()
                    runner.run(items[start - origin : stop - origin], start)
                    withheld.raise_if_touched()
            finally:
                self._interruptible = False
                debugger.end_tracing()
                accesses.for_all_threads = None
                actions.listen(None, None)
                self._block_seconds = time.perf_counter() - began
                if waits:
                    waits.look()
                if disk:
                    disk.look(lane.running)
                self._report_traces(start)
                capture.settle()
                session.bookkeeping += time.perf_counter() - entered - self._block_seconds
            if first and spec.checks.repeats and spec.checks.repeats.item == start:
                self._repeat(items[start - origin], start, stop - start, spec.checks.repeats.seconds)
                disk = None
            lane.enter(Stage.BETWEEN)
            work.ready += 1
            if stop == command.stop or lane.cancelled:
                return
            is_due = spec.eager or reporter.stuck or time.perf_counter() - reporter.since > INTERVAL
            # Check now, since the next block may take long.
            if first or is_due or command.block == 1 or self._block_seconds > _WORTH_A_LOOK:
                self._check()
            if is_due or session.changes.has_news:
                self._flush()
                disk = None  # sending results may write to a file, which must not count as an item's write
            start = stop
