"""Decides how many items go in a chunk, and how far a job reads ahead of its consumer."""

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from parallel_magics.jobs.input.feed import PACKET_BYTES

_CHUNK_SECONDS = 0.08
_MOST_ITEMS = 16_384  # in a chunk
MOST_AHEAD = 131_072
MOST_BYTES_AHEAD = 256 << 20
MOST_PACKETS_WITH_FILES = 128  # each holds a file descriptor open
_BLOCK_BYTES = 32 << 20
_FUTILE_SECONDS = 1.0  # less time than this on copying never counts as a waste
_HANDFUL = 8
_FIRST_CHUNK = 64
_LONG_ROUND = 0.2  # sending every worker one chunk counts as slow from this many seconds
_QUICK_SECONDS = 0.0002  # an item or a block that takes no longer than this counts as quick

# Code whose items were quick in its last job. A few such items go as one chunk, which idle workers can still divide.
_were_quick: WeakSet[Any] = WeakSet()


@dataclass
class Pace:
    """Learns what an item costs in time and bytes, and sizes the chunks by that."""

    workers: int
    window: int | None  # the most items to read ahead, as set by the user or the loop
    code: object  # identifies the code that the items run, for `_were_quick`
    chunk_cost: float  # the kernel's seconds for each chunk, which it cannot spend in parallel
    is_cautious: bool = False  # chunks grow step by step, so that little is lost if sending does not pay
    chunk_seconds: float = _CHUNK_SECONDS
    _working: float = 0.0  # the total seconds that workers have spent on items
    _seconds: float | None = None  # the recent time per item
    _bytes: float = 0.0  # the recent bytes per item
    _largest: float = 1.0  # the most bytes per item so far
    _last: int = 1  # the size of the previous chunk
    _share: int = 0  # in a short job, the size of each worker's one chunk; otherwise 0
    _reported: int = 0  # how many items have finished

    def expect(self, seconds: float | None, items: int | None) -> None:
        """Set the expected time per item. If that makes the job short, plan one equal chunk for each worker."""
        self._seconds = seconds
        if seconds and items and not self.window and seconds * items < self.workers * _CHUNK_SECONDS / 2:
            self._share = min(_MOST_ITEMS, -(-items // self.workers))

    def note_time(self, items: int, seconds: float) -> float:
        """Record that `items` items took `seconds`, and return the new estimate of the time per item."""
        cost, self._working, self._reported = seconds / items, self._working + seconds, self._reported + items
        if self._seconds is None and self.code is not None:
            _were_quick.discard(self.code) if cost > _QUICK_SECONDS else _were_quick.add(self.code)
        self._seconds = cost if self._seconds is None else (self._seconds + cost) / 2
        return self._seconds

    def note_size(self, items: int, size: int) -> None:
        """Record that `items` items took `size` bytes, which limits the size of later chunks and blocks."""
        self._bytes = max(size / items, self._bytes / 2)
        self._largest = max(size / items, self._largest)

    def is_futile(self, copying: float) -> bool:
        """Return whether `copying`, the seconds spent on moving data, clearly exceeds what the workers have saved.

        The job's closing line then tells the user so.
        """
        return copying > max(_FUTILE_SECONDS, self._working * (1 - 1 / self.workers))

    @property
    def largest_block(self) -> int | None:
        """The most items in a block that fits a stream's memory limit, or None until an item's time is known.

        The limit is needed because a block cannot be divided. A window must also have room for several blocks.
        """
        most = min(_BLOCK_BYTES / self._largest, (self.window or math.inf) / (2 * self.workers))
        return None if self._seconds is None else 1 << max(0, int(most).bit_length() - 1)

    @property
    def quick_block(self) -> int:
        """The largest block that still finishes quickly. Tiny items get blocks this long, to be seeded less often."""
        return (
            1
            if self._seconds is None
            else min(_MOST_ITEMS // 4, max(1, int(_QUICK_SECONDS / max(self._seconds, 1e-9))))
        )

    def chunks_wanted(self, elapsed: float) -> int:
        """Return how many chunks should be in the pool: two for each worker, once the time per item is known.

        Until then, each worker gets one chunk of one item. If reaching all workers is slow, only as many are sent as
        the `elapsed` time allows, so that the first report does not wait behind them and the rest get a proper size.
        """
        if self._seconds is not None:
            return 2 * self.workers
        if self.workers * self.chunk_cost < _LONG_ROUND:
            return self.workers
        return min(self.workers, _HANDFUL + int(2 * elapsed / self.chunk_cost))

    def chunk_size(self, remaining: int | None) -> int:
        """Return how many items the next chunk should hold, given how many remain if that is known."""
        if self._seconds is None:  # a handful of quick items is not worth waking a second worker for
            return remaining if remaining and remaining <= _HANDFUL and self.code in _were_quick else 1
        if self._share:
            return self._share
        least = 2.5 * self.chunk_cost
        limits = [
            max(self.chunk_seconds, least * self.workers) / max(self._seconds, 1e-9),
            PACKET_BYTES / max(self._bytes, 1),
            _MOST_ITEMS,
        ]
        if remaining is None:
            limits.append(2 * self._last)  # what is taken from an iterator cannot be put back
        else:  # smaller towards the end, so that the workers finish together, but worth a round trip
            # With many workers, smaller chunks than this would only queue up at the kernel.
            least = max(
                least, min(self.chunk_cost * self.workers, (self.chunk_cost * remaining * self._seconds) ** 0.5)
            )
            limits.append(max(remaining / (2 * self.workers), least / max(self._seconds, 1e-9)))
        if self.is_cautious:
            limits.append(max(_FIRST_CHUNK, 2 * self._last))
        if self.window:
            limits.append(self.window / (2 * self.workers))
        self._last = max(1, int(min(limits)))
        return self._last

    def items_ahead(self, consumed: int, stored: bool) -> int:
        """Return how many items may be taken from the input and not yet consumed."""
        if self.window:
            return self.window
        if self.is_cautious and (self._seconds or 0) < _QUICK_SECONDS:
            at_first = max(1024 if self._share else 256, 4 * self.workers)
            return min(MOST_AHEAD, at_first + min(self._reported, consumed) // 2)
        return MOST_AHEAD if stored else min(MOST_AHEAD, max(1024, 4 * self.workers) + 4 * consumed)
