"""The calls in a loop's body that are seen to draw random numbers, and from which generator."""

import ast
from types import ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import UNKNOWN, is_dataframe
from parallel_magics.loops.analysis.usage import callee, usage
from parallel_magics.transfer.generators import global_source, is_generator, is_seeded

Place = tuple[int, int, int | None]  # of a call in its cell, which outlasts a copy of the syntax


def place_of(call: ast.Call) -> Place:
    return call.lineno, call.col_offset, call.end_col_offset


def seeded_draws(body: list[ast.stmt], effects: Effects) -> dict[Place, Any]:
    """Those from seeded generators. One that the body seeds anew gives each item the serial numbers anywhere."""
    made = [node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Call)]
    found = [(call, source) for call in made if (source := _generator_of(call, effects)) is not None]
    reseeded = {id(source) for call, source in found if callee(call) in calls.SEEDS}
    seeded = {key for key, source in {id(each): each for _, each in found}.items() if is_seeded(source)}
    return {place_of(call): source for call, source in found if id(source) in seeded - reseeded}


def _outside_value(node: ast.expr, effects: Effects) -> Any:
    if isinstance(node, ast.Call) or any(map(effects.is_bound, usage(node).reads)):
        return UNKNOWN
    values = effects.values_of(node)
    return values[0] if len(values) == 1 else UNKNOWN


def _generator_of(call: ast.Call, effects: Effects) -> Any:
    name, function = callee(call), _outside_value(call.func, effects)
    receiver = _outside_value(call.func.value, effects) if isinstance(call.func, ast.Attribute) else UNKNOWN
    if isinstance(function, type) or name in calls.MAKES_GENERATOR:  # it keeps the generator, and draws later
        return None
    for keyword in call.keywords:
        if keyword.arg in calls.TAKES_GENERATOR and getattr(keyword.value, "value", 0) is not None:
            return given if is_generator(given := _outside_value(keyword.value, effects)) else None
    for owner in (receiver, getattr(function, "__self__", None)):
        if is_generator(owner):
            return owner
    module = receiver.__name__ if isinstance(receiver, ModuleType) else ""
    if module == "numpy.random" or (module == "torch" and name in calls.TORCH_DRAWS):
        return global_source(module)
    by_sklearn = name in calls.SKLEARN_DRAWS and str(getattr(function, "__module__", "")).startswith("sklearn.")
    by_pandas = name == "sample" and isinstance(call.func, ast.Attribute) and _is_of_dataframe(call.func.value, effects)
    return global_source("numpy.random") if by_sklearn or by_pandas or name == "rvs" else None


def _is_of_dataframe(node: ast.expr, effects: Effects) -> bool:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if is_dataframe(effects.values_of(node)[0]):
            return True
        node = node.func if isinstance(node, ast.Call) else node.value
    return is_dataframe(effects.values_of(node)[0])
