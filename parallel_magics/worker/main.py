"""A worker's main loop."""

import functools
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from parallel_magics import system
from parallel_magics.transfer import collector, references
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker import attached, context, displays, resident
from parallel_magics.worker.capture import capture
from parallel_magics.worker.imports import importer
from parallel_magics.worker.lanes import Lane, Lanes
from parallel_magics.worker.messages import Findings, Finish, Finished, Hello, Run
from parallel_magics.worker.reports import Courier, Reporter
from parallel_magics.worker.session import Runner, Session, Work
from parallel_magics.worker.streams import GLOBAL_SOURCES


def serve(link: int, lifeline: int, lanes: int) -> None:
    system.die_with_owner(lifeline)
    Lanes.record_crashes(lanes)
    resident.in_worker = True
    sys.meta_path.insert(0, importer)
    channel = Channel(socket.socket(fileno=link))
    channel.link.setblocking(True)
    worker = _Worker(channel, Lanes(lanes))
    capture.install()
    signal.signal(signal.SIGINT, worker.on_interrupt)
    channel.send(Hello(os.getpid()))
    with suppress(EOFError):
        while True:
            deliveries = channel.receive()
            while deliveries:
                worker.handle(*deliveries.pop(0))
    os._exit(0)


class _Worker:
    def __init__(self, channel: Channel, lanes: Lanes) -> None:
        self._channel, self._lanes = channel, lanes
        self._courier = Courier()
        self._follower = context.Follower()
        self._sessions: dict[int, Session] = {}
        self._unopened: dict[int, list[Any]] = {}  # shared data that came with a chunk which did not run
        self._active: Session | None = None
        self._interruptible: tuple[Lane, Work] | None = None

    def on_interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._interruptible is None or not self._interruptible[0].cancelled:
            return
        while frame:
            if frame.f_code.co_name == "_find_and_load":  # a half-imported library would spoil later jobs
                return
            frame = frame.f_back
        work, self._interruptible = self._interruptible[1], None
        work.cutoff = work.done
        raise KeyboardInterrupt

    def handle(self, message: Run | Finish, segments: list[Segment]) -> None:
        if isinstance(message, Run):
            self._run(message, segments)
            for job in message.closed:
                self._finish(Finish(job, reply=False))
        else:
            self._finish(message)

    def _activate(self, session: Session) -> None:
        if session is self._active:
            return
        if self._active:
            self._active.undo.close()
        self._active = None
        opening = session.opening
        kernel = context.load(opening.context)
        sys.modules["__main__"] = session.module
        importer.forget_hooks()
        capture.reset()
        capture.shows_figures = kernel.shows_figures
        displays.install()
        self._follower.follow(kernel, opening.threads)
        for module in GLOBAL_SOURCES:
            importer.when_imported(module, functools.partial(session.streams.add_global, module))
        for attachment in session.scope.attachments:
            attached.attach(attachment, session.undo)
        self._active = session

    def _run(self, order: Run, segments: list[Segment]) -> None:
        lane = self._lanes[order.lane]
        wanted = lane.claim(order.start)
        if order.opening:
            resident.keep_only(*order.opening.factories)
            self._sessions[order.job], self._unopened[order.job] = Session(order.opening), []
        session, work = self._sessions[order.job], Work(lane.cells)
        items_memory = segments.pop().map() if order.items_mapped else None
        shared_memory = segments.pop().map() if segments else None
        self._unopened[order.job] += [(parcel, shared_memory) for parcel in order.shares]
        reporter = Reporter(self._channel, session, order, work)
        numbers: dict[int, int] = {}
        error = None
        capture.room = session.output_room
        try:
            if wanted:
                runner = self._prepare(session, self._unopened[order.job])
                items, copies = session.open_items(order.items, items_memory)
                numbers = references.number(copies, references.ITEMS)
                session.known.update(numbers)
                work.mutable = bool(copies)
                runner.begin(work)
                self._run_blocks(session, runner, order, items, reporter, work)
                session.check()
        except BaseException as raised:
            error = None if lane.cancelled else raised
        self._courier.dismiss()
        reporter.final(error)
        capture.locate, session.output_room = None, capture.room
        for key in numbers:
            session.known.pop(key, None)
        error = None  # its frames hold this one

    def _prepare(self, session: Session, unopened: list[Any]) -> Runner:
        if session.broken:
            raise session.broken
        try:
            self._activate(session)
            with collector.Paused():
                while unopened:
                    session.share(*unopened.pop(0))
        except Exception as error:
            error.add_note("A worker raised this while it loaded the job's functions and data.")
            session.broken = error
            raise
        session.runner = session.runner or session.task.start(session)
        return session.runner

    def _run_blocks(
        self, session: Session, runner: Runner, order: Run, items: Any, reporter: Reporter, work: Work
    ) -> None:
        lane, start, origin = self._lanes[order.lane], order.start, order.origin
        capture.locate = lambda: (lane.running, len(work.values) - work.end_of(lane.running - order.start))
        reporter.since = time.perf_counter()  # loading is no part of an item's cost
        self._courier.attend(reporter)
        while start < order.stop and not (work.halted or reporter.stuck) and lane.claim(start):
            stop = min(order.stop, start + order.block - (start - origin) % order.block)
            first = not session.has_run
            session.unchecked = session.has_run = True
            work.ready = stop - order.start - 1
            session.streams.begin(start)
            try:
                self._interruptible = lane, work
                if not lane.cancelled:  # the signal may have come already
                    runner.run(items[start - origin : stop - origin], start)
            finally:
                self._interruptible = None
                session.streams.end()
                capture.settle()
            work.ready += 1
            if first and stop < order.stop:
                session.check()
            start = stop

    def _finish(self, order: Finish) -> None:
        session = self._sessions[order.job]
        segment, answer, findings = Segment(), None, Findings()
        if order.reply:
            session.check(force=True)
            findings = session.findings()
            if order.question is not None and session.runner:
                answer = session.runner.answer(order.question, segment)
        if order.final:
            del self._sessions[order.job], self._unopened[order.job]
            session.close()
            if session is self._active:
                self._active = None
        if order.reply:
            self._channel.send(Finished(order.job, findings, answer), [segment])
