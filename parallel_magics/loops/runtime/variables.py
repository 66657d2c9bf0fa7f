"""The variables that a loop sees: those of the notebook, and some of its own."""

from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

from parallel_magics.loops.planning.programs import renamed


class Variables(MutableMapping[str, Any]):
    """Reads and assigns a loop's variables by name, and makes functions that do the same at full speed.

    A loop's own variables, such as copies of its function's locals, live in closure cells. The notebook's namespace
    never holds them.
    """

    home = "<module>", "<module>"  # the name and the qualified name of the code that contains the loop

    def __init__(self, namespace: dict[str, Any], own: dict[str, Any] | None = None) -> None:
        self.namespace = namespace
        self.cells = {name: CellType(value) for name, value in (own or {}).items()}

    def declare(self, *names: str) -> None:
        """Make these the loop's own variables, as yet without a value."""
        self.cells.update({name: CellType() for name in names})

    def add(self, name: str, value: Any) -> None:
        """Give the loop a variable of its own."""
        self.cells[name] = CellType(value)

    def own(self) -> dict[str, Any]:
        """Return the loop's own variables that have a value now."""
        return {name: self[name] for name in self.cells if name in self}

    def merged(self) -> dict[str, Any]:
        """Return a new dict of all the variables."""
        return self.namespace | self.own()

    def function(self, code: CodeType) -> FunctionType:
        """Make a function from code whose free variables are among the loop's own."""
        closure = tuple(self.cells[name] for name in code.co_freevars)
        return FunctionType(self.named(code), self.namespace, closure=closure)

    def named(self, code: CodeType) -> CodeType:
        """Give a loop's code the name that log records and tracebacks would show for it in plain Python."""
        return code if code.co_qualname == self.home[1] else renamed(code, *self.home)

    def __getitem__(self, name: str) -> Any:
        if name not in self.cells:
            return self.namespace[name]
        with suppress(ValueError):
            return self.cells[name].cell_contents
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.cells:
            self.cells[name].cell_contents = value
        else:
            self.namespace[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self.cells:
            del self.cells[name].cell_contents
        else:
            del self.namespace[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.merged())

    def __len__(self) -> int:
        return len(self.merged())
