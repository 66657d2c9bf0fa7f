"""A process's stack, in a file that others can read while it is stuck, and after its death.

A worker's courier writes a sample ten times a second, which is all that SIGKILL leaves. While C code holds the
GIL there are no samples; then a signal makes `faulthandler` append a dump, as a crash does.
"""

import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

from parallel_magics import system

SAMPLE, DUMPS = 6 << 10, 32 << 10  # where they begin in the file
_DEPTH = 60
_FRESH = 0.3  # an older sample means that C code holds the GIL
_DUMP_SECONDS = 0.2
_OURS = os.path.join(os.path.dirname(system.__file__), "")
_ENTRY_POINTS = (f"{_OURS}worker/main.py", f"{_OURS}worker/reports.py", "IPython/core/interactiveshell.py")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Sample(NamedTuple):
    taken: float  # by the monotonic clock, which processes share
    item: int
    frames: list[Frame]


def _begins_a_child(frame: Frame) -> bool:
    """Below it, a forked worker of a stock loader has the kernel's frames."""
    return frame.function == "_worker_loop"


def _theirs(frames: list[Frame]) -> list[Frame]:
    for depth, frame in enumerate(frames):
        if frame.file.endswith(_ENTRY_POINTS) or _begins_a_child(frame):
            frames = frames[:depth]
            break
        if frame.file.endswith("ipykernel/kernelapp.py"):  # no cell is running
            return []
    return [frame for frame in frames if not frame.file.startswith(_OURS)]


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape", "replace")


class Stacks:
    """Frames are listed innermost first."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def answer_signals(self, thread: threading.Thread | None) -> None:
        """Start a thread of ours, and leave the signal to it: on this one it would cut a system call short."""
        self._forget_dumps()
        faulthandler.register(system.STACK_SIGNAL, self._fd, all_threads=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [system.STACK_SIGNAL])  # a worker inherits the kernel's mask
        if thread:
            thread.start()
            signal.pthread_sigmask(signal.SIG_BLOCK, [system.STACK_SIGNAL])

    def record_deaths(self) -> None:
        faulthandler.enable(self._fd, all_threads=False)
        faulthandler.register(signal.SIGTERM, self._fd, all_threads=False, chain=True)
        leave = os._exit

        def dump_and_leave(status: int) -> NoReturn:
            faulthandler.dump_traceback(self._fd, all_threads=False)
            leave(status)

        def stop_in_child() -> None:
            os._exit = leave
            faulthandler.disable()
            faulthandler.unregister(signal.SIGTERM)

        os._exit = dump_and_leave
        os.register_at_fork(after_in_child=stop_in_child)

    def take_sample(self, item: int) -> None:
        frame, frames = sys._current_frames().get(threading.main_thread().ident or 0), list[Frame]()
        while frame and len(frames) < _DEPTH:
            frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        data = f"{json.dumps(Sample(time.monotonic(), item, _theirs(frames)))}\n".encode()
        with suppress(OSError):
            os.pwrite(self._fd, data[: DUMPS - SAMPLE], SAMPLE)

    def sample(self) -> Sample | None:
        try:
            taken, item, frames = json.loads(os.pread(self._fd, DUMPS - SAMPLE, SAMPLE).partition(b"\n")[0])
            return Sample(taken, item, [Frame(*frame) for frame in frames])
        except (ValueError, TypeError):  # there is none yet, or it is half written
            return None

    def now(self, pid: int | None, item: int) -> list[Frame]:
        """Where the process is, in `item`. It need not cooperate."""
        sample = self.sample()
        if sample and sample.item == item and time.monotonic() - sample.taken < _FRESH:
            return sample.frames
        return (self._ask(pid) or self._ask(pid) or []) if pid else []  # another reader may take the first dump

    def _ask(self, pid: int) -> list[Frame] | None:
        self._forget_dumps()
        with suppress(ProcessLookupError):
            os.kill(pid, system.STACK_SIGNAL)
        deadline = time.monotonic() + _DUMP_SECONDS
        while (frames := self._dump(whole=True)) is None and time.monotonic() < deadline:
            time.sleep(0.002)
        self._forget_dumps()  # so that it is not taken for a crash's
        return frames

    def last(self, item: int) -> tuple[list[Frame], bool]:
        """After its death: the frames, and whether they are from that very moment."""
        if (frames := self._dump(whole=False)) is not None:
            return frames, True
        sample = self.sample()
        return sample.frames if sample and sample.item == item else [], False

    def _forget_dumps(self) -> None:
        os.ftruncate(self._fd, DUMPS)
        os.lseek(self._fd, DUMPS, os.SEEK_SET)

    def _dump(self, whole: bool) -> list[Frame] | None:
        """The stack in the last dump, if any; with `whole`, once it is written. The main thread comes last."""
        tail = os.pread(self._fd, 1 << 18, max(DUMPS, os.fstat(self._fd).st_size - (1 << 18)))
        text = tail.decode(errors="replace").partition("C stack trace")[0].rpartition("most recent call first")[2]
        found = re.findall(r'File "(.*)", line (\d+) in (.*)\n', text)
        frames = [Frame(_unescaped(file), int(line), _unescaped(name)) for file, line, name in found]
        ends = "  ...\n" in text or any(frame.file.endswith((_ENTRY_POINTS[0], "/kernelapp.py")) for frame in frames)
        ends |= any(map(_begins_a_child, frames))
        return _theirs(frames) if frames and (ends or not whole) else None
