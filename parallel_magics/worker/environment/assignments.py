"""Follows what the notebook's cells have assigned inside libraries, such as `mpmath.mp.dps = 50`."""

import functools
import sys
from contextlib import ExitStack, suppress
from typing import Any

from parallel_magics.transfer import cells
from parallel_magics.transfer.cells import LibraryPath, Subscript, look_up
from parallel_magics.transfer.origin import module_dict
from parallel_magics.transfer.tracking.attachments import is_notebooks
from parallel_magics.transfer.tracking.changes import same_content

_ABSENT = object()


def values() -> dict[LibraryPath, Any]:
    """In the kernel. A function of the notebook's crosses with the patches instead."""
    namespace, found = module_dict(sys.modules.get("__main__")), cells.values_at(cells.read().assigned)
    return {place: value for place, value in found.items() if not is_notebooks(value, namespace)}


_first_values: dict[LibraryPath, object] = {}  # as this worker's own import left them


def assign(module: Any, place: LibraryPath, value: object, undo: ExitStack) -> None:
    """In a worker. Where the kernel has the library's own value, what a `per_worker` factory has set there stays."""
    owner, last, before = functools.reduce(look_up, place.lookups[:-1], module), place.lookups[-1], _ABSENT
    with suppress(AttributeError, LookupError):
        before = look_up(owner, last)
    if not (same_content(_first_values.setdefault(place, before), value) or same_content(before, value)):
        _put(owner, last, value)
        undo.callback(_put_back, owner, last, before)


def _put(owner: Any, lookup: str | Subscript, value: object) -> None:
    if isinstance(lookup, str):
        setattr(owner, lookup, value)
    else:
        owner[lookup.value] = value


def _put_back(owner: Any, lookup: str | Subscript, value: object) -> None:
    with suppress(Exception):  # the next job need not fail for it
        if value is not _ABSENT:
            _put(owner, lookup, value)
        elif isinstance(lookup, str):
            delattr(owner, lookup)
        else:
            del owner[lookup.value]
