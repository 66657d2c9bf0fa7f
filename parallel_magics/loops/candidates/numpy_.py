"""Runs the calls of NumPy's `apply_along_axis` and `vectorize` in workers. NumPy still builds the result."""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from types import FrameType
from typing import Any

from parallel_magics.loops.candidates import applies
from parallel_magics.loops.worker.arguments import Slices, Starred
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.kinds import loaded

_LEAST_CALLS = 8  # watching fewer would slow a small, frequent call more than it could gain


def takes(function: Any) -> bool:
    """Return whether `function` is `numpy.apply_along_axis`, whose calls `call` handles."""
    return any(function is each for each in loaded("numpy", "apply_along_axis"))


def call(candidate: applies.Sharer, along_axis: Any, frame: FrameType, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `apply_along_axis` with a stand-in for the user's function, or unchanged if its arguments are unusual."""
    numpy = sys.modules["numpy"]
    given: dict[str, Any] = dict(zip(("func1d", "axis", "arr"), arguments, strict=False)) | keywords
    function, axis, array = (given.get(name, ...) for name in ("func1d", "axis", "arr"))
    is_plain = type(array) is numpy.ndarray and type(axis) is int and -array.ndim <= axis < array.ndim
    if not (is_plain and applies.is_python(function)):
        return along_axis(*arguments, **keywords)
    with closing(_SliceCalls(candidate, frame, numpy.moveaxis(array, axis, -1), function, by_rows=True)) as calls:
        if arguments:
            return along_axis(calls.stand_in, *arguments[1:], **keywords)
        return along_axis(**keywords | {"func1d": calls.stand_in})


def watch(candidates: applies.CandidateSource, numpy: Any) -> None:
    """Patch `numpy.vectorize.__call__`, since the syntax cannot show which calls are of a `vectorize` object."""
    call = numpy.vectorize.__call__

    @functools.wraps(call)
    def call_vectorized(own: Any, /, *arrays: Any, **keywords: Any) -> Any:
        shapes = [(len(each),) if isinstance(each, list) else getattr(each, "shape", ()) for each in arrays]
        axes = itertools.zip_longest(*(each[::-1] for each in shapes if isinstance(each, tuple)), fillvalue=1)
        size = math.prod(map(max, axes))
        is_plain = type(own) is numpy.vectorize and not (keywords or own.signature or own.excluded)
        if not (is_plain and size >= _LEAST_CALLS and applies.is_python(own.pyfunc) and (entry := candidates.enter())):
            return call(own, *arrays, **keywords)

        def with_function(function: Any) -> Any:
            return call(numpy.vectorize(function, own.otypes, cache=own.cache), *arrays)

        with closing(_ElementCalls(*entry, own.pyfunc, with_function, size)) as calls:
            return with_function(calls.stand_in)

    candidates.patches.set(numpy.vectorize, "__call__", call_vectorized)


class _SliceCalls(applies.Calls):
    """Receives the calls of one `apply_along_axis`. Its `_owner` is the array, with the slices' axis moved last."""

    def _total(self) -> int:
        """Return how many calls NumPy will make: one for each slice."""
        return math.prod(self._owner.shape[:-1])

    def _start(self, argument: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Offer the remaining slices to workers. Return False if the workers are not ready."""
        positions = range(self._done, self._total())
        return self._share(Slices(self._function, more, keywords, self._owner), positions, itertools.repeat(None))


class _ElementCalls(applies.Calls):
    """Receives the calls of a `vectorize` object.

    NumPy chooses their order, so a second pass collects the arguments.
    """

    def __init__(
        self, candidate: applies.Sharer, frame: FrameType, function: Any, again: Callable[[Any], Any], size: int
    ) -> None:
        super().__init__(candidate, frame, None, function, by_rows=False)
        self.again, self._size, self._arguments = again, size, list[Any]()

    def _total(self) -> int:
        """Return roughly how many calls NumPy will make: the size to which the arguments broadcast."""
        return self._size

    def _start(self, argument: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Collect the remaining calls' arguments by a dry run of `vectorize`, and offer those calls to workers."""
        found, placeholder = self._arguments, self._outcomes[0] if self._outcomes else 0

        def record(*arguments: Any) -> Any:
            found.append(arguments if more else arguments[0])
            return placeholder

        if not found:  # otherwise they were collected earlier, while the workers were starting
            with suppress(Exception), cpython.ignoring_warnings():
                self.again(record)
        function = Starred(self._function) if more else self._function
        return self._share(function, found[self._done :], itertools.repeat(None))
