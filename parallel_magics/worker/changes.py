"""Detects changes that items make to a worker's copy of the shared data, which the kernel would never see."""

import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.generators import is_generator
from parallel_magics.transfer.kinds import same_value
from parallel_magics.transfer.names import is_special
from parallel_magics.transfer.origin import module_dict
from parallel_magics.transfer.pickling import Known
from parallel_magics.transfer.tracking.changes import Budget, Watch
from parallel_magics.transfer.tracking.trees import Tree
from parallel_magics.worker.messages import BULK_ITEM_CHANGED, SEVERAL_ITEMS, Change

_CONTAINERS = (list, dict, set, deque)
_MOST_CACHED = 64  # the most cached results to watch, since watching keeps them alive


class LostChanges:
    """Watches the shared data of one job in one worker, and reports each variable that has changed, once."""

    def __init__(self, shared: Known, trees: Mapping[int, Tree], is_meant: Callable[[object], bool]) -> None:
        self._shared = shared
        self.exempt: set[int] = set()  # the objects that may change: private ones, and generators
        self.variables: dict[str, Any] = {}  # the variables as the kernel sent them
        self.plain_items: Tree | None = None  # the running chunk's items, if they were sent as one `Tree`
        self.unchecked = False  # items have run since the last check
        self._watch, self._budget = Watch(shared, self.exempt, trees, is_meant), Budget(free=2e-4)
        self._held_by_items: dict[int, Any] = {}
        self._reported: set[object] = set()
        self._cached: set[int] = set()  # the ids of the watched results of cached functions
        self._modules: dict[str, dict[str, Any]] = {}  # each watched module's original variables
        self._unsent: list[Change] = []

    def watch(self, variables: dict[str, Any], roots: Iterable[tuple[str, Any]]) -> None:
        """Start watching these variables, and the `roots`: labelled objects such as a map's function."""
        watch_variables(self._watch, variables)
        for label, value in roots:
            self._watch.add([value], label)

    def leave_out(self, ids: set[int]) -> None:
        """Stop watching the objects with these ids, even if they came with an earlier part of the shared data."""
        self.exempt |= ids
        for key in ids:
            self._watch.entries.pop(key, None)

    def watch_module(self, module: ModuleType, names: Iterable[str]) -> None:
        """Watch one of the user's modules for reassigned variables, and its variables in `names` for mutation."""
        variables = self._modules[module.__name__] = dict(vars(module))
        for name in variables.keys() & names:
            self._watch.add([variables[name]], f"{module.__name__}.{name}")

    def note_held(self, objects: Iterable[Any]) -> None:
        """Record that items refer to these shared objects, so that a change to one is not blamed on a variable."""
        self._held_by_items.update({id(obj): obj for obj in objects if not isinstance(obj, type)})

    def look(self, namespace: dict[str, Any], own: Iterable[Container[str]], force: bool) -> bool:
        """Check for changes, and queue a report of each. Return whether any object has changed in place.

        Unless forced, the check is skipped if it would take too large a share of the time. Variables named in any
        container of `own` may be assigned freely.
        """
        if not self.unchecked or not self._budget.begin(force):
            return False
        changed, found = self._watch.changed_parts(), dict[tuple[str | None, str], list[Any]]()
        reached = Watch(self._shared).add(self._held_by_items.values()).entries if changed else {}
        for obj, label, names in changed:
            held = id(obj) in reached or label == SEVERAL_ITEMS
            parts = found.setdefault((None if held else str(label), type(obj).__name__), [])
            parts += ((self._shared.get(id(obj), 0), name) for name in names)
        for name, value in namespace.items():
            same = is_special(name) or (name in self.variables and same_value(self.variables[name], value))
            if not same and not any(name in names for names in own):
                found.setdefault((name, type(value).__name__), []).append((None, name))
        for module, before in self._modules.items():
            for name, value in list(module_dict(sys.modules.get(module)).items()):
                if (
                    not same_value(before.get(name, before), value)
                    and not is_special(name)
                    and type(value) is not ModuleType
                ):
                    found.setdefault((f"{module}.{name}", type(value).__name__), []).append((module, name))
        for (variable, kind), parts in found.items():
            self._report(Change(variable, kind, parts=tuple(parts)))
        if self.plain_items and not self.plain_items.is_unchanged():
            self._report(BULK_ITEM_CHANGED)
        cached = len(self._cached)
        self._watch_caches()
        self.unchecked = len(self._cached) > cached  # newly watched results need another check after the next item
        self._budget.end()
        return bool(changed)

    def _watch_caches(self) -> None:
        """Watch the containers and random generators that cached functions return, which serial items would share."""
        for name, function in self.variables.items():
            if type(function) is cpython.CACHED_FUNCTION and 0 < function.cache_info().currsize <= _MOST_CACHED:
                results = cpython.cached_results(function)
                if len(self._cached) < _MOST_CACHED:
                    kept = [each for each in results if isinstance(each, _CONTAINERS) or is_generator(each)]
                    self._cached.update(map(id, kept))
                    self._watch.add(kept, name)

    def _report(self, change: Change) -> None:
        """Queue a change for the kernel, unless it has been reported before."""
        if change not in self._reported:
            self._reported.add(change)
            self.add(change)

    def add(self, change: Change) -> None:
        """Queue a change for the next report to the kernel."""
        self._unsent.append(change)

    @property
    def has_news(self) -> bool:
        """Whether any change has not been sent to the kernel yet."""
        return bool(self._unsent)

    def take(self) -> tuple[Change, ...]:
        """Return the changes that have not been sent yet, and forget them."""
        changes = tuple(self._unsent)
        del self._unsent[: len(changes)]  # the reporter thread takes them while the main thread adds more
        return changes


def watch_variables(watch: Watch, variables: dict[str, Any]) -> Watch:
    """Add variables to a `Watch`, functions last, so that a change is blamed on the data's own variable."""
    for name, value in sorted(variables.items(), key=lambda pair: isinstance(pair[1], FunctionType)):
        watch.add([value], name)
    return watch
