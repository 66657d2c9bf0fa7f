"""One run of a loop that is split between the workers and the kernel."""

import ast
import dataclasses
import functools
import math
import sys
import time
import traceback
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.backends.checks import comparison
from parallel_magics.backends.checks.conflicts import ANY_FILES, KernelFiles
from parallel_magics.backends.checks.draws import KernelDraws
from parallel_magics.backends.checks.reasons import ONE_CPU, SLOW_COPIES
from parallel_magics.backends.checks.traces import CheckSettings
from parallel_magics.backends.processes.checked import CheckedRun
from parallel_magics.backends.processes.run import PoolRun, Workload
from parallel_magics.backends.threads.run import ThreadRun
from parallel_magics.errors import (
    Failure,
    LostChangeWarning,
    ParallelError,
    SerialLoopWarning,
    UnsafeLoop,
    describe_item,
    headline,
    warn,
)
from parallel_magics.jobs import pools
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.run import Delivery, Kind, RunSpec, Setback
from parallel_magics.jobs.store import keeping
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.facts import is_immutable
from parallel_magics.loops.analysis.usage import bound_by, callee, target_names, usage, walk_scope
from parallel_magics.loops.planning import advice
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.runtime import finals, foresight, threads
from parallel_magics.loops.runtime.comparison import comparison_for
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.guards import Guards
from parallel_magics.loops.runtime.kept.iterations import Iterations
from parallel_magics.loops.runtime.loop import Loop
from parallel_magics.loops.runtime.payoff import Payoff
from parallel_magics.loops.runtime.playback import SERIAL_AFTER, Playback
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.runtime.prologue import Prologue
from parallel_magics.loops.runtime.reruns import Reruns
from parallel_magics.loops.runtime.unfinished import Unfinished
from parallel_magics.loops.worker.history import MOST_CHEAP, Mark
from parallel_magics.loops.worker.task import BODY, STEPS, assigned, step_cut_short
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.reducers import mapped
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.environment import rng
from parallel_magics.worker.messages import Change, Permission

_NOTICE_AFTER = 0.2  # seconds; a shorter delay is not worth telling the user about
_BLOCKS_EACH, _BLOCKS_EACH_AGAIN = 64, 4  # the fewest blocks for a worker, in a loop's first job and in later ones
_WINDOW_SECONDS = 0.08  # how much work a loop with a `break` has in flight, if its items are quick
_MOST_GAPS = 4  # for how many unfinished items a stopped loop fetches the temporaries of the iteration before
_SEARCH_SECONDS = 1.0  # how long to go on running earlier iterations again, to find one that assigns a variable
_LEFTOVER_SECONDS = 0.15  # the time allowed for applying finished iterations after an interrupt
_BOTH_DRAW = Setback(
    "its iterable and its body draw from the same seeded generator, and must take turns",
    "Give each a generator of its own, or add --seed N.",
)
_DISTURBED = (
    "A call in the kernel has drawn from a seeded generator out of turn, so the results may not be the serial ones.\n"
    "Run it again with --seed N, or with --serial."
)


class _OutOfTime(Exception):
    """Raised to stop applying finished iterations after an interrupt, since the user is waiting."""


def _warn_of_settings(plan: Plan, filename: str, in_threads: bool) -> None:
    """Warn about calls on the workers' side that change a setting of the process.

    `plan.body` holds steps in place of the ordered statements, so this sees only what workers run.
    """
    for call in walk_scope(*plan.body):
        if isinstance(call, ast.Call) and Effect.SETS_PROCESS in calls.of_name(callee(call)):
            where = "in one worker: not in the notebook, nor for every later iteration"
            message = (
                f"`{ast.unparse(call.func)}` on line {call.lineno} changes a setting "
                f"{'while other iterations run' if in_threads else where}. If that matters, set it before the loop."
            )
            warn(LostChangeWarning(message), (filename, call.lineno))


def pack(loop: Loop, program: Program, choice: pools.PoolChoice, uses_cache: bool = True) -> SharedData:
    """Pack what the workers need besides the items. May raise `CannotSend` or `UnsafeLoop`."""
    plan, variables, code = program.plan, loop.variables, program.worker
    shared = choice.shared_data(variables.namespace, program.task.local, plan.carried.keys() - plan.bound, uses_cache)
    shared.own = variables.own() | plan.copies()
    if not plan.private and choice.engine.is_local:  # an item's changes are made in order, by the kernel
        shared.reducers = mapped.for_files
    names = names_in(code)
    loop.lessons.add_stand_ins(shared)
    shared.add(
        {BODY: code}, names._replace(read=(names.read - plan.carried.keys() - program.task.local) | plan.private)
    )
    return shared


def _longest_block(feed: LoopFeed, workers: int, is_repeat: bool) -> int:
    """Return the most items that a block may hold, so that a block of slow items would not delay the loop much.

    A loop that has run before gets longer blocks, since its items are taken to cost about the same. For an iterator, or
    a loop with a `break`, a quarter of the items is taken to have been read.
    """
    length = 4 * feed.taken if feed.may_end_early or not feed.total else feed.total
    return length // ((_BLOCKS_EACH_AGAIN if is_repeat else _BLOCKS_EACH) * workers)


class SplitLoop:
    """Runs the workers' side of each iteration in workers or threads, and plays the kernel's side in order."""

    def __init__(self, loop: Loop, program: Program, spec: RunSpec, bars: list[Any]) -> None:
        self._loop, self._variables, self._program, self._plan = loop, loop.variables, program, program.plan
        self.run: CheckedRun | ThreadRun
        self._kept: Iterations | None = None
        self._payoff: Payoff | None = None
        self._reruns: Reruns | None = None
        self._iterables_states: rng.GeneratorStates | None = None
        self._variables.declare(*self._plan.stand_ins)
        self._variables.update(self._plan.copies())
        try:
            self._set_up(spec, bars)
        except BaseException:
            self._forget_stand_ins()
            raise

    def _forget_stand_ins(self) -> None:
        """Remove the variables that the plan added to the loop for this run."""
        for name in self._plan.stand_ins:
            self._variables.cells.pop(name, None)

    def _set_up(self, spec: RunSpec, bars: list[Any]) -> None:
        """Create the prologue and the run, and connect the run to the store if there is one."""
        loop, program, plan, variables = self._loop, self._program, self._plan, self._variables
        loop.check_replay_buffer(plan.prologue.reads if plan.prologue else ())
        self._prologue = (
            Prologue(plan, plan.prologue, loop.filename, variables, loop.replay_buffer) if plan.prologue else None
        )
        if not program.is_repeat:
            _warn_of_settings(plan, loop.filename, bool(spec.options.io))
        self._breaks, self._task = bool(plan.breaks), program.task
        self._fetched: dict[str, finals.Final] | None = None  # the temporaries, as the last iteration leaves them
        self._failed_at: float | None = None
        self._of_failure: dict[str, finals.Final] = {}  # the temporaries of the iteration that has failed
        # Identifies the code, so that a resume can tell whether earlier records still fit.
        self.program: list[object] = [*program.identity]
        if self._prologue:  # a resume runs the prologue again for the unapplied items, so it cannot reuse their records
            self.program.append(object())
        if not (plan.makes_calls or plan.cost):  # such a loop only prepares or gathers, and asks nothing of a server
            spec = spec._replace(options=dataclasses.replace(spec.options, rate=None))
        delivery = Delivery(
            kind=Kind.LOOP,
            ordered=True,
            shows_output=True,
            live_offset=math.inf if plan.quiet and not self._breaks else 0,
            bars=bars,
            on_wait=self._tell,
            on_failure=self._apply_failed,
            takes_keywords=loop.hooks.takes_keywords,
        )
        self.run = self._in_threads(spec, delivery) if spec.options.io else self._on_workers(spec, delivery)
        if spec.options.keep:
            setup, local = pools.setup_of(spec.options)
            self._kept = work = Iterations(loop.name, program, variables.namespace, local, variables.own())
            work.version.add(setup)
            keeping.start(self.run, work, copies_items=not spec.options.io)

    def _guard(self, shared: SharedData) -> Guards:
        """Create this run's `Guards` for the shared data, and keep them in `_guards`."""
        self._guards = Guards(
            self._program,
            shared,
            self._variables,
            self._loop.feed,
            self._prologue,
            self._loop.lessons,
            self._loop.spell,
        )
        self._guards.set_back = self._set_back
        return self._guards

    def _set_back(self, setback: Setback, index: int) -> None:
        """End the run before item `index`, or raise `UnsafeLoop` if no other run can take over.

        None can if threads have already acted on the real objects, or if an option requires workers.
        """
        if not isinstance(self.run, CheckedRun) or self.run.must_use_workers:
            cure = f"Use --ordered {setback.variable}." if setback.variable else setback.advice or "Use --serial."
            words = f"The loop on line {self._plan.loop.lineno} has stopped at item {index}: {setback.why}"
            raise UnsafeLoop(f"{words}, and later iterations may have seen it unchanged.\n{self._loop.spell(cure)}")
        self.run.comparison = None  # the kernel's data may have moved on, and would give another result
        self.run.set_back(setback, index)

    def _in_threads(self, spec: RunSpec, delivery: Delivery) -> ThreadRun:
        """Make the run for `io`, whose iterations go to threads or asyncio tasks."""
        delivery.window = spec.options.io if self._breaks else None  # calls past a `break` may cost money
        self._guard(SharedData(self._variables.namespace))
        work = threads.iterations(self._program, self._variables, self._loop.first_targets(), bool(self._prologue))
        return ThreadRun(spec, delivery, work)

    def _on_workers(self, spec: RunSpec, delivery: Delivery) -> CheckedRun:
        """Make the run for worker processes, with the checks and limits that this plan needs."""
        program, plan, loop, options = self._program, self._plan, self._loop, spec.options
        choice = pools.choose_pool(options)
        # A `break` is seen late, so workers must still have the temporaries of every iteration in flight.
        window = delivery.window = max(64, 4 * choice.workers) if self._breaks and plan.temporaries else None
        # A candidate loop's items cannot have had lasting effects, so the kernel may run them again.
        may_give_up = foresight.matches_plain_python(options) and not loop.is_explicit
        self._task = program.task._replace(
            history=(window or 1) + 1,
            keeps_all_cheap=bool(window) and foresight.matches_plain_python(options),
            is_kept=bool(options.keep),
            may_give_up=may_give_up,
        )
        shared, loop.packed = loop.packed or pack(loop, program, choice), None
        permission = Permission.ANYTHING if loop.is_explicit or options.keep else Permission.REPEATABLE
        if plan.skip or plan.scratch:  # any attempt may be discarded
            permission = Permission.REPEATABLE
        if loop.is_early:  # the kernel is still running the first item, and needs a core
            delivery.window, permission = choice.workers - 1, Permission.NOTHING
        elif (
            loop.feed.generators
            and foresight.matches_plain_python(options)
            and (program.may_draw or program.kernel_may_draw or plan.prologue)
        ):
            if window:
                raise UnsafeLoop(_BOTH_DRAW.why)
            # No second item is read until the first has shown that it leaves the iterable's generators alone.
            delivery.window, self._iterables_states = 1, rng.GeneratorStates(loop.feed.generators)
        workload = Workload(
            task=self._task,
            shared=shared,
            on_packet=self._guard(shared).may_send,
            on_change=self._on_lost_change,
            item_seconds=loop.item_seconds,
            may_be_patched=loop.hooks.may_patch or not program.is_repeat,
            permission=Permission.NOTHING if self._breaks and not loop.options.allow_break else permission,
        )
        draws = KernelDraws(program.kernel_may_draw, tuple(plan.prologue.draws.values()) if plan.prologue else ())
        files = ANY_FILES if program.kernel_uses_files else KernelFiles(*plan.kernel_files)
        settings = CheckSettings(
            lessons=loop.lessons,
            must_use_workers=not loop.may_fall_back(options),
            may_record=functools.partial(loop.may_record, program),
            repeats_failures=bool(plan.skip) or not (loop.is_explicit or program.leaves_traces),
            draws=draws if options.seed is None else None,
            kernel_files=files._replace(held_open=program.files_held_open),
            is_early=loop.is_early,
            may_pack_in_bulk=foresight.matches_plain_python(options)
            and not (plan.risky or plan.breaks or plan.prologue),
        )
        if foresight.matches_plain_python(options):
            settings.longest_block = functools.partial(_longest_block, loop.feed, choice.workers, program.is_repeat)
        compares = foresight.matches_plain_python(options) and program.can_be_compared and not program.is_repeat
        if compares and not program.may_vary and comparison.uses_unknown_library(shared):
            settings.repeats = comparison.first_item_again(spec, program.may_draw_unseen)
        run = CheckedRun(spec, delivery, choice, workload, settings)
        self._reruns = Reruns(run, not program.writes_elsewhere, loop.may_repeat_waiting)
        self._payoff = (
            Payoff(run, choice.workers, may_discard=may_give_up)
            if foresight.matches_plain_python(options) and not loop.lessons.patterns
            else None
        )
        if self._payoff and compares:
            run.comparison = comparison_for(program, self._variables)
        return run

    def _on_lost_change(self, change: Change) -> None:
        """End the run if a worker reports a change to a shared object, and cannot name a variable that holds it."""
        if change.variable is None:
            self._set_back(
                Setback(f"an item changes a {change.type_name} that others hold too"), self._playback.position
            )

    def begin(self) -> None:
        """Configure the feed for this plan, and create the playback."""
        plan, variables, feed, run = self._plan, self._variables, self._loop.feed, self.run
        feed.single, feed.bounded = (
            run.delivery.window is not None or bool(self._kept or self._loop.lessons.records),
            True,
        )
        if preparing := self._program.preparing:
            feed.prepare_with(variables.function(preparing), plan.slots, variables, plan.whole_item)
        feed.prologue, guards = self._prologue, self._guards
        feed.may_send = lambda index, count: guards.after_reading(index, count, run.item_seconds)
        feed.may_read_many = lambda: not guards.looks_each_time(run.item_seconds)
        if plan.prologue and plan.prologue.readers:  # a reader may reuse its buffer, as a generator may
            feed.stored = False
        needs_single = (
            self._loop.lessons.records or self._loop.lessons.shared_paths or plan.slots.reads or plan.slots.paths
        )
        self._may_widen = self._task.keeps_all_cheap and not (needs_single or self._loop.is_early)
        self._scratch = {name: variables[name] for name in plan.private}
        self._playback = Playback(self._program, self._loop, self._task, run, self._guards)
        self._started, self._first = time.perf_counter(), run.ledger.position
        self._warn_at, self._has_warned = self._started + SERIAL_AFTER, False

    def _fetch_ahead(self, run: CheckedRun, result_range: ResultRange) -> None:
        """Fetch the last iteration's temporaries before applying it, so the kernel can run it if one cannot be sent."""
        feed, last = self._loop.feed, result_range.stop - 1
        is_last = result_range.stop == feed.total or (feed.ended and result_range.stop == feed.taken)
        if not (is_last and self._plan.temporaries and run.end == math.inf) or result_range.failure or self._breaks:
            return
        if (
            run.must_use_workers
            or run.keeping
            or run.lasting_action
            or self._loop.waiting
            or run.options.errors != "raise"
        ):
            return
        found = self._fetched = finals.collect(run, dict.fromkeys(self._plan.temporaries, last))
        needed = (name for name, each in found.items() if each.trouble and each.item == last)
        if name := min(needed, default=None):
            why = f"the last iteration ran in the kernel, since workers cannot send back its `{name}`"
            run.set_back(Setback(why, f"If it is not needed afterwards, end the body with `del {name}`."), last)

    def take(self, result_range: ResultRange) -> None:
        """Apply a result range, and end the run after a `break` or if workers are slower than plain Python."""
        if isinstance(self.run, CheckedRun):
            self.run.compare(result_range)
            self._fetch_ahead(self.run, result_range)
        if self._reruns:
            self._reruns.note(result_range)
        self._playback.play(result_range, self._attend)
        if self.broke:
            self.run.stop(self.run.ledger.position, None)
            return
        ledger = self.run.ledger
        if (states := self._iterables_states) and isinstance(self.run, CheckedRun):
            self._iterables_states = None
            self.run.set_back(_BOTH_DRAW, ledger.position) if states.drawn_from() else self.run.set_window(None)
        if self._may_widen and isinstance(self.run, CheckedRun):
            self._fit_window(self.run)
        if self._plan.skip and ledger.position < min(self.run.end, self._loop.feed.taken):  # before the output is shown
            item = ledger.packet_of(ledger.position).item(ledger.position)
            if setback := self._guards.before_iteration(ledger.position, item):
                self.run.set_back(setback, ledger.position)
        in_kernel = self._playback.own_seconds + self._loop.feed.reading_seconds
        if self._payoff and self._payoff.is_losing(in_kernel + (self._prologue.own_seconds if self._prologue else 0)):
            self._loop.item_seconds = self._payoff.item_seconds
            self._payoff.give_up(self._why_slower()._replace(is_about_speed=True))
            self._payoff = None

    def _fit_window(self, run: CheckedRun) -> None:
        """Let many quick items run ahead of a `break`, in blocks, as long as workers can keep all their temporaries."""
        feed, least = self._loop.feed, run.delivery.window or 1
        most = (
            0
            if run.has_large_temporaries
            else min(MOST_CHEAP, feed.taken, int(_WINDOW_SECONDS / (run.item_seconds or 1)))
        )
        feed.single = most < 2 * least
        run.set_window(max(least, most))

    def _why_slower(self) -> Setback:
        """Return the most likely reason why the run is slower than plain Python."""
        playback, feed = self._playback, self._loop.feed
        if feed.lone_items.total() > (feed.taken - self._first) / 2:
            [(read, _)] = feed.lone_items.most_common(1)
            return foresight.why_waiting(read)
        if playback.own_seconds > (time.perf_counter() - self._started) / 2 and (step := playback.holding_step(0)):
            return Setback(
                f"line {step.lineno} must run in order ({step.blocker})", advice.cure(step, self._plan, False)
            )
        return SLOW_COPIES if system.machine.usable_cpus() > 1 else ONE_CPU

    def wind_up(self, error: BaseException | None) -> None:
        """End the run, and leave the notebook's variables with the values that plain Python would have given them."""
        try:
            self._wind_up(error)
            if self._kept and error is None:
                self._kept.keep_temporaries(self._variables)
        except UnsafeLoop as later:
            error = later
            raise
        finally:
            self._playback.close()
            self._note_kernels_share()
            if self._kept and isinstance(error, UnsafeLoop):
                self._kept.keeping.take_back()
            self._forget_stand_ins()

    @property
    def is_between_iterations(self) -> bool:
        """Whether the notebook's state is exactly that after the applied iterations.

        It is not if a prologue has run ahead, or if a generator has yet to be advanced past the workers' draws. A
        background cell saves its progress only when it is.
        """
        return not (self._prologue or self._loop.lessons.patterns or self.broke)

    @property
    def applied(self) -> int | None:
        """How many iterations have been applied, if ordered statements may take much of an iteration's time.

        The progress bar then shows this count, since the workers may be far ahead of the kernel.
        """
        return playback.position if self._plan.cost and (playback := vars(self).get("_playback")) else None

    def _note_kernels_share(self) -> None:
        """Report how long the loop's own statements have taken in the kernel, for the cell's summary."""
        seconds = self._playback.own_seconds + self._loop.feed.reading_seconds
        self.run.own_seconds = seconds + (self._prologue.own_seconds if self._prologue else 0)
        if (row := rows.of_cell()) and seconds > _NOTICE_AFTER and (step := self._playback.holding_step(0)):
            why, cure = f"it must run in order ({step.blocker})", advice.cure(step, self._plan, False)
            row.causes.append(rows.Cause(seconds, f"line {step.lineno}", why, cure))

    def _wind_up(self, error: BaseException | None) -> None:
        """Apply what had finished before an interrupt, bind the variables' last values, and make the final checks."""
        try:
            if isinstance(error, KeyboardInterrupt) and not self._playback.in_iteration:
                self._apply_finished()
        except BaseException as later:
            error = later
            raise
        finally:
            if not self.run.setback:
                self._loop.item_seconds = self.run.item_seconds or self._loop.item_seconds
            self._bind_last_values(error)
        if error is None:
            self._guards.at_end()
        if error is None and (self._playback.has_drawn_early or (self._prologue and self._prologue.disturbed)):
            raise UnsafeLoop(self._loop.spell(_DISTURBED))

    def _bind_last_values(self, error: BaseException | None) -> None:
        """Give the temporaries and the prologue's variables the values that they had where the loop ended or failed."""
        loop, playback, failure = self._loop, self._playback, self.run.failure
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        lines = [line for frame, line in frames if frame.f_code.co_filename == loop.filename]
        loop.half_applied = playback.position if playback.half_applied else None
        # After an interrupt, a cancel or a crash, the user must not wait for more iterations.
        is_hurried = error is not None and (isinstance(error, ParallelError) or not isinstance(error, Exception))
        try:
            is_workers = failure and failure.error is error
            line = lines[0] if lines and playback.in_iteration and not is_workers else None
            self._fetch_temporaries(line, is_hurried)
            if self._reruns and not is_hurried:
                self._recover_stored(self._reruns)
        finally:
            finals.apply(self._variables, {name: each.final() for name, each in self._stored().items()})
            self._variables.update(self._scratch)
            if self._prologue:
                stopped = playback.in_iteration or (failure and failure.error is error)
                loop.stopped_at = self._prologue.settle(playback.position, lines[0] if lines and stopped else 0)

    def _stored(self) -> dict[str, finals.Stored]:
        """Return the temporaries that hold a placeholder for a kept iteration's value."""
        return {n: each for n in self._plan.incidental if type(each := self._variables.get(n)) is finals.Stored}

    def _recover_stored(self, reruns: Reruns) -> None:
        """Run the kept iterations again whose values are the temporaries' last ones, and are not in the store."""
        missing = {name: each for name, each in self._stored().items() if not each.load}
        for index, packet in {each.item: each.packet for each in missing.values()}.items():
            names = {name for name, each in missing.items() if each.item == index}
            finals.apply(self._variables, reruns.at_end(index, names, packet))

    def _apply_finished(self) -> None:
        """Apply the iterations that had finished before an interrupt, as far as a short time limit allows."""
        deadline, playback = time.perf_counter() + _LEFTOVER_SECONDS, self._playback

        def check_time() -> None:
            if time.perf_counter() + playback.seconds_each > deadline:
                raise _OutOfTime

        with suppress(_OutOfTime):
            while not playback.broke and (result_range := self.run.ready_range()):
                check_time()
                playback.play(result_range, check_time)

    @property
    def broke(self) -> bool:
        """Whether an applied iteration has reached a `break`, in an ordered statement or in the prologue."""
        return self._playback.broke or bool(self._prologue and self._playback.position > self._prologue.last)

    def _attend(self) -> None:
        """Update the feed, give any warnings that are due, and poll the pool. Playback calls this between batches."""
        self._loop.feed.applied(self._playback.position)
        self._warn_of_waits()
        self._warn_of_slow_prologue()
        self.run.poll()

    def _warn_of_slow_prologue(self) -> None:
        """Warn once if most of the loop's time goes to the prologue's random draws."""
        planned, prologue, elapsed = self._plan.prologue, self._prologue, time.perf_counter() - self._started
        if (
            planned
            and prologue
            and not self.run.ledger.kept
            and not self._has_warned
            and elapsed > SERIAL_AFTER
            and prologue.seconds > 0.6 * elapsed
            and planned.draws
        ):
            line, self._has_warned = min(place[0] for place in planned.draws), True
            message = (
                f"{prologue.seconds / elapsed:.0%} of this loop's time goes to the kernel, which makes the draws from "
                f"line {line} on in order, so that they are the serial numbers.\n"
                "With --seed N each item draws numbers of its own, in the workers."
            )
            warn(SerialLoopWarning(self._loop.spell(message)), (self._loop.filename, line))

    def _warn_of_waits(self) -> None:
        """Warn once if most items have had to wait until all earlier ones were applied."""
        feed = self._loop.feed
        if feed.lone_items and time.perf_counter() > self._warn_at:
            [(read, count)] = feed.lone_items.most_common(1)
            if count > max(2, (feed.taken - self._first) / 2):
                self._warn_at = math.inf
                message = (
                    f"The iterations run one at a time: `{ast.unparse(read)}` on line {read.lineno} reads what an "
                    "earlier one may write.\nDo the slow work that does not need it in a loop of its own."
                )
                warn(SerialLoopWarning(message), (self._loop.filename, read.lineno))

    def _tell(self) -> None:
        """While the run waits, update the feed and tell the user if an iteration after the running ones has failed."""
        self._loop.feed.applied(self.run.ledger.position)
        failure, now = self.run.failure, time.perf_counter()
        if failure and not self._breaks:
            self._failed_at = self._failed_at or now
            if now - self._failed_at > _NOTICE_AFTER:
                self._failed_at = math.inf
                what, item = headline(failure.error), describe_item(failure.index, failure.item)
                what = what if item in what else f"{what}, in {item}."
                print(f"{what} It is raised once the earlier iterations finish.", file=sys.stderr)

    def _apply_failed(self) -> None:
        """Apply the failed iteration as far as Python would have run it.

        That is up to its error, or up to an error that an earlier ordered statement raises now.
        """
        run, playback, variables, failure = self.run, self._playback, self._variables, self.run.failure
        assert failure is not None
        run.halt(hurried=False)
        if run.failure is not failure:
            return
        left = self._of_failure = self._temporaries_of(failure)
        record = left.pop(STEPS).value if STEPS in left else None
        with suppress(Exception):  # unpacking the item may be what failed
            variables.update(self._loop.targets_of(failure.item))
        # A resumed iteration may read these before it assigns them, so they must be undone with its steps.
        handed_over = {name: left.pop(name) for name in left.keys() - self._plan.incidental}
        if not isinstance(record, list) or not (record or handed_over):
            return
        names = self._plan.kernel_uses | self._plan.carried.keys() | handed_over.keys()
        unfinished = self._loop.unfinished = Unfinished(variables, names, failure.item)
        try:
            playback.play_part(self._program, record)
            finals.apply(variables, {name: each for name, each in handed_over.items() if not each.trouble})
            run.error = self._guards.after_failure() or run.error
        except Exception as error:
            error.__suppress_context__ |= error.__context__ is failure.error
            run.error, run.failure = error, dataclasses.replace(failure, error=error)
            run.output.pending.pop(failure.index, None)
            if playback.begun:
                line = playback.begun[-1].lineno
                exact = {
                    n: each for n, each in self._values_at_step(line, left).items() if each.value is not Mark.UNSET
                }
                for name in self._bound_from(line):
                    left.pop(name, None)
                finals.apply(variables, {name: exact.pop(name) for name in exact.keys() - self._plan.incidental})
                left |= exact
        finally:
            unfinished.settle()
            begun = playback.begun or []
            playback.half_applied = not unfinished.is_whole or any(step.cost for step in begun)
            for name in {name for step in begun for name in step.binds if name in variables} - left.keys():
                left[name] = finals.Final(failure.index, variables[name])

    def _bound_from(self, line: int) -> set[str]:
        """Return the names that the body may bind once it has reached this line, also by repeating an inner loop."""
        nodes = list(walk_scope(*self._plan.loop.body))
        inner = (each for each in nodes if isinstance(each, ast.For | ast.While) and line <= (each.end_lineno or 0))
        line = min([line, *(each.lineno for each in inner)])
        return set(bound_by(node for node in nodes if getattr(node, "lineno", 0) >= line))

    def _values_at_step(self, line: int, found: dict[str, finals.Final]) -> dict[str, finals.Final]:
        """Return the variables as they were when the ordered statement on `line` raised, and rewind later draws.

        `found` has the values that a worker has kept. Only variables that it lacks or may have changed are returned.
        """
        plan, playback = self._plan, self._playback
        if not (self._reruns and playback.steps_begun):
            return {}
        doubted = self._bound_from(line) | set(plan.handed_over)
        for name, each in found.items():
            is_missing = each.trouble or each.value is Mark.IN_KERNEL or type(each.value) is finals.Stored
            if is_missing or (plan.careful and not is_immutable(each.value)):
                doubted.add(name)
        so_far = usage(*(each for each in plan.loop.body if each.lineno <= line)).binds
        names = doubted & so_far & {*plan.temporaries, *plan.handed_over}
        failed = [step for step in plan.steps if step.lineno <= line <= (step.end_lineno or 0)]
        sent = {name for name in names if failed and all(name in step.exports for step in failed)}
        is_kept = playback.failed_bindings is not None
        exact = self._reruns.at_step(playback.position, playback.steps_begun, names - sent, is_kept)
        return exact | dict.fromkeys(sent, finals.Final(playback.position, Mark.IN_KERNEL))

    def _temporaries_of(self, failure: Failure) -> dict[str, finals.Final]:
        """Return what the failed iteration had assigned, with its recorded steps under `STEPS`."""
        if isinstance(self.run, PoolRun):
            return finals.of_failure(self.run, failure.index)
        left = assigned(threads.variables_at(failure.error, self._program), self._plan.handed_over)
        record = self.run.failed_records.get(failure.index)
        left[STEPS] = None if record is None else [*record, *step_cut_short(failure.error)]
        return {name: finals.Final(failure.index, each) for name, each in left.items()}

    def _fetch_temporaries(self, failing_line: int | None, is_hurried: bool) -> None:
        """Fetch the temporaries' last values, and bind them.

        After an error on the kernel's side, the failing iteration's assignments count only up to `failing_line`.
        """
        plan, loop, last, of_failure = self._plan, self._loop, self._playback.position - 1, self._of_failure
        if not isinstance(self.run, CheckedRun):  # in threads, each iteration has already passed its temporaries on
            finals.apply(self._variables, of_failure)
            return
        limits = dict.fromkeys(plan.temporaries, last)
        if failing_line is not None:
            later = self._bound_from(failing_line)
            current = later.intersection(target_names(plan.loop.target))  # the kernel has bound these to the item
            limits = {name: last if name in later else last + 1 for name in limits if name not in current}
        limits = {name: limit for name, limit in limits.items() if limit >= self._first and name not in of_failure}
        limits = {name: limit for name, limit in limits.items() if limit > self._playback.bound_at.get(name, -1)}
        found, setback = finals.cut_short(limits), self.run.setback
        redone = usage(*plan.loop.body).sure if setback else set()  # the next iteration assigns these anyway
        try:
            is_fetched = self._fetched is not None and self.run.end == math.inf and self.run.is_over()
            found = self._last_values(self.run, limits, self._fetched if is_fetched and failing_line is None else None)
            if failing_line is not None:
                kept = self._playback.failed_bindings or {}
                found |= {n: finals.Final(last + 1, kept[n]) for n in kept if limits.get(n, last) > last}
                found |= {} if is_hurried else self._values_at_step(failing_line, found)
            if self._reruns and not is_hurried:
                self._recover(
                    self.run, self._reruns, found, set() if setback and setback.failed is not None else redone
                )
        finally:
            found |= of_failure
            finals.apply(self._variables, {n: each for n, each in found.items() if not (each.trouble and n in redone)})
        loop.may_repeat_waiting &= self.run.may_repeat
        if (ranges := self.run.ledger.ranges) and not (self.broke or self._prologue or self.run.setback):
            # After a resume, the loop may fail again at any item that has not finished.
            ends = sorted(each.stop - 1 for each in ranges.values() if each.stop not in ranges)
            wanted = {end: dict.fromkeys(plan.temporaries, end) for end in [*ends[:_MOST_GAPS], ends[-1]]}
            loop.waiting = {
                end: finals.with_earlier(finals.collect(self.run, each), loop.waiting, each)
                for end, each in wanted.items()
            }

    def _last_values(
        self, run: PoolRun, limits: dict[str, int], fetched: dict[str, finals.Final] | None = None
    ) -> dict[str, finals.Final]:
        """Return the temporaries' last values within these limits, except where a kept iteration has a later one."""
        assert self._reruns is not None
        resumed = {name: self._reruns.last_resumed(limit) for name, limit in limits.items()}
        found = finals.with_earlier(fetched or finals.collect(run, limits), self._loop.waiting, resumed)
        return {name: each for name, each in found.items() if each.item > self._playback.bound_at.get(name, -1)}

    def _recover(self, run: PoolRun, reruns: Reruns, found: dict[str, finals.Final], needless: set[str]) -> None:
        """Complete `found` by running the iterations again whose values no worker has kept.

        If an iteration turns out not to assign a variable, the search for its value goes on in the earlier ones.
        """
        deadline, hopeless = time.perf_counter() + _SEARCH_SECONDS, set(needless)
        while True:
            earlier = {name: each.item - 1 for name, each in found.items() if each.value is Mark.UNSET}
            values = self._last_values(
                run, {n: earlier[n] for n in self._plan.temporaries if earlier.get(n, -1) >= self._first}
            )
            for name in earlier:
                del found[name]
            found |= values
            lost = {name: each.item for name, each in found.items() if each.trouble is finals.FORGOTTEN}
            lost = {
                name: item for name, item in lost.items() if item < self._playback.position and name not in hopeless
            }
            if not lost or time.perf_counter() > deadline:
                return
            index = max(lost.values())
            names = {name for name, item in lost.items() if item == index}
            found |= (values := reruns.at_end(index, names))
            hopeless |= names - values.keys()
