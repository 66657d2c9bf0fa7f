"""A worker's queue of incoming messages from the kernel."""

import time
from collections import deque
from typing import TypeVar

from parallel_magics.transfer.channel import Channel, Delivery

T = TypeVar("T")

_AWAKE = 0.002  # the most seconds to poll for a message before sleeping


class Mail:
    """Delivers the kernel's messages in order. Waiting for one type of message leaves the others queued."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._waiting = channel, deque[Delivery]()
        self._is_brisk = False  # the last message came so quickly that polling for the next is faster than sleeping

    def next(self) -> Delivery:
        """Wait for the next message, and return it with its segments."""
        if not self._waiting:
            since = time.perf_counter()
            while self._is_brisk and not self._channel.link.peek() and time.perf_counter() < since + _AWAKE:
                pass
            while not self._waiting:
                self._waiting += self._channel.receive()
            self._is_brisk = time.perf_counter() < since + _AWAKE
        return self._waiting.popleft()

    def arrived(self) -> list[Delivery]:
        """Take the messages that have come, without waiting for any.

        A background cell's process calls this while the cell runs, to notice a cancel or a `peek`.
        """
        while self._channel.link.has_message():
            self._waiting += self._channel.receive()
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def wait_for(self, kind: type[T]) -> T:
        """Wait for the first message of this type and return it, leaving the others queued."""
        while True:
            for position, (message, _) in enumerate(self._waiting):
                if isinstance(message, kind):
                    del self._waiting[position]
                    return message
            self._waiting += self._channel.receive()
