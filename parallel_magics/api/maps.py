"""`map`, `starmap` and `imap`."""

import operator
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FunctionType
from typing import Any, TypeVar

from parallel_magics.api.serial import SerialJob
from parallel_magics.errors import ParallelError, hide_our_frames
from parallel_magics.jobs import failures, functions, pools
from parallel_magics.jobs.input import sources
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.job import ActiveJob, Consumer
from parallel_magics.jobs.ledger import Ledger
from parallel_magics.jobs.record import Job
from parallel_magics.options import Options, whole_number
from parallel_magics.pool.interrupts import Patient
from parallel_magics.transfer.names import Names
from parallel_magics.transfer.repeats import share_function
from parallel_magics.worker import resident
from parallel_magics.worker.mapping import MapTask

T = TypeVar("T")

_EMPTY = Ledger(Feed(()))


def map(fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> list[T]:
    """Call `fn` on each item in the workers, and return the results as a list in input order.

    `fn` may be a lambda, a method or any notebook function. The first failure is raised at once, and
    `pm.last_job()` then has what finished. The options are `workers`, `threads`, `gpus`, `chunk`, `timeout`,
    `retries`, `errors`, `seed`, `private`, `pool`, `progress` and `serial`::

        sizes = pm.map(lambda path: len(path.read_bytes()), paths, workers=4, errors="continue")
    """
    try:
        results: list[T] = _start(fn, iterables, options)
        return results
    except BaseException as error:
        hide_our_frames(error)
        raise


def starmap(fn: Callable[..., T], iterable: Iterable[Iterable[Any]], **options: Any) -> list[T]:
    """Like `map`, with each item unpacked into the arguments of `fn`."""
    try:
        results: list[T] = _start(fn, (iterable,), options, star=True)
        return results
    except BaseException as error:
        hide_our_frames(error)
        raise


def imap(
    fn: Callable[..., T],
    *iterables: Iterable[Any],
    ordered: bool = True,
    window: int | None = None,
    **options: Any,
) -> Iterator[T]:
    """Like `map`, but an iterator. With `ordered=False` results come as they finish.

    At most `window` items are taken from the input and not yet yielded. The default is bounded in count and
    in bytes. Dropping the iterator ends the job.
    """
    try:
        window = None if window is None else whole_number("window", window, 1)
        stream: Iterator[T] = _start(fn, iterables, options, stream=(bool(ordered), window))
        return stream
    except BaseException as error:
        hide_our_frames(error)
        raise


def _start(
    fn: Any,
    iterables: tuple[Any, ...],
    given: dict[str, Any],
    star: bool = False,
    stream: tuple[bool, int | None] | None = None,
) -> Any:
    if not callable(fn):
        raise TypeError(f"the first argument must be a function, not a {type(fn).__name__}")
    if not iterables:
        raise TypeError("give at least one iterable after the function")
    options, bars, star = Options.parse(given), list[Any](), star or len(iterables) > 1
    serial = options.serial or (resident.identity is not None and options.pool is None)
    if not serial:
        iterables = tuple(sources.without_bar(iterable, bars) for iterable in iterables)
    items = zip(*iterables, strict=False) if len(iterables) > 1 else iterables[0]
    if serial:
        return SerialJob(fn, items, star, options, stream is not None).start()
    return (_Stream if stream else _Map)(fn, Feed(items), star, options, *stream or (False, None)).start(bars)


class _Call(Job):
    def __init__(self, fn: Any, feed: Feed, star: bool, options: Options, ordered: bool, window: int | None) -> None:
        self._ledger = Ledger(feed)
        super().__init__("", self._ledger.timeline)
        self._fn, self._star, self._options, self._ordered, self._window = fn, star, options, ordered, window
        self._today: Callable[[], Any] = lambda: fn
        self._failures = self._ledger.failures
        feed.single = window is not None

    def _open(self, bars: list[Any]) -> ActiveJob:
        namespace, private = vars(sys.modules["__main__"]), self._options.private
        for name in private:
            if name not in namespace:
                raise ValueError(f"private names {name!r}, which is not a variable of the notebook")
        self._label, roots = functions.label_of(self._fn, namespace)
        choice = pools.choose_pool(self._options)
        shared = choice.shared_data(namespace)
        if private or choice.engine.setup:
            shared.add(roots, Names(frozenset(private), frozenset(), frozenset()))
        else:
            share_function(shared, roots)
        code = self._fn.__code__ if type(self._fn) is FunctionType else None
        consumer = Consumer(self._label, self._ordered, self._window, code=code, bars=bars)
        task = MapTask(self._label, self._star, self._ledger.feed.stored)
        return ActiveJob(task, self._ledger, shared, choice, self._options, consumer)

    def _close(self, job: ActiveJob, stopped: BaseException | None) -> None:
        """Raises the job's error, unless something else has `stopped` it."""
        ledger, job.hurried = self._ledger, stopped is not None
        try:
            job.finish()
        finally:
            if stopped or job.error or ledger.failures:
                self._today = functions.follow(self._fn)
                ledger.pause()
        if isinstance(stopped, KeyboardInterrupt) or job.failure:
            failures.advise_resume(stopped or job.error, ledger.done, ledger.feed.total, False, job.progress.lasted)
        if stopped is None and job.error is not None:
            raise job.error
        if stopped is None and ledger.failures:
            failures.list_failures(self._label, self.failures, ledger.feed.taken, is_loop=False)

    def _waiting(self) -> dict[int, Any]:
        pieces = self._ledger.finished() if self._state != "running" else []
        return {index: value for piece in pieces for index, value in enumerate(piece.values, piece.start)}

    def _let_go(self) -> None:
        """There is nothing left to run, so the last job need not keep the input and the function alive."""
        self._ledger, self._fn, self._today = _EMPTY, None, lambda: None


class _Map(_Call):
    _parts: dict[int, list[Any]]

    @property
    def results(self) -> dict[int, Any]:
        found = {index: value for start, part in list(self._parts.items()) for index, value in enumerate(part, start)}
        return {
            index: value for index, value in sorted((found | self._waiting()).items()) if index not in self._failures
        }

    def start(self, bars: list[Any]) -> list[Any]:
        self._parts = {}
        return self._run(self._open(bars))

    def _resume(self) -> list[Any]:
        if self._fn is None:
            return self._joined()
        self._fn = self._today()
        job = self._open([])
        failed = set(self._failures)
        self._ledger.rewind(again=True)
        for index in failed - self._failures.keys():
            self._parts.pop(index, None)
        return self._run(job)

    def _run(self, job: ActiveJob) -> list[Any]:
        with self._running(), Patient():
            try:
                while piece := job.next_piece():
                    self._parts[piece.start] = piece.values
                    job.consume(piece)
            except BaseException as error:
                self._close(job, error)
                raise
            self._close(job, None)
        if not self._failures:
            self._let_go()
        return self._joined()

    def _joined(self) -> list[Any]:
        results: list[Any] = []
        for start in sorted(self._parts):
            results += self._parts[start]
        return results


class _Stream(_Call):
    _iterator: Callable[[], Generator[Any, None, None] | None]
    _yielding: tuple[int, int, Iterator[Any]] = 0, 0, iter(())
    _orphans: dict[int, Any] | None = None  # the results of a stream that was dropped, and cannot go on

    @property
    def results(self) -> dict[int, Any]:
        start, stop, rest = self._yielding
        yielded = range(start, stop - operator.length_hint(rest))
        waiting = self._orphans or self._waiting()
        return {index: value for index, value in sorted(waiting.items()) if index not in yielded}

    def start(self, bars: list[Any]) -> Iterator[Any]:
        self._ledger.feed.bounded = True
        return self._begin(self._open(bars))

    def _resume(self) -> Iterator[Any]:
        if (stream := self._iterator()) and self._state == "open":
            return stream
        if self._fn is None:
            if self._state == "finished":
                return iter(())
            raise ParallelError(
                "This stream was dropped, and has let go of its input. What had finished is in pm.last_job().results. "
                "A stream that is kept in a variable, or reads a list, can be resumed."
            )
        self._fn = self._today()
        job = self._open([])
        self._ledger.rewind()
        return self._begin(job)

    def _begin(self, job: ActiveJob) -> Iterator[Any]:
        self._make_latest()
        self._state, stream = "open", self._generate(job)
        self._iterator = weakref.ref(stream)
        next(stream)  # the job starts now, and its clean-up is armed
        return stream

    def _generate(self, job: ActiveJob) -> Generator[Any, None, None]:
        """Its first value is no result: it only shows that the job has started."""
        try:
            try:
                with Patient():
                    job.attend()
                yield None
                while True:
                    with Patient():
                        job.poll()
                        if not (piece := job.next_piece()):
                            break
                    self._yielding = piece.start, piece.stop, (rest := iter(piece.values))
                    try:
                        yield from rest
                    finally:
                        if left := operator.length_hint(rest):
                            self._ledger.split(piece, piece.stop - left, len(piece.values) - left)
                        job.consume(piece)
                        self._yielding, piece = _Stream._yielding, None
            except GeneratorExit as leaving:
                self._state = "stopped"
                self._close(job, leaving)
                if not job.feed.stored:  # it may be another stream, or hold a camera
                    self._orphans = self.results
                    self._let_go()
                raise
            except BaseException as error:
                with self._running():
                    self._close(job, error)
                    raise
            with self._running():
                self._close(job, None)
            self._let_go()
        except BaseException as error:
            hide_our_frames(error)
            raise
