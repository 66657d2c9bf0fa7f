"""Recognises a plan whose workers would do a little arithmetic for each step of an inner loop, as in filling a table.

To record a step and send its values takes longer than that arithmetic, whether it is on numbers or on arrays. A try
would be costly too, since one item may have millions of steps.
"""

import ast

from parallel_magics.loops.analysis.usage import callee
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.steps import Step

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Call)
_MOST_OPERATIONS = 12  # more than these may take longer than a step does to send
_QUICK_CALLS = frozenset({"range", "len", "zip", "enumerate", "abs", "int", "float"})
_MAY_BE_SLOW = (ast.While, ast.comprehension, ast.Pow, ast.MatMult, ast.In, ast.NotIn)


def only_feeds_steps(plan: Plan) -> bool:
    """Return whether the workers' only work is inner loops that record a step on every pass."""
    nodes = [node for part in plan.workers_side() for node in ast.walk(part)]
    loops = [node for node in nodes if isinstance(node, ast.For)]
    if plan.makes_calls or not loops or any(map(_may_be_slow, nodes)):
        return False
    is_fed = all(any(isinstance(each, Step | ast.For) for each in loop.body) for loop in loops)
    return is_fed and sum(isinstance(node, _OPERATIONS) for node in nodes) <= _MOST_OPERATIONS


def _may_be_slow(node: ast.AST) -> bool:
    """Return whether this may take much longer than its result takes to send, as a search or a selection may."""
    if isinstance(node, ast.Subscript):
        return any(isinstance(part, ast.Compare) for part in ast.walk(node.slice))
    return callee(node) not in _QUICK_CALLS if isinstance(node, ast.Call) else isinstance(node, _MAY_BE_SLOW)
