"""A worker's main loop."""

import contextlib
import functools
import os
import signal
import sys
from types import FrameType

from parallel_magics import system
from parallel_magics.patches import Patches
from parallel_magics.system import collector
from parallel_magics.telemetry.page import Page
from parallel_magics.transfer import tokens
from parallel_magics.transfer.adapters import cuda_, forks, multiprocessing_, torch_
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.generators import GLOBAL_SOURCES
from parallel_magics.transfer.reducers import inheritance
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker import accesses, actions, resident
from parallel_magics.worker.chunks import ChunkRun
from parallel_magics.worker.commands import Command, Services
from parallel_magics.worker.debugging.debugger import debugger
from parallel_magics.worker.environment import attached, context
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.home import Home
from parallel_magics.worker.mail import Mail
from parallel_magics.worker.messages import (
    Findings,
    Finish,
    Finished,
    Hello,
    Initialize,
    Initialized,
    Launch,
    Leave,
    RunChunk,
    Typed,
)
from parallel_magics.worker.output import displays
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.reports import ReporterThread, pack_error
from parallel_magics.worker.session import Runner, Session


def serve(launch: Launch, link: int, lifeline: int, page: int) -> None:
    """Set up a new worker process, and handle the kernel's messages until it exits."""
    system.processes.die_with_owner(lifeline)
    system.machine.volunteer_for_oom_killer(50)  # on top of the launcher's
    system.machine.wake_without_preempting()
    system.memory.heap.keep(64 << 20)  # about as much free heap as glibc ends up keeping in a busy kernel
    torch_.pinning.on = launch.gpu is not None
    importer.install()
    accesses.install(Patches())
    actions.install()
    channel = Channel.adopt(link)
    mail = Mail(channel)
    worker = _Worker(launch, channel, mail, page, lifeline)
    capture.install()
    debugger.install(mail, worker.send)
    signal.signal(signal.SIGINT, worker.on_interrupt)
    channel.send(Hello(os.getpid()))
    try:
        while True:
            worker.handle(*mail.next())
    except SystemExit as leaving:
        os._exit(leaving.code if isinstance(leaving.code, int) else 1)
    finally:
        os._exit(1)  # exit even if an item has left threads running


class _Worker:
    """Handles the kernel's messages, and switches the process from one job's session to another's."""

    def __init__(self, launch: Launch, channel: Channel, mail: Mail, page: int, lifeline: int) -> None:
        self._mail, self._lifeline, self._has_fake_parent = (
            mail,
            lifeline,
            False,
        )  # `_has_fake_parent`: the parent process is faked
        self._renewed: set[str] = set()  # the libraries that `_renew` has handled
        self._launch, self._channel, self._page = launch, channel, Page(page)
        self._reporter_thread = ReporterThread(self._page)
        self._page.stacks.record_deaths()
        self._page.announce()
        self._follower = context.Follower(launch.gpu and launch.gpu.name)
        self._sessions: dict[int, Session] = {}
        self._patches = Patches()  # these patches are never undone
        self._home: Home | None = None
        self._active: Session | None = None
        self._chunk: ChunkRun | None = None

    def on_interrupt(self, _: int, frame: FrameType | None) -> None:
        """Handle SIGINT by passing it to the running chunk, which stops only if it has been cancelled."""
        if self._chunk:
            self._chunk.interrupt(frame)

    def send(self, message: object) -> None:
        """Send a debugger prompt, after any output that the item has printed so far."""
        self._reporter_thread.report(at_once=True)
        with self._reporter_thread.lock:
            self._channel.send(message)

    def handle(
        self, message: RunChunk | Finish | Initialize | Leave | Typed | Command, segments: list[Segment]
    ) -> None:
        """Carry out one message from the kernel. `Leave` exits the process."""
        if isinstance(message, Typed):  # the debugger has ended meanwhile
            return
        if isinstance(message, RunChunk):
            self._run(message, segments)
            for job in message.closed:
                self._finish(Finish(job, reply=False))
        elif isinstance(message, Finish):
            self._finish(message)
        elif isinstance(message, Initialize):
            self._initialize(message, segments)
        elif not isinstance(message, Leave):
            services = Services(
                channel=self._channel,
                page=self._page,
                reporter_thread=self._reporter_thread,
                mail=self._mail,
                prepare=self._prepare,
                close=self._close,
                rest=self._rest,
            )
            message.run(services, segments)
        else:
            multiprocessing_.finish_process()
            collector.flush_open_files()
            os._exit(0)

    def _activate(self, session: Session) -> None:
        """Switch the process to a job: its `__main__`, the kernel's settings and patches, and its random generators."""
        if session is self._active:
            return
        self._deactivate()
        spec, launch = session.spec, self._launch
        kernel = context.load(spec.context)
        sys.modules["__main__"] = session.module
        resident.identity = resident.Worker(
            index=launch.number, count=spec.workers, gpu=launch.gpu and launch.gpu.number
        )
        resident.is_kept = spec.checks.is_kept
        capture.shows_figures = kernel.shows_figures
        if self._home:  # keep the settings that the pool's initializer has made
            importer.restore_hooks(self._home.hooks)
            self._home.restore_variables(session)
            self._follower.follow_imports(kernel)
        else:
            importer.restore_hooks({})
            capture.reset()
            displays.install()
            self._follower.follow(kernel, spec.threads, session.unfollowed)
            if not self._has_fake_parent:
                importer.when_imported(
                    "multiprocessing",
                    functools.partial(self._fake_multiprocessing_parent, tokens.pid_of(spec.factories[1])),
                )
        for module in forks.RENEWED_AFTER_FORK.keys() - self._renewed:
            importer.when_imported(module, functools.partial(self._renew, module))
        for module in GLOBAL_SOURCES:
            if not (self._home and module in self._home.seeded):
                importer.when_imported(module, functools.partial(session.generators.add_global, module))
        if spec.checks_changes:
            accesses.watch_libraries(importer.when_imported, self._patches)
            session.generators.watch_seeding(session.undo)
        for attachment in session.scope.attachments:
            attached.attach(attachment, session.undo)
        self._active = session

    def _renew(self, name: str, module: object) -> None:
        """Renew state that a library chose at import, which would otherwise be the same in every forked worker."""
        with contextlib.suppress(AttributeError):  # a module of the user's may have the same name
            forks.RENEWED_AFTER_FORK[name](module)
        self._renewed.add(name)

    def _fake_multiprocessing_parent(self, kernel: int, library: object) -> None:
        """Make `multiprocessing` treat this worker as a child process of the kernel."""
        multiprocessing_.fake_parent_process(
            library, self._launch.number + 1, kernel, system.processes.owner_sentinel(self._lifeline)
        )
        self._has_fake_parent = True

    def _deactivate(self) -> None:
        """Undo the active job's patches to modules and classes."""
        if self._active:
            self._active.undo.close()
            if self._home:
                self._home.save_variables(self._active)
        self._active = None

    def _rest(self) -> None:
        """Deactivate the current job, and cancel its pending import hooks."""
        self._deactivate()
        importer.restore_hooks({})

    def _run(self, command: RunChunk, segments: list[Segment]) -> None:
        """Run a chunk, first opening its job's session if this is the job's first chunk here."""
        if command.spec:
            debugger.let_go()
            resident.keep_only(*command.spec.factories)
            self._sessions[command.job] = Session(command.spec, self._home.persistent if self._home else None)
        session = self._sessions[command.job]
        items_memory = segments.pop().map() if command.items_mapped else None
        shared_memory = segments.pop().map() if segments else None
        session.unopened += [(parcel, shared_memory) for parcel in command.shares]
        self._chunk = ChunkRun(command, session, self._page, self._channel, self._reporter_thread)
        self._chunk.run(functools.partial(self._prepare, session), items_memory)
        self._chunk = None

    def _prepare(self, session: Session) -> Runner:
        """Activate a job, load its new shared data, and return its runner. A failure is raised again on later calls."""
        if session.broken:
            raise session.broken
        try:
            self._activate(session)
            with collector.Paused():
                while session.unopened:
                    session.share(*session.unopened.pop(0))
        except BaseException as error:
            error.add_note("A worker raised this while it loaded the job's functions and data.")
            session.broken = error
            raise
        session.runner = session.runner or session.task.start(session)
        return session.runner

    def _initialize(self, command: Initialize, segments: list[Segment]) -> None:
        """Run a pool's initializer, and report its output and any error."""
        session, segment, failure = Session(command.spec), Segment(), None
        memory = segments.pop(0).map() if command.mapped else None
        session.unopened += [(parcel, memory) for parcel in command.shares]
        inheritance.passed[:] = segments
        capture.room, capture.locate = command.spec.output_limit, lambda: (0, 0)
        try:
            self._prepare(session)
            self._home = Home(session, self._launch.serial)
        except BaseException as error:
            failure = pack_error(error, session).seal(segment)
        self._channel.send(Initialized(capture.take(), failure), [segment])
        self._active = capture.locate = None  # skip `_deactivate`, so that the initializer's patches stay

    def _close(self, session: Session) -> None:
        if session is self._active:
            self._deactivate()
        session.close()

    def _finish(self, command: Finish) -> None:
        """Handle `Finish`: send a last check and the task's answer if a reply is wanted, and close the job if final."""
        session = self._sessions[command.job]
        segment, answer, findings = Segment(), None, Findings()
        if command.reply:
            if command.question is not None and session.unopened:  # no chunk has loaded this data
                with contextlib.suppress(BaseException):
                    self._prepare(session)
            if (self._home or command.question is not None) and session.runner:
                self._activate(session)
            session.check(force=True)
            findings = session.findings()
            if command.question is not None and session.runner:
                answer = session.runner.answer(command.question, segment)
        if command.final:
            self._close(self._sessions.pop(command.job))
        if command.reply:
            self._channel.send(Finished(job=command.job, findings=findings, answer=answer), [segment])
        if command.final and not self._sessions:
            del session
            cuda_.free_cache()
