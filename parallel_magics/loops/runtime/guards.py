"""Checks a running loop for conflicts that its syntax cannot show.

These come from objects that the kernel and the workers share, or that several iterations share.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from parallel_magics.backends.checks.lessons import Lessons
from parallel_magics.errors import UnsafeLoop
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.run import Setback
from parallel_magics.loops.analysis.carried import Objects
from parallel_magics.loops.runtime.columns import ColumnGuard
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.foresight import is_private
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.runtime.prologue import Prologue
from parallel_magics.loops.runtime.skips import SkipGuard
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.kinds import same_value
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking.changes import Budget, Watch
from parallel_magics.transfer.tracking.memory import Extents, arrays_among
from parallel_magics.worker.environment.rng import named_generators

_FIRST_LOOKS = 4  # the first comparisons are made whatever they cost, since most changes show at once
_LOOKING_SHARE = 0.1  # the share of an item's time that a comparison may take


class Guards:
    """Detects changes that the workers' copies or later items would miss, and ends the run before those items."""

    set_back: Callable[[Setback, int], object]  # ends the run: the items from that index on must not be applied

    def __init__(
        self,
        program: Program,
        shared: SharedData,
        variables: Variables,
        feed: LoopFeed,
        prologue: Prologue | None,
        lessons: Lessons,
        spell: Callable[[str], str],
    ) -> None:
        self._spell = spell  # respells the flags in advice as keywords, for `pm.parallel`
        plan, self._read_after_steps = program.plan, program.read_after_steps
        self._plan, self._shared, self._variables, self._prologue = plan, shared, variables, prologue
        self._reached: WeakKeyDictionary[Packet, tuple[dict[int, int], Extents]] = WeakKeyDictionary()
        self._shared_arrays: tuple[int, Objects] = (-1, Objects())
        self._columns = ColumnGuard(feed.reach, plan)
        self._skip = plan.skip and SkipGuard(plan.skip, plan.loop, variables)
        # Whether `before_iteration` must be called for every iteration.
        self.checks_each = bool(self._columns or self._skip)
        if self._columns.arrays and not (feed.can_read_afresh and is_private(plan.loop.iter, feed, variables)):
            raise UnsafeLoop(
                f"It may change {self._columns.arrays[0][0]} in rows that it has yet to read. Loop over a copy."
            )
        slots = [slot for slot, _ in lessons.slots.values()]  # not watched, since workers' recorded edits change them
        self._skipped = {*lessons.containers, *(id(slot.owner) for slot in slots)}
        self._unwatched = plan.private | {slot.name for slot in slots if slot.owner is None}
        self._watch = (
            Watch(shared.known, self._skipped, shared.trees) if plan.hides_changes or not feed.stored else None
        )
        self._watched: dict[str, Any] = {}
        self._changed: list[tuple[Any, object]] = []  # the latest comparison's changed objects, with their variables
        self._checked_objects, self._budget = 0, Budget()
        # How often the shared data has been compared, and how long the last comparison took.
        self._looks, self._look_seconds = 0, 0.0
        self._unseen = 0  # iterations applied and items read since the last comparison
        if setback := self._follow_shared():
            raise UnsafeLoop(f"{setback.why}. {setback.advice}")
        if prologue and self._watch is not None:
            self._follow({name: variables[name] for name in prologue.inputs if name in variables})

    def _follow_shared(self) -> Setback | None:
        """Watch and check any new shared data, which grows when items bring classes of their own."""
        objects, self._checked_objects = self._shared.objects[self._checked_objects :], len(self._shared.objects)
        self._follow(self._shared.variables)
        return self._find_carried(objects)

    def _follow(self, variables: dict[str, Any]) -> None:
        """Start watching these variables for changes, except those that are watched already or are exempt."""
        if self._watch is not None:
            new = {name: value for name, value in variables.items() if name not in self._watched}
            new = {name: value for name, value in new.items() if name not in self._unwatched}
            self._watched |= new
            self._skipped.update(id(generator.source) for generator in named_generators(new.values()))
            for name, value in new.items():
                self._watch.add([value], name)

    def _find_carried(self, objects: list[Any]) -> Setback | None:
        """Return a setback if the loop changes any of these objects, which are about to be sent to workers."""
        for name, changed in self._plan.changed.items() if objects else ():
            if found := changed.match(objects):
                return Setback(
                    f"it changes a {type(found[0]).__name__} through `{name}`, and an item holds the same one"
                )
        return None

    def before_iteration(self, index: int, item: object) -> Setback | None:
        """Return the reason why this iteration must not be applied, or None if it may be."""
        return self._columns.check(index) or (self._skip.check(item) if self._skip else None)

    def may_send(self, packet: Packet) -> bool:
        """Return whether the packet is safe to send. If it is not, set the run back to the packet's first item."""
        if setback := self._find_carried(packet.objects) or self._follow_shared():
            self.set_back(setback, packet.start)
        return not setback

    def before_change(self, index: int, objects: Iterable[Any], packets: list[Packet]) -> None:
        """Set the run back if a later item in flight holds an object that iteration `index` is about to change.

        Raise `UntrustedIteration` if not even this iteration can be trusted.
        """
        if self._shared_arrays[0] != len(self._shared.objects):
            self._shared_arrays = len(self._shared.objects), Objects(arrays_among(self._shared.objects))
        reached = [self._reach(packet) for packet in packets if packet.objects and packet.stop > index + 1]
        for obj in objects:
            if name := self._prologue and self._prologue.variable_of(obj):
                raise UntrustedIteration(Setback(f"its items change `{name}`", variable=name))
            arrays, setback = (
                arrays_among([obj]),
                Setback(f"an item changes a {type(obj).__name__} that others hold too"),
            )
            if arrays and self._shared_arrays[1].match(arrays):
                raise UntrustedIteration(setback)
            if any(
                last.get(id(obj), -1) > index or any(extents.overlapping(array, index) for array in arrays)
                for last, extents in reached
            ):
                self.set_back(setback, index + 1)
                for packet in packets:  # otherwise the feed would blame its iterator, and restore an older copy
                    packet.watches = {at: each for at, each in packet.watches.items() if id(obj) not in each.entries}

    def _reach(self, packet: Packet) -> tuple[dict[int, int], Extents]:
        """Return the index of the last item that holds each object of a packet, and the same for its arrays' memory."""
        if packet not in self._reached:
            watch = Watch(set(map(id, packet.objects)), self._shared.known)
            arrays = []
            for index in reversed(range(packet.start, packet.stop)):
                watch.add([packet.sent[index - packet.start]], index)
            last = watch.labels()
            for obj in watch.objects():
                arrays += [(array, last[id(obj)]) for array in arrays_among([obj])]
            self._reached[packet] = last, Extents(arrays)
        return self._reached[packet]

    def looks_each_time(self, item_seconds: float) -> bool:
        """Return whether comparing the shared data is cheap enough to do after every iteration.

        If so, items are read and iterations applied one at a time, so that a change is caught before it does harm.
        """
        is_cheap = self._looks < _FIRST_LOOKS or self._look_seconds < _LOOKING_SHARE * item_seconds
        return self._watch is not None and is_cheap

    def after_iterations(self, count: int, position: int, item_seconds: float) -> None:
        """Check whether the kernel's side of the last `count` iterations changed the shared data."""
        if self._plan.hides_changes and (name := self._look(count, self.looks_each_time(item_seconds))):
            if self._is_read_after_steps(name):
                raise self._too_late(name)
            self.set_back(Setback(f"a call in the kernel changes `{name}`", variable=name), position)

    def after_failure(self) -> UnsafeLoop | None:
        """Return the error to raise in place of a worker's, if its iteration's steps have made its copies stale."""
        name = self._look(0, force=True) if self._plan.hides_changes and self._read_after_steps else None
        return self._too_late(name) if name and self._is_read_after_steps(name) else None

    def after_reading(self, index: int, count: int, item_seconds: float) -> bool:
        """Return whether `count` items from `index` on may be sent: not if producing them changed the shared data."""
        if name := self._look(count, self.looks_each_time(item_seconds)):
            self.set_back(Setback(f"its iterable changes `{name}`", "Make it yield what the body needs."), index)
        return not name

    def at_end(self) -> None:
        """Compare the shared data one last time, if several iterations have gone unchecked."""
        if self._unseen > 1:
            self._look(0, force=True)

    def _look(self, count: int, force: bool) -> str | None:
        """Compare the shared data, if time allows or with `force`, and return the name of a changed variable or None.

        Raise `UnsafeLoop` if the change may be older than iterations that are already applied.
        """
        self._unseen += count
        if self._watch is None or not self._budget.begin(force):
            return None
        started, variables = time.perf_counter(), self._variables
        names = [name for name, value in self._watched.items() if not same_value(variables.get(name), value)]
        self._changed = self._watch.changed()
        for name in names or [str(label) for _, label in self._changed]:
            self._watch = None
            if self._unseen > 1:
                raise self._too_late(name)
            return name
        self._budget.end()
        self._looks, self._look_seconds, self._unseen = self._looks + 1, time.perf_counter() - started, 0
        return None

    def _is_read_after_steps(self, name: str) -> bool:
        """Return whether a worker may have read its stale copy later in the iteration that changed the variable."""
        values = [self._watched[each] for each in self._read_after_steps if each in self._watched]
        helpers = callees(values, self._shared.words).functions
        reads = self._read_after_steps.union(*(names_in(code_of(each)).read for each in helpers))
        reached = Watch().add(self._watched[each] for each in reads if each in self._watched).entries
        return name in reads or any(id(obj) in reached for obj, _ in self._changed)

    def _too_late(self, name: str) -> UnsafeLoop:
        option = self._spell(f"--ordered {name}")
        return UnsafeLoop(
            f"`{name}` changed in the kernel during the loop on line {self._plan.loop.lineno}, while workers used a "
            f"copy of it, so the results so far may be wrong.\nIf the body changes it, use {option}. "
            "If the iterable does, make it yield what the body needs."
        )


class UntrustedIteration(Exception):
    """Raised to stop playing an iteration whose record may be wrong."""

    def __init__(self, setback: Setback) -> None:
        self.setback = setback
