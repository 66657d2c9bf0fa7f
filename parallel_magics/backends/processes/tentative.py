"""A run of work that the user has not pointed at, and that therefore must come to no harm."""

from typing import Any

from parallel_magics.backends.processes.run import PoolRun
from parallel_magics.errors import Failure, ItemTimeout, WorkerDied, headline, warn
from parallel_magics.jobs.store.keeping import Keeping
from parallel_magics.pool.accounts import Arrival
from parallel_magics.pool.members import Member

_LEAST_COPYING = 0.15


class TentativeRun(PoolRun):
    """It hands results over only once their worker has looked for lost changes, and ends quietly at any trouble.

    Its consumer then goes on in the kernel, from the first item that it was not given.
    """

    def __init__(self, *arguments: Any) -> None:
        self._unchecked: dict[Member, list[Arrival]] = {}
        self.trouble: str | None = None  # why it has given the rest back
        super().__init__(*arguments)

    @property
    def is_futile(self) -> bool:
        """The kernel can take over at once, so it is judged early, and by the cost of one item."""
        packing, ledger = self._supply.packing, self.ledger
        if packing + self.opening < _LEAST_COPYING or not ledger.consumed or self.keeping:
            return False
        each = packing / self.feed.taken + self.opening / ledger.consumed
        return each > self.item_seconds * (1 - 1 / self._pace.workers)

    def keep_in(self, keeping: Keeping) -> None:
        super().keep_in(keeping)
        keeping.on_tick = bool  # a result is kept only once it has been checked

    def give_back(self, trouble: str, index: int | None = None) -> None:
        if index is None or index < self.end:
            self.trouble = trouble
        super().stop(self.ledger.position if index is None else index, None)

    def stop(self, index: int, error: BaseException | None, failure: Failure | None = None) -> None:
        if error is None or error is self._aborted or isinstance(error, WorkerDied | ItemTimeout):
            super().stop(index, error, failure)
        else:
            self.give_back(str(error).partition("\n")[0].rstrip("."), index)

    def _on_report(self, arrival: Arrival) -> None:
        report, worker = arrival.report, arrival.worker
        if report.failure:  # the kernel runs that item again, and raises what Python would
            self.give_back(
                "an item failed in a worker", report.start + report.done if report.unloaded is None else None
            )
            arrival = arrival._replace(report=report._replace(failure=None))
        self._unchecked.setdefault(worker, []).append(arrival)
        if not report.findings.unsettled:
            self._release(worker)
        elif report.done:
            self._pace.note_time(report.done, report.seconds)

    def _release(self, worker: Member) -> None:
        self._warn()
        for arrival in self._unchecked.pop(worker, ()):
            if arrival.report.start < self.end:
                super()._on_report(arrival)

    def _advance(self) -> None:
        super()._advance()
        if self._unchecked and not self._engine.chunks_of(self.account):
            self.ask(dict.fromkeys(self._unchecked))
            for worker in list(self._unchecked):
                self._release(worker)

    def _warn(self) -> None:
        notes = self._notes
        for change in notes.changes:
            self.give_back(f"each item changes {f'`{change.variable}`' if change.variable else 'what others hold'}")
        for warning in notes.warnings:
            self.give_back(headline(warning).partition(": ")[2].partition(". ")[0])
            if self.ledger.position:
                warn(warning)
        if notes.remark:
            self.give_back(notes.remark.strip(" .").lower())
        notes.changes, notes.warnings = [], []
        if not self.ledger.position and self.end == 0:  # so that nothing shows of it, in the generators either
            notes.remark, notes.drawn = "", set()
