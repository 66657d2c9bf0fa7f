"""Checks, while a loop runs, for what its syntax cannot show: objects that two sides or iterations share."""

from collections.abc import Callable, Iterable
from types import GeneratorType
from typing import Any
from weakref import WeakKeyDictionary

from parallel_magics.errors import UnsafeLoop
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.loops.analysis.carried import Objects
from parallel_magics.loops.analysis.iterable import Reach
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.runtime.columns import ColumnGuard
from parallel_magics.loops.runtime.stage import Stage
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking.changes import Budget, Watch, same_value
from parallel_magics.transfer.tracking.memory import Extents, arrays_among
from parallel_magics.worker.environment.rng import named_generators
from parallel_magics.worker.messages import Change


class Guards:
    """Refuses, while a loop runs, a change that the workers' copies or later items would miss."""

    def __init__(self, plan: Plan, shared: SharedData, reach: Reach, stored: bool, stage: Stage | None) -> None:
        self._stage = stage
        self.on_stale: Callable[[], object] = bool
        self._plan, self._shared, self._line = plan, shared, plan.loop.lineno
        self._reached: WeakKeyDictionary[Packet, tuple[dict[int, int], Extents]] = WeakKeyDictionary()
        self._shared_arrays: tuple[int, Objects] = (-1, Objects())
        self._walks = any(
            isinstance(obj, GeneratorType) and obj.__name__.lstrip("_f") == "walk" for obj in reach.objects.values()
        )
        self.columns = ColumnGuard(reach, plan)
        self._skipped: set[int] = set()
        self._watch = Watch(shared.known, self._skipped, shared.trees) if plan.hides_changes or not stored else None
        self._watched: dict[str, Any] = {}
        self._checked_objects, self._budget = 0, Budget()
        self._follow_shared()
        if stage and self._watch is not None:
            self._follow({name: shared.namespace[name] for name in stage.inputs & shared.namespace.keys()})

    def _follow_shared(self) -> None:
        """The shared data grows as items bring classes of their own."""
        objects, self._checked_objects = (
            self._shared.objects[self._checked_objects :],
            len(self._shared.objects),
        )
        self._refuse_carried(objects)
        self._follow(self._shared.variables)

    def _follow(self, variables: dict[str, Any]) -> None:
        if self._watch is not None:
            new = {name: value for name, value in variables.items() if name not in self._watched}
            new = {name: value for name, value in new.items() if name not in self._plan.private}
            self._watched |= new
            self._skipped.update(id(generator.source) for generator in named_generators(new.values()))
            for name, value in new.items():
                self._watch.add([value], name)

    def _refuse_carried(self, objects: list[Any]) -> None:
        for name, changed in self._plan.changed.items() if objects else ():
            if found := changed.match(objects):
                raise UnsafeLoop(
                    f"The loop on line {self._line} changes a {type(found[0]).__name__} through `{name}`, and an "
                    "item holds the same object. Name the item's variable with --ordered."
                )

    def on_packet(self, packet: Packet) -> None:
        self._refuse_carried(packet.objects)
        self._follow_shared()

    def on_worker_change(self, change: Change) -> None:
        if change.variable is None:
            raise self._conflict(change.type_name)

    def _conflict(self, type_name: str) -> UnsafeLoop:
        return UnsafeLoop(
            f"An iteration of the loop on line {self._line} changed an object of type {type_name} that other "
            "iterations also reach, so they may have seen it unchanged.\n"
            "Collect the changes in the loop and make them afterwards, or name the item's variable with --ordered; "
            "and the container too, if the body reaches the items through it."
        )

    def before_change(self, index: int, objects: Iterable[Any], packets: list[Packet]) -> None:
        """Iteration `index` changes these objects. Later items that are on their way must not hold them."""
        if self._shared_arrays[0] != len(self._shared.objects):
            self._shared_arrays = len(self._shared.objects), Objects(arrays_among(self._shared.objects))
        reached = [self._reach(packet) for packet in packets if packet.objects and packet.stop > index + 1]
        for obj in objects:
            if name := self._stage and self._stage.variable_of(obj):
                raise UnsafeLoop(
                    f"An iteration of the loop on line {self._line} changed `{name}` inside a call, and later ones "
                    f"have seen it unchanged. Use --ordered {name}."
                )
            arrays = arrays_among([obj])
            later = any(
                last.get(id(obj), -1) > index or any(extents.overlapping(array, index) for array in arrays)
                for last, extents in reached
            )
            if later or (arrays and self._shared_arrays[1].match(arrays)):
                raise self._conflict(type(obj).__name__)
            if self._walks and type(obj) is list:
                raise UnsafeLoop(
                    f"The loop on line {self._line} changes a list from os.walk, which has read ahead and cannot "
                    "be steered. Collect the paths in an ordinary loop first."
                )

    def _reach(self, packet: Packet) -> tuple[dict[int, int], Extents]:
        """For each object in a packet, the last item that holds it."""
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

    def check_shared(self, force: bool = False) -> None:
        """The kernel's side, or the iterable, may have changed what the workers hold copies of."""
        if self._watch is None or not self._budget.begin(force):
            return
        namespace = self._shared.namespace
        names = [name for name, value in self._watched.items() if not same_value(namespace.get(name), value)]
        for name in names or [str(label) for _, label in self._watch.changed()]:
            self.on_stale()
            raise UnsafeLoop(
                f"`{name}` changed in the kernel during the loop on line {self._line}, while workers used a copy of "
                f"it, so the results so far may be wrong.\nIf the body changes it, use --ordered {name}. "
                "If the iterable does, make it yield what the body needs."
            )
        self._budget.end()
