"""The consumers of maps: one collects the results in a list, and one yields them as a stream."""

import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FunctionType
from typing import Any

from parallel_magics.backends.checks import comparison
from parallel_magics.backends.checks.lessons import Lessons, Part
from parallel_magics.backends.checks.traces import CheckSettings
from parallel_magics.backends.kernel import KernelRun
from parallel_magics.backends.processes.checked import CheckedRun
from parallel_magics.backends.processes.run import PoolRun, Workload
from parallel_magics.backends.seeding import BorrowedGenerators
from parallel_magics.backends.threads.calls import ThreadWork
from parallel_magics.backends.threads.run import ThreadRun
from parallel_magics.errors import CannotSend, hide_our_frames, warn
from parallel_magics.jobs import failures, functions, pools
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.input import sources
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.run import Delivery, Kind, Run, RunSpec, Setback
from parallel_magics.jobs.state import JobEvent
from parallel_magics.jobs.store import keeping
from parallel_magics.jobs.store.versions import Version
from parallel_magics.options import whole_number
from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.transfer.blame import for_kernel, needs_kernel
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.names import Names
from parallel_magics.transfer.reducers import mapped
from parallel_magics.transfer.repeats import share_function
from parallel_magics.worker import resident
from parallel_magics.worker.mapping import MapTask

_DROPPED = (
    "This stream was dropped, and has let go of its input. What had finished is in pm.last_job().results. "
    "A stream that is kept in a variable, or reads a list, can be resumed."
)


class MapConsumer(Consumer):
    """The base of the maps' consumers. Calls one function on each item, on the backend that the options choose."""

    _ordered = False
    _window: int | None = None

    def __init__(self, fn: Any, iterables: tuple[Any, ...], star: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"the first argument must be a function, not a {type(fn).__name__}")
        if not iterables:
            raise TypeError("give at least one iterable after the function")
        self._fn, self._iterables, self._star = fn, iterables, star or len(iterables) > 1
        self._look_up_again: Callable[[], Any] | None = None  # after a stop, finds the function as it is now defined
        self._bars: list[Any] = []
        self._is_set_back = False  # after a setback the kernel runs the rest; a resume tries the workers again
        self._untold: Setback | None = None  # a setback that the user has not yet been warned about
        self._lessons = Lessons()  # what earlier runs' setbacks have taught, for the next run
        self.label = str(getattr(fn, "__name__", None) or type(fn).__name__)

    def open_input(self) -> Feed:
        """Return a feed over the iterables, zipped if there are several. Unwrap those that are in a tqdm bar."""
        self._bars = []
        iterables = [sources.without_bar(iterable, self._bars) for iterable in self._iterables]
        feed = Feed(zip(*iterables, strict=False) if len(iterables) > 1 else iterables[0])
        feed.single, feed.bounded, self._iterables = self._window is not None, self.kind is Kind.STREAM, ()
        return feed

    def prepare(self, spec: RunSpec) -> Run:
        """Create the next run on the chosen backend and, with `keep`, attach the store to it."""
        run = self._choose_run(spec)
        if spec.options.keep:
            namespace, (setup, local) = vars(sys.modules["__main__"]), pools.setup_of(spec.options)
            version = Version((self._fn, self._star), namespace, local)
            version.add(setup)
            keeping.start(run, keeping.KeptWork(self.label, version, namespace, local), isinstance(run, PoolRun))
        return run

    def _choose_run(self, spec: RunSpec) -> Run:
        """Create a run on threads, workers or the kernel, as the options and any earlier setback require."""
        fn = self._fn = self._look_up_again() if self._look_up_again else self._fn
        namespace, options = vars(sys.modules["__main__"]), spec.options
        awaits = inspect.iscoroutinefunction(fn)
        self.label, roots = functions.label_of(fn, namespace)
        if not (options.serial or self._is_set_back or awaits) and (why := self._why_in_order(spec)):
            self._is_set_back = True
            warn(failures.runs_in_kernel(*Setback.of(CannotSend(why))[:2]))
        delivery = Delivery(kind=self.kind, ordered=self._ordered, window=self._window, bars=self._bars)
        apply = (lambda item: fn(*item)) if self._star else fn
        if options.io and not (options.serial or self._is_set_back):
            work = ThreadWork(function=lambda call: apply(call.argument), awaits=awaits, helpers=callees([fn]))
            return ThreadRun(spec, delivery, work)
        if options.io:
            from parallel_magics.backends.threads.event_loop import outcome

            return KernelRun(spec, delivery, lambda item: outcome(apply(item)))
        if awaits and not options.serial:
            cure = "Pass io=N to await N at a time, and no option that is about worker processes."
            raise CannotSend(f"`{self.label}` makes a coroutine, which cannot be sent. {cure}")
        if not (options.serial or self._is_set_back) and (resident.identity is None or options.pool is not None):
            try:
                return self._on_workers(spec, delivery, roots, namespace)
            except CannotSend as error:
                if not (needs_kernel(error) and options.kernel_may_run):
                    raise
                warn(failures.runs_in_kernel(*Setback.of(error)[:2]))
        delivery.on_wait = functools.partial(self._tell_of_setback, spec.ledger)
        seeding = None if options.seed is None else BorrowedGenerators(options.seed, roots, namespace)
        return KernelRun(spec, delivery, apply, seeding)

    def _why_in_order(self, spec: RunSpec) -> str | None:
        """Return why each call must end before the input gives its next item, or None if it need not.

        Workers and threads take items ahead of time, so any reason keeps the map in the kernel.
        """
        feed = spec.ledger.feed
        if feed.stored or not spec.options.kernel_may_run or resident.identity:
            return None
        from parallel_magics.loops.analysis import iterable, read_ahead  # most maps have no need of their slow import

        reach = iterable.reach_of(feed.reader.iterator, vars(sys.modules["__main__"]))
        first = [part for item in feed.peek() for part in (item if type(item) is tuple else [item])]
        return read_ahead.why_in_order(reach, callees([self._fn, *first]), first, minds_output=False)

    def _on_workers(
        self, spec: RunSpec, delivery: Delivery, roots: dict[str, object], namespace: dict[str, Any]
    ) -> Run:
        """Pack the function with its shared data, and create a checked run on a pool."""
        fn, options = self._fn, spec.options
        for name in options.private:
            if name not in namespace:
                raise ValueError(f"private names {name!r}, which is not a variable of the notebook")
        choice = pools.choose_pool(options)
        shared = choice.shared_data(namespace)
        shared.withholds_in_variables = False
        if not options.private and choice.engine.is_local:
            shared.reducers = shared.item_reducers = mapped.for_files
        self._lessons.add_stand_ins(shared)
        if options.private or choice.engine.setup or self._lessons.records:
            shared.add(roots, Names(read=frozenset(options.private), written=frozenset(), mentioned=frozenset()))
        else:
            share_function(shared, roots)
        if shared.kernel_state and not choice.engine.setup:
            raise for_kernel(CannotSend(shared.kernel_state))
        task = MapTask(label=self.label, star=self._star, by_reference=spec.ledger.feed.stored)
        code = fn.__code__ if type(fn) is FunctionType else None
        may_record = functools.partial(_is_apart_from_input, spec.ledger.feed, bool(options.keep))
        settings = CheckSettings(
            lessons=self._lessons, must_use_workers=not options.kernel_may_run, may_record=may_record
        )
        matches_plain_python = options.kernel_may_run and options.seed is None and not (options.keep or options.rate)
        found = callees([fn]) if matches_plain_python and comparison.uses_unknown_library(shared) else None
        if found and comparison.can_be_compared(found) and not comparison.may_vary(found):
            settings.repeats = comparison.first_item_again(spec, comparison.may_draw_unseen(found))
        run = CheckedRun(spec, delivery, choice, Workload(task=task, shared=shared, code=code), settings)
        if matches_plain_python and run.is_doubtful and comparison.can_be_compared(found or callees([fn])):
            apply = (lambda _, item: fn(*item)) if self._star else lambda _, item: fn(item)
            run.comparison = comparison.Comparison(apply, lambda result_range: result_range.values)
        return run

    def learn(self, setback: Setback, ledger: Ledger) -> bool:
        """Always go on with another run: in the kernel, with a warning, unless the workers can retry."""
        if not setback.workers_can_retry:
            self._is_set_back, self._untold = True, setback
            self._tell_of_setback(ledger)
        return True

    def _tell_of_setback(self, ledger: Ledger) -> None:
        """Warn once that the job runs in the kernel.

        If the cause is an item that failed in a worker, the warning waits until the kernel has got past that item.
        """
        if (setback := self._untold) and (setback.failed is None or setback.failed < ledger.position):
            self._untold = None
            warn(failures.runs_in_kernel(setback.why, setback.advice))

    def begin(self, run: Run) -> None:
        self._bars = []  # the input's progress bars close with this run, so a later run must not get them

    def on_end(self, job: Job) -> None:
        """Forget the setbacks. Release the function or, if the job can resume, prepare to look it up again."""
        self._tell_of_setback(job.ledger)
        self._is_set_back, self._untold, self._lessons = False, None, Lessons()
        if job.is_spent or job.refusal:  # the last job need not keep the function alive
            self._fn = self._look_up_again = None
        else:
            self._look_up_again = functions.follow(self._fn)


def _is_apart_from_input(feed: Feed, is_kept: bool, _: str, parts: list[Part]) -> bool:
    """Return whether workers may record their changes to these parts of a variable, for the kernel to apply.

    The input is read ahead of the results, so it must not depend on those parts. With `keep` (`is_kept`) the answer is
    no, since the store cannot hold such changes.
    """
    return feed.stored and not is_kept and not any(feed.reads(owner) for owner, _ in parts)


def _by_index(ranges: list[ResultRange]) -> dict[int, Any]:
    """Return the ranges' results in one dict, by item index."""
    return {
        index: value for result_range in ranges for index, value in enumerate(result_range.values, result_range.start)
    }


class ListConsumer(MapConsumer):
    """Collects the results of `map` and `starmap`, as they come, into one list."""

    kind = Kind.MAP

    def __init__(self, fn: Any, iterables: tuple[Any, ...], star: bool = False) -> None:
        super().__init__(fn, iterables, star)
        self._parts: dict[int, list[Any]] = {}  # lists of results, by the index of their first item

    def deliver(self, job: Job) -> list[Any]:
        """Run the job to its end, and return the results in input order, with a `Failure` for each failed item."""
        if not job.is_spent:
            job.ledger.may_take_back = True
            job.complete()
        parts, results = self._parts | {index: [each] for index, each in job.ledger.failures.items()}, list[Any]()
        for start in sorted(parts):
            results += parts[start]
        return results

    def rewind(self, ledger: Ledger) -> None:
        """Rewind for a resume, which runs the failed items again as well as the unfinished ones."""
        ledger.rewind(again=True)

    def learn(self, setback: Setback, ledger: Ledger) -> bool:
        """Drop the collected results that the ledger has taken back, and choose the next run's backend."""
        kept = set(ledger.delivered())
        self._parts = {start: part for start, part in self._parts.items() if start in kept}
        return super().learn(setback, ledger)

    def let_go(self) -> None:
        """Free the collected results, because the kernel has run out of memory."""
        self._parts = {}

    def take(self, run: Run, result_range: ResultRange) -> None:
        """Collect a range of results, and mark it as consumed. Failures stay in the ledger."""
        if not result_range.failure:
            self._parts[result_range.start] = result_range.values
        run.consume(result_range)

    def results(self, job: Job) -> dict[int, Any]:
        """Return the collected results by index and, once the job is over, the finished ones not yet collected."""
        taken = {index: value for start, part in list(self._parts.items()) for index, value in enumerate(part, start)}
        return dict(sorted((taken | _by_index(job.ledger.finished() if job.life.is_over else [])).items()))


class StreamConsumer(MapConsumer):
    """Yields the results of `imap`.

    The reader's position is kept here and not in the generator, so that an interrupt cannot lose it.
    """

    kind = Kind.STREAM

    def __init__(self, fn: Any, iterables: tuple[Any, ...], ordered: bool, window: int | None) -> None:
        super().__init__(fn, iterables)
        self._ordered, self._window = bool(ordered), None if window is None else whole_number("window", window, 1)
        self._stream: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._reading = object()  # identifies the latest generator
        # The range of results that is being yielded, and its values that have not been yielded yet.
        self._yielding: tuple[ResultRange, Iterator[Any]] | None = None

    def deliver(self, job: Job) -> Iterator[Any]:
        """Start or resume the job, and return its generator: the existing one if it can still be read."""
        if job.is_spent:
            return iter(())
        if (stream := self._stream()) is None or stream.gi_frame is None:  # type: ignore[attr-defined]
            stream, self._reading = None, object()
        job.drive(lambda: job.open().attend())
        if stream is None:
            stream = self._generate(job, self._reading)
            next(stream)
            self._stream = weakref.ref(stream)
        return stream

    def _generate(self, job: Job, reading: object) -> Generator[Any, None, None]:
        """Yield the job's results, after a first None that `deliver` discards.

        That first yield enters the `try`, so that dropping an unread stream still stops the job. The garbage collector
        may close a generator late, after a resume has made another. `reading` tells them apart.
        """
        try:
            yield None
            while (values := job.drive(functools.partial(self._next_values, job))) is not None:
                yield from values
        except GeneratorExit as leaving:
            if reading is self._reading:
                job.ask_to_stop(JobEvent.DROP, leaving.with_traceback(None))
                job.stop_if_requested()
            raise
        except BaseException as error:
            job.give_up(error)
            hide_our_frames(error)
            raise

    def _next_values(self, job: Job) -> Iterator[Any] | None:
        """Wait for the next range of results and return an iterator over them, or finish the job and return None."""
        run = job.current_run()
        self._settle(run)
        run.poll()
        if result_range := job.next_range():
            self._yielding = result_range, iter(result_range.values)
            return self._yielding[1]
        job.end(JobEvent.FINISH)
        return None

    def _settle(self, run: Run) -> None:
        """Mark as consumed the results that the reader has received from the current range.

        Emptying the range's iterator is atomic, so another thread may call this.
        """
        with Uninterrupted():
            if not self._yielding:
                return
            (result_range, rest), self._yielding = self._yielding, None
            if had := len(result_range.values) - len(list(rest)):
                if had < len(result_range.values):
                    run.ledger.split(result_range, result_range.start + had, had)
                run.ledger.consume(result_range)
        run.output.show_before(run.ledger.position)

    def wind_up(self, run: Run, error: BaseException | None) -> None:
        """Record how far the reader has got as the run ends, so that a resume yields no result twice."""
        self._settle(run)

    def on_end(self, job: Job) -> None:
        # Release a lazy input when the stream is dropped: it may be another stream, or hold a device such as a camera.
        if job.life.cause is JobEvent.DROP and not job.ledger.feed.stored:
            job.refusal = _DROPPED
        super().on_end(job)

    def has_work_left(self, ledger: Ledger) -> bool:
        """Return False, since a resume has nothing to run again in a finished stream."""
        return False  # a stream has already yielded its failures

    def results(self, job: Job) -> dict[int, Any]:
        """Return the results that have finished and that the reader has not yet received, by index."""
        waiting = _by_index(job.ledger.finished())
        if yielding := self._yielding:
            for index in range(yielding[0].start, yielding[0].stop - operator.length_hint(yielding[1])):
                waiting.pop(index, None)
        return dict(sorted(waiting.items()))
