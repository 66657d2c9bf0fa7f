"""The file in which one process publishes its own state.

The start of the file is memory-mapped, so a write costs no system call and a reader needs nothing from the writer.
"""

import json
import os
import time
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.telemetry.lanes import LANES, Lane
from parallel_magics.telemetry.stacks import DUMPS, SAMPLE, Stacks
from parallel_magics.telemetry.text import ITEM_LENGTH

# The positions of the page's 64-bit fields, which follow those of its lanes.
_ACTIVE, _DONE, _SINCE, _ITEM, _LENGTH, _RESTARTED, _PID = range(8 * LANES, 8 * LANES + 7)
_TEXT = 256  # the offset in bytes of the current item's description
_FIGURES = _TEXT + 4 * ITEM_LENGTH  # the offset of the JSON from `write_figures`, and the size of the mapped part


class Page:
    """Where a process says what it is doing, for others to read even when it is stuck or dead."""

    def __init__(self, fd: int) -> None:
        """Map the file, and take ownership of its descriptor."""
        self.fd = fd
        try:
            if not os.fstat(fd).st_size:
                system.files.write_at(fd, bytes(DUMPS), 0)  # a full disk must show now, not as SIGBUS later
            self._use(system.files.map_shared(fd, _FIGURES))
        except BaseException:
            self.close()
            raise
        self.stacks = Stacks(fd)

    def _use(self, head: memoryview) -> None:
        """Read and write the page's fields and lanes in this memory from now on."""
        self._bytes, self._cells = head, head.cast("q")
        self.lanes = [Lane(self._cells[8 * lane : 8 * lane + 8]) for lane in range(LANES)]

    def let_go(self) -> None:
        """Close and unmap the file, keeping a copy of the mapped part.

        A traceback may keep this object alive, and Windows cannot remove a mapped file.
        """
        self.close()
        self._use(memoryview(bytearray(self._bytes)))

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        self.stacks = Stacks(-1)  # the descriptor's number may soon be reused
        if fd >= 0:
            os.close(fd)

    def announce(self) -> None:
        """Record this process's pid on the page, so that the monitor can find the process and measure it."""
        self._cells[_PID] = os.getpid()

    @property
    def pid(self) -> int | None:
        return self._cells[_PID] or None

    def activate(self, lane: int | None) -> None:
        """Record which lane is active, or None when idle. The kernel marks lane 0 as active while a cell runs."""
        self._cells[_ACTIVE], self._cells[_SINCE] = 0 if lane is None else lane + 1, time.perf_counter_ns()
        self._cells[_ITEM] = -1

    @property
    def active(self) -> Lane | None:
        """The lane of the chunk that the process is working on, or None if it is idle."""
        number = self._cells[_ACTIVE]
        return self.lanes[number - 1] if number else None

    @property
    def done(self) -> int:
        """The number of items, or a loader's batches, that the process has finished."""
        return self._cells[_DONE]

    def count(self, items: int) -> None:
        """Add to the number of finished items."""
        self._cells[_DONE] += items

    def begin_item(self, index: int, text: str) -> None:
        """Record the current item's index, description and start time, for the monitor and for error messages."""
        data, cells = text[:ITEM_LENGTH].encode(errors="replace"), self._cells
        self._bytes[_TEXT : _TEXT + len(data)] = data
        cells[_LENGTH], cells[_ITEM], cells[_SINCE] = len(data), index, time.perf_counter_ns()

    @property
    def described(self) -> int:
        """The index of the item that `text` and `since` refer to. Within a block of quick items, it lags behind."""
        return self._cells[_ITEM]

    @property
    def text(self) -> str:
        """The description of the item that was last recorded by `begin_item`."""
        return str(self._bytes[_TEXT : _TEXT + self._cells[_LENGTH]], errors="replace")

    @property
    def since(self) -> float:
        """When the last `begin_item` or `activate` was called, by `perf_counter`."""
        return self._cells[_SINCE] / 1e9

    def mark_restart(self) -> None:
        """Record that this worker is being killed on purpose, so that its item is not blamed."""
        self._cells[_RESTARTED] = 1

    @property
    def restarted(self) -> bool:
        return bool(self._cells[_RESTARTED])

    def write_figures(self, figures: dict[str, Any]) -> None:
        """Publish the process's own measurements, such as its GPU memory, as JSON."""
        with suppress(OSError):
            system.files.write_at(self.fd, f"{json.dumps(figures)}\n".encode()[: SAMPLE - _FIGURES], _FIGURES)

    def figures(self) -> dict[str, Any]:
        """Return what `write_figures` last wrote, or an empty dict."""
        try:
            line = system.files.read_at(self.fd, SAMPLE - _FIGURES, _FIGURES).partition(b"\n")[0]
            return dict(json.loads(line)) if line[:1] == b"{" else {}
        except (OSError, ValueError):  # closed meanwhile, or half written
            return {}
