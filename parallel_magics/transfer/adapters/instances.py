"""Keeps the attributes of the user's objects quick to use, although we look at them.

Python stores an instance's attributes without a dict until some code asks for `__dict__`, as pickling does. From then
on, Python 3.11 and 3.12 take two to three times as long for each use of an attribute, because that dict shares its
keys with the class's other instances. With keys of its own, it costs about a third more, as it does in later Pythons.
"""

import copyreg
import gc
import operator
import sys
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType
from typing import Any

from parallel_magics.system import collector
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.kinds import by_type
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.recipes import Recipe

_MOST_OBJECTS = 100_000  # keys of their own would take too much memory for more
_HEAP_TYPE = 1 << 9  # the flag of a class that is made at run time, as by a `class` statement
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")


@by_type
def _is_plain(cls: type) -> bool:
    """Return whether this is a class of the user's with no slots, no built-in base and the usual attribute lookup."""
    bases = cls.__mro__[:-1]
    is_python = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in bases)
    is_usual = cls.__getattribute__ is object.__getattribute__  # type: ignore[comparison-overlap]
    return is_users(cls) and is_python and is_usual and bool(cls.__dictoffset__)


@by_type
def _likely_names(cls: type) -> list[str]:
    """Return the names that a class's methods mention and that may be its instances' attributes."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    names = {name for each in members.values() if type(each) is FunctionType for name in each.__code__.co_names}
    return sorted(name for name in names if not hasattr(type(members.get(name)), "__get__"))


def _held_without_dict(obj: object) -> list[Any] | None:
    """Return the values of an object's attributes if it is sure to have no `__dict__` yet, and otherwise None."""
    if not _is_plain(cls := type(obj)):
        return None
    *values, last = gc.get_referents(obj)
    return None if last is not cls or (len(values) == 1 and type(values[0]) is dict) else values


def attribute_values(obj: object) -> list[Any]:
    """Return the values of an object's attributes, if possible without making Python create its `__dict__`."""
    return _held_without_dict(obj) or list(attributes_of(obj).values())


def peek_attributes(obj: object) -> dict[str, Any]:
    """Return an object's attributes, if possible without making Python create its `__dict__`.

    The names are guessed from the class, and accepted if they lead to just the values that the object holds. They are
    not in the object's order, so use this to look at an object, and never to copy or restore it.
    """
    if (values := _held_without_dict(obj)) and not hasattr(type(obj), "__getattr__"):
        found = {name: it for name in _likely_names(type(obj)) if (it := getattr(obj, name, values)) is not values}
        if sorted(map(id, found.values())) == sorted(map(id, values)):
            return found
    return attributes_of(obj)


def trial_reducer(cls: type) -> Callable[[Any], Recipe] | None:
    """Return a reducer for a pickle that only tests what can be sent, or None if the class needs its usual one."""
    is_usual = all(getattr(cls, name, None) is getattr(object, name, None) for name in _PICKLING)
    if not (_is_plain(cls) and is_usual) or cls in copyreg.dispatch_table:
        return None
    return lambda obj: (object.__new__, (cls,), peek_attributes(obj))


def speed_up_attributes(objects: Collection[Any]) -> None:
    """Give keys of its own to the `__dict__` of each of the user's instances among these, if it has one."""
    if sys.version_info >= (3, 13) or len(objects) > _MOST_OBJECTS:
        return
    if classes := set(filter(_is_plain, set(map(type, objects)))):
        with collector.Paused():
            for each in (each for each in objects if type(each) in classes and _held_without_dict(each) is None):
                _refill(vars(each))


def _refill(own: dict[str, Any]) -> None:
    """Empty a dict and fill it again. That is all one call of compiled code, so no other thread sees it empty."""
    saved: dict[str, Any] = {}
    steps: list[Any] = [partial(saved.update, own), own.clear, partial(own.update, saved)]
    any(map(operator.call, steps))
