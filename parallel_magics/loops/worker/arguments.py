"""Calls a user's function in a worker with the argument that pandas would have given it."""

import sys
from typing import Any


class Plain:
    """A function, with the further arguments of each call."""

    def __init__(self, function: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.function, self.more, self.keywords = function, more, keywords

    def __call__(self, argument: Any) -> Any:
        return self.function(argument, *self.more, **self.keywords)


class Grouped(Plain):
    """A group comes with its name, which pickling loses."""

    def __call__(self, named: tuple[Any, Any]) -> Any:
        name, group = named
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
        if not self._cached:
            first = self.frame.iloc[0]
            plain = isinstance(first.dtype, sys.modules["numpy"].dtype) and first.dtype.kind not in "mM"
            self._cached += self.frame.to_numpy() if plain else None, first, list(self.frame.index)
        values, first, labels = self._cached
        if values is None:
            return self.frame.iloc[position]
        return type(first)(values[position].copy(), first.index, values.dtype, labels[position], copy=False)

    def __call__(self, position: int) -> Any:
        return self.function(self.row(position), *self.more, **self.keywords)
