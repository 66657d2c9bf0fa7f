"""Keeps a process's stack in a file that others can read while it is stuck, and after its death.

A worker's reporter thread writes a sample ten times a second, which is all that SIGKILL leaves. While C code holds the
GIL there are no samples; then a signal makes `faulthandler` append a dump, as a crash does. Windows has no such signal,
and the last sample has to do.
"""

import faulthandler
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from parallel_magics import system
from parallel_magics.system import collector

SAMPLE, DUMPS = 6 << 10, 32 << 10  # the offsets of the sample and of the dumps in the file
_DEPTH = 60
_FRESH = 0.3  # an older sample means that C code holds the GIL
_DUMP_SECONDS = 0.2
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_WORKER, _KERNEL = os.path.join(_OURS, "worker", "main.py"), os.path.join("ipykernel", "kernelapp.py")
_ENTRY_POINTS = (
    _WORKER,
    os.path.join(_OURS, "worker", "reports.py"),
    os.path.join("IPython", "core", "interactiveshell.py"),
)


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str


class Sample(NamedTuple):
    """A stack, as it was at one moment."""

    taken: float  # by `perf_counter`, which processes share
    item: int
    frames: list[Frame]


def _begins_a_child(frame: Frame) -> bool:
    """Return whether this is torch's worker loop, whose callers are frames that the fork copied from the kernel."""
    return frame.function == "_worker_loop"


def _theirs(frames: list[Frame]) -> list[Frame]:
    """Return the user's part of a stack, without our own frames or those that started the user's code."""
    for depth, frame in enumerate(frames):
        if frame.file.endswith(_ENTRY_POINTS) or _begins_a_child(frame):
            frames = frames[:depth]
            break
        if frame.file.endswith(_KERNEL):  # no cell is running
            return []
    return [frame for frame in frames if not frame.file.startswith(_OURS)]


def of_thread(thread: threading.Thread) -> list[Frame]:
    """Return the user's part of a thread's stack, for the monitor to show where that thread is."""
    return _theirs(_frames(thread))


def _frames(thread: threading.Thread) -> list[Frame]:
    """Return a thread's frames, innermost first.

    Garbage collection is paused, since it would run the user's finalizers while that thread frees its frames.
    """
    with collector.Paused():
        frame, frames = sys._current_frames().get(thread.ident or 0), list[Frame]()
        while frame is not None and len(frames) < _DEPTH:
            frames.append(Frame(file=frame.f_code.co_filename, line=frame.f_lineno or 0, function=frame.f_code.co_name))
            frame = frame.f_back
    return frames


def _unescaped(text: str) -> str:
    """Decode the non-ASCII escapes in a name from `faulthandler`, which leaves real backslashes unescaped."""
    escape = r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"
    return re.sub(escape, lambda found: chr(int(found[1][1:], 16)), text)


class Stacks:
    """Writes and reads the stack of a page's process. Frames are listed innermost first."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def answer_signals(self, thread: threading.Thread | None) -> None:
        """Dump the stack whenever a signal requests it. Start `thread`, if given, to receive those signals."""
        system.processes.dump_on_request(system.files.tail_of(self._fd), thread)

    def record_deaths(self) -> None:
        """Dump the stack when this process crashes, is terminated, or calls `os._exit`."""
        faulthandler.enable(tail := system.files.tail_of(self._fd), all_threads=False)
        system.processes.dump_on_termination(tail)
        leave = os._exit

        def dump_and_leave(status: int) -> NoReturn:
            faulthandler.dump_traceback(tail, all_threads=False)
            leave(status)

        def stop_in_child() -> None:
            os._exit = leave
            faulthandler.disable()

        os._exit = dump_and_leave
        system.processes.on_fork(stop_in_child)

    def take_sample(self, item: int) -> None:
        """Write a sample of the main thread's stack. Failures are ignored, since another sample soon follows."""
        with suppress(Exception):
            sample = Sample(taken=time.perf_counter(), item=item, frames=of_thread(threading.main_thread()))
            data = f"{json.dumps(sample)}\n".encode()
            system.files.write_at(self._fd, data[: DUMPS - SAMPLE], SAMPLE)

    def sample(self) -> Sample | None:
        """Return the sample that `take_sample` last wrote, or None."""
        try:
            taken, item, frames = json.loads(system.files.read_at(self._fd, DUMPS - SAMPLE, SAMPLE).partition(b"\n")[0])
            return Sample(taken=taken, item=item, frames=[Frame(*frame) for frame in frames])
        except (ValueError, TypeError):  # there is none yet, or it is half written
            return None

    def now(self, pid: int | None, item: int) -> list[Frame]:
        """Return the process's current stack while it runs `item`, from a recent sample or else by a signal."""
        sample = self.sample()
        request = system.processes.request_dump
        if sample and sample.item == item and (time.perf_counter() - sample.taken < _FRESH or not request):
            return sample.frames
        if not (pid and request):
            return []
        return self._ask(pid, request) or self._ask(pid, request) or []  # another reader may take the first dump

    def _ask(self, pid: int, request: Callable[[int], None]) -> list[Frame] | None:
        """Signal the process to dump its stack, and return the frames, or None if no dump comes in time."""
        self._forget_dumps()
        request(pid)
        deadline = time.perf_counter() + _DUMP_SECONDS
        while (frames := self._dump(whole=True)) is None and time.perf_counter() < deadline:
            time.sleep(0.002)
        self._forget_dumps()  # so that this dump is not mistaken for a crash's
        return frames

    def last(self, item: int) -> tuple[list[Frame], bool]:
        """Return a dead process's last known frames, and whether they are from the moment of its death."""
        if (frames := self._dump(whole=False)) is not None:
            return frames, True
        sample = self.sample()
        return sample.frames if sample and sample.item == item else [], False

    def _forget_dumps(self) -> None:
        os.ftruncate(self._fd, DUMPS)
        os.lseek(self._fd, DUMPS, os.SEEK_SET)

    def _dump(self, whole: bool) -> list[Frame] | None:
        """Parse the main thread's stack, which comes last, from the latest dump.

        Return None if there is no dump or, with `whole`, if it is not yet completely written.
        """
        tail = system.files.read_at(self._fd, 1 << 18, max(DUMPS, os.fstat(self._fd).st_size - (1 << 18)))
        text = tail.decode(errors="replace").partition("C stack trace")[0].rpartition("most recent call first")[2]
        found = re.findall(r'File "(.*)", line (\d+) in (.*?)\r?\n', text)
        frames = [Frame(file=_unescaped(file), line=int(line), function=_unescaped(name)) for file, line, name in found]
        ends = "  ...\n" in text or any(frame.file.endswith((_WORKER, _KERNEL)) for frame in frames)
        ends |= any(map(_begins_a_child, frames))
        return _theirs(frames) if frames and (ends or not whole) else None
