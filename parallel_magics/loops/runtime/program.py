"""Compiles a loop's plan into code for the workers and for the kernel."""

import ast
import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from types import CodeType

from parallel_magics.backends.checks.comparison import can_be_compared, may_draw_unseen, may_vary
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.carried import changed_by
from parallel_magics.loops.analysis.draws import may_draw
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.traces import leaves_traces, uses_files
from parallel_magics.loops.analysis.usage import usage
from parallel_magics.loops.planning import comprehensions, programs
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.steps import draws_in_calls
from parallel_magics.loops.planning.subexpressions import text_of
from parallel_magics.loops.runtime.kept.layout import LoopLayout
from parallel_magics.loops.worker.task import LoopTask
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of


class Program:
    """A loop's plan, its compiled code for the workers and for the kernel, and what that code may do when it runs.

    Only `plan` refers to any of the notebook's objects, so the rest can be cached without keeping them alive.
    """

    def __init__(self, plan: Plan, facts: Facts, filename: str, own: Collection[str], is_kept: bool) -> None:
        """Compile the plan. `own` names the variables that belong to the loop, and not to the notebook."""
        self.plan, self._filename, self._own = plan, filename, sorted(own)
        self.layout = LoopLayout(plan) if is_kept else None
        self.read_after_steps = usage(*plan.around_first_step()[1]).reads
        self.files_held_open: list[str] = []  # the path patterns that `stale.files_held_open` has found
        self.is_repeat = False  # an earlier job has run this program
        self.may_draw, self.kernel_may_draw = may_draw(plan.workers_side(), facts), draws_in_calls(plan.steps, facts)
        helpers = facts.called_by([step.kernel for step in plan.steps if step.cost])
        self.kernel_uses_files = any(uses_files(names_in(code_of(each))) for each in helpers.functions)
        self.kernel_uses_files &= plan.cost > 0
        written = (names_in(code_of(function)).written for function in facts.callees.functions)
        self.rebound_by_helpers = frozenset[str]().union(*written)
        self.leaves_traces = leaves_traces(facts.callees)
        self.writes_elsewhere = self.leaves_traces and calls.Effect.WRITES_ELSEWHERE in calls.of_code(facts.callees)
        reads_loop_variables = any(names_in(code_of(each)).read & plan.bound for each in facts.callees.functions)
        self.can_be_compared = can_be_compared(facts.callees) and not (self.leaves_traces or reads_loop_variables)
        self.may_vary, self.may_draw_unseen = may_vary(facts.callees), may_draw_unseen(facts.callees)
        self.worker = programs.worker_code(plan, filename)
        needs_preparing = not plan.whole_item or plan.slots.paths
        self.preparing = programs.preparing_code(plan, filename, self._own) if needs_preparing else None
        # A resume compares `identity` to tell whether the workers' code is still the same.
        self.identity = [programs.without_line_numbers(each) for each in (self.worker, self.preparing) if each]
        self.task = _make_task(plan, own)
        self._kernel: list[CodeType] = []  # a list, so that the copies from `for_objects_of` share the cached code

    def kernel(self, hooks: Callable[[list[ast.stmt]], list[ast.stmt]]) -> CodeType:
        """Return the code of the kernel's side, compiling it on first use."""
        if not self._kernel:
            self._kernel.append(programs.kernel_code(self.plan, self._filename, hooks, self._own))
        return self._kernel[0]

    def kernel_for_failure(self) -> CodeType:
        """Compile the kernel's side for an iteration that has failed in a worker, whose last step may lack values."""
        plan = replace(self.plan, steps=list(map(programs.with_unwrapping, self.plan.steps)))
        return programs.kernel_code(plan, self._filename, own=self._own)

    def for_objects_of(self, facts: Facts) -> "Program":
        """Return a copy for another entry into the loop, whose plan refers to the objects in `facts`."""
        again = copy.copy(self)
        changed = {name: changed_by(facts.resolve(name, p) for p in each) for name, each in self.plan.paths.items()}
        again.plan, again.is_repeat = replace(self.plan, changed=changed), True
        return again


def _make_task(plan: Plan, own: Collection[str]) -> LoopTask:
    """Return the task that workers run for this plan, with a label for each value that a step records."""
    labels = {len(plan.steps) + 1: tuple(plan.handed_over)}
    for number, step in enumerate(plan.steps, 1):
        error = ["the exception"] * (step.prelude is not None)
        labels[number] = (
            *(text_of(subexpression, plan.texts()) for subexpression in step.subexpressions),
            *error,
            *programs.exports(step, plan),
        )
    settled = {number for number, step in enumerate(plan.steps, 1) if step.settled} | {len(plan.steps) + 1}
    return LoopTask(
        local=frozenset(plan.bound - plan.private),
        temporaries=tuple(plan.temporaries),
        handed_over=tuple(plan.handed_over),
        history=2,
        careful=plan.careful,
        settled=frozenset(settled),
        labels=labels,
        own=frozenset(own),
        late_bound=comprehensions.shared_variables(plan.loop),
    )
