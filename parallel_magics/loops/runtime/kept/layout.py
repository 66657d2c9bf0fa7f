"""Tells a plan's work from its ordered statements, so that those can change and kept iterations still serve."""

import ast
import copy
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.jobs.store import syntax
from parallel_magics.jobs.store.digests import digest
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, bound_by, callee, jumps, usage
from parallel_magics.loops.planning import programs
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.steps import Step

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_QUICK = frozenset({"abs", "bool", "float", "int", "len", "max", "min", "round", "str", "_pm_drain", "_pm_unwrap"})
_SLOW = (ast.Await, ast.MatMult, ast.Lambda, *COMPREHENSIONS)
Place = tuple[Any, ...]  # the path to a gap between two of the worker's statements


def _is_quick(part: ast.expr) -> bool:
    made = (node for node in ast.walk(part) if isinstance(node, ast.Call))
    is_known = all(isinstance(call.func, ast.Name) and call.func.id in _QUICK for call in made)
    return is_known and not any(isinstance(node, _SLOW) for node in ast.walk(part))


def _undrained(part: ast.expr) -> ast.expr:
    return part.args[0] if isinstance(part, ast.Call) and callee(part) == "_pm_drain" else part


def _mark(part: ast.expr) -> str:
    return digest(syntax.dump(part).encode()).hex()[:8]


@dataclass
class Recorded:
    """Where a step is recorded, and what of."""

    place: Place
    labels: list[str | ast.expr] = field(
        default_factory=list
    )  # a variable, slow work ("#2" and a digest), or a quick expression


class Layout:
    """A plan's work is the worker's statements and the slow subexpressions. All else the kernel could do again."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._by_step = plan, dict[Step, Recorded]()
        # No worker assigns these.
        self.of_kernel = plan.bound - usage(*plan.workers_side()).binds - set(plan.sent_targets)
        self.work = self._without_steps(plan.body, ())
        self.steps = [self._by_step[step] for step in plan.steps]
        self._statements = [
            part for each in plan.body for part in (self._taken(each) if isinstance(each, Step) else [each])
        ]
        self.may_skip = any(jumps(self.work))
        targets = plan.loop.target if plan.whole_item else plan.sent_targets
        self.text = syntax.dump([targets, self.work])

    def _taken(self, step: Step) -> list[ast.stmt]:
        """A worker gives up a variable of its own that the step assigns. That is work, since its record shows it."""
        names = sorted(step.binds - self.of_kernel - self._plan.carried.keys())
        return [ast.Assign([ast.Name(name, ast.Store()) for name in names], ast.Yield())] if names else []

    def _without_steps(self, block: list[Any], path: Place) -> list[Any]:
        made, count, slow = list[Any](), 0, 0
        for node in block:
            if isinstance(node, Step):
                recorded = self._by_step[node] = Recorded((*path, count))
                made += node.prelude or ()
                for part in node.subexpressions:
                    if node.prelude is None and _is_quick(part):
                        recorded.labels.append(part)
                    else:
                        made.append(ast.Expr(ast.Yield(_undrained(part))))  # which no body can hold
                        recorded.labels.append(f"#{(slow := slow + 1)} {_mark(_undrained(part))}")
                recorded.labels += [f"#{(slow := slow + 1)} error"] if node.prelude is not None else []
                recorded.labels += programs.exports(node, self._plan)
                if taken := self._taken(node):
                    made, count, slow = made + taken, count + 1, 0
            else:
                made.append(twin := copy.copy(node))
                for name in _BLOCKS:
                    if isinstance(inner := getattr(node, name, None), list):
                        setattr(twin, name, self._without_steps(inner, (*path, count, name)))
                count, slow = count + 1, 0
        return made

    def bound_from(self, place: Place) -> set[str]:
        """The variables that the worker may assign after it has been at that place."""
        steps = [step for step, recorded in self._by_step.items() if recorded.place[0] >= place[0]]
        later = self._statements[place[0] :]
        preludes = usage(*(statement for step in steps for statement in step.prelude or ())).binds
        return preludes.union(bound_by(node for each in later for node in ast.walk(each)))
