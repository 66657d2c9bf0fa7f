"""Describes functions and classes that cannot be imported, so that `rebuild` can make them again."""

import abc
import enum
import functools
import importlib
import marshal
import operator
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import dill

from parallel_magics.callbacks import do_nothing
from parallel_magics.transfer import scope, tokens
from parallel_magics.transfer.adapters import cpython, duckdb_, ipython_, pydantic_
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.names import Names, globals_needed, names_in, submodules
from parallel_magics.transfer.origin import code_of, is_importable, is_importable_module
from parallel_magics.transfer.recipes import Deferred, Recipe, call, with_state
from parallel_magics.transfer.reducers import rebuild

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__")
_CLASS_BODY = ("__module__", "__slots__", "__doc__", "__orig_bases__")  # needed to make the empty class
_BEHAVIOUR = (FunctionType, classmethod, staticmethod, property)


@functools.lru_cache(maxsize=4096)
def _code_blob(code: CodeType, filename: str) -> bytes:  # code from different cells can compare equal
    """Serialize a code object with the source of its cell, for `rebuild.code`."""
    source = ipython_.cell_source(filename) or ""
    known_to_dill = sys.version_info < (3, 15)  # dill reads `co_lnotab`, which Python 3.15 removed
    with cpython.ignoring_warnings():  # dill changes the filters
        return bytes(dill.dumps((code if known_to_dill else marshal.dumps(code), source)))


def reduce_code(code: CodeType) -> Recipe:
    return rebuild.code, (_code_blob(code, code.co_filename),)


def reduce_cell(cell: CellType) -> Recipe:
    """Send a closure's cell empty and fill it afterwards, since its content may refer back to it."""
    try:
        return with_state(rebuild.cell, (), rebuild.fill, ((("cell_contents", cell.cell_contents),), None))
    except ValueError:  # not assigned yet
        return rebuild.cell, ()


class Definitions:
    """The reducers for the functions, classes and modules of one pickle, with a record of the names that they use.

    `claim(name)` is asked about each notebook variable that the code names, and says whether this pickle should include
    it. Each is written straight after the definition that needs it, since unpickling an instance may already run its
    methods.
    """

    def __init__(self, namespace: dict[str, Any], own: dict[str, Any], claim: Callable[[str], bool]) -> None:
        self.namespace = namespace
        self._variables: Mapping[str, Any] = ChainMap(own, namespace) if own else namespace
        self.modules: set[str] = set()  # the modules that the pickle refers to
        self.mentioned: set[str] = set()  # every name in its code
        self.imported: set[str] = set()  # the modules that its code imports
        self.read: set[str] = set()  # the globals that its code reads
        self.written: set[str] = set()  # the globals that its code rebinds
        self.kernel_state: str | None = None  # why its code must run in the kernel, if it must
        self.has_unknown_pickle = False  # an unfamiliar library pickled an object, and may have dropped a part
        # Told of each top-level value before it is pickled, for `Flattener.allow`.
        self.on_root: Callable[[list[object]], None] = do_nothing
        self._claim = claim
        # By id: a placeholder for each dict of globals that cannot be imported.
        self._homes: dict[int, Deferred] = {}
        self._open: list[type] = []  # classes that are not filled yet
        self._waiting: list[str] = []  # variables that may hold instances of those

    def release(self) -> None:
        """Drop the references to the pickler, but keep what was learnt about modules and names."""
        del self._claim, self.on_root

    def module(self, module: ModuleType) -> Recipe:
        """Return a recipe that imports the module or, if it cannot be imported, rebuilds it from its attributes."""
        name = module.__name__
        if vars(module) is self.namespace:
            return importlib.import_module, ("__main__",)
        if is_importable_module(name):
            self.modules.add(name)
            return importlib.import_module, (name,)
        attributes = tuple(pair for pair in vars(module).items() if not pair[0].startswith("__"))
        return with_state(rebuild.module, (name,), rebuild.update_dict, attributes)

    def function(self, function: FunctionType) -> Recipe | None:
        """Return a recipe that rebuilds a function with the globals that it uses, or None if it is importable."""
        home = function.__globals__
        if home is not self.namespace and is_importable(function):
            self.modules.add(function.__module__)
            return None
        attributes = [(name, getattr(function, name)) for name in _FUNCTION_ATTRIBUTES]
        if function.__kwdefaults__:
            attributes.append(("__kwdefaults__", function.__kwdefaults__))
        if annotations := cpython.annotations(function):
            attributes.append(("__annotations__", call(dict, tuple(annotations.items()))))
        code = code_of(function)
        place, needs = self._home(home, names_in(code))
        arguments = _code_blob(code, code.co_filename), place, function.__closure__, tokens.token_of(function)
        return with_state(rebuild.function, arguments, rebuild.fill, ((*attributes, *vars(function).items()), needs))

    def _home(self, home: dict[str, Any], names: Names) -> tuple[Deferred, object]:
        """Return a placeholder for a function's globals, and an object whose unpickling fills them."""
        if home is self.namespace:
            return call(scope.namespace), self.needs(names)
        name = home.get("__name__")
        if is_importable_module(name) and vars(sys.modules[str(name)]) is home:
            self.modules.add(str(name))
            return call(rebuild.module_globals, name), None
        place = self._homes.setdefault(id(home), call(rebuild.own_globals, name))
        needed = globals_needed(names, home)
        values = tuple(call(operator.setitem, place, key, home[key]) for key in needed)
        return place, (values, self._submodules([home[key] for key in needed], names))

    def needs(self, names: Names) -> object:
        """Return an object whose unpickling sets the variables and imports the submodules that `names` need."""
        self.mentioned |= names.mentioned
        self.imported |= names.imported
        self.read |= names.read
        self.written |= names.written
        needed = globals_needed(names, self._variables)
        # Leave out IPython's wrapper of `open`, since each worker would import IPython to unpickle it.
        if "open" in needed and ipython_.is_ipythons_open(self._variables["open"]):
            needed.remove("open")
        self.kernel_state = self.kernel_state or duckdb_.kernel_state(needed, names.attributes, self.namespace)
        variables = tuple(self.variable(name) for name in needed)
        return variables, self._submodules([self._variables[name] for name in needed], names)

    def _submodules(self, values: list[object], names: Names) -> tuple[ModuleType, ...]:
        """Return the submodules that the code reaches as attributes, such as `scipy.stats`, for a worker to import."""
        modules = [value for value in values if isinstance(value, ModuleType)]
        return tuple(child for module in modules for child in submodules(module, names.mentioned))

    def variable(self, name: str) -> Deferred:
        """Return a placeholder that sets a variable in the receiver, postponed if a class is still being pickled."""

        def recipe() -> Recipe:
            value = self._variables[name]
            if self._open and type(value) not in ATOMS and not isinstance(value, ModuleType | FunctionType):
                self._waiting.append(name)
            elif self._claim(name):
                self.on_root([value])
                return scope.set_variable, (name, value)
            return do_nothing, ()

        return Deferred(recipe)

    def class_(self, cls: type) -> Recipe:
        """Return a recipe that creates the class empty and then fills it, so that its attributes may refer to it."""
        self._open.append(cls)
        own = pydantic_.without_surroundings(cpython.class_attributes(cls))
        body: list[tuple[str, object]] = [(name, own.pop(name)) for name in _CLASS_BODY if name in own]
        body.append(("__qualname__", cls.__qualname__))
        behaviour: list[tuple[str, object]] = []
        data: list[tuple[str, object]] = []
        for name, value in own.items():
            if not isinstance(value, GetSetDescriptorType | MemberDescriptorType) or value.__objclass__ is not cls:
                (behaviour if isinstance(value, _BEHAVIOUR) else data).append((name, value))
        virtual = cpython.virtual_subclasses(cls) if isinstance(cls, abc.ABCMeta) else []
        fillings = (
            call(rebuild.fill_class, cls, tuple(behaviour)),  # first, as the data may hold instances
            call(rebuild.fill_class, cls, tuple(data)),
            tuple(call(abc.ABCMeta.register, cls, subclass) for subclass in virtual),
            Deferred(lambda: self._close(cls)),
        )
        arguments = type(cls), cls.__name__, cls.__bases__, tuple(body), tokens.token_of(cls)
        return with_state(rebuild.empty_class, arguments, do_nothing, fillings)

    def _close(self, cls: type) -> Recipe:
        """Mark a class as fully pickled, and write the variables that were waiting for it."""
        self._open.remove(cls)
        waiting, self._waiting = self._waiting, []
        return do_nothing, tuple(self.variable(name) for name in waiting)

    def enum_member(self, member: enum.Enum) -> Recipe | None:
        """Reduce a member of an enum that is itself being pickled, so that the enum's `__new__` does not run."""
        cls = type(member)
        if cls not in self._open:
            return None
        mixin = cpython.enum_mixin(cls)
        arguments = mixin.__getnewargs__(member) if hasattr(mixin, "__getnewargs__") else ()
        state = tuple(vars(member).items())
        return with_state(rebuild.enum_member, (cls, member.name, mixin, arguments), rebuild.update_dict, state)
