"""Finds the calls in a loop's body that visibly draw random numbers, and the generator that each draws from."""

import ast
import re
from collections.abc import Iterable
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts, is_dataframe
from parallel_magics.loops.analysis.usage import callee, lookups, usage
from parallel_magics.transfer.generators import global_source, is_generator, is_seeded

_GENERATOR_KEYWORDS = ("random_state", "rng", "generator", "seed")
_DRAWING = re.compile(
    r"rand|seed|shuffle|permut|sample|choice|dropout|loader|train|^(rvs|normal|uniform|integers|fit|backward|forward)$",
    re.IGNORECASE,
)
SourcePosition = tuple[int, int, int | None]


def place_of(call: ast.Call) -> SourcePosition:
    """Return the call's source position, by which it is recognised in copies of the syntax."""
    return call.lineno, call.col_offset, call.end_col_offset


def seeded_draws(effects: Effects) -> dict[SourcePosition, Any]:
    """Find the draws that a prologue could make in order: map each seeded draw's position to its generator.

    A generator that the body reseeds is left out: each item gets the same numbers as in a serial loop, wherever it
    runs.
    """
    found = [(call, source) for call in effects.index.calls if (source := _generator_of(call, effects)) is not None]
    reseeded = {id(source) for call, source in found if Effect.SEEDS in effects.of(call)}
    seeded = {key for key, source in {id(each): each for _, each in found}.items() if is_seeded(source)} - reseeded
    return {place_of(call): source for call, source in found if id(source) in seeded}


def may_draw(nodes: list[Any], facts: Facts) -> bool:
    """Return whether this part of a loop is likely to draw random numbers, itself or in the functions it calls.

    If so, the loop prepares from its first run to give each item the numbers that it would get in plain Python. This is
    a guess, so no run relies on a False answer for correctness.
    """
    code, names = facts.called_by(nodes), usage(*facts.with_functions(nodes)).reads
    values = [*map(facts.value, names), *(home.get(word) for _, home in code.scopes for word in code.words)]
    return is_likely_in(code.words | names, values)


def is_likely_in(words: Iterable[str], values: Iterable[object]) -> bool:
    """Return whether code that mentions these names and uses these objects is likely to draw random numbers."""
    return any(map(_DRAWING.search, words)) or any(map(_gives_draws, values))


def _gives_draws(value: object) -> bool:
    """Return whether the value is a generator, one of its methods, or a module such as `numpy.random`, by any name."""
    if isinstance(value, ModuleType):
        return value.__name__ in ("random", "numpy.random")
    return is_generator(value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value)


def _generator_of(call: ast.Call, effects: Effects) -> Any:
    """Return the random generator that a call draws from or seeds, or None if none is known."""
    name, function = callee(call), effects.outer_value(call.func)
    receiver = effects.outer_value(call.func.value) if isinstance(call.func, ast.Attribute) else UNKNOWN
    if isinstance(function, type) or Effect.KEEPS_GENERATOR in effects.of(call):  # any draw comes later
        return None
    for keyword in call.keywords:
        if keyword.arg in _GENERATOR_KEYWORDS and getattr(keyword.value, "value", 0) is not None:
            return given if is_generator(given := effects.outer_value(keyword.value)) else None
    for owner in (receiver, getattr(function, "__self__", None)):
        if is_generator(owner):
            return owner
    module, draws = receiver.__name__ if isinstance(receiver, ModuleType) else "", Effect.DRAWS in effects.of(call)
    if module == "numpy.random" or (module == "torch" and draws):
        return global_source(module)
    by_sklearn = draws and str(getattr(function, "__module__", "")).startswith("sklearn.")
    by_pandas = name == "sample" and any(is_dataframe(effects.values_of(each)[0]) for each in lookups(call.func)[1:])
    return global_source("numpy.random") if by_sklearn or by_pandas or name == "rvs" else None
