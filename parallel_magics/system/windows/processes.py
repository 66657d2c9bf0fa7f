"""Starting, signalling and ending processes. A job object replaces the process group, and an event the signal."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from parallel_magics.system import collector

assert sys.platform == "win32"

from parallel_magics.callbacks import do_nothing
from parallel_magics.system.windows import api, files, links

KILLED = 0xE0000009  # a code that neither Windows nor a program gives
APART: dict[str, Any] = {"creationflags": subprocess.CREATE_NO_WINDOW}  # for `Popen`: the child gets its own console

_CAUSES = {
    KILLED: "a kill",
    3: "exit code 3, as of an abort",
    0xC0000005: "an access violation",
    0xC0000017: "a lack of memory",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}
_EXTENDED_LIMITS, _KILL_ON_CLOSE, _MAY_BREAK_AWAY = 9, 0x2000, 0x800
_SYNCHRONIZE, _MAY_SET = 0x100000, 2
# The script of the helper process that `remove_after_exit` starts.
_REMOVER = """import os, shutil, subprocess, sys, time
if sys.argv[1] == "start":
    subprocess.Popen([*sys.orig_argv[:-2], "wait", sys.argv[2]], stdin=sys.stdin)
    sys.exit()
sys.stdin.buffer.read()
for _ in range(600):  # a file stays for as long as the Jupyter server has it open
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    time.sleep(1) if os.path.exists(sys.argv[2]) else sys.exit()"""

request_dump: Callable[[int], None] | None = None


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, in 64 bits."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("rest", ctypes.c_byte * 124))


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="parallel-magics watch", daemon=True).start()


def _take_children_along() -> None:
    """Put this process in a Windows job object, so that its descendants are killed when it ends.

    That works because this process holds the only handle to the job object.
    """
    job = api.Handle(api.call("CreateJobObjectW", None, None))
    limits = _Limits(flags=_KILL_ON_CLOSE | _MAY_BREAK_AWAY)
    api.call("SetInformationJobObject", job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    api.call("AssignProcessToJobObject", job, api.Handle(api.SELF))


def _event_name(pid: int) -> str:
    """Return the name of the event that interrupts the process with this pid."""
    return rf"Local\parallel-magics-interrupt-{pid}"


def on_fork(in_child: Callable[[], object], before: Callable[[], object] = do_nothing) -> None:
    # Do nothing, since Windows cannot fork.
    pass


def die_with_owner(lifeline: int) -> None:
    """Make this process and its children end when `lifeline` closes, and start listening for interrupts.

    If C code holds the GIL at that moment, the launcher's job object ends the worker instead.
    """
    _take_children_along()
    ctypes.windll.kernel32.SetErrorMode(3)  # a crash ends the process without showing a dialog
    event = api.call("CreateEventW", None, False, False, _event_name(os.getpid()))

    def relay_interrupts() -> None:
        while True:
            api.wait(event)
            interrupt_main_thread()

    def wait() -> None:
        os.read(lifeline, 1)
        kill(os.getpid())

    _in_background(relay_interrupts)
    _in_background(wait)


def owner_sentinel(lifeline: int) -> int:
    """Return a handle that `multiprocessing` can wait on, to learn that the parent process has ended."""
    return api.call("OpenProcess", _SYNCHRONIZE, False, os.getppid())


def kill(worker: int) -> None:
    with suppress(OSError), api.opened("OpenProcess", 1, False, worker) as process:  # 1 is PROCESS_TERMINATE
        api.call("TerminateProcess", api.Handle(process), KILLED)


def interrupt(worker: int) -> None:
    with suppress(OSError), api.opened("OpenEventW", _MAY_SET, False, _event_name(worker)) as event:
        api.call("SetEvent", api.Handle(event))


def interrupt_main_thread() -> None:
    signal.raise_signal(signal.SIGINT)


def describe_exit(code: int) -> str:
    return _CAUSES.get(code) or (f"exit code 0x{code:X}" if code >= 1 << 31 else f"exit code {code}")


def dump_on_request(fd: int, thread: threading.Thread | None) -> None:
    """Only start `thread`, if one is given, since Windows has no signal with which to ask for the stacks."""
    if thread:
        thread.start()


def dump_on_termination(fd: int) -> None:
    # Do nothing, since a process that Windows terminates gets no chance to write its stack.
    pass


@contextmanager
def sampling(look: Callable[[FrameType | None], object], seconds: float) -> Iterator[None]:
    """Call `look` with the calling thread's frame about every `seconds`, from another thread, while the block runs."""
    main, over = threading.get_ident(), threading.Event()

    def sample() -> None:
        while not over.wait(seconds):
            look(next(iter(collector.frames_of(main)), None))

    (thread := threading.Thread(target=sample, name="parallel-magics sampler")).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def remove_after_exit(folder: str) -> None:
    """Start a helper process that deletes the folder once this process has ended, however it ends."""
    theirs, _ = os.pipe()
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-I", "-S", "-c", _REMOVER, "start", folder]
    subprocess.run(command, stdin=theirs, stdout=quiet, stderr=quiet, cwd=sys.prefix, **APART)
    os.close(theirs)


class InheritedDescriptor:
    """Passes a descriptor to a new `multiprocess` process. The child moves the handle out of its parent."""

    def __init__(self, fd: int) -> None:
        self._pid, self._handle = os.getpid(), files.handle_from(fd)

    def take(self) -> int:
        """Move the handle out of the parent, and return a descriptor for it. The child calls this once."""
        with api.open_process(self._pid) as parent:
            return api.descriptor_for(api.duplicate(self._handle, source=parent, move=True))

    def close(self) -> None:
        # Do nothing, since `take` closes the parent's handle.
        pass


class Children:
    """Lets the launcher wait for its link and for its children's exits."""

    def __init__(self) -> None:
        self._exited = False
        _take_children_along()

    def add(self, child: Any) -> None:
        """Start a thread that ends `wait` when this child exits."""
        handle = api.duplicate(child.sentinel)

        def watch() -> None:
            api.wait(handle)
            api.close(handle)
            with links.news:
                self._exited = True
                links.news.notify_all()

        _in_background(watch)

    def wait(self, link: links.Link, writes: bool, only_looks: bool) -> bool:
        """Wait until a child exits or the link is readable, unless `only_looks`. Return whether it is readable."""
        with links.news:
            links.news.wait_for(lambda: self._exited or link.readable or only_looks)
            self._exited = False
        return link.readable

    def leave(self) -> None:
        # Do nothing, since no child is forked on Windows.
        pass
