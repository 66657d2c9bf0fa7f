"""Describes a loop's plan as text, so that a saved iteration is used only by the plan that recorded it.

The text is part of the store's format. If it changes for some loop, that loop no longer finds what users have saved.
"""

import ast
import copy
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.jobs.store import syntax
from parallel_magics.jobs.store.digests import digest
from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, callee, usage
from parallel_magics.loops.planning import programs
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.steps import Step

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_QUICK = frozenset({"abs", "bool", "float", "int", "len", "max", "min", "round", "str", "_pm_drain", "_pm_unwrap"})
_SLOW = (ast.Await, ast.MatMult, ast.Lambda, *COMPREHENSIONS)


def _is_quick(part: ast.expr) -> bool:
    """Return whether an expression is surely cheap, so that it does not count as part of the workers' work."""
    made = (node for node in ast.walk(part) if isinstance(node, ast.Call))
    is_known = all(isinstance(call.func, ast.Name) and call.func.id in _QUICK for call in made)
    return is_known and not any(isinstance(node, _SLOW) for node in ast.walk(part))


def _undrained(part: ast.expr) -> ast.expr:
    """Return the user's expression without the `_pm_drain` call that the planner may have put around it."""
    return part.args[0] if isinstance(part, ast.Call) and callee(part) == "_pm_drain" else part


def _short_digest(part: ast.expr) -> str:
    """Return a short name for a slow expression, by which a saved value is matched to the code that computed it."""
    return digest(syntax.dump(part).encode()).hex()[:8]


def _body_text(plan: Plan) -> str:
    """Return the loop's target and body as text, with a number in place of each variable that outlives an iteration.

    Names would not be stable, since a function's local is renamed if the notebook has a variable of the same name.
    """
    body, numbers = copied(plan.loop.body), dict[str, int]()
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id in plan.carried:
            node.id = str(numbers.setdefault(node.id, len(numbers)))
    return syntax.dump([plan.loop.target, body])


@dataclass
class StepLayout:
    """Where a worker records an ordered statement, and which values it records for it.

    Each label is a variable's name, a slow expression's number and digest, or a quick expression.
    """

    position: tuple[Any, ...]  # the path to a gap between two of the worker's statements
    labels: list[str | ast.expr] = field(default_factory=list)


class LoopLayout:
    """The code that workers run for a loop, and the values that they record for its ordered statements."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._by_step = plan, dict[Step, StepLayout]()
        self._only_kernel_assigns = plan.bound - usage(*plan.workers_side()).binds - set(plan.sent_targets)
        self.work = self._without_steps(plan.body, ())  # the worker's statements and the slow expressions
        self.steps = [self._by_step[step] for step in plan.steps]
        self.work_text = syntax.dump([plan.loop.target if plan.whole_item else plan.sent_targets, self.work])
        self.body_text = _body_text(plan)

    def _reassigned(self, step: Step) -> list[ast.stmt]:
        """Return a marker for the worker's variables that the step assigns, to make them part of the version.

        After the ordered `if total > 9: x = 0`, a worker no longer has the value of its own `x`. So that statement
        changes what workers record, and their side of the loop must not look the same as without it.
        """
        names = sorted(step.binds - self._only_kernel_assigns - self._plan.carried.keys())
        return [ast.Assign([ast.Name(name, ast.Store()) for name in names], ast.Yield())] if names else []

    def _without_steps(self, block: list[Any], path: tuple[Any, ...]) -> list[Any]:
        """Return a copy of a block with only the workers' slow part of each step, and record each step's layout."""
        made, count, slow = list[Any](), 0, 0
        for node in block:
            if isinstance(node, Step):
                recorded = self._by_step[node] = StepLayout((*path, count))
                made += node.prelude or ()
                for part in node.subexpressions:
                    if node.prelude is None and _is_quick(part):
                        recorded.labels.append(part)
                    else:
                        # `yield` marks the expression safely, since no loop's body can contain one.
                        made.append(ast.Expr(ast.Yield(_undrained(part))))
                        recorded.labels.append(f"#{(slow := slow + 1)} {_short_digest(_undrained(part))}")
                recorded.labels += [f"#{(slow := slow + 1)} error"] if node.prelude is not None else []
                recorded.labels += programs.exports(node, self._plan)
                if reassigned := self._reassigned(node):
                    made, count, slow = made + reassigned, count + 1, 0
            else:
                made.append(twin := copy.copy(node))
                for name in _BLOCKS:
                    if isinstance(inner := getattr(node, name, None), list):
                        setattr(twin, name, self._without_steps(inner, (*path, count, name)))
                count, slow = count + 1, 0
        return made
