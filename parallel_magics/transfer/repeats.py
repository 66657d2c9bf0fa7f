"""Spares a plain function from being packed again for each of many small jobs.

Plain means that nothing it reaches can change in place: only atoms, libraries and other plain functions. So if all
of those are the same objects as last time, the parcel would be the same too.
"""

import operator
import sys
from types import FunctionType, ModuleType
from typing import Any

from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.names import EVALUATORS, names_in
from parallel_magics.transfer.shared import SharedData

_MOST_PARTS = 200
_ABSENT = object()
_OPAQUE = EVALUATORS | {"__subclasses__"}

_last: tuple[list[object], int, SharedData] | None = None


def _parts(function: Any, namespace: dict[str, Any]) -> list[object] | None:
    """All that goes into the function's parcel; None if it is not plain."""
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
    """Like `shared.add(roots)`, for new shared data with no local or carried names."""
    global _last
    parts = _parts(next(iter(roots.values())), shared.namespace) if len(roots) == 1 else None
    if (
        parts
        and _last
        and _last[1] == len(sys.modules)
        and len(parts) == len(_last[0])
        and all(map(operator.is_, parts, _last[0]))
    ):
        shared.take_over(_last[2])
        return
    shared.add(roots)
    _last = None
    if (
        parts
        and not (shared.segment.size or shared.own_modules)
        and all(type(obj) is FunctionType for obj in shared.objects)
    ):
        _last = parts, len(sys.modules), SharedData(shared.namespace)
        _last[2].take_over(shared)
