"""Reads and writes a variable or an attribute that items assign, in the kernel and in workers alike."""

import enum
import sys
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.tracking.recorders import Seen


class Slot(NamedTuple):
    """The attribute `name` of an object, a class or a module, or the content of a closure's cell."""

    owner: Any  # None for the notebook, and a string for a module of the user's own
    name: str

    def _holder(self, namespace: dict[str, Any]) -> Any:
        """Return the dict of globals that holds the variable, or the object that holds the attribute."""
        if self.owner is None:
            return namespace
        return vars(sys.modules[self.owner]) if type(self.owner) is str else self.owner

    def get(self, namespace: dict[str, Any]) -> Any:
        """Return the current value, or `Seen.ABSENT` if there is none. `namespace` is the notebook's globals."""
        holder = self._holder(namespace)
        if type(holder) is CellType:
            try:
                return holder.cell_contents
            except ValueError:
                return Seen.ABSENT
        return (holder if type(holder) is dict else attributes_of(holder)).get(self.name, Seen.ABSENT)

    def set(self, namespace: dict[str, Any], value: object) -> None:
        """Assign the value, or delete for `Seen.ABSENT`. Bypass `__setattr__`, which has run in the worker."""
        holder = self._holder(namespace)
        base: Any = type if isinstance(holder, type) else object
        name = "cell_contents" if type(holder) is CellType else self.name
        if value is not Seen.ABSENT:
            holder.update({name: value}) if type(holder) is dict else base.__setattr__(holder, name, value)
        elif self.get(namespace) is not Seen.ABSENT:
            holder.pop(name) if type(holder) is dict else base.__delattr__(holder, name)


def can_be_hidden(value: object) -> bool:
    """Return whether a stand-in can replace the value. It cannot intercept `is`, by which some values are tested.

    In a worker, the stand-in shows whether an item uses the variable's old value, which an earlier item may change.
    """
    by_identity = (bool, enum.Enum, type, FunctionType, ModuleType)
    has_no_equality = type(value) is object or (is_users(type(value)) and type(value).__eq__ is object.__eq__)
    return not (value is None or isinstance(value, by_identity) or has_no_equality)
