"""Decides whether an outer loop with few items should leave the workers to its inner loop."""

import ast

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.loops.analysis.usage import target_names, usage
from parallel_magics.loops.planning import shortcuts
from parallel_magics.loops.planning.choice import make_plan
from parallel_magics.loops.planning.sites import find_sites
from parallel_magics.options import LoopOptions


def better_inner_loop(outer: ast.For, facts: Facts, options: LoopOptions, items: int) -> ast.AST | None:
    """Return the inner loop if it has all the slow work and more items, and is sure to run in workers.

    Return None in any doubt.
    """
    own = usage(*outer.body).binds
    effects = Effects(outer.body, facts, own | (set(target_names(outer.target)) - facts.first.keys()), ())
    costly = [statement for statement in outer.body if shortcuts.cost(statement, effects)]
    sites = list(find_sites(costly))
    if len(costly) != 1 or not sites or sites[0].statement is not costly[0]:
        return None
    inner = shortcuts.known_items(sites[0].loop, effects)
    is_sized = isinstance(inner, list | tuple | dict | set | range) or getattr(inner, "ndim", None)
    if not is_sized or len(inner) <= items:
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
