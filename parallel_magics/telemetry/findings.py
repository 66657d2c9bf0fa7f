"""The monitor's findings: each says in plain words what is wrong, and what to do next."""

import time

import psutil

from parallel_magics.telemetry.board import KERNEL
from parallel_magics.telemetry.rows import Row
from parallel_magics.telemetry.stalls import USUAL_TIMES
from parallel_magics.telemetry.text import duration, size, without_backticks
from parallel_magics.telemetry.trends import Point, Trend

STRAGGLER_SECONDS = 5.0
UNUSED_SECONDS = 10.0  # a CUDA context is created some time before the first tensor
_LARGEST_CONTEXT = 1.2e9  # bytes; a process that holds more on a GPU has data there, and not just a context
_LEAST_ITEMS = 5  # one item may well build something large
_EXHAUSTION_SECONDS = 300  # warn of growing results only if memory would run out this soon


def _finding(kind: str, row: Row, text: str, about: object = "") -> Row:
    """Build a finding about a process. `about` tells apart several findings of one kind for the same process."""
    return {"kind": kind, "text": text, "worker": row["id"], "key": f"{kind} {row['id']} {about}"}


def _name(row: Row) -> str:
    if row["role"] == "kernel":
        return "The kernel"
    if row["role"] in ("rank", "background"):
        return f"Rank {row['index']}" if row["role"] == "rank" else "A background cell"
    return f"{'Loader worker' if row['role'] == 'loader' else 'Worker'} {row['index']}" + (
        f" on {row['host']}" if row["host"] else ""
    )


def _item(row: Row) -> str:
    return f"item {row['item_index']}" + (f" ({without_backticks(row['item'])})" if row["item"] else "")


def stalled(row: Row, seconds: float, place: str | None, usual: float) -> Row:
    """Return the finding for a stalled pool worker. `usual` is an item's usual time, or 0 if that is not known."""
    where = f", {place}" if place else ""
    doubt = "" if usual else "If its items are meant to wait so long, nothing is wrong. "
    return _finding(
        "stalled",
        row,
        f"{_name(row)} has stalled on {_item(row)}{where}: no progress and no CPU use for {duration(seconds)}. "
        f"{doubt}Look at its stack, and then restart it or cancel the job. "
        "To end such items, add --timeout 60, or pass timeout=60.",
    )


def stalled_calls(job: Row) -> list[Row]:
    """Return a finding for the first stalled call, if any, of a job that runs in threads."""
    doubt = "" if job["item_seconds"] else "If its calls are meant to wait so long, nothing is wrong. "
    return [
        _finding(
            "stalled",
            {"id": KERNEL},
            f"The call for item {call['index']} ({without_backticks(call['item'])}) has not returned in "
            f"{duration(call['seconds'])}{', ' + call['place'] if call['place'] else ''}. "
            f"{doubt}To abandon such calls, add --timeout 60, or pass timeout=60.",
            f"{job['id']} {call['index']}",
        )
        for call in job["stalled_calls"][:1]
    ]


def loader_stalled(loader: Row, row: Row, seconds: float, place: str | None) -> Row:
    """Return the finding for a loader that waits for a stalled worker."""
    where = "".join(f", {part}" for part in (row["item"] and f"on {without_backticks(row['item'])}", place) if part)
    cure = (
        "Interrupt the cell, and look at that sample with num_workers=0."
        if loader["ours"]
        else f"A fork inherits the kernel's locks without its threads. Use `{loader['call']}`, which does not fork it."
    )
    return _finding(
        "stalled",
        row,
        f"`{loader['name']}` has stalled. It waits for worker {row['index']}, which has made no progress and used "
        f"no CPU for {duration(seconds)}{where}. {cure}",
    )


def dataset_stalled(loader: Row, seconds: float, place: str | None) -> Row:
    """Return the finding for a stalled loader that has no workers."""
    return _finding(
        "stalled",
        {"id": KERNEL},
        f"`{loader['name']}` has stalled{f', {place}' if place else ''}: its dataset has made no progress and used no "
        f"CPU for {duration(seconds)}. Interrupt the cell, and look at that sample with %debug.",
        loader["id"],
    )


def stragglers(jobs: list[Row], workers: list[Row]) -> list[Row]:
    """Return a finding for each job in which one worker is on an unusually slow item while the rest are idle."""
    found = []
    for job in jobs:
        pool = [row for row in workers if row["pool"] == job["pool"] and row["state"] != "dead"]
        busy = [row for row in pool if row["state"] != "idle"]
        if (
            job["state"] != "running"
            or len(busy) != 1
            or len(pool) < 2
            or not job["done"]
            or busy[0]["state"] == "paused"
        ):
            continue
        row, seconds = busy[0], busy[0]["item_seconds"] or 0
        if row["job"] == job["id"] and seconds >= max(STRAGGLER_SECONDS, USUAL_TIMES * job["item_seconds"]):
            others = "the other worker is" if len(pool) == 2 else f"the other {len(pool) - 1} workers are"
            text = (
                f"{_name(row)} has spent {duration(seconds)} on {_item(row)}, far longer than usual, and {others} "
                "idle. Put the largest items first, or split them. "
                "To end one that hangs, add --timeout 60, or pass timeout=60."
            )
            found.append(_finding("straggler", row, text))
    return found


class MemoryWatch:
    """Tracks memory across snapshots, to find steady growth and unused CUDA contexts."""

    def __init__(self) -> None:
        self._trends: dict[tuple[str, str | None], Trend] = {}
        self._unused_since: dict[tuple[str, str], float] = {}

    def look(self, rows: list[tuple[Row, int]], gpus: list[Row], collecting: bool, loaders: list[Row]) -> list[Row]:
        """Record the current readings, and return the findings about memory.

        Each row is paired with its process's private memory. `collecting` means that a job is bringing results to the
        kernel.
        """
        now, found, names = time.perf_counter(), [], {gpu["uuid"]: f"GPU {gpu['index']}" for gpu in gpus}
        trends, self._trends = self._trends, {}
        unused, self._unused_since = self._unused_since, {}
        batches = sum(loader["total_batches"] for loader in loaders)  # for the kernel, batches count as items
        for row, private in rows:
            held = {each["uuid"] or "": each["memory_bytes"] for each in row["gpus"] if each["memory_bytes"]}
            for uuid, memory in {None: private, **held}.items():
                trend = self._trends[row["id"], uuid] = trends.get((row["id"], uuid)) or Trend()
                trend.add(Point(time=now, memory=memory, done=batches if row["role"] == "kernel" else row["done"] or 0))
                found += _climbing(row, trend, None if uuid is None else names.get(uuid, "the GPU"), collecting)
            for each in row["gpus"]:
                if each["unused"] and (each["memory_bytes"] or 0) < _LARGEST_CONTEXT:
                    since = self._unused_since[row["id"], each["uuid"]] = unused.get((row["id"], each["uuid"]), now)
                    if now - since >= UNUSED_SECONDS or any(not other["unused"] for other in row["gpus"]):
                        found.append(_unused(row, each, names[each["uuid"]]))
        return found


def _climbing(row: Row, trend: Trend, gpu: str | None, collecting: bool) -> list[Row]:
    """Return a finding if a process's main or GPU memory is growing steadily."""
    if not (climb := trend.climb()) or (row["role"] in ("pool", "loader") and climb.items < _LEAST_ITEMS):
        return []
    cure = "Look for a list or cache that grows with each item."
    if gpu:
        cure = "Look for tensors that are kept from step to step: store loss.item(), not loss."
    # Results are meant to accumulate, so warn only if memory will soon run out.
    elif row["role"] == "kernel" and collecting:
        if psutil.virtual_memory().available > _EXHAUSTION_SECONDS * climb.growth / climb.seconds:
            return []
        cure = "At this rate it runs out within minutes. Keep less of each result, or write the results to files."
    elif row["role"] == "kernel":
        cure = "If that is not meant, look for a list or cache that keeps growing."
    cure += " `%memory` names what holds it." * (row["role"] == "kernel" and not collecting)
    what = f"memory on {gpu}" if gpu else "memory"
    each = climb.growth / climb.items / 1e6 if row["role"] == "kernel" and climb.items >= _LEAST_ITEMS else None
    amount = f"{size(climb.growth)} in {duration(climb.seconds)}" + (f", {each:.3g} MB with each step" if each else "")
    text = f"{_name(row)}'s {what} climbs steadily: {amount}. {cure}"
    return [_finding("gpu-memory-growth" if gpu else "memory-growth", row, text, gpu)]


def _unused(row: Row, entry: Row, gpu: str) -> Row:
    """Return the finding for a process that holds a CUDA context on a GPU where it has no tensors."""
    amount = f" of {size(entry['memory_bytes'])}" if entry["memory_bytes"] else ""
    cure = {
        "kernel": "Set CUDA_VISIBLE_DEVICES in the first cell, before CUDA starts, and restart the kernel.",
        "loader": "Keep CUDA calls out of the dataset and collate_fn.",
    }.get(row["role"], "Add --gpus all, or pass gpus='all', and restart it.")
    text = f"{_name(row)} holds a context{amount} on {gpu}, where it has no tensors. {cure}"
    return _finding("unused-context", row, text, gpu)
