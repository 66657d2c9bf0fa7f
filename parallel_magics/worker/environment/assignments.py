"""What the notebook's cells have assigned inside libraries, such as `mpmath.mp.dps = 50`.

No list of settings is ever whole. So the cells' syntax says where to look, and what is there now is followed.
"""

import ast
import functools
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import ipython_
from parallel_magics.transfer.origin import is_importable, is_importable_module, module_dict, own_file
from parallel_magics.transfer.tracking.attachments import is_notebooks
from parallel_magics.transfer.tracking.changes import same_content

_ABSENT = object()
# These are followed in other ways, or belong to the process.
_LEFT_ALONE = re.compile(
    r"(sys|os|warnings|logging|builtins\.input|IPython|ipykernel|parallel_magics|multiprocess\w*|pandas\.options)\b"
    r"|.*\b(rcParams|renderers)\b"
)


class Key(NamedTuple):
    """A lookup by brackets. One by attribute is its name alone."""

    value: object


Lookups = tuple[str | Key, ...]


class Place(NamedTuple):
    """Somewhere inside a library."""

    module: str
    lookups: Lookups

    def __str__(self) -> str:
        return self.module + "".join(f".{each}" if type(each) is str else f"[{each[0]!r}]" for each in self.lookups)


def _look_up(owner: Any, lookup: str | Key) -> Any:
    return getattr(owner, lookup) if isinstance(lookup, str) else owner[lookup.value]


def _chain(node: ast.expr) -> Lookups:
    """A variable and the lookups from it. It is empty if a call or a computed key is among them."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(value, name) if before := _chain(value):
            return (*before, name)
        case ast.Subscript(value, ast.Constant(key)) if before := _chain(value):
            return (*before, Key(key))
    return ()


def _assigned_by(node: ast.AST) -> Iterator[Lookups]:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield _chain(node)
        case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]) if chain := _chain(owner):
            yield (*chain, name)
        case ast.Call(ast.Attribute(owner, "update"), arguments, keywords) if chain := _chain(owner):
            listed = [key for each in arguments if isinstance(each, ast.Dict) for key in each.keys]
            keys = [key.value for key in listed if isinstance(key, ast.Constant)] + [each.arg for each in keywords]
            yield from ((*chain, Key(key)) for key in keys if key is not None)


def _is_library(module: Any) -> bool:
    return is_importable_module(module_dict(module).get("__name__")) and not own_file(module)


class Finder:
    """Reads each cell once, and for each job gives the places that the cells assign, with their values."""

    def __init__(self) -> None:
        self._cells: set[str] = set()
        self._chains: dict[str, dict[Lookups, None]] = {}  # by variable
        self._imported_from: dict[str, set[tuple[str, str]]] = {}  # a variable, or "*": each module, and the name there
        self._cache_mark: object = None
        self._places: list[Place] = []
        self._values_mark: object = None

    def values(self) -> dict[Place, Any]:
        namespace = module_dict(sys.modules.get("__main__"))
        if (mark := (len(linecache.cache), next(reversed(linecache.cache), None))) != self._cache_mark:
            self._read_new_cells(namespace)
            self._cache_mark = mark
        if not self._chains:
            return {}
        if (
            marks := (len(self._cells), len(sys.modules), *map(id, map(namespace.get, self._chains)))
        ) != self._values_mark:
            self._places, self._values_mark = list(dict.fromkeys(self._locate(namespace))), marks
        found = {}
        for place in self._places:
            with suppress(Exception):  # the statement has not run
                found[place] = functools.reduce(_look_up, place.lookups, sys.modules[place.module])
        return {place: value for place, value in found.items() if not is_notebooks(value, namespace)}  # or a patch

    def _read_new_cells(self, namespace: dict[str, Any]) -> None:
        cells = dict(ipython_.cells())
        if isinstance(script := namespace.get("__file__"), str) and script not in self._cells:
            cells[script] = linecache.getlines(script)
        for file in [each for each in cells if each not in self._cells]:
            self._cells.add(file)
            self._read("".join(cells[file]))

    def _read(self, source: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # they were shown when the cell ran
                tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return
        for node in ast.walk(tree):
            for variable, *lookups in filter(None, _assigned_by(node)):
                self._chains.setdefault(str(variable), {})[tuple(lookups)] = None
            match node:
                case ast.ImportFrom(str(module), names):
                    for each in names:
                        self._imported_from.setdefault(each.asname or each.name, set()).add((module, each.name))
                case ast.Import(names):
                    for each in names:
                        self._imported_from.setdefault(each.asname or each.name, set()).add((each.name, ""))
                case ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), [*_, ast.Constant(str(body))]):
                    self._read(body)

    def _locate(self, namespace: dict[str, Any]) -> Iterator[Place]:
        for variable, chains in self._chains.items():
            values = [namespace.get(variable), sys.modules.get(variable)]
            for module, name in self._imported_from.get(variable, ()):  # a function may import it by itself
                values.append(module_dict(sys.modules.get(module)).get(name) if name else sys.modules.get(module))
            for start in {self._place_of(variable, value) for value in values}:
                if start is None:
                    continue
                places = (_from_last_module(start, lookups) for lookups in chains)
                yield from (place for place in places if not _LEFT_ALONE.match(str(place)))

    def _place_of(self, variable: str, value: Any) -> Place | None:
        """Where a worker finds the same object by importing a library."""
        if issubclass(type(value), ModuleType):
            return Place(value.__name__, ()) if _is_library(value) else None
        if issubclass(type(value), type) and is_importable(value) and _is_library(sys.modules[value.__module__]):
            return Place(value.__module__, tuple(value.__qualname__.split(".")))
        if value is None:
            return None
        home = str(type(value).__module__)
        named = [*self._imported_from.get(variable, ()), *((m, variable) for m, _ in self._imported_from.get("*", ()))]
        for module in {home, home.partition(".")[0]} - {"builtins"}:
            attributes = list(module_dict(sys.modules.get(module)).items())
            named += [(module, name) for name, each in attributes if each is value]
        for module, name in named:
            if module_dict(sys.modules.get(module)).get(name) is value and _is_library(sys.modules[module]):
                return Place(module, (name,))
        return None


def _from_last_module(start: Place, lookups: Lookups) -> Place:
    """In `PIL.Image.MAX_IMAGE_PIXELS`, a worker that has imported `PIL` has no `Image` yet."""
    module, rest = start.module, (*start.lookups, *lookups)
    while len(rest) > 1 and _is_library(inner := module_dict(sys.modules.get(module)).get(str(rest[0]))):
        module, rest = inner.__name__, rest[1:]  # type: ignore[union-attr]
    return Place(module, rest)


_first_values: dict[Place, object] = {}  # as this worker's own import left them


def assign(module: Any, place: Place, value: object, undo: ExitStack) -> None:
    """In a worker. Where the kernel has the library's own value, what a `per_worker` factory has set there stays."""
    owner, last, before = functools.reduce(_look_up, place.lookups[:-1], module), place.lookups[-1], _ABSENT
    with suppress(AttributeError, LookupError):
        before = _look_up(owner, last)
    if not (same_content(_first_values.setdefault(place, before), value) or same_content(before, value)):
        _put(owner, last, value)
        undo.callback(_put_back, owner, last, before)


def _put(owner: Any, lookup: str | Key, value: object) -> None:
    if isinstance(lookup, str):
        setattr(owner, lookup, value)
    else:
        owner[lookup.value] = value


def _put_back(owner: Any, lookup: str | Key, value: object) -> None:
    with suppress(Exception):  # the next job need not fail for it
        if value is not _ABSENT:
            _put(owner, lookup, value)
        elif isinstance(lookup, str):
            delattr(owner, lookup)
        else:
            del owner[lookup.value]
