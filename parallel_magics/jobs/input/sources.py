"""Inspects an iterable without consuming it."""

import collections
import copy
import gc
import itertools
import operator
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from parallel_magics.errors import add_note
from parallel_magics.transfer.adapters import pandas_
from parallel_magics.transfer.kinds import loaded

_MOST_ERRORS_IN_A_ROW = 100  # an input such as a closed file raises for ever
_DICT = {0: 0}
_REVERSIBLE: list[Any] = [[], _DICT, _DICT.values(), _DICT.items()]
_STORED: list[Any] = [*_REVERSIBLE, (), set(), collections.deque(), collections.OrderedDict(), "", "é", b"", range(0)]
_STORED_ITERATORS = {*(type(iter(each)) for each in _STORED), *(type(reversed(each)) for each in _REVERSIBLE)}
_OVER_LISTS = type(iter([0])), type(reversed([0]))
_BY_POSITION = *_OVER_LISTS, type(iter(())), type(iter(range(0)))
_OVER_TUPLES = (
    itertools.product,
    itertools.permutations,
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.repeat,
)


def _inner(iterator: Any) -> list[Any]:
    """Return the iterators that a `zip`, `enumerate`, `map` or `filter` reads."""
    arguments = iterator.__reduce__()[1]
    return [each for each in arguments if isinstance(each, Iterator)]


def is_stored(iterator: Any) -> bool:
    """Return whether the items already exist, so that reading ahead runs no code and overwrites nothing."""
    if type(iterator) in _STORED_ITERATORS or type(iterator) in _OVER_TUPLES:
        return True
    if isinstance(iterator, loaded("numpy", "flatiter")):
        return True
    if type(iterator) in (zip, enumerate):
        return all(map(is_stored, _inner(iterator)))
    arrays = loaded("numpy", "ndarray")
    return type(iterator).__module__ == "builtins" and any(
        isinstance(held, arrays) for held in gc.get_referents(iterator) if type(iterator).__name__ == "iterator"
    )


def lists_read_by(iterator: Any) -> list[list[Any]]:
    """Return the lists that the iterator reads, directly or through `zip`, `enumerate` and `map`.

    The feed copies them when its job stops, since the user may edit them before the resume.
    """
    if type(iterator) in (zip, enumerate, map):
        return [found for each in _inner(iterator) for found in lists_read_by(each)]
    read = iterator.__reduce__()[1] if type(iterator) in _OVER_LISTS else ()
    return [each for each in read if type(each) is list]


def over_copies(iterator: Any, copies: dict[int, Any]) -> Any:
    """Return an iterator at the same position that reads copies of its lists. `copies` maps a list's id to its copy.

    A resume uses it to go on with the items as they were at the stop, even if the user has edited the lists.
    """
    if id(iterator) not in copies and lists_read_by(iterator):
        make, arguments, *state = iterator.__reduce__()
        copies[id(iterator)] = made = make(*(over_copies(each, copies) for each in arguments))
        if state:
            made.__setstate__(*state)
    return copies.get(id(iterator), iterator)


def twin_of(iterator: Any) -> Iterator[Any] | None:
    """Return a second iterator at the same position over the same containers, or None if that would run any code.

    With it a loop can look at later items, or read them again, without advancing the user's iterator.
    """
    if type(iterator) in _BY_POSITION or (type(iterator).__name__ == "iterator" and is_stored(iterator)):
        return copy.copy(iterator)  # type: ignore[no-any-return]
    if isinstance(iterator, GeneratorType):
        return pandas_.twin_of(iterator)
    if type(iterator) not in (zip, enumerate, map):
        return None
    make, arguments, *state = iterator.__reduce__()
    if make is map and getattr(arguments[0], "__name__", None) not in ("item", "_make"):  # pandas' rows and columns
        return None
    twins = {id(each): twin_of(each) for each in _inner(iterator)}
    if None in twins.values():
        return None
    twin = make(*(twins.get(id(each), each) for each in arguments))
    if state:
        twin.__setstate__(*state)
    return twin  # type: ignore[no-any-return]


def length_of(iterable: Any, iterator: Any) -> int | None:
    """Return the number of items, if it can be found without reading them.

    The progress bar shows it as the total, and chunks are sized by it.
    """
    if type(iterator) in (zip, enumerate, map):
        inner = [each for each in _inner(iterator) if type(each) is not itertools.count]
        lengths = [length_of(each, each) for each in inner if not _repeats_for_ever(each)]
        return min(length or 0 for length in lengths) if lengths and None not in lengths else None
    try:
        if hasattr(iterable, "__len__"):
            return len(iterable)
        hint = operator.length_hint(iterator, -1)
    except Exception:  # a data loader over a stream, or a range longer than 2**63
        return None
    return hint if hint >= 0 else None


def _repeats_for_ever(iterator: Any) -> bool:
    """Return whether this is an endless `itertools.repeat`, which does not limit the length of a `zip` or `map`."""
    return type(iterator) is itertools.repeat and operator.length_hint(iterator, -1) < 0


class InputErrors:
    """Records the positions at which an input has raised. Each error takes the place of one item."""

    def __init__(self) -> None:
        self.places: set[int] = set()

    def add(self, error: BaseException, index: int, iterator: Any) -> bool:
        """Record an error at `index`, add a note to it, and return whether the input can be read further."""
        self.places.add(index)
        hopeless = self.places.issuperset(range(index + 1 - _MOST_ERRORS_IN_A_ROW, index))
        goes_on = not hopeless and _survives_errors(iterator)
        add_note(error, "The input raised this." if goes_on else "The input raised this, and was read no further.")
        return goes_on


def _survives_errors(iterator: Any) -> bool:
    """Return False if an error ends the iterator, or would leave the iterators that it combines out of step."""
    if type(iterator) in (map, filter):
        inner = _inner(iterator)
        return len(inner) == 1 and type(inner[0]) not in (zip, enumerate)
    return type(iterator) not in (zip, enumerate, GeneratorType) and type(iterator).__module__ != "itertools"


def without_bar(iterable: Any, bars: list[Any]) -> Any:
    """Take a tqdm bar off its iterable and add it to `bars`, so that it counts finished items, not sent ones."""
    if isinstance(iterable, loaded("tqdm.std", "tqdm")) and iterable.iterable is not None:
        bars.append(iterable)
        return iterable.iterable
    return iterable


def once(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return an iterator over the same items that may be read in several stretches, as a `for` loop reads it in one.

    A hand-written iterator often starts again in `__iter__`, or after its end. So only its `__next__` is called, and
    never once it has ended.
    """
    if type(iterator) is GeneratorType or is_stored(iterator):
        return iterator
    return itertools.chain(map(next, itertools.repeat(iterator)))
