"""What a job has learnt from its setbacks, so that its next run can stay in the workers."""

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

# A piece of shared data that items change, as (owner, attribute). The attribute is None for the owner's content.
# As in `Slot`, the owner is None for the notebook, and a string for one of the user's modules.
Part = tuple[Any, str | None]


@dataclass
class Lessons:
    """What earlier setbacks have revealed about a job. A candidate loop keeps this from one execution to the next."""

    shared_paths: set[str] = field(default_factory=set)  # paths that items must use one at a time, in order
    ignores_files: bool = False  # taking turns did not help, and the job must use workers
    needs_order: bool = False  # a map's items make changes, which must be applied in order
    containers: dict[int, tuple[Any, str]] = field(default_factory=dict)  # to record: by id, each with its variable
    slots: dict[tuple[int, str], tuple[Slot, str]] = field(default_factory=dict)  # by the owner's id and the name
    read: set[str] = field(default_factory=set)  # the recorded variables whose values items read
    refused: set[str] = field(default_factory=set)  # the variables that cannot be recorded
    learns_draws: bool = False  # workers are to look for a `Pattern` in the items' random draws
    patterns: dict[int, tuple[Any, Pattern]] = field(default_factory=dict)  # (generator, pattern) by its id
    draws_own_numbers: bool = False  # the serial numbers cannot be predicted, and the job must use workers
    watches_each_item: bool = False  # an item that was packed in bulk has changed, so watch each separately
    wasted_runs: int = 0

    def may_run_again(self, has_paid: bool) -> bool:
        """Return whether workers may have another run, counting the last one as wasted unless it paid off."""
        self.wasted_runs += not has_paid
        return has_paid or self.wasted_runs <= _MOST_WASTED_RUNS

    @property
    def records(self) -> bool:
        """Whether workers are to record the items' changes to any shared container, variable or attribute."""
        return bool(self.containers or self.slots)

    @property
    def variables(self) -> set[str]:
        """The names of the variables whose changes workers are to record."""
        return {variable for _, variable in (*self.containers.values(), *self.slots.values())}

    def record(self, variable: str, parts: Iterable[Part]) -> bool:
        """Make later runs record the changes to these parts of a variable.

        Return False if they cannot be recorded, or if none of them is new.
        """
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
        """Make sure that changes to these parts will be recorded. Unlike `record`, succeed if they already are.

        A loop calls this while it plans, for the changes that its code shows, so as not to waste a run on finding them.
        """
        return self.has(parts) or self.record(variable, parts)

    def has(self, parts: Iterable[Part]) -> bool:
        """Return whether changes to all of these parts are recorded already."""
        return all(id(owner) in self.containers or (id(owner), name or "") in self.slots for owner, name in parts)

    def refuse(self, variable: str) -> None:
        """Stop recording changes to this variable, for good."""
        self.refused.add(variable)
        self.containers = {key: each for key, each in self.containers.items() if each[1] != variable}
        self.slots = {key: each for key, each in self.slots.items() if each[1] != variable}

    def add_stand_ins(self, shared: SharedData) -> None:
        """Arrange for workers to get recorders in place of the containers. Call this before sharing anything else."""
        if containers := self.containers.values():
            shared.add_stand_ins([(each, Blank(type(each), name not in self.read)) for each, name in containers])


def _has_plain_attributes(owner: object) -> bool:
    """Return whether the attributes that a `Watch` reads from this object are its real ones.

    Only then can workers record assignments to them, for the kernel to repeat.
    """
    if owner is None or type(owner) is str:
        return True
    tracker = tracker_for(type(owner))
    is_saved_as_it_is = type(tracker) is trackers.PickleTracker and type(getattr(owner, "__dict__", None)) is dict
    return is_saved_as_it_is or isinstance(tracker, trackers.InstanceTracker | trackers.ClassTracker)
