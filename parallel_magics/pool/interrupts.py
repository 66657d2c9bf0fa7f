"""Holds an interrupt back while the pool's or a job's books are half written."""

import threading
from collections.abc import Callable
from signal import SIGINT
from typing import Any

from parallel_magics import system
from parallel_magics.transfer.adapters.cpython import signals

_PATIENCE = 0.25


def _take_over(handler: Callable[..., object]) -> Any:
    """Returns the handler that was in force, or None where interrupts do not come to Python's."""
    if _on_main_thread() and callable(signals.getsignal(SIGINT)):
        return signals.signal(SIGINT, handler)
    return None


_patient: list["Patient"] = []
_firm: list[list[Any]] = []  # for each uninterrupted block of the main thread, the interrupts that it holds


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Uninterrupted:
    """A Ctrl-C that comes inside this block takes effect when the block ends."""

    def __enter__(self) -> None:
        self._held: list[Any] = []
        self._handler: Any = None
        if _patient and _on_main_thread():  # its handler looks at `_firm`, which saves two system calls
            _firm.append(self._held)
        else:
            self._handler = _take_over(lambda *arguments: self._held.append(arguments))

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signals.signal(SIGINT, self._handler)
        elif _firm and _firm[-1] is self._held:
            _firm.pop()
        for arguments in self._held[:2]:
            (self._handler or _patient[-1].hold)(*arguments)


class Patient:
    """Inside this block an interrupt waits for `checkpoint`, where a job's books are in order.

    If none comes soon, or the user insists, it takes effect wherever it finds us.
    """

    def __enter__(self) -> None:
        self.nudge: Callable[[], object] = bool
        self._held: Any = None
        self._handler = _take_over(self.hold)
        if self._handler:
            _patient.append(self)

    def hold(self, *arguments: Any) -> None:
        if _firm:
            _firm[-1].append(arguments)
        elif self._held:
            self.deliver()
        else:
            self._held = arguments
            self._reminder = threading.Timer(_PATIENCE, system.processes.interrupt_main_thread)
            self._reminder.start()
            self.nudge()

    def deliver(self) -> None:
        if self._held:
            self._reminder.cancel()
            arguments, self._held = self._held, None
            self._handler(*arguments)

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _patient.pop()
            signals.signal(SIGINT, self._handler)
            self.deliver()


def checkpoint(nudge: Callable[[], object] = bool) -> None:
    """Should an interrupt come before the next checkpoint, `nudge` is called, to bring that one nearer."""
    if _patient and _on_main_thread():
        _patient[-1].nudge = nudge
        _patient[-1].deliver()
