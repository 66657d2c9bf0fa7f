"""Merges an item's calls on a random generator into fewer and quicker ones that should use up the same numbers.

A call takes microseconds, and each further number only nanoseconds. So a worker can skip the draws of many items in the
time of one. The result is a guess, which is tested before it is used.
"""

import itertools
import math
import random
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method's name, its arguments, and its keyword arguments

_NORMAL = frozenset({"normal", "randn", "standard_normal", "lognormal"})
_UNIFORM = frozenset({"random", "random_sample", "rand", "ranf", "uniform"})
# The parameters of the other methods that are merged. Which numbers they use up depends on those before `size`.
_PARAMETERS = {
    "choice": ("a", "size", "replace", "p"),
    "randint": ("low", "high", "size"),
    "integers": ("low", "high", "size"),
    "binomial": ("n", "p", "size"),
    "poisson": ("lam", "size"),
    "exponential": ("scale", "size"),
}


class _Draws(NamedTuple):
    """A series of numbers from one distribution."""

    method: str
    parameters: dict[str, Any]
    size: int


def merged(source: Any, calls: list[Call]) -> list[Call]:
    """Return the calls, with each series from one distribution as a single call.

    Each of the given calls is made once on `source`, to learn how many numbers it draws.
    """
    found: list[Call] = []
    simple = (_simplified(source, call) for call in calls)
    for kind, series in itertools.groupby(simple, lambda each: isinstance(each, _Draws) and each[:2]):
        same: list[Any] = list(series)
        found += [(kind[0], (), kind[1] | {"size": sum(each.size for each in same)})] if kind else same
    return found


def _simplified(source: Any, call: Call) -> _Draws | Call:
    """Return the numbers that a call draws, or else the quickest call that is known to draw the same."""
    name, arguments, keywords = call
    numpy, is_legacy = sys.modules["numpy"], hasattr(source, "randint")
    size = numpy.size(getattr(source, name)(*arguments, **keywords))
    if name in _NORMAL or name in _UNIFORM:
        return _Draws("standard_normal" if name in _NORMAL else "random", {}, size)
    if name not in _PARAMETERS:
        return call
    given = dict(zip(_PARAMETERS[name], arguments, strict=False)) | keywords
    given.pop("size", None)
    if name != "choice":
        return _Draws(name, given, size) if all(map(numpy.isscalar, given.values())) else call
    population = given["a"] if numpy.isscalar(given["a"]) else len(given["a"])
    if not given.get("replace", True):
        return ("permutation", (population,), {}) if is_legacy and given.get("p") is None else call
    if given.get("p") is not None:
        return _Draws("random", {}, size)
    return _Draws("randint" if is_legacy else "integers", {"low": population}, size)


def bounds_of(calls: list[Call]) -> tuple[int, ...]:
    """Return the bound of each whole number that these calls draw from a `random.Random`.

    Raise `ValueError` if a call draws anything else.
    """
    return tuple(bound for call in calls for bound in _bounds_of_one(call))


def _bounds_of_one(call: Call) -> Iterable[int]:
    match call:
        case "choice", (population,), _:
            return [len(population)]
        case "randint", (int(low), int(high)), _:
            return [high - low + 1]
        case "randrange", arguments, keywords if not keywords:
            return [len(range(*arguments))] if arguments[1:] else arguments
        case "shuffle", (population,), _:
            return range(len(population), 1, -1)
        case "sample", (population, *rest), keywords if "counts" not in keywords:
            size, count = len(population), rest[0] if rest else keywords["k"]
            # From a population that is larger than this, Python draws again whenever it repeats a member.
            if size <= 21 + (4 ** math.ceil(math.log(3 * count, 4)) if count > 5 else 0):
                return range(size, size - count, -1)
    raise ValueError(f"`{call[0]}` does not draw whole numbers below fixed bounds")


def skip_whole_numbers(source: random.Random, bounds: Sequence[int], times: int) -> None:
    """Draw a whole number below each bound, so many times over, without running any Python code for each.

    Python draws as many bits as the bound has, until they make a number below it.
    """
    below = {each: filter(each.__gt__, map(source.getrandbits, itertools.repeat(each.bit_length()))) for each in bounds}
    series = itertools.chain.from_iterable(itertools.repeat([below[each] for each in bounds], times))
    deque(map(next, series), maxlen=0)
