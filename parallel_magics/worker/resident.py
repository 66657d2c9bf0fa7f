"""A worker's identity, and state that stays in it from one job to the next."""

import zlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType
from typing import Any, Generic, TypeVar

from parallel_magics.errors import ParallelWarning, warn
from parallel_magics.transfer import tokens
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    """Who a worker is, as `current_worker` tells."""

    index: int
    count: int
    gpu: int | None


identity: Worker | None = None
built: dict[tokens.Token, Any] = {}  # by the token of the factory

Inputs = tuple[tuple[str, object], ...]  # variables, each with a mark of its value
_made_from: dict[tokens.Token, Inputs] = {}
_compared: dict[tokens.Token, Inputs] = {}  # each job brings its own, which are compared once


def _inputs(factory: object) -> Iterator[tuple[str, object]]:
    """The numbers, strings, paths and functions among the global variables that it reaches, and does not assign."""
    functions = callees([factory]).functions
    written = {name for function in functions for name in names_in(code_of(function)).written}
    for function in functions:
        for name in sorted(names_in(code_of(function)).read - written):
            value = function.__globals__.get(name)
            if type(value) is FunctionType and value.__globals__ is function.__globals__:
                yield name, zlib.crc32(code_of(value).co_code + repr(_constants(value)).encode())
            elif type(value) in (int, bool, float):
                yield name, value if value == value else "nan"
            elif type(value) in ATOMS or isinstance(value, PurePath):
                yield name, zlib.crc32(ascii(value).encode())


def _constants(function: FunctionType) -> list[object]:
    code = code_of(function)
    return [code.co_names, *(each for each in code.co_consts if type(each) in ATOMS)]


class PerWorker(Generic[T]):
    """Calls a factory once in each process, and from then on returns what it made."""

    inputs: Inputs = ()  # as the kernel had them when it sent this

    def __init__(self, factory: Callable[[], T]) -> None:
        self.factory = factory
        self.token = tokens.token_of(factory if isinstance(factory, FunctionType | type) else self)

    def __call__(self) -> T:
        if self.token not in built:
            built[self.token] = self.factory()
            _made_from[self.token] = self.inputs
        elif _compared.get(self.token) is not self.inputs:
            _compared[self.token] = self.inputs
            self._warn_if_stale()
        made: T = built[self.token]
        return made

    def _warn_if_stale(self) -> None:
        then = dict(_made_from.get(self.token, ()))
        if changed := [f"`{name}`" for name, mark in dict(self.inputs).items() if then.get(name, mark) != mark]:
            name = getattr(self.factory, "__name__", "the factory")
            warn(
                ParallelWarning(
                    f"A worker made its per_worker object before {' and '.join(changed)} changed, and still uses it. "
                    f"Define `{name}` again, or run `%workers restart`. With keep, use a new folder too."
                )
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({} if identity else {"inputs": tuple(_inputs(self.factory))})

    def __repr__(self) -> str:
        return f"pm.per_worker({self.factory!r})"


def living_factories() -> tuple[frozenset[tokens.Token], int]:
    """The kernel's arguments for `keep_only`. It applies them to the kernel too."""
    alive = tokens.living()
    keep_only(alive, tokens.origin())
    return alive, tokens.origin()


def keep_only(alive: Container[tokens.Token], kernel: int) -> None:
    """Free the objects whose factories the kernel no longer has."""
    for token in list(built):
        if token[0] == kernel and token not in alive:
            for table in (built, _made_from, _compared):
                table.pop(token, None)
