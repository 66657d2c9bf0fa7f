"""`last_job`, and what all that it returns have in common."""

import abc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from parallel_magics.errors import Failure, ParallelError, hide_our_frames
from parallel_magics.jobs.reporting.timeline import Timeline

_latest: "Job | None" = None
_own = threading.local()


class Job(abc.ABC):
    """A map, a stream or a loop that has been started."""

    def __init__(self, label: str, timeline: Timeline) -> None:
        self._label = label
        self._state = "new"
        self._failures: dict[int, Failure] = {}
        self._timeline = timeline

    @property
    @abc.abstractmethod
    def results(self) -> dict[int, Any]:
        """The values of the items that have finished, by index."""

    @property
    def failures(self) -> list[Failure]:
        """The items that have failed, in input order."""
        return [failure for _, failure in sorted(self._failures.items())]

    def resume(self) -> Any:
        """Run what has not finished, with today's definitions, and return what the call would have."""
        if self._state == "running":
            raise ParallelError("This job is still running.")
        if self._is_spent():
            print(f"Nothing is left to run: {self._label} had finished.", file=sys.stderr)
        try:
            return self._resume()
        except BaseException as error:
            hide_our_frames(error)
            raise

    def plot(self) -> Any:
        """A plotly figure of which worker ran what, and when."""
        return self._timeline.figure(self._label)

    @abc.abstractmethod
    def _resume(self) -> Any: ...

    def _is_spent(self) -> bool:
        return self._state == "finished" and not self._failures

    def _make_latest(self) -> None:
        global _latest
        _latest = self
        if threading.current_thread() is not threading.main_thread():
            _own.job = self

    @contextmanager
    def _running(self) -> Iterator[None]:
        """It is the last job when it ends too, whatever jobs its input or its kernel's side has run meanwhile."""
        self._make_latest()
        self._state = "running"
        try:
            yield
            self._state = "finished"
        finally:
            self._state = "stopped" if self._state == "running" else self._state
            self._make_latest()

    def __repr__(self) -> str:
        return f"<Job {self._label}: {self._state}, {len(self.results):,} results, {len(self._failures):,} failures>"


def last_job() -> Job | None:
    """The latest map or loop, with its `results` and `failures`, and `resume()` to run the rest.

    The next job takes its place, so keep it in a variable if you want to try something first.
    A thread that has run a job gets its own.
    """
    return getattr(_own, "job", _latest)
