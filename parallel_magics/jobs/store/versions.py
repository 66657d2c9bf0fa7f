"""Computes the version of a function or loop: a digest of its code, with every helper and value that this reaches."""

import dis
import functools
import importlib
import importlib.util
import sys
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

from parallel_magics.jobs.store.digests import Digester, digest
from parallel_magics.jobs.store.parts import is_written_by_user
from parallel_magics.jobs.store.wrappers import has_settings, settings_of
from parallel_magics.transfer.adapters import cpython, ipython_
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.names import (
    Names,
    changed_in_place,
    globals_needed,
    names_in,
    nested_code,
    strings_in,
)
from parallel_magics.transfer.origin import code_of, is_library_file, is_users, module_dict, own_file
from parallel_magics.transfer.reducers.common import entries_to_send
from parallel_magics.transfer.shared import library_tables
from parallel_magics.transfer.tracking.attachments import is_accessor

_FEW_ENTRIES = 16  # a cache with more is a growing table of answers, for which no object should be made again
ROOT = ""  # the name of the part that is the function or the loop's code itself
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "getmembers"})


@functools.lru_cache(maxsize=1024)
def _imports(code: CodeType) -> list[tuple[str, tuple[str, ...]]]:
    """Return each module that the code imports, with leading dots if relative, and the names imported from it."""
    found = []
    for part in nested_code(code):
        steps = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found.append(("." * level.argval + step.argval, names.argval or ()))
    return found


def _is_own_package(name: str) -> bool:
    """Return whether this top-level package is the user's own and not a library, without importing it."""
    if own_file(sys.modules.get(name)):
        return True
    spec = importlib.util.find_spec(name)
    places = spec and ([spec.origin] if spec.has_location else list(spec.submodule_search_locations or ()))
    return any(not is_library_file(str(place)) for place in places or ())


def _own_imports(code: CodeType, package: str | None) -> Iterator[ModuleType]:
    """Import and yield the user's own modules that the code imports, as a serial run would import them too."""
    for written, names in _imports(code):
        with suppress(Exception):  # a failing import is raised by the item itself, if it gets that far
            name = importlib.util.resolve_name(written, package)
            if _is_own_package(top := name.partition(".")[0]):
                importlib.__import__(name, fromlist=names)
                yield from (sys.modules[top], sys.modules[name])


def _is_ipythons(name: str, home: Mapping[str, Any]) -> bool:
    """Return whether this variable is IPython's wrapper of `open`, which differs between its versions."""
    return name == "open" and ipython_.is_ipythons_open(home[name])


def _is_own(module: ModuleType) -> bool:
    """Return whether the module is the user's own, or the notebook itself, and not a library."""
    attributes = module_dict(module)
    if attributes.get("__file__") is None and "__path__" in attributes:  # a folder with no __init__.py
        return not all(map(is_library_file, attributes["__path__"]))
    return own_file(module) is not None or attributes.get("__name__") == "__main__"


class Version:
    """The digests of a function or loop and of each value that it reaches, under which its results are stored.

    Each such value is one "part". A part is named after its variable, so that a message can say what has changed.
    """

    def __init__(
        self, root: object, namespace: dict[str, Any], local: Collection[str] = (), own: Mapping[str, Any] | None = None
    ) -> None:
        """Start a version from `root`, the function or the loop's code.

        The `local` variables are set while the work runs, so their present values do not count. `own` has the variables
        that only a loop's own code sees, such as the locals of its function. They count under the same names as if they
        were in the namespace.
        """
        self._namespace, self._local, self._digester = namespace, local, Digester()
        self._own = {} if own is None else own
        # The variables as the loop sees them.
        self.variables: Mapping[str, Any] = ChainMap(cast(dict[str, Any], self._own), namespace)
        self.values: dict[str, Any] = {}
        self.parts: dict[str, bytes] = {}
        self.details: dict[str, bytes] = {}  # by part, the digest of what its main digest omits; see `details.py`
        self.seen, self.sentinels, self.opaque = self._digester.seen, self._digester.sentinels, self._digester.opaque
        self.assigned: list[tuple[dict[str, Any], str]] = []  # the globals that its functions assign, with their homes
        self._waiting: dict[str, Any] = {ROOT: root}
        self._modules: dict[str, dict[str, Any]] = {}
        self.words: set[str] = set()  # the identifiers that the code mentions
        self.strings: set[str] = set()

    def add(self, values: Mapping[str, object]) -> None:
        """Queue these named values as further parts, for `complete` to digest."""
        for name, value in values.items():
            while name in self.values and self.values[name] is not value:  # a module was loaded twice
                name += "'"
            if name not in self.values:
                self._waiting[name] = value

    def add_code(self, code: CodeType, names: Names) -> None:
        """Add the variables that a loop's own code reads."""
        read = self._read_code(code, self.variables, names)
        self.add({name: self.variables[name] for name in read if name not in self._local})

    def _read_code(self, code: CodeType, home: Mapping[str, Any], names: Names) -> list[str]:
        """Note the code's identifiers, strings and imports, and return the variables of `home` that it may read."""
        self.strings |= (strings := set(strings_in(code)))
        self.words |= names.mentioned | set(filter(str.isidentifier, strings))
        for module in _own_imports(code, home.get("__package__")):
            self._modules[module.__name__] = vars(module)
        return [name for name in globals_needed(names, home) if not _is_ipythons(name, home)]

    def _add_globals(self, names: Collection[str], home: dict[str, Any]) -> None:
        """Queue these globals of `home` as parts: the notebook's by their names, and others as `module.name`."""
        if home is self._namespace:
            self.add({name: home[name] for name in names if name not in self._local and name not in self._own})
            names = [name for name in names if name in self._own]  # the loop has another variable of that name
        self.add({f"{home.get('__name__')}.{name}": home[name] for name in names if name[:2] != "__"})

    def complete(self) -> bytes:
        """Digest every part and all that it reaches, and return the combined digest.

        Of a user's module, only the attributes that the code names count, unless the code uses reflection.
        """
        definitions = self._digester.definitions
        while self._waiting:
            name = min(self._waiting)
            self.values[name] = self._waiting.pop(name)
            self.parts[name] = self._digester.of(self.values[name])
            self._digester.texts.clear()
            if details := self._digester.take_details():
                self.details[name] = details
            while definitions:
                self._follow(definitions.pop())
            for attributes in [] if self._waiting else self._modules.values():
                is_open = not _REFLECTION.isdisjoint(self.words) and attributes is not self._namespace
                self._add_globals([name for name in attributes if is_open or name in self.words], attributes)
        return digest(b"".join(digest(name.encode()) + self.parts[name] for name in sorted(self.parts)))

    @property
    def detailed_parts(self) -> dict[str, bytes]:
        """The digests of the parts, with their details. A run's new records are filed under these."""
        return self.parts | {name: digest(self.parts[name] + each) for name, each in self.details.items()}

    @property
    def joined_details(self) -> bytes:
        """The digests of all the parts' details, for a key that must change with them as well as with `complete`."""
        return b"".join(self.details[name] for name in sorted(self.details))

    def complete_in_detail(self) -> bytes:
        """Like `complete`, but with the parts' details included in the digest."""
        return digest(self.complete() + self.joined_details)

    def of_wrappers(self) -> bytes:
        """Return the digest of the settings of the libraries' wrappers that the parts reach, or empty bytes if none.

        Call this after `complete`. The settings get a version of their own, so that the parts' digests stay the same.
        """
        inner, done = Version(None, self._namespace, self._local, self._own), set[int]()
        while new := [each for each in (*self._digester.wrappers, *inner._digester.wrappers) if id(each) not in done]:
            done.update(map(id, new))
            if settings := [settings_of(each) for each in new if has_settings(each)]:
                inner.add({f"settings {len(inner.values)}": settings})
                inner.complete()
        return inner.complete_in_detail() if inner.values else b""

    def _follow(self, definition: Any) -> None:
        """Queue the globals that a user's function reads, or note a user's module."""
        if isinstance(definition, FunctionType) and is_written_by_user(definition):
            code = code_of(definition)
            names = names_in(code)
            hooks = {name for name in names.read if name.startswith("_pm_")}
            home = definition.__globals__
            self.assigned += [(home, n) for n in names.written if home is not self._namespace or n not in self._local]
            self._add_globals(self._read_code(code, home, names._replace(read=names.read - hooks)), home)
        elif isinstance(definition, ModuleType) and _is_own(definition):
            self._modules[definition.__name__] = vars(definition)


def digest_of_inputs(function: object) -> bytes:
    """Return the digest of all that a function reaches, except the variables that it changes, such as a counter.

    `per_worker` makes its object again when this digest of the factory changes.
    """
    own = set[str]()
    for names in (names_in(code_of(each)) for each in callees([function]).functions):
        own |= names.written | changed_in_place(names)
    version = Version(function, vars(sys.modules["__main__"]), own)
    main = version.complete_in_detail()
    caches = (obj for obj, _ in version.seen.values() if type(obj) is cpython.CACHED_FUNCTION)
    sent = [entries for each in caches if 0 < len(entries := entries_to_send(each)) <= _FEW_ENTRIES]
    return main + version.of_wrappers() + Digester().of(sent)


def registered(patches: Mapping[str, object], namespace: dict[str, Any]) -> dict[str, bytes]:
    """Return one more part for a version: the user's code that libraries hold in tables or as accessors, if any."""
    tables = (table for table in library_tables().values() if isinstance(table, dict))
    found = [pair for table in tables for pair in table.items() if _holds_users_code(pair[1])]
    found += [pair for pair in patches.items() if is_accessor(pair[1])]
    return {"what is registered with libraries": Version(found, namespace).complete_in_detail()} if found else {}


def _holds_users_code(value: object) -> bool:
    """Return whether the value is or contains a function or class that the user has defined."""
    (digester := Digester()).of(value)
    return any(is_users(each) for each in digester.definitions if not isinstance(each, ModuleType))
