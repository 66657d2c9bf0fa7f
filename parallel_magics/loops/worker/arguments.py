"""Calls a user's function in a worker with the argument that pandas would have given it."""

import pickle
import sys
from typing import Any

from parallel_magics.transfer.adapters import pandas_
from parallel_magics.transfer.callees import Caller

_WINDOW = 512  # rows that a worker converts at a time


class Plain(Caller):
    """A function, with the further arguments of each call."""

    def __init__(self, function: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.function, self.more, self.keywords = function, more, keywords

    def __call__(self, argument: Any) -> Any:
        return self.function(argument, *self.more, **self.keywords)


class Grouped(Plain):
    """A group comes with its name, which pickling loses. As bytes, it is spared the watch for changes."""

    def __call__(self, named: tuple[Any, Any] | bytes) -> Any:
        name, group = pickle.loads(named) if isinstance(named, bytes) else named
        if name is not None:
            object.__setattr__(group, "name", name)
        return self.function(group, *self.more, **self.keywords)


class Rows(Plain):
    """A row comes as its position, and the frame is sent once."""

    def __init__(self, function: Any, more: tuple[Any, ...], keywords: dict[str, Any], frame: Any) -> None:
        super().__init__(function, more, keywords)
        self.frame = frame
        self._cached: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached": []}

    def row(self, position: int) -> Any:
        """One Series serves for all, as in pandas: to make one takes longer than many a function."""
        if not self._cached or not 0 <= position - self._cached[0] < _WINDOW:
            part = self.frame.iloc[position : position + _WINDOW]
            first = part.iloc[0].copy()
            is_plain = isinstance(first.dtype, sys.modules["numpy"].dtype) and first.dtype.kind not in "mM"
            values = part.to_numpy(first.dtype) if is_plain else None
            self._cached[:] = position, values, list(part.index), pandas_.refiller(first)
        start, values, labels, refill = self._cached
        if values is None:
            return self.frame.iloc[position]
        return refill(values[position - start].copy(), labels[position - start])

    def __call__(self, position: int) -> Any:
        value = self.function(row := self.row(position), *self.more, **self.keywords)
        return value.copy(deep=False) if value is row else value


class FreshRows(Rows):
    """For threads, each of which needs a Series of its own."""

    def row(self, position: int) -> Any:
        return self.frame.iloc[position]
