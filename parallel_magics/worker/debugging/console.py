"""A `pdb` debugger that uses the notebook as its terminal."""

import io
import pdb
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.worker.messages import Typed

_NOBODY = "breakpoint() in a worker has nobody to answer it here. Run the job from a cell of a live notebook."
_UNSET = "_pm_UNSET"  # a local of a loop's generated code: the marker for variables that the iteration has not set yet


class _Terminal(io.StringIO):
    """The debugger's stdin and stdout: collects its output, and sends that when it asks for a line."""

    def __init__(self, ask: Callable[[str], Typed]) -> None:
        super().__init__()
        self._ask = ask

    def take(self) -> str:
        """Return the output so far, and clear it."""
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        """Show the output so far in the notebook, and return the user's line, or "" to quit."""
        typed = self._ask(self.take())
        if typed.refused:
            raise ParallelError(_NOBODY)
        return "" if typed.line is None else f"{typed.line}\n"


@contextmanager
def _without_unset(frame: FrameType) -> Iterator[None]:
    """Temporarily hide the loop variables that the iteration has not assigned yet."""
    variables, unset = frame.f_globals, frame.f_locals[_UNSET]
    hidden = {name: variables.pop(name) for name, value in list(variables.items()) if value is unset}
    try:
        yield
    finally:
        variables.update(hidden | variables)


class Console(pdb.Pdb):
    """A `pdb.Pdb` that talks to the user through callbacks.

    `ask` shows text whose last line is the prompt, and returns the reply. `leave` gets the final output, and whether
    the user quit.
    """

    def __init__(
        self,
        ask: Callable[[str], Typed],
        leave: Callable[[str, bool], object],
        paused: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._terminal, self._leave, self._paused, self._is_done = _Terminal(ask), leave, paused, False
        self._undoing = ExitStack()
        ours = [__name__.partition(".")[0] + ".*"]
        super().__init__(stdin=self._terminal, stdout=self._terminal, skip=ours, nosigint=True, readrc=False)
        self.use_rawinput = False

    def interaction(self, frame: Any, traceback: Any) -> None:
        """Prompt the user with the item marked as paused, and with all output sent to the notebook."""
        self._is_done = frame is None
        try:
            with self._paused(), redirect_stdout(self._terminal), redirect_stderr(self._terminal), self._undoing:
                super().interaction(frame, traceback)
        finally:
            if self._is_done:
                self.leave()

    def precmd(self, line: str) -> str:
        """In a loop's frame, make commands see the loop's variables, which are globals, and not our own locals."""
        if self.curframe and _UNSET in self.curframe.f_code.co_varnames:
            self._undoing.enter_context(_without_unset(self.curframe))
            if sys.version_info < (3, 14):  # later versions always read the locals from the frame
                self.curframe_locals = self.curframe.f_globals
        return super().precmd(line)

    def leave(self) -> None:
        """Hand over the remaining output, and say that the debugging session has ended."""
        self._leave(self._terminal.take(), self.quitting)

    def set_continue(self) -> None:
        """Note that the user's `continue` ends the session, so that `interaction` calls `leave`."""
        self._is_done = True
        super().set_continue()

    def set_quit(self) -> None:
        """Note that the user's `quit` ends the session, so that `interaction` calls `leave`."""
        self._is_done = True
        super().set_quit()

    def do_interact(self, _: str) -> None:
        """Refuse pdb's `interact` command."""
        self.error("A worker has no interpreter of its own. Type statements at this prompt.")
