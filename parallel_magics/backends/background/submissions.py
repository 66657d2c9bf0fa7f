"""The jobs that a pool runs in the background: a map, or a series of single calls."""

import abc
import contextvars
import functools
import math
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from parallel_magics import errors
from parallel_magics.backends.background.feeds import CallFeed, OpenFeed, ReadFeed
from parallel_magics.backends.processes.run import PoolRun, Workload
from parallel_magics.errors import Failure, ParallelError
from parallel_magics.jobs import functions
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.jobs.run import Delivery, Kind, Run, RunSpec
from parallel_magics.jobs.state import JobEvent
from parallel_magics.options import Options
from parallel_magics.transfer.kinds import same_value
from parallel_magics.transfer.reducers import mapped
from parallel_magics.transfer.tracking.changes import Budget, Watch
from parallel_magics.worker.changes import watch_variables
from parallel_magics.worker.mapping import FunctionItem, MapTask, make_call

_MOST_KNOWN = 256  # functions that one series of calls remembers

Outbox = deque[Callable[[], object]]  # actions that may run the user's callbacks, so no lock may be held


class WorkerDied(errors.WorkerDied, BrokenProcessPool):
    """A worker's death in a `Pool` or an `Executor`. It is also a `BrokenProcessPool`, which existing code catches."""


class MapMode(NamedTuple):
    """The way in which a `Pool` or `Executor` method, such as `starmap`, runs its items."""

    star: bool
    chunk: int | None
    ordered: bool
    eager: bool  # send results promptly, so that a worker's death loses no finished one


class Submission(Consumer):
    """The consumer of a job that the driver's thread advances, and whose results go to futures or callbacks.

    The job is prepared in the caller's thread, so that workers get the variables as they were at the time of the call.
    """

    kind = Kind.CALLS

    def __init__(self, choice: PoolChoice, outbox: Outbox, fn: Any, feed: Feed, mode: MapMode) -> None:
        self._choice, self._outbox, self._fn, self._feed, self._mode = choice, outbox, fn, feed, mode
        self._context = contextvars.copy_context()  # tells Jupyter which cell gets the output
        job = Job(self, Options(chunk=mode.chunk, errors="continue", progress=False))
        job.prepare()
        self._job: Job | None = job  # None once the job is over

    def open_input(self) -> Feed:
        return self._feed

    def prepare(self, spec: RunSpec) -> PoolRun:
        namespace, mode = vars(sys.modules["__main__"]), self._mode
        self.label, roots = functions.label_of(self._fn, namespace)
        shared = self._choice.shared_data(namespace)
        shared.reducers, shared.item_reducers = mapped.for_variables, mapped.for_arguments
        shared.add(roots)
        task = MapTask(label=self.label, star=mode.star, by_reference=False)
        delivery = Delivery(kind=self.kind, ordered=mode.ordered, shows_output=True)
        self.run = PoolRun(spec, delivery, self._choice, Workload(task=task, shared=shared, may_be_eager=mode.eager))
        return self.run

    @property
    def hungry(self) -> bool:
        """Whether this submission still has items to send, in which case later submissions wait."""
        return bool(self._feed.waiting) if isinstance(self._feed, OpenFeed) else not self._feed.ended

    def advance(self) -> bool:
        """Make progress without blocking, and return False once the job is over."""
        return self._job is not None and self._context.run(self.deliver, self._job)

    def deliver(self, job: Job) -> bool:
        """Start the job if need be, pass on the results that are ready, and return False once the job is over."""
        run = self.run
        try:
            if not job.run:
                job.start(run)
            run.attend()
            while True:
                run.output.show_before(math.inf)
                if not (result_range := run.ready_range()):
                    break
                self.take(run, result_range)
                if not run.ledger.ranges:
                    run.attend()
            if not run.is_over():
                return True
            error = run.error
        except BaseException as raised:
            error = raised
        self._end(job, error)
        return False

    def take(self, run: Run, result_range: ResultRange) -> None:
        """Consume a range of results or a failure, and pass it to `receive`. The job keeps no record of a failure."""
        run.consume(result_range)
        if result_range.failure:
            if type(result_range.failure.error) is errors.WorkerDied:
                result_range.failure.error.__class__ = WorkerDied
            run.ledger.forget_failure(result_range.start)
        self.receive(result_range)

    def abandon(self, error: ParallelError) -> None:
        """End the job because its pool is ending, with `error` unless nothing was pending."""
        if job := self._job:
            idle = job.run is not None and self.pending() == 0
            if not idle:
                job.ask_to_stop(JobEvent.CANCEL, error)
            self._context.run(self._end, job, None if idle else error)

    def _end(self, job: Job, error: BaseException | None) -> None:
        """Finish the job, or stop it with `error`, and tell those who wait for its results."""
        self._job = None
        if isinstance(self._feed, ReadFeed):
            self._feed.abandon()
        if not job.run:
            self.run.close()
        if error is None:
            job.end(JobEvent.FINISH)
        else:
            job.stop(error)
        self.conclude(error)

    def _post(self, function: Callable[..., object], *arguments: object) -> None:
        """Queue a call for the driver to make once it holds no lock, in the submitter's context."""
        self._outbox.append(functools.partial(self._context.run, function, *arguments))

    @abc.abstractmethod
    def receive(self, result_range: ResultRange) -> None:
        """Pass a range of results, or one item's failure, on to the submitter."""

    @abc.abstractmethod
    def conclude(self, error: BaseException | None) -> None:
        """Tell the submitter that the job is over. `error` is what ended it early, or None."""

    @abc.abstractmethod
    def cancel_waiting(self) -> "list[Future[Any]]":
        """Cancel the items that have not been sent. If they have futures, return those for the caller to cancel."""


class Receiver(Protocol):
    """The interface through which a map's results reach the object that was returned to its caller."""

    def receive(self, start: int, values: list[Any], failure: Failure | None) -> None:
        """Accept the results of the items from `start` on, or the failure of that item."""

    def conclude(self, error: BaseException | None) -> None:
        """Note that no more results will come. `error` is what ended the map early, or None."""


class MapSubmission(Submission):
    """One call of `map`, `imap` or a similar method."""

    receiver: Receiver

    def receive(self, result_range: ResultRange) -> None:
        self._post(self.receiver.receive, result_range.start, result_range.values, result_range.failure)

    def conclude(self, error: BaseException | None) -> None:
        self._post(self.receiver.conclude, error)

    def cancel_waiting(self) -> "list[Future[Any]]":
        if self._job and not self._feed.ended:  # the items that have been sent finish
            self.run.stop(self._feed.taken, CancelledError())
        return []


class _Entry(NamedTuple):
    """A call that has yet to end, and where its result goes."""

    call: FunctionItem
    future: "Future[Any]"
    owner: object  # keeps the pool alive while the call is pending


class CallsSubmission(Submission):
    """Successive single calls, as one job. They share one copy of the notebook's variables, until those change."""

    chunk: int | None = None

    def __init__(self, choice: PoolChoice, outbox: Outbox) -> None:
        self.feed = CallFeed(self._admit)
        mode = MapMode(star=False, chunk=1 if choice.engine.quota else self.chunk, ordered=False, eager=True)
        super().__init__(choice, outbox, make_call, self.feed, mode)
        self._running: dict[int, _Entry] = {}
        self._admitted = 0
        self._known: dict[int, object] = {}  # the functions whose variables have been shared
        self._watched: dict[str, Any] = {}
        self._watch, self._budget = Watch(self.run.shared.known, (), self.run.shared.trees), Budget(free=0.002)

    def pending(self) -> int:
        """Return how many calls are waiting or running.

        The monitor's counts include them, and with none left the job can end without an error when its pool does.
        """
        return len(self._running) + len(self.feed.waiting)

    def is_current(self, context: bytes) -> bool:
        """Return whether a new call may join this job, because the context and the variables are unchanged.

        Comparing large data is slow, so in a burst of calls that is done only now and then.
        """
        shared = self.run.shared
        if self.feed.closed or context != self.run.account.spec.context:
            return False
        if not all(same_value(shared.namespace.get(name), value) for name, value in self._watched.items()):
            return False
        if self._budget.begin():
            changed = self._watch.changed()
            self._budget.end()
            return not changed
        return True

    def add(self, call: FunctionItem, future: "Future[Any]", owner: object) -> None:
        """Queue a call. As in the standard library, its arguments are pickled only when it is sent."""
        shared, function = self.run.shared, getattr(call.function, "__func__", call.function)
        if id(function) not in self._known:
            if len(self._known) == _MOST_KNOWN:
                self._known.clear()
                self.feed.plain.clear()
            with suppress(ParallelError):  # it is reported through the future
                held = shared.pack_items([function], {}).originals.values()
                if sum(each is not function for each in held) == 1:  # the pickle holds just the wrapping list
                    self.feed.plain.add(id(function))
            self._known[id(function)], self.feed.finished = function, 0
            self.label = f"Calls of {getattr(function, '__name__', type(function).__name__)}"
        self._follow_variables()
        self.feed.waiting.append(_Entry(call=call, future=future, owner=owner))

    def _follow_variables(self) -> None:
        """Start watching any newly shared variables for changes."""
        variables = self.run.shared.variables
        if len(variables) != len(self._watched):
            watch_variables(
                self._watch, {name: value for name, value in variables.items() if name not in self._watched}
            )
            self._watched = dict(variables)

    def _admit(self, entry: _Entry) -> list[FunctionItem]:
        """Mark the call's future as running and return the call in a list, which is empty if it was cancelled."""
        if not entry.future.set_running_or_notify_cancel():
            return []
        self._running[self._admitted] = entry
        self._admitted += 1
        return [entry.call]

    def receive(self, result_range: ResultRange) -> None:
        """Resolve the futures of the calls in this range."""
        self._follow_variables()
        self.feed.finished += result_range.stop - result_range.start
        futures = [self._running.pop(index).future for index in range(result_range.start, result_range.stop)]
        if result_range.failure:
            self._post(futures[0].set_exception, result_range.failure.error)
        else:
            for future, value in zip(futures, result_range.values, strict=True):
                self._post(future.set_result, value)

    def conclude(self, error: BaseException | None) -> None:
        """Accept no more calls, and fail the unfinished ones with `error`."""
        self.feed.closed = True
        while self.feed.waiting:
            self._admit(self.feed.waiting.popleft())
        while self._running:
            self._post(self._running.popitem()[1].future.set_exception, error)

    def cancel_waiting(self) -> "list[Future[Any]]":
        return [entry.future for entry in self.feed.waiting]
