"""Makes the user's functions read and change shared data in the order of the items, while threads run them."""

import _thread
import copy
import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from parallel_magics.backends.threads import calls
from parallel_magics.backends.threads.calls import Attempt, AttemptState, ThreadWork
from parallel_magics.backends.threads.helpers import CHANGING, MARK, Columns, Helper, Variable, helpers_of
from parallel_magics.backends.threads.turns import Turns
from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.attributes import attributes_of, holds_users_data
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.kinds import dataframe_types, loaded
from parallel_magics.transfer.names import changed_in_place, names_in
from parallel_magics.transfer.origin import closure_of, code_of
from parallel_magics.transfer.recompiling import with_constants
from parallel_magics.transfer.tracking.recorders import ADDING, TABLES

_CONTAINERS = (*ADDING, *TABLES)
_LOCKS = (_thread.LockType, _thread.RLock, threading.Condition, threading.Semaphore, threading.Barrier, threading.Event)
_ABSENT = object()


def has_locks(code: Callees) -> bool:
    """Return whether the code refers to a lock or the like, so that waiting for a turn could deadlock."""
    return any(issubclass(type(each), _LOCKS) for each in code.objects)


def _may_change(code: Callees) -> bool:
    """Return whether the code might change shared data. This quick test spares most functions from being parsed."""
    found = [names_in(code_of(each)) for each in code.functions]
    has_stores = any(each.written or each.stored_into or each.stored_attributes for each in found)
    return has_stores or any(type(each) in _CONTAINERS or isinstance(each, dataframe_types()) for each in code.objects)


def rewrite_helpers(work: ThreadWork, turns: Turns, patches: Patches) -> None:
    """Replace the code of functions that use changing shared variables, so that those uses keep their order.

    Undoing `patches` restores the original code.
    """
    code = work.helpers
    helpers = list(helpers_of(code.functions)) if _may_change(code) else []
    if turns.may_wait and any(map(_changes_outer_data, set(code.functions) - {each.function for each in helpers})):
        work.function = functools.partial(_whole_in_turn, turns, work.function)
    owners = [each for each in code.objects if holds_users_data(each if isinstance(each, type) else type(each))]
    added, changed, rebound, used = (
        {each for helper in helpers for each in getattr(helper, kind) if _may_be_shared(helper, each)}
        for kind in ("added_to", "changed", "rebound", "used")
    )
    homes = [each.function.__globals__ for each in helpers]
    holders = {"global": homes, "attribute": list(map(attributes_of, owners))}
    holders["local"] = [closure_of(each.function) for each in helpers]
    variables, containers = set[Variable](), {id(each) for each in work.arguments}
    for variable in (added | changed | rebound) if turns.may_wait else added - used:
        values = [each[variable[1]] for each in holders.get(variable[0], ()) if variable[1] in each]
        found = {id(each) for each in values if type(each) in _CONTAINERS}
        is_counted = (
            variable[0] != "local" and variable in added and any(isinstance(each, int | float | str) for each in values)
        )
        if found or is_counted or variable in rebound or (variable[0] == "local" and work.arguments):
            variables.add(variable)
            containers |= found
        if is_counted and variable[0] == "global":  # `+=` gives it a new object
            rebound.add(variable)
    columns: Columns = {}
    frames = {id(each): _Rows(len(each)) for each in code.objects if isinstance(each, dataframe_types())}
    for variable, column in (each for helper in helpers for each in helper.stored_columns):
        values = [each.get(variable[1]) for each in holders.get(variable[0], ())]
        if variable not in variables and frames and (variable[0] == "local" or any(id(v) in frames for v in values)):
            columns.setdefault(variable, set()).add(column)
    tables, owner_ids = dict[int, _Table](), set(map(id, owners))
    for helper in (each for each in helpers if (variables | columns.keys()) & (each.added_to | each.used)):
        uses = SharedUses(turns, helper.function.__globals__, containers, owner_ids, tables, frames)
        with cpython.ignoring_warnings():  # the compiler warns about the placeholder
            made = helper.rewritten(variables, rebound, columns)
        if made:
            function = helper.function
            patches.on_undo(
                _put_back, function, function.__code__, made := with_constants(made, {MARK: uses}, code_of(function))
            )
            function.__code__ = made


def _changes_outer_data(function: FunctionType) -> bool:
    """Return whether a function assigns a global or changes an outer container, judging by its bytecode alone.

    If such a function has no source to rewrite, each whole call must wait for its turn.
    """
    names = names_in(code_of(function))
    outer = {name: function.__globals__.get(name) for name in names.read} | closure_of(function)
    changed = changed_in_place(names, CHANGING) | {name for name, _ in names.changed_through}
    return bool(names.written | names.given_attributes) or any(type(outer.get(each)) in _CONTAINERS for each in changed)


def _whole_in_turn(turns: Turns, function: Callable[[Attempt], Any], call: Attempt) -> Any:
    """Make a call only once its turn has come, since a function in it has no source and so cannot be rewritten."""
    turns.take(call)
    return function(call)


def _may_be_shared(helper: Helper, variable: Variable) -> bool:
    """Return whether this variable may be shared. Attributes in a constructor are taken to belong to a new object."""
    return not (helper.function.__name__ in ("__init__", "__post_init__") and variable[0] == "attribute")


def _put_back(function: Any, before: object, ours: object) -> None:
    """Restore a function's original code, unless something else has replaced ours since."""
    if function.__code__ is ours:
        function.__code__ = before


class _Table:
    """A record of which items are using which keys of one dict or set."""

    def __init__(self) -> None:
        self.readers: set[int] = set()  # the items that have started to read it
        self.claims: dict[Any, int] = {}  # the latest item that has stored each key, or may be about to
        self.own: dict[int, dict[Any, Any]] = {}  # each item's deferred stores; `_ABSENT` for an unknown value


@dataclass
class _Rows:
    """What shows that calls which cannot wait have added rows to a dataframe out of turn."""

    at_start: int  # how many it had
    last_user: int = -1  # the latest item that has used it


class SharedUses:
    """The operations that rewritten code calls to use shared data in order.

    Outside a call, and for an object that is not shared, each method acts at once.
    """

    def __init__(
        self,
        turns: Turns,
        home: dict[str, Any],
        containers: set[int],
        owners: set[int],
        tables: dict[int, _Table],
        frames: dict[int, _Rows],
    ) -> None:
        self._frames = frames
        self._turns, self._home, self._containers, self._owners, self._tables = turns, home, containers, owners, tables

    def in_turn(self, value: Any) -> Any:
        """Wait for the current call's turn, and return `value`."""
        if call := calls.current.get():
            self._turns.take(call)
        return value

    def use(self, container: Any) -> Any:
        """Return the container, after waiting for the current call's turn if it is shared."""
        return self.in_turn(container) if id(container) in self._containers else container

    def dataframe(self, frame: Any) -> Any:
        """Return a dataframe that calls change, in the call's turn. If the call cannot wait, note any wrong order."""
        if not ((call := calls.current.get()) and (rows := self._frames.get(id(frame)))):
            return frame
        if self._turns.can_wait(call):
            return self.in_turn(frame)
        if rows.last_user > call.index and len(frame) != rows.at_start:
            self._turns.grown_out_of_turn = call.index, rows.last_user
        rows.last_user = max(call.index, rows.last_user)
        return frame

    def owner(self, owner: Any) -> Any:
        """Return the object whose attribute is about to be used, after waiting for the call's turn if it is shared."""
        return self.in_turn(owner) if id(owner) in self._owners else owner

    def total(self, owner: Any, name: str, operation: str, value: object) -> None:
        """Defer an augmented assignment, such as `+=`, to an attribute or (with no `owner`) to a global."""
        call = calls.current.get()
        is_deferred = call and (owner is None or id(owner) in self._owners)
        value = _snapshot(value) if is_deferred else value
        self._turns.has_additions |= bool(is_deferred)

        def add() -> None:
            if owner is None:
                self._home[name] = getattr(operator, operation)(self._home[name], value)
            else:
                setattr(owner, name, getattr(operator, operation)(getattr(owner, name), value))

        self._turns.put_off(call, add) if call and is_deferred else add()

    def edit(self, container: Any, *chain: tuple[Any, ...]) -> None:
        """Defer a change to a container. `chain` holds successive method calls, each as a name and its arguments."""
        if not (call := calls.current.get()) or id(container) not in self._containers:
            return _edit(container, chain)
        self._turns.has_additions = True
        (name, key, *rest), last = chain[0], chain[-1]
        if last[0].startswith(("extend", "update")):  # copy the argument, which the call may change later
            takes_pairs = len(chain) == 1 and isinstance(container, dict) and not isinstance(container, Counter)
            kind = dict if takes_pairs or isinstance(last[1], Mapping) else list
            chain = (*chain[:-1], (last[0], kind(last[1])))
        elif last[0] == "sum":
            chain = (*chain[:-1], (*last[:-1], _snapshot(last[-1])))
        if isinstance(container, dict | set):
            with self._turns.changed:
                table = self._tables.setdefault(id(container), _Table())
                keys: Iterable[Any] = list(chain[0][1]) if name == "update" else [key]
                for each in keys:
                    table.claims[each] = max(call.index, table.claims.get(each, 0))
                    table.own.setdefault(call.index, {})[each] = rest[0] if name == "__setitem__" else _ABSENT
        self._turns.put_off(call, functools.partial(_edit, container, chain))

    def entries(self, container: Any) -> Any:
        """Return the container for reading by key, wrapped if a lookup may have to wait for earlier calls."""
        if not (call := calls.current.get()) or call.has_turn or id(container) not in self._containers:
            return container
        if not isinstance(container, dict | set):
            return self.in_turn(container)
        return _Entries(self._turns, call, container, self._tables.setdefault(id(container), _Table()))


def _snapshot(operand: object) -> object:
    """Return the right side of a deferred `+=` as it is now, since the call may change or use it up later."""
    if isinstance(operand, Iterator):
        return iter(list(operand))
    return (
        copy.copy(operand) if isinstance(operand, (*_CONTAINERS, bytearray, *loaded("numpy", "ndarray"))) else operand
    )


def _edit(container: Any, chain: tuple[tuple[Any, ...], ...]) -> None:
    """Make a change to a container now. `chain` is as for `SharedUses.edit`, and "sum" stands for `c[key] op= x`."""
    for name, *arguments in chain:
        if name == "sum":
            container[arguments[0]] = getattr(operator, arguments[1])(container[arguments[0]], arguments[2])
        else:
            container = getattr(container, name)(*arguments)


class _Entries:
    """One call's view of a dict or a set, which waits for the call's turn only where the order could affect a key."""

    def __init__(self, turns: Turns, call: Attempt, container: Any, table: _Table) -> None:
        self._turns, self._call, self._container, self._table = turns, call, container, table

    def _earlier_have_come(self) -> bool:
        """Return whether every earlier call has either started to read this container or ended."""
        earlier = (each for index, each in list(self._turns.running.items()) if index < self._call.index)
        return all(each.index in self._table.readers or each.outcome is not AttemptState.PENDING for each in earlier)

    def _holder(self, key: object) -> Any:
        """Return the container in which to look up the key, after waiting for earlier calls if necessary."""
        turns, table, index = self._turns, self._table, self._call.index
        if (own := table.own.get(index, {}).get(key, _ABSENT)) is not _ABSENT:
            return {key: own}
        with turns.changed:
            if index not in table.readers:
                turns.wait(self._call, self._earlier_have_come)
                table.readers.add(index)
                turns.changed.notify_all()
            claimant = table.claims.get(key, -1)
            is_contested = key in table.own.get(index, ()) or (claimant >= turns.position and claimant != index)
            value = self._container.get(key, _ABSENT) if isinstance(self._container, dict) else None
            if key not in self._container or isinstance(value, int | float):  # this call may store the key next
                table.claims[key] = max(index, claimant)
        if is_contested or (value is _ABSENT and getattr(self._container, "default_factory", None)):
            turns.take(self._call)
        return self._container

    def __contains__(self, key: object) -> bool:
        return key in self._holder(key)

    def __getitem__(self, key: object) -> Any:
        return self._holder(key)[key]

    def get(self, key: object, default: object = None) -> Any:
        return self._holder(key).get(key, default)
