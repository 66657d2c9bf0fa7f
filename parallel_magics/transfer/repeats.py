"""Caches the last packed function, so that it is not packed again for each of many small jobs.

Only a plain function is cached: one that reaches nothing but `ATOMS`, modules and other plain functions. If all of
those are the same objects as last time, the pickle would be the same too.
"""

import operator
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.names import EVALUATORS, names_in
from parallel_magics.transfer.shared import SharedData

_MOST_PARTS = 200
_ABSENT = object()
_OPAQUE = EVALUATORS | {"__subclasses__"}


class _Repeat(NamedTuple):
    """The last plain function that was packed."""

    parts: list[object]
    modules: int  # the length of `sys.modules` when it was packed
    shared: SharedData

    def serves(self, parts: list[object]) -> bool:
        """Return whether the cached pickle is still valid for a function that depends on these objects."""
        alike = self.modules == len(sys.modules) and len(parts) == len(self.parts)
        return alike and all(map(operator.is_, parts, self.parts))


_last: _Repeat | None = None  # any thread may replace it, so read it once, and store only a complete one


def _parts(function: Any, namespace: dict[str, Any]) -> list[object] | None:
    """Return every object that the function's pickle depends on, or None if the function is not plain."""
    parts: list[object] = [namespace]
    functions = [function]
    for each in functions:
        if type(each) is not FunctionType or each.__globals__ is not namespace or len(parts) > _MOST_PARTS:
            return None
        names = names_in(each.__code__)
        if each.__closure__ or each.__defaults__ or each.__kwdefaults__ or vars(each) or cpython.annotations(each):
            return None
        if not _OPAQUE.isdisjoint(names.mentioned):
            return None
        parts += each, each.__code__, each.__name__, each.__qualname__, each.__module__, each.__doc__
        for name in names.read:
            parts.append(value := namespace.get(name, _ABSENT))
            if type(value) is FunctionType:
                functions += [value] * (value not in functions)
            elif not (value is _ABSENT or type(value) in ATOMS or (type(value) is ModuleType and value.__spec__)):
                return None
    return parts


def share_function(shared: SharedData, roots: dict[str, object]) -> None:
    """Do `shared.add(roots)`, from the cache if possible. `shared` must be new, with no local or carried names."""
    global _last
    function, last = next(iter(roots.values())), _last
    parts = _parts(function, shared.namespace) if len(roots) == 1 else None
    if parts and last and last.serves(parts):
        shared.take_over(last.shared)
        return
    shared.add(roots)
    _last = None
    if parts and not (shared.segment.size or shared.own_modules) and set(map(type, shared.objects)) <= {FunctionType}:
        repeat = _Repeat(parts=parts, modules=len(sys.modules), shared=SharedData(shared.namespace))
        repeat.shared.take_over(shared)
        if repeat.serves(_parts(function, shared.namespace) or []):  # another thread may have rebound a global
            _last = repeat
