"""Finds the registries inside libraries that the notebook's calls have added to, as `gym.register(...)` does.

Such a call is never repeated in a worker, since it may have other effects. Its code shows which dicts, lists and sets
it changes, and those are sent.
"""

import functools
import inspect
import re
import sys
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_magics.errors import CannotSend
from parallel_magics.transfer import cells
from parallel_magics.transfer.blame import for_kernel
from parallel_magics.transfer.cells import LibraryPath
from parallel_magics.transfer.names import ADDS, changed_in_place, names_in
from parallel_magics.transfer.origin import SLOW, is_library, module_dict, package_of
from parallel_magics.transfer.scope import Attachment

_TABLES = (dict, list, set)
_CHANGES = frozenset({*ADDS, "insert", "setdefault"})
_ADDS_ENTRIES = re.compile(r"(?i)regist|^add|^(append|insert|extend)$")
_REGISTERS = re.compile(r"(?i:regist)(?!.*(accessor|namespace))|^add_")  # accessors are sent with the patches
_SETS = re.compile(r"^set_?(option|config)|^config")
_USE_CODECS = frozenset({"codecs", "encode", "decode", "open", "read_text", "write_text", "read_csv", "to_csv"})
_DEPTH = 3  # how many levels of calls are followed
# Settings in these libraries reach workers in other ways, or have no bearing on what an item computes.
_HARMLESS = {"builtins", "random", "numpy", "pandas", "torch", "matplotlib", "seaborn", "time", "gc", "csv", "locale"}
_NO_TABLES_OF_SETTINGS = {*_HARMLESS, *SLOW}


def tables() -> list[Attachment]:
    """Return copies of the registries that the notebook has added to, for workers to merge into their own."""
    found = cells.values_at(place for places in _changes(cells.read().called).values() for place in places).items()
    return [
        Attachment(place.module, tuple(map(str, place.lookups[:-1])), str(place.lookups[-1]), table.copy(), True)
        for place, table in found
        if isinstance(table, _TABLES)
    ]


def may_lack_settings() -> bool:
    """Return whether a cell seems to have configured a library with a call, whose effect workers may lack.

    If so, more of the workers' results are compared with the kernel's own.
    """
    return any(package_of(place.module) not in _HARMLESS for place in cells.read().called)


def check(words: Collection[str], libraries: Collection[str]) -> None:
    """Raise `CannotSend` if a job with these names and libraries may need a registration that workers would lack."""
    for call, changed in _changes(cells.read().called).items():
        name, package = str(call.lookups[-1]), package_of(call.module).lstrip("_")
        is_used = not _USE_CODECS.isdisjoint(words) if package == "codecs" else package in libraries
        if is_used and _REGISTERS.search(name) and not (changed or name in words or package in _HARMLESS):
            why = f"Workers cannot be given what `{name}` has added to {package}."
            raise for_kernel(
                CannotSend(f"{why}\nTo share the work, call `{name}` inside the loop or the function too.")
            )


@functools.lru_cache(maxsize=1)
def _changes(called: tuple[LibraryPath, ...]) -> dict[LibraryPath, list[LibraryPath]]:
    """Return the registries that each call is seen to change."""
    found = {}
    for call, function in cells.values_at(each for each in called if each.lookups).items():
        name = str(call.lookups[-1])
        if _ADDS_ENTRIES.search(name) or (_SETS.search(name) and package_of(call.module) not in _NO_TABLES_OF_SETTINGS):
            places = dict.fromkeys(_changed_by(function, call, _DEPTH))
            found[call] = [each for each in places if each.lookups and all(type(one) is str for one in each.lookups)]
    return found


def _changed_by(function: Any, place: LibraryPath, depth: int) -> Iterator[LibraryPath]:
    """Yield the registries that calling `function`, which is found at `place`, is seen to change."""
    owner = place._replace(lookups=place.lookups[:-1])
    if type(function) is BuiltinMethodType and type(function.__self__) in _TABLES:
        yield owner
    if isinstance(function, type):  # such as one that is a context manager too
        for method in (each for each in vars(function).values() if type(each) is FunctionType):
            yield from _changed_by(method, place, 0)
    if type(function) is MethodType and type(function.__func__) is FunctionType:
        own, function = function.__self__, function.__func__
        names = names_in(function.__code__)
        for word in sorted(names.own_attributes) if names.changes_own else ():
            if type(inspect.getattr_static(own, word, None)) in _TABLES:
                yield owner._replace(lookups=(*owner.lookups, word))
    if type(function) is FunctionType and is_library(sys.modules.get(function.__globals__.get("__name__", ""))):
        yield from _changed_globals(function, depth)


def _changed_globals(function: FunctionType, depth: int) -> Iterator[LibraryPath]:
    """Yield the global registries that a library function changes, following its calls up to `depth` levels."""
    names, home = names_in(function.__code__), function.__globals__["__name__"]
    changed = changed_in_place(names, _CHANGES)
    for name in sorted(names.read):
        value = function.__globals__.get(name)
        if type(value) in _TABLES and name in changed:
            yield LibraryPath(home, (name,))
        elif depth and issubclass(type(value), ModuleType):
            for word in sorted(word for each, word in names.attributes if each == name and _ADDS_ENTRIES.search(word)):
                yield from _changed_by(module_dict(value).get(word), LibraryPath(home, (name, word)), depth - 1)
        elif depth and _ADDS_ENTRIES.search(name):
            yield from _changed_by(value, LibraryPath(home, (name,)), depth - 1)
