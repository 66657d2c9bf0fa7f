"""Puts what calls do to shared data and files into the order of the items.

A call's turn comes when all earlier calls have been applied. An addition, such as an `append` to a shared list, is
deferred: it becomes an event of its call, and is made when that call's output is shown. Before any other use of shared
data, a call waits for its turn.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from parallel_magics.backends.threads.calls import Attempt, AttemptState
from parallel_magics.callbacks import do_nothing
from parallel_magics.worker.messages import LATER, OutputEvent

# Stop waiting after this many seconds without progress: the earliest call may need a lock that a waiting one holds.
_PATIENCE = 120.0


class _Once:
    """An action that runs only once, whether the call itself or the job's thread reaches it first."""

    def __init__(self, action: Callable[[], object], lock: threading.Condition) -> None:
        self._action: Callable[[], object] = action
        self._lock = lock

    def __call__(self) -> None:
        with self._lock:
            action, self._action = self._action, do_nothing
            action()


class Turns:
    """Lets the calls of one run wait for their turn, or defer actions until then."""

    def __init__(self, position: int, may_wait: bool) -> None:
        """Start at item `position`. `may_wait` must be False for tasks, and for threads that may hold a user's lock."""
        self.position, self.may_wait, self.changed = position, may_wait, threading.Condition()
        self.running: dict[int, Attempt] = {}  # the run's own dict of running calls
        self.late_events: deque[OutputEvent] = deque()  # from `put_off_for`, for the run to add to the output
        self.grown_out_of_turn: tuple[int, int] | None = None  # two items that added rows to a dataframe too early
        self.has_additions = False  # a call has added to shared data, although that may still be deferred
        self._is_over = False

    def advance(self, position: int) -> None:
        """Record that the items before `position` are applied, and wake the waiting calls."""
        with self.changed:
            self.position = position
            self.changed.notify_all()

    def close(self) -> None:
        """Release the waiting calls, and let none wait or defer an action from now on, since the run is over."""
        with self.changed:
            self._is_over = True
            self.changed.notify_all()

    def put_off(self, call: Attempt, action: Callable[[], object]) -> None:
        """Defer the action until the call's turn, or run it now if that has come or the call or run is over."""
        if call.has_turn or self._is_over or call.outcome is not AttemptState.PENDING:
            action()
        else:
            call.owed.append(once := _Once(action, self.changed))
            call.emit(LATER, once)

    def put_off_for(self, call: Attempt, action: Callable[[], object]) -> None:
        """Defer an action for another call, which may have ended, and whose events the job may have taken already.

        When an earlier item overwrites a file that a later one has written, this puts the later content back in its
        turn.
        """
        call.owed.append(once := _Once(action, self.changed))
        self.late_events.append(OutputEvent(call.index, 0, LATER, once))

    def can_wait(self, call: Attempt) -> bool:
        """Return whether the call may block. A task may not, even if it began in a thread."""
        return self.may_wait and type(call.runner) is int

    def wait(self, call: Attempt, condition: Callable[[], bool]) -> None:
        """Wait until the condition holds, or the call's turn has come.

        Return sooner if the call may not wait, the run is over, or no item is applied for `_PATIENCE` seconds.
        """
        with self.changed:
            call.is_waiting, since, position = True, time.perf_counter(), self.position
            self.changed.notify_all()
            while self.can_wait(call) and not (self._is_over or self.position >= call.index):
                since, position = (since if position == self.position else time.perf_counter()), self.position
                if condition() or time.perf_counter() > since + _PATIENCE:
                    break
                self.changed.wait(0.1)
            call.is_waiting = False

    def take(self, call: Attempt) -> None:
        """Wait for the call's turn, and run the actions that it has deferred."""
        if not call.has_turn:
            self.wait(call, lambda: False)
            call.has_turn = True
            for action in call.owed:
                action()
