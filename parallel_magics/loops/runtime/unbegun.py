"""Makes a job for a cell that was interrupted before any loop, so that `last_job()` does not return an older one."""

from collections.abc import Callable
from typing import Any, NoReturn

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.consumer import Consumer
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.run import Kind
from parallel_magics.options import Options

_RUN_AGAIN = "The cell was interrupted outside its loops, so there is no loop to go on with. Run the cell again."


class _Unbegun(Consumer):
    """The consumer for a cell that reached no loop. Resuming runs the cell, if none of its statements had run."""

    kind = Kind.LOOP

    def __init__(self, label: str, again: Callable[[], Any] | None) -> None:
        self.label, self._again = label, again

    def open_input(self) -> NoReturn:
        raise ParallelError(_RUN_AGAIN)

    def prepare(self, spec: object) -> NoReturn:
        raise ParallelError(_RUN_AGAIN)

    def deliver(self, job: Job) -> Any:
        """Resume by running the cell, once. Raise `ParallelError` if that is unsafe, or if options were given."""
        if self._again is None or job.options != Options():
            raise ParallelError(_RUN_AGAIN)
        again, self._again = self._again, None
        return again()


def note_unbegun(cell: str | None, interrupt: KeyboardInterrupt, again: Callable[[], Any] | None) -> None:
    """Record a stopped job for a cell that was interrupted before any loop. `again` runs the cell, if that is safe."""
    Job(_Unbegun(f"Loop in {cell}" if cell else "Loop", again), Options()).give_up(interrupt)
