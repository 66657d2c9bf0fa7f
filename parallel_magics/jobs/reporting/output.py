"""Shows the workers' output in the cell that started them, in the order of the items."""

import functools
import logging
import math
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from parallel_magics.errors import ParallelWarning
from parallel_magics.transfer.origin import module_dict
from parallel_magics.worker.messages import LATER, OutputEvent
from parallel_magics.worker.output import displays
from parallel_magics.worker.output.capture import handlers_left, weight

LIMIT = 2_000_000  # characters
_MOST_FLUSHES = 500  # each takes a kernel about half a millisecond
_STREAMS = ("stdout", "stderr")

is_relayed = False  # True in a background cell's process, whose output the kernel shows

Pending = defaultdict[int, deque[OutputEvent]]  # output that is not shown yet, by item


def shell() -> Any:
    """Return the running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def publisher_of_displays() -> Any:
    """Return the object whose `publish` and `clear_output` show rich output, or None outside IPython."""
    return displays if is_relayed else getattr(shell(), "display_pub", None)


def is_terminal(stream: Any) -> bool:
    """Return whether the stream is a terminal. A user's own stream may lack `isatty`."""
    return hasattr(stream, "isatty") and bool(stream.isatty())


def output_limit() -> float:
    """Return the most characters of output to show. A file or a buffer has no limit, since it is the user's data."""
    for_screen = type(sys.stdout).__module__.startswith("ipykernel") or is_terminal(sys.stdout)
    return LIMIT if for_screen else math.inf


class Output:
    """Keeps what items have printed, displayed, warned and logged, and shows it when their turn comes."""

    def __init__(self, limit: float, pending: Pending | None = None) -> None:
        self.pending: Pending = defaultdict(deque) if pending is None else pending
        # `_room` is how many more characters may be shown.
        self._room, self._flushes = limit, 0
        self._warned: set[object] = set()
        self._live: list[OutputEvent] = []  # the text that the earliest running item has shown

    def add(self, events: Iterable[OutputEvent]) -> None:
        """Queue events under their items, to be shown when each item's turn comes."""
        for event in events:
            self.pending[event.item].append(event)

    def show_before(self, stop: float) -> None:
        """Show the pending output of all items before `stop`, in order."""
        for item in sorted(item for item in self.pending if item < stop):
            self.show_item(item)

    def show_live(self, item: int, offset: float, text_only: bool) -> None:
        """Show what an item that still runs has written so far."""
        if self._live and self._live[0].item != item:
            self._live = []
        events = self.pending[item]
        while events and events[0].offset <= offset and (events[0].kind in _STREAMS or not text_only):
            self._live += [events[0]] * (events[0].kind in _STREAMS and self._room >= 0)
            self._show(events.popleft())
        if not events:
            del self.pending[item]

    def expect_again(self, item: int) -> None:
        """Prepare for an item to run a second time, by hiding a repeat of the text that it has already shown."""
        for name in _STREAMS:
            if text := "".join(each.content for each in self._live if each.item == item and each.kind == name):
                with suppress(AttributeError):
                    _skip(getattr(sys, name), text)

    def show_item(self, item: int, offset: float = math.inf) -> None:
        """Show what an item wrote before it had produced more than `offset` values."""
        events = self.pending.get(item)
        while events and events[0].offset <= offset:
            self._show(events.popleft())
        if events is not None and not events:
            del self.pending[item]

    def _show(self, event: OutputEvent) -> None:
        """Write one event. A kernel buffers stdout and stderr separately, so flush them to keep the order."""
        keeps_order = event.kind in ("stderr", "warning", "log") and self._flushes < _MOST_FLUSHES
        if keeps_order:
            self._flushes += 1
            _flush(sys.stdout)
        self._write(event)
        if keeps_order:
            _flush(sys.stderr)

    def _write(self, event: OutputEvent) -> None:
        """Send one event to its destination. Past the output limit, only logs and deferred calls go through."""
        kind, content = event.kind, event.content
        if kind == "log":
            _log(*content)
        elif kind == LATER:
            content()
        elif self._room >= 0:
            if kind in _STREAMS:
                if (stream := getattr(sys, kind)) is not None:
                    stream.write(content if len(content) <= self._room else content[: int(self._room)])
            elif kind == "warning":
                self._warn(*content)
            else:
                _display(kind, content)
            self._room -= weight(kind, content)
            if self._room < 0:
                note = f"Output was cut at item {event.item}, after {LIMIT:,} characters. The work goes on."
                print(f"\n{note}", file=sys.stderr)

    def _warn(self, text: str, lineage: list[tuple[str, str]], filename: str, lineno: int) -> None:
        """Show a worker's warning, as the first class in its `lineage` that this process has."""
        classes = (getattr(sys.modules.get(module), name, None) for module, name in lineage)
        category = next(cls for cls in classes if isinstance(cls, type))
        always = any(action == "always" and issubclass(category, cls) for action, _, cls, _, _ in warnings.filters)
        if always:
            warnings.showwarning(text, category, filename, lineno)
        elif (text, category, filename, lineno) not in self._warned:  # once in total, not once per worker
            self._warned.add((text, category, filename, lineno))
            show = warnings.showwarning if issubclass(category, ParallelWarning) else _warn_once
            show(text, category, filename, lineno)


def _warn_once(text: str, category: type[Warning], filename: str, lineno: int) -> None:
    """Show a worker's warning, unless Python has already shown it for an item that ran in the kernel."""
    home = module_dict(sys.modules.get(_module_name(filename)))
    registry = home.setdefault("__warningregistry__", {})
    with suppress(Exception):
        warnings.warn_explicit(text, category, filename, lineno, home.get("__name__"), registry)
    if (text, category, lineno) not in registry:  # the item has had other filters than the kernel
        warnings.showwarning(text, category, filename, lineno)


@functools.lru_cache(maxsize=256)
def _module_name(filename: str) -> str:
    """Return the name of the module that has this file, or `__main__` if it is a cell's or is not imported."""
    modules = list(sys.modules.items())
    return next((name for name, each in modules if module_dict(each).get("__file__") == filename), "__main__")


def _flush(stream: Any) -> None:
    if stream is not None:
        stream.flush()


def _skip(stream: Any, shown: str) -> None:
    """Have the stream drop what is written to it next, for as long as that repeats `shown`."""
    position, own = 0, vars(stream).get("write")

    def write(text: str) -> int:
        nonlocal position
        count = min(len(text), len(shown) - position)
        repeats = shown.startswith(text[:count], position)
        position += count
        if not repeats or position == len(shown):
            vars(stream).update(write=own) if own else vars(stream).pop("write", None)
            stream.write(text[count:] if repeats else text)
        return len(text)

    stream.write = write


def _log(logger: str, fields: dict[str, Any]) -> None:
    """Pass a worker's log record to the logger of that name in this process."""
    if fields["name"] == "root" and not logging.root.handlers:
        logging.basicConfig()  # as `logging.warning` does
    record, target = logging.makeLogRecord(fields), logging.getLogger(logger)
    for handler in handlers_left(logger, fields) if not target.disabled and target.filter(record) else ():
        if record.levelno >= handler.level:
            handler.handle(record)


def _display(kind: str, content: Any) -> None:
    """Repeat a worker's `display` or `clear_output` call. Outside IPython, print a display's plain text."""
    if publisher := publisher_of_displays():
        sys.stdout.flush()
        if kind == "clear":
            publisher.clear_output(content)
        else:
            publisher.publish(content[0], content[1], **content[2])
    elif kind == "display":
        print(content[0].get("text/plain", ""))
