"""IPython's `display` for a process that has no shell."""

import base64
import builtins
import functools
import io
from typing import Any

from parallel_magics.transfer.adapters import ipython_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.output.capture import capture


def install() -> None:
    """Make `display` a built-in, and replace IPython's display functions with ours once they are imported."""
    vars(builtins)["display"] = display  # as in a kernel
    for name in ipython_.DISPLAY_MODULES:
        importer.when_imported(name, _redirect)


def _redirect(module: Any) -> None:
    """Replace the display functions in one of IPython's modules with ours."""
    if "clear_output" in vars(module):
        module.display, module.publish_display_data, module.clear_output = display, publish, clear_output


@functools.cache
def _formatter() -> Any:
    from IPython.core.formatters import DisplayFormatter

    formatter = DisplayFormatter()
    formatter.active_types = formatter.format_types
    return formatter


def _format(obj: Any, include: Any, exclude: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an object's display data by MIME type, and its metadata."""
    if isinstance(obj, loaded("matplotlib.figure", "Figure")):
        image = io.BytesIO()
        obj.savefig(image, format="png", bbox_inches="tight", dpi=obj.dpi)
        return {"text/plain": repr(obj), "image/png": base64.b64encode(image.getvalue()).decode()}, {}
    data, metadata = _formatter().format(obj, include, exclude)
    return data, metadata


def display(
    *objects: Any,
    include: Any = None,
    exclude: Any = None,
    metadata: dict[str, Any] | None = None,
    transient: dict[str, Any] | None = None,
    display_id: str | bool | None = None,
    raw: bool = False,
    clear: bool = False,
    update: bool = False,
) -> Any:
    """Record objects for the kernel to display. This replaces `IPython.display.display`."""
    handle = None
    if display_id:
        from IPython.display import DisplayHandle

        handle = DisplayHandle(None if display_id is True else display_id)
        transient = {**(transient or {}), "display_id": handle.display_id}
    if clear:
        clear_output(wait=True)
    for obj in objects:
        data, own = (obj, {}) if raw else _format(obj, include, exclude)
        if data:
            publish(data, own | (metadata or {}), transient=transient, update=update)
    return handle


def publish(data: dict[str, Any], metadata: dict[str, Any] | None = None, **options: Any) -> None:
    """Record formatted display data for the kernel. This replaces IPython's `publish_display_data`."""
    capture.emit("display", (data, metadata, {name: value for name, value in options.items() if value}))


def clear_output(wait: bool = False) -> None:
    capture.emit("clear", wait)
