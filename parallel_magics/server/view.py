"""Lets the server inspect and control a kernel, even a stuck one. Only that kernel's own processes are signalled."""

import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from parallel_magics import system
from parallel_magics.telemetry.board import KERNEL, Board
from parallel_magics.telemetry.lanes import UNCLAIMED
from parallel_magics.telemetry.observer import Observer
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.stacks import Frame

_ANSWER_SECONDS = 0.5  # a kernel that takes longer is stuck


class Gone(Exception):
    """There is no such board, job or process."""


def _descends(pid: int, ancestor: int) -> bool:
    with suppress(psutil.Error):
        return any(parent.pid == ancestor for parent in psutil.Process(pid).parents())
    return False


class KernelView:
    """Reads one kernel's board, to make its snapshots and to control its workers."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._board: Board | None = None
        self._pages: dict[str, Page] = {}
        self._processes: dict[str, psutil.Process] = {}  # psutil remembers start times, so it detects a reused pid
        self._state: dict[str, Any] = {}

    def close(self) -> None:
        for page in self._pages.values():
            page.let_go()
        self._board, self._pages, self._processes = None, {}, {}

    def follow(self, connection_file: str, pid: int | None) -> None:
        """Bring this view up to date with the kernel's board and its workers, or raise `Gone` if there is no board.

        `pid` is the process that the server started, which may be a wrapper around the kernel.
        """
        self._state = self._board.read_state() if self._board else {}
        if not (self._state and self._processes[KERNEL].is_running()):
            self.close()
            self._find_board(connection_file, pid)
        assert self._board is not None
        local = [each for each in self._state["workers"] if not each.get("remote")]  # a remote pid means nothing here
        names = {KERNEL, *(str(each["id"]) for each in local if str(each["id"]).isdecimal())}
        for name in self._pages.keys() - names:
            self._pages.pop(name).let_go()
        pids = {each["id"]: each["pid"] for each in local if each["id"] not in names}  # workers that have no page
        self._processes = {name: each for name, each in self._processes.items() if name in names or name in pids}
        for name in names - self._pages.keys():
            with suppress(OSError):
                self._pages[name] = self._board.open_page(name)
        for name, own in (pids | {name: page.pid for name, page in self._pages.items()}).items():
            if name not in self._processes and own and _descends(own, self._state["pid"]):
                with suppress(psutil.Error):
                    self._processes[name] = psutil.Process(own)

    def _find_board(self, connection_file: str, pid: int | None) -> None:
        """Open the board that belongs to process `pid` or a descendant of it, or raise `Gone`."""
        for board in Board.all_of(connection_file) if connection_file and pid else ():
            state = board.read_state()
            if pid and state and (state["pid"] == pid or _descends(state["pid"], pid)):
                with suppress(psutil.Error):
                    self._processes[KERNEL] = psutil.Process(state["pid"])
                    self._board, self._state, self._observer = board, state, Observer(board.cells)
                    return
        raise Gone

    def snapshot(self) -> dict[str, Any]:
        """Return the kernel's snapshot. A worker whose process does not descend from the kernel is shown as ended."""
        workers = [
            each
            if each["id"] in self._processes or each.get("remote") or not self._pid_of(each)
            else each | {"ended": each["ended"] or "?"}
            for each in self._state["workers"]
        ]
        workers = [each | {"pid": self._pid_of(each)} for each in workers]
        return self._observer.snapshot(self._state | {"workers": workers}, self._pages)

    def _pid_of(self, worker: dict[str, Any]) -> Any:
        """Return the pid that the worker has written on its page, or else the one that the kernel has published."""
        return self._pages[worker["id"]].pid if worker["id"] in self._pages else worker["pid"]

    def _living(self, name: str) -> tuple[int, Page]:
        """Return the pid and page of a running process, or raise `Gone`."""
        if name not in self._pages or name not in self._processes or not self._processes[name].is_running():
            raise Gone
        return self._processes[name].pid, self._pages[name]

    def _ask_kernel(self, *words: object) -> bool:
        """Send the kernel a request, and return whether it acknowledged in time by writing a new stack sample."""
        assert self._board is not None
        page, asked = self._living(KERNEL)[1], time.perf_counter()
        self._board.request(*words)
        while time.perf_counter() < asked + _ANSWER_SECONDS:
            if (sample := page.stacks.sample()) and sample.taken >= asked:
                return True
            time.sleep(0.01)
        return False

    def _remote(self, name: str) -> Any:
        """Return what a remote worker's machine has reported about it, or None for a local process."""
        return next((each.get("remote") for each in self._state["workers"] if each["id"] == name), None)

    def stack(self, name: str) -> list[str]:
        """Return the current stack of a worker or of the kernel, as lines of text."""
        if remote := self._remote(name):
            return self._observer.describe([Frame(*frame) for frame in remote["frames"]])
        pid, page = self._living(name)
        if name == KERNEL:
            self._ask_kernel("stack")
            return self._observer.describe(page.stacks.now(pid, UNCLAIMED))
        lane = page.active
        return self._observer.describe(page.stacks.now(pid, lane.running)) if lane else []

    def restart(self, name: str) -> list[str]:
        """Kill a pool worker, marked so that its item is not blamed. A remote worker is restarted by the kernel."""
        if not any(each["id"] == name and each["role"] == "pool" for each in self._state["workers"]):
            raise Gone
        if self._remote(name):
            self._ask_kernel("restart", int(name))
            return []
        pid, page = self._living(name)
        page.mark_restart()
        system.processes.kill(pid)
        return []

    def cancel(self, row: str) -> list[str]:
        """Cancel a job. If the kernel is stuck, stop the job's workers directly; the kernel learns of it later.

        Cancelling a job that has just ended does nothing.
        """
        runs = next((each["runs"] for each in self._state["jobs"] if str(each["id"]) == row), None)
        if runs is None:
            raise Gone
        if not self._ask_kernel("cancel", int(row)):
            for name in [each["id"] for each in self._state["workers"] if each["role"] == "pool"]:
                with suppress(Gone):
                    pid, page = self._living(name)
                    for lane in page.lanes:
                        if lane.job in runs:
                            lane.trim(0)
                            lane.cancel()
                    if page.active and page.active.cancelled:
                        system.processes.interrupt(pid)
        return []

    def switch(self, position: str) -> list[str]:
        """Ask the kernel to turn `%parallel` on or off."""
        if position not in ("on", "off"):
            raise Gone
        self._ask_kernel("switch", position == "on")
        return []

    def displays(self) -> list[dict[str, Any]]:
        """Return the latest version of each output that is updated in place, such as a progress bar.

        The JupyterLab extension asks for these to bring a reloaded page's outputs up to date.
        """
        assert self._board is not None
        return self._board.displays()


def name_notebooks(snapshot: dict[str, Any], kernels: dict[int, str]) -> None:
    """Label each other process on a GPU with its notebook. `kernels` maps kernel pids to notebook paths."""
    for other in (each for gpu in snapshot["gpus"] for each in gpu["others"] if each["name"]):
        owners = (name for pid, name in kernels.items() if other["pid"] == pid or _descends(other["pid"], pid))
        other["notebook"] = next(owners, None)
