"""Trackers notice that an object has changed in one process, and make the same change to its original in another.

There is one class for each way of doing so. The table in `transfer/handlers.py` says which types use which.
"""

import gc
import io
import pickle
import types
import zlib
from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from parallel_magics.transfer.adapters import numpy_, pandas_, pillow_, rdkit_, scipy_, torch_
from parallel_magics.transfer.adapters.instances import peek_attributes
from parallel_magics.transfer.attributes import CONTAINERS, attributes_of, content_of, without_caches
from parallel_magics.transfer.kinds import ATOMS, all_flat, by_type, is_value_type, loaded, same_value
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.reducers import whole

HELD = "held "  # begins the names under which `OwnPickleTracker` lists an object's real attributes
_BARE_CONTAINERS = (OrderedDict, *CONTAINERS)


@dataclass(slots=True)
class ObjectState:
    """A shallow snapshot of one object, to compare with a later snapshot."""

    parts: list[Any]  # compared by identity; the values of the attributes come last
    names: tuple[str, ...] = ()  # the names of the attributes
    mark: Any = None  # a checksum or other summary of the content, compared by equality

    def content(self) -> tuple[Any, ...]:
        return tuple(self.parts[: len(self.parts) - len(self.names)])

    def attributes(self) -> dict[str, Any]:
        return dict(zip(self.names, self.parts[len(self.parts) - len(self.names) :], strict=True))


Reader = Callable[[Any, Container[int]], ObjectState]
Saved = tuple[Any, dict[str, Any] | None]  # an object's new content, and its new attributes; `--keep` stores these


class Tracker:
    """The base of all trackers. Used as it is, it suits an object that has an identity but no state to compare."""

    def __init__(self, tracker_for: "Callable[[type], Tracker | None]") -> None:
        """`tracker_for` finds the trackers of the objects inside this one."""
        self._tracker_for = tracker_for

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        """Return the object's shallow state. `sent` holds the ids of the objects sent between processes."""
        return ObjectState([])

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        """Return what the original needs to catch up with this changed copy, or None if it cannot."""
        return None

    def restore(self, obj: Any, content: Any) -> None:
        """Give the original the content that `save` returned."""


class Untracked(Tracker):
    """Marks the types whose changes, if they have any, are not changes to the notebook's data."""


class InstanceTracker(Tracker):
    """Tracks an object's attributes, and its members if it is a container."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        attributes = without_caches(type(obj), peek_attributes(obj))
        return ObjectState([*content_of(obj), *attributes.values()], tuple(attributes))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        content = tuple(obj.items()) if isinstance(obj, dict) else tuple(content_of(obj))
        return content, None if type(obj) in CONTAINERS else attributes_of(obj)

    def restore(self, obj: Any, content: Any) -> None:
        if not isinstance(obj, CONTAINERS):
            return
        # A subclass's overrides have run in the worker, and their effects are in the content.
        base: Any = next(cls for cls in type(obj).__mro__ if cls in _BARE_CONTAINERS)
        base.clear(obj)
        if issubclass(base, dict):
            for key, value in content:
                base.__setitem__(obj, key, value)
        else:
            getattr(base, "update" if base is set else "extend")(obj, content)


class CollectionTracker(InstanceTracker):
    """A quicker tracker for a plain list, tuple, set or deque, which has no attributes."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState(list(obj))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved:
        return tuple(obj), None


class DictTracker(InstanceTracker):
    """A quicker tracker for a plain dict, which has no attributes."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState([*obj, *obj.values()])


class DefaultDictTracker(InstanceTracker):
    """Tracks a `defaultdict` with its factory. A new factory cannot be applied to the original."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        state = super().read(obj, sent)
        state.mark = obj.default_factory
        return state

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        return super().save(obj, before, now) if before.mark == now.mark else None


@by_type
def _fields_of_exception(cls: type) -> list[Any]:
    """Return the descriptors of what an exception holds outside its `__dict__`, such as `args` and `errno`."""
    own = [each for base in cls.__mro__ if base.__module__ == "builtins" for each in vars(base).values()]
    links = [vars(BaseException)[name] for name in ("args", "__cause__", "__context__")]
    return links + [each for each in own if isinstance(each, types.MemberDescriptorType)]


class ExceptionTracker(InstanceTracker):
    """Tracks an exception with its built-in fields. A change to one of those cannot be applied to the original."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        state = super().read(obj, sent)
        state.parts[:0] = (field.__get__(obj) for field in _fields_of_exception(type(obj)))
        return state

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        return super().save(obj, before, now) if same_value(before.content(), now.content()) else None


class ClassTracker(Tracker):
    """Tracks the attributes of a class that the notebook defines."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        own = vars(obj) if obj.__module__ == "__main__" else {}
        attributes = {n: value for n, value in own.items() if not n.startswith("_abc") and n[0] + n[-1] != "__"}
        return ObjectState(list(attributes.values()), tuple(attributes))


class FunctionTracker(Tracker):
    """Tracks the closure, defaults and attributes of a function that the notebook defines."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        if obj.__globals__.get("__name__") != "__main__":  # a library's wrapper may keep caches
            return ObjectState([getattr(obj, "__wrapped__", None)])
        held = *(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__
        return ObjectState([*held, *vars(obj).values()], tuple(vars(obj)))


class CellTracker(Tracker):
    """Tracks one variable of a closure."""

    def read(self, obj: types.CellType, sent: Container[int]) -> ObjectState:
        try:
            return ObjectState([obj.cell_contents])
        except ValueError:
            return ObjectState([])


class MethodTracker(Tracker):
    """Tracks a bound method only so that a `Watch` reaches its object and its function, which can change."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState([obj.__self__, getattr(obj, "__func__", None)])


class ViewTracker(Tracker):
    """Tracks a dict's `keys()`, `values()` or `items()` only so that a `Watch` reaches the dict."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState(gc.get_referents(obj))


class BytesTracker(Tracker):
    """Tracks a `bytearray` or an `array.array` by its checksum."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState([], mark=zlib.crc32(obj))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved:
        return obj[:], None

    def restore(self, obj: Any, content: Any) -> None:
        obj[:] = content


class FileTracker(Tracker):
    """Tracks the position of an open file, and whether it has been closed."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        try:
            return ObjectState([], mark=obj.tell())
        except (OSError, ValueError):
            return ObjectState([], mark="closed" if obj.closed else "iterated")

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        return None if now.mark == "iterated" else (now.mark, None)

    def restore(self, obj: Any, content: Any) -> None:
        obj.close() if content == "closed" else obj.seek(content)


class ArrayTracker(Tracker):
    """Tracks a NumPy array by its checksum, or by its elements if they are objects."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        attributes = without_caches(type(obj), attributes_of(obj))  # a masked array has its mask there
        traits = obj.flags.writeable, obj.dtype.names  # a change to these cannot be sent back
        if obj.dtype.kind == "O":
            return ObjectState([*obj.ravel().tolist(), *attributes.values()], tuple(attributes), (obj.shape, traits))
        mark = _checksum(obj.tolist(), (), [], self._tracker_for) if obj.dtype.hasobject else numpy_.mark(obj)
        return ObjectState([*attributes.values()], tuple(attributes), (mark, traits))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        if before.mark[1] != now.mark[1]:
            return None
        return obj.copy(), attributes_of(obj) if is_users(type(obj)) else None

    def restore(self, obj: Any, content: Any) -> None:
        numpy_.overwrite(obj, content)


class RecordTracker(Tracker):
    """Tracks one row of a NumPy array with named fields. In the kernel, such a row is a view of its array."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState(list(obj.item()) if obj.dtype.hasobject else [], mark=obj.tobytes())

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        return (tuple((name, obj[name]) for name in obj.dtype.names), None) if obj.dtype.names else None

    def restore(self, obj: Any, content: Any) -> None:
        for name, value in content:
            obj[name] = value


class TensorTracker(Tracker):
    """Tracks a PyTorch tensor, its gradient and its hooks. A change to the hooks cannot be applied to the original."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        own = whole.own_attributes(obj) if vars(obj) else {}
        hooks = [(key, id(hook)) for _, table in torch_.hooks(obj) for key, hook in table.items()]
        return ObjectState([torch_.gradient(obj), *own.values()], tuple(own), (torch_.mark(obj), hooks))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        if before.mark[1] != now.mark[1]:
            return None
        return torch_.content(obj), attributes_of(obj) if before.names or now.names else None

    def restore(self, obj: Any, content: Any) -> None:
        torch_.overwrite(obj, content)


class DataFrameTracker(Tracker):
    """Tracks a pandas dataframe or series."""

    def mutable_cells(self, obj: Any) -> list[Any]:
        """Return the mutable cells, such as lists. A copy of the dataframe, or of a row, shares these objects."""
        blocks = (block.ravel().tolist() for block in pandas_.blocks(obj) if block.dtype == object)
        return [cell for cells in blocks if not all_flat(cells) for cell in cells if self._tracker_for(type(cell))]

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        held, own = self.mutable_cells(obj), whole.own_attributes(obj)
        mark = _checksum(obj.__getstate__(), set(map(id, held)), [], self._tracker_for)
        axes = [axis for axis in obj.axes if id(axis) in sent]  # other objects may hold the same index
        return ObjectState([*held, *axes, *own.values()], tuple(own), mark)

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved:
        return pandas_.whole_copy(obj), None

    def restore(self, obj: Any, content: Any) -> None:
        pandas_.overwrite(obj, content)


class IndexTracker(Tracker):
    """Tracks the names and the frequency of a pandas index, whose values cannot change."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState(list(obj.names), mark=getattr(obj, "freq", None))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        return (tuple(obj.names), None) if before.mark == now.mark else None

    def restore(self, obj: Any, content: Any) -> None:
        obj.names = list(content)


class SparseTracker(Tracker):
    """Tracks the entries of a SciPy sparse matrix, whatever order it stores them in."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState([], mark=scipy_.mark(obj))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved:
        return obj.copy(), None

    def restore(self, obj: Any, content: Any) -> None:
        vars(obj).clear()
        vars(obj).update(vars(content))


class ImageFileTracker(Tracker):
    """Tracks an image that Pillow has opened, without decoding it.

    A change to its attributes, such as `format`, or to its EXIF tags cannot be applied to the original.
    """

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        own = pillow_.attributes(obj)
        return ObjectState(list(own.values()), tuple(own), (pillow_.mark(obj), pillow_.edited_tags(obj)))

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        is_same = same_value((before.names, *before.parts), (now.names, *now.parts)) and before.mark[1] == now.mark[1]
        return (pillow_.content(obj), None) if is_same and now.mark[0] != pillow_.CLOSED else None

    def restore(self, obj: Any, content: Any) -> None:
        pillow_.overwrite(obj, content)


class MoleculeTracker(Tracker):
    """Tracks an RDKit molecule and its properties. A worker's change cannot be applied to the original."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        return ObjectState([*vars(obj).values()], tuple(vars(obj)), rdkit_.mark(obj))


class PickleTracker(Tracker):
    """Tracks an object that decides for itself what is pickled. Its state is what its pickle would hold."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        try:
            recipe = obj.__reduce_ex__(5)
            dropped = whole.dropped_from(obj, recipe) if whole.may_drop_attributes(type(obj)) else {}
        except Exception:
            return InstanceTracker(self._tracker_for).read(obj, sent)
        if isinstance(recipe, str):
            return ObjectState([])
        parts: list[Any] = []
        state = recipe[2] if len(recipe) > 2 else None
        attributes = without_caches(type(obj), state if type(state) is dict else {"": state})
        values = [
            value
            if type(value) in ATOMS or (id(value) in sent and value is not obj)
            else _checksum(value, sent, parts, self._tracker_for)
            for value in attributes.values()
        ]
        if any(type(value) in CONTAINERS for value in values) and not attributes_of(obj):
            # A compiled object may have made an empty container only for its pickle. Filling the original of that
            # container does not reach the object, so the object must count as changed too.
            values = [(value, not value) if type(value) in CONTAINERS else value for value in values]
        mark = _checksum((recipe[1], dropped), sent, parts, self._tracker_for)
        return ObjectState(parts=[*parts, *values], names=tuple(attributes), mark=mark)

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        if before.mark != now.mark:  # the arguments of its constructor have changed, or what its pickle drops
            return None
        if not set(before.names) <= set(now.names):  # to set a state would not delete the attribute
            return None
        state = (*obj.__reduce_ex__(5), None)[2]
        if type(state) is dict:
            return dict(state), None
        return (state, None) if hasattr(obj, "__setstate__") else None

    def restore(self, obj: Any, content: Any) -> None:
        obj.__setstate__(content) if hasattr(obj, "__setstate__") else vars(obj).update(content)


class ImageTracker(PickleTracker):
    """Tracks a Pillow image that has no file, with the EXIF tags that its pickle leaves out."""

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        state = super().read(obj, sent)
        state.mark = state.mark, pillow_.edited_tags(obj)
        return state


class OwnPickleTracker(PickleTracker):
    """Tracks an object of the user's whose class decides what is pickled, with the attributes that it leaves out.

    Those are compared by identity alone, since they are often files or caches. A change to one cannot be sent back.
    """

    def read(self, obj: Any, sent: Container[int]) -> ObjectState:
        state, attributes = super().read(obj, sent), attributes_of(obj)
        state.parts += (value if type(value) in ATOMS else id(value) for value in attributes.values())
        state.names += tuple(HELD + str(name) for name in attributes)
        return state

    def save(self, obj: Any, before: ObjectState, now: ObjectState) -> Saved | None:
        old, new = before.attributes(), now.attributes()
        changed = {name for name in old.keys() | new.keys() if not same_value(old.get(name), new.get(name))}
        unsent = {HELD + name for name in _left_out(obj)}
        is_pickle_same = all(name.startswith(HELD) for name in changed)
        return None if is_pickle_same or changed & unsent else super().save(obj, before, now)

    def restore(self, obj: Any, content: Any) -> None:
        """Restore the pickled state, and keep the attributes that this would only blank."""
        left_out = _left_out(obj) if type(content) is dict else {}
        super().restore(obj, content)
        for name in left_out.keys() - (name for name, value in attributes_of(obj).items() if value is not None):
            object.__setattr__(obj, name, left_out[name])


def _left_out(obj: Any) -> dict[str, Any]:
    """Return the attributes that the object's pickled state lacks or blanks, or none if that state is not a dict."""
    state: Any = (*obj.__reduce_ex__(5), None)[2]
    attributes = attributes_of(obj) if type(state) is dict else {}
    return {name: value for name, value in attributes.items() if value is not None and state.get(name) is None}


_READ_AS_MARKS = frozenset({ArrayTracker, TensorTracker, FileTracker, ImageFileTracker, MoleculeTracker})
_OF_DEFINITIONS = frozenset({ClassTracker, FunctionTracker})


class _ChecksumPickler(pickle.Pickler):
    """Pickles an object only to make a checksum of its content."""

    sent: Container[int]
    parts: list[Any]
    tracker_for: Callable[[type], Tracker | None]

    def persistent_id(self, obj: Any) -> Any:
        """Return a short substitute for a part that is tracked in another way, or None to pickle it."""
        if type(obj) in ATOMS or type(obj) is tuple:
            return None
        if id(obj) in self.sent:
            self.parts.append(obj)
            return 0
        if isinstance(obj, loaded("pandas.arrays", "DatetimeArray", "TimedeltaArray")):  # these pickle their caches
            return repr((str(obj.dtype), numpy_.mark(obj.asi8)))
        if (tracker := self.tracker_for(type(obj))) is None:
            return None if is_value_type(type(obj)) else 0
        if type(tracker) in _READ_AS_MARKS and getattr(obj, "dtype", None) != "O":
            return repr(tracker.read(obj, ()).mark)
        return 0 if type(tracker) in _OF_DEFINITIONS else None


def _checksum(
    value: object, sent: Container[int], parts: list[Any], tracker_for: Callable[[type], Tracker | None]
) -> int | None:
    """Return a checksum of `value`, or None if pickling fails. Objects in `sent` are added to `parts` instead."""
    file = io.BytesIO()
    pickler = _ChecksumPickler(file, 5)
    pickler.sent, pickler.parts, pickler.tracker_for = sent, parts, tracker_for
    try:
        pickler.dump(value)
    except Exception:
        return None
    return zlib.crc32(file.getbuffer())
