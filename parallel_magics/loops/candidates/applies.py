"""Runs the calls of pandas' `apply` and similar methods in workers.

pandas still makes the calls and builds the result. It is given a stand-in for the user's function, which returns the
values that workers have computed.
"""

import functools
import itertools
import operator
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType, MethodType
from typing import Any, Protocol

from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import add_note
from parallel_magics.jobs.run import Setback
from parallel_magics.loops.candidates.warm_up import LEAST_ITEM, Costs, WarmUp
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.worker.arguments import FreshRows, Grouped, Plain, Rows
from parallel_magics.loops.worker.task import Raised, unwrap
from parallel_magics.patches import Patches
from parallel_magics.system import collector
from parallel_magics.telemetry.text import glance
from parallel_magics.transfer.adapters import cpython, pandas_
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.kinds import all_flat, dataframe_types, loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, is_users

_MOST_KEPT = 1 << 14  # calls whose outcomes are kept, so that a second pass of pandas takes the same path
_FEWEST_TIMED = 256  # calls that are timed in a row, however quick they are
_TIMED_THROUGHOUT = 8e-6  # seconds of a call that is worth timing every time; timing adds a twentieth
_LEAST_COUNTED = 4e-7  # seconds; even counting quicker calls would slow them noticeably
_ANSWERING = 1.5e-6  # the further seconds that a call must take, to repay collecting its argument and answering it
_OWN_KEYWORDS = ("func", "arg")  # the keywords by which pandas takes the user's function


class Sharer(Protocol):
    """What this module needs from the `CandidateLoop` of a method call."""

    costs: Costs
    why: Setback | None

    @property
    def reminders(self) -> set[Callable[[], object]]:
        """The functions that the sampler's thread will call once, at its next sample."""

    @property
    def is_alone(self) -> bool:
        """Whether there is only one worker, and no option that would still make a job worthwhile."""

    @property
    def in_threads(self) -> bool:
        """Whether a job would run in threads, because of `io`."""

    def values(self, iterable: Any, plainly: Any, frame: FrameType, bounds: None, function: Any) -> Any:
        """Return an iterator over the function's values for all items, whether the kernel or workers compute them."""

    def note(self, warm_up: WarmUp, count: int, seconds: float) -> None:
        """Record that `count` calls took this long in the kernel."""

    def has_workers(self, warm_up: WarmUp, left: int | None) -> bool:
        """Return whether a job can start now, and start the workers if the `left` calls are worth that."""

    def share(self, feed: LoopFeed, frame: FrameType, function: Any, warm_up: WarmUp) -> Generator[Any, None, Any]:
        """Start a job that calls `function` on the feed's items, and yield `(True, values)` for each batch."""


def _is_groupby(obj: object) -> bool:
    return isinstance(obj, loaded("pandas.api.typing", "DataFrameGroupBy", "SeriesGroupBy"))


def _is_window(obj: object) -> bool:
    return isinstance(obj, loaded("pandas.api.typing", "Rolling", "Expanding"))


def takes(method: Any) -> bool:
    """Return whether this is a method of a pandas dataframe, series, groupby or window."""
    owner = getattr(method, "__self__", None)
    return isinstance(owner, dataframe_types()) or _is_groupby(owner) or _is_window(owner)


def is_python(function: Any) -> bool:
    """Return whether this is a Python callable, which is safe to replace with a stand-in.

    pandas has faster paths for a name, a ufunc or a builtin, and recognizes those by identity.
    """
    is_object = callable(function) and is_users(type(function)) and not isinstance(function, dict)
    return (
        is_object
        or isinstance(function, FunctionType | MethodType | functools.partial)
        or hasattr(function, "cache_info")
    )


def call(candidate: Sharer, method: Any, frame: FrameType, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a pandas method with a stand-in for the user's function, and name the row or group in any error."""
    key = None if arguments else next((word for word in _OWN_KEYWORDS if word in keywords), None)
    function = arguments[0] if arguments else keywords.get(key or "")
    if not is_python(function) or keywords.get("engine"):
        return method(*arguments, **keywords)

    def with_function(which: Any, other: Any) -> Any:
        """Call the method `which` with the user's arguments, but with `other` in place of their function."""
        return which(**keywords | {key: other}) if key else which(other, *arguments[1:], **keywords)

    axis = keywords.get("axis", next(iter(arguments[1:]), 0))
    owner, name = method.__self__, getattr(method, "__name__", "")
    is_dataframe_apply = name in ("apply", "inner") and isinstance(owner, dataframe_types()) and owner.ndim == 2
    takes_rows = is_dataframe_apply and axis in (1, "columns")
    calls = Calls(candidate, frame, owner, function, by_rows=takes_rows and not keywords.get("raw"))
    calls.takes_rows = takes_rows
    calls.again = functools.partial(with_function, _without_bar(method))
    try:
        return with_function(method, calls.stand_in)
    except Exception as error:
        with suppress(Exception):
            note = f"Raised by {_describe(owner, _argument_in(error, function, calls.latest))}."
            if note not in getattr(error, "__notes__", ()):
                add_note(error, note)
        raise
    finally:
        calls.close()


def _without_bar(method: Any) -> Any:
    """Return the pandas method behind tqdm's `progress_apply`, whose closure holds its name, or else `method`.

    `_coming_arguments` runs pandas a second time, and that must not show a second bar.
    """
    function = method.__func__
    if not str(function.__module__).startswith("tqdm"):
        return method
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    return getattr(method.__self__, cells["df_function"].cell_contents)


def _identity(argument: Any) -> object:
    """Return a value that tells a call's argument from its neighbours, although pandas rebuilds it each time."""
    if not isinstance(argument, dataframe_types()):
        return None
    first = argument.index[0] if len(argument) else None
    return argument.shape, repr(argument.name if argument.ndim == 1 else vars(argument).get("name")), repr(first)


def _writes_through(owner: Any, function: Any) -> bool:
    """Return whether the function may store into a row, column or window that is a view of the dataframe.

    In the kernel that may change the dataframe, or raise. In a worker it would do neither.
    """
    if not _is_window(owner):
        is_old = int(sys.modules["pandas"].__version__.partition(".")[0]) < 3
        if _is_groupby(owner) or owner.ndim == 1 or not (is_old or len(pandas_.blocks(owner)) == 1):
            return False
    codes = [code_of(each) for each in callees([function]).functions]
    return any(not names_in(code).stored_into.isdisjoint(code.co_varnames[: code.co_argcount]) for code in codes)


def _is_plain(dataframe: Any) -> bool:
    """Return whether plain pickling is enough for a dataframe.

    It is if the dataframe holds no object whose identity matters, or whose class is defined in the notebook.
    """
    blocks = pandas_.blocks(dataframe)
    cells = (block.ravel().tolist() for block in blocks if block.dtype == object)
    return type(dataframe) in dataframe_types() and not dataframe.attrs and all(map(all_flat, cells))


class _Named:
    """Groups, each paired with its name, in the form that `Grouped` takes."""

    def __init__(self, groups: list[Any], is_plain: bool) -> None:
        self._groups, self._is_plain = groups, is_plain

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Any]:
        named = ((vars(group).get("name"), group) for group in self._groups)
        return map(pickle.dumps, named) if self._is_plain else named


class CandidateSource(Protocol):
    """What the patch on a library needs from `LibraryLoops`."""

    patches: Patches

    def enter(self) -> tuple[Sharer, FrameType] | None:
        """Return the candidate loop and the notebook's frame for this library call, or None to leave it alone."""


class Calls:
    """Receives the calls that pandas makes in one `apply`.

    The first calls run in the kernel and are timed. If a job would pay, workers run the rest. Subclasses do the same
    for NumPy and Datasets.
    """

    def __init__(self, candidate: Sharer, frame: FrameType, owner: Any, function: Any, by_rows: bool) -> None:
        self._candidate, self._frame, self._owner, self._function, self._by_rows = (
            candidate,
            frame,
            owner,
            function,
            by_rows,
        )
        self._warm_up, self._outcomes = WarmUp(candidate.costs), list[Any]()
        # For the series of calls being timed: its length, the length of `_outcomes` at its end, and its time so far.
        self._stretch, self._due, self._seconds = 0, 0, 0.0
        self._earlier_calls = 0  # how many calls ran before the current warm-up, whose own are in `_outcomes`
        self._counted: Any = None  # the user's function with a count of its calls, while they are not timed
        self._job: Generator[Any, None, Any] | None = None
        self._answers: Iterator[tuple[Any, object]] = iter(())
        self._first_labels: str | None = None
        # Holds the argument of the latest timed call, for an error's note.
        self.latest: list[Any] = []
        # Whether there is one call for each row. Unlike `_by_rows`, this also holds under pandas' `raw=True`.
        self.takes_rows = by_rows
        self.again: Callable[[Any], Any] = do_nothing  # repeats the library's whole call, with another function
        self.stand_in: functools.partial[Any] = functools.partial(self._timed)
        vars(self.stand_in)["__name__"] = getattr(function, "__name__", type(function).__name__)

    def _pass_to(self, function: Any) -> None:
        """Redirect the stand-in to `function`. The stand-in is a `partial`, which adds almost no overhead."""
        self.stand_in.__setstate__((function, (), None, vars(self.stand_in)))  # type: ignore[attr-defined]

    def close(self) -> None:
        """Stop the job, if any, and send any later call of the stand-in straight to the user's function."""
        self._candidate.reminders.discard(self._remind)
        self._pass_to(self._function)
        self._counted = None
        if self._job:
            self._job.close()
        del self.again

    @property
    def _done(self) -> int:
        """How many calls the kernel has run."""
        return self._earlier_calls + len(self._outcomes)

    def _total(self) -> int:
        """Return how many calls the library is expected to make."""
        owner = self._owner
        if _is_groupby(owner):
            return int(owner.ngroups)
        if _is_window(owner):
            return int(owner.obj.size)
        whole = owner.ndim == 1 or self.takes_rows
        return len(owner) if whole else owner.shape[1] if self._is_by_columns else int(owner.size)

    def _timed(self, argument: Any, /, *more: Any, **keywords: Any) -> Any:
        """Call the user's function during the warm-up, and record its time and outcome."""
        if len(self._outcomes) >= self._due and self._consider_job(argument, more, keywords):
            return self.stand_in(argument, *more, **keywords)
        self.latest, started = [argument], time.perf_counter()
        try:
            self._outcomes.append(value := self._function(argument, *more, **keywords))
        except Exception as error:  # which pandas may catch, to try another way
            self._outcomes.append(Raised(error))
            raise
        finally:
            self._seconds += time.perf_counter() - started
        return value

    def _consider_job(self, argument: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Decide whether to start a job, go on timing, or stay in the kernel. Return whether the warm-up is over."""
        warm_up, candidate, done = self._warm_up, self._candidate, self._done
        if self._stretch:
            candidate.note(warm_up, self._stretch, self._seconds)
        self._is_by_columns = not all_flat([argument]) and hasattr(argument, "shape")
        left = max(1, self._total() - done)
        is_probing = self._is_probing(argument)
        is_worth = not (is_probing or candidate.is_alone) and warm_up.is_worth_a_job(
            left, done if self._by_rows else argument, _ANSWERING
        )
        if not (is_worth and candidate.has_workers(warm_up, left) and self._start(argument, more, keywords)):
            if self._is_worth_timing(done + left):
                self._stretch, self._seconds = warm_up.next_stretch(left), 0.0
                self._due = len(self._outcomes) + self._stretch
                return False
            self._stop_timing()
        self.latest, self._outcomes = [], []
        return True

    def _is_worth_timing(self, total: int) -> bool:
        """Return whether to time more of the `total` calls, since later ones may be slow enough for a job.

        The first warm-up goes on for as long as it costs little beside the calls themselves. A later one follows each
        sample of the cell, so it times only a few calls if they are quick.
        """
        warm_up, timed = self._warm_up, len(self._outcomes)
        if self._earlier_calls and warm_up.each < _TIMED_THROUGHOUT:
            least = most = float(_FEWEST_TIMED)
        else:
            affordable = total * min(1, warm_up.each / _TIMED_THROUGHOUT)
            least, most = max(_FEWEST_TIMED, affordable), max(_MOST_KEPT, affordable)
        if self._candidate.why or (timed > least and warm_up.seconds < timed * LEAST_ITEM):
            return False
        return timed < most or warm_up.is_waiting

    def _stop_timing(self) -> None:
        """Let the calls run at full speed, and only count them until the next sample, when they may have grown slow."""
        self._candidate.costs.has_stopped_timing = is_tiny = self._warm_up.each < _LEAST_COUNTED
        if is_tiny or self._candidate.why or self._is_transform:  # a second pass of `transform` needs every outcome
            self._pass_to(self._function)
            return
        # A cache of no size keeps nothing, and counts calls several times as fast as a function in Python would.
        self._earlier_calls, self._counted = self._done, functools.lru_cache(maxsize=0)(self._function)
        self._pass_to(self._counted)
        self._candidate.reminders.add(self._remind)

    def _remind(self) -> None:
        """Have the next call start a new warm-up. The sampler's thread calls this."""
        self._pass_to(self._time_again)

    def _time_again(self, argument: Any, /, *more: Any, **keywords: Any) -> Any:
        """Start a new warm-up with this call."""
        if self._counted is None:  # the reminder came just as the library's call ended
            return self._function(argument, *more, **keywords)
        self._earlier_calls += self._counted.cache_info().misses
        self._warm_up, self._stretch, self._due = WarmUp(self._candidate.costs, self._earlier_calls), 0, 0
        self._pass_to(self._timed)
        return self._timed(argument, *more, **keywords)

    def _is_probing(self, argument: Any) -> bool:
        """Return whether pandas is still on the first group, which it calls in several ways before it chooses one."""
        if not (_is_groupby(self._owner) and self._owner.ndim == 2 and len(getattr(argument, "shape", ()))):
            return False
        labels = repr(argument.index[:1]) if hasattr(argument, "index") else None
        self._first_labels = self._first_labels or labels
        return labels == self._first_labels and (self._is_transform or len(self._outcomes) < 2)

    @property
    def _is_transform(self) -> bool:
        """Whether the method is a groupby's `transform`, whose results must have the shape of their groups."""
        return _is_groupby(self._owner) and "transform" in str(self.again.args[0].__name__)  # type: ignore[attr-defined]

    def _start(self, argument: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Send the remaining calls to workers, or leave them all to the kernel if that is not safe.

        Return False if the workers are not ready, so that the warm-up should go on.
        """
        done, owner, function = self._done, self._owner, self._function
        identities: Iterable[object] = itertools.repeat(None)
        items: range | list[Any] | _Named
        if _writes_through(owner, function):
            self._pass_to(function)
            return True
        if self._by_rows:
            rows = FreshRows if self._candidate.in_threads else Rows
            function, items = rows(function, more, keywords, owner), range(done, len(owner))
            if function.row(done).dtype != argument.dtype:
                self._pass_to(self._function)
                return True
        elif _is_groupby(owner):
            groups = self._coming_arguments()
            function, identities = Grouped(function, more, keywords), list(map(_identity, groups))
            items = _Named(groups, is_plain=_is_plain(owner.obj))
        elif _is_window(owner) and isinstance(argument, dataframe_types()):
            function, items = Grouped(function, more, keywords), _Named(self._coming_arguments(), is_plain=True)
        else:
            items = self._coming_arguments()
            function = Plain(function, more, keywords) if more or keywords else function
        return self._share(function, items, identities)

    def _share(self, function: Any, items: range | list[Any] | _Named, identities: Iterable[object]) -> bool:
        """Start a job over `items`, and answer later calls from it. Return False if the workers are not ready."""
        done = self._done
        feed = LoopFeed(iterator := iter(items), self._frame.f_globals, iterator, done)
        feed.total = done + len(items)
        self._job = self._candidate.share(feed, self._frame, function, self._warm_up)
        if next(self._job, None) is None and self._warm_up.is_waiting:
            return False
        values = itertools.chain.from_iterable(map(operator.itemgetter(1), self._job))
        self._answers = zip(values, identities, strict=False)
        self._pass_to(self._answer)
        return True

    def _coming_arguments(self) -> list[Any]:
        """Return the arguments of the remaining calls, by having pandas run again with placeholder results."""
        outcomes, found = itertools.chain(itertools.repeat(None, self._earlier_calls), self._outcomes), list[Any]()
        same_shape = self._is_transform

        def record(argument: Any, /, *_: Any, **__: Any) -> Any:
            for outcome in outcomes:
                return unwrap(outcome) if same_shape else False
            is_reused = isinstance(argument, loaded("pandas", "Series")) and not _is_groupby(self._owner)
            found.append(argument.copy() if is_reused else argument)  # pandas may fill one Series with each row
            return argument if same_shape else False

        # pandas may warn or raise because of the placeholders.
        with suppress(Exception), cpython.ignoring_warnings(), collector.Paused():
            self.again(record)
        return found

    def _answer(self, argument: Any, /, *more: Any, **keywords: Any) -> Any:
        """Return the workers' result for this call. If there is none, or it is for another call, run the rest here."""
        try:
            for value, identity in self._answers:
                if identity is None or identity == _identity(argument):
                    return value
                break
        except Exception as error:
            notes = getattr(error, "__notes__", [])
            if notes and notes[-1].startswith("Raised by item "):  # a row's or group's label is more useful
                with suppress(Exception):
                    notes[-1] = f"Raised by {_describe(self._owner, argument)}."
            raise
        self._pass_to(self._function)
        return self._function(argument, *more, **keywords)


def _argument_in(error: Exception, function: Any, latest: list[Any]) -> Any:
    """Return the argument of the call that raised. Raise `StopIteration` if the error is not from the function."""
    code = getattr(function, "__code__", None)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if latest and any(frame.f_code is Calls._timed.__code__ for frame in frames):
        return latest[0]
    frame = next(frame for frame in frames if frame.f_code is code)
    return frame.f_locals[frame.f_code.co_varnames[isinstance(function, MethodType)]]


def _describe(owner: Any, argument: Any) -> str:
    """Name the group, row or column that an argument is from, for an error's note. Raise `LookupError` if unknown."""
    if _is_groupby(owner):
        keys = [key for key, labels in owner.groups.items() if labels.equals(argument.index)]
        return f"the group {glance(keys[0] if len(keys) == 1 else argument.name)}"
    if isinstance(argument, sys.modules["pandas"].Series):
        return f"the {'row' if argument.index.equals(owner.columns) else 'column'} {glance(argument.name)}"
    for _, column in [(None, owner)] if owner.ndim == 1 else owner.items():
        for label, value in column.items():
            if value is argument or (all_flat([value]) and repr(value) == repr(argument)):
                return f"the row {glance(label)}"
    raise LookupError
