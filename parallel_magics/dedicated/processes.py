"""The kernel's end of the dedicated processes. Each is new, serves one cell or call, and is then ended."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.jobs.reporting.publisher import Posting, publisher
from parallel_magics.pool import watchdog
from parallel_magics.pool.contact import Contact
from parallel_magics.pool.launcher import Launcher
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.pool.reactor import Reactor
from parallel_magics.telemetry.lanes import UNCLAIMED
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import Gpu, Hello, Prompt

_ROUND = 0.2  # seconds between the watchdog's checks
_DEBUG_SECONDS = 120.0  # how long a failed process is kept, with its frames and memory, for the debugger


class DedicatedProcess:
    """The kernel's record of one dedicated process: its messages, and the cause of its death, if any."""

    def __init__(self, worker: WorkerProcess, role: str) -> None:
        self.worker, self.role = worker, role
        self.inbox: deque[tuple[Any, Segment]] = deque()
        self.death: str | None = None  # such as "SIGKILL"
        self.last_frames: list[Frame] = []
        self.held_until: float | None = None  # set once it has failed and is kept only for the debugger
        self.waits = False  # whether this is a rank that mostly waits for other ranks
        self.findings: list[dict[str, Any]] = []
        self.own_workers: list[dict[str, Any]] = []  # the board's entries for a background cell's workers
        self.own_pages: dict[str, Page] = {}

    def has_news(self) -> bool:
        """Return whether the process has sent a message that is still unread, or has died."""
        return bool(self.inbox or self.death)


class DedicatedProcesses:
    """Starts the processes from a launcher of their own, which keeps its imports from one cell to the next."""

    def __init__(self) -> None:
        self.reactor = Reactor()
        self._all: dict[WorkerProcess, DedicatedProcess] = {}
        self._launcher: Launcher | None = None
        self._last_used = 0.0

    def start(self, role: str, index: int, preload: Collection[str], gpu: Gpu | None = None) -> DedicatedProcess:
        """Start a new process, after ending any that were kept for the debugger."""
        publisher.start()
        publisher.post_dedicated = self._post
        self.reactor.pump(0)
        with self.reactor.locked():
            for held in [each for each in self._all.values() if each.held_until]:
                self._drop(held, "a stop")
            try:
                worker = self._launched().start(index, preload, gpu)
            except (OSError, ValueError) as error:
                raise ParallelError(f"The process for a rank or a background cell cannot start: {error}.") from None
            worker.assign(0, -1, 0)
            process = self._all[worker] = DedicatedProcess(worker, role)
        return process

    def _launched(self) -> Launcher:
        """Return the launcher, starting it and its watchdog thread if there is none."""
        if self._launcher is None:
            self._launcher = launcher = Launcher(self.reactor, self)
            name = "parallel-magics dedicated watchdog"
            threading.Thread(target=self._watch, args=[launcher], name=name, daemon=True).start()
        return self._launcher

    def send(self, process: DedicatedProcess, message: object, segments: Collection[Segment] = ()) -> None:
        with self.reactor.locked():
            if not process.death:
                self.reactor.send(process.worker.channel, message, segments)

    def wait(self, seconds: float, until: Callable[[], object]) -> None:
        """Receive the processes' messages for up to `seconds`, or until `until()` is true."""
        self.reactor.pump(seconds, until=until)

    def end(self, process: DedicatedProcess) -> None:
        """Kill a process and its children."""
        self.reactor.soon(lambda: self._drop(process, "a stop"))

    def hold_for_debugger(self, process: DedicatedProcess) -> Contact:
        """Keep a failed process until the next one starts, or for two minutes, so that `%debug` can reach it."""
        process.held_until = time.perf_counter() + _DEBUG_SECONDS

        def post(message: object) -> None:
            process.held_until = time.perf_counter() + 30 * _DEBUG_SECONDS  # the user is debugging, so keep it longer
            self.reactor.send(process.worker.channel, message)

        return Contact(worker=process.worker, reactor=self.reactor, post=post, is_alive=lambda: not process.death)

    def on_message(self, worker: WorkerProcess, message: object, segments: list[Segment]) -> None:
        """Handle a process's message: that it is ready, a debugger prompt, or anything else for its inbox."""
        if isinstance(message, Hello):
            worker.ready = True
        elif isinstance(message, Prompt):
            worker.replies.append(message)
        else:
            self._all[worker].inbox.append((message, segments[0] if segments else Segment()))

    def on_exit(self, worker: WorkerProcess, cause: str) -> None:
        """Record the cause and the last stack of a death that the launcher has reported."""
        process = self._all[worker]
        process.last_frames = worker.page.stacks.last(UNCLAIMED)[0]
        self._drop(process, cause if worker.ready else self._with_last_words(cause))

    def on_breakdown(self, error: OSError | None) -> None:
        """End all processes, because the launcher has ended or the kernel has met `error`."""
        self._stop(
            f"the kernel's {error}" if error else self._with_last_words("the end of the process that started it")
        )

    def _with_last_words(self, cause: str) -> str:
        """Return the cause followed by the launcher's last output, which may say why a process could not start."""
        return f"{cause}. {self._launcher.last_words() if self._launcher else ''}".strip()

    def _drop(self, process: DedicatedProcess, cause: str) -> None:
        """End and remove a process, recording the cause."""
        if self._all.pop(process.worker, None) and self._launcher:
            process.death, self._last_used = cause, time.perf_counter()
            self._launcher.drop(process.worker)
            self.reactor.wake()
            publisher.ring()

    def _watch(self, launcher: Launcher) -> None:
        """Run the watchdog thread until this launcher is stopped."""
        watchdog.repeat(
            self._look, _ROUND, lambda: self._launcher is launcher, "the watchdog of ranks and background cells"
        )

    def _look(self) -> None:
        """End failed processes that have been kept long enough, and the launcher once it has long been idle."""
        self.reactor.pump(0)
        with self.reactor.locked():
            now = time.perf_counter()
            for process in [each for each in self._all.values() if now > (each.held_until or now)]:
                self._drop(process, "a stop")
            if not self._all and self._launcher:
                self._launcher.forget_oom_kills()
                if now > self._last_used + watchdog.IDLE_SECONDS:
                    self._stop("a stop")

    def _stop(self, cause: str) -> None:
        for process in list(self._all.values()):
            self._drop(process, cause)
        if self._launcher:
            self._launcher.stop()
        self._launcher = None

    def stop(self) -> None:
        """End all the processes and their launcher, as when the kernel exits."""
        self.reactor.soon(lambda: self._stop("a stop"))

    def _post(self) -> Posting:
        """Return the board's entries for the processes and their workers."""
        posting = Posting(loaders=[], workers=[], pages={})
        for process in [each for each in list(self._all.values()) if not each.held_until]:
            own = {"role": process.role, "pool": None, "waits": process.waits}
            posting.workers.extend([process.worker.entry(0) | own, *process.own_workers])
            posting.pages.update({str(process.worker.serial): process.worker.page, **process.own_pages})
            posting = posting._replace(findings=(*posting.findings, *process.findings))
        return posting

    def disown(self) -> None:
        """Forget the processes without stopping them. This runs in a forked child of the kernel."""
        if self._launcher:
            self._launcher.disown()
        DedicatedProcesses.__init__(self)


processes = DedicatedProcesses()
atexit.register(processes.stop)
system.processes.on_fork(processes.disown)
