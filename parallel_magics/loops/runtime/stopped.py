"""Remembers stopped loops for `--resume`, and describes one so that another process can go on with it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.job import Job
from parallel_magics.loops.planning import mending
from parallel_magics.loops.planning.sites import Site
from parallel_magics.loops.runtime.consumer import LoopConsumer

_MOST_STOPPED = 5  # few are remembered, since each stopped loop keeps its input alive


def consumer_of(job: Job) -> LoopConsumer:
    """Return the consumer of a loop's job, through which a resume reaches the loop's code and its results so far."""
    assert isinstance(job.consumer, LoopConsumer)
    return job.consumer


class StoppedLoops:
    """Finds the loop that `--resume` goes on with, whatever loops and maps have run since."""

    def __init__(self) -> None:
        self.latest: Callable[[], Job | None] = lambda: None  # returns the latest job; weak once that has finished
        self._earlier: list[Job] = []  # the jobs that stopped before that, the latest first

    def _candidates(self) -> list[Job]:
        """Return the remembered jobs, the latest first."""
        return list(dict.fromkeys(filter(None, [self.latest(), *self._earlier])))

    def begin_cell(self, sites: list[Site], assigned: set[str]) -> None:
        """Forget the loops that this cell starts anew, or whose results it replaces."""
        stopped = [(job, consumer_of(job).loop.site) for job in self._candidates() if not job.is_spent]
        kept = (job for job, site in stopped if not (assigned & mending.outputs(site) or mending.has_same(site, sites)))
        self._earlier = list(kept)[:_MOST_STOPPED]
        self.note(None)

    def note(self, job: Job | None) -> None:
        """Make `job` the latest loop. If it replaces another job that can still be resumed, remember that one too."""
        if (before := self.latest()) and not before.is_spent and job not in (None, before):
            self._earlier = list(dict.fromkeys([before, *self._earlier]))[:_MOST_STOPPED]
        self.latest = weakref.ref(job) if job and job.is_spent else lambda: job

    def for_resume(self, sites: list[Site]) -> Job:
        """Return the job of the latest loop that matches one of `sites`.

        If none matches, return the latest of all, so that the error message can name it.
        """
        jobs = [job for job in self._candidates() if job is self.latest() or not job.is_spent]
        for matches in mending.has_same, mending.has_like:
            if job := next((job for job in jobs if matches(consumer_of(job).loop.site, sites)), None):
                return job
        if job := self.latest():
            return job
        raise ParallelError("--resume has no stopped loop to go on with. Leave it out to run the cell from its top.")


stopped_loops = StoppedLoops()


class Handover(NamedTuple):
    """What another process needs, besides the variables, to go on with a loop of a cell."""

    number: int  # which of the cell's loops this is
    position: int  # how many iterations have been applied
    rest: Sequence[Any]  # the remaining items
    values: Any  # a comprehension's result so far


def handover_of(job: Job, number: int) -> Handover | None:
    """Describe a loop that is between two iterations, for another process to resume.

    Return None if it cannot be resumed there, as when its input can be read only once or it has read ahead.
    """
    consumer, ledger = consumer_of(job), job.ledger
    if job.refusal or consumer.loop.replay_buffer.owed or consumer.loop.feed.has_gaps:
        return None
    if (rest := consumer.loop.feed.items_from(ledger.position)) is None:
        return None
    return Handover(number=number, position=ledger.position, rest=rest, values=consumer.container)
