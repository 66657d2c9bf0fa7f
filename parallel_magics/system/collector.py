"""Uses of the garbage collector: pausing it, sparing it work, and finding open files through it."""

import gc
import io
import itertools
import math
import sys
import time
from contextlib import suppress
from types import FrameType

_aged_at = -math.inf  # when `age_objects` last did its work


class Paused:
    """A context manager that switches the garbage collector off.

    Creating millions of objects that all stay alive would trigger collections that take most of the time.
    """

    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        if self._was_on:  # otherwise leave it alone: another thread may just have switched it back on
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            gc.enable()


def age_objects() -> None:
    """Move all objects to the oldest generation, without looking at any, unless the user has frozen some.

    A new container of millions is otherwise searched by the next young collections, which our own objects bring on.
    This puts off the collection of young garbage, so it is done at most once a minute.
    """
    global _aged_at
    if time.perf_counter() > _aged_at + 60 and not gc.get_freeze_count():
        _aged_at = time.perf_counter()
        gc.freeze()
        gc.unfreeze()


def flush_open_files() -> None:
    """Flush every file that any object holds open, in a process that will end without closing them."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    for file in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        with suppress(Exception):  # it may be closed, or of any class
            if file.writable():
                file.flush()


def frames_of(thread: int) -> list[FrameType]:
    """Return another thread's frames, innermost first, or an empty list if it has ended.

    Before Python 3.12, a collection could run finalizers in the middle of the walk, let that thread free its frames,
    and so crash the process.
    """
    with Paused():
        frame, frames = sys._current_frames().get(thread), list[FrameType]()
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames
