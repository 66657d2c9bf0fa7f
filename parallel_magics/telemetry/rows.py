"""A snapshot's rows for a job, a process and a GPU."""

import time
from collections.abc import Container
from contextlib import suppress
from typing import Any

import psutil

from parallel_magics import system
from parallel_magics.telemetry.gauges import Gauge
from parallel_magics.telemetry.gpu_memory import Attribution
from parallel_magics.telemetry.lanes import UNCLAIMED, Stage
from parallel_magics.telemetry.nvml import Device
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.text import cut

Row = dict[str, Any]
_MOST_OTHERS = 8


def device_rows(gpus: Attribution) -> list[Row]:
    """Return the monitor's row for each GPU. The caller fills in `others` from `other_processes`."""
    return [
        {"uuid": uuid, "index": number, "name": name, "used_bytes": used, "total_bytes": total, "utilization": load}
        | {"others": []}
        for uuid, number, name, used, total, load, _ in gpus.devices
    ]


def other_processes(device: Device, ours: Container[int | None]) -> list[Row]:
    """Return rows for the processes on a GPU that are not this kernel's, the largest first."""
    found = [(memory, pid) for pid, memory in device.processes.items() if pid not in ours]
    largest = sorted(found, key=lambda each: -(each[0] or 0))[:_MOST_OTHERS]
    return [{"pid": pid, "name": _name_of(pid), "notebook": None, "memory_bytes": memory} for memory, pid in largest]


def _name_of(pid: int) -> str | None:
    """Return the name of a GPU process, or None if it is unknown.

    In a container the driver may report the host's pids, which belong to other processes here.
    """
    with suppress(psutil.Error):
        if not (system.machine.in_container() and system.machine.has_opened_cuda(pid) is False):
            return cut(psutil.Process(pid).name())
    return None


def remote_row(entry: Row) -> Row:
    """Return the row of a remote worker, from the figures that its own machine has measured."""
    row = worker_row(entry, None, None)
    if entry["ended"]:
        return row
    row |= {"state": "idle"} | entry["remote"]["row"] if entry["ready"] else {"state": "starting"}
    return row | {"state": "stalled"} if entry["stalled"] else row


def job_row(entry: Row) -> Row:
    """Return a job's row. Its rate is the recent one while it runs, and the average once it has ended."""
    job = dict(entry)
    started, ended, before, speed = job.pop("started"), job.pop("ended"), job.pop("before"), job.pop("speed")
    job["seconds"] = (ended or time.perf_counter()) - started
    average = (job["done"] - before) / job["seconds"] if job["done"] > before else None
    rate = job["items_per_s"] = average if ended else speed
    left = None if job["total"] is None or ended else max(0, job["total"] - job["done"] - job["failed"])
    job["seconds_left"] = left / rate + (job["pause_seconds"] or 0) if rate and left is not None else None
    return job


def worker_row(entry: Row, page: Page | None, gauge: Gauge | None) -> Row:
    """Return the row of a worker or of the kernel, combining its board entry, page and gauge."""
    row = {key: entry.get(key) for key in ("id", "pid", "role", "index", "pool", "done", "ended", "loader", "host")}
    row |= dict.fromkeys(("item", "item_index", "item_seconds", "job", "cpu_percent", "memory_bytes"))
    row |= {"gpus": [], "loaders": [], "waits": entry.get("waits", False)}
    is_kernel = entry["role"] == "kernel"
    if page and not is_kernel:
        row |= {"pid": row["pid"] or page.pid, "done": page.done}
    if gauge is None:
        return row | {"state": "dead" if row["pid"] or row["ended"] else "starting"}
    row |= {"cpu_percent": gauge.cpu_percent, "memory_bytes": gauge.memory}
    if not page and entry.get("busy"):
        return row | {"state": "busy"}
    if not (page and (lane := page.active)):
        return row | {"state": "idle" if is_kernel or entry["ready"] else "starting"}
    row |= {"state": "busy", "item_seconds": max(0, time.perf_counter() - page.since)}
    if lane.stage is Stage.PAUSED:
        row["state"] = "paused"
    if not is_kernel and (index := lane.running) != UNCLAIMED:
        loading = lane.stage in (Stage.SHARED, Stage.ITEMS)
        described = page.described == index or (page.described >= 0 and time.perf_counter() - page.since < 0.3)
        index = page.described if described else index
        row |= {"job": lane.job, "item_index": index, "item": page.text if described and not loading else None}
        if entry["role"] == "loader":
            row |= {"job": None, "item": page.text if described else None}
    return row
