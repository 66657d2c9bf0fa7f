"""Lends a function's variables to the notebook's namespace, where the planner and the workers look for them."""

import builtins
import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from parallel_magics.transfer.adapters import cpython

_UNBOUND = object()


class Variables:
    """Those that one entry into a place uses. One gets another name only if the notebook has its own by that name."""

    def __init__(self, frame: FrameType, used: Collection[str], assigned: Collection[str], extra: Mapping[str, Any]):
        code, home = frame.f_code, frame.f_globals
        self._frame, self._assigned = frame, assigned
        self.namespace = namespace = home if home.get("__name__") == "__main__" else vars(sys.modules["__main__"])
        in_function = code.co_flags & inspect.CO_OPTIMIZED
        self.local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} & set(used) if in_function else set()
        self.of_module: set[str] = set()
        if home is not namespace:
            self.of_module = {n for n in used if n not in self.local and (n in home or n in namespace or n in assigned)}
        own = frame.f_locals if self.local else {}
        values = {name: own.get(name, _UNBOUND) for name in self.local}
        values |= {name: home.get(name, vars(builtins).get(name, _UNBOUND)) for name in self.of_module}
        suffix = "".join(filter(str.isalnum, code.co_name))
        self.names: dict[str, str] = {}
        for name in sorted(values):
            other = name
            while other in namespace or hasattr(builtins, other) or (other != name and other in used):
                other = f"{other}_of_{suffix}"
            if other != name:
                self.names[name] = other
        self._values = {self.names.get(name, name): value for name, value in values.items()} | dict(extra)

    def add(self, name: str, value: Any = _UNBOUND) -> None:
        self._values[name] = value

    def get(self, name: str) -> Any:
        return None if (value := self._values[name]) is _UNBOUND else value

    def as_written(self, words: str) -> str:
        """A message, with the user's own names for the variables."""
        for name, other in self.names.items():
            words = re.sub(rf"\b{other}\b", name, words)
        return words

    def _swap(self) -> None:
        namespace, values = self.namespace, self._values
        for name, value in values.items():
            values[name] = namespace.pop(name, _UNBOUND)
            if value is not _UNBOUND:
                namespace[name] = value

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def give_back(self) -> None:
        """Make the assignments where they belong."""
        lent = [name for name in self._assigned if name in self.local or name in self.of_module]
        own = self._frame.f_locals if self.local else {}
        for name in lent:
            place, value = (
                own if name in self.local else self._frame.f_globals,
                self._values[self.names.get(name, name)],
            )
            if value is not _UNBOUND:
                place[name] = value
            elif type(place) is dict:
                place.pop(name, None)
        if self.local:
            cpython.store_locals(self._frame)
