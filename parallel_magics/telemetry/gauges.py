"""Reads a process's CPU use and memory from the operating system."""

import time

import psutil

from parallel_magics.telemetry.stalls import StallDetector

_LEAST_INTERVAL = 0.5  # CPU time comes in ticks of 10 ms
_SHARES_LAST = 10.0  # the seconds for which a reading of the proportional set size stays fresh


class Gauge:
    """Measures one process's CPU use and memory."""

    def __init__(self, pid: int) -> None:
        """Attach to a process. Like `read`, this raises `psutil.Error` if the process has gone."""
        self.process = psutil.Process(pid)
        self.stall_detector = StallDetector()
        self.cpu_percent: float | None = None
        self.private = 0  # the bytes of memory that no file backs, which is where a leak shows
        self._cpu: tuple[float, float] | None = None
        # From the last `read_shares`: its time, and the proportional, resident and private sizes.
        self._shares = (0.0, 0, 0, 0)

    def read(self) -> None:
        """Update the figures that are quick to read: CPU use, and resident and private memory."""
        with self.process.oneshot():
            if self.process.status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(self.process.pid)
            cpu, memory, now = sum(self.process.cpu_times()[:2]), self.process.memory_info(), time.perf_counter()
        self._resident, self.private = memory.rss, memory.rss - getattr(memory, "shared", 0)
        if self._cpu is None or now - self._cpu[0] >= _LEAST_INTERVAL:
            self.cpu_percent = self._cpu and round(100 * (cpu - self._cpu[1]) / (now - self._cpu[0]), 1)
            self._cpu = now, cpu

    @property
    def shares_age(self) -> float:
        """How stale the proportional set size is. At 1 or more, `read_shares` is due."""
        moved = abs(self._resident - self._shares[2]) > max(16e6, self._shares[2] / 10)
        return (time.perf_counter() - self._shares[0]) / _SHARES_LAST + moved

    def read_shares(self) -> None:
        """Read the proportional set size, which counts shared pages once. This takes about 10 ms per gigabyte."""
        try:
            figures = self.process.memory_full_info()
            share = getattr(figures, "pss", figures.uss)
        except (OSError, psutil.AccessDenied):  # some systems deny access to the page table
            share = self._resident
        self._shares = time.perf_counter(), share, self._resident, self.private

    @property
    def memory(self) -> int | None:
        """The last proportional set size plus the private memory allocated since, or None before any reading."""
        taken, proportional, _, private = self._shares
        return max(0, proportional + self.private - private) if taken else None
