"""Renders a snapshot as HTML, with no script or style sheet, so that every front end can show it."""

from collections.abc import Iterable
from html import escape
from typing import Any

from parallel_magics.notebook.loaders import figures, step
from parallel_magics.telemetry.text import duration, rate, size

Row = dict[str, Any]

_COLOURS = {
    **dict.fromkeys(("busy", "running", "model-bound"), "#2e9e44"),
    **dict.fromkeys(("stalled", "paused", "loader-bound"), "#e08a00"),
    **dict.fromkeys(("dead", "failed"), "#d32f2f"),
}
_QUIET = 'style="opacity:.7"'


def text(value: object) -> str:
    """Escape a value, in a span that stops MathJax from reading dollar signs as mathematics."""
    return f'<span class="tex2jax_ignore mathjax_ignore">{escape(str(value))}</span>'


def prose(words: str) -> str:
    """Render one of our own messages, with the parts between backticks as code."""
    return "".join(f"<code>{text(part)}</code>" if n % 2 else text(part) for n, part in enumerate(words.split("`")))


def _known(value: Any, form: Any = "{:,}".format) -> str:
    """Format a value, or return a dash for None."""
    return "-" if value is None else str(form(value))


def _state(state: str) -> str:
    return f'<span style="color:{_COLOURS.get(state, "gray")}">●</span> {escape(state)}'


def table(heads: list[str], rows: Iterable[list[str]], words: int) -> str:
    """Render a table whose first `words` columns are left-aligned text, and the rest right-aligned figures."""

    def line(cells: list[str], tag: str) -> str:
        styles = [f"padding:1px 14px 1px 0;text-align:{'left' if n < words else 'right'}" for n in range(len(cells))]
        inner = "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell, style in zip(cells, styles, strict=True))
        return f'<tr style="background:none">{inner}</tr>'

    body = "".join(line(row, "td") for row in rows)
    return f'<table style="margin:6px 0;font-size:inherit;border-collapse:collapse">{line(heads, "th")}{body}</table>'


def _job(job: Row) -> list[str]:
    """Return the cells of a job's row in the table."""
    count = f"{job['done']:,}" + (f" of {job['total']:,}" if job["total"] is not None else "")
    running = job["total"] and job["state"] == "running"
    bar = f'<progress value="{job["done"] + job["failed"]}" max="{job["total"]}"></progress> ' if running else ""
    waits = [f"{job['kept']:,} kept"] if job["kept"] else []
    waits += [] if job["in_flight"] is None else [f"{job['in_flight']:,} in flight"]
    waits += [f"{job['retries']:,} retried"] if job["retries"] else []
    waits += [f"paused for {duration(job['pause_seconds'])}"] if job["pause_seconds"] else []
    return [
        text(job["label"]),
        _state(job["state"]),
        bar + ", ".join([count, *waits]),
        f"{job['failed']:,}",
        _known(job["items_per_s"], lambda each: f"{rate(each)}/s"),
        _known(job["seconds_left"], duration),
    ]


def _who(row: Row, first_pool: int | None, loaders: list[Row]) -> str:
    """Return a process's label for the table of workers."""
    if row["role"] in ("kernel", "background"):
        return str(row["role"])
    if row["role"] == "rank":
        return f"rank {row['index']}"
    if row["role"] == "loader":
        return (
            f"{row['index']} of {next((each['name'] for each in loaders if each['id'] == row['loader']), 'a loader')}"
        )
    return (
        f"{row['index']}{f' on {host}' if (host := row['host']) else ' of another pool' * (row['pool'] != first_pool)}"
    )


def _loader(loader: Row, history: list[Row]) -> str:
    """Render a loader's section: its verdict, figures, advice and sparkline."""
    fill = (
        f'<meter value="{loader["ready"]}" max="{loader["capacity"]}"></meter> ' if loader["ready"] is not None else ""
    )
    state = loader["verdict"] or ("failed" if loader["error"] else "starting")
    rates = [point["samples_per_s"].get(loader["id"]) or 0 for point in history]
    return (
        f'<div style="margin:6px 0"><b>{text(loader["name"])}</b> {_state(state)}'
        f"<div>{fill}{text(', '.join(figures(loader)))}</div>"
        + "".join(
            f"<div {_QUIET}>{prose(line)}</div>" for line in loader["stack"] or [*step(loader), loader["advice"] or ""]
        )
        + _spark("Samples a second", rates, rate)
        + "</div>"
    )


def _worker(row: Row, gpus: list[Row], who: str) -> list[str]:
    """Return the cells of a process's row in the table."""
    numbers = {gpu["uuid"]: f" on GPU {gpu['index']}" for gpu in gpus}
    held = [
        f"{_known(each['memory_bytes'], size)}{numbers.get(each['uuid'], '')} ({each['source']})"
        for each in row["gpus"]
    ]
    item = row["ended"] or ("" if row["item_index"] is None else f"#{row['item_index']}: {row['item'] or ''}")
    if row["role"] == "loader" and row["item_index"] is not None:
        item = row["item"] or "a batch"
    item += "waits for other ranks" * row["waits"]
    for each in (each for each in row["loaders"] if each["verdict"]):
        item += f", {each['name']}: {rate(each['samples_per_s'] or 0)} samples/s, {each['verdict']}"
    return [
        text(who),
        _state(row["state"]),
        text(item.removeprefix(", ")),
        _known(row["item_seconds"], duration),
        _known(row["done"]),
        _known(row["cpu_percent"], "{:.0f}%".format),
        _known(row["memory_bytes"], size),
        ", ".join(held) or "-",
    ]


def _spark(title: str, values: list[float], form: Any) -> str:
    """Render a sparkline from text characters, since a front end may strip images from an untrusted notebook."""
    if len(values) < 2 or not max(values):
        return ""
    bars = "".join("▁▂▃▄▅▆▇█"[round(7 * value / max(values))] for value in values[-40:])
    return f'<div><span style="color:#1976d2">{bars}</span> {title}, up to {form(max(values))}</div>'


def render(snapshot: dict[str, Any], remark: str = "") -> str:
    """Return the HTML of `%monitor`: findings, jobs, loaders, workers and GPUs. `remark` goes above the jobs."""
    gpus, history = snapshot["gpus"], snapshot["history"]
    note = '<div style="border-left:3px solid #e08a00;padding:2px 8px;margin:4px 0">{}</div>'
    parts = [note.format(prose(finding["text"])) for finding in snapshot["findings"]]
    parts += [f"<div {_QUIET}>{escape(remark)}</div>"] if remark else []
    if snapshot["jobs"]:
        parts.append(table(["Job", "State", "Done", "Failed", "Rate", "Left"], map(_job, snapshot["jobs"]), 3))
    elif not snapshot["loaders"]:
        parts.append(f"<div {_QUIET}>No job yet. Put %%parallel above a loop, or call pm.map.</div>")
    for job in snapshot["jobs"][:1]:
        parts += [
            f"<div {_QUIET}>{text('item {index} ({item}): {error}'.format(**each))}</div>" for each in job["failures"]
        ]
        parts += [f"<div {_QUIET}>{prose(line)}</div>" for call in job["stalled_calls"][:1] for line in call["stack"]]
    parts += [_loader(loader, history) for loader in snapshot["loaders"]]
    first_pool = next((row["pool"] for row in snapshot["workers"] if row["pool"] is not None), None)
    rows = [
        _worker(row, gpus, _who(row, first_pool, snapshot["loaders"]))
        for row in sorted(snapshot["workers"], key=lambda row: row["host"] or "")
    ]
    columns = 8 if gpus or any(row["gpus"] for row in snapshot["workers"]) else 7
    heads = ["Worker", "State", "Item", "For", "Done", "CPU", "Memory", "GPU memory"]
    processes = table(heads[:columns], (row[:columns] for row in rows), 3)
    parts.append(f'<div style="max-height:24em;overflow:auto">{processes}</div>')
    for key, title, form in (("items_per_s", "Throughput", "{:,.1f}/s".format), ("memory_bytes", "Memory", size)):
        parts.append(_spark(title, [point[key] or 0 for point in history], form))
    for gpu in gpus:
        used = f"{_known(gpu['used_bytes'], size)} of {_known(gpu['total_bytes'], size)}"
        name = f"{gpu['name']} on {gpu['host']}" if gpu["host"] else gpu["name"]
        busy = "" if gpu["utilization"] is None else f", {gpu['utilization']}% busy"
        parts.append(f"<div>GPU {gpu['index']}, {text(name)}: {used}{busy}</div>")
        for each in gpu["others"]:
            who = each["name"] or "another process"
            parts.append(f"<div {_QUIET}>{text(who)} (pid {each['pid']}): {_known(each['memory_bytes'], size)}</div>")
    if memory := snapshot["memory"]:
        parts.append(f"<div>Memory: {size(memory['used_bytes'])} of {size(memory['limit_bytes'])} in use.</div>")
    if columns == 7:
        parts.append(f"<div {_QUIET}>No GPU found.</div>")
    return f'<div class="parallel-magics-monitor" style="line-height:1.5;font-size:13px">{"".join(parts)}</div>'
