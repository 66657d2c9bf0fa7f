"""One line of a cell's output, or of a terminal, that is written again and again."""

import html
import sys
from typing import Any

from parallel_magics.jobs.reporting.output import is_terminal, shell


class Line:
    """Where nobody watches, it shows nothing."""

    def __init__(self) -> None:
        self.is_shown = False
        self._handle: Any = None

    def show(self, text: str, bar: str | None, counts: dict[str, Any] | None = None) -> None:
        """Without the opening tag of a `bar` it is the last. The `counts` are for the status bar and the sidebar."""
        self.is_shown = True
        if getattr(shell(), "kernel", None):
            from IPython.display import display

            markup = f"{bar}</progress> " if bar else ""
            data = {"text/plain": text, "text/html": f"<div>{markup}<small>{html.escape(text)}</small></div>"}
            metadata = {"parallel_magics": counts} if counts else {}
            if self._handle:
                self._handle.update(data, raw=True, metadata=metadata)
            else:
                self._handle = display(data, raw=True, metadata=metadata, display_id=True)
        elif is_terminal(sys.stderr):
            # The cursor goes back to the start of the line, so the next output overwrites a running bar.
            print(f"\033[K{text}", end="\n" if text and not bar else "\r", file=sys.stderr, flush=True)

    def make_way(self) -> None:
        """Other output is about to be written. On a terminal it would mix with the bar."""
        if self.is_shown and not self._handle and is_terminal(sys.stderr):
            print("\033[K", end="", file=sys.stderr, flush=True)
