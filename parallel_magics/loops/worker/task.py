"""Runs the worker's side of each iteration of a loop, and writes a record of its steps for the kernel.

The record is a flat list: a step's number, then its values, and so on; 0 ends an iteration. Where objects may change, a
pickle (a `Loose`) takes the place of a step. It holds the step as it was at that moment, with the changes that the
kernel must make before it.
"""

import copy
import importlib
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import CannotSend
from parallel_magics.loops.worker.history import History, Mark, is_brief
from parallel_magics.loops.worker.rerun import Rerun, items_again
from parallel_magics.transfer import references
from parallel_magics.transfer.adapters import torch_
from parallel_magics.transfer.kinds import all_flat, loaded
from parallel_magics.transfer.names import names_in, nested_code
from parallel_magics.transfer.pickling import pack
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.worker.messages import BULK_ITEM_CHANGED, GIVES_UP, TEMPORARIES, Action
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.session import ChunkResults, Session
from parallel_magics.worker.tries import files

BODY = "the loop's body"  # the label of its code in the shared data
STEPS = "the steps so far"  # the key of a failed iteration's steps, stored beside its temporaries
STATES = "the generators' states"  # the key of those states, beside the variables of an iteration that has run again
_FAIR_TRY_STEPS, _FAIR_TRY_SECONDS = 50, 0.01  # the least recording before a worker may give up
_TIMED_STEPS = 8
# Once compiled code has printed nothing for this many steps, its output is collected only at this interval.
_DRAINED_STEPS, _DRAIN_SECONDS = 1000, 2e-4
_EARLIER_FAILURES = 3  # failures kept besides the latest, since the kernel may not have asked about them yet
_SMALL = frozenset({int, float, bool, str, type(None), Mark})
_MARKS = frozenset({Mark})
_FLAT_ARRAY = b"\0parallel_magics array"


class EndOfAttempt(BaseException):
    """Stops one side of an iteration at the point where the other side has raised an error."""


class Raised(NamedTuple):
    """A placeholder for a value whose evaluation raised an error. The error is raised again where the value is used."""

    error: BaseException
    given: tuple[Any, ...] = ()  # the values that an iterator gave first, which `extend` or the like would have kept


class Copy(NamedTuple):
    """A placeholder that `unwrap` turns into a deep copy, which the iteration may change without telling the kernel."""

    original: Any


class Opened(NamedTuple):
    """The contents of a step's `Loose` pickle. A record that comes from a store holds these in place of pickles."""

    deltas: tuple[Any, ...]  # changes to the item, and to objects that earlier steps have sent
    bindings: tuple[tuple[str, Any], ...]  # the temporaries to assign, each with its value
    step: tuple[Any, ...]  # the step's number, followed by its values
    edits: tuple[Any, ...] = ()  # changes to the shared data since the previous step


def flattened(array: Any) -> tuple[Any, ...]:
    """Encode an array that nothing else holds as a tuple, so that neither side has to watch it for changes."""
    return _FLAT_ARRAY, array.dtype.str, array.shape, array.tobytes()


def unwrap(value: Any) -> Any:
    """Return the value that a `flattened` array or a `Copy` stands for, or raise the error of a `Raised`."""
    if type(value) is tuple and value and type(value[0]) is bytes and value[0] == _FLAT_ARRAY:
        return importlib.import_module("numpy").frombuffer(value[3], value[1]).reshape(value[2]).copy()
    if type(value) is Raised:
        if value.given:
            return _give_and_raise(value)
        raise value.error
    return copy.deepcopy(value.original) if type(value) is Copy else value


def _give_and_raise(cut: Raised) -> Iterator[Any]:
    yield from cut.given
    raise cut.error


def drain(value: Any) -> Any:
    """Read an iterator into a list, so that its work is done in the worker. Return any other value as it is."""
    if type(value) in _SMALL or not isinstance(value, Iterator):  # the first test is five times as quick
        return value
    given: list[Any] = []  # after an error, `raised` finds this in the traceback
    given.extend(value)
    return given


def raised(error: BaseException) -> Raised:
    """Return the placeholder for a value whose evaluation has just raised `error`."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is drain.__code__)
    return Raised(error, next((tuple(frame.f_locals["given"]) for frame in frames), ()))


def assigned(variables: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those `names` that the running iteration has assigned so far.

    After an error, the notebook gets these values, as it would have in plain Python.
    """
    return {name: value for name in names if (value := variables.get(name, Mark.UNSET)) is not Mark.UNSET}


def step_cut_short(error: BaseException) -> tuple[Any, ...]:
    """Return the step whose value a worker was computing when it raised `error`, with a `Raised` for what is missing.

    With it the kernel runs the statement as far as Python would have, for example up to the inside of a
    `with open(...)`. Return an empty tuple if the statement would have done nothing before the error.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        failed = frame.f_locals.get("_pm_failed") if "_pm_failed" in frame.f_code.co_varnames else None
        if failed and failed[0].error is error:
            cut, number, reached, count, exports = failed
            values = [frame.f_locals[f"_pm_part{each}"] for each in range(reached)]
            missing = Raised(EndOfAttempt(), cut.given), *[Raised(EndOfAttempt())] * (count - reached - 1)
            return number, *values, *missing, *exports
    return ()


# For `worker_code`, in processes and threads.
HELPERS = drain, unwrap, Exception, raised, Mark.UNSET, Mark.GONE, Mark.IN_KERNEL


class LoopTask(NamedTuple):
    """What a worker needs to know of a loop's plan, besides its code."""

    local: frozenset[str]  # the variables that the loop assigns, apart from the private ones
    temporaries: tuple[str, ...]
    handed_over: tuple[str, ...]  # the variables that go to the kernel at the end of each iteration
    history: int  # how many recent values of each temporary to keep
    careful: bool  # the worker may change a value after recording it
    settled: frozenset[int]  # the steps after which nothing can change
    labels: dict[int, tuple[str, ...]]  # the source text of each step's values
    own: frozenset[str]  # the locals of the loop's function, which are globals only in a worker
    late_bound: frozenset[str]  # a comprehension's variables: only in the kernel do all its lambdas share them
    is_kept: bool = False  # each iteration's temporaries must be reported for the store
    keeps_all_cheap: bool = False  # keep far more than `history` values of a temporary, if they are cheap to keep
    may_give_up: bool = False  # the worker may stop if recording the steps takes most of its time

    # The advice for a value that cannot be sent to the kernel.
    cure: str = "Assign it to a variable, say x, and add --ordered x, so that the kernel computes it."

    def label_values(self, values: list[Any]) -> dict[str, Any]:
        """Map the source text of each value in a record to that value, so that an error message can name it."""
        found, record = dict[str, Any](), iter(values)
        for step in record:
            if type(step) is int and step:
                found.update(zip(self.labels[step], record, strict=False))
        return found

    def offset_of(self, values: list[Any], iterations: int, offset: int = 0) -> int:
        """Return the position in the record after skipping this many iterations from `offset`.

        The kernel uses it to cut a record between two iterations.
        """
        for _ in range(iterations):
            while step := values[offset]:
                offset += 1 + (len(self.labels[step]) if type(step) is int else 0)
            offset += 1
        return offset

    def steps_in(self, values: list[Any]) -> int:
        """Return how many steps begin in this first part of an iteration's record."""
        count = offset = 0
        while offset < len(values) and (step := values[offset]):
            count, offset = count + 1, offset + 1 + (len(self.labels[step]) if type(step) is int else 0)
        return count

    def start(self, session: Session) -> "_LoopRunner":
        """Return the object that runs this loop's iterations in a worker's session."""
        return _LoopRunner(self, session)


def _reads_global(code: CodeType, names: frozenset[str]) -> bool:
    """Return whether a function inside the loop's body reads one of these globals. Most need no look at bytecode."""
    is_mentioned = any(names.intersection(part.co_names) for part in nested_code(code))
    return is_mentioned and not names.isdisjoint(names_in(code).read)


class _LoopRunner:
    """Runs the worker's side of the iterations, and writes their record."""

    def __init__(self, task: LoopTask, session: Session) -> None:
        self._task, self._session = task, session
        self._function = FunctionType(session.roots[BODY], session.namespace)
        session.late_bound = [
            code
            for code in list(nested_code(session.roots[BODY]))[1:]
            if task.late_bound.intersection(code.co_freevars) or _reads_global(code, task.own)
        ]
        self._histories = {name: History(task.history, task.keeps_all_cheap) for name in task.temporaries}
        self._watch: Watch | None = None
        self._small = _SMALL.union(loaded("numpy", "float64", "float32", "int64", "int32", "uint8", "bool_"))
        self._returned: list[Any] = []  # the objects that this iteration has pickled for the kernel
        self._bindings: list[tuple[str, Any]] = []  # temporaries to send with the next step, by name
        self._failed: dict[int, dict[str, Any]] = {}  # the temporaries and steps of recent failures, by item
        # How many steps have been recorded, the seconds that recording took, and the seconds in `run` altogether.
        self._steps, self._recording, self._busy = 0, 0.0, 0.0
        # For how many more steps `_settle` collects compiled code's output every time, and when it last did so.
        self._draining, self._drained = _DRAINED_STEPS, 0.0
        self._value_seconds = 0.0 if session.journal else self._time_recording()

    def _time_recording(self) -> float:
        """Measure the seconds that it takes to record the simplest value, which is too quick to time as it happens."""
        self._work = ChunkResults(running=[0])
        send = self._send if self._task.careful else self._work.values.extend

        def time_some() -> float:
            started = time.perf_counter()
            for _ in range(_TIMED_STEPS):
                send((1, 0))
            return (time.perf_counter() - started) / (2 * _TIMED_STEPS)

        return min(time_some() for _ in range(3))

    def begin(self, work: ChunkResults) -> None:
        """Prepare the arguments of the loop's function for a new chunk."""
        self._work, work.ends, work.own_types = work, [], _MARKS
        exact = self._task.careful or work.mutable or self._session.journal
        histories = self._histories.items()
        may_be_in_kernel = work.mutable or self._session.journal
        keepers = [self._keeper(name) if may_be_in_kernel else each.recent.append for name, each in histories]
        record = (self._send, self._close) if exact else (work.values.extend, None)
        self._arguments = work.running, work.values, *record, work.ends.append, *self._helpers(), *keepers

    def _helpers(self) -> tuple[Any, ...]:
        """Return those arguments of the loop's function that are the same for every chunk."""
        return *HELPERS, self._session.namespace.get, self._settle, files.tell_of, enumerate, len

    def run(self, items: Sequence[Any], start: int) -> None:
        """Run the iterations of `items`, of which the first has the index `start`."""
        work, length, self._began = self._work, len(self._work.values), time.perf_counter()
        try:
            work.running[0] = start
            self._give_up_if_losing()
            if not work.mutable:
                work.halted = bool(self._function(items, start, *self._arguments))
                return
            for index, item in enumerate(items, start):
                started = time.perf_counter()
                self._watch = self._session.watch_item(item)
                self._session.bookkeeping += time.perf_counter() - started
                if self._function((item,), index, *self._arguments):
                    work.halted = True
                    return
        except Exception as error:
            self._note_failure(error)
            raise
        finally:
            self._forget_iteration()
            self._note_recording(count := max(0, len(work.values) - length), count * self._value_seconds)
            self._busy += time.perf_counter() - self._began
            for history in self._histories.values():
                history.end_block(start, start + len(items))
                self._session.has_large_temporaries |= history.has_had_large
            if self._session.changes.plain_items and any(map(self._holds_part_of_item, self._histories.values())):
                self._session.changes.add(BULK_ITEM_CHANGED)
            if self._task.is_kept and self._histories:  # with a store, `items` is a single iteration
                capture.emit(TEMPORARIES, list(self._temporaries(start)))

    def _holds_part_of_item(self, history: History) -> bool:
        """Return whether the temporary's latest value is an object that came with an item.

        Items that were sent in bulk cannot give such an object back as the kernel's own, so the kernel must be told.
        """
        key = id(history.recent[-1][1]) if history.recent else None
        return key in self._session.known and key not in self._session.shared

    def _settle(self) -> None:
        """Collect the output and note the random generators' state, before a step that may print or use them.

        To look for the output of compiled code takes longer than a quick step, so it is done less often while there
        has been none. Jupyter itself shows such output only roughly in order with `print`.
        """
        if self._draining or time.perf_counter() > self._drained + _DRAIN_SECONDS:
            self._draining = _DRAINED_STEPS if capture.drain() else max(0, self._draining - 1)
            self._drained = time.perf_counter()
        self._session.generators.note_step()

    def _note_failure(self, error: Exception) -> None:
        """Keep the temporaries and the steps of the iteration that has just failed, unless memory is short.

        The kernel fetches them, so that it can leave the variables as plain Python would have at the error.
        """
        self._failed, work = dict(list(self._failed.items())[-_EARLIER_FAILURES:]), self._work
        if not isinstance(error, MemoryError):
            names = self._task.temporaries + self._task.handed_over
            left = self._failed[work.running[0]] = assigned(self._session.namespace, names)
            for name in [name for name, value in left.items() if any(value is each for each in self._returned)]:
                self._bindings.append((name, left[name]))  # a step has had this object, and may have changed it
                left[name] = Mark.IN_KERNEL
            with suppress(Exception):  # the iteration's own error matters more
                if step := step_cut_short(error):
                    self._record(step)
            with suppress(Exception):
                self._close()
                left[STEPS] = work.values[work.end_of(len(work.ends or ())) :]

    def _temporaries(self, index: int) -> Iterator[tuple[str, Any]]:
        """Yield the temporaries that this iteration assigned, for the store, with `Mark.LARGE` for large values."""
        for name, history in self._histories.items():
            if history.recent and (last := history.recent[-1])[0] == index:
                yield name, last[1] if type(last[1]) is Mark or is_brief(last[1]) else Mark.LARGE

    def _keeper(self, name: str) -> Callable[[tuple[int, Any]], None]:
        """Return the function that keeps a temporary's value at the end of each iteration.

        A value that is part of the item is sent to the kernel at once, while both sides still know it by its number.
        So is one that a call has stored in the shared data, so that the kernel gets one object and not two.
        """

        journal = self._session.journal

        def keep(entry: tuple[int, Any]) -> None:
            if id(entry[1]) in self._session.known or (journal and journal.has_stored(entry[1])):
                self._bindings.append((name, entry[1]))
                entry = entry[0], Mark.IN_KERNEL
            self._histories[name].recent.append(entry)

        return keep

    def _send(self, step: tuple[Any, ...]) -> None:
        """Add a step to the record, directly if its values are small and nothing else has to go with it."""
        if not (self._watch or self._bindings or self._session.journal) and self._small.issuperset(map(type, step)):
            self._work.values += step
            return
        started = time.perf_counter()
        self._record(step)
        self._note_recording(1, time.perf_counter() - started)
        self._give_up_if_losing()

    def _note_recording(self, steps: int, seconds: float) -> None:
        """Count these steps and seconds as the cost of recording, which `_give_up_if_losing` judges."""
        self._steps, self._recording = self._steps + steps, self._recording + seconds
        self._session.bookkeeping += seconds

    def _give_up_if_losing(self) -> None:
        """Give up the parallel run if recording steps takes over half of this worker's time.

        The kernel takes about as long to play a step as a worker to record it, so more workers would not help.
        """
        busy = self._busy + time.perf_counter() - self._began
        if (
            self._task.may_give_up
            and self._steps > _FAIR_TRY_STEPS
            and self._recording > max(_FAIR_TRY_SECONDS, busy / 2)
        ):
            self._session.actions.forbid(Action(self._work.running[0], GIVES_UP))

    def _record(self, step: tuple[Any, ...]) -> None:
        """Add a step to the record, pickled with any changes since the last step unless it is all plain values."""
        session, settled = self._session, not step or step[0] in self._task.settled
        deltas, edits = self._watch.deltas() if self._watch else [], session.journal and session.journal.take_edits()
        if settled:
            self._watch = None
        if not (deltas or self._bindings or edits) and all_flat(step):
            self._work.values += step
            return
        how = session.packing()
        how.track = True
        bindings, self._bindings = tuple(self._bindings), []
        roots = {"the item": deltas} | self._task.label_values(list(step))
        packed = pack((tuple(deltas), bindings, step, edits or ()), how, lambda: roots)
        self._work.values.append(packed.loose(snapshot=not settled or bool(session.spec.private)))
        made = list(packed.originals.values())
        session.known.update(references.number(made, references.RETURNED, len(self._returned)))
        self._returned += made
        if not settled:
            self._watch = (self._watch or session.watch_item(None)).add([step, edits, *(p[1:] for p in deltas)])

    def _close(self) -> None:
        """End an iteration, and record any changes that it has made since its last step."""
        if self._watch or self._bindings or self._session.journal:
            self._send(())
        self._forget_iteration()

    def _forget_iteration(self) -> None:
        """Stop tracking the objects of the iteration that has ended, so that they can be freed."""
        for obj in self._returned:
            self._session.known.pop(id(obj), None)
        self._watch, self._returned, self._bindings = None, [], []

    def answer(self, question: tuple[bool, dict[str, int]] | int | Rerun, segment: Segment) -> Any:
        """Answer the kernel's question about the temporaries' last values.

        A pair `(fetch, limits)` gives the last item that counts for each temporary. The answer is the values if `fetch`
        is true, and otherwise a `LastValue` for each. A number asks for the temporaries of that failed iteration.
        A `Rerun` asks for those at one step of an iteration, or at its end.
        """
        if isinstance(question, Rerun):
            # If the items do not run as they did before, the kernel gets no answer.
            with suppress(BaseException), items_again(self._session, question) as items:
                return self._pack_values(self._run_again(question, items), segment)
            return None
        if isinstance(question, int):
            return self._pack_values(self._failed.get(question, {}), segment)
        fetch, limits = question
        if fetch:
            return self._pack_values(
                {name: self._histories[name].last(limit)[1] for name, limit in limits.items()}, segment
            )
        return {name: self._histories[name].candidate(limit) for name, limit in limits.items()}

    def _run_again(self, rerun: Rerun, items: list[Any]) -> dict[str, Any]:
        """Run the items without a record, and return the variables at the end, or with the generators at a step."""
        session, running, steps, sent = self._session, [0], list[int](), dict[str, Any]()

        def send(step: tuple[Any, ...]) -> None:
            if running[0] == rerun.items[-1]:
                for name in [name for name, value in sent.items() if type(value) in _SMALL]:
                    del sent[name]  # the worker may assign the same number again, after a step has changed it
                sent.update(zip(self._task.labels[step[0]], step[1:], strict=True))
                steps.append(step[0])
                if len(steps) == rerun.steps:
                    raise EndOfAttempt

        last = {name: deque([(-1, Mark.UNSET)], maxlen=1) for name in self._histories}
        keepers = [each.append for each in last.values()]
        try:
            try:
                arguments = running, [], send, None, do_nothing, *self._helpers(), *keepers
                self._function(items, rerun.items.start, *arguments)
            except Exception as error:
                if step := step_cut_short(error):  # the kernel may have raised before it needed this value
                    send(step)
                raise
        except EndOfAttempt:
            values = {name: session.namespace.get(name, Mark.GONE) for name in rerun.names}
            values |= {name: Mark.IN_KERNEL for name in values.keys() & sent.keys() if values[name] is sent[name]}
            return values | {STATES: session.generators.save(rerun.states)}
        if rerun.steps:
            raise LookupError("The iteration has taken another path.")
        return {name: last[name][0][1] for name in rerun.names}

    def _pack_values(self, values: dict[str, Any], segment: Segment) -> tuple[Any, dict[str, str]]:
        """Pickle the values that can be sent, and return them with the reason for each one that cannot."""
        how, troubles = self._session.packing(), dict[str, str]()
        how.reducers = torch_.without_graphs
        try:
            return pack(values, how, lambda: values).seal(segment), troubles
        except CannotSend:
            for name, value in list(values.items()):
                try:
                    pack(value, how, {name: value}.copy)
                except CannotSend as error:
                    troubles[name] = str(error).splitlines()[0]
                    del values[name]
        return pack(values, how, lambda: values).seal(segment), troubles
