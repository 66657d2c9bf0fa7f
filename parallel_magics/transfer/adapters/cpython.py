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
# `signal` tries to turn every handler into an enum, which takes ten times as long as setting it.
signals: Any = sys.modules["_signal"]
# Made anew with the class, or filled on demand.
_CLASS_INTERNALS = ("_abc_impl", "__slotnames__", "__dict__", "__weakref__", "__annotate_func__")

DATACLASS_MARKERS = [type(vars(dataclasses)[name]) for name in ("_FIELD", "_HAS_DEFAULT_FACTORY")]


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


def enum_members(cls: type) -> dict[str, Any]:
    return dict(vars(cls).get("_member_map_", {}))


def enum_mixin(cls: Any) -> Any:
    """The built-in type that holds a member's data: `int`, `str` or plain `object`."""
    return next(base for base in cls._member_type_.__mro__ if base.__module__ == "builtins")


def warning_filters_changed() -> None:
    sys.modules["warnings"]._filters_mutated()


def random_state(source: object) -> Callable[[], bytes]:
    """A reader of a `random.Random`'s position and key, in place: `getstate` takes longer than seeding does."""
    return functools.partial(ctypes.string_at, id(source) + object.__basicsize__, 4 + 624 * 4)


def newline_mode(file: io.TextIOWrapper) -> str | None:
    """The `newline` that a text file was opened with, which only its inner objects show."""
    parts = gc.get_referents(file)
    return next((part for part in parts if type(part) is str and part in ("", "\n", "\r", "\r\n")), None)
