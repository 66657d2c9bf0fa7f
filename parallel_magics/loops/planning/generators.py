"""Rewrites a generator function to return a list, so that its loops can run in workers."""

import ast
from typing import Any

from parallel_magics.loops.analysis.copying import rewritten
from parallel_magics.loops.analysis.usage import DEFINITIONS, walk_scope
from parallel_magics.loops.planning.templates import fill

_VALUES = "the_yielded_values"
_START = f"""
{_VALUES} = []
try:
  BODY
except StopIteration as _pm_error:
  raise RuntimeError("generator raised StopIteration") from _pm_error
"""


def as_listing(body: list[ast.stmt]) -> list[ast.stmt] | None:
    """Return a generator function's body rewritten to collect its values in a list and return that.

    Return None if the function uses the result of a `yield`, or returns a value.
    """
    made = rewritten(body, _without_yield)
    returns = (node.value for node in walk_scope(*body) if isinstance(node, ast.Return))
    if any(returns) or any(isinstance(node, ast.Yield | ast.YieldFrom) for node in walk_scope(*made)):
        return None
    return [*fill(_START, body[0], BODY=made), *fill(f"return {_VALUES}", body[-1])]


def _without_yield(node: ast.AST) -> Any:
    """Make a `yield` statement add to the list, and a `return` return it. This is a callback for `rewritten`."""
    match node:
        case ast.Expr(ast.Yield(value)):
            return fill(f"{_VALUES}.append(VALUE)", node, VALUE=value or ast.Constant(None))
        case ast.Expr(ast.YieldFrom(values)):
            return fill(f"{_VALUES}.extend(VALUES)", node, VALUES=values)
        case ast.Return():
            return fill(f"return {_VALUES}", node)
    return node if isinstance(node, DEFINITIONS) else None
