"""Run a notebook's loops in parallel, with the serial answer. Begin with `%load_ext parallel_magics`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from parallel_magics.errors import (
    CannotSend,
    LostChangeWarning,
    ParallelError,
    ParallelWarning,
    SerialLoopWarning,
    UnsafeLoop,
    WorkerDied,
)
from parallel_magics.worker.resident import per_worker

if TYPE_CHECKING or "parallel_magics_launcher" not in sys._xoptions:
    from parallel_magics.pool.maps import imap, map, starmap
else:  # workers seldom need the kernel's half of the package, and start a fifth sooner without it

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("parallel_magics.pool.maps"), name)


__all__ = [
    "CannotSend",
    "LostChangeWarning",
    "ParallelError",
    "ParallelWarning",
    "SerialLoopWarning",
    "UnsafeLoop",
    "WorkerDied",
    "imap",
    "map",
    "per_worker",
    "starmap",
]


def load_ipython_extension(shell: Any) -> None:
    from parallel_magics.notebook.magics import ParallelMagics

    shell.register_magics(ParallelMagics)
