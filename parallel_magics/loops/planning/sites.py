"""Finds the loops of a cell, and what in their syntax keeps them from workers."""

import ast
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.copying import copied, rewritten
from parallel_magics.loops.analysis.usage import DEFINITIONS
from parallel_magics.loops.planning import awaits, comprehensions
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.options import LoopOptions

_OPAQUE = ("eval", "exec", "globals", "locals")  # builtins that hide which variables the code uses


@dataclass
class Site:
    """One loop or comprehension of a cell."""

    statement: ast.stmt  # the cell's statement, as the user wrote it
    loop: ast.For  # the same loop or comprehension as a `for` loop, for the planner
    # The comprehension that `loop` was made from.
    comprehension: ast.ListComp | ast.SetComp | ast.DictComp | None = None
    container: Callable[[], Any] | None = None  # makes the comprehension's empty result
    one_each: bool = False  # the result is a list with one element for each item


def _plain(node: ast.AST) -> Any:
    """Rewrite a node to run inside a function, where a global can have no annotation and is already declared.

    `async with` and `async for` are also made plain for the planner.
    """
    if isinstance(node, ast.AnnAssign) and node.value:
        return ast.copy_location(ast.Assign([node.target], node.value), node)
    if isinstance(node, ast.AnnAssign | ast.Global):
        return ast.copy_location(ast.Pass(), node)
    if isinstance(node, ast.AsyncWith | ast.AsyncFor):
        [node] = rewritten([awaits.as_plain(node)], _plain)
        return node
    return node if isinstance(node, (*DEFINITIONS, ast.expr)) else None


def find_sites(statements: list[ast.stmt]) -> Iterator[Site]:
    """Yield the outermost `for` loops, and the comprehensions that are the whole value of a statement."""
    for statement in statements:
        if isinstance(statement, ast.For):
            body = rewritten(copied(statement.body), _plain)
            yield Site(
                statement=statement,
                loop=ast.copy_location(ast.For(statement.target, statement.iter, body, []), statement),
            )
        elif isinstance(value := getattr(statement, "value", None), ast.ListComp | ast.SetComp | ast.DictComp):
            if value.generators[0].is_async:
                continue
            one_each = isinstance(value, ast.ListComp) and len(value.generators) == 1 and not value.generators[0].ifs
            loop, container = comprehensions.as_loop(value)
            yield Site(statement=statement, loop=loop, comprehension=value, container=container, one_each=one_each)
        for block in blocks(statement):
            yield from find_sites(block)


def check(site: Site, variables: Container[str], options: LoopOptions) -> None:
    """Raise `UnsafeLoop` if the syntax alone keeps the loop in the kernel."""
    loop = site.loop
    if not options.job.io and (node := awaits.first_in(loop.body)):
        raise UnsafeLoop(f"Line {node.lineno} uses `await`, which workers cannot. Add --io N, to await N at a time.")
    if site.comprehension:
        comprehensions.check_late_binding(site.comprehension)
    if not has_plain_targets(loop):
        raise UnsafeLoop(
            f"Line {loop.lineno} loops with `{ast.unparse(loop.target)}`, which is not made of plain variables. "
            "Loop with plain variables, and assign it in the body."
        )
    if fault := fault_in(loop.body, variables):
        raise UnsafeLoop(f"{fault}. Move it out of the loop.")


def has_plain_targets(loop: ast.For) -> bool:
    """Return whether the loop's targets are all variables, unlike those of `for a.b in` or `for a[0] in`."""
    return not any(isinstance(node, ast.Attribute | ast.Subscript) for node in ast.walk(loop.target))


def needs_top_level(loop: ast.For, variables: Container[str]) -> bool:
    """Return whether the loop's body would mean something else inside a function.

    The kernel then runs it as top-level code, and not in the function that it usually makes for a loop.
    """
    return fault_in(loop.body, variables) is not None


def fault_in(statements: list[ast.stmt], variables: Container[str]) -> str | None:
    """Return a message that names a line which only the kernel can run and says why, or None."""
    faults = ((node, _fault(node, variables)) for statement in statements for node in ast.walk(statement))
    return next((f"Line {node.lineno} {fault}" for node, fault in faults if fault), None)  # type: ignore[attr-defined]


def _fault(node: ast.AST, variables: Container[str]) -> str | None:
    """Return why only the kernel can run this node, as words to follow "Line N", or None."""
    if isinstance(node, ast.alias) and node.name == "*":
        return "has `import *`, which hides the variables that it sets"
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        return None
    name = "locals" if node.func.id in ("vars", "dir") and not node.args else node.func.id
    if name == "get_ipython":
        return "has a magic or a shell command, which only the kernel can run"
    if name in _OPAQUE and name not in variables:
        return f"calls {node.func.id}(), which hides the variables that it uses"
    return None
