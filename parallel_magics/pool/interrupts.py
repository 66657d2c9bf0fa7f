"""Holds an interrupt back while the pool's books are half written."""

import threading
from signal import SIGINT
from typing import Any

from parallel_magics.transfer.adapters.cpython import signals


class Uninterrupted:
    """A Ctrl-C that comes inside this block takes effect when the block ends."""

    def __enter__(self) -> None:
        self._held: list[Any] = []
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread() and callable(signals.getsignal(SIGINT)):
            self._handler = signals.signal(SIGINT, lambda *arguments: self._held.append(arguments))

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signals.signal(SIGINT, self._handler)
            if self._held:
                self._handler(*self._held.pop())
