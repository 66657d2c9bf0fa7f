"""pandas frames and options."""

import sys
from typing import Any


def overwrite(frame: Any, new: Any) -> None:
    """Give a frame or series the content of `new`, as pandas does for `inplace=True`."""
    frame._update_inplace(new)
    frame.attrs = new.attrs
    if frame.ndim == 1:
        frame.name = new.name


def blocks(frame: Any) -> list[Any]:
    """The arrays that hold its cells. Each row of one that has two axes is a column."""
    return [block.values for block in frame._mgr.blocks]


def reduce_copy(frame: Any) -> Any:
    """A recipe that shares no array with the frame."""
    copy = frame.copy(deep=True)
    if type(copy) is not type(frame):  # a subclass that does not say how to make its like
        copy.__class__ = type(frame)
    return copy.__reduce_ex__(5)


def options() -> dict[str, Any]:
    """The options that shape results and printing. `get_option` would take a millisecond for them."""
    found = {}
    everything = sys.modules["pandas._config.config"]._global_config
    groups = [(name, everything[name]) for name in ("display", "mode", "compute", "future")]
    for prefix, group in groups:
        for name, value in group.items():
            if type(value) is dict:
                groups.append((f"{prefix}.{name}", value))
            else:
                found[f"{prefix}.{name}"] = value
    return found
