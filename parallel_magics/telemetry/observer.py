"""Makes a snapshot from the kernel's state, the processes' pages, and what the system and NVML say."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from parallel_magics import system
from parallel_magics.telemetry import findings, text
from parallel_magics.telemetry.board import KERNEL
from parallel_magics.telemetry.findings import MemoryWatch
from parallel_magics.telemetry.gauges import Gauge
from parallel_magics.telemetry.gpu_memory import Attribution
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.rows import Row, device_rows, job_row, other_processes, remote_row, worker_row
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.stalls import StallDetector
from parallel_magics.telemetry.text import TOP_LEVEL

HISTORY_SECONDS = 300
INTERVAL = 2.0  # between two points of the history
_SHARES_SHARE = 0.003  # the share of the time between snapshots that may go to `Gauge.read_shares`

Cells = Callable[[], Mapping[str, tuple[str, str]]]  # returns each cell's name and source, by its file name


def empty_snapshot() -> dict[str, Any]:
    """Return a snapshot with nothing in it, which the server gives the sidebar if a kernel has no board to read."""
    lists: dict[str, Any] = {key: [] for key in ("jobs", "workers", "gpus", "loaders", "findings", "history")}
    return lists | {"memory": None, "notebook": None}


class Observer:
    """Makes snapshots, and keeps a history for rates and trends. The kernel has one, and the server one per kernel."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._gauges: dict[str, Gauge] = {}
        self._memory = MemoryWatch()
        self._stall_stacks: dict[str, list[Frame]] = {}
        self._loader_stalls: dict[str, StallDetector] = {}  # for loaders that have no workers
        self._history: deque[Row] = deque(maxlen=int(HISTORY_SECONDS / INTERVAL))
        # When the history's last point was added, and how much each worker, job and loader had finished by then.
        self._counts: tuple[float, dict[str, int]] = 0.0, {}
        self._credit, self._looked = 0.0, 0.0  # the seconds that slow readings may still take, and when last topped up

    def snapshot(self, state: dict[str, Any], pages: Mapping[str, Page], thorough: bool = False) -> dict[str, Any]:
        """Return the monitor's data: jobs, workers, GPUs, loaders, findings and history.

        Unless `thorough` is set, the part of each process's memory that it shares with others may be some seconds old.
        """
        entries = [{"id": KERNEL, "pid": state["pid"], "role": "kernel"}, *state["workers"]]
        gauges = self._read_gauges(entries, pages, thorough)
        gpus, jobs = Attribution(), [job_row(job) for job in state["jobs"]]
        devices = [each | {"host": None} for each in device_rows(gpus)]
        rows, found, loaders = [], list(state.get("told", ())), [dict(each) for each in state.get("loaders", ())]
        job_of_run = {run: job["id"] for job in jobs for run in job["runs"]}
        for entry in entries:
            if remote := entry.get("remote"):
                rows.append(row := remote_row(entry))
                row["job"] = job_of_run.get(row["job"])
                known = {each["uuid"] for each in devices}
                devices += [each | {"host": row["host"]} for each in remote["devices"] if each["uuid"] not in known]
                found += self._remote_stall(row, entry, jobs) if row["state"] == "stalled" else []
                continue
            gauge, page = gauges.get(entry["id"]), pages.get(entry["id"])
            rows.append(row := worker_row(entry, page, gauge))
            run, row["job"] = row["job"], job_of_run.get(row["job"])
            if gauge:
                figures = page.figures() if page else {}
                loading = figures.pop("loaders", [])
                row["gpus"], row["loaders"] = gpus.of(gauge.process.pid, figures), loading * (row["state"] == "busy")
                if row["role"] == "pool" and page:
                    found += self._check_stall(row, run, entry, page, gauge, jobs)
        for device, row in zip(gpus.devices, devices, strict=False):
            # If torch had to supply a figure, NVML lists our own processes under other pids.
            is_hidden = any(each["source"] == "torch" for own in rows for each in own["gpus"])
            others = other_processes(device, {own["pid"] for own in rows})
            row["others"] = [each for each in others if each["name"] or not is_hidden]
        for loader in loaders:
            found[:0] = self._check_loader(loader, [row for row in rows if row["loader"] == loader["id"]], pages)
        running = any(job["state"] == "running" for job in jobs)
        found += self._memory.look(
            [(row, gauges[row["id"]].private) for row in rows if row["id"] in gauges], devices, running, loaders
        )
        found += findings.stragglers(jobs, rows)
        held_up = {each["worker"] for each in found if each["kind"] in ("stalled", "straggler")}
        for job in jobs:
            own = [row for row in rows if row["job"] == job["id"]]
            found += (stalled := findings.stalled_calls(job))
            waited = max((row["item_seconds"] or 0 for row in own), default=0)
            if stalled or any(row["id"] in held_up for row in own) or text.is_overdue(job["seconds_left"] or 0, waited):
                job["seconds_left"] = None
        self._extend_history(jobs, rows, loaders)
        # Add the findings of the kernel's own observer, which has been watching for longer.
        found += [each for each in state.get("findings", ()) if each["key"] not in {own["key"] for own in found}]
        history = state.get("history", [])
        history = history + [
            point for point in self._history if not history or point["time"] > history[-1]["time"] + INTERVAL
        ]
        history = [point for point in history if point["time"] > time.time() - HISTORY_SECONDS]
        return {
            "jobs": jobs,
            "workers": rows,
            "gpus": devices,
            "loaders": loaders,
            "findings": found,
            "history": history,
            "memory": _memory(),
            "notebook": state.get("notebook"),
        }

    def _read_gauges(self, entries: list[Row], pages: Mapping[str, Page], thorough: bool) -> dict[str, Gauge]:
        """Refresh and return the gauges of the living local processes, limiting the time spent on slow readings."""
        before, self._gauges = self._gauges, {}
        for entry in entries:
            page = pages.get(entry["id"])
            if not (entry.get("ended") or entry.get("remote")) and (pid := entry["pid"] or (page and page.pid)):
                with suppress(psutil.Error):
                    (gauge := before.get(entry["id"]) or Gauge(pid)).read()
                    self._gauges[entry["id"]] = gauge
        now = time.perf_counter()
        self._credit, self._looked = min(0.05, self._credit + _SHARES_SHARE * (now - self._looked)), now
        for gauge in sorted(self._gauges.values(), key=lambda gauge: -gauge.shares_age):
            if thorough or (gauge.shares_age >= 1 and self._credit > 0):
                started = time.thread_time()
                with suppress(psutil.Error):
                    gauge.read_shares()
                self._credit -= 0 if thorough else time.thread_time() - started
        self._stall_stacks = {key: frames for key, frames in self._stall_stacks.items() if key in self._gauges}
        return self._gauges

    def _check_stall(
        self, row: Row, run: int | None, entry: Row, page: Page, gauge: Gauge, jobs: list[Row]
    ) -> list[Row]:
        """Return a finding if a pool worker has stalled, as reported by the kernel or detected here."""
        seconds, usual = None, next((job["item_seconds"] for job in jobs if job["id"] == row["job"]), 0)
        if row["state"] == "paused":
            gauge.stall_detector.stalled_for(row["pid"], None, usual)  # restart the stall clock
        elif row["state"] == "busy":
            position = run, row["item_index"], row["done"]
            told = entry["stalled"] and (entry["stalled"]["job"], entry["stalled"]["item"]) == position[:2]
            seconds = time.perf_counter() - entry["stalled"]["since"] if told else None
            seconds = seconds or gauge.stall_detector.stalled_for(row["pid"], position, usual)
        if not seconds:
            self._stall_stacks.pop(row["id"], None)
            return []
        return [findings.stalled(row, seconds, self._stall_place(row, page), usual)]

    def _stall_place(self, row: Row, page: Page | None) -> str | None:
        """Mark the row as stalled, and describe where its process is stuck. The stack is fetched once per stall."""
        row["state"] = "stalled"
        if row["id"] not in self._stall_stacks:
            # Only a process that has set up its page handles the signal; any other would be killed by it.
            answers = page is not None and page.pid == row["pid"]
            self._stall_stacks[row["id"]] = page.stacks.now(row["pid"], row["item_index"]) if page and answers else []
        return self._own_place(self._stall_stacks[row["id"]])

    def _remote_stall(self, row: Row, entry: Row, jobs: list[Row]) -> list[Row]:
        """Return the finding for a stalled worker on another machine."""
        usual = next((job["item_seconds"] for job in jobs if job["id"] == row["job"]), 0)
        place = self._own_place([Frame(*frame) for frame in entry["remote"]["frames"]])
        return [findings.stalled(row, time.perf_counter() - entry["stalled"]["since"], place, usual)]

    def _own_place(self, frames: list[Frame]) -> str | None:
        """Describe the innermost frame that is in a notebook cell, or else the innermost of all."""
        cells = self._cells()
        own = [frame for frame in frames if frame.file in cells] or frames
        return _place(own[0], cells) if own else None

    def _check_loader(self, loader: Row, rows: list[Row], pages: Mapping[str, Page]) -> list[Row]:
        """Return findings if a loader has stalled, and update its verdict.

        A loader counts as stalled when the worker that owes its next batch has stalled. For a loader without workers,
        the thread that reads from it is checked instead.
        """
        found, usual = [], loader["batch_seconds"]
        loader["stack"] = []
        if (wait := loader.pop("wait", None)) and (kernel := self._gauges.get(KERNEL)):
            detector = self._loader_stalls.setdefault(loader["id"], StallDetector())
            if seconds := detector.stalled_for(kernel.process.pid, wait["since"], usual, wait["thread"]):
                frames = [Frame(*frame) for frame in wait["frames"]]
                found.append(findings.dataset_stalled(loader, seconds, self._own_place(frames)))
                loader |= {"verdict": "stalled", "advice": found[-1]["text"], "stack": self.describe(frames)}
        else:
            self._loader_stalls.pop(loader["id"], None)
        for row in rows:
            position, seconds = (row["state"], row["item_index"], row["item"], row["done"]), None
            if row["id"] in self._gauges:
                seconds = self._gauges[row["id"]].stall_detector.stalled_for(row["pid"], position, usual)
            if not seconds or row["state"] != "busy":
                self._stall_stacks.pop(row["id"], None)
                continue
            place = self._stall_place(row, pages.get(row["id"]))
            if row["id"] == loader["blocker"]:
                found.append(findings.loader_stalled(loader, row, seconds, place))
                stack = self.describe(self._stall_stacks[row["id"]])
                loader |= {"verdict": "stalled", "advice": found[-1]["text"], "stack": stack}
        return found

    def describe(self, frames: list[Frame]) -> list[str]:
        """Format a stack as lines of text, with cell names and source."""
        cells = self._cells()
        names = [TOP_LEVEL.sub("the cell", frame.function) for frame in frames]
        return [
            text.cut(f"{name}, {_place(frame, cells)}", text.LINE_LENGTH)
            for name, frame in zip(names, frames, strict=True)
        ]

    def _extend_history(self, jobs: list[Row], rows: list[Row], loaders: list[Row]) -> None:
        """Add a point of throughput and memory to the history, if one is due."""
        now, (then, before) = time.time(), self._counts
        if now - then < 0.9 * INTERVAL:
            return
        counts = {row["id"]: row["done"] for row in rows if row["done"] is not None and row["role"] == "pool"}
        # Jobs in threads have no worker rows to count.
        counts |= {f"job {job['id']}": job["done"] - job["kept"] for job in jobs if job["pool"] is None}
        done = sum(max(0, count - before.get(key, 0)) for key, count in counts.items())
        memory = [row["memory_bytes"] for row in rows if row["memory_bytes"] is not None]
        gpu = [each["memory_bytes"] for row in rows for each in row["gpus"] if each["memory_bytes"] is not None]
        totals = {f"loader {each['id']}": each["total_samples"] for each in loaders}
        loaded = {key: total - before.get(key, 0) for key, total in totals.items()} if now - then < 5 * INTERVAL else {}
        self._counts = now, counts | totals
        self._history.append(
            {
                "time": round(now, 2),
                "items_per_s": round(done / (now - then), 3) if counts and now - then < 5 * INTERVAL else None,
                "samples_per_s": {key.split()[1]: round(count / (now - then), 3) for key, count in loaded.items()},
                "memory_bytes": sum(memory) if memory else None,
                "gpu_memory_bytes": sum(gpu) if gpu else None,
            }
        )


def _memory() -> Row:
    """Return the memory in use and the limit: the machine's, or the container's if that is lower."""
    if room := system.memory.room():
        return {"used_bytes": room[1] - room[0], "limit_bytes": room[1]}
    machine = psutil.virtual_memory()
    return {"used_bytes": machine.total - machine.available, "limit_bytes": machine.total}


def _place(frame: Frame, cells: Mapping[str, tuple[str, str]]) -> str:
    """Describe a frame's line by its cell and source, or else by the end of its file's path."""
    name, source = cells.get(frame.file, (os.sep.join(frame.file.split(os.sep)[-2:]), ""))
    return text.place(name, frame.line, "".join(source.split("\n")[frame.line - 1 : frame.line]))
