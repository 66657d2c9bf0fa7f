"""The words for what went wrong in a job."""

import linecache

from parallel_magics.errors import LostChangeWarning, WorkerDied, describe_item
from parallel_magics.pool.engine import Death
from parallel_magics.pool.replay import shell
from parallel_magics.worker.messages import Change


def describe_place(file: str, line: int) -> str:
    """For example "at `decode(raw)` in cell [4], line 3"."""
    named = shell() and shell().compile.format_code_name(file)
    where = f"cell {named[1].removeprefix('In')}" if named else file
    source = linecache.getline(file, line).strip()
    return f"at `{source}` in {where}, line {line}" if source else f"in {where}, line {line}"


def worker_died(death: Death, item: object, done: int, total: int | None) -> WorkerDied:
    lines = [f"{describe_item(death.item, item)} killed worker {death.worker} with {death.cause}"]
    if death.frames:
        lines[0] += f", {describe_place(*death.frames[0][:2])}"
    lines[0] += "."
    lines += [f"  called {describe_place(file, line)}" for file, line, _ in death.frames[1:6]]
    if death.cause == "SIGKILL":
        lines.append("That is often the out-of-memory killer: try fewer workers.")
    finished = f"{done:,} of {total:,}" if total else f"{done:,}"
    lines.append(f"{finished} items finished. The next job gets a new worker in its place.")
    return WorkerDied("\n".join(lines))


def lost_change(change: Change, in_loop: bool) -> LostChangeWarning:
    if change.variable is None:
        what = "an object that several items hold" if change.item is None else f"item {change.item}"
        return LostChangeWarning(
            f"Workers changed {what}, of type {change.type_name}, and the notebook's copy did not change. "
            "Change a copy and return it, or use %%parallel, which writes changes back."
        )
    name = change.variable
    if not name.isidentifier():
        cure = "Return the values instead."
    elif in_loop:
        cure = f"Use --ordered {name} to make the change in the kernel, or --private {name} if it is scratch."
    else:
        cure = f"Return the values instead, or pass private={name!r} if it is scratch."
    return LostChangeWarning(
        f"Workers changed `{name}`, and the notebook's copy did not change. "
        f"Results that depend on the change may be wrong.\n{cure}"
    )
