"""The state of the kernel's process that workers take on, as it is now for the calling thread."""

from parallel_magics.pool.modules import own_modules
from parallel_magics.worker.environment.context import ContextRecorder

recorder = ContextRecorder()


def current_context() -> bytes:
    with own_modules.lock:  # which also keeps out the filter that it sets while it compiles a module
        return recorder.record(own_modules.versions())
