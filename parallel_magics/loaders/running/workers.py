"""The loaders' workers. Each epoch hires some, so that a training and a validation loader take turns on the same."""

import atexit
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
from parallel_magics.pool.launcher import Launcher
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.pool.reactor import Switchboard
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import Hello

_GRACE = 2.0  # for a worker to finish the sample of an epoch that was left
_ROUND = 0.25
_NO_EPOCH = -1


class Death(NamedTuple):
    cause: str
    words: str  # what the worker was at
    frames: list[Frame]


class Hand:
    def __init__(self, process: WorkerProcess) -> None:
        self.process, self.channel, self.page, self.lane = process, process.channel, process.page, process.lanes[0]
        self.mirror = Mirror()
        self.epoch = _NO_EPOCH
        self.inbox: deque[tuple[Fetched, list[memoryview]]] = deque()
        self.death: Death | None = None
        self.released = time.perf_counter()
        self.seat, self.loader = 0, None  # where it last served, for the monitor

    @property
    def lingers(self) -> bool:
        """It is still in the user's code, for an epoch that was left."""
        return self.epoch == _NO_EPOCH and self.lane.stage is Stage.RUNNING

    def entry(self) -> dict[str, Any]:
        return self.process.entry(0) | {"role": "loader", "pool": None, "index": self.seat, "loader": self.loader}


class Crew:
    def __init__(self) -> None:
        self.hands: list[Hand] = []
        self._launcher: Launcher | None = None
        self.switchboard = Switchboard()

    def hire(self, epoch: int, count: int, imports: Collection[str]) -> list[Hand]:
        """The oldest free workers, so that a loader meets the same ones in each epoch."""
        publisher.start()
        self.switchboard.pump(0)
        while True:
            with self.switchboard.books():
                self._drop_overdue()
                free = [hand for hand in self.hands if hand.epoch == _NO_EPOCH][:count]
                if not any(hand.lingers for hand in free):
                    free += [self._start(imports) for _ in range(count - len(free))]
                    for seat, hand in enumerate(free):
                        hand.epoch, hand.seat = epoch, seat
                        hand.lane.assign(epoch)
                    return free
            self.switchboard.pump(0.002)

    def _start(self, imports: Collection[str]) -> Hand:
        # Some of these ask for CUDA when they are imported, after which a fork could not use it.
        preload = [
            "numpy",
            "torch",
            "parallel_magics.loaders.running.fetching",
            *(() if system.machine.has_gpu_driver() else imports),
        ]
        try:
            if self._launcher is None:
                self._launcher = launcher = Launcher(self.switchboard, self)
                threading.Thread(target=self._keep, args=[launcher], name="parallel-magics crew", daemon=True).start()
            hand = Hand(self._launcher.start(len(self.hands), preload))
        except OSError as error:
            raise ParallelError(f"A loader's worker cannot start: {error}. Lower num_workers.") from None
        self.hands.append(hand)
        return hand

    def send(self, hand: Hand, errand: object, segments: Collection[Segment] = ()) -> None:
        """Inside `switchboard.books()`."""
        if not hand.death:
            self.switchboard.send(hand.channel, errand, segments)

    def release(self, hands: list[Hand]) -> None:
        """It never waits. The garbage collector may call it."""

        def change() -> None:
            for hand in hands:
                hand.epoch, hand.released = _NO_EPOCH, time.perf_counter()
                hand.lane.assign(_NO_EPOCH)
                hand.inbox.clear()
                self.send(hand, End())
            publisher.ring()

        self.switchboard.soon(change)

    def _hand_of(self, worker: WorkerProcess) -> Hand:
        return next(hand for hand in self.hands if hand.process is worker)

    def on_message(self, worker: WorkerProcess, message: Hello | Fetched, segments: list[Segment]) -> None:
        if isinstance(message, Hello):
            worker.ready = True
            return
        hand = self._hand_of(worker)
        hand.mirror.follow(message.changes, segments)
        views = hand.mirror.borrow(message.places)
        if message.epoch == hand.epoch != _NO_EPOCH:
            hand.inbox.append((message, views))

    def on_exit(self, worker: WorkerProcess, cause: str) -> None:
        self._drop(self._hand_of(worker), cause if worker.ready else self._with_last_words(cause))

    def on_breakdown(self, error: OSError | None) -> None:
        self._stop(
            f"the kernel's {error}" if error else self._with_last_words("the end of the process that starts workers")
        )

    def _with_last_words(self, cause: str) -> str:
        return f"{cause}. {self._launcher.last_words() if self._launcher else ''}".strip()

    def _drop(self, hand: Hand, cause: str) -> None:
        hand.death = Death(cause, hand.page.text if hand.page.active else "", hand.page.stacks.last(-1)[0])
        self.hands.remove(hand)
        if self._launcher:
            self._launcher.drop(hand.process)

    def _drop_overdue(self) -> None:
        for hand in [each for each in self.hands if each.lingers and time.perf_counter() > each.released + _GRACE]:
            self._drop(hand, "a stop")

    def _keep(self, launcher: Launcher) -> None:
        while self._launcher is launcher:
            time.sleep(_ROUND)
            self.switchboard.pump(0)
            with self.switchboard.books():
                self._drop_overdue()
                for hand in self.hands:
                    if freed := hand.mirror.take_freed():
                        self.send(hand, GiveBack(freed))
                self._dismiss(watchdog.IDLE_SECONDS)

    def _dismiss(self, idle_seconds: float) -> None:
        for hand in [each for each in self.hands if each.epoch == _NO_EPOCH]:
            if time.perf_counter() - hand.released >= idle_seconds:
                self._drop(hand, "a stop")
        if not self.hands:
            self._stop("a stop")

    def dismiss_idle(self) -> None:
        self.switchboard.soon(lambda: self._dismiss(0))

    def _stop(self, cause: str) -> None:
        for hand in list(self.hands):
            self._drop(hand, cause)
        if self._launcher:
            self._launcher.stop()
        self._launcher = None

    def stop(self) -> None:
        self.switchboard.soon(lambda: self._stop("a stop"))

    def disown(self) -> None:
        """In a forked child of the kernel."""
        if self._launcher:
            self._launcher.disown()
        Crew.__init__(self)


crew = Crew()
atexit.register(crew.stop)
system.processes.on_fork(crew.disown)
