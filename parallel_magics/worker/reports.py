"""Turns a chunk's work into reports for the kernel."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Protocol

from parallel_magics.errors import CannotSend, ParallelError, hide_our_frames, tell_of_fault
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

describe_loaders: Callable[[], list[dict[str, Any]]] = list  # `loaders/` sets it, once it watches this worker


def _cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])


class Reporter:
    """Reports on one chunk. The main thread and the courier both call it, under the courier's lock."""

    def __init__(self, channel: Channel, session: Session, command: RunChunk, page: Page) -> None:
        self._channel, self._session, self._command, self._page = channel, session, command, page
        self.lane = page.lanes[command.lane]
        self.items: Any = ()
        self.failed = False
        self.begin(command.start, mutable=False)

    def begin(self, start: int, mutable: bool) -> ChunkResults:
        """New work, from this item on."""
        self.start, self.work, self._sent = start, ChunkResults(running=self.lane.cells, mutable=mutable), 0
        self.work.checked = -1 if self._session.changes.unchecked else 0
        self.stuck = False  # the courier could not send a result, and leaves it to the main thread
        self.since, self._cpu = time.perf_counter(), _cpu_seconds()
        return self.work

    @property
    def has_sent(self) -> bool:
        return self._sent > 0

    def describe(self, index: int) -> None:
        """Say on the page which item is running."""
        position = index - self._command.origin
        if index != self._page.described and 0 <= position < len(self.items):
            self._page.begin_item(index, glance(self.items[position]))

    def interim(self, at_once: bool) -> None:
        if (time.perf_counter() - self.since < INTERVAL and not at_once) or self.stuck:
            return
        done = max(self._sent, min(self.work.done, self.work.ready))
        try:
            self._send(done, self._pack(done))
        except BaseException:
            self.stuck = True
            self.lane.set_packing(False)

    def flush(self, error: BaseException | None = None, ended: bool = False, unloaded: Stage | None = None) -> None:
        """Send all that has finished. A result that cannot be sent fails alone."""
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
        """For a pool's own calls, each of whose results leaves at once. False if there is more to tell."""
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
        work, first = self.work, self._sent if first is None else first
        if first >= stop:
            return None
        values = work.values[work.end_of(first) : work.end_of(stop)]
        if all_flat(values):
            return pack_flat(values)
        session = self._session
        self.lane.set_packing(True)  # it stays set if this ends the process
        started = time.perf_counter()
        packed = pack(values, session.packing(not work.as_copies), lambda: session.task.label_values(values))
        session.bookkeeping += time.perf_counter() - started
        return packed

    def _first_unsendable(self, done: int, whole: CannotSend) -> tuple[int, CannotSend]:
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
            is_checked=done <= work.checked,  # read before the findings, which the look adds to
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
    """Whatever of the exception can be sent, is."""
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
    """What the courier reports on: a chunk, or a whole cell."""

    lane: Lane

    def describe(self, index: int) -> None: ...

    def interim(self, at_once: bool) -> None: ...


class ReporterThread:
    """A thread that sends finished results and live output, and samples the stack, while a slow item runs."""

    def __init__(self, page: Page) -> None:
        self.lock = threading.Lock()
        self._page, self._has_figures = page, False
        self._reporter: Reporting | None = None
        self._awake = threading.Event()
        page.stacks.answer_signals(threading.Thread(target=self._run, name="parallel-magics courier", daemon=True))

    def attend(self, reporter: Reporting) -> None:
        self._reporter = reporter
        if not self._awake.is_set():
            self._awake.set()

    def dismiss(self) -> None:
        with self.lock:
            self._reporter = None

    def _run(self) -> None:
        due = 0.0
        while self._awake.wait():
            time.sleep(INTERVAL)
            actions.reporter_turns[0] += 1
            self._awake.clear()  # before the look, so that no `attend` is missed
            try:
                self.report()
                if not self._reporter or time.perf_counter() >= due:
                    due = time.perf_counter() + _FIGURES_INTERVAL
                    self._write_figures()
            except Exception as error:
                tell_of_fault("the thread by which a worker reports", error)

    def _write_figures(self) -> None:
        figures = own_figures() | ({"loaders": loaders} if (loaders := describe_loaders()) else {})
        if figures or self._has_figures:
            self._page.write_figures(figures)
        self._has_figures = bool(figures)

    def report(self, at_once: bool = False) -> None:
        with self.lock:
            if self._reporter:
                self._awake.set()
                self._reporter.describe(running := self._reporter.lane.running)
                self._page.stacks.take_sample(running)
                self._reporter.interim(at_once)
