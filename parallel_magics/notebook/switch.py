"""`%parallel on`, which searches every later cell for candidate loops as if it began with `%%parallel`."""

import ast
from contextlib import ExitStack, closing, suppress
from types import FrameType
from typing import Any

from IPython.core.error import UsageError

from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.loops.candidates.cell import CellHooks
from parallel_magics.loops.candidates.inside import LibraryLoops
from parallel_magics.loops.candidates.search import Search
from parallel_magics.notebook.arguments import magic_call
from parallel_magics.options import LoopOptions

_MAY_BE_SLOW = (ast.Call, ast.For, ast.While, ast.comprehension)

options: LoopOptions | None = None  # the options of `%parallel on`, or None while it is off
_libraries: LibraryLoops | None = None  # kept while it is on, since to patch them for each cell would slow a quick one
_searches: list[Search] = []  # of the cells that are running under the switch


def turn_on(given: LoopOptions) -> None:
    """Carry out `%parallel on` with these options, rejecting those that make sense only for one cell."""
    of_one_cell = {"--explain": given.explain, "--resume": given.resume, "--serial": given.job.serial}
    of_one_cell |= {"--background": given.background, "--ranks": bool(given.ranks)}
    if flag := next((flag for flag, is_given in of_one_cell.items() if is_given), None):
        raise UsageError(f"%parallel on cannot go with {flag}. Begin the cell that needs it with %%parallel {flag}.")
    _set(given)


def turn(is_on: bool) -> None:
    """Turn `%parallel` on or off, as the sidebar does. If it is already on, its options are kept."""
    _set((options or LoopOptions()) if is_on else None)


def _set(given: LoopOptions | None) -> None:
    """Turn the switch on with these options, or off with None, and let the sidebar know."""
    global options, _libraries
    if _libraries:
        _libraries.close()
    _libraries, options = LibraryLoops(given.job) if given else None, given
    for search in () if given else list(_searches):
        search.thread = -1  # the running cell starts no further job
    publisher.ring()


def hook(
    shell: Any, body: list[ast.stmt], filename: str, interactivity: str | None, outside: FrameType, undo: ExitStack
) -> list[ast.stmt]:
    """Return a cell's statements with hooks around its candidate loops. The hooks work until `undo` is closed."""
    assert options and _libraries
    if row := rows.of_cell():
        row.is_parallel = True
    magics = [call[0] for node in body if (call := magic_call(getattr(node, "value", None)))]
    is_ours = [hasattr(node, "value") and ast.unparse(node).startswith("_pm_") for node in body if magics]
    if magics and len(magics) + sum(is_ours) == len(body) and "time" not in magics:
        return body  # such as a cell with its own `%%parallel`
    if not any(isinstance(part, _MAY_BE_SLOW) for node in reversed(body) for part in ast.walk(node)):
        return body
    hooks = CellHooks(options, shell.user_global_ns)
    with suppress(SyntaxError, ValueError, RecursionError):  # IPython reports what is wrong with the cell
        prepared = hooks.prepare(body, joins_calls=interactivity == "last_expr")
        # With these settings IPython shows the value of each expression inside a loop, which workers would not.
        left_alone = (ast.For, ast.While) if interactivity in ("all", "last") else ()
        made = ([node] if isinstance(node, left_alone) else hooks.hooked([node], filename) for node in prepared)
        body = [node for some in made for node in some]
    if "time" in magics:
        shell.ast_transformers.append(transformer := _TimedCode(hooks))
        undo.callback(shell.ast_transformers.remove, transformer)
    # A magic may run a cell inside another, which is to keep its own search.
    libraries = undo.enter_context(closing(LibraryLoops(options.job))) if _searches else _libraries
    undo.enter_context(hooks.running(options, outside, libraries))
    _searches.append(hooks.search)
    undo.callback(_searches.remove, hooks.search)
    return body


class _TimedCode:
    """Hooks the code that `%time` and `%%time` run, which IPython passes through its transformers."""

    def __init__(self, hooks: CellHooks) -> None:
        self._hooks = hooks

    def visit(self, tree: ast.Module) -> ast.Module:
        """Add the hooks to the code that is about to be timed. IPython calls this."""
        filename = "<timed exec>"
        with suppress(SyntaxError, ValueError, RecursionError):
            tree.body = self._hooks.hooked(self._hooks.prepare(tree.body, joins_calls=True), filename)
        return tree
