"""The pool: it carries out the scheduler's actions on real processes, and turns their messages into events."""

import atexit
import itertools
import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from parallel_magics.errors import ParallelError
from parallel_magics.pool import pages
from parallel_magics.pool import scheduler as plan
from parallel_magics.pool.accounts import Account, Answer, Arrival, Loss, Setup
from parallel_magics.pool.keeper import start_keeper
from parallel_magics.pool.processes import Launcher, WorkerProcess, fork_safe
from parallel_magics.pool.switchboard import Switchboard
from parallel_magics.telemetry.lanes import UNCLAIMED, Lane, Stage
from parallel_magics.worker.messages import Exited, Finish, Finished, Gpu, Hello, Initialized, Leave, Report, Run

_MOST_FALSE_STARTS = 3  # for each worker, in a row
_JUST_NOW = 0.01

_numbers = itertools.count()
engines: WeakSet["Engine"] = WeakSet()


class Engine:
    def __init__(
        self, gpus: tuple[Gpu, ...] = (), setup: Setup | None = None, quota: int | None = None, lasting: bool = False
    ) -> None:
        """Idle workers exit, unless the pool is `lasting`."""
        self.gpus, self.setup, self._quota, self._lasting = gpus, setup, quota, lasting
        self.number = next(_numbers)
        self.scheduler = plan.Scheduler(quota)
        self.dead: deque[WorkerProcess] = deque(maxlen=4)  # the last that an item or a stranger has killed
        self.workers: dict[int, WorkerProcess] = {}
        self.accounts: dict[int, Account] = {}
        self.last_error: ParallelError | None = None  # why it last shut down
        self.broken = False  # for good, by that error
        self.retired = False  # it stops once its jobs have ended
        self.launcher: Launcher | None = None
        self.switchboard = Switchboard(self._read, lambda: self.scheduler.next_tick(), self._tick)
        self.pump, self._books = self.switchboard.pump, self.switchboard.books
        self._false_starts = 0
        self._last_used = time.monotonic()
        engines.add(self)

    def open(self, account: Account, size: int, chunks: list[plan.Chunk]) -> None:
        if time.monotonic() - self.switchboard.last_pumped > _JUST_NOW:
            self.pump(0)  # a worker may have died while idle
        with self._books():
            if self.broken and self.last_error:
                account.inbox.append(self.last_error)
                return
            self.accounts[account.id] = account
            self._resize(size)
            self._submit(chunks)

    def resize(self, size: int) -> None:
        with self._books():
            self._resize(size)

    def _resize(self, size: int) -> None:
        self._last_used = time.monotonic()
        if size != self.scheduler.size or len(self.workers) != size:
            self._false_starts = 0
            self._handle(plan.Resized(size))
            self._retire()

    def submit(self, chunks: list[plan.Chunk]) -> None:
        with self._books():
            self._submit(chunks)

    def _submit(self, chunks: list[plan.Chunk]) -> None:
        for chunk in chunks:
            if chunk.job in self.accounts:
                self._handle(plan.Submitted(chunk))

    def cancel(self, account: Account, first: int = 0) -> None:
        with self._books():
            self._handle(plan.Cancelled(account.id, first))

    def abort(self, account: Account, error: ParallelError) -> None:
        """End a job from outside its own thread."""
        with self._books():
            account.inbox.append(error)
            self._handle(plan.Cancelled(account.id))
        self.switchboard.wake()

    def chunks_of(self, account: Account) -> int:
        with self.switchboard.turn:
            return self.scheduler.chunks_of(account.id)

    def ask(self, account: Account, questions: dict[WorkerProcess, Any], final: bool) -> None:
        """Each of these workers that lives will put an `Answer` in the job's inbox."""
        with self._books():
            for worker, question in questions.items():
                if self.workers.get(worker.index) is worker and account.id in worker.shares:
                    account.asked.add(worker)
                    self.switchboard.send(worker.channel, Finish(account.id, True, final, question))
                    if final:
                        del worker.shares[account.id]

    def close(self, account: Account) -> None:
        """The garbage collector may call this, when it drops a stream, in the middle of any other call."""
        self.switchboard.soon(lambda: self._close(account))

    def _close(self, account: Account) -> None:
        self._last_used = time.monotonic()
        if self.accounts.pop(account.id, None) and self.scheduler.chunks_of(account.id):
            self._handle(plan.Cancelled(account.id))
        for worker in self.workers.values():
            if worker.shares.pop(account.id, None) is None:
                continue
            if account.opening.task.local or account.shared.segment.size:  # it holds data that is worth freeing
                self.switchboard.send(worker.channel, Finish(account.id, False))
            else:
                worker.closed.append(account.id)
        self._retire()

    def stop(self, error: ParallelError | None = None) -> None:
        """With an `error`, for good."""
        self.broken |= error is not None
        error = error or ParallelError("The workers were stopped while this job was running.")
        self.switchboard.soon(lambda: self._shut_down(error))

    def dismiss(self, patience: Callable[[], float]) -> None:
        """Let the workers finish and exit, within `patience()` seconds. If finite, busy ones die."""
        with self._books():
            self.broken, self.scheduler.size = True, 0
            self.last_error = self.last_error or ParallelError("The pool has been closed.")
            for worker in self.workers.values():
                self.switchboard.send(worker.channel, Leave()) if worker.ready else None
        started = time.monotonic()
        while self.workers and time.monotonic() - started < patience():
            if patience() < math.inf:
                self.survey(lambda worker, lane: worker.signal(signal.SIGKILL) if lane or not worker.ready else None)
            self.pump(0.05)

    def disown(self) -> None:
        """In a forked child of the kernel: let go of the workers, and leave them running."""
        for worker in self.workers.values():
            worker.disown()
        if self.launcher:
            self.launcher.channel.close()

    def survey(self, look: Callable[[WorkerProcess, Lane | None], Any]) -> list[Any]:
        """Call `look` with each worker, and the lane that it is at, while nothing changes."""
        self.pump(0)
        with self._books():
            lanes = {index: self.workers[index].lanes[lane] for index, (lane, _) in self.scheduler.running().items()}
            return [look(worker, lanes.get(index)) for index, worker in sorted(self.workers.items())]

    def end_idle_workers(self, seconds: float) -> None:
        if self._lasting or self.scheduler.places():
            return
        if self.retired or time.monotonic() - self._last_used > seconds:
            for worker in [each for each in self.workers.values() if self.retired or not each.resident]:
                self._remove(worker)
            if not self.workers:
                self._shut_down(ParallelError("The workers were idle, and have exited."))

    def _tick(self) -> None:
        lanes = {place: self.workers[place[0]].lanes[place[1]] for place in self.scheduler.places()}
        untimed = [place for place, lane in lanes.items() if lane.stage is not Stage.RUNNING]
        self._handle(plan.Tick({place: lane.running for place, lane in lanes.items()}, untimed))

    def _read(self, owner: Launcher | WorkerProcess) -> bool:
        """Returns whether there may be more."""
        try:
            deliveries = owner.channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            if isinstance(owner, Launcher):
                words = f"The process that starts workers has ended, so they were stopped.\n{owner.last_words()}"
                self._shut_down(ParallelError(words.strip()))
            else:  # the launcher will tell why; a worker that has only closed its socket is of no use
                self.switchboard.disconnect(owner.channel)
                owner.signal(signal.SIGKILL)
            return False
        except OSError as error:
            self._shut_down(ParallelError(f"The kernel cannot read from its workers: {error}. Close some files."))
            return False
        for message, segments in deliveries:
            if isinstance(owner, Launcher):
                assert isinstance(message, Exited)
                for worker in [each for each in self.workers.values() if each.serial == message.serial]:
                    self._bury(worker, owner.explain_exit(message.code))
            elif self.workers.get(owner.index) is owner:
                self._on_message(owner, message, segments[0].map() if segments else None)
        return owner.channel.link.fileno() >= 0

    def _on_message(self, worker: WorkerProcess, message: object, memory: memoryview | None) -> None:
        if isinstance(message, Report):
            self._on_report(worker, message, memory)
        elif isinstance(message, Finished):
            if account := self.accounts.get(message.job):
                account.inbox.append(Answer(message, memory, worker))
                account.asked.discard(worker)
        elif isinstance(message, Hello):
            worker.pid = message.pid
            if self.setup:
                self.switchboard.send(worker.channel, *self.setup.order())
            else:
                self._on_ready(worker)
        elif isinstance(message, Initialized) and self.setup:
            error = self.setup.conclude(message, memory)
            self.stop(error) if error else self._on_ready(worker)

    def _on_ready(self, worker: WorkerProcess) -> None:
        worker.ready = True
        if self.broken:  # the pool was closed while it started
            self.switchboard.send(worker.channel, Leave())
        self._handle(plan.WorkerReady(worker.index))

    def _on_report(self, worker: WorkerProcess, report: Report, memory: memoryview | None) -> None:
        place, account = (worker.index, report.lane), self.accounts.get(report.job)
        worker.done += report.done
        worker.worked, worker.resident, self._false_starts = True, report.findings.resident, 0
        failed = report.failure is not None
        if report.ended or report.done or failed:
            worker.stalled = None
        if report.unloaded is not None:
            for lost in self._handle(plan.Abandoned(place)):
                if account:
                    chunk = replace(lost.chunk, start=lost.items.start, stop=lost.items.stop)
                    account.inbox.append(Arrival(report, memory, worker, chunk))
            self._handle(plan.Resized(self.scheduler.size))
            return
        if account:
            account.inbox.append(Arrival(report, memory, worker, self.scheduler.chunk_at(place)))
            if report.halted or (failed and not account.opening.tolerant):  # first, so that no later item goes out
                self._cancel_after(account, report.start + report.done + failed)
        if losses := self._handle(plan.Reported(place, report.done + failed, report.ended)):
            self._announce(
                [Loss(each.chunk, each.items, worker.index, Stage.RUNNING, None, worker.expiry) for each in losses]
            )

    def _cancel_after(self, account: Account, first: int) -> None:
        self._handle(plan.Cancelled(account.id, 0 if account.stop_early else first))

    def _announce(self, losses: list[Loss]) -> None:
        """Tell the jobs, and then go on, with a new worker in place of a dead one."""
        for loss in losses:
            if account := self.accounts.get(loss.chunk.job):
                account.inbox.append(loss)
                if loss.stage is Stage.RUNNING and not account.opening.tolerant:
                    self._cancel_after(account, loss.items.start)
        self._handle(plan.Resized(self.scheduler.size))

    def _bury(self, worker: WorkerProcess, cause: str) -> None:
        while self._read(worker):  # its last reports
            pass
        if self.workers.get(worker.index) is not worker:
            return
        number, _ = self.scheduler.running().get(worker.index, (None, None))
        lane, restarted = worker.lanes[number or 0], worker.page.restarted
        stage, suspects = lane.blame() if number is not None and not restarted else (Stage.BETWEEN, range(0))
        if not (restarted or self.broken or cause == "exit code 0"):
            worker.ended = time.monotonic(), cause
            self.dead.append(worker)
        frames, exact = worker.page.stacks.last(lane.running)
        self._false_starts += not (worker.worked or suspects or restarted or self.broken)
        if self._false_starts > _MOST_FALSE_STARTS * self.scheduler.size > 0 and self.launcher:
            words = f"Workers cannot start: they end with {cause}.\n{self.launcher.last_words()}".strip()
            self.stop(self.setup.failed(words)) if self.setup else self._shut_down(ParallelError(words))
            return
        self._drop(worker)
        by_lane = {each: suspects if each == number else range(0) for each in range(len(worker.lanes))}
        losses = [
            Loss(each.chunk, each.items, worker.index, Stage.RUNNING, None, worker.expiry)
            if each.timed_out
            else Loss(each.chunk, each.items, worker.index, stage, cause, frames, exact, worker.page.since)
            for each in self._handle(plan.WorkerExited(worker.index, by_lane))
        ]
        if number is not None or restarted or self.accounts or self._lasting or not worker.ready:
            self._announce(losses)

    def _drop(self, worker: WorkerProcess) -> None:
        del self.workers[worker.index]
        self.switchboard.disconnect(worker.channel)
        worker.signal(signal.SIGKILL)
        worker.disown()
        pages.remove_page(str(worker.serial))
        for account in self.accounts.values():
            account.asked.discard(worker)

    def _remove(self, idle: WorkerProcess) -> None:
        self._drop(idle)
        self._handle(plan.WorkerExited(idle.index, {}))

    def _retire(self) -> None:
        """Stop the surplus workers, once no job may still want something of them."""
        for index in [] if self._lasting else self.scheduler.surplus():
            if not self.workers[index].shares:
                self._remove(self.workers[index])

    def _shut_down(self, error: ParallelError) -> None:
        for worker in list(self.workers.values()):
            self._drop(worker)
        if self.launcher:
            self.switchboard.disconnect(self.launcher.channel)
            self.launcher.stop()
        self.launcher, self.scheduler, self.last_error = None, plan.Scheduler(self._quota), error
        for account in self.accounts.values():
            account.inbox.append(error)
        self.accounts.clear()
        self.dead.clear()
        self.switchboard.wake()

    def _handle(self, event: plan.Event) -> list[plan.Lose]:
        """Carry out the scheduler's answer, but for the losses. After any, it waits for another event."""
        answers, losses = [], []  # answers are held back, since later actions were decided without them
        for action in self.scheduler.handle(event, time.monotonic()):
            match action:
                case plan.Send((index, lane), chunk):
                    self._send_chunk(self.workers[index], lane, chunk)
                case plan.Start(index):
                    if not self._start(index):
                        return []
                case plan.Trim((index, lane) as place, limit):
                    answers.append(plan.Trimmed(place, limit, self.workers[index].lanes[lane].trim(limit)))
                case plan.Expire((index, lane)):
                    self.workers[index].expiry = self.workers[index].stack(self.workers[index].lanes[lane].running)
                case plan.Interrupt((index, lane)):
                    self.workers[index].lanes[lane].cancel()
                    if self.workers[index].lanes[lane].running != UNCLAIMED:
                        self.workers[index].signal(signal.SIGINT)
                case plan.Kill(index):
                    self.workers[index].page.mark_restart()  # it may just have turned to another job's item
                    self.workers[index].signal(signal.SIGKILL)
                case plan.Dismiss(index):
                    self.switchboard.send(self.workers[index].channel, Leave())
                case plan.Lose():
                    losses.append(action)
        for answer in answers:
            if answer.place[0] in self.workers:
                self._handle(answer)
        return losses

    def _start(self, index: int) -> bool:
        libraries = {name for account in self.accounts.values() for name in account.shared.libraries}
        libraries |= self.setup.shared.libraries if self.setup else set()
        try:
            if self.launcher is None:
                self.launcher = Launcher()
                self.switchboard.connect(self.launcher.channel, self.launcher)
                start_keeper(self, self.launcher)
            gpu = self.gpus[index % len(self.gpus)] if self.gpus else None
            worker = self.workers[index] = WorkerProcess(index, self.launcher, fork_safe(libraries), gpu)
        except (OSError, ValueError) as error:
            cure = " Ask for fewer workers." if isinstance(error, OSError) else ""
            self._shut_down(ParallelError(f"Worker {index} cannot start: {error}.{cure}"))
            return False
        self.switchboard.connect(worker.channel, worker)
        self.switchboard.watch_backlog(self.launcher.channel)
        return True

    def _send_chunk(self, worker: WorkerProcess, lane: int, chunk: plan.Chunk) -> None:
        account, cargo = self.accounts[chunk.job], chunk.cargo
        sent = worker.shares.get(chunk.job)
        shares = account.shared.parcels[sent:]
        worker.shares[chunk.job] = (sent or 0) + len(shares)
        worker.lanes[lane].reset(chunk.job, chunk.stop)
        span = chunk.start, chunk.stop, chunk.origin, chunk.block, chunk.attempt
        items = cargo.parcels, cargo.segment.fd is not None, cargo.first_object
        order = Run(chunk.job, lane, *span, *items, shares, account.opening if sent is None else None, worker.closed)
        worker.closed = []
        self.switchboard.send(
            worker.channel, order, [account.shared.segment, cargo.segment] if shares else [cargo.segment]
        )


def _stop_all() -> None:
    for engine in list(engines):
        engine.stop()


def _disown_all() -> None:
    for engine in engines:
        engine.disown()
    engines.clear()


atexit.register(_stop_all)
os.register_at_fork(after_in_child=_disown_all)
