"""The background thread that runs the submissions of a `Pool`, an `Executor` or joblib, in order of arrival."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from parallel_magics.backends.background.feeds import ReadFeed
from parallel_magics.backends.background.initializer import Initializer
from parallel_magics.backends.background.submissions import (
    CallsSubmission,
    MapMode,
    MapSubmission,
    Outbox,
    Receiver,
    Submission,
)
from parallel_magics.errors import ParallelError, headline
from parallel_magics.jobs import pools
from parallel_magics.jobs.input import pace, sources
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.options import FLAGS, LARGEST_CHUNK
from parallel_magics.pool import gpus
from parallel_magics.pool.context import current_context
from parallel_magics.pool.local import LocalEngine
from parallel_magics.worker.mapping import FunctionItem

_LAST_WORDS_SECONDS = 0.5  # how long idle workers get to flush their queues when the pool is terminated
_MOST_WAITING_BYTES = 2 * pace.MOST_BYTES_AHEAD


class Closed(Exception):
    """Raised when work is submitted to a driver that has been closed."""


class Driver:
    """A thread that runs queued submissions on a pool's workers, and delivers their results and callbacks."""

    def __init__(self, choice: pools.PoolChoice, calls: Callable[..., CallsSubmission] = CallsSubmission) -> None:
        self.choice, self._engine, self._calls_type, self._pid = choice, choice.engine, calls, os.getpid()
        self._turn = threading.Condition(threading.RLock())  # held while submissions are advanced or added
        self._waiting: deque[Submission] = deque()
        self._running: list[Submission] = []
        self._calls: CallsSubmission | None = None  # the series that further single calls may join
        self._outbox: Outbox = deque()
        self._news = False  # set by `_wake`, until the driver's thread next advances the submissions
        self.closed = self._terminated = False
        self._thread = threading.Thread(target=self._drive, name="parallel-magics pool", daemon=True)
        self._thread.start()

    @property
    def broken(self) -> ParallelError | None:
        """The error that has made the pool unusable, or None if the pool works or this driver is closed.

        `Executor.submit` raises it, instead of queueing a call that could never run.
        """
        return self._engine.last_error if self._engine.broken and not self.closed else None

    def call(self, function: Any, args: Iterable[Any], kwargs: Any, future: "Future[Any]", owner: object) -> None:
        """Queue one function call, whose outcome goes to `future`. `owner` is kept alive until then."""
        context = current_context()  # before taking the lock, so that the pool's thread need not wait
        with self._turn:
            self._check_open()
            if not (self._calls and self._calls.is_current(context)):
                self._queue(calls := self._calls_type(self.choice, self._outbox))
                self._calls = calls
            self._calls.add(FunctionItem(function=function, args=tuple(args), kwargs=dict(kwargs)), future, owner)
            is_first = len(self._calls.feed.waiting) == 1  # otherwise an earlier call has woken the thread
        if is_first:
            self._wake()

    def map(self, fn: Any, items: Iterable[Any], mode: MapMode, receiver: Receiver) -> MapSubmission | None:
        """Queue a map and return its submission. If preparing it fails, tell `receiver` and return None."""
        iterator = iter(items)
        feed = Feed(items, iterator) if sources.is_stored(iterator) else ReadFeed(iterator, self._wake)
        try:
            with self._turn:
                self._check_open()
                mode = mode._replace(chunk=mode.chunk and min(mode.chunk, LARGEST_CHUNK))
                submission = MapSubmission(self.choice, self._outbox, fn, feed, mode)
                submission.receiver = receiver
                self._queue(submission)
        except ParallelError as error:
            receiver.conclude(error)
            return None
        if isinstance(feed, ReadFeed):
            feed.thread.start()
        self._wake()
        return submission

    def _check_open(self) -> None:
        """Wait while too much is queued, and then raise `Closed` if the driver is closed.

        Each submission holds a copy of its variables, so a caller must not get too far ahead.
        """
        while self._waiting and not self.closed and threading.current_thread() is not self._thread:
            sizes = [size for submission in self._waiting if (size := submission.run.shared.segment.size)][:-1]
            if sum(sizes) < _MOST_WAITING_BYTES and len(sizes) < pace.MOST_PACKETS_WITH_FILES:
                break
            self._turn.wait(0.1)
        if self.closed:
            raise Closed

    def _queue(self, submission: Submission) -> None:
        """Queue a submission, and end the current series of single calls so that later calls come after it."""
        self._end_calls()
        self._waiting.append(submission)

    def _end_calls(self) -> None:
        """Close the current series of single calls, so that the next call starts a new submission."""
        if self._calls:
            self._calls.feed.closed, self._calls = True, None

    def _wake(self) -> None:
        """Make the driver's thread advance the submissions without further waiting."""
        self._news = True
        self._engine.reactor.wake()

    def cancel_waiting(self, only: Submission | None = None) -> None:
        """Cancel the work that has not been sent to workers, in one submission or in all."""
        with self._turn:
            submissions = [only] if only else [*self._running, *self._waiting]
            futures = [future for submission in submissions for future in submission.cancel_waiting()]
        for future in futures:
            future.cancel()
        self._wake()

    def close(self) -> None:
        """Accept no more submissions, and release the workers once the existing ones finish. This does not wait."""
        self.closed = True
        if os.getpid() == self._pid:
            self._wake()

    def terminate(self) -> None:
        """Close the driver, and have it fail the unfinished submissions. This does not wait."""
        self._terminated = True
        self.close()

    def join(self) -> None:
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            self._thread.join()

    def _has_news(self) -> bool:
        """Return whether the driver's thread should stop waiting, because a caller or a run needs it."""
        return self._news or any(submission.run.has_news() for submission in self._running)

    def _drive(self) -> None:
        """Run the thread's main loop, and fail any submissions that are unfinished when it ends."""
        error = ParallelError("The pool was terminated before this had finished.")
        try:
            while not self._terminated and self._advance():
                self._empty_outbox()
                self._engine.pump(1.0, until=self._has_news)
            self._empty_outbox()
            self._dismiss()
        except BaseException as fault:
            error = ParallelError(f"The pool's thread has failed, and so the pool has ended: {headline(fault)}")
            error.__cause__ = fault
            raise
        finally:
            with self._turn:
                self.closed = True
                self._clean_up()
                for submission in [*self._running, *self._waiting]:
                    submission.abandon(error)
                self._running, self._waiting, self._calls = [], deque(), None
            self._empty_outbox()

    def _empty_outbox(self) -> None:
        """Run the queued callbacks and resolve the futures. No lock may be held, since that runs the user's code."""
        while self._outbox:
            self._outbox.popleft()()

    def _advance(self) -> bool:
        """Advance the submissions, and start waiting ones if there is room. Return False once closed and idle."""
        with self._turn:
            self._news = False
            if closed := self.closed:
                self._end_calls()
            self._running = [submission for submission in self._running if submission.advance()]
            while (
                self._waiting and self._engine.scheduler.has_room() and not any(each.hungry for each in self._running)
            ):
                submission = self._waiting.popleft()
                if submission.advance():
                    self._running.append(submission)
                self._turn.notify_all()
            return not closed or bool(self._running or self._waiting)

    def _dismiss(self) -> None:
        # Let the workers exit after the last submission. Only a driver that owns its pool does so.
        pass

    def _clean_up(self) -> None:
        # Free the pool's resources, however the thread has ended. Only a driver that owns its pool does so.
        pass


class OwningDriver(Driver):
    """A driver with a pool of its own, which it starts and ends."""

    def __init__(
        self,
        size: int | None,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        quota: int | None,
        wanted_gpus: Any,
        threads: int | None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        pinned = gpus.resolve(None if wanted_gpus is None else FLAGS["gpus"].check("gpus", wanted_gpus))
        threads = None if threads is None else FLAGS["threads"].check("threads", threads)
        publisher.start()
        self._engine = engine = LocalEngine(pinned, quota=quota, lasting=True)
        size, threads = pools.shape(size, threads, pinned)
        choice, self.quota = pools.PoolChoice(engine=engine, workers=size, threads=threads), quota
        self._setup = engine.setup = Initializer(initializer, initargs, choice) if initializer else None
        engine.resize(choice.workers)
        if not engine.workers and (error := engine.last_error):
            self._clean_up()
            raise error
        super().__init__(choice)

    def _dismiss(self) -> None:
        """Wait for the workers to exit: without limit after `close`, and at most briefly after `terminate`."""
        self._engine.dismiss(lambda: _LAST_WORDS_SECONDS * bool(self._setup) if self._terminated else math.inf)

    def _clean_up(self) -> None:
        self._engine.stop(ParallelError("The pool has been closed."))
        self._engine.reactor.close()
        if self._setup:
            self._setup.inherited.close()
