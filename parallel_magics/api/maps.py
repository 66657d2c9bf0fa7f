"""The public functions `pm.map`, `pm.starmap` and `pm.imap`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from parallel_magics.api.consumers import ListConsumer, MapConsumer, StreamConsumer
from parallel_magics.errors import hide_our_frames
from parallel_magics.jobs.job import Job
from parallel_magics.options import Options
from parallel_magics.pool.interrupts import DelayedInterrupts

T = TypeVar("T")


def map(fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> list[T]:
    """Call `fn` on each item in the workers, and return the results as a list in input order.

    `fn` may be a lambda, a method or any notebook function. The first failure is raised at once, and
    `pm.last_job()` then has what finished. The options are `workers`, `threads`, `gpus`, `chunk`, `timeout`,
    `retries`, `errors`, `seed`, `private`, `pool`, `progress`, `serial`, `io`, `rate`, `keep` and `reuse`::

        sizes = pm.map(lambda path: len(path.read_bytes()), paths, workers=4, errors="continue")
    """
    try:
        results: list[T] = _call(ListConsumer, fn, iterables, options)
        return results
    except BaseException as error:
        hide_our_frames(error)
        raise


def starmap(fn: Callable[..., T], iterable: Iterable[Iterable[Any]], **options: Any) -> list[T]:
    """Like `map`, with each item unpacked into the arguments of `fn`."""
    try:
        results: list[T] = _call(ListConsumer, fn, (iterable,), options, star=True)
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
        stream: Iterator[T] = _call(StreamConsumer, fn, iterables, options, ordered=ordered, window=window)
        return stream
    except BaseException as error:
        hide_our_frames(error)
        raise


def _call(kind: type[MapConsumer], fn: Any, iterables: tuple[Any, ...], given: dict[str, Any], **mode: Any) -> Any:
    """Create a job with a consumer of this kind, and return its results.

    Wherever an interrupt arrives, the job ends up stopped and is the last job, so that it can be resumed.
    """
    job = None
    try:
        with DelayedInterrupts(guards_state=False):
            job = Job(kind(fn, iterables, **mode), Options.parse(given))
            outcome = job.consumer.deliver(job)
        return outcome
    except KeyboardInterrupt as interrupt:
        (job or Job(kind(fn, iterables, **mode), Options.parse(given))).give_up(interrupt)
        raise
