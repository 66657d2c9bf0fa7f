"""Guards a container that is filled from a generator, where a later item may see an earlier item's value in it."""

import ast
from types import FrameType

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.carried import Uses, changed_by
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.loops.analysis.usage import usage
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.runtime.program import Program
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of


class Filled:
    """The container that a generator's values go into, such as the set `seen` in `seen.update(...)`."""

    def __init__(self, receiver: ast.expr, frame: FrameType) -> None:
        self._text, scopes = ast.unparse(receiver), (frame.f_globals, cpython.locals_of(frame))
        values = {name: scope[name] for scope in scopes for name in usage(receiver).reads if name in scope}
        found = Effects([], Facts(values), (), ()).values_of(receiver)
        self._is_known = any(each is not UNKNOWN for each in found)
        self._objects = changed_by([found])

    def guard(self, program: Program, facts: Facts, reach: Reach) -> None:
        """Have the job check that the container is never sent to workers, whose copies would lack the latest values.

        Raise `UnsafeLoop` if the loop reads the container, or may do so.
        """
        if not self._is_known:
            raise UnsafeLoop(
                f"It fills `{self._text}`, whose value is not known before the loop runs. "
                "Assign that to a variable above the loop."
            )
        in_iterable = self._objects.match(reach.objects.values())
        if in_iterable or (not program.is_repeat and self._is_used_by(program.plan, facts)):
            raise UnsafeLoop(f"It reads `{self._text}` while it fills it.")
        program.plan.changed[self._text] = self._objects

    def _is_used_by(self, plan: Plan, facts: Facts) -> bool:
        """Return whether the body can reach the container, through any variable, attribute or helper function."""
        names = Uses(plan.loop.body, facts, plan.bound).surveyed(usage(*plan.loop.body).reads)
        of_helpers = [f.__globals__.get(name) for f in facts.callees.functions for name in names_in(code_of(f)).read]
        of_names = ([facts.value(name), *facts.survey(name).objects] for name in names)
        return any(map(self._objects.match, (of_helpers, *of_names)))
