"""What workers would do differently, and no check of theirs would notice in time."""

import ast
import inspect
import sys
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.estimators import method_called
from parallel_magics.loops.analysis.facts import Facts, one_of_each_type
from parallel_magics.transfer.callees import Callees, stored_into
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users

_CHANGES_FILES = {("os", "remove"), ("os", "replace"), ("os", "system"), ("shutil", "move")}


def in_code(code: Callees, in_worker: Iterable[str]) -> str | None:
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
        if opens and any(type(text) is str and text in calls.APPENDING_MODES for text in code_of(function).co_consts):
            return f"`{function.__name__}` adds to a file"
    return None


def in_methods(made: Iterable[ast.Call], facts: Facts, own: Collection[str]) -> str | None:
    """Workers would notice that a method changes a shared object, but only once they had run whole items."""
    for name, word in sorted(set(map(method_called, made))):
        if name and name not in own and is_users(cls := type(facts.value(name))):
            method = inspect.getattr_static(cls, word, None)
            code = code_of(method) if isinstance(method, FunctionType) else None
            if code and code.co_argcount and code.co_varnames[0] in stored_into(code):
                return f"`{word}` changes `{name}`, which all items share"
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
