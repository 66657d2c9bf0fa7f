"""The kernel's end of one background cell: its process, its output, its row in the monitor, and its job."""

import contextvars
import itertools
import math
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from parallel_magics.dedicated.background.process import RunInBackground
from parallel_magics.dedicated.background.transcript import Transcript
from parallel_magics.dedicated.messages import (
    Cancel,
    CodeEnded,
    Described,
    Earlier,
    Outcome,
    Peek,
    Peeked,
    Printed,
    Sent,
    Started,
)
from parallel_magics.dedicated.processes import processes
from parallel_magics.errors import ParallelError, WorkerDied, tell_of_fault
from parallel_magics.jobs import failures
from parallel_magics.jobs.reporting import displays, rows
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.pool import pages
from parallel_magics.pool.contact import Contact
from parallel_magics.pool.launcher import OUT_OF_MEMORY
from parallel_magics.telemetry.numbers import new_number
from parallel_magics.telemetry.text import duration
from parallel_magics.transfer.pickling import Parcel
from parallel_magics.transfer.segment import Segment

_SHOW_SECONDS, _BYTES_A_SECOND = 0.25, 1e6  # limits on updates, since each resends the whole output
_STOP_SECONDS = 5.0  # how long a cancelled cell gets to stop before its process is killed


class RunningCell:
    """Follows a background cell's process from its own thread, without touching the notebook's variables."""

    def __init__(
        self, name: str, cell_id: str | None, preload: list[str], needed: list["RunningCell"], has_ranks: bool
    ) -> None:
        self.has_ranks = has_ranks  # such a cell refuses `--keep`, so no message may advise that
        self.id, self.name, self.state = new_number(), name, "running"
        self.outcome: tuple[Outcome, Segment] | None = None  # the latest that the process has sent, final or not
        self._results: list[tuple[Sent, Segment]] = []  # filled on success; later cells that need it hold this list
        self.error: BaseException | None = None  # an error that is not in `outcome`, such as a death
        self.failed_with: RunningCell | None = None  # the earlier cell whose failure kept this one from running
        self.has_ended = threading.Event()
        self.contact: Contact | None = None  # the link to the process, for `%debug` after a failure
        self.process = processes.start("background", 0, preload)
        self._needed, self._transcript = list(needed), Transcript()
        self._their_results = [each._results for each in needed]
        self._display = displays.LiveDisplay(cell_id) if displays.has_front_end() else None
        self._display_lock = threading.Lock()
        self._started, self._ended = time.perf_counter(), list[float]()
        self._has_begun, self._next_show, self._last_line = False, 0.0, ""
        self._kill_at: float | None = None  # when to kill the process; None unless the cell was cancelled
        self._job: dict[str, Any] = {}  # the monitor's entry for the loop that the process is running
        self._peeks, self._answers = itertools.count(), dict[int, tuple[Peeked, Segment]]()

    def start(self, command: RunInBackground, segment: Segment) -> None:
        """Send the cell to its process, list it in the monitor, and start the thread that follows it."""
        processes.send(self.process, command, [segment])
        rows.running[self.id] = self
        self.show()
        context = contextvars.copy_context()  # tells Jupyter which cell the thread's output belongs to
        threading.Thread(
            target=context.run, args=[self._follow], name="parallel-magics background", daemon=True
        ).start()
        publisher.ring()

    def _follow(self) -> None:
        """Handle the process's messages until the cell ends. This is the following thread's loop."""
        try:
            while self.state == "running":
                processes.wait(0.1, self.process.has_news)
                self._attend()
        except Exception as error:
            tell_of_fault(f"the thread that follows {self.name}", error)
            self._end("failed", ParallelError(f"The kernel has lost track of {self.name}."))
        finally:
            self.has_ended.set()

    def _attend(self) -> None:
        """Handle new messages, a death or a cancellation, and refresh the output if that is due."""
        process = self.process
        has_died = process.death  # read first, so that its last messages are in the inbox
        while process.inbox and self.state == "running":
            self._on_message(*process.inbox.popleft())
        if self.state != "running":
            return
        if has_died:
            self._end("failed", self._death())
        elif self._kill_at and (time.perf_counter() > self._kill_at or not self._has_begun):
            self._end("cancelled", None)
        else:
            self._hand_on_earlier_results()
        is_stale = self._transcript.has_changed or self._line() != self._last_line
        if self.state == "running" and is_stale and time.perf_counter() >= self._next_show:
            self.show()

    def _on_message(self, message: object, segment: Segment) -> None:
        """Record the process's output, progress or answer, and end the cell when its final outcome arrives."""
        if isinstance(message, Printed):
            with self._display_lock:
                self._transcript.add(message.events)
        elif isinstance(message, Described):
            self._on_description(message.state)
        elif isinstance(message, Started):
            self._has_begun = True
        elif isinstance(message, CodeEnded):  # the code has stopped, so let the process finish packing its results
            self._kill_at = self._kill_at and math.inf
        elif isinstance(message, Peeked):
            self._answers[message.number] = message, segment
        elif isinstance(message, Outcome):
            self.outcome = message, segment
            if message.is_final:
                is_cancelled = self._kill_at is not None
                self._results += [(message.results, segment)] if message.results and not message.error else []
                if message.error and not is_cancelled:
                    self._transcript.write("stderr", message.traceback)
                self._end("finished" if not message.error else "cancelled" if is_cancelled else "failed", None)

    def _on_description(self, state: dict[str, Any]) -> None:
        """Record the process's current job and workers, and open those workers' pages, for the monitor to show."""
        process, names = self.process, {each["id"] for each in state["workers"]}
        self._job = state["jobs"][0] if state["jobs"] else {}
        opened = {name: page for name, page in process.own_pages.items() if name in names}
        for name in names - opened.keys():
            with suppress(OSError):
                opened |= {name: pages.board.open_page(name)} if pages.board else {}
        gone = [page for name, page in process.own_pages.items() if name not in names]
        process.own_workers, process.own_pages, process.findings = state["workers"], opened, state["told"]
        for page in gone:
            page.let_go()

    def _hand_on_earlier_results(self) -> None:
        """Forward the results of the earlier cells that this one needs, or fail if one of them has no results."""
        while self._needed and (earlier := self._needed[0]).has_ended.is_set():
            if not (results := self._their_results.pop(0)):
                self.failed_with = earlier
                end = "has failed" if earlier.state == "failed" else "was cancelled"
                words = f"It has not run, since it needs {earlier.name}, which {end}."
                self._end("failed", ParallelError(words))
                return
            [(sent, segment)] = results
            processes.send(self.process, Earlier(self._needed.pop(0).id, sent), [segment])

    def let_go(self) -> None:
        """Drop the cell's results, once they have been applied to the notebook."""
        self.outcome, self._results = None, []

    def _death(self) -> WorkerDied:
        """Return the error to raise for the death of the cell's process."""
        process = self.process
        saved = "What its loop had saved is in the notebook. Go on with --resume." if self.outcome else ""
        keeping = "With --keep, a loop's finished items are saved on disk, and do not run again."
        advice = [saved or ("Save checkpoints in the cell, and run it again." if self.has_ranks else keeping)]
        advice += ["It needs memory for its own copy of the variables that it uses."] * (process.death == OUT_OF_MEMORY)
        opening = f"The process of {self.name}, which ran in the background, was ended by {process.death}"
        return WorkerDied(failures.located(opening, process.last_frames, *advice))

    def _end(self, state: str, error: BaseException | None) -> None:
        """Record the final state, and end the process unless it holds a failure for the debugger."""
        self._ended.append(time.perf_counter())
        self.error, self._needed, self._their_results = error, [], []
        if error:
            self._transcript.write("stderr", f"{type(error).__name__}: {error}\n")
        has_frames = state == "failed" and error is None
        self.contact = processes.hold_for_debugger(self.process) if has_frames else None
        if not has_frames:
            processes.end(self.process)
        for name in self.process.own_pages:
            pages.remove_page(name)
        self._on_description({"jobs": [self._job], "workers": [], "told": []})
        self.state = state
        rows.list_as_ended(self)
        self.show()
        publisher.ring()

    def _line(self) -> str:
        """Return the status line that is shown under the cell's output."""
        if self.state != "running":
            return f"{self.state.capitalize()} in the background after {duration(self._ended[0] - self._started)}."
        if waiting := self._needed[:1]:
            return f"Waits in the background for {waiting[0].name}."
        return "Stopping." if self._kill_at else "Runs in the background."

    def show(self) -> None:
        """Replace the cell's output with the latest."""
        with self._display_lock:
            self._last_line = self._line()
            bundle = self._transcript.bundle(self._last_line)
            self._next_show = time.perf_counter() + max(_SHOW_SECONDS, len(bundle["text/html"]) / _BYTES_A_SECOND)
            notice = {"notice": f"{self.name} has {self.state}.", "failed": self.state == "failed"}
            if self._display:
                self._display.show(bundle, **(notice if self.state in ("finished", "failed") else {}))

    def show_at_last(self) -> None:
        """Show the final output of this cell again. Call this from a later cell, once this one has ended.

        nbclient reads only what is sent for the cell that it is running, and a terminal has had no output so far.
        """
        if self._display:
            self.show()
        else:
            print(f"{self.name.capitalize()}:\n{self._transcript.bundle(self._line())['text/plain']}", file=sys.stdout)

    def entry(self) -> dict[str, Any]:
        """Return the cell's row for the monitor, with the counts of its current loop."""
        job, label = self._job, f"{self.name.capitalize()} in the background"
        if self.state == "running" and job.get("state") != "running":
            job = {}
        label += f", after {waiting[0].name}" if (waiting := self._needed[:1]) else ""
        own = {"id": self.id, "label": label, "state": self.state, "output": self._transcript.tail() or None}
        times = {"started": self._started, "ended": self._ended[0] if self._ended else None}
        return rows.blank_entry(label, self._started) | job | own | times

    def cancel(self) -> None:
        """Ask the cell to stop, without waiting for it."""
        if self.state == "running" and not self._kill_at:
            self._kill_at = time.perf_counter() + _STOP_SECONDS
            processes.send(self.process, Cancel())

    def peek(self, name: str) -> tuple[Parcel, Segment] | None:
        """Ask the process for a pickled copy of a variable. Return None if the cell ends before it answers."""
        if waiting := self._needed[:1]:
            raise ParallelError(f"{self.name.capitalize()} has not begun: it waits for {waiting[0].name}.")
        processes.send(self.process, Peek(number := next(self._peeks), name))
        while number not in self._answers:
            if self.has_ended.wait(0.01):
                return None
        answer, segment = self._answers.pop(number)
        if answer.value is None:
            raise ParallelError(f"{self.name.capitalize()} cannot show `{name}`. {answer.trouble}")
        return answer.value, segment
