"""Starting, signalling and ending processes."""

import faulthandler
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from parallel_magics.system import machine
from parallel_magics.system.posix import links

assert sys.platform != "win32"

import fcntl

from parallel_magics.callbacks import do_nothing

KILLED = -signal.SIGKILL  # the exit code after `kill`
APART: dict[str, Any] = {"start_new_session": True}  # for `Popen`: the child is spared our interrupts

if sys.platform == "linux":  # a signal that libraries leave alone
    _STACK_SIGNAL = signal.SIGRTMIN + 7
else:
    _STACK_SIGNAL = signal.SIGUSR2


def on_fork(in_child: Callable[[], object], before: Callable[[], object] = do_nothing) -> None:
    """Call `before` in this process ahead of every fork, and `in_child` in the new process."""
    os.register_at_fork(before=before, after_in_child=in_child)


def die_with_owner(lifeline: int) -> None:
    """Lead a new process group, which is killed when the other end of the pipe `lifeline` closes.

    A session of its own also shields a worker from Jupyter's interrupt, which signals a whole group.
    """
    os.setsid()
    if sys.platform == "linux" and machine.LINUX:  # the system does the killing, even while C code holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def wait() -> None:
        os.read(lifeline, 1)
        kill(os.getpid())

    threading.Thread(target=wait, daemon=True).start()


def owner_sentinel(lifeline: int) -> int:
    """Return an object that `multiprocessing` can wait on, to learn that the owning process has ended."""
    return lifeline


def kill(worker: int) -> None:
    """Kill a worker, together with the processes that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)


def interrupt(worker: int) -> None:
    """Send SIGINT to a worker and to the processes that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGINT)


def interrupt_main_thread() -> None:
    """Send SIGINT to this process's main thread, which also ends a system call that it waits in."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def describe_exit(code: int) -> str:
    """Return an exit code in words for a message, such as "exit code 1" or "SIGSEGV"."""
    if code >= 0:
        return f"exit code {code}"
    with suppress(ValueError):
        return signal.Signals(-code).name
    return f"signal {-code}"


def dump_on_request(fd: int, thread: threading.Thread | None) -> None:
    """Make `request_dump` write all threads' stacks to `fd`, and start `thread` if one is given.

    The signal is then left to that thread, since in the calling thread it would cut a system call short.
    """
    faulthandler.register(_STACK_SIGNAL, fd, all_threads=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_STACK_SIGNAL])  # a worker inherits the kernel's mask
    if thread:
        thread.start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [_STACK_SIGNAL])


def dump_on_termination(fd: int) -> None:
    """Make SIGTERM write the current stack to `fd` before it takes effect."""
    faulthandler.register(signal.SIGTERM, fd, all_threads=False, chain=True)
    on_fork(lambda: faulthandler.unregister(signal.SIGTERM))


def _request_dump(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, _STACK_SIGNAL)


request_dump: Callable[[int], None] | None = _request_dump  # None where the system has no way to ask


@contextmanager
def sampling(look: Callable[[FrameType | None], object], seconds: float) -> Iterator[None]:
    """Call `look` with the main thread's frame about every `seconds`, while the block runs.

    A sample that is due during C code is taken when that code returns. `pm.diagnose` finds out in this way where a
    sample's loading time goes.
    """

    def on_alarm(_: int, frame: FrameType | None) -> None:
        look(frame)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    before = signal.signal(signal.SIGALRM, on_alarm)
    signal.siginterrupt(signal.SIGALRM, False)
    users_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *users_timer)


def remove_after_exit(folder: str) -> None:
    """Arrange for the folder to be deleted when this process ends, however it ends.

    A shell, which is not our child, waits for the closing of a pipe whose other end only this process holds.
    """
    import subprocess

    theirs, ours = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1") &'
    quiet = subprocess.DEVNULL
    command = ["/bin/sh", "-c", script, "parallel-magics", folder]
    subprocess.run(command, stdin=theirs, stdout=quiet, stderr=quiet, cwd="/", env={"PATH": os.defpath}, **APART)
    os.close(theirs)
    held = [ours]
    on_fork(lambda: os.close(held.pop()) if held else None)


class InheritedDescriptor:
    """Passes a descriptor to a new `multiprocess` process. The parent calls `close` after the start."""

    def __init__(self, fd: int) -> None:
        from multiprocess.connection import Connection

        self._end = Connection(fd)  # a `Connection` can be sent to a spawned process too

    def take(self) -> int:
        """Return the descriptor, in the child. Call this only once."""
        with self._end:
            return os.dup(self._end.fileno())

    def close(self) -> None:
        self._end.close()


class Children:
    """Lets the launcher wait for its link and for its children's exits, with no thread that a fork would lose."""

    def __init__(self) -> None:
        self._wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)  # a worker's own children may hold its pipes open

    def add(self, child: Any) -> None:
        # Watch for a new child's exit. SIGCHLD already reports every child, so there is nothing to do.
        pass

    def wait(self, link: links.Link, writes: bool, only_looks: bool) -> bool:
        """Wait until a child exits or the link is readable, and return whether it is readable.

        With `writes`, room to write also ends the wait. With `only_looks`, do not wait at all.
        """
        ready = select.select(
            [self._wake.fileno(), link.fileno()], [link] if writes else [], [], 0 if only_looks else None
        )[0]
        if self._wake.fileno() in ready:
            self._wake.recv(4096)
        return link.fileno() in ready

    def leave(self) -> None:
        """Undo the signal handling and close the sockets, in a forked child."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._wake.close()
        self._waker.close()
