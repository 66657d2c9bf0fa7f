"""Inside a dedicated process: finds what the user's code has assigned and changed, as edits to the notebook."""

import hashlib
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

from parallel_magics.dedicated import randomness
from parallel_magics.dedicated.messages import DELETED, Results
from parallel_magics.transfer import references
from parallel_magics.transfer.handlers import handler_for, tracker_for
from parallel_magics.transfer.kinds import same_value
from parallel_magics.transfer.names import is_special
from parallel_magics.transfer.origin import module_dict
from parallel_magics.transfer.pickling import Known
from parallel_magics.transfer.reducers.whole import pickling_library
from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.transfer.tracking.trackers import ObjectState
from parallel_magics.worker.changes import watch_variables
from parallel_magics.worker.environment.context import current_folder

# Libraries whose objects' state a `Watch` can see.
_SEEN_THROUGH = {*sys.stdlib_module_names, "numpy", "pandas", "scipy", "sklearn", "torch"}
_MISSING = object()


def _hides_state(obj: object) -> bool:
    """Return whether a change to the object may show only in its pickle, as with a model held in compiled code."""
    library = pickling_library(type(obj))
    is_shallow = library is not None and library not in _SEEN_THROUGH and not handler_for(type(obj)).track
    return is_shallow and not isinstance(obj, type)


def _digest(obj: object) -> bytes | None:
    """Return a hash of the object's pickle, which reveals changes that a `Watch` cannot see. None if that fails."""
    with suppress(Exception):
        return hashlib.blake2b(pickle.dumps(obj, 5)).digest()
    return None


def _variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return a namespace's variables, except our own and Python's."""
    return {name: value for name, value in list(namespace.items()) if not (is_special(name) or name.startswith("_pm_"))}


class ChangeFinder:
    """Records the variables, objects, modules and environment before the user's code runs, to find its changes."""

    def __init__(
        self, namespace: dict[str, Any], objects: list[Any], roots: Mapping[str, Any], modules: Collection[str]
    ) -> None:
        """Record the starting state. `objects` have originals in the kernel, and `modules` are the user's own."""
        self._namespace, self._known = namespace, references.number(objects, references.SHARED)
        self._before, self._marks = _variables(namespace), randomness.marks()
        self._environment, self._folder = dict(os.environ), current_folder()
        self._modules = {name: _variables(module_dict(sys.modules.get(name))) for name in modules}
        self._watch = watch = watch_variables(Watch(self._known), self._before)
        for label, root in roots.items():
            watch.add([root], label)
        for module, variables in self._modules.items():
            for name, value in variables.items():
                watch.add([value], f"{module}.{name}")
        watch.add(objects, "an object that the code uses")
        own = (obj for obj in objects if _hides_state(obj))
        self._digests = [(obj, _digest(obj)) for obj in own]

    def label_of(self, obj: object) -> str:
        """Return the name of the variable through which the code reached an object, or else its class's name.

        A message uses it to tell the user whose changes could not be sent back.
        """
        return str(self._watch.entries[id(obj)][3]) if id(obj) in self._watch.entries else type(obj).__name__

    def so_far(self, extras: dict[str, Any]) -> tuple[Results, Known]:
        """Return what the code has changed so far, as edits for the kernel to make.

        The second value gives, by id, the reference numbers of the objects whose originals the kernel keeps using.
        """
        results, namespace = Results.of(extras), self._namespace
        copies = self._edit_objects(results)
        for name, value in _variables(namespace).items():
            if id(value) in copies or not same_value(self._before.get(name, _MISSING), value):
                results.bindings[name] = value
        results.deleted.extend(name for name in self._before if name not in namespace)
        results.replaced.extend((self._known[key], obj) for key, obj in copies.items() if key in self._known)
        for module, before in self._modules.items():
            for name, value in _variables(module_dict(sys.modules.get(module))).items():
                is_same = same_value(before.get(name, _MISSING), value)
                if (id(value) in copies or not is_same) and not isinstance(value, ModuleType):
                    results.of_modules[module, name] = value, is_same
        for name, _ in dict(os.environ).items() ^ self._environment.items():
            results.environment[name] = self._environment.get(name), os.environ.get(name)
        marks = randomness.marks()
        drawn = {module for module in marks if marks[module] != self._marks.get(module)} | {randomness.OF_DEVICES}
        results.generators.update({key: state for key, state in randomness.seeded_states().items() if key in drawn})
        known = {key: number for key, number in self._known.items() if key not in copies}
        return results._replace(folders=(self._folder, current_folder())), known

    def _edit_objects(self, results: Results) -> dict[int, Any]:
        """Add an edit for each object that has changed. Returns those that no edit can bring up to date, by id.

        Such an object goes back as a copy, and so each object that holds it is edited to hold the copy.
        """
        changed, now = self._watch.changed_so_far()
        hiding = [obj for obj, digest in self._digests if id(obj) not in changed and _digest(obj) != digest]
        reached = Watch(self._known).add(hiding).entries.keys() & changed.keys() if hiding else set()
        unexplained = [obj for obj in hiding if reached.isdisjoint(Watch(self._known).add([obj]).entries)]
        holders = defaultdict[int, list[int]](list)
        copies: dict[int, Any] = {}
        queue, edited = list(changed), dict[int, Any]()

        def copy(obj: object) -> None:
            """Mark an object to be sent back as a copy, and queue the objects that hold it."""
            for key, (_, state) in () if holders else now.items():
                for part in state.parts:
                    holders[id(part)].append(key)
            copies[id(obj)] = obj
            queue.extend(holders[id(obj)])

        for obj in unexplained:
            copy(obj)
        for key in queue:  # the queue grows during this loop
            if key not in copies and key not in edited:
                obj, state = now[key]
                delta = key in self._known and (_is_definition(obj) or _delta(obj, changed.get(key, state), state))
                if delta:
                    edited[key] = delta
                else:
                    copy(obj)
        for key, delta in edited.items():
            obj, state = now[key]
            if _is_definition(obj):
                results.assignments.extend(_assignments(obj, changed.get(key, state), state, copies))
            else:
                results.deltas.append(delta)
        return copies


def _is_definition(obj: object) -> bool:
    """Return whether this is a class, function or closure cell, whose changes go back as assignments."""
    return isinstance(obj, type | FunctionType | CellType)


def _delta(obj: Any, before: ObjectState, now: ObjectState) -> Any:
    """Return an edit that makes the same change to the original object, or None if there is no such edit."""
    saved = tracker.save(obj, before, now) if (tracker := tracker_for(type(obj))) and type(obj) is not tuple else None
    return saved and (obj, *saved)


def _assignments(
    obj: Any, before: ObjectState, now: ObjectState, copies: Collection[int]
) -> Iterator[tuple[Any, str, Any]]:
    """Yield the edits to a class, function or closure cell, each as the object, an attribute and its value."""
    if isinstance(obj, CellType):
        yield obj, "cell_contents", now.parts[0] if now.parts else DELETED
        return
    old, new = before.attributes(), now.attributes()
    yield from ((obj, name, DELETED) for name in old if name not in new)
    for name, value in new.items():
        if id(value) in copies or not same_value(old.get(name, _MISSING), value):
            yield obj, name, value
    if isinstance(obj, FunctionType):
        yield from ((obj, name, getattr(obj, name)) for name in ("__defaults__", "__kwdefaults__"))
