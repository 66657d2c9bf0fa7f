"""Finds the objects that the user's functions visibly change, whichever variables hold those objects."""

import inspect
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.transfer.adapters.instances import peek_attributes
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.names import Names, names_in
from parallel_magics.transfer.origin import closure_of, code_of, is_users
from parallel_magics.transfer.tracking.changes import Watch


def changed_objects(code: Callees) -> Iterator[Any]:
    """Yield the objects that the code visibly changes, and the cells that it assigns with `nonlocal`."""
    for function in called_on_existing(code):
        used, cells = names_in(code_of(function)), _cells(function)
        yield from (cell for name, cell in cells.items() if name in used.written_cells)
        values = {name: [value] for name, value in _outer_values(function).items()}
        if own := _self_of(function):
            values[own] = [it for it in code.objects if is_users(type(it)) and hasattr(type(it), function.__name__)]
            yield from values[own] if used.stored_attributes else ()
        yield from _changed_among(values, used)
        if used.stored_attributes:
            yield from (
                it for it in code.objects if is_data(it) and used.stored_attributes & peek_attributes(it).keys()
            )
    for each in code.objects:  # such as `log` after `log = rows.append`
        if type(each) is BuiltinMethodType and Effect.CHANGES_RECEIVER in calls.of_function(each, each.__name__):
            yield each.__self__


def changes_unknown_object(code: Callees) -> bool:
    """Return whether the code changes an argument or another object that its own lines do not identify."""
    for function in called_on_existing(code):
        used, parameters = names_in(code_of(function)), {*inspect.getargs(code_of(function)).args}
        unknown = (parameters - {_self_of(function)}) | used.aliases
        if unknown & (calls.changed_variables(used) | {name for name, _ in used.changed_through}):
            return True
    return any(calls.of_name(word) & (Effect.CHANGES_FIRST | Effect.CHANGES_SECOND) for word in code.words)


def is_data(value: object) -> bool:
    """Return whether the value is an object that code may change, and not a definition or a module."""
    return type(value) not in ATOMS and not isinstance(value, ModuleType | type) and not inspect.isroutine(value)


def called_on_existing(code: Callees) -> list[FunctionType]:
    """Return the functions other than constructors, which change only a new object."""
    return [each for each in code.functions if each.__name__ not in ("__init__", "__post_init__")]


def _changed_among(values: dict[str, list[Any]], used: Names) -> Iterator[Any]:
    """Yield the objects that a function changes through these variables. Each has a list of possible values."""
    receivers = calls.changed_variables(used) - used.stored_into  # each is a variable or an attribute
    for name in receivers & values.keys():
        yield from filter(is_data, values[name])
    ways = used.changed_through | {(name, "") for name in used.given_attributes}
    for name, attribute in ways | {pair for pair in used.attributes if pair[1] in receivers}:
        yield from _with_parts(peek_attributes(each).get(attribute, each) for each in values.get(name, ()))


def _with_parts(values: Iterable[Any]) -> Iterator[Any]:
    return filter(is_data, Watch().add(filter(is_data, values)).objects())


def _self_of(function: FunctionType) -> str | None:
    """Return the name of a method's first parameter, or None for any other function."""
    code = code_of(function)
    is_method = code.co_qualname.rpartition(".")[0] and ".<locals>." + code.co_name not in code.co_qualname
    return code.co_varnames[0] if is_method and code.co_argcount else None


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(code_of(function).co_freevars, function.__closure__ or (), strict=True))


def _outer_values(function: FunctionType) -> dict[str, Any]:
    """Return the value of each global, and each variable of a closure, that the function reads."""
    return {name: function.__globals__.get(name) for name in names_in(code_of(function)).read} | closure_of(function)
