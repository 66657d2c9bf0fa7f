"""Learns what one item draws from a random generator, in order to skip other items' draws without running them."""

import importlib.util
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters import numpy_
from parallel_magics.transfer.generators import GLOBAL_SOURCES, global_source
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.origin import is_users, module_dict, own_file
from parallel_magics.transfer.recipes import same
from parallel_magics.worker.environment.rng import Generator
from parallel_magics.worker.tries import twister
from parallel_magics.worker.tries.merging import Call, bounds_of, merged, skip_whole_numbers

_MOST_CALLS = 20_000  # the most calls to record; an item that makes more spends much of its time on them
_FIXED_AMOUNT = frozenset({"random", "random_sample", "rand", "ranf", "uniform", "getrandbits", "expovariate"})
_TAKES_POPULATION = frozenset({"choice", "choices", "sample", "shuffle", "permutation"})
_NO_DRAWS = frozenset({"seed", "getstate", "setstate", "get_state", "set_state", "spawn"})
_SLAB = 1 << 16  # raw words or numbers drawn at a time


class Pattern(NamedTuple):
    """What each item is expected to draw: the same calls, or else the same number of the generator's raw words."""

    calls: bytes = b""  # a pickled list of `Call` tuples
    words: int = 0
    is_one_series: bool = False  # there is one call, which can draw for several items if its `size` is multiplied
    bounds: tuple[int, ...] = ()  # in place of calls on a `random.Random`: it draws a whole number below each of these

    def skip(self, generator: Generator, items: int) -> None:
        """Advance the generator as if this many items had drawn from it."""
        if self.bounds:
            return skip_whole_numbers(generator.source, self.bounds, items)
        if not self.calls:
            return _skip_words(generator, items * self.words)
        calls = [(getattr(generator.source, name), *rest) for name, *rest in pickle.loads(self.calls)]
        if self.is_one_series:
            [(method, arguments, keywords)] = calls
            count = items * keywords["size"]
            sizes = (min(_SLAB, count - done) for done in range(0, count, _SLAB))
            calls, items = [(method, arguments, keywords | {"size": size}) for size in sizes], 1
        for _ in range(items):
            for method, arguments, keywords in calls:
                method(*arguments, **keywords)


def _skip_words(generator: Generator, count: int) -> None:
    """Advance a generator by `count` raw words, jumping ahead where its algorithm allows."""
    source, far = generator.source, twister.WORDS << twister.LEAST_POWER
    bits = getattr(source, "bit_generator", None)
    if type(bits).__name__.startswith("PCG64") and not bits.state["has_uint32"]:  # type: ignore[union-attr]
        state = bits.state  # type: ignore[union-attr]
        bits.state = state | {"state": bits.advance(count).state["state"]}  # type: ignore[union-attr]
        return
    if states := max(0, count - 2 * twister.WORDS) // far << twister.LEAST_POWER:
        saved: Any = generator.save()
        if isinstance(source, random.Random) and importlib.util.find_spec("numpy"):
            source.setstate((saved[0], (*twister.jumped(saved[1][:-1], states).tolist(), saved[1][-1]), saved[2]))
            count -= states * twister.WORDS
        elif type(saved) is dict and saved.get("bit_generator") == "MT19937":
            generator.restore(
                saved | {"state": saved["state"] | {"key": twister.jumped(saved["state"]["key"], states)}}
            )
            count -= states * twister.WORDS
    for done in range(0, count, _SLAB):
        generator.words(min(_SLAB, count - done))


def _words_between(generator: Generator, start: object, end: object, seconds: float) -> int | None:
    """Return how many raw words lie between two states, by searching the output after `start` for that after `end`.

    Return None if the search takes much longer than the `seconds` that the block took.
    """
    generator.restore(end)
    wanted, passed, deadline = generator.words(4), 0, time.perf_counter() + 5 * seconds + 0.02
    generator.restore(start)
    width, slab, count = len(wanted) // 4, generator.words(4), 256
    while (found := slab.find(wanted)) < 0:
        if time.perf_counter() > deadline and count == _SLAB:
            return None
        passed, count = passed + len(slab) // width - 4, min(4 * count, _SLAB)
        slab = slab[-len(wanted) :] + generator.words(count)
    return passed + found // width


class Recording:
    """Records the calls made on one generator, through its module or through the variables that hold it."""

    def __init__(self, generator: Generator, namespace: dict[str, Any]) -> None:
        self._generator, self._patches, self._started = generator, Patches(), time.perf_counter()
        self._calls: list[Call] = []
        self._depth = 0  # methods of `random.Random` call each other, and only the outermost call is recorded
        source = generator.source
        # Numba and torch accept only the original functions and objects.
        if "numba" in sys.modules or isinstance(source, loaded("torch", "Generator")):
            return
        modules = [each for name in GLOBAL_SOURCES if source is global_source(name) for each in _homes(name)]
        objects = [each for each in namespace.values() if is_users(type(each)) or own_file(each)]
        for variables in (namespace, *modules, *(vars(each) for each in objects if hasattr(each, "__dict__"))):
            for name, value in list(variables.items()):
                if value is source and not isinstance(source, random.Random):
                    self._patches.set(variables, name, self._twin())
                elif not isinstance(value, type | FunctionType) and _owner_of(value) is source:
                    self._patches.set(variables, name, self._noting(value.__name__))
        for name in _methods(source) if isinstance(source, random.Random) else ():
            self._patches.set(vars(source), name, self._noting(name))

    def _noting(self, name: str) -> Callable[..., Any]:
        """Return a replacement for one of the generator's methods that records each call."""
        source = self._generator.source
        method = getattr(type(source), name).__get__(source)
        if name in _NO_DRAWS:
            return method  # type: ignore[no-any-return]

        def noted(_: object, *arguments: Any, **keywords: Any) -> Any:
            if self._depth or len(self._calls) > _MOST_CALLS:
                return method(*arguments, **keywords)
            self._calls.append((name, _without_data(name, arguments), keywords))
            if len(self._calls) > _MOST_CALLS:
                self.stop()
            self._depth += 1
            try:
                return method(*arguments, **keywords)
            finally:
                self._depth -= 1

        noted.__name__ = name
        return MethodType(noted, source)

    def _twin(self) -> Any:
        """Return a recording proxy for a NumPy generator: an instance of a subclass that forwards each call."""
        source = self._generator.source
        methods: dict[str, Any] = {name: staticmethod(self._noting(name)) for name in _methods(source)}
        methods["__reduce_ex__"] = lambda *_: (same, (source,))
        return type(type(source).__name__, (type(source),), methods)(numpy_.bit_generator(source))

    def stop(self) -> None:
        """Stop recording, and put the generator's own methods back."""
        self._patches.undo()

    def pattern(self, start: object, end: object, items: int) -> Pattern | None:
        """Return a `Pattern` that leads from state `start` to `end`, or None. The generator is left at `end`."""
        generator, seconds, wanted = self._generator, time.perf_counter() - self._started, self._generator.mark()
        try:
            for pattern in self._guesses(start, end, items, seconds):
                generator.restore(start)
                with suppress(Exception):
                    pattern.skip(generator, items)
                    if generator.mark() == wanted:
                        return self._quickest(pattern, start, items)
            return None
        finally:
            generator.restore(end)

    def _quickest(self, pattern: Pattern, start: object, items: int) -> Pattern:
        """Return a pattern with the calls merged if that draws the same numbers, or else `pattern`.

        The generator has just drawn for `items` items from the state `start`. The test takes in one more.
        """
        generator = self._generator
        if pattern.calls and isinstance(generator.source, random.Random):
            with suppress(Exception):
                wanted, quick = generator.mark(), Pattern(bounds=bounds_of(pickle.loads(pattern.calls)))
                generator.restore(start)
                quick.skip(generator, items)
                if generator.mark() == wanted:
                    return quick
        elif pattern.calls:
            with suppress(Exception):
                calls, wanted = merged(generator.source, pickle.loads(pattern.calls)), generator.mark()
                for is_one_series in [True, False] if len(calls) == 1 and "size" in calls[0][2] else [False]:
                    generator.restore(start)
                    (quick := Pattern(pickle.dumps(calls), is_one_series=is_one_series)).skip(generator, items + 1)
                    if generator.mark() == wanted:
                        return quick
        return pattern

    def _guesses(self, start: object, end: object, items: int, seconds: float) -> Iterable[Pattern]:
        """Yield a `Pattern` to try: the first item's calls or, if they are too many or of fixed size, a word count."""
        calls = self._calls
        if len(calls) <= _MOST_CALLS and not all(name in _FIXED_AMOUNT for name, *_ in calls):
            with suppress(Exception):
                yield Pattern(calls=pickle.dumps(calls[: len(calls) // items]))
        elif words := _words_between(self._generator, start, end, seconds):
            yield Pattern(words=words // items)


def _homes(module: str) -> list[dict[str, Any]]:
    """Return the module namespaces that hold a module's global generator or its methods."""
    return [module_dict(sys.modules.get(name)) for name in (module, f"{module}.mtrand")]


def _owner_of(value: object) -> object:
    """Return the object to which a method is bound, or None if `value` is not a method."""
    is_method = type(value).__name__ in ("method", "builtin_function_or_method")
    return value.__self__ if is_method else None  # type: ignore[attr-defined]


def _methods(source: object) -> list[str]:
    """Return the names of a generator's public methods, each of which is replaced by one that records its calls."""
    return [name for name in dir(type(source)) if name[0] != "_" and callable(getattr(type(source), name))]


def _without_data(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace a population argument by a range of the same length, since only the length affects what is drawn."""
    if name not in _TAKES_POPULATION or not arguments or not isinstance(arguments[0], Sized):
        return arguments
    if isinstance(arguments[0], loaded("numpy", "ndarray")):
        return sys.modules["numpy"].arange(len(arguments[0])), *arguments[1:]
    return (list(range(len(arguments[0]))) if name == "shuffle" else range(len(arguments[0]))), *arguments[1:]
