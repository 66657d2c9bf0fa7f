"""`last_job`."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parallel_magics.jobs.job import Job

_latest: "Job | None" = None  # of any thread
_own = threading.local()


def note(job: "Job") -> None:
    global _latest
    _latest = _own.job = job


def last_job() -> "Job | None":
    """The latest map or loop, with its `results` and `failures`, and `resume()` to run the rest.

    The next job takes its place, so keep it in a variable if you want to try something first. A thread that has
    run a job gets its own. The main thread sees other threads' jobs too, unless its own has work left.
    """
    own: Job | None = getattr(_own, "job", None)
    if own is None or (threading.current_thread() is threading.main_thread() and own.is_spent):
        return _latest
    return own
