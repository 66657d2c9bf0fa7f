"""Classifies types, above all as value types: immutable ones, for which a copy is as good as the original."""

import numbers
import sys
from collections.abc import Callable, Collection, Set
from itertools import chain
from types import EllipsisType, NoneType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

# The built-in immutable types that hold no other objects.
ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range, EllipsisType})

_VALUE_BASES = {
    "datetime": ("date", "time", "timedelta", "tzinfo"),
    "decimal": ("Decimal",),
    "enum": ("Enum",),
    "fractions": ("Fraction",),
    "numpy": ("number", "bool_", "character", "datetime64", "dtype"),
    "pandas": ("Period", "Interval"),
    "pathlib": ("PurePath",),
    "re": ("Pattern",),
    "torch": ("dtype", "device", "Size"),
    "uuid": ("UUID",),
}
_values: set[type] = set(ATOMS)  # the value types that have been found so far


def loaded(module: str, *names: str) -> tuple[Any, ...]:
    """Return the named classes of a module if it has already been imported. Never import it."""
    attributes = getattr(sys.modules.get(module), "__dict__", {})
    return tuple(attributes[name] for name in names if name in attributes)


def dataframe_types() -> tuple[Any, ...]:
    """Return pandas' `DataFrame` and `Series` for a type check, or no classes if pandas has not been imported."""
    return loaded("pandas", "DataFrame", "Series")


def by_type(choose: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class. Notebook classes are often redefined, so they are held weakly."""
    lasting: dict[type, T] = {}
    passing: WeakKeyDictionary[type, T] = WeakKeyDictionary()

    def chosen(cls: type) -> T:
        if cls in lasting:
            return lasting[cls]
        if cls not in passing:
            (passing if cls.__module__ == "__main__" else lasting)[cls] = choose(cls)
        return lasting[cls] if cls in lasting else passing[cls]

    return chosen


def is_value_type(cls: type) -> bool:
    """Return whether instances of the class are immutable, so that a copy is as good as the original."""
    if cls in _values:
        return True
    if cls.__module__ == "__main__":  # the class has to be sent, and may add state
        return False
    for base in cls.__mro__:
        module = str(base.__module__).partition(".")[0]
        if module in _VALUE_BASES and base in loaded(module, *_VALUE_BASES[module]):
            _values.add(cls)
            return True
    return False


def numpy_nan() -> object:
    """Return `np.nan`, or an object that matches nothing if NumPy has not been imported.

    Code tests for this float by identity (`v is np.nan`, `v in [np.nan, None]`), so sending must preserve that.
    """
    return getattr(sys.modules.get("numpy"), "nan", _values)


def all_flat(objects: Collection[object], depth: int = 4, besides: Set[type] = frozenset()) -> bool:
    """Return whether all objects are immutable values or tuples of them, which plain `pickle` sends correctly.

    Objects of the types `besides` are not considered, unless they are inside a tuple.
    """
    types = set(map(type, objects)) - besides
    if float in types and "numpy" in sys.modules and id(numpy_nan()) in map(id, objects):
        return False
    if types <= _values:
        return True
    if not depth or not all(cls is tuple or is_value_type(cls) for cls in types):
        return False
    if tuple not in types:
        return True
    tuples: Any = objects if len(types) == 1 and not besides else [obj for obj in objects if type(obj) is tuple]
    return all_flat(list(chain.from_iterable(tuples)), depth - 1)


def has_fixed_hash(value: object) -> bool:
    """Return whether the value's hash is known to be the same in every process.

    If it is not, a worker's `hash(value)`, or the order of a set that holds it, may differ from the kernel's.
    """
    if type(value) in (tuple, frozenset):
        return all(map(has_fixed_hash, value))  # type: ignore[call-overload]
    return isinstance(value, numbers.Number) and value == value


def same_value(first: object, second: object) -> bool:
    """Return whether two objects are identical, or are equal `ATOMS` of one type, or are tuples of such.

    This tells whether a variable or attribute still has its earlier value, without running the user's `__eq__`.
    """
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same_value, first, second))
    if isinstance(first, float):
        return repr(first) == repr(second)  # `==` would not tell 0.0 from -0.0
    return type(first) in ATOMS and first == second
