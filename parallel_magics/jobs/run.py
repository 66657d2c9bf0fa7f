"""The base class of all backends' runs, which decides the order of results and what happens after a failure."""

import abc
import enum
import heapq
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import (
    CannotSend,
    Failure,
    OutOfMemory,
    ParallelError,
    add_note,
    describe_item,
    headline,
    hide_our_frames,
)
from parallel_magics.jobs import backoff
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.reporting.output import Output, output_limit
from parallel_magics.jobs.reporting.progress import Progress
from parallel_magics.jobs.reporting.timeline import Span
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping
from parallel_magics.jobs.throttle import Throttle
from parallel_magics.options import Options, flags_as_keywords
from parallel_magics.pool import interrupts
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.text import duration, glance

_LONGEST_NAP = 0.1  # seconds that a run may sleep without updating the progress bar


class Kind(enum.Enum):
    """The kinds of consumer, where a job or its messages must tell them apart."""

    MAP = "It returns all results at once."
    STREAM = "It yields results, and nobody drives it while its reader is elsewhere."
    LOOP = "It applies iterations to the notebook. One that has not been applied does not count as done."
    CALLS = "A thread of ours drives it, for a `Pool`, an `Executor` or joblib. It is never the last job."


class RunSpec(NamedTuple):
    """What a job gives each of its runs."""

    id: int  # identifies the run to the monitor and the workers
    ledger: Ledger
    options: Options


class Setback(NamedTuple):
    """Why a run ends early, and leaves the rest of its job's items to another run."""

    why: str  # a clause, such as "each item changes `log`"
    advice: str = ""  # a sentence
    variable: str | None = None  # workers can still run the rest, if the statements that use this are ordered
    is_about_speed: bool = False  # nothing was wrong with the results
    workers_can_retry: bool = False  # the next run uses the same workers, with what the job has learnt
    failed: int | None = None  # an item that failed in a worker; `why` is true only if it succeeds in the kernel

    @classmethod
    def of(cls, error: BaseException) -> "Setback":
        """Make a setback from an error. The first sentence of its message is the cause, and the rest is advice."""
        why, *advice = re.split(r"\.\s+|\n", str(error).strip(), maxsplit=1)
        return cls(why[:1].lower() + why[1:].rstrip("."), " ".join("".join(advice).split()))


class Flight(NamedTuple):
    """An item that is running in one of the kernel's threads or asyncio tasks."""

    index: int  # type: ignore[assignment]
    item: Any
    seconds: float
    frames: list[Frame]


@dataclass(kw_only=True)
class Delivery:
    """How a consumer wants its results."""

    kind: Kind
    ordered: bool  # results come in input order, and items before a failure finish first
    window: int | None = None  # the most items that may be taken from the input and not yet consumed
    shows_output: bool = False  # the consumer itself shows the output of finished items
    # The earliest item's output is shown while it runs, until it has produced more than this many values.
    live_offset: float = math.inf
    bars: list[Any] = field(default_factory=list)  # the user's own tqdm bars, which take the place of ours
    on_wait: Callable[[], object] = do_nothing  # called each time that the run is about to wait for an item
    on_failure: Callable[[], object] = do_nothing  # called just before an item's error is raised; may raise another
    takes_keywords: bool = True  # the user gives options to a function, and not as a magic's flags

    def spell(self, advice: str) -> str:
        """Return advice that names flags, with those options spelt as the user gives them to this job."""
        return flags_as_keywords(advice) if self.takes_keywords else advice


class Run(abc.ABC):
    """One stretch of a job on one backend, from its start or a resume until it stops or finishes.

    Each backend is a subclass. It takes items through the ledger, and either adds their results or calls `fail`.
    """

    pool: int | None = None  # the pool's number, for the monitor
    progress: Progress  # the job sets it when the run starts
    keeping: Keeping | None = None

    def __init__(self, spec: RunSpec, delivery: Delivery) -> None:
        self.ledger, self.feed, self.options, self.delivery = spec.ledger, spec.ledger.feed, spec.options, delivery
        self.output = Output(output_limit(), self.ledger.output)
        self.end: float = math.inf  # no item from here on is wanted
        self.error: BaseException | None = None  # raised when the job reaches `end`
        self.failure: Failure | None = None  # set if `error` is an item's failure
        self.own_seconds = 0.0  # time that the consumer has spent on the user's own statements
        self.opening = 0.0  # seconds that the kernel has spent unpickling results
        self.setback: Setback | None = None  # set if the items from `end` on are left to another run
        self.throttle = Throttle(spec.options.rate, self.ledger.paused_until)
        self._aborted: BaseException | None = None
        self._resting: list[tuple[float, int, int]] = []  # a heap of delayed retries: (due time, index, attempt)

    @property
    @abc.abstractmethod
    def where(self) -> str:
        """A phrase for the closing line that says where the items ran, such as "on 2 workers"."""

    @abc.abstractmethod
    def _advance(self) -> None:
        """Add finished items to the ledger and start further ones, without blocking."""

    @abc.abstractmethod
    def _wait(self) -> None:
        """Block until an item may have ended, for at most about a tenth of a second."""

    @abc.abstractmethod
    def _retry(self, items: range, attempt: int) -> None:
        """Run these items again, each by itself."""

    def _redo(self, items: range, attempt: int) -> None:
        """Discard the attempts of these items and run them again, although they are not known to be at fault."""
        self._retry(items, attempt)

    def _cancel(self, first: int) -> None:  # noqa: B027
        """Stop the items from `first` on, without blocking."""

    def halt(self, hurried: bool) -> None:  # noqa: B027
        """Stop the running items, and add the finished ones to the ledger. `hurried` means that a user is waiting."""

    def close(self) -> None:  # noqa: B027
        """Free the backend's resources, without blocking. The job calls this however the run ends."""

    def catch_up(self) -> None:  # noqa: B027
        """Add newly finished items to the ledger, without starting any.

        A run does so when it must be up to date and should take on no more work, as when it halts.
        """

    def keep_in(self, keeping: Keeping) -> None:
        """Attach a store to this run, before it starts.

        The backend must then pass each packet to `Keeping.sift`, and each finished item to `Keeping.put`.
        """
        self.keeping, keeping.on_kept = keeping, self._on_kept

    def _on_kept(self, index: int, item: FinishedItem) -> None:
        """Replay the output of an item that was found in the store, and stop after it if it ended the loop."""
        self.output.add(item.events)
        if item.halts:
            self.stop(index + 1, None)

    @property
    def kept_remark(self) -> str:
        """The closing line's text about the store. If there is any, the line is shown even after a short job."""
        return self.keeping.remark if self.keeping else ""

    @property
    def may_wait(self) -> bool:
        """Whether it is safe to block.

        It is not while the garbage collector, which may drop a stream, has interrupted the backend's own code.
        """
        return True

    @property
    def is_next_in_doubt(self) -> bool:
        """Whether the earliest running item may work on wrong data, so that its output must wait for its check."""
        return False

    @property
    def is_unproven(self) -> bool:
        """Whether the first item may still have to run again, so output that would show twice must be held back."""
        return False

    @property
    def unread(self) -> int:
        """How many items have finished and are not yet in the ledger. Safe in any thread.

        The job adds them to the count that it shows, so that progress is seen while its consumer is busy.
        """
        return 0

    @property
    def item_seconds(self) -> float:
        """The usual time of an item, or 0 if it is not known."""
        return 0.0

    @property
    def mean_seconds(self) -> float:
        """The average time that an item would have taken in plain Python.

        `%parallel report` adds these up, to say how much of a cell's work the workers have done.
        """
        return self.item_seconds

    @property
    def in_flight(self) -> int | None:
        """How many calls are running in threads or asyncio tasks, or None for other backends. Safe in any thread."""
        return None

    def flights(self, stalled: bool) -> Iterator[Flight]:
        """Yield the running calls, oldest first, or with `stalled` only the overdue ones. Safe in any thread.

        They are listed by `%workers stacks`, and in the reports of calls that have stalled.
        """
        return iter(())

    @property
    def hint(self) -> str:
        """Text to show at the end of the progress bar."""
        return ""

    @property
    def is_held(self) -> bool:
        """Whether a retry's delay, the rate or a server's pause is holding items back.

        The run then has something to wait for, even if no item is running.
        """
        return bool(self._resting or self.throttle.wait)

    @property
    def nap(self) -> float:
        """The seconds that the run may sleep if no item ends."""
        until_retry = self._resting[0][0] - time.perf_counter() if self._resting else math.inf
        return max(0, min(_LONGEST_NAP, until_retry, self.throttle.wait or math.inf))

    @property
    def remark(self) -> str:
        """Text to add at the end of the closing line."""
        return ""

    @property
    def always_shows_summary(self) -> bool:
        """Whether the closing line, with `remark`, is shown even after a short job."""
        return self.delivery.kind is Kind.LOOP

    @property
    def lasting_action(self) -> str | None:
        """A description of an unconsumed item's side effect that must not be repeated, or None."""
        return None

    @property
    def aborted(self) -> BaseException | None:
        """The error that has ended the run from outside, if any. Safe in any thread."""
        return self._aborted

    def abort(self, error: BaseException) -> None:
        """End the run with `error`. Any thread may call this."""
        self._aborted = error

    def is_cancel(self, error: BaseException) -> bool:
        """Return whether an item has raised only because Cancel stopped both this run and a job inside the item."""
        return self._aborted is not None and isinstance(error, ParallelError)

    def raise_if_cancel(self, error: BaseException) -> None:
        """Replace an inner job's cancel with this run's own, whose message says how to resume."""
        if self.is_cancel(error):
            raise self.aborted or error from None

    def next_range(self) -> ResultRange | None:
        """Wait for the next finished items, which the consumer must pass to `consume`. Return None after the last.

        If an error has stopped the job, raise it once the results that come before it have been taken.
        """
        ledger = self.ledger
        while self.error or self._aborted or ledger.ranges or not self.is_over():
            self.attend()
            if result_range := self.ready_range():
                return result_range
            if self.is_over():
                if self.failure and self.failure.error is self.error:
                    self.delivery.on_failure()
                if self.error is not None:
                    raise self.error
                return None
            if ledger.position in ledger.output and not self.is_next_in_doubt:
                self.progress.make_way()
                self.output.show_live(ledger.position, self.delivery.live_offset, self.is_unproven)
            self.delivery.on_wait()
            self._wait()
        return None

    def ready_range(self) -> ResultRange | None:
        """Return the next range of results that the consumer may take, unpickled, or None. Do not block."""
        ledger, delivery = self.ledger, self.delivery
        while True:
            if delivery.ordered:
                result_range = ledger.ranges.get(ledger.position) if ledger.position < self.end else None
            else:
                result_range = None if self.error or self.setback else next(iter(ledger.ranges.values()), None)
            if result_range is None or self._open(result_range):
                break
        if result_range and ledger.output:
            self.progress.make_way()
            if result_range.start == ledger.position and not delivery.shows_output:
                self.output.show_before(result_range.stop)
        return result_range

    def _open(self, result_range: ResultRange) -> bool:
        """Unpickle a range's results, and return whether that worked. If not, its items are run again or fail."""
        if result_range.packet:
            self.feed.refresh(result_range.packet)
        try:
            started = time.perf_counter()
            self.ledger.open(result_range)
            self.opening += time.perf_counter() - started
        except MemoryError as error:
            words = f"The kernel has no room for further results: {headline(error)}."
            raise OutOfMemory(f"{words}\n{system.limits.behind(words)}".strip()) from None
        except (Exception, SystemExit) as trouble:
            self._on_unopened(result_range, trouble)
            return False
        return True

    def consume(self, result_range: ResultRange) -> None:
        """Mark a range as consumed, and show the output that is now due."""
        self.ledger.consume(result_range)
        if self.ledger.output and not self.delivery.shows_output:
            self.output.show_before(self.ledger.position)

    def attend(self) -> None:
        """Keep the run going without blocking: handle aborts and due retries, collect results and start items."""
        interrupts.checkpoint()
        if self._aborted:
            self.stop(self.ledger.position, self._aborted)
        while self._resting and self._resting[0][0] <= time.perf_counter():
            _, index, attempt = heapq.heappop(self._resting)
            self._retry(range(index, index + 1), attempt)
        self._advance()
        if self.keeping:
            self.keeping.attend()
        if self.feed.ended and self.feed.error is not None and not (self.error or self.setback):
            self._on_feed_error()
        self.progress.update(self)

    def poll(self) -> None:
        """Check for news from the backend, and `attend`. A consumer calls this now and then during slow work."""
        self.attend()

    def chart_stopped(self, worker: int, index: int, began: float) -> None:
        """Add to the timeline an item that was still running when the job stopped."""
        if self.ledger.is_open(index) and not self.ledger.is_consumed(index):
            text = glance(self.ledger.packet_of(index).item(index))
            self.ledger.timeline.add(Span(worker, began, time.perf_counter(), index, 1, text, "stopped"))

    def is_over(self) -> bool:
        """Return whether the run has no further results to deliver."""
        if (self.error is not None and not self.delivery.ordered) or self.ledger.position >= self.end:
            return True
        return self.feed.ended and self.feed.error is None and self.ledger.position >= self.feed.taken

    def tell(self, words: str) -> None:
        """Print a message to stderr, after erasing any progress bar on the terminal."""
        self.progress.make_way()
        print(words, file=sys.stderr, flush=True)

    def stop(self, index: int, error: BaseException | None, failure: Failure | None = None) -> None:
        """Stop the run before item `index`, where `error`, if any, is raised.

        Of several stops, the one with the lowest index wins. With unordered results, the first error seen wins.
        """
        sooner = index < self.end or (error is None and index == self.end)
        if sooner and (self.delivery.ordered or not self.error):
            self.error, self.failure, self.end, self.setback = error, failure, index, None
            self._cancel(index if self.delivery.ordered else 0)

    def set_back(self, setback: Setback, index: int) -> None:
        """Leave the items from `index` on to another run, unless the job ends sooner. Their attempts are discarded."""
        index = index if self.delivery.ordered else self.ledger.position
        if self._aborted is None and (index < self.end or (index == self.end and self.failure)):
            self.error = None
            Run.stop(self, index, None)
            self.setback = setback

    def wind_down(self, setback: Setback) -> None:
        """Finish the items that have been sent, so that none runs twice, and leave the others to another run."""
        if self.end == math.inf and not self.feed.ended:
            self.set_back(setback, self.feed.taken)

    def fail(self, index: int, error: BaseException, attempt: int) -> None:
        """Handle an item's failure as the options say: retry it, record it and continue, or stop the job."""
        if index >= self.end and self.delivery.ordered:
            return
        goes_on = attempt < self.options.retries or self.options.errors == "continue"
        if asked := backoff.retry_after(error):
            self.ledger.paused_until = max(self.ledger.paused_until, time.perf_counter() + asked)
        asked = asked if goes_on else None
        if is_hopeless := (asked or 0) > backoff.LONGEST_PAUSE:
            wait = duration(min(asked or 0, 1e9))
            add_note(error, f"The server asks for a pause of {wait}, so the job has stopped. Resume it after that.")
        elif asked:
            self.throttle.pause_for(asked)
        if attempt < self.options.retries and not is_hopeless:
            self.ledger.retries += 1
            if delay := 0 if asked else backoff.delay(error, attempt):
                heapq.heappush(self._resting, (time.perf_counter() + delay, index, attempt + 1))
            else:
                self._retry(range(index, index + 1), attempt + 1)
            return
        if attempt:
            add_note(error, f"It was tried {attempt + 1} times.")
        packet = self.ledger.packet_of(index)
        failure = Failure(index=index, item=self.feed.as_taken(packet, index), error=error)
        if self.options.errors == "continue" and not is_hopeless:
            self.ledger.let_pass(failure, packet)
        else:
            self.stop(index, error, failure)
            if not self.delivery.ordered:
                self.ledger.failures[index] = failure

    def finish(self) -> None:
        """Record the failure that stopped the job, if the consumer has reached it, and print the store's messages.

        The job calls this after `halt`.
        """
        if self.failure and (not self.delivery.ordered or self.end == self.ledger.position):
            self.ledger.failures[self.failure.index] = self.failure
            self.output.show_before(self.failure.index + 1)
        for words in self.keeping.finish() if self.keeping else ():
            self.tell(words)

    def _on_feed_error(self) -> None:
        """Handle an item that cannot be sent, or an input that has raised. Earlier items finish before a stop."""
        feed = self.feed
        assert feed.error is not None
        failure = Failure(index=feed.taken, item=next(iter(feed.unsent), None), error=feed.error)
        with interrupts.Uninterrupted():
            if self.options.errors == "continue" and feed.pass_error():
                self.ledger.let_pass(failure, None)
            elif self.ledger.position >= feed.taken:
                self.stop(feed.taken, failure.error, failure if feed.unsent else None)

    def _on_unopened(self, result_range: ResultRange, trouble: BaseException) -> None:
        """Handle results that the kernel cannot unpickle.

        A range of several items is run again one item at a time, to find the culprit. A single item fails.
        """
        self.ledger.discard(result_range)
        if result_range.stop - result_range.start > 1:
            for index in range(result_range.start, result_range.stop):
                self.ledger.output.pop(index, None)
            self._redo(range(result_range.start, result_range.stop), result_range.attempt)
            return
        name = describe_item(result_range.start, self.ledger.packet_of(result_range.start).item(result_range.start))
        error = CannotSend(
            f"The result of {name} cannot be unpickled in the kernel: {headline(trouble)}\nReturn plain data instead."
        )
        hide_our_frames(trouble)
        error.__cause__ = trouble
        self.fail(result_range.start, error, result_range.attempt)
