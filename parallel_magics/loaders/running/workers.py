"""Manages the loader workers. Each epoch borrows some, so a training and a validation loader can share them."""

import atexit
import functools
import threading
import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.loaders.running.fetching import End, Fetched, GiveBack
from parallel_magics.loaders.running.slabs import Mirror
from parallel_magics.pool import watchdog
from parallel_magics.pool.contact import Contact
from parallel_magics.pool.launcher import Launcher
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.pool.reactor import Reactor
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.data_cache import data_cache
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import Hello, Prompt

_GRACE = 2.0  # seconds for a worker to finish its sample after the epoch was abandoned
_ROUND = 0.25  # seconds between the watchdog's checks
_NO_EPOCH = -1


class Death(NamedTuple):
    """How a loader's worker has ended."""

    cause: str
    words: str  # what the worker was working on
    frames: list[Frame]


class LoaderWorker:
    """The kernel's end of one loader worker: the epoch that it serves, and the batches that it has sent."""

    def __init__(self, process: WorkerProcess) -> None:
        self.process, self.channel, self.page, self.lane = process, process.channel, process.page, process.lanes[0]
        self.mirror = Mirror()
        self.epoch = _NO_EPOCH
        self.inbox: deque[tuple[Fetched, list[memoryview]]] = deque()
        self.death: Death | None = None
        self.released = time.perf_counter()  # when it last became free
        self.worker_id, self.loader = 0, None  # where it last served, for the monitor

    @property
    def lingers(self) -> bool:
        """Whether the worker is still in the user's code for an epoch that was abandoned."""
        return self.epoch == _NO_EPOCH and self.lane.stage in (Stage.RUNNING, Stage.PAUSED)

    def entry(self) -> dict[str, Any]:
        """Return the worker's entry for the board."""
        return self.process.entry(0) | {"role": "loader", "pool": None, "index": self.worker_id, "loader": self.loader}


class LoaderWorkers:
    """Starts the workers of all loaders, lends them to epochs, and ends those that stay idle."""

    def __init__(self) -> None:
        self.workers: list[LoaderWorker] = []
        self._launcher: Launcher | None = None
        self.reactor = Reactor()

    def acquire(self, epoch: int, count: int, imports: Collection[str]) -> list[LoaderWorker]:
        """Assign `count` workers to an epoch, starting new ones if too few are free.

        The oldest free workers are chosen, so that a loader gets the same ones in each epoch.
        """
        publisher.start()
        self.reactor.pump(0)
        while True:
            with self.reactor.locked():
                self._drop_overdue()
                free = [worker for worker in self.workers if worker.epoch == _NO_EPOCH][:count]
                if not any(worker.lingers for worker in free):
                    free += [self._start(imports) for _ in range(count - len(free))]
                    for worker_id, worker in enumerate(free):
                        worker.epoch, worker.worker_id = epoch, worker_id
                        worker.lane.assign(epoch)
                    return free
            self.reactor.pump(0.002)

    def _start(self, imports: Collection[str]) -> LoaderWorker:
        """Start one more worker, and the launcher and the watchdog first if they are not running."""
        # Some of `imports` probe CUDA when they are imported, after which a forked worker could not use it.
        preload = [
            "numpy",
            "torch",
            "parallel_magics.loaders.running.fetching",
            *(() if system.machine.has_gpu_driver() else imports),
        ]
        try:
            if self._launcher is None:
                self._launcher = launcher = Launcher(self.reactor, self)
                threading.Thread(
                    target=self._watch, args=[launcher], name="parallel-magics loader watchdog", daemon=True
                ).start()
            worker = LoaderWorker(self._launcher.start(len(self.workers), preload))
        except OSError as error:
            raise ParallelError(f"A loader's worker cannot start: {error}. Lower num_workers.") from None
        self.workers.append(worker)
        return worker

    def send(self, worker: LoaderWorker, command: object, segments: Collection[Segment] = ()) -> None:
        """Send a command to a worker, unless it has died. The caller must hold `reactor.locked()`."""
        if not worker.death:
            self.reactor.send(worker.channel, command, segments)

    def contact(self, worker: LoaderWorker) -> Contact:
        """Return the handle through which the debugger talks to this worker."""
        post = functools.partial(self.send, worker)
        return Contact(worker=worker.process, reactor=self.reactor, post=post, is_alive=lambda: not worker.death)

    def release(self, workers: list[LoaderWorker]) -> None:
        """Take workers back from their epoch. This never blocks, since the garbage collector may call it."""

        def change() -> None:
            for worker in workers:
                worker.epoch, worker.released = _NO_EPOCH, time.perf_counter()
                worker.lane.assign(_NO_EPOCH)
                worker.inbox.clear()
                self.send(worker, End())
            publisher.ring()

        self.reactor.soon(change)

    def _worker_of(self, process: WorkerProcess) -> LoaderWorker:
        return next(worker for worker in self.workers if worker.process is process)

    def on_message(self, process: WorkerProcess, message: Hello | Fetched | Prompt, segments: list[Segment]) -> None:
        """Handle a worker's message: that it is ready, a debugger prompt, or a batch for its inbox."""
        if isinstance(message, Hello):
            process.ready = True
            return
        if isinstance(message, Prompt):
            if message.paused:
                process.replies.clear()
            process.replies.append(message)
            return
        worker = self._worker_of(process)
        worker.mirror.follow(message.changes, segments)
        views = worker.mirror.borrow(message.places)
        if message.epoch == worker.epoch != _NO_EPOCH:
            worker.inbox.append((message, views))

    def on_exit(self, process: WorkerProcess, cause: str) -> None:
        """Record the death of a worker that the launcher has reported."""
        self._drop(self._worker_of(process), cause if process.ready else self._with_last_words(cause))

    def on_breakdown(self, error: OSError | None) -> None:
        """End all workers, because the launcher has ended or the kernel has met `error`."""
        self._stop(
            f"the kernel's {error}" if error else self._with_last_words("the end of the process that starts workers")
        )

    def _with_last_words(self, cause: str) -> str:
        """Return the cause followed by the launcher's last output."""
        return f"{cause}. {self._launcher.last_words() if self._launcher else ''}".strip()

    def _drop(self, worker: LoaderWorker, cause: str) -> None:
        """End and remove a worker, recording the cause and what it was doing."""
        worker.death = Death(
            cause=cause, words=worker.page.text if worker.page.active else "", frames=worker.page.stacks.last(-1)[0]
        )
        self.workers.remove(worker)
        if self._launcher:
            self._launcher.drop(worker.process)

    def _drop_overdue(self) -> None:
        """End the workers that are still busy with an abandoned epoch after the grace period."""
        for worker in [each for each in self.workers if each.lingers and time.perf_counter() > each.released + _GRACE]:
            self._drop(worker, "a stop")

    def _watch(self, launcher: Launcher) -> None:
        """Run the watchdog thread until this launcher is stopped."""
        watchdog.repeat(self._look, _ROUND, lambda: self._launcher is launcher, "the watchdog of the loaders' workers")

    def _look(self) -> None:
        """Do one round of the watchdog's work: return freed slabs, review cached copies, and end idle workers."""
        self.reactor.pump(0)
        with self.reactor.locked():
            self._drop_overdue()
            data_cache.review()
            for worker in self.workers:
                if worker.epoch == _NO_EPOCH and (command := worker.process.trees_to_keep()):
                    self.send(worker, command)
                if freed := worker.mirror.take_freed():
                    self.send(worker, GiveBack(freed))
            self._dismiss(watchdog.IDLE_SECONDS)

    def _dismiss(self, idle_seconds: float) -> None:
        """End the workers that have been idle for this long, and the launcher once none is left."""
        for worker in [each for each in self.workers if each.epoch == _NO_EPOCH]:
            if time.perf_counter() - worker.released >= idle_seconds:
                self._drop(worker, "a stop")
        if not self.workers:
            self._stop("a stop")

    def dismiss_idle(self) -> None:
        """End the workers that serve no epoch, for `%workers stop`, `%workers restart` and `%unload_ext`."""
        self.reactor.soon(lambda: self._dismiss(0))

    def _stop(self, cause: str) -> None:
        """End all workers and the launcher, recording `cause` as the reason for each worker's death."""
        for worker in list(self.workers):
            self._drop(worker, cause)
        if self._launcher:
            self._launcher.stop()
            data_cache.clear()
        self._launcher = None

    def stop(self) -> None:
        self.reactor.soon(lambda: self._stop("a stop"))

    def disown(self) -> None:
        """Forget the workers without stopping them. This runs in a forked child of the kernel."""
        if self._launcher:
            self._launcher.disown()
        LoaderWorkers.__init__(self)


loader_workers = LoaderWorkers()
atexit.register(loader_workers.stop)
system.processes.on_fork(loader_workers.disown)
