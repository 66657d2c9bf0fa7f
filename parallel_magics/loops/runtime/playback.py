"""Runs a loop's ordered statements in the kernel, item by item, with the values that workers have recorded."""

import functools
import math
import operator
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from parallel_magics.backends.processes.checked import CheckedRun
from parallel_magics.backends.threads.run import ThreadRun
from parallel_magics.errors import (
    Failure,
    SerialLoopWarning,
    UnsafeLoop,
    add_note,
    describe_item,
    hide_our_frames,
    warn,
)
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.loops.planning import advice
from parallel_magics.loops.planning.comprehensions import RESULT
from parallel_magics.loops.planning.steps import Step
from parallel_magics.loops.runtime import finals, threads
from parallel_magics.loops.runtime.guards import Guards, UntrustedIteration
from parallel_magics.loops.runtime.loop import Loop
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.worker.history import Mark
from parallel_magics.loops.worker.task import EndOfAttempt, LoopTask, Opened, unwrap
from parallel_magics.patches import Patches
from parallel_magics.pool import interrupts
from parallel_magics.transfer import references
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.pickling import Loose, unpack_loose
from parallel_magics.transfer.scope import Scope
from parallel_magics.transfer.tracking.changes import Watch, apply_delta
from parallel_magics.worker import accesses

_TURN = 0.01  # seconds; the pool is polled at least this often, if the iterations allow
_AT_ONCE = 512  # items in one call; few enough to stay in the processor's cache between slicing and playing
_TIMED_TURNS = 16  # one batch in this many has an iteration that is timed step by step
SERIAL_AFTER = 2.0  # seconds that a loop must have run before a `SerialLoopWarning` is given
_STEP_SECONDS, _TIMED_STEP_SECONDS = 1e-7, 8e-7  # our overhead to read a recorded value, and to time a step
# The types of a recorded step that is packed with changes or assignments, and must go through `_open`.
_SEALED = frozenset({Loose, Opened})


def open_step(step: Loose, packet: Packet, namespace: dict[str, Any], returned: list[Any]) -> Opened:
    """Unpickle a step that a worker packed together with its changes to objects.

    `returned` holds the objects of the iteration's earlier steps, and this step's objects are added to it.
    """
    resolve = references.resolver(packet.shared.objects, packet.objects, returned)
    parts, copies = unpack_loose(step, Scope(namespace, reuse_classes=True), resolve)
    returned += copies
    return Opened(*parts)


class Playback:
    """Runs the ordered steps of each iteration, with the values that its worker has recorded for them."""

    def __init__(
        self, program: Program, loop: Loop, task: LoopTask, run: CheckedRun | ThreadRun, guards: Guards
    ) -> None:
        self._plan, self._loop, self._task, self._run, self._guards = program.plan, loop, task, run, guards
        self._variables = variables = loop.variables
        self._function = threads.completing(variables.function(program.kernel(loop.with_hooks)))
        self._inner_jobs = loop.hooks.jobs
        bind = functools.partial(finals.bind, variables if variables.cells else variables.namespace)
        self._helpers = bind, unwrap, Mark.UNSET
        self.position = run.ledger.position  # the iterations before this one have been applied
        self.broke = False
        self.in_iteration = False  # an exception has stopped iteration `position`
        self.half_applied = False  # the stopped iteration had already run some of its ordered statements
        self.seconds_each = 0.0  # the time to play one iteration, measured over the latest batch
        self.bound_at: dict[str, int] = {}  # for each variable, the last iteration from the store that assigned it
        self.begun: list[Step] | None = None  # the steps of an iteration that has failed in a worker
        self.steps_begun = 0  # if an ordered statement has raised: how many steps its iteration had begun
        self.failed_bindings: dict[str, Any] | None = None  # if that iteration is from the store: its variables
        # The most iterations for the next batch, and the number of batches so far.
        self._stride, self._turns = 1, 0
        self._started, self._cpu = time.perf_counter(), time.thread_time()
        self._busy = 0.0  # seconds spent in playback, including our overhead
        self.own_seconds = 0.0  # time spent in the user's statements
        self._step_seconds: defaultdict[int, float] = defaultdict(float)
        self._warned = False
        self._traces = run.traces if isinstance(run, CheckedRun) else None
        self.has_drawn_early = False  # A step drew random numbers before the draws that a worker made for a later line.
        self._patches = Patches()
        if self._traces and self._plan.cost and (program.leaves_traces or program.kernel_uses_files):
            self._traces.playing = lambda: self.position
            accesses.watch_in_kernel(self._patches, variables.namespace)

    def close(self) -> None:
        """Stop watching which files the kernel's statements use."""
        self._patches.undo()

    def play(self, result_range: ResultRange, between: Callable[[], object]) -> None:
        """Apply the iterations of a result range, and call `between` after each batch of them.

        However this ends, the ledger is left with exactly the iterations that have not been applied.
        """
        run, self.position = self._run, result_range.start
        if result_range.failure:
            if not self._traces or self._traces.apply(result_range.start):
                self._leave_out(result_range)
            return
        record: Any = deque(result_range.values)
        try:
            self._play_record(result_range, record, between)
        except UntrustedIteration as doubt:
            self._guards.set_back(doubt.setback, self.position)
        except BaseException as error:
            failed = self._take_out_failed(result_range, len(record)) if self.in_iteration else None
            if not (failed and self._is_failure(error)):
                if failed:
                    run.ledger.reopen(failed)
                run.raise_if_cancel(error)
                raise
            assert failed.packet is not None
            run.ledger.failures[failed.start] = failure = Failure(
                index=failed.start, item=failed.packet.item(failed.start), error=error
            )
            if run.options.errors == "raise" or failed.stop == run.end:  # its worker has stopped at a `break`
                run.ledger.reopen(failed)
                raise
            hide_our_frames(error)
            if self.half_applied:
                add_note(error, "Its earlier lines had been applied.")
            run.ledger.discard(failed)
            run.ledger.let_pass(failure, failed.packet)
            run.ledger.output.pop(failed.start, None)  # its worker has run on past the failing line
            self.in_iteration = self.half_applied = False
            self._leave_out(run.ledger.ranges[failed.start])
        finally:
            if run.ledger.ranges.get(result_range.start) is result_range and self.position > result_range.start:
                self._cut(result_range, self.position)
                run.consume(result_range)

    def play_part(self, program: Program, record: list[Any]) -> None:
        """Run the steps that the next iteration recorded before it failed in its worker, and list them in `begun`.

        The notebook is then left as plain Python would have left it at the error.
        """
        index = self.position = self._run.ledger.position
        self.begun, rest = [], deque([*record, 0])
        if any(step.preceded for step in self._plan.steps):
            self._function = threads.completing(self._variables.function(program.kernel_for_failure()))
        try:
            self._play_one(self._run.ledger.packet_of(index), rest, watched=False)
        except EndOfAttempt:
            self.in_iteration = False
        except BaseException:
            self._note_failed_step(record[: len(record) + 1 - len(rest)])
            raise
        finally:
            self.position = index

    def _note_failed_step(self, read: list[Any]) -> None:
        """Record that an ordered statement has raised. `read` is its iteration's record up to that statement."""
        self.steps_begun = self._task.steps_in(read)
        if self._traces:
            self._traces.note_failed_step(self.position, len(read))

    def _leave_out(self, result_range: ResultRange) -> None:
        """Show a failed iteration's output, and move past it without applying it."""
        self._run.output.show_item(result_range.start)
        self._run.consume(result_range)
        self.position = result_range.stop

    def _cut(self, result_range: ResultRange, at: int) -> ResultRange:
        """Split a result range at index `at` and return the second part, or all of it if `at` is not inside it."""
        if not result_range.start < at < result_range.stop:
            return result_range
        return self._run.ledger.split(
            result_range, at, self._task.offset_of(result_range.values, at - result_range.start)
        )

    def _take_out_failed(self, result_range: ResultRange, unread: int) -> ResultRange:
        """Split off the iteration that an exception stopped, and return it as a result range of its own."""
        failed = self._cut(result_range, self.position)
        first, read = failed.values[0], len(failed.values) - unread
        simple = (
            type(first) is int
            and 0 < first <= len(self._plan.steps)
            and not hasattr(self._plan.steps[first - 1].kernel, "body")
        )
        self.half_applied = read > 0 and not (simple and read <= 1 + len(self._task.labels[first]))
        self._cut(failed, self.position + 1)
        if self._run.options.errors == "raise":
            self._note_failed_step(failed.values[:read])
            opened = (each for each in failed.values if type(each) is Opened)
            self.failed_bindings = {n: v for each in opened for n, v in each.bindings} if failed.is_kept else None
        return failed

    def _play_record(self, result_range: ResultRange, record: deque[Any], between: Callable[[], object]) -> None:
        """Play a result range in batches: many iterations in one call where possible, else one by one with checks."""
        run, packet, checks_each = self._run, result_range.packet, self._guards.checks_each
        assert packet is not None
        traces, is_listened_to = self._traces, self._patches.are_applied
        may_be_sealed = self._plan.careful or packet.objects or result_range.is_kept or (traces and traces.originals)
        sealed = may_be_sealed and not _SEALED.isdisjoint(map(type, record))
        watched = self._plan.risky and bool(packet.objects)
        if self._plan.only_gathers and not (sealed or watched or checks_each) and self._gather(result_range, record):
            between()
        while self.position < min(result_range.stop, run.end) and not self.broke:
            started, first, item_seconds = time.perf_counter(), self.position, run.item_seconds + self.seconds_each
            is_careful = self._plan.hides_changes and self._guards.looks_each_time(item_seconds)
            stop = int(min(result_range.stop, run.end, first + (1 if is_careful else self._stride)))
            checked = traces.next_item(first) if traces else math.inf
            stop = first + 1 if checked == first else int(min(stop, checked))
            # Now and then one iteration is timed step by step, to learn which line holds the loop back.
            self._turns += 1
            is_timed = self._plan.cost or self._turns % _TIMED_TURNS == 1
            if sealed or watched or checks_each or is_listened_to or checked == first:
                while self.position < min(stop, run.end) and not self.broke:
                    interrupts.checkpoint()
                    item = packet.items[self.position - packet.start]
                    if checks_each and (setback := self._guards.before_iteration(self.position, item)):
                        raise UntrustedIteration(setback)
                    if traces and checked == first and not traces.apply(first):
                        return
                    self._play_one(packet, record, watched)
                    self.has_drawn_early |= bool(traces and traces.has_kernel_drawn_early)
            else:
                if is_timed:
                    interrupts.checkpoint()
                    self._play_one(packet, record, watched=False)
                    self.has_drawn_early |= bool(traces and traces.has_kernel_drawn_early)
                while self.position < stop and not self.broke:
                    if run.output.pending:
                        interrupts.checkpoint()
                        self._play_one(packet, record, watched=False)
                        continue
                    offset = self.position - packet.start
                    self._play_many(list(packet.items[offset : min(offset + _AT_ONCE, stop - packet.start)]), record)
            seconds = time.perf_counter() - started
            self._busy += seconds
            self.seconds_each = seconds / (self.position - first)
            self._stride = max(1, min(4 * self._stride, 16_384, int(_TURN / (self.seconds_each + 1e-12))))
            self._guards.after_iterations(self.position - first, self.position, item_seconds)
            self._warn_if_serial()
            if not self.broke:
                between()

    def _gather(self, result_range: ResultRange, record: deque[Any]) -> bool:
        """Add all of a range's elements to a comprehension's result in one call, unless an item needs attention.

        Return whether that was done.
        """
        run, result = self._run, self._variables[RESULT]
        checked = self._traces.next_item(result_range.start) if self._traces else 0
        if min(checked, run.end) < result_range.stop or run.output.pending or self._plan.hides_changes:
            return False
        interrupts.checkpoint()
        # `filter` skips the zeros that end iterations. Each step's number is followed by a value, or a key and a value.
        rest, width = iter(record), len(self._task.labels[1])
        steps = zip(filter(None, rest), *[rest] * width, strict=False)
        elements = list(map(operator.itemgetter(*range(1, width + 1)), steps))
        if type(result) is list:
            result += elements
        elif all_flat(elements if type(result) is set else list(map(operator.itemgetter(0), elements))):
            result.update(elements)
        else:  # a key's own `__hash__` may raise, and that must be traced to its item
            return False
        self.position = result_range.stop
        return True

    def _play_many(self, items: list[Any], record: deque[Any]) -> None:
        """Play several iterations in one call. This is the fast path, for those with no output, checks or changes."""
        rest, length, started = iter(items), len(record), time.perf_counter()

        def end_with_this_iteration() -> None:
            """Cut the batch short, because an interrupt has arrived."""
            del items[len(items) - operator.length_hint(rest) :]

        interrupts.checkpoint(end_with_this_iteration)
        try:
            self.broke = bool(self._function(rest, record.popleft, record.popleft, *self._helpers))
        except BaseException as error:
            begun = len(items) - operator.length_hint(rest)
            self.position += max(0, begun - 1)
            self._blame(error, items[max(0, begun - 1)])
            raise
        self.position += len(items) - operator.length_hint(rest)
        self.own_seconds += max(0, time.perf_counter() - started - _STEP_SECONDS * (length - len(record)))

    def _play_one(self, packet: Packet, record: deque[Any], watched: bool) -> None:
        """Play one iteration, timing each step and showing the worker's output in its place between the steps."""
        run, index, length = self._run, self.position, len(record)
        item, returned = packet.items[index - packet.start], list[Any]()
        watch = Watch(skip=run.shared.known).add([item]) if watched else None
        last, began = 0, 0.0

        def next_step() -> int:
            """Time the step that has ended, show the output that precedes the next one, and return its number."""
            nonlocal last, began
            if last:
                self._step_seconds[last] += (seconds := time.perf_counter() - began)
                self.own_seconds += max(0, seconds - _TIMED_STEP_SECONDS)
            while True:
                if index in run.output.pending:
                    run.output.show_item(index, length - len(record))
                if type(step := record.popleft()) not in _SEALED:
                    break
                if values := self._open(step, packet, returned, is_first=not last):
                    record.extendleft(reversed(values[1:]))
                    step = values[0]
                    break
            if self.begun is not None and step:
                self.begun.append(self._plan.steps[step - 1])
            last, began = int(step), time.perf_counter()
            return last

        listening = accesses.current.set(self._traces if self._traces and self._traces.playing else None)
        try:
            self.broke = bool(self._function((item,), next_step, record.popleft, *self._helpers))
        except UntrustedIteration:
            raise
        except BaseException as error:
            self._blame(error, item)
            raise
        finally:
            accesses.current.reset(listening)
            if self._traces:
                self._traces.end_iteration()
        self.position += 1
        if index in run.output.pending:
            run.output.show_item(index)
        if watch and (changed := [obj for obj, _ in watch.changed()]):
            self._before_change(index, changed, is_first=False)

    def _before_change(self, index: int, objects: list[Any], is_first: bool) -> None:
        """Have the guards check objects that an iteration changes.

        If the guards find a conflict before the iteration's first step, the whole iteration is left to the next run.
        If they find it later, the run ends after this iteration.
        """
        try:
            self._guards.before_change(index, objects, self._run.ledger.held())
        except UntrustedIteration as doubt:
            if is_first:
                raise
            self._guards.set_back(doubt.setback, index + 1)

    def _open(self, step: Loose | Opened, packet: Packet, returned: list[Any], is_first: bool) -> tuple[Any, ...]:
        """Apply the changes and assignments that come with a packed step, and return the step's number and values."""
        if isinstance(step, Opened):
            deltas, bindings, values, edits = step
            self.bound_at.update({name: self.position for name, value in bindings if value is not Mark.UNSET})
        else:
            deltas, bindings, values, edits = open_step(step, packet, self._variables.namespace, returned)
        if deltas and packet.objects:
            self._before_change(self.position, [delta[0] for delta in deltas], is_first)
        for delta in deltas:
            apply_delta(*delta)
        if edits and self._traces and self._traces.originals:
            self._traces.originals.apply(edits)
        for name, value in bindings:
            finals.bind(self._variables, name, value)
        return tuple(values)

    def _blame(self, error: BaseException, item: object) -> None:
        """Record that an exception stopped the current iteration, and add a note that names its item.

        `runtime/split.py` reads `in_iteration` to learn that the loop stopped inside an iteration, and not between two.
        """
        self.in_iteration = True
        if self._is_failure(error):
            add_note(error, f"Raised by {describe_item(self.position, item)}.")

    def _is_failure(self, error: BaseException) -> bool:
        """Return whether an error is the iteration's own, and not an interrupt, a cancel or a refusal."""
        return isinstance(error, Exception) and not (isinstance(error, UnsafeLoop) or self._run.is_cancel(error))

    def holding_step(self, after: float) -> Step | None:
        """Return the slowest step, if `after` seconds have passed and playback took most of them, or else None.

        Warnings and the cell's summary name its line as the one that holds the loop back.
        """
        if self._run.ledger.kept:  # the workers have had less to do
            return None
        elapsed, steps = time.perf_counter() - self._started, dict(enumerate(self._plan.steps, 1))
        timed = steps.keys() & self._step_seconds.keys() if elapsed >= after and self._busy >= elapsed / 2 else None
        return steps[max(timed, key=self._step_seconds.__getitem__)] if timed else None

    def _warn_if_serial(self) -> None:
        """Warn once if most of the loop's time goes to ordered statements in the kernel."""
        loop = self._loop
        if self._warned or not loop.is_explicit or not (step := self.holding_step(SERIAL_AFTER)):
            return
        self._warned = True
        if loop.hooks.jobs == self._inner_jobs:
            share = self._busy / (time.perf_counter() - self._started)
            waits = time.thread_time() - self._cpu < self._busy / 2 and not self._run.options.io
            message = (
                f"{share:.0%} of this loop's time goes to the kernel, most of it to line {step.lineno}, "
                f"which must run in order ({step.blocker}).\n{loop.spell(advice.cure(step, self._plan, waits))}"
            )
            warn(SerialLoopWarning(message), (loop.filename, step.lineno))
