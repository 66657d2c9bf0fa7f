"""The kernel's messages to one worker."""

from collections import deque
from typing import TypeVar

from parallel_magics.transfer.channel import Channel, Delivery

T = TypeVar("T")


class Mail:
    """Gives them in order. One who waits for a certain kind leaves the others for later."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._waiting = channel, deque[Delivery]()

    def next(self) -> Delivery:
        while not self._waiting:
            self._waiting += self._channel.receive()
        return self._waiting.popleft()

    def wait_for(self, kind: type[T]) -> T:
        while True:
            for position, (message, _) in enumerate(self._waiting):
                if isinstance(message, kind):
                    del self._waiting[position]
                    return message
            self._waiting += self._channel.receive()
