"""What a job's setbacks have taught, so that its next run can stay in the workers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from parallel_magics.transfer.handlers import tracker_for
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking import trackers
from parallel_magics.transfer.tracking.recorders import ADDING, TABLES, Blank
from parallel_magics.transfer.tracking.slots import Slot
from parallel_magics.worker.tries.patterns import Pattern

_MOST_WASTED_RUNS = 4
_MOST_RECORDED = 64  # containers and slots, each of which costs every item a little

Part = tuple[Any, str | None]  # an object with its attribute, or with None for its content; see `Slot` for the others


@dataclass
class Lessons:
    """A found loop keeps them from one entry to the next."""

    shared_paths: set[str] = field(default_factory=set)  # at which items take turns
    ignores_files: bool = False  # taking turns has not helped, and the kernel may not run the items
    needs_order: bool = False  # a map's items leave changes, which must be made in order
    containers: dict[int, tuple[Any, str]] = field(default_factory=dict)  # by id, each with its variable
    slots: dict[tuple[int, str], tuple[Slot, str]] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # the recorded variables whose values items read
    refused: set[str] = field(default_factory=set)  # those that cannot be recorded
    learns_draws: bool = False
    patterns: dict[int, tuple[Any, Pattern]] = field(default_factory=dict)  # by id, each with its generator
    draws_own_numbers: bool = False  # the serial ones cannot be foreseen, and the kernel may not run the items
    watches_each_item: bool = False  # so each is watched by itself
    wasted_runs: int = 0

    def may_run_again(self, has_paid: bool) -> bool:
        self.wasted_runs += not has_paid
        return has_paid or self.wasted_runs <= _MOST_WASTED_RUNS

    @property
    def records(self) -> bool:
        return bool(self.containers or self.slots)

    @property
    def variables(self) -> set[str]:
        return {variable for _, variable in (*self.containers.values(), *self.slots.values())}

    def record(self, variable: str, parts: Iterable[Part]) -> bool:
        """Have later runs record the changes to these parts of a variable. Returns False if they cannot."""
        containers, slots = dict(self.containers), dict(self.slots)
        for owner, name in parts:
            if name is None and type(owner) in (*ADDING, *TABLES):
                containers[id(owner)] = owner, variable
            elif (name is None and type(owner) is CellType) or (name is not None and _has_plain_attributes(owner)):
                slots[id(owner), name or ""] = Slot(owner, name or ""), variable
            else:
                return False
        count = len(containers) + len(slots)
        if variable in self.refused or not len(self.containers) + len(self.slots) < count <= _MOST_RECORDED:
            return False
        self.containers, self.slots = containers, slots
        return True

    def foresee(self, variable: str, parts: list[Part]) -> bool:
        """Like `record`, for parts that may be known already."""
        return self.has(parts) or self.record(variable, parts)

    def has(self, parts: Iterable[Part]) -> bool:
        return all(id(owner) in self.containers or (id(owner), name or "") in self.slots for owner, name in parts)

    def refuse(self, variable: str) -> None:
        self.refused.add(variable)
        self.containers = {key: each for key, each in self.containers.items() if each[1] != variable}
        self.slots = {key: each for key, each in self.slots.items() if each[1] != variable}

    def add_stand_ins(self, shared: SharedData) -> None:
        """Call it before anything else is shared."""
        if containers := self.containers.values():
            shared.add_stand_ins([(each, Blank(type(each), name not in self.read)) for each, name in containers])


def _has_plain_attributes(owner: object) -> bool:
    """Whether the attributes that a watch reads of it are its real ones."""
    if owner is None or type(owner) is str:
        return True
    tracker = type(tracker_for(type(owner)))
    is_saved_as_it_is = tracker is trackers.PickleTracker and type(getattr(owner, "__dict__", None)) is dict
    return is_saved_as_it_is or tracker in (trackers.InstanceTracker, trackers.ClassTracker)
