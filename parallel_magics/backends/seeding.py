"""Gives items that run in the kernel the random numbers that their `seed` would give them in workers."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs import randomness
from parallel_magics.transfer.adapters import cuda_
from parallel_magics.transfer.generators import GLOBAL_SOURCES
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.environment import rng
from parallel_magics.worker.environment.imports import importer

_GPUS = "cuda"  # the key under which the GPU generators' states are saved


def _variables(roots: Mapping[str, object], namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the variables that workers would be sent for `roots`, so that the generators among them can be seeded.

    If they could not be sent, return only the globals that the functions themselves read.
    """
    with suppress(ParallelError):
        return SharedData(namespace).needed_by(roots)
    names = (name for each in roots.values() if isinstance(each, FunctionType) for name in names_in(each.__code__).read)
    return {name: namespace[name] for name in names if name in namespace}


class BorrowedGenerators(rng.ItemGenerators):
    """Seeds the kernel's own random generators while items run, and restores the user's states in between."""

    def __init__(self, seed: int, roots: Mapping[str, object], namespace: dict[str, Any]) -> None:
        super().__init__(randomness.of_seed(seed))
        self._saved_states: dict[str | int, object] | None = None  # the user's generator states, saved while items run
        self._items: dict[str | int, object] = {}  # the items' states, to continue a block from
        for number, generator in enumerate(rng.generators_of(_variables(roots, namespace), roots.values())):
            self.add_named(number, generator)
        self._hooks = {module: functools.partial(self.add_global, module) for module in GLOBAL_SOURCES}
        importer.install()
        for module, hook in self._hooks.items():
            importer.when_imported(module, hook)

    def _add(self, key: str | int, generator: rng.Generator, base: int) -> None:
        """Register a generator. If the generators are borrowed now, first save the user's state of this one."""
        if self._saved_states is not None:  # the running item has imported the library
            self._saved_states[key] = generator.save()
            if key == "torch" and rng.may_use_cuda():
                self._saved_states[_GPUS] = cuda_.save_generators()
        super()._add(key, generator, base)

    def around(self, work: Callable[[Any], Any], block: int | None, attempt: int) -> Callable[[Any], Any]:
        """Wrap `work` so that it runs with the generators seeded for the block that starts at index `block`.

        With None, the previous block continues. The user's states stay in place until the first item has been read
        from the input, and `give_back` restores them.
        """

        def seeded(item: Any) -> Any:
            self._borrow(block, attempt)
            return work(item)

        return seeded

    def _borrow(self, block: int | None, attempt: int) -> None:
        """Save the user's states, unless that is done, and seed for `block` or continue the previous block."""
        if self._saved_states is None:
            self._saved_states = self._save()
            if block is None:
                self._restore(self._items)
            else:
                self.begin(block, attempt)

    def give_back(self) -> None:
        """Save the states that the items have reached, and restore the user's."""
        if self._saved_states is not None:
            self._items, users, self._saved_states, self._index = self._save(), self._saved_states, None, None
            self._restore(users)

    def _save(self) -> dict[str | int, object]:
        on_gpus: dict[str | int, object] = {_GPUS: cuda_.save_generators()} if self._has_gpus else {}
        return on_gpus | {key: generator.save() for key, (generator, _) in self._generators.items()}

    @property
    def _has_gpus(self) -> bool:
        """Whether torch's GPU generators may be in use, so that their states must be saved too."""
        return "torch" in self._generators and rng.may_use_cuda()

    def _restore(self, states: dict[str | int, object]) -> None:
        for key, state in states.items():
            cuda_.restore_generators(state) if key == _GPUS else self._generators[key][0].restore(state)

    def close(self) -> None:
        """Remove the import hooks that still wait for their library."""
        for module, hook in self._hooks.items():
            if module not in sys.modules:
                importer.forget_hook(module, hook)
