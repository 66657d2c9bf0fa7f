"""Finds the variables of which workers would hold a stale copy, because a call in an ordered statement changes them.

The guards see such a change only after its iteration has been applied. That is too late if the worker has read its copy
later in that same iteration.
"""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.carried import Objects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import usage
from parallel_magics.loops.runtime.foresight import helpers_of_workers
from parallel_magics.loops.runtime.program import Program
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users
from parallel_magics.transfer.tracking.changes import Watch

_CHANGES_ARGUMENT = calls.Effect.CHANGES_FIRST | calls.Effect.CHANGES_SECOND


def changed_by_steps(program: Program, facts: Facts) -> set[str]:
    """Return the variables that workers use, and that calls in the kernel visibly change, under any name."""
    plan = program.plan
    if not (plan.cost or plan.hides_changes):
        return set()
    # All the kernel's variables are searched, so that calls through local functions are found too.
    used = facts.with_functions([step.kernel for step in plan.steps])
    code = facts.called_by([*(ast.Name(name, ast.Load()) for name in plan.kernel_uses), *used])
    if not code.functions:
        return set()
    found = _changed_by_name(code, facts)
    if found:
        helpers = (names_in(code_of(each)).read for each in helpers_of_workers(plan, facts))
        found &= usage(*plan.workers_side()).reads.union(*helpers)
    if late := program.read_after_steps - plan.carried.keys():
        found |= _holders(code, facts, late) - plan.bound
    return found - plan.private - plan.carried.keys()


def _changed_by_name(code: Callees, facts: Facts) -> set[str]:
    """Return the notebook's variables that the code changes by their own names."""
    summaries = (names_in(code_of(each)) for each in code.functions if each.__globals__ is facts.namespace)
    names = ((calls.changed_variables(each) | each.given_attributes) & each.read for each in summaries)
    return {name for name in set[str]().union(*names) if not isinstance(facts.value(name), ModuleType)}


def _holders(code: Callees, facts: Facts, names: set[str]) -> set[str]:
    """Return those of the variables, and of the ones that their functions use, that hold what the code may change."""
    functions = [each for each in code.functions if each.__name__ != "__init__"]  # that one sets up a new object
    changed = Objects(obj for function in functions for obj in _changed_by(function, code))
    cells = {id(cell) for function in code.functions for cell in _assigned_cells(function)}
    if not (changed.by_id or cells):
        return set()
    users = facts.called_by([ast.Name(name, ast.Load()) for name in names], skipped=facts.first).functions
    names = names.union(*(names_in(code_of(each)).read for each in users if each.__globals__ is facts.namespace))

    def holds(objects: list[Any]) -> bool:
        closures = (each.__closure__ or () for each in objects if type(each) is FunctionType)
        return bool(changed.match(objects)) or any(id(cell) in cells for each in closures for cell in each)

    return {name for name in names if holds(facts.survey(name).objects)}


def _assigned_cells(function: FunctionType) -> Iterator[object]:
    """Yield the cells of the variables that a function assigns with `nonlocal`."""
    written = names_in(code_of(function)).written_cells
    return (cell for name, cell in _cells(function).items() if name in written)


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(code_of(function).co_freevars, function.__closure__ or (), strict=True))


def _changed_by(function: FunctionType, code: Callees) -> Iterator[Any]:
    """Yield the objects that a function may change. `code` has the objects that it may be called with."""
    used, parameters = names_in(code_of(function)), inspect.getargs(code_of(function)).args
    values = _outer_values(function) | dict.fromkeys(parameters, code.objects)
    itself, inside = calls.changed_variables(used), used.stored_into | used.changed_through | used.given_attributes
    if (itself | inside) & used.aliases or any(calls.of_name(word) & _CHANGES_ARGUMENT for word in used.mentioned):
        inside = frozenset(values)  # there is no telling which variable the object has come from
    if "self" in values:
        owners = [each for each in code.objects if is_users(type(each)) and hasattr(type(each), function.__name__)]
        yield from owners if used.stored_attributes else ()
        values["self"] = [v for each in owners for k, v in attributes_of(each).items() if k in used.own_attributes]
        inside |= {"self"} if itself & used.own_attributes else set()
    for name in values.keys() & (itself | inside):
        data = filter(_is_data, values[name])
        yield from Watch().add(data).objects() if name in inside else data
    yield from (each for each in code.objects if _is_data(each) and used.stored_attributes & attributes_of(each).keys())


def _outer_values(function: FunctionType) -> dict[str, list[Any]]:
    """Return the value of each global and each variable of a closure that the function reads, in a list of one."""
    found = {name: [function.__globals__.get(name)] for name in names_in(code_of(function)).read}
    for name, cell in _cells(function).items():
        with suppress(ValueError):  # it has no value yet
            found[name] = [cell.cell_contents]
    return found


def _is_data(value: object) -> bool:
    return type(value) not in ATOMS and not isinstance(value, ModuleType | type) and not inspect.isroutine(value)
