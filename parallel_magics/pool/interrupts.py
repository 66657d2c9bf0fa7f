"""Delays a keyboard interrupt while the state of a pool or a job is only half updated."""

import threading
from collections.abc import Callable
from signal import SIGINT
from threading import get_ident
from typing import Any

from parallel_magics import system
from parallel_magics.callbacks import do_nothing
from parallel_magics.transfer.adapters.cpython import signals
from parallel_magics.worker import resident

PATIENCE = 0.25  # the most seconds that an interrupt waits for a checkpoint


def _on_main_thread() -> bool:
    return get_ident() == threading.main_thread().ident


class _InterruptHandler:
    """A replacement for Python's SIGINT handler that holds an interrupt until it is safe to deliver."""

    def __init__(self, usual: Callable[..., object]) -> None:
        self.usual, self.thread = usual, get_ident()
        self.blocks: list[DelayedInterrupts] = []  # the open `DelayedInterrupts` blocks
        self.firm: list[list[Any]] = []  # for each open `Uninterrupted` block, the interrupts that it holds
        self.nudge: Callable[[], object] = do_nothing  # makes the next checkpoint come sooner
        self.held: Any = None  # the handler's arguments for the interrupt that is being delayed

    def __call__(self, *arguments: Any) -> None:
        if self.firm:
            self.firm[-1].append(arguments)
        elif self.held:
            self.deliver()
        elif self is not _installed():  # the user's code has installed its own handler, which calls this one
            self.usual(*arguments)
        else:
            self.held = arguments
            self._reminder = threading.Timer(PATIENCE, system.processes.interrupt_main_thread)
            self._reminder.start()
            self.nudge()

    def deliver(self) -> None:
        """Pass the held interrupt, if there is one, to the original handler."""
        if self.held:
            self._reminder.cancel()
            arguments, self.held = self.held, None
            self.usual(*arguments)


def _installed() -> _InterruptHandler | None:
    """Return our SIGINT handler, if it is installed and this is the thread that receives interrupts."""
    handler = signals.getsignal(SIGINT)
    return handler if type(handler) is _InterruptHandler and handler.blocks and handler.thread == get_ident() else None


class DelayedInterrupts:
    """A context manager that delays an interrupt until the next `checkpoint`, or the end of the block.

    At a checkpoint the job's state is consistent. If none comes within `PATIENCE` seconds, or the user interrupts
    again, the interrupt is delivered wherever the code is. The checkpoints of a job nested in another job are ignored,
    since the outer job is in the middle of an item. In a worker, interrupts are never delayed.
    """

    def __init__(self, guards_state: bool = True) -> None:
        """Pass `guards_state=False` for a block that only surrounds a job, so that the job's checkpoints still work."""
        self.guards_state = guards_state

    def __enter__(self) -> None:
        handler = _installed()
        if not handler and not resident.identity and _on_main_thread() and callable(signals.getsignal(SIGINT)):
            handler = _InterruptHandler(signals.getsignal(SIGINT))
        self._handler, self._depth = handler, len(handler.blocks) if handler else 0
        if handler:
            handler.blocks.append(self)
            if not self._depth:
                signals.signal(SIGINT, handler)

    def __exit__(self, *_: object) -> None:
        if handler := self._handler:
            if not self._depth and signals.getsignal(SIGINT) is handler:
                signals.signal(SIGINT, handler.usual)
            del handler.blocks[self._depth :]
            handler.nudge = do_nothing
            if not self._depth:
                handler.deliver()


def stop_waiting() -> None:
    """Deliver interrupts at once for the rest of the open `DelayedInterrupts` block, unless it is nested in another.

    This is for a cell that runs as plain Python, which has no checkpoints to wait for.
    """
    if (handler := _installed()) and len(handler.blocks) == 1:
        signals.signal(SIGINT, handler.usual)
        handler.deliver()


class Uninterrupted:
    """A context manager that delays an interrupt until the block ends, however long that takes."""

    _usual: Any = None

    def __enter__(self) -> None:
        self._held: list[Any] = []
        self._patient = _installed()  # the handler of an enclosing `DelayedInterrupts`, if any
        if self._patient:  # reusing the installed handler saves two system calls
            self._patient.firm.append(self._held)
        elif _on_main_thread() and callable(signals.getsignal(SIGINT)):
            self._usual = signals.signal(SIGINT, lambda *arguments: self._held.append(arguments))

    def __exit__(self, *_: object) -> None:
        if self._patient:
            self._patient.firm.pop()
        elif self._usual:
            signals.signal(SIGINT, self._usual)
        if self._held and (handler := self._patient or self._usual):
            for arguments in self._held[:2]:
                handler(*arguments)


def checkpoint(nudge: Callable[[], object] = do_nothing) -> None:
    """Deliver a delayed interrupt, if there is one.

    An interrupt that arrives before the next checkpoint calls `nudge`, which should make that checkpoint come sooner.
    """
    if handler := _installed():
        handler.nudge = nudge
        if handler.held and not handler.firm and sum(block.guards_state for block in handler.blocks) <= 1:
            handler.deliver()
