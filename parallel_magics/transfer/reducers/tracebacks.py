"""Converts tracebacks to plain data and back.

IPython finds a frame's source from the first line of its function, and Python underlines by columns, so a
rebuilt frame has both. (tblib keeps neither, and IPython then points at the wrong line.)
"""

import ast
import itertools
import sys
from types import TracebackType
from typing import NamedTuple

_ENDS = 40  # of a very deep traceback only the two ends are kept


class TracebackEntry(NamedTuple):
    """One entry of a traceback, with all that is needed to show its line."""

    file: str
    module: str
    function: str
    first_line: int
    line: int
    span: tuple[int | None, ...]  # the last line, the start column and the end column


def describe(entry: TracebackType | None) -> tuple[TracebackEntry, ...]:
    """Return a traceback as picklable entries, outermost first, for `rebuild`."""
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return tuple(map(_describe, entries if len(entries) <= 2 * _ENDS else entries[:_ENDS] + entries[-_ENDS:]))


def _describe(entry: TracebackType) -> TracebackEntry:
    code, module = entry.tb_frame.f_code, str(entry.tb_frame.f_globals.get("__name__"))
    span = next(itertools.islice(code.co_positions(), max(0, entry.tb_lasti // 2), None), (None,) * 4)[1:]
    line = entry.tb_lineno or code.co_firstlineno
    return TracebackEntry(
        file=code.co_filename,
        module=module,
        function=code.co_name,
        first_line=min(code.co_firstlineno, line),
        line=line,
        span=span,
    )


def rebuild(frames: tuple[TracebackEntry, ...]) -> TracebackType | None:
    """Build a real traceback from its entries, by running a stub compiled at each entry's file and position."""
    entry = None
    for frame in reversed(frames):
        tree, above = ast.parse("here()", mode="eval"), frame.first_line - 1
        last, left, right = (number or 0 for number in frame.span)
        place = ast.Pass(lineno=frame.line - above, end_lineno=max(last, frame.line) - above)
        place.col_offset, place.end_col_offset = left, right if last > frame.line else max(left, right)
        for node in ast.walk(tree):
            ast.copy_location(node, place)
        code = compile(tree, frame.file, "eval").replace(co_name=frame.function, co_firstlineno=frame.first_line)
        made = eval(code, {"__name__": frame.module, "__file__": frame.file, "here": sys._getframe})
        entry = TracebackType(entry, made, made.f_lasti, frame.line)
    return entry
