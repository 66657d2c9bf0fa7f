"""Libraries that are imported before any job asks for them, and are hidden until one does.

A job pays for each library that its worker has, whose settings must be followed and whose generator seeded.
"""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from parallel_magics.transfer.origin import module_dict

_NEVER_HIDDEN = {*sys.stdlib_module_names, "parallel_magics"}

_batches: list[dict[str, ModuleType]] = []  # what each import has loaded. A batch may use those before it.


def load(name: str) -> None:
    """A failure is left for the job to meet, and to report."""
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
                del attributes[child]  # or `from parent import child` would not wake it


def _wake(count: int) -> list[str]:
    woken, _batches[:] = _batches[:count], _batches[count:]
    for batch in woken:
        sys.modules.update(batch)
        for key, module in batch.items():
            parent, _, child = key.rpartition(".")
            if parent not in batch:
                module_dict(sys.modules.get(parent)).setdefault(child, module)
    return [key for batch in woken for key in batch]


def position_of(name: str) -> int | None:
    return next((position for position, batch in enumerate(_batches) if name in batch), None)


class Waker:
    """Loads a dormant module, by showing it with all that it may use."""

    def __init__(self, on_woken: Callable[[list[str]], object]) -> None:
        self._on_woken = on_woken

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, stand_in: ModuleType) -> None:
        """The import system returns whatever has taken the stand-in's place in `sys.modules`."""
        position = position_of(stand_in.__name__)
        assert position is not None
        self._on_woken(_wake(position + 1))
