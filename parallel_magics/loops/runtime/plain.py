"""One run of a loop as plain Python, in the kernel."""

import ast
import dataclasses
import functools
import itertools
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from parallel_magics.backends.kernel import KernelRun, LeavesLoop
from parallel_magics.backends.seeding import BorrowedGenerators
from parallel_magics.errors import ParallelWarning, SerialLoopWarning, add_note, describe_item, hide_our_frames, warn
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.reporting.progress import WITH_INNER_JOBS
from parallel_magics.jobs.run import Delivery, Kind, RunSpec, Setback
from parallel_magics.loops.analysis.usage import usage
from parallel_magics.loops.planning import comprehensions, programs, sites
from parallel_magics.loops.planning.templates import fill
from parallel_magics.loops.runtime import threads
from parallel_magics.loops.runtime.loop import Loop
from parallel_magics.loops.runtime.playback import SERIAL_AFTER
from parallel_magics.loops.runtime.stretches import FromIterator, FromRange, Stretch
from parallel_magics.options import Options
from parallel_magics.pool import interrupts

_STRETCH_SECONDS = 0.005
_FRESH_STRETCH_SECONDS = 0.0005  # a batch keeps its items alive, and an iterator's items may be large
_LONGEST_STRETCH = 32_768
_SLOWER = Setback("its items have become slow enough for workers", is_about_speed=True)


def plain_function(loop: Loop) -> Callable[[Iterable[Any]], bool]:
    """Make a function that runs the loop as it was written over some items, and returns True after a `break`."""
    site, variables, syntax = loop.site, loop.variables, loop.syntax
    if site.comprehension:
        body = comprehensions.over_items(site.comprehension, "_pm_items")
    else:
        statements = programs.with_replayed_reads(loop.with_hooks(syntax.body), loop.replay_buffer.owed)
        if sites.needs_top_level(syntax, variables) and not variables.cells:
            return functools.partial(_at_top_level, loop, statements)
        template = "for TARGET in _pm_items:\n  BODY\nelse:\n  return False\nreturn True"
        body = fill(template, syntax, TARGET=syntax.target, BODY=statements)
    names = usage(*body).binds
    code = programs.function_code(["_pm_items", programs.READ], names, body, syntax, loop.filename, variables.cells)
    function = threads.completing(variables.function(code))
    return lambda items: bool(function(items, loop.replay_buffer.read))


def _at_top_level(loop: Loop, body: list[ast.stmt], items: Iterable[Any]) -> bool:
    """Run the loop over `items` as module-level code, and return True after a `break`.

    This is for a body that would mean something else inside a function, such as one with `exec` or `import *`.
    """
    namespace, syntax = loop.variables.namespace, loop.syntax
    code = programs.plain_code(ast.copy_location(ast.For(syntax.target, syntax.iter, body, []), syntax), loop.filename)
    namespace[programs.ITEMS], namespace[programs.READ] = items, loop.replay_buffer.read
    try:
        threads.evaluate(code, namespace)
    finally:
        left, _ = namespace.pop(programs.ITEMS, None), namespace.pop(programs.READ, None)
    return left is not None


def warn_of_idle_options(options: Options, setback: Setback, place: tuple[str, int], is_paced: bool) -> bool:
    """Warn about options that have no effect on a loop that runs in the kernel, and return whether there were any."""
    losses = {"its items are not kept": options.keep, "`rate` does not pace it": options.rate and not is_paced}
    if lost := " and ".join(words for words, is_lost in losses.items() if is_lost):
        warn(ParallelWarning(f"This loop runs in the kernel, where {lost}: {setback.why}."), place)
    return bool(lost)


class PlainLoop(KernelRun):
    """A run in which the kernel executes whole iterations on the loop's real variables, so nothing is left to apply.

    Python's own loop goes through the items in short batches, called stretches. The job's bookkeeping is done between
    those, so a quick item has almost no overhead. Items run one by one only if an option applies to each item.
    """

    def __init__(self, loop: Loop, spec: RunSpec, bars: list[Any]) -> None:
        loop.check_replay_buffer(
            {ast.unparse(node) for node in ast.walk(loop.syntax)} if loop.replay_buffer.owed else ()
        )
        options, seeding = dataclasses.replace(spec.options, retries=0), None  # an iteration here cannot be undone
        if options.seed is not None and not options.serial:
            used = {name: loop.variables[name] for name in usage(*loop.syntax.body).reads if name in loop.variables}
            seeding = BorrowedGenerators(options.seed, dict(sorted(used.items())), loop.variables.namespace)
        delivery = Delivery(kind=Kind.LOOP, ordered=True, bars=bars, takes_keywords=loop.hooks.takes_keywords)
        super().__init__(spec._replace(options=options), delivery, self._iterate, seeding)
        # `LoopConsumer` reads these here and on `SplitLoop`. This `program` is unique, so a resume reuses no records.
        self.run, self.program, self.broke = self, object(), False
        self._loop, self._inner_jobs, self._started = loop, loop.hooks.jobs, time.perf_counter()
        self._inside = False  # the latest iteration has not come to its end
        self._stretch: Stretch | None = None  # the current batch, whose items are not in the ledger yet
        # Whether the user has been warned that the kernel runs the loop, and the reason why it does.
        self._has_told, self._cause = False, loop.setback

    @functools.cached_property
    def _function(self) -> Callable[[Iterable[Any]], bool]:
        return plain_function(self._loop)

    @property
    def always_shows_summary(self) -> bool:
        """False, so that the closing line has `remark` only if the loop took long enough to show its progress."""
        return False

    @property
    def remark(self) -> str:
        """The reason why the loop ran in the kernel, for the summary line, unless the user has been told already."""
        setback = self._cause
        is_news = setback and not self._has_told and self._loop.hooks.jobs == self._inner_jobs
        if not (setback and is_news):
            return ""
        return f" {setback.why[0].upper()}{setback.why[1:]}. {self._loop.advice_for(setback)}".rstrip()

    @property
    def where(self) -> str:
        """The closing line's phrase for where the loop ran, which differs if its inner loops have run as jobs."""
        return WITH_INNER_JOBS if self._loop.hooks.jobs > self._inner_jobs else "in the kernel"

    def begin(self) -> None:
        """Switch the feed to reading by iterator, and warn if `keep` has no effect because the loop fell back here."""
        loop = self._loop
        self.feed.stop_slicing()
        if loop.setback:
            self._has_told = warn_of_idle_options(self.options, loop.setback, self._place, is_paced=True)

    @property
    def _place(self) -> tuple[str, int]:
        """The loop's file name and line, for warnings."""
        return self._loop.filename, self._loop.syntax.lineno

    def _advance(self) -> None:
        """Warn once that the loop runs in the kernel, if it has taken long enough to matter. Items run in `_wait`."""
        loop, setback = self._loop, self._loop.setback
        is_due = not self._has_told and time.perf_counter() > self._started + SERIAL_AFTER
        if (
            setback
            and is_due
            and loop.hooks.jobs == self._inner_jobs
            and (setback.advice or not setback.is_about_speed)
        ):
            self._has_told = True
            warn(
                SerialLoopWarning(f"This loop runs in the kernel: {setback.why}.\n{loop.advice_for(setback)}".strip()),
                self._place,
            )

    def _iterate(self, item: Any) -> None:
        """Run one iteration, and raise `LeavesLoop` to end the run if it reaches a `break`."""
        self._inside, self._loop.replay_buffer.made = True, []
        self.broke = self._function((item,))
        self._inside = False
        if self.broke:
            raise LeavesLoop

    def _wait(self) -> None:
        """Run further items: in batches if possible, and otherwise one by one."""
        options, ledger = self.options, self.ledger
        is_one_by_one = options.errors == "continue" or options.rate or self._seeding or self.feed.has_gaps
        if is_one_by_one or ledger.ranges or ledger.position != self.feed.taken or self.feed.ended:
            return super()._wait()
        try:
            self._run_stretches()
        except BaseException as error:
            stretch, self._stretch = self._stretch, None
            if begun := stretch and stretch.begun():
                self._blame(error, begun)
            self.raise_if_cancel(error)
            if not (isinstance(error, Exception) and self.failure):
                raise
        finally:
            self._loop.feed.catch_up_with_range()

    def _run_stretches(self) -> None:
        """Run the remaining items in batches, until the loop ends or the run stops."""
        site = self._loop.site
        if not site.comprehension:
            self.broke = self._function(itertools.chain.from_iterable(self._stretches()))
        elif comprehensions.must_run_whole(site.comprehension):
            self._stretch = stretch = FromIterator(self._items(), None)
            self._function(stretch.items)
            self._enter_stretch(is_last=True)
        else:  # one comprehension for each batch, so that an error loses the values of one batch at most
            for items in self._stretches():
                self._function(items)
        if self.broke:
            self._enter_stretch(is_last=False)
            self.stop(self.ledger.position, None)

    def _items(self) -> Iterator[Any]:
        """Return an iterator over the remaining items. An error of the input ends it, for the job to raise later."""
        rest = self.feed.reader.rest()
        return rest if self.feed.stored else self._noting_errors(rest)

    def _noting_errors(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items, and end quietly if the input raises.

        The job then raises that error, as it does for workers.
        """
        try:
            yield from items
        except Exception as error:
            self.feed.reader.note_error(error)

    def _stretches(self) -> Iterator[Iterable[Any]]:
        """Yield batches of items, each sized to take a few milliseconds at most, and update the job between them.

        End the run if the items become slow enough to be worth sending to workers.
        """
        items, count, slow_seconds, loop = self._items(), 1, 0.0, self._loop
        target = _STRETCH_SECONDS if self.feed.stored else _FRESH_STRETCH_SECONDS
        while not self.is_over():
            numbers, started = loop.feed.rest_of_range(), time.perf_counter()
            self._stretch = stretch = FromIterator(items, count) if numbers is None else FromRange(numbers, count)
            interrupts.checkpoint(stretch.cut)  # an interrupt ends the batch after the running iteration
            loop.hooks.on_tick = stretch.cut
            yield stretch.items
            count = len(stretch.begun()) or 1
            each, loop.replay_buffer.made = (time.perf_counter() - started) / count, []
            self._enter_stretch(stretch.has_met_end())
            slow_seconds = slow_seconds + each * count if each > loop.share_above else 0.0
            left = slow_seconds if self.feed.total is None else each * (self.feed.total - self.feed.taken)
            if slow_seconds > max(0.05, 1.5 * each) and left > max(loop.least_work, 1.5 * each):
                loop.item_seconds, loop.work_left = each, left
                self.wind_down(_SLOWER)
            self.attend()
            count = max(1, min(4 * count, _LONGEST_STRETCH, int(target / (each + 1e-9))))

    def _enter_stretch(self, is_last: bool) -> None:
        """Record the current batch's items in the ledger as done."""
        count, self._stretch = len(self._stretch.begun()) if self._stretch else 0, None
        self.ledger.skip(count)
        if is_last:
            self.feed.reader.note_end()
            self.feed.ended = True

    def _blame(self, error: BaseException, items: Sequence[Any]) -> None:
        """Attribute an error to the last of the items that a batch has begun, which was running.

        A comprehension has lost the values of the batch's other items too, so those stay unfinished.
        """
        ledger = self.ledger
        index, item = ledger.position + len(items) - 1, items[-1]
        if not self._loop.site.container:
            ledger.skip(len(items) - 1)
            items, self._inside = [item], True
        packet = Packet(start=ledger.position, block=1, shared=self._nothing_shared)
        ledger.take(packet, lambda: packet.items.extend(items))
        if isinstance(error, Exception) and not self.is_cancel(error):
            hide_our_frames(error)
            add_note(error, f"Raised by {describe_item(index, item)}.")
            self.fail(index, error, 0)
            self.end = ledger.position

    def take(self, result_range: ResultRange) -> None:
        """Mark a range of iterations as delivered. They ran on the real variables, so there is nothing to apply."""
        self.consume(result_range)

    def wind_up(self, error: BaseException | None) -> None:
        """Deliver what has finished, tell the monitor why the kernel ran the loop, and note a half-run iteration."""
        while result_range := self.ready_range():
            self.consume(result_range)
        if (row := rows.of_cell()) and self._cause and self._loop.hooks.jobs == self._inner_jobs:
            seconds, line = time.perf_counter() - self._started, self._loop.syntax.lineno
            row.causes.append(rows.Cause(seconds, f"line {line}", self._cause.why, self._loop.advice_for(self._cause)))
        if self._inside and self.ledger.position < self.feed.taken and not self._is_from_first_statement(error):
            self._loop.half_applied = self.ledger.position

    def _is_from_first_statement(self, error: BaseException | None) -> bool:
        """Return whether the error came from the body's first statement, so that no earlier line has had an effect."""
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        first = self._loop.syntax.body[0]
        lines = [line for frame, line in frames if frame.f_code.co_filename == self._loop.filename]
        inside = [line for line in lines if line >= first.lineno]
        return bool(inside) and not hasattr(first, "body") and inside[0] <= (first.end_lineno or 0)
