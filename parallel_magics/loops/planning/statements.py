"""Rewrites successive calls of one function, as in `low = run(0.1)` and `high = run(0.9)`, as a loop.

The result is a candidate loop like any other, with the same checks. Calls of different functions stay as they are,
since one such call often prepares for the next, in ways that no check can see.
"""

import ast
from collections.abc import Callable

from parallel_magics.loops.analysis.usage import own_calls, usage
from parallel_magics.loops.planning.templates import fill

NUMBER, VALUES = "_pm_statement", "_pm_statement_values"  # the loop's variable, and the list of its results
_MOST = 64  # the most statements in one loop, since Python limits a chain of `elif`


def with_loops(block: list[ast.stmt], is_users: Callable[[str], bool]) -> list[ast.stmt]:
    """Return the block with a loop in place of each series of independent statements that call one user function."""
    if sum(isinstance(each, ast.Assign | ast.Expr) for each in block) < 2:
        return block
    made, run, functions = list[ast.stmt](), list[ast.stmt](), set[str]()
    for statement in block:
        called = {name for name in _called_by(statement) if is_users(name)}
        if not called & functions or len(run) == _MOST or not usage(*run).binds.isdisjoint(usage(statement).reads):
            made += _as_loop(run, ends_cell=False)
            run, functions = [], called
        functions &= called
        (run if called else made).append(statement)
    return made + _as_loop(run, ends_cell=True)


def _called_by(statement: ast.stmt) -> list[str]:
    """Return the names of the functions that an assignment or expression statement calls, leaving out methods."""
    if not isinstance(statement, ast.Assign | ast.Expr):
        return []
    return [call.func.id for call in own_calls(statement) if isinstance(call.func, ast.Name)]


def _as_loop(run: list[ast.stmt], ends_cell: bool) -> list[ast.stmt]:
    """Return a loop that runs one of the statements in each iteration.

    Each statement's variables are appended to a list, so a value that cannot be sent leaves its statement to the
    kernel.
    """
    if len(run) < 2:
        return run
    branches, last = list[ast.stmt](), run[-1]
    shown = last.value if ends_cell and isinstance(last, ast.Expr) else None
    for number, statement in reversed(list(enumerate(run))):
        names = "".join(f"{name}, " for name in sorted(usage(statement).sure))
        if shown and statement is last:
            body = fill(f"{VALUES}.append(VALUE)", last, VALUE=shown)
        else:
            body = [statement, *(fill(f"{VALUES}.append(({names}))", statement) if names else ())]
        branches = fill(f"if {NUMBER} == {number}:\n  BODY\nelse:\n  REST\n  pass", statement, BODY=body, REST=branches)
    start, loop = fill(f"{VALUES} = []\nfor {NUMBER} in {tuple(range(len(run)))}:\n  BODY", run[0], BODY=branches)
    loop.end_lineno, vars(loop)["holds_statements"] = last.end_lineno, True
    return [start, loop, *(fill(f"{VALUES}[-1]", last) if shown else ())]
