"""A worker's identity, and the `per_worker` objects that it keeps from one job to the next."""

import os
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any, Generic, TypeVar

from parallel_magics.patches import Patches
from parallel_magics.transfer import tokens
from parallel_magics.worker import accesses, actions
from parallel_magics.worker.accesses import Use

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    """A worker's identity, as returned by `current_worker`."""

    index: int
    count: int
    gpu: int | None


@dataclass
class _Made:
    """The object that a factory has made, and what it depends on. Also the `Listener` while the factory runs."""

    listener: accesses.Listener | None
    inputs: bytes = b""  # a hash of all the code and data that the factory refers to
    value: Any = None
    files: dict[tuple[str, Use], object] = field(default_factory=dict)  # the files that the factory read, with stamps
    variables: dict[str, str | None] = field(default_factory=dict)  # the environment variables that it read
    written: set[str] = field(default_factory=set)  # the paths that it wrote and their folders, which are not compared
    # The `period`, or in a worker the `PerWorker` copy, for which `is_current` need not be asked again.
    checked_for: object = None

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> Any:
        """Record the factory's use of a path.

        Writes are not passed on to be undone: they belong to the object, which stays even if the item's attempt is
        discarded.
        """
        if use >= Use.REPLACE:
            self.written.update((path, os.path.dirname(path)))
            return actions.excuse_disk_writes()
        self.files.setdefault((path, use), accesses.stamp(path, use))
        return self.listener and self.listener.on_path(path, use, caller, opens)

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Record an environment variable that the user's factory reads, and pass every access on to the listener."""
        if by_user and not is_set:
            self.variables.setdefault(name, os.environ.get(name))
        if self.listener:
            self.listener.on_variable(name, is_set, by_user)

    def is_current(self, inputs: bytes) -> bool:
        """Return whether the factory's inputs, and the files and environment variables that it read, are unchanged."""
        files = (accesses.stamp(*key) == each for key, each in self.files.items() if key[0] not in self.written)
        variables = (os.environ.get(name) == each for name, each in self.variables.items())
        return inputs == self.inputs and all(files) and all(variables)

    def tell_of_reads(self) -> None:
        """Report the factory's reads as the running item's, since an item that uses the object depends on them too."""
        for path, use in self.files:
            accesses.tell(path, use, sys._getframe(2))
        for name in self.variables:
            os.environ.get(name)


identity: Worker | None = None
built: dict[tokens.Token, _Made] = {}  # by the token of the factory
# Replaced for each job and cell. The kernel checks once in each period whether a `per_worker` object is out of date.
period = object()
is_kept = False  # the running job saves its results in a store


def begin_period(*_: object) -> None:
    """Make the kernel check each `per_worker` object again at its next use."""
    global period
    period = object()


class PerWorker(Generic[T]):
    """Calls a factory once in each process, and caches the result until something that the factory reads changes."""

    def __init__(self, factory: Callable[[], T], digest: Callable[[Any], bytes]) -> None:
        self.factory, self._digest, self._inputs = factory, digest, b""
        self.token = tokens.token_of(factory if isinstance(factory, FunctionType | type) else self)

    def __call__(self) -> T:
        made, now = built.get(self.token), (self if identity else period)
        if made and made.checked_for is not now and not made.is_current(self._current_inputs()):
            made = None
            del built[self.token]  # free the old object before making the new one
        made = made or self._make()
        made.checked_for = now
        if is_kept:
            made.tell_of_reads()
        value: T = made.value
        return value

    def _make(self) -> _Made:
        """Call the factory, record the files and environment variables that it reads, and cache the result."""
        made, patches = _Made(accesses.current.get() or accesses.for_all_threads), Patches()
        if not identity:
            accesses.watch_in_kernel(patches, vars(sys.modules["__main__"]))
        listening = accesses.current.set(made)
        try:
            made.value = self.factory()
        finally:
            accesses.current.reset(listening)
            patches.undo()
        made.inputs, made.listener, built[self.token] = self._current_inputs(), None, made
        return made

    def _current_inputs(self) -> bytes:
        """Return the hash of the factory's inputs.

        A worker uses the one that the kernel sent, which is empty if an item has created this object itself.
        """
        return self._inputs if identity else self._digest(self.factory)

    def __getstate__(self) -> dict[str, Any]:
        """Send the hash of the factory's inputs, in place of the function that computes it."""
        return vars(self) | {"_digest": None, "_inputs": self._current_inputs()}

    def __repr__(self) -> str:
        return f"pm.per_worker({self.factory!r})"


def living_factories() -> tuple[frozenset[tokens.Token], int]:
    """Return the arguments for a worker's `keep_only`, and free the kernel's own obsolete objects too."""
    alive = tokens.living()
    keep_only(alive, tokens.origin())
    return alive, tokens.origin()


def keep_only(alive: Container[tokens.Token], kernel: int) -> None:
    """Free the objects whose factories the kernel no longer has."""
    for token in list(built):
        if token[0] == kernel and token not in alive:
            built.pop(token, None)
