"""Reads the shallow state of any object: what it refers to, and a mark of the rest."""

import _thread
import array
import functools
import io
import logging
import os
import pickle
import re
import types
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from parallel_magics.transfer.adapters import numpy_, pandas_, pint_, scipy_, sklearn_, torch_
from parallel_magics.transfer.kinds import ATOMS, all_flat, by_type, dataframe_types, is_value_type, loaded
from parallel_magics.transfer.origin import comes_by_value, is_importable, is_users
from parallel_magics.transfer.recipes import Deferred
from parallel_magics.transfer.reducers.registry import CACHED_FUNCTION, reducer_for
from parallel_magics.transfer.reducers.withheld import Withheld


@dataclass(slots=True)
class State:
    """What one object is like at one moment, to compare with a later one."""

    parts: list[Any]  # compared by identity; the values of the attributes come last
    names: tuple[str, ...] = ()  # of the attributes
    mark: object = None  # compared by equality


Reader = Callable[[Any, Container[int]], State]  # the container holds the ids of objects that were sent

CONTAINERS = (list, dict, set, deque)
_CACHE_NAME = re.compile(r"cache|memo(?!ry)", re.IGNORECASE)
_INERT = (
    Withheld,
    Deferred,
    pickle.PickleBuffer,
    memoryview,
    types.ModuleType,
    types.CodeType,
    types.GeneratorType,
    types.FrameType,
    types.TracebackType,
    types.GenericAlias,
    types.UnionType,
    types.MappingProxyType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    CACHED_FUNCTION,
    property,
    classmethod,
    staticmethod,
    _thread.LockType,
    _thread.RLock,
    weakref.ref,
    weakref.WeakKeyDictionary,
    logging.Logger,
    type(os.environ),
)


@by_type
def slots_of(cls: type) -> tuple[str, ...]:
    own = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return tuple(n for attrs in own for n, value in attrs.items() if isinstance(value, types.MemberDescriptorType))


def attributes_of(obj: object) -> dict[str, Any]:
    try:
        attributes = dict(object.__getattribute__(obj, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    for name in slots_of(type(obj)):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(obj, name)
    return attributes


is_library_class = by_type(lambda cls: not is_users(cls))


def _is_cache(name: str) -> bool:
    return name in sklearn_.PASSING or bool(_CACHE_NAME.search(name))


def without_caches(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    if not is_library_class(cls):
        return attributes
    return {name: value for name, value in attributes.items() if not _is_cache(str(name))}


def content_of(obj: Any) -> list[Any]:
    if isinstance(obj, dict):
        return [*dict.keys(obj), *dict.values(obj)] if type(obj) is dict else [*obj.keys(), *obj.values()]
    return list(obj) if isinstance(obj, (*CONTAINERS, tuple, frozenset)) else []


def _read_sequence(obj: Any, _: object) -> State:
    return State(list(obj))


def _read_dict(obj: Any, _: object) -> State:
    return State([*obj, *obj.values()])


def read_instance(obj: Any, _: object) -> State:
    attributes = without_caches(type(obj), attributes_of(obj))
    return State([*content_of(obj), *attributes.values()], tuple(attributes))


def _read_class(cls: type, _: object) -> State:
    own = vars(cls) if cls.__module__ == "__main__" else {}
    attributes = {n: value for n, value in own.items() if not n.startswith("_abc") and n[0] + n[-1] != "__"}
    return State(list(attributes.values()), tuple(attributes))


def _read_function(function: types.FunctionType, _: object) -> State:
    if function.__globals__.get("__name__") != "__main__":  # a library's wrapper may keep caches
        return State([getattr(function, "__wrapped__", None)])
    held = *(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__
    return State([*held, *vars(function).values()], tuple(vars(function)))


def _read_cell(cell: types.CellType, _: object) -> State:
    try:
        return State([cell.cell_contents])
    except ValueError:
        return State([])


def _read_method(method: Any, _: object) -> State:
    return State([method.__self__, getattr(method, "__func__", None)])


def read_bytes(obj: Any, _: object) -> State:
    return State([], mark=zlib.crc32(obj))


def read_array(obj: Any, sent: Container[int]) -> State:
    state = read_instance(obj, sent)  # a masked array has its mask there
    if obj.dtype.kind == "O":
        return State(parts=[*obj.ravel().tolist(), *state.parts], names=state.names, mark=obj.shape)
    state.mark = _digest(obj.tolist(), (), []) if obj.dtype.hasobject else numpy_.mark(obj)
    return state


def read_tensor(tensor: Any, _: object) -> State:
    return State([torch_.gradient(tensor)], mark=torch_.mark(tensor))


def objects_in(dataframe: Any) -> list[Any]:
    """The cells that can change, such as lists. A copy of the dataframe, or of a row, holds the very same ones."""
    blocks = (block.ravel().tolist() for block in pandas_.blocks(dataframe) if block.dtype == object)
    return [cell for cells in blocks if not all_flat(cells) for cell in cells if reader_for(type(cell))]


def read_dataframe(dataframe: Any, _: object) -> State:
    held = objects_in(dataframe)
    return State(held, mark=_digest(dataframe.__getstate__(), set(map(id, held)), []))


def read_sparse(matrix: Any, _: object) -> State:
    return State([], mark=scipy_.mark(matrix))


def read_file(file: Any, _: object) -> State:
    try:
        return State([], mark=file.tell())
    except (OSError, ValueError):
        return State([], mark="closed" if file.closed else "iterated")


def read_opaque(obj: Any, sent: Container[int]) -> State:
    """An object that decides for itself what is pickled. Its state is what that shows."""
    try:
        recipe = obj.__reduce_ex__(5)
    except Exception:
        return read_instance(obj, sent)
    if isinstance(recipe, str):
        return State([])
    parts: list[Any] = []
    state = recipe[2] if len(recipe) > 2 else None
    attributes = without_caches(type(obj), state if type(state) is dict else {"": state})
    values = [
        value if type(value) in ATOMS or (id(value) in sent and value is not obj) else _digest(value, sent, parts)
        for value in attributes.values()
    ]
    mark = _digest(recipe[1], sent, parts)
    return State(parts=[*parts, *values], names=tuple(attributes), mark=mark)


class _Digester(pickle.Pickler):
    """Pickles an object only to make a mark of its content."""

    sent: Container[int]
    parts: list[Any]

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in ATOMS or type(obj) is tuple:
            return None
        if id(obj) in self.sent:
            self.parts.append(obj)
            return 0
        if isinstance(obj, loaded("pandas.arrays", "DatetimeArray", "TimedeltaArray")):  # these pickle their caches
            return repr((str(obj.dtype), numpy_.mark(obj.asi8)))
        reader = reader_for(type(obj))
        if reader in (read_array, read_tensor, read_file) and getattr(obj, "dtype", None) != "O":
            return repr(reader(obj, ()).mark)
        definition = reader in (_read_class, _read_function)
        return 0 if definition or (reader is None and not is_value_type(type(obj))) else None


def _digest(value: object, sent: Container[int], parts: list[Any]) -> int | None:
    """A checksum of `value`, down to objects that were sent: those are added to `parts`."""
    file = io.BytesIO()
    digester = _Digester(file, 5)
    digester.sent, digester.parts = sent, parts
    try:
        digester.dump(value)
    except Exception:
        return None
    return zlib.crc32(file.getbuffer())


def _pickles_plainly(cls: Any) -> bool:
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
    return all(getattr(cls, hook) is getattr(object, hook) for hook in hooks)


@by_type
def reader_for(cls: type) -> Reader | None:
    """None for objects whose changes, if any, are not the notebook's data."""
    if is_value_type(cls) or issubclass(cls, _INERT) or cls.__module__ == "typing":
        return None
    if cls in (list, tuple, set, frozenset, deque):
        return _read_sequence
    if cls is dict:
        return _read_dict
    families: list[tuple[tuple[type, ...], Reader | None]] = [
        ((*CONTAINERS, tuple, frozenset, BaseException, types.SimpleNamespace), read_instance),
        ((type,), _read_class),
        ((types.FunctionType,), _read_function),
        ((types.CellType,), _read_cell),
        ((types.MethodType, types.BuiltinMethodType), _read_method),
        ((bytearray, array.array), read_bytes),
        ((io.FileIO, io.BufferedReader, io.TextIOWrapper), read_file),
        (loaded("numpy", "ndarray"), read_array),
        (loaded("torch", "Tensor"), read_tensor),
        (dataframe_types(), read_dataframe),
        (scipy_.sorting_types(), read_sparse),
        (sklearn_.tree_types(), _read_nothing),
        ((functools.partial, io.StringIO, io.BytesIO), read_opaque),
        (loaded("numpy.random", "RandomState") + loaded("random", "Random"), read_opaque),
    ]
    for bases, reader in families:
        if issubclass(cls, bases):
            return reader
    if issubclass(cls, pint_.quantity_types()):
        return read_instance
    if cls is not object and reducer_for(cls):  # a handle, or a dispatcher with caches
        return _read_nothing
    return read_instance if _pickles_plainly(cls) else read_opaque


def _read_nothing(_: object, __: object) -> State:
    return State([])


def has_identity(obj: Any) -> bool:
    """True if a copy of this object should go back as the original."""
    reader = reader_for(type(obj))
    if reader is _read_function:
        return not is_importable(obj)
    if reader is _read_class:
        return comes_by_value(obj)
    return reader is not None and reader is not _read_method and type(obj) not in (tuple, frozenset)
