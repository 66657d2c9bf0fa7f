"""`%monitor`, which shows the sidebar's figures in a cell's output.

The output is a widget while a cell or job runs, and otherwise static HTML, which survives saving.
"""

import contextvars
import threading
from typing import Any

from parallel_magics.errors import tell_of_fault
from parallel_magics.jobs.reporting.displays import LiveDisplay
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.notebook.markup import render
from parallel_magics.notebook.plain import as_text

_INTERVAL = 1.0

_current: "Monitor | None" = None


class Monitor:
    """One output of `%monitor`, which a thread keeps up to date until a later `%monitor` takes over."""

    def __init__(self, shell: Any) -> None:
        import ipywidgets

        self._shell, self._lock = shell, threading.Lock()
        self._widget = ipywidgets.HTML(render(publisher.snapshot()))
        self._display = LiveDisplay()
        self._display.show(self._bundle())
        self._live = self._in_cell = True
        self._closed = threading.Event()
        self._events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        context = contextvars.copy_context()  # without it, a thread's messages belong to no cell
        threading.Thread(target=context.run, args=[self._follow], name="parallel-magics monitor", daemon=True).start()

    def _before_cell(self, _: object) -> None:
        self._in_cell = True

    def _after_cell(self, _: object) -> None:
        self._in_cell = False
        self._refresh()

    def _follow(self) -> None:
        """Redraw the output every second while anything runs, until closed. This is the background thread's loop."""
        while not self._closed.wait(_INTERVAL):
            try:
                if self._in_cell or self._live:
                    self._refresh()
            except Exception as error:
                tell_of_fault("%monitor", error)

    def _refresh(self) -> None:
        """Redraw the output, as a widget while anything runs and as static HTML otherwise."""
        with self._lock:
            snapshot = publisher.snapshot(thorough=False)
            busy = self._in_cell or any(job["state"] == "running" for job in snapshot["jobs"])
            live, remark = (
                busy and not self._closed.is_set(),
                "This is no longer updated. Run %monitor for a live one." * self._closed.is_set(),
            )
            # After a browser reload, only updates to the widget still arrive.
            self._widget.value = markup = render(snapshot, remark)
            if live and not self._live:
                self._display.show(self._bundle())
            elif not live:
                self._display.show(with_text(markup))
            self._live = live

    def _bundle(self) -> dict[str, Any]:
        """Return the widget's MIME bundle, with HTML as a fallback for a notebook that is saved mid-cell."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        return {"application/vnd.jupyter.widget-view+json": view, **with_text(self._widget.value)}

    def close(self) -> None:
        self._closed.set()
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)
        self._refresh()
        self._widget.close()


def with_text(markup: str) -> dict[str, str]:
    """Return a MIME bundle with the HTML and its plain text."""
    return {"text/html": markup, "text/plain": as_text(markup)}


def show(shell: Any) -> None:
    """Show a new monitor, and stop updating the previous one. In a terminal, print the figures once."""
    global _current
    if not hasattr(shell, "kernel"):
        return print(as_text(render(publisher.snapshot())))
    close()
    _current = Monitor(shell)


def close() -> None:
    """Stop updating the latest monitor, if there is one."""
    global _current
    if _current:
        _current.close()
        _current = None
