"""Wraps each cell that IPython runs, to support its row in the monitor, background cells and `%parallel on`."""

import ast
import functools
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from parallel_magics.errors import hide_our_frames
from parallel_magics.jobs.failures import cell_name
from parallel_magics.jobs.reporting import displays, rows
from parallel_magics.notebook import report, switch, waiting
from parallel_magics.patches import Patches


def install(shell: Any, patches: Patches) -> None:
    """Wrap `run_ast_nodes`. IPython still runs the statements, so its hooks, `await` and last value work as usual."""
    patches.wrap(shell, "run_ast_nodes", lambda usual: functools.partial(_run_cell, shell, usual))
    patches.wrap(shell, "showtraceback", lambda usual: functools.partial(_show_traceback, usual))


async def _run_cell(
    shell: Any, usual: Callable[..., Awaitable[Any]], body: list[ast.stmt], filename: str, *rest: Any, **given: Any
) -> Any:
    """Run a cell by IPython's `usual` method, with its monitor row, background checks and loop hooks."""
    with ExitStack() as undo:
        info = getattr(given.get("result"), "info", None)
        if not rows.of_cell():  # otherwise a magic is running this cell inside another
            _open_row(filename, info, undo)
        if waiting.order() or "--background" in getattr(info, "raw_cell", ""):
            body = waiting.guard(shell, body, undo)
        if switch.options:
            body = switch.hook(shell, body, filename, given.get("interactivity"), sys._getframe(), undo)
        return await usual(body, filename, *rest, **given)


def _open_row(filename: str, info: Any, undo: ExitStack) -> None:
    """Open the cell's row in the monitor. When the cell ends, close it, and add a slow cell to the report."""
    row, started = rows.CellRow(getattr(info, "cell_id", None)), time.perf_counter()
    displays.forget_cell(row.cell_id)
    undo.callback(rows.cell.reset, rows.cell.set(row))

    def close() -> None:
        row.close()
        if (seconds := time.perf_counter() - started) >= report.LEAST_SECONDS:
            report.add(cell_name(filename) or "a cell", getattr(info, "raw_cell", ""), seconds, row)

    undo.callback(close)


def _show_traceback(usual: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
    """Show the current error by IPython's `usual` method, without the frames that `%parallel on` has added."""
    if (error := sys.exception()) and (row := rows.of_cell()) and row.is_parallel:
        hide_our_frames(error)
    usual(*arguments, **keywords)
