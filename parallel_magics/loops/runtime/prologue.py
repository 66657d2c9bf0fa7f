"""Runs a loop's prologue in the kernel before each item is sent, and undoes it for items that were not applied."""

import ast
import math
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis import estimators
from parallel_magics.loops.analysis.usage import bound_by, usage, walk_scope
from parallel_magics.loops.planning import programs
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.prologue.plan import ProloguePlan
from parallel_magics.loops.runtime import saved
from parallel_magics.loops.runtime.replay import Read, ReplayBuffer
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.loops.worker.task import Copy, Raised, flattened
from parallel_magics.transfer.kinds import ATOMS, loaded, same_value
from parallel_magics.worker.environment import rng

# Each of the first `_STRIDE` items gets a checkpoint, and later checkpoints are at least that many items apart.
# A rewind runs the prologue again for the items since the last checkpoint.
_STRIDE = 64
_SAVED_FOR_EACH = 16  # container elements saved per item, so larger containers get fewer checkpoints
_UNSET = object()


def _is_small_array(value: Any) -> bool:
    """Return whether a value can be sent with an item as `flattened` bytes, which nobody need watch for changes."""
    is_own = type(value) in loaded("numpy", "ndarray") and value.flags.owndata and value.flags.c_contiguous
    return bool(is_own and value.dtype.kind in "biufc" and 0 < value.nbytes <= 1 << 16)


def _counterparts(again: Iterable[Any], first: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the id of each object that a replay has made, with the one that was sent in its place.

    The values of an inner loop are a list of tuples.
    """
    for new, old in zip(again, first, strict=False):
        if type(new) is type(old) and type(new) not in ATOMS:
            yield id(new), old
            if type(new) is tuple or (type(new) is list and all(type(each) is tuple for each in new)):
                yield from _counterparts(new, old)


class Checkpoint:
    """The state of a prologue's variables and random generators between two items."""

    def __init__(self, scope: dict[str, Any], prologue: ProloguePlan, generators: list[rng.Generator]) -> None:
        self._saved = saved.Saved(
            {name: scope[name] for name in prologue.variables - prologue.readers}, prologue.depths
        )
        self._states = [(each, each.save()) for each in generators]
        self.stride = max(_STRIDE, self._saved.elements // _SAVED_FOR_EACH)

    def restore(self, scope: MutableMapping[str, Any]) -> None:
        self._saved.restore(scope)
        for generator, state in self._states:
            generator.restore(state)

    def is_current(self, scope: MutableMapping[str, Any]) -> bool:
        """Return whether the variables are still bound to the saved values.

        If not, the user has assigned one since the loop stopped, and a resume must not undo that.
        """
        return all(same_value(scope.get(name), value) for name, value in self._saved.variables.items())


@dataclass(slots=True)
class _Pass:
    """The record of one execution of the prologue, for one item."""

    index: int
    item: Any
    before: Checkpoint | None
    reads: list[Read]
    values: tuple[Any, ...] = ()
    copies: list[tuple[Any, str]] | None = None  # the containers that were sent, each with its variable's name


class Prologue:
    """Runs a loop's prologue in a private scope.

    That keeps the notebook's variables from getting ahead of the applied iterations. Containers and random generators
    are changed in place, however.
    """

    def __init__(
        self, plan: Plan, prologue: ProloguePlan, filename: str, variables: Variables, replay_buffer: ReplayBuffer
    ) -> None:
        self._prologue, self._namespace, self._replay_buffer, self._scope = (
            prologue,
            variables,
            replay_buffer,
            variables.merged(),
        )
        self._function = FunctionType(programs.prologue_code(plan, prologue, filename), self._scope)
        sources = {id(each): each for each in prologue.draws.values()}.values()
        self._generators = [each for each in map(rng.adapt, sources) if each]
        self._passes: deque[_Pass] = deque()
        # Items that the prologue has run for, iterations applied, and the count at which a checkpoint is due.
        self._count = self._applied = self._due = 0
        self._checkpoints: deque[int] = deque()  # the indices of the items that have a checkpoint
        self._copies: list[tuple[Any, str]] = []
        self._states: list[object] = []  # the generators' states at the last `note_pause`
        self._failed = -1  # the latest item for which the prologue raised an error
        self.last = math.inf  # the item at which the prologue reached a `break`
        self.disturbed = False  # other code in the kernel has drawn from one of the prologue's generators
        self.seconds = 0.0
        self.own_seconds = 0.0  # the part of `seconds` that went to the user's statements
        self._temporaries = {name for name in usage(*prologue.body).binds - prologue.variables if name[:4] != "_pm_"}
        # The variables that the prologue only reads. They must not change during the run.
        self.inputs = usage(*prologue.body).reads - prologue.variables - plan.bound

    @property
    def waits(self) -> bool:
        """Whether no further item should be taken, because the prologue has reached a `break` or has raised."""
        return self.last < math.inf or self._applied <= self._failed

    def has_run(self, index: int) -> bool:
        """Return whether the prologue has already run for item `index`."""
        return bool(self._passes) and index <= self._passes[-1].index

    def note_start(self) -> None:
        """Start the timer, and check that no other code has drawn from the prologue's generators since the pause."""
        self.seconds -= time.perf_counter()
        self._look_at_generators()

    def note_pause(self) -> None:
        """Stop the timer, and remember the generators' states."""
        self._states = [each.state() for each in self._generators]
        self.seconds += time.perf_counter()

    def _look_at_generators(self) -> None:
        """Set `disturbed`, and stop tracking the generators, if other code has drawn from one since `note_pause`."""
        if self._states and repr(self._states) != repr([each.state() for each in self._generators]):
            self.disturbed, self._generators = True, []
        self._states = []

    def values_for(self, index: int, item: Any) -> tuple[Any, ...]:
        """Run the prologue for an item, and return the values to send with it.

        An item that had to wait is asked for again, and gets the same values without a second run.
        """
        passes = self._passes
        if self.has_run(index):
            return next(each.values for each in reversed(passes) if each.index == index)
        passes.append(made := _Pass(index, item, self._checkpoint() if self._count >= self._due else None, []))
        if made.before:
            self._due = self._count + (1 if self._count < _STRIDE else made.before.stride)
            self._checkpoints.append(index)
        self._count, self._replay_buffer.made, self._copies = self._count + 1, made.reads, []
        started = time.perf_counter()
        values, ended, error = self._function(item, math.inf, _UNSET, self._snapshot, self._replay_buffer.read)
        self.own_seconds += time.perf_counter() - started
        missing = Raised(error.with_traceback(None)) if error else None
        # An array that nothing else holds has three references: from `values`, `each` and `getrefcount`'s argument.
        sent = [flattened(each) if sys.getrefcount(each) == 3 and _is_small_array(each) else each for each in values]
        made.values, made.copies = tuple([missing if each is _UNSET else each for each in sent]), self._copies
        if error:
            self._failed = index
        elif ended:
            self.last = index
        return made.values

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._scope, self._prologue, self._generators)

    def _snapshot(self, value: Any, depth: int, name: str | None) -> Any:
        """Return a copy of a value to send with an item, so that the prologue of later items cannot change it."""
        if name in self._prologue.refitted and estimators.is_estimator(value):
            if not estimators.forgets(value):  # the body has set a parameter such as `warm_start`
                raise UnsafeLoop(f"Each fit of `{name}` builds on the one before.")
            return Copy(saved.unfitted(value))
        made = saved.snapshot(value, depth)
        if name in self._prologue.variables and (made is not value or not (depth or type(value) in ATOMS)):
            self._copies.append((made, name))
        return made

    def variable_of(self, obj: object) -> str | None:
        """Return the name of the variable whose value or copy `obj` is, if it was sent with an item in flight.

        If an iteration changes such an object, the loop is planned again with that variable ordered.
        """
        return next((name for each in self._passes for made, name in each.copies or () if made is obj), None)

    def applied(self, count: int) -> None:
        """Record that `count` iterations are applied, and forget what precedes the last checkpoint still needed."""
        passes, checkpoints, self._applied = self._passes, self._checkpoints, count
        while len(checkpoints) > 1 and checkpoints[1] <= count:
            checkpoints.popleft()
        while passes and checkpoints and passes[0].index < checkpoints[0]:
            passes.popleft()

    def settle(self, position: int, line: int) -> tuple[Checkpoint, Checkpoint]:
        """Rewind the prologue to the start of iteration `position`, replay that up to `line`, and update the notebook.

        Return a checkpoint from the start of that iteration, and one of the final state.
        """
        self._look_at_generators()
        self.applied(position)
        owed = [each for each in self._passes if each.index >= position]
        if owed:
            first = self._passes[0].before
            assert first is not None
            first.restore(self._scope)
            for each in self._passes:
                if each.index < position:
                    self._replay(each, math.inf)
            self._replay_buffer.put_back(read for each in owed for read in each.reads)
        self._take_fits()
        start = self._checkpoint()
        if owed and line:
            self._scope.update(dict.fromkeys(self._temporaries, _UNSET))
            # The iteration may have changed the objects that were first sent, so those replace the replay's new ones.
            sent = dict(_counterparts(self._replay(owed[0], line), owed[0].values))
            for name in self._temporaries | self._prologue.variables:
                self._scope[name] = sent.get(id(self._scope[name]), self._scope[name])
            assigned = {name for name in self._temporaries if self._scope[name] is not _UNSET}
            self._namespace.update({name: self._scope[name] for name in assigned - self._assigned_by_rest(line)})
        self._namespace.update({name: self._scope[name] for name in self._prologue.variables})
        self._passes.clear()
        self._checkpoints.clear()
        return start, self._checkpoint()

    def _assigned_by_rest(self, line: int) -> set[str]:
        """Return the variables that the rest of the body may assign after the prologue has, up to this line."""
        prologue = self._prologue

        def last_lines(statements: list[ast.stmt]) -> dict[str, int]:
            nodes = (node for node in walk_scope(*statements) if 0 < getattr(node, "lineno", 0) <= line)
            return {name: getattr(node, "lineno", 0) for node in nodes for name in bound_by([node])}

        early = last_lines(prologue.body)
        return {name for name, at in last_lines(prologue.rest).items() if at > early.get(name, 0)}

    def _replay(self, made: _Pass, until: float) -> tuple[Any, ...]:
        """Run the prologue again for an item, up to line `until`, with the results that its reads gave before.

        Return the values that it would send, with None for each that would be a copy.
        """
        read = ReplayBuffer(made.reads).read
        return tuple(self._function(made.item, until, _UNSET, lambda it, depth, _: None if depth else it, read)[0])

    def _take_fits(self) -> None:
        """Copy into each refitted estimator the fit of the copy that came back from a worker."""
        for name in self._prologue.refitted:
            fitted, estimator = self._namespace.get(name), self._scope[name]
            if fitted is not estimator and estimators.is_estimator(fitted):
                saved.take_fit(estimator, fitted)
