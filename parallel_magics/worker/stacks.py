"""A worker's stack, in a file that the kernel can read while the worker is stuck, and after its death.

The courier writes a sample ten times a second, which is all that SIGKILL leaves. While C code holds the GIL
there are no samples; then a signal makes `faulthandler` append a dump, as a crash does.
"""

import faulthandler
import itertools
import os
import pickle
import re
import signal
import sys
import threading
import time
from typing import NamedTuple, NoReturn

from parallel_magics import system
from parallel_magics.worker import lanes

_DUMPS = 32 << 10  # where they begin; the sample lies before
_DEPTH = 60
_OURS = os.path.join(os.path.dirname(system.__file__), "")
_ENTRY_POINTS = tuple(os.path.join(_OURS, "worker", name) for name in ("main.py", "reports.py"))


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Sample(NamedTuple):
    taken: float  # by the monotonic clock, which processes share
    item: int
    frames: list[Frame]


def _theirs(frames: list[Frame]) -> list[Frame]:
    inner = itertools.takewhile(lambda frame: frame.file not in _ENTRY_POINTS, frames)
    return [frame for frame in inner if not frame.file.startswith(_OURS)]


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape", "replace")


class Stacks:
    """Both sides hold the same open file, and so share its position. Frames are listed innermost first."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def record(self) -> None:
        """In the worker, from now on."""
        self.forget_dumps()
        faulthandler.enable(self._fd, all_threads=False)
        faulthandler.register(signal.SIGTERM, self._fd, all_threads=False, chain=True)
        faulthandler.register(system.STACK_SIGNAL, self._fd, all_threads=True)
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

    @staticmethod
    def shield_main_thread() -> None:
        """Leave the signal to the courier: on this thread it would cut a system call short."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [system.STACK_SIGNAL])

    def take_sample(self, item: int) -> None:
        frame, frames = sys._current_frames().get(threading.main_thread().ident or 0), list[Frame]()
        while frame and len(frames) < _DEPTH:
            frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        data = pickle.dumps(Sample(time.monotonic(), item, _theirs(frames)))
        os.pwrite(self._fd, data[: _DUMPS - lanes.SIZE], lanes.SIZE)

    def sample(self) -> Sample | None:
        try:
            sample: Sample = pickle.loads(os.pread(self._fd, _DUMPS - lanes.SIZE, lanes.SIZE))
        except Exception:  # there is none yet, or it is half written
            return None
        return sample

    def forget_dumps(self) -> None:
        os.ftruncate(self._fd, _DUMPS)
        os.lseek(self._fd, _DUMPS, os.SEEK_SET)

    def dump(self, whole: bool) -> list[Frame] | None:
        """The stack in the last dump, if any; with `whole`, once it is written. The main thread comes last."""
        text = os.pread(self._fd, 1 << 20, _DUMPS).decode(errors="replace").rpartition("most recent call first")[2]
        found = re.findall(r'File "(.*)", line (\d+) in (.*)\n', text)
        frames = [Frame(_unescaped(file), int(line), _unescaped(name)) for file, line, name in found]
        ends = "  ...\n" in text or any(frame.file == _ENTRY_POINTS[0] for frame in frames)
        return _theirs(frames) if frames and (ends or not whole) else None
