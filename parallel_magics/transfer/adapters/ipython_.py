"""Access to IPython's cells, tracebacks and magics, whose details differ between its versions."""

import functools
import io
import linecache
import sys
import tokenize
from collections.abc import Callable, Iterator
from typing import Any

from parallel_magics.patches import Patches

DISPLAY_MODULES = ("IPython.core.display_functions", "IPython.core.display")  # the second in IPython 7
_UNSEEN = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT, tokenize.DEDENT)

_numbers: dict[str, int] = {}  # cell numbers by source, for versions of IPython that do not remember them
# How many entries of the input history are already in `_numbers`.
_counted = 0


def _lines(file: str) -> list[str] | None:
    """Return a cell's lines from `linecache`, or None if `file` is not a cell.

    A cell's entry has no modification time, except in IPython 7, which lists its cells separately.
    """
    entry: Any = linecache.cache.get(file, ())
    is_cell = len(entry) == 4 and (entry[1] is None or file in getattr(linecache, "_ipython_cache", ()))
    return entry[2] if is_cell else None


def cell_source(file: str) -> str | None:
    """Return the source of the cell with this file name, which is on no disk, or None if it is not a cell."""
    return None if (lines := _lines(file)) is None else "".join(lines)


def cells(known: dict[str, list[str]] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield the file name and the lines of each cell, to search the user's code or to show it in other processes.

    A cell is left out if `known` has the very same list of lines for it.
    """
    seen, entries = (known or {}).get, dict(linecache.cache).items()
    files = [file for file, entry in entries if len(entry) == 4 and entry[2] is not seen(file)]
    return ((file, lines) for file in files if (lines := _lines(file)) is not None)


def add_cell(shell: Any, source: str, shown: str) -> str:
    """Register `source` as the running cell, which the user sees as `shown`, and return its file name."""
    running = getattr(shell.displayhook, "exec_result", None)  # IPython 9 has counted it already
    number = int(getattr(running, "execution_count", None) or shell.execution_count)
    file: str = shell.compile.cache(source, number, raw_code=shown)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    if not hasattr(shell.compile, "format_code_name"):
        _numbers[source.rstrip()] = number
    return file


def cell_label(shell: Any, file: str) -> str | None:
    """Return the label of the cell with this file name, such as `[4]`, or None if it is unknown."""
    global _counted
    if hasattr(shell.compile, "format_code_name"):
        return named[1].removeprefix("In") if (named := shell.compile.format_code_name(file)) else None
    history = shell.history_manager.input_hist_parsed
    start, _counted = _counted if _counted <= len(history) else 0, len(history)
    _numbers.update((source.rstrip(), number) for number, source in enumerate(history[start:], start))
    number = _numbers.get((cell_source(file) or "").rstrip())
    return f"[{number}]" if number else None


def show_notes(shell: Any) -> None:
    """Make tracebacks show an error's notes, which name the failed item. IPython 7 and early 8 leave them out."""
    tracebacks = shell.InteractiveTB
    if sys.modules["IPython"].version_info < (9,) and "structured_traceback" not in vars(tracebacks):
        Patches().wrap(tracebacks, "structured_traceback", lambda usual: functools.partial(_with_notes, usual))


def _with_notes(usual: Callable[..., Any], kind: Any = None, error: Any = None, *rest: Any, **options: Any) -> Any:
    """Format a traceback with `usual`, and append any notes of the error or its cause that it left out."""
    lines = usual(kind, error, *rest, **options)
    notes = (getattr(each, "__notes__", None) for each in (getattr(error, "__cause__", None), error))
    return lines + [
        str(note) for some in notes if type(some) is list for note in some if str(note) not in "".join(lines)
    ]


def remove_magics(shell: Any, package: str) -> None:
    """Remove a package's magics, and the placeholders by which their first use would load it."""
    manager = shell.magics_manager
    for table in (*manager.magics.values(), manager.lazy_magics, manager.registry):
        for name, entry in list(table.items()):
            module = entry if isinstance(entry, str) else getattr(entry, "spec", getattr(entry, "__module__", None))
            if str(module).partition(".")[0] == package:
                del table[name]


def is_silenced(file: str) -> bool:
    """Return whether a cell ends in a semicolon, which hides its value. IPython 7 misses one in a magic's code."""
    lines = io.StringIO(cell_source(file))
    tokens = [each for each in tokenize.generate_tokens(lines.readline) if each.type not in _UNSEEN]
    return bool(tokens) and tokens[-1].string == ";"


def is_ipythons_open(function: object) -> bool:
    """Return whether this is `open`, or IPython's wrapper of it, which only protects the kernel's own streams."""
    return getattr(function, "__module__", None) in ("io", "_io") and getattr(function, "__name__", None) == "open"
