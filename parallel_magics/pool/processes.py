"""The kernel's end of the launcher and of each worker process."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress

from parallel_magics import system
from parallel_magics.pool import pages
from parallel_magics.pool.members import Member, Remains
from parallel_magics.telemetry.lanes import UNCLAIMED
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.stillness import Stillness
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import Gpu, Launch
from parallel_magics.worker.settings import worker_variables

START_METHOD_VARIABLE = "PARALLEL_MAGICS_START_METHOD"
OUT_OF_MEMORY = "SIGKILL from the out-of-memory killer"
_FORK_SAFE = ("numpy", "pandas", "torch")  # importing these, with one thread, starts no other and no GPU
_BOOT = """import gc, sys
gc.disable()
sys.path[:] = sys.argv[2:]
from parallel_magics.worker.launcher import serve
serve(int(sys.argv[1]))"""


def start_method() -> str:
    method = os.environ.get(START_METHOD_VARIABLE, "").strip().lower() or system.default_start_method()
    if method not in ("forkserver", "spawn"):
        raise ValueError(f"{START_METHOD_VARIABLE} must be forkserver or spawn, not {method!r}")
    return method


def fork_safe(libraries: Collection[str]) -> list[str]:
    return [name for name in _FORK_SAFE if name in libraries]


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    with suppress(ValueError):
        return signal.Signals(-code).name
    return f"signal {-code}"


class Launcher:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._oom_kills = system.oom_kills()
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
        self.channel, self.pid = Channel(ours), self._process.pid

    def last_words(self) -> str:
        """The end of what it, or a worker that was starting, wrote to stderr."""
        assert self._log.fd is not None
        text = os.pread(self._log.fd, 2000, max(0, os.fstat(self._log.fd).st_size - 2000))
        return "\n".join(text.decode(errors="replace").splitlines()[-5:])

    def explain_exit(self, code: int) -> str:
        """The system only counts the out-of-memory killer's victims, so each is put down to one death."""
        if code != -signal.SIGKILL or system.oom_kills() <= self._oom_kills:
            return _describe_exit(code)
        self._oom_kills += 1
        return OUT_OF_MEMORY

    def forget_oom_kills(self) -> None:
        """No worker has died of those so far."""
        self._oom_kills = system.oom_kills()

    def stop(self) -> None:
        self.channel.close()
        self._process.kill()
        self._process.wait()


class WorkerProcess(Member):
    page: Page

    def __init__(self, index: int, launcher: Launcher, preload: Collection[str], gpu: Gpu | None) -> None:
        super().__init__(index, gpu)
        self._stillness, self._launcher_pid = Stillness(), launcher.pid
        request = Launch(self.serial, start_method(), tuple(preload), index, gpu)
        ours, theirs = socket.socketpair()
        life, self._lifeline = map(Segment, os.pipe())
        self.page = pages.new_page(str(self.serial))
        self.lanes = self.page.lanes
        descriptors = [Segment(theirs.detach()), life, Segment(os.dup(self.page.fd))]
        ours.setblocking(False)
        self.channel = Channel(ours)
        launcher.channel.send(request, descriptors)

    def signal(self, number: signal.Signals) -> None:
        if self.pid:
            system.signal_group(self.pid, number)

    def disown(self) -> None:
        """Close our descriptors. Once no process holds the lifeline, the worker and its children die."""
        self.channel.close()
        self.page.close()
        if self._lifeline.fd is not None:
            os.close(self._lifeline.detach())

    def stack(self, item: int) -> list[Frame]:
        return self.page.stacks.now(self.pid, item)

    def assign(self, lane: int, job: int, stop: int) -> None:
        self.lanes[lane].reset(job, stop)

    def trim(self, lane: int, limit: int) -> int:
        return self.lanes[lane].trim(limit)

    def note_expiry(self, lane: int) -> None:
        self.expiry = self.stack(self.lanes[lane].running)

    def interrupt(self, lane: int) -> None:
        self.lanes[lane].cancel()
        if self.lanes[lane].running != UNCLAIMED:
            self.signal(signal.SIGINT)

    def kill(self) -> None:
        self.page.mark_restart()
        self.signal(signal.SIGKILL)

    def stalled_for(self, position: object, usual: float) -> float | None:
        return self._stillness.stalled_for(self.pid or self._launcher_pid, position, usual)

    def remains(self, lane: int) -> Remains:
        if self.page.restarted:
            return Remains(on_purpose=True)
        return Remains(
            False, *self.lanes[lane].blame(), *self.page.stacks.last(self.lanes[lane].running), self.page.since
        )
