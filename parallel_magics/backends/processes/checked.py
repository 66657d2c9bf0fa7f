"""A run in which a worker's result is only a try, which is checked before it is handed over."""

import time
from typing import Any, NamedTuple

from parallel_magics.backends.processes.run import PoolRun
from parallel_magics.errors import CannotSend, Failure, UnsafeLoop, headline, warn
from parallel_magics.jobs.run import Kind, Setback
from parallel_magics.jobs.store.keeping import Keeping
from parallel_magics.pool.accounts import Arrival, Loss
from parallel_magics.pool.members import Member
from parallel_magics.worker.messages import GIVES_UP, Action, Change, Findings, Permission

DRAWS = Setback(
    "its items draw from a seeded generator inside calls, and only the kernel can give the serial numbers",
    "With --seed N each item draws numbers of its own, in the workers.",
)
DEAR_COPIES = Setback("its items and results take longer to copy than to run", is_about_speed=True)
_UNPROVEN_SECONDS = 2.0


class Effort(NamedTuple):
    """What the workers have spent on the items that they have finished."""

    items: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    bookkeeping: float = 0.0  # the part of the seconds that plain Python would not have spent


class CheckedRun(PoolRun):
    """Holds results back until their worker has looked for lost changes. Any trouble is a setback, and no error.

    The job then throws away the tries from the first doubtful item on, and goes on in another way.
    """

    def __init__(self, *arguments: Any) -> None:
        self._unchecked: dict[Member, list[Arrival]] = {}
        self._spoilt: dict[Member, Setback] = {}  # the workers whose later results cannot be trusted either
        self._lasting: dict[Member, Action] = {}
        self._bookkeeping: dict[Member, float] = {}
        self._judged: set[str | int] = set()  # the generators of which it has asked whether they are seeded
        self._owed = False  # one of them is
        self.effort, self._started = Effort(), time.perf_counter()
        super().__init__(*arguments)
        self._first, self._pace.is_cautious = self.ledger.position, self.delivery.kind is Kind.LOOP

    @property
    def unread(self) -> int:
        return super().unread + sum(each.report.done for held in list(self._unchecked.values()) for each in held)

    @property
    def is_unproven(self) -> bool:
        return self.ledger.position == self._first and time.perf_counter() < self._started + _UNPROVEN_SECONDS

    @property
    def lasting_action(self) -> str | None:
        action = max(self._lasting.values(), default=None)
        if action and action.item >= self.ledger.position:
            return f"item {action.item} has already gone on to {action.words}"
        return None

    def keep_in(self, keeping: Keeping) -> None:
        super().keep_in(keeping)
        assert self._kept_reports is not None
        self._kept_reports.may_keep = lambda arrival: (
            self._is_sound(arrival) and not self._unchecked.get(arrival.worker)
        )

    def _is_sound(self, arrival: Arrival) -> bool:
        findings = arrival.report.findings
        return arrival.report.is_checked and not (findings.changes or findings.forbidden or self.setback)

    def stop(self, index: int, error: BaseException | None, failure: Failure | None = None) -> None:
        if error is not None and self._is_ours(error):
            self.set_back(Setback.of(error), index)
        elif error is None or not self.setback or index < self.end:
            super().stop(index, error, failure)

    def _is_ours(self, error: BaseException) -> bool:
        """Whether plain Python would not have raised it. A map keeps its `CannotSend`."""
        return self.delivery.kind is Kind.LOOP and isinstance(error, CannotSend | UnsafeLoop)

    def fail(self, index: int, error: BaseException, attempt: int) -> None:
        if self._is_ours(error):
            self.set_back(Setback.of(error), index)
        elif not self.setback or index < self.end:
            super().fail(index, error, attempt)

    def _on_feed_error(self) -> None:
        if (error := self.feed.error) is not None and self.feed.unsent and self._is_ours(error):
            self.set_back(Setback.of(error), self.feed.taken)
        else:
            super()._on_feed_error()

    def _on_breakdown(self, error: BaseException, kernel_can: bool) -> None:
        if kernel_can and not self.error:
            self.set_back(Setback(f"workers cannot load its functions and data ({headline(error)})"), 0)
        else:
            super()._on_breakdown(error, kernel_can)

    def set_back(self, setback: Setback, index: int) -> None:
        super().set_back(setback, max(index, self.ledger.position))

    def _on_findings(self, findings: Findings, worker: Member, first: int) -> None:
        super()._on_findings(findings, worker, first)
        first = min([first, *(each.report.start for each in self._unchecked.get(worker, ()))])
        self._bookkeeping[worker] = findings.bookkeeping
        if findings.lasting:
            self._lasting[worker] = findings.lasting
            if self._workload.permission is Permission.NOTHING:
                self.wind_down(self._for_action(findings.lasting))
        if findings.forbidden:
            self.set_back(self._for_action(findings.forbidden), findings.forbidden.item)
        if findings.changes:
            self._spoilt.setdefault(worker, _for_change(findings.changes[0]))
        elif findings.drawn and self._has_drawn_serial_numbers(findings):
            self._spoilt.setdefault(worker, DRAWS)
        if worker in self._spoilt:
            self.set_back(self._spoilt[worker], first)
        self._notes.changes.clear()
        while self._notes.warnings:  # such as that two items have written one file
            warning = self._notes.warnings.pop(0)
            self.set_back(Setback.of(warning), 0)
            if self._notes.collided < self.ledger.position:  # both had been applied
                warn(warning)

    def _has_drawn_serial_numbers(self, findings: Findings) -> bool:
        new = set(findings.drawn) - self._judged
        self._judged |= new
        self._owed |= bool(new and self._workload.owes_serial_numbers and self._claim and self._claim.has_seeded(new))
        return self._owed

    def _for_action(self, action: Action) -> Setback:
        if action.words == GIVES_UP:
            return DEAR_COPIES
        if self._workload.permission is Permission.NOTHING:
            why = f"its items {action.words}, which one past a `break` must not do"
            return Setback(why, "If that would do no harm, add --allow-break.")
        return Setback(f"its items {action.words}, which must not happen twice, or out of turn")

    def _on_report(self, arrival: Arrival) -> None:
        report, worker, before = arrival.report, arrival.worker, self.effort
        if report.done:
            seconds, cpu = before.seconds + report.seconds, before.cpu_seconds + report.cpu_seconds
            self.effort = Effort(before.items + report.done, seconds, cpu, sum(self._bookkeeping.values()))
        self._unchecked.setdefault(worker, []).append(arrival)
        if report.is_checked or report.unloaded is not None:
            self._release(worker)
        elif report.done:
            self._pace.note_time(report.done, report.seconds)

    def _release(self, worker: Member) -> None:
        for arrival in self._unchecked.pop(worker, ()):
            report = arrival.report
            failed = report.start + report.done
            has_acted = any(each.item >= failed for each in self._lasting.values())
            if report.failure and report.unloaded is None and self._workload.repeats_failures and not has_acted:
                self.set_back(Setback("an item failed in a worker"), failed)
            if report.start < self.end or not (self.setback or worker in self._spoilt):  # a resume would apply it
                super()._on_report(arrival)

    def _on_loss(self, loss: Loss) -> None:
        """A worker that has died cannot check its last results, so those items run again if they may."""
        for worker in [each for each in self._unchecked if each.index == loss.worker]:
            if worker in self._lasting or not loss.cause:
                self._release(worker)
            for report, _, _, chunk in self._unchecked.pop(worker, ()):
                self._retry(range(report.start, report.start + report.done + bool(report.failure)), chunk.attempt)
        super()._on_loss(loss)

    def _advance(self) -> None:
        super()._advance()
        if self._unchecked and not self._engine.chunks_of(self.account):
            self._check_the_rest()

    def _check_the_rest(self) -> None:
        answers = self.ask(dict.fromkeys(self._unchecked))
        for worker in list(self._unchecked):
            if worker in answers or not self._supply.halted:
                self._release(worker)
        self._unchecked.clear()

    def halt(self, hurried: bool) -> None:
        super().halt(hurried)
        if self._unchecked:
            self._check_the_rest()
        if self._owed or (self.setback and self.ledger.position == self._first):  # nothing shows of such tries
            self._notes.forget()


def _for_change(change: Change) -> Setback:
    name = change.variable
    if name is None:
        whose = "that other items hold too" if change.item is None else "in place"
        return Setback(f"an item changes a {change.type_name} {whose}")
    if not name.isidentifier():
        return Setback(f"its items change {name}", "Return the values instead.")
    return Setback(f"its items change `{name}`", "Return the values instead.", variable=name)
