"""Every call that differs between operating systems."""

import ctypes
import math
import mmap
import os
import signal
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

if sys.platform == "win32":
    raise ImportError("parallel_magics passes shared memory over Unix sockets, which Windows lacks. Use WSL.")

import fcntl

LINUX = sys.platform == "linux"
PAGE = mmap.PAGESIZE
STACK_SIGNAL = signal.SIGRTMIN + 7 if LINUX else signal.SIGUSR2  # one that libraries leave alone
_MOST_MAPS = 20_000  # Linux allows a process 65,530, and libraries need some

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_private_maps: dict[int, int] = {}  # start address -> size
_fence = threading.RLock()


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1


def cpu_quota(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs' worth of time that this process's cgroups allow."""
    count = sys.maxsize
    own = Path()
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
    quotas = [[folder / "cpu.max"] for folder in (own, *own.parents)]
    quotas.append([Path("cpu/cpu.cfs_quota_us"), Path("cpu/cpu.cfs_period_us")])
    for files in quotas:
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((cgroup_root / file).read_text() for file in files).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def nameless_file() -> int:
    """A descriptor of a new file that has no name to leak, and takes no room in /dev/shm."""
    if LINUX and hasattr(_libc, "memfd_create"):  # conda's Python lacks `os.memfd_create`
        if (fd := int(_libc.memfd_create(b"parallel-magics", 1))) < 0:  # 1 is MFD_CLOEXEC
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def make_appending(fd: int) -> None:
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)


def path_of_open_file(fd: int) -> str:
    """Empty where the system does not tell."""
    return os.path.realpath(f"/proc/self/fd/{fd}") if LINUX else ""


def machine_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return os.uname().nodename


class Whereabouts(NamedTuple):
    """How another process of this user can find an open file that has no name."""

    pid: int
    fd: int
    identity: tuple[int, int]


def whereabouts(fd: int) -> Whereabouts:
    facts = os.fstat(fd)
    return Whereabouts(os.getpid(), fd, (facts.st_dev, facts.st_ino))


def borrow_file(where: Whereabouts) -> int | None:
    """None where the system does not allow it, or that process is in another container."""
    with suppress(OSError):
        facts = os.stat(path := f"/proc/{where.pid}/fd/{where.fd}")
        if (facts.st_dev, facts.st_ino) == where.identity:
            return os.open(path, os.O_RDWR)
    return None


def map_private(fd: int) -> memoryview:
    """Map a whole file copy-on-write. Unlike `mmap.mmap`, this holds no descriptor."""
    size = os.fstat(fd).st_size
    if len(_private_maps) >= _MOST_MAPS:
        with mmap.mmap(fd, size) as view:
            return memoryview(bytearray(view))
    memory = _map(fd, size, mmap.MAP_PRIVATE)
    note_private_map(memory, ctypes.addressof(memory), size)  # finalizers run last first: the note goes before the map
    return memoryview(memory).cast("B")


def map_shared(fd: int, size: int, offset: int = 0) -> memoryview:
    return memoryview(_map(fd, size, mmap.MAP_SHARED, offset)).cast("B")


def shared_mapping(address: int) -> tuple[str | None, int, int] | None:
    """If the address lies in a shared map: a path by which other processes can open that, its inode, and the offset."""
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines() if LINUX else ():
        span, modes, offset, _, inode, *name = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end and modes[3] == "s" and not line.endswith("/memfd:parallel-magics (deleted)"):
            held = Path(f"/proc/{os.getpid()}/fd")  # a file that has been deleted may still be open
            for path in [*name, *map(str, held.iterdir())]:
                with suppress(OSError):
                    if os.stat(path).st_ino == int(inode) and (path in name or [os.readlink(path)] == name):
                        return path, int(inode), int(offset, 16) + address - start
            return None, 0, 0
    return None


def _map(fd: int, size: int, flags: int, offset: int = 0) -> ctypes.Array[ctypes.c_ubyte]:
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memory


def note_private_map(owner: object, address: int, size: int) -> None:
    """Let `is_untouched` know of a copy-on-write map, for as long as `owner` lives."""
    _private_maps[address] = size
    weakref.finalize(owner, _private_maps.pop, address, None).atexit = False


def is_untouched(address: int, size: int) -> bool:
    """True if this range lies in a copy-on-write map, and the page table shows no write to it."""
    maps = list(_private_maps.items())
    if not LINUX or not any(start <= address < start + length for start, length in maps):
        return False
    first, last = address // PAGE, (address + size - 1) // PAGE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = os.pread(table.fileno(), 8 * (last - first + 1), 8 * first)
    except OSError:
        return False
    # An entry's top three bits mean present, swapped and file-backed. A written page is no longer file-backed.
    tops = set(entries[7::8] if sys.byteorder == "little" else entries[::8])
    return bool(tops) and not any(top & 0xC0 and not top & 0x20 for top in tops)


def memory_fence() -> None:
    """Order a write to shared memory before a later read of it: taking a lock is an atomic instruction."""
    with _fence:
        pass


def die_with_owner(lifeline: int) -> None:
    """Lead a new process group, which is killed when the other end of the pipe `lifeline` closes.

    A session of its own also shields a worker from Jupyter's interrupt, which signals a whole group.
    """
    os.setsid()
    if LINUX:  # the operating system does the killing, so it works while C code holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def wait() -> None:
        os.read(lifeline, 1)
        signal_group(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def volunteer_for_oom_killer() -> None:
    """When memory runs out, a worker should go before the kernel, which holds the finished work."""
    with suppress(OSError):
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + 500)))


def oom_kills() -> int:
    """How many processes the out-of-memory killer has ended on this machine, where the system tells."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("\noom_kill ")[1].split()[0])
    return 0


def has_gpu_driver() -> bool:
    """Asking CUDA would start it. The second file is WSL's, and the third ROCm's."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")))


def in_container() -> bool:
    """True in a pid namespace other than the first, whose inode number Linux fixes."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino != 0xEFFFFFFC
    return False


def has_opened_cuda(pid: int) -> bool | None:
    """None where that cannot be told."""
    with suppress(OSError):
        if os.path.exists("/dev/nvidia-uvm"):
            return b"/dev/nvidia" in Path(f"/proc/{pid}/maps").read_bytes()
    return None


def remove_after_exit(folder: str) -> None:
    """However this process ends. A shell, which is not its child, waits for the end of a pipe that it alone holds."""
    import subprocess

    theirs, ours = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1") &'
    quiet = subprocess.DEVNULL
    command = ["/bin/sh", "-c", script, "parallel-magics", folder]
    subprocess.run(
        command, stdin=theirs, stdout=quiet, stderr=quiet, cwd="/", env={"PATH": os.defpath}, start_new_session=True
    )
    os.close(theirs)
    held = [ours]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)


def signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def unbuffer_c_stdout() -> None:
    """Make `printf` write at once, so that its text belongs to the item that is running."""
    stream = ctypes.c_void_p.in_dll(_libc, "stdout" if sys.platform == "linux" else "__stdoutp")
    _libc.setvbuf(stream, None, 2, 0)  # 2 is _IONBF


def keep_freed_memory() -> None:
    """A loader's worker frees a batch of samples and at once needs as much again. glibc would fault it in anew."""
    if LINUX and hasattr(_libc, "mallopt"):
        _libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
        _libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD


def default_start_method() -> str:
    return "forkserver" if LINUX else "spawn"
