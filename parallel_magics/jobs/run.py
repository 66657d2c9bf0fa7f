"""What every backend has in common: the order in which results are handed over, and what becomes of a failure."""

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
from parallel_magics.errors import CannotSend, Failure, OutOfMemory, add_note, describe_item, headline, hide_our_frames
from parallel_magics.jobs import backoff
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.reporting.output import Output, output_limit
from parallel_magics.jobs.reporting.progress import Progress
from parallel_magics.jobs.reporting.timeline import Span
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping
from parallel_magics.jobs.throttle import Throttle
from parallel_magics.options import Options
from parallel_magics.pool import interrupts
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.text import duration, glance

_LONGEST_NAP = 0.1  # without a look at the progress bar


class Kind(enum.Enum):
    """The kinds of consumer, where a job or its messages must tell them apart."""

    MAP = "It returns all results at once."
    STREAM = "It yields results, and nobody drives it while its reader is elsewhere."
    LOOP = "It applies iterations to the notebook. One that has not been applied does not count as done."
    BACKGROUND = "A thread of ours drives it, for a `Pool`, an `Executor` or joblib. It is never the last job."


class RunSpec(NamedTuple):
    """What a job gives each of its runs."""

    id: int  # by which the monitor and the workers know the run
    ledger: Ledger
    options: Options


class Setback(NamedTuple):
    """Why a run ends early, and leaves the rest of its job's items to another run."""

    why: str  # a clause, such as "each item changes `log`"
    advice: str = ""  # a sentence
    variable: str | None = None  # the rest may still be shared, if the lines that use this variable run in order
    is_about_speed: bool = False  # nothing was wrong with the results
    workers_can_retry: bool = False  # the same workers go on, with what the job has learnt
    failed: int | None = None  # the cause holds only once the kernel has run this item with no error

    @classmethod
    def of(cls, error: BaseException) -> "Setback":
        """The first sentence of the error's message is the cause, and the rest is advice."""
        why, *advice = re.split(r"\.\s+|\n", str(error).strip(), maxsplit=1)
        return cls(why[:1].lower() + why[1:].rstrip("."), " ".join("".join(advice).split()))


class Flight(NamedTuple):
    """An item that a thread or a task of the kernel is at."""

    index: int  # type: ignore[assignment]
    item: Any
    seconds: float
    frames: list[Frame]


@dataclass(kw_only=True)
class Delivery:
    """How a consumer wants its results."""

    kind: Kind
    ordered: bool  # pieces come in input order, and items before a failure finish first
    window: int | None = None
    shows_output: bool = False  # it shows the output of finished items itself
    live_offset: float = math.inf  # the earliest item's output shows at once, up to this offset
    bars: list[Any] = field(default_factory=list)
    on_wait: Callable[[], object] = do_nothing
    on_failure: Callable[[], object] = do_nothing  # just before an item's error is raised, which it may replace


class Run(abc.ABC):
    """One stretch of a job on one backend, from its start or a resume until it stops or finishes.

    A backend is a subclass. It takes items from the ledger, and for each either adds a piece there or calls `fail`.
    """

    pool: int | None = None  # its number, for the monitor
    progress: Progress  # the job sets it when the run starts
    keeping: Keeping | None = None

    def __init__(self, spec: RunSpec, delivery: Delivery) -> None:
        self.ledger, self.feed, self.options, self.delivery = spec.ledger, spec.ledger.feed, spec.options, delivery
        self.output = Output(output_limit(), self.ledger.output)
        self.end: float = math.inf  # no item from here on is wanted
        self.error: BaseException | None = None  # what ends the job there
        self.failure: Failure | None = None  # set if that is an item's doing
        self.own_seconds = 0.0  # that the consumer has spent on the user's own statements
        self.opening = 0.0  # the kernel's seconds of opening results
        self.setback: Setback | None = None  # set if the items from `end` on are left to another run
        self.throttle = Throttle(spec.options.rate, self.ledger.paused_until)
        self._aborted: BaseException | None = None
        self._resting: list[tuple[float, int, int]] = []  # a heap of when to try which item again, and its attempt

    @property
    @abc.abstractmethod
    def where(self) -> str:
        """For the closing line: "on 2 workers"."""

    @abc.abstractmethod
    def _advance(self) -> None:
        """Bring what has finished into the ledger, and start further items. It never waits."""

    @abc.abstractmethod
    def _wait(self) -> None:
        """Return when an item may have ended, and within about a tenth of a second."""

    @abc.abstractmethod
    def _retry(self, items: range, attempt: int) -> None:
        """Run these again, each by itself."""

    def _redo(self, items: range, attempt: int) -> None:
        """Throw away the tries of these items, which have not failed by their own doing, and run them again."""
        self._retry(items, attempt)

    def _cancel(self, first: int) -> None:  # noqa: B027
        """Stop the items from `first` on. It never waits."""

    def halt(self, hurried: bool) -> None:  # noqa: B027
        """Stop the items that still run, and enter what has finished. When `hurried`, a user waits for the end."""

    def close(self) -> None:  # noqa: B027
        """Free what the backend holds. It never waits, and is called however the run ends."""

    def catch_up(self) -> None:  # noqa: B027
        """Enter what has finished since the consumer last looked, and start nothing."""

    def keep_in(self, keeping: Keeping) -> None:
        """Before it starts. The backend then has each packet sifted, and puts each item that finishes."""
        self.keeping, keeping.on_kept = keeping, self._on_kept

    def _on_kept(self, index: int, item: FinishedItem) -> None:
        self.output.add(item.events)
        if item.halts:
            self.stop(index + 1, None)

    @property
    def kept_remark(self) -> str:
        """For the closing line, which it calls for even after a short job."""
        return self.keeping.remark if self.keeping else ""

    @property
    def may_wait(self) -> bool:
        """False while the garbage collector, which may drop a stream, has cut into the backend's own code."""
        return True

    @property
    def is_unproven(self) -> bool:
        """Whether its first item may yet have to run again, so that output which would show twice should wait."""
        return False

    @property
    def unread(self) -> int:
        """How many items have finished since the consumer last looked. Any thread may ask."""
        return 0

    @property
    def item_seconds(self) -> float:
        """The usual time of an item, or 0 if it is not known."""
        return 0.0

    @property
    def mean_seconds(self) -> float:
        """What an item would have taken in plain Python, on average."""
        return self.item_seconds

    @property
    def in_flight(self) -> int | None:
        """How many calls threads or tasks are making. Any thread may ask."""
        return None

    def flights(self, stalled: bool) -> Iterator[Flight]:
        """Those calls, the oldest first. Any thread may ask."""
        return iter(())

    @property
    def hint(self) -> str:
        """For the end of the progress bar."""
        return ""

    @property
    def is_held(self) -> bool:
        """Whether items wait for their time to start."""
        return bool(self._resting or self.throttle.wait)

    @property
    def nap(self) -> float:
        """For how long it may sleep, if no item ends."""
        until_retry = self._resting[0][0] - time.perf_counter() if self._resting else math.inf
        return max(0, min(_LONGEST_NAP, until_retry, self.throttle.wait or math.inf))

    @property
    def remark(self) -> str:
        """For the end of the closing line."""
        return ""

    @property
    def always_shows_summary(self) -> bool:
        """Whether the remark calls for a closing line even after a short job."""
        return self.delivery.kind is Kind.LOOP

    @property
    def lasting_action(self) -> str | None:
        """What an item that has not been handed over has done outside, if that must not be done twice."""
        return None

    @property
    def aborted(self) -> BaseException | None:
        """What has ended the run from outside. Any thread may ask."""
        return self._aborted

    def abort(self, error: BaseException) -> None:
        """End the run with `error`. Any thread may call this."""
        self._aborted = error

    def next_range(self) -> ResultRange | None:
        """Wait for finished items, which the consumer passes to `consume`. None after the last.

        It raises what has stopped the job, once the pieces that come before that have been taken.
        """
        ledger = self.ledger
        while self.error or self._aborted or ledger.pieces or not self.is_over():
            self.attend()
            if piece := self.ready_range():
                return piece
            if self.is_over():
                if self.failure and self.failure.error is self.error:
                    self.delivery.on_failure()
                if self.error is not None:
                    raise self.error
                return None
            if ledger.position in ledger.output:
                self.progress.make_way()
                self.output.show_live(ledger.position, self.delivery.live_offset, self.is_unproven)
            self.delivery.on_wait()
            self._wait()
        return None

    def ready_range(self) -> ResultRange | None:
        ledger, delivery = self.ledger, self.delivery
        while True:
            if delivery.ordered:
                piece = ledger.pieces.get(ledger.position) if ledger.position < self.end else None
            else:
                piece = None if self.error or self.setback else next(iter(ledger.pieces.values()), None)
            if piece is None or self._open(piece):
                break
        if piece and ledger.output:
            self.progress.make_way()
            if piece.start == ledger.position and not delivery.shows_output:
                self.output.show_before(piece.stop)
        return piece

    def _open(self, piece: ResultRange) -> bool:
        if piece.packet:
            self.feed.refresh(piece.packet)
        try:
            started = time.perf_counter()
            self.ledger.open(piece)
            self.opening += time.perf_counter() - started
        except MemoryError as error:
            words = f"The kernel has no room for further results: {headline(error)}."
            raise OutOfMemory(f"{words}\n{system.limits.behind(words)}".strip()) from None
        except (Exception, SystemExit) as trouble:
            self._on_unopened(piece, trouble)
            return False
        return True

    def consume(self, piece: ResultRange) -> None:
        self.ledger.consume(piece)
        if self.ledger.output and not self.delivery.shows_output:
            self.output.show_before(self.ledger.position)

    def attend(self) -> None:
        """Keep the backend fed. A consumer that spends long on one piece calls `poll` now and then."""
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
        self.attend()

    def chart_stopped(self, worker: int, index: int, began: float) -> None:
        """Add an item to the timeline that was still running when the job stopped."""
        if self.ledger.is_open(index) and not self.ledger.is_consumed(index):
            text = glance(self.ledger.packet_of(index).item(index))
            self.ledger.timeline.add(Span(worker, began, time.perf_counter(), index, 1, text, "stopped"))

    def is_over(self) -> bool:
        if (self.error is not None and not self.delivery.ordered) or self.ledger.position >= self.end:
            return True
        return self.feed.ended and self.feed.error is None and self.ledger.position >= self.feed.taken

    def tell(self, words: str) -> None:
        self.progress.make_way()
        print(words, file=sys.stderr, flush=True)

    def stop(self, index: int, error: BaseException | None, failure: Failure | None = None) -> None:
        """No item from `index` on is wanted. Of several reasons the earliest counts, or in a map the first seen."""
        sooner = index < self.end or (error is None and index == self.end)
        if sooner and (self.delivery.ordered or not self.error):
            self.error, self.failure, self.end, self.setback = error, failure, index, None
            self._cancel(index if self.delivery.ordered else 0)

    def set_back(self, setback: Setback, index: int) -> None:
        """Leave the items from `index` on to another run, unless the job ends sooner. Their tries are thrown away."""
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
        """An item has failed. By the options it is tried again, let pass, or stops the job."""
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
        """After `halt`: enter the failure that has stopped the job, if the consumer has come as far as that."""
        if self.failure and (not self.delivery.ordered or self.end == self.ledger.position):
            self.ledger.failures[self.failure.index] = self.failure
            self.output.show_before(self.failure.index + 1)
        for words in self.keeping.finish() if self.keeping else ():
            self.tell(words)

    def _on_feed_error(self) -> None:
        """An item cannot be sent, or the input has raised. In a job that stops, earlier items finish first."""
        feed = self.feed
        assert feed.error is not None
        failure = Failure(index=feed.taken, item=next(iter(feed.unsent), None), error=feed.error)
        with interrupts.Uninterrupted():
            if self.options.errors == "continue" and feed.pass_error():
                self.ledger.let_pass(failure, None)
            elif self.ledger.position >= feed.taken:
                self.stop(feed.taken, failure.error, failure if feed.unsent else None)

    def _on_unopened(self, piece: ResultRange, trouble: BaseException) -> None:
        """The kernel cannot unpickle these results."""
        self.ledger.discard(piece)
        if piece.stop - piece.start > 1:
            for index in range(piece.start, piece.stop):
                self.ledger.output.pop(index, None)
            self._redo(range(piece.start, piece.stop), piece.attempt)
            return
        name = describe_item(piece.start, self.ledger.packet_of(piece.start).item(piece.start))
        error = CannotSend(
            f"The result of {name} cannot be unpickled in the kernel: {headline(trouble)}\nReturn plain data instead."
        )
        hide_our_frames(trouble)
        error.__cause__ = trouble
        self.fail(piece.start, error, piece.attempt)
