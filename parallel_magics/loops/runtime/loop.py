"""A loop's state that lasts from one run to the next, and the choice of where its next run goes."""

import ast
import dataclasses
import enum
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from parallel_magics.backends.checks import reasons
from parallel_magics.backends.checks.lessons import Lessons, Part
from parallel_magics.errors import ParallelError, UnsafeLoop
from parallel_magics.jobs import pools
from parallel_magics.jobs.run import Setback
from parallel_magics.loops.analysis import read_ahead
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.recurrences import read_of_last, read_of_previous
from parallel_magics.loops.analysis.usage import target_names, walk_scope
from parallel_magics.loops.planning import programs, sites
from parallel_magics.loops.planning.arithmetic import only_feeds_steps
from parallel_magics.loops.planning.choice import make_plan
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.runtime import finals, foresight, stale
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.memo import Memo
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.runtime.prologue import Checkpoint
from parallel_magics.loops.runtime.replay import ReplayBuffer
from parallel_magics.loops.runtime.unfinished import Unfinished
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.options import LoopOptions, Options, flags_as_keywords
from parallel_magics.system import collector
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.sizing import takes_longer_to_send
from parallel_magics.transfer.tracking.changes import Watch

_MOST_PLANS = 4  # a setback leads to a new plan only until this many variables have been moved to the kernel
_SLOW_ITEM = 0.001  # seconds; the least time for an item at which a loop that was too quick tries workers again
TOO_QUICK = Setback("its items are too quick to be worth sending", is_about_speed=True)
LARGE_DATA = Setback(
    "the variables that it uses would take longer to send than workers could save", is_about_speed=True
)
_QUICK_DATA = 0.1  # seconds; data that takes no longer to send is always worth a try
_SAVED_SHARE = 0.4  # the share of a loop's time that two workers save
_QUICK_ITEM = 2e-6  # seconds; quicker items are not worth sending, however many they are
_MANY_ITEMS_EACH = 50  # for each worker


class LoopEnding(enum.Enum):
    """Whether a loop has come to an end, and how."""

    NOT_YET = "Further iterations are due."
    INPUT = "It has come to the end of its input. Only iterations that were left out can still run."
    BREAK = "An iteration has left it."
    REFUSED = "A conflict has shown too late for the kernel to take over."


class Hooks(Protocol):
    """Finds the candidate loops inside those statements of a loop that run in the kernel."""

    name: str  # the variable through which the rewritten code finds this object
    jobs: int  # how many jobs the candidate loops have run in workers
    takes_keywords: bool  # the options come from `pm.parallel`, and not from a magic's flags
    on_tick: Callable[[], object]  # another thread calls it several times a second, if the cell makes any call

    @property
    def may_patch(self) -> bool:
        """Whether the cell may have put a function on a library."""

    def with_hooks(self, statements: list[ast.stmt], filename: str, variables: Variables) -> list[ast.stmt]:
        """Return the statements with a hook around each candidate loop, and hook the functions that they may call."""

    def prefers_inner_loop(self, loop: "Loop", options: LoopOptions) -> bool:
        """Return whether the loop should run in the kernel, and leave the workers to a loop inside it."""


@dataclass(kw_only=True)
class Loop:
    """A loop that runs as a job: one of a `%%parallel` cell, or a candidate loop.

    Both kinds have the same plans, the same checks, and the same fallback to the kernel.
    """

    site: sites.Site
    filename: str
    name: str  # identifies the loop in a store
    variables: Variables
    options: LoopOptions
    hooks: Hooks
    feed: LoopFeed
    is_explicit: bool  # the user asked for this loop, so it starts in workers and its job covers all its items
    # A candidate loop's own check, which raises `UnsafeLoop` if the plan does not suit it.
    check: Callable[[Program, Facts], object] = lambda *_: None
    memo: Memo | None = None  # caches a candidate loop's program from one entry to the next
    item_seconds: float | None = None  # the time that one item takes, if that has been measured
    work_left: float = 0.0  # the seconds that the remaining items would take in the kernel, if that has been measured

    is_early: bool = False  # its run has started before the kernel had finished the first item
    ending: LoopEnding = LoopEnding.NOT_YET
    setback: Setback | None = None  # why the kernel runs its items
    share_above: float = math.inf  # if items take longer than this many seconds, workers are tried again
    least_work: float = 0.5  # and only if at least this many seconds of work are left
    learnt: dict[str, Setback] = field(default_factory=dict)  # the variables that calls have been found to change
    lessons: Lessons = field(default_factory=Lessons)
    planned: Program | None = None  # the program for the next run
    packed: SharedData | None = None  # the shared data for the next run
    first: list[Any] = field(default_factory=list)  # holds the first item, by which the planner judges the others
    program: object = None  # identifies the program that made the records in the ledger
    # The temporaries that go with those records, by the last item of each unbroken series of them.
    waiting: dict[int, dict[str, finals.Final]] = field(default_factory=dict)
    half_applied: int | None = None  # the iteration that the kernel's side was stopped in
    may_repeat_waiting: bool = True  # whether the iterations that wait for a resume are harmless to run again
    unfinished: Unfinished | None = None  # undoes the kernel's part of an iteration that failed in a worker
    replay_buffer: ReplayBuffer = field(default_factory=ReplayBuffer)
    # The prologue's state before the iteration that was stopped, and as that iteration left it.
    stopped_at: tuple[Checkpoint, Checkpoint] | None = None

    @property
    def syntax(self) -> ast.For:
        """The loop as a `for` statement, which the planner reads. A comprehension has been rewritten as one."""
        return self.site.loop

    def advice_for(self, setback: Setback) -> str:
        """Return the setback's advice, with options spelt as the user gives them to this loop."""
        return self.spell(setback.advice)

    def spell(self, advice: str) -> str:
        """Return advice that names flags, with those options spelt as the user gives them to this loop."""
        return flags_as_keywords(advice) if self.hooks.takes_keywords else advice

    def may_fall_back(self, options: Options) -> bool:
        """Return whether the kernel may run the loop's items, which is false if an option requires workers."""
        return options.kernel_may_run or not self.is_explicit

    def with_hooks(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Return these statements of the body with a hook around each candidate loop in them."""
        return self.hooks.with_hooks(statements, self.filename, self.variables)

    def learn(self, setback: Setback) -> None:
        """Decide how to go on after a setback.

        Plan again if keeping one more variable in the kernel may help. Otherwise leave the remaining items to the
        kernel, unless the setback says that workers can retry or that the items have become slow enough for them.
        """
        name, options = setback.variable, self.options.job
        if self.is_early or setback.workers_can_retry:  # an early run has stricter limits than the next will
            self.is_early = False
        elif name and name in self.variables and name not in self.learnt and len(self.learnt) < _MOST_PLANS:
            self.learnt[name], self.setback = setback, None
            self.lessons.refuse(name)
            if self.memo:
                self.memo.forget()
        elif setback.is_about_speed and self.setback:  # the kernel has found that the items have become slower
            self.setback, self.share_above = None, math.inf
        else:
            self.setback = setback
            is_about_size = setback.is_about_speed and not setback.advice and foresight.matches_plain_python(options)
            self.share_above = max(_SLOW_ITEM, 10 * (self.item_seconds or 0)) if is_about_size else math.inf

    def choose(self, options: Options) -> Program | None:
        """Return the program for workers, or None with the reason in `setback`.

        Raise `UnsafeLoop` if the loop is unsafe for workers but must use them.
        """
        if self.planned or self.setback:
            return self.planned
        self.first = self.first or self.feed.peek()
        try:
            with collector.Paused():  # the planner's short-lived objects would bring on a full garbage collection
                self.planned = self._plan(dataclasses.replace(self.options, job=options))
        except UnsafeLoop as error:
            if not self.may_fall_back(options):
                raise
            self.setback = Setback.of(error)
        except (RecursionError, SyntaxError) as error:
            why = "it is too deeply nested" if isinstance(error, RecursionError) else str(error.msg)
            self.setback = Setback(f"Python cannot compile its parts for workers ({why})")
        return self.planned

    def _plan(self, options: LoopOptions) -> Program | None:
        """Plan and check the loop. Return its program, or None with the reason in `setback`, or raise `UnsafeLoop`."""
        try:
            first = self.first_targets()
        except Exception:
            if options.job.errors == "raise":  # the kernel raises it, as Python would
                self.setback = Setback("its first item cannot be unpacked into the loop's variables")
                return None
            first = {}
        self._check_iterable(options.job, first)
        facts = Facts(self.variables.namespace, first, own=self.variables.own())
        if self.memo and (program := self.memo.recall(facts, self.feed.reach)):
            self.check(program, facts)
            foresight.check_input(program.plan, self.feed, self.variables, options)
            program.files_held_open = stale.files_held_open(program.plan, facts)  # these may be other files by now
            return program
        sites.check(self.site, self.variables, options)
        if self._has_too_much_data(options.job):
            self.setback = LARGE_DATA
            return None
        if self.is_explicit and self.hooks.prefers_inner_loop(self, options):
            self.setback = Setback("it leaves the workers to its inner loop")
            return None
        if self._may_stay_for_speed(options.job) and (read := read_of_last(self.syntax)):
            self.setback = foresight.why_waiting(read)
            return None
        program, facts = self._make_program(options, first)
        for name, parts in self._changed_by_calls(program, facts, options).items():
            may_guess = parts and not foresight.may_commit(facts)  # a recorder may find that an item must run again
            if not (may_guess and self.may_record(program, name, parts) and self.lessons.foresee(name, parts)):
                self.learnt |= {name: reasons.for_variable(name)} if self.may_fall_back(options.job) else {}
        if self.learnt.keys() != facts.changed_by_calls.keys():
            program, facts = self._make_program(options, first)
        while names := stale.changed_by_kernel(program.plan, facts) - self.learnt.keys():
            self.learnt |= {name: reasons.for_variable(name) for name in sorted(names)}
            program, facts = self._make_program(options, first)
        program.files_held_open = stale.files_held_open(program.plan, facts)
        self.lessons.learns_draws |= program.may_draw and not options.job.keep
        if self.may_fall_back(options.job) and not options.job.io:
            foresight.check_work(program, facts, options, self.is_explicit)
        elif options.job.io:
            foresight.check_threads(program.plan, facts)
        self.check(program, facts)
        foresight.check_input(program.plan, self.feed, self.variables, options)
        if self._has_nothing_for_workers(program, options.job):
            return None
        if self.memo:
            self.memo.keep(program, facts, self.syntax)
        return program

    def _has_too_much_data(self, options: Options) -> bool:
        """Return whether the loop's variables would take longer to send than workers could save.

        If so, set how much work it takes to ask again. A cell's own loop has no timing at first. It gets one in the
        kernel, but only if it has so many items that a slow first one would not matter.
        """
        has_many = (self.feed.total or 0) >= _MANY_ITEMS_EACH * pools.choose_pool(options).workers
        if not foresight.matches_plain_python(options) or not (self.work_left or (self.is_explicit and has_many)):
            return False
        variables, code = self.variables, programs.plain_code(self.syntax, self.filename)
        used = Facts(variables.namespace, {}, code, variables.own()).callees.objects
        if is_large := takes_longer_to_send(used, max(_QUICK_DATA, _SAVED_SHARE * self.work_left), variables.namespace):
            self.least_work, self.share_above = max(self.least_work, 2 * self.work_left), _QUICK_ITEM
        return is_large

    def _check_iterable(self, options: Options, first: dict[str, Any]) -> None:
        """Raise `UnsafeLoop` if taking items early could change what the loop does, unless an option needs workers."""
        if self.feed.is_pure or not self.may_fall_back(options):
            return
        code, variables = programs.plain_code(self.syntax, self.filename), self.variables
        body = Facts(variables.namespace, first, code, variables.own()).callees
        minds_output = not (options.io or options.keep)
        if why := read_ahead.why_in_order(self.feed.reach, body, first.values(), minds_output):
            raise UnsafeLoop(why)

    def _changed_by_calls(self, program: Program, facts: Facts, options: LoopOptions) -> dict[str, list[Part]]:
        """Return the variables that calls in worker processes seem to change, except those named by `--ordered`."""
        found = {} if options.job.io else foresight.changed_by_calls(program, facts, self.feed, self.is_explicit)
        return {name: parts for name, parts in found.items() if name not in options.ordered}

    def may_record(self, program: Program, name: str, parts: list[Part]) -> bool:
        """Return whether workers may record their edits to these parts of a variable, for the kernel to apply.

        They may if only the workers' side uses the parts, and never with `keep`, since a store cannot hold the edits.
        """
        names, reach = program.plan.kernel_uses, self.feed.reach
        if self.options.job.keep or name in names or name in reach.variables:
            return False
        values = self.variables.merged() | self.first_targets()
        in_kernel = Watch().add(values[each] for each in names if each in values).entries.keys() | reach.objects.keys()
        return not any(id(owner) in in_kernel for owner, _ in parts if owner is not None)

    def _make_program(self, options: LoopOptions, first: dict[str, Any]) -> tuple[Program, Facts]:
        """Plan and compile the loop with what has been learnt. `first` holds its variables for the first item."""
        variables, code = self.variables, programs.plain_code(self.syntax, self.filename)
        facts = Facts(variables.namespace, first, code, variables.own())
        facts.items = self.feed.total
        facts.changed_by_calls = dict.fromkeys(self.learnt, "a call in the loop changes it")
        with_prologue = self.ending is LoopEnding.NOT_YET and not self._is_used_up_by_unpacking()
        plan = make_plan(self.syntax, facts, options, self.feed.reach, with_prologue)
        own = {*variables.cells, *plan.stand_ins}
        program = Program(plan, facts, self.filename, own, is_kept=bool(options.job.keep))
        program.worker = variables.named(program.worker)
        return program, facts

    def _may_stay_for_speed(self, options: Options) -> bool:
        """Return whether the loop may be left to the kernel, untried, because workers are unlikely to gain."""
        return foresight.matches_plain_python(options) and not self.is_explicit

    def _has_nothing_for_workers(self, program: Program, options: Options) -> bool:
        """Return whether the plan leaves too little for workers to do, and if so set `setback` to the reason."""
        plan = program.plan
        if foresight.matches_plain_python(options):
            if read := read_of_previous(plan.loop, plan.slots):
                self.setback = foresight.why_waiting(read)
                return True
            if only_feeds_steps(plan):
                self.setback = foresight.why_ordered(plan)._replace(advice="", is_about_speed=True)
                return True
            is_timed = self.work_left or not self.is_explicit
            if is_timed and plan.prologue and not (plan.work or plan.cost or plan.makes_calls):
                self.setback = TOO_QUICK
                return True
        has_work = plan.work and (plan.makes_calls or not _orders_inner_loop(plan))
        if has_work or (self.is_explicit and not foresight.matches_plain_python(options) and not self.learnt):
            return False
        if plan.cost and not (plan.makes_calls and self.is_explicit and not self.learnt):
            self.setback = foresight.why_ordered(plan, bool(options.io))
        elif not plan.makes_calls and self.item_seconds is None and self.is_explicit:
            self.setback, self.share_above = TOO_QUICK, _SLOW_ITEM
        return self.setback is not None

    def _is_used_up_by_unpacking(self) -> bool:
        """Return whether the items are iterators, which unpacking into the loop's targets would consume."""
        return bool(self.first) and isinstance(self.first[0], Iterator) and not isinstance(self.syntax.target, ast.Name)

    def first_targets(self) -> dict[str, Any]:
        """Return the loop's variables as the first item binds them, by which the planner judges all the items.

        A value of None is left out, since it says nothing about the other items.
        """
        if not self.first or self._is_used_up_by_unpacking() or not sites.has_plain_targets(self.syntax):
            return {}
        return {name: value for name, value in self.targets_of(self.first[0]).items() if value is not None}

    def targets_of(self, item: object) -> dict[str, Any]:
        """Return the loop's variables as this item binds them, for the planner or to set them after a failure."""
        if isinstance(self.syntax.target, ast.Name):
            return {self.syntax.target.id: item}
        variables = {"_pm_item": item}
        exec(programs.binding_code(self.syntax, self.filename), {}, variables)
        return {name: variables[name] for name in target_names(self.syntax.target)}

    def take_back_iteration(self) -> None:
        """Undo the stopped iteration, which will run again from its first line and must not count or draw twice."""
        if self.unfinished:
            self.unfinished.take_back()
        if self.stopped_at and self.stopped_at[1].is_current(self.variables):
            self.stopped_at[0].restore(self.variables)
        self.stopped_at = self.unfinished = None

    def check_replay_buffer(self, reads: Collection[str]) -> None:
        """Raise `ParallelError` if the replay buffer holds results of a call that is not in the next run's `reads`."""
        if lost := self.replay_buffer.owed - set(reads):
            raise ParallelError(
                f"The loop had read ahead with `{min(lost)}`, and what that gave would now be lost. "
                "Keep that call and the options as they were, or run the cell from its top."
            )


def _orders_inner_loop(plan: Plan) -> bool:
    """Return whether a slow ordered statement is inside an inner loop.

    Such an inner loop can go to workers only if the kernel runs the whole of it.
    """
    inner = [
        range(node.lineno + 1, (node.end_lineno or 0) + 1)
        for node in walk_scope(*plan.loop.body)
        if isinstance(node, ast.For)
    ]
    return any(step.cost and step.lineno in lines for step in plan.steps for lines in inner)
