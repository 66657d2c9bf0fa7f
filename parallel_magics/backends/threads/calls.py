"""One attempt at one item, in a thread or an asyncio task. This package also refers to it as a call."""

import contextvars
import enum
import itertools
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from types import FrameType
from typing import Any

from parallel_magics.errors import is_ours
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.system import collector
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.callees import Callees
from parallel_magics.worker import accesses
from parallel_magics.worker.messages import TRACES, OutputEvent

current = contextvars.ContextVar["Attempt | None"]("the call that this code runs in", default=None)


class AttemptState(enum.Enum):
    """How far an attempt has come."""

    PENDING = "It has not ended."
    RETURNED = "It has its result."
    RAISED = "Its result is the exception."
    AWAITS = "Its thread has returned a coroutine, which is yet to run."


@dataclass(kw_only=True)
class ThreadWork:
    """The function that each attempt runs, and what the run needs to know about it."""

    function: Callable[["Attempt"], Any]
    awaits: bool = False  # the function is known to return a coroutine
    records: bool = False  # for a loop: the function adds steps to `Attempt.values`, and returns True at a `break`
    identity: object = None  # identifies the code; a resume reuses an earlier call only if this is unchanged
    varies: bool = False  # a resume may give an item another argument, and drops what has finished
    helpers: Callees = field(default_factory=Callees)  # the user's functions that `function` may call
    arguments: tuple[Any, ...] = ()  # shared containers that `function` only passes to `helpers`
    is_idle: Callable[["Attempt"], bool] = lambda _: False  # whether a finished call skipped its item
    listener: accesses.Listener | None = None  # is told of each file and environment variable that a call uses
    # Called with the result, in the call's own thread or task.
    on_return: Callable[["Attempt", Any], object] | None = None


class Attempt:
    """One call of the work on one item. It holds its own result and output, since it may outlive its run."""

    __slots__ = (
        *("argument", "attempt", "ended", "events", "has_turn", "inbox", "index", "is_waiting", "on_end", "owed"),
        *("outcome", "packet", "result", "runner", "shown", "started", "values"),
    )
    inbox: SimpleQueue["Attempt"]  # the attempt puts itself here when it ends
    result: Any

    def __init__(self, packet: Packet, index: int, attempt: int) -> None:
        self.packet, self.index, self.attempt = packet, index, attempt
        self.argument = packet.sent[index - packet.start]
        self.outcome, self.started, self.ended = AttemptState.PENDING, 0.0, 0.0
        self.values: list[Any] = []
        self.events: list[OutputEvent] | None = None
        self.shown = 0  # how many of the events have been taken
        self.has_turn = self.is_waiting = False  # its turn comes once all earlier calls are applied
        self.owed: list[Callable[[], None]] = []  # actions deferred until its turn
        self.on_end: list[Callable[[], None]] = []
        self.runner: Any = None  # its thread's identifier, or its asyncio task

    def run(self, work: ThreadWork) -> None:
        """Run this attempt in the current thread, and record its outcome."""
        current.set(self)
        accesses.current.set(work.listener)
        self.runner = threading.get_ident()
        try:
            result = work.function(self)
            if work.on_return and not isinstance(result, Coroutine):
                work.on_return(self, result)
        except BaseException as error:
            self._end(AttemptState.RAISED, error)
        else:
            self._end(AttemptState.AWAITS if isinstance(result, Coroutine) else AttemptState.RETURNED, result)

    async def run_as_task(self, work: ThreadWork, begun: Any = None) -> None:
        """Run this attempt as a task, and record its outcome. `begun` is a coroutine that a thread has returned."""
        current.set(self)
        accesses.current.set(work.listener)
        try:
            result = begun or work.function(self)
            result = await result if begun or isinstance(result, Coroutine) else result
            if work.on_return:
                work.on_return(self, result)
        except BaseException as error:
            self._end(AttemptState.RAISED, error)
        else:
            self._end(AttemptState.RETURNED, result)

    def _end(self, outcome: AttemptState, result: Any) -> None:
        """Run the `on_end` actions, record the outcome, and notify the run through its inbox."""
        for action in self.on_end:
            action()
        self.result, self.ended, self.runner, self.outcome = result, time.perf_counter(), None, outcome
        self.inbox.put(self)

    def emit(self, kind: str, content: object) -> None:
        """Record output, a trace or a deferred action, with its position among the values recorded so far."""
        if self.events is None:
            self.events = []
        self.events.append(OutputEvent(self.index, len(self.values), kind, content))

    def take_events(self) -> list[OutputEvent]:
        """Return the events since the last call of this method, without the traces.

        The run adds them to the job's output, and may do so while the call is still running.
        """
        events = self.events[self.shown :] if self.events else []
        self.shown += len(events)
        return [each for each in events if each.kind not in TRACES]

    def stack(self) -> list[Frame]:
        """Return the attempt's current frames, innermost first and without ours. Any thread may call this.

        They show the user where a slow or timed-out call is.
        """
        runner = self.runner
        frames = _of_thread(runner) if type(runner) is int else [*_of_task(runner)][::-1]
        theirs = (frame for frame in frames if not is_ours(frame))
        return [Frame(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in theirs]


def _of_thread(number: int) -> Iterator[FrameType]:
    """Return the frames of the attempt that this thread runs, innermost first."""
    return itertools.takewhile(lambda frame: frame.f_code is not Attempt.run.__code__, collector.frames_of(number))


def _of_task(task: Any) -> Iterator[FrameType]:
    """Yield the frames of a task's chain of awaits, outermost first."""
    awaited = task and task.get_coro()
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
