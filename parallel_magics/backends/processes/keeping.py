"""Saves workers' results to the store, even while the job's own thread is busy with something else."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from parallel_magics.jobs.ledger import Ledger
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping
from parallel_magics.pool.accounts import Arrival
from parallel_magics.transfer import references
from parallel_magics.worker.messages import OutputEvent


class KeptReports:
    """Writes the results in workers' reports to the store.

    It unpickles its own copy of each result, so that nothing the notebook does to a result reaches the store.
    """

    def __init__(self, keeping: Keeping, ledger: Ledger, inbox: deque[Any]) -> None:
        self._keeping, self._ledger, self._inbox = keeping, ledger, inbox
        self.lock = threading.RLock()  # the job's thread holds it while it empties the inbox
        self.may_keep: Callable[[Arrival], bool] = lambda _: True  # whether `look_ahead` may save a report
        self._early: set[int] = set()  # ids of the reports in the inbox that are saved already
        self._events: defaultdict[int, list[OutputEvent]] = defaultdict(list)  # the running items' output so far

    def look_ahead(self) -> None:
        """Save the reports that still wait in the inbox, stopping at the first that may not be saved yet."""
        with self.lock:
            for entry in list(self._inbox):
                if isinstance(entry, Arrival) and id(entry) not in self._early:
                    if not self.may_keep(entry):
                        return
                    self._early.add(id(entry))
                    self._keep(entry)

    def add(self, arrival: Arrival) -> None:
        """Save a report that the run has taken from the inbox, unless `look_ahead` already has."""
        with self.lock:
            if id(arrival) in self._early:
                self._early.remove(id(arrival))
            else:
                self._keep(arrival)

    def forget(self, items: Iterable[int]) -> None:
        """Drop the output collected for these items, whose attempts gave no result."""
        for index in items:
            self._events.pop(index, None)

    def _keep(self, arrival: Arrival) -> None:
        """Save each finished item of a report, with the output that has been collected for it."""
        report, stop = arrival.report, arrival.report.start + arrival.report.done
        for event in report.events:
            self._events[event.item].append(event)
        if report.failure:
            self.forget([stop])
        if not report.values:
            return
        packet, values = next(p for p in list(self._ledger.packets) if p.start <= report.start < p.stop), None
        with suppress(Exception, SystemExit):  # the run reports the error when it unpickles its own copy
            values = packet.open(report.values, arrival.memory)[0]
        if values is None:
            return self.forget(range(report.start, stop))
        resolve = references.resolver(packet.shared.objects)
        drawn = [each if isinstance(each, str) else resolve(each) for each in report.findings.drawn]
        for index, own in enumerate(self._keeping.work.divide(values, report.done), report.start):
            halts = report.halted and index == stop - 1
            item = FinishedItem(values=own, events=self._events.pop(index, ()), drawn=drawn, halts=halts)
            self._keeping.put(packet, index, item)
