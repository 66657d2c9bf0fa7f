"""Stand-ins for shared data that items change, which let a worker run an item without knowing what earlier ones did.

An `AdditionRecorder` records what is added to a list, set or deque. An `EntryRecorder` records which keys of a dict are
read and written. An `Unknown` stands for the value that a variable had when the item began. Any use that needs more
than the stand-in knows stops the item.
"""

import enum
import operator
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn

from parallel_magics.transfer.kinds import all_flat

ADDING: dict[type, tuple[str, ...]] = {
    list: ("append", "extend"),
    deque: ("append", "appendleft", "extend", "extendleft"),
    set: ("add", "update"),
}
TABLES = (dict, defaultdict, Counter, OrderedDict)
_TAKES_SEVERAL = ("extend", "extendleft", "update")
_OPERATORS = """abs add and bool bytes call complex contains copy delitem dir divmod enter eq float floordiv format ge
    getitem gt hash index int invert iter le len lshift lt matmul mod mul ne neg next or pos pow radd rand reduce
    repr reversed rfloordiv rmatmul rmod rmul ror round rpow rshift rsub rtruediv rxor setitem str sub
    truediv trunc xor"""

Call = tuple[str, tuple[Any, ...]]  # a method's name and its arguments
Sum = tuple[tuple[str, Any], ...]  # the names of operators, each with its right operand


class Seen(enum.Enum):
    """Placeholders for a dict entry's or a variable's value, where the value itself cannot be sent for comparing."""

    ABSENT = "there is none"
    AS_AT_START = "it is the object that the run began with"
    SUMMABLE = "it is a number or a string"
    SUMMABLE_OR_ABSENT = "it is that, if there is one"


def is_summable(value: object) -> bool:
    """Return whether `+` on this value can be left for the kernel to do, as for a number or a string."""
    return not isinstance(value, bool | tuple) and value is not None and hasattr(value, "__add__") and all_flat([value])


def summed(value: Any, steps: Sum) -> Any:
    """Apply recorded additions and subtractions to a value.

    The kernel uses it to repeat on the real value what an item has done to an `Unknown`, as by `total += x`.
    """
    for name, operand in steps:
        value = getattr(operator, name)(value, operand)
    return value


class Journal:
    """A record of what the running item has done to one job's stand-ins."""

    def __init__(self, on_use: Callable[[int], NoReturn]) -> None:
        """`on_use` is called with a stand-in's number to stop an item that needs its real content."""
        self.on_use = on_use
        self.edits: list[tuple[int, tuple[Call, ...]]] = []  # a stand-in's number, and a chain of calls on its original
        self.reads: list[tuple[int, Any, Any]] = []  # a dict's number, a key, and the value that the item saw
        self.uses = 0  # how many calls the stand-ins have answered
        self.lent = Counter[int]()  # by number: how many live stand-ins must not outlive their item


class StandIn:
    """Base class for a worker's substitutes for shared data. Any use that a subclass lacks stops the item."""

    __slots__ = ("_journal", "_number")
    _journal: Journal
    _number: int

    def _stop(self, *_: object, **__: object) -> NoReturn:
        """Stop the running item, because it needs the real value."""
        self._journal.on_use(self._number)

    def __getattr__(self, name: str) -> Any:
        if name in StandIn.__slots__:  # `join` has not been called yet
            raise AttributeError(name)
        self._stop()

    def __reduce_ex__(self, _: object) -> NoReturn:
        """Refuse to be pickled as part of a result, with the ordinary exception that the packing code expects."""
        with suppress(BaseException):
            self._stop()
        raise pickle.PicklingError("Its value is not known in a worker.")


def join(stand_in: StandIn, journal: Journal, number: int) -> None:
    """Connect a stand-in to a job's journal, under the number that identifies its original.

    This is no method, since a stand-in must have no public attribute that its original may have too.
    """
    stand_in._journal, stand_in._number = journal, number


for _name in _OPERATORS.split():
    setattr(StandIn, f"__{_name}__", StandIn._stop)


class Unknown(StandIn):
    """Stands for a variable's or an entry's value that the worker does not know, and records what is added to it."""

    __slots__ = ("_adds", "_last", "_origin")

    def __init__(self, journal: Journal, number: int, adds: bool, origin: object = None, last: Any = None) -> None:
        """With `adds`, `+` and `-` are recorded. Without it they stop the item, which can only overwrite the value."""
        # `_last` links the recorded operations: (the earlier link, an operator's name, its operand).
        self._journal, self._number, self._adds, self._last = journal, number, adds, last
        self._origin = origin or object()  # shared by every `Unknown` derived from this one
        journal.lent[number] += 1

    def __del__(self) -> None:
        self._journal.lent[self._number] -= 1

    def _with(self, name: str, operand: object) -> "Unknown":
        """Return a new `Unknown` that also records this addition or subtraction, or stop the item if it cannot."""
        if not (self._adds and (type(operand) in (int, float) or is_summable(operand))):
            self._stop()
        self._journal.uses += 1
        return Unknown(self._journal, self._number, True, self._origin, (self._last, name, operand))

    def __add__(self, operand: object) -> "Unknown":
        return self._with("add", operand)

    def __sub__(self, operand: object) -> "Unknown":
        return self._with("sub", operand)


def additions_to(start: object, value: Unknown) -> Sum | None:
    """Return the additions and subtractions that lead from `start` to `value`, or None if it has another origin.

    If a variable went from `start` to `value` in this way, the kernel can make the same additions to the real one.
    """
    return _steps_of(value) if type(start) is Unknown and start._origin is value._origin else None


def _steps_of(value: Unknown) -> Sum:
    """Return the recorded additions and subtractions, oldest first."""
    steps, last = [], value._last
    while last:
        last, name, operand = last
        steps.append((name, operand))
    return tuple(reversed(steps))


class AdditionRecorder(StandIn):
    """Stands for a list, a set or a deque that items only add to."""

    __slots__ = ("_kind", "_way")

    def __init__(self, kind: type, way: tuple[Call, ...] = ()) -> None:
        """If the container is a value in a dict, `way` holds the calls that lead from the dict to it."""
        self._kind, self._way = kind, way

    def __del__(self) -> None:
        if self._way:
            self._journal.lent[self._number] -= 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original's type, so that `isinstance` answers as it would for the original."""
        return self._kind

    def __getattr__(self, name: str) -> Any:
        """Return a version of `append`, `add` or the like that records the call. Any other name stops the item."""
        if name in AdditionRecorder.__slots__ or name not in ADDING[self._kind]:
            return super().__getattr__(name)

        def add(value: Any, /) -> None:
            value = list(value) if name in _TAKES_SEVERAL else value
            if self._kind is set:
                set(value if name in _TAKES_SEVERAL else [value])  # raise for an unhashable value, as a set would
            self._journal.uses += 1
            self._journal.edits.append((self._number, (*self._way, (name, (value,)))))

        return (lambda *several: add(chain(*several))) if name == "update" else add

    def __iadd__(self, values: Iterable[Any]) -> "AdditionRecorder":
        self.extend(values)
        return self


class EntryRecorder(StandIn):
    """Stands for a dict whose entries items read and write one at a time, and records those reads and writes."""

    __slots__ = ("_factory", "_hides", "_kind", "_own", "_start", "_unread", "_values")

    def __init__(self, kind: type, hides: bool) -> None:
        """With `hides`, items can add to the dict's numbers and lists concurrently, but cannot read them."""
        self._kind, self._hides = kind, hides
        self._factory: Any = None
        self._start: dict[Any, Any] = {}
        self._values: dict[Any, Any] = {}  # `_start`, plus immutable values stored by this worker's earlier items
        self._own: dict[Any, Any] = {}  # the entries that the running item has read or stored
        self._unread: dict[Any, object] = {}  # keys that the item may only add to, each with its origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original's type, so that `isinstance` answers as it would for the original."""
        return self._kind

    default_factory = property(StandIn._stop, StandIn._stop)  # to assign it must stop the item too

    def fill(self, entries: tuple[tuple[Any, Any], ...], factory: Any) -> object:
        """Set the entries that the dict starts with, and its `defaultdict` factory if it has one."""
        self._start, self._values, self._factory = dict(entries), dict(entries), factory
        return entries

    def end_item(self) -> None:
        """Forget the finished item's accesses, but keep its immutable values for this worker's next items."""
        self._values.update({key: each for key, each in self._own.items() if _is_plain(each)})
        self._own, self._unread = {}, {}

    def _note(self, key: object, seen: object) -> None:
        """Record what the item saw under a key, for the kernel to check. Stop it if the key is not a plain value."""
        if not all_flat([key]):
            self._stop()
        self._journal.reads.append((self._number, key, seen))

    def _edit(self, *calls: Call) -> None:
        """Record a chain of calls for the kernel to make on the original dict."""
        self._journal.edits.append((self._number, calls))

    def _read(self, key: object) -> Any:
        """Return a key's value or `Seen.ABSENT`, and record the item's first read of it for the kernel to check."""
        self._journal.uses += 1
        if key not in self._own:
            if key in self._unread or Seen in self._unread:
                self._stop()
            value = self._own[key] = self._values.get(key, Seen.ABSENT)
            self._note(key, value if value is Seen.ABSENT or _is_plain(value) else Seen.AS_AT_START)
        return self._own[key]

    def _hidden(self, key: object, default: object, way: Call) -> StandIn | None:
        """Return a stand-in that records additions to a key's value, or None if the item should get the real value.

        `way` is the call by which the item looks up the key, and `default` is what that call gives for a missing key.
        """
        value = self._values.get(key, default)
        if not self._hides or key in self._own or not (is_summable(value) or type(value) in ADDING):
            return None
        self._journal.uses += 1
        if way[0] == "setdefault" or (way[0] == "__getitem__" and self._factory):  # this lookup creates the entry
            self._edit(way)
        if type(value) in ADDING:
            if way[0] == "get" or (default is Seen.ABSENT and key not in self._start):
                return None
            join(recorder := AdditionRecorder(type(value), (("__getitem__", (key,)),)), self._journal, self._number)
            self._unread[key] = None
            self._journal.lent[self._number] += 1
            return recorder
        self._note(key, Seen.SUMMABLE if default is Seen.ABSENT else Seen.SUMMABLE_OR_ABSENT)
        origin = self._unread[key] = (way, object())
        return Unknown(self._journal, self._number, True, origin)

    def __contains__(self, key: object) -> bool:
        return self._read(key) is not Seen.ABSENT

    def get(self, key: object, default: object = None) -> Any:
        if (
            hidden := self._hidden(key, default, ("get", (key, default))) if is_summable(default) else None
        ) is not None:
            return hidden
        return default if (value := self._read(key)) is Seen.ABSENT else value

    def __getitem__(self, key: object) -> Any:
        is_simple = self._factory in (int, float, str, *ADDING)
        default = 0 if self._kind is Counter else self._factory() if is_simple else Seen.ABSENT
        if (hidden := self._hidden(key, default, ("__getitem__", (key,)))) is not None:
            return hidden
        if (value := self._read(key)) is not Seen.ABSENT:
            return value
        if self._factory:
            return self.setdefault(key, self._factory())
        if self._kind is Counter:
            return 0
        raise KeyError(key)

    def setdefault(self, key: object, default: Any = None) -> Any:
        is_empty = type(default) in ADDING and not default
        if is_empty and (hidden := self._hidden(key, default, ("setdefault", (key, type(default)())))) is not None:
            return hidden
        if self._read(key) is Seen.ABSENT:
            self[key] = default
        return self._own[key]

    def __setitem__(self, key: object, value: Any) -> None:
        """Record an assignment or, for an `Unknown` from this same key, the additions made to it."""
        self._journal.uses += 1
        if type(value) is Unknown:
            if self._unread.get(key) is not value._origin:
                self._stop()
            self._unread[key] = None
            self._edit(value._origin[0], ("sum", (key, _steps_of(value))))  # type: ignore[index]
        elif not (type(value) is AdditionRecorder and value._way == (("__getitem__", (key,)),)):  # `+=` stores it back
            self._own[key] = value
            self._unread.pop(key, None)
            self._edit(("__setitem__", (key, value)))

    def update(self, other: Any = (), /, **more: Any) -> None:
        if self._kind is not Counter:
            for key, value in dict(other, **more).items():
                self[key] = value
        elif self._own:
            self._stop()
        else:
            self._unread[Seen] = None  # `Seen` stands for every key here
            self._edit(("update", (Counter(other, **more),)))


def _is_plain(value: object) -> bool:
    """Return whether this is a real immutable value, and not a `Seen` placeholder."""
    return type(value) is not Seen and all_flat([value])


class Blank:
    """A placeholder that unpickles to the stand-in for a container."""

    def __init__(self, kind: type, hides: bool) -> None:
        self._kind, self._hides = kind, hides

    def __reduce__(self) -> tuple[Any, ...]:
        return (EntryRecorder, (self._kind, self._hides)) if self._kind in TABLES else (AdditionRecorder, (self._kind,))
