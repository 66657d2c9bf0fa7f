"""Collects the settings that a library's decorator holds beside the function that it wraps, such as autocast's dtype.

A wrapper's main digest covers only its numbers and strings, since it may also hold state that calls change.
"""

import functools
import re
from types import FunctionType, MethodType
from typing import Any

from parallel_magics.jobs.store.parts import counts_by_type, is_written_by_user, public_name
from parallel_magics.transfer.attributes import CONTAINERS, attributes_of, content_of, is_cache_name
from parallel_magics.transfer.contents import of_cell
from parallel_magics.transfer.handlers import handler_for
from parallel_magics.transfer.kinds import is_value_type
from parallel_magics.transfer.origin import is_importable, is_users, package_of

_DEEPEST = 5
# The names under which a wrapper keeps what its calls change, such as the mode that a context manager is to restore.
_STATE = re.compile(r"__|_?(prev|old|last|token$|stats$|statistics$|dispatch$|box$)")


def has_settings(wrapper: Any) -> bool:
    """Return whether the user may have chosen a wrapper's settings, as is not so for a library's own function."""
    return not is_importable(wrapper) or is_users(wrapper)


def settings_of(wrapper: Any) -> list[Any]:
    """Return the values that say how a wrapper behaves, in a form that is the same in every process."""
    held = _held_by(wrapper)
    if package_of(type(wrapper).__module__) == "numba":  # all else belongs to its compiler
        held = {"options": getattr(wrapper, "targetoptions", None)}
    elif type(wrapper) is not FunctionType:
        held = {name: value for name, value in held.items() if name[:1] != "_"}
    return _described(held, _DEEPEST, wrapper.__wrapped__)


def _held_by(obj: Any) -> dict[str, Any]:
    """Return by name what a library's function, method or other object holds."""
    if type(obj) is FunctionType:
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        variables = {name: value for name, cell in cells for value in of_cell(cell).values}
        return variables | {"the defaults": (obj.__defaults__, obj.__kwdefaults__)}
    if type(obj) is MethodType:
        return {"function": obj.__func__, "owner": obj.__self__}
    if isinstance(obj, functools.partial):
        return {"function": obj.func, "arguments": (obj.args, obj.keywords)}
    return {} if counts_by_type(type(obj)) else attributes_of(obj)


def _described(held: dict[str, Any], depth: int, wrapped: object) -> list[Any]:
    """Return each name with its `_setting`, leaving out the names of caches and of other changing state."""
    names = sorted(name for name in held if type(name) is str and not (_STATE.match(name) or is_cache_name(name)))
    return [(name, _setting(held[name], depth, wrapped)) for name in names]


def _setting(value: Any, depth: int, wrapped: object) -> Any:
    """Return data and the user's code as they are, and for a library's object what it holds, down to `depth` levels.

    Digesting such an object whole could reach the library's global state, and then no record would be found again.
    """
    cls = type(value)
    if value is wrapped:
        return None
    if isinstance(value, (*CONTAINERS, tuple, frozenset)) and not is_users(cls):
        parts = [_setting(each, depth - 1, wrapped) for each in content_of(value)] if depth > 0 else None
        return value if isinstance(value, set | frozenset) else (cls, parts)
    if cls is FunctionType:
        if is_written_by_user(value) or is_importable(value):
            return value
    elif cls not in (MethodType, functools.partial) and _is_digested_whole(value):
        return value
    kind = public_name(value if cls is FunctionType else cls)
    return kind, _described(_held_by(value), depth - 1, wrapped) if depth > 0 else None


def _is_digested_whole(value: object) -> bool:
    """Return whether this is a class, an immutable value, data such as an array, or an object of the user's class."""
    cls = type(value)
    is_named = isinstance(value, type) or cls.__name__ in ("builtin_function_or_method", "ufunc")
    return is_named or is_value_type(cls) or is_users(cls) or handler_for(cls).parts is not None
