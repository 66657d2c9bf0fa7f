"""Watches one form of repeated work, each time that Python comes to it."""

import ast
import dataclasses
import enum
import functools
import itertools
import operator
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from types import FrameType
from typing import Any, NamedTuple, Protocol

from parallel_magics.errors import ParallelWarning, UnsafeLoop, add_note, warn
from parallel_magics.jobs import pools
from parallel_magics.jobs.input import sources
from parallel_magics.loops.places import applies
from parallel_magics.loops.places.filling import Filled
from parallel_magics.loops.places.sharing import Hooks, Sharing
from parallel_magics.loops.places.trial import LEAST_ITEM, Costs, Trial
from parallel_magics.loops.places.variables import Variables
from parallel_magics.loops.planning import found
from parallel_magics.loops.planning.forms import Form, Shape
from parallel_magics.loops.planning.sites import Site, refuse
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.memo import Memo
from parallel_magics.options import LoopOptions

_MOST_IDLE = 16  # cheap entries in a row, after which a place stops looking
_SHOWN_FROM = 1.0  # seconds of work, for a place's later jobs to show their progress
_DRAWING = frozenset({"random", "rand", "randn", "normal", "choice", "sample", "shuffle", "integers", "uniform"})
_KEYWORDS = "With @pm.parallel these options are keywords, such as allow_break=True, and `return` counts as `break`."
Bounds = Callable[[], Iterable[Any]] | None


class Standing(enum.Enum):
    """How far a place is trusted."""

    FOUND = "Its first items run in the kernel. It goes to workers if that pays, and comes back at any trouble."
    AWAITED = "The same, but it is known to be slow, so that no item need run in the kernel first."
    CHOSEN = "The user has asked for it, so it runs as a cell's loop does."


class Owner(Hooks, Protocol):
    """The search that a place belongs to."""

    options: LoopOptions
    sharing: int  # how many jobs of its places are open

    def may_share(self) -> bool: ...

    def keep(self, job: Generator[Any, None, None]) -> None:
        """It is closed when the search is, if its reader has left it open."""


class Inert:
    """Stands for a place in a copy of the code, such as another library's pickler makes."""

    on, returns = False, None
    passes = itertools.repeat(None)

    def method(self, method: Any) -> Any:
        return method


class _Stretch(NamedTuple):
    """Some items for the plain code to run, or values that workers have made."""

    is_done: bool
    content: Any


class Place(Inert):
    """The hook of one form. The rewritten code calls it only while it is `on`."""

    def __init__(self, form: Form, filename: str, owner: Owner, function: ast.AST | None = None) -> None:
        self.form, self.filename, self.owner, self._function = form, filename, owner, function
        self.on, self.standing = True, Standing.FOUND
        self.why: str | None = None  # it stays in the kernel for good
        self.on_rest: Callable[[], object] = bool
        self.returns: dict[int, tuple[Any]] = {}  # type: ignore[assignment]  # by thread
        self.costs, self._idle, self._jobs, self._busy = (
            Costs(bool(owner.options.job.io or owner.options.job.rate)),
            0,
            0,
            threading.Lock(),
        )
        self.number = 0  # in its search
        has_call = form.shape in (Shape.MAP, Shape.METHOD) or any(isinstance(n, ast.Call) for n in ast.walk(form.node))
        self.costs.is_to_keep = bool(owner.options.job.keep) and function is None and has_call
        self._sites: dict[object, tuple[Site, Memo]] = {}

    def __reduce__(self) -> Any:
        return Inert, ()

    def items(self, iterable: Iterable[Any]) -> Iterable[Any]:
        if not self.enter():
            return iterable
        stretches = self._stretches(iter(iterable), iterable, sys._getframe(1))
        return itertools.chain.from_iterable(map(operator.itemgetter(1), stretches))

    def returned(self) -> tuple[Any] | None:
        return self.returns.pop(threading.get_ident(), None)

    def gather(self, iterable: Iterable[Any], plainly: Callable[[Iterable[Any]], Any]) -> Any:
        is_set = isinstance(self.form.node, ast.SetComp)
        if not self.enter():
            return set(plainly(iterable)) if is_set else plainly(iterable)
        result: Any = set() if is_set else plainly(())
        add = result.extend if type(result) is list else result.update
        for is_done, content in self._stretches(iter(iterable), iterable, sys._getframe(1)):
            add(content if is_done else plainly(content))
        return result

    def stream(self, iterable: Iterable[Any], plainly: Callable[[Iterable[Any]], Any], bounds: Bounds) -> Any:
        if not self.enter():
            return plainly(iterable)
        return self.values(iterable, plainly, sys._getframe(1), bounds)

    def map(self, make: Any, bounds: Bounds) -> Any:
        if make is not map or not self.enter():
            return make
        frame = sys._getframe(1)

        def mapped(function: Any, *iterables: Iterable[Any]) -> Any:
            if len(iterables) == 1:
                return self.values(iterables[0], functools.partial(map, function), frame, bounds, function)
            items, plainly = zip(*iterables, strict=False), functools.partial(itertools.starmap, function)
            return self.values(items, plainly, frame, bounds, functools.partial(_call_with, function))

        return mapped

    def keyed(self, choose: Any) -> Any:
        if not any(choose is each for each in (max, min, sorted)) or not self.enter():
            return choose
        frame = sys._getframe(1)

        def chosen(iterable: Iterable[Any], /, *, key: Any, **keywords: Any) -> Any:
            if not applies.is_python(key) or not (choose is sorted or isinstance(iterable, Sized)):
                return choose(iterable, key=key, **keywords)
            items = list(iterable)
            keys = list(self.values(items, functools.partial(map, key), frame, None, key))
            is_whole = len(keys) == len(items)  # else `map` has taken a `StopIteration` of the key's for the end
            return choose(items, key=functools.partial(next, iter(keys)) if is_whole else key, **keywords)

        return chosen

    def method(self, method: Any) -> Any:
        if self.on and self.enter() and applies.takes(method):
            return functools.partial(applies.call, self, method, sys._getframe(1))
        return method

    def values(self, iterable: Any, plainly: Any, frame: FrameType, bounds: Bounds, function: Any = None) -> Any:
        stretches = self._stretches(iter(iterable), iterable, frame, bounds, function)
        made = (content if is_done else plainly(content) for is_done, content in stretches)
        return itertools.chain.from_iterable(made)

    def enter(self) -> bool:
        """Whether this entry is to be watched."""
        self._idle += self.standing is not Standing.CHOSEN
        if self._idle > _MOST_IDLE:
            self.rest()
        return self.on and not self._busy.locked() and self.owner.may_share()

    def rest(self) -> None:
        if (self.on and self._idle > _MOST_IDLE) or self.why:
            self.on = False
            self.on_rest()

    def wake(self) -> None:
        """Its items may have become slower."""
        if not self.on and not self.why:
            self.on, self._idle = True, _MOST_IDLE - 2

    def decline(self, why: str) -> None:
        if (options := self.owner.options.job).rate or options.keep:
            loss = "`rate` does not pace it" if options.rate else "its items are not kept"
            words = f"This loop runs in the kernel, where {loss}: {why[0].lower()}{why[1:]}."
            warn(ParallelWarning(words), (self.filename, self.form.node.lineno))
        self.why = why
        self.rest()

    def note(self, trial: Trial, count: int, seconds: float) -> None:
        trial.note(count, seconds)
        if trial.seconds > 0.001 and trial.each >= LEAST_ITEM:
            self._idle = 0

    @property
    def workers(self) -> int:
        return self.owner.options.job.io or pools.choose_pool(self.owner.options.job).workers

    @property
    def is_alone(self) -> bool:
        """Whether a job would gain nothing."""
        return self.workers == 1 and not (self.costs.waits or self.owner.options.job.keep)

    @property
    def in_threads(self) -> bool:
        return bool(self.owner.options.job.io)

    def _is_eager(self) -> bool:
        """With `--seed`, the numbers must not depend on how long a trial took."""
        if self.standing is not Standing.FOUND:
            return True
        words = (getattr(node, "attr", "") for node in ast.walk(self.form.node))
        return self.owner.options.job.seed is not None and not _DRAWING.isdisjoint(words)

    def _stretches(
        self, iterator: Iterator[Any], iterable: Any, frame: FrameType, bounds: Bounds = None, function: Any = None
    ) -> Iterator[_Stretch]:
        trial, jobs, eager = Trial(self.costs), self.owner.jobs, self._is_eager()
        total = None if iterable is self.passes else sources.length_of(iterable, iterator)
        for first in iterator:
            left = None if total is None else max(1, total - trial.done)
            is_worth = eager or trial.is_worth_a_job(left, first)
            if is_worth and _are_long_enough(bounds, total):
                is_better_inside = self.owner.jobs > jobs and (self.costs.waits or (left or 0) < self.workers)
                if self.standing is Standing.CHOSEN or not (is_better_inside or self.is_alone):
                    feed = LoopFeed(iterator, frame.f_globals)
                    feed.begin_with(first, left)
                    rest = yield from self.share(feed, frame, function, trial, inner=self.owner.jobs > jobs)
                    yield _Stretch(False, rest)
                    return
            if trial.is_hopeless or self.why:
                yield _Stretch(False, (first,))
                yield _Stretch(False, iterator)
                return
            count, started = trial.next_stretch(left), time.perf_counter()
            yield _Stretch(False, itertools.chain((first,), itertools.islice(iterator, count - 1)))
            self.note(trial, min(count, left or count), time.perf_counter() - started)

    def share(
        self, feed: LoopFeed, frame: FrameType, function: Any, trial: Trial, inner: bool = False
    ) -> Generator[_Stretch, None, Iterator[Any]]:
        """Yields the values that workers make, and returns the items that the kernel must still run."""
        if not self._busy.acquire(blocking=False):
            return feed.reader.rest()
        owner, each, started = self.owner, trial.each, time.perf_counter()
        owner.sharing, self.costs.is_to_keep = owner.sharing + 1, False
        try:
            variables = Variables(frame, *self._variables, {found.FUNCTION: function} if function else {})
            variables.add(found.RETURNED)
            try:
                sharing = self._sharing(variables, quiet=bool(self._jobs) and each * (feed.total or 0) < _SHOWN_FROM)
            except UnsafeLoop as error:
                if self.standing is Standing.CHOSEN:
                    add_note(error, _KEYWORDS)
                    raise
                self.decline(str(error).partition(". ")[0].rstrip("."))
                return feed.reader.rest()
            sharing.item_seconds, sharing.before = self.costs.each, trial.done
            filled = Filled(self.form.filled, frame) if self.form.filled else None
            if why := sharing.prepare(feed, filled, inner):
                self.decline(variables.as_written(why))
                return feed.reader.rest()
            self._jobs, self._idle, job = self._jobs + 1, 0, sharing.run()
            owner.keep(job)
            for values in job:
                yield _Stretch(True, values)
            if result := variables.get(found.RETURNED):
                self.returns[threading.get_ident()] = result
            if sharing.trouble:
                self.decline(variables.as_written(sharing.trouble))
            elif sharing.applied:
                owner.jobs += 1
                self.costs.note_job(sharing.applied, sharing.item_seconds or each, time.perf_counter() - started)
            return sharing.left
        finally:
            owner.sharing -= 1
            self._busy.release()

    @functools.cached_property
    def _variables(self) -> tuple[set[str], set[str]]:
        return found.variables_of(self.form)

    def _sharing(self, variables: Variables, quiet: bool) -> Sharing:
        """Raises `UnsafeLoop`."""
        options, key = self.owner.options, tuple(variables.names.items())
        if key not in self._sites:
            site = found.site_of(self.form, variables.names)
            if self.form.shape is not Shape.LOOP or self.standing is Standing.CHOSEN:
                refuse(ast.Module([], []), [site], variables.namespace, options)
            else:  # only the plan can tell whether a `break` goes ahead
                refuse(ast.Module([], []), [site], variables.namespace, dataclasses.replace(options, allow_break=True))
            if self._function:
                found.check_closures(self.form, self._function, variables.local)
            self._sites[key] = site, Memo()
        if quiet:
            options = dataclasses.replace(options, job=dataclasses.replace(options.job, progress=False))
        if self._jobs and options.job.reuse:  # it would be given the results of its own earlier entries
            options = dataclasses.replace(options, job=dataclasses.replace(options.job, reuse=False))
        site, memo = self._sites[key]
        sharing = Sharing(site, self.filename, variables, options, self.owner, self.standing is not Standing.CHOSEN)
        sharing.memo, sharing.number = memo, self.number
        return sharing


def _call_with(function: Any, arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


def _are_long_enough(bounds: Bounds, total: int | None) -> bool:
    """`zip` reads it to its end only if its other arguments last as long."""
    return not bounds or (
        total is not None and all(isinstance(each, Sized) and len(each) >= total for each in bounds())
    )
