"""Lets several threads share a pool's sockets and books.

Whichever thread waits for a job reads the sockets on behalf of all, and the others wait for its news.
"""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.transfer.channel import Channel


class _Books(Uninterrupted):
    def __init__(self, owner: "Switchboard") -> None:
        self._owner = owner

    def __enter__(self) -> None:
        super().__enter__()
        self._owner.turn.acquire()
        self._owner.busy = True

    def __exit__(self, *_: object) -> None:
        owner = self._owner
        try:
            while owner.afterwards:
                owner.afterwards.pop()()
        finally:
            owner.busy = False
            owner.turn.notify_all()
            owner.turn.release()
            super().__exit__()


class Switchboard:
    def __init__(
        self, read: Callable[[Any], object], next_tick: Callable[[], float | None], tick: Callable[[], None]
    ) -> None:
        self._read, self._next_tick, self._tick = read, next_tick, tick
        self._selector: selectors.BaseSelector = selectors.DefaultSelector()
        self.turn = threading.Condition(threading.RLock())
        self.last_pumped = 0.0
        self._polling = 0  # the thread that waits on the sockets
        self.busy = False
        self.afterwards: list[Callable[[], object]] = []
        self._bell: tuple[socket.socket, socket.socket] | None = None

    def books(self) -> "_Books":
        """Inside this block the thread has the pool to itself, and no interrupt comes."""
        return _Books(self)

    def soon(self, change: Callable[[], object]) -> None:
        """Change the books now, or, if this thread is in the middle of that, when it is done."""
        with self.turn:
            if self.busy:
                self.afterwards.append(change)
                return
            with self.books():
                change()

    @property
    def reentered(self) -> bool:
        with self.turn:
            return self.busy or self._polling == threading.get_ident()

    def connect(self, channel: Channel, owner: object) -> None:
        self._selector.register(channel.link, selectors.EVENT_READ, owner)
        if self._bell is None:
            self._bell = socket.socketpair()
            self._bell[1].setblocking(False)
            self._selector.register(self._bell[0], selectors.EVENT_READ)

    def disconnect(self, channel: Channel) -> None:
        with suppress(KeyError):
            self._selector.unregister(channel.link)

    def send(self, channel: Channel, message: object, segments: Any = ()) -> None:
        channel.send(message, segments)
        if channel.backlog:
            self.watch_backlog(channel)

    def watch_backlog(self, channel: Channel) -> None:
        with suppress(KeyError):  # it has ended
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backlog else 0)
            self._selector.modify(channel.link, events, self._selector.get_key(channel.link).data)

    def wake(self) -> None:
        """Make every waiting thread look at its condition again."""
        with self.turn:
            self.turn.notify_all()
            if self._polling and self._bell:
                with suppress(BlockingIOError):
                    self._bell[1].send(b".")

    def close(self) -> None:
        """Free the descriptors for good."""
        self.wake()
        with self.turn:
            self.turn.wait_for(lambda: self._polling in (0, threading.get_ident()))
            self._selector.close()
            self._selector = selectors.SelectSelector()
            for end in self._bell or ():
                end.close()
            self._bell = None

    def pump(self, timeout: float, until: Callable[[], object] = bool) -> None:
        """Wait up to `timeout` for messages, unless `until()` holds already, and deal with them."""
        try:
            with self.turn:
                if until():
                    return
                if self._polling or not self._bell:
                    self.turn.wait(timeout)
                    return
                self._polling, self.last_pumped = threading.get_ident(), time.monotonic()
                tick = self._next_tick()
            ready = self._selector.select(timeout if tick is None else min(timeout, tick - time.monotonic()))
            if ready or tick is not None:
                with self.books():
                    self._serve(ready)
                    if tick is not None and time.monotonic() >= tick:
                        self._tick()
        finally:
            if self._polling == threading.get_ident():
                with self.turn:
                    self._polling = 0
                    self.turn.notify_all()

    def _serve(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, events in ready:
            if (owner := key.data) is None:
                key.fileobj.recv(4096)  # type: ignore[union-attr]
            elif owner.channel.link.fileno() >= 0:  # an earlier message may have ended it
                if events & selectors.EVENT_WRITE:
                    owner.channel.flush()
                    self.watch_backlog(owner.channel)
                self._read(owner)
