"""Finds the user's own functions that some code may call, judging by the names that it mentions."""

import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_magics.transfer.adapters.instances import attribute_values
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.names import attribute_words, names_in, strings_in
from parallel_magics.transfer.origin import code_of, is_users, module_dict, own_file

_SAMPLE = 16  # how many of a container's elements are examined
_MOST_OBJECTS = 2000
_COMPILERS = ("numba", "jax", "tensorflow", "torch", "joblib")  # their wrappers read the code that they wrap
# The special methods that an existing instance is not assumed to run unless some code names them.
_NEVER_IMPLIED = ("__init__", "__post_init__", "__new__", "__del__", "__enter__", "__exit__", "__repr__", "__str__")


class Caller:
    """Base class for our objects that hold and call the user's functions. `callees` looks inside them."""


@dataclass
class Callees:
    """The user's functions that some code may call, with the names and string constants that they use."""

    functions: list[FunctionType] = field(default_factory=list)
    words: set[str] = field(default_factory=set)  # globals, attributes and imports
    strings: set[str] = field(default_factory=set)
    of_modules: set[str] = field(default_factory=set)  # the words that only ever follow a module, as in `np.log`
    objects: list[Any] = field(default_factory=list)  # every object that the search visited
    scopes: list[tuple[CodeType, Mapping[str, Any]]] = field(default_factory=list)  # each code, with its globals

    def add_code(self, code: CodeType, variables: Mapping[str, Any]) -> None:
        """Add code that belongs to no function object, such as a loop's or a running generator's."""
        self.scopes.append((code, variables))
        self.words |= names_in(code).mentioned
        self.strings.update(strings_in(code))


def callees(roots: Iterable[object], words: Iterable[str] = ()) -> Callees:
    """Find the user's functions that can be reached from `roots`.

    `words` are the names used by the code that holds the roots. A method counts once some code mentions its name.
    """
    return _Walk(words).run(roots)


class _Walk:
    """The search behind `callees`, which follows names from function to function."""

    def __init__(self, words: Iterable[str]) -> None:
        self._found = Callees(words=set(words))
        # The words that are used other than as a module's attribute.
        self._plain_words = set(self._found.words)
        self._seen: dict[int, object] = {}
        self._unnamed: list[tuple[str, object]] = []  # methods and modules' members that no code has mentioned yet

    def run(self, roots: Iterable[object]) -> Callees:
        queue, found = list(roots), self._found
        while queue and len(self._seen) < _MOST_OBJECTS:
            for obj in queue:
                if type(obj) not in ATOMS and id(obj) not in self._seen and len(self._seen) < _MOST_OBJECTS:
                    self._seen[id(obj)] = obj
                    queue += self._parts(obj)
            queue = [obj for name, obj in self._unnamed if name in found.words]
            self._unnamed = [pair for pair in self._unnamed if pair[0] not in found.words]
        found.of_modules, found.objects = found.words - self._plain_words, list(self._seen.values())
        return found

    def _parts(self, obj: Any) -> Iterable[object]:
        """Return the objects to visit after `obj`."""
        kind = type(obj)
        if kind is FunctionType:
            return self._parts_of_function(obj)
        if kind in (list, tuple, dict):
            return itertools.islice(obj.values() if kind is dict else obj, _SAMPLE)
        if kind is functools.partial:
            return [obj.func, *obj.args, *obj.keywords.values()]
        if issubclass(kind, MethodType | classmethod | staticmethod):
            return [obj.__func__, getattr(obj, "__self__", None)]
        if issubclass(kind, property | functools.cached_property):
            return [getattr(obj, name, None) for name in ("fget", "fset", "func")]
        if issubclass(kind, ModuleType):
            self._unnamed += module_dict(obj).items() if own_file(obj) else ()
            return ()
        if issubclass(kind, type):
            return self._methods(obj, called=True)
        if is_users(kind) or issubclass(kind, Caller):
            return [*self._methods(kind, called=False), *attribute_values(obj)]
        is_compiled = str(kind.__module__).startswith(_COMPILERS)
        return [attributes_of(obj).get("__wrapped__")] if callable(obj) and not is_compiled else ()

    def _methods(self, cls: type, called: bool) -> Iterator[object]:
        """Yield the methods that can run without being named, and set the others aside until code mentions them.

        `called` means that the class itself was reached, so the code may make instances of it.
        """
        for base in filter(is_users, cls.__mro__):
            for name, value in vars(base).items():
                implied = name == "forward" or (name.startswith("__") and (called or name not in _NEVER_IMPLIED))
                if implied:
                    yield value
                else:
                    self._unnamed.append((name, value))

    def _parts_of_function(self, function: FunctionType) -> Iterator[object]:
        """Record a user's function, and yield the globals, defaults and closure values that it uses."""
        yield vars(function).get("__wrapped__")
        home, found = function.__globals__, self._found
        if not is_users_namespace(home):
            return
        code = code_of(function)
        names = names_in(code)
        found.functions.append(function)
        found.scopes.append((code, home))
        found.words |= names.mentioned
        found.strings.update(strings_in(code))
        self._plain_words |= attribute_words(names, home)
        yield from (home.get(name) for name in names.read)
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents


def is_users_namespace(home: Mapping[str, Any]) -> bool:
    """Return whether these are the globals of the notebook, or of one of the user's own modules."""
    return home.get("__name__") == "__main__" or own_file(sys.modules.get(str(home.get("__name__")))) is not None


def changes_itself(cls: type, method: str, depth: int = 3) -> bool:
    """Return whether a user's method visibly changes `self`, directly or by calling another of its methods.

    The planner then treats a call such as `agent.move()` as a change to `agent`.
    """
    function = inspect.getattr_static(cls, method, None) if is_users(cls) else None
    if not isinstance(function, FunctionType):
        return False
    names = names_in(code_of(function))
    return names.changes_own or (depth > 0 and any(changes_itself(cls, n, depth - 1) for n in names.own_attributes))
