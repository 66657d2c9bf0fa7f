"""`%parallel report`: this session's slow cells, the time that workers saved, and why work stayed in the kernel."""

from typing import Any

from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.jobs.reporting.rows import CellRow
from parallel_magics.notebook import markup
from parallel_magics.telemetry.text import cut, duration

LEAST_SECONDS = 0.5  # a quicker cell is left out of the report
_MOST_CELLS = 30
_NOT_TRIED = "It ran without %%parallel.", "Run `%parallel on`, or begin the cell with `%%parallel`."
_NO_LOOP = "Most of its time went to code that has no loop for workers, or to work that was thrown away."
_NO_CURE = "Make that line faster, or run the cell with `%%parallel --background`."

_cells: dict[str, dict[str, Any]] = {}  # by source text, so that only a cell's latest run counts


def add(name: str, text: str, seconds: float, row: CellRow) -> None:
    """Record a slow cell that has ended, for `%parallel report` and the sidebar."""
    plain = max(seconds - row.waited_seconds, 0) + row.shared_seconds  # what it would have taken without workers
    share, cause, cure = row.shared_seconds / (plain or 1), "", ""
    if share < 0.5 and row.causes:
        worst = max(row.causes)
        cause = worst.why if worst.why.startswith(f"{worst.where} ") else f"{worst.where}: {worst.why}"
        cause, cure = f"{cause[0].upper()}{cause[1:]}.", worst.advice or _NO_CURE
    elif share < 0.5:
        cause, cure = (_NO_LOOP, _NO_CURE.replace("that line", "it")) if share or row.is_parallel else _NOT_TRIED
    if cure == _NOT_TRIED[1] and "%parallel on" in text:
        cause, cure = "`%parallel on` holds from the next cell on.", "Put it in a cell of its own."
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith(("%%", "#"))]
    if all(line.startswith(("%parallel wait", "!", "%pip", "%conda")) for line in lines):
        return
    start = cut(lines[0], 40)
    figures = {"seconds": seconds, "share": share, "saved_seconds": plain - seconds}
    _cells["\n".join(lines)] = {"name": name, "start": start, **figures, "cause": cause, "cure": cure}
    for key in sorted(_cells, key=lambda key: -_cells[key]["seconds"])[_MOST_CELLS:]:
        del _cells[key]
    publisher.ring()


def entries() -> list[dict[str, Any]]:
    """Return the recorded cells, the slowest first. Safe to call from any thread."""
    return sorted(_cells.copy().values(), key=lambda each: -each["seconds"])


def clear() -> None:
    """Forget the recorded cells, when the extension is unloaded."""
    _cells.clear()


def _saved(seconds: float) -> str:
    """Format the time saved, which may be negative, or return a dash if it is negligible."""
    return "-" if abs(seconds) < 0.05 else f"{'-' * (seconds < 0)}{duration(abs(seconds))}"


def as_html() -> str:
    """Return the output of `%parallel report`: a table of the slow cells, and why each stayed in the kernel."""
    if not (cells := entries()):
        return f"<div>No cell has taken {LEAST_SECONDS:g} s yet.</div>"
    rows = [
        [
            markup.text(each["name"].replace(" ", "\N{NO-BREAK SPACE}")),
            f"<code>{markup.text(each['start'])}</code>",
            duration(each["seconds"]),
            f"{each['share']:.0%}",
            _saved(each["saved_seconds"]),
        ]
        for each in cells
    ]
    notes = [
        f"<div><b>{markup.text(each['name'].capitalize())}.</b> "
        f"{markup.prose(each['cause'] + ' ' + each['cure'])}</div>"
        for each in cells
        if each["cause"]
    ]
    total = sum(each["saved_seconds"] for each in cells)
    closing = f"<div>Workers have saved about {duration(total)} in all.</div>" if total >= 0.05 else ""
    return markup.table(["Cell", "Begins with", "Time", "In workers", "Saved"], rows, 2) + "".join(notes) + closing
