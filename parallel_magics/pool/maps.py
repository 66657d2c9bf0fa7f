"""`map`, `starmap` and `imap`."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FunctionType
from typing import Any, TypeVar

from parallel_magics.errors import hide_our_frames
from parallel_magics.options import Options, whole_number
from parallel_magics.pool import sources
from parallel_magics.pool.feed import Feed
from parallel_magics.pool.job import Consumer, Job, Piece
from parallel_magics.transfer.names import Names
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker import resident
from parallel_magics.worker.mapping import MapTask

T = TypeVar("T")


def map(fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> list[T]:
    """Call `fn` on each item in the workers, and return the results as a list in input order.

    `fn` may be a lambda, a method or any notebook function. The first failure is raised at once.
    The options are `workers`, `threads`, `chunk`, `seed`, `private`, `progress` and `serial`::

        sizes = pm.map(lambda path: len(path.read_bytes()), paths, workers=4)
    """
    try:
        return _Call(fn, iterables, options).to_list()
    except BaseException as error:
        hide_our_frames(error)
        raise


def starmap(fn: Callable[..., T], iterable: Iterable[Iterable[Any]], **options: Any) -> list[T]:
    """Like `map`, with each item unpacked into the arguments of `fn`."""
    try:
        return _Call(fn, (iterable,), options, star=True).to_list()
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
        stream = _Call(fn, iterables, options).to_stream(bool(ordered), window)
        next(stream)  # the job starts now, and its clean-up is armed
        return stream
    except BaseException as error:
        hide_our_frames(error)
        raise


def _label(fn: Any, namespace: dict[str, Any]) -> tuple[str, dict[str, object]]:
    """What to call the function, and the objects to name in messages about it."""
    owner = getattr(fn, "__self__", fn)
    name = getattr(fn, "__name__", None)
    if owner is not fn or name is None:
        for variable, value in list(namespace.items()):
            if value is owner and not variable.startswith("_"):
                label = variable if owner is fn else f"{variable}.{name}"
                return label, {variable: owner, label: fn}
    label = str(name or type(fn).__name__)
    return label, {label: fn}


class _Call:
    def __init__(self, fn: Any, iterables: tuple[Any, ...], options: dict[str, Any], star: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"the first argument must be a function, not a {type(fn).__name__}")
        if not iterables:
            raise TypeError("give at least one iterable after the function")
        self._fn, self._options, self._bars = fn, Options.parse(options), list[Any]()
        self._serial = self._options.serial or resident.in_worker  # so that processes do not multiply
        if not self._serial:
            iterables = tuple(sources.without_bar(iterable, self._bars) for iterable in iterables)
        self._star = star or len(iterables) > 1
        self._items = zip(*iterables, strict=False) if len(iterables) > 1 else iterables[0]

    def _job(self, ordered: bool, bounded: bool, window: int | None = None) -> Job:
        namespace, private = vars(sys.modules["__main__"]), self._options.private
        for name in private:
            if name not in namespace:
                raise ValueError(f"private names {name!r}, which is not a variable of the notebook")
        label, roots = _label(self._fn, namespace)
        feed, shared = Feed(self._items), SharedData(namespace)
        feed.single = window is not None
        shared.add(roots, Names(frozenset(private), frozenset(), frozenset()) if private else None)
        code = self._fn.__code__ if type(self._fn) is FunctionType else None
        consumer = Consumer(label, ordered, bounded, window, code=code, bars=self._bars)
        return Job(MapTask(label, self._star, feed.stored), feed, shared, self._options, consumer)

    def to_list(self) -> list[Any]:
        if self._serial:
            return [self._fn(*item) if self._star else self._fn(item) for item in self._items]
        job, parts = self._job(ordered=False, bounded=False), {}
        try:
            for piece in job.pieces():
                parts[piece.start] = _values(job, piece)
        finally:
            job.finish()
        if job.failure:
            raise job.failure.error
        results: list[Any] = []
        for start in sorted(parts):
            results += parts.pop(start)
        return results

    def to_stream(self, ordered: bool, window: int | None) -> Generator[Any, None, None]:
        """Its first value is no result: it only shows that the job has started."""
        try:
            if self._serial:
                yield None
                yield from (self._fn(*item) if self._star else self._fn(item) for item in self._items)
                return
            job = self._job(ordered, bounded=True, window=window)
            try:
                job.start()
                yield None
                for piece in job.pieces():
                    yield from _values(job, piece)
                    job.poll()
            finally:
                job.finish()
            if job.failure:
                raise job.failure.error
        except BaseException as error:
            hide_our_frames(error)
            raise


def _values(job: Job, piece: Piece) -> list[Any]:
    values: list[Any] = job.open(piece.parcel, piece.memory, piece.batch.objects)[0]
    return values
