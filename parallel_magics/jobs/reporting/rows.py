"""The rows of the monitor's table of jobs. A cell has one row, whatever loops and jobs run inside it."""

import threading
from collections import Counter, defaultdict, deque
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from parallel_magics import system
from parallel_magics.jobs.ledger import Counts
from parallel_magics.jobs.reporting.line import Line
from parallel_magics.telemetry.numbers import new_number

_MOST_RUNNING = 20
_MOST_ENDED = 5
_GRACE_SECONDS = 1.0  # after Cancel, for the running iteration to end by itself


class Activity(Protocol):
    """Something that a row can show: a job, or a loop that runs in the kernel with jobs inside it."""

    label: str
    is_job: bool

    def counts(self) -> Counts: ...

    def entry(self) -> dict[str, Any]:
        """Describe this activity for the status board. Safe in any thread."""

    def show_progress(self) -> None:
        """Refresh this activity's progress bar, if that is due."""

    def cancel(self) -> None: ...

    def on_cell_end(self) -> None:
        """Leave the row, unless this activity outlives its cell."""


class MonitorRow:
    """One row of the monitor, with one bar and one Cancel button, for nested activities. Shows the outermost."""

    def __init__(self) -> None:
        self.id = new_number()
        self.activities: list[Activity] = []  # the outermost first
        self.lines: defaultdict[str, Line] = defaultdict(Line)  # by label, so a loop that runs again reuses its line
        self.times_run: Counter[str] = Counter()
        self.inner_remark = ""  # what the latest inner job would have added to a closing line
        self.inner_jobs = 0  # how many jobs have started inside another activity
        self.is_open = False  # its cell still runs, so further activities may come
        self.last: dict[str, Any] | None = None  # the final entry of the latest outermost activity
        self._cancels_all = False  # Cancel was pressed, so each job that joins the row is cancelled

    def add(self, activity: Activity) -> None:
        """Add an activity inside the current ones. For a job, list the row as running and apply any pending Cancel."""
        self.activities.append(activity)
        if activity.is_job:
            self.inner_jobs += self.outermost is not activity
            self._list_as_running()
            if self._cancels_all:
                activity.cancel()

    def _list_as_running(self) -> None:
        if self.id not in running:
            forget(self)
            running[self.id] = self

    def remove(self, activity: Activity, last: dict[str, Any] | None) -> None:
        """Remove an activity that has ended. `last` is its final entry, if the row has been showing it."""
        self.last = last or self.last
        self.activities.remove(activity)
        if last:
            self.times_run[activity.label] += 1
            self._cancels_all &= last["state"] == "finished"
        if not (self.activities or self._awaits_more):
            self._list_as_ended()

    @property
    def _awaits_more(self) -> bool:
        """Whether the row should stay listed as running between jobs, because the cell keeps repeating one loop."""
        return self.is_open and bool(self.last) and max(self.times_run.values(), default=0) > 1

    def _list_as_ended(self) -> None:
        self._cancels_all = False
        if self.last:
            list_as_ended(self)
        running.pop(self.id, None)

    def close(self) -> None:
        """Record that the row's cell has ended. The row ends too, unless a job still runs."""
        self.is_open = False
        for activity in self.activities[::-1]:
            activity.on_cell_end()
        if not self.activities:
            self._list_as_ended()

    def _shown(self) -> list[Activity]:
        """Return the activities to show. A loop that has become a job is listed twice, and only the job is shown."""
        found = list(self.activities)
        jobs = {each.label for each in found if each.is_job}
        return [each for each in found if each.is_job or each.label not in jobs]

    @property
    def outermost(self) -> Activity | None:
        return next(iter(self._shown()), None)

    @property
    def inner_counts(self) -> Counts | None:
        """The counts of the innermost job, if it runs inside another activity, whose bar shows them as well."""
        return next((each.counts() for each in reversed(self._shown()[1:]) if each.is_job), None)

    def show_progress(self) -> None:
        """Refresh the outermost activity's bar, for an inner job, which has no bar of its own."""
        if outermost := self.outermost:
            outermost.show_progress()

    def entry(self) -> dict[str, Any] | None:
        """Describe the row: the outermost activity's counts, with the innermost job's workers, calls and pauses."""
        entries = [each.entry() for each in self._shown()]
        if not entries:
            between = {"state": "running", "ended": None} if self.id in running else {}
            return self.last and self.last | between | {"id": self.id}
        found = entries[0] | {"id": self.id, "runs": [number for each in entries for number in each["runs"]]}
        if inner := next((each for each in reversed(entries[1:]) if each["runs"]), None):
            found |= {
                key: inner[key] for key in ("pool", "item_seconds", "in_flight", "pause_seconds", "stalled_calls")
            }
            found["inner"] = {"done": inner["done"], "total": inner["total"]}
        return found

    def cancel(self) -> None:
        """Stop the outermost activity. A job first gets a moment to end between two iterations, where it can resume."""
        outermost = self.outermost
        if outermost and outermost.is_job:
            outermost.cancel()
        else:
            self._cancel_all()
        timer = threading.Timer(_GRACE_SECONDS, self._interrupt_plain_code, [outermost])
        timer.name, timer.daemon = "parallel-magics cancel", True
        timer.start()

    def _cancel_all(self) -> None:
        """Cancel every activity in the row, and each job that joins it from now on."""
        self._cancels_all = True
        for activity in list(self.activities):
            activity.cancel()

    def _interrupt_plain_code(self, outermost: Activity | None) -> None:
        """Force a cancel that has not taken effect: cancel the inner jobs too, or interrupt plain Python code."""
        if self.id not in running or self.outermost is not outermost:
            return
        if outermost and outermost.is_job:
            self._cancel_all()
        elif self.is_open and not any(each.is_job for each in list(self.activities)):
            system.processes.interrupt_main_thread()


class Cause(NamedTuple):
    """One reason why a cell has spent time in the kernel and not in workers, for `%parallel report`."""

    seconds: float
    where: str  # such as "line 3"
    why: str
    advice: str


class CellRow(MonitorRow):
    """The row of a running cell. It also adds up what `%parallel report` says of the cell."""

    def __init__(self, cell_id: str | None = None) -> None:
        super().__init__()
        self.cell_id, self.is_open = cell_id, True  # the id is the front end's
        self.shared_seconds = 0.0  # time that workers or threads have spent on items
        self.waited_seconds = 0.0  # the kernel's time on those jobs, without the user's own statements
        self.causes: list[Cause] = []
        self.is_parallel = False  # it runs under `%%parallel` or `%parallel on`


class Listed(Protocol):
    """What the monitor needs of a row."""

    id: int

    def entry(self) -> dict[str, Any] | None: ...

    def cancel(self) -> None: ...


cell: ContextVar[CellRow | None] = ContextVar("cell", default=None)
running: dict[int, Listed] = {}
_ended: deque[Listed] = deque(maxlen=_MOST_ENDED)


def of_cell() -> CellRow | None:
    """Return the row of the cell that this thread is running, if any."""
    return row if (row := cell.get()) and row.is_open else None


def list_as_ended(row: Listed) -> None:
    """Move a running row to the monitor's short list of ended ones."""
    if running.pop(row.id, None):
        _ended.append(row)


def forget(row: Listed) -> None:
    """Take a row that has ended off the monitor, because it runs again or a resumed job's row replaces it."""
    with suppress(ValueError):  # later rows have pushed it out
        _ended.remove(row)


def entries() -> list[dict[str, Any]]:
    """Return the rows' entries, the running ones first, and newest first within each group. Safe in any thread."""
    shown = {row.id: row for row in [*list(running.values())[:_MOST_RUNNING], *list(_ended)]}
    found = filter(None, (row.entry() for row in shown.values()))
    return sorted(found, key=lambda entry: (entry["state"] != "running", -entry["id"]))


def blank_entry(label: str, started: float) -> dict[str, Any]:
    """Return the entry of an activity that has done nothing yet."""
    counts = {"done": 0, "failed": 0, "kept": 0, "before": 0, "retries": 0, "item_seconds": 0.0}
    unknown = dict.fromkeys(("pool", "total", "speed", "in_flight", "pause_seconds", "inner", "output", "ended"))
    lists: dict[str, Any] = {"runs": [], "failures": [], "stalled_calls": []}
    return {"label": label, "state": "running", "started": started, **counts, **unknown, **lists}
