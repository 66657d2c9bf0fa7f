"""Chooses the seeds of a job's items. No two jobs draw the same random numbers, unless they have the same `seed`."""

import itertools
import sys
import threading
from collections.abc import Iterable
from typing import Any

from parallel_magics import system
from parallel_magics.transfer import references
from parallel_magics.transfer.generators import is_seeded
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.environment import rng
from parallel_magics.worker.messages import Entropy

_lock = threading.RLock()  # the garbage collector may end a stream while a job starts
_claims: list["Claim"] = []
_serials = itertools.count(1)


def _after_fork() -> None:
    """Start afresh in a forked child, which has none of the parent's jobs and may have inherited a held lock."""
    global _lock
    _lock = threading.RLock()
    _claims.clear()


system.processes.on_fork(_after_fork)


def of_seed(seed: int) -> Entropy:
    """Return the entropy for a job with an explicit `seed`."""
    return Entropy(modules=rng.kernel_entropy(seed), seed=seed)


def unique() -> Entropy:
    """Return fresh entropy for a job that never advances the kernel's generators, such as a call on a `Pool`."""
    salt = -next(_serials)
    return Entropy(modules={name: rng.mix(each, salt) for name, each in rng.kernel_entropy(None).items()}, salt=salt)


class Claim:
    """Reserves for one job the random numbers that follow from the current state of the kernel's generators.

    The generators advance only when the job ends, since only then is it known whether its items drew from them. Until
    then, another job that starts from the same state is given other numbers.
    """

    entropy: Entropy

    def __init__(self, shared: SharedData) -> None:
        self._shared = shared
        with _lock:
            modules, salt = rng.kernel_entropy(None), 0
            if _claims:
                for name in modules:
                    while any(other.entropy.modules[name] == modules[name] for other in _claims):
                        modules[name] = rng.mix(modules[name], 1)
                named = self._named()
                taken = {other.entropy.salt for other in list(_claims) if not named.isdisjoint(other._named())}
                salt = next(each for each in itertools.count() if each not in taken)
            self.entropy = Entropy(modules=modules, salt=salt)
            _claims.append(self)

    def _named(self) -> set[int]:
        """Return the ids of the generator objects in the job's shared data.

        Two jobs that share one of these get different salts, so that they draw different numbers from it.
        """
        return {id(obj) for obj in list(self._shared.objects) if rng.adapt(obj)}

    def has_seeded(self, drawn: Iterable[str | int]) -> bool:
        """Return whether the user has seeded one of these generators, and so may expect the serial numbers.

        If so, the run warns that its items have drawn other numbers.
        """
        return any(is_seeded(generator.source) for generator in map(self._find, drawn) if generator)

    def release(self, drawn: Iterable[str | int]) -> None:
        """Advance the generators that the items drew from, so that the next job draws other numbers."""
        with _lock:
            for key in drawn:
                if generator := self._find(key):
                    generator.draw()
            if self in _claims:
                _claims.remove(self)

    def _find(self, key: str | int) -> Any:
        """Return the generator for a key: a module's name, or the number of an object in the shared data."""
        if isinstance(key, int):
            return rng.adapt(references.resolver(self._shared.objects)(key))
        return rng.global_generator(key) if key in sys.modules else None
