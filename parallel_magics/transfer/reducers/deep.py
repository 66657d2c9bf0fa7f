"""Pickles object graphs too deep for recursion, by writing empty objects ("shells") first and their content later."""

import copyreg
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from parallel_magics.transfer.handlers import handler_for
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.recipes import Deferred, Recipe, call, with_state

_CONTAINERS = (list, dict, set, deque)
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]


class Flattener:
    """Packs a graph that is too deep for recursion.

    Use `shell` as a pickler's `persistent_id`, and pickle `fillings` after the root.
    """

    def __init__(self) -> None:
        self.originals: dict[int, object] = {}  # by the id of the shell
        self._shells: dict[int, Deferred] = {}
        self._unfilled: deque[Deferred] = deque()
        self._may_wait: dict[int, object] = {}  # by id: the containers that may be written empty at first
        self._flattens: dict[type, bool] = {}

    def allow(self, objects: Any) -> None:
        """Let the containers among `objects` be written empty at first."""
        for obj in objects:
            if type(obj) in _CONTAINERS:
                self._may_wait[id(obj)] = obj
            elif type(obj) is tuple:
                self.allow(obj)

    def shell(self, obj: Any) -> Deferred | None:
        """Return the empty shell to pickle in place of `obj`, and queue its content. None means no shell is used."""
        if id(obj) not in self._shells:
            if id(obj) in self._may_wait:
                empty = call(deque, (), obj.maxlen) if type(obj) is deque else call(type(obj))
                filling = Deferred(lambda: self._container(obj))
            elif self._can_flatten(type(obj)) and (parts := self._instance(obj)):
                empty, filling = parts
            else:
                return None
            self._shells[id(obj)], self.originals[id(empty)] = empty, obj
            self._unfilled.append(filling)
        return self._shells[id(obj)]

    def fillings(self) -> Iterator[Deferred]:
        """Yield the calls that fill the shells, including those that are queued while these are pickled."""
        while self._unfilled:
            yield self._unfilled.popleft()

    def _can_flatten(self, cls: type) -> bool:
        """Return whether instances of this class may be written as shells, and filled later."""
        if cls not in self._flattens:
            ordinary = cls.__module__ != "builtins" and not issubclass(cls, type) and not handler_for(cls).reduce
            self._flattens[cls] = ordinary and (is_users(cls) or not hasattr(cls, "__setstate__"))
        return self._flattens[cls]

    def _container(self, obj: Any) -> Recipe:
        """Return the recipe that fills a container's shell, and let the containers in it be shells too."""
        content = tuple(obj.items() if type(obj) is dict else obj)
        self.allow(content)
        return _fill_container, (obj, content)

    def _instance(self, obj: Any) -> tuple[Deferred, Deferred] | None:
        """Return the calls that create an instance and that fill it, or None if it cannot be made in two steps."""
        try:
            recipe: Any = obj.__reduce_ex__(5)
        except Exception:  # the pickler meets the same error, and reports it
            return None
        make, arguments, state, *items = [*list(recipe), None]
        if make is not _NEW or state is None or any(items):
            return None
        if hasattr(obj, "__setstate__"):
            # `__setstate__` may look inside containers, so those stay whole. An object with its own `__hash__` needs
            # its state at once.
            hashed = isinstance(type(obj).__hash__, FunctionType)
            return None if hashed else (call(_new, *arguments), call(_set_state, obj, state))
        parts = state if isinstance(state, tuple) else (state,)
        pairs = [pair for part in parts for pair in (part or {}).items()]
        # An object may go into a set before it is filled, so its shell holds what `__hash__` may read.
        code = getattr(type(obj).__hash__, "__code__", None)
        early = {n for n, value in pairs if code and (n in names_in(code).mentioned or all_flat([value]))}
        late = tuple(pair for pair in pairs if pair[0] not in early)
        self.allow(late)
        first = tuple(pair for pair in pairs if pair[0] in early)
        order = tuple(name for name, _ in pairs) if early else ()
        return Deferred(lambda: with_state(_new, arguments, _fill, first)), call(_fill, obj, late, order)


def _new(cls: Any, *arguments: object) -> Any:
    return cls.__new__(cls, *arguments)


def _set_state(obj: Any, state: object) -> None:
    obj.__setstate__(state)


def _fill(obj: Any, pairs: tuple[tuple[str, Any], ...], order: tuple[str, ...] = ()) -> None:
    """Set attributes directly, and then put the instance's `__dict__` back in its original `order`."""
    for name, value in pairs:
        if hasattr(type(getattr(type(obj), name, None)), "__objclass__"):  # a slot
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value
    attributes = getattr(obj, "__dict__", {})
    for name in order:
        if name in attributes:
            attributes[name] = attributes.pop(name)


def _fill_container(obj: Any, content: tuple[Any, ...]) -> None:
    (obj.update if type(obj) in (dict, set) else obj.extend)(content)
