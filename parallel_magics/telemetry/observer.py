"""Makes a snapshot from the kernel's state, the processes' pages, and what the system and NVML say."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from parallel_magics.telemetry import findings, text
from parallel_magics.telemetry.board import KERNEL
from parallel_magics.telemetry.findings import MemoryWatch, Row
from parallel_magics.telemetry.gauges import Gauge
from parallel_magics.telemetry.gpu_memory import Attribution
from parallel_magics.telemetry.lanes import UNCLAIMED, Stage
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.stacks import Frame

HISTORY_SECONDS = 300
STEP = 2.0  # between two points of the history
_SHARES_SHARE = 0.003  # of the time between two snapshots may go to counting shared pages

Cells = Callable[[], Mapping[str, tuple[str, str]]]


def empty_snapshot() -> dict[str, Any]:
    return {"jobs": [], "workers": [], "gpus": [], "loaders": [], "findings": [], "history": []}


class Observer:
    """It remembers what it saw, for rates and trends. The kernel has one, and the server one for each kernel."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._gauges: dict[str, Gauge] = {}
        self._memory = MemoryWatch()
        self._stall_places: dict[str, str | None] = {}
        self._history: deque[Row] = deque(maxlen=int(HISTORY_SECONDS / STEP))
        self._counts: tuple[float, dict[str, int]] = 0.0, {}
        self._credit, self._looked = 0.0, 0.0

    def snapshot(self, state: dict[str, Any], pages: Mapping[str, Page], thorough: bool = False) -> dict[str, Any]:
        """Unless it is `thorough`, the count of shared pages may be some seconds old."""
        entries = [{"id": KERNEL, "pid": state["pid"], "role": "kernel"}, *state["workers"]]
        gauges = self._read_gauges(entries, pages, thorough)
        gpus, jobs = Attribution(), [_job(job) for job in state["jobs"]]
        devices = [
            {"uuid": uuid, "index": number, "name": name, "used_bytes": used, "total_bytes": total, "utilization": load}
            for uuid, number, name, used, total, load, _ in gpus.devices
        ]
        rows, found = [], []
        for entry in entries:
            gauge, page = gauges.get(entry["id"]), pages.get(entry["id"])
            rows.append(row := _row(entry, page, gauge))
            if gauge and page:
                row["gpus"] = gpus.of(gauge.process.pid, page.figures())
                found += self._check_stall(row, entry, page, gauge, jobs)
        running = any(job["state"] == "running" for job in jobs)
        found += self._memory.look(
            [(row, gauges[row["id"]].private) for row in rows if row["id"] in gauges], devices, running
        )
        found += findings.stragglers(jobs, rows)
        held_up = {each["worker"] for each in found if each["kind"] in ("stalled", "straggler")}
        for job in jobs:
            if any(row["job"] == job["id"] and row["id"] in held_up for row in rows):
                job["seconds_left"] = None
        self._extend_history(rows)
        # The kernel's own observer has watched for longer.
        found += [each for each in state.get("findings", ()) if each["key"] not in {own["key"] for own in found}]
        history = state.get("history", [])
        history = history + [
            point for point in self._history if not history or point["time"] > history[-1]["time"] + STEP
        ]
        history = [point for point in history if point["time"] > time.time() - HISTORY_SECONDS]
        return {"jobs": jobs, "workers": rows, "gpus": devices, "loaders": [], "findings": found, "history": history}

    def _read_gauges(self, entries: list[Row], pages: Mapping[str, Page], thorough: bool) -> dict[str, Gauge]:
        """Those of the processes that live."""
        before, self._gauges = self._gauges, {}
        for entry in entries:
            page = pages.get(entry["id"])
            if not entry.get("ended") and (pid := entry["pid"] or (page and page.pid)):
                with suppress(psutil.Error):
                    (gauge := before.get(entry["id"]) or Gauge(pid)).read()
                    self._gauges[entry["id"]] = gauge
        now = time.monotonic()
        self._credit, self._looked = min(0.05, self._credit + _SHARES_SHARE * (now - self._looked)), now
        for gauge in sorted(self._gauges.values(), key=lambda gauge: -gauge.shares_age):
            if thorough or (gauge.shares_age >= 1 and self._credit > 0):
                started = time.thread_time()
                with suppress(psutil.Error):
                    gauge.read_shares()
                self._credit -= 0 if thorough else time.thread_time() - started
        self._stall_places = {key: place for key, place in self._stall_places.items() if key in self._gauges}
        return self._gauges

    def _check_stall(self, row: Row, entry: Row, page: Page, gauge: Gauge, jobs: list[Row]) -> list[Row]:
        seconds, usual = None, next((job["item_seconds"] for job in jobs if job["id"] == row["job"]), 0)
        if row["role"] != "kernel" and row["state"] == "busy":
            position = row["job"], row["item_index"], row["done"]
            told = entry["stalled"] and (entry["stalled"]["job"], entry["stalled"]["item"]) == position[:2]
            seconds = time.monotonic() - entry["stalled"]["since"] if told else None
            seconds = seconds or gauge.stillness.stalled_for(row["pid"], position, usual)
        if not seconds:
            self._stall_places.pop(row["id"], None)
            return []
        row["state"] = "stalled"
        if row["id"] not in self._stall_places:
            frames, cells = page.stacks.now(row["pid"], row["item_index"]), self._cells()
            own = [frame for frame in frames if frame.file in cells] or frames
            self._stall_places[row["id"]] = _place(own[0], cells) if own else None
        return [findings.stalled(row, seconds, self._stall_places[row["id"]], usual)]

    def describe(self, frames: list[Frame]) -> list[str]:
        cells = self._cells()
        names = [frame.function.replace("<module>", "the cell") for frame in frames]
        return [
            text.cut(f"{name}, {_place(frame, cells)}", text.LINE_LENGTH)
            for name, frame in zip(names, frames, strict=True)
        ]

    def _extend_history(self, rows: list[Row]) -> None:
        now, (then, before) = time.time(), self._counts
        if now - then < 0.9 * STEP:
            return
        counts = {row["id"]: row["done"] for row in rows if row["done"] is not None}
        done = sum(max(0, count - before.get(key, 0)) for key, count in counts.items())
        memory = [row["memory_bytes"] for row in rows if row["memory_bytes"] is not None]
        gpu = [each["memory_bytes"] for row in rows for each in row["gpus"] if each["memory_bytes"] is not None]
        self._counts = now, counts
        self._history.append(
            {
                "time": round(now, 2),
                "items_per_s": round(done / (now - then), 3) if now - then < 5 * STEP else None,
                "memory_bytes": sum(memory) if memory else None,
                "gpu_memory_bytes": sum(gpu) if gpu else None,
            }
        )


def _place(frame: Frame, cells: Mapping[str, tuple[str, str]]) -> str:
    name, source = cells.get(frame.file, ("/".join(frame.file.split("/")[-2:]), ""))
    return text.place(name, frame.line, "".join(source.split("\n")[frame.line - 1 : frame.line]))


def _job(entry: Row) -> Row:
    job = dict(entry)
    started, ended, before = job.pop("started"), job.pop("ended"), job.pop("before")
    job["seconds"] = (ended or time.monotonic()) - started
    rate = job["items_per_s"] = (job["done"] - before) / job["seconds"] if job["done"] > before else None
    left = None if job["total"] is None or ended else max(0, job["total"] - job["done"] - job["failed"])
    job["seconds_left"] = left / rate if rate and left is not None else None
    return job


def _row(entry: Row, page: Page | None, gauge: Gauge | None) -> Row:
    row = {key: entry.get(key) for key in ("id", "pid", "role", "index", "pool", "done", "ended")}
    row |= dict.fromkeys(("item", "item_index", "item_seconds", "job", "cpu_percent", "memory_bytes")) | {"gpus": []}
    is_kernel = entry["role"] == "kernel"
    if page and not is_kernel:
        row |= {"pid": row["pid"] or page.pid, "done": page.done}
    if gauge is None:
        return row | {"state": "dead" if row["pid"] or row["ended"] else "starting"}
    row |= {"cpu_percent": gauge.cpu_percent, "memory_bytes": gauge.memory}
    if not (page and (lane := page.active)):
        return row | {"state": "idle" if is_kernel or entry["ready"] else "starting"}
    row |= {"state": "busy", "item_seconds": max(0, time.monotonic() - page.since)}
    if not is_kernel and (index := lane.running) != UNCLAIMED:
        loading = lane.stage in (Stage.SHARED, Stage.ITEMS)
        described = page.described == index or (page.described >= 0 and time.monotonic() - page.since < 0.3)
        index = page.described if described else index
        row |= {"job": lane.job, "item_index": index, "item": page.text if described and not loading else None}
    return row
