"""The thread pool of one run."""

import contextvars
import threading
from queue import SimpleQueue

from parallel_magics.backends.threads.calls import Attempt, ThreadWork
from parallel_magics.errors import ParallelError

_Task = tuple[Attempt, ThreadWork, contextvars.Context] | None


def _serve(tasks: SimpleQueue[_Task]) -> None:
    """Run queued calls in this thread, until None arrives."""
    while task := tasks.get():
        call, work, context = task
        context.run(call.run, work)
        del task, call, work, context


class Crew:
    """A thread pool that grows so that no call waits for a thread. Its threads are daemons, since a call may hang."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[_Task] = SimpleQueue()
        self._size = 0
        self.busy: set[Attempt] = set()  # the calls that occupy a thread; the run removes those that end

    def start(self, call: Attempt, work: ThreadWork) -> None:
        """Run the call in a free thread, in a copy of the current `contextvars` context.

        That context tells Jupyter which cell is running, and holds the settings of NumPy and decimal.
        """
        if len(self.busy) >= self._size:
            thread = threading.Thread(target=_serve, args=[self._tasks], name="parallel-magics io", daemon=True)
            self._size += 1
            try:
                thread.start()
            except RuntimeError as error:
                words = f"The system allows no more than {self._size - 1:,} threads for this job ({error})."
                raise ParallelError(f"{words} Give `io` a smaller number, or use `await`.") from None
        self.busy.add(call)
        self._tasks.put((call, work, contextvars.copy_context()))

    def dismiss(self) -> None:
        """Tell each thread to exit once it is free, without waiting for it."""
        for _ in range(self._size):
            self._tasks.put(None)
        self._size = 0
