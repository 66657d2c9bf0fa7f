"""Watches one candidate loop each time that Python enters it, and moves its items to workers when that pays."""

import ast
import dataclasses
import functools
import itertools
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing, contextmanager, nullcontext
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from parallel_magics.backends.checks.lessons import Lessons
from parallel_magics.backends.checks.reasons import SLOW_COPIES
from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import CannotSend, SerialLoopWarning, UnsafeLoop, warn
from parallel_magics.jobs import pools
from parallel_magics.jobs.input import sources
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.run import Setback
from parallel_magics.loops.analysis import read_ahead
from parallel_magics.loops.analysis.draws import may_draw
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import calls_in
from parallel_magics.loops.candidates import applies, datasets_, numpy_
from parallel_magics.loops.candidates.filling import Filled
from parallel_magics.loops.candidates.frames import FrameVariables
from parallel_magics.loops.candidates.head_start import HeadStart
from parallel_magics.loops.candidates.outer_loop import OuterLoop
from parallel_magics.loops.candidates.warm_up import LEAST_ITEM, LEAST_WITH_PROLOGUE, Costs, WarmUp, seconds_to_return
from parallel_magics.loops.planning import found
from parallel_magics.loops.planning.comprehensions import must_run_whole
from parallel_magics.loops.planning.forms import LoopSyntax, Shape, may_leave
from parallel_magics.loops.planning.sites import Site
from parallel_magics.loops.runtime import foresight, split
from parallel_magics.loops.runtime.consumer import LoopConsumer, label_of
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.loop import LARGE_DATA, TOO_QUICK, Hooks, Loop, LoopEnding
from parallel_magics.loops.runtime.memo import Memo
from parallel_magics.loops.runtime.plain import warn_of_idle_options
from parallel_magics.loops.runtime.program import Program
from parallel_magics.options import LoopOptions, flags_as_keywords
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.kinds import all_flat, loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users

_MOST_IDLE = 16  # cheap entries in a row, after which a candidate loop's hook is switched off
_FEW_ITEMS = 64  # a batch of no more items is given to the user's code in one piece
_SHOWN_FROM = 1.0  # seconds of work from which a candidate loop's later jobs show their progress
_WORTH_NEW_WORKERS = 0.7  # seconds of work that justify starting workers, or having them import a library
_SOONER = "To have them ready for a first loop, run %workers start after your imports."
_CALLBACK_HAS_EFFECTS = Setback(
    "the function that gets its generator's values may change or print something between one value and the next",
    "If the values can all be made first, put them in a list.",
)
# Returns the other arguments of a `zip` around the loop, which may end it early. None if there is no such `zip`.
Bounds = Callable[[], Iterable[Any]] | None


class CandidateOwner(Hooks, Protocol):
    """What a candidate loop needs from the `Search` that it belongs to."""

    options: LoopOptions
    sharing: int  # how many jobs of its candidate loops are open
    head_starts: list[HeadStart]  # one for each loop that is at its first item, the outermost first
    reminders: set[Callable[[], object]]  # the sampler's thread calls each once, at its next sample

    def may_share(self) -> bool:
        """Return whether the calling process and thread may start a job."""

    def listing(self, function: Any) -> Any:
        """Return a hooked version of a generator function that returns a list, or any other function as it is."""

    def keep(self, job: Generator[Any, None, None]) -> None:
        """Remember a job's generator, so that it is closed with the search if its reader leaves it open."""


class Inert:
    """A hook that does nothing. It replaces a `CandidateLoop` in a copy of the code, as made by another pickler."""

    on, returns = False, None
    # The endless items of a `while` loop that is rewritten as a `for` loop.
    passes = itertools.repeat(None)

    def method(self, method: Any) -> Any:
        return method


class _Stretch(NamedTuple):
    """A batch of items for the user's own code to run or, if `is_done`, of values that workers have computed."""

    is_done: bool
    content: Any


class CandidateLoop(Inert):
    """The hook around one loop, comprehension, `map` or `apply`, which the rewritten code uses while it is `on`.

    An "entry" is one execution of the loop. Where a method takes `plainly`, that runs the original code on some items.
    """

    def __init__(self, form: LoopSyntax, filename: str, owner: CandidateOwner, function: ast.AST | None = None) -> None:
        self.form, self.filename, self.owner, self._function = form, filename, owner, function
        self.on = True
        self.is_explicit = False  # the user has asked for it, so it runs as a cell's own loop does
        self.is_known_slow = False  # its items are known to be slow, so it needs no warm-up
        self.why: Setback | None = None  # if set, why it stays in the kernel for good
        self._modules: set[str] | None = None  # the modules that workers need, once the data has been packed
        self._has_waited = False  # the kernel has run items because the workers were not ready
        # Called when the hook is switched off.
        self.on_rest: Callable[[], object] = do_nothing
        # By thread id: the value of a `return` inside its job as a 1-tuple, or an empty tuple for a `break`.
        self.returns: dict[int, tuple[Any, ...]] = {}  # type: ignore[assignment]
        self.costs = Costs(form.node, waits=bool(owner.options.job.io or owner.options.job.rate))
        self._idle = 0  # how many entries in a row have been cheap
        self._jobs, self._busy = 0, threading.Lock()  # the lock is held while one of this loop's jobs is open
        self.number = 0  # its position in its `Search`, by which a store identifies it
        if owner.options.job.keep and function is None:
            self.costs.is_to_keep = form.shape in (Shape.MAP, Shape.METHOD) or bool(calls_in(form.node))
        self._lessons = Lessons()
        self._may_draw: bool | None = None
        self._sites: dict[object, tuple[Site, Memo]] = {}

    def __reduce__(self) -> Any:
        """Pickle as an `Inert` hook, so that a copy of the hooked code runs as plain Python."""
        return Inert, ()

    def items(self, iterable: Iterable[Any]) -> Iterable[Any]:
        """Return the items that a `for` or `while` loop should run itself. Workers may run the others meanwhile."""
        if not self.enter():
            return iterable
        stretches = self._stretches(iter(iterable), iterable, sys._getframe(1))
        return itertools.chain.from_iterable(map(operator.itemgetter(1), stretches))

    def returned(self) -> tuple[Any, ...] | None:
        """Take the value of a `return` that ran inside this thread's job, as a 1-tuple, or None if there was none.

        The code that `planning/forms.py` puts after the loop calls this, so that the user's function returns the value.
        """
        return self.returns.pop(threading.get_ident(), None)

    def was_left(self) -> bool:
        """Return whether this thread's job has ended by `break` or `return`, so that the loop's `else` is skipped."""
        return bool(self.returns.get(threading.get_ident())) or self.returned() is not None

    def suits(self, reader: Any, callback: Any = None) -> bool:
        """Return whether values may be computed ahead of `reader`, which by its name takes all and changes nothing.

        A function of the user's may have the same name. NumPy's functions tell a generator from other iterators.
        `callback` is a function that the reader calls between two values, such as the `key` of `max`.
        """
        if callback is not None and not read_ahead.only_computes(callback):
            self.why = _CALLBACK_HAS_EFFECTS
            self.rest()
            return False
        owner = reader.__func__ if type(reader) is MethodType else reader
        if type(owner) is FunctionType or isinstance(owner, type):
            return not is_users(owner)
        return str(getattr(reader, "__module__", "")) != "numpy" or reader.__name__ == "fromiter"

    def gather(self, iterable: Iterable[Any], plainly: Callable[[Iterable[Any]], Any]) -> Any:
        """Return the result of a list, set or dict comprehension, part of which workers may compute."""
        is_set = isinstance(self.form.node, ast.SetComp)
        if not self.enter():
            return set(plainly(iterable)) if is_set else plainly(iterable)
        result: Any = set() if is_set else plainly(())
        add = result.extend if type(result) is list else result.update
        before = 0

        def returning() -> float:
            return seconds_to_return(len(result) - before, result)

        stretches = self._stretches(iter(iterable), iterable, sys._getframe(1), returning=returning)
        for is_done, content in _joined(stretches) if self._makes_closures else stretches:
            before = len(result)
            add(content if is_done else plainly(content))
        return result

    def stream(self, iterable: Iterable[Any], plainly: Callable[[Iterable[Any]], Any], bounds: Bounds) -> Any:
        """Return an iterator over a generator expression's values, some of which workers may compute."""
        if not self.enter():
            return plainly(iterable)
        if len(self.form.node.generators) == 1:
            return self.values(iterable, plainly, sys._getframe(1), bounds)
        counts = [itertools.count()]  # with several clauses an item may give many values, so count what would be sent

        def counted(items: Iterable[Any]) -> Iterable[Any]:
            counts[0] = itertools.count()
            return map(operator.itemgetter(0), zip(plainly(items), counts[0], strict=False))

        return self.values(iterable, counted, sys._getframe(1), None, None, lambda: seconds_to_return(next(counts[0])))

    def map(self, make: Any, bounds: Bounds) -> Any:
        """Return a replacement for the builtin `map` that may use workers. Any other `make` is returned as it is."""
        if make is not map or not self.enter():
            return make
        frame = sys._getframe(1)

        def mapped(function: Any, *iterables: Iterable[Any]) -> Any:
            if function is next:  # its `StopIteration` must end the whole map
                return map(function, *iterables)
            if len(iterables) == 1:
                return self.values(iterables[0], functools.partial(map, function), frame, bounds, function)
            items, plainly = zip(*iterables, strict=False), functools.partial(itertools.starmap, function)
            return self.values(items, plainly, frame, bounds, functools.partial(_call_with, function))

        return mapped

    def keyed(self, choose: Any) -> Any:
        """Return a replacement for `max`, `min` or `sorted` that may compute the keys in workers."""
        if not any(choose is each for each in (max, min, sorted)) or not self.enter():
            return choose
        frame = sys._getframe(1)

        def chosen(iterable: Iterable[Any], /, *, key: Any, **keywords: Any) -> Any:
            if not applies.is_python(key) or not (choose is sorted or isinstance(iterable, Sized)):
                return choose(iterable, key=key, **keywords)
            items = list(iterable)
            keys = list(self.values(items, functools.partial(map, key), frame, None, key))
            is_whole = len(keys) == len(items)  # false if `key` raised `StopIteration`, which ends a `map`
            return choose(items, key=functools.partial(next, iter(keys)) if is_whole else key, **keywords)

        return chosen

    def listing(self, function: Any, reader: Any) -> Any:
        """Return a version of a generator function that makes its values at once, so that its loops may use workers.

        That is only right if `reader`, which gets the generator, would have done the same.
        """
        return self.owner.listing(function) if _reads_all_first(reader) and self.enter() else function

    def method(self, method: Any) -> Any:
        """Return a replacement that may use workers for a method of pandas, Datasets or NumPy, or else `method`."""
        if self.on and self.enter():
            for library in (each for each in (applies, datasets_, numpy_) if each.takes(method)):
                return functools.partial(library.call, self, method, sys._getframe(1))
        return method

    def values(
        self,
        iterable: Any,
        plainly: Any,
        frame: FrameType,
        bounds: Bounds,
        function: Any = None,
        returning: Callable[[], float] = float,
    ) -> Any:
        """Return an iterator over the values of all items, in order, whether the kernel or workers compute them.

        `frame` is the user's frame that holds the loop. For a `map`, `function` is what is called on each item.
        """
        stretches = self._stretches(iter(iterable), iterable, frame, bounds, function, returning)
        stretches = _joined(stretches) if self._makes_closures else stretches
        made = (content if is_done else plainly(content) for is_done, content in stretches)
        return itertools.chain.from_iterable(made)

    @functools.cached_property
    def _makes_closures(self) -> bool:
        """Whether it is a comprehension whose items must run in one call, so that their closures share variables."""
        return self.form.shape in (Shape.COMPREHENSION, Shape.GENERATOR) and must_run_whole(self.form.node)

    def enter(self) -> bool:
        """Count one entry into the loop, and return whether it should be watched."""
        self._idle += not self.is_explicit
        if self._idle > _MOST_IDLE:
            self.rest()
        return self.on and not self._busy.locked() and self.owner.may_share()

    def rest(self) -> None:
        """Switch the hook off, if the loop has been cheap too many times in a row or must stay in the kernel."""
        if (self.on and self._idle > _MOST_IDLE) or self.why:
            self.on = False
            self.on_rest()

    def wake(self) -> None:
        """Switch the hook on again for a few entries, since the items may have become slower."""
        if not self.on and not self.why:
            self.on, self._idle = True, _MOST_IDLE - 2

    def decline(self, setback: Setback, variables: FrameVariables) -> None:
        """Leave the loop to the kernel for good. Warn if the user had asked for workers, or an option needs them."""
        why, advice = variables.as_written(setback.why), variables.as_written(setback.advice)
        advice = flags_as_keywords(advice) if self.owner.takes_keywords else advice
        self.why, line = Setback(why, advice), (self.filename, self.form.node.lineno)
        if not warn_of_idle_options(self.owner.options.job, self.why, line, is_paced=False) and self.is_explicit:
            warn(SerialLoopWarning(f"This loop runs in the kernel: {why}. {advice}".rstrip()), line)
        self.rest()

    def note(self, warm_up: WarmUp, count: int, seconds: float) -> None:
        """Record the time of some items, and keep the hook on if they are slow enough to be worth sending."""
        warm_up.note(count, seconds)
        if warm_up.seconds > 0.001 and warm_up.each >= LEAST_ITEM and not self.costs.has_large_results:
            self._idle = 0

    @property
    def reason(self) -> Setback:
        """The reason why the kernel has run this loop's items."""
        if self.why or self.costs.has_large_results:
            return self.why or SLOW_COPIES
        if self.costs.least_for_data and not self._jobs:
            return LARGE_DATA
        if self.is_alone:
            return Setback("there is only one worker")
        if self._modules is not None and not self._jobs:
            return Setback("its loop had ended before the workers had started and imported its libraries", _SOONER)
        if self._has_waited and self._jobs == 1:
            return Setback("its loop ran there until the workers had started and imported its libraries", _SOONER)
        if name := found.carried_name(self.form):
            return Setback(f"each iteration needs the `{name}` of the one before")
        return Setback(self.costs.shortfall)

    @property
    def workers(self) -> int:
        return self.owner.options.job.io or pools.choose_pool(self.owner.options.job).workers

    @property
    def is_alone(self) -> bool:
        """Whether there is only one worker, and no option that would still make a job worthwhile."""
        return self.workers == 1 and not (self.costs.waits or self.owner.options.job.keep)

    @property
    def in_threads(self) -> bool:
        return bool(self.owner.options.job.io)

    @property
    def reminders(self) -> set[Callable[[], object]]:
        """The functions that the sampler's thread will call once, at its next sample."""
        return self.owner.reminders

    def _is_eager(self, frame: FrameType) -> bool:
        """Return whether to start a job at once, with no warm-up.

        That includes a loop that may draw under `--seed`, whose numbers must not depend on how long a warm-up took.
        """
        if self.is_explicit or self.is_known_slow:
            return True
        if self.owner.options.job.seed is not None and self._may_draw is None:
            self._may_draw = may_draw([self.form.node], Facts(frame.f_globals, own=cpython.locals_of(frame)))
        return bool(self._may_draw)

    def _stretches(
        self,
        iterator: Iterator[Any],
        iterable: Any,
        frame: FrameType,
        bounds: Bounds = None,
        function: Any = None,
        returning: Callable[[], float] = float,
    ) -> Iterator[_Stretch]:
        """Yield one entry's items or values in batches, and meanwhile show the loop on its cell's row in the monitor.

        `returning` estimates how long workers would have taken to send back the values of the latest batch.
        """
        warm_up, row = WarmUp(self.costs), rows.of_cell()
        total = None if iterable is self.passes else sources.length_of(iterable, iterator)
        stretches = self._divide(iterator, iterable, total, warm_up, frame, bounds, function, returning)
        if not row or row.activities:  # only the outermost loop is shown
            yield from stretches
            return
        shown, has_ended = OuterLoop(row, self._label, total, warm_up, self.owner.options.job.progress), False
        try:
            with closing(stretches):
                for is_done, content in stretches:
                    yield _Stretch(is_done, content if is_done else shown.counting(content))
            has_ended = True
        finally:
            shown.close(has_ended)

    @functools.cached_property
    def _label(self) -> str:
        return label_of(self.filename, self.form.node.lineno)

    def _divide(
        self,
        iterator: Iterator[Any],
        iterable: Any,
        total: int | None,
        warm_up: WarmUp,
        frame: FrameType,
        bounds: Bounds,
        function: Any,
        returning: Callable[[], float],
    ) -> Generator[_Stretch, None, None]:
        """Yield batches of items for the kernel and time them, until the remaining items are worth a job."""
        jobs, eager = self.owner.jobs, self._is_eager(frame)
        items, self.costs.is_stored = sources.once(iterator), sources.is_stored(iterator)
        for first in items if self.costs.is_stored else warm_up.timed(items):
            left = None if total is None else max(1, total - warm_up.done)
            likely = self._likely_left(warm_up, left)
            is_worth = eager or (warm_up.is_worth_a_job(likely, first) and self.has_workers(warm_up, likely))
            if is_worth and _are_long_enough(bounds, total):
                is_inside = self.owner.jobs > jobs  # an inner loop has used the workers
                is_better_inside = is_inside and (self.costs.waits or (left or 0) < self.workers)
                if self.is_explicit or not (is_better_inside or self.is_alone):
                    feed = LoopFeed(iterable, frame.f_globals, iterator, warm_up.done)
                    feed.begin_with(first, left and warm_up.done + left)
                    feed.generators += self.costs.generators
                    if (rest := (yield from self.share(feed, frame, function, warm_up, is_inside))) is not None:
                        yield _Stretch(False, rest)
                        return
            # Any result is large beside a very quick item, so that is no reason to stop timing: later ones may be slow.
            is_slow_to_return = self.costs.has_large_results and warm_up.done > 64 and warm_up.each >= LEAST_ITEM
            if warm_up.is_hopeless or self.why or is_slow_to_return:
                self.costs.has_stopped_timing = warm_up.is_hopeless
                yield _Stretch(False, (first,))
                yield _Stretch(False, items)
                return
            count, started = warm_up.next_stretch(left), time.perf_counter()
            is_untimed = not (warm_up.done or warm_up.each)
            early = (
                self._head_start(iterator, iterable, frame, function, warm_up)
                if is_untimed and not bounds
                else nullcontext()
            )
            with early as head_start:
                if count <= _FEW_ITEMS:
                    yield _Stretch(False, itertools.chain((first,), itertools.islice(items, count - 1)))
                else:  # each iterator that the items pass through slows a quick loop by a tenth
                    yield _Stretch(False, (first,))
                    yield _Stretch(False, items if left and count >= left else itertools.islice(items, count - 1))
                self.note(warm_up, min(count, left or count), seconds := time.perf_counter() - started)
                self.costs.weigh_results(seconds, returning)
                job = head_start and head_start.take_over()
            if job:
                deque(items, maxlen=0)  # the job reads a second iterator over the same items
                yield _Stretch(False, (yield from self._drive(job, warm_up)))
                return
        if total is None:
            warm_up.note_end_in_last_batch()

    def _likely_left(self, warm_up: WarmUp, left: int | None) -> int | None:
        """Return how many of the `left` items are likely to run. A search is taken to be halfway to its `break`."""
        return min(left, max(_FEW_ITEMS, warm_up.done)) if left and self._may_end_early else left

    @functools.cached_property
    def _may_end_early(self) -> bool:
        return self.form.shape is Shape.LOOP and may_leave(self.form.node)

    @contextmanager
    def _head_start(
        self, iterator: Iterator[Any], iterable: Any, frame: FrameType, function: Any, warm_up: WarmUp
    ) -> Iterator[HeadStart | None]:
        """Let the sampler's thread start later items in workers, while the kernel runs an untimed first item."""
        if not foresight.matches_plain_python(self.owner.options.job):
            yield None
            return
        jobs = self.owner.jobs

        def make_loop() -> Loop:
            twin, variables = sources.twin_of(iterator), FrameVariables(frame, *self._variables)
            if not twin or self.is_alone or self.owner.sharing or self.owner.jobs > jobs:
                raise UnsafeLoop("The other items cannot be had, or a loop inside it has the workers.")
            feed = LoopFeed(iterable, frame.f_globals, twin, done=1)
            feed.was_iterator, feed.total = iterator is iterable, (sources.length_of(twin, twin) or 0) + 1
            loop = self._loop(feed, frame, variables, function, warm_up, is_inside=False)
            if not (feed.peek() and foresight.is_private(loop.syntax.iter, feed, variables)):
                raise UnsafeLoop("It has no other items, or other code may read them.")
            return loop

        self.owner.head_starts.append(head_start := HeadStart(make_loop))
        try:
            yield head_start
        finally:
            self.owner.head_starts.remove(head_start)
            head_start.close()

    def has_workers(self, warm_up: WarmUp, left: int | None) -> bool:
        """Return whether a job can start now, and start the workers if there is enough work for that.

        Return False while they start or import libraries, if the kernel does better to run more items meanwhile.
        """
        if self._modules is None or self.in_threads:
            return True
        choice = pools.choose_pool(self.owner.options.job)
        is_cells_while = isinstance(self.form.node, ast.While) and self.form.outermost and self._function is None
        is_short = self.costs.spent + warm_up.each * (left or 0) < _WORTH_NEW_WORKERS and not is_cells_while
        if is_short and choice.is_cold(self._modules):
            warm_up.is_waiting = True
        else:
            wait = choice.get_ready(self._modules)
            warm_up.is_waiting = bool(wait) and not warm_up.outlasts(wait, left, self.workers)
        self._has_waited |= warm_up.is_waiting
        return not warm_up.is_waiting

    def share(
        self, feed: LoopFeed, frame: FrameType, function: Any, warm_up: WarmUp, is_inside: bool = False
    ) -> Generator[_Stretch, None, Iterator[Any] | None]:
        """Start a job for the feed's items, yield the workers' values, and return the items left for the kernel.

        Return None if nothing was done, because the workers are not ready.
        """
        if self._busy.locked():
            return feed.reader.rest()
        variables = FrameVariables(frame, *self._variables)
        was_to_keep, self.costs.is_to_keep = self.costs.is_to_keep, False
        try:
            consumer = LoopConsumer(loop := self._loop(feed, frame, variables, function, warm_up, is_inside))
            if not (self.is_explicit or self._prepare(loop, warm_up, waits=not (was_to_keep or self._is_eager(frame)))):
                return feed.reader.rest() if self.why or len(feed.reader.ahead) > 1 else None
        except (CannotSend, UnsafeLoop) as error:
            self.decline(Setback.of(error), variables)
            return feed.reader.rest()
        yield _Stretch(True, ())  # an empty batch tells the caller that there is a job, before any item can fail
        job = Job(consumer, loop.options.job)
        job.ledger.feed = feed
        job.ledger.skip(warm_up.done)
        return (yield from self._drive(job, warm_up))

    def _drive(self, job: Job, warm_up: WarmUp) -> Generator[_Stretch, None, Iterator[Any]]:
        """Run a job and yield its values, then record whether it paid. Return the items that it did not run."""
        consumer, owner, started = job.consumer, self.owner, time.perf_counter()
        assert isinstance(consumer, LoopConsumer) and isinstance(consumer.loop.variables, FrameVariables)
        variables = consumer.loop.variables
        if not self._busy.acquire(blocking=False):  # another thread has come first
            return consumer.loop.feed.reader.rest()
        loop, owner.sharing, self._jobs, self._idle = consumer.loop, owner.sharing + 1, self._jobs + 1, 0
        owner.keep(values := consumer.stream(job))
        try:
            yield from map(functools.partial(_Stretch, True), values)
        except BaseException as error:
            owner.jobs += job.ledger.position > warm_up.done
            # Before Python 3.12, a comprehension is a function of its own.
            is_inline = self.form.shape is Shape.COMPREHENSION and sys.version_info >= (3, 12)
            may_be_unbound = is_inline or self.form.shape is Shape.LOOP
            if isinstance(error, NameError) and may_be_unbound and (unbound := variables.unbound_local(error)):
                raise unbound from None
            raise
        finally:
            owner.sharing -= 1
            self._busy.release()
            values.close()
            variables.write_back()
        result = variables.get(found.RETURNED)
        if result or (loop.ending is LoopEnding.BREAK and self.form.node.orelse):
            self.returns[threading.get_ident()] = result or ()
        if loop.setback and loop.setback.is_about_speed and self.is_explicit:
            self.is_explicit = False  # later calls start in the kernel
        elif loop.setback and not self.is_explicit and job.ledger.position + 1 != loop.feed.total:  # not only the last
            self.decline(loop.setback, variables)
        elif (count := job.ledger.position - warm_up.done) and not loop.setback:
            owner.jobs += 1
            self.costs.note_job(count, loop.item_seconds or warm_up.each, time.perf_counter() - started)
        variables.cells.clear()  # the last job must not keep the function's objects alive
        return consumer.left

    def _prepare(self, loop: Loop, warm_up: WarmUp, waits: bool) -> bool:
        """Plan the loop and pack its data. Return whether its job should start now.

        With `waits`, the job may be put off until the workers are ready.
        """
        options, feed = loop.options.job, loop.feed
        if not (program := loop.choose(options)):
            assert loop.setback is not None and isinstance(loop.variables, FrameVariables)
            if loop.setback is LARGE_DATA:  # more work may come, which would repay that
                self.costs.least_for_data = loop.least_work
            else:
                self.decline(loop.setback, loop.variables)
            return False
        if self.in_threads or self._modules is not None:
            return True
        shared = loop.packed = split.pack(loop, program, pools.choose_pool(options))
        if not all_flat(loop.first) and program.plan.whole_item:
            shared.pack_items(loop.first, {"item": loop.first[0]})
        self._modules = set(shared.required)
        return (
            not waits
            or len(feed.reader.ahead) > 1
            or self.has_workers(warm_up, self._likely_left(warm_up, feed.total and feed.total - warm_up.done))
        )

    @functools.cached_property
    def _variables(self) -> tuple[set[str], set[str]]:
        """The names that the loop uses, and those that it may assign."""
        return found.variables_of(self.form)

    def _loop(
        self,
        feed: LoopFeed,
        frame: FrameType,
        variables: FrameVariables,
        function: Any,
        warm_up: WarmUp,
        is_inside: bool,
    ) -> Loop:
        """Return a `Loop` for this entry, from which a job can be made. May raise `UnsafeLoop`.

        `is_inside` means that a loop inside this one has already used the workers.
        """
        if self.owner.options.job.keep and not self.form.is_numbered:
            raise UnsafeLoop("A store has no place for a loop of this form.")
        if (key := tuple(variables.names.items())) not in self._sites:
            if variables.local and not cpython.can_store_locals():
                raise UnsafeLoop("This Python has no way to assign the variables of a running function.")
            if variables.local and "UnboundLocalError" in self._variables[0]:
                raise UnsafeLoop("It catches UnboundLocalError, which only its own function can raise.")
            if self._function:
                found.check_closures(self.form, self._function, variables.local)
            self._sites[key] = found.site_of(self.form, variables.names), Memo()
        (site, memo), filled = self._sites[key], Filled(self.form.filled, frame) if self.form.filled else None
        variables.declare(found.RETURNED)
        variables.add(self.owner.name, self.owner)
        if function:
            variables.add(found.FUNCTION, function)

        def check(program: Program, facts: Facts) -> None:
            """Raise `UnsafeLoop` if the plan is unsafe where this loop stands, or would slow an inner loop's jobs."""
            plan = program.plan
            if filled:
                filled.guard(program, facts, feed.reach)
            if program.is_repeat:
                return
            is_free = foresight.matches_plain_python(self.owner.options.job) and not self.is_explicit
            if is_free and plan.prologue and 0 < warm_up.each < LEAST_WITH_PROLOGUE:
                raise UnsafeLoop(TOO_QUICK.why)
            if is_inside and plan.cost:
                raise UnsafeLoop(foresight.why_ordered(plan).why)
            for each in facts.callees.functions:
                if shared := names_in(code := code_of(each)).written_cells & {*code.co_freevars} & variables.outer:
                    raise UnsafeLoop(f"It uses `{min(shared)}`, which `{each.__name__}` assigns with `nonlocal`.")
            for name in sorted(variables.of_module):
                is_changed = variables.names.get(name, name) in plan.carried.keys() | plan.bound
                if is_changed and any(name in each.__code__.co_names for each in facts.callees.functions):
                    raise UnsafeLoop(f"It changes `{name}`, which other functions of its module use.")

        return Loop(
            site=site,
            filename=self.filename,
            name=f"place {self.number}, 0: {ast.unparse(site.loop.target)}",
            variables=variables,
            options=self._options(variables.names, warm_up.each * (feed.total or 0)),
            hooks=self.owner,
            feed=feed,
            is_explicit=self.is_explicit,
            check=check,
            memo=memo,
            lessons=self._lessons,
            item_seconds=self.costs.each,
            work_left=warm_up.work(self._likely_left(warm_up, feed.total and feed.total - warm_up.done)),
        )

    def _options(self, names: dict[str, str], seconds: float) -> LoopOptions:
        """Return the options for one job of this loop, with the variables that they name renamed as in `names`.

        `seconds` is the expected work, which decides whether a job after the first shows its progress.
        """
        options, job = self.owner.options, self.owner.options.job
        job = dataclasses.replace(job, private=tuple(names.get(name, name) for name in job.private))
        if not self.is_explicit:  # the user's code expects a value for every item
            job = dataclasses.replace(job, errors="raise", retries=job.retries if job.io else 0)
        if self._jobs:  # with `reuse` it would get the results of its own earlier entries
            job = dataclasses.replace(job, reuse=False, progress=job.progress and seconds >= _SHOWN_FROM)
        return dataclasses.replace(options, job=job, ordered=tuple(names.get(name, name) for name in options.ordered))


def _joined(stretches: Iterator[_Stretch]) -> Iterator[_Stretch]:
    """Join the kernel's successive batches into one, up to the first value that workers compute."""
    filled = (each for each in stretches if not each.is_done or each.content)
    for is_done, some in itertools.groupby(filled, operator.attrgetter("is_done")):
        yield _Stretch(is_done, itertools.chain.from_iterable(each.content for each in some))


def _reads_all_first(reader: Any) -> bool:
    """Return whether this callable takes all of an iterator's values before it looks inside any."""
    is_builtin = any(reader is each for each in (list, tuple, sorted))
    is_join = type(getattr(reader, "__self__", None)) in (str, bytes)
    return is_builtin or is_join or any(reader is each for each in loaded("pandas", "DataFrame", "concat"))


def _call_with(function: Any, arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


def _are_long_enough(bounds: Bounds, total: int | None) -> bool:
    """Return whether an enclosing `zip` will read all `total` items, because its other arguments are as long."""
    return not bounds or (
        total is not None and all(isinstance(each, Sized) and len(each) >= total for each in bounds())
    )
