"""Information about the machine and its processes, mostly from Linux, with cautious answers on other systems."""

import functools
import math
import mmap
import os
import socket
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LINUX = sys.platform == "linux"
PAGE = mmap.PAGESIZE

private_maps: dict[int, int] = {}  # the size of each copy-on-write map, by its start address


def _proc(name: str) -> Path:
    """Return the path of a file in /proc. Raise `FileNotFoundError` on any system but Linux."""
    if not LINUX:
        raise FileNotFoundError(name)
    return Path("/proc", name)


def allowed_cpus() -> int:
    """Return how many CPUs this process may be scheduled on, ignoring any quota."""
    if sys.platform == "linux" and LINUX:
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cgroups(controller: str) -> list[Path]:
    """Return the paths of this process's cgroup and its ancestors. For cgroups version 2, `controller` is ""."""
    own = Path()
    with suppress(OSError):
        for _, controllers, place in (line.split(":", 2) for line in _proc("self/cgroup").read_text().splitlines()):
            own = Path(place.lstrip("/")) if controller in controllers.split(",") else own
    return [own, *own.parents]


def cpu_quota(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how many CPUs' worth of time this process's cgroups allow, or `sys.maxsize` if there is no quota."""
    count, quotas = sys.maxsize, [[folder / "cpu.max"] for folder in cgroups("")]
    for folder in cgroups("cpu"):
        quotas.append([Path("cpu", folder, f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    for files in quotas:
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((cgroup_root / file).read_text() for file in files).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def identity() -> str:
    """Return a string that identifies this machine: its boot id, or else its host name.

    Dask workers with the same string share one upload of a job's data.
    """
    with suppress(OSError):
        return _proc("sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


class Whereabouts(NamedTuple):
    """The details by which another process of this user can find an open anonymous file."""

    pid: int
    fd: int
    identity: tuple[int, int]


def whereabouts(fd: int) -> Whereabouts:
    """Return the details with which another process can open this descriptor's file, using `borrow_file`.

    Dask workers on one machine use this to share a single copy of a job's data.
    """
    facts = os.fstat(fd)
    return Whereabouts(pid=os.getpid(), fd=fd, identity=(facts.st_dev, facts.st_ino))


def borrow_file(where: Whereabouts) -> int | None:
    """Open another process's anonymous file, and return the new descriptor.

    Return None if the system does not allow it, or that process is in another container.
    """
    with suppress(OSError):
        facts = os.stat(path := _proc(f"{where.pid}/fd/{where.fd}"))
        if (facts.st_dev, facts.st_ino) == where.identity:
            return os.open(path, os.O_RDWR)
    return None


def maps_users_file() -> bool:
    """Return whether this process can write through a memory map to a file on disk, other than one of our own."""
    lines = _proc("self/maps").read_text(errors="surrogateescape").splitlines() if LINUX else ()
    in_memory_or_ours = "/memfd:", "/dev/", "/parallel-magics-"
    return any(" rw-s " in line and not any(part in line for part in in_memory_or_ours) for line in lines)


def shared_mapping(address: int) -> tuple[str | None, int, int] | None:
    """Return the path, inode and file offset of the shared memory map that contains `address`.

    Other processes can open the map by that path, which is None if there is no such path. The whole result is None if
    the address is in no shared map, or in one of our own.

    This lets a worker map the same memory as the kernel's array, in place of getting a copy.
    """
    for line in _proc("self/maps").read_text(errors="surrogateescape").splitlines() if LINUX else ():
        span, modes, offset, _, inode, *name = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end and modes[3] == "s" and not line.endswith("/memfd:parallel-magics (deleted)"):
            held = _proc(f"{os.getpid()}/fd")  # a file that has been deleted may still be open
            for path in [*name, *map(str, held.iterdir())]:
                with suppress(OSError):
                    if os.stat(path).st_ino == int(inode) and (path in name or [os.readlink(path)] == name):
                        return path, int(inode), int(offset, 16) + address - start
            return None, 0, 0
    return None


def note_private_map(owner: object, address: int, size: int) -> None:
    """Register a copy-on-write map with `is_untouched`, for as long as `owner` lives."""
    private_maps[address] = size
    weakref.finalize(owner, private_maps.pop, address, None).atexit = False


def is_untouched(address: int, size: int) -> bool:
    """Return whether this range lies in a copy-on-write map, and the page table shows no write to it.

    If so, a large buffer is known to be unchanged without computing its checksum.
    """
    if not any(start <= address < start + length for start, length in list(private_maps.items())):
        return False
    first, last = address // PAGE, (address + size - 1) // PAGE
    try:
        with _proc("self/pagemap").open("rb", buffering=0) as table:
            table.seek(8 * first)
            entries = table.read(8 * (last - first + 1))
    except OSError:
        return False
    # An entry's top three bits mean present, swapped and file-backed. A written page is no longer file-backed.
    tops = set(entries[7::8] if sys.byteorder == "little" else entries[::8])
    return bool(tops) and not any(top & 0xC0 and not top & 0x20 for top in tops)


def wake_without_preempting() -> None:
    """Switch to batch scheduling on Linux, so that this process does not preempt others when it wakes.

    A worker that took the kernel's core as soon as it had its chunk would keep the others waiting for theirs.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def volunteer_for_oom_killer(thousandths: int) -> None:
    """Make the out-of-memory killer prefer this process to the kernel, which holds the finished work.

    The killer then treats this process as larger than it is, by `thousandths` / 1000 of the total memory.
    """
    with suppress(OSError):
        score = _proc("self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + thousandths)))


def oom_kills() -> int:
    """Return how many processes the out-of-memory killer has ended on this machine, or 0 if that is unknown.

    If the count has risen when a worker is killed, its death is put down to lack of memory.
    """
    with suppress(OSError, IndexError):
        return int(_proc("vmstat").read_text().split("\noom_kill ")[1].split()[0])
    return 0


def has_gpu_driver() -> bool:
    """Return whether a GPU driver is present, without asking CUDA, which would initialize it.

    The files are those of Linux, WSL, ROCm and Windows. Without a driver, libraries that might start CUDA are safe to
    import before a fork.
    """
    windows = os.path.expandvars(r"${SystemRoot}\System32\nvcuda.dll")
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", windows)))


def in_container() -> bool:
    """Return whether this process is in a pid namespace other than the initial one, which has a fixed inode number.

    The GPU driver may then report the host's pids, which cannot be matched with processes here.
    """
    with suppress(OSError):
        return _proc("self/ns/pid").stat().st_ino != 0xEFFFFFFC
    return False


def has_opened_cuda(pid: int) -> bool | None:
    """Return whether the process has mapped an NVIDIA device, or None if that cannot be determined.

    If it has not, the GPU driver's figures for that pid belong to another process, outside this container.
    """
    with suppress(OSError):
        if os.path.exists("/dev/nvidia-uvm"):
            return b"/dev/nvidia" in _proc(f"{pid}/maps").read_bytes()
    return None


def start_methods() -> tuple[str, ...]:
    """Return the supported start methods, the default first.

    macOS can fork, but its own libraries may crash in the child.
    """
    if sys.platform == "win32":
        return ("spawn",)
    return ("forkserver", "spawn") if LINUX else ("spawn", "forkserver")


def open_sockets() -> int:
    """Return how many sockets this process has open. The answer is 0 except on Linux.

    A worker that has waited, and has a socket besides its link, may have sent a request that must not be repeated.
    """
    count = 0
    with suppress(OSError), os.scandir("/proc/self/fd") as descriptors:
        for each in descriptors:
            with suppress(OSError):
                count += os.readlink(each.path).startswith("socket:")
    return count


def thread_waits() -> int | None:
    """Return how often this thread has blocked so far, or None except on Linux.

    A rise during an item suggests that compiled code has acted outside the process, as by a network request.
    """
    if sys.platform == "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return None


def waits_for_time_or_data(pid: int, thread: int | None = None) -> bool:
    """Return whether a thread, by default the main one, sleeps or waits for a socket or a child.

    Only Linux can tell. Such a wait may be intended, so it is given longer before it is reported as a stall.
    """
    with suppress(OSError), open(f"/proc/{pid}/task/{thread or pid}/wchan") as file:
        place = file.read()
        return any(word in place for word in ("nanosleep", "poll", "select", "wait_woken", "sk_wait", "do_wait"))
    return False


def usable_cpus() -> int:
    """Return how many CPUs this process may use, given its affinity and its container's quota."""
    return min(allowed_cpus(), _lasting_quota())


_lasting_quota = functools.cache(cpu_quota)
