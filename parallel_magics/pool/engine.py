"""The core of a pool: carries out the scheduler's actions on workers, and turns their messages into events."""

import abc
import atexit
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol
from weakref import WeakValueDictionary

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.pool import events
from parallel_magics.pool.accounts import Answer, Arrival, Breakpoint, Loss, RunAccount, Setup
from parallel_magics.pool.contact import Contact
from parallel_magics.pool.members import Member, Remains
from parallel_magics.pool.reactor import Reactor
from parallel_magics.pool.scheduler import Scheduler
from parallel_magics.telemetry.lanes import Lane, Stage
from parallel_magics.telemetry.numbers import new_number
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import (
    Finish,
    Finished,
    Gpu,
    Hello,
    Initialized,
    Leave,
    Preloaded,
    Prompt,
    Reply,
    Report,
    RunChunk,
)

_MOST_FALSE_STARTS = 3  # consecutive failures to start that are tolerated, per worker
_JUST_NOW = 0.01  # seconds for which the last read of the channels counts as current

_engines: WeakValueDictionary[int, "Engine"] = WeakValueDictionary()


def engines() -> list["Engine"]:
    """Return every pool of this process, oldest first, for the monitor or to stop them. Safe in any thread."""
    return [engine for each in _engines.valuerefs() if (engine := each())]


class Starter(Protocol):
    """The object that starts an engine's workers and reports their exits."""

    def last_words(self) -> str:
        """Return recent error output, which may explain why workers cannot start."""

    def stop(self) -> None:
        """End the workers, and whatever starts them."""


class Engine(abc.ABC):
    """Runs one pool: starts and ends workers, sends them the scheduler's chunks, and fills each job's inbox."""

    is_local = True  # its workers see this machine's files as the kernel does
    chunk_cost = 0.0004  # the fixed overhead of one chunk, in seconds

    def __init__(
        self, gpus: tuple[Gpu, ...] = (), setup: Setup | None = None, quota: int | None = None, lasting: bool = False
    ) -> None:
        """Create a pool with no workers yet. Idle workers exit, unless the pool is `lasting`.

        With a `quota`, each worker is replaced after that many chunks.
        """
        self.gpus, self.setup, self.quota, self._lasting = gpus, setup, quota, lasting
        self.number = new_number()
        self.scheduler = Scheduler(quota)
        self.dead: deque[Member] = deque(maxlen=4)  # the latest workers that died unexpectedly
        self.workers: dict[int, Member] = {}
        self.accounts: dict[int, RunAccount] = {}
        self.last_error: ParallelError | None = None  # why the pool last shut down
        self.broken = False  # the pool is permanently unusable; `last_error` says why
        self.retired = False  # the pool stops once its jobs have ended
        self.launcher: Starter | None = None
        self.reactor = Reactor(lambda: self.scheduler.next_tick(), self._tick)
        self.pump, self._pool_lock = self.reactor.pump, self.reactor.locked
        self._expected_libraries: set[str] = set()  # those of a run that is about to open
        self.has_news = threading.Event()  # set when the pool is used or shut down, to end a long sleep of its watchdog
        self._false_starts = 0  # consecutive workers that died before doing any work
        self._last_used = time.perf_counter()
        _engines[self.number] = self

    @abc.abstractmethod
    def _start(self, index: int) -> bool:
        """Start the worker with this index. Return False if that failed and the pool has shut down."""

    @abc.abstractmethod
    def _send(self, worker: Member, message: object, segments: Sequence[Segment] = ()) -> None: ...

    @abc.abstractmethod
    def _let_go(self, worker: Member) -> None:
        """End a worker that has been removed from the pool, and free its resources."""

    @abc.abstractmethod
    def do_housekeeping(self) -> None:
        """Do periodic housekeeping. The watchdog calls this once a second."""

    @abc.abstractmethod
    def disown(self) -> None:
        """Close this process's connections to the workers, but leave them running. For a forked child of the kernel."""

    def size_for(self, wanted: int) -> int:
        """Return how many workers a job that asks for `wanted` can have now."""
        return wanted

    def get_ready(self, size: int, modules: list[str], at_once: int) -> float:
        """Start workers ahead of a job, and have them import `modules`, `at_once` workers at a time.

        Return, without waiting, roughly how many seconds a job that started now would have to wait for them.
        """
        return 0.0

    def start_for(self, size: int, libraries: set[str]) -> None:
        """Start the first workers for a run that uses these libraries, while the kernel still prepares that run."""
        self.pump(0)  # the launcher may have died while idle
        with self._pool_lock():
            if not (self.workers or self.broken):
                self._expected_libraries = libraries
                self._resize(size)
                self._expected_libraries = set()

    def open(self, account: RunAccount, size: int, chunks: list[events.Chunk]) -> None:
        """Register a run, resize the pool for it, and queue its first chunks."""
        if time.perf_counter() - self.reactor.last_pumped > _JUST_NOW:
            self.pump(0)  # a worker may have died while idle
        with self._pool_lock():
            if self.broken and self.last_error:
                account.inbox.append(self.last_error)
                return
            self.accounts[account.id] = account
            self._resize(size)
            self._submit(chunks)

    def resize(self, size: int) -> None:
        """Change the number of workers, as when the user starts a pool or a job runs short of memory."""
        with self._pool_lock():
            self._resize(size)

    def _resize(self, size: int) -> None:
        self._last_used = time.perf_counter()
        if size != self.scheduler.size or len(self.workers) != size:
            self._false_starts = 0
            self._handle(events.Resized(size))
            self._retire()
        if not self.has_news.is_set():
            self.has_news.set()

    def submit(self, chunks: list[events.Chunk]) -> None:
        """Queue further chunks of a run that is already open."""
        with self._pool_lock():
            self._submit(chunks)

    def _submit(self, chunks: list[events.Chunk]) -> None:
        for chunk in chunks:
            if chunk.job in self.accounts:
                self._handle(events.Submitted(chunk))

    def cancel(self, account: RunAccount, first: int = 0) -> None:
        """Cancel a run's items from index `first` on."""
        with self._pool_lock():
            self._handle(events.Cancelled(account.id, first))

    def abort(self, account: RunAccount) -> None:
        """Cancel a run from another thread, and wake the thread that drives it."""
        self.cancel(account)
        self.reactor.wake()

    def chunks_of(self, account: RunAccount) -> int:
        """Return how many of the run's chunks are queued, or may still be reported on.

        The run uses it to decide whether to send more.
        """
        with self.reactor.turn:
            return self.scheduler.chunks_of(account.id)

    def ask(self, account: RunAccount, questions: dict[Member, Any], final: bool) -> None:
        """Send each worker its question for the run's task. With `final`, the worker then closes the run.

        Each worker that is alive and has the run open will put an `Answer` in the run's inbox.
        """
        with self._pool_lock():
            for worker, question in questions.items():
                if self.workers.get(worker.index) is worker and account.id in worker.shares:
                    account.asked.add(worker)
                    self._send(worker, Finish(job=account.id, reply=True, final=final, question=question))
                    if final:
                        del worker.shares[account.id]

    def close(self, account: RunAccount) -> None:
        """Unregister a run, cancel its remaining chunks, and have the workers free its data.

        The garbage collector may call this in the middle of any other method, when it collects a result iterator.
        """
        self.reactor.soon(lambda: self._close(account))

    def _close(self, account: RunAccount) -> None:
        self._last_used = time.perf_counter()
        if self.accounts.pop(account.id, None) and self.scheduler.chunks_of(account.id):
            self._handle(events.Cancelled(account.id))
        for worker in self.workers.values():
            if worker.shares.pop(account.id, None) is None:
                continue
            # A worker that holds data worth freeing is told now, and any other with its next chunk.
            if account.spec.task.local or account.shared.segment.size or account.shared.trees:
                self._send(worker, Finish(job=account.id, reply=False))
            else:
                worker.closed.append(account.id)
        self._retire()

    def stop(self, error: ParallelError | None = None) -> None:
        """Stop all workers, and fail the open runs. With an `error`, the pool can never be used again."""
        self.broken |= error is not None
        error = error or ParallelError("The workers were stopped while this job was running.")
        self.reactor.soon(lambda: self._shut_down(error))

    def dismiss(self, patience: Callable[[], float]) -> None:
        """Close the pool, and wait up to `patience()` seconds for its workers to finish and exit.

        If that time is finite, workers that are busy or still starting are killed.
        """
        with self._pool_lock():
            self.broken, self.scheduler.size = True, 0
            self.last_error = self.last_error or ParallelError("The pool has been closed.")
            for worker in self.workers.values():
                if worker.ready:
                    self._send(worker, Leave())
        started = time.perf_counter()
        while self.workers and time.perf_counter() - started < patience():
            if patience() < math.inf:
                self.survey(_kill_if_busy)
            self.pump(0.05)

    def survey(self, look: Callable[[Member, Lane | None], Any]) -> list[Any]:
        """Call `look` with each worker and its current lane (None if idle), under the pool's lock.

        This is how other code reads what the workers are doing, or acts on them, without racing the scheduler.
        """
        self.pump(0)
        with self._pool_lock():
            lanes = {index: self.workers[index].lanes[lane] for index, (lane, _) in self.scheduler.running().items()}
            return [look(worker, lanes.get(index)) for index, worker in sorted(self.workers.items())]

    def contact(self, worker: Member) -> Contact:
        """Return a way to talk to this worker outside a job's chunks, as `%debug` and `%memory` do."""
        return Contact(
            worker=worker,
            reactor=self.reactor,
            post=functools.partial(self._send, worker),
            is_alive=lambda: self.workers.get(worker.index) is worker,
        )

    def restart(self, serial: int) -> None:
        """Kill the worker with this serial number, so that a new one replaces it."""
        with self._pool_lock():
            for worker in self.workers.values():
                if worker.serial == serial:
                    worker.kill()

    def end_idle_workers(self, seconds: float) -> None:
        """End the workers if the pool has been unused for `seconds`, or is retired.

        Workers that hold `per_worker` state are kept, unless the pool is retired.
        """
        if self._lasting or self.scheduler.places():
            return
        if self.retired or time.perf_counter() - self._last_used > seconds:
            for worker in [each for each in self.workers.values() if self.retired or not each.resident]:
                self._remove(worker)
            if not self.workers:
                self._shut_down(ParallelError("The workers were idle, and have exited."))

    def _tick(self) -> None:
        """Tell the scheduler which item each lane is running now."""
        lanes = {place: self.workers[place[0]].lanes[place[1]] for place in self.scheduler.places()}
        untimed = [place for place, lane in lanes.items() if lane.stage is not Stage.RUNNING]
        self._handle(events.Tick({place: lane.running for place, lane in lanes.items()}, untimed))

    def _on_message(self, worker: Member, message: object, memory: memoryview | None) -> None:
        """Pass a worker's message to the job, or to the handler of its type."""
        if isinstance(message, Report):
            self._on_report(worker, message, memory)
        elif isinstance(message, Finished):
            if account := self.accounts.get(message.job):
                account.inbox.append(Answer(message=message, memory=memory, worker=worker))
                account.asked.discard(worker)
        elif isinstance(message, Prompt | Reply):
            self._on_reply(worker, message)
        elif isinstance(message, Preloaded):
            worker.modules, worker.is_importing = worker.modules | set(message.modules), False
        elif isinstance(message, Hello):
            worker.pid = message.pid
            if self.setup:
                self._send(worker, *self.setup.command())
            else:
                self._on_ready(worker)
        elif isinstance(message, Initialized) and self.setup:
            if error := self.setup.conclude(message, memory):
                self.stop(error)
            else:
                self._on_ready(worker)

    def _on_reply(self, worker: Member, message: Prompt | Reply) -> None:
        """Queue a reply for `Contact.receive`, and tell the job if one of its items has reached a breakpoint."""
        if isinstance(message, Prompt) and message.paused and (account := self.accounts.get(message.paused[0])):
            account.inbox.append(Breakpoint(worker, message.paused[1]))
        worker.replies.append(message)

    def _on_ready(self, worker: Member) -> None:
        """Offer a worker that has started and run any initializer to the scheduler."""
        worker.ready = True
        if self.broken:  # the pool was closed while it started
            self._send(worker, Leave())
        self._handle(events.WorkerReady(worker.index))

    def _on_report(self, worker: Member, report: Report, memory: memoryview | None) -> None:
        """Pass a worker's report on to its job and to the scheduler."""
        place, account = (worker.index, report.lane), self.accounts.get(report.job)
        worker.done += report.done
        worker.worked, worker.resident, self._false_starts = True, report.findings.resident, 0
        failed = report.failure is not None
        if report.ended or report.done or failed:
            worker.stalled = None
        if report.unloaded is not None:
            for lost in self._handle(events.Abandoned(place)):
                if account:
                    chunk = replace(lost.chunk, start=lost.items.start, stop=lost.items.stop)
                    account.inbox.append(Arrival(report=report, memory=memory, worker=worker, chunk=chunk))
            self._handle(events.Resized(self.scheduler.size))
            return
        if account:
            account.inbox.append(
                Arrival(report=report, memory=memory, worker=worker, chunk=self.scheduler.chunk_at(place))
            )
            if report.halted or (failed and not account.spec.tolerant):  # cancel before more items go out
                self._cancel_after(account, report.start + report.done + failed)
        if losses := self._handle(events.Reported(place=place, settled=report.done + failed, ended=report.ended)):
            self._announce([_timeout(each, worker) for each in losses])

    def _cancel_after(self, account: RunAccount, first: int) -> None:
        """Cancel the items from `first` on, or all items if the run stops early."""
        self._handle(events.Cancelled(account.id, 0 if account.stop_early else first))

    def _announce(self, losses: list[Loss]) -> None:
        """Report lost items to their jobs, then replace any dead worker and resume scheduling."""
        for loss in losses:
            if account := self.accounts.get(loss.chunk.job):
                account.inbox.append(loss)
                if loss.stage is Stage.RUNNING and not account.spec.tolerant:
                    self._cancel_after(account, loss.items.start)
        self._handle(events.Resized(self.scheduler.size))

    def _on_worker_exit(self, worker: Member, cause: str) -> None:
        """Handle a worker's exit: report the items that may have caused it, and queue the others again.

        If workers keep dying before they do any work, shut the pool down instead.
        """
        if self.workers.get(worker.index) is not worker:
            return
        number, _ = self.scheduler.running().get(worker.index, (None, None))
        last = worker.remains(number or 0)
        suspects = last.suspects if number is not None else range(0)
        if not (last.on_purpose or self.broken or cause == "exit code 0"):
            worker.ended = time.perf_counter(), cause
            self.dead.append(worker)
        self._false_starts += not (worker.worked or suspects or last.on_purpose or self.broken)
        if self._false_starts > _MOST_FALSE_STARTS * self.scheduler.size > 0 and self.launcher:
            where = f" on {worker.host}" if worker.host else ""
            words = f"Workers cannot start{where}: they end with {cause}.\n{self.launcher.last_words()}".strip()
            if self.setup:
                self.stop(self.setup.failed(words))
            else:
                self._shut_down(ParallelError(words))
            return
        self._drop(worker)
        by_lane = {each: suspects if each == number else range(0) for each in range(len(worker.lanes))}
        losses = [
            _timeout(each, worker) if each.timed_out else _death(each, worker, cause, last)
            for each in self._handle(events.WorkerExited(worker.index, by_lane))
        ]
        if number is not None or last.on_purpose or self.accounts or self._lasting or not worker.ready:
            self._announce(losses)

    def _drop(self, worker: Member) -> None:
        """Remove a worker from the pool, without telling the scheduler."""
        del self.workers[worker.index]
        self._let_go(worker)
        for account in self.accounts.values():
            account.asked.discard(worker)

    def _remove(self, idle: Member) -> None:
        """Remove an idle worker from the pool and from the scheduler."""
        self._drop(idle)
        self._handle(events.WorkerExited(idle.index, {}))

    def _retire(self) -> None:
        """Stop the idle workers beyond the pool's size, except those that still have a job open."""
        for index in [] if self._lasting else self.scheduler.surplus():
            if not self.workers[index].shares:
                self._remove(self.workers[index])

    def _shut_down(self, error: ParallelError) -> None:
        """Stop the workers and the launcher, and fail every open run with `error`."""
        if limit := system.limits.behind(str(error)):
            error.args = (f"{error}\n{limit}",)
        for worker in list(self.workers.values()):
            self._drop(worker)
        if self.launcher:
            self.launcher.stop()
        self.launcher, self.scheduler, self.last_error = None, Scheduler(self.quota), error
        for account in self.accounts.values():
            account.inbox.append(error)
        self.accounts.clear()
        self.dead.clear()
        self.has_news.set()
        self.reactor.wake()

    def _handle(self, event: events.Event) -> list[events.Lose]:
        """Give an event to the scheduler and carry out its actions, except `Lose` actions, which are returned.

        After a loss, the scheduler starts no work until it gets another event.
        """
        answers, losses = [], []  # `Trimmed` answers wait, since the remaining actions were decided without them
        for action in self.scheduler.handle(event, time.perf_counter()):
            match action:
                case events.Send((index, lane), chunk):
                    self._send_chunk(self.workers[index], lane, chunk)
                case events.Start(index):
                    if not self._start(index):
                        return []
                case events.Trim((index, lane) as place, limit):
                    if (running := self.workers[index].trim(lane, limit)) is not None:
                        answers.append(events.Trimmed(place=place, limit=limit, running=running))
                case events.Expire((index, lane)):
                    self.workers[index].note_expiry(lane)
                case events.Interrupt((index, lane)):
                    self.workers[index].interrupt(lane)
                case events.Kill(index):
                    self.workers[index].kill()
                case events.Dismiss(index):
                    self._send(self.workers[index], Leave())
                case events.Lose():
                    losses.append(action)
        for answer in answers:
            if answer.place[0] in self.workers:
                self._handle(answer)
        return losses

    def _libraries(self) -> set[str]:
        """Return the libraries that the shared data of the open runs and of the initializer uses.

        A new worker is started with these already imported, where that is safe.
        """
        sharers = [*self.accounts.values(), *([self.setup] if self.setup else ())]
        return self._expected_libraries.union(*(each.shared.libraries for each in sharers))

    def _send_chunk(self, worker: Member, lane: int, chunk: events.Chunk) -> None:
        """Send a chunk to a worker, with any of the job's shared data that the worker has not been sent yet."""
        account, cargo = self.accounts[chunk.job], chunk.cargo
        sent = worker.shares.get(chunk.job)
        shares = account.shared.parcels[sent:]
        worker.shares[chunk.job] = (sent or 0) + len(shares)
        if shares:
            worker.modules |= account.shared.required
        worker.trees.update(parcel.tree for parcel in shares if parcel.tree)
        worker.assign(lane, chunk.job, chunk.stop)
        command = RunChunk(
            job=chunk.job,
            lane=lane,
            start=chunk.start,
            stop=chunk.stop,
            origin=chunk.origin,
            block=chunk.block,
            attempt=chunk.attempt,
            items=cargo.parcels,
            items_mapped=cargo.segment.fd is not None,
            first_object=cargo.first_object,
            shares=shares,
            spec=account.spec if sent is None else None,
            closed=worker.closed,
        )
        worker.closed = []
        self._send(worker, command, [account.shared.segment, cargo.segment] if shares else [cargo.segment])


def _kill_if_busy(worker: Member, lane: Lane | None) -> None:
    """Kill a worker that cannot answer `dismiss` soon, because it is running an item or is still starting."""
    if lane or not worker.ready:
        worker.kill()


def _death(lost: events.Lose, worker: Member, cause: str, last: Remains) -> Loss:
    """Describe the items that were lost with a dead worker, for their job to retry or report."""
    return Loss(
        chunk=lost.chunk,
        items=lost.items,
        worker=worker.index,
        stage=last.stage,
        cause=cause,
        frames=last.frames,
        exact=last.exact,
        began=last.since,
        host=worker.host,
    )


def _timeout(lost: events.Lose, worker: Member) -> Loss:
    """Describe an item that has timed out, with its stack, for its job to retry or report."""
    return Loss(
        chunk=lost.chunk, items=lost.items, worker=worker.index, stage=Stage.RUNNING, cause=None, frames=worker.expiry
    )


def _stop_all() -> None:
    for engine in engines():
        engine.stop()


def _disown_all() -> None:
    """In a forked child of the kernel, forget every pool without ending its workers."""
    for engine in engines():
        engine.disown()
    _engines.clear()


atexit.register(_stop_all)
system.processes.on_fork(_disown_all)
