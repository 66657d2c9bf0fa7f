"""Pickles and unpickles the body of a record. The notebook's objects and the item's are stored as references."""

import functools
import importlib
import io
import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from parallel_magics.jobs.store.digests import Seen
from parallel_magics.jobs.store.secrets import Secrets
from parallel_magics.jobs.store.versions import Version
from parallel_magics.transfer.adapters import pydantic_
from parallel_magics.transfer.handlers import handler_for
from parallel_magics.transfer.kinds import numpy_nan
from parallel_magics.transfer.recipes import Deferred
from parallel_magics.transfer.scope import call_from
from parallel_magics.transfer.tracking.state import has_identity

# A body's first byte: a plain pickle, a pickle with references, or a body with secrets cut out.
_PLAIN, _REFERRING, _CUT = b"p", b"r", b"c"
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
Reference = tuple[Any, ...]


def _has_name(obj: Any) -> bool:
    """Return whether this is a class or function that pickle can find by name, and so loads in its current version."""
    if not isinstance(obj, type | FunctionType):
        return False
    path = obj.__qualname__.split(".")
    return (
        functools.reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(obj.__module__)) is obj
    )


def _references(space: str, seen: Seen | None) -> Iterator[tuple[Reference, Any]]:
    """Yield each object that needs a reference, with that reference: its digest, and how many equal ones precede it."""
    counts = Counter[bytes]()
    for obj, found in (seen or {}).values():
        if has_identity(obj) and not _has_name(obj):
            yield (space, found, counts[found]), obj
            counts[found] += 1


def _closed_file(name: str, is_text: bool) -> Any:
    """Return a closed file object with this name, for a variable that a stored item's `with` block left behind."""
    with io.FileIO(os.devnull) as raw:
        raw.name = name
        return io.TextIOWrapper(io.BufferedReader(raw), "utf-8") if is_text else io.BufferedReader(raw)


class _RecordPickler(pickle.Pickler):
    """Pickles a record, with references in place of the objects that a later run will have its own copies of."""

    known: tuple[dict[int, Reference], ...]
    has_referred = False

    def persistent_id(self, obj: Any) -> Reference | None:
        """Return the reference to store in place of this object, or None to pickle it as usual."""
        found: Reference | None
        if type(obj) in _FILES and obj.closed:  # a `with` block leaves a closed file in its variable
            found = "closed file", obj.name, isinstance(obj, io.TextIOWrapper)
        elif not (found := self.known[0].get(id(obj)) or self.known[1].get(id(obj))):
            return None
        self.has_referred = True
        return found

    def reducer_override(self, obj: Any) -> Any:
        """Reduce the objects that plain pickle would refuse, or would store incompletely."""
        if type(obj) is Deferred:
            return obj.recipe()
        reducer = pydantic_.reduce_parametrised if isinstance(obj, type) else handler_for(type(obj)).complete
        return (reducer and reducer(obj)) or NotImplemented


class _RecordUnpickler(pickle.Unpickler):
    """Unpickles a record, and resolves its references to this run's objects."""

    bodies: "Bodies"
    item: Seen | None

    @functools.cached_property
    def _of_item(self) -> dict[Reference, Any]:
        """The current item's objects that a record may refer to, by reference."""
        return dict(_references("item", self.item))

    def persistent_load(self, reference: Reference) -> Any:
        """Return the object for a stored reference. Raise `LookupError` if it has changed since."""
        if reference[0] == "nan":
            return importlib.import_module("numpy").nan
        if reference[0] == "closed file":
            return _closed_file(reference[1], reference[2])
        objects = self._of_item if reference[0] == "item" else self.bodies.shared
        if reference not in objects:
            raise LookupError("it holds an object of the notebook's that has changed")
        return objects[reference]


class Bodies:
    """Pickles and unpickles the bodies of one run's records: what the store holds for each item."""

    def __init__(self, version: Version, marks: Mapping[str, object]) -> None:
        """Prepare for one version's records. `marks` are further objects to store by name."""
        self._version, self._marks, self.secrets = version, marks, Secrets(version.values, version.strings)

    @functools.cached_property
    def shared(self) -> dict[Reference, Any]:
        """The notebook's objects that a record may refer to, by reference."""
        variables = self._version.values.items()
        return {
            **dict(_references("shared", self._version.seen)),
            **{("variable", name): obj for name, obj in variables if has_identity(obj) and not _has_name(obj)},
            **{("mark", name): obj for name, obj in self._marks.items()},
        }

    @functools.cached_property
    def _known(self) -> dict[int, Reference]:
        """The reference of each object in `shared`, by the object's id."""
        return {id(obj): reference for reference, obj in self.shared.items()}

    def pack(self, value: tuple[Any, ...], item: Seen | None, is_flat: bool, strictly: bool = False) -> bytes:
        """Pickle a record's body, and cut out its secrets. With `strictly`, cut out every string of the shared data.

        `is_flat` promises that the value holds only plain values, which allows a quicker pickle.
        """
        if is_flat:
            body = _PLAIN + pickle.dumps(value, 5)
        else:
            pickler = _RecordPickler(file := io.BytesIO(), 5)
            of_item = {id(obj): reference for reference, obj in _references("item", item)} if item else {}
            pickler.known = of_item | {id(numpy_nan()): ("nan",)}, self._known
            file.write(_REFERRING)
            pickler.dump(value)
            file.seek(0)
            file.write(_REFERRING if pickler.has_referred else _PLAIN)
            body = file.getvalue()
        return _CUT + pickle.dumps(pieces, 5) if (pieces := self.secrets.cut(body, strictly)) else body

    def open(self, body: bytes, item: Seen | None) -> Any:
        """Unpickle a record's body. Raise `LookupError` if an object or a secret that it refers to has changed."""
        notebook = vars(sys.modules["__main__"])
        if body.startswith(_PLAIN):
            return call_from(notebook, functools.partial(pickle.loads, memoryview(body)[1:]))
        (file := io.BytesIO(body)).seek(1)
        if body.startswith(_CUT):
            return self.open(self.secrets.restore(pickle.load(file)), item)
        unpickler = _RecordUnpickler(file)
        unpickler.bodies, unpickler.item = self, item
        return call_from(notebook, unpickler.load)
