"""The private parts of Python's own library that we rely on."""

import abc
import ctypes
import dataclasses
import functools
import gc
import io
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

_abc: Any = abc
_WORD = ctypes.sizeof(ctypes.c_void_p)
# `signal` tries to turn every handler into an enum, which takes ten times as long as setting it.
signals: Any = sys.modules["_signal"]
# Made anew with the class, or filled on demand.
_CLASS_INTERNALS = ("_abc_impl", "__slotnames__", "__dict__", "__weakref__", "__annotate_func__")

CACHED_FUNCTION = type(functools.lru_cache(abs))
DATACLASS_MARKERS = [type(vars(dataclasses)[name]) for name in ("MISSING", "KW_ONLY", "_FIELD", "_HAS_DEFAULT_FACTORY")]


def raw_environment() -> Mapping[object, object]:
    """The live data behind `os.environ`. Comparing this is fifty times quicker than copying that."""
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def init_abc(cls: type) -> None:
    """Do what `ABCMeta.__new__` adds to `type.__new__`."""
    _abc._abc_init(cls)


def virtual_subclasses(cls: type) -> list[type]:
    return [subclass for ref in _abc._get_dump(cls)[0] if (subclass := ref()) is not None]


def annotations(definition: Any) -> dict[str, Any]:
    try:
        return dict(definition.__annotations__)
    except NameError:  # evaluated on demand since Python 3.14
        return {}


def class_attributes(cls: type) -> dict[str, Any]:
    own = {name: value for name, value in vars(cls).items() if name not in _CLASS_INTERNALS}
    if sys.version_info >= (3, 14):
        own["__annotations__"] = annotations(cls)
    return own


def dataclass_options(cls: Any) -> list[bool]:
    return [getattr(cls.__dataclass_params__, name) for name in ("init", "repr", "eq", "order", "frozen")]


def enum_members(cls: type) -> dict[str, Any]:
    return dict(vars(cls).get("_member_map_", {}))


def enum_mixin(cls: Any) -> Any:
    """The built-in type that holds a member's data: `int`, `str` or plain `object`."""
    return next(base for base in cls._member_type_.__mro__ if base.__module__ == "builtins")


def store_locals(frame: Any) -> None:
    """Make a running function see what was assigned in its `f_locals`. From Python 3.13 it does by itself."""
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 1)


def warning_filters_changed() -> None:
    sys.modules["warnings"]._filters_mutated()


def random_state(source: object) -> Callable[[], bytes]:
    """A reader of a `random.Random`'s position and key, in place: `getstate` takes longer than seeding does."""
    return functools.partial(ctypes.string_at, id(source) + object.__basicsize__, 4 + 624 * 4)


_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_RECURSION_REMAINING = 3 * ctypes.sizeof(ctypes.c_void_p) + 2 * ctypes.sizeof(ctypes.c_int)  # its offset in 3.11


class ShallowRecursion:
    """Inside this block the thread can go only so many calls deeper, however high the recursion limit is.

    The limit itself belongs to every thread, so this one's own count is changed instead. From Python 3.12, C code
    has a safe limit of its own.
    """

    def __init__(self, depth: int) -> None:
        self._depth, self._taken = depth, 0

    def __enter__(self) -> None:
        if sys.version_info < (3, 12) and sys.getrecursionlimit() > self._depth:
            self._remaining = ctypes.c_int.from_address(_thread_state() + _RECURSION_REMAINING)
            self._taken = max(0, self._remaining.value - self._depth)
            self._remaining.value -= self._taken

    def __exit__(self, *_: object) -> None:
        if self._taken:
            self._remaining.value += self._taken


def newline_mode(file: io.TextIOWrapper) -> str | None:
    """The `newline` that a text file was opened with, which only its inner objects show."""
    parts = gc.get_referents(file)
    return next((part for part in parts if type(part) is str and part in ("", "\n", "\r", "\r\n")), None)


def cached_results(function: Any) -> list[Any]:
    """What an `lru_cache` holds, among some other things."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return [result for part in parts if type(part) is dict for result in part.values()]
    links = "_lru_list_elem"  # the values of the cache's own dict
    return [p for p in parts if type(p) is not dict or not any(type(v).__name__ == links for v in p.values())]


def addresses(objects: list[Any]) -> bytes:
    """Those of a list's members, read in place: two lists that have the same ones hold the same objects."""
    members = ctypes.c_void_p.from_address(id(objects) + object.__basicsize__ + _WORD).value
    return ctypes.string_at(members, len(objects) * _WORD) if members else b""


def own_dict(cls: type) -> dict[str, Any]:
    """What stands behind a class's `__dict__`."""
    [found] = gc.get_referents(vars(cls))
    return found  # type: ignore[no-any-return]


class _Compared:
    """Stands for a dict's version where Python keeps none."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._attributes, self._count, self._addresses = attributes, 0, b""

    @property
    def value(self) -> int:
        values = list(self._attributes.values())
        if (now := addresses(values)) != self._addresses:
            self._count, self._addresses = self._count + 1, now
            self._held = list(filter(callable, values))  # so that no other function gets one's address
        return self._count


def version_of(attributes: dict[str, Any]) -> Any:
    """An object whose `value` changes with the dict. The caller must keep the dict alive."""
    if sys.version_info >= (3, 14):
        return _Compared(attributes)
    return ctypes.c_uint64.from_address(id(attributes) + object.__basicsize__ + _WORD)
