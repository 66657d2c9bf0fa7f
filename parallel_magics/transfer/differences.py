"""Checks whether two results of the same work differ."""

import math
import sys
from typing import Any

from parallel_magics.transfer.attributes import attributes_of, holds_users_data
from parallel_magics.transfer.kinds import ATOMS, loaded

SAMPLE = 1000  # how many of a container's members are compared


def differs(theirs: Any, ours: Any, again: Any, depth: int = 8) -> bool:
    """Return whether the result `theirs` differs from `ours`, where `again` is a repeat of `ours`.

    Only parts on which `ours` and `again` agree count, since a result may hold a timestamp. Floats need only be close,
    since rounding may vary with the number of threads. Library objects are compared only if they are array-like.
    """
    kind = type(ours)
    if not (type(theirs) is kind is type(again)):
        return kind is type(again) and (kind in ATOMS or type(theirs) in ATOMS)
    if kind is float:
        return ours == again and not math.isclose(theirs, ours, rel_tol=1e-3, abs_tol=1e-6)
    if kind in ATOMS:
        return bool(ours == again and ours != theirs)
    if not depth or (parts := _parts_of(ours)) is None:
        return False
    others, repeated = _parts_of(theirs) or [], _parts_of(again) or []
    if len(parts) != len(repeated) or len(parts) != len(others):
        return len(parts) == len(repeated)
    return any(differs(*each, depth - 1) for each in zip(others, parts, repeated, strict=True))


def _parts_of(value: Any) -> list[Any] | None:
    """Return a sample of the value's parts to compare, or None if this kind of value is not compared."""
    if isinstance(value, dict):
        return [len(value), *list(dict.values(value))[:SAMPLE]]
    if isinstance(value, list | tuple):
        return [len(value), *value[:SAMPLE]]
    if holds_users_data(type(value)):
        return list(attributes_of(value).values())
    if isinstance(value, loaded("torch", "Tensor")):
        return [tuple(value.shape), *value.flatten()[:SAMPLE].tolist()] if value.is_cpu else None
    is_lazy = getattr(value, "chunks", None) is not None if hasattr(type(value), "chunks") else False
    if hasattr(type(value), "__array__") and "numpy" in sys.modules and not is_lazy:
        array = sys.modules["numpy"].asarray(value.iloc[:SAMPLE] if hasattr(type(value), "iloc") else value)
        return [array.shape, *array.flat[:SAMPLE].tolist()]
    return None
