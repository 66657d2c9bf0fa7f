"""The kernel's handle on each local worker process."""

import os
from collections.abc import Collection

from parallel_magics import system
from parallel_magics.pool import pages
from parallel_magics.pool.members import Member, Remains
from parallel_magics.telemetry.lanes import UNCLAIMED
from parallel_magics.telemetry.page import Page
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.stalls import StallDetector
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import Gpu, Launch

START_METHOD_VARIABLE = "PARALLEL_MAGICS_START_METHOD"
_FORK_SAFE = ("numpy", "pandas", "torch")  # when limited to one thread, importing these starts no threads and no GPU


def start_method() -> str:
    """Return how to start workers: the platform's default, unless the environment variable chooses another."""
    methods = system.machine.start_methods()
    method = os.environ.get(START_METHOD_VARIABLE, "").strip().lower() or methods[0]
    if method not in methods:
        raise ValueError(f"{START_METHOD_VARIABLE} must be {' or '.join(methods)}, not {method!r}")
    return method


def fork_safe(libraries: Collection[str]) -> list[str]:
    """Return those of the libraries that the launcher can safely import before it forks."""
    return [name for name in _FORK_SAFE if name in libraries]


class WorkerProcess(Member):
    """A worker on this machine: its connection, its `Page`, and the pipe that keeps it alive."""

    page: Page

    def __init__(
        self, index: int, launcher: Channel, launcher_pid: int, preload: Collection[str], gpu: Gpu | None
    ) -> None:
        """Ask the launcher to start the process, without waiting for it."""
        super().__init__(index, gpu)
        self._stall_detector, self._launcher_pid = StallDetector(), launcher_pid
        request = Launch(serial=self.serial, start_method=start_method(), preload=tuple(preload), number=index, gpu=gpu)
        self.channel, theirs = Channel.pair()
        life, self._lifeline = map(Segment, os.pipe())
        self.page = pages.new_page(str(self.serial))
        self.lanes = self.page.lanes
        launcher.send(request, [theirs, life, Segment(os.dup(self.page.fd))])

    def end(self) -> None:
        """Kill the worker and its children. The exit is reported like any other."""
        if self.pid:
            system.processes.kill(self.pid)

    def disown(self) -> None:
        """Close our descriptors. Once no process holds the `_lifeline` pipe open, the worker and its children die."""
        self.channel.close()
        self.page.close()
        if self._lifeline.fd is not None:
            os.close(self._lifeline.detach())

    def stack(self, item: int) -> list[Frame]:
        return self.page.stacks.now(self.pid, item)

    def assign(self, lane: int, job: int, stop: int) -> None:
        """Prepare a lane for a chunk that is about to be sent."""
        self.lanes[lane].reset(job, stop)

    def trim(self, lane: int, limit: int) -> int:
        """Forbid the lane to start a block from `limit` on, and return the item that may be running."""
        return self.lanes[lane].trim(limit)

    def note_expiry(self, lane: int) -> None:
        """Save in `expiry` the stack of the lane's item, which has timed out."""
        self.expiry = self.stack(self.lanes[lane].running)

    def interrupt(self, lane: int) -> None:
        self.lanes[lane].cancel()
        if self.pid and self.lanes[lane].running != UNCLAIMED:
            system.processes.interrupt(self.pid)

    def kill(self) -> None:
        """Kill the worker, and mark its death as deliberate so that no item is blamed."""
        self.page.mark_restart()
        self.end()

    def stalled_for(self, position: object, usual: float) -> float | None:
        """Return for how many seconds the worker has made no progress and used no CPU, or None if it is not stalled."""
        return self._stall_detector.stalled_for(self.pid or self._launcher_pid, position, usual)

    def remains(self, lane: int) -> Remains:
        """Return what the dead worker was doing in this lane."""
        if self.page.restarted:
            return Remains(on_purpose=True)
        own = self.lanes[lane]
        (stage, suspects), (frames, exact) = own.blame(), self.page.stacks.last(own.running)
        return Remains(
            on_purpose=False, stage=stage, suspects=suspects, frames=frames, exact=exact, since=self.page.since
        )
