"""Finds what an object holds, without running any of the object's own code."""

import gc
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.origin import module_dict, own_file

_MOST_NAMED = 20  # a dict with more entries is reported as a whole, and not key by key
Named = list[tuple[str, Any]]


def _class_dicts(cls: type) -> Iterable[Any]:
    """Return the `__dict__` of a class and of each base, without running any code of its metaclass."""
    return (vars(type)["__dict__"].__get__(base) for base in vars(type)["__mro__"].__get__(cls))


def module_of(cls: type) -> str:
    """Return a class's `__module__`, without running any code of its metaclass."""
    return str(vars(type)["__module__"].__get__(cls))


def _is_users(cls: type) -> bool:
    return module_of(cls) == "__main__" or own_file(sys.modules.get(module_of(cls))) is not None


def attributes(obj: Any) -> dict[str, Any]:
    """Return an object's `__dict__` and slot values, read through the interpreter's own descriptors."""
    found: dict[str, Any] = {}
    for own in _class_dicts(type(obj)):
        if type(getter := own.get("__dict__")) is GetSetDescriptorType:
            found.update(dict.items(getter.__get__(obj)))
        for name, member in own.items() if "__slots__" in own else ():
            if type(member) is MemberDescriptorType:
                try:
                    found[name] = member.__get__(obj)
                except AttributeError:
                    continue
    return found


def named(obj: Any) -> Named:
    """Return the parts of an object that get a row of their own, each with its lookup, such as `.x` or `['x']`.

    These are the entries of a small dict, and the attributes of the user's own modules, classes and objects.
    """
    cls = type(obj)
    if issubclass(cls, dict) and dict.__len__(obj) <= _MOST_NAMED:
        return [(f"[{key!r}]", value) for key, value in dict.items(obj) if type(key) is str]
    if cls is ModuleType:
        own = module_dict(obj) if own_file(obj) else {}
    elif issubclass(cls, type):
        own = next(iter(_class_dicts(obj))) if _is_users(obj) else {}
    elif (_is_users(cls) or module_of(cls) == "types") and not issubclass(cls, loaded("torch.nn", "Module")):
        own = attributes(obj)
    else:
        own = {}
    return [(f".{name}", value) for name, value in own.items() if type(name) is str and name[:2] != "__"]


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's local variables, or none for the top level of a module or cell.

    `%memory` counts them as what a traceback or a frame keeps alive.
    """
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def _of_function(function: FunctionType) -> list[Any]:
    """Return what a function holds, apart from its globals."""
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__]


def reader(cls: type) -> Callable[[Any], list[Any]] | None:
    """Return a function that lists what an instance of `cls` holds, or None if that leads to the whole interpreter."""
    if cls is FunctionType:
        return _of_function
    if cls is FrameType:
        return lambda frame: list(variables_of(frame).values())
    ends = type, ModuleType, CodeType, *loaded("IPython", "InteractiveShell"), *loaded("logging", "Logger")
    return None if issubclass(cls, ends) else gc.get_referents
