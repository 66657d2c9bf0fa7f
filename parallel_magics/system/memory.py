"""Measures the memory left on the machine and in the process's cgroups, and trims the process's heap. Linux only."""

import ctypes
import functools
import os
from contextlib import suppress
from pathlib import Path

from parallel_magics.system import machine

_VERSIONS = (  # for cgroups 2 and 1: folder, limit file, usage file, and the caches counted in the usage
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _figures(path: Path | str) -> dict[str, str]:
    """Read a file with a name and a number on each line, such as /proc/meminfo, into a dict."""
    with open(path) as file:
        return {words[0]: words[1] for line in file if len(words := line.split()) > 1}


@functools.cache
def _limited(root: Path, total: int) -> list[tuple[Path, int, str, tuple[str, ...]]]:
    """Return the cgroups whose memory limits are below the machine's memory."""
    found: list[tuple[Path, int, str, tuple[str, ...]]] = []
    for controller, limit, use, caches in _VERSIONS:
        for place in machine.cgroups(controller):
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                if (most := int((folder := root / controller / place).joinpath(limit).read_text())) < total:
                    found.append((folder, most, use, caches))
    return found


def room(root: Path = Path("/sys/fs/cgroup")) -> tuple[int, int] | None:
    """Return the available and the total bytes under the tightest memory limit, or None if they are unknown.

    When little is left, a job uses fewer workers and cached data is dropped. The monitor shows both figures.
    """
    with suppress(OSError, KeyError, ValueError):
        of_machine = _figures("/proc/meminfo") if machine.LINUX else {}
        found = [(1024 * int(of_machine["MemAvailable:"]), total := 1024 * int(of_machine["MemTotal:"]))]
        for folder, most, use, caches in _limited(root, total):
            stat = _figures(folder / "memory.stat")
            found.append((most - int((folder / use).read_text()) + sum(int(stat[name]) for name in caches), most))
        return min(found)
    return None


def private_to(pid: int) -> int:
    """Return the process's resident bytes that no file backs, or 0 once it has ended.

    This is the measure of a worker's size, by which a job that is short of memory decides which workers to stop.
    """
    with suppress(OSError, ValueError), open(f"/proc/{pid}/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
        return (resident - shared) * machine.PAGE
    return 0


class Heap:
    """Limits how much freed memory this process keeps instead of returning it to the system.

    Only glibc is supported.
    """

    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None
        self._most = self._trimmed = 0

    def keep(self, most: int) -> None:
        """Let glibc keep up to `most` freed bytes for reuse.

        A worker frees an item's arrays and at once needs as much again, which would otherwise cost new page faults.
        """
        if machine.LINUX and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.mallopt(-1, most)  # M_TRIM_THRESHOLD
            libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
            self._libc, self._most, self._trimmed = libc, most, private_to(os.getpid())

    def trim(self) -> None:
        """Return freed memory to the system, if the process has grown by more than `keep` allows.

        By itself glibc gives back only the top of the heap, so one live object there holds on to all below it.
        """
        if self._libc:
            size = private_to(os.getpid())
            if size > self._trimmed + self._most:
                self._libc.malloc_trim(0)
                self._trimmed = private_to(os.getpid())
            else:
                self._trimmed = min(self._trimmed, size)


heap = Heap()
