"""Imports libraries ahead of time, and hides them from `sys.modules` until a job imports them.

Every visible library slows each job down, because its settings must be copied and its random generator seeded.
"""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from parallel_magics.transfer.origin import module_dict

_NEVER_HIDDEN = {*sys.stdlib_module_names, "parallel_magics"}

_batches: list[dict[str, ModuleType]] = []  # the modules of each import; a batch may depend on earlier ones


def load(name: str) -> None:
    """Import a module, and hide the third-party modules that this loaded. A job will hit and report any failure."""
    if name in sys.modules or any(name in batch for batch in _batches):
        return
    hidden = _batches[:]
    _wake(len(hidden))
    before = set(sys.modules)
    with suppress(Exception):
        importlib.import_module(name)
    new = {key: module for key, module in list(sys.modules.items()) if key not in before}
    _batches[:] = *hidden, {key: module for key, module in new.items() if key.partition(".")[0] not in _NEVER_HIDDEN}
    for batch in reversed(_batches):
        for key, module in batch.items():
            sys.modules.pop(key, None)
            parent, _, child = key.rpartition(".")
            if parent not in batch and (attributes := module_dict(sys.modules.get(parent))).get(child) is module:
                del attributes[child]  # otherwise `from parent import child` would bypass the import system


def _wake(count: int) -> list[str]:
    """Put the first `count` batches back in `sys.modules`, and return the names of their modules."""
    woken, _batches[:] = _batches[:count], _batches[count:]
    for batch in woken:
        sys.modules.update(batch)
        for key, module in batch.items():
            parent, _, child = key.rpartition(".")
            if parent not in batch:
                module_dict(sys.modules.get(parent)).setdefault(child, module)
    return [key for batch in woken for key in batch]


def position_of(name: str) -> int | None:
    """Return the index of the batch that hides this module, or None if it is not hidden.

    The import hook asks this to decide whether a `Waker` should load the module.
    """
    return next((position for position, batch in enumerate(_batches) if name in batch), None)


class Waker:
    """An import loader that reveals a hidden module, together with every module that it may depend on."""

    def __init__(self, on_woken: Callable[[list[str]], object]) -> None:
        self._on_woken = on_woken

    def create_module(self, spec: ModuleSpec) -> None:
        pass  # Python then makes an empty placeholder, which `exec_module` replaces

    def exec_module(self, stand_in: ModuleType) -> None:
        """Replace the placeholder in `sys.modules` with the real module, which the import system then returns."""
        position = position_of(stand_in.__name__)
        assert position is not None
        self._on_woken(_wake(position + 1))
