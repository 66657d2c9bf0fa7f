"""Estimates whether data would take long to send, in a small part of the time that sending would take.

A loop may use a dict of 100,000 vectors or a large graph. To examine, pickle and watch that can take longer than the
whole loop does, so the loop asks here first.
"""

import gc
import itertools
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from parallel_magics.transfer.kinds import ATOMS, dataframe_types, is_value_type, loaded
from parallel_magics.transfer.origin import is_users

# The seconds for a member of a container, for a container or an instance, for an array, and for a byte of an array.
_MEMBER, _OBJECT, _ARRAY, _BYTE = 1.5e-7, 3e-6, 3e-5, 8e-10
_CONTAINERS = (list, tuple, dict, set, frozenset)
_OWN_REFERENCES = 3  # to a sampled object: from two lists, and from the call that counts
_MOST_OBJECTS = 2000  # the search ends after about so many
_SAMPLE, _INNER_SAMPLE = 64, 4  # a container is judged by so many members, or by fewer if it is itself in a sample


def takes_longer_to_send(roots: Iterable[object], seconds: float, namespace: dict[str, Any]) -> bool:
    """Return whether these objects, with all that they hold, are likely to take more than `seconds` to send.

    A library's object may lead to the whole process. So the search goes into it, but not into another that it holds.
    The estimate is too low for objects that are linked to each other, so a loop over those is tried in workers.
    """
    seen, total = {id(namespace)}, 0.0
    # Each object comes with the number of objects that it stands for, and whether a library's object holds it.
    queue: list[tuple[Any, float, bool]] = [(each, 1.0, False) for each in roots]
    for obj, count, is_librarys in queue:
        cls = type(obj)
        if cls in ATOMS or id(obj) in seen or issubclass(cls, type | ModuleType | FunctionType) or is_value_type(cls):
            continue
        seen.add(id(obj))
        total += count * _own_seconds(obj)
        if total > seconds:
            return True
        is_open = issubclass(cls, _CONTAINERS) or is_users(cls)
        if (is_open or not is_librarys) and len(queue) < _MOST_OBJECTS:
            parts = gc.get_referents(obj)
            sample = parts[:: max(1, len(parts) // (_SAMPLE if count == 1 else _INNER_SAMPLE)) | 1]  # odd, for a dict
            share = count * len(parts) / max(1, len(sample))
            # An object that several others hold is met through each, so it counts in part each time.
            holders = (max(1, each - _OWN_REFERENCES) for each in list(map(sys.getrefcount, sample)))
            shares = [max(1.0, share / each) for each in holders]
            queue += zip(sample, shares, itertools.repeat(is_librarys or not is_open))
    return False


def _own_seconds(obj: Any) -> float:
    """Estimate the seconds to send one object, without the objects that it holds."""
    if base := next((each for each in _CONTAINERS if issubclass(type(obj), each)), None):
        return _OBJECT * (base is not tuple) + _MEMBER * base.__len__(obj)
    if type(obj) in loaded("numpy", "ndarray"):
        return float(_ARRAY + _BYTE * obj.nbytes)
    return float(_ARRAY + _BYTE * 8 * obj.size) if type(obj) in dataframe_types() else _OBJECT
