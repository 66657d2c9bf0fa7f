"""Reads the notebook's cells for what they import, and for what they assign and call inside libraries.

No fixed list of library settings could be complete. So the cells' syntax says where to look, and workers are given the
values that are there now.
"""

import ast
import functools
import linecache
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.transfer.adapters import cpython, ipython_
from parallel_magics.transfer.origin import is_importable, is_library, module_dict

# Workers get these settings in other ways, or they are specific to one process.
_LEFT_ALONE = re.compile(
    r"(sys|os|warnings|logging|builtins\.input|atexit|IPython|ipykernel|parallel_magics|multiprocess\w*|pandas\.options)\b"
    r"|.*\b(rcParams|renderers)\b"
)


# Matches the names of functions that probably configure a library.
_SETS_UP = re.compile(
    r"(?i)regist|^(add|set|use|init|load|config|append|insert|extend|update|enable|disable)|patch|install"
)


class Subscript(NamedTuple):
    """A lookup with brackets. An attribute lookup is represented by a plain string instead."""

    value: object


Lookups = tuple[str | Subscript, ...]


class LibraryPath(NamedTuple):
    """A location inside a library: a module, and the attribute and key lookups that lead on from it."""

    module: str
    lookups: Lookups

    def __str__(self) -> str:
        return self.module + "".join(f".{each}" if type(each) is str else f"[{each[0]!r}]" for each in self.lookups)

    def value(self) -> Any:
        return functools.reduce(look_up, self.lookups, sys.modules[self.module])


def look_up(owner: Any, lookup: str | Subscript) -> Any:
    """Follow one lookup of a `LibraryPath`: read an attribute or a key of `owner`."""
    return getattr(owner, lookup) if isinstance(lookup, str) else owner[lookup.value]


def _chain(node: ast.expr) -> Lookups:
    """Split an expression into a variable name and its lookups. Return `()` if it has a call or a computed key."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(value, name) if before := _chain(value):
            return (*before, name)
        case ast.Subscript(value, ast.Constant(key)) if before := _chain(value):
            return (*before, Subscript(key))
    return ()


def _assigned_by(node: ast.AST) -> Iterator[Lookups]:
    """Yield the targets that a node assigns, with `=`, `setattr` or `.update(...)`."""
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield _chain(node)
        case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]) if chain := _chain(owner):
            yield (*chain, name)
        case ast.Call(ast.Attribute(owner, "update"), arguments, keywords) if chain := _chain(owner):
            listed = [key for each in arguments if isinstance(each, ast.Dict) for key in each.keys]
            keys = [key.value for key in listed if isinstance(key, ast.Constant)] + [each.arg for each in keywords]
            yield from ((*chain, Subscript(key)) for key in keys if key is not None)


def _called_for_effect(node: ast.AST) -> Iterator[Lookups]:
    """Yield the functions that a statement calls or decorates with, if their names suggest that they configure."""
    called = [node.value.func] if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else []
    called += [getattr(each, "func", each) for each in getattr(node, "decorator_list", ())]
    return (chain for chain in map(_chain, called) if chain and _SETS_UP.search(str(chain[-1])))


class LibraryUses(NamedTuple):
    """What the cells have done to libraries so far."""

    imported: tuple[str, ...] = ()
    assigned: tuple[LibraryPath, ...] = ()
    called: tuple[LibraryPath, ...] = ()


class _CellReader:
    """Collects `LibraryUses` from the notebook's cells, parsing each cell only once."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._cells: set[str] = set()
        self._assigned: dict[str, dict[Lookups, None]] = {}  # by variable
        self._called: dict[str, dict[Lookups, None]] = {}
        self._imported: dict[str, None] = {}
        # For each imported variable (or "*"): the modules that it was imported from, with its name in each.
        self._imported_from: dict[str, set[tuple[str, str]]] = {}
        # Changes when `linecache` gains a cell.
        self._cache_mark: object = None
        # The last result of `read`, and a summary of what it was worked out from.
        self._reading, self._reading_mark = LibraryUses(), object()

    def read(self) -> LibraryUses:
        """Return what the cells have done to libraries. The same object is returned until that changes."""
        namespace = module_dict(sys.modules.get("__main__"))
        if (mark := (len(linecache.cache), next(reversed(linecache.cache), None))) != self._cache_mark:
            self._read_new_cells(namespace)
            self._cache_mark = mark
        variables = map(id, map(namespace.get, [*self._assigned, *self._called]))
        if (marks := (len(self._cells), len(sys.modules), *variables)) != self._reading_mark:
            reading = LibraryUses(
                imported=tuple(name for name in self._imported if is_library(sys.modules.get(name))),
                assigned=tuple(dict.fromkeys(self._locate(self._assigned, namespace))),
                called=tuple(dict.fromkeys(self._locate(self._called, namespace))),
            )
            self._reading, self._reading_mark = self._reading if reading == self._reading else reading, marks
        return self._reading

    def after_fork(self) -> None:
        """Replace the lock in a forked child, where the thread that may have held it no longer exists."""
        self.lock = threading.RLock()

    def _read_new_cells(self, namespace: dict[str, Any]) -> None:
        cells = dict(ipython_.cells())
        if isinstance(script := namespace.get("__file__"), str) and script not in self._cells:
            cells[script] = linecache.getlines(script)
        for file in [each for each in cells if each not in self._cells]:
            self._cells.add(file)
            self._read("".join(cells[file]))

    def _read(self, source: str) -> None:
        """Record the imports, assignments and configuring calls in one cell, including the code of its magics."""
        try:
            with cpython.ignoring_warnings():  # they were shown when the cell ran
                tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return
        for node in ast.walk(tree):
            for variable, *lookups in filter(None, _assigned_by(node)):
                self._assigned.setdefault(str(variable), {})[tuple(lookups)] = None
            for variable, *lookups in _called_for_effect(node):
                self._called.setdefault(str(variable), {})[tuple(lookups)] = None
            match node:
                case ast.ImportFrom(str(module), names):
                    for each in names:
                        self._imported_from.setdefault(each.asname or each.name, set()).add((module, each.name))
                        self._imported.update(dict.fromkeys((module, f"{module}.{each.name}")))
                case ast.Import(names):
                    for each in names:
                        self._imported_from.setdefault(each.asname or each.name, set()).add((each.name, ""))
                        self._imported[each.name] = None
                case ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), [*_, ast.Constant(str(body))]):
                    self._read(body)

    def _locate(self, found: dict[str, dict[Lookups, None]], namespace: dict[str, Any]) -> Iterator[LibraryPath]:
        """Turn lookups that start at notebook variables into library paths, dropping those that lead elsewhere."""
        for variable, chains in found.items():
            values = [namespace.get(variable), sys.modules.get(variable)]
            for module, name in self._imported_from.get(variable, ()):  # the import may be inside a function
                values.append(module_dict(sys.modules.get(module)).get(name) if name else sys.modules.get(module))
            for start in {self._place_of(variable, value) for value in values}:
                if start is None:
                    continue
                places = (_from_last_module(start, lookups) for lookups in chains)
                yield from (place for place in places if not _LEFT_ALONE.match(str(place)))

    def _place_of(self, variable: str, value: Any) -> LibraryPath | None:
        """Return where a worker finds the same object by importing a library, or None if there is no such path."""
        if issubclass(type(value), ModuleType):
            return LibraryPath(value.__name__, ()) if is_library(value) else None
        is_definition = issubclass(type(value), type | FunctionType)
        if is_definition and is_importable(value) and is_library(sys.modules[value.__module__]):
            return LibraryPath(value.__module__, tuple(value.__qualname__.split(".")))
        if value is None:
            return None
        home = str(type(value).__module__)
        named = [*self._imported_from.get(variable, ()), *((m, variable) for m, _ in self._imported_from.get("*", ()))]
        for module in {home, home.partition(".")[0]} - {"builtins"}:
            attributes = list(module_dict(sys.modules.get(module)).items())
            named += [(module, name) for name, each in attributes if each is value]
        for module, name in named:
            if module_dict(sys.modules.get(module)).get(name) is value and is_library(sys.modules[module]):
                return LibraryPath(module, (name,))
        return None


def _from_last_module(start: LibraryPath, lookups: Lookups) -> LibraryPath:
    """Return the path that the lookups lead to, starting from the innermost module on it.

    `PIL.Image.MAX_IMAGE_PIXELS` must start at `PIL.Image`, since importing `PIL` alone does not create `Image`.
    """
    module, rest = start.module, (*start.lookups, *lookups)
    while len(rest) > 1 and is_library(inner := module_dict(sys.modules.get(module)).get(str(rest[0]))):
        module, rest = inner.__name__, rest[1:]  # type: ignore[union-attr]
    return LibraryPath(module, rest)


_reader = _CellReader()
system.processes.on_fork(_reader.after_fork)


def read() -> LibraryUses:
    """Return what the notebook's cells have imported, and assigned and called inside libraries, so far."""
    with _reader.lock:
        return _reader.read()


def values_at(places: Iterable[LibraryPath]) -> dict[LibraryPath, Any]:
    """Return the current value at each path, leaving out paths that do not exist.

    These are the library settings and registries that workers are then given.
    """
    found = {}
    for place in places:
        with suppress(Exception):  # the statement has not run
            found[place] = place.value()
    return found
