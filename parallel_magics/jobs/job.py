"""One run of a map or loop, on the kernel's side: it feeds the pool, and hands finished items to its consumer."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from parallel_magics.errors import Failure, ParallelError, warn
from parallel_magics.jobs import failures
from parallel_magics.jobs.input.pace import Pace
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.input.supply import Supply
from parallel_magics.jobs.ledger import Ledger, Piece
from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.jobs.reporting.output import Output, output_limit
from parallel_magics.jobs.reporting.progress import Progress
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.jobs.reporting.status import Status
from parallel_magics.jobs.reporting.timeline import Span
from parallel_magics.jobs.triage import Triage
from parallel_magics.options import Options
from parallel_magics.pool import interrupts
from parallel_magics.pool.accounts import Account, Answer, Arrival, Loss, Stall
from parallel_magics.pool.members import Member
from parallel_magics.pool.modules import own_modules
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.text import duration, glance
from parallel_magics.transfer import references
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker import resident
from parallel_magics.worker.environment import rng
from parallel_magics.worker.environment.context import Recorder
from parallel_magics.worker.messages import Change, Findings, JobSpec
from parallel_magics.worker.session import Task

_POLL = 0.1  # the longest wait without a look at the progress bar
_HURRIED_SECONDS = 0.3  # for an answer, after an interrupt: a worker may be busy with another job
_MOST_STALLS_TOLD = 5
_recorder = Recorder()


@dataclass
class Consumer:
    """What differs between a map, a stream, a loop and a call on a `Pool`."""

    label: str
    ordered: bool  # pieces come in input order, and items before a failure finish first
    window: int | None = None
    shows_output: bool = False  # it takes finished items' output from the replay itself
    is_loop: bool = False
    live_offset: float = math.inf  # the earliest item's output shows at once, up to this offset
    code: CodeType | None = None
    bars: list[Any] = field(default_factory=list)
    eager: bool = True  # if it goes on after failures, results leave their worker block by block
    salt: int = 0  # set by the drop-ins, which neither advance the kernel's generators nor look for changes
    on_packet: Callable[[Packet], None] | None = None
    on_change: Callable[[Change], None] | None = None
    on_wait: Callable[[], None] | None = None


def current_context() -> bytes:
    return _recorder.record(own_modules.versions())


def make_spec(task: Task, choice: PoolChoice, options: Options, consumer: Consumer) -> JobSpec:
    tolerant = options.errors == "continue" or options.retries > 0
    eager = consumer.eager and (tolerant or options.timeout is not None)
    randomness = rng.kernel_entropy(options.seed), options.seed
    particulars = (
        choice.workers,
        choice.threads,
        *randomness,
        options.private,
        output_limit(),
        resident.living_factories(),
    )
    return JobSpec(task, current_context(), *particulars, tolerant, eager, not consumer.salt, consumer.salt)


class ActiveJob:
    """Call `finish` whatever happens. It does not raise `error`: the consumer does."""

    def __init__(
        self, task: Task, ledger: Ledger, shared: SharedData, choice: PoolChoice, options: Options, consumer: Consumer
    ) -> None:
        self.ledger, self.feed, self.shared = ledger, ledger.feed, shared
        self._engine, self._options, self._consumer = choice.engine, options, consumer
        self.workers: dict[Member, int] = {}  # the last item that each has finished
        self.hurried = False  # the user has interrupted it
        shared.add_patches()
        self.account = account = Account(make_spec(task, choice, options, consumer), shared, not consumer.ordered)
        self.output = Output(account.spec.output_limit, ledger.output)
        self._pace = Pace(choice.workers, consumer.window, consumer.code, choice.engine.chunk_cost)
        self._supply = Supply(choice.engine, account, ledger, options, self._pace, consumer.on_packet)
        self._triage = Triage(choice.engine, account, ledger, self._supply, options)
        shown = options.progress, consumer.bars, ledger.done
        self.progress = Progress(consumer.label, self.feed.total, choice.workers, *shown)
        self._unsettled: set[Member] = set()
        self._changes: list[Change] = []
        self._reported: set[object] = set()
        self._drawn: set[str | int] = set()
        self._answers: dict[Member, Answer] = {}
        self._stalls = 0
        self.status = Status(consumer.label, choice.engine, account, ledger)
        self._posted = False

    @property
    def error(self) -> BaseException | None:
        return self._triage.error

    @property
    def failure(self) -> Failure | None:
        return self._triage.failure

    @property
    def end(self) -> float:
        return self._supply.end

    def next_piece(self) -> Piece | None:
        """Wait for finished items, which the consumer passes to `consume`. None after the last, or at an error."""
        while True:
            self.attend()
            if piece := self.ready_piece():
                return piece
            if self.is_over():
                return None
            self._wait()

    def ready_piece(self) -> Piece | None:
        ledger, consumer = self.ledger, self._consumer
        while True:
            if consumer.ordered:
                piece = ledger.pieces.get(ledger.position) if ledger.position < self._supply.end else None
            else:
                piece = None if self.error else next(iter(ledger.pieces.values()), None)
            if piece is None or self._open(piece):
                break
        if piece and ledger.output:
            self.progress.make_way()
            if piece.start == ledger.position and not consumer.shows_output:
                self.output.show_before(piece.stop)
        return piece

    def _open(self, piece: Piece) -> bool:
        if piece.packet:
            self.feed.refresh(piece.packet)
        try:
            started = time.perf_counter()
            self.ledger.open(piece)
            self._pace.copying += time.perf_counter() - started
        except (Exception, SystemExit) as trouble:
            self._triage.on_unopened(piece, trouble)
            self._supply.top_up() if not self._triage.halted else None
            return False
        return True

    def consume(self, piece: Piece) -> None:
        self.ledger.consume(piece)
        if self.ledger.output and not self._consumer.shows_output:
            self.output.show_before(self.ledger.position)

    def attend(self) -> None:
        """Keep the workers fed. A consumer that spends long on one piece calls this now and then."""
        interrupts.checkpoint()
        self._read_inbox()
        if not (self.feed.slow and self.ledger.pieces and self._can_hand_over()):
            self._supply.top_up()
        if not self._posted:
            self._posted = True
            self.status.post()
            publisher.ring()
        if self.feed.ended and self.feed.error is not None and not self.error:
            self._triage.on_feed_error()
        self._warn()
        self.progress.update(self.ledger.done)

    def _can_hand_over(self) -> bool:
        return not self._consumer.ordered or self.ledger.position in self.ledger.pieces

    def poll(self) -> None:
        self._engine.pump(0)
        self.attend()

    def is_over(self) -> bool:
        if (self.error is not None and not self._consumer.ordered) or self.ledger.position >= self._supply.end:
            return True
        return self.feed.ended and self.feed.error is None and self.ledger.position >= self.feed.taken

    def _wait(self) -> None:
        if self.ledger.position in self.ledger.output:
            self.progress.make_way()
            self.output.show_item(self.ledger.position, self._consumer.live_offset)
        if self._consumer.on_wait:
            self._consumer.on_wait()
        self._engine.pump(_POLL if self._engine.chunks_of(self.account) else 0, until=self.account.inbox.__len__)

    def _read_inbox(self) -> None:
        inbox = self.account.inbox
        while inbox:
            entry = inbox.popleft()
            if isinstance(entry, Arrival):
                self._note(entry.report.findings, entry.worker)
                self._on_report(entry)
            elif isinstance(entry, Answer):
                self._note(entry.message.findings, entry.worker)
                self._answers[entry.worker] = entry
            elif isinstance(entry, Loss):
                if entry.stage is Stage.RUNNING:
                    now = time.perf_counter()
                    self._chart(entry.worker, entry.began or now - (entry.chunk.timeout or 0), now, entry.items, True)
                self._triage.on_loss(entry)
            elif isinstance(entry, ParallelError):
                self._triage.stop(self.ledger.position, entry)
            elif isinstance(entry, str):
                self.progress.make_way()
                print(entry, file=sys.stderr, flush=True)
            else:
                self._tell_of(entry)

    def _note(self, findings: Findings, worker: Member) -> None:
        self._changes += findings.changes
        self._drawn.update(findings.drawn)
        (self._unsettled.add if findings.unsettled else self._unsettled.discard)(worker)

    def _on_report(self, arrival: Arrival) -> None:
        report, memory, worker, chunk = arrival
        stop = report.start + report.done
        self.output.add(report.events)
        if report.values:
            size = (len(report.values.data) if isinstance(report.values.data, bytes) else 0) + len(memory or b"")
            packet = self.ledger.packet_of(report.start)
            self.ledger.add(Piece(report.start, stop, packet, report.values, memory, attempt=chunk.attempt, size=size))
            self.workers[worker] = max(stop - 1, self.workers.get(worker, 0))
            self._pace.note_size(report.done, size)
        if report.unloaded is None and (count := report.done + (report.failure is not None)):
            self.account.usual_seconds = self._pace.note_time(count, report.seconds)
            began = report.time - report.seconds
            between = max(began, report.last_began) if report.failure else report.time
            self._chart(worker.index, began, between, range(report.start, stop), False)
            if report.failure:
                self._chart(worker.index, between, report.time, range(stop, stop + 1), True)
        if report.halted:
            self._triage.stop(stop, None)
        if report.failure:
            self._triage.on_failure(arrival)

    def _chart(self, worker: int, began: float, ended: float, items: range, failed: bool) -> None:
        if items:
            text = glance(self.ledger.packet_of(items.start).item(items.start))
            self.ledger.timeline.add(Span(worker, began, ended, items.start, len(items), text, failed))

    def _tell_of(self, stall: Stall) -> None:
        self._stalls += 1
        if self._stalls <= _MOST_STALLS_TOLD and not self._triage.halted:
            known = stall.item is not None and self.ledger.is_open(stall.item)
            item = [self.ledger.packet_of(stall.item).item(stall.item)] if known and stall.item is not None else []
            last = "\nFurther stalls of this job are not told." if self._stalls == _MOST_STALLS_TOLD else ""
            self.progress.make_way()
            print(failures.stalled(stall, item, resumable=not self._consumer.salt) + last, file=sys.stderr, flush=True)

    def _warn(self) -> None:
        while self._changes:
            change = self._changes.pop(0)
            if change.variable not in self._reported:
                self._reported.add(change.variable)
                if self._consumer.on_change:
                    self._consumer.on_change(change)
                warn(failures.lost_change(change, self._consumer.is_loop))

    def halt(self) -> None:
        """Stop the items that still run, and wait for what their workers have to report."""
        engine, account, self._triage.halted = self._engine, self.account, True
        if self._supply.opened and engine.chunks_of(account):
            if self.ledger.position < self.feed.taken:
                engine.cancel(account)
            self._until(lambda: not engine.chunks_of(account))
        self._read_inbox()

    def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._engine.pump(_POLL / 2, until=condition)

    def ask(self, questions: dict[Member, Any], final: bool = False) -> dict[Member, Answer]:
        """Put a question to the task in each of these workers. Those that have died give no answer."""
        late = set(self.account.asked)  # they still owe an earlier one
        if not (questions := {worker: question for worker, question in questions.items() if worker not in late}):
            return {}
        self._read_inbox()
        self._answers, deadline = {}, time.perf_counter() + (_HURRIED_SECONDS if self.hurried else math.inf)
        self._engine.ask(self.account, questions, final)
        self._until(lambda: self.account.asked <= late or time.perf_counter() > deadline)
        self._read_inbox()
        return {worker: answer for worker, answer in self._answers.items() if worker in questions}

    def finish(self, used: int | None = None) -> None:
        """Stop what still runs, collect the last findings, and free the workers' copies.

        `used` is how many items the consumer made use of, if not all that it was given.
        """
        ledger = self.ledger
        if self._engine.reactor.reentered:  # the collector is dropping a stream, and must not wait
            self.abandon(None)
            return
        try:
            self.halt()
            self.ask(dict.fromkeys(self._unsettled), final=True)
            if self.failure and (not self._consumer.ordered or self.failure.index == ledger.position):
                ledger.failures[self.failure.index] = self.failure
                self.output.show_before(self.failure.index + 1)
        finally:
            self.abandon(self.error)
            self._advance_generators()
            done = ledger.done if used is None else used
            self.progress.close(done, self._is_complete(), self._remark(), self._consumer.is_loop)
        self._warn()

    def _remark(self) -> str:
        remark = ""
        if self._drawn:
            remark += " Each item, or a library in it, drew random numbers of its own, not the serial ones."
        if self._pace.is_futile:
            remark += (
                f" Copying the items and results took {duration(self._pace.copying)}, more than the workers saved:"
                " pass paths or indexes, return less, or do more for each item."
            )
        return remark

    def stop_feeding(self, error: BaseException) -> None:
        """Items that have been sent finish, and then the job ends with `error`."""
        if not self.feed.ended:
            self._triage.stop(self.feed.taken, error)

    def _is_complete(self) -> bool:
        return self.feed.ended and self.ledger.position >= self.feed.taken and self.error is None

    def abandon(self, error: BaseException | None) -> None:
        """The last step of `finish`. It serves alone where nothing is wanted of the workers and nobody may wait."""
        self._engine.close(self.account)
        self.shared.forget_parcels()
        self.status.withdraw(self._is_complete(), error)
        publisher.ring()

    def _advance_generators(self) -> None:
        """So that the next job draws other numbers. With a seed of its own, a job leaves them alone."""
        for key in self._drawn if self._options.seed is None and not self._consumer.salt else ():
            if isinstance(key, int):
                generator = rng.adapt(references.resolver(self.shared.objects)(key))
            else:
                generator = rng.global_generator(key) if key in sys.modules else None
            if generator:
                generator.draw()
