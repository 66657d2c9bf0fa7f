"""The threads of one run."""

import contextvars
import threading
from queue import SimpleQueue

from parallel_magics.backends.threads.calls import Attempt, ThreadWork
from parallel_magics.errors import ParallelError

_Errand = tuple[Attempt, ThreadWork, contextvars.Context] | None


def _serve(errands: SimpleQueue[_Errand]) -> None:
    while errand := errands.get():
        call, work, context = errand
        context.run(call.run, work)
        del errand, call, work, context


class Crew:
    """It grows so that no call waits for a thread. They are daemons, since a call may never return."""

    def __init__(self) -> None:
        self._errands: SimpleQueue[_Errand] = SimpleQueue()
        self._size = 0
        self.busy: set[Attempt] = set()  # the run takes a call out when it has ended

    def start(self, call: Attempt, work: ThreadWork) -> None:
        """It runs in a copy of the context, by which Jupyter knows its cell, and NumPy and decimal their settings."""
        if len(self.busy) >= self._size:
            thread = threading.Thread(target=_serve, args=[self._errands], name="parallel-magics io", daemon=True)
            self._size += 1
            try:
                thread.start()
            except RuntimeError as error:
                words = f"The system allows no more than {self._size - 1:,} threads for this job ({error})."
                raise ParallelError(f"{words} Give `io` a smaller number, or use `await`.") from None
        self.busy.add(call)
        self._errands.put((call, work, contextvars.copy_context()))

    def dismiss(self) -> None:
        for _ in range(self._size):
            self._errands.put(None)
        self._size = 0
