"""Run a notebook's loops in parallel, with the serial answer. Begin with `%load_ext parallel_magics`."""

from typing import Any

from parallel_magics.errors import (
    CannotSend,
    LostChangeWarning,
    ParallelError,
    ParallelWarning,
    SerialLoopWarning,
    UnsafeLoop,
    WorkerDied,
)
from parallel_magics.pool.maps import imap, map, starmap
from parallel_magics.worker.resident import per_worker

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
