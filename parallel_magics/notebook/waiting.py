"""Puts a check before each statement of a cell, which waits for the background cells that the statement needs."""

import ast
import builtins
import itertools
import re
import sys
from contextlib import ExitStack
from typing import Any

from parallel_magics.errors import hide_our_frames
from parallel_magics.loops.analysis.copying import copied, rewritten
from parallel_magics.loops.planning.templates import fill
from parallel_magics.notebook import arguments
from parallel_magics.transfer.names import words

ORDER = "parallel_magics.dedicated.background.order"  # it is imported with the first background cell
# The magics that run Python code, and those that may use any variable.
_RUN_CODE = ("time", "timeit", "capture", "prun", "parallel")
_SEE_ALL = ("who", "whos", "who_ls", "run", "store", "reset", "reset_selective", "xdel", "memory", "psearch", "macro")
_serial = itertools.count()


def order() -> Any:
    """Return the module that tracks background cells, or None if no background cell is pending."""
    module = sys.modules.get(ORDER)
    return module if module and module.pending else None


def guard(shell: Any, body: list[ast.stmt], undo: ExitStack) -> list[ast.stmt]:
    """Return the statements with a check before each. The checks work until `undo` is closed."""
    name, checks = f"_pm_order{next(_serial)}", _Checks(shell, copied(body))
    setattr(builtins, name, checks)  # there it outlasts a `%reset` in the cell
    undo.callback(vars(builtins).pop, name, None)
    undo.callback(checks.close)
    return [each for n, node in enumerate(body) for each in (*fill(f"{name}.before({n})", node), node)]


def wait_for(shell: Any, body: list[ast.stmt]) -> set[str]:
    """Wait for the background cells that these statements need, and return the names they are sure to assign."""
    from parallel_magics.dedicated.background import needs

    code, may_use_anything = _as_python(shell, body)
    if background := order():
        background.wait_for(needs.Needs(code, shell.user_global_ns, may_use_anything))
    return needs.surely_assigned(code)


class _Checks:
    """The checks that `guard` inserts between the statements of one cell."""

    def __init__(self, shell: Any, body: list[ast.stmt]) -> None:
        self._shell, self._body = shell, body
        self._assigned: set[str] = set()  # what the current statement assigns, if it completes
        self._error_before = getattr(sys, "last_value", None)

    def before(self, number: int) -> None:
        """Record what the previous statement assigned, then wait for the background cells that this one needs.

        Assignments are recorded so that an earlier background cell's results do not overwrite them.
        """
        assigned, self._assigned = self._assigned, set()
        if not (background := order()):
            return
        try:
            background.note_assigned(assigned)
            if number == 0:
                background.take_arrivals()
            self._assigned = wait_for(self._shell, [self._body[number]])
            self._error_before = getattr(sys, "last_value", None)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def close(self) -> None:
        """Record what the last statement assigned, and apply the results of finished background cells."""
        if background := order():
            if getattr(sys, "last_value", None) is self._error_before:  # otherwise the last statement has failed
                background.note_assigned(self._assigned)
            background.take_arrivals()


def _as_python(shell: Any, body: list[ast.stmt]) -> tuple[list[ast.stmt], bool]:
    """Replace each magic and shell command with Python that uses the same variables.

    Also return whether any of them, such as `%who`, may use every variable.
    """
    found: list[ast.stmt] = []
    may_use_anything = False

    def replace(node: ast.AST) -> ast.AST | None:
        nonlocal may_use_anything
        match node:
            case ast.Call(
                ast.Attribute(ast.Call(ast.Name("get_ipython")), "system" | "getoutput"), [ast.Constant(str(line))]
            ):
                call = ["", line]
            case _:
                call = arguments.magic_call(node) or []
        if not call:
            return None
        inner, hides = _as_python(shell, _code_of_magic(shell, *call))
        found.extend(inner)
        may_use_anything |= hides or call[0] in _SEE_ALL
        return ast.copy_location(ast.Constant(None), node)

    body = rewritten(body, replace)
    return [*found, *body], may_use_anything


def _code_of_magic(shell: Any, name: str, line: str, body: str | None = None) -> list[ast.stmt]:
    """Return statements that use the same variables as a magic does.

    A background cell waits for its own inputs, so only its options count. In code that does not parse, every word is
    taken as a variable.
    """
    code, of_options = line if body is None else body, list[ast.stmt]()
    if name == "parallel":
        options, code = arguments.split_line(line) if body is None else (line, body)
        options = line if arguments.COMMAND.fullmatch(line) else options
        of_options = _code_of_magic(shell, "", re.sub(r"--pool[\s=]+", "$", options))
        if "--background" in options.split() or arguments.COMMAND.fullmatch(line):
            return of_options
    if name in _RUN_CODE:
        try:
            return of_options + ast.parse(str(shell.transform_cell(code))).body
        except (SyntaxError, ValueError):
            names = words(code)
    elif name.startswith(("pinfo", "pdoc", "psource")):
        names = words(line)
    else:
        names = words(" ".join(arguments.EXPANDED.findall(line)))
    return of_options + [ast.Expr(ast.Name(each, ast.Load())) for each in names]
