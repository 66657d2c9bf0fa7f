"""The private parts of Python's own library that we rely on.

Some functions here take a shortcut through the interpreter's memory, whose layout no version promises. Each has a
self-test that runs at first use, and says what it does when that test fails.
"""

import abc
import contextlib
import ctypes
import dataclasses
import functools
import gc
import inspect
import io
import os
import random
import struct
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, ClassVar

from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import is_ours
from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters.self_tests import self_test
from parallel_magics.transfer.recipes import Refused

_abc: Any = abc
# The functions by which `warnings` notes a change of its filters. Python 3.14 has added a second.
_NOTE_CHANGES = {name: each for name, each in vars(warnings).items() if name.startswith("_filters_mutated")}
_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEADER = object.__basicsize__  # an object's own fields come after so many bytes
_RECURSION_REMAINING = 3 * _WORD + 2 * ctypes.sizeof(ctypes.c_int)  # its offset in a thread's state, in Python 3.11
_TWISTER = struct.Struct("625I")  # a Mersenne Twister's position, and its 624 words of state
_NEWLINES = ("", "\n", "\r", "\r\n")
# The C module, since `signal` tries to turn every handler into an enum, which takes ten times as long as setting it.
signals: Any = sys.modules["_signal"]
# Class attributes that are not sent, because Python creates them with the class or on demand.
_CLASS_INTERNALS = ("_abc_impl", "__slotnames__", "__dict__", "__weakref__", "__annotate_func__")

CACHED_FUNCTION = type(functools.lru_cache(abs))
DATACLASS_MARKERS = [type(vars(dataclasses)[name]) for name in ("MISSING", "KW_ONLY", "_FIELD", "_HAS_DEFAULT_FACTORY")]


def raw_environment() -> Mapping[object, object]:
    """Return the live data behind `os.environ`. Comparing it is fifty times quicker than copying `os.environ`."""
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def init_abc(cls: type) -> None:
    """Do what `ABCMeta.__new__` adds to `type.__new__`, for a class that is rebuilt without running its metaclass."""
    _abc._abc_init(cls)


def virtual_subclasses(cls: type) -> list[type]:
    """Return the classes that were added to an abstract base class with `register`.

    They are sent with the class, so that `isinstance` gives the same answers in a worker.
    """
    return [subclass for ref in _abc._get_dump(cls)[0] if (subclass := ref()) is not None]


def annotations(definition: Any) -> dict[str, Any]:
    """Return a function's or class's annotations, or an empty dict if they name something undefined."""
    try:
        return dict(definition.__annotations__)
    except NameError:  # evaluated on demand since Python 3.14
        return {}


def class_attributes(cls: type) -> dict[str, Any]:
    """Return a class's own attributes, to send or digest, without those that Python creates by itself."""
    own = {name: value for name, value in vars(cls).items() if name not in _CLASS_INTERNALS}
    if sys.version_info >= (3, 14):
        own["__annotations__"] = annotations(cls)
    return own


def dataclass_options(cls: Any) -> list[bool]:
    """Return the arguments of a class's `@dataclass`, which are part of its digest since they change its behaviour."""
    return [getattr(cls.__dataclass_params__, name) for name in ("init", "repr", "eq", "order", "frozen")]


def enum_members(cls: type) -> dict[str, Any]:
    """Return the members that an enum has so far, so that unpickling reuses one and does not make a second."""
    return dict(vars(cls).get("_member_map_", {}))


def enum_mixin(cls: Any) -> Any:
    """Return the built-in type that holds an enum member's data, such as `int`, `str` or plain `object`.

    A member is rebuilt through that type, so that the enum's own `__new__` does not run again.
    """
    return next(base for base in cls._member_type_.__mro__ if base.__module__ == "builtins")


def warning_filters_changed() -> None:
    """Tell `warnings` that its filter list was edited directly, so that it drops its cached decisions."""
    _NOTE_CHANGES["_filters_mutated"]()


_ignoring, _ignoring_lock, _end_of_ignoring = 0, threading.RLock(), contextlib.ExitStack()


@contextlib.contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Ignore all warnings in the block.

    A plain `catch_warnings` makes Python forget which warnings it has shown, so that the user's would appear again.
    Two that overlap in different threads would also leave the filter in place, so overlapping blocks share one.
    """
    global _ignoring
    with _ignoring_lock:
        _ignoring += 1
        if _ignoring == 1:
            vars(warnings).update(dict.fromkeys(_NOTE_CHANGES, do_nothing))
            _end_of_ignoring.callback(vars(warnings).update, _NOTE_CHANGES)
            _end_of_ignoring.enter_context(warnings.catch_warnings(action="ignore"))
    try:
        yield
    finally:
        with _ignoring_lock:
            _ignoring -= 1
            if not _ignoring:
                _end_of_ignoring.close()


def _store_locals(frame: FrameType) -> None:
    if sys.version_info < (3, 13):  # from then on, `f_locals` writes through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 1)


@self_test
def can_store_locals() -> bool:
    """Return whether `store_locals` works, both for a plain variable and for one that a closure shares."""

    def assign(frame: FrameType) -> None:
        frame.f_locals.update({"plain": 1, "shared": 1})
        _store_locals(frame)

    plain = shared = 0
    assign(sys._getframe())
    return plain == (lambda: shared)() == 1


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's variables, and leave no reference to them behind."""
    found = dict(frame.f_locals)
    _drop_snapshot(frame)
    return found


def _drop_snapshot(frame: FrameType) -> None:
    """Empty the copy of a function's variables that `f_locals` makes before Python 3.13, which keeps them alive."""
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals.clear()


def store_locals(frame: FrameType) -> None:
    """Make a running function see what was assigned in its `f_locals`.

    There is no portable way, so ask `can_store_locals` before starting work that depends on this.
    """
    if not can_store_locals():
        raise RuntimeError("This Python cannot assign to the variables of a running function.")
    _store_locals(frame)
    _drop_snapshot(frame)


def _twister_in_place(source: random.Random) -> Callable[[], bytes]:
    """Return a function that reads the generator's Mersenne Twister state straight from its memory."""
    return functools.partial(ctypes.string_at, id(source) + _HEADER, _TWISTER.size)


def _twister_copied(source: random.Random) -> bytes:
    """Return the same bytes as `_twister_in_place` reads, by the slower public API."""
    *key, position = random.Random.getstate(source)[1]
    return _TWISTER.pack(position, *key)


@self_test
def _can_read_twister() -> bool:
    """Return whether reading a generator's state from its memory gives the same bytes as the public API."""
    (source := random.Random(1)).random()
    fits = type(source).__basicsize__ >= _HEADER + _TWISTER.size
    return fits and _twister_in_place(source)() == _twister_copied(source)


def watch_seeding(
    patches: Patches,
    on_seeding: Callable[[random.Random, bool], object],
    undoes: Callable[[random.Random, object], object] = do_nothing,
) -> None:
    """Call `on_seeding` whenever a `random.Random` is about to be seeded, with whether the caller chose the seed.

    `undoes` is first asked about each state that `setstate` gets. If it says that this only undoes a seeding, the call
    does not count as one.

    A generator does not record that itself. A wrapper of `random.seed` would miss `from random import seed`, and numba
    would not recognise it. But both `seed` and `setstate` look up `super` in their module, so that is what we patch.
    """

    def watched(*arguments: Any) -> Any:
        if arguments:
            return super(*arguments)
        frame = sys._getframe(1)
        name, variables = frame.f_code.co_name, frame.f_locals
        if name in ("seed", "setstate") and not (frame.f_back and is_ours(frame.f_back)):
            if name == "seed":
                on_seeding(variables["self"], variables["a"] is not None)
            elif not undoes(variables["self"], variables["state"]):
                on_seeding(variables["self"], True)
        return super(variables["__class__"], variables[frame.f_code.co_varnames[0]])

    patches.set(random, "super", watched)


def watch_entropy(patches: Patches, size: int, on_entropy: Callable[[bytes], object]) -> None:
    """Pass to `on_entropy` each string of `size` bytes that `random.SystemRandom` takes from the operating system.

    NumPy gets an unseeded generator's entropy that way. Patching `random` works even if NumPy is imported later.
    """

    def watched(count: int) -> bytes:
        if len(data := os.urandom(count)) == size:
            on_entropy(data)
        return data

    patches.set(random, "_urandom", watched)


def random_state(source: random.Random) -> Callable[[], bytes]:
    """Return a function that reads a generator's state, in place if possible: `getstate` is slower than seeding.

    Both ways give the same bytes, since the seeds of items are derived from them.
    """
    return _twister_in_place(source) if _can_read_twister() else functools.partial(_twister_copied, source)


@functools.cache
def _thread_state_getter() -> Callable[[], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))


def _calls_remaining() -> ctypes.c_int:
    """Return a writable view of how many calls deeper this thread may go before a `RecursionError`."""
    return ctypes.c_int.from_address(_thread_state_getter()() + _RECURSION_REMAINING)


@self_test
def _can_limit_one_thread() -> bool:
    """Return whether `_calls_remaining` really finds this thread's recursion counter."""

    def read(depth: int) -> int:
        return read(depth - 1) if depth else remaining.value

    remaining = _calls_remaining()
    return read(0) - read(3) == 3


class ShallowRecursion:
    """A context manager that lets this thread go only `depth` calls deeper, however high the recursion limit is.

    The limit belongs to every thread, so this thread's own count is changed if possible. Otherwise the limit is lowered
    until the last thread leaves such a block. From Python 3.12, C code has a safe limit of its own.
    """

    _lock = threading.Lock()
    _limits_found: ClassVar[list[int]] = []  # one for each open block that has lowered the limit

    def __init__(self, depth: int) -> None:
        self._depth, self._taken, self._has_lowered_limit = depth, 0, False

    def __enter__(self) -> None:
        if sys.version_info < (3, 12) and (sys.getrecursionlimit() > self._depth or self._limits_found):
            if _can_limit_one_thread():
                self._remaining = _calls_remaining()
                self._taken = max(0, self._remaining.value - self._depth)
                self._remaining.value -= self._taken
            else:
                with self._lock:
                    self._limits_found.append(sys.getrecursionlimit())
                    self._has_lowered_limit, depth = True, len(list(traceback.walk_stack(sys._getframe())))
                    sys.setrecursionlimit(min(self._limits_found[0], depth + self._depth))

    def __exit__(self, *_: object) -> None:
        if self._taken:
            self._remaining.value += self._taken
        elif self._has_lowered_limit:
            with self._lock:
                limit = self._limits_found.pop()
                if not self._limits_found:
                    sys.setrecursionlimit(limit)


def _newline_among_referents(file: io.TextIOWrapper) -> str | None:
    """Find a text file's `newline` among the objects that it holds, since no attribute shows it."""
    return next((part for part in gc.get_referents(file) if type(part) is str and part in _NEWLINES), None)


@self_test
def _can_read_newline() -> bool:
    files = {mode: io.TextIOWrapper(io.BytesIO(), "utf-8", newline=mode) for mode in (None, *_NEWLINES)}
    return all(_newline_among_referents(file) == mode for mode, file in files.items())


def newline_mode(file: io.TextIOWrapper) -> str | None:
    """Return the `newline` that a text file was opened with, so that a worker can open it in the same way.

    There is no portable way, and a guess could change the file's lines, so raise `Refused` if the self-test fails.
    """
    if not _can_read_newline():
        raise Refused("an open text file, which this Python cannot describe", "Pass its path, and open it in the work.")
    return _newline_among_referents(file)


def _results_among_referents(function: Any) -> list[Any]:
    """Return an `lru_cache`'s results, among other objects that the garbage collector sees it hold."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return [result for part in parts if type(part) is dict for result in part.values()]
    links = "_lru_list_elem"  # the values of the cache's own dict
    return [p for p in parts if type(p) is not dict or not any(type(v).__name__ == links for v in p.values())]


@self_test
def _can_read_caches() -> bool:
    functions = [functools.lru_cache(maxsize)(lambda key: [key]) for maxsize in (None, 2)]
    return all(id(function(1)) in map(id, _results_among_referents(function)) for function in functions)


def cached_results(function: Any) -> list[Any]:
    """Return an `lru_cache`'s results, mixed with some other objects. The list is empty if the self-test fails.

    A worker watches them, to notice an item that changes a cached object which later items would get too.
    """
    return _results_among_referents(function) if _can_read_caches() else []


def _entries_among_referents(function: Any) -> list[tuple[Any, Any]]:
    """Return an `lru_cache`'s keys and results. A bounded cache lists them alternately among its referents."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return [pair for part in parts if type(part) is dict for pair in part.items()]
    own = ("_lru_list_elem", CACHED_FUNCTION.__name__)
    parts = [part for part in parts if not (type(part) is type and part.__name__ in own)]
    return list(zip(parts[::2], parts[1::2], strict=False))[: function.cache_info().currsize]


@self_test
def _can_read_entries() -> bool:
    functions = [functools.lru_cache(maxsize)(lambda *key: [key]) for maxsize in (None, 4)]
    wanted = [(1, [(1,)]), (("a", 2), [("a", 2)])]
    return all([each(1), each("a", 2)] and _entries_among_referents(each) == wanted for each in functions)


def cached_entries(function: Any) -> dict[Any, Any]:
    """Return the results in an `lru_cache` by their `cache_key`, so that they can be sent with the function.

    The key of a call with keyword arguments includes the interpreter's own separator object. The dict is empty if the
    self-test fails.
    """
    return dict(_entries_among_referents(function) if _can_read_entries() else [])


def cache_key(arguments: tuple[Any, ...]) -> Any:
    """Return an `lru_cache`'s key for these arguments. It tells `f(1)` from `f(1.0)`, though they are equal.

    A worker looks a call up by it, among the results that `cached_entries` has read in the kernel.
    """
    return arguments[0] if len(arguments) == 1 and type(arguments[0]) in (int, str) else arguments


def _addresses_in_place(objects: list[Any]) -> bytes:
    members = ctypes.c_void_p.from_address(id(objects) + _HEADER + _WORD).value
    return ctypes.string_at(members, len(objects) * _WORD) if members else b""


def _addresses_copied(objects: list[Any]) -> bytes:
    return struct.pack(f"{len(objects)}P", *map(id, objects))


@self_test
def _can_read_lists() -> bool:
    """Return whether a list's memory can be read. A wrong pointer would crash, so its neighbours are checked first."""
    sample = [None, True, False]
    if list.__basicsize__ != _HEADER + 3 * _WORD:
        return False
    length, _, capacity = (ctypes.c_size_t * 3).from_address(id(sample) + _HEADER)
    fits = length == len(sample) and capacity * _WORD == sample.__sizeof__() - list.__basicsize__
    return fits and _addresses_in_place(sample) == _addresses_copied(sample)


def addresses(objects: list[Any]) -> bytes:
    """Return the addresses of a list's members. Two lists with the same addresses hold the same objects.

    This is the quick way to tell that a large container still holds what it did.
    """
    return _addresses_in_place(objects) if _can_read_lists() else _addresses_copied(objects)


@self_test
def _can_reach_class_dict() -> bool:
    [found] = gc.get_referents(vars(sample := type("Sample", (), {})))
    sample.added = True  # type: ignore[attr-defined]
    return type(found) is dict and "added" in found


def own_dict(cls: type) -> Mapping[str, Any]:
    """Return a class's live attributes: if possible the dict behind `__dict__`, whose version is quick to read.

    The search for the notebook's patches passes it to `version_of`, to skip the classes that have not changed.
    """
    return gc.get_referents(vars(cls))[0] if _can_reach_class_dict() else vars(cls)


class _CountedVersion:
    """Counts the changes to a mapping by comparing its values, where Python's own count cannot be read."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self._attributes, self._count, self._addresses = attributes, 0, b""

    @property
    def value(self) -> int:
        """A number that rises whenever the mapping's values differ from those at the last reading."""
        values = list(self._attributes.values())
        if (now := addresses(values)) != self._addresses:
            self._count, self._addresses = self._count + 1, now
            self._held = list(filter(callable, values))  # keep them alive, so that no new function reuses an address
        return self._count


def _version_in_place(attributes: Mapping[str, Any]) -> ctypes.c_uint64:
    """Return a live view of the counter that CPython raises at each change to a dict."""
    return ctypes.c_uint64.from_address(id(attributes) + _HEADER + _WORD)


@self_test
def _can_read_versions() -> bool:
    """Return whether a dict's version counter can be read. From Python 3.14, dicts have none."""
    sample = {"a": 0}
    version, seen = _version_in_place(sample), []
    for key, value in (("a", 1), ("a", 2), ("b", 2)):
        sample[key] = value
        seen.append(version.value)
    return seen[0] < seen[1] < seen[2] == version.value


def version_of(attributes: Mapping[str, Any]) -> Any:
    """Return an object whose `value` changes whenever the mapping does. The caller must keep the mapping alive."""
    is_readable = type(attributes) is dict and _can_read_versions()
    return _version_in_place(attributes) if is_readable else _CountedVersion(attributes)


@self_test
def can_count_references() -> bool:
    """Return whether reference counts rise when a function is made with some globals, or is attached to a class.

    If they do, a job can skip the search for the notebook's patches to libraries while those counts stay the same.
    """
    namespace: dict[str, Any] = {}
    before = sys.getrefcount(namespace)
    function = eval("lambda: None", namespace)
    unattached = sys.getrefcount(function)
    _owner = type("Owner", (), {"method": function})
    return sys.getrefcount(namespace) > before and sys.getrefcount(function) > unattached
