"""A loop as the consumer of a job: it applies the iterations to the notebook, in order."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from parallel_magics.errors import ParallelWarning, UnsafeLoop, add_note, warn
from parallel_magics.jobs import failures
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.ledger import Ledger, Piece
from parallel_magics.jobs.run import Kind, Run, RunSpec
from parallel_magics.jobs.state import State
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import usage
from parallel_magics.loops.planning import comprehensions, mending
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.loop import Ending, Home, Loop
from parallel_magics.loops.runtime.plain import PlainLoop
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.runtime.split import SplitLoop
from parallel_magics.loops.runtime.tape import Tape
from parallel_magics.loops.worker.task import Raised, unwrap
from parallel_magics.options import Options
from parallel_magics.transfer.tracking.changes import same_value


class LoopConsumer(Consumer):
    """Keeps what lasts of a loop from one run to the next, and chooses how each run goes: split, or as plain Python."""

    kind = Kind.LOOP

    def __init__(self, cell: Home, number: int, feed: LoopFeed, bars: list[Any]) -> None:
        site = cell.sites[number]
        self.loop = Loop(home=cell, syntax=site.loop, filename=cell.filename, namespace=cell.namespace, feed=feed)
        self._one_each = True  # in every text that it has had
        self.move_to(cell, number)
        self._bars = bars
        self._left: dict[str, tuple[Any, int]] = {}  # its input's and its outputs' variables, as it left them
        self.stopped_cell = False  # its exception has ended the cell, so the statements after it are owed too
        self._container: Any = site.container and site.container()  # a comprehension's result
        self._elements: list[Any] = []  # of a list with one for each item, in the order of the items
        self._before_late: tuple[dict[int, Any], int] = {}, 0  # those by item, and their number, before a late run
        self._player: SplitLoop | PlainLoop | None = None  # during a run

    def move_to(self, cell: Home, number: int) -> None:
        """From now on it has the text of that loop."""
        self.cell, self.number, loop = cell, number, self.loop
        loop.home, loop.syntax, loop.filename = cell, cell.sites[number].loop, cell.filename
        self._one_each &= cell.sites[number].one_each
        name, line = failures.cell_name(cell.filename), loop.syntax.lineno
        self.label, loop.feed.line = f"Loop in {name}, line {line}" if name else f"Loop on line {line}", line

    def open_input(self) -> LoopFeed:
        return self.loop.feed

    def deliver(self, job: Job) -> Any:
        if job.is_spent:
            return self._container
        whole, self.stopped_cell = self.stopped_cell, False
        try:
            return self.cell.resume(self.number, job, whole)
        except BaseException:
            self.stopped_cell |= whole and self.loop.ending is Ending.NOT_YET
            raise

    def run_loop(self, job: Job) -> Any:
        """Returns the comprehension's result, or else False if the loop has ended by `break`."""
        loop = self.loop
        if job.life.state is not State.FINISHED or (job.ledger.failures and loop.ending is Ending.INPUT):
            self._tell_of_resume(job.ledger)
            try:
                job.complete()
            finally:
                loop.namespace.pop(comprehensions.RESULT, None)
        return loop.ending is not Ending.BREAK if self._container is None else self._container

    def _tell_of_resume(self, ledger: Ledger) -> None:
        loop = self.loop
        if loop.half_applied is not None:
            message = (
                f"Iteration {loop.half_applied} was stopped in the kernel, and now runs again from its first line. "
                "What its earlier lines did, they do twice."
            )
            warn(ParallelWarning(message), (loop.filename, loop.syntax.lineno))
        self._tell_of_changes()
        if loop.ending is Ending.INPUT and ledger.failures:
            print("The iterations that were left out run now, after the others.", file=sys.stderr)

    def _variables(self) -> dict[str, tuple[Any, int]]:
        site, namespace = self.cell.sites[self.number], self.loop.namespace
        names = usage(site.loop.iter).reads | (set() if site.container else mending.outputs(site))
        values = {name: namespace[name] for name in sorted(names) if name in namespace}
        return {name: (each, len(each) if isinstance(each, list) else 0) for name, each in values.items()}

    def _tell_of_changes(self) -> None:
        loop, now, outputs = self.loop, self._variables(), mending.outputs(self.cell.sites[self.number])
        left, self._left = self._left, {}
        for name in sorted(left.keys() & now.keys()):
            rebound, where = not same_value(left[name][0], now[name][0]), (loop.filename, loop.syntax.lineno)
            if name in outputs and (rebound or left[name][1] != now[name][1]):
                words = f"`{name}` has changed since the loop stopped. The items that are left go into it as it is now."
                warn(ParallelWarning(words), where)
            elif rebound and not callable(now[name][0]):
                warn(failures.input_edited(), where)

    def take_values(self) -> list[Any]:
        """Those that a comprehension has made since the last call."""
        values = list(self._container or ())
        if values:
            self._container.clear()
        return values

    def _show_container(self) -> None:
        if self._container is not None:
            self.loop.namespace[comprehensions.RESULT] = self._container

    def plan_early(self) -> tuple[Program, Facts]:
        """The program that its first run will have, before there is a job."""
        self._show_container()
        self.loop.first = self.loop.feed.peek()
        self.loop.planned, facts = self.loop.plan(self.cell.options)
        return self.loop.planned, facts

    def prepare(self, spec: RunSpec) -> Run:
        loop = self.loop
        self._show_container()
        loop.take_back_stage()
        if not loop.first and not spec.ledger.feed.taken:
            loop.first = loop.feed.peek()
        nothing_to_plan = loop.ending is Ending.BREAK or not (loop.first or _may_go_on(loop.feed, spec.options))
        if spec.options.serial or nothing_to_plan or self.cell.shares_inside(loop, spec.options):
            self._player = PlainLoop(loop, spec, self._bars)
        else:
            options = dataclasses.replace(self.cell.options, job=spec.options)
            self._player = SplitLoop(loop, spec, options, self._bars)
        return self._player.run

    def rewind(self, ledger: Ledger) -> None:
        """Records from before a resume are of use only if today's text and definitions split the loop as those did."""
        assert self._player is not None
        loop = self.loop
        ledger.rewind(keep_results=loop.program == self._player.program, again=loop.ending is Ending.INPUT)
        if not ledger.pieces:
            loop.waiting = {}
            loop.feed.forget_plan()

    def begin(self, run: Run) -> None:
        assert self._player is not None
        loop, self._bars = self.loop, []  # the bars close with this run
        loop.program, loop.half_applied = self._player.program, None
        self._player.begin()
        if self._one_each and loop.ending is Ending.INPUT:
            self._before_late = dict(zip(run.ledger.delivered(), self._elements, strict=False)), len(self._container)

    def take(self, run: Run, piece: Piece) -> None:
        assert self._player is not None
        self._player.take(piece)

    def wind_up(self, run: Run, error: BaseException | None) -> None:
        assert self._player is not None
        if isinstance(error, ValueError) and error is run.feed.error and "closed file" in str(error):
            add_note(error, "A `with` closes its file when the loop stops. To be able to resume, loop over list(file).")
        try:
            self._player.wind_up(error)
        except UnsafeLoop:
            self.loop.ending = Ending.REFUSED
            raise
        finally:
            self._note_elements(run.ledger)
            if isinstance(error, UnsafeLoop):
                self.loop.ending = Ending.REFUSED
            elif self._player.broke:
                self.loop.ending = Ending.BREAK
                run.ledger.end_here()

    def _note_elements(self, ledger: Ledger) -> None:
        if self._one_each and self.loop.ending is Ending.INPUT:  # the late elements belong in their items' places
            known, length = self._before_late
            late = [index for index in ledger.delivered() if index not in known]
            merged = known | dict(zip(late, self._container[length:], strict=False))
            self._container[:] = [merged[index] for index in sorted(merged)]
        if self._one_each:
            self._elements = list(self._container)

    def on_end(self, job: Job) -> None:
        loop, self._player = self.loop, None
        if self.cell.refusal:
            loop.first, job.refusal = [], self.cell.refusal
            loop.left = _unapplied(job.ledger, loop.feed) if self.cell.tentative else iter(())
            if job.life.state is State.FINISHED and self.cell.tentative:
                job.ledger.end_here()
            return
        if loop.ending is Ending.REFUSED:
            job.refusal = "This loop was refused while it ran. Mend it as the message says, and run its cell."
        elif job.life.state is State.FINISHED and loop.ending is Ending.NOT_YET:
            loop.ending = Ending.INPUT
        elif job.life.state is State.FINISHED and loop.ending is Ending.BREAK and job.ledger.failures:
            job.refusal = "This loop has ended by `break`."
        if job.is_spent or job.refusal:
            loop.first, loop.waiting, loop.tape, loop.stopped_at = [], {}, Tape(), None
        else:
            self._left = self._variables()

    def has_work_left(self, ledger: Ledger) -> bool:
        return bool(ledger.failures) or self.stopped_cell

    def results(self, job: Job) -> dict[int, Any]:
        """An iteration has no value, unless it makes one element of a list."""
        applied = job.ledger.delivered()
        return dict(zip(applied, self._elements, strict=False)) if self._one_each else dict.fromkeys(applied)


def _unapplied(ledger: Ledger, feed: LoopFeed) -> Iterator[Any]:
    """The rest of the input, from the first iteration that has not been applied, and then its error, if any."""
    packets = sorted(ledger.packets, key=lambda packet: packet.start)
    for packet in packets:
        packet.restore(
            [position for position, watch in packet.watches.items() if watch.changed() and packet.sent is packet.items]
        )
    taken = [
        packet.item(index) for packet in packets for index in range(max(packet.start, ledger.position), packet.stop)
    ]
    error = feed.reader.error
    return itertools.chain(
        taken, feed.reader.rest(), map(unwrap, [Raised(error)] if isinstance(error, Exception) else ())
    )


def _may_go_on(feed: LoopFeed, options: Options) -> bool:
    """Whether items may follow although the input has raised in place of the first."""
    return feed.taken > 0 or (feed.error is not None and options.errors == "continue")
