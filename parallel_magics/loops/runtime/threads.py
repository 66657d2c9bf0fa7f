"""Runs the worker's side of an iteration in a thread or a task of the kernel, and code that awaits in the cell's."""

import functools
import sys
import traceback
from collections.abc import Callable, Container, Mapping
from types import CodeType, FunctionType
from typing import Any

from parallel_magics.backends.threads.calls import Call, Work
from parallel_magics.loops.planning import awaits
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.worker.task import HELPERS
from parallel_magics.transfer.generators import GLOBAL_SOURCES, is_seeded
from parallel_magics.transfer.names import names_in, nested_code
from parallel_magics.worker.environment import rng

_IDLE_SECONDS = 0.001
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


def _same(value: Any) -> Any:
    return value


def iterations(program: Program, namespace: Mapping[str, Any], has_stage: bool, paths: Container[str]) -> Work:
    """Each has globals of its own, behind which stand the notebook's."""
    code, is_coroutine, steps = program.worker, awaits.is_coroutine(program.worker), len(program.plan.steps)
    scope_type = type("Scope", (dict,), {"__missing__": staticmethod(namespace.__getitem__), "__slots__": ()})
    names = (names_in(code).read | {"__name__", "__builtins__"}) - program.rebound_by_helpers - program.plan.bound
    start = {name: namespace[name] for name in names if name in namespace}
    makes_functions = any(each.co_name not in _COMPREHENSIONS for each in nested_code(code) if each is not code)

    def iterate(call: Call) -> Any:
        scope, values = scope_type(start), call.values
        record = [0], values, values.extend, None, bool
        made = FunctionType(code, scope)(
            (call.argument,), call.index, *record, *HELPERS, scope.get, bool, _same, enumerate, len
        )
        if not makes_functions:
            return made
        return cleared_after(made, scope) if is_coroutine else scope.clear() or made

    async def cleared_after(coroutine: Any, scope: dict[str, Any]) -> Any:
        """A function that outlives its iteration sees the notebook's variables, as in Python."""
        made = await coroutine
        scope.clear()
        return made

    def is_idle(call: Call) -> bool:
        """It has come to none of the ordered statements, and so soon that it cannot have waited."""
        return bool(steps) and call.values[0] not in range(1, steps + 1) and call.ended - call.started < _IDLE_SECONDS

    return Work(
        function=iterate,
        awaits=is_coroutine,
        records=True,
        identity=program.identity,
        varies=has_stage,
        may_write=program.leaves_traces,
        ordered_paths=paths,
        is_idle=is_idle,
    )


def variables_at(error: BaseException, program: Program) -> dict[str, Any]:
    """Those of the iteration that has raised it."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((frame.f_globals for frame in frames if frame.f_code is program.worker), {})


class SharedDraws:
    """Sees whether a seeded generator has moved that all threads share."""

    def __init__(self, program: Program, namespace: Mapping[str, Any]) -> None:
        plan = program.plan
        ahead = set(map(id, plan.ahead.draws.values())) if plan.ahead else set()
        named = rng.named_generators(namespace.get(name) for name in plan.uses - plan.carried.keys())
        found = [*map(rng.global_generator, GLOBAL_SOURCES.keys() & sys.modules.keys()), *named]
        self._states = [(each, repr(each.state())) for each in found if id(each.source) not in ahead]
        self._seeds_itself = program.seeds_itself

    @property
    def have_moved(self) -> bool:
        moved = (each for each, state in self._states if repr(each.state()) != state)
        return any(self._seeds_itself or is_seeded(each.source) for each in moved)


def _completed(function: Callable[..., Any], *arguments: Any) -> Any:
    from parallel_magics.backends.threads import event_loop

    return event_loop.complete(function(*arguments))


def completing(function: FunctionType) -> Callable[..., Any]:
    """Wrap the function so that it returns when its code has ended, even if that awaits."""
    return functools.partial(_completed, function) if awaits.is_coroutine(function.__code__) else function


def evaluate(code: CodeType, namespace: dict[str, Any]) -> Any:
    return _completed(eval, code, namespace) if awaits.is_coroutine(code) else eval(code, namespace)
