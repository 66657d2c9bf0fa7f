"""One line of a cell's output, or of a terminal, that is updated in place."""

import html
import sys
from typing import Any

from parallel_magics.jobs.reporting.displays import LiveDisplay, has_front_end
from parallel_magics.jobs.reporting.output import is_terminal


class Line:
    """Shows a progress bar, and then the closing line in its place. Needs a notebook or a terminal to show anything."""

    def __init__(self) -> None:
        self.is_shown = False
        self._display: LiveDisplay | None = None

    def show(self, text: str, bar: str | None, **counts: Any) -> None:
        """Show the text after `bar`, an opening `<progress>` tag, or as the closing line if that is None.

        The `counts` are for the status bar and the sidebar.
        """
        self.is_shown = True
        if has_front_end():
            markup = f"{bar}</progress> " if bar else ""
            data = {"text/plain": text, "text/html": f"<div>{markup}<small>{html.escape(text)}</small></div>"}
            self._display = self._display or LiveDisplay()
            self._display.show(data, **counts)
        elif is_terminal(sys.stderr):
            # The cursor goes back to the start of the line, so the next output overwrites a running bar.
            print(f"\033[K{text}", end="\n" if text and not bar else "\r", file=sys.stderr, flush=True)

    def make_way(self) -> None:
        """Erase the bar on a terminal, where the output that is about to be written would mix with it."""
        if self.is_shown and not self._display and is_terminal(sys.stderr):
            print("\033[K", end="", file=sys.stderr, flush=True)
