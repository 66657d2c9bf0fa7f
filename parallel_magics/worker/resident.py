"""A worker's identity, and state that stays in it from one job to the next."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, TypeVar

from parallel_magics.transfer import tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    index: int
    count: int
    gpu: int | None


identity: Worker | None = None
built: dict[tokens.Token, Any] = {}  # by the token of the factory


class _PerWorker(Generic[T]):
    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._token = tokens.token_of(factory if isinstance(factory, FunctionType | type) else self)

    def __call__(self) -> T:
        if self._token not in built:
            built[self._token] = self._factory()
        made: T = built[self._token]
        return made

    def __repr__(self) -> str:
        return f"pm.per_worker({self._factory!r})"


def per_worker(factory: Callable[[], T]) -> Callable[[], T]:
    """A callable that runs `factory` once in each process, and then returns that object.

    Use it for what cannot be sent or is slow to make, such as a connection or a model::

        session = pm.per_worker(requests.Session)
        pm.map(lambda url: session().get(url).status_code, urls)

    The object is made again once the factory is redefined.
    """
    if not callable(factory):
        raise TypeError(f"per_worker takes a function that makes the object, not a {type(factory).__name__}")
    return _PerWorker(factory)


def current_worker() -> Worker | None:
    """In a worker, its `index` among `count` workers, and the number of its `gpu` under `gpus`. Elsewhere None."""
    return identity


def living_factories() -> tuple[frozenset[tokens.Token], int]:
    """The kernel's arguments for `keep_only`. It applies them to the kernel too."""
    alive = tokens.living()
    keep_only(alive, tokens.origin())
    return alive, tokens.origin()


def keep_only(alive: Container[tokens.Token], kernel: int) -> None:
    """Free the objects whose factories the kernel no longer has."""
    for token in [token for token in built if token[0] == kernel and token not in alive]:
        del built[token]
