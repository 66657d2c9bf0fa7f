"""Captures the state of the kernel's process that workers copy, as the calling thread sees it now."""

from parallel_magics.pool.modules import own_modules
from parallel_magics.worker.environment.context import ContextRecorder

recorder = ContextRecorder()


def current_context() -> bytes:
    """Return the kernel's current `Context`, pickled."""
    with own_modules.lock:  # so that the temporary warning filter of `OwnModules.edited` is not recorded
        return recorder.record(own_modules.versions())
