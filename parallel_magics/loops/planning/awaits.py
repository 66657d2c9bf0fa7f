"""Lets the planner treat `async with` and `async for` as plain `with` and `for`.

Each is rewritten as the plain statement over a marked `await`, and restored before it is compiled.
"""

import ast
import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

from parallel_magics.loops.analysis.copying import rewritten
from parallel_magics.loops.analysis.usage import walk_scope

_MARK = "is_entered"
_SUSPENDS = (ast.Await, ast.AsyncFor, ast.AsyncWith)


def first_in(nodes: Iterable[ast.AST]) -> Any:
    """Return the first piece of syntax that awaits, or None.

    Such code must be compiled as a coroutine, and cannot go to worker processes.
    """
    for node in walk_scope(*nodes):
        if isinstance(node, _SUSPENDS):
            return node
        if isinstance(node, ast.comprehension) and node.is_async:
            return node.iter
    return None


def _marked(node: ast.expr) -> ast.expr:
    """Wrap the expression in an `await` that is marked as standing for `async with` or `async for`."""
    made = ast.copy_location(ast.Await(node), node)
    vars(made)[_MARK] = True
    return made


def as_plain(node: ast.AsyncWith | ast.AsyncFor) -> ast.stmt:
    """Return an `async with` or `async for` as the plain statement, marked so that `restored` can undo it."""
    if isinstance(node, ast.AsyncFor):
        return ast.copy_location(ast.For(node.target, _marked(node.iter), node.body, node.orelse), node)
    items = [ast.withitem(_marked(item.context_expr), item.optional_vars) for item in node.items]
    return ast.copy_location(ast.With(items, node.body), node)


def restored(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Undo `as_plain`."""

    def restore(node: Any) -> Any:
        if isinstance(node, ast.For) and hasattr(node.iter, _MARK):
            source = vars(node.iter)["value"]
            loop = ast.AsyncFor(node.target, source, restored(node.body), restored(node.orelse))
            return ast.copy_location(loop, node)
        if isinstance(node, ast.With) and hasattr(node.items[0].context_expr, _MARK):
            items = [ast.withitem(vars(item.context_expr)["value"], item.optional_vars) for item in node.items]
            return ast.copy_location(ast.AsyncWith(items, restored(node.body)), node)
        return None

    return rewritten(statements, restore) if first_in(statements) else statements


def compiled(tree: ast.Module | ast.Expression, filename: str) -> CodeType:
    """Compile code that may use top-level `await`, as a cell may. If it does, `eval` returns a coroutine."""
    if isinstance(tree, ast.Module):
        tree = ast.Module(restored(tree.body), [])
    mode = "exec" if isinstance(tree, ast.Module) else "eval"
    code: CodeType = compile(ast.fix_missing_locations(tree), filename, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return code


def is_coroutine(code: CodeType) -> bool:
    """Return whether running this code only gives a coroutine, which the caller must then run on the event loop."""
    return bool(code.co_flags & inspect.CO_COROUTINE)
