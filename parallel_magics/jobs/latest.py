"""Remembers the latest job, of each thread and of the whole process, for `pm.last_job`."""

import threading
from typing import Protocol


class ResumableJob(Protocol):
    """What this module needs to know of a job."""

    @property
    def is_spent(self) -> bool:
        """Whether a resume would have nothing to do, so that `last_job` may pass over this job."""


_latest: ResumableJob | None = None  # of any thread
_own = threading.local()


def note(job: ResumableJob) -> None:
    """Record `job` as the latest, both of this thread and of the process."""
    global _latest
    _latest = _own.job = job


def last_job() -> ResumableJob | None:
    """Return this thread's latest job, or that of any thread if it has none.

    The main thread gets that of any thread, unless its own has work left.
    """
    own: ResumableJob | None = getattr(_own, "job", None)
    if own is None or (threading.current_thread() is threading.main_thread() and own.is_spent):
        return _latest
    return own
