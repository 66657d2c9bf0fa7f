"""The matplotlib back end of a worker. Like the inline one, it displays figures and then closes them."""

from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from parallel_magics.worker.capture import capture
from parallel_magics.worker.displays import display


def _show_all() -> None:
    from matplotlib import pyplot

    capture.flush_figures = None
    try:
        for figure in map(pyplot.figure, pyplot.get_fignums()) if capture.shows_figures else ():
            if figure.axes or figure.artists or figure.images or figure.lines or figure.texts:
                display(figure)
    finally:
        pyplot.close("all")


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        capture.flush_figures = _show_all

    def show(self) -> None:
        """A figure that is left open shows when its item ends."""

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        if capture.shows_figures:
            _show_all()


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    manager_class = FigureManager
