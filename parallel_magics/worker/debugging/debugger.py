"""Keeps the frames of a failure for `%debug`, and stops at `breakpoint()`."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from parallel_magics.errors import ParallelError, hide_our_frames
from parallel_magics.telemetry.lanes import Lane, Stage
from parallel_magics.worker.mail import Mail
from parallel_magics.worker.messages import FailureId, Prompt, Typed

if TYPE_CHECKING:
    from parallel_magics.worker.debugging.console import Console

_MOST_HELD = 3  # the most failures to keep; further items may fail after the one that stops the job
_GPU_SECONDS = 120.0
_NOT_IN_ITEM = "breakpoint() works in a worker only in an item's own thread, and not in a rank or a background cell."


class _Held(NamedTuple):
    """A failure's frames, with a copy of their globals, which are cleared when the job ends."""

    traceback: TracebackType | None
    namespace: dict[str, Any]
    variables: dict[str, Any]


def _is_out_of_memory(error: BaseException) -> bool:
    """Return whether main or GPU memory has run out, in which case no frames are kept, since they hold memory."""
    return isinstance(error, MemoryError) or any("out of memory" in each for each in error.args if type(each) is str)


def _cut_at_debugger(error: BaseException) -> None:
    """Remove the debugger's own frames from the end of a traceback."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        if entry.tb_next.tb_frame.f_globals.get("__name__") == "bdb":
            entry.tb_next = None
        entry = entry.tb_next


class Debugger:
    """The worker's side of `%debug` and `breakpoint()`."""

    def __init__(self) -> None:
        self._held: dict[FailureId, _Held] = {}
        self._console: Console | None = None  # while an item is traced
        self._is_talking = False  # a debugging session with the kernel is open
        self.lane: Lane | None = None  # the running item's lane

    def install(self, mail: Mail, send: Callable[[Prompt], object]) -> None:
        """Take over `breakpoint()`. Prompts go to the kernel by `send`, and typed lines come back by `mail`."""
        self._mail, self._send = mail, send
        sys.breakpointhook = self._stop

    def hold(self, failure: FailureId, error: BaseException, namespace: dict[str, Any]) -> None:
        """Keep a failure's frames for `%debug` until the next job.

        After an out-of-memory error, release all frames instead. If CUDA is in use, keep them only for `_GPU_SECONDS`.
        """
        _cut_at_debugger(error)
        if _is_out_of_memory(error):
            self.let_go()
        elif len(self._held) < _MOST_HELD or self._held.pop(next(iter(self._held))):
            self._held[failure] = _Held(error.__traceback__, namespace, dict(namespace))
            if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
                timer = threading.Timer(_GPU_SECONDS, self._free_gpu, [failure])
                timer.daemon = True
                timer.start()

    def _free_gpu(self, failure: FailureId) -> None:
        """Release a failure's frames, and the GPU memory that they held."""
        if self._held.pop(failure, None):
            sys.modules["torch.cuda"].empty_cache()

    def let_go(self) -> None:
        """Release the frames of all failures, when the next job begins or memory has run out."""
        self._held.clear()

    def post_mortem(self, failure: FailureId) -> None:
        """Debug a failure's frames with their globals restored, or report that they are gone."""
        if (held := self._held.get(failure)) is None or (entry := _without_ours(held.traceback)) is None:
            self._send(Prompt(text="", is_gone=True))
            return
        now = dict(held.namespace)
        held.namespace.update(held.variables)
        self._is_talking = True
        try:
            (console := self._new_console()).reset()
            console.interaction(None, entry)
        except (Exception, SystemExit) as error:
            self._leave(f"The debugger has ended with {error!r}\n")
        finally:
            held.variables.update(held.namespace)
            held.namespace.clear()
            held.namespace.update(now)

    def _new_console(self) -> "Console":
        from parallel_magics.worker.debugging.console import Console

        return Console(self._ask, self._leave, self._paused)

    def _stop(self, *_: object, **__: object) -> None:
        """Stop at a `breakpoint()` call. This is the worker's `sys.breakpointhook`."""
        if os.environ.get("PYTHONBREAKPOINT") == "0":
            return
        if self.lane is None or threading.current_thread() is not threading.main_thread():
            raise ParallelError(_NOT_IN_ITEM)
        self._console = self._console or self._new_console()
        self._console.set_trace(sys._getframe(1))

    def end_tracing(self) -> None:
        """End any debugging session, because its block of items has ended."""
        self.lane = None
        if console := self._console:
            sys.settrace(None)
            self._console = None
            console.clear_all_breaks()
            console.leave()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Mark the lane as paused, so that time spent in the debugger does not count as the item's."""
        if lane := self.lane:
            lane.enter(Stage.PAUSED)
        try:
            yield
        finally:
            if lane:
                lane.enter(Stage.RUNNING)

    def _ask(self, text: str) -> Typed:
        """Send the debugger's output and prompt to the kernel, and wait for the user's line."""
        shown, newline, prompt = text.rpartition("\n")
        opens, self._is_talking, lane = not self._is_talking, True, self.lane
        try:
            paused = (lane.job, lane.running) if lane and opens else None
            self._send(Prompt(text=shown + newline, prompt=prompt, paused=paused))
            return self._mail.wait_for(Typed)
        except KeyboardInterrupt:  # the job was stopped, so quit the debugger
            return Typed(None)

    def _leave(self, text: str, has_quit: bool = False) -> None:
        """Tell the kernel that the debugging session has ended, if one is open, with its last output."""
        if self._is_talking:
            self._is_talking = False
            self._send(Prompt(text=text, has_quit=has_quit))


def _without_ours(entry: TracebackType | None) -> TracebackType | None:
    """Return the traceback with this package's frames hidden."""
    hide_our_frames(carrier := Exception().with_traceback(entry))
    return carrier.__traceback__


debugger = Debugger()


class PostMortem(NamedTuple):
    """A command to open the debugger on the frames of a failure."""

    failure: FailureId

    def run(self, *_: object) -> None:
        debugger.post_mortem(self.failure)
