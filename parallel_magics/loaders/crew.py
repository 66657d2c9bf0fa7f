"""The loaders' workers. Each epoch hires some, so that a training and a validation loader take turns on the same."""

import atexit
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.loaders.fetching import End, Fetched, GiveBack
from parallel_magics.loaders.slabs import Mirror
from parallel_magics.pool import keeper, pages
from parallel_magics.pool.processes import Launcher, WorkerProcess
from parallel_magics.pool.publisher import publisher
from parallel_magics.pool.switchboard import Switchboard
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import Exited, Hello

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
        self.released = time.monotonic()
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
        self.switchboard = Switchboard(self._read, lambda: None, lambda: None)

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
        preload = ["numpy", "torch", "parallel_magics.loaders.fetching", *(() if system.has_gpu_driver() else imports)]
        try:
            if self._launcher is None:
                self._launcher = launcher = Launcher()
                self.switchboard.connect(launcher.channel, launcher)
                threading.Thread(target=self._keep, args=[launcher], name="parallel-magics crew", daemon=True).start()
            hand = Hand(WorkerProcess(len(self.hands), self._launcher, preload, None))
        except OSError as error:
            raise ParallelError(f"A loader's worker cannot start: {error}. Lower num_workers.") from None
        self.hands.append(hand)
        self.switchboard.connect(hand.channel, hand)
        self.switchboard.watch_backlog(self._launcher.channel)
        return hand

    def send(self, hand: Hand, errand: object, segments: Collection[Segment] = ()) -> None:
        """Inside `switchboard.books()`."""
        if not hand.death:
            self.switchboard.send(hand.channel, errand, segments)

    def release(self, hands: list[Hand]) -> None:
        """It never waits. The garbage collector may call it."""

        def change() -> None:
            for hand in hands:
                hand.epoch, hand.released = _NO_EPOCH, time.monotonic()
                hand.lane.assign(_NO_EPOCH)
                hand.inbox.clear()
                self.send(hand, End())
            publisher.ring()

        self.switchboard.soon(change)

    def _read(self, owner: Launcher | Hand) -> bool:
        try:
            deliveries = owner.channel.receive()
        except BlockingIOError:
            return False
        except (EOFError, OSError) as error:
            if isinstance(owner, Launcher):
                self._stop(f"the end of the process that starts workers. {owner.last_words()}".strip())
            elif isinstance(error, OSError):
                self._drop(owner, f"the kernel's {error}")
            else:  # the launcher will tell why
                self.switchboard.disconnect(owner.channel)
                owner.process.signal(signal.SIGKILL)
            return False
        for message, segments in deliveries:
            if isinstance(owner, Launcher):
                self._on_exit(owner, message)
            elif isinstance(message, Hello):
                owner.process.pid, owner.process.ready = message.pid, True
            else:
                owner.mirror.follow(message.changes, segments)
                views = owner.mirror.borrow(message.places)
                if message.epoch == owner.epoch != _NO_EPOCH:
                    owner.inbox.append((message, views))
        return True

    def _on_exit(self, launcher: Launcher, message: Exited) -> None:
        for hand in [each for each in self.hands if each.process.serial == message.serial]:
            while not hand.death and self._read(hand):
                pass
            cause = launcher.explain_exit(message.code)
            self._drop(hand, cause if hand.process.ready else f"{cause}. {launcher.last_words()}".strip())

    def _drop(self, hand: Hand, cause: str) -> None:
        if hand.death:
            return
        hand.death = Death(cause, hand.page.text if hand.page.active else "", hand.page.stacks.last(-1)[0])
        self.hands.remove(hand)
        self.switchboard.disconnect(hand.channel)
        hand.process.signal(signal.SIGKILL)
        hand.process.disown()
        pages.remove_page(str(hand.process.serial))

    def _drop_overdue(self) -> None:
        for hand in [each for each in self.hands if each.lingers and time.monotonic() > each.released + _GRACE]:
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
                self._dismiss(keeper.IDLE_SECONDS)

    def _dismiss(self, idle_seconds: float) -> None:
        for hand in [each for each in self.hands if each.epoch == _NO_EPOCH]:
            if time.monotonic() - hand.released >= idle_seconds:
                self._drop(hand, "a stop")
        if not self.hands:
            self._stop("a stop")

    def dismiss_idle(self) -> None:
        self.switchboard.soon(lambda: self._dismiss(0))

    def _stop(self, cause: str) -> None:
        for hand in list(self.hands):
            self._drop(hand, cause)
        if self._launcher:
            self.switchboard.disconnect(self._launcher.channel)
            self._launcher.stop()
        self._launcher = None

    def stop(self) -> None:
        self.switchboard.soon(lambda: self._stop("a stop"))

    def disown(self) -> None:
        """In a forked child of the kernel."""
        for hand in self.hands:
            hand.process.disown()
        if self._launcher:
            self._launcher.channel.close()
        Crew.__init__(self)


crew = Crew()
atexit.register(crew.stop)
os.register_at_fork(after_in_child=crew.disown)
