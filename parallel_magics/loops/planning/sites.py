"""Finds the loops of a cell, and refuses what the syntax alone rules out."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.calls import READS
from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.usage import DEFINITIONS, callee, jumps, usage, walk_scope
from parallel_magics.loops.planning import awaits, comprehensions
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.options import LoopOptions

_OPAQUE = ("eval", "exec", "globals", "locals")


@dataclass
class Site:
    """One loop or comprehension of a cell."""

    statement: ast.stmt
    loop: ast.For
    container: Callable[[], Any] | None = None  # makes a comprehension's result
    one_each: bool = False  # that is a list with one element for each item


class _Plain(ast.NodeTransformer):
    """Makes a body fit to run inside a function, where a global takes no annotation and needs no declaring."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.AnnAssign) and node.value:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        if isinstance(node, ast.AnnAssign | ast.Global):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.AsyncWith | ast.AsyncFor):
            node = awaits.as_plain(node)
        return node if isinstance(node, DEFINITIONS) else self.generic_visit(node)


def find_sites(statements: list[ast.stmt]) -> Iterator[Site]:
    for statement in statements:
        if isinstance(statement, ast.For):
            body = [_Plain().visit(each) for each in copied(statement.body)]
            yield Site(
                statement=statement,
                loop=ast.copy_location(ast.For(statement.target, statement.iter, body, []), statement),
            )
        elif isinstance(value := getattr(statement, "value", None), ast.ListComp | ast.SetComp | ast.DictComp):
            if value.generators[0].is_async:
                continue
            one_each = isinstance(value, ast.ListComp) and len(value.generators) == 1 and not value.generators[0].ifs
            loop, container = comprehensions.as_loop(value)
            yield Site(statement=statement, loop=loop, container=container, one_each=one_each)
        for block in blocks(statement):
            yield from find_sites(block)


def refuse(tree: ast.Module, sites: list[Site], namespace: dict[str, Any], options: LoopOptions) -> None:
    """Raises `UnsafeLoop`."""
    if not options.job.io and (node := awaits.first_in([tree])):
        raise UnsafeLoop(f"Line {node.lineno} uses `await`, which workers cannot. Add --io N, to await N at a time.")
    for site in sites:
        loop = site.loop
        if site.container:
            comprehensions.refuse_late_binding(site.statement.value)  # type: ignore[attr-defined]
        if any(isinstance(node, ast.Attribute | ast.Subscript) for node in ast.walk(loop.target)):
            raise UnsafeLoop(f"The target `{ast.unparse(loop.target)}` on line {loop.lineno} must be made of names.")
        for jump in jumps(loop.body):
            if isinstance(jump, ast.Break) and not options.allow_break and not _may_break_ahead(loop):
                raise late_break(jump)
        for node in (node for statement in loop.body for node in ast.walk(statement)):
            if fault := _fault(node, namespace):
                raise UnsafeLoop(f"Line {node.lineno} {fault}. Move it out of the loop, or use --serial.")  # type: ignore[attr-defined]


def late_break(jump: ast.Break) -> UnsafeLoop:
    return UnsafeLoop(
        f"Line {jump.lineno} has a `break`, and later iterations may have started by then. "
        "If that does no harm, add --allow-break."
    )


def _may_break_ahead(loop: ast.For) -> bool:
    """If the loop reads or counts, its first stage may come to the `break`. Only the plan can tell."""
    found = usage(*loop.body)
    reads = any(isinstance(node, ast.Call) and callee(node) in READS for node in walk_scope(*loop.body))
    tests = usage(*(node.test for node in walk_scope(*loop.body) if isinstance(node, ast.If)))
    return reads or not tests.reads.isdisjoint(found.reads & found.binds)


def _fault(node: ast.AST, namespace: dict[str, Any]) -> str | None:
    if isinstance(node, ast.alias) and node.name == "*":
        return "has `import *`, which hides the variables that it sets"
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        return None
    name = "locals" if node.func.id in ("vars", "dir") and not node.args else node.func.id
    if name == "get_ipython":
        return "has a magic or a shell command, which only the kernel can run"
    if name in _OPAQUE and name not in namespace:
        return f"calls {name}(), which hides the variables that it uses"
    return None
