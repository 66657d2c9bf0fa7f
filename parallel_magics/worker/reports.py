"""Sends a chunk's results, output and errors to the kernel."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Protocol

from parallel_magics.errors import CannotSend, ParallelError, hide_our_frames, tell_of_fault
from parallel_magics.system.pauses import pause, stretched
from parallel_magics.telemetry.gpu_memory import own_figures
from parallel_magics.telemetry.lanes import Lane, Stage
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.text import glance
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.pickling import Packed, pack, pack_flat
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker import actions
from parallel_magics.worker.messages import Report, RunChunk
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.session import ChunkResults, Session

INTERVAL = 0.1
_FIGURES_INTERVAL = 1.0

# Returns statistics of this worker's data loaders. `loaders/` replaces it when it starts to watch this worker.
describe_loaders: Callable[[], list[dict[str, Any]]] = list


def _cpu_seconds() -> float:
    """Return the CPU time of this process and its ended children, by which the kernel tells work from waiting."""
    return time.process_time() + sum(os.times()[2:4])


class Reporter:
    """Sends the reports of one chunk. The main thread and the reporter thread share it, under `ReporterThread.lock`."""

    def __init__(self, channel: Channel, session: Session, command: RunChunk, page: Page) -> None:
        self._channel, self._session, self._command, self._page = channel, session, command, page
        self.lane = page.lanes[command.lane]
        self.items: Any = ()
        self.failed = False
        self.begin(command.start, mutable=False)

    def begin(self, start: int, mutable: bool) -> ChunkResults:
        """Start a new `ChunkResults` at item `start`, and return it."""
        self.start, self.work, self._sent = start, ChunkResults(running=self.lane.cells, mutable=mutable), 0
        self.work.checked = -1 if self._session.changes.unchecked else 0
        self.stuck = False  # the reporter thread could not send a result, and leaves it to the main thread
        self.since, self._cpu = time.perf_counter(), _cpu_seconds()
        return self.work

    @property
    def has_sent(self) -> bool:
        """Whether some of the chunk's results have gone to the kernel, so that the worker no longer has them all."""
        return self._sent > 0

    def describe(self, index: int) -> None:
        """Write a description of the running item to the worker's `Page`, for the monitor."""
        position = index - self._command.origin
        if index != self._page.described and 0 <= position < len(self.items):
            self._page.begin_item(index, glance(self.items[position]))

    def interim(self, at_once: bool) -> None:
        """Send the results and output so far, if a report is due or `at_once` is set."""
        if (time.perf_counter() - self.since < INTERVAL and not at_once) or self.stuck:
            return
        done = max(self._sent, min(self.work.done, self.work.ready))
        try:
            self._send(done, self._pack(done))
        except BaseException:
            self.stuck = True
            self.lane.set_packing(False)

    def flush(self, error: BaseException | None = None, ended: bool = False, unloaded: Stage | None = None) -> None:
        """Send all finished results. A result that cannot be sent fails only its own item."""
        done, self.stuck = self.work.done, False
        while True:
            try:
                packed = self._pack(done)
                break
            except CannotSend as whole:
                position, fault = self._first_unsendable(done, whole)
                self._send(position, self._pack(position), fault)
        self._send(done, packed, error, ended, unloaded)

    def flush_briefly(self) -> bool:
        """Send the finished results as a compact `Brief`. Return False if a full report is needed instead.

        This is for `Pool` and `Executor` calls, which send each result as soon as it is ready.
        """
        work, first, now = self.work, self._sent, time.perf_counter()
        values = work.values[first : work.done]
        if self._session.spec.checks_changes or capture.has_events or not all_flat(values):
            return False
        if values:
            self._page.count(len(values))
            self._channel.send((self._command.job, self._command.lane, self.start + first, values, now - self.since))
            work.values[first : work.done] = [None] * len(values)
            self._sent, self.since = work.done, now
        return True

    def _pack(self, stop: int, first: int | None = None) -> Packed | None:
        """Pickle the values of the items from `first` (by default the first unsent one) to `stop`, if there are any."""
        work, first = self.work, self._sent if first is None else first
        if first >= stop:
            return None
        values = work.values[work.end_of(first) : work.end_of(stop)]
        if all_flat(values, besides=work.own_types):
            return pack_flat(values)
        session = self._session
        self.lane.set_packing(True)  # stays set if pickling kills the process, which shows the kernel the cause
        started = time.perf_counter()
        packed = pack(values, session.packing(not work.as_copies), lambda: session.task.label_values(values))
        session.bookkeeping += time.perf_counter() - started
        return packed

    def _first_unsendable(self, done: int, whole: CannotSend) -> tuple[int, CannotSend]:
        """Return the position of the first result that cannot be sent, and its error."""
        for position in range(self._sent, done):
            try:
                self._pack(position + 1, position)
            except CannotSend as error:
                return position, error
        return self._sent, whole

    def _send(
        self,
        done: int,
        packed: Packed | None,
        error: BaseException | None = None,
        ended: bool = False,
        unloaded: Stage | None = None,
    ) -> None:
        """Send a full report, unless there is nothing to say, and release the values that were sent."""
        work, command, segment, events = self.work, self._command, Segment(), capture.take()
        if not (ended or packed or events or error is not None or self._session.changes.has_news):
            return
        first, now, cpu = self._sent, time.perf_counter(), _cpu_seconds()
        self.lane.set_packing(error is not None)
        report = Report(
            job=command.job,
            lane=command.lane,
            start=self.start + first,
            done=done - first,
            values=packed.seal(segment) if packed else None,
            events=events,
            seconds=time.perf_counter() - self.since,
            cpu_seconds=cpu - self._cpu,
            time=time.perf_counter(),
            last_began=self._page.since,
            ended=ended,
            failure=None if error is None else pack_error(error, self._session).seal(segment),
            unloaded=unloaded,
            halted=work.halted and packed is not None and done == work.done,
            is_checked=done <= work.checked,  # read before the findings, which a concurrent check adds to
            findings=self._session.findings(),
        )
        self.lane.set_packing(False)
        self._page.count(report.done)
        if ended:  # first, so that no worker is seen busy after its job has returned
            self._page.activate(None)
        self._channel.send(report, [segment])
        if packed:
            low, high = work.end_of(first), work.end_of(done)
            work.values[low:high] = [None] * (high - low)
        if packed or error is not None:
            self._sent, self.since, self._cpu = done + (error is not None), now, cpu
            self.failed |= error is not None


def pack_error(error: BaseException, session: Session) -> Packed:
    """Pickle an exception, replacing any parts that cannot be sent. As a last resort, send its text."""
    hide_our_frames(error)
    how = session.packing(with_items=False)
    for _ in range(2):
        try:
            return pack(error, how, lambda: {"exception": error})
        except CannotSend:
            _strip(error, lambda value: pack(value, how, dict))
    stand_in = ParallelError("".join(traceback.format_exception_only(error)).strip())
    return pack(stand_in.with_traceback(error.__traceback__), how, dict)


def _strip(error: BaseException, try_packing: Callable[[object], object]) -> None:
    """Replace the parts of an exception that cannot be sent by their `repr`."""

    def sendable(value: object) -> object:
        try:
            try_packing(value)
        except CannotSend:
            return repr(value)
        return value

    error.args = tuple(map(sendable, error.args))
    vars(error).update({name: sendable(value) for name, value in vars(error).items()})
    for link in ("__cause__", "__context__"):
        if isinstance(sendable(linked := getattr(error, link)), str):
            setattr(error, link, ParallelError(repr(linked)).with_traceback(linked.__traceback__))


class Reporting(Protocol):
    """What the reporter thread reports on: a chunk, or a whole cell."""

    lane: Lane

    def describe(self, index: int) -> None:
        """Write a description of the running item to the worker's `Page`, for the monitor."""

    def interim(self, at_once: bool) -> None:
        """Send the results and output so far, if a report is due or `at_once` is set."""


class ReporterThread:
    """A thread that sends finished results and live output, and samples the stack, while a slow item runs."""

    def __init__(self, page: Page) -> None:
        self.lock = threading.Lock()
        self._page, self._has_statistics = page, False
        self._reporter: Reporting | None = None
        self._awake = threading.Event()
        page.stacks.answer_signals(threading.Thread(target=self._run, name="parallel-magics reporter", daemon=True))

    def attend(self, reporter: Reporting) -> None:
        """Start reporting periodically through `reporter`."""
        self._reporter = reporter
        if not self._awake.is_set():
            self._awake.set()

    def dismiss(self) -> None:
        """Stop reporting, after any report in progress."""
        with self.lock:
            self._reporter = None

    def _run(self) -> None:
        """Report every `INTERVAL` seconds while there is a reporter, and sleep until `attend` otherwise."""
        due = 0.0
        while self._awake.wait():
            pause(time.sleep, stretched(INTERVAL, 4 * INTERVAL))  # the kernel waits for these reports
            actions.reporter_turns[0] += 1
            self._awake.clear()  # clear before reporting, so that no call of `attend` is missed
            try:
                self.report()
                if not self._reporter or time.perf_counter() >= due:
                    due = time.perf_counter() + _FIGURES_INTERVAL
                    self._write_statistics()
            except Exception as error:
                tell_of_fault("the thread by which a worker reports", error)

    def _write_statistics(self) -> None:
        """Write the statistics of this worker's GPU memory and data loaders to its `Page`."""
        figures = own_figures() | ({"loaders": loaders} if (loaders := describe_loaders()) else {})
        if figures or self._has_statistics:
            self._page.write_figures(figures)
        self._has_statistics = bool(figures)

    def report(self, at_once: bool = False) -> None:
        """Record the running item and a stack sample, and send an interim report if one is due."""
        with self.lock:
            if self._reporter:
                self._awake.set()
                self._reporter.describe(running := self._reporter.lane.running)
                self._page.stacks.take_sample(running)
                self._reporter.interim(at_once)
