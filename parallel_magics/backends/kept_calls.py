"""Saves items to the store (`keep`) when they run in the job's own thread."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any

from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping
from parallel_magics.transfer.generators import GLOBAL_SOURCES, is_seeded
from parallel_magics.worker import accesses
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.cached_reads import CachedReads
from parallel_magics.worker.environment import rng
from parallel_magics.worker.messages import OutputEvent, Trace


class _Copying:
    """A wrapper for stdout or stderr that also records each write as an output event."""

    def __init__(self, name: str, index: int, events: list[OutputEvent]) -> None:
        self._stream, self._name, self._index, self._events = getattr(sys, name), name, index, events

    def write(self, text: str) -> Any:
        self._events.append(OutputEvent(self._index, 0, self._name, text))
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_STAMPED = Use.READ, Use.LIST, Use.APPEND


class UsageListener:
    """Records which files and environment variables an item uses in the kernel, as events for the store."""

    def __init__(self, emit: Callable[[str, object], object], cached_reads: CachedReads) -> None:
        self._emit, self._cached_reads = emit, cached_reads

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> None:
        """Record a use of a path, with the file's stamp if the use reads it or appends. Opening a folder is ignored."""
        if use is not Use.READ or not os.path.isdir(path):
            self._emit(Trace.PATH, content := (path, use, accesses.stamp(path, use) if use in _STAMPED else None))
            if use < Use.REPLACE:
                self._cached_reads.note(Trace.PATH, content)

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Record that an environment variable was read."""
        if not is_set:
            self._emit(Trace.VARIABLE, content := (name, None, by_user))
            self._cached_reads.note(Trace.VARIABLE, content)


def _generators(keeping: Keeping) -> list[rng.Generator]:
    """Return the generators from which an item may draw: those of the imported libraries, and the job's own."""
    return [*map(rng.global_generator, GLOBAL_SOURCES.keys() & sys.modules.keys()), *keeping.generators]


def around(
    work: Callable[[Any], Any], keeping: Keeping, packet: Packet, index: int, has_seed: bool
) -> Callable[[Any], Any]:
    """Wrap `work` so that the item's result and output are saved to the store.

    The output also shows at once, since the user may be in the debugger. Unless the job has a `seed`, an item that
    draws from a seeded generator is not saved: to skip it next time would change the numbers that later items get.
    """

    def kept(item: Any) -> Any:
        events, before = list[OutputEvent](), [(each, repr(each.state())) for each in _generators(keeping)]
        with redirect_stdout(_Copying("stdout", index, events)), redirect_stderr(_Copying("stderr", index, events)):
            listening = accesses.current.set(
                UsageListener(lambda kind, what: events.append(OutputEvent(index, 0, kind, what)), keeping.cached_reads)
            )
            try:
                result = work(item)
            finally:
                accesses.current.reset(listening)
        drawn = [each.source for each, state in before if repr(each.state()) != state]
        if has_seed or not any(map(is_seeded, drawn)):
            keeping.put(packet, index, FinishedItem(values=[result], events=events, drawn=["the kernel"] * bool(drawn)))
        else:
            keeping.leave_out(index, "in the kernel, later items would repeat its seeded draws. Pass seed=N")
        return result

    return kept
