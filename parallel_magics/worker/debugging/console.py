"""Python's own debugger, with the notebook for its terminal."""

import io
import pdb
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.worker.messages import Typed

_NOBODY = (
    "breakpoint() in a worker has nobody to answer it here. Run the job from a cell of a notebook, or use --serial."
)


class _Terminal(io.StringIO):
    """Collects what the debugger writes, and sends it when that wants a line."""

    def __init__(self, ask: Callable[[str], Typed]) -> None:
        super().__init__()
        self._ask = ask

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        typed = self._ask(self.take())
        if typed.refused:
            raise ParallelError(_NOBODY)
        return "" if typed.line is None else f"{typed.line}\n"


class Console(pdb.Pdb):
    """`ask` shows some text, whose last line is the prompt. `leave` shows the last, when the user is done."""

    def __init__(self, ask: Callable[[str], Typed], leave: Callable[[str], object]) -> None:
        self._terminal, self._leave, self._is_done = _Terminal(ask), leave, False
        ours = [__name__.partition(".")[0] + ".*"]
        super().__init__(stdin=self._terminal, stdout=self._terminal, skip=ours, nosigint=True, readrc=False)
        self.use_rawinput = False

    def interaction(self, frame: Any, traceback: Any) -> None:
        self._is_done = frame is None
        try:
            with redirect_stdout(self._terminal), redirect_stderr(self._terminal):
                super().interaction(frame, traceback)
        finally:
            if self._is_done:
                self.leave()

    def leave(self) -> None:
        self._leave(self._terminal.take())

    def set_continue(self) -> None:
        self._is_done = True
        super().set_continue()

    def set_quit(self) -> None:
        self._is_done = True
        super().set_quit()

    def do_interact(self, _: str) -> None:
        self.error("A worker has no interpreter of its own. Type statements at this prompt.")
