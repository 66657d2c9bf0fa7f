"""The calls that a stopped run has left. They may have been paid for, so a resume does not make them again."""

import pickle
from contextlib import suppress
from typing import Any

from parallel_magics.backends.threads.calls import Attempt, AttemptState, ThreadWork
from parallel_magics.jobs.ledger import Ledger


def _are_equal(first: Any, second: Any) -> bool:
    with suppress(Exception):
        return bool(first == second)
    with suppress(Exception):  # an array's comparison has no truth
        return pickle.dumps(first) == pickle.dumps(second)
    return False


class UnfinishedCalls:
    """Those that still ran and, where a resume drops results, those that had finished."""

    def __init__(self, work: ThreadWork, calls: dict[int, Attempt]) -> None:
        self.identity, self._records, self._varies, self.calls = work.identity, work.records, work.varies, calls

    def enter(self, ledger: Ledger) -> None:
        for index, call in [] if self._varies else list(self.calls.items()):
            if call.outcome is AttemptState.RETURNED and call.packet in ledger.packets:
                del self.calls[index]
                ledger.add_values(call.packet, index, call.values if self._records else [call.result], count=1)
                for event in call.take_events():
                    ledger.output[index].append(event)

    def take(self, new: Attempt, work: ThreadWork) -> Attempt | None:
        """The one that can stand for the new call, if any."""
        call = self.calls.pop(new.index, None)
        if call is None or call.outcome is AttemptState.RAISED or work.identity != self.identity:
            return None
        return None if work.varies and not _are_equal(call.argument, new.argument) else call
