"""The classes for an ordered statement of a loop's body, and for the reason why it is ordered."""

import ast
from collections.abc import Collection
from typing import NamedTuple

from parallel_magics.loops.analysis.draws import may_draw
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import CURRENT_AXES
from parallel_magics.loops.planning.comprehensions import RESULT


class Reason(NamedTuple):
    """Why a statement is ordered, and the variable that makes it so."""

    variable: str
    why: str
    root: str = ""  # the variable in the kernel from which the value of `variable` comes

    def __str__(self) -> str:
        if self.variable == RESULT:
            return "the result is built in order"
        if self.variable == CURRENT_AXES:
            return self.why
        name = "the item" if self.variable.startswith("_pm_") else f"`{self.variable}`"
        source = f", from `{self.root}`" if self.root.isidentifier() and self.root[:4] != "_pm_" else ""
        return f"{name}: {self.why}{source if self.root != self.variable else ''}" if self.variable else self.why


class Step(ast.stmt):
    """An ordered statement. In the worker's code, this node marks the point where the worker records the step."""

    _fields = ()
    original: ast.stmt  # the statement before its subexpressions were moved to the worker
    kernel: ast.stmt  # what the kernel runs, with names in place of the subexpressions
    subexpressions: list[ast.expr]  # the parts that the worker evaluates
    preceded: Collection[int] = ()  # the numbers of those before which the statement may have an effect, or raise
    exports: list[str]  # the iteration's variables that the kernel needs
    assigned: set[str]  # those of the exports that are sure to have a value in the worker
    binds: set[str]  # the variables that the step may assign, in the kernel
    reason: Reason
    blocker: Reason  # what keeps a possibly slow call of it in the kernel, or else `reason`
    cost = 0  # how many of its parts could be slow
    prelude: list[ast.stmt] | None = None  # the start of a `try`, run by the worker; the kernel re-raises its error
    hashed: list[ast.expr] | None = None  # set if the step cannot fail once the worker has hashed these
    leaves = False  # it may skip the statements after it
    is_quiet = False  # it prints nothing, and makes only known calls
    settled = False  # no later code of the worker can change an object

    def workers_part(self) -> list[ast.AST]:
        """Return the code that the worker runs before it records the step."""
        return [*(self.prelude or ()), *self.subexpressions]


def draws_in_calls(steps: list[Step], facts: Facts) -> bool:
    """Return whether the kernel is likely to draw random numbers while it runs these steps.

    If so, a prologue must not draw ahead for later items, since the numbers would come in another order.
    """
    slow = [step.kernel for step in steps if step.cost]
    return bool(slow) and may_draw(slow, facts)
