"""Shows the progress of a found loop that runs in the kernel, once jobs have run inside it."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from parallel_magics.jobs.input import sources
from parallel_magics.jobs.ledger import Counts
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.reporting.progress import Progress
from parallel_magics.jobs.reporting.speed import Speed
from parallel_magics.jobs.state import Event, Life, State
from parallel_magics.loops.places.trial import Trial


class OuterLoop:
    """One entry into a loop that is plain Python. Its count is read off its iterator, so the loop pays nothing."""

    is_job = False

    def __init__(
        self, row: rows.MonitorRow, label: str, iterator: Iterator[Any], total: int | None, trial: Trial, shows: bool
    ) -> None:
        self.label, self._row, self._iterator, self._total, self._trial = label, row, iterator, total, trial
        self._started, self._speed, self._jobs_before = time.perf_counter(), Speed(0), row.inner_jobs
        self._has_ended = self.is_cancelled = False
        self._lock = threading.Lock()  # the sampler's thread updates the bar too
        self._progress = Progress(label, self.counts, row, self._speed, shows, [])
        row.add(self)

    @property
    def _is_shown(self) -> bool:
        return self._row.inner_jobs > self._jobs_before and self._row.outermost is self

    def counts(self) -> Counts:
        left = None if self._total is None else sources.length_of(self._iterator, self._iterator)
        is_known = left is not None and not hasattr(self._iterator, "__len__")
        done = (self._total or 0) - (left or 0) - (not self._has_ended) if is_known else 0
        return Counts(done=max(done, self._trial.done), failed=0, total=self._total)

    def entry(self) -> dict[str, Any]:
        done, _, total, *_ = self.counts()
        figures = {"done": done, "total": total, "speed": self._speed.update(done)}
        return rows.blank_entry(self.label, self._started) | figures

    def show_progress(self) -> None:
        with self._lock:
            if self._is_shown:
                self._progress.update(None)

    def cancel(self) -> None:
        """The loop's hook raises when it is next called. Jobs inside the loop are cancelled by themselves."""
        self.is_cancelled = True

    def close(self, has_ended: bool) -> None:
        """Call it when Python leaves the loop: because its input `has_ended`, or by `break` or an error."""
        with self._lock:
            self._has_ended, last = has_ended, None
            life = (
                Life(State.FINISHED)
                if has_ended
                else Life(State.STOPPED, Event.CANCEL if self.is_cancelled else Event.DROP)
            )
            if self._is_shown:
                last = self.entry() | {"state": life.word, "ended": time.perf_counter()}
            self._row.remove(self, last)
            if last:
                self._progress.close(life, None)
            del self._progress  # it holds this object
