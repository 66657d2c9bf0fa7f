"""The calls that a stopped run has left. They may have cost money, so a resume does not make them again."""

import pickle
from contextlib import suppress
from typing import Any

from parallel_magics.backends.threads.calls import Attempt, AttemptState, ThreadWork
from parallel_magics.jobs.ledger import Ledger


def _are_equal(first: Any, second: Any) -> bool:
    """Return whether two calls have the same argument, so that the earlier call can stand for the later one."""
    with suppress(Exception):
        return bool(first == second)
    with suppress(Exception):  # comparing arrays gives no single truth value
        return pickle.dumps(first) == pickle.dumps(second)
    return False


class UnfinishedCalls:
    """The calls that were still running when a run stopped, plus finished ones whose results a resume would drop."""

    def __init__(self, work: ThreadWork, calls: dict[int, Attempt]) -> None:
        self.identity, self._records, self._varies, self.calls = work.identity, work.records, work.varies, calls

    def enter(self, ledger: Ledger) -> None:
        """Add to the ledger the results of calls that have returned since the stop, unless the arguments may vary."""
        for index, call in [] if self._varies else list(self.calls.items()):
            if call.outcome is AttemptState.RETURNED and call.packet in ledger.packets:
                del self.calls[index]
                ledger.add_values(call.packet, index, call.values if self._records else [call.result], count=1)
                for event in call.take_events():
                    ledger.output[index].append(event)

    def take(self, new: Attempt, work: ThreadWork) -> Attempt | None:
        """Remove and return the earlier call that can be used in place of `new`, if there is one."""
        call = self.calls.pop(new.index, None)
        if call is None or call.outcome is AttemptState.RAISED or work.identity != self.identity:
            return None
        return None if work.varies and not _are_equal(call.argument, new.argument) else call
