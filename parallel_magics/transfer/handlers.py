"""The one table of how each type is sent, watched for changes, restored and digested.

Functions, classes, modules and enum members are sent by `reducers/definitions.py`, which needs the state of the whole
pickle. Functions, classes and code are digested by `jobs/store/parts.py`, which needs their source.
"""

import _thread
import array
import enum
import functools
import io
import logging
import os
import pickle
import random
import types
import typing
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

from parallel_magics.transfer import contents
from parallel_magics.transfer.adapters import (
    cpython,
    fastcore_,
    multiprocessing_,
    numba_,
    numpy_,
    pillow_,
    pint_,
    plum_,
    rdkit_,
    scipy_,
    sklearn_,
    torch_,
)
from parallel_magics.transfer.attributes import CONTAINERS
from parallel_magics.transfer.contents import Parts
from parallel_magics.transfer.kinds import by_type, dataframe_types, is_value_type, loaded
from parallel_magics.transfer.recipes import Deferred
from parallel_magics.transfer.reducers import common, handles, sets, whole
from parallel_magics.transfer.reducers.common import Reducer, refuse
from parallel_magics.transfer.reducers.definitions import reduce_cell, reduce_code
from parallel_magics.transfer.reducers.exceptions import reduce_exception
from parallel_magics.transfer.reducers.withheld import Withheld
from parallel_magics.transfer.tracking import trackers
from parallel_magics.transfer.tracking.recorders import StandIn
from parallel_magics.transfer.tracking.trackers import (
    CollectionTracker,
    InstanceTracker,
    PickleTracker,
    Tracker,
    Untracked,
)


class Handler(NamedTuple):
    """How objects of one type are treated. A field that is None leaves that matter to a later row, or to pickle."""

    reduce: Reducer | None = None  # how it is sent to another process
    track: type[Tracker] | None = None  # how a change to it is detected, and applied to its original
    parts: Callable[[Any], Parts] | None = None  # what `--keep` digests; by default, what is sent
    # Adds what the object's own pickle drops. Used when `reduce` gives no recipe, and when `--keep` saves it.
    complete: Reducer | None = None


def _library(module: str, *names: str) -> Callable[[], tuple[type, ...]]:
    """Name some classes without importing their module. No object can have them until the user has imported it."""
    return functools.partial(loaded, module, *names)


_BY_INITARGS = "Pass it in the initargs of a pm.Pool, or use a multiprocessing.Manager."

# These rows apply only to the exact type, since a subclass may have more state or another constructor.
_EXACT: dict[type, Handler] = {
    list: Handler(track=CollectionTracker, parts=lambda values: Parts("list", values)),
    tuple: Handler(track=CollectionTracker, parts=lambda values: Parts("tuple", values)),
    set: Handler(track=CollectionTracker, parts=lambda values: Parts("set", values, unordered=True)),
    frozenset: Handler(track=CollectionTracker, parts=lambda values: Parts("frozenset", values, unordered=True)),
    **dict.fromkeys((deque, sets.SetInOrder, sets.FrozenSetInOrder), Handler(track=CollectionTracker)),
    dict: Handler(track=trackers.DictTracker, parts=lambda entries: Parts("dict", [*entries, *entries.values()])),
    **dict.fromkeys(common.DICT_VIEWS, Handler(common.reduce_dict_view, trackers.ViewTracker)),
    types.MappingProxyType: Handler(common.reduce_mapping_proxy, Untracked),
    memoryview: Handler(common.reduce_memoryview, Untracked),
    object: Handler(common.reduce_sentinel, InstanceTracker, lambda _: Parts("sentinel")),
    **dict.fromkeys(cpython.DATACLASS_MARKERS, Handler(common.reduce_sentinel)),
    Deferred: Handler(lambda call: call.recipe(), Untracked, lambda call: Parts("call", call.recipe()[:2])),
    type(os.environ): Handler(common.reduce_environment),
    types.FunctionType: Handler(track=trackers.FunctionTracker),
    types.CodeType: Handler(reduce_code, Untracked),
    types.CellType: Handler(reduce_cell, trackers.CellTracker, contents.of_cell),
    types.MethodType: Handler(
        common.reduce_method, trackers.MethodTracker, lambda bound: Parts("method", [bound.__self__, bound.__func__])
    ),
    types.BuiltinFunctionType: Handler(common.reduce_builtin),
    types.GetSetDescriptorType: Handler(lambda field: (getattr, (field.__objclass__, field.__name__)), Untracked),
    types.ClassMethodDescriptorType: Handler(common.by_dill),
    types.GeneratorType: Handler(refuse("a generator"), Untracked),
    types.CoroutineType: Handler(refuse("a coroutine")),
    cpython.CACHED_FUNCTION: Handler(common.reduce_cached_function),
    functools.partial: Handler(parts=lambda call: Parts("partial", [call.func, call.args, call.keywords])),
    functools.cached_property: Handler(parts=lambda cached: Parts("cached", [cached.func])),
    **dict.fromkeys((classmethod, staticmethod), Handler(lambda method: (type(method), (method.__func__,)))),
    **dict.fromkeys((_thread.LockType, _thread.RLock), Handler(common.reduce_lock)),
    weakref.ref: Handler(common.reduce_weak_reference),
    **dict.fromkeys((weakref.WeakKeyDictionary, weakref.WeakValueDictionary), Handler(common.reduce_weak_mapping)),
    typing.NewType: Handler(common.reduce_new_type),
    typing.ForwardRef: Handler(lambda forward: (typing.ForwardRef, (forward.__forward_arg__,))),
    **dict.fromkeys((typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple), Handler(common.reduce_type_variable)),
}

# These rows apply to subclasses too. Where several match, each field comes from the first row that has it.
_INHERITED: list[tuple[type | tuple[type, ...] | Callable[[], tuple[type, ...]], Handler]] = [
    ((StandIn, Withheld, pickle.PickleBuffer, logging.Logger, type(os.environ)), Handler(track=Untracked)),
    ((types.FrameType, types.TracebackType, types.GenericAlias, types.UnionType), Handler(track=Untracked)),
    ((types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType), Handler(track=Untracked)),
    ((cpython.CACHED_FUNCTION, classmethod, staticmethod), Handler(track=Untracked)),
    ((_thread.LockType, _thread.RLock, weakref.ref, weakref.WeakKeyDictionary), Handler(track=Untracked)),
    (types.ModuleType, Handler(track=Untracked, parts=lambda module: Parts("module", [module.__name__]))),
    (property, Handler(common.reduce_property, Untracked)),
    (BaseException, Handler(reduce_exception, trackers.ExceptionTracker)),
    (defaultdict, Handler(track=trackers.DefaultDictTracker)),
    ((*CONTAINERS, tuple, frozenset, types.SimpleNamespace), Handler(track=InstanceTracker)),
    (type, Handler(track=trackers.ClassTracker)),
    (types.BuiltinMethodType, Handler(track=trackers.MethodTracker)),
    ((bytearray, array.array), Handler(track=trackers.BytesTracker)),
    ((io.FileIO, io.BufferedReader, io.TextIOWrapper), Handler(track=trackers.FileTracker)),
    (io.IOBase, Handler(common.reduce_file)),
    (_library("typing", "TypeAliasType"), Handler(common.reduce_type_alias)),
    (_library("numpy", "memmap"), Handler(numpy_.reduce_memmap)),
    (_library("numpy", "ndarray"), Handler(track=trackers.ArrayTracker, parts=contents.of_array)),
    (_library("numpy", "void"), Handler(numpy_.reduce_record, trackers.RecordTracker)),
    (_library("numpy", "generic"), Handler(parts=contents.of_scalar)),
    (_library("torch", "Tensor"), Handler(torch_.reduce_tensor, trackers.TensorTracker, contents.of_tensor)),
    (_library("torch", "device"), Handler(torch_.reduce_device)),
    (dataframe_types, Handler(track=trackers.DataFrameTracker, parts=contents.of_dataframe)),
    (_library("pandas", "Index"), Handler(track=trackers.IndexTracker, parts=contents.of_index)),
    (scipy_.sorting_types, Handler(track=trackers.SparseTracker)),
    (_library("scipy.sparse", "spmatrix", "sparray"), Handler(parts=contents.of_sparse)),
    (sklearn_.tree_types, Handler(track=Tracker, parts=contents.of_search_tree)),
    ((functools.partial, io.StringIO, io.BytesIO), Handler(track=PickleTracker)),
    (random.Random, Handler(common.reduce_random, PickleTracker)),
    (_library("numpy.random", "RandomState", "Generator"), Handler(common.reduce_random, PickleTracker)),
    (PurePath, Handler(parts=lambda path: Parts("path", [os.fspath(path)]))),
    (os.DirEntry, Handler(parts=lambda entry: Parts("path", [entry.path]))),
    (enum.Enum, Handler(parts=lambda member: Parts("member", [type(member), member.name, member.value]))),
    ((set, frozenset), Handler(parts=contents.of_set_subclass)),
    (
        multiprocessing_.inheritable_types,
        Handler(refuse("a lock, queue, pipe or value of multiprocessing", _BY_INITARGS)),
    ),
    (_library("plum", "Function"), Handler(plum_.reduce_function)),
    (fastcore_.dispatch_types, Handler(fastcore_.reduce_dispatch)),
    (_library("numba.core.registry", "CPUDispatcher"), Handler(numba_.reduce_function)),
    (_library("numba.np.ufunc.dufunc", "DUFunc"), Handler(numba_.reduce_ufunc)),
    (_library("numba.experimental.jitclass._box", "Box"), Handler(numba_.refuse_class)),
    (numba_.container_types, Handler(numba_.reduce_container)),
    (_library("pint.facets.plain", "PlainQuantity", "PlainUnit"), Handler(pint_.reduce_quantity, InstanceTracker)),
    (_library("pint.facets.plain", "GenericPlainRegistry"), Handler(pint_.reduce_registry)),
    (_library("mpmath.ctx_base", "StandardBaseContext"), Handler(common.reduce_mpmath_context)),
    (_library("PIL.ImageFont", "FreeTypeFont"), Handler(common.reduce_font)),
    (_library("zipfile", "ZipFile"), Handler(handles.reduce_zip)),
    (_library("sqlite3", "Connection"), Handler(handles.reduce_sqlite)),
    (_library("h5py", "Group", "Dataset"), Handler(handles.reduce_hdf5)),
    (_library("lmdb", "Environment"), Handler(handles.reduce_lmdb)),
    (
        _library("PIL.ImageFile", "ImageFile"),
        Handler(pillow_.reduce_file, trackers.ImageFileTracker, complete=pillow_.reduce_decoded),
    ),
    (_library("PIL.Image", "Image"), Handler(track=trackers.ImageTracker, complete=pillow_.reduce_image)),
    (_library("rdkit.Chem.rdchem", "Mol"), Handler(track=trackers.MoleculeTracker, complete=rdkit_.reduce_molecule)),
    (_library("matplotlib.backends.backend_pdf", "PdfPages"), Handler(refuse("a PDF file open for writing"))),
    (_library("matplotlib.animation", "AbstractMovieWriter"), Handler(refuse("a movie writer"))),
    (_library("socket", "socket"), Handler(refuse("a socket"))),
    (_library("threading", "Thread"), Handler(refuse("a thread"))),
    (_library("IPython", "InteractiveShell"), Handler(refuse("the IPython shell"))),
]


@by_type
def handler_for(cls: type) -> Handler:
    """Return how to treat objects of this type, taking each field from the first matching row that has it."""
    rows = [_EXACT.get(cls, Handler())]
    if cls in loaded("numpy", "ndarray"):  # an exact row, which cannot be written down before NumPy is imported
        rows.append(Handler(numpy_.reduce_array))
    rows += [row for bases, row in _INHERITED if issubclass(cls, bases if isinstance(bases, type | tuple) else bases())]
    if whole.may_drop_attributes(cls) and not any(row.reduce for row in rows):
        rows.append(Handler(complete=whole.reduce))
    return Handler(*(next(filter(None, choices), None) for choices in zip(*rows, strict=True)))


@by_type
def tracker_for(cls: type) -> Tracker | None:
    """Return the tracker for a type, or None if its objects cannot change or are not the notebook's data."""
    if is_value_type(cls) or cls.__module__ == "typing" or (handler := handler_for(cls)).track is Untracked:
        return None
    if handler.track:
        return handler.track(tracker_for)
    if handler.reduce:  # a handle, or a dispatcher with caches
        return Tracker(tracker_for)
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
    pickles_plainly = all(getattr(cls, hook) is getattr(object, hook) for hook in hooks)
    if pickles_plainly:
        return InstanceTracker(tracker_for)
    return (PickleTracker if whole.pickling_library(cls) else trackers.OwnPickleTracker)(tracker_for)
