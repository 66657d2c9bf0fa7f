"""Finds what the kernel has put on imported modules and classes, which a worker's own import would lack."""

import operator
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, count
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from parallel_magics.system import collector
from parallel_magics.transfer import scope
from parallel_magics.transfer.adapters import cpython, fastcore_, plum_
from parallel_magics.transfer.attributes import CONTAINERS, attributes_of
from parallel_magics.transfer.handlers import tracker_for
from parallel_magics.transfer.kinds import ATOMS, by_type, is_value_type, loaded
from parallel_magics.transfer.origin import (
    is_importable,
    is_importable_module,
    is_mutable_class,
    is_users,
    module_dict,
    own_file,
)
from parallel_magics.transfer.scope import Attachment
from parallel_magics.transfer.tracking import trackers
from parallel_magics.transfer.tracking.changes import Watch

_Site = tuple[Any, str]  # a module or class, and an attribute of it
_WRAPPERS = frozenset({classmethod, staticmethod, property, MethodType})

_is_dispatcher = by_type(lambda cls: cls in loaded("plum", "Function") + fastcore_.dispatch_types())
_is_descriptor = by_type(lambda cls: is_mutable_class(cls) and any("__get__" in vars(base) for base in cls.__mro__))


def attach(*parts: Any) -> None:
    """Record an `Attachment` during unpickling, for the receiver to apply afterwards."""
    scope.current.get().attachments.append(Attachment(*parts))


def is_notebooks(value: Any, namespace: dict[str, Any], depth: int = 3) -> bool:
    """Return whether the value is a notebook function, bare or wrapped, or an accessor for a notebook class.

    `depth` is how many more wrappers to look inside. A notebook class counts only when it is inside a wrapper.
    """
    inner: Iterable[object]
    if isinstance(value, FunctionType):
        if value.__globals__ is namespace:
            return True
        inner = [vars(value).get("__wrapped__")]
    elif isinstance(value, classmethod | staticmethod | MethodType):
        inner = [value.__func__]
    elif isinstance(value, property):
        inner = [value.fget, value.fset]
    elif _is_dispatcher(type(value)):
        inner = (plum_ if type(value) in loaded("plum", "Function") else fastcore_).implementations(value)
    elif _is_descriptor(type(value)):
        inner = attributes_of(value).values()
    else:
        return depth < 3 and isinstance(value, type) and value.__module__ == "__main__"
    return depth > 0 and any(part is not None and is_notebooks(part, namespace, depth - 1) for part in inner)


def is_accessor(patch: object) -> bool:
    """Return whether a patch is a custom descriptor, such as a pandas accessor, and not a dispatcher.

    With `keep`, accessors go into a separate part of the version from the other patches.
    """
    return _is_descriptor(type(patch)) and not _is_dispatcher(type(patch))


class _Owners:
    """The modules and classes that may have been patched. Each is searched again only if its attributes change."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._known: set[int] = set()
        self._owners: list[tuple[Any, Mapping[str, Any]]] = []
        self._versions: list[Any] = []
        self._seen: list[int | None] = []  # the version at which each was searched
        self._sites: dict[int, list[_Site]] = {}

    def _enrol(self, owner: Any, attributes: Mapping[str, Any]) -> None:
        """Add a module or class to those that are searched for patches."""
        self._known.add(id(owner))
        self._owners.append((owner, attributes))
        self._versions.append(cpython.version_of(attributes))
        self._seen.append(None)

    def search(self) -> list[_Site]:
        """Return every attribute of an importable module or class that holds a notebook function."""
        modules = list(sys.modules.values())
        for module in compress(modules, map(operator.not_, map(self._known.__contains__, map(id, modules)))):
            # `sys` holds this process's own hooks.
            if module is not sys and module_dict(module).get("__name__", "__main__") != "__main__":
                self._enrol(module, module_dict(module))
        done = 0
        while done < len(self._owners):  # a search may find further classes
            now = list(map(operator.attrgetter("value"), self._versions[done:]))
            for position in compress(count(done), map(operator.ne, now, self._seen[done:])):
                self._search_one(position, now[position - done])
            done += len(now)
        return [site for sites in self._sites.values() for site in sites if _can_import(site[0])]

    def _search_one(self, position: int, version: int | None) -> None:
        """Record the patches of one module or class, and enrol the classes that it holds."""
        (owner, attributes), namespace, sites = self._owners[position], self.namespace, list[_Site]()
        for name, value in list(attributes.items()):
            if (cls := type(value)) is FunctionType:
                if value.__globals__ is not namespace and not hasattr(value, "__wrapped__"):
                    continue
            elif cls in ATOMS:
                continue
            elif issubclass(cls, type):
                if id(value) not in self._known and _may_be_patched(value):
                    self._enrol(value, cpython.own_dict(value))
                continue
            elif _is_dispatcher(cls):  # it gains functions without its owner changing, so search that every time
                version = None
            elif cls not in _WRAPPERS and not _is_descriptor(cls):
                continue
            if is_notebooks(value, namespace):
                sites.append((owner, name))
        self._sites.pop(position, None)
        if sites:
            self._sites[position] = sites
        self._seen[position] = version


def _may_be_patched(cls: type) -> bool:
    """Return whether to search a class. A notebook's class is sent by value, and must not be kept alive here."""
    return is_mutable_class(cls) and cpython.own_dict(cls).get("__module__") != "__main__"


class _Found(NamedTuple):
    """The outcome of one search for patches. Any thread may search, so it is replaced as a whole."""

    # The result of `PatchFinder._signature` at the search, or None to search again.
    sign: object
    sites: list[_Site]
    held: list[object]  # the patches, kept alive so that replacing one changes the reference counts


class PatchFinder:
    """Finds notebook functions that are attached to libraries, as fastai's `@patch` does."""

    def __init__(self) -> None:
        self._found = _Found(sign=None, sites=[], held=[])
        self._owners: _Owners | None = None
        self._lock = threading.RLock()
        # Our short-lived objects that each hold one reference to a `namespace`, which `_signature` subtracts.
        self.holders = WeakValueDictionary[int, Any]()

    def find(self, namespace: dict[str, Any], search: bool) -> list[Attachment]:
        """Return the notebook's patches. Without `search`, look only where patches were found before."""
        sign, sites = self._found[:2]
        if search and (before := self._signature(namespace)) != sign:
            with collector.Paused():  # the search's many lists would trigger a full garbage collection
                sites = self._search(namespace)
            undisturbed = self._signature(namespace) == before  # if not, another thread may have added a patch
            found = self._found = _Found(sign=None, sites=sites, held=[vars(owner).get(name) for owner, name in sites])
            if undisturbed:
                self._found = found._replace(sign=self._signature(namespace))
        patches = ((owner, name, vars(owner).get(name)) for owner, name in sites)
        return [
            Attachment(*_address(owner), name, value)
            for owner, name, value in patches
            if is_notebooks(value, namespace)
        ]

    def _signature(self, namespace: dict[str, Any]) -> object:
        """Return reference counts that change when a function is defined or attached, to avoid needless searches."""
        if not cpython.can_count_references():
            return object()  # equal to no other signature, so every job searches
        functions = [value for value in list(namespace.values()) if type(value) is FunctionType]
        ours = sum(each.namespace is namespace for held in self.holders.valuerefs() if (each := held()))
        ours += bool(self._owners and self._owners.namespace is namespace)
        return id(namespace), sys.getrefcount(namespace) - ours, sum(map(sys.getrefcount, functions))

    def _search(self, namespace: dict[str, Any]) -> list[_Site]:
        """Search all libraries for patches, reusing what the last search of this namespace has learnt."""
        with self._lock:
            owners, self._owners = self._owners, None  # an interrupt may leave them half searched
            if not owners or owners.namespace is not namespace:
                owners = _Owners(namespace)
            sites, self._owners = owners.search(), owners
            return sites

    def after_fork(self) -> None:
        """Replace the lock in a forked child, where the thread that held it may no longer exist."""
        self._lock = threading.RLock()


def _can_import(owner: Any) -> bool:
    """Return whether a worker can find this module or class by name, as it must to put a patch on it."""
    return is_importable(owner) if isinstance(owner, type) else is_importable_module(owner.__name__)


def _address(owner: Any) -> tuple[str, tuple[str, ...]]:
    """Return a module's or class's location: the module's name, and the attributes that lead from it."""
    if isinstance(owner, ModuleType):
        return owner.__name__, ()
    return owner.__module__, tuple(owner.__qualname__.split("."))


def own_modules_behind(names: Iterable[str], seen: set[str]) -> list[str]:
    """Return the user's own modules among `names`, and those that they use. Add every name visited to `seen`.

    A job sends the `module_data` of each, since a worker's fresh import would lack what the notebook has set there.
    """
    found, stack = [], [name for name in names if name not in seen]
    while stack:
        name = stack.pop()
        if name not in seen and own_file(module := sys.modules.get(name)):
            found.append(name)
            for value in list(module_dict(module).values()):
                if isinstance(value, ModuleType):
                    stack.append(module_dict(value).get("__name__", ""))
                else:
                    stack.append((value if isinstance(value, type | FunctionType) else type(value)).__module__)
        seen.add(name)
    return found


def is_plain_data(value: object) -> bool:
    """Return whether this is only values, containers, arrays and simple records, with no definition or handle."""
    if is_value_type(type(value)):
        return True
    of_pandas = trackers.DataFrameTracker, trackers.IndexTracker
    of_data = trackers.ArrayTracker, trackers.TensorTracker, trackers.BytesTracker, *of_pandas
    reached = list(Watch().add([value]).objects())
    return bool(reached) and all(
        type(obj).__module__ in ("collections", "argparse")
        or type(obj) in (*CONTAINERS, tuple, frozenset, SimpleNamespace)
        or type(tracker_for(type(obj))) in of_data
        or (isinstance(tracker_for(type(obj)), trackers.InstanceTracker) and is_users(type(obj)))
        for obj in reached
    )


def module_data(name: str) -> Iterator[Attachment]:
    """Yield the plain data of a user's module and its classes, since the notebook may have set `config.RATE`."""
    attributes = module_dict(sys.modules[name])
    classes = [v for v in attributes.values() if type(v) is type and v.__module__ == name and is_importable(v)]
    for owner in (sys.modules[name], *classes):
        for key, value in list(vars(owner).items()):
            if not key.startswith("__") and is_plain_data(value):
                yield Attachment(*_address(owner), key, value)
