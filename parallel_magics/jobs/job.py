"""The `Job` class, which starts, drives, stops and resumes every kind of job."""

import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from parallel_magics.errors import Failure, OutOfMemory, ParallelError, add_note, hide_our_frames, warn
from parallel_magics.jobs import backoff, failures, latest
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.ledger import Counts, Ledger, ResultRange
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.reporting.progress import Progress
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.jobs.reporting.status import Status
from parallel_magics.jobs.run import Kind, Run, RunSpec, Setback
from parallel_magics.jobs.state import JobEvent, JobState, Life
from parallel_magics.options import Options
from parallel_magics.pool.interrupts import DelayedInterrupts, Uninterrupted
from parallel_magics.telemetry.text import duration
from parallel_magics.worker import resident

T = TypeVar("T")

_LOOK_SECONDS = 2.0  # how long to wait for the lock; longer than another thread's `stop_if_requested` holds it
_CAUSES = {KeyboardInterrupt: JobEvent.INTERRUPT, GeneratorExit: JobEvent.DROP, CancelledError: JobEvent.CANCEL}


class Job:
    """One map, stream, loop or series of calls, from the call to its last result.

    Its consumer takes the results, a run on some backend makes them, and its ledger records the state of each item. The
    ledger outlives a stop: a resume rewinds it to the unfinished items, and starts another run.

    The public members are `results`, `failures`, `resume`, `cancel`, `wait`, `plot` and, for a background cell, `peek`.
    Everything else is internal.
    """

    def __init__(self, consumer: Consumer, options: Options) -> None:
        self.consumer, self.options, self.ledger = consumer, options, Ledger()
        self._last_started_options = options  # the last that started a run, so that a resume's bad options do not stick
        self.life = Life()  # the job's state, and the cause of any stop
        self.run: Run | None = None
        self._wound_up: Run | None = None  # the run, once `_wind_up` has been called for it
        self._released: Run | None = None  # the run, once it has been closed
        self.refusal: str | None = None  # the message that says why the job cannot be resumed, if it cannot
        self._status: Status | None = None
        self._driven_seconds = 0.0  # the kernel's time on this job that is not yet in the cell's report
        self._request: BaseException | None = None  # the error to stop with, which any thread may set
        self._has_shared = False  # workers or threads have run items since the cell's report was last updated
        self._life_lock = threading.RLock()
        self._turn = threading.Lock()  # held by the thread that drives the job
        self._context = contextvars.copy_context()  # tells Jupyter which cell the job's output belongs to

    @property
    def results(self) -> dict[int, Any]:
        """The values of the items that have finished, by index."""
        self.stop_if_requested(catch_up=True)
        return self.consumer.results(self)

    @property
    def failures(self) -> list[Failure]:
        """The items that have failed, in input order."""
        self.stop_if_requested(catch_up=True)
        return self.ledger.listed_failures()

    def resume(self, **options: Any) -> Any:
        """Run what has not finished, with today's definitions, and return what the call would have.

        The options are those of `pm.map`. Those that you leave out stay as they were::

            pm.last_job().resume(timeout=60, errors="continue")
        """
        try:
            with DelayedInterrupts(guards_state=False):
                return self.go_on(self._last_started_options.updated(options))
        except BaseException as error:
            hide_our_frames(error)
            raise

    def cancel(self) -> None:
        """Stop the job, as the sidebar's button does. What has finished is kept, and `resume` runs the rest."""
        self._cancel("by `cancel()`")
        self.stop_if_requested()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the job has ended. Raises `TimeoutError` after so many seconds.

        For a background cell it also applies the cell's results, and raises its error.
        """
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        while not self.life.is_over:
            if self.consumer.kind is Kind.STREAM:
                raise ParallelError("A stream goes on only as it is read. Loop over it, or call list() on it.")
            if time.perf_counter() > deadline:
                raise TimeoutError(f"{self.consumer.label} is still running after {timeout:g} s.")
            time.sleep(0.02)

    def peek(self, name: str) -> Any:
        """A copy of a background cell's variable, as that cell has it now. It does not wait for the cell."""
        raise ParallelError(f"`peek` is for a cell with --background, and this job is {self.consumer.label}.")

    def plot(self) -> Any:
        """A plotly figure of which worker ran what, and when."""
        return self.ledger.timeline.figure(self.consumer.label)

    def __dir__(self) -> list[str]:
        return ["cancel", "failures", "plot", "results", "resume", "wait"]

    def __repr__(self) -> str:
        self.stop_if_requested(catch_up=True)
        done, failed, *_ = self.counts()
        return f"<Job {self.consumer.label}: {self.life.word}, {done:,} done, {failed:,} failed>"

    def counts(self) -> Counts:
        """Return the counts that the progress bar, the closing line and the monitor all show. Safe in any thread."""
        ledger, run, pending = self.ledger, self.run, self.consumer.pending()
        waiting = ledger.waiting if self.consumer.kind is Kind.LOOP and self.life.is_over else 0
        done, failed = ledger.done - waiting, ledger.failed
        total = ledger.total if pending is None else done + failed + pending
        if run and (applied := self.consumer.applied()) is not None:
            done += max(0, applied - ledger.position) - ledger.waiting
        elif run:
            done += run.unread
        return Counts(done=done, failed=failed, total=total, waiting=0 if self.refusal else waiting, kept=ledger.kept)

    @property
    def is_spent(self) -> bool:
        """Whether the job has finished, and a resume would have nothing to do."""
        return self.life.state is JobState.FINISHED and not self.consumer.has_work_left(self.ledger)

    def _on(self, event: JobEvent) -> None:
        """Move the job to the state that follows `event`. Safe in any thread."""
        with self._life_lock:
            self.life = self.life.after(event)

    def check_resumable(self) -> None:
        """Raise `ParallelError` if the job cannot be resumed now. A stream that waits for its reader can be."""
        self.stop_if_requested()
        if self.refusal:
            raise ParallelError(self.refusal)
        if not self.life.is_over:
            if self.consumer.kind is not Kind.STREAM or not self._turn.acquire(timeout=_LOOK_SECONDS):
                raise ParallelError("This job is still running.")
            self._turn.release()

    def go_on(self, options: Options) -> Any:
        """Resume the job with these options, and return what the original call would have."""
        self.check_resumable()
        if (pause := self.ledger.paused_until - time.perf_counter()) > backoff.LONGEST_PAUSE:
            self.ledger.paused_until = 0.0
            words = f"The server has asked for a pause, of which {duration(min(pause, 1e9))} are left."
            raise ParallelError(f"{words} To go on even so, resume once more.")
        if self.is_spent:
            print(f"Nothing is left to run: {self.consumer.label} had finished.", file=sys.stderr)
        elif options != self.options and not self.life.is_over:  # a stream that waits for its reader
            self.drive(lambda: self.end(JobEvent.INTERRUPT))
        self.options = options
        return self.consumer.deliver(self)

    def drive(self, work: Callable[[], T]) -> T:
        """Call `work` as the one thread that drives the job. If it raises, stop the job and raise the error again."""
        with DelayedInterrupts(), self._turn:
            began = time.perf_counter()
            try:
                return work()
            except BaseException as error:
                self.stop(error)
                raise
            finally:
                self._tell_report(time.perf_counter() - began)
                if self.life.is_over:  # make it the last job, even if its input or consumer has run others since
                    latest.note(self)

    def _tell_report(self, seconds: float) -> None:
        """Count the kernel's time on this job. At its end, add that to the cell's report if it ran in parallel.

        `%parallel report` uses it to work out how much time the workers have saved.
        """
        self._driven_seconds += seconds
        if self.life.is_over:
            if self._has_shared and (cell := rows.of_cell()):
                cell.waited_seconds += self._driven_seconds
            self._driven_seconds, self._has_shared = 0.0, False

    def complete(self) -> None:
        """Run the job to its end, passing each range of results to the consumer as it arrives."""

        def work() -> None:
            self.open()
            while result_range := self.next_range():
                self.consumer.take(self.current_run(), result_range)
            self.end(JobEvent.FINISH)

        self.drive(work)

    def next_range(self) -> ResultRange | None:
        """Wait for the next finished items, or return None at the end. After a setback, start another run."""
        while not (result_range := (run := self.current_run()).next_range()):
            if run.setback is None or run is self._wound_up or not self._follow(run, run.setback):
                return None
        return result_range

    def _follow(self, run: Run, setback: Setback) -> bool:
        """Discard the unused results of a run after its setback, and start the next run.

        Return False if the consumer wants no further run.
        """
        run.halt(hurried=False)
        if action := run.lasting_action:
            raise failures.too_late(setback, action, self.ledger.position, run.delivery)
        self._wind_up(run, None, hurried=False)
        if run.keeping and not setback.is_about_speed:
            run.keeping.take_back(all_items=not setback.workers_can_retry)
        self._release(run)
        run.output.expect_again(self.ledger.position)
        self.ledger.take_back()
        if not self.consumer.learn(setback, self.ledger):
            return False
        self.status.renew()
        self._start_or_close(self.prepare(), run)
        return True

    def open(self) -> Run:
        """Return the current run, first starting or resuming the job if there is none. Call this inside `drive`."""
        if self.run:
            return self.run
        resumed = self.life.is_over
        with Uninterrupted():
            if resumed:
                self._request, self._context = None, contextvars.copy_context()
                self._on(JobEvent.RESUME)
                self._status = Status(self, self._status)
            self._announce()
        self._start_or_close(run := self.prepare(), rewinds=resumed)
        return run

    def _start_or_close(self, run: Run, earlier: Run | None = None, rewinds: bool = False) -> None:
        """Start the run, or close it if that fails. With `rewinds`, first go back to the unfinished items."""
        try:
            if rewinds:
                if self.ledger.feed.ignore_edits():
                    warn(failures.input_edited())
                self.consumer.rewind(self.ledger)
            self.start(run, earlier)
        finally:
            if self.run is not run:
                run.close()

    def _announce(self) -> None:
        """Make this the last job, and show it in the monitor."""
        latest.note(self)
        self.status.post(self)
        publisher.ring()

    @property
    def status(self) -> Status:
        """What the monitor shows of the job. It is made anew at each start and resume."""
        self._status = self._status or Status(self, None)
        return self._status

    def prepare(self) -> Run:
        """Open the input if that has not been done, and have the consumer create a run."""
        resident.begin_period()
        resident.is_kept = resident.is_kept if resident.identity else bool(self.options.keep)
        if not self.ledger.has_input:
            self.ledger.feed = self.consumer.open_input()
        return self.consumer.prepare(RunSpec(id=self.status.id, ledger=self.ledger, options=self.options))

    def start(self, run: Run, earlier: Run | None = None) -> None:
        """Make `run` the job's current run. If it follows an `earlier` one, it continues that one's progress bar."""
        if earlier:
            run.progress = earlier.progress
            run.progress.note_change(earlier.where)
        else:
            self.status.start(self)
            label, status, shows = self.consumer.label, self.status, self.options.progress
            run.progress = Progress(label, self.counts, status.row, status.speed, shows, run.delivery.bars)
        self._run_began = time.perf_counter(), self.ledger.done - self.ledger.kept
        self.consumer.begin(run)
        with Uninterrupted():
            self.run, self._last_started_options, self._wound_up = run, self.options, None
            if not earlier:
                self._on(JobEvent.START)
        if self._request:
            run.abort(self._request)

    def current_run(self) -> Run:
        """Return the current run. If there is none, raise what stopped the stream while its reader was away."""
        if self.run is None:
            raise self._request or ParallelError("This stream has stopped. Go on with pm.last_job().resume().")
        return self.run

    def stop(self, error: BaseException) -> None:
        """End the job because of `error`, unless it is already over. Only the thread that drives it may call this."""
        if self.life.is_over:
            return
        failures.name_limit(error)
        try:
            self.end(_cause_of(error), error)
        finally:
            if isinstance(error, OutOfMemory) and self.consumer.kind is not Kind.CALLS:
                self._let_go()
                add_note(error, failures.LET_GO)

    def _let_go(self) -> None:
        """Free all results after the kernel has run out of memory. Keeping them would leave it unusable."""
        self.refusal = f"This job ran the kernel out of memory. {failures.LET_GO}"
        self.ledger.ranges.clear()
        self.ledger.release()
        self.consumer.let_go()

    def give_up(self, error: BaseException) -> None:
        """Stop the job for an error raised outside `drive`, such as an interrupt. It still becomes the last job."""
        if self.life.state is JobState.PREPARING:
            self._announce()
        self.drive(lambda: self.stop(error))

    def stop_unseen(self) -> None:
        """Mark a job that has not begun as stopped, without showing it in the monitor.

        This lets a loop that has stopped in another process be resumed in this one.
        """
        self._on(JobEvent.INTERRUPT)
        self._close(JobEvent.SETTLE)

    def cancel_from_monitor(self) -> None:
        """Stop the job for the monitor's Cancel button, with an error that says so."""
        self._cancel(failures.FROM_MONITOR)

    def _cancel(self, how: str) -> None:
        """Ask the job to stop and abort its run, from any thread. `how` goes in the error's message."""
        self.ask_to_stop(JobEvent.CANCEL, failures.cancelled(self.consumer.kind, how, self.consumer.can_resume))
        if (run := self.run) and (request := self._request):
            run.abort(request)

    def ask_to_stop(self, cause: JobEvent, error: BaseException) -> None:
        """Request a stop, from any thread. The driving thread ends the job, or else `stop_if_requested` does."""
        with self._life_lock:
            if not self.life.is_over:
                self._request = self._request or error
                self._on(cause)

    def stop_if_requested(self, catch_up: bool = False) -> None:
        """End an idle stream that has been asked to stop. With `catch_up`, first collect its finished items.

        No thread drives a stream while its reader does something else, so any thread that inspects it calls this.
        """
        if self.consumer.kind is not Kind.STREAM or not self.run or not self._turn.acquire(blocking=False):
            return
        try:
            if run := self.run:
                if catch_up:
                    self._context.run(run.catch_up)
                if error := self._request or run.aborted:
                    self._request = error
                    self._context.run(self.end, _cause_of(error), error, hurried=True)
        finally:
            self._turn.release()

    def end(self, event: JobEvent, error: BaseException | None = None, hurried: bool = False) -> None:
        """Finish the job, or stop it with `event` as the cause. The job is over afterwards, even if this raises."""
        run = self.run
        try:
            if event is not JobEvent.FINISH:
                self._on(event)
            if run and run is not self._wound_up:
                self._wind_up(run, error, hurried or event is JobEvent.INTERRUPT)
        except BaseException as later:
            self._on(event := _cause_of(later))
            raise
        finally:
            self._close(JobEvent.FINISH if event is JobEvent.FINISH else JobEvent.SETTLE)
            if run:
                run.progress.close(self.life, run, run.setback.why if run.setback and event is JobEvent.FINISH else "")
        if error or self.ledger.failures:
            self._report(error, lasted=run is not None and run.progress.lasted)

    def _wind_up(self, run: Run, error: BaseException | None, hurried: bool) -> None:
        """Halt the run's items and notify the consumer. For `Kind.CALLS`, or if waiting is unsafe, only notify."""
        self._wound_up = run
        if self.consumer.kind is Kind.CALLS or not run.may_wait:
            self.consumer.wind_up(run, error)
            return
        try:
            run.halt(hurried)
        finally:
            self.consumer.wind_up(run, error)
        run.finish()

    def _release(self, run: Run) -> None:
        """Close the run and its store, unless that has been done."""
        if run is not self._released:
            with Uninterrupted():
                self._released = run
                self._count_work(run)
                run.close()
                if run.keeping:
                    run.keeping.close()

    def _count_work(self, run: Run) -> None:
        """Add the time of an ended run's items to the running cell's report.

        All the time of a run in the kernel counts as the user's own code, and not as waiting.
        """
        began, before = self._run_began
        if run.item_seconds and (cell := rows.of_cell()):
            self._has_shared = True
            cell.shared_seconds += run.mean_seconds * max(0, self.ledger.consumed - self.ledger.kept - before)
        self._driven_seconds -= run.own_seconds if run.item_seconds else time.perf_counter() - began

    def _close(self, event: JobEvent) -> None:
        """Release the run, move the job to its final state, and update the ledger and the monitor."""
        may_wait = self.run is None or self.run.may_wait
        with Uninterrupted():
            try:
                if self.run:
                    self._release(self.run)
            finally:
                self.run = self._wound_up = self._released = None
                self._on(event)
                self.consumer.on_end(self)
                self.status.withdraw()
                if self.is_spent or self.refusal:  # the last job need not keep its input alive
                    self.ledger.release()
                else:
                    self.ledger.pause()
        if self.consumer.kind is Kind.CALLS or not may_wait:
            publisher.ring()
        else:
            publisher.tell_of_end(self.status.row.id)

    def _report(self, error: BaseException | None, lasted: bool) -> None:
        """Print the failures of a finished job, or add advice on resuming to the error that stopped it."""
        ledger, kind = self.ledger, self.consumer.kind
        if kind is Kind.CALLS:
            return
        if self.life.state is JobState.FINISHED and ledger.failures:
            failures.list_failures(self.consumer.label, ledger.listed_failures(), self.counts(), kind)
        elif self.refusal:
            return
        elif isinstance(error, KeyboardInterrupt) or any(each.error is error for each in ledger.failures.values()):
            failures.advise_resume(error, self.counts(), kind, lasted)


def _cause_of(error: BaseException) -> JobEvent:
    """Return the event by which this error stops a job: an interrupt, a drop, a cancel or a failure."""
    return _CAUSES.get(type(error), JobEvent.FAIL)
