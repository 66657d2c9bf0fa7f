"""A worker's identity, and state that stays in it from one job to the next."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, TypeVar

from parallel_magics.transfer import tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    """Who a worker is, as `current_worker` tells."""

    index: int
    count: int
    gpu: int | None


identity: Worker | None = None
built: dict[tokens.Token, Any] = {}  # by the token of the factory


class PerWorker(Generic[T]):
    """Calls a factory once in each process, and from then on returns what it made."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self.factory = factory
        self.token = tokens.token_of(factory if isinstance(factory, FunctionType | type) else self)

    def __call__(self) -> T:
        if self.token not in built:
            built[self.token] = self.factory()
        made: T = built[self.token]
        return made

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
            built.pop(token, None)
