"""Calls a user's function in a worker with the argument that pandas or another library would have given it."""

import pickle
import sys
from collections import UserDict
from typing import Any

from parallel_magics.transfer.adapters import pandas_
from parallel_magics.transfer.callees import Caller

_WINDOW = 512  # rows that a worker converts at a time


class Plain(Caller):
    """Calls a function with one argument, followed by the extra arguments that every call shares."""

    def __init__(self, function: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.function, self.more, self.keywords = function, more, keywords

    def __call__(self, argument: Any) -> Any:
        return self.function(argument, *self.more, **self.keywords)


class Grouped(Plain):
    """Calls a function on a pandas group, after restoring the group's name, which pickling loses.

    A group may arrive as pickled bytes, so that the worker need not watch it for changes.
    """

    def __call__(self, named: tuple[Any, Any] | bytes) -> Any:
        name, group = pickle.loads(named) if isinstance(named, bytes) else named
        if name is not None:
            object.__setattr__(group, "name", name)
        return self.function(group, *self.more, **self.keywords)


class Rows(Plain):
    """Calls a function on a row of a dataframe. The dataframe is sent once, and each item is a row's position."""

    def __init__(self, function: Any, more: tuple[Any, ...], keywords: dict[str, Any], frame: Any) -> None:
        super().__init__(function, more, keywords)
        self.frame = frame
        self._cached: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached": []}

    def row(self, position: int) -> Any:
        """Return the row at this position.

        One Series is reused for many rows, as in pandas, since making one often takes longer than the function.
        """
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
    """A version of `Rows` for threads, each of which needs a Series of its own."""

    def row(self, position: int) -> Any:
        return self.frame.iloc[position]


class Slices(Plain):
    """Calls a function on a slice along an array's last axis. The array is sent once, and each item is a position."""

    def __init__(self, function: Any, more: tuple[Any, ...], keywords: dict[str, Any], array: Any) -> None:
        super().__init__(function, more, keywords)
        self.array = array

    def __call__(self, position: int) -> Any:
        array = self.array
        index = position if array.ndim == 2 else sys.modules["numpy"].unravel_index(position, array.shape[:-1])
        return self.function(array[index], *self.more, **self.keywords)


class Starred(Caller):
    """Calls a function whose arguments arrive as one tuple."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        return self.function(*arguments)


class Example(UserDict[str, Any]):
    """A row or a batch of a Hugging Face dataset that records which columns are read or assigned.

    The library re-encodes only those columns.
    """

    def __init__(self, columns: dict[str, Any] | None = None) -> None:
        self.data, self._columns, self._touched = dict(columns or {}), list(columns or ()), set[str]()

    def __getitem__(self, key: str) -> Any:
        self._touched.add(key)
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._touched.add(key)
        self.data[key] = value

    def changes(self) -> tuple[list[str], dict[str, Any]]:
        """Return the columns that were deleted, and the values of those that may have changed."""
        gone = [key for key in self._columns if key not in self.data]
        return gone, {key: value for key, value in self.data.items() if key in self._touched}

    @staticmethod
    def apply(changes: tuple[list[str], dict[str, Any]], row: Any) -> None:
        """Repeat on the library's own row the changes that `changes` returned."""
        for key in changes[0]:
            del row[key]
        for key, value in changes[1].items():
            row[key] = value


class DatasetRows(Caller):
    """Calls a function on a row or a batch of a dataset. The dataset is sent once; each item is a start position."""

    def __init__(self, function: Any, dataset: Any, options: dict[str, Any], size: int) -> None:
        self.function, self.dataset, self.size = function, dataset, size if options.get("batched") else None
        self.keywords, self.with_indices = options.get("fn_kwargs") or {}, options.get("with_indices")

    def call(self, row: Any, indices: Any, /, **keywords: Any) -> Any:
        """Call the function on a row or batch, passing its indices too if `with_indices` was given."""
        return self.function(row, indices, **keywords) if self.with_indices else self.function(row, **keywords)

    def __call__(self, start: int) -> Any:
        """Return the function's changes to its row, and its result. An empty `Example` stands for the row itself."""
        stop = min(len(self.dataset), start + (self.size or 1))
        row = Example(self.dataset[start:stop] if self.size else self.dataset[start])
        value = self.call(row, list(range(start, stop)) if self.size else start, **self.keywords)
        if type(value) is Example and value is not row:  # a copy
            value = value.data
        return (([], {}), None) if value is None else (row.changes(), Example() if value is row else value)
