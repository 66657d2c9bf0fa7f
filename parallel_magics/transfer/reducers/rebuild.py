"""Makes functions and classes from their parts, in the process that receives them."""

import abc
import builtins
import functools
import importlib
import linecache
import marshal
from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import dill

from parallel_magics.transfer import scope, tokens
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.tokens import Token

Pairs = tuple[tuple[str, Any], ...]


@functools.lru_cache(maxsize=4096)
def code(blob: bytes) -> CodeType:
    """Load a code object, and register its cell's source for tracebacks and `inspect`."""
    sent, source = dill.loads(blob)
    loaded: CodeType = marshal.loads(sent) if isinstance(sent, bytes) else sent
    if source:
        name = loaded.co_filename
        linecache.cache.setdefault(name, (len(source), None, source.splitlines(keepends=True), name))
    return loaded


def module_globals(name: str) -> dict[str, Any]:
    """Import a module and return its globals, for a rebuilt function that belongs to it."""
    return vars(importlib.import_module(name))


def own_globals(name: str | None) -> dict[str, Any]:
    """Return new globals for functions whose module cannot be imported. Unpickling adds the values they use."""
    return {"__name__": name, "__builtins__": builtins}


def function(blob: bytes, home: dict[str, Any], closure: tuple[CellType, ...] | None, token: Token) -> Any:
    """Make a function with `home` as its globals, and register it under the `token` that identifies the original."""
    made = FunctionType(code(blob), home, closure=closure)
    tokens.adopt(made, token)
    return made


def fill(target: object, state: tuple[Pairs, object]) -> None:
    """Set the attributes in `state[0]`. `state[1]` is only there for the side effects of unpickling it."""
    for name, value in state[0]:
        setattr(target, name, value)


def cell() -> CellType:
    """Make an empty closure cell. Recipes name this function, because pickle cannot find `CellType` by name."""
    return CellType()


def module(name: str) -> ModuleType:
    """Make an empty module in place of one that cannot be imported. Its attributes are filled in afterwards."""
    return ModuleType(name)


def _native(meta: type, name: str) -> Any:
    """Return a metaclass's built-in method, skipping overrides in Python, which ran when the class was defined."""
    for base in meta.__mro__:
        method = vars(base).get(name)
        if method is not None and not isinstance(method, FunctionType | staticmethod):
            return method
    raise AttributeError(name)


@contextmanager
def _no_subclass_hook(bases: tuple[type, ...]) -> Iterator[None]:
    """Silence `__init_subclass__`: its keywords are lost, and its effects arrive with the attributes."""
    name = "__init_subclass__"
    hooks = {owner: vars(owner).get(name) for base in bases for owner in base.__mro__}
    hooks = {owner: hook for owner, hook in hooks.items() if isinstance(hook, classmethod)}
    try:
        for owner in hooks:
            set_class_attribute(owner, name, classmethod(lambda _: None))
        yield
    finally:
        for owner, hook in hooks.items():
            set_class_attribute(owner, name, hook)


def empty_class(meta: type, name: str, bases: tuple[type, ...], body: Pairs, token: Token) -> Any:
    """Create a class without running its metaclass's Python code, or reuse an earlier job's if the scope allows."""
    if scope.current.get().reuse_classes and (earlier := tokens.find(token)) is not None:
        return earlier
    with _no_subclass_hook(bases):
        made = _native(meta, "__new__")(meta, name, bases, dict(body))
    _native(meta, "__init__")(made, name, bases, dict(body))
    if issubclass(meta, abc.ABCMeta):
        cpython.init_abc(made)
    tokens.adopt(made, token)
    return made


def set_class_attribute(cls: type, name: str, value: object) -> None:
    """Set an attribute of a class, bypassing any `__setattr__` that its metaclass defines in Python."""
    _native(type(cls), "__setattr__")(cls, name, value)


def fill_class(cls: type, attributes: Pairs) -> None:
    """Set the attributes of a class from `empty_class`, unless the scope says to keep those that it has."""
    for name, value in () if cls in scope.current.get().kept_classes else attributes:
        set_class_attribute(cls, name, value)


def enum_member(cls: Any, name: str, mixin: Any, arguments: tuple[Any, ...]) -> Any:
    """Return an enum's member if it exists, or else make a bare one, whose attributes are filled in afterwards."""
    earlier = cpython.enum_members(cls)  # a reused class keeps its members
    return earlier[name] if name in earlier else mixin.__new__(cls, *arguments)


def update_dict(target: object, attributes: Pairs) -> None:
    """Fill in a rebuilt object's attributes directly, without running any `__setattr__`."""
    vars(target).update(attributes)
