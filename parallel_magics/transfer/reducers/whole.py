"""Sends what an object's own pickle drops, such as the attributes that a user has given a dataframe.

The pickles that `--keep` saves refer to `fill` by name, so its name and its arguments must not change.
"""

import copyreg
import io
import pickle
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.kinds import all_flat, by_type, is_value_type, loaded
from parallel_magics.transfer.origin import SLOW, is_users, package_of
from parallel_magics.transfer.recipes import Recipe, Refused

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_KNOWN = {*sys.stdlib_module_names, *SLOW, "numpy", "parallel_magics"}  # their pickles keep an object's content
# For each class, and each set of attributes missing from its pickled state: those that a copy really lacks.
_dropped = WeakKeyDictionary[type, dict[frozenset[str], Collection[str]]]()


@by_type
def pickling_library(cls: type) -> str | None:
    """Return the library whose code decides what is pickled of this class's objects, or None.

    The result is None if the user's own class decides, since what that leaves out should stay out.
    """
    definer = next(base for base in cls.__mro__ if not vars(base).keys().isdisjoint(_HOOKS))
    if cls in copyreg.dispatch_table:
        definer = cls
    return None if definer is object or is_users(definer) or is_value_type(cls) else package_of(definer.__module__)


def may_drop_attributes(cls: type) -> bool:
    """Return whether a library's pickle of this class may leave out instance attributes, so that it needs `reduce`.

    Standard library classes are excluded, since asking some of them for their attributes would change their pickle.
    """
    is_pythons = package_of(cls.__module__) in sys.stdlib_module_names
    return bool(cls.__dictoffset__ and pickling_library(cls)) and not (is_pythons or cls in copyreg.dispatch_table)


def has_unknown_pickle(cls: type) -> bool:
    """Return whether a library that we do not know decides what is pickled of this class.

    Its copies may lack something, so they are checked for lost members, and a worker's results are trusted less.
    """
    return (pickling_library(cls) or "builtins") not in _KNOWN


@by_type
def _has_users_private_names(cls: type) -> bool:
    """Return whether private attributes must be the user's, as in a subclass of NumPy's array, which has none."""
    return all(is_users(base) or not base.__dictoffset__ for base in cls.__mro__)


def own_attributes(obj: object) -> dict[str, Any]:
    """Return the attributes that may be the user's, without a library's private ones and cached properties."""
    cls, attributes = type(obj), getattr(obj, "__dict__", {})
    has_private = _has_users_private_names(cls)
    names = [name for name in attributes if type(name) is str and (has_private or name[:1] != "_")]
    return {name: attributes[name] for name in names if not hasattr(type(getattr(cls, name, None)), "__get__")}


def reduce(obj: Any) -> Recipe | None:
    """Return the object's own recipe, extended with the attributes that it drops. None leaves it to the pickler."""
    cls = type(obj)
    if not (own_attributes(obj) or (has_unknown_pickle(cls) and hasattr(cls, "__len__"))):
        return None
    recipe = obj.__reduce_ex__(5)
    return None if isinstance(recipe, str) else with_attributes(recipe, dropped_from(obj, recipe))


def dropped_from(obj: Any, recipe: Recipe) -> dict[str, Any]:
    """Return the attributes that a copy made by this recipe would lack. Raise `Refused` if it would lack members."""
    state = (*recipe, None)[2]
    if not (missing := frozenset(attributes_of(obj).keys() - (state.keys() if type(state) is dict else ()))):
        return {}
    known, own = _dropped.setdefault(type(obj), {}), own_attributes(obj)
    if missing not in known:
        candidates = {name: value for name, value in own.items() if name in missing}
        is_counted = type(state) is dict and has_unknown_pickle(type(obj)) and hasattr(type(obj), "__len__")
        copy = _copy(obj) if candidates or is_counted else None
        if is_counted and copy is not None and (length := _length(obj)) != _length(copy):
            raise Refused(f"a {type(obj).__name__} whose pickle drops its {length} members", for_kernel=True)
        is_like = copy is None or type(copy) is type(obj)  # a proxy may pickle as what it stands for
        lacking = {name: value for name, value in candidates.items() if is_like and name not in attributes_of(copy)}
        found = [name for name, value in lacking.items() if all_flat([value]) or _copy(value) is not None]
        if is_counted and _length(obj) == 0:  # do not cache: the next instance may have members to check
            return {name: own[name] for name in found}
        known[missing] = found
    return {name: own[name] for name in known[missing]}


def _copy(obj: object) -> Any:
    """Copy an object by plain pickling, sharing the memory of large arrays. Return None if that fails."""
    buffers: list[pickle.PickleBuffer] = []
    figures: dict[int, object] = {}  # they are not copied, since pyplot would open the copy and draw on it from now on

    class Copier(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            return id(figures.setdefault(id(part), part)) if isinstance(part, figure_type) else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> object:
            return figures[key]

    figure_type, file = loaded("matplotlib.figure", "Figure"), io.BytesIO()
    with suppress(Exception):
        (Copier if figure_type else pickle.Pickler)(file, 5, buffer_callback=buffers.append).dump(obj)
        file.seek(0)
        return Reader(file, buffers=buffers).load()
    return None


def _length(obj: Any) -> int | None:
    with suppress(Exception):
        return len(obj)
    return None


def with_attributes(recipe: Recipe, attributes: Mapping[str, Any]) -> Recipe:
    """Extend a recipe so that it also sets these attributes."""
    make, arguments, state, elements, entries, setter = (*recipe, None, None, None, None)[:6]
    return (
        (make, arguments, (state, setter, tuple(attributes.items())), elements, entries, fill) if attributes else recipe
    )


def fill(obj: Any, parts: tuple[Any, Any, tuple[tuple[str, Any], ...]]) -> None:
    """Set the state as pickle would, and then the further attributes."""
    state, setter, attributes = parts
    if state is not None and (setter := setter or getattr(type(obj), "__setstate__", None)):
        setter(obj, state)
    elif state is not None:
        in_dict, in_slots = state if type(state) is tuple else (state, None)
        vars(obj).update(in_dict or {})
        for name, value in (in_slots or {}).items():
            setattr(obj, name, value)
    getattr(obj, "__dict__", {}).update(attributes)
