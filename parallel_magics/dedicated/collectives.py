"""Finds the ranks that wait in a collective call, and the rank that they wait for."""

import os
import time
from contextlib import suppress

import psutil

from parallel_magics.dedicated.processes import DedicatedProcess
from parallel_magics.jobs.failures import own_place
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.text import duration

STUCK_SECONDS = 5.0
_COLLECTIVES = os.path.join("torch", "distributed", ""), os.path.join("torch", "nn", "parallel", "")
_BACKWARD = os.path.join("torch", "autograd", "")  # a rank waits there for the other ranks' gradients


class RankWatch:
    """Watches one rank's stack samples, to tell whether it is waiting in a collective call."""

    def __init__(self, process: DedicatedProcess) -> None:
        self.process, self.frames = process, list[Frame]()
        self.since: float | None = None  # when it began to wait
        self._share = 0.0  # a moving average of how often it was found waiting
        self._cpu = time.perf_counter(), 0.0

    def look(self) -> None:
        """Read the latest stack sample, and update whether and since when the rank is waiting."""
        sample, before = self.process.worker.page.stacks.sample(), self.frames
        self.frames = sample.frames if sample else before
        innermost, is_idle = self.frames[0].file if self.frames else "", self._is_idle()
        waits = any(part in innermost for part in _COLLECTIVES) or (is_idle and _BACKWARD in innermost)
        self.since = ((self.frames == before and self.since) or time.perf_counter()) if waits else None
        self._share += (waits - self._share) / 8
        self.process.waits = self._share > 0.5

    def _is_idle(self) -> bool:
        """Return whether the rank has used less than a fifth of a CPU since the last check.

        A rank that is idle inside a backward pass is waiting for the other ranks' gradients.
        """
        with suppress(psutil.Error):
            if pid := self.process.worker.pid:
                (then, before), self._cpu = self._cpu, (time.perf_counter(), sum(psutil.Process(pid).cpu_times()[:2]))
                return self._cpu[1] - before < (self._cpu[0] - then) / 5
        return False

    @property
    def waited(self) -> float:
        """The seconds for which the rank has been waiting in its current collective call, or 0."""
        return time.perf_counter() - self.since if self.since else 0.0

    @property
    def place(self) -> str:
        """A phrase that says where the rank is in the user's code."""
        return own_place(self.frames) or "in compiled code"


def _named(ranks: list[int]) -> str:
    """Return the opening words of the message about ranks that wait, such as "Ranks 0, 2 wait"."""
    return f"Rank {ranks[0]} waits" if len(ranks) == 1 else f"Ranks {', '.join(map(str, ranks))} wait"


def describe_wait(running: dict[int, RankWatch], finished: list[int]) -> str | None:
    """Say which ranks have long been waiting in a collective call, and where the others are.

    Return None if no rank has waited long, or if all ranks are waiting at the same place.
    """
    if not (waiting := [rank for rank, watch in running.items() if watch.waited >= STUCK_SECONDS]):
        return None
    first = running[waiting[0]]
    opening = f"{_named(waiting)} {first.place}, for {duration(first.waited)} now"
    if elsewhere := [rank for rank, watch in running.items() if not watch.since]:
        where = running[elsewhere[0]].place
        return f"{opening}. Rank {elsewhere[0]} is elsewhere, {where}. If it is meant to take so long, all is well."
    if finished:
        return f"{opening}, and rank {finished[0]} has finished. Every rank must make the same collective calls."
    if others := [rank for rank, watch in running.items() if watch.place != first.place]:
        where = f"rank {others[0]} waits {running[others[0]].place}"
        return f"Rank {waiting[0]} waits {first.place}, and {where}. Every rank must make the same collective calls."
    return None
