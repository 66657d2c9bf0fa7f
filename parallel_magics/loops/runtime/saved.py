"""Copies a prologue's variables, to send them to workers and to restore them after an error."""

import copy
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from parallel_magics.loops.analysis import estimators
from parallel_magics.loops.analysis.early import PLAIN_CONTAINERS
from parallel_magics.transfer.kinds import loaded


def _is_array(obj: object) -> bool:
    return isinstance(obj, loaded("numpy", "ndarray"))


def snapshot(obj: Any, depth: int) -> Any:
    """Return a copy of an object's containers, `depth` levels down. An estimator is copied whole."""
    if not depth or not (type(obj) in PLAIN_CONTAINERS or _is_array(obj)):
        return copy.deepcopy(obj) if depth and estimators.is_estimator(obj) else obj
    made = copy.copy(obj)
    if depth > 1 and isinstance(obj, dict | list):
        for key, part in obj.items() if isinstance(obj, dict) else enumerate(obj):
            made[key] = snapshot(part, depth - 1)
    return made


def _contents(obj: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    """Yield each container in an object, `depth` levels down, with a shallow copy of it."""
    if depth and estimators.is_estimator(obj):
        for part in estimators.parts_of(obj).values():
            yield from _contents(vars(part), 2)
    elif depth and (type(obj) in PLAIN_CONTAINERS or _is_array(obj)):
        yield obj, copy.copy(obj)
        for part in (obj.values() if isinstance(obj, dict) else obj) if depth > 1 and not _is_array(obj) else ():
            if type(part) in PLAIN_CONTAINERS or depth > 2 or _is_array(part):
                yield from _contents(part, depth - 1)


class Saved:
    """A snapshot of some variables and their containers' contents, which can be restored in place."""

    def __init__(self, variables: dict[str, Any], depths: dict[str, int]) -> None:
        self.variables = variables
        self._contents = [
            pair for name in depths.keys() & variables.keys() for pair in _contents(variables[name], depths[name])
        ]
        self.elements = sum(len(content) for _, content in self._contents if not _is_array(content))

    def restore(self, scope: MutableMapping[str, Any]) -> None:
        """Put the variables and their contents back as they were, to undo the prologue's work for later items."""
        scope.update(self.variables)
        for obj, content in self._contents:
            if _is_array(obj):
                if obj.flags.writeable:
                    obj[...] = content
                continue
            obj.clear()
            if isinstance(obj, dict):
                for key, value in content.items():
                    obj[key] = value
            else:
                (obj.update if isinstance(obj, set) else obj.extend)(content)


def unfitted(estimator: Any) -> Any:
    """Return a new scikit-learn estimator with the same parameters, and no fit.

    It is sent with an item, so that each iteration fits a copy of its own.
    """
    return sys.modules["sklearn.base"].clone(estimator)


def take_fit(estimator: Any, fitted: Any) -> None:
    """Give `estimator`, in place, what its copy `fitted` has learnt. It keeps its own parameters.

    The notebook's estimator then ends up fitted, as it would after a serial loop.
    """
    copies = estimators.parts_of(fitted)
    for key, part in estimators.parts_of(estimator).items():
        if key in copies and isinstance(copies[key], type(part)):
            parameters = {name: vars(part)[name] for name in part.get_params(deep=False) if name in vars(part)}
            vars(part).clear()
            vars(part).update(vars(copies[key]) | parameters)
