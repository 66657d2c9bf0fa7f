"""Runs a job's items concurrently in the kernel's threads or asyncio tasks. Nothing is copied."""

import itertools
import math
import operator
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from parallel_magics.backends.checks import reasons
from parallel_magics.backends.checks.conflicts import name_of
from parallel_magics.backends.threads import shared_data
from parallel_magics.backends.threads.calls import Attempt, AttemptState, ThreadWork
from parallel_magics.backends.threads.crew import Crew
from parallel_magics.backends.threads.files import CallAccesses
from parallel_magics.backends.threads.routing import Routing
from parallel_magics.backends.threads.turns import Turns
from parallel_magics.backends.threads.unfinished import UnfinishedCalls
from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import (
    ParallelError,
    ParallelWarning,
    UnsafeLoop,
    add_note,
    describe_item,
    hide_our_frames,
    warn,
)
from parallel_magics.jobs import failures
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.reporting.progress import counted
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.jobs.reporting.timeline import Span
from parallel_magics.jobs.run import Delivery, Flight, Kind, Run, RunSpec
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping
from parallel_magics.patches import Patches
from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.system import collector
from parallel_magics.telemetry import stalls
from parallel_magics.telemetry.text import glance
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.worker import accesses
from parallel_magics.worker.messages import LATER

_LEAST_AHEAD = 4096  # items that may finish while an earlier one holds a loop or a stream up
_MOST_STALLS_TOLD = 5
_TURN = 0.02  # seconds to spend at a time on items that the store already has
_LANES = 16  # rows in the timeline
_INDEX = operator.attrgetter("index")
_REUSED = "The input overwrites each item with the next, while threads still use it. Make it yield copies."
_ROWS_OUT_OF_TURN = (
    "Items {} and {} have used a dataframe out of turn while rows were added to it, so its rows may be in the wrong "
    "order.\nReturn each row from your function, and add it in the loop's body."
)


class ThreadRun(Run):
    """A run whose items are calls in threads or asyncio tasks.

    The thread that drives the job starts every call, so no call starts once a pause or a stop is known.
    """

    def __init__(self, spec: RunSpec, delivery: Delivery, work: ThreadWork) -> None:
        super().__init__(spec, delivery)
        publisher.start()
        self.shared = SharedData({})  # stays empty, since threads use the real objects
        self._work, self._limit, self._awaits = work, spec.options.io or 1, work.awaits
        self._crew, self._routing, self._inbox = Crew(), Routing(), SimpleQueue[Attempt]()
        self._queued: deque[Attempt] = deque()
        self._running: dict[int, Attempt] = {}  # by item index, the oldest first
        self._arrived: list[Attempt] = []  # ended calls that `catch_up` has yet to record
        self._latest: Attempt | None = None  # the last call that the throttle let start
        self._finished: dict[int, Attempt] = {}  # saved if a resume would drop their results
        self.failed_records: dict[int, list[Any]] = {}  # what each failed iteration had recorded
        self._usual, self._told = 0.0, set[int]()  # an item's usual seconds, and the items reported as stalled
        self._is_input_checked, self._has_told_of_rows = self.feed.stored, False
        self._turns = Turns(self.ledger.position, may_wait=not (work.awaits or shared_data.has_locks(work.helpers)))
        self._turns.running, self._patches, self._told_paths = self._running, Patches(), set[str]()
        work.listener = self._files = CallAccesses(self._turns, work.helpers)
        accesses.watch_in_kernel(self._patches, vars(sys.modules["__main__"]))
        shared_data.rewrite_helpers(work, self._turns, self._patches)
        self._is_reading_kept = False  # True if reading from the store paused only to let the job catch up

    def keep_in(self, keeping: Keeping) -> None:
        """Make each call save its own result to the store, so that one that ends after an interrupt is saved too."""
        super().keep_in(keeping)
        self._files.keeping = keeping
        records, turns = self._work.records, self._turns

        def put(call: Attempt, result: Any) -> None:
            """Save a call's result in the store. Its own thread or task calls this, even after the run has stopped."""
            values, halts = (call.values, bool(result)) if records else ([result], False)
            events = [each for each in call.events or () if each.kind != LATER]
            if turns.has_additions:  # the store cannot see them before their turn, and the kernel may die first
                keeping.note_side_effect("data that they share")
            keeping.put(call.packet, call.index, FinishedItem(values=values, events=events, halts=halts))

        self._work.on_return = put

    @property
    def where(self) -> str:
        """The closing line's phrase for where the items ran, such as "in 8 threads"."""
        return f"in {counted(self._limit, 'task' if self._awaits else 'thread')}"

    @property
    def item_seconds(self) -> float:
        return self._usual

    @property
    def unread(self) -> int:
        """How many calls have returned and are not yet in the ledger. The progress bar counts them as done."""
        return (
            0 if self._inbox.empty() else sum(c.outcome is AttemptState.RETURNED for c in list(self._running.values()))
        )

    @property
    def in_flight(self) -> int:
        """How many calls are running now, for the progress bar and the monitor."""
        return sum(call.outcome is AttemptState.PENDING for call in list(self._running.values()))

    def flights(self, stalled: bool) -> Iterator[Flight]:
        """Yield the running calls, oldest first, to show the user their stacks. `stalled` picks the overdue ones."""
        least = stalls.patience(self._usual, may_be_meant=True) if stalled else 0
        for call in list(self._running.values()):
            if (seconds := time.perf_counter() - call.started) < least:
                return
            if call.outcome is AttemptState.PENDING:
                yield Flight(index=call.index, item=call.packet.item(call.index), seconds=seconds, frames=call.stack())

    def _advance(self) -> None:
        """Collect the calls that have ended, check for timeouts and stalls, and start further calls."""
        self._routing.renew()
        with Uninterrupted():
            self.catch_up()
        self._turns.advance(self.ledger.position)
        self._warn()
        if first := next(iter(self._running.values()), None):
            self._look_at(first)
        deadline = time.perf_counter() + _TURN
        while self._has_room and (self._queued or self._take()) and not self.throttle.wait:
            self._is_reading_kept = not self._queued and time.perf_counter() > deadline
            if self._is_reading_kept:
                return
            with Uninterrupted(), collector.Paused():
                self._start_some()
        if not self._queued and self.throttle.wait:  # notice the end of the input without waiting for the throttle
            self._take()

    @property
    def _has_room(self) -> bool:
        """Whether another call may start.

        A retry of the earliest item may exceed the limit, since all the other calls may be waiting for it.
        """
        is_due = bool(self._queued) and self._queued[0].index == self.ledger.position
        return len(self._running) < self._limit or (is_due and any(each.is_waiting for each in self._running.values()))

    def _warn(self) -> None:
        """Warn of the files that calls have used in the wrong order, for the first few paths, and of dataframes."""
        if (items := self._turns.grown_out_of_turn) and not self._has_told_of_rows:
            self._has_told_of_rows = True
            warn(ParallelWarning(_ROWS_OUT_OF_TURN.format(*items)))
        while self._files.too_late:
            conflict = self._files.too_late.popleft()
            if conflict.path not in self._told_paths and len(self._told_paths) < reasons.MOST_CONFLICTS_TOLD:
                self._told_paths.add(conflict.path)
                warn(reasons.out_of_turn(conflict))

    def finish(self) -> None:
        super().finish()
        self._warn()

    @property
    def remark(self) -> str:
        """The closing line's note that calls had to take turns at a file, or an empty string."""
        return reasons.remark_on_turns(name_of(path)) if (path := self._files.shared_path) else ""

    def poll(self) -> None:
        """Give any tasks a turn of the event loop, and keep the run going without blocking."""
        if self._awaits:
            self._turn(lambda: False, 0)
        self.attend()

    def _turn(self, until: Callable[[], object], seconds: float) -> None:
        """Run the event loop for a while. If the code around the job is cancelled, cancel the job's tasks too."""
        try:
            _event_loop().turn(until, seconds)
        except sys.modules["asyncio"].CancelledError:
            for call in [each for each in self._running.values() if hasattr(each.runner, "cancel")]:
                self._running.pop(call.index).runner.cancel()
            raise

    def _wait(self) -> None:
        """Wait briefly for a call to end or time out. For tasks, run the event loop meanwhile."""
        seconds, self._is_reading_kept = 0 if self._is_reading_kept else self.nap, False
        if self.options.timeout and (first := next(iter(self._running.values()), None)):
            seconds = max(0, min(seconds, first.started + self.options.timeout - time.perf_counter()))
        if self._awaits:
            with collector.Paused():  # each burst of tasks would set off a collection of all that is loaded
                self._turn(self._inbox.qsize, seconds)
        else:
            with suppress(Empty):
                self._arrived.append(self._inbox.get(timeout=seconds))

    def _take(self) -> bool:
        """Queue further items, and return whether any were read. An iterator is read only as far as calls can start."""
        feed, ledger = self.feed, self.ledger
        count = self._limit if feed.stored and not feed.outgoing else self._limit - len(self._running)
        if feed.bounded:
            window = self.delivery.window or max(_LEAST_AHEAD, 4 * self._limit)
            count = min(count, window - (feed.taken - ledger.consumed))
        if feed.ended or self.end < math.inf or count <= 0:
            return False
        packet = Packet(start=feed.taken, block=1, shared=self.shared)
        count = count if self._is_input_checked and not self.throttle.interval else 1
        ledger.take(packet, lambda: feed.fill_unpacked(packet, count))
        if packet.items and not self._is_input_checked:
            self._check_input(packet.items[0])
        to_run = self.keeping.sift(packet) if self.keeping else range(packet.start, packet.stop)
        self._queued += [Attempt(packet, index, 0) for index in to_run]
        return bool(packet.items)

    def _check_input(self, item: Any) -> None:
        """Raise if reading the next item changes this one, as when the input reuses a buffer."""
        self._is_input_checked = True
        if not all_flat([item]):
            watch = Watch().add([item])
            self.feed.peek()
            if watch.changed():
                raise (UnsafeLoop if self.delivery.kind is Kind.LOOP else ParallelError)(_REUSED)

    def _start_some(self) -> None:
        """Start queued calls while there is room, reusing those that a stopped run has left."""
        running, queued, throttle, unfinished_calls = (
            self._running,
            self._queued,
            self.throttle,
            self.ledger.unfinished_calls,
        )
        loop = _event_loop().current() if self._awaits else None
        while queued and self._has_room:
            call = queued.popleft()
            if call.index >= self.end or (self.error and not self.delivery.ordered):
                continue
            earlier = unfinished_calls.take(call, self._work) if isinstance(unfinished_calls, UnfinishedCalls) else None
            packet, call = call.packet, earlier or call
            call.packet, call.inbox, call.started = packet, self._inbox, time.perf_counter()
            running[call.index] = call
            if earlier:
                self._awaits |= call.runner is not None and type(call.runner) is not int
                self._arrived += [call] * (call.outcome is not AttemptState.PENDING)
                continue
            if loop:
                call.runner = loop.create_task(call.run_as_task(self._work))
            else:
                self._crew.start(call, self._work)
            if throttle.interval:
                throttle.note_start()
                self._latest = call
                return

    def _retry(self, items: range, attempt: int) -> None:
        self._queued.extendleft(Attempt(self.ledger.packet_of(index), index, attempt) for index in items)

    def catch_up(self) -> None:
        """Record the calls that have ended, and start a task for each coroutine that a thread has returned."""
        arrived, self._arrived, returned = self._arrived, [], []
        arrived += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        self._crew.busy.difference_update(arrived)
        for call in arrived:
            # Skip a call that has timed out or was cancelled.
            if self._running.get(call.index) is not call or call.outcome is AttemptState.PENDING:
                continue
            if call.outcome is AttemptState.AWAITS:
                self._awaits, call.outcome = True, AttemptState.PENDING
                call.runner = _event_loop().current().create_task(call.run_as_task(self._work, call.result))
                continue
            del self._running[call.index]
            if call.events:
                self.output.add(call.take_events())
            if call.outcome is AttemptState.RETURNED:
                returned.append(call)
                if self.throttle.interval and call is self._latest and self._work.is_idle(call):
                    self.throttle.take_back()
            else:
                self._fail(call, call.result)
        while self._turns.late_events:
            event = self._turns.late_events.popleft()
            self.output.pending[event.item].appendleft(event)
        self._enter(returned)
        if earliest := self._running.get(self.ledger.position):
            self.output.add(earliest.take_events())

    def _enter(self, returned: list[Attempt]) -> None:
        """Add the calls' results to the ledger, with consecutive items in one result range."""
        returned.sort(key=_INDEX)
        for (packet, _), group in itertools.groupby(enumerate(returned), lambda e: (e[1].packet, e[1].index - e[0])):
            calls = [call for _, call in group]
            first, values = calls[0], [call.result for call in calls]
            if self._work.records:
                for call in itertools.compress(calls, values):
                    self.stop(call.index + 1, None)
                values = [value for call in calls for value in call.values]
            self.ledger.add_values(packet, first.index, values, count=len(calls))
            seconds = max(0, first.ended - first.started)
            self._usual += (seconds - self._usual) * (0.2 if self._usual else 1)
            self._chart(first, len(calls), failed=False)
        if self._work.varies and returned:
            self._finished.update({call.index: call for call in returned})
            while self._finished and (oldest := next(iter(self._finished))) < self.ledger.position:
                del self._finished[oldest]

    def _fail(self, call: Attempt, error: BaseException) -> None:
        """Handle what a call has raised: abort for an interrupt in a task, and otherwise fail the item."""
        self._chart(call, 1, failed=True)
        if isinstance(error, KeyboardInterrupt) and self._awaits:  # the interrupt came during this task
            self.abort(error)
            return
        hide_our_frames(error)
        name = describe_item(call.index, call.packet.item(call.index))
        if not isinstance(error, Exception):
            error = failures.left_call(error, name)
        elif call.outcome is AttemptState.RAISED:
            add_note(error, f"Raised by {name}.")
            if self.options.errors == "raise":
                self.failed_records[call.index] = call.values
        self.fail(call.index, error, call.attempt)

    def _chart(self, call: Attempt, items: int, *, failed: bool) -> None:
        """Add the call to the job's timeline."""
        text, ended = glance(call.packet.item(call.index)), max(call.started, call.ended or time.perf_counter())
        outcome = "failed" if failed else "finished"
        self.ledger.timeline.add(Span(call.index % _LANES, call.started, ended, call.index, items, text, outcome))

    def _look_at(self, oldest: Attempt) -> None:
        """Give up the calls that have run past their timeout, and report those that have stalled."""
        timeout, now = self.options.timeout or math.inf, time.perf_counter()
        most_told = _MOST_STALLS_TOLD if self._usual else 1  # until a call has finished, a long time may be normal
        if now - oldest.started >= timeout:
            with Uninterrupted():
                for call in [each for each in self._running.values() if now - each.started >= timeout]:
                    self._give_up(call, timeout)
        elif now - oldest.started > stalls.LEAST_SECONDS and len(self._told) < most_told:
            for flight in itertools.islice(self.flights(stalled=True), most_told):
                if flight.index not in self._told and len(self._told) < most_told:
                    self._told.add(flight.index)
                    self.tell(failures.stalled_call(flight, self.delivery))

    def _give_up(self, call: Attempt, timeout: float) -> None:
        """Fail a call that has timed out. A task is cancelled, but a thread cannot be stopped and runs on."""
        frames, runner = call.stack(), call.runner
        if call.outcome is AttemptState.PENDING:
            del self._running[call.index]
            if hasattr(runner, "cancel"):
                runner.cancel()
            self.output.add(call.take_events())
            item = call.packet.item(call.index)
            error = failures.given_up(call.index, item, timeout, frames, goes_on=not hasattr(runner, "cancel"))
            self._chart(call, 1, failed=True)
            self.fail(call.index, error, call.attempt)

    def halt(self, hurried: bool) -> None:
        """Collect the calls that have ended, and chart the others as stopped. Those are left to run on."""
        with Uninterrupted():
            self.catch_up()
        for call in itertools.islice(list(self._running.values()), _LANES):
            self.chart_stopped(call.index % _LANES, call.index, call.started)

    def close(self) -> None:
        """Release the threads, undo the patches, and leave the unfinished calls in the ledger for a resume."""
        self._crew.dismiss()
        self._turns.close()
        self._patches.undo()
        self._routing.close()
        self.delivery.on_wait = self.delivery.on_failure = do_nothing
        ledger, earlier = self.ledger, self.ledger.unfinished_calls
        is_same = isinstance(earlier, UnfinishedCalls) and earlier.identity == self._work.identity
        calls = (earlier.calls if is_same else {}) | self._finished | self._running  # type: ignore[union-attr]
        owed = {index: call for index, call in calls.items() if index >= ledger.position}
        owed = {index: call for index, call in owed.items() if index not in ledger.failures}
        if calls:
            ledger.unfinished_calls = UnfinishedCalls(self._work, owed) if owed else None


def _event_loop() -> Any:
    """Import `event_loop` on demand, since asyncio is slow to import and a job of threads does not need it."""
    from parallel_magics.backends.threads import event_loop

    return event_loop
