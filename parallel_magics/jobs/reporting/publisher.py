"""Writes the kernel's state to the status board, and carries out the server's requests."""

import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from parallel_magics import system
from parallel_magics.errors import tell_of_fault
from parallel_magics.jobs.failures import cell_name
from parallel_magics.jobs.reporting import displays, rows, status
from parallel_magics.jobs.reporting.output import shell
from parallel_magics.pool import pages
from parallel_magics.pool.engine import engines
from parallel_magics.system.pauses import forget_wakings, pause, stretched
from parallel_magics.telemetry.board import FORMAT, KERNEL, Board
from parallel_magics.telemetry.gpu_memory import own_figures
from parallel_magics.telemetry.lanes import UNCLAIMED
from parallel_magics.telemetry.page import Page
from parallel_magics.transfer.adapters import ipython_

if TYPE_CHECKING:
    from parallel_magics.telemetry.observer import Observer

_QUICKEST = 0.25  # the least seconds between two writes
_ROUND = 2.0  # seconds between two runs of the kernel's own `Observer`
_DEAD_SECONDS = 60  # how long a dead worker keeps its row
_THREAD = "the thread that keeps the sidebar up to date"


def _observer_interval() -> float:
    """Return the seconds between two runs of the kernel's own `Observer`, which reads many files."""
    return stretched(_ROUND, 10 * _ROUND, system_calls=50)


class Posting(NamedTuple):
    """What the loaders, or the processes of ranks and background cells, add to the status board."""

    loaders: list[dict[str, Any]]
    workers: list[dict[str, Any]]
    pages: dict[str, Page]
    findings: tuple[dict[str, Any], ...] = ()


class Publisher:
    """Keeps the status board up to date from a thread of its own, and makes the kernel's snapshots."""

    def __init__(self) -> None:
        # The loaders' package, which this one cannot import, replaces this function.
        self.post_loaders: Callable[[], Posting] = lambda: Posting(loaders=[], workers=[], pages={})
        self.post_dedicated = self.post_loaders  # likewise replaced, for ranks and background cells
        self._posting = self.post_loaders()
        self.describe_notebook: Callable[[], dict[str, Any] | None] = lambda: None  # set by the notebook extension
        self.turn_switch: Callable[[bool], object] = lambda _: None  # turns `%parallel` on or off for the sidebar
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._displays: dict[str, int] = {}  # the version of each display that is on the board
        self._tried = False  # `start` has tried to open the board
        self._page: Page | None = None
        self._observer: Observer | None = None
        self._mailbox: system.files.Mailbox | None = None
        self._rung = False  # `ring` has reported a change that the thread has yet to pick up
        self._cells: dict[str, str] = {}  # the published name of each cell, by file name
        self._named: dict[str, list[str]] = {}  # their lines, which IPython replaces when it runs a cell again
        self._seen: dict[str, Any] = {"findings": [], "history": []}
        self._written: object = None  # the state that is on the board now
        self._shown_running: set[int] = set()  # the ids of the rows that the board shows as running

    def start(self) -> None:
        """Open the board, if this is a Jupyter kernel. Elsewhere nothing would read it."""
        if not self._tried and (ipython := shell()):
            with self._lock:
                if not self._tried:
                    try:
                        self._open_board(ipython)
                    finally:
                        self._tried = True

    def _open_board(self, ipython: Any) -> None:
        """Create the board, and start the thread and the cell callbacks that keep it up to date."""
        connection_file = getattr(getattr(getattr(ipython, "kernel", None), "parent", None), "abs_connection_file", "")
        if not connection_file:
            return
        try:
            board = pages.board or Board.create(connection_file)
            if not (self._page and self._mailbox):
                self._page, self._mailbox = board.open_page(KERNEL, create=True), board.create_mailbox()
        except OSError as error:
            print(f"The sidebar will show nothing of this kernel ({error}). %monitor still works.", file=sys.stderr)
            return
        pages.board = board
        self._page.activate(0)
        self._thread = thread = threading.Thread(
            target=self._run, args=[board, self._page, self._mailbox], name="parallel-magics board", daemon=True
        )
        self._page.stacks.answer_signals(thread)
        ipython.events.register("pre_run_cell", self._on_cell)
        ipython.events.register("post_run_cell", self._after_cell)
        self._publish(board)

    def stop(self) -> None:
        """End the thread and the callbacks, until the next `start`. The sidebar then sees no extension."""
        thread, self._thread, self._tried = self._thread, None, False
        if thread and self._mailbox and pages.board:
            self._mailbox.wake()
            thread.join()
            for event, callback in (("pre_run_cell", self._on_cell), ("post_run_cell", self._after_cell)):
                with suppress(ValueError):  # the user has removed it
                    shell().events.unregister(event, callback)
            with suppress(OSError):
                pages.board.write_state({})
            self._written, self._rung = None, False

    def _on_cell(self, info: Any) -> None:
        """Publish a cell's source before it runs, since the cell may hold the GIL from its first line."""
        if pages.board and self._page:
            self._page.activate(0)
            with suppress(OSError):
                file = shell().compile.get_code_name(info.raw_cell, info.raw_cell, 0)
                number = len(shell().history_manager.input_hist_parsed)  # this cell is not in the history yet
                name = f"cell [{number}]" if info.store_history else "the running cell"
                if file not in self._cells or (info.store_history and self._cells[file] != name):
                    self._add_cell(pages.board, file, name, info.raw_cell)

    def publish_cell(self, file: str, source: str) -> None:
        """Publish the source of a magic's cell before it runs, so that the thread need not interrupt it."""
        if pages.board and (name := cell_name(file)):
            with suppress(OSError):
                self._add_cell(pages.board, file, name, source)

    def _after_cell(self, _: object) -> None:
        """Publish any changes as soon as a cell ends, since the sidebar reads the board when the kernel goes idle."""
        forget_wakings()
        if pages.board and self._page:
            self._page.activate(None)
            if self._rung or self._has_new_display():
                self._guarded(functools.partial(self._publish, pages.board))

    def _has_new_display(self) -> bool:
        return any(self._displays.get(key) != each["facts"]["version"] for key, each in list(displays.latest.items()))

    def _add_cell(self, board: Board, file: str, name: str, source: str) -> None:
        """Publish a cell's name and source, so that the sidebar can show the lines of a stack."""
        self._cells[file] = name
        board.add_cell(file, name, source)

    def ring(self) -> None:
        """Wake the publishing thread, because something has changed."""
        if self._mailbox and not self._rung:
            self._rung = True
            self._mailbox.wake()

    def tell_of_end(self, row: int) -> None:
        """Publish that a job in this row has ended.

        If that has ended a row which the board shows as running, do so at once, since the cell's next line may hold the
        GIL for a long time.
        """
        if pages.board and row in self._shown_running and row not in rows.running:
            self._guarded(functools.partial(self._publish, pages.board))
        self.ring()

    def _run(self, board: Board, page: Page, mailbox: system.files.Mailbox) -> None:
        """Serve the sidebar's requests and publish the state, until `stop`. This is the thread's main loop."""
        last_round, written = 0.0, 0.0
        while self._thread is threading.current_thread():
            active = self._rung or rows.running or self._is_loading()
            due = written + (_QUICKEST if self._rung else stretched(_QUICKEST, 10 * _QUICKEST, system_calls=8))
            due = max(due, 0 if active else last_round + _observer_interval())
            for request in pause(mailbox.collect, max(0, due - time.perf_counter())).split():
                try:
                    self._serve(request, board, page)
                except Exception as error:
                    tell_of_fault("a request from the sidebar", error)
            if time.perf_counter() < written + _QUICKEST:
                continue
            self._rung, written = False, time.perf_counter()
            try:
                status.stop_if_requested()
            except Exception as error:
                tell_of_fault("the stopping of a stream", error)
            if written >= last_round + _observer_interval():
                last_round = written
                self._guarded(functools.partial(self._look_around, page))
            self._guarded(functools.partial(self._publish, board))

    def _guarded(self, work: Callable[[], None]) -> None:
        """Call `work` under the lock, and retry once if it fails. Only a second failure is reported.

        The work reads what other threads are changing, so a single failure may be chance.
        """
        with self._lock:
            with suppress(Exception):
                work()
                return
            try:
                work()
            except Exception as error:
                tell_of_fault(_THREAD, error)

    def _look_around(self, page: Page) -> None:
        """Write the kernel's GPU figures, and update the findings and the history if anything is active."""
        page.write_figures(figures := own_figures())
        busy = any(engine.workers for engine in engines()) or self._is_loading()
        if figures or busy or self._seen["findings"]:
            self._observe(thorough=False)

    def _is_loading(self) -> bool:
        """Return whether a data loader was running when the state was last collected."""
        return any(loader["running"] for loader in self._posting.loaders)

    def _serve(self, request: bytes, board: Board, page: Page) -> None:
        """Carry out one request from the server, and take a sample of the kernel's stack."""
        match json.loads(request):
            case ["cancel", int(number)] if row := rows.running.get(number):
                row.cancel()
            case ["switch", bool(is_on)]:
                self.turn_switch(is_on)
                self._guarded(functools.partial(self._publish, board))
            case ["restart", int(serial)]:
                for engine in engines():
                    engine.restart(serial)
        page.stacks.take_sample(UNCLAIMED)

    def _publish(self, board: Board) -> None:
        """Write to the board the cells, displays and state that have changed."""
        for file, lines in ipython_.cells(self._named):
            if name := cell_name(file):
                self._named[file] = lines
                if self._cells.get(file) != name:
                    self._add_cell(board, file, name, "".join(lines))
        self._publish_displays(board)
        if (state := self.state() | self._seen) != self._written:
            board.write_state(state)
            self._written = state
            self._shown_running = {job["id"] for job in state["jobs"] if job["state"] == "running"}

    def _publish_displays(self, board: Board) -> None:
        """Write the live displays that have changed to the board, and remove those that are gone."""
        latest = dict(displays.latest)
        for key in self._displays.keys() - latest.keys():
            board.remove_display(key)
        for key, display in latest.items():
            if self._displays.get(key) != display["facts"]["version"]:
                board.write_display(key, display)
        self._displays = {key: display["facts"]["version"] for key, display in latest.items()}

    def state(self) -> dict[str, Any]:
        """Return this process's jobs, workers and loaders, in the form that goes on the board."""
        workers = [
            worker.entry(engine.number)
            for engine in engines()
            for worker in sorted([*list(engine.workers.values()), *list(engine.dead)], key=lambda each: each.index)
            if not worker.ended or time.perf_counter() - worker.ended[0] < _DEAD_SECONDS
        ]
        jobs = status.entries()
        posting, dedicated = self.post_loaders(), self.post_dedicated()
        self._posting = posting._replace(pages=posting.pages | dedicated.pages)
        workers += [*posting.workers, *dedicated.workers]
        parts = {"jobs": jobs, "workers": workers, "loaders": posting.loaders, "notebook": self.describe_notebook()}
        return {"format": FORMAT, "pid": os.getpid(), "told": list(dedicated.findings), **parts}

    def _observe(self, thorough: bool) -> dict[str, Any]:
        """Make a snapshot, and keep its history and lasting findings for the board."""
        from parallel_magics.telemetry.observer import Observer

        self._observer = self._observer or Observer(pages.board.cells if pages.board else dict)
        self._page = self._page or pages.new_page(KERNEL)
        if thorough:
            self._page.write_figures(own_figures())
        state = self.state()
        workers = [worker for engine in engines() for worker in list(engine.workers.values())]
        known = {str(worker.serial): worker.page for worker in workers if worker.page}
        snapshot = self._observer.snapshot(state, known | self._posting.pages | {KERNEL: self._page}, thorough)
        lasting = [each for each in snapshot["findings"] if each["kind"] not in ("stalled", "straggler", "ranks")]
        self._seen = {"findings": lasting, "history": snapshot["history"]}
        return snapshot

    def snapshot(self, thorough: bool = True) -> dict[str, Any]:
        """Bring the pools and the board up to date, and return what the monitor shows."""
        self.start()
        for engine in engines():
            engine.pump(0)
        status.stop_if_requested()
        with self._lock:
            if pages.board:
                with suppress(OSError):
                    self._publish(pages.board)
            return self._observe(thorough)

    def _disown(self) -> None:
        """Reset the publisher in a forked child of the kernel, which must not write to the board."""
        Publisher.__init__(self)
        self._tried, pages.board = True, None


publisher = Publisher()
system.processes.on_fork(publisher._disown)


def snapshot() -> dict[str, Any]:
    """What the monitor shows, as JSON-ready data: `jobs`, `workers`, `gpus`, `loaders`, `findings` and `history`.

    A figure that is not known is None.
    """
    return publisher.snapshot()
