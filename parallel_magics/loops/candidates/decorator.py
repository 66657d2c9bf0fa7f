"""The `pm.parallel` decorator."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, overload

from parallel_magics.errors import ParallelWarning, warn
from parallel_magics.loops.candidates.search import Search
from parallel_magics.loops.planning.forms import Shape
from parallel_magics.options import LoopOptions
from parallel_magics.transfer.origin import code_of
from parallel_magics.worker import resident

F = TypeVar("F", bound=Callable[..., Any])


@overload
def parallel(fn: F, /, **options: Any) -> F: ...
@overload
def parallel(fn: None = None, /, **options: Any) -> Callable[[F], F]: ...
def parallel(fn: Any = None, /, **options: Any) -> Any:
    """Make a function's loops run in workers whenever it is called, as those of a `%%parallel` cell do.

    The options are those of `pm.map`, with `ordered` and `allow_break`. A `return` in a loop counts as `break`::

        @pm.parallel(workers=4)
        def survey(paths):
            sizes = {}
            for path in paths:
                sizes[path] = measure(path)
            return sizes
    """
    parsed = LoopOptions.parse(options)
    if fn is None:
        return functools.partial(parallel, **options)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(parallel(fn.__func__, **options))
    if not isinstance(fn, FunctionType):
        raise TypeError(f"pm.parallel takes a function, not a {type(fn).__name__}. Put it directly above the `def`.")
    if parsed.job.serial or resident.identity is not None:
        return fn
    search = Search(parsed, follows_calls=False)
    if not (hooked := search.candidates_in(code_of(fn))):
        why = "has no loop that can run in workers, or its source cannot be read"
        warn(
            ParallelWarning(f"`{fn.__qualname__}` {why}. Put @pm.parallel directly above the `def` that has the loop.")
        )
        return fn
    code, candidates = hooked
    for candidate in candidates:
        is_for = candidate.form.shape is Shape.LOOP and hasattr(candidate.form.node, "target")
        candidate.is_explicit = candidate.form.outermost and (is_for or candidate.form.is_whole_value)
    made = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    made.__kwdefaults__ = fn.__kwdefaults__
    functools.update_wrapper(made, fn)
    del made.__wrapped__  # type: ignore[attr-defined]
    return made
