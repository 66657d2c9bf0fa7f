"""Finds the variables and files of which workers would see an old state, because the kernel's side changes them.

The guards see such a change only after its iteration has been applied. That is too late if the worker has read its copy
later in that same iteration.
"""

import ast
import io
import logging
import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.carried import Objects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import calls_in, usage
from parallel_magics.loops.analysis.visible_changes import changed_objects, changes_unknown_object, is_data
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.transfer.attributes import CONTAINERS, attributes_of
from parallel_magics.transfer.callees import Callees, callees
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users

_OF_OUTPUT = ("emit", "handle", "filter", "format", "write", "flush")  # the methods that an item's output runs


def changed_by_kernel(plan: Plan, facts: Facts) -> set[str]:
    """Return the variables that workers use, and that the kernel may change under any name, in a call or by output."""
    code, receivers = _code_of_kernel(plan, facts), _receivers_of_output()
    of_output = callees(receivers, _OF_OUTPUT)
    changed = [*changed_objects(code), *changed_objects(of_output), *receivers]
    changed += _held_by(receivers)
    if not (changed or code.functions):
        return set()
    early, late = plan.around_first_step()
    read = _used_by([*early, *late], plan, facts)
    found = read & (_changed_by_name(code, facts) | _changed_by_name(of_output, facts))
    found |= _holders(changed, read, facts)
    if code.functions and (doubted := _used_by(late, plan, facts)):
        # The code may change more than it shows. So also order the variables that are read only after the first
        # ordered statement, provided that a call before that statement is left for the workers.
        if not changes_unknown_object(code):
            doubted = doubted - _used_by(early, plan, facts) if calls_in(*early) else set()
        found |= _holders(filter(is_data, _objects_of_kernel(plan, facts, code)), doubted, facts) if doubted else set()
    return {plan.stand_ins.get(name, name) for name in found}  # a copy has a new name in each plan


def files_held_open(plan: Plan, facts: Facts) -> list[str]:
    """Return a pattern for the path of each file that the kernel's side holds open, and may write to."""
    receivers = _receivers_of_output()
    paths = [each.baseFilename for each in receivers if isinstance(each, logging.FileHandler)]
    held = [part for each in receivers for part in attributes_of(each).values()]
    used = [] if plan.only_gathers else _objects_of_kernel(plan, facts, _code_of_kernel(plan, facts))
    for each in [*receivers, *held, *used]:
        if isinstance(each, io.IOBase):
            with suppress(AttributeError, TypeError, ValueError):  # it is closed, or has no path
                paths += [os.fsdecode(each.name)] if each.writable() else []  # type: ignore[attr-defined]
    return sorted({f"{re.escape(os.sep + os.path.basename(path))}$" for path in paths})


def _code_of_kernel(plan: Plan, facts: Facts) -> Callees:
    """Return the user's functions that the ordered statements may run, also by an assignment or an operator."""
    return facts.called_by([*_as_syntax(plan.kernel_uses), *(step.kernel for step in plan.steps)])


def _objects_of_kernel(plan: Plan, facts: Facts, code: Callees) -> list[Any]:
    """Return the objects that the ordered statements can reach. A container that the loop fills is only sampled."""
    names = (name for name in plan.kernel_uses & plan.uses if type(facts.value(name)) not in CONTAINERS)
    return [*code.objects, *(each for name in names for each in facts.survey(name).objects)]


def _receivers_of_output() -> list[Any]:
    """Return the log handlers and the user's own streams, to which the kernel passes on what items log and print."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for each in loggers for handler in getattr(each, "handlers", ())]
    streams = [it for it in (sys.stdout, sys.stderr) if is_users(type(it)) or type(it).__module__ == "_io"]
    return [*(each for each in handlers if type(each) is not logging.NullHandler), *streams]


def _held_by(receivers: list[Any]) -> list[Any]:
    """Return the objects that these handlers or streams hold, such as a buffer or a file."""
    return [part for each in receivers for part in attributes_of(each).values() if is_data(part)]


def _as_syntax(names: Iterable[str]) -> list[ast.AST]:
    return [ast.Name(name, ast.Load()) for name in names]


def _used_by(nodes: list[Any], plan: Plan, facts: Facts) -> set[str]:
    """Return the variables from outside the loop that this code of the workers' reads, also through its functions."""
    helpers = facts.called_by(nodes, skipped=plan.carried).functions
    through = (names_in(code_of(each)).read for each in helpers if each.__globals__ is facts.namespace)
    return set(usage(*nodes).reads).union(*through) - plan.carried.keys() - plan.bound


def _changed_by_name(code: Callees, facts: Facts) -> set[str]:
    """Return the notebook's variables that the code changes or assigns by their own names."""
    summaries = [names_in(code_of(each)) for each in code.functions if each.__globals__ is facts.namespace]
    names = (((calls.changed_variables(it) | it.given_attributes) & it.read) | it.written for it in summaries)
    return {name for name in set[str]().union(*names) if not isinstance(facts.value(name), ModuleType)}


def _holders(changed: Iterable[Any], names: Collection[str], facts: Facts) -> set[str]:
    """Return those of the variables that hold one of the changed objects or cells."""
    changed = list(changed)
    objects, cells = Objects(changed), {id(each) for each in changed if type(each) is CellType}

    def holds(parts: list[Any]) -> bool:
        closures = (each.__closure__ or () for each in parts if type(each) is FunctionType)
        return bool(objects.match(parts)) or (bool(cells) and any(id(it) in cells for each in closures for it in each))

    return {name for name in names if holds(facts.survey(name).objects)}
