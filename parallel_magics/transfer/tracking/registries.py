"""The tables inside libraries that the notebook's calls have added to, as `gym.register(...)` does.

Such a call is never made again, since it may do more. Its code shows which tables it changes, and those are sent.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_magics.transfer import cells
from parallel_magics.transfer.cells import Place
from parallel_magics.transfer.names import ADDS, names_in
from parallel_magics.transfer.origin import is_library, module_dict, package_of
from parallel_magics.transfer.scope import Attachment

_TABLES = (dict, list, set)
_CHANGES = frozenset({*ADDS, "insert", "setdefault"})
_ADDS_ENTRIES = re.compile(r"(?i)regist|^add|^(append|insert|extend)$")
_DEPTH = 3  # of calls
# What a notebook sets in these is followed in other ways, or has no bearing on what an item computes.
_HARMLESS = {"builtins", "random", "numpy", "pandas", "torch", "matplotlib", "seaborn", "time", "gc", "csv", "locale"}


def tables() -> list[Attachment]:
    """Each is attached by adding its entries to the worker's own."""
    found = cells.values_at(_places(cells.read().called)).items()
    return [
        Attachment(place.module, tuple(map(str, place.lookups[:-1])), str(place.lookups[-1]), table.copy(), True)
        for place, table in found
        if isinstance(table, _TABLES)
    ]


def may_lack_settings() -> bool:
    """Whether a cell has called a library as if to set something there, which workers may then lack."""
    return any(package_of(place.module) not in _HARMLESS for place in cells.read().called)


@functools.lru_cache(maxsize=1)
def _places(called: tuple[Place, ...]) -> list[Place]:
    adding = cells.values_at(each for each in called if each.lookups and _ADDS_ENTRIES.search(str(each.lookups[-1])))
    found = (each for place, function in adding.items() for each in _changed_by(function, place, _DEPTH))
    return [each for each in dict.fromkeys(found) if each.lookups and all(type(one) is str for one in each.lookups)]


def _changed_by(function: Any, place: Place, depth: int) -> Iterator[Place]:
    owner = place._replace(lookups=place.lookups[:-1])
    if type(function) is BuiltinMethodType and type(function.__self__) in _TABLES:
        yield owner
    if type(function) is MethodType and type(function.__func__) is FunctionType:
        own, function = function.__self__, function.__func__
        names = names_in(function.__code__)
        for word in sorted(names.own_attributes) if names.changes_own else ():
            if type(inspect.getattr_static(own, word, None)) in _TABLES:
                yield owner._replace(lookups=(*owner.lookups, word))
    if type(function) is FunctionType and is_library(sys.modules.get(home := function.__globals__.get("__name__", ""))):
        names = names_in(function.__code__)
        changed = names.stored_into | {name for name, word in names.attributes if word in _CHANGES}
        for name in sorted(names.read):
            value = function.__globals__.get(name)
            if type(value) in _TABLES and name in changed:
                yield Place(home, (name,))
            elif depth and issubclass(type(value), ModuleType):
                for word in sorted(
                    word for each, word in names.attributes if each == name and _ADDS_ENTRIES.search(word)
                ):
                    yield from _changed_by(module_dict(value).get(word), Place(home, (name, word)), depth - 1)
            elif depth and _ADDS_ENTRIES.search(name):
                yield from _changed_by(value, Place(home, (name,)), depth - 1)
