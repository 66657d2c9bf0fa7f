"""Cell outputs that are updated in place: a progress bar, `%monitor`, a background cell's output.

A reloaded page no longer knows which output an update is for. So each output carries its own id, by which the
JupyterLab extension finds it. The latest version of each is kept, for a page that was closed at the time.
"""

import uuid
from typing import Any

from parallel_magics.jobs.reporting import output

_MOST_KEPT = 50

latest: dict[str, dict[str, Any]] = {}  # the latest version of each display, by its id, the oldest first


def has_front_end() -> bool:
    """Return whether outputs can be updated in place, which a terminal does not allow."""
    return output.is_relayed or hasattr(output.shell(), "kernel")


class LiveDisplay:
    """One output that can be replaced, also from another thread and after its cell has ended."""

    def __init__(self, cell_id: str | None = None) -> None:
        """Create a display. With `cell_id`, a page can add it to its cell if the notebook was saved without it."""
        self.id, self._cell_id, self._version = uuid.uuid4().hex, cell_id, 0

    def show(self, data: dict[str, Any], **facts: Any) -> None:
        """Show or update the output. `data` has the content by MIME type; `facts` go to the JupyterLab extension."""
        self._version += 1
        facts |= {"display": self.id, "version": self._version}
        latest.pop(self.id, None)
        latest[self.id] = {"cell": self._cell_id, "data": data, "facts": facts}
        for key in [key for key, each in list(latest.items()) if not each["cell"]][:-_MOST_KEPT]:
            latest.pop(key, None)
        publish = output.publisher_of_displays().publish
        publish(data, {"parallel_magics": facts}, transient={"display_id": self.id}, update=self._version > 1)


def forget_cell(cell_id: str | None) -> None:
    """Forget the displays of a cell that runs again, so that its earlier outputs do not come back."""
    for key, each in list(latest.items()) if cell_id else ():
        if each["cell"] == cell_id:
            del latest[key]
