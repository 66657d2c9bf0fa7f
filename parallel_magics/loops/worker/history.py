"""Keeps a worker's recent values of each temporary variable, so that the last one can be sent to the kernel.

Which value is the last is known only when the loop ends: after an error or a `break`, this worker may have run further.
Keeping every value would keep every image and open file alive.
"""

import enum
from collections import deque
from itertools import islice
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.transfer.kinds import all_flat

_BLOCKS = 1024  # how many of its latest blocks of items a `History` remembers
MOST_CHEAP = 16_384  # a loop with a `break` may have so many items in flight, if its temporaries are cheap to keep


class Mark(enum.Enum):
    """A marker that is sent or stored in place of a temporary's value."""

    UNSET = "the worker has no value for the variable in this iteration"
    GONE = "it has been deleted"
    IN_KERNEL = "the kernel has been sent this very value"
    LARGE = "it is not kept with each iteration"


_SMALL_TYPES = frozenset({Mark, bool, int, float, type(None)})


class LastValue(NamedTuple):
    """A worker's last value of a temporary, up to some item."""

    item: int
    doubt: int  # the latest item whose value the worker may have discarded
    value: list[Any]  # holds the value if it is small, and is otherwise empty


def _is_small(value: object) -> bool:
    """Return whether the value is None, a `Mark`, a plain number or a short string, and so is cheap to keep or send."""
    return type(value) in _SMALL_TYPES or (type(value) is str and len(value) < 1000)


def _is_cheap_to_keep(value: Any) -> bool:
    """Return whether the value is small, a short container of small values, a module, or a plain function."""
    if _is_small(value):
        return True
    if type(value) is FunctionType:
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
        return not value.__closure__ and all(map(_is_small, held))
    if type(value) in (list, tuple, set):
        return len(value) < 20 and all(map(_is_small, value))
    return type(value) is ModuleType or (type(value) is bytes and len(value) < 1000)


def is_brief(value: Any) -> bool:
    """Return whether a temporary's value is small enough for a store to keep it with each iteration."""
    if isinstance(value, str | bytes | tuple):
        return _is_small(value) or (type(value) is tuple and len(value) < 20 and {*map(type, value)} <= {int, float})
    return all_flat([value]) and not hasattr(type(value), "__len__")


class History:
    """Keeps the few values of one temporary that may turn out to be its last."""

    def __init__(self, length: int, keeps_all_cheap: bool) -> None:
        """Keep the last `length` values. With `keeps_all_cheap`, keep many more of those that are cheap to keep."""
        self._length, self._keeps_all_cheap = length, keeps_all_cheap
        self.has_had_large = False  # it has seen a value that is not cheap to keep, under `keeps_all_cheap`
        # The loop appends (item, value) to this. It has `_earlier` entries from before the running block.
        self.recent: deque[tuple[int, Any]] = deque(maxlen=None if keeps_all_cheap else length)
        self._earlier = 0
        self._latest: tuple[int, Any] = (-1, None)  # the entry with the highest index, as chunks may come out of order
        self._small: deque[tuple[int, Any]] = deque(maxlen=2 * MOST_CHEAP if keeps_all_cheap else _BLOCKS)
        # Each block's start, and its last item to assign a value.
        self._blocks: deque[tuple[int, int]] = deque(maxlen=_BLOCKS)

    def end_block(self, start: int, stop: int) -> None:
        """Record that items `start` to `stop` have run, and keep their last value if it is small or the latest."""
        if self.recent and start <= (entry := self.recent[-1])[0] < stop:
            self._blocks.append((start, entry[0]))
            if self._keeps_all_cheap:
                self._keep_cheap_values()
            elif _is_cheap_to_keep(entry[1]):
                self._small.append(entry)
            if entry[0] > self._latest[0]:
                self._latest = entry

    def _keep_cheap_values(self) -> None:
        """Keep each value of the latest block that is cheap to keep, and cut `recent` back to its length."""
        recent = self.recent
        block = cheap = list(islice(recent, self._earlier, None))
        if not _SMALL_TYPES.issuperset(map(type, map(itemgetter(1), block))):
            cheap = [entry for entry in block if _is_cheap_to_keep(entry[1])]
        self._small += cheap
        self.has_had_large |= len(cheap) < len(block)
        for _ in range(len(recent) - self._length):
            recent.popleft()
        self._earlier = len(recent)

    def last(self, limit: int) -> tuple[int, Any]:
        """Return the latest (item, value) that is still kept, up to the item `limit`, or (-1, None)."""
        entries = (entry for entry in (self._latest, *self.recent, *self._small) if entry[0] <= limit)
        return max(entries, key=itemgetter(0), default=(-1, None))

    def candidate(self, limit: int) -> LastValue:
        """Describe this worker's last value up to the item `limit`, for the kernel to compare with other workers'.

        If its `doubt` is later than every value that some worker still has, the kernel knows that the true one is lost.
        """
        item, value = self.last(limit)
        forgotten = limit if len(self._blocks) == _BLOCKS else -1
        doubt = max((min(last, limit) for start, last in self._blocks if start <= limit), default=forgotten)
        return LastValue(item=item, doubt=doubt, value=[value] if _is_small(value) else [])
