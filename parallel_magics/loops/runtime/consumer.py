"""A loop as the consumer of a job: it applies the iterations to the notebook, in order."""

import ast
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from parallel_magics.backends.checks.lessons import Lessons
from parallel_magics.errors import CannotSend, ParallelWarning, UnsafeLoop, add_note, message_of, warn
from parallel_magics.jobs import failures
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.run import Kind, Run, RunSpec, Setback
from parallel_magics.jobs.state import JobEvent, JobState
from parallel_magics.loops.analysis.usage import jumps, usage
from parallel_magics.loops.planning import comprehensions, mending
from parallel_magics.loops.runtime import foresight
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.loop import Loop, LoopEnding
from parallel_magics.loops.runtime.plain import PlainLoop, plain_function
from parallel_magics.loops.runtime.replay import ReplayBuffer
from parallel_magics.loops.runtime.split import SplitLoop
from parallel_magics.loops.worker.task import Raised, unwrap
from parallel_magics.options import Options
from parallel_magics.transfer.kinds import same_value

_NOT_RESUMABLE = (
    "This job ran inside a call or a statement, which has ended with it. Run that again. "
    "A `for` loop at the top of a %%parallel cell can be resumed."
)


def label_of(filename: str, line: int) -> str:
    """Return the loop's name for the progress bar and the monitor."""
    name = failures.cell_name(filename)
    return f"Loop in {name}, line {line}" if name else f"Loop on line {line}"


class ResumableCell(Protocol):
    """What a `LoopConsumer` needs from the cell that contains its loop."""

    def resume(self, job: Job, whole: bool) -> Any:
        """Continue the job at its loop's position in the cell and then, with `whole`, run the rest of the cell."""

    def between_iterations(self) -> None:
        """Let a background cell save its progress, now that the variables match the applied iterations."""


class LoopConsumer(Consumer):
    """Applies a loop's iterations in order, and chooses how each of its runs goes: in workers, or as plain Python."""

    kind = Kind.LOOP

    def __init__(self, loop: Loop, cell: ResumableCell | None = None, bars: list[Any] | None = None) -> None:
        self.loop, self.cell, self._bars = loop, cell, bars or []
        self.can_resume = cell is not None
        self._one_each = True  # every version of its code has made one list element for each item
        self.note_text()
        self._left: dict[str, tuple[Any, int]] = {}  # the result of `_variables` when the loop stopped
        self.stopped_cell = False  # the loop's exception ended the cell, so a resume runs the rest too
        self.container: Any = loop.site.container and loop.site.container()  # a comprehension's result
        self._elements: list[Any] = []  # a list comprehension's elements in input order, if each item makes one
        # Before failed items are retried: the elements by their item's index, and how many there were.
        self._before_late: tuple[dict[int, Any], int] = {}, 0
        self._player: SplitLoop | PlainLoop | None = None  # runs and applies the iterations of the current run
        self.left: Iterator[Any] = iter(())  # the items handed back for the user's own code to run
        if self.container is not None:
            loop.variables.add(comprehensions.RESULT, self.container)

    def note_text(self) -> None:
        """Update what depends on the loop's source code. Call this whenever that code is replaced."""
        loop = self.loop
        self._one_each &= loop.site.one_each
        loop.feed.may_end_early = any(isinstance(each, ast.Break) for each in jumps(loop.syntax.body))
        self.label, loop.feed.line = label_of(loop.filename, loop.syntax.lineno), loop.syntax.lineno

    def open_input(self) -> LoopFeed:
        return self.loop.feed

    def deliver(self, job: Job) -> Any:
        """Resume the stopped loop through its cell. If there is nothing to resume, return a comprehension's result."""
        if job.is_spent or not self.cell:
            return self.container
        whole, self.stopped_cell = self.stopped_cell, False
        try:
            return self.cell.resume(job, whole)
        except BaseException:
            self.stopped_cell |= whole and self.loop.ending is LoopEnding.NOT_YET
            raise

    def run_loop(self, job: Job) -> Any:
        """Run the remaining iterations.

        Return a comprehension's result or, for a `for` loop, whether it ended without `break`.
        """
        loop = self.loop
        if job.life.state is not JobState.FINISHED or (job.ledger.failures and loop.ending is LoopEnding.INPUT):
            self._tell_of_resume(job.ledger)
            job.complete()
        return loop.ending is not LoopEnding.BREAK if self.container is None else self.container

    def _tell_of_resume(self, ledger: Ledger) -> None:
        """Tell the user how resuming will differ from an uninterrupted loop, if it will."""
        loop = self.loop
        if loop.half_applied is not None:
            message = (
                f"Iteration {loop.half_applied} was stopped halfway, and now runs again from its first line. "
                "What its earlier lines did, they do twice."
            )
            warn(ParallelWarning(message), (loop.filename, loop.syntax.lineno))
        self._tell_of_changes()
        if loop.ending is LoopEnding.INPUT and ledger.failures:
            print("The iterations that were left out run now, after the others.", file=sys.stderr)

    def _variables(self) -> dict[str, tuple[Any, int]]:
        """Return the value of each input and output variable of the loop, with its length if it is a list."""
        site, namespace = self.loop.site, self.loop.variables
        names = usage(site.loop.iter).reads | (set() if site.container else mending.outputs(site))
        values = {name: namespace[name] for name in sorted(names) if name in namespace}
        return {name: (each, len(each) if isinstance(each, list) else 0) for name, each in values.items()}

    def _tell_of_changes(self) -> None:
        """Warn about input and output variables that have changed since the loop stopped."""
        loop, now, outputs = self.loop, self._variables(), mending.outputs(self.loop.site)
        left, self._left = self._left, {}
        for name in sorted(left.keys() & now.keys()):
            rebound, where = not same_value(left[name][0], now[name][0]), (loop.filename, loop.syntax.lineno)
            if name in outputs and (rebound or left[name][1] != now[name][1]):
                words = f"`{name}` has changed since the loop stopped. The items that are left go into it as it is now."
                warn(ParallelWarning(words), where)
            elif rebound and not callable(now[name][0]):
                warn(failures.input_edited(), where)

    def stream(self, job: Job) -> Generator[list[Any], None, None]:
        """Drive the job of a candidate loop, and yield a comprehension's values in lists as they arrive."""

        def step() -> bool:
            """Apply the next range of finished iterations, and return whether the job goes on."""
            job.open()
            if result_range := job.next_range():
                self.take(run := job.current_run(), result_range)
                if run.error or run.setback or not run.is_over():
                    return True
            job.end(JobEvent.FINISH)
            return False

        try:
            goes_on = True
            while goes_on:
                goes_on = job.drive(step)
                if values := list(self.container or ()):
                    self.container.clear()
                    yield values
        except GeneratorExit as leaving:
            job.give_up(leaving)
            raise

    def prepare(self, spec: RunSpec) -> Run:
        """Make the next run: a `SplitLoop` if workers can run the loop, and otherwise a `PlainLoop`."""
        loop, options = self.loop, spec.options
        loop.take_back_iteration()
        if not loop.first and not loop.feed.taken:
            loop.first = loop.feed.peek()
        has_items = loop.ending is not LoopEnding.BREAK and (loop.first or _may_go_on(loop.feed, options))
        program, self._player = loop.choose(options) if has_items and not options.serial else None, None
        loop.planned = None
        try:
            self._player = SplitLoop(loop, program, spec, self._bars) if program else None
        except (CannotSend, UnsafeLoop) as error:
            if not loop.may_fall_back(options):
                raise
            loop.setback = Setback.of(error)
        if not self._player:
            self._player = PlainLoop(loop, spec, self._bars)
            if loop.setback and not loop.is_explicit:  # hand the items back, so the user's code sees each value at once
                self._player.set_back(loop.setback, spec.ledger.position)
        return self._player.run

    def learn(self, setback: Setback, ledger: Ledger) -> bool:
        """Prepare for another run after a setback. Return False if the user's own code must run the items in `left`."""
        loop = self.loop
        loop.waiting = {}
        loop.feed.forget_plan()
        if foresight.is_private(loop.syntax.iter, loop.feed, loop.variables):
            loop.feed.read_afresh()
        loop.learn(setback)
        if loop.is_explicit or loop.choose(loop.options.job):
            return True
        self.left = self._hand_back()
        return False

    def _hand_back(self) -> Iterator[Any]:
        """Return the remaining items for the user's own code to run, followed by the input's error, if any.

        Iterations whose reads are in the replay buffer run here first, since the user's code would not see those reads.
        """
        loop, reader = self.loop, self.loop.feed.reader
        error = [Raised(reader.error)] if isinstance(reader.error, Exception) else []
        left = itertools.chain(reader.rest(), map(unwrap, error))
        loop.take_back_iteration()
        if loop.replay_buffer.owed and plain_function(loop)(_while(lambda: bool(loop.replay_buffer.owed), left)):
            loop.ending = LoopEnding.BREAK
            return iter(())
        return left

    def rewind(self, ledger: Ledger) -> None:
        """Rewind the ledger for a resume.

        Records from before it are kept only if the current code and definitions split the loop in the same way.
        """
        assert self._player is not None
        loop = self.loop
        ledger.rewind(keep_results=loop.program == self._player.program, again=loop.ending is LoopEnding.INPUT)
        if not ledger.ranges:
            loop.waiting = {}
            loop.feed.forget_plan()

    def begin(self, run: Run) -> None:
        """Start the run that `prepare` made, and note a list comprehension's elements before any failed item reruns."""
        assert self._player is not None
        loop, self._bars = self.loop, []  # the bars close with this run
        loop.program, loop.half_applied = self._player.program, None
        self._player.begin()
        if self._one_each and loop.ending is LoopEnding.INPUT:
            self._before_late = dict(zip(run.ledger.delivered(), self._elements, strict=False)), len(self.container)

    def take(self, run: Run, result_range: ResultRange) -> None:
        """Apply a range of finished iterations, and tell the cell if its variables are now between two iterations."""
        assert self._player is not None
        self._player.take(result_range)
        if self.cell and isinstance(self._player, SplitLoop) and self._player.is_between_iterations:
            self.cell.between_iterations()

    def begin_with(self, values: Any) -> None:
        """Restore a comprehension's partial result, to resume a loop handed to or from a background cell."""
        if self.container is not None:
            (self.container.extend if type(self.container) is list else self.container.update)(values)
            self._elements = list(values) if self._one_each else []

    def wind_up(self, run: Run, error: BaseException | None) -> None:
        """Finish the run, and record whether the loop has ended by `break` or by a conflict that cannot be undone."""
        assert self._player is not None
        if isinstance(error, ValueError) and error is run.feed.error and "closed file" in message_of(error):
            add_note(error, "A `with` closes its file when the loop stops. To be able to resume, loop over list(file).")
        try:
            self._player.wind_up(error)
        except UnsafeLoop:
            self.loop.ending = LoopEnding.REFUSED
            raise
        finally:
            self._note_elements(run.ledger)
            if isinstance(error, UnsafeLoop):
                self.loop.ending = LoopEnding.REFUSED
            elif self._player.broke:
                self.loop.ending = LoopEnding.BREAK
                run.ledger.end_here()

    def _note_elements(self, ledger: Ledger) -> None:
        """Remember a list comprehension's elements, after moving those of retried items into input order."""
        if self._one_each and self.loop.ending is LoopEnding.INPUT:  # this run retried failed items
            known, length = self._before_late
            late = [index for index in ledger.delivered() if index not in known]
            merged = known | dict(zip(late, self.container[length:], strict=False))
            self.container[:] = [merged[index] for index in sorted(merged)]
        if self._one_each:
            self._elements = list(self.container)

    def on_end(self, job: Job) -> None:
        """Decide whether the stopped or finished job can be resumed, and if not, free what only a resume needs."""
        loop, self._player = self.loop, None
        if not self.cell:
            loop.first, job.refusal = [], _NOT_RESUMABLE
            if job.life.state is JobState.FINISHED:
                job.ledger.end_here()
            return
        loop.setback, loop.lessons = None, Lessons()  # the user may fix the cause before resuming
        if loop.ending is LoopEnding.REFUSED:
            job.refusal = (
                "This loop cannot be resumed, since its results so far may be wrong. "
                "Change it as its error says, and run its cell again."
            )
        elif job.life.state is JobState.FINISHED and loop.ending is LoopEnding.NOT_YET:
            loop.ending = LoopEnding.INPUT
        elif job.life.state is JobState.FINISHED and loop.ending is LoopEnding.BREAK and job.ledger.failures:
            job.refusal = "This loop has ended by `break`. To try its failed items again, run its cell again."
        if job.is_spent or job.refusal:
            loop.first, loop.waiting, loop.replay_buffer = [], {}, ReplayBuffer()
            loop.stopped_at = loop.unfinished = None
        else:
            self._left = self._variables()

    def applied(self) -> int | None:
        """Return how many iterations the progress shows as done if ordered statements are slow, or else None."""
        return player.applied if isinstance(player := self._player, SplitLoop) else None

    def has_work_left(self, ledger: Ledger) -> bool:
        """Return whether a resume would do anything: retry failed items, or run the rest of the cell."""
        return bool(ledger.failures) or self.stopped_cell

    def results(self, job: Job) -> dict[int, Any]:
        """Return each applied iteration's value: None, unless the loop makes one list element for each item."""
        applied = job.ledger.delivered()
        return dict(zip(applied, self._elements, strict=False)) if self._one_each else dict.fromkeys(applied)


def _while(condition: Callable[[], bool], items: Iterator[Any]) -> Iterator[Any]:
    """Yield items until the condition fails. Unlike `itertools.takewhile`, this consumes no extra item."""
    for item in items:
        yield item
        if not condition():
            return


def _may_go_on(feed: LoopFeed, options: Options) -> bool:
    """Return whether the input may have more items although it gave no first one, as when it raised instead."""
    return feed.taken > 0 or (feed.error is not None and options.errors == "continue")
