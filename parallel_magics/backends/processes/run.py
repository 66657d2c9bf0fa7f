"""Runs a job's items on a pool: sends the chunks, and records the workers' reports in the ledger."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from parallel_magics.backends.processes import triage
from parallel_magics.backends.processes.keeping import KeptReports
from parallel_magics.backends.processes.memory import MemoryGuard
from parallel_magics.backends.processes.notes import Notes
from parallel_magics.backends.processes.spec import make_spec
from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import ParallelError, describe_item, warn
from parallel_magics.jobs import debugging, failures, randomness
from parallel_magics.jobs.input.pace import Pace
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.input.supply import Supply
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.jobs.reporting.progress import counted
from parallel_magics.jobs.reporting.timeline import Span
from parallel_magics.jobs.run import Delivery, Kind, Run, RunSpec
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping
from parallel_magics.pool.accounts import Answer, Arrival, Breakpoint, Loss, RunAccount, Stall
from parallel_magics.pool.launcher import OUT_OF_MEMORY
from parallel_magics.pool.members import Member
from parallel_magics.telemetry.lanes import Lane, Stage
from parallel_magics.telemetry.text import duration, glance
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import TEMPORARIES, Change, Checks, Findings, OutputEvent, Permission
from parallel_magics.worker.session import Task

_POLL = 0.05
_SPIN = 0.001  # seconds to busy-wait for a job of one chunk, which may be so short that sleeping would dominate
_HURRIED_SECONDS = 0.3  # to wait for an answer after an interrupt; a worker may be busy with another job
_MOST_STALLS_TOLD = 5
_LEAST_WAITING = 4.0  # seconds of item time before we hint that the items use no CPU
_MOST_DEATHS_IN_LOADING = 2  # deaths while loading shared data that are retried, since they may be chance


@dataclass(kw_only=True)
class Workload:
    """What the workers are to do, and the checks that go with it."""

    task: Task
    shared: SharedData
    code: CodeType | None = None  # identifies a function that an earlier job found to be quick
    may_be_eager: bool = True  # if the job goes on after failures, results leave their worker block by block
    on_packet: Callable[[Packet], object] = lambda packet: True  # returns whether the packet may be sent
    on_change: Callable[[Change], object] = do_nothing
    item_seconds: float | None = None  # an item's usual time, if it is known already
    may_be_patched: bool = True  # libraries may have been patched since the last job, so search them
    permission: Permission = Permission.ANYTHING
    checks: Checks | None = None


class PoolRun(Run):
    """A run that pickles its items and sends them to the worker processes of a pool."""

    _kept_reports: KeptReports | None = None

    def __init__(self, spec: RunSpec, delivery: Delivery, choice: PoolChoice, workload: Workload) -> None:
        super().__init__(spec, delivery)
        self.shared, self.pool = workload.shared, choice.engine.number
        self.workers: dict[Member, int] = {}  # the highest item that each worker has finished
        self._engine, self._workload = choice.engine, workload
        self._notes, self._answers = Notes(workload.shared), dict[Member, Answer]()
        self._answer_seconds, self._spin = math.inf, _SPIN
        self._breakpoints: list[Breakpoint] = []  # the items that wait for the user at a breakpoint
        self.failed_in: dict[int, Member] = {}  # the worker of each failed item that may stop the job
        self._stalls = self._deaths_in_loading = 0
        self._told_of_draws = self._was_debugged = False
        self._killed_for_memory: int | None = None  # the latest item that was killed for lack of memory
        self._seconds = self._cpu_seconds = 0.0  # of the items that have finished
        if choice.engine.is_local and not choice.engine.workers and self.feed.total and not self.options.keep:
            # The first search for patches takes about as long as the workers take to start, so let the two overlap.
            choice.engine.start_for(choice.workers, self.shared.libraries)
        self.shared.add_patches(search=workload.may_be_patched)
        self._claim: randomness.Claim | None = None
        try:
            self.account = self._open_account(spec.id, choice)
        except BaseException:
            self._release_claim()
            raise
        self._pace = Pace(
            workers=choice.workers, window=delivery.window, code=workload.code, chunk_cost=choice.engine.chunk_cost
        )
        self._pace.expect(workload.item_seconds, self.feed.total and self.feed.total - self.feed.taken)
        minds_memory = choice.engine.is_local and choice.workers > 1 and delivery.kind is not Kind.CALLS
        self._memory = MemoryGuard(choice.engine, self._pace, bool(workload.item_seconds)) if minds_memory else None
        self._supply = Supply(
            choice.engine, self.account, self.ledger, self.options, self._pace, workload.on_packet, self.throttle
        )

    def _open_account(self, number: int, choice: PoolChoice) -> RunAccount:
        """Choose the run's random entropy, and return the `RunAccount` by which the pool knows the run."""
        in_background = self.delivery.kind is Kind.CALLS
        if self.options.seed is not None:
            entropy = randomness.of_seed(self.options.seed)
        elif in_background:
            entropy = randomness.unique()
        else:
            self._claim = randomness.Claim(self.shared)
            entropy = self._claim.entropy
        spec = make_spec(
            self._workload.task,
            choice,
            self.options,
            entropy=entropy,
            checks_changes=not in_background,
            may_be_eager=self._workload.may_be_eager,
            permission=self._workload.permission,
            checks=self._workload.checks,
        )
        return RunAccount(id=number, spec=spec, shared=self.shared, stop_early=not self.delivery.ordered)

    def keep_in(self, keeping: Keeping) -> None:
        """Attach a store: skip the items that it has, and save the workers' reports to it."""
        super().keep_in(keeping)
        self._kept_reports = reports = KeptReports(keeping, self.ledger, self.account.inbox)
        self._supply.sift, keeping.on_tick = keeping.sift, reports.look_ahead
        self.feed.single = True  # so that an item's random numbers do not depend on which others are kept

    def _on_kept(self, index: int, item: FinishedItem) -> None:
        """Accept an item from the store, and note its draws so that the kernel's generators advance as if it ran."""
        super()._on_kept(index, item)
        known = (each if isinstance(each, str) else self.shared.known.get(id(each)) for each in item.drawn)
        self._notes.drawn.update(filter(None, known))

    @property
    def where(self) -> str:
        return f"on {counted(self._memory.wanted if self._memory else self._pace.workers, 'worker')}"

    @property
    def may_wait(self) -> bool:
        """Whether it is safe to block: not while the garbage collector has interrupted the pool's own code."""
        return not self._engine.reactor.reentered

    @property
    def unread(self) -> int:
        """How many finished items wait in the inbox, and are not yet in the ledger.

        The progress bar counts them as done.
        """
        inbox = self.account.inbox
        return sum(entry.report.done for entry in list(inbox) if isinstance(entry, Arrival)) if inbox else 0

    @property
    def item_seconds(self) -> float:
        return self.account.usual_seconds

    @property
    def _memory_remark(self) -> str:
        return self._memory.remark if self._memory and self.feed.total != 1 else ""

    @property
    def hint(self) -> str:
        """Text for the end of the progress bar: that memory is short, or that threads would suit the items better."""
        if self._memory_remark:
            return f".{self._memory_remark}"
        waits = self._seconds > _LEAST_WAITING and self._cpu_seconds < self._seconds / 10
        is_plain = self.options.pool is None and self.options.gpus is None and not self.options.rate
        is_plain = is_plain and self.options.seed is None and not self.options.private  # `io` refuses these
        if not (waits and is_plain and (self.feed.total or self.feed.taken) >= 4 * self._pace.workers):
            return ""
        return self.delivery.spell(". The workers mostly wait: --io 32 would run 32 items at a time, in threads.")

    @property
    def remark(self) -> str:
        """Text for the closing line: the hint, and any notes on random numbers and slow copying."""
        remark = self.hint[1:]
        if self._notes.drawn and not self._told_of_draws:
            remark += " Each item, or a library in it, drew random numbers of its own, not the serial ones."
        if not self.ledger.kept and self._pace.is_futile(copying := self._supply.packing + self.opening):
            remark += (
                f" Copying the items and results took {duration(copying)}, more than the workers saved:"
                " pass paths or indexes, return less, or do more for each item."
            )
        return remark

    @property
    def always_shows_summary(self) -> bool:
        return self.delivery.kind is Kind.LOOP or bool(self._memory_remark)

    @property
    def aborted(self) -> BaseException | None:
        """The error that has ended the run from outside, even if it is the pool's and still waits in the inbox."""
        of_the_pool = (entry for entry in list(self.account.inbox) if isinstance(entry, ParallelError))
        return self._aborted or next(of_the_pool, None)

    def abort(self, error: BaseException) -> None:
        if not self._aborted and self.may_wait:
            self._engine.survey(self._chart_running)
        super().abort(error)
        self._engine.abort(self.account)

    def _advance(self) -> None:
        """Read the workers' reports, attend to breakpoints and memory, and send further chunks, if there is room."""
        self.catch_up()
        if self._breakpoints:
            self._attend_breakpoint()
        ledger = self.ledger
        can_hand_over = ledger.ranges and (not self.delivery.ordered or ledger.position in ledger.ranges)
        if self._memory and time.perf_counter() >= self._memory.due:
            self._memory.look(self.item_seconds)
        if self._memory and self._memory.alone:
            self._run_alone(self._memory.alone)
        elif not (self.feed.slow and can_hand_over):
            self._supply.top_up(self.end)
        self._warn()

    def _run_alone(self, waiting: list[tuple[int, int]]) -> None:
        """Send the next item that was killed for lack of memory, once none of the run's chunks is outstanding."""
        if not self._engine.chunks_of(self.account):
            index, attempt = waiting.pop(0)
            self._supply.send_alone(range(index, index + 1), attempt)
            self._supply.top_up(min(self.end, self.feed.taken))

    def _attend_breakpoint(self) -> None:
        """Connect the user to the debugger of the earliest item that waits at a breakpoint."""
        self._breakpoints.sort(key=lambda each: each.item)
        worker, index = self._breakpoints.pop(0)
        if index < self.end and not (self.error and not self.delivery.ordered):  # otherwise the item is being stopped
            self.progress.make_way()
            self._was_debugged = True
            show = functools.partial(self._show_output_so_far, index)
            if debugging.attend(self._engine.contact(worker), self._describe(index), show):
                from bdb import BdbQuit

                self.abort(BdbQuit())

    def _show_output_so_far(self, index: int) -> None:
        """Show what an item that is in the debugger has printed."""
        self.catch_up()
        self.output.show_item(index)

    def _describe(self, index: int) -> str:
        return describe_item(index, self.ledger.packet_of(index).item(index))

    def set_window(self, window: int | None) -> None:
        """Change the limit on how many items may be ahead of the consumer, or remove it.

        A loop does this once its first items have shown how far workers can safely run ahead.
        """
        self._pace.window = window

    def poll(self) -> None:
        """Read the workers' links without waiting, and keep the run going."""
        self._engine.pump(0)
        self.attend()

    def _wait(self) -> None:
        """Read the workers' links until this run has news or something else is due."""
        chunks = self._engine.chunks_of(self.account)
        spin, self._spin = self._spin if chunks == 1 and self.feed.ended else 0.0, 0.0
        waits = (chunks or self.is_held) and not (self._supply.is_reading_kept or self._breakpoints)
        nap = min(self.nap, max(0, self._memory.due - time.perf_counter())) if self._memory else self.nap
        self._engine.pump(nap if waits else 0, until=self.has_news, spin=spin)

    def has_news(self) -> bool:
        """Return whether the run needs attention: its inbox has an entry, or an abort has yet to be handled."""
        return bool(self.account.inbox) or (self._aborted is not None and self.error is None)

    def _retry(self, items: range, attempt: int) -> None:
        """Send these items again, each by itself. One that was killed for lack of memory waits to run alone."""
        if self._memory and attempt and items.start == self._killed_for_memory:
            self._memory.alone.append((items.start, attempt))
        else:
            self._supply.send_alone(items, attempt)

    def _cancel(self, first: int) -> None:
        self._engine.cancel(self.account, first)

    def catch_up(self) -> None:
        """Handle all that the pool has put in the run's inbox, without starting new items."""
        if self._kept_reports:
            with self._kept_reports.lock:
                self._empty_inbox()
        else:
            self._empty_inbox()

    def _empty_inbox(self) -> None:
        inbox = self.account.inbox
        while inbox:
            entry = inbox.popleft()
            if isinstance(entry, Arrival):
                self._on_findings(entry.report.findings, entry.worker, entry.report.start)
                self._on_report(entry)
            elif isinstance(entry, Answer):
                self._on_findings(entry.message.findings, entry.worker, self.feed.taken)
                self._answers[entry.worker] = entry
            elif isinstance(entry, Loss):
                self._on_loss(entry)
            elif isinstance(entry, ParallelError):
                self._aborted = self._aborted or entry
                self.stop(self.ledger.position, entry)
            elif isinstance(entry, Breakpoint):
                self._breakpoints.append(entry)
            elif isinstance(entry, str):
                self.tell(entry)
            else:
                self._tell_of(entry)

    def _on_findings(self, findings: Findings, worker: Member, first: int) -> None:
        """Handle the findings that came with a worker's report of the items from `first` on."""
        self._notes.add(findings, worker)

    def _on_events(self, events: list[OutputEvent], worker: Member) -> None:
        """Queue a report's output to be shown. `CheckedRun` overrides this to take out the traces first."""
        self.output.add(events)

    def _on_report(self, arrival: Arrival) -> None:
        """Record a worker's report: its output, results, timings and any failure."""
        report, memory, worker, chunk = arrival
        start, stop = report.start, report.start + report.done
        events = report.events
        if self._kept_reports:
            self._kept_reports.add(arrival)
            events = [event for event in events if event.kind != TEMPORARIES]
        self._on_events(events, worker)
        if parcel := report.values:
            size = parcel.size + len(memory or b"")
            packet = self.ledger.packet_of(start)
            self.ledger.add(
                ResultRange(
                    start=start,
                    stop=stop,
                    packet=packet,
                    parcel=parcel,
                    memory=memory,
                    attempt=chunk.attempt,
                    size=size,
                )
            )
            self.workers[worker] = max(stop - 1, self.workers.get(worker, 0))
            self._pace.note_size(report.done, size)
        if report.unloaded is None and (count := report.done + (report.failure is not None)):
            self.account.usual_seconds = self._pace.note_time(count, report.seconds)
            self._seconds, self._cpu_seconds = self._seconds + report.seconds, self._cpu_seconds + report.cpu_seconds
            began = report.time - report.seconds
            between = max(began, report.last_began) if report.failure else report.time
            self._chart(worker.index, began, between, range(start, stop), failed=False)
            if report.failure:
                self._chart(worker.index, between, report.time, range(stop, stop + 1), failed=True)
        if report.halted:
            self.stop(stop, None)
        if report.failure:
            verdict = triage.of_failure(arrival, self.ledger)
            if isinstance(verdict, triage.FailedItem) and self.options.errors == "raise":
                index, self.failed_in[verdict.item] = verdict.item, worker
                debugging.note_origin(
                    verdict.error, self._engine.contact(worker), (report.job, index), self._describe(index)
                )
            self._act_on(verdict, chunk.attempt)

    def _on_loss(self, loss: Loss) -> None:
        """Handle the items that were lost to a worker's death or a timeout."""
        if loss.stage is Stage.RUNNING:
            now = time.perf_counter()
            self._chart(loss.worker, loss.began or now - (loss.chunk.timeout or 0), now, loss.items, failed=True)
        if self._kept_reports:
            self._kept_reports.forget(loss.items)
        if self._memory and loss.cause == OUT_OF_MEMORY:
            self._killed_for_memory = loss.items.start
            self._memory.on_kill()
        self._deaths_in_loading += loss.stage is Stage.SHARED
        if loss.stage is Stage.SHARED and self._deaths_in_loading <= _MOST_DEATHS_IN_LOADING:
            self._supply.send_again(replace(loss.chunk, start=loss.items.start, stop=loss.items.stop))
        else:
            self._act_on(triage.of_loss(loss, self.ledger), loss.chunk.attempt)

    def _act_on(self, verdict: triage.Verdict, attempt: int) -> None:
        """Rerun the suspected items, fail the one at fault, or handle a breakdown, as the verdict says."""
        match verdict:
            case triage.Suspects(items):
                self._redo(items, attempt)
            case triage.FailedItem(index, error):
                self.fail(index, error, attempt)
            case triage.Breakdown(error, kernel_can):
                self._on_breakdown(error, kernel_can)

    def _on_breakdown(self, error: BaseException, kernel_can: bool) -> None:
        """Stop the job, because workers can run none of its items. `kernel_can`: the kernel could run them."""
        self.stop(self.ledger.position, error)

    def _chart(self, worker: int, began: float, ended: float, items: range, *, failed: bool) -> None:
        """Add these items to the job's timeline."""
        if items:
            text = glance(self.ledger.packet_of(items.start).item(items.start))
            self.ledger.timeline.add(
                Span(
                    worker=worker,
                    began=began,
                    ended=ended,
                    first=items.start,
                    items=len(items),
                    text=text,
                    outcome="failed" if failed else "finished",
                )
            )

    def _tell_of(self, stall: Stall) -> None:
        """Tell the user that a worker has stalled, at most a few times in a run."""
        self._stalls += 1
        if self._stalls <= _MOST_STALLS_TOLD and not self._supply.halted:
            index = stall.item
            item = (
                [self.ledger.packet_of(index).item(index)] if index is not None and self.ledger.is_open(index) else []
            )
            last = "\nFurther stalls of this job will not be reported." if self._stalls == _MOST_STALLS_TOLD else ""
            self.tell(failures.stalled(stall, item, self.delivery) + last)

    def _warn(self) -> None:
        """Issue the queued warnings about lost changes, and about settings that workers could not copy."""
        while self._notes.changes:
            change = self._notes.changes.pop(0)
            self._workload.on_change(change)
            warning = failures.lost_change(change, self.delivery)
            if self.keeping:
                self.keeping.note_warning(warning)
            warn(warning)
        while self._notes.warnings:
            warn(self._notes.warnings.pop(0))

    def halt(self, hurried: bool) -> None:
        """Cancel the run's chunks, wait for them to end, and collect results. `hurried`: a user is waiting."""
        engine, account, self._supply.halted = self._engine, self.account, True
        if hurried:
            self._answer_seconds = _HURRIED_SECONDS
        if self._supply.opened and engine.chunks_of(account):
            if hurried and not self._aborted:
                engine.survey(self._chart_running)
            if self.ledger.position < self.feed.taken:
                engine.cancel(account)
            self._until(lambda: not engine.chunks_of(account))
        self.catch_up()

    def _chart_running(self, worker: Member, lane: Lane | None) -> None:
        """Add the worker's current item to the timeline as stopped, if it belongs to this run."""
        if lane and worker.page and lane.job == self.account.id and lane.stage is Stage.RUNNING:
            self.chart_stopped(worker.index, lane.running, worker.page.since)

    def _until(self, condition: Callable[[], object]) -> None:
        """Read the workers' links until the condition holds."""
        while not condition():
            self._engine.pump(_POLL, until=condition)

    def workers_with_data(self) -> list[Member]:
        """Return the workers that have all of the run's shared data. If none has, send it to one in an empty chunk."""
        engine, account = self._engine, self.account

        def found() -> list[Member]:
            workers = engine.survey(lambda worker, _: worker)
            return [each for each in workers if each.shares.get(account.id) == len(self.shared.parcels)]

        if not found():
            self._supply.send_nothing()
            self._until(lambda: not engine.chunks_of(account))
        return found()

    def ask(self, questions: dict[Member, Any], final: bool = False) -> dict[Member, Answer]:
        """Send each worker's `Task` its question, and return the answers. Dead or late workers give none."""
        late = set(self.account.asked)  # workers that have not answered an earlier question
        if not (questions := {worker: question for worker, question in questions.items() if worker not in late}):
            return {}
        self.catch_up()
        self._answers, deadline = {}, time.perf_counter() + self._answer_seconds
        self._engine.ask(self.account, questions, final)
        self._until(lambda: self.account.asked <= late or time.perf_counter() > deadline)
        self.catch_up()
        return {worker: answer for worker, answer in self._answers.items() if worker in questions}

    def finish(self) -> None:
        """Collect the workers' last findings, finish the run, and issue the remaining warnings."""
        if self._notes.unsettled:
            self.ask(dict.fromkeys(self._notes.unsettled), final=True)
        super().finish()
        self._warn()

    def close(self) -> None:
        self._engine.close(self.account)
        if self._memory:
            self._memory.close()
        self.shared.forget_parcels()
        # A reference cycle would keep the job's data until the next garbage collection.
        self.delivery.on_wait = self.delivery.on_failure = do_nothing
        self._release_claim()

    def _release_claim(self) -> None:
        """Give up the run's claim on the kernel's random generators, and say which of them the items drew from."""
        if self._claim:
            self._claim.release(self._notes.drawn)
            self._claim = None
