"""The jobs that a pool runs in the background: a map, or a series of single calls."""

import abc
import contextvars
import functools
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from parallel_magics import errors
from parallel_magics.backends.background.feeds import OpenFeed, ReadFeed
from parallel_magics.errors import Failure, ParallelError
from parallel_magics.jobs import functions
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.job import ActiveJob, Consumer, current_context
from parallel_magics.jobs.ledger import Ledger, Piece
from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.options import Options
from parallel_magics.transfer.reducers import mapped
from parallel_magics.transfer.tracking.changes import Budget, Watch, same_value
from parallel_magics.worker.mapping import Call, MapTask, make_call
from parallel_magics.worker.session import watch_variables

_MOST_KNOWN = 256

Outbox = deque[Callable[[], object]]  # what may run the user's callbacks, and so must wait until no lock is held
new_salt = itertools.count(1).__next__


class WorkerDied(errors.WorkerDied, BrokenProcessPool):
    """Old code catches the standard library's class."""


class Manner(NamedTuple):
    star: bool
    chunk: int | None
    ordered: bool
    eager: bool  # a worker's death takes no finished result with it


class Submission(abc.ABC):
    """The driver's thread advances it. It is made in the caller's, so that it has the variables as they are then."""

    def __init__(self, choice: PoolChoice, outbox: Outbox, fn: Any, feed: Feed, manner: Manner) -> None:
        star, chunk, ordered, eager = manner
        namespace = vars(sys.modules["__main__"])
        label, roots = functions.label_of(fn, namespace)
        shared = choice.shared_data(namespace)
        shared.reducers, shared.item_reducers = mapped.for_variables, mapped.for_arguments
        shared.add(roots)
        consumer = Consumer(label, ordered, shows_output=True, eager=eager, salt=new_salt())
        options = Options(chunk=chunk, errors="continue", progress=False)
        self.job = ActiveJob(MapTask(label, star, False), Ledger(feed), shared, choice, options, consumer)
        self._outbox = outbox
        self.context = contextvars.copy_context()  # by which Jupyter knows the cell for its output

    @property
    def hungry(self) -> bool:
        """True while it has items to send, so that later submissions wait."""
        feed = self.job.feed
        return bool(feed.waiting) if isinstance(feed, OpenFeed) else not feed.ended

    def advance(self) -> bool:
        """Never waits. Returns False once it is over."""
        job = self.job
        try:
            job.attend()
            while True:
                job.output.show_before(math.inf)
                if not (piece := job.ready_piece()):
                    break
                job.consume(piece)
                if piece.failure and type(piece.failure.error) is errors.WorkerDied:
                    piece.failure.error.__class__ = WorkerDied
                job.ledger.forgotten_failures += job.ledger.failures.pop(piece.start, None) is not None
                self.deliver(piece)
                if not job.ledger.pieces:
                    job.attend()
            if not job.is_over():
                return True
            self.end(job.error)
        except BaseException as error:
            self.end(error)
        return False

    def end(self, error: BaseException | None) -> None:
        if isinstance(self.job.feed, ReadFeed):
            self.job.feed.abandon()
        self.job.abandon(error)
        self.conclude(error)

    def _post(self, function: Callable[..., object], *arguments: object) -> None:
        self._outbox.append(functools.partial(self.context.run, function, *arguments))

    @abc.abstractmethod
    def deliver(self, piece: Piece) -> None: ...

    @abc.abstractmethod
    def conclude(self, error: BaseException | None) -> None: ...

    @abc.abstractmethod
    def cancel_waiting(self) -> "list[Future[Any]]":
        """Returns the futures to cancel."""


class Receiver(Protocol):
    def receive(self, start: int, values: list[Any], failure: Failure | None) -> None: ...

    def conclude(self, error: BaseException | None) -> None: ...


class MapSubmission(Submission):
    receiver: Receiver

    def deliver(self, piece: Piece) -> None:
        self._post(self.receiver.receive, piece.start, piece.values, piece.failure)

    def conclude(self, error: BaseException | None) -> None:
        self._post(self.receiver.conclude, error)

    def cancel_waiting(self) -> "list[Future[Any]]":
        self.job.stop_feeding(CancelledError())
        return []


class _Entry(NamedTuple):
    call: Call
    future: "Future[Any]"
    owner: object  # the pool lives while a call is pending


class CallsSubmission(Submission):
    """Calls share one copy of the notebook's variables, for as long as those stay as they were."""

    def __init__(self, choice: PoolChoice, outbox: Outbox) -> None:
        self.feed = OpenFeed(self._admit)
        super().__init__(choice, outbox, make_call, self.feed, Manner(star=False, chunk=1, ordered=False, eager=True))
        self._running: dict[int, _Entry] = {}
        self.job.status.pending = lambda: len(self._running) + len(self.feed.waiting)
        self._admitted = 0
        self._known: dict[int, object] = {}  # the functions whose variables have been shared
        self._watched: dict[str, Any] = {}
        self._watch, self._budget = Watch(self.job.shared.known), Budget(free=0.002)

    def is_current(self) -> bool:
        """Comparing large data is slow, so in a burst of calls it is done only now and then."""
        shared = self.job.shared
        if self.feed.closed or current_context() != self.job.account.spec.context:
            return False
        if not all(same_value(shared.namespace.get(name), value) for name, value in self._watched.items()):
            return False
        if self._budget.begin():
            changed = self._watch.changed()
            self._budget.end()
            return not changed
        return True

    def add(self, call: Call, future: "Future[Any]", owner: object) -> None:
        """The arguments are packed when their turn comes, as the standard library does."""
        shared, function = self.job.shared, getattr(call.function, "__func__", call.function)
        if id(function) not in self._known:
            with suppress(ParallelError):  # it is reported through the future
                shared.pack_items([function], {})
            if len(self._known) == _MOST_KNOWN:
                self._known.clear()
            self._known[id(function)] = function
            self.job.status.label = f"Calls of {getattr(function, '__name__', type(function).__name__)}"
        self._follow_variables()
        self.feed.waiting.append(_Entry(call, future, owner))

    def _follow_variables(self) -> None:
        variables = self.job.shared.variables
        if len(variables) != len(self._watched):
            watch_variables(
                self._watch, {name: value for name, value in variables.items() if name not in self._watched}
            )
            self._watched = dict(variables)

    def _admit(self, entry: _Entry) -> list[Call]:
        if not entry.future.set_running_or_notify_cancel():
            return []
        self._running[self._admitted] = entry
        self._admitted += 1
        return [entry.call]

    def deliver(self, piece: Piece) -> None:
        self._follow_variables()
        future = self._running.pop(piece.start).future
        if piece.failure:
            self._post(future.set_exception, piece.failure.error)
        else:
            self._post(future.set_result, piece.values[0])

    def conclude(self, error: BaseException | None) -> None:
        self.feed.closed = True
        while self.feed.waiting:
            self._admit(self.feed.waiting.popleft())
        while self._running:
            self._post(self._running.popitem()[1].future.set_exception, error)

    def cancel_waiting(self) -> "list[Future[Any]]":
        return [entry.future for entry in self.feed.waiting]
