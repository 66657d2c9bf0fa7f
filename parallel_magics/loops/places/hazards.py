"""What workers would do differently, and no check of theirs would notice in time."""

import ast
import sys
from collections.abc import Collection, Iterable
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.early import PLAIN_CONTAINERS
from parallel_magics.loops.analysis.estimators import method_called
from parallel_magics.loops.analysis.facts import Facts, one_of_each_type
from parallel_magics.loops.analysis.traces import strings_of
from parallel_magics.transfer.callees import Callees, changes_itself, stored_into
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of

_CHANGES_FILES = {("os", "remove"), ("os", "replace"), ("os", "system"), ("shutil", "move")}


def in_code(code: Callees, in_worker: Iterable[str], may_append: bool) -> str | None:
    """Why work with these helpers, and these words of its own, must not be tried in workers."""
    names = [names_in(code_of(function)) for function in code.functions]
    words = set(in_worker).union(*(each.mentioned for each in names))
    for word in sorted(words & calls.SETTERS):
        return f"`{word}` changes a setting of its own process"
    pairs = {".".join(pair) for each in names for pair in each.attributes & _CHANGES_FILES}
    for word in sorted((words & calls.ONLY_ONCE) | pairs):
        return f"it calls `{word}`, which must not happen twice, or out of turn"
    for function, each in zip(code.functions, names, strict=True):
        opens = not each.mentioned.isdisjoint(calls.OPENS_FILE | calls.WRITES_FILE)
        if opens and not may_append and strings_of(function) & calls.APPENDING_MODES:
            return f"`{function.__name__}` adds to a file"
    return None


def in_methods(made: Iterable[ast.Call], facts: Facts, own: Collection[str]) -> str | None:
    """Workers would notice that a method changes a shared object, but only once they had run whole items."""
    for name, word in sorted(set(map(method_called, made))):
        if name and name not in own and changes_itself(type(facts.value(name)), word):
            return f"`{word}` changes `{name}`, which all items share"
    return None


def in_globals(code: Callees) -> str | None:
    """Work that leaves traces cannot be taken back, so a change that it might lose must be ruled out beforehand."""
    for function in code.functions:
        own, names = code_of(function), names_in(code_of(function))
        changed = stored_into(own) | {owner for owner, word in names.attributes if word in calls.MUTATORS}
        shared = {name for name in names.read if isinstance(function.__globals__.get(name), PLAIN_CONTAINERS)}
        for name in sorted(names.written | (changed & {*shared, *own.co_freevars})):
            return f"`{function.__name__}` changes `{name}`"
    return None


def in_data(facts: Facts, names: Iterable[str]) -> str | None:
    tensors = loaded("torch", "Tensor")
    for name in sorted(names) if tensors else ():
        objects: list[Any] = facts.survey(name).objects
        if any(isinstance(obj, tensors) for obj in one_of_each_type(objects)):
            for tensor in (obj for obj in objects if isinstance(obj, tensors)):
                if tensor.device.type != "cpu":
                    return f"`{name}` is on a GPU"
                if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
                    return f"`{name}` takes gradients"
    return None
