"""Times a place's first items in the kernel, and tells whether the rest are worth a job."""

import math

from parallel_magics.transfer.kinds import all_flat, dataframe_types

LEAST_ITEM = 5e-6  # a quicker item takes longer to send than to run
_LEAST_OBJECT = 1e-4  # the same for an item that is no number or string
_LEAST_DATAFRAME = 1e-3  # and for a group, a window or a row
_LEAST_WAIT = 1e-3
_LEAST_WORK = 0.1  # for the first job, which may have to start the workers
_LEAST_AGAIN = 0.004
_LONG_ITEM = 0.25
_LEAST_SAMPLE = 0.001
_MOST_UNTRIED = 100_000  # items; more are unlikely to be slow, and would be slow to keep
_LONGEST_STRETCH = 1 << 20


def _least_for(item: object) -> float:
    if all_flat([item]):
        return LEAST_ITEM
    parts = item if type(item) is tuple else (item,)
    return _LEAST_DATAFRAME if any(isinstance(part, dataframe_types()) for part in parts) else _LEAST_OBJECT


class Costs:
    """What one place has cost in all its entries so far."""

    def __init__(self, waits: bool) -> None:
        self.waits = waits  # the user has said that items wait, by `io` or `rate`
        self.is_to_keep = False  # its next entry needs no trial, whose items a store would not get
        self.spent = 0.0  # on items that could be worth sending
        self.each: float | None = None  # an item's seconds, once a job has shown that it pays
        self.tried = 0.0  # an item's seconds in the last trial: an entry of two items has none to spare for another
        self._least = _LEAST_AGAIN
        self._losses, self._doubted_until = 0, math.inf

    def is_enough(self, work: float) -> bool:
        if self.spent > self._doubted_until:
            self._least, self._doubted_until = _LEAST_AGAIN, math.inf
        return work >= (self._least if self.spent >= _LEAST_WORK else max(self._least, _LEAST_WORK))

    def note_job(self, items: int, each: float, seconds: float) -> None:
        """After three jobs in a row that gained nothing, it takes twice as much work to start another, for a while."""
        self.spent, self.each = self.spent + items * each, each
        self._losses = self._losses + 1 if seconds > items * each else 0
        if self._losses >= 3:
            self._least, self._losses, self.each = 2 * items * each, 0, None
            self._doubted_until = 2 * self.spent + 10 * seconds


class Trial:
    """One entry into a place. Its items run in stretches, between which the place decides."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self.done, self.seconds, self.each = 0, 0.0, costs.each or (costs.tried if costs.spent >= _LEAST_WORK else 0.0)
        self._stretch = 0
        self.is_waiting = False  # for the workers, so it asks again soon

    def note(self, count: int, seconds: float) -> None:
        self.done, self.seconds, self.each, self._stretch = (
            self.done + count,
            self.seconds + seconds,
            seconds / count,
            count,
        )
        self._costs.tried = self.each
        if self.each >= LEAST_ITEM:
            self._costs.spent += seconds

    def next_stretch(self, left: int | None) -> int:
        longest = max(16, left // 4) if left else _LONGEST_STRETCH
        timely = max(0.005, 0 if self.is_waiting else self.seconds / 4) / self.each if self.each else math.inf
        return max(1, int(min(4 * self._stretch, longest, timely)))

    def outlasts(self, wait: float, left: int | None, workers: int) -> bool:
        """Whether its items are so slow that to wait for workers costs less than to run one more in the kernel."""
        return self.each > _LONG_ITEM and self.each * (left or 0) * (1 - 1 / workers) > wait

    @property
    def is_hopeless(self) -> bool:
        return self.done >= 10_000 and self.each < LEAST_ITEM / 5

    def is_worth_a_job(self, left: int | None, item: object) -> bool:
        """Of an input with no length, as much is taken to be left as has gone by."""
        if self._costs.is_to_keep and (left or 0) <= _MOST_UNTRIED:
            return True
        if self._costs.waits:
            return self.each >= _LEAST_WAIT and (left is None or left + self.done > 1)
        if self.each < LEAST_ITEM or self.each < _least_for(item) or (left is not None and left < 2):
            return False
        if not self.done:
            return left is not None and self._costs.is_enough(self.each * left)
        may_be_warming_up = self.done == 1 and (left or 0) > 64 and self._costs.each is None
        if self.seconds < _LEAST_SAMPLE or may_be_warming_up:
            return False
        return self._costs.is_enough(self.seconds if left is None else self.each * left)
