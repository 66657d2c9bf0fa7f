"""Tests that let more of a loop's body run in workers. Each may safely give the cautious answer when in doubt."""

import ast
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.effects import Effects, Write
from parallel_magics.loops.analysis.facts import is_bulk, is_dataframe
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, callee, calls_in, usage, walk
from parallel_magics.loops.planning.steps import Step


def known_items(loop: ast.For | ast.While, effects: Effects, carried: Collection[str] = ()) -> Any:
    """Return the items of an inner loop if they are the same in every iteration, or None if that is not known.

    The planner learns from them whether that loop runs at least once, and whether it has more items than the outer one.
    The result may instead be a list of placeholders that is no longer than the real items.
    """

    def fixed(node: ast.expr) -> Any:
        """Return the value of a constant or of a variable that the loop leaves alone, or None for other syntax."""
        if isinstance(node, ast.Name) and not effects.is_bound(node.id) and node.id not in carried:
            return effects.values_of(node)[0]
        return node.value if isinstance(node, ast.Constant) else None

    if isinstance(loop, ast.While):
        return [True] if isinstance(loop.test, ast.Constant) and loop.test.value == 1 else None
    source = loop.iter
    while isinstance(source, ast.Call) and callee(source) in ("enumerate", "tqdm") and source.args:
        source = source.args[0]
    if isinstance(source, ast.List | ast.Tuple):
        return [part for part in source.elts if not isinstance(part, ast.Starred)]
    if isinstance(source, ast.Call) and callee(source) == "range" and effects.is_pure_call(source):
        with suppress(TypeError, ValueError):
            return range(*map(fixed, source.args))
    return fixed(source)


def is_inert(statement: ast.stmt, effects: Effects) -> bool:
    """Return whether no context manager could affect the statement: it prints nothing, and makes only known calls.

    Such an ordered statement can run in the kernel, outside the worker's `with` block that surrounds it.
    """
    return all(effects.is_known_call(call) and Effect.SHOWS not in effects.of(call) for call in calls_in(statement))


def ignores_managers(step: Step, node: ast.With, effects: Effects) -> bool:
    """Return whether a step in a `with` does the same outside it, where the kernel will run it.

    A manager may set the precision of decimals, override a setting that the step reads, or swallow the step's error.
    """
    if step.hashed is not None:
        return True
    managers = [item.context_expr for item in node.items]
    is_users = any(not isinstance(each, ast.Call) or effects.is_users_call(each) for each in managers)
    is_given = not usage(*managers).reads.isdisjoint(
        name for name in usage(step.kernel).reads if effects.is_outside(name)
    )
    match step.kernel:
        case ast.AugAssign(ast.Name(), _, ast.Name() | ast.Constant()):  # a running total
            is_users = False
    return is_inert(step.kernel, effects) and not (is_users or is_given or effects.mentions("localcontext"))


def keys_if_infallible(statement: ast.stmt, effects: Effects, in_worker: Collection[str]) -> list[ast.expr] | None:
    """Return the keys that must be hashable for the statement not to raise, or None if it may raise anyway.

    A `try` around such statements can stay in the worker, which hashes the keys on the kernel's behalf.
    """

    def plain(node: ast.expr) -> bool:
        """Return whether the kernel can evaluate this expression without any risk of an error."""
        if isinstance(node, ast.Tuple | ast.List):
            return all(map(plain, node.elts))
        if isinstance(node, ast.Dict):
            return all(isinstance(key, ast.Constant) for key in node.keys) and all(map(plain, node.values))
        name = getattr(node, "id", "")
        return isinstance(node, ast.Constant) or name in in_worker or name.startswith("_pm_part")

    def is_a(name: str, *types: type) -> bool:
        """Return whether this outer variable has exactly one of these types, whose additions cannot fail."""
        return not effects.is_bound(name) and type(effects.values_of(ast.Name(name))[0]) in types

    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method), [value], [])) if plain(value):
            if method == "append" and is_a(name, list, deque):
                return []
            if method == "add" and is_a(name, set):
                return [value]
        case ast.Assign([ast.Subscript(ast.Name(name), key)], value) if plain(key) and plain(value):
            if is_a(name, dict, defaultdict, OrderedDict, Counter):
                return [key]
        case ast.AugAssign(ast.Name(name), ast.Add(), ast.Constant(int())):
            if name not in in_worker and effects.is_counter(name):
                return []
    return None


def is_deep(write: Write, effects: Effects) -> bool:
    """Return whether a write may change an element of a container, and not just replace it with another.

    A worker may hold that element too, and its copy would then be out of date.
    """
    container = effects.values_of(ast.Name(write.root))[0]
    if is_dataframe(container):
        return False
    if not is_bulk(container):
        return bool(write.path)
    uses = (effects.index.parents.get(each) for each in effects.index.mentions[write.root])
    reads = (each for each in uses if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Load))
    return container.ndim > 1 or any(isinstance(each.slice, ast.Slice) for each in reads)  # a slice is a view


def may_change_objects(node: ast.AST, effects: Effects) -> bool:
    """Return whether the code may change an object in place, so that a read must not be moved across it."""
    return bool(effects.writes(node)) or not all(map(effects.is_pure_call, calls_in(node)))


def cost(statement: ast.AST, effects: Effects) -> int:
    """Return how many parts of the statement could be slow, by which the planner judges what workers could gain."""
    slow = (ast.For, ast.While, ast.MatMult, ast.Await, *COMPREHENSIONS)
    return sum(
        isinstance(node, slow) or (isinstance(node, ast.Call) and not effects.is_known_call(node))
        for node in walk(statement)
    )
