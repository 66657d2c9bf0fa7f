"""The jobs that the monitor shows: those that run, and the last few that have ended."""

import itertools
import re
import time
import traceback
from collections import deque
from contextlib import suppress
from typing import Any, Protocol

from parallel_magics.errors import Failure, headline
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.failures import cell_name, describe_stack, own_place
from parallel_magics.jobs.ledger import Counts, Ledger
from parallel_magics.jobs.run import Run
from parallel_magics.jobs.state import Life
from parallel_magics.telemetry.text import LINE_LENGTH, cut, glance
from parallel_magics.transfer.origin import OUR_FOLDER

_MOST_RUNNING = 20
_MOST_ENDED = 5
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

    def look_in(self) -> None: ...

    def cancel(self) -> None: ...


_new_id = itertools.count().__next__
running: dict[int, ShownJob] = {}
_statuses: dict[int, "Status"] = {}  # of those
_hidden: set[int] = set()  # pools
_ended: deque[dict[str, Any]] = deque(maxlen=_MOST_ENDED)


def entries() -> list[dict[str, Any]]:
    """The running jobs first, and of each kind the latest first. Any thread may ask."""
    live = [(_statuses.get(key), job) for key, job in list(running.items())[:_MOST_RUNNING]]
    found = {each["id"]: each for each in [*(status.entry(job) for status, job in live if status), *list(_ended)]}
    shown = (each for each in found.values() if each["pool"] not in _hidden)
    return sorted(shown, key=lambda job: (job["state"] != "running", -job["id"]))


def look_in() -> None:
    """Have streams that nobody reads take note of a stop."""
    for job in list(running.values()):
        job.look_in()


def hide_pool(number: int) -> None:
    """Its jobs are our own."""
    _hidden.add(number)


def _forget(entry: dict[str, Any]) -> None:
    with suppress(ValueError):  # later jobs have pushed it out
        _ended.remove(entry)


def _traceback(error: BaseException) -> str:
    """Without our frames, which it has while it is being raised."""
    entries = (each for each in traceback.format_exception(error) if not each.startswith(f'  File "{OUR_FOLDER}'))
    text = re.sub(r'File "(.+?)"', lambda found: cell_name(found[1]) or found[0], "".join(entries))
    half = _LONGEST_TRACEBACK // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n…\n{text[-half:]}"


class Status:
    """A job's row in the monitor. A resumed job has one row, under a new id, since workers know each run apart."""

    def __init__(self) -> None:
        self.id = _new_id()
        self._last: dict[str, Any] | None = None  # as the row stood when the job last ended

    def post(self, job: ShownJob) -> None:
        if self._last:
            _forget(self._last)
            self.id, self._last = _new_id(), None
        self._pool: int | None = None
        self._failures: dict[object, dict[str, Any]] = {}
        self._rested: float | None = None  # since when a job that stays open has had no call
        self._started, self._before = time.perf_counter(), job.ledger.done - job.ledger.kept
        _statuses[self.id], running[self.id] = self, job

    def start(self, job: ShownJob) -> None:
        """Its rate counts from here. A job that has waited in a pool's queue shows only now."""
        self.post(job)
        self._pool = job.run.pool if job.run else None

    def renew(self, job: ShownJob) -> None:
        """Give the row a new id, for a run that follows another at once."""
        old, self.id = self.id, _new_id()
        _statuses[self.id], running[self.id] = self, job
        del running[old], _statuses[old]

    def withdraw(self, job: ShownJob) -> None:
        if self.id in running:
            self._last = self.entry(job)
            if self._pool not in _hidden:
                _ended.append(self._last)
            del running[self.id], _statuses[self.id]

    def _failure(self, failure: Failure) -> dict[str, Any]:
        """It is worded once, since that reads the sources."""
        key = failure.index, id(failure.error)
        if key not in self._failures:
            words = {
                "item": glance(failure.item),
                "error": cut(headline(failure.error)),
                "traceback": _traceback(failure.error),
            }
            self._failures[key] = {"index": failure.index, **words}
        return self._failures[key]

    def entry(self, job: ShownJob) -> dict[str, Any]:
        life, counts, run = job.life, job.counts(), job.run
        self._pool = run.pool if run else self._pool
        resting = life.is_over or job.consumer.pending() == 0
        self._rested = (self._rested or time.perf_counter()) if resting else None
        return {
            "id": self.id,
            "label": cut(job.consumer.label),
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
            "started": self._started,
            "ended": self._rested,
            "before": self._before + counts.kept,
        }
