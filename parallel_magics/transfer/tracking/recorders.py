"""Stand-ins for shared data that items change, which let a worker run an item without knowing what earlier ones did.

A recorder notes what is added to its container, and a table also which keys were read. An `Unknown` stands for the
value that a variable had when the item began. Any use that would need what they do not know stops the item.
"""

import enum
import operator
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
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
    """Stands for a value of a table or a variable that cannot be sent along for comparing."""

    ABSENT = "there is none"
    AS_AT_START = "it is the object that the run began with"
    SUMMABLE = "it is a number or a string"
    SUMMABLE_OR_ABSENT = "it is that, if there is one"


def is_summable(value: object) -> bool:
    return not isinstance(value, bool | tuple) and value is not None and hasattr(value, "__add__") and all_flat([value])


def summed(value: Any, steps: Sum) -> Any:
    for name, operand in steps:
        value = getattr(operator, name)(value, operand)
    return value


class Journal:
    """What the running item has done to one job's stand-ins."""

    def __init__(self, on_use: Callable[[int], NoReturn]) -> None:
        """`on_use` stops the item, which has needed the content of the stand-in with that number."""
        self.on_use = on_use
        self.edits: list[tuple[int, tuple[Call, ...]]] = []  # a stand-in's number, and a chain of calls on its original
        self.reads: list[tuple[int, Any, Any]] = []  # a table's number, a key, and the value that the item has seen
        self.uses = 0  # how many calls the stand-ins have answered
        self.lent = Counter[int]()  # for each number, the stand-ins that exist and must not outlive their item


class StandIn:
    """Stops the item at any use that a subclass does not provide for."""

    __slots__ = ("_journal", "_number")
    _journal: Journal
    _number: int

    def _stop(self, *_: object, **__: object) -> NoReturn:
        self._journal.on_use(self._number)

    def __getattr__(self, name: str) -> Any:
        if name in StandIn.__slots__:  # it has no job yet
            raise AttributeError(name)
        self._stop()

    def __reduce_ex__(self, _: object) -> NoReturn:
        """A result may hold it, and the code that packs results expects an ordinary exception."""
        with suppress(BaseException):
            self._stop()
        raise pickle.PicklingError("Its value is not known in a worker.")

    def join(self, journal: Journal, number: int) -> None:
        self._journal, self._number = journal, number


for _name in _OPERATORS.split():
    setattr(StandIn, f"__{_name}__", StandIn._stop)


class Unknown(StandIn):
    """The value that a variable or an entry had at some moment, with what has been added to it since."""

    __slots__ = ("_adds", "_last", "origin")

    def __init__(self, journal: Journal, number: int, adds: bool, origin: object = None, last: Any = None) -> None:
        """Unless it `adds`, it can only be overwritten."""
        self._journal, self._number, self._adds, self._last = journal, number, adds, last
        self.origin = origin or object()  # which all that are derived from this one share
        journal.lent[number] += 1

    def __del__(self) -> None:
        self._journal.lent[self._number] -= 1

    def _with(self, name: str, operand: object) -> "Unknown":
        if not (self._adds and (type(operand) in (int, float) or is_summable(operand))):
            self._stop()
        self._journal.uses += 1
        return Unknown(self._journal, self._number, True, self.origin, (self._last, name, operand))

    def __add__(self, operand: object) -> "Unknown":
        return self._with("add", operand)

    def __sub__(self, operand: object) -> "Unknown":
        return self._with("sub", operand)

    def steps(self) -> Sum:
        steps, last = [], self._last
        while last:
            last, name, operand = last
            steps.append((name, operand))
        return tuple(reversed(steps))


class AdditionRecorder(StandIn):
    """Stands for a list, a set or a deque that items only add to."""

    __slots__ = ("_kind", "_way")

    def __init__(self, kind: type, way: tuple[Call, ...] = ()) -> None:
        """`way` leads from a table to one of its values."""
        self._kind, self._way = kind, way

    def __del__(self) -> None:
        if self._way:
            self._journal.lent[self._number] -= 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name in AdditionRecorder.__slots__ or name not in ADDING[self._kind]:
            return super().__getattr__(name)

        def add(value: Any, /) -> None:
            value = list(value) if name in _TAKES_SEVERAL else value
            if self._kind is set:
                set(value if name in _TAKES_SEVERAL else [value])  # which raises as the original would
            self._journal.uses += 1
            self._journal.edits.append((self._number, (*self._way, (name, (value,)))))

        return add

    def __iadd__(self, values: Iterable[Any]) -> "AdditionRecorder":
        self.extend(values)
        return self


class EntryRecorder(StandIn):
    """Stands for a dict of which items read and write single entries."""

    __slots__ = ("_factory", "_hides", "_kind", "_own", "_start", "_unread", "_values")

    def __init__(self, kind: type, hides: bool) -> None:
        """If it `hides` its numbers and lists, items can add to them at the same time, but not read them."""
        self._kind, self._hides = kind, hides
        self._factory: Any = None
        self._start: dict[Any, Any] = {}
        self._values: dict[Any, Any] = {}  # with the plain ones that this worker's earlier items have stored
        self._own: dict[Any, Any] = {}  # that the running item has read or stored
        self._unread: dict[Any, object] = {}  # that it may only add to, each with the origin of its `Unknown`

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def fill(self, entries: tuple[tuple[Any, Any], ...], factory: Any) -> object:
        self._start, self._values, self._factory = dict(entries), dict(entries), factory
        return entries

    def end_item(self) -> None:
        self._values.update({key: each for key, each in self._own.items() if _is_plain(each)})
        self._own, self._unread = {}, {}

    def _note(self, key: object, seen: object) -> None:
        if not all_flat([key]):
            self._stop()
        self._journal.reads.append((self._number, key, seen))

    def _edit(self, *calls: Call) -> None:
        self._journal.edits.append((self._number, calls))

    def _read(self, key: object) -> Any:
        self._journal.uses += 1
        if key not in self._own:
            if key in self._unread or Seen in self._unread:
                self._stop()
            value = self._own[key] = self._values.get(key, Seen.ABSENT)
            self._note(key, value if value is Seen.ABSENT or _is_plain(value) else Seen.AS_AT_START)
        return self._own[key]

    def _hidden(self, key: object, default: object, way: Call) -> StandIn | None:
        """A stand-in for the value that the call `way` gives, if items may be adding to that."""
        value = self._values.get(key, default)
        if not self._hides or key in self._own or not (is_summable(value) or type(value) in ADDING):
            return None
        self._journal.uses += 1
        if way[0] == "setdefault" or (way[0] == "__getitem__" and self._factory):  # to look is to make the entry
            self._edit(way)
        if type(value) in ADDING:
            if way[0] == "get" or (default is Seen.ABSENT and key not in self._start):
                return None
            (recorder := AdditionRecorder(type(value), (("__getitem__", (key,)),))).join(self._journal, self._number)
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
        self._journal.uses += 1
        if type(value) is Unknown:
            if self._unread.get(key) is not value.origin:
                self._stop()
            self._unread[key] = None
            self._edit(value.origin[0], ("sum", (key, value.steps())))  # type: ignore[index]
        elif not (type(value) is AdditionRecorder and value._way == (("__getitem__", (key,)),)):  # as after `+=`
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
            self._unread[Seen] = None  # which stands for every key
            self._edit(("update", (Counter(other, **more),)))


def _is_plain(value: object) -> bool:
    return type(value) is not Seen and all_flat([value])


class Blank:
    """Unpickles to a stand-in for a container."""

    def __init__(self, kind: type, hides: bool) -> None:
        self._kind, self._hides = kind, hides

    def __reduce__(self) -> tuple[Any, ...]:
        return (EntryRecorder, (self._kind, self._hides)) if self._kind in TABLES else (AdditionRecorder, (self._kind,))
