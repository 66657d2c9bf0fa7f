"""The kernel's end of the launcher and of each worker process."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.lanes import Lanes
from parallel_magics.worker.messages import Launch
from parallel_magics.worker.settings import worker_variables

START_METHOD_VARIABLE = "PARALLEL_MAGICS_START_METHOD"
_FORK_SAFE = ("numpy", "pandas", "torch")  # importing these, with one thread, starts no other and no GPU
_BOOT = """import gc, sys
gc.disable()
sys.path[:] = sys.argv[2:]
from parallel_magics.worker.launcher import serve
serve(int(sys.argv[1]))"""
_serials = itertools.count()


def start_method() -> str:
    method = os.environ.get(START_METHOD_VARIABLE, "").strip().lower() or system.default_start_method()
    if method not in ("forkserver", "spawn"):
        raise ValueError(f"{START_METHOD_VARIABLE} must be forkserver or spawn, not {method!r}")
    return method


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    with suppress(ValueError):
        return signal.Signals(-code).name
    return f"signal {-code}"


class Launcher:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._log = Segment(system.nameless_file())
        # One hash seed, so that spawned workers agree on the order of a set, as forked ones do.
        environment = {b"PYTHONHASHSEED": b"1"} | dict(os.environb) | worker_variables(threads=1)
        home = os.path.dirname(os.path.dirname(system.__file__))
        path = [*(entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)), home]
        flags = ["-O"] * sys.flags.optimize + ["-X", f"utf8={sys.flags.utf8_mode}", "-X", "parallel_magics_launcher"]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, str(theirs.fileno()), *path],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log.fd,
                start_new_session=True,
            )
        ours.setblocking(False)
        self.channel = Channel(ours)

    def last_words(self) -> str:
        """The end of what it, or a worker that was starting, wrote to stderr."""
        assert self._log.fd is not None
        text = os.pread(self._log.fd, 2000, max(0, os.fstat(self._log.fd).st_size - 2000))
        return "\n".join(text.decode(errors="replace").splitlines()[-5:])

    def stop(self) -> None:
        self.channel.close()
        self._process.kill()
        self._process.wait()


class WorkerProcess:
    def __init__(self, index: int, launcher: Launcher, libraries: Collection[str]) -> None:
        self.index, self.serial = index, next(_serials)
        self.pid: int | None = None  # until it says hello
        self.done = 0
        self.closed: list[int] = []  # jobs that have ended, which it learns with its next chunk
        self.shares: dict[int, int] = {}  # for each job that it has open, how many parcels it has been sent
        request = Launch(self.serial, start_method(), tuple(name for name in _FORK_SAFE if name in libraries))
        try:
            ours, theirs = socket.socketpair()
            life, self._lifeline = map(Segment, os.pipe())
            lanes = system.nameless_file()
            descriptors = [Segment(theirs.detach()), life, Segment(lanes)]
            self.lanes = Lanes(lanes)
        except OSError as error:
            raise ParallelError(f"Worker {index} cannot start: {error}. Ask for fewer workers.") from None
        ours.setblocking(False)
        self.channel = Channel(ours)
        launcher.channel.send(request, descriptors)

    def signal(self, number: signal.Signals) -> None:
        if self.pid:
            system.signal_group(self.pid, number)

    def disown(self) -> None:
        """Close our descriptors. Once no process holds the lifeline, the worker and its children die."""
        self.channel.close()
        if self._lifeline.fd is not None:
            os.close(self._lifeline.detach())

    def crash_frames(self) -> list[tuple[str, int, str]]:
        """The file, line and function of each frame of a crash that is not ours, innermost first."""
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', self.lanes.crash_stack())
        ours = os.path.dirname(system.__file__)
        theirs = itertools.takewhile(lambda frame: not frame[0].startswith(ours), frames)
        return [(file, int(line), function) for file, line, function in theirs]
