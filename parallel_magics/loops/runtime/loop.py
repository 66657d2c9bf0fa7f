"""What lasts from one run of a loop to the next."""

import abc
import ast
import enum
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.job import Job
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import target_names
from parallel_magics.loops.planning import programs
from parallel_magics.loops.planning.choice import make_plan
from parallel_magics.loops.planning.sites import Site
from parallel_magics.loops.runtime import finals, threads
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.memo import Memo
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.runtime.stage import Checkpoint
from parallel_magics.loops.runtime.tape import Tape
from parallel_magics.options import LoopOptions, Options


class Ending(enum.Enum):
    """Whether a loop has come to an end, and how."""

    NOT_YET = "Further iterations are due."
    INPUT = "It has come to the end of its input. Only iterations that were left out can still run."
    BREAK = "An iteration has left it."
    REFUSED = "A guard has found that it would not give the serial answer."


class Home(abc.ABC):
    """What a loop stands in: a cell, or a place that was found."""

    sites: list[Site]
    filename: str
    namespace: dict[str, Any]
    options: LoopOptions
    tentative = False  # at any trouble, the loop gives the rest of its items back
    may_repeat_items = False  # so a failure or a lost change counts as such trouble
    refusal: str | None = None  # why its loops cannot be resumed
    memo: Memo | None = None
    item_seconds: float | None = None  # if it is known before the job
    may_patch = True  # libraries may have been patched since its last job

    @abc.abstractmethod
    def resume(self, number: int, job: Job, whole: bool) -> Any:
        """Go on with the job in the place of that loop and then, with `whole`, run the rest of the cell."""

    def with_hooks(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """These are about to run in the kernel, and the repeated work in them may be shared."""
        return statements

    def inner_jobs(self) -> int:
        """How often that has happened."""
        return 0

    def shares_inside(self, loop: "Loop", options: Options) -> bool:
        """Whether the loop had better run in the kernel, and leave the workers to a loop inside it."""
        return False

    def should_tell_of_draws(self) -> bool:
        return True

    def name_of(self, loop: "Loop") -> str:
        """By which a store knows the loop when its body has changed."""
        number = next(n for n, site in enumerate(self.sites) if site.loop is loop.syntax)
        return f"{number}: {ast.unparse(loop.syntax.target)}"


@dataclass(kw_only=True)
class Loop:
    """One loop of a cell, with what its earlier runs have left for the next."""

    home: Home
    syntax: ast.For
    filename: str
    namespace: dict[str, Any]
    feed: LoopFeed
    ending: Ending = Ending.NOT_YET
    first: list[Any] = field(default_factory=list)  # holds the first item, by which the planner judges the others
    program: object = None  # what the records in the ledger were made by
    waiting: dict[str, finals.Final] = field(default_factory=dict)  # the temporaries that go with those records
    half_applied: int | None = None  # the iteration that the kernel's side was stopped in
    tape: Tape = field(default_factory=Tape)
    # Its first stage: before the iteration that was stopped, and as it was left.
    stopped_at: tuple[Checkpoint, Checkpoint] | None = None
    planned: Program | None = None  # for its next run
    trouble: str | None = None  # why a tentative loop has given items back
    left: Iterator[Any] = field(default_factory=lambda: iter(()))  # those
    is_tainted: bool = False  # iterations that have been applied may be wrong

    @property
    def is_intact(self) -> bool:
        """Whether plain Python could go on from where it has stopped."""
        return self.half_applied is None and not self.is_tainted

    def _is_used_up_by_unpacking(self) -> bool:
        return bool(self.first) and isinstance(self.first[0], Iterator) and not isinstance(self.syntax.target, ast.Name)

    def first_targets(self, options: Options) -> dict[str, Any]:
        """As the first item binds them. None says nothing of the other items."""
        if not self.first or self._is_used_up_by_unpacking():
            return {}
        try:
            return {name: value for name, value in self.targets_of(self.first[0]).items() if value is not None}
        except Exception:
            if options.errors == "raise" and not self.feed.taken:
                raise
            return {}

    def plan(self, options: LoopOptions) -> tuple[Program, Facts]:
        """Raises `UnsafeLoop`."""
        first, memo = self.first_targets(options.job), self.home.memo
        if memo and (program := memo.recall(facts := Facts(self.namespace, first), self.feed.reach)):
            return program, facts
        facts = Facts(self.namespace, first, programs.plain_code(self.syntax, self.filename))
        facts.items = self.feed.total
        staged = self.ending is Ending.NOT_YET and not self._is_used_up_by_unpacking()
        plan = make_plan(self.syntax, facts, options, self.feed.reach, staged)
        program = Program(plan, facts, self.filename, is_kept=bool(options.job.keep))
        if memo:
            memo.keep(program, facts, self.syntax)
        return program, facts

    def run_plainly(self, item: Any, code: CodeType | None = None) -> bool:
        """Run one iteration whole, on the notebook's own variables. Returns whether it has ended by `break`."""
        namespace, code = self.namespace, code or programs.plain_code(self.syntax, self.filename, self.tape.owed)
        namespace[programs.ITEMS], namespace[programs.READ], self.tape.made = [item], self.tape.read, []
        try:
            threads.evaluate(code, namespace)
        finally:
            left, _ = namespace.pop(programs.ITEMS), namespace.pop(programs.READ)
        return left is not None

    def take_back_stage(self) -> None:
        """The iteration that was stopped runs again from its first line, so it must not count or draw twice."""
        if self.stopped_at and self.stopped_at[1].is_current(self.namespace):
            self.stopped_at[0].restore(self.namespace)
        self.stopped_at = None

    def check_tape(self, reads: Collection[str]) -> None:
        """What was read ahead must go to a run that makes these reads."""
        for call in sorted(self.tape.owed - set(reads)):
            raise ParallelError(
                f"The loop had read ahead with `{call}`, and what that gave would now be lost. "
                "Keep that call and the options as they were, or run the cell from its top."
            )

    def targets_of(self, item: object) -> dict[str, Any]:
        if isinstance(self.syntax.target, ast.Name):
            return {self.syntax.target.id: item}
        variables = {"_pm_item": item}
        exec(programs.binding_code(self.syntax, self.filename), {}, variables)
        return {name: variables[name] for name in target_names(self.syntax.target)}
