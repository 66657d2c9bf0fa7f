"""Runs items with `StandIn` objects in place of the shared data that they change, and collects their edits."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from parallel_magics.transfer.tracking.recorders import (
    Call,
    EntryRecorder,
    Journal,
    Unknown,
    additions_to,
    is_summable,
    join,
)
from parallel_magics.transfer.tracking.slots import Slot
from parallel_magics.transfer.tracking.state import has_identity
from parallel_magics.worker.actions import Forbidden
from parallel_magics.worker.messages import Change, Trace
from parallel_magics.worker.output.capture import capture

RECORDED = "the data that items change"  # the label of a `Recorded` in the shared data
_USE_SECONDS = 1e-6  # the cost of recording one use of a stand-in and replaying it in the kernel
Edit = tuple[int, tuple[Call, ...]]


class Recorded(NamedTuple):
    """The shared containers and slots (variables or attributes) whose changes a run records.

    An edit names its target by number: the containers come first, and then the slots.
    """

    containers: tuple[Any, ...]
    slots: tuple[Slot, ...]
    hidden: tuple[bool, ...]  # for each slot, whether items see an `Unknown` in place of its initial value
    variables: tuple[str, ...]  # the variable through which each container and slot is reached


class Edited(NamedTuple):
    """The result of a map's item, with its edits. They are pickled together, since both may hold the same object."""

    result: Any
    edits: tuple[Edit, ...]


class ItemJournal:
    """Manages the stand-ins of one job. Between items, every slot holds the value that the kernel sent."""

    def __init__(self, recorded: Recorded, namespace: dict[str, Any], report: Callable[[Change], object]) -> None:
        self._recorded, self._namespace, self._report = recorded, namespace, report
        self._journal = Journal(self._on_use)
        for number, each in enumerate(recorded.containers):
            join(each, self._journal, number)
        self._slots = list(enumerate(recorded.slots, len(recorded.containers)))
        self._first = {number: slot.get(namespace) for number, slot in self._slots}
        self._hidden = {number for (number, _), hides in zip(self._slots, recorded.hidden, strict=True) if hides}
        self._now: dict[int, Any] = {}  # what each slot held when it was last checked

    def _on_use(self, number: int) -> NoReturn:
        """Report that an item needed the real value behind a stand-in, and stop the item."""
        self._report_use(number)
        raise Forbidden

    def _report_use(self, number: int) -> None:
        """Tell the kernel that an item needed the real value behind this stand-in."""
        self._report(Change(self._recorded.variables[number], "value", is_use=True))

    def _hide(self, number: int, slot: Slot) -> None:
        """Put a new `Unknown` in a slot."""
        self._now[number] = unknown = Unknown(self._journal, number, adds=is_summable(self._first[number]))
        slot.set(self._namespace, unknown)

    def begin_block(self) -> None:
        """Put a new `Unknown` in each hidden slot, and start tracking the slots' values for `take_edits`."""
        self._now = dict(self._first)
        for number, slot in self._slots:
            if number in self._hidden:
                self._hide(number, slot)

    def take_edits(self) -> tuple[Edit, ...]:
        """Return the edits made since the last call."""
        edits, self._journal.edits = self._journal.edits, []
        for number, slot in self._slots:
            if (value := slot.get(self._namespace)) is (before := self._now[number]):
                continue
            if type(value) is not Unknown:
                edits.append((number, (("set", (value,)),)))
                self._now[number] = value
            elif (steps := additions_to(before, value)) is not None:
                edits.append((number, (("sum", (steps,)),)))
                self._hide(number, slot)
            else:
                self._on_use(number)
        return tuple(edits)

    def has_stored(self, value: object) -> bool:
        """Return whether the running item has put this very object into the shared data since the last `take_edits`."""
        arguments = (each for _, calls in self._journal.edits for _, given in calls for each in given)
        assigned = (slot.get(self._namespace) for _, slot in self._slots)
        return has_identity(value) and any(each is value for each in (*arguments, *assigned))

    def end_block(self) -> float:
        """Report the entries that were read, and reset the stand-ins. Return roughly how many seconds they cost."""
        journal = self._journal
        if journal.reads:
            capture.emit(Trace.ENTRIES, journal.reads)
        for number, slot in self._slots:
            slot.set(self._namespace, self._first[number])
        for each in self._recorded.containers:
            if type(each) is EntryRecorder:
                each.end_item()
        self._now = {}
        for number in +journal.lent:  # a stand-in has escaped into a result, an edit or a variable
            self._report_use(number)
        uses, journal.uses, journal.reads, journal.edits = journal.uses, 0, [], []
        return uses * _USE_SECONDS
