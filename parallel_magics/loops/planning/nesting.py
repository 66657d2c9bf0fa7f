"""Whether an outer loop with few items should leave the workers to its inner loop."""

import ast
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.loops.analysis.usage import callee, target_names, usage
from parallel_magics.loops.planning import shortcuts
from parallel_magics.loops.planning.choice import make_plan
from parallel_magics.loops.planning.sites import find_sites
from parallel_magics.options import LoopOptions


def _length(node: ast.expr, facts: Facts, own: set[str]) -> int:
    """0 if only running can tell."""
    if isinstance(node, ast.Call) and callee(node) in ("enumerate", "tqdm") and node.args:
        return _length(node.args[0], facts, own)
    if isinstance(node, ast.List | ast.Tuple):
        return len(node.elts)
    if isinstance(node, ast.Call) and callee(node) == "range" and 0 < len(node.args) <= 3:
        bounds = [_value(each, facts, own) for each in node.args]
        return len(range(*bounds)) if all(type(each) is int for each in bounds) and 0 not in bounds[2:] else 0
    value = _value(node, facts, own)
    return len(value) if isinstance(value, list | tuple | dict | set | range) or getattr(value, "ndim", None) else 0


def _value(node: ast.expr, facts: Facts, own: set[str]) -> Any:
    return facts.value(node.id) if isinstance(node, ast.Name) and node.id not in own else getattr(node, "value", None)


def better_inner_loop(outer: ast.For, facts: Facts, options: LoopOptions, items: int) -> ast.AST | None:
    """The one that has all the slow work and more items, and is sure to be shared. In doubt there is none."""
    own = usage(*outer.body).binds
    effects = Effects(outer.body, facts, own | set(target_names(outer.target)), ())
    costly = [statement for statement in outer.body if shortcuts.cost(statement, effects)]
    sites = list(find_sites(costly))
    if len(costly) != 1 or not sites or sites[0].statement is not costly[0]:
        return None
    if _length(sites[0].loop.iter, facts, own) <= items:
        return None
    known = {name: value for name, value in facts.variables.items() if name not in own} | facts.first
    try:
        plan = make_plan(sites[0].loop, Facts(known), options, Reach())
    except UnsafeLoop:
        return None
    made_outside = usage(*(each for each in outer.body if each is not costly[0])).binds
    if plan.cost or plan.breaks or plan.slots.reads or not made_outside.isdisjoint(usage(*plan.workers_side()).reads):
        return None
    return costly[0] if isinstance(costly[0], ast.For) else getattr(costly[0], "value", None)
