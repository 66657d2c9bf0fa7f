"""The base class of consumers, which are all that differs between a map, a stream, a loop and a call on a pool."""

import abc
from typing import Any

from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.run import Kind, Run, RunSpec, Setback


class Consumer(abc.ABC):
    """Gives a job its input and its work, and takes the finished items.

    The job calls `open_input` once. For each run, the first or a resumed one, it calls `prepare`, `rewind` if it is
    resumed, `begin`, `wind_up` and `on_end`, in that order. After a setback, `learn` takes the place of `on_end`.

    A `job` parameter is the `Job` that holds this consumer. It is typed `Any` here because `Job` imports this class.
    """

    kind: Kind
    label: str
    can_resume = True

    @abc.abstractmethod
    def open_input(self) -> Feed:
        """Return the feed of the job's items. The job calls this once, and keeps the feed for any resume."""

    @abc.abstractmethod
    def prepare(self, spec: RunSpec) -> Run:
        """Create a run that uses the current definitions. Leave the ledger alone, so that an error loses nothing."""

    @abc.abstractmethod
    def deliver(self, job: Any) -> Any:
        """Drive the job, and return the result of the user's call. A resume calls this again."""

    def rewind(self, ledger: Ledger) -> None:
        """Rewind the ledger to the items that a resume must run."""
        ledger.rewind()

    def begin(self, run: Run) -> None:  # noqa: B027
        """React to the start of a run, just before its items begin."""

    def take(self, run: Run, result_range: ResultRange) -> None:
        """Accept a range of finished results. `Job.complete` calls this for each one."""
        run.consume(result_range)

    def wind_up(self, run: Run, error: BaseException | None) -> None:  # noqa: B027
        """Finish with a run, once its items have stopped and while its workers can still answer requests."""

    def learn(self, setback: Setback, ledger: Ledger) -> bool:
        """Choose how to continue after a setback. The feed has already been rewound to the remaining items.

        Return False if the code that started the job will run those items itself.
        """
        raise NotImplementedError

    def on_end(self, job: Any) -> None:  # noqa: B027
        """Clean up after the job has stopped or finished."""

    def let_go(self) -> None:  # noqa: B027
        """Free the results collected so far, because the kernel has run out of memory."""

    def results(self, job: Any) -> dict[int, Any]:
        """Return the value of `Job.results`: the finished items' results, by index."""
        return {}

    def has_work_left(self, ledger: Ledger) -> bool:
        """Return whether a finished job is worth resuming, which by default means that some items failed."""
        return bool(ledger.failures)

    def applied(self) -> int | None:
        """Return how many items the consumer has applied, if that is a large part of their work, or else None.

        With a number, only the applied items count as done.
        """
        return None

    def pending(self) -> int | None:
        """Return how many calls have yet to end, or None unless the job stays open for further calls."""
        return None
