"""Run a notebook's loops in parallel, with the serial answer. Begin with `%load_ext parallel_magics`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from parallel_magics.api.workers import current_worker, per_worker
from parallel_magics.errors import (
    CannotSend,
    Failure,
    ItemTimeout,
    LostChangeWarning,
    ParallelError,
    ParallelWarning,
    SerialLoopWarning,
    UnsafeLoop,
    WorkerDied,
)

if TYPE_CHECKING:
    from parallel_magics.api.dropins.executor import Executor
    from parallel_magics.api.dropins.pool import Pool
    from parallel_magics.dedicated.launching import launch
    from parallel_magics.loaders.diagnosis.study import diagnose
    from parallel_magics.loaders.running.wrap import loader
    from parallel_magics.loops.candidates.decorator import parallel
# Workers seldom need the kernel's half of the package, and start a fifth sooner without it.
if TYPE_CHECKING or "parallel_magics_launcher" not in sys._xoptions:
    from parallel_magics.api.jobs import last_job
    from parallel_magics.api.maps import imap, map, starmap
    from parallel_magics.backends import hooks as _hooks
    from parallel_magics.jobs.reporting.output import shell as _shell
    from parallel_magics.jobs.reporting.publisher import snapshot
    from parallel_magics.transfer.adapters import ipython_ as _ipython

    _hooks.install()
    if _shell():
        _ipython.show_notes(_shell())
    for _magic in ("parallel", "%parallel", "workers", "monitor", "loaders", "memory") if _shell() else ():
        _shell().magics_manager.register_lazy(_magic, __name__)  # using the magic loads the extension

_ON_FIRST_USE = {
    "Executor": "api.dropins.executor",
    "Pool": "api.dropins.pool",
    "diagnose": "loaders.diagnosis.study",
    "last_job": "api.jobs",
    "launch": "dedicated.launching",
    "loader": "loaders.running.wrap",
    "parallel": "loops.candidates.decorator",
    "snapshot": "jobs.reporting.publisher",
    **dict.fromkeys(("imap", "map", "starmap"), "api.maps"),
}

__all__ = [
    "CannotSend",
    "Executor",
    "Failure",
    "ItemTimeout",
    "LostChangeWarning",
    "ParallelError",
    "ParallelWarning",
    "Pool",
    "SerialLoopWarning",
    "UnsafeLoop",
    "WorkerDied",
    "current_worker",
    "diagnose",
    "imap",
    "last_job",
    "launch",
    "loader",
    "map",
    "parallel",
    "per_worker",
    "snapshot",
    "starmap",
]


def __getattr__(name: str) -> Any:
    """Import a public name's module at its first use, so that importing the package stays quick."""
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    from parallel_magics.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from parallel_magics.notebook import extension

    extension.unload()
