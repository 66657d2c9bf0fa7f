"""Reducers for the types that need only a few lines, where the plain pickler would fail or do harm."""

import _thread
import builtins
import functools
import gc
import importlib
import io
import os
import random
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import dill

from parallel_magics.transfer import generators
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.attributes import attributes_of, content_of
from parallel_magics.transfer.kinds import all_flat, by_type
from parallel_magics.transfer.origin import is_importable, is_importable_module, is_users, module_dict
from parallel_magics.transfer.recipes import Recipe, Refused, call, with_state
from parallel_magics.transfer.reducers import handles, rebuild, whole

Reducer = Callable[[Any], Recipe | None]  # None leaves the object to the pickler

_MOST_ENTRIES = 1000  # an `lru_cache` with more entries than this is sent empty
_PLAIN_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
DICT_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())


def attribute_of(module: str, name: str) -> Recipe:
    """Return a recipe that unpickles to the receiver's own `module.name`."""
    return getattr, (call(importlib.import_module, module), name)


def by_dill(obj: object) -> Recipe:
    """Return a recipe that uses dill, for the interpreter's nameless types and descriptors, which hold no user data."""
    return dill.loads, (dill.dumps(obj),)


def refuse(what: str, cure: str | None = None) -> Reducer:
    """Return a reducer that always raises `Refused` with this description and advice."""

    def reducer(_: object) -> Recipe:
        raise Refused(what, cure)

    return reducer


def reduce_file(file: Any) -> Recipe | None:
    """Send stdout and stderr as the receiver's own, and a plain file as one to reopen."""
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return attribute_of("sys", name)
    return handles.reduce_file(file) if isinstance(file, _PLAIN_FILES) else None


def reduce_random(generator: object) -> Recipe | None:
    """Send a library's global random generator as the receiver's own, which is seeded for each item."""
    for module, function in (("random", "random"), ("numpy.random", "rand")):
        if generator is getattr(getattr(sys.modules.get(module), function, None), "__self__", None):
            return _owner_of, (module, function)
    if place := generators.of_libraries().get(id(generator)):
        return attribute_of(*place)
    if isinstance(generator, random.SystemRandom):
        return type(generator), ()
    is_users_subclass = is_users(type(generator)) and whole.pickling_library(type(generator))
    return whole.reduce(generator) if is_users_subclass else None  # the base class's pickle has only the state


def _owner_of(module: str, function: str) -> Any:
    """Return the global random generator of which a function such as `random.random` is a bound method."""
    return getattr(importlib.import_module(module), function).__self__


def reduce_sentinel(marker: object) -> Recipe | None:
    """Send a module's sentinel as the receiver's own, since code compares sentinels by identity."""
    homes = ["dataclasses"] if type(marker).__module__ == "dataclasses" else list(sys.modules)
    for module in homes:
        attributes = module_dict(sys.modules.get(module))
        if id(marker) in map(id, list(attributes.values())) and is_importable_module(module):
            return attribute_of(module, next(name for name, value in attributes.items() if value is marker))
    return None


@by_type
def has_markers(cls: type) -> bool:
    """Return whether a library's class looks as if its instances are stateless sentinels, such as for "no value"."""
    is_bare = vars(cls).keys().isdisjoint(("__new__", "__init__", "__reduce__", "__reduce_ex__"))
    return is_bare and cls.__bases__ == (object,) and is_importable(cls)


def reduce_marker(marker: object) -> Recipe | None:
    """Send a stateless instance that is a global of its class's module as the receiver's own, to keep its identity."""
    module = type(marker).__module__
    names = () if attributes_of(marker) else [n for n, v in module_dict(sys.modules[module]).items() if v is marker]
    return attribute_of(module, names[0]) if names else None


def reduce_builtin(function: Any) -> Recipe | None:
    """Send a C function that the notebook has replaced in its module, by looking its name up in the receiver.

    Pickle would refuse it, since that name now gives another object here.
    """
    owner = function.__self__
    if owner is builtins or not isinstance(owner, types.ModuleType) or is_importable(function):
        return None
    return attribute_of(function.__module__, function.__name__)  # the notebook has wrapped it


def reduce_method(method: types.MethodType) -> Recipe | None:
    """Send a bound method as its object and function, unless looking up its name is sure to give the same method.

    The name gives another method if `super()` found this one, or if the class has replaced it since.
    """
    owner, function = method.__self__, method.__func__
    named = getattr(owner, getattr(function, "__name__", ""), None)
    if is_importable(type(owner)) and not isinstance(owner, type) and getattr(named, "__func__", None) is function:
        return None
    if isinstance(owner, type) and is_importable(owner) and named == method:
        return None
    return _bind, (owner, function)


def _bind(owner: object, function: Any) -> types.MethodType:
    """Rebuild a bound method that `reduce_method` sent."""
    return types.MethodType(function, owner)


def reduce_cached_function(function: Any) -> Recipe | None:
    """Send an `lru_cache` function, with its cached results if they are few and plain.

    Computing them again in a worker could give other values, since the data that they came from may have changed.
    """
    if is_importable(function):
        return None
    settings = function.cache_parameters()
    return _cache, (function.__wrapped__, settings["maxsize"], settings["typed"], entries_to_send(function))


def entries_to_send(function: Any) -> tuple[tuple[Any, Any], ...]:
    """Return the keys and results of an `lru_cache` function that workers get with it."""
    is_small = 0 < function.cache_info().currsize <= _MOST_ENTRIES and not function.cache_parameters()["typed"]
    entries = cpython.cached_entries(function).items() if is_small else ()
    return tuple((key, value) for key, value in entries if all_flat([key]) and _is_small_data(value))


def _is_small_data(value: Any) -> bool:
    """Return whether a cached result is plain data. A cached model or connection should be made in each worker."""
    return all_flat([value]) or (type(value) in (list, dict, set) and all_flat(content_of(value)))


def _cache(function: Any, maxsize: int | None, typed: bool, entries: tuple[Any, ...]) -> Any:
    """Rebuild an `lru_cache` function that answers from `entries` before it calls `function`."""
    known = dict(entries)

    def recalled(*arguments: Any, **keywords: Any) -> Any:
        key = cpython.cache_key(arguments)
        return known.pop(key) if not keywords and key in known else function(*arguments, **keywords)

    return functools.update_wrapper(functools.lru_cache(maxsize, typed)(recalled if known else function), function)


def reduce_single_dispatch(function: Any) -> Recipe:
    """Send a `functools.singledispatch` function as its default and its registered implementations."""
    return with_state(functools.singledispatch, (function.__wrapped__,), _register, tuple(function.registry.items()))


def _register(function: Any, registry: tuple[tuple[type, Any], ...]) -> None:
    """Register in the receiver the implementations that `reduce_single_dispatch` has sent."""
    for cls, implementation in registry:
        function.register(cls, implementation)


def reduce_type_variable(variable: Any) -> Recipe | None:
    """Send a type variable that the receiver cannot import, such as the notebook's, as a new one like it."""
    if getattr(sys.modules.get(variable.__module__), variable.__name__, None) is variable and (
        is_importable_module(variable.__module__)
    ):
        return None
    keywords = {name: getattr(variable, f"__{name}__", None) for name in ("bound", "covariant", "contravariant")}
    cls: Any = type(variable)
    make = functools.partial(cls, **{name: value for name, value in keywords.items() if value})
    return make, (variable.__name__, *getattr(variable, "__constraints__", ()))


def reduce_type_alias(alias: Any) -> Recipe | None:
    """Send the alias of a `type` statement by its value, unless the receiver can import it."""
    if is_importable_module(alias.__module__):
        return None
    cls: Any = type(alias)
    return functools.partial(cls, type_params=alias.__type_params__), (alias.__name__, alias.__value__)


def reduce_font(font: Any) -> Recipe | None:
    """Send a Pillow font that was loaded from a file object, as the default font is, by its bytes.

    Pillow's own pickle would hold the file object, which has already been read to its end.
    """
    if not hasattr(font, "font_bytes"):
        return None
    return type(font), (call(io.BytesIO, font.font_bytes), font.size, font.index, font.encoding, font.layout_engine)


def reduce_mpmath_context(context: object) -> Recipe | None:
    """Send one of mpmath's three global contexts as the receiver's own, which is given the kernel's precision.

    mpmath's functions are bound to these contexts.
    """
    names = [name for name in ("mp", "fp", "iv") if getattr(sys.modules["mpmath"], name) is context]
    return attribute_of("mpmath", names[0]) if names else None


def reduce_weak_reference(reference: weakref.ref[Any]) -> Recipe:
    target = reference()
    return weakref.ref, (set() if target is None else target,)  # a dead reference: the new set is freed at once


def reduce_weak_mapping(mapping: Any) -> Recipe:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def reduce_dict_view(view: Any) -> Recipe:
    """Send a dict's `keys()`, `values()` or `items()` as the same view of a copy of the dict. `--keep` digests that."""
    method = type(view).__name__.rpartition("_")[2]
    return _call_method, (call(dict, tuple(view.mapping.items())), method)


def reduce_live_view(view: Any) -> Recipe:
    """Send a dict's view or read-only proxy with the dict itself, so that it follows changes to that dict."""
    [mapping] = gc.get_referents(view)
    if type(view) is types.MappingProxyType:
        return reduce_mapping_proxy(view) if "__doc__" in mapping else (_read_only, (mapping,))  # a class's is copied
    return getattr(dict, type(view).__name__.rpartition("_")[2]), (mapping,)


def _call_method(owner: object, name: str) -> Any:
    """Rebuild a view that `reduce_dict_view` sent, by calling `keys`, `values` or `items` on the copy."""
    return getattr(owner, name)()


def reduce_mapping_proxy(proxy: Any) -> Recipe:
    return _read_only, (dict(proxy),)


def _read_only(mapping: dict[Any, Any]) -> Any:
    """Rebuild a mapping proxy. Recipes name this function, because pickle cannot find that type by name."""
    return types.MappingProxyType(mapping)


def reduce_memoryview(view: memoryview) -> Recipe | None:
    if view.format != "B" or view.ndim != 1:
        return None
    return memoryview, (view.tobytes() if view.readonly else bytearray(view),)


def reduce_environment(environ: object) -> Recipe:
    """Send `os.environ` as the receiver's own, since a copy would not be tied to its process."""
    return attribute_of("os", "environ" if environ is os.environ else "environb")


def reduce_new_type(new: Any) -> Recipe | None:
    return None if is_importable(new) else (typing.NewType, (new.__name__, new.__supertype__))


def reduce_lock(lock: object) -> Recipe:
    """Send a thread lock as a new, unlocked one, which is not shared with the sender."""
    return _lock, ("RLock" if type(lock) is _thread.RLock else "lock",)


def _lock(kind: str) -> Any:
    """Make the new lock for `reduce_lock` in the receiver."""
    return _thread.RLock() if kind == "RLock" else _thread.allocate_lock()


def reduce_property(descriptor: property) -> Recipe:
    parts = descriptor.fget, descriptor.fset, descriptor.fdel, descriptor.__doc__
    state = tuple(getattr(descriptor, "__dict__", {}).items())
    return with_state(_make_property, (type(descriptor), *parts), rebuild.fill, (state, None))


def _make_property(cls: type[property], *parts: Any) -> property:
    """Rebuild a property that `reduce_property` sent, without running a subclass's own constructor."""
    descriptor = property.__new__(cls)
    property.__init__(descriptor, *parts)
    return descriptor
