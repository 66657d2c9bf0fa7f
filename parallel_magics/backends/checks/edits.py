"""Checks what items have read from changing shared data, and repeats their edits on the kernel's objects."""

from collections.abc import Iterable
from typing import Any

from parallel_magics.backends.checks.lessons import Lessons
from parallel_magics.transfer.kinds import same_value
from parallel_magics.transfer.recipes import call
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking.recorders import TABLES, EntryRecorder, Seen, is_summable, summed
from parallel_magics.transfer.tracking.slots import can_be_hidden
from parallel_magics.worker.tries.journal import RECORDED, Edit, Recorded


class Originals:
    """Validates the reads, and repeats the edits, that one run's workers record on their stand-ins for shared data.

    Workers name each real object by a number: the containers come first, and then the slots (variables or attributes).
    """

    def __init__(self, lessons: Lessons, shared: SharedData) -> None:
        """Add to `shared` what the workers need for recording. May raise `CannotSend`."""
        self._namespace, self._containers = shared.namespace, [each for each, _ in lessons.containers.values()]
        self._tables: dict[int, dict[Any, Any]] = {}  # copies from the start of the run
        for number, (each, variable) in enumerate(lessons.containers.values()):
            if type(each) in TABLES:
                self._tables[number] = dict(each)
                factory = getattr(each, "default_factory", None)
                shared.add({variable: call(EntryRecorder.fill, each, tuple(each.items()), factory)})
        slots = [each for each in lessons.slots.values() if _is_sent(each[0].owner, shared)]
        self._slots = dict(enumerate((slot for slot, _ in slots), len(self._containers)))
        self._variables = [variable for _, variable in (*lessons.containers.values(), *slots)]
        self._first = {number: slot.get(self._namespace) for number, slot in self._slots.items()}
        is_hidden = {n: can_be_hidden(v) and self._variables[n] not in lessons.read for n, v in self._first.items()}
        # In workers, a hidden slot holds a stand-in. Any other slot holds its value from the start of the run.
        self._hidden = {number for number in self._slots if is_hidden[number]}
        self._unread = {n for n, slot in self._slots.items() if slot.owner is None and slot.name not in shared.read}
        parts = self._containers, self._slots.values(), is_hidden.values(), self._variables
        shared.add({RECORDED: Recorded(*map(tuple, parts))})
        self._surprises: frozenset[int] = frozenset()  # the slots whose values now differ from what workers assume

    @property
    def outdated(self) -> str | None:
        """The name of a variable that no longer holds what the next item's worker assumed, if there is one."""
        return self._variables[min(self._surprises)] if self._surprises else None

    def misread(self, reads: Iterable[tuple[int, Any, Any]]) -> str | None:
        """Return the name of a dict whose entries differ from what the next item read in its worker, if any."""
        for number, key, seen in reads:
            value = dict.get(self._containers[number], key, Seen.ABSENT)
            if seen is Seen.SUMMABLE or seen is Seen.SUMMABLE_OR_ABSENT:
                is_right = is_summable(value) or (value is Seen.ABSENT and seen is Seen.SUMMABLE_OR_ABSENT)
            elif seen is Seen.AS_AT_START:
                is_right = value is self._tables[number].get(key)
            else:
                is_right = same_value(value, seen) or (type(value) is type(seen) and repr(value) == repr(seen))
            if not is_right:
                return self._variables[number]
        return None

    def apply(self, edits: Iterable[Edit]) -> None:
        """Repeat an item's recorded edits on the real objects."""
        for number, calls in edits:
            if number in self._slots:
                self._assign(number, *calls[0])
                continue
            target = container = self._containers[number]
            for name, arguments in calls:
                if name == "sum":
                    container[arguments[0]] = summed(target, arguments[1])
                else:
                    target = getattr(target, name)(*arguments)

    def _assign(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        """Assign or add to a variable or attribute, and note whether that breaks what workers assume about it."""
        slot, first = self._slots[number], self._first[number]
        value = summed(slot.get(self._namespace), arguments[0]) if name == "sum" else arguments[0]
        slot.set(self._namespace, value)
        if number in self._hidden:
            is_as_expected = can_be_hidden(value) and (is_summable(value) or not is_summable(first))
        else:
            is_as_expected = same_value(value, first) or number in self._unread
        self._surprises = self._surprises - {number} if is_as_expected else self._surprises | {number}


def _is_sent(owner: object, shared: SharedData) -> bool:
    """Return whether workers have this owner of a `Slot`: the notebook, a module, or a shared object."""
    return owner is None or type(owner) is str or id(owner) in shared.known
