"""Holds an interrupt back while the pool's books are half written."""

import signal
import threading
from typing import Any


class Uninterrupted:
    """A Ctrl-C that comes inside this block takes effect when the block ends."""

    def __enter__(self) -> None:
        self._held: list[Any] = []
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, lambda *arguments: self._held.append(arguments))

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held.pop())
