"""Lets several threads share a pool's channels and state.

One of the threads that are waiting for jobs reads the channels for all of them, and the others wait to be notified.
"""

import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.callbacks import do_nothing
from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.transfer.channel import Bell, Channel


class _PoolLock(Uninterrupted):
    """Holds a pool's lock with interrupts delayed. On exit, runs the changes that `Reactor.soon` has deferred."""

    def __init__(self, owner: "Reactor") -> None:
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


class Reactor:
    """Waits on a pool's channels, in whichever thread asks first, and calls their readers."""

    def __init__(
        self, next_tick: Callable[[], float | None] = lambda: None, tick: Callable[[], object] = do_nothing
    ) -> None:
        """`pump` calls `tick` at the `perf_counter` time that `next_tick` returns, unless that is None."""
        self._next_tick, self._tick = next_tick, tick
        self._selector: selectors.BaseSelector = system.links.Selector()
        self.turn = threading.Condition(threading.RLock())  # the pool's lock, on which other threads also wait
        self.last_pumped = 0.0
        self._polling = 0  # the id of the thread that is waiting on the channels, or 0
        self.busy = False  # a thread is inside a `locked` block
        self.afterwards: list[Callable[[], object]] = []  # changes that `soon` has deferred to that block's end
        self._bell: Bell | None = None  # wakes the thread that is waiting on the channels

    def locked(self) -> "_PoolLock":
        """Return a context manager that holds the pool's lock and delays interrupts."""
        return _PoolLock(self)

    def soon(self, change: Callable[[], object]) -> None:
        """Run `change` under the pool's lock: now or, if this thread is inside a `locked` block, at its end."""
        with self.turn:
            if self.busy:
                self.afterwards.append(change)
                return
            with self.locked():
                change()

    @property
    def reentered(self) -> bool:
        """Whether this thread is already inside a `locked` block or `pump`.

        That happens when the garbage collector stops a job from inside the pool's code. The caller must not wait then.
        """
        with self.turn:
            return self.busy or self._polling == threading.get_ident()

    def connect(self, channel: Channel, read: Callable[[], object]) -> None:
        """Call `read` whenever the channel is ready."""
        self._selector.register(channel.link, selectors.EVENT_READ, (channel, read))
        if self._bell is None:
            self._bell = Bell()
            self.connect(self._bell, self._bell.silence)

    def disconnect(self, channel: Channel) -> None:
        with suppress(KeyError):
            self._selector.unregister(channel.link)

    def send(self, channel: Channel, message: object, segments: Any = ()) -> None:
        """Send a message without blocking. `pump` sends later whatever does not fit now."""
        channel.send(message, segments)
        if channel.backlog:
            self.watch_backlog(channel)

    def watch_backlog(self, channel: Channel) -> None:
        """Wait for the channel to become writable too, if and only if it has unsent data."""
        with suppress(KeyError):  # the channel has been disconnected
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backlog else 0)
            self._selector.modify(channel.link, events, self._selector.get_key(channel.link).data)

    def wake(self) -> None:
        """Make every waiting thread check its condition again."""
        with self.turn:
            self.turn.notify_all()
            if self._polling and self._bell:
                self._bell.ring()

    def close(self) -> None:
        """Close the reactor's own descriptors permanently."""
        self.wake()
        with self.turn:
            self.turn.wait_for(lambda: self._polling in (0, threading.get_ident()))
            self._selector.close()
            self._selector = selectors.SelectSelector()
            if self._bell:
                self._bell.close()
            self._bell = None

    def pump(self, timeout: float, until: Callable[[], object] = lambda: False, spin: float = 0.0) -> None:
        """Wait up to `timeout` seconds for messages and handle them, unless `until()` is already true.

        For the first `spin` seconds, poll without sleeping. If another thread is reading, only wait to be notified.
        """
        try:
            with self.turn:
                if until():
                    return
                if self._polling or not self._bell:
                    self.turn.wait(timeout)
                    return
                self._polling, self.last_pumped = threading.get_ident(), time.perf_counter()
                tick = self._next_tick()
            ready, awake_until = None, self.last_pumped + spin
            while not ready and time.perf_counter() < awake_until:
                ready = self._selector.select(0)
            timeout = timeout if tick is None else min(timeout, tick - time.perf_counter())
            ready = ready or self._selector.select(timeout)
            if ready or tick is not None:
                with self.locked():
                    self._serve(ready)
                    if tick is not None and time.perf_counter() >= tick:
                        self._tick()
        finally:
            if self._polling == threading.get_ident():
                with self.turn:
                    self._polling = 0
                    self.turn.notify_all()

    def _serve(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        """Send each ready channel's unsent data, and call its reader."""
        for key, events in ready:
            channel, read = key.data
            if channel.link.fileno() >= 0:  # handling an earlier message may have closed this channel
                if events & selectors.EVENT_WRITE:
                    channel.flush()
                    self.watch_backlog(channel)
                read()
