"""Runs the workers' side of a loop in threads or asyncio tasks, and runs a cell's code that uses `await`."""

import ast
import functools
import traceback
from collections import Counter
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from parallel_magics.backends.threads.calls import Attempt, ThreadWork
from parallel_magics.callbacks import do_nothing
from parallel_magics.loops.analysis.early import PLAIN_CONTAINERS
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import calls_in, walk
from parallel_magics.loops.planning import awaits
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.loops.worker.task import HELPERS
from parallel_magics.transfer.names import names_in, nested_code

_IDLE_SECONDS = 0.001
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


def _same(value: Any) -> Any:
    """Return a path unchanged. The generated code calls this where a worker process would report a file's write."""
    return value


def iterations(program: Program, namespace: Variables, first: dict[str, Any], has_prologue: bool) -> ThreadWork:
    """Return the work for a `ThreadRun`. Each iteration gets its own globals, which fall back on the notebook's.

    `first` holds the loop's variables for the first item, and `has_prologue` says whether the loop has a prologue.
    """
    code, is_coroutine, steps = program.worker, awaits.is_coroutine(program.worker), len(program.plan.steps)
    scope_type = type("Scope", (dict,), {"__missing__": staticmethod(namespace.__getitem__), "__slots__": ()})
    names = (names_in(code).read | {"__name__", "__builtins__"}) - program.rebound_by_helpers - program.plan.bound
    start = {name: namespace[name] for name in names if name in namespace}
    makes_functions = any(each.co_name not in _COMPREHENSIONS for each in nested_code(code) if each is not code)

    side = program.plan.workers_side()
    mentions = Counter(node.id for node in walk(*program.plan.loop.body) if isinstance(node, ast.Name))
    arguments = (each for call in calls_in(*side) for each in call.args if isinstance(each, ast.Name))
    passed = [each.id for each in arguments if mentions[each.id] == 1 and each.id not in program.plan.bound]

    def iterate(call: Attempt) -> Any:
        """Run the workers' code for one item in this thread, and record its steps in `call.values`."""
        scope, values = scope_type(start), call.values
        record = [0], values, values.extend, None, do_nothing
        made = FunctionType(code, scope)(
            (call.argument,), call.index, *record, *HELPERS, scope.get, do_nothing, _same, enumerate, len
        )
        if not makes_functions:
            return made
        return cleared_after(made, scope) if is_coroutine else scope.clear() or made

    async def cleared_after(coroutine: Any, scope: dict[str, Any]) -> Any:
        """Await an iteration and clear its globals, so that a function which outlives it sees the notebook's."""
        made = await coroutine
        scope.clear()
        return made

    def is_idle(call: Attempt) -> bool:
        """Return whether the iteration reached no ordered statement, and ended too soon to have waited for anything.

        Such an iteration has skipped its item and made no request, so it does not count against the `rate` limit.
        """
        return bool(steps) and call.values[0] not in range(1, steps + 1) and call.ended - call.started < _IDLE_SECONDS

    return ThreadWork(
        function=iterate,
        awaits=is_coroutine,
        records=True,
        identity=program.identity,
        varies=has_prologue,
        helpers=Facts(namespace.namespace, first, own=namespace.own()).called_by(side, skipped=program.plan.carried),
        arguments=tuple(namespace[name] for name in passed if type(namespace.get(name)) in PLAIN_CONTAINERS),
        is_idle=is_idle,
    )


def variables_at(error: BaseException, program: Program) -> dict[str, Any]:
    """Return the variables of the iteration that raised this error, to leave them in the notebook as Python would."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((frame.f_globals for frame in frames if frame.f_code is program.worker), {})


def _completed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that returns a coroutine, and run that to its end on the kernel's event loop."""
    from parallel_magics.backends.threads import event_loop

    return event_loop.complete(function(*arguments))


def completing(function: FunctionType) -> Callable[..., Any]:
    """Wrap the function so that it returns when its code has ended, even if that awaits."""
    return functools.partial(_completed, function) if awaits.is_coroutine(function.__code__) else function


def evaluate(code: CodeType, namespace: dict[str, Any]) -> Any:
    """Evaluate the code, and run it to completion on the event loop if it uses `await`."""
    return _completed(eval, code, namespace) if awaits.is_coroutine(code) else eval(code, namespace)
