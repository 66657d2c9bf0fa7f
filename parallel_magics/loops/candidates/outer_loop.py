"""Shows the progress of a candidate loop that runs in the kernel, once jobs have run inside it."""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from parallel_magics.jobs import failures
from parallel_magics.jobs.ledger import Counts
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.reporting.progress import Progress
from parallel_magics.jobs.reporting.speed import Speed
from parallel_magics.jobs.run import Kind
from parallel_magics.jobs.state import JobEvent, JobState, Life
from parallel_magics.loops.candidates.warm_up import WarmUp

_SLOW_ITEM = 1e-4  # seconds; quicker items are not counted one by one


class OuterLoop:
    """The progress bar and monitor entry for one execution of a loop that runs as plain Python."""

    is_job = False

    def __init__(self, row: rows.MonitorRow, label: str, total: int | None, warm_up: WarmUp, shows: bool) -> None:
        self.label, self._row, self._total, self._warm_up = label, row, total, warm_up
        self._started, self._speed, self._jobs_before = time.perf_counter(), Speed(0), row.inner_jobs
        self._done, self._is_cancelled = 0, False
        self._earlier_entry = row.last  # this may be from an earlier execution of the loop, which has the same label
        self._lock = threading.Lock()  # the sampler's thread updates the bar too
        self._progress = Progress(label, self.counts, row, self._speed, shows, [])
        row.add(self)

    @property
    def _is_shown(self) -> bool:
        """Whether this is the cell's outermost loop, and a job has run inside it."""
        return self._row.inner_jobs > self._jobs_before and self._row.outermost is self

    def counts(self) -> Counts:
        return Counts(done=max(self._done, self._warm_up.done), failed=0, total=self._total)

    def counting(self, items: Iterable[Any]) -> Iterable[Any]:
        """Count these items as the loop's body finishes each, unless they are so quick that this would slow it."""
        return items if 0 < self._warm_up.each < _SLOW_ITEM else self._counted(items)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield and count the items, and raise at the next one if the loop has been cancelled."""
        self._done = max(self._done, self._warm_up.done)
        for item in items:
            if self._is_cancelled:
                raise failures.cancelled(Kind.LOOP, failures.FROM_MONITOR, can_resume=False)
            yield item
            self._done += 1

    def entry(self) -> dict[str, Any]:
        """Return this loop's figures for the monitor."""
        done, _, total, *_ = self.counts()
        figures = {"done": done, "total": total, "speed": self._speed.update(done)}
        return rows.blank_entry(self.label, self._started) | figures

    def show_progress(self) -> None:
        """Refresh the loop's bar, if it is shown. Jobs inside the loop call this, and so does the sampler's thread."""
        with self._lock:
            if self._is_shown:
                self._progress.update(None)

    def cancel(self) -> None:
        """Make the loop raise at its next item. Jobs inside the loop are cancelled separately."""
        self._is_cancelled = True

    def on_cell_end(self) -> None:
        """End the display of a loop that an error has left, which the error's traceback would keep open."""
        self.close(has_ended=False)

    def _finished_job(self) -> dict[str, Any] | None:
        """Return the last entry of this loop's own job, if it has had one and that ended without an error."""
        last = self._row.last
        is_own = last and last is not self._earlier_entry and last["label"] == self.label
        return last if last and is_own and last["state"] == "finished" else None

    def close(self, has_ended: bool) -> None:
        """End the display when Python leaves the loop: because its input `has_ended`, or by `break` or an error."""
        with self._lock:
            if self not in self._row.activities:  # the cell's end has closed it already
                return
            job = self._finished_job()
            self._done = max(self._done, job["done"] if job else 0)
            self._done, last = self._total or self._done if has_ended else self._done, None
            life = (
                Life(JobState.FINISHED)
                if has_ended
                else Life(JobState.STOPPED, JobEvent.CANCEL if self._is_cancelled else JobEvent.DROP)
            )
            # If the loop's own job has run all the remaining items, its closing line stands.
            is_shown = self._is_shown and not (job and has_ended and job["done"] == self._done)
            self._row.times_run[self.label] -= bool(job and is_shown)  # the job was part of this one execution
            # The job's entry says that it has finished, which is not true of a loop that was left early.
            if is_shown or (job and self._total and not has_ended):
                last = self.entry() | {"state": life.word, "ended": time.perf_counter()}
            self._row.remove(self, last)
            if is_shown:
                self._progress.close(life, None)
            del self._progress  # it refers back to this object, which would be a reference cycle
