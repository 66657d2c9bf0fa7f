"""Reads an object's attributes and members, without running its `__getattr__` or its properties."""

import re
import types
from collections import deque
from contextlib import suppress
from typing import Any

from parallel_magics.transfer.adapters import sklearn_
from parallel_magics.transfer.kinds import by_type, loaded
from parallel_magics.transfer.origin import is_users

CONTAINERS = (list, dict, set, deque)
_CACHE_NAME = re.compile(r"cache|memo(?!ry)", re.IGNORECASE)


@by_type
def slots_of(cls: type) -> tuple[str, ...]:
    """Return the names of the attributes that instances keep in `__slots__`, which their `__dict__` does not show."""
    own = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return tuple(n for attrs in own for n, value in attrs.items() if isinstance(value, types.MemberDescriptorType))


def attributes_of(obj: object) -> dict[str, Any]:
    """Return a new dict of the object's instance attributes, from both `__dict__` and `__slots__`."""
    try:
        attributes = dict(object.__getattribute__(obj, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    for name in slots_of(type(obj)):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(obj, name)
    return attributes


is_library_class = by_type(lambda cls: not is_users(cls))


@by_type
def holds_users_data(cls: type) -> bool:
    """Return whether the user, and not a library, decides which attributes this class's instances have.

    If so, every attribute counts as data when such objects are compared or digested, even one named like a cache.
    """
    return is_users(cls) or issubclass(cls, (types.SimpleNamespace, *loaded("argparse", "Namespace")))


def is_cache_name(name: object) -> bool:
    """Return whether an attribute's name suggests a cache, which may fill up while its object is only being read."""
    return bool(_CACHE_NAME.search(str(name)))


def without_caches(cls: type, attributes: dict[str, Any], prefix: str = "_") -> dict[str, Any]:
    """Return the attributes without a library's caches whose names start with `prefix` (by default, private ones).

    A cache fills up as its object is used, which must not count as a change to the object, or alter its digest.
    """
    if not is_library_class(cls) or (prefix and holds_users_data(cls)):
        return attributes
    caches = {
        name for name in attributes if str(name).startswith(prefix) and is_cache_name(name)
    } | sklearn_.VOLATILE_ATTRIBUTES
    return {name: value for name, value in attributes.items() if name not in caches}


def content_of(obj: Any) -> list[Any]:
    """Return the members of a container (for a dict, the keys and then the values), or `[]` for any other object."""
    if isinstance(obj, dict):
        return [*dict.keys(obj), *dict.values(obj)] if type(obj) is dict else [*obj.keys(), *obj.values()]
    return list(obj) if isinstance(obj, (*CONTAINERS, tuple, frozenset)) else []


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    """Replace all of the object's instance attributes, bypassing its `__setattr__`.

    The kernel uses this to repeat on an original object the changes that were made to its copy.
    """
    slots = slots_of(type(obj))
    for name in slots:
        if name in attributes:
            object.__setattr__(obj, name, attributes[name])
        elif name in attributes_of(obj):
            object.__delattr__(obj, name)
    if type(obj).__dictoffset__:
        own = object.__getattribute__(obj, "__dict__")
        own.clear()
        own.update({name: value for name, value in attributes.items() if name not in slots})
