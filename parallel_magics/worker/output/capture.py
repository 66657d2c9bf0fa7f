"""Records what items print, display, warn and log, for the kernel to show in order."""

import builtins
import codecs
import io
import itertools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, cast

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.worker.messages import TEMPORARIES, TRACES, OutputEvent

_WEIGHTS = {"display": 1000, "warning": 100, "clear": 10}
_HANDLED = "_handled_in_worker"  # the field of a log record that lists the handlers which have had it
_NEVER_CUT = TRACES | {"log", TEMPORARIES}


def weight(kind: str, content: Any) -> int:
    """Return how many characters an event counts towards the output limit.

    Log records count for nothing and are never dropped, because they may be bound for a file.
    """
    return len(content) if kind in ("stdout", "stderr") else _WEIGHTS.get(kind, 0)


class _Descriptor:
    """Redirects descriptor 1 or 2 to a file. A pipe, once full, would block C code that holds the GIL."""

    def __init__(self, name: str, number: int) -> None:
        self.name, self.fd, self.position = name, system.files.nameless(), 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        system.files.redirect(number, self.fd)

    def read(self, end: int) -> str:
        """Return the text that has been written since the last read, up to byte `end`."""
        data = system.files.read_at(self.fd, end - self.position, self.position)
        self.position += len(data)
        return self._decoder.decode(data)

    def empty(self) -> None:
        """Truncate the file, to free the space of output that has been read."""
        if self.position:
            self.position = 0
            os.ftruncate(self.fd, 0)


class _Bytes(io.RawIOBase):
    """The `buffer` of a worker's stdout or stderr."""

    def __init__(self, number: int) -> None:
        self._number = number

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return os.write(self._number, data)


class _CapturedStream(io.TextIOBase):
    """A replacement for `sys.stdout` or `sys.stderr` that records what is written."""

    encoding = "utf-8"

    def __init__(self, name: str, number: int) -> None:
        self.name, self.buffer, self._number, self._pid = f"<{name}>", _Bytes(number), number, os.getpid()
        self._kind = name

    def fileno(self) -> int:
        return self._number

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if os.getpid() != self._pid:  # output from a forked child reaches the worker only through the descriptor
            self.buffer.write(text.encode(errors="replace"))
        elif text:
            capture.emit(self._kind, str(text))
        return len(text)


class _LogHandler(logging.Handler):
    """Records each log record, for the kernel's own handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: value if type(value) in ATOMS else str(value) for name, value in vars(record).items()}
        if record.exc_info and not record.exc_text:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        fields.update(msg=record.getMessage(), args=None, exc_info=None)
        # Handlers that a module adds on import exist in both processes, and only the worker's are to get the record.
        if handled := [key for key, _ in _handlers_for(record.name) if key[0] != "root"]:
            fields[_HANDLED] = handled
        capture.emit("log", (record.name, fields))


def handlers_left(name: str, fields: dict[str, Any]) -> list[logging.Handler]:
    """Return this process's handlers for a record from a worker, except those that the worker has too."""
    found, handled = _handlers_for(name), fields.get(_HANDLED, ())
    if not (found or handled) and name == fields["name"] and logging.lastResort:
        return [logging.lastResort]
    return [handler for key, handler in found if key not in handled]


def _handlers_for(name: str) -> list[tuple[tuple[str, str, str], logging.Handler]]:
    """Return the handlers that get a logger's records, each with a key that is the same in every process."""
    found, logger = [], cast("logging.Logger | None", logging.getLogger(name))
    while logger:
        for each in logger.handlers:
            found.append(((logger.name, type(each).__qualname__, getattr(each, "baseFilename", "")), each))
        logger = logger.parent if logger.propagate else None
    return found


def _show_warning(message: Any, category: type, filename: str, lineno: int, *_: object) -> None:
    """Record a warning for the kernel to show. This replaces `warnings.showwarning`."""
    lineage = [(cls.__module__, cls.__qualname__) for cls in category.__mro__]
    capture.emit("warning", (str(message), lineage, filename, lineno))


def _no_terminal(*_: object, **__: object) -> NoReturn:
    """Raise an error in place of `input()`, which nobody could answer in a worker."""
    raise ParallelError("A worker cannot take input. Ask for it beforehand, or use breakpoint() for the debugger.")


class Capture:
    """Collects all of a worker's output as events, each marked with the item that made it."""

    def __init__(self) -> None:
        self.locate: Callable[[], tuple[int, int]] | None = None  # returns the running item and its count of values
        self.room = 0.0  # characters left before the output limit, beyond which the kernel would cut anyway
        self.shows_figures = False
        self.flush_figures: Callable[[], None] | None = None  # set while figures may be open
        self._events: list[OutputEvent] = []
        self._descriptors: list[_Descriptor] = []
        self._lock = threading.RLock()

    def install(self) -> None:
        """Redirect descriptors 1 and 2, and disable `input()`. Call this once; `reset` installs the Python streams."""
        self._descriptors = [_Descriptor("stdout", 1), _Descriptor("stderr", 2)]
        system.files.unbuffer_c_stdout()
        for file in (sys.stdout, sys.stderr):
            file.reconfigure(write_through=True)  # type: ignore[union-attr]
        self._files = _CapturedStream("stdout", 1), _CapturedStream("stderr", 2)
        builtins.input = _no_terminal
        self._handler = _LogHandler()

    def reset(self) -> None:
        """Undo whatever an earlier job did to the standard files and handlers."""
        sys.stdout, sys.stderr = self._files
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        logging.root.handlers[:] = [self._handler]
        with self._lock:
            self.drain()
            for descriptor in self._descriptors:
                descriptor.empty()

    def emit(self, kind: str, content: object) -> None:
        """Record an event, after any output that is pending on the descriptors."""
        with self._lock:
            self.drain()
            self._record(kind, content)

    def settle(self) -> None:
        """Collect the open figures and unread output of an item that has just ended."""
        if self.flush_figures:
            self.flush_figures()
        self.drain()

    def drain(self) -> bool:
        """Record what has been written directly to descriptors 1 and 2, and return whether there was any."""
        has_found = False
        for descriptor in self._descriptors:
            if os.lseek(descriptor.fd, 0, os.SEEK_END) > descriptor.position:
                with self._lock:
                    self._record(descriptor.name, descriptor.read(os.lseek(descriptor.fd, 0, os.SEEK_END)))
                has_found = True
        return has_found

    def _record(self, kind: str, content: object) -> None:
        """Add an event for the running item. Drop it if no chunk is running, or if the output limit cuts it."""
        if (locate := self.locate) and (self.room >= 0 or kind in _NEVER_CUT):
            self.room -= weight(kind, content)
            self._events.append(OutputEvent(*locate(), kind, content))

    @property
    def has_events(self) -> bool:
        """Whether output is waiting to be sent, which needs a full report and not a brief one."""
        return bool(self._events)

    def take(self) -> list[OutputEvent]:
        """Return the recorded events and forget them, joining an item's consecutive writes to the same stream."""
        with self._lock:
            self.drain()
            events, self._events = self._events, []
        merged = []
        for (item, offset, kind), run in itertools.groupby(events, lambda event: event[:3]):
            if kind in ("stdout", "stderr"):
                merged.append(
                    OutputEvent(item=item, offset=offset, kind=kind, content="".join(event.content for event in run))
                )
            else:
                merged += run
        return merged


capture = Capture()
