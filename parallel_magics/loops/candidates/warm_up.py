"""Times a candidate loop's first items in the kernel, and decides whether the rest are worth a job."""

import ast
import functools
import math
import pickle
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from parallel_magics.loops.analysis.usage import walk
from parallel_magics.transfer.kinds import all_flat, dataframe_types, loaded
from parallel_magics.transfer.tracking import trees
from parallel_magics.worker.environment.rng import Generator, GeneratorStates

LEAST_ITEM = 1.5e-6  # seconds; a quicker item takes longer to send than to run
_TINY_ITEM = 1e-6  # seconds; quicker items are timed in fewer and longer batches
_UNTIMED_ITEM = 2.5e-7  # seconds; even long batches would slow a loop of quicker items noticeably
# Items that are quicker than this gain little each, so it takes this many seconds of work to repay a job.
_FINE_ITEM, _LEAST_FINE_WORK = 5e-6, 0.7
_LEAST_OBJECT = 1e-4  # the same for an item that is no number or string
_BYTE_SECONDS = 1e-9  # what each byte of an array adds to that
_LEAST_CONTAINER = 3.5e-6  # the same for an item of builtin containers, which go in bulk
# The most objects in such an item that is still cheap to send, and the seconds that each adds.
_FEW_OBJECTS, _OBJECT_SECONDS = 32, 3e-7
_LEAST_DATAFRAME = 1e-3  # like `LEAST_ITEM`, for a pandas group, window or row
LEAST_WITH_PROLOGUE = 3.5e-5  # like `LEAST_ITEM`, if the kernel runs a part of each item first and sends its values
_LEAST_READING = 2e-5  # seconds; an iterable that gives an item sooner cannot be timed by one call
_LEAST_SHARE = 0.25  # a body that takes less than this share of its iterable's time is not worth sending
_LEAST_WAIT = 1e-3  # seconds that an item must take to be worth a job under `io` or `rate`
_LEAST_WORK = 0.1  # seconds of work for the first job, which may have to start the workers
_LEAST_AGAIN = 0.004  # seconds of work for a job, once the loop has taken `_LEAST_WORK` in all
# Planning takes longer for a larger loop, and is wasted if the loop proves serial. So each syntax node past those of
# a few lines calls for this many more seconds of work, which keeps that waste under a tenth.
_FEW_NODES, _WORK_PER_NODE = 70, 0.006
LONG_ITEM = 0.25  # seconds from which an item is so slow that the kernel should not run another just to time it
_LEAST_SAMPLE = 0.001  # seconds; a shorter timing is not trusted
# The longest expected pause, such as a garbage collection. A shorter batch counts as slow only if the previous one was
# slow too.
_LONGEST_PAUSE = 0.1
_VALUE_SECONDS = 5e-7  # the time to bring even the simplest value from a worker into a result
# The same for a set's member and a dict's entry, which the kernel must still hash and insert itself.
_MEMBER_SECONDS, _ENTRY_SECONDS = 1e-6, 2e-6
_TIMES_PICKLING = 4  # a value is tracked, pickled, sent and opened
_MOST_UNTRIED = 100_000  # the most items that skip the warm-up for `keep`; more are likely quick, and slow to save
_LONGEST_STRETCH = 1 << 20  # the most items in one batch


def _least_for(item: object, is_stored: bool) -> float:
    """Return the least time in seconds that an item like this must take to be worth sending.

    Containers go in bulk only if they are stored, since a generator may change one before it gives the next.
    """
    if all_flat([item]):
        return min(_FINE_ITEM, LEAST_ITEM + _OBJECT_SECONDS * len(item)) if type(item) is tuple else LEAST_ITEM
    if is_stored and (found := trees.survey([item])) and found.is_builtin and len(found.objects) <= _FEW_OBJECTS:
        members = sum(map(len, found.objects))
        return _LEAST_CONTAINER + _OBJECT_SECONDS * (len(found.objects) + max(0, members - _FEW_OBJECTS))
    parts = item if type(item) is tuple else (item,)
    if any(isinstance(part, dataframe_types()) for part in parts):
        return _LEAST_DATAFRAME
    arrays = loaded("numpy", "ndarray")
    return _LEAST_OBJECT + _BYTE_SECONDS * sum(part.nbytes for part in parts if type(part) in arrays)


def seconds_to_return(count: int, result: Collection[object] = ()) -> float:
    """Estimate how long workers would take to send back `count` values, such as the last ones in `result`."""
    values = result.values() if isinstance(result, dict) else result if isinstance(result, list) else ()
    sample = list(islice(reversed(values), min(32, -(-count // 8))))
    least = _ENTRY_SECONDS if isinstance(result, dict) else _MEMBER_SECONDS if type(result) is set else _VALUE_SECONDS
    if all_flat(sample):
        return count * least
    started = time.perf_counter()
    with suppress(Exception):  # the job finds out what is wrong with them
        pickle.dumps(sample, 5, buffer_callback=lambda _: False)
    return count * (least + _TIMES_PICKLING * (time.perf_counter() - started) / len(sample))


class Costs:
    """The timings of one candidate loop, over all its executions so far."""

    def __init__(self, syntax: ast.AST, waits: bool) -> None:
        self._syntax = syntax
        self.waits = waits  # the user has said that items wait, by `io` or `rate`
        self.is_to_keep = False  # skip the next warm-up, since the store would not get its items
        self.spent = 0.0  # seconds spent on items that could be worth sending
        self.each: float | None = None  # an item's seconds, once a job has shown that it pays
        # An item's seconds in the last warm-up. It is reused, since a loop of two items has none to spare for timing.
        self.tried = 0.0
        self.latest = math.inf  # an item's seconds in the last batch, which a pause may have inflated
        self.is_stored = True  # its latest iterable holds all the items, and does not make them one by one
        self.reading = 0.0  # the seconds that its iterable takes to give an item, which workers cannot save
        self.generators: list[Generator] = []  # the seeded global generators from which its iterable has drawn
        self.most_items = 0  # the most items that the kernel has run in one execution
        self.least_item = LEAST_ITEM  # the seconds from which an item of its kind is worth sending
        self.least_for_data = 0.0  # less work than this, in seconds, is known not to repay sending its variables
        self.has_stopped_timing = False  # its items were so quick that the rest of them ran untimed
        self.has_large_results = False  # sending the results would cost too much, compared with computing them
        # The least seconds of work for a job, and the value of `spent` when `weigh_results` last compared.
        self._least, self._weighed_at = _LEAST_AGAIN, 0.0
        # Jobs in a row that gained nothing, and the value of `spent` at which a raised `_least` is reset.
        self._losses, self._doubted_until = 0, math.inf
        self._jobs, self._next_warm_up = 0, 1  # jobs so far, and the count at which quick items are timed again

    def weigh_results(self, seconds: float, returning: Callable[[], float]) -> None:
        """Decide whether the results are too slow to send, by comparing that time with the items' own `seconds`.

        The comparison is repeated each time that the total work has doubled.
        """
        if seconds >= _LEAST_SAMPLE and self.spent >= 2 * self._weighed_at and not self.waits:
            self._weighed_at, self.has_large_results = self.spent, returning() > seconds / 2

    @property
    def shortfall(self) -> str:
        """The explanation for the user when no job was started because there was too little work."""
        each = f"{self.tried * 1e6:.3g} µs" if self.tried < 1e-3 else f"{self.tried * 1e3:,.0f} ms"
        if self.reading > self.tried:
            return "most of that time goes to its loop's iterable, which makes one item after another"
        if self.tried < max(self.least_item, _FINE_ITEM):
            items = "first items" if self.has_stopped_timing else "items"
            return f"its loop's {items} take {each} each, which is too quick to be worth sending"
        return f"its loop has too few items at a time, of {each} each, to be worth sending"

    @functools.cached_property
    def _least_to_plan(self) -> float:
        """The seconds of work from which the loop is worth planning, and starting the workers for."""
        return _LEAST_WORK + _WORK_PER_NODE * max(0, len(walk(self._syntax)) - _FEW_NODES)

    def is_enough(self, work: float) -> bool:
        """Return whether this many seconds of work are worth a job."""
        if self.spent > self._doubted_until:
            self._least, self._doubted_until = _LEAST_AGAIN, math.inf
        longer = max(work, self.spent)
        if work < max(self._least, self.least_for_data) or longer < _LEAST_WORK:
            return False  # a quick loop is thus spared the count of its syntax nodes
        return longer >= self._least_to_plan

    def note_job(self, items: int, each: float, seconds: float) -> None:
        """Record that a job took `seconds` in all, for a number of `items` that took `each` seconds apiece.

        After three jobs in a row that gained nothing, it takes twice as much work to start another, for a while.
        """
        each = min(each, self.tried or each)  # a worker's time includes our overhead
        self.spent, self.each, self._jobs = self.spent + items * each, each, self._jobs + 1
        self._losses = self._losses + 1 if seconds > items * each else 0
        self._losses += self._jobs > 1 and seconds > 2 * items * each  # so heavy a loss is not chance, and counts twice
        if self._losses >= 3:
            self._least, self._losses, self.each = 2 * items * each, 0, None
            self._doubted_until = 2 * self.spent + 10 * seconds
        if self._jobs >= self._next_warm_up and each < _LEAST_SAMPLE:  # only a warm-up shows plain Python's time
            self._next_warm_up, self.each, self.tried = 4 * self._jobs, None, 0.0


class WarmUp:
    """Times one execution of a candidate loop.

    The items run in growing batches, called stretches. Between those, the loop decides whether to start a job.
    """

    def __init__(self, costs: Costs, done: int = 0) -> None:
        self._costs = costs
        self.done, self.seconds = done, 0.0  # the items that the kernel has run, and the time of those that were timed
        self.each = costs.each or (costs.tried if costs.spent >= _LEAST_WORK else 0.0)  # an item's estimated seconds
        self._stretch = 0  # the number of items in the last batch
        self._earlier = costs.tried, costs.latest  # these estimates as they were before the last batch
        self.is_waiting = False  # the workers are not ready, so the next decision comes soon

    def timed(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield the first item of each batch. Note the iterator's time for it, and any random draws it makes."""
        earlier, states, started = 0.0, None, time.perf_counter()
        for item in iterator:
            seconds = time.perf_counter() - started
            self._costs.generators = (states and states.drawn_from()) or self._costs.generators
            usual, earlier = min(earlier, seconds), seconds  # one slow call may only have filled a buffer
            self._costs.reading = usual if usual > _LEAST_READING else 0.0
            yield item
            states, started = GeneratorStates() if self.each >= LEAST_ITEM else None, time.perf_counter()

    def note(self, count: int, seconds: float) -> None:
        """Record that a batch of `count` items took this long, including the reading of all but its first."""
        seconds = max(seconds / 100, seconds - (count - 1) * self._costs.reading)
        self.done, self.seconds, self._stretch = self.done + count, self.seconds + seconds, count
        self._earlier = self._costs.tried, self._costs.latest
        before, self._costs.latest = self._costs.latest, max(seconds, 1e-9) / count
        self.each = min(before, self._costs.latest) if seconds < _LONGEST_PAUSE else self._costs.latest
        self._costs.tried, self._costs.most_items = self.each, max(self._costs.most_items, self.done)
        if self.each >= LEAST_ITEM:
            self._costs.spent += seconds

    def note_end_in_last_batch(self) -> None:
        """Discard the last batch's timing, since an input of unknown length has ended somewhere inside it."""
        if self._stretch > 1:
            self._costs.tried, self._costs.latest = self._earlier

    def next_stretch(self, left: int | None) -> int:
        """Return how many items to run before the next decision."""
        is_nearly_over = left and self.done > 64 and left * self._costs.latest < _LEAST_SAMPLE
        is_tiny = self._costs.latest < _TINY_ITEM
        longest = max(16, left // (2 if is_tiny else 4)) if left and not is_nearly_over else _LONGEST_STRETCH
        timely = max(0.005, 0 if self.is_waiting else self.seconds / 4) / self._costs.latest if self.done else math.inf
        return max(1, int(min((16 if is_tiny else 4) * self._stretch, longest, timely)))

    def outlasts(self, wait: float, left: int | None, workers: int) -> bool:
        """Return whether items are so slow that waiting for workers costs less than running one more in the kernel."""
        return self.each > LONG_ITEM and self.each * (left or 0) * (1 - 1 / workers) > wait

    @property
    def is_hopeless(self) -> bool:
        """Whether so many items have been so quick that timing can stop."""
        return self.done >= 10_000 and self.each < _UNTIMED_ITEM

    def work(self, left: int | None) -> float:
        """Estimate the seconds of `left` more items. If their number is unknown, take the time spent so far."""
        return self.seconds if left is None else self.each * left

    def is_worth_a_job(self, left: int | None, item: object, answering: float = 0.0) -> bool:
        """Return whether the `left` remaining items are worth a job.

        `answering` is how much longer an item must take because its result has to pass through a library.
        """
        if self._costs.is_to_keep and (left or 0) <= _MOST_UNTRIED:
            return True
        if self._costs.waits:
            return self.each >= _LEAST_WAIT and (left is None or left + self.done > 1)
        if self.each < LEAST_ITEM or self._costs.has_large_results or (left is not None and left < 2):
            return False
        self._costs.least_item = _least_for(item, self._costs.is_stored) + answering
        if self.each < max(self._costs.least_item, self._costs.reading * _LEAST_SHARE):
            return False
        work = self.work(left)
        if self.each < _FINE_ITEM and work < _LEAST_FINE_WORK:
            return False
        if not self.done:
            return left is not None and self._costs.is_enough(work)
        may_be_warming_up = self.done == 1 and (left or 0) > 64 and self._costs.each is None
        if self.seconds < _LEAST_SAMPLE or may_be_warming_up:
            return False
        return self._costs.is_enough(work)
