"""Pickles and unpickles objects for other processes, keeping track of which copy stands for which original."""

import enum
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.errors import ParallelError
from parallel_magics.system import collector
from parallel_magics.transfer import blame, scope, tokens
from parallel_magics.transfer.adapters import cpython, instances, numba_, numpy_, pandas_
from parallel_magics.transfer.attributes import CONTAINERS, content_of
from parallel_magics.transfer.handlers import handler_for
from parallel_magics.transfer.kinds import ATOMS, all_flat, dataframe_types, loaded, numpy_nan
from parallel_magics.transfer.origin import comes_by_value, is_importable
from parallel_magics.transfer.recipes import Deferred, Recipe, Refused, same
from parallel_magics.transfer.reducers import finalizers, sets, whole
from parallel_magics.transfer.reducers.common import (
    DICT_VIEWS,
    by_dill,
    has_markers,
    reduce_live_view,
    reduce_marker,
    reduce_single_dispatch,
)
from parallel_magics.transfer.reducers.deep import Flattener
from parallel_magics.transfer.reducers.definitions import Definitions
from parallel_magics.transfer.reducers.withheld import Withheld
from parallel_magics.transfer.segment import LARGE, Segment, Span
from parallel_magics.transfer.tracking import trees
from parallel_magics.transfer.tracking.state import has_identity

Known = dict[int, int]  # id of an object -> the reference by which the other side knows it

OF_ITEMS = -1  # see `Parcel.tree`
_SAFE_DEPTH = 3000  # the C pickler overflows the stack long before a raised recursion limit stops it
_WORDS_AT_ONCE, _LONGEST_WORD = 256, 32
_BIND_IT = "Bind the variable, as in `lambda n=n: ...`."
_NAN = "np.nan"  # the persistent ID by which `np.nan` keeps its identity
_REBUILDERS = __package__, f"{__package__}.reducers", f"{__package__}.tracking"  # their functions are pickled by name
_PLAIN_VALUES = ATOMS | {tuple}


class Parcel(NamedTuple):
    """A pickle ready to be sent, whose large parts are in a shared-memory `Segment` that is sent with it."""

    data: bytes | Span  # a span lies in the segment that travels with the parcel
    buffers: tuple[bytes | Span, ...] = ()
    memo_keys: tuple[int, ...] = ()  # the memo positions of the objects that may be referred to later
    records: int = 1  # how many pickles are in `data`: the value's, and then any fillings from a `Flattener`
    # If the parcel holds the objects of a `Tree`: the number of that `PackedTree`, or `OF_ITEMS` for a list of items.
    tree: int = 0

    @property
    def size(self) -> int:
        """The number of bytes that are not in the segment."""
        return sum(len(part) for part in (self.data, *self.buffers) if isinstance(part, bytes))

    def loose(self, memory: memoryview | None) -> "Loose":
        """Return the parcel with its parts looked up in `memory`, the mapped segment.

        Writing to a buffer of the result leaves this parcel unchanged.
        """

        def cut(part: bytes | Span) -> Any:
            if isinstance(part, bytes):
                return part if part is self.data else bytearray(part)
            assert memory is not None
            return memory[part[0] : part[0] + part[1]]

        buffers = tuple(map(cut, self.buffers))
        return Loose(data=cut(self.data), buffers=buffers, memo_keys=self.memo_keys, records=self.records)


class Loose(NamedTuple):
    """A parcel that holds its own buffers, and so can be sent inside another."""

    data: Any
    buffers: tuple[Any, ...]
    memo_keys: tuple[int, ...]
    records: int


@dataclass
class Packed:
    """A pickle whose large buffers have not been copied yet, with what was learnt while pickling."""

    data: bytes
    buffers: list[pickle.PickleBuffer] = field(default_factory=list)
    originals: dict[int, Any] = field(default_factory=dict)  # the objects that were copied, by memo key
    records: int = 1  # as in `Parcel`
    variables: dict[str, Any] = field(default_factory=dict)  # the variables included because the code names them
    definitions: Definitions | None = None
    sources: list[Any] = field(default_factory=list)  # the objects whose memory the buffers are

    @property
    def size(self) -> int:
        return len(self.data) + sum(buffer.raw().nbytes for buffer in self.buffers)

    def loose(self, snapshot: bool) -> Loose:
        """Return a self-contained parcel. With `snapshot`, copy the buffers so that later writes do not affect it."""
        copies = (pickle.PickleBuffer(bytearray(buffer.raw())) for buffer in self.buffers)
        return Loose(
            data=self.data,
            buffers=tuple(copies if snapshot else self.buffers),
            memo_keys=tuple(self.originals),
            records=self.records,
        )

    def seal(self, segment: Segment) -> Parcel:
        """Copy the large parts into `segment`, and return the parcel to send with it."""

        def place(part: bytes | pickle.PickleBuffer) -> bytes | Span:
            try:
                return segment.add(part)
            except OSError:  # a limit on open files or file size: send it through the link, which is slower
                return pickle.PickleBuffer(part).raw().tobytes()

        data = self.data if len(self.data) < LARGE else place(self.data)
        return Parcel(
            data=data,
            buffers=tuple(map(place, self.buffers)),
            memo_keys=tuple(self.originals),
            records=self.records,
        )


@dataclass
class Packing:
    """The options for `pack`."""

    namespace: dict[str, Any]  # the notebook's globals
    known: Known = field(default_factory=dict)  # objects that the receiver already has, sent as references
    own: dict[str, Any] = field(default_factory=dict)  # further variables that the code may name, such as locals
    claim: Callable[[str], bool] = lambda _: False  # whether to include a variable that the code names
    share: Callable[[type], object] | None = None  # sends a notebook class separately, and adds it to `known`
    views: bool = False  # send a view of a known array as a view of the receiver's array
    # Copy each dataframe before pickling it. With `views`, it could otherwise arrive sharing memory with another
    # dataframe, and pandas would not know.
    copies_dataframes: bool = False
    track: bool = False  # fill in `Packed.originals`
    is_trial: bool = False  # the pickle only shows what the value holds, and is never unpickled
    cure: str = blame.CURE  # the advice to give if an object cannot be sent
    reducers: Callable[[type], Any] | None = None  # tried before the usual reducers; may decline with None
    withheld: dict[int, str] = field(default_factory=dict)  # by id: objects sent as `Withheld`, and why
    is_for_workers: bool = False  # true when sending work to workers, and false for results that go back
    late_bound: Collection[CodeType] = ()  # functions with this code are refused, since their closures must be shared
    orders_sets: bool = False  # make the receiver iterate over each set in the sender's order
    # Sends a large container separately and returns its reference, if it holds only plain data.
    share_tree: Callable[[Any], int | None] | None = None


class _Pickler(pickle.Pickler):
    """The C pickler, with our reducers, and with large buffers kept out of band."""

    def __init__(self, file: io.BytesIO, how: Packing) -> None:
        self.how = how
        self.buffers: list[pickle.PickleBuffer] = []
        self.variables: dict[str, Any] = {}
        self.definitions = Definitions(how.namespace, how.own, self._claim)
        # The latest object given to a reducer, which is blamed if pickling fails.
        self.last: object = None
        self.sources: list[Any] = []
        self._reducers: dict[type, Any] = {}
        super().__init__(file, 5, buffer_callback=self._in_band)

    def _in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Return True to keep a small buffer inside the pickle. Set a large one aside for shared memory."""
        if buffer.raw().nbytes < LARGE:
            return True
        self.buffers.append(buffer)
        self.sources.append(numpy_.owner_of(self.last))
        return False

    def _claim(self, name: str) -> bool:
        """Return whether this pickle should include a variable that it lacks so far, and record it if so."""
        if name in self.variables or not self.how.claim(name):
            return False
        self.variables[name] = (self.how.own if name in self.how.own else self.how.namespace)[name]
        return True

    def reducer_override(self, obj: Any) -> Any:
        """Pickle's hook: return our recipe for the object, or `NotImplemented` for the usual one."""
        cls = type(obj)
        if cls is Deferred:
            return obj.recipe()
        if cls is Withheld:
            obj.refuse()
        if self.how.withheld and id(obj) in self.how.withheld:
            return Withheld, (self.how.withheld[id(obj)],)
        if cls is FunctionType and obj.__globals__.get("__package__") in _REBUILDERS and "." not in obj.__qualname__:
            return NotImplemented
        if cls not in self._reducers:
            self._reducers[cls] = self._choose(cls)
        # Remember what to blame for an error. A function or class may just be part of another object's recipe.
        if cls is not FunctionType and cls is not type:
            self.last = obj
        reducer = self._reducers[cls]
        return (reducer and reducer(obj)) or NotImplemented

    def _choose(self, cls: type) -> Any:
        """Return the reducer for objects of this class, or None, and note the module that they need."""
        if cls is FunctionType:
            return self._function
        if issubclass(cls, type):
            return self._class
        if issubclass(cls, ModuleType):
            return self.definitions.module
        self.definitions.modules.add(cls.__module__)
        self.definitions.has_unknown_pickle |= whole.has_unknown_pickle(cls) and not handler_for(cls).track
        usual = self._choose_for_data(cls)
        if self.how.reducers and (special := self.how.reducers(cls)):
            return lambda obj: special(obj) or (usual and usual(obj))
        return usual

    def _choose_for_data(self, cls: type) -> Any:
        """Return the reducer, or None, for objects that are not functions, classes or modules."""
        if self.how.views and cls in loaded("numpy", "ndarray"):
            return functools.partial(numpy_.reduce_view, known=self.how.known)
        if finalizers.removes_files(cls) or (self.how.views and cls in loaded("tempfile", "TemporaryDirectory")):
            return finalizers.refuse
        if self.how.track and (cls in DICT_VIEWS or cls is MappingProxyType):
            return reduce_live_view
        if self.how.copies_dataframes and issubclass(cls, dataframe_types()):
            return pandas_.reduce_copy
        trial = instances.trial_reducer(cls) if self.how.is_trial else None
        return self.definitions.enum_member if issubclass(cls, enum.Enum) else _reducer_of(cls) or trial

    def _function(self, function: FunctionType) -> Recipe | None:
        """Return the recipe for a function, or None if it is pickled by name."""
        if function.__code__ in self.how.late_bound:
            self.last = function
            raise Refused("a lambda that shares a variable with its comprehension or function", _BIND_IT)
        if "registry" in vars(function) and hasattr(function, "dispatch") and not is_importable(function):
            return reduce_single_dispatch(function)
        return self.definitions.function(function)

    def _class(self, cls: type) -> Recipe | None:
        """Return the recipe for a class, or None if it is pickled by name."""
        if numba_.is_compiled_class(cls) and not is_importable(cls):
            self.last = cls
            numba_.refuse_class(cls)
        if not comes_by_value(cls):
            self.definitions.modules.add(cls.__module__)
            return by_dill(cls) if cls.__module__ == "builtins" and not is_importable(cls) else None
        # A worker's copy of one of the kernel's classes goes back as the original, even if an earlier job has sent it.
        if tokens.is_adopted(cls) and not self.how.is_for_workers:
            return _original, (tokens.token_of(cls), cls.__qualname__)
        if self.how.share:
            self.how.share(cls)  # it is now in `known`, so the `cls` below is pickled as a reference
            return same, (cls,)
        return self.definitions.class_(cls)

    def release(self) -> None:
        """Break the cycles through `self`, so that large objects are freed now and not by the collector."""
        self.definitions.release()
        self.__dict__.clear()
        super().__init__(io.BytesIO())


def _reducer_of(cls: type) -> Any:
    """Return the one reducer that combines a class's `Handler` fields, or None to leave it to pickle."""
    reduce, _, _, complete = handler_for(cls)
    if reduce and complete:
        return lambda obj: reduce(obj) or complete(obj)
    return reduce or complete or (reduce_marker if has_markers(cls) else None)


def _original(token: tokens.Token, name: str) -> Any:
    """Return this process's own class for a token that a worker has sent back."""
    if (definition := tokens.find(token)) is None:
        raise Refused(f"the class {name} has been redefined since a worker made this object")
    return definition


class _Referring(_Pickler):
    """A pickler that sends known objects as references. Its hook slows every object, so it is used only if needed."""

    def __init__(self, file: io.BytesIO, how: Packing, hook: Callable[[object], object]) -> None:
        self._hook = hook
        super().__init__(file, how)

    @property
    def persistent_id(self) -> Callable[[object], object]:
        """Pickle's hook for references. As a property, it lets pickle call the function directly."""
        return self._hook


def pack_flat(value: object) -> Packed:
    """Pack a value with plain `pickle`. Use this only for data that `all_flat` accepts."""
    return Packed(pickle.dumps(value, 5))


class _Text(NamedTuple):
    """A list of strings, joined into one for pickling, that unpickles as the list."""

    joined: str

    def __reduce__(self) -> Recipe:
        return str.split, (self.joined, "\0")


def pack_words(items: Any) -> Packed | None:
    """Pack many short strings quickly by joining them. Return None if the items are anything else.

    The strings may be scattered in memory, so each slice is checked and joined while it is in the CPU's cache.
    """
    if len(items) < _WORDS_AT_ONCE or type(items[0]) is not str:
        return None
    texts = []
    for some in (items[start : start + _WORDS_AT_ONCE] for start in range(0, len(items), _WORDS_AT_ONCE)):
        if set(map(type, some)) != {str} or sum(map(len, some)) > _LONGEST_WORD * len(some):
            return None
        texts.append("\0".join(some))
    joined = "\0".join(texts)
    return pack_flat(_Text(joined)) if joined.count("\0") < len(items) else None


def pack_record(item: Any) -> Packed | None:
    """Pack `[item]` quickly if the item is a list or dict of immutable values, as most from an iterator are."""
    if type(item) not in (list, dict) or not all_flat(content_of(item)):
        return None
    return Packed(pickle.dumps([item], 5), originals={1: item})  # the outer list has the memo's first key


def pack(value: object, how: Packing, roots: Callable[[], Mapping[str, object]]) -> Packed:
    """Pickle a value for another process, trying again with a `Flattener` if it is nested too deeply.

    On failure, raise `CannotSend` with the path to the offending object from one of `roots` or from a variable.
    """
    with cpython.ShallowRecursion(_SAFE_DEPTH), collector.Paused():
        try:
            return _pack(value, how, roots, None)
        except RecursionError:
            pass
        return _pack(value, how, roots, Flattener())


class Lazy(NamedTuple):
    """A value for `pack` that can be built only once the pickle's `Definitions` exist."""

    build: Callable[[Definitions], object]


def _pack(value: object, how: Packing, roots: Callable[[], Mapping[str, object]], deep: Flattener | None) -> Packed:
    """Make one attempt at `pack`. With `deep`, objects are written empty first, to avoid recursion."""
    file, find, nan, known = io.BytesIO(), how.known.get, numpy_nan(), len(how.known)
    ordered: dict[int, sets.Ordered] = {}
    hook: Callable[[Any], object] | None = None
    if deep:
        hook = lambda obj: _NAN if obj is nan else find(id(obj)) or deep.shell(obj)  # noqa: E731
    elif how.share_tree or how.orders_sets:
        hook = _container_finder(how, ordered, nan)
    elif how.known or how.share or "numpy" in sys.modules:
        hook = lambda obj: _NAN if obj is nan else find(id(obj))  # noqa: E731
    pickler = _Referring(file, how, hook) if hook else _Pickler(file, how)
    if deep:
        pickler.definitions.on_root = deep.allow
    try:
        root = value.build(pickler.definitions) if isinstance(value, Lazy) else value
        pickler.definitions.on_root([root])
        pickler.dump(root)
        records = 1
        for filling in deep.fillings() if deep else ():
            pickler.dump(filling)
            records += 1
        if len(how.known) > known and how.share_tree and any(map(find, pickler.memo.copy())):
            # Part of a shared container was pickled before the container itself, and so would arrive twice.
            return _pack(value, replace(how, share_tree=None), roots, deep)
        originals = _originals(pickler, deep) if how.track else {}
        instances.speed_up_attributes(originals.values())
        return Packed(
            data=file.getvalue(),
            buffers=pickler.buffers,
            originals=originals,
            records=records,
            variables=pickler.variables,
            definitions=pickler.definitions,
            sources=pickler.sources,
        )
    except Exception as error:
        if (isinstance(error, RecursionError) and not deep) or isinstance(error, ParallelError | MemoryError):
            raise
        raise blame.cannot_send(error, pickler.last, {**roots(), **pickler.variables}, how.cure) from None
    finally:
        pickler.release()


def _container_finder(how: Packing, ordered: dict[int, sets.Ordered], nan: object) -> Callable[[Any], Any]:
    """Return a `persistent_id` hook that also shares large plain containers and preserves the order of sets."""
    asked, find, share, least = set[int](), how.known.get, how.share_tree, trees.LEAST
    special = {*(trees.ROOTS if share else ()), *((set, frozenset) if how.orders_sets else ())}

    def hook(obj: Any) -> object:
        if (reference := find(id(obj))) or type(obj) not in special:
            return _NAN if obj is nan else reference
        if share and len(obj) >= least and id(obj) not in asked and type(obj) in trees.ROOTS:
            asked.add(id(obj))
            if reference := share(obj):
                return reference
        if how.orders_sets and type(obj) in (set, frozenset):
            if id(obj) not in ordered and not sets.keeps_its_order(obj):
                ordered[id(obj)] = sets.Ordered(obj)
            return ordered.get(id(obj))
        return None

    return hook


def _originals(pickler: _Pickler, deep: Flattener | None) -> dict[int, Any]:
    """Return, by memo key, the newly pickled objects whose copies should resolve to them when they are sent back."""
    entries: Iterable[tuple[int, Any]] = pickler.memo.copy().values()
    if deep:
        entries = [(key, deep.originals.get(id(obj), obj)) for key, obj in entries]
    entries = [(key, obj.original if type(obj) is sets.Ordered else obj) for key, obj in entries]
    known = pickler.how.known
    return {
        key: obj
        for key, obj in entries
        if type(obj) not in _PLAIN_VALUES and (type(obj) in CONTAINERS or has_identity(obj)) and id(obj) not in known
    }


class _Unpickler(pickle.Unpickler):
    """Turns references back into the objects that this side already has."""

    resolve: Callable[[int], Any]

    def persistent_load(self, reference: Any) -> Any:
        if type(reference) is str:
            return importlib.import_module("numpy").nan
        # Any other ID is a `Flattener` shell or an ordered set, which is already the object.
        return self.resolve(reference) if type(reference) is int else reference


def unpack(
    parcel: Parcel, memory: memoryview | None, into: scope.Scope, resolve: Callable[[int], Any]
) -> tuple[Any, list[Any]]:
    """Unpickle a parcel. Return its value, and the copies of the sender's `Packed.originals` in the same order.

    `memory` is the mapped segment.
    """
    is_whole = isinstance(parcel.data, bytes) and not parcel.buffers
    return unpack_loose(parcel if is_whole else parcel.loose(memory), into, resolve)


def unpack_loose(parcel: Any, into: scope.Scope, resolve: Callable[[int], Any]) -> tuple[Any, list[Any]]:
    """Do the same as `unpack` for a `Loose` parcel, or for a `Parcel` that has no part in a segment."""
    unpickler = _Unpickler(io.BytesIO(parcel.data), buffers=parcel.buffers)
    unpickler.resolve = resolve
    entered = scope.current.set(into)
    try:
        with collector.Paused():
            value = scope.call_from(into.namespace, unpickler.load)
            for _ in range(parcel.records - 1):
                unpickler.load()
    finally:
        scope.current.reset(entered)
    memo = unpickler.memo.copy() if parcel.memo_keys else {}
    instances.speed_up_attributes(copies := [memo[key] for key in parcel.memo_keys])
    return value, copies
