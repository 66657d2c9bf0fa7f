"""Moves a comprehension that awaits out of a call and into its own statement, so that it is a loop of the cell."""

import ast

from parallel_magics.loops.analysis.usage import callee, own_calls
from parallel_magics.loops.planning import awaits
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.loops.planning.templates import fill

_NAME = "the_awaited_values"


def _is_name(node: ast.expr) -> bool:
    """Return whether the expression is a name or a dotted name, such as `pd.concat`."""
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_name(node.value))


def _lifted(node: ast.expr) -> ast.expr | None:
    """Replace an awaiting comprehension inside a call by a variable, and return the comprehension or None.

    This is done only if nothing but names is evaluated before the comprehension.
    """
    while isinstance(node, ast.Call | ast.Attribute):
        if isinstance(node, ast.Attribute) or not _is_name(node.func):
            node = node.value if isinstance(node, ast.Attribute) else node.func
        elif not node.args:
            break
        elif isinstance(first := node.args[0], ast.ListComp | ast.SetComp | ast.DictComp) and awaits.first_in([first]):
            node.args[0] = ast.copy_location(ast.Name(_NAME, ast.Load()), first)
            return first
        else:
            node = first
    return None


def lift_awaiting(block: list[ast.stmt]) -> None:
    """Move each awaiting comprehension that is inside an assignment's call to a statement of its own, in place.

    A comprehension inside a loop is left alone, since that loop's plan covers it.
    """
    for statement in list(block):
        if isinstance(statement, ast.Assign) and (found := _lifted(statement.value)):
            at = block.index(statement)
            block[at : at + 1] = fill(f"{_NAME} = FOUND\nREST\ndel {_NAME}", statement, FOUND=found, REST=[statement])
        for inner in () if isinstance(statement, ast.For | ast.While) else blocks(statement):
            lift_awaiting(inner)


def gathering_line(statements: list[ast.stmt]) -> int | None:
    """Return the line of the first `gather` or `as_completed` call outside a top-level `for` loop, or None.

    With `io`, the magic warns about that line, since the option has no effect on what such a call runs.
    """
    outside = own_calls(*(each for each in statements if not isinstance(each, ast.For)))
    made = (call for call in outside if callee(call) in ("gather", "as_completed"))
    return next((call.lineno for call in made), None)
