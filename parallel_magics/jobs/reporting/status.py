"""The jobs that the monitor shows: those that run, and the last few that have ended."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from parallel_magics.errors import headline
from parallel_magics.jobs.ledger import Ledger
from parallel_magics.pool.accounts import Account, Arrival
from parallel_magics.pool.engine import Engine
from parallel_magics.telemetry.text import cut, glance

_MOST_ENDED = 5
_MOST_FAILURES = 5

running: dict[int, "Status"] = {}
ended: deque[dict[str, Any]] = deque(maxlen=_MOST_ENDED)


def forget_pool(number: int) -> None:
    """Its jobs were our own."""
    for entry in [each for each in ended if each["pool"] == number]:
        ended.remove(entry)


class Status:
    """Another thread reads it, at any moment."""

    def __init__(self, label: str, engine: Engine, account: Account, ledger: Ledger) -> None:
        self.engine, self.account, self.label, self._ledger = engine, account, label, ledger
        self._started, self._before = time.perf_counter(), ledger.done
        self.cancelled = False
        self.pending: Callable[[], int] | None = None  # of a job that stays open for further calls
        self._rested: float | None = None

    def post(self) -> None:
        self._started, running[self.account.id] = time.perf_counter(), self

    def withdraw(self, complete: bool, error: BaseException | None) -> None:
        if running.pop(self.account.id, None):
            state = "finished" if complete else "cancelled" if self.cancelled else "failed" if error else "stopped"
            entry = self.entry()
            entry["state"], entry["ended"] = state, self._rested or time.perf_counter()
            ended.append(entry)

    def entry(self) -> dict[str, Any]:
        ledger, pending = self._ledger, self.pending() if self.pending else None
        resting, failed = pending == 0, len(ledger.failures) + ledger.forgotten_failures
        unread = sum(entry.report.done for entry in list(self.account.inbox) if isinstance(entry, Arrival))
        self._rested = (self._rested or time.perf_counter()) if resting else None
        feed = ledger.feed  # a frame's length is that of its rows, and it yields its columns
        total = feed.taken if feed.total is not None and feed.ended and not feed.error else feed.total
        failures = list(itertools.islice(ledger.failures.values(), _MOST_FAILURES))
        return {
            "id": self.account.id,
            "label": cut(self.label),
            "state": "finished" if resting else "running",
            "pool": self.engine.number,
            "done": ledger.done + unread,
            "failed": failed,
            "total": total if pending is None else ledger.done + failed + pending,
            "failures": [
                {"index": each.index, "item": glance(each.item), "error": cut(headline(each.error))}
                for each in failures
            ],
            "item_seconds": self.account.usual_seconds,
            "started": self._started,
            "ended": self._rested,
            "before": self._before,
        }
