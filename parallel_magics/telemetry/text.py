"""Formats items, durations, sizes and lines of code as short texts, for the monitor and for messages."""

import os
import re
from typing import Any

ITEM_LENGTH = 120  # characters, of an item or a label
TOP_LEVEL = re.compile(r"<module>|<cell line: \d+>")  # the name of a cell's own code; the second in IPython 7
LINE_LENGTH = 300  # of a line of a stack


def cut(text: str, length: int = ITEM_LENGTH) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _path(path: str) -> str:
    """Shorten a path or a URL. Its end says the most, and a URL keeps its host too."""
    text, start = repr(path), 30 if "://" in path[:12] else 1
    return text if len(text) <= ITEM_LENGTH else f"{text[:start]}…{text[start + 1 - ITEM_LENGTH :]}"


def glance(item: Any, depth: int = 2) -> str:
    """Return a short, quick `repr` that runs no user code, since another thread may be changing the item."""
    kind = type(item)
    if kind is str and os.sep in item[:ITEM_LENGTH] and len(item) < 5000 and " " not in item[:ITEM_LENGTH]:
        return _path(item)
    if kind is str or kind is bytes:
        return cut(repr(item[:ITEM_LENGTH]))
    if kind in (float, bool, type(None)) or (kind is int and item.bit_length() < 300):
        return repr(item)
    if isinstance(item, tuple | list) and kind.__module__ in ("builtins", "parallel_magics.worker.mapping") and depth:
        if kind.__module__ != "builtins":  # a function and its arguments, as submitted to a pool
            return cut(f"{getattr(item[0], '__name__', type(item[0]).__name__)}({glance(item[1], depth)[1:]}")
        parts = ", ".join([*(glance(part, depth - 1) for part in item[:4]), *"…"[: len(item) > 4]])
        return cut(f"({parts})" if kind is tuple else f"[{parts}]")
    library = str(kind.__module__).partition(".")[0]
    if library == "pathlib":
        return _path(os.fspath(item))
    if library in ("numpy", "torch", "pandas") and isinstance(shape := getattr(item, "shape", None), tuple):
        return cut(str(item) if library == "numpy" and not shape else f"{kind.__name__} {tuple(shape)}")
    return cut(kind.__name__)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = round(seconds) // 60
    return f"{minutes} min {round(seconds) % 60} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def is_overdue(estimate: float, waited: float) -> bool:
    """Return whether one item has taken so long that the estimate of the time left is meaningless."""
    return waited > max(1.0, 2 * estimate)


def size(count: float) -> str:
    """Format a number of bytes in MB or GB."""
    return f"{count / 1e6:,.0f} MB" if count < 999.5e6 else f"{count / 1e9:,.1f} GB"


def without_backticks(text: str) -> str:
    """Replace backticks in the user's text with a lookalike, since backticks mark code in our messages."""
    return text.replace("`", "\N{MODIFIER LETTER GRAVE ACCENT}")


def place(where: str, line: int, source: str) -> str:
    """Describe a line of code, for example "at `decode(raw)` in cell [4], line 3"."""
    source = without_backticks(cut(source.strip()))
    return f"at `{source}` in {where}, line {line}" if source else f"in {where}, line {line}"


def rate(count: float) -> str:
    """Format a number to three significant digits, or as a whole number from 100 on."""
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
