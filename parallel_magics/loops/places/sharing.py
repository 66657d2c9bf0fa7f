"""Runs what is left of a place's items as a loop's job."""

import ast
import dataclasses
import re
from collections.abc import Generator, Iterator
from typing import Any, NoReturn, Protocol

from parallel_magics.errors import CannotSend, ParallelError, ParallelWarning, UnsafeLoop, headline, warn
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.state import Event
from parallel_magics.loops.analysis.usage import callee, walk_scope
from parallel_magics.loops.places import hazards
from parallel_magics.loops.places.filling import Filled
from parallel_magics.loops.places.variables import Variables
from parallel_magics.loops.planning import comprehensions
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.sites import Site
from parallel_magics.loops.runtime.consumer import LoopConsumer
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.loop import Ending, Home, Loop
from parallel_magics.options import LoopOptions

ITEM_NOTE = re.compile(r"Raised by item (\d+)")
_NOT_RESUMABLE = (
    "This job ran inside a call or a statement, which has ended with it. Run that again. "
    "A `for` loop at the top of a %%parallel cell can be resumed."
)
_REPEATED = "This loop goes on in the kernel ({}). The items that were begun run there again, and may write twice."


class Hooks(Protocol):
    """Watches the repeated work inside the kernel's side of a loop."""

    name: str  # by which that code finds it
    jobs: int
    has_told_of_draws: bool

    @property
    def may_patch(self) -> bool:
        """Whether that code may put a function on a library."""

    def with_hooks(self, statements: list[ast.stmt], filename: str, namespace: dict[str, Any]) -> list[ast.stmt]: ...


class Sharing(Home):
    """One job of a place. It stands for the cell that a loop would have."""

    refusal = _NOT_RESUMABLE
    number = 0  # of its place in the search

    def __init__(
        self, site: Site, filename: str, variables: Variables, options: LoopOptions, hooks: Hooks, tentative: bool
    ) -> None:
        self.sites, self.filename, self.namespace = [site], filename, variables.namespace
        self.tentative, self._variables, self._hooks, self.may_patch = tentative, variables, hooks, hooks.may_patch
        job, name = options.job, variables.names.get
        job = dataclasses.replace(job, private=tuple(name(each, each) for each in job.private))
        if tentative:
            job = dataclasses.replace(job, errors="raise", retries=job.retries if job.io else 0)
        self.options = dataclasses.replace(options, job=job, ordered=tuple(name(n, n) for n in options.ordered))
        self.trouble: str | None = None  # why the kernel must do the rest
        self.left: Iterator[Any] = iter(())
        self.applied, self._has_begun = 0, False
        self.before = 0  # the items that the kernel has run
        variables.add(comprehensions.RESULT)
        variables.add(hooks.name, hooks)

    def resume(self, number: int, job: Job, whole: bool) -> NoReturn:
        raise ParallelError(_NOT_RESUMABLE)

    def with_hooks(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return self._hooks.with_hooks(statements, self.filename, self.namespace)

    def inner_jobs(self) -> int:
        return self._hooks.jobs

    def name_of(self, loop: Loop) -> str:
        return f"place {self.number}, {super().name_of(loop)}"

    def should_tell_of_draws(self) -> bool:
        told, self._hooks.has_told_of_draws = self._hooks.has_told_of_draws, True
        return not told

    def prepare(self, feed: LoopFeed, filled: Filled | None, inner: bool) -> str | None:
        """Plans it. With `inner`, work inside it has been shared. Returns why it would be unsafe, or of no use."""
        self._consumer = consumer = LoopConsumer(self, 0, feed, [])
        if not self.tentative:
            return None
        with self._variables.lent():
            try:
                program, facts = consumer.plan_early()
            except Exception as error:
                return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            self.may_repeat_items = not (self.options.job.io or program.leaves_traces)
            if filled and (why := filled.guard(program, facts, feed.reach)):
                return why
            if program.is_repeat:
                return None
            plan, in_worker = program.plan, program.plan.workers_side()
            if plan.cost and (inner or not plan.work):
                return _why_ordered(plan)
            if plan.breaks and not self.options.allow_break:
                return f"line {plan.breaks[0].lineno} may leave the loop, and only running tells when"
            for name in sorted(self._variables.of_module & {self._original(n) for n in (*plan.carried, *plan.bound)}):
                if any(name in function.__code__.co_names for function in facts.callees.functions):
                    return f"it changes `{name}`, which other functions of its module use"
            if self.options.job.io:  # nothing is copied, and no item runs twice
                return None
            made = [node for node in walk_scope(*in_worker) if isinstance(node, ast.Call)]
            names = {*facts.first, *plan.uses} - plan.carried.keys()
            return (
                hazards.in_code(facts.callees, map(callee, made), may_append=bool(self.options.job.keep))
                or hazards.in_methods(made, facts, plan.bound)
                or hazards.in_data(facts, names)
                or (hazards.in_globals(facts.callees) if program.leaves_traces else None)
            )

    def _original(self, name: str) -> str:
        return next((old for old, new in self._variables.names.items() if new == name), name)

    def run(self) -> Generator[list[Any], None, None]:
        """Yields a comprehension's values as they come. Afterwards `left` has the items that did not count."""
        consumer, variables = self._consumer, self._variables
        job, over = Job(consumer, self.options.job), False

        def step() -> bool:
            run = job.open()
            self._has_begun = True
            if piece := job.next_piece():
                consumer.take(job.current_run(), piece)
                self.applied, self.item_seconds = job.ledger.position, run.item_seconds
            if piece and not (job.current_run().is_over() and job.current_run().error is None):
                return False
            job.end(Event.FINISH)
            return True

        try:
            while not over:
                with variables.lent():
                    try:
                        over = job.drive(step)
                    except (UnsafeLoop, CannotSend) as error:
                        if not (self.tentative and consumer.loop.is_intact):
                            raise
                        if not self.may_repeat_items and self._has_begun:
                            warn(
                                ParallelWarning(_REPEATED.format(headline(error))),
                                (self.filename, self.sites[0].loop.lineno),
                            )
                        self.trouble, over = str(error).partition("\n")[0].rstrip("."), True
                    except Exception as error:
                        self._renumber(error)
                        raise
                    if over:
                        self._finish()
                if values := consumer.take_values():
                    yield values
        except GeneratorExit as leaving:
            with variables.lent():
                job.give_up(leaving)
            raise
        finally:
            variables.give_back()

    def _renumber(self, error: Exception) -> None:
        """Its note counts the items that the kernel ran before the job too."""
        notes = getattr(error, "__notes__", [])
        if notes and (match := ITEM_NOTE.match(notes[-1])):
            notes[-1] = f"Raised by item {int(match[1]) + self.before}{notes[-1][match.end() :]}"

    def _finish(self) -> None:
        loop = self._consumer.loop
        self.trouble = self.trouble or loop.trouble
        self.left = left = iter(()) if loop.ending is Ending.BREAK else loop.left
        for item in left if loop.tape.owed else ():  # what was read ahead must be used up first
            if loop.run_plainly(item):
                self.left = iter(())
                return
            if not loop.tape.owed:
                return


def _why_ordered(plan: Plan) -> str:
    step = max(plan.steps, key=lambda each: each.cost)
    return f"line {step.lineno} must run in order ({step.blocker})"
