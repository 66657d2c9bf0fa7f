"""Job inputs that other threads fill, and that never block the job."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.input.reader import ReadState
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.pickling import Packed

_MOST_WAITING = 1024  # items that a `ReadFeed` may read ahead
_MOST_CALLS = 128  # in a chunk


class _Tap:
    """An iterator over a queue, which may yield more items after it has raised `StopIteration`."""

    def __init__(self, admit: Callable[[Any], list[Any]]) -> None:
        self.waiting: deque[Any] = deque()
        self._admit = admit

    def __iter__(self) -> "_Tap":
        return self

    def __next__(self) -> Any:
        while self.waiting:
            for item in self._admit(self.waiting.popleft()):
                return item
        raise StopIteration


class OpenFeed(Feed):
    """A job input to which entries can be added until it is closed."""

    def __init__(self, admit: Callable[[Any], list[Any]]) -> None:
        """Create an empty input.

        `admit` turns an entry into a list of one item, or into an empty list to drop it. It may raise, as any input
        may.
        """
        self._tap = _Tap(admit)
        super().__init__(self._tap)
        self.single = True
        self.waiting = self._tap.waiting
        self.closed = False

    def fill(self, packet: Packet, count: int, exact: bool) -> None:
        """Fill the packet from the waiting entries. An empty queue ends the input only once it is closed."""
        closed = self.closed
        super().fill(packet, count, exact)
        if self.reader.state is ReadState.DRY:
            self.reader.state = ReadState.OPEN
            self.reader.switch_to(self._tap)  # or the reader would not ask it again
        self.ended = self.error is not None or (closed and not self.waiting)


class CallFeed(OpenFeed):
    """An input of single function calls. Calls that share no mutable object are pickled together."""

    def __init__(self, admit: Callable[[Any], list[Any]]) -> None:
        super().__init__(admit)
        self.plain: set[int] = set()  # the ids of the functions that hold no state, and can be sent
        self.finished = 0  # how many calls have finished since the latest new function

    def fill(self, packet: Packet, count: int, exact: bool) -> None:
        """Fill the packet with calls. A sent call cannot be cancelled, so chunks grow only over a long series."""
        super().fill(packet, min(count, 1 + self.finished // 16, _MOST_CALLS), exact)

    def _may_join(self, item: Any) -> bool:
        """Return whether the call can share a pickle with others: it has a stateless function and flat arguments."""
        return id(item.function) in self.plain and all_flat((*item.args, *item.kwargs.values()))

    def _joined(self, packet: Packet, items: list[Any]) -> Packed:
        """Pack several calls in one pickle."""
        return packet.shared.pack_items(items, {"calls": items})


class _Raise:
    """A queue entry that carries an exception raised by the input."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _unwrap(entry: Any) -> list[Any]:
    """Return a queue entry as a list of one item, or raise the input's exception that it carries."""
    if type(entry) is _Raise:
        raise entry.error
    return [entry]


class ReadFeed(OpenFeed):
    """An input whose iterable is read by a separate thread, since the iterable may wait for the job's own results."""

    def __init__(self, iterable: Iterable[Any], wake: Callable[[], None]) -> None:
        super().__init__(_unwrap)
        self._packed = threading.Condition()
        self.thread = threading.Thread(
            target=self._read_all, args=(iterable, wake), name="parallel-magics input", daemon=True
        )

    def fill(self, packet: Packet, count: int, exact: bool) -> None:
        """Fill the packet, and then let the reading thread read on."""
        with self._packed:
            self._packed.notify()
            super().fill(packet, count, exact)

    def abandon(self) -> None:
        """Tell the reading thread to stop, because the job has ended."""
        with self._packed:
            self.closed = True
            self._packed.notify()

    def _read_all(self, iterable: Iterable[Any], wake: Callable[[], None]) -> None:
        """Queue the iterable's items, in the reading thread. After a mutable item, wait until it has been packed."""
        try:
            for item in iterable:
                self.waiting.append(item)
                if len(self.waiting) <= 1:
                    wake()
                most = _MOST_WAITING if all_flat([item]) else 0  # a generator may reuse its buffer
                with self._packed:
                    self._packed.wait_for(lambda: len(self.waiting) <= most or self.closed)  # noqa: B023
                if self.closed:
                    return
        except Exception as error:
            self.waiting.append(_Raise(error))
        except BaseException as error:  # it would end only this thread, and so look like the input's end
            self.waiting.append(_Raise(ParallelError(f"The input raised {error!r}.")))
        finally:
            self.closed = True
            wake()
