"""Caches the program of an inner loop that is entered many times, as in each time step of a simulation.

Planning it again for each entry would take longer than running it.
"""

import ast
from collections.abc import Sized
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.facts import Facts, is_bulk
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.loops.analysis.usage import callee, usage
from parallel_magics.loops.planning import comprehensions
from parallel_magics.loops.runtime.program import Program
from parallel_magics.transfer.generators import is_generator
from parallel_magics.transfer.origin import code_of

_PLAIN = frozenset({int, float, str, bool, list, tuple, dict, set})
_TRAITS = ("ndim", "dtype", "device", "requires_grad")


class Memo:
    """A cached program, reused while the variables are alike in every way that the planner looked at.

    The guards catch any difference inside the variables.
    """

    def __init__(self) -> None:
        self._program: Program | None = None
        self._names: list[str] = []  # the variables that the plan depends on
        self._measured: set[str] = set()  # the variables whose lengths or values the plan may depend on
        self._has_files = False  # the body opens or writes files, so the plan may depend on their paths
        self._signature: object = None  # the result of `_describe` when the program was cached

    def keep(self, program: Program, facts: Facts, loop: ast.For) -> None:
        """Cache the program, unless its plan depends on more than `_describe` can compare."""
        plan, nodes = program.plan, list(ast.walk(ast.Module(loop.body, [])))
        made = [node for node in nodes if isinstance(node, ast.Call)]
        self._has_files = any(calls.of_name(callee(call)) & (Effect.OPENS | Effect.WRITES_PATH) for call in made)
        if plan.prologue or plan.stand_ins or plan.scratch or plan.dataframes or plan.slots.reads or plan.private:
            self._program = None
            return
        self._measured = usage(*(call for call in made if callee(call) == "len")).reads & usage(loop.iter).reads
        inner = (
            node.iter for node in nodes if isinstance(node, ast.For) and not comprehensions.are_elements(node.iter)
        )
        self._measured |= usage(*inner).reads
        self._names = sorted((plan.uses | usage(*loop.body).reads) - (plan.bound - plan.carried.keys()))
        self._program, self._signature = program.for_objects_of(Facts({})), self._describe(facts)

    def forget(self) -> None:
        """Drop the cached program, so that the loop is planned again."""
        self._program = None

    def recall(self, facts: Facts, reach: Reach) -> Program | None:
        """Return the cached program, adapted to the current objects, or None if it no longer fits."""
        if not self._program or self._describe(facts) != self._signature:
            return None
        program, read = self._program.for_objects_of(facts), list(reach.objects.values())
        is_read = reach.variables & program.plan.rebound or any(c.match(read) for c in program.plan.changed.values())
        return None if is_read else program

    def _describe(self, facts: Facts) -> object:
        """Summarize what the plan depends on: the variables' kinds, which are aliases, file paths, and sizes."""
        values = [facts.value(name) for name in self._names]
        holders = {id(value): name for name, value in zip(self._names, values, strict=True) if isinstance(value, Sized)}
        aliases = [holders.get(id(value)) for value in values]
        paths = [value for value in values if isinstance(value, str | PurePath)] if self._has_files else []
        sizes = [_size(facts.value(name)) for name in self._measured]
        return [*map(_kind, (*facts.first.values(), *values))], aliases, paths, sizes


def _kind(value: Any) -> object:
    """Return what must stay equal about a value for a plan to be reused, such as its type and dtype."""
    if type(value) in _PLAIN:
        return type(value)
    if isinstance(value, FunctionType):
        return code_of(value)
    if isinstance(value, type | ModuleType) or is_generator(value):
        return id(value)
    return type(value), is_bulk(value) and [getattr(value, trait, None) for trait in _TRAITS]


def _size(value: Any) -> object:
    """Return an integer itself, a container's length or an array's shape, and None for anything else."""
    if type(value) is int:
        return value
    if type(value) in (list, tuple, dict, set, range, str):
        return len(value)
    return value.shape if is_bulk(value) else None
