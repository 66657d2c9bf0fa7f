"""How many items go in a chunk, and how far a job reads ahead of its consumer."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from parallel_magics.jobs.input.feed import PACKET_BYTES

_CHUNK_SECONDS = 0.08
_MOST_ITEMS = 16_384  # in a chunk
MOST_AHEAD = 131_072
MOST_BYTES_AHEAD = 256 << 20
MOST_PACKETS_WITH_FILES = 128  # each holds a descriptor
_BLOCK_BYTES = 32 << 20
_FUTILE_SECONDS = 1.0
_HANDFUL = 8
_FIRST_CHUNK = 64
_LONG_ROUND = 0.2  # seconds of one chunk for each worker
_QUICK_SECONDS = 0.0002

_were_quick: WeakSet[Any] = WeakSet()  # in their last job; if they are slow now, idle workers take over


@dataclass
class Pace:
    """Learns what an item costs in time and bytes, and sizes the chunks by that."""

    workers: int
    window: int | None  # a limit of the user's or the loop's own
    code: object  # what the items run
    chunk_cost: float  # what the kernel spends on each chunk, for one worker after another
    is_cautious: bool = False  # chunks grow step by step, so that little is lost if sending does not pay
    chunk_seconds: float = _CHUNK_SECONDS
    _working: float = 0.0  # the workers' seconds on items, in all
    _seconds: float | None = None  # for each item, lately
    _bytes: float = 0.0
    _largest: float = 1.0
    _last: int = 1
    _share: int = 0
    _reported: int = 0  # how many items have finished

    def expect(self, seconds: float | None, items: int | None) -> None:
        """A short job whose items' cost is known goes out at once, in equal shares."""
        self._seconds = seconds
        if seconds and items and not self.window and seconds * items < self.workers * _CHUNK_SECONDS / 2:
            self._share = min(_MOST_ITEMS, -(-items // self.workers))

    def note_time(self, items: int, seconds: float) -> float:
        """Returns the usual time of an item."""
        cost, self._working, self._reported = seconds / items, self._working + seconds, self._reported + items
        if self._seconds is None and self.code is not None:
            _were_quick.discard(self.code) if cost > _QUICK_SECONDS else _were_quick.add(self.code)
        self._seconds = cost if self._seconds is None else (self._seconds + cost) / 2
        return self._seconds

    def note_size(self, items: int, size: int) -> None:
        self._bytes = max(size / items, self._bytes / 2)
        self._largest = max(size / items, self._largest)

    def is_futile(self, copying: float) -> bool:
        """True if the items took so little time that one process would have done as well."""
        return copying > max(_FUTILE_SECONDS, self._working * (1 - 1 / self.workers))

    @property
    def largest_block(self) -> int | None:
        """A block cannot be divided, so it must be small enough for a stream's bound. None until an item ends."""
        return None if self._seconds is None else 1 << max(0, int(_BLOCK_BYTES / self._largest).bit_length() - 1)

    @property
    def quick_block(self) -> int:
        """So many items take a moment."""
        return (
            1
            if self._seconds is None
            else min(_MOST_ITEMS // 4, max(1, int(_QUICK_SECONDS / max(self._seconds, 1e-9))))
        )

    def chunks_wanted(self, elapsed: float) -> int:
        """One for each worker to run and one to follow it, once we know how large to make them.

        Until then they hold one item each. Where it takes long to reach all workers, so many go as can have gone by
        now, so that the first report does not wait behind them, and the rest have their proper size.
        """
        if self._seconds is not None:
            return 2 * self.workers
        if self.workers * self.chunk_cost < _LONG_ROUND:
            return self.workers
        return min(self.workers, _HANDFUL + int(2 * elapsed / self.chunk_cost))

    def chunk_size(self, remaining: int | None) -> int:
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
        if self.window:
            return self.window
        if self.is_cautious and (self._seconds or 0) < _QUICK_SECONDS:
            return min(MOST_AHEAD, max(1024, 4 * self.workers) + self._reported // 2)
        return MOST_AHEAD if stored else min(MOST_AHEAD, max(1024, 4 * self.workers) + 4 * consumed)
