"""Notices which objects have changed, and makes the same changes to their originals."""

import functools
import io
import pickle
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from operator import is_
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, cast

from parallel_magics.errors import UnsafeLoop
from parallel_magics.transfer.attributes import attributes_of, holds_users_data, set_attributes
from parallel_magics.transfer.handlers import tracker_for
from parallel_magics.transfer.kinds import ATOMS, all_flat, same_value
from parallel_magics.transfer.tracking.state import reader_for
from parallel_magics.transfer.tracking.trackers import HELD, ObjectState, Reader
from parallel_magics.transfer.tracking.trees import Slice, Tree

_FIELDS = (GetSetDescriptorType, MemberDescriptorType)  # plain attributes of a compiled class, and slots
Delta = tuple[Any, Any, dict[str, Any] | None]  # the object, its new content, its new attributes


class Budget:
    """Limits checks for changes to a twentieth of the time. A check shorter than `free` seconds does not count."""

    def __init__(self, free: float = 0.0) -> None:
        self._free, self._started, self._next = free, 0.0, 0.0

    def begin(self, force: bool = False) -> bool:
        """Start timing a check, and return whether one is due."""
        self._started = time.perf_counter()
        return force or self._started >= self._next

    def end(self) -> None:
        """Finish timing a check, and put off the next one in proportion to how long this one took."""
        spent = time.perf_counter() - self._started
        self._next = self._started + 20 * spent if spent > self._free else 0


class Watch:
    """A snapshot of every object that some roots reach, for finding out later which of them have changed.

    `sent` holds the ids of the objects that were sent between processes, and `skip` those of the objects to stop at.
    `trees` holds, by the id of the root, each `Tree` whose state has just been read. A tree's containers get entries of
    their own only once their `Slice` has changed.
    """

    def __init__(
        self,
        sent: Container[int] = (),
        skip: Container[int] = (),
        trees: Mapping[int, Tree] = {},
        is_meant: Callable[[object], bool] = lambda _: False,
    ) -> None:
        """`is_meant` tells whether the code sets out to change an object, so that no change is taken for a cache."""
        self._is_meant = is_meant
        self._trees, self._slices = trees, dict[Slice, object]()
        # By id: the object, the function that reads its state, its last state, and its root's label.
        self.entries: dict[int, tuple[Any, Reader, ObjectState, object]] = {}
        self._sent, self._skip = sent, skip

    def add(self, roots: Iterable[object], label: object = None) -> "Watch":
        """Record the state of every new object that `roots` reach, under `label`. Return this watch."""
        entries, sent, skip, trees, stack = self.entries, self._sent, self._skip, self._trees, list(roots)
        while stack:
            obj = stack.pop()
            if type(obj) in ATOMS or id(obj) in entries or id(obj) in skip:
                continue
            if trees and (tree := trees.get(id(obj))):
                if tree.slices[0] not in self._slices:
                    self._slices.update(dict.fromkeys(tree.slices, label))
                    stack += tree.leaves
            elif read := reader_for(type(obj)):
                state = read(obj, sent)
                entries[id(obj)] = obj, read, state, label
                if not (ATOMS.issuperset(map(type, state.parts)) or (len(state.parts) > 8 and all_flat(state.parts))):
                    stack += state.parts
        return self

    def objects(self) -> Iterator[Any]:
        """Yield the watched objects. Some callers make a watch only to list all that a value holds."""
        return (entry[0] for entry in self.entries.values())

    def labels(self) -> dict[int, Any]:
        """Return the label of each object's root, by the object's id, such as which item holds that object."""
        return {key: entry[3] for key, entry in self.entries.items()}

    def changed(self) -> list[tuple[Any, object]]:
        """Return the objects that have changed since the last check, with the labels of their roots."""
        return [(obj, label) for obj, label, _ in self._compare()]

    def changed_parts(self) -> list[tuple[Any, object, list[str | None]]]:
        """Like `changed`, but also list each object's changed attributes, with None for a change to its content.

        A worker reports these, so that the next run can record the edits to just those parts.
        """
        found = []
        for obj, label, before in self._compare():
            now = self.entries[id(obj)][2]
            old, new = before.attributes(), now.attributes()
            names = [name for name in {**old, **new} if not same_value(old.get(name, old), new.get(name, new))]
            is_same = before.mark == now.mark and same_value(before.content(), now.content())
            found.append((obj, label, [*names, *[None] * (not is_same)]))
        return found

    def deltas(self) -> list[Delta]:
        """Return the changes since the last check, in the form that `apply_delta` makes to the originals."""
        deltas = []
        for obj, _, before in self._compare():
            if id(obj) not in self._sent:
                raise _cannot_write_back(obj)
            deltas.append(_delta(obj, before, self.entries[id(obj)][2]))
        return deltas

    def changed_so_far(self) -> tuple[dict[int, ObjectState], dict[int, tuple[Any, ObjectState]]]:
        """Return the earlier state of each changed object, and every object with its current state, both by id.

        The snapshot is not updated, so a later call reports these changes again. A dedicated process works out from
        them the edits to send to the kernel, and may do so several times.
        """
        earlier = dict(self.entries)
        try:
            changed = {id(obj): before for obj, _, before in self._compare()}
            return changed, {key: (obj, state) for key, (obj, _, state, _) in self.entries.items()}
        finally:
            self.entries = earlier

    def _compare(self) -> list[tuple[Any, object, ObjectState]]:
        """Return each changed object with its label and earlier state, and update the snapshot."""
        found = []
        for changed in [each for each in self._slices if not each.is_unchanged()]:
            label = self._slices.pop(changed)
            for obj, parts in changed.as_they_were():
                self.entries.setdefault(id(obj), (obj, cast(Reader, reader_for(type(obj))), ObjectState(parts), label))
        for key, (obj, read, before, label) in self.entries.items():
            if type(obj) is tuple:
                continue
            now = read(obj, self._sent)
            same = before.names == now.names and before.mark == now.mark and len(before.parts) == len(now.parts)
            if not (same and all(map(is_, before.parts, now.parts))) and _differs(obj, before, now, self._is_meant):
                self.entries[key] = obj, read, now, label
                found.append((obj, label, before))
        return found


def _differs(obj: object, before: ObjectState, now: ObjectState, is_meant: Callable[[object], bool]) -> bool:
    """Return whether two states of an object differ by more than a cache that has been filled."""
    old, new = before.attributes(), now.attributes()
    if before.mark != now.mark or not same_value(before.content(), now.content()) or not old.keys() <= new.keys():
        return True
    return any(
        not _is_filled_cache(obj, name, old.get(name), value, is_meant)
        for name, value in new.items()
        if name not in old or not same_value(old[name], value)
    )


def _is_filled_cache(obj: object, name: str, before: object, now: object, is_meant: Callable[[object], bool]) -> bool:
    """Return whether an attribute that was missing or None appears to be a lazily filled cache."""
    if before is not None or any(isinstance(part, io.IOBase) for part in (now, *attributes_of(now).values())):
        return False  # a writer may open its file on first use
    if name == "__notes__":  # the first `add_note` of an exception makes this attribute
        return False
    descriptor = getattr(type(obj), str(name), None)
    if isinstance(descriptor, functools.cached_property):
        return True
    is_lazy = hasattr(type(descriptor), "__get__") and not isinstance(descriptor, _FIELDS)
    is_librarys = not holds_users_data(type(obj)) and (str(name).startswith("_") or is_lazy)
    return (is_librarys or str(name).startswith(HELD)) and not is_meant(obj)


def _cannot_write_back(obj: object) -> UnsafeLoop:
    return UnsafeLoop(
        f"An iteration changed a {type(obj).__name__}, and the change cannot be made to the notebook's own. "
        "Change a copy instead, or name its variable with --ordered."
    )


def _delta(obj: Any, before: ObjectState, now: ObjectState) -> Delta:
    """Return what the original needs to match this changed object. Raise `UnsafeLoop` if that cannot be done."""
    if not (tracker := tracker_for(type(obj))) or not (saved := tracker.save(obj, before, now)):
        raise _cannot_write_back(obj)
    return obj, *saved


def apply_delta(obj: Any, content: Any, attributes: dict[str, Any] | None) -> None:
    """Make a change that `Watch.deltas` has reported to the original object."""
    if tracker := tracker_for(type(obj)):
        tracker.restore(obj, content)
    if attributes is not None:
        set_attributes(obj, attributes)


def same_content(first: object, second: object) -> bool:
    """Return whether both objects pickle to the same bytes. Equal objects do not always do so.

    It serves to tell whether a value has changed where `==` may be missing, or may give an array.
    """
    try:
        return type(first) is type(second) and pickle.dumps(first, 5) == pickle.dumps(second, 5)
    except Exception:
        return False
