"""The matplotlib backend of a worker. Like the inline backend, it displays figures and then closes them."""

import traceback
import warnings
from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from parallel_magics.errors import LostChangeWarning
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.output.displays import display


def _show_all() -> None:
    """Display each open figure that is not empty, if the notebook shows figures, and close them all."""
    from matplotlib import pyplot

    capture.flush_figures = None
    try:
        for figure in map(pyplot.figure, pyplot.get_fignums()) if capture.shows_figures else ():
            if figure.axes or figure.artists or figure.images or figure.lines or figure.texts:
                display(figure)
    finally:
        pyplot.close("all")


def _show_leftovers() -> None:
    """Display the figures that an item left open, with a warning if it drew on an implicit current figure."""
    from matplotlib import pyplot

    if any(getattr(pyplot.figure(number).canvas.manager, "implicit", False) for number in pyplot.get_fignums()):
        advice = "Make a figure in each item, or pass the notebook's axes with ax=."
        text = f"Each item drew on a figure in its worker, and not on the notebook's current figure. {advice}"
        warnings.showwarning(text, LostChangeWarning, "matplotlib.pyplot", 0)
    _show_all()


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    """Displays a worker's figures, when they are shown or their item ends."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        capture.flush_figures = _show_leftovers
        self.implicit = any(frame.f_code.co_name == "gcf" for frame, _ in traceback.walk_stack(None))

    def show(self) -> None:
        """Do nothing: a figure that is left open is displayed when its item ends."""

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        """Handle `plt.show()`: display and close the open figures, if the notebook shows figures."""
        if capture.shows_figures:
            _show_all()


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    """The canvas class that matplotlib looks up in a backend's module."""

    manager_class = FigureManager
