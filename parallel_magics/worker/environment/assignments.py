"""Copies to workers the values that cells have assigned inside libraries, such as `mpmath.mp.dps = 50`."""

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
    """Return the kernel's current value at each library path that a cell has assigned.

    The notebook's own functions are left out, because they are sent with the patches.
    """
    namespace, found = module_dict(sys.modules.get("__main__")), cells.values_at(cells.read().assigned)
    return {place: value for place, value in found.items() if not is_notebooks(value, namespace)}


_first_values: dict[LibraryPath, object] = {}  # the values that this worker's own import of the library gave


def assign(module: Any, place: LibraryPath, value: object, undo: ExitStack) -> None:
    """Set a value inside a library in a worker, until `undo` is closed.

    If the kernel's value is the library's default, nothing is set, so a value from a `per_worker` factory stays.
    """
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
    """Restore an attribute or entry to `value`, or delete it if it was absent."""
    with suppress(Exception):  # a failure to restore should not fail the next job
        if value is not _ABSENT:
            _put(owner, lookup, value)
        elif isinstance(lookup, str):
            delattr(owner, lookup)
        else:
            del owner[lookup.value]
