"""The pool: it carries out the scheduler's actions on real processes, and turns their messages into events.

There is no background thread. Whichever thread waits for a job reads the pipes on behalf of all jobs.
"""

import itertools
import selectors
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_magics.errors import ParallelError
from parallel_magics.pool import scheduler as plan
from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.pool.processes import Launcher, WorkerProcess, describe_exit
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.lanes import LANES, UNCLAIMED
from parallel_magics.worker.messages import Exited, Finish, Finished, Hello, Opening, Report, Run

_MOST_FALSE_STARTS = 3  # for each worker, in a row


class Arrival(NamedTuple):
    message: Report | Finished
    memory: memoryview | None
    worker: WorkerProcess


class Death(NamedTuple):
    item: int
    worker: int
    cause: str
    frames: list[tuple[str, int, str]]


@dataclass(eq=False)
class Account:
    """What the pool knows of a job."""

    opening: Opening
    shared: SharedData
    id: int = field(default_factory=itertools.count().__next__)
    inbox: deque[Arrival | Death | ParallelError] = field(default_factory=deque)
    asked: set[WorkerProcess] = field(default_factory=set)  # those that owe it a `Finished`
    stop_early: bool = False  # a failure cancels earlier items too


class Engine:
    def __init__(self) -> None:
        self.scheduler = plan.Scheduler()
        self.workers: dict[int, WorkerProcess] = {}
        self._accounts: dict[int, Account] = {}
        self._launcher: Launcher | None = None
        self._selector = selectors.DefaultSelector()
        self._turn = threading.Condition(threading.RLock())
        self._polling = 0  # the thread that waits on the pipes
        self._busy = False
        self._afterwards: list[Callable[[], object]] = []
        self._false_starts = 0
        self.last_error: ParallelError | None = None  # why it last shut down

    @contextmanager
    def _books(self) -> Iterator[None]:
        with self._turn, Uninterrupted():
            self._busy = True
            try:
                yield
                while self._afterwards:
                    self._afterwards.pop()()
            finally:
                self._busy = False
                self._turn.notify_all()

    def open(self, account: Account, size: int) -> None:
        self.pump(0)  # a worker may have died while idle
        with self._books():
            self._accounts[account.id] = account
            self._resize(size)

    def resize(self, size: int) -> None:
        with self._books():
            self._resize(size)

    def _resize(self, size: int) -> None:
        if size != self.scheduler.size or len(self.workers) != size:
            self._false_starts = 0
            try:
                self._handle(plan.Resized(size))
            except Exception as error:
                self._shut_down(ParallelError(str(error)))
                raise
            self._retire()

    def submit(self, chunks: list[plan.Chunk]) -> None:
        with self._books():
            for chunk in chunks:
                if chunk.job in self._accounts:
                    self._handle(plan.Submitted(chunk))

    def cancel(self, account: Account, first: int = 0) -> None:
        with self._books():
            self._handle(plan.Cancelled(account.id, first))

    def chunks_of(self, account: Account) -> int:
        with self._turn:
            return self.scheduler.chunks_of(account.id)

    def ask(self, account: Account, questions: dict[WorkerProcess, Any], final: bool) -> None:
        """Each of these workers that lives will put a `Finished` in the job's inbox."""
        with self._books():
            for worker, question in questions.items():
                if self.workers.get(worker.index) is worker and account.id in worker.shares:
                    account.asked.add(worker)
                    self._send(worker.channel, Finish(account.id, True, final, question))
                    if final:
                        del worker.shares[account.id]

    def close(self, account: Account) -> None:
        """The garbage collector may call this, when it drops a stream, in the middle of any other call."""
        with self._turn:
            if self._busy:
                self._afterwards.append(lambda: self._close(account))
                return
            with self._books():
                self._close(account)

    @property
    def reentered(self) -> bool:
        with self._turn:
            return self._busy or self._polling == threading.get_ident()

    def _close(self, account: Account) -> None:
        if self._accounts.pop(account.id, None) and self.scheduler.chunks_of(account.id):
            self._handle(plan.Cancelled(account.id))
        for worker in self.workers.values():
            if worker.shares.pop(account.id, None) is None:
                continue
            if account.opening.task.local or account.shared.segment.size:  # it holds data that is worth freeing
                self._send(worker.channel, Finish(account.id, False))
            else:
                worker.closed.append(account.id)
        self._retire()

    def stop(self) -> None:
        with self._books():
            self._shut_down(ParallelError("The workers were stopped while this job was running."))

    def disown(self) -> None:
        """In a forked child of the kernel: let go of the workers, and leave them running."""
        for worker in self.workers.values():
            worker.disown()
        if self._launcher:
            self._launcher.channel.close()

    def pump(self, timeout: float, until: Callable[[], object] = bool) -> None:
        """Wait up to `timeout` for messages, unless `until()` holds already, and deal with them."""
        try:
            with self._turn:
                if until():
                    return
                if self._polling:
                    self._turn.wait(timeout)
                    return
                self._polling = threading.get_ident()
                tick = self.scheduler.next_tick()
            ready = self._selector.select(timeout if tick is None else min(timeout, tick - time.monotonic()))
            if ready or tick is not None:
                with self._books():
                    self._serve(ready, tick)
        finally:
            if self._polling == threading.get_ident():
                with self._turn:
                    self._polling = 0
                    self._turn.notify_all()

    def _serve(self, ready: list[tuple[selectors.SelectorKey, int]], tick: float | None) -> None:
        for key, events in ready:
            owner = key.data
            if owner.channel.link.fileno() >= 0:  # an earlier message may have ended it
                if events & selectors.EVENT_WRITE:
                    owner.channel.flush()
                    self._watch_backlog(owner.channel)
                self._read(owner)
        if tick is not None and time.monotonic() >= tick:
            places = self.scheduler.places()
            self._handle(plan.Tick({place: self.workers[place[0]].lanes[place[1]].running for place in places}))

    def _read(self, owner: Launcher | WorkerProcess) -> bool:
        """Returns whether there may be more."""
        try:
            deliveries = owner.channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            if isinstance(owner, Launcher):
                self._launcher_died(owner)
            else:  # the launcher will tell why; a worker that has only closed its socket is of no use
                self._unregister(owner.channel)
                owner.signal(signal.SIGKILL)
            return False
        for message, segments in deliveries:
            if isinstance(message, Exited):
                for worker in [each for each in self.workers.values() if each.serial == message.serial]:
                    self._bury(worker, describe_exit(message.code))
            elif isinstance(owner, WorkerProcess):
                self._on_message(owner, message, segments[0].map() if segments else None)
        return True

    def _on_message(self, worker: WorkerProcess, message: Hello | Report | Finished, memory: Any) -> None:
        if isinstance(message, Hello):
            worker.pid = message.pid
            self._handle(plan.WorkerReady(worker.index))
            return
        account = self._accounts.get(message.job)
        if account:
            account.inbox.append(Arrival(message, memory, worker))
        if isinstance(message, Finished):
            if account:
                account.asked.discard(worker)
            return
        worker.done += message.done
        self._false_starts = 0
        failed = message.failure is not None
        if account and (failed or message.halted):  # first, so that no later item is handed out
            self._cancel_after(account, message.start + message.done + failed)
        self._handle(plan.Reported((worker.index, message.lane), message.done + failed, message.ended))

    def _cancel_after(self, account: Account, first: int) -> None:
        self._handle(plan.Cancelled(account.id, 0 if account.stop_early else first))

    def _bury(self, worker: WorkerProcess, cause: str) -> None:
        while self._read(worker):  # its last reports
            pass
        running = {lane: worker.lanes[lane].running for lane in range(LANES)}
        self._drop(worker)
        self._false_starts += 1
        if self._false_starts > _MOST_FALSE_STARTS * self.scheduler.size and self._launcher:
            words = self._launcher.last_words()
            self._shut_down(ParallelError(f"Workers cannot start: they end with {cause}.\n{words}".strip()))
            return
        actions = self.scheduler.handle(plan.WorkerExited(worker.index, running), time.monotonic())
        self._perform(actions)
        for action in actions:
            if isinstance(action, plan.Lose) and (account := self._accounts.get(action.chunk.job)):
                self._false_starts = 0
                account.inbox.append(Death(action.index, worker.index, cause, worker.crash_frames()))
                self._cancel_after(account, action.index)

    def _drop(self, worker: WorkerProcess) -> None:
        del self.workers[worker.index]
        self._unregister(worker.channel)
        worker.signal(signal.SIGKILL)
        worker.disown()
        for account in self._accounts.values():
            account.asked.discard(worker)

    def _retire(self) -> None:
        """Stop the surplus workers, once no job may still want something of them."""
        for index in self.scheduler.surplus():
            if not self.workers[index].shares:
                self._drop(self.workers[index])
                self._handle(plan.WorkerExited(index, {}))

    def _launcher_died(self, launcher: Launcher) -> None:
        message = f"The process that starts workers has ended, so they were stopped.\n{launcher.last_words()}"
        self._shut_down(ParallelError(message.strip()))

    def _shut_down(self, error: ParallelError) -> None:
        for worker in list(self.workers.values()):
            self._drop(worker)
        if self._launcher:
            self._unregister(self._launcher.channel)
            self._launcher.stop()
        self._launcher, self.scheduler, self.last_error = None, plan.Scheduler(), error
        for account in self._accounts.values():
            account.inbox.append(error)
        self._accounts.clear()

    def _handle(self, event: plan.Event) -> None:
        self._perform(self.scheduler.handle(event, time.monotonic()))

    def _perform(self, actions: list[plan.Action]) -> None:
        answers = []  # held back, since later actions in the list were decided without them
        for action in actions:
            match action:
                case plan.Send((index, lane), chunk):
                    self._send_chunk(self.workers[index], lane, chunk)
                case plan.Start(index):
                    self._start(index)
                case plan.Trim((index, lane) as place, limit):
                    answers.append(plan.Trimmed(place, limit, self.workers[index].lanes[lane].trim(limit)))
                case plan.Interrupt((index, lane)):
                    self.workers[index].lanes[lane].cancel()
                    if self.workers[index].lanes[lane].running != UNCLAIMED:
                        self.workers[index].signal(signal.SIGINT)
                case plan.Kill(index):
                    self.workers[index].signal(signal.SIGKILL)
        for answer in answers:
            self._handle(answer)

    def _start(self, index: int) -> None:
        if self._launcher is None:
            self._launcher = Launcher()
            self._selector.register(self._launcher.channel.link, selectors.EVENT_READ, self._launcher)
        libraries = {name for account in self._accounts.values() for name in account.shared.libraries}
        worker = self.workers[index] = WorkerProcess(index, self._launcher, libraries)
        self._selector.register(worker.channel.link, selectors.EVENT_READ, worker)
        self._watch_backlog(self._launcher.channel)

    def _send_chunk(self, worker: WorkerProcess, lane: int, chunk: plan.Chunk) -> None:
        account, batch = self._accounts[chunk.job], chunk.cargo
        sent = worker.shares.get(chunk.job)
        shares = account.shared.parcels[sent:]
        worker.shares[chunk.job] = (sent or 0) + len(shares)
        worker.lanes[lane].reset(chunk.stop)
        span = chunk.start, chunk.stop, chunk.origin, chunk.block
        opening = account.opening if sent is None else None
        order = Run(chunk.job, lane, *span, batch.parcels, batch.segment.fd is not None, shares, opening, worker.closed)
        worker.closed = []
        self._send(worker.channel, order, [account.shared.segment, batch.segment] if shares else [batch.segment])

    def _send(self, channel: Channel, message: object, segments: Any = ()) -> None:
        channel.send(message, segments)
        if channel.backlog:
            self._watch_backlog(channel)

    def _watch_backlog(self, channel: Channel) -> None:
        with suppress(KeyError):  # it has ended
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backlog else 0)
            self._selector.modify(channel.link, events, self._selector.get_key(channel.link).data)

    def _unregister(self, channel: Channel) -> None:
        with suppress(KeyError):
            self._selector.unregister(channel.link)
