"""Chooses how each sort of object crosses, where the plain pickler would fail or do harm."""

import _thread
import builtins
import dataclasses
import functools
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

from parallel_magics.transfer.adapters import cpython, fastcore_, multiprocessing_, numba_, numpy_, pint_, plum_, torch_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.origin import is_importable, is_importable_module, module_dict
from parallel_magics.transfer.recipes import Deferred, Recipe, Refused, call, with_state
from parallel_magics.transfer.reducers import handles, rebuild
from parallel_magics.transfer.reducers.definitions import reduce_cell, reduce_code
from parallel_magics.transfer.reducers.exceptions import reduce_exception

Reducer = Callable[[Any], Recipe | None]  # None leaves the object to the pickler

CACHED_FUNCTION = type(functools.lru_cache(abs))
_BY_INITARGS = "Pass it in the initargs of a pm.Pool, or use a multiprocessing.Manager."
_PLAIN_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def attribute_of(module: str, name: str) -> Recipe:
    """The receiver's own object of that name."""
    return getattr, (call(importlib.import_module, module), name)


def by_dill(obj: object) -> Recipe:
    """For the interpreter's own nameless types and descriptors, which hold no user data."""
    return dill.loads, (dill.dumps(obj),)


def _refuse(what: str, cure: str | None = None) -> Reducer:
    def reducer(_: object) -> Recipe:
        raise Refused(what, cure)

    return reducer


def _file(file: Any) -> Recipe | None:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return attribute_of("sys", name)
    return handles.reduce_file(file) if isinstance(file, _PLAIN_FILES) else None


def _random(generator: object) -> Recipe | None:
    """The generator behind a module's functions is the receiver's own, which is seeded for each item."""
    for module, function in (("random", "random"), ("numpy.random", "rand")):
        if generator is getattr(getattr(sys.modules.get(module), function, None), "__self__", None):
            return _owner_of, (module, function)
    return (type(generator), ()) if isinstance(generator, random.SystemRandom) else None


def _owner_of(module: str, function: str) -> Any:
    return getattr(importlib.import_module(module), function).__self__


def _sentinel(marker: object) -> Recipe | None:
    """Code compares these by identity, so one that belongs to a module must be the receiver's own."""
    homes = ["dataclasses"] if type(marker).__module__ == "dataclasses" else list(sys.modules)
    for module in homes:
        attributes = module_dict(sys.modules.get(module))
        if id(marker) in map(id, list(attributes.values())) and is_importable_module(module):
            return attribute_of(module, next(name for name, value in attributes.items() if value is marker))
    return None


def _builtin(function: Any) -> Recipe | None:
    owner = function.__self__
    if owner is builtins or not isinstance(owner, types.ModuleType) or is_importable(function):
        return None
    return attribute_of(function.__module__, function.__name__)  # the notebook has wrapped it


def _method(method: types.MethodType) -> Recipe | None:
    """By name, a method that `super()` found or the class has since replaced would be another one."""
    owner, function = method.__self__, method.__func__
    named = getattr(owner, getattr(function, "__name__", ""), None)
    if is_importable(type(owner)) and not isinstance(owner, type) and getattr(named, "__func__", None) is function:
        return None
    if isinstance(owner, type) and is_importable(owner) and named == method:
        return None
    return _bind, (owner, function)


def _bind(owner: object, function: Any) -> types.MethodType:
    return types.MethodType(function, owner)


def _cached_function(function: Any) -> Recipe | None:
    if is_importable(function):
        return None
    settings = function.cache_parameters()
    return _cache, (function.__wrapped__, settings["maxsize"], settings["typed"])


def _cache(function: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def reduce_single_dispatch(function: Any) -> Recipe:
    return with_state(functools.singledispatch, (function.__wrapped__,), _register, tuple(function.registry.items()))


def _register(function: Any, registry: tuple[tuple[type, Any], ...]) -> None:
    for cls, implementation in registry:
        function.register(cls, implementation)


def _type_variable(variable: Any) -> Recipe | None:
    if getattr(sys.modules.get(variable.__module__), variable.__name__, None) is variable and (
        is_importable_module(variable.__module__)
    ):
        return None
    keywords = {name: getattr(variable, f"__{name}__", None) for name in ("bound", "covariant", "contravariant")}
    cls: Any = type(variable)
    make = functools.partial(cls, **{name: value for name, value in keywords.items() if value})
    return make, (variable.__name__, *getattr(variable, "__constraints__", ()))


def _type_alias(alias: Any) -> Recipe | None:
    if is_importable_module(alias.__module__):
        return None
    cls: Any = type(alias)
    return functools.partial(cls, type_params=alias.__type_params__), (alias.__name__, alias.__value__)


def _image_file(image: Any) -> None:
    if getattr(image, "is_animated", False):  # its pickle holds one frame
        raise Refused("an image file with several frames")


def _font(font: Any) -> Recipe | None:
    """Pillow pickles the file that a font was read from, at its end. Its default font is such a one."""
    if not hasattr(font, "font_bytes"):
        return None
    return type(font), (call(io.BytesIO, font.font_bytes), font.size, font.index, font.encoding, font.layout_engine)


def _mpmath_context(context: object) -> Recipe | None:
    """Its functions are bound to these three, whose precision workers follow."""
    names = [name for name in ("mp", "fp", "iv") if getattr(sys.modules["mpmath"], name) is context]
    return attribute_of("mpmath", names[0]) if names else None


def _weak_reference(reference: weakref.ref[Any]) -> Recipe:
    target = reference()
    return weakref.ref, (set() if target is None else target,)  # a new set dies at once


def _weak_mapping(mapping: Any) -> Recipe:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _view(view: Any) -> Recipe:
    method = type(view).__name__.rpartition("_")[2]
    return _call_method, (call(dict, tuple(view.mapping.items())), method)


def _call_method(owner: object, name: str) -> Any:
    return getattr(owner, name)()


def _read_only(mapping: dict[Any, Any]) -> Any:
    return types.MappingProxyType(mapping)


def _lock(kind: str) -> Any:
    return _thread.RLock() if kind == "RLock" else _thread.allocate_lock()


_EXACT: dict[type, Reducer] = {
    Deferred: lambda deferred: deferred.recipe(),
    object: _sentinel,
    type(dataclasses.MISSING): _sentinel,
    type(dataclasses.KW_ONLY): _sentinel,
    **dict.fromkeys(cpython.DATACLASS_MARKERS, _sentinel),
    type(os.environ): lambda environ: attribute_of("os", "environ" if environ is os.environ else "environb"),
    types.CodeType: reduce_code,
    types.CellType: reduce_cell,
    types.MethodType: _method,
    types.BuiltinFunctionType: _builtin,
    types.MappingProxyType: lambda proxy: (_read_only, (dict(proxy),)),
    types.GetSetDescriptorType: lambda descriptor: (getattr, (descriptor.__objclass__, descriptor.__name__)),
    types.ClassMethodDescriptorType: by_dill,
    types.GeneratorType: _refuse("a generator"),
    types.CoroutineType: _refuse("a coroutine"),
    CACHED_FUNCTION: _cached_function,
    classmethod: lambda method: (classmethod, (method.__func__,)),
    staticmethod: lambda method: (staticmethod, (method.__func__,)),
    memoryview: lambda view: (
        (memoryview, (view.tobytes() if view.readonly else bytearray(view),))
        if view.format == "B" and view.ndim == 1
        else None
    ),
    _thread.LockType: lambda _: (_lock, ("lock",)),
    _thread.RLock: lambda _: (_lock, ("RLock",)),
    weakref.ref: _weak_reference,
    weakref.WeakKeyDictionary: _weak_mapping,
    weakref.WeakValueDictionary: _weak_mapping,
    typing.NewType: lambda new: None if is_importable(new) else (typing.NewType, (new.__name__, new.__supertype__)),
    typing.ForwardRef: lambda forward: (typing.ForwardRef, (forward.__forward_arg__,)),
    **dict.fromkeys((typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple), _type_variable),
    **dict.fromkeys((type({}.keys()), type({}.values()), type({}.items())), _view),
}


def _property(descriptor: property) -> Recipe:
    parts = descriptor.fget, descriptor.fset, descriptor.fdel, descriptor.__doc__
    state = tuple(getattr(descriptor, "__dict__", {}).items())
    return with_state(_make_property, (type(descriptor), *parts), rebuild.fill, (state, None))


def _make_property(cls: type[property], *parts: Any) -> property:
    descriptor = property.__new__(cls)
    property.__init__(descriptor, *parts)
    return descriptor


def reducer_for(cls: type) -> Reducer | None:
    if cls in _EXACT:
        return _EXACT[cls]
    if cls in loaded("numpy", "ndarray"):
        return numpy_.reduce_array
    families: list[tuple[tuple[type, ...], Reducer]] = [
        ((BaseException,), reduce_exception),
        ((io.IOBase,), _file),
        ((property,), _property),
        (loaded("typing", "TypeAliasType"), _type_alias),
        ((random.Random, *loaded("numpy.random", "RandomState")), _random),
        (loaded("numpy", "memmap"), numpy_.reduce_memmap),
        (loaded("torch", "Tensor"), torch_.reduce_tensor),
        (loaded("torch", "device"), torch_.reduce_device),
        (
            multiprocessing_.inheritable_types(),
            _refuse("a lock, queue, pipe or value of multiprocessing", _BY_INITARGS),
        ),
        (loaded("plum", "Function"), plum_.reduce_function),
        (fastcore_.dispatch_types(), fastcore_.reduce_dispatch),
        *numba_.reducers(),
        *pint_.reducers(),
        (loaded("mpmath.ctx_base", "StandardBaseContext"), _mpmath_context),
        (loaded("PIL.ImageFont", "FreeTypeFont"), _font),
        (loaded("zipfile", "ZipFile"), handles.reduce_zip),
        (loaded("sqlite3", "Connection"), handles.reduce_sqlite),
        (loaded("h5py", "Group", "Dataset"), handles.reduce_hdf5),
        (loaded("lmdb", "Environment"), handles.reduce_lmdb),
        (loaded("PIL.ImageFile", "ImageFile"), _image_file),
        (loaded("matplotlib.backends.backend_pdf", "PdfPages"), _refuse("a PDF file open for writing")),
        (loaded("matplotlib.animation", "AbstractMovieWriter"), _refuse("a movie writer")),
        (loaded("socket", "socket"), _refuse("a socket")),
        (loaded("threading", "Thread"), _refuse("a thread")),
        (loaded("IPython", "InteractiveShell"), _refuse("the IPython shell")),
    ]
    return next((reducer for bases, reducer in families if issubclass(cls, bases)), None)
