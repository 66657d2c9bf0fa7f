"""Who takes a job's results. This is all that a map, a stream, a loop and a drop-in's call differ in."""

import abc
from typing import Any

from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.run import Kind, Run, RunSpec, Setback


class Consumer(abc.ABC):
    """Gives a job its input and its work, and takes the finished items.

    The job calls `open_input` once. For each run, the first or a resumed one, it calls `prepare`, `rewind` if it is
    resumed, `begin`, `wind_up` and `on_end`, in that order. After a setback, `learn` takes the place of `on_end`.

    Each `job` is the `Job` that holds this consumer. That class depends on this one, so only subclasses name its type.
    """

    kind: Kind
    label: str
    can_resume = True

    @abc.abstractmethod
    def open_input(self) -> Feed: ...

    @abc.abstractmethod
    def prepare(self, spec: RunSpec) -> Run:
        """Make a run, with today's definitions. It leaves the ledger alone, so that a mistake loses nothing."""

    @abc.abstractmethod
    def deliver(self, job: Any) -> Any:
        """Drive the job, and return what the user's call does. A resume does this again."""

    def rewind(self, ledger: Ledger) -> None:
        ledger.rewind()

    def begin(self, run: Run) -> None:  # noqa: B027
        """Items are about to run."""

    def take(self, run: Run, piece: ResultRange) -> None:
        """`Job.complete` brings each piece here."""
        run.consume(piece)

    def wind_up(self, run: Run, error: BaseException | None) -> None:  # noqa: B027
        """No item runs any more, and the workers can still be asked."""

    def learn(self, setback: Setback, ledger: Ledger) -> bool:
        """Choose how to go on, now that the feed gives the owed items again. False if its caller runs those itself."""
        raise NotImplementedError

    def on_end(self, job: Any) -> None:  # noqa: B027
        """The job has stopped or finished."""

    def let_go(self) -> None:  # noqa: B027
        """Free the results that it has taken."""

    def results(self, job: Any) -> dict[int, Any]:
        return {}

    def has_work_left(self, ledger: Ledger) -> bool:
        """Whether a job that has finished is worth resuming."""
        return bool(ledger.failures)

    def applied(self) -> int | None:
        """How far it has taken the items, if that is a large part of their work. Only those then count as done."""
        return None

    def pending(self) -> int | None:
        """How many calls have yet to end, if the job stays open for further ones."""
        return None
