"""Describes a job for the monitor."""

import itertools
import re
import time
import traceback
from typing import Any, Protocol

from parallel_magics.errors import Failure, headline
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.failures import cell_name, describe_stack, own_place
from parallel_magics.jobs.ledger import Counts, Ledger
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.reporting.speed import Speed
from parallel_magics.jobs.run import Kind, Run
from parallel_magics.jobs.state import Life
from parallel_magics.telemetry.numbers import new_number
from parallel_magics.telemetry.text import LINE_LENGTH, cut, glance
from parallel_magics.transfer.origin import OUR_FOLDER

_MOST_FAILURES = 5
_MOST_STALLED = 3
_LONGEST_TRACEBACK = 20_000


class ShownJob(Protocol):
    """What the monitor needs of a job."""

    consumer: Consumer
    ledger: Ledger
    life: Life
    run: Run | None

    def counts(self) -> Counts: ...

    def stop_if_requested(self) -> None: ...

    def cancel_from_monitor(self) -> None: ...


running: dict[int, ShownJob] = {}  # by the id of each job's run
_hidden: set[int] = set()  # the numbers of the pools whose jobs the monitor leaves out


def entries() -> list[dict[str, Any]]:
    """Return the monitor's table of jobs. Safe in any thread."""
    return [each for each in rows.entries() if each["pool"] not in _hidden]


def stop_if_requested() -> None:
    """End any stream that has been asked to stop while nobody reads it."""
    for job in list(running.values()):
        job.stop_if_requested()


def hide_pool(number: int) -> None:
    """Leave this pool's jobs out of the monitor, since they are our own."""
    _hidden.add(number)


def traceback_text(error: BaseException) -> str:
    """Format an error with the cells' names, and without our frames, which it has while it is being raised."""
    entries = (each for each in traceback.format_exception(error) if not each.startswith(f'  File "{OUR_FOLDER}'))
    text = re.sub(r'File "(.+?)"', lambda found: cell_name(found[1]) or found[0], "".join(entries))
    half = _LONGEST_TRACEBACK // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n…\n{text[-half:]}"


class Status:
    """What the monitor shows of one job, from its start or a resume until it ends."""

    is_job = True
    row: rows.MonitorRow
    _last: dict[str, Any] | None

    def __init__(self, job: ShownJob, earlier: "Status | None") -> None:
        """Choose the job's row. For a resumed job, take the row of its `earlier` status off the monitor."""
        if earlier and earlier.row.last is earlier._last:
            rows.forget(earlier.row)
        cell, kind = rows.of_cell(), job.consumer.kind
        joins_cell = cell and (kind is Kind.LOOP or (kind is Kind.MAP and cell.activities))
        self.row = cell if cell and joins_cell else rows.MonitorRow()
        self.id, self.label = new_number(), ""
        self._job: ShownJob | None = None  # while it is on the monitor
        self._last = None
        self._pool: int | None = None
        self._failures: dict[object, dict[str, Any]] = {}
        self._rested: float | None = None  # when the job ended or, if it stays open, last became idle
        self._start_clock(job)

    def _start_clock(self, job: ShownJob) -> None:
        """Measure the job's time and rate from now, leaving out the items that had run before."""
        self._started, self._before = time.perf_counter(), job.ledger.done - job.ledger.kept
        self.speed = Speed(self._before)

    def post(self, job: ShownJob) -> None:
        """Put the job on the monitor."""
        if self.id not in running:
            self._job, self.label, running[self.id] = job, job.consumer.label, job
            self.row.add(self)

    def start(self, job: ShownJob) -> None:
        """Start measuring the job's rate, and show it. A job that waited in a pool's queue appears only now."""
        self._start_clock(job)
        self.post(job)

    def on_cell_end(self) -> None:
        """Do nothing, since a job leaves its row when it ends, and a stream may go on in a later cell."""

    def renew(self) -> None:
        """Take a new id for the run after a setback, so that workers and the monitor can tell it from the last."""
        old, self.id = self.id, new_number()
        running[self.id] = running.pop(old)

    def withdraw(self) -> None:
        """Record the final entry of an ended job, and drop the reference to the job, which would form a cycle."""
        if running.pop(self.id, None):
            is_shown = self.row.outermost is self
            self._last = self.entry() if is_shown else None
            self.row.remove(self, None if self._pool in _hidden else self._last)
        self._job = None

    def counts(self) -> Counts:
        """Return the job's counts, which an outer loop's bar shows as those of its inner loop."""
        return job.counts() if (job := self._job) else Counts(done=0, failed=0, total=None)

    def show_progress(self) -> None:
        """Refresh this job's bar for a job that runs inside it, which has no bar of its own."""
        if (job := self._job) and (run := job.run):
            run.progress.update(run)

    def cancel(self) -> None:
        """Cancel the job, for the monitor's Cancel button."""
        if job := self._job:
            job.cancel_from_monitor()

    def _failure(self, failure: Failure) -> dict[str, Any]:
        """Describe a failure for the monitor. The result is cached, since formatting it reads source files."""
        key = failure.index, id(failure.error)
        if key not in self._failures:
            words = {
                "item": glance(failure.item),
                "error": cut(headline(failure.error)),
                "traceback": traceback_text(failure.error),
            }
            self._failures[key] = {"index": failure.index, **words}
        return self._failures[key]

    def entry(self) -> dict[str, Any]:
        """Describe the job for the status board."""
        if not (job := self._job):  # the job has just ended
            return self._last or rows.blank_entry(self.label, self._started)
        life, counts, run, self.label = job.life, job.counts(), job.run, job.consumer.label
        self._pool = run.pool if run else self._pool
        resting = life.is_over or job.consumer.pending() == 0
        self._rested = (self._rested or time.perf_counter()) if resting else None
        return rows.blank_entry(cut(job.consumer.label), self._started) | {
            "runs": [self.id],
            "state": "finished" if resting and not life.is_over else life.word,
            "pool": self._pool,
            "done": counts.done,
            "failed": counts.failed,
            "kept": counts.kept,
            "total": counts.total,
            "failures": list(map(self._failure, list(itertools.islice(job.ledger.failures.values(), _MOST_FAILURES)))),
            "item_seconds": run.item_seconds if run else 0.0,
            "in_flight": run and run.in_flight,
            "retries": job.ledger.retries,
            "pause_seconds": (run and run.throttle.pause) or None,
            "stalled_calls": [
                {
                    "index": each.index,
                    "item": glance(each.item),
                    "seconds": round(each.seconds),
                    "place": own_place(each.frames),
                    "stack": [cut(line.strip(), LINE_LENGTH) for line in describe_stack(each.frames, most=30)],
                }
                for each in itertools.islice(run.flights(stalled=True) if run else (), _MOST_STALLED)
            ],
            "speed": self.speed.update(counts.done - counts.kept, bool(run and run.throttle.pause)),
            "ended": self._rested,
            "before": self._before + counts.kept,
        }
