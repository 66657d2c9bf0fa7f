"""The kernel's side of the launcher: reads its messages and its workers', and passes them to a listener."""

import functools
import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Protocol

from parallel_magics import system
from parallel_magics.pool import pages
from parallel_magics.pool.members import Member
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.transfer.channel import Channel, Delivery
from parallel_magics.transfer.origin import OUR_FOLDER
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.environment.settings import worker_variables
from parallel_magics.worker.messages import Exited, Gpu, report_of
from parallel_magics.worker.preloading import Preload

OUT_OF_MEMORY = "SIGKILL from the out-of-memory killer"
_BOOT = """import gc, sys
gc.disable()
sys.path[:] = sys.argv[1:]
from parallel_magics.worker.launcher import serve
serve()"""


def _environment() -> dict[str, str]:
    """Return the environment variables for the launcher.

    The hash seed is fixed so that spawned workers agree on the order of a set, as forked ones do. pandas imports
    pyarrow, whose allocator must not start its background thread, because that would make forking unsafe.
    """
    return (
        {"PYTHONHASHSEED": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
        | dict(os.environ)
        | worker_variables(threads=1)
    )


def _path() -> list[str]:
    """Return the launcher's `sys.path`: the kernel's absolute entries, and the folder that holds this package."""
    return [*(each for each in sys.path if isinstance(each, str) and os.path.isabs(each)), os.path.dirname(OUR_FOLDER)]


def preload_of(modules: list[str]) -> Preload:
    """Return a command to import these modules with the kernel's current path and environment."""
    return Preload(modules=modules, path=_path(), environment=_environment())


def _with_briefs_joined(deliveries: list[Delivery]) -> Iterator[Delivery]:
    """Yield the deliveries, with each sequence of `Brief` tuples merged into one `Report`.

    A chunk's last report is never a `Brief`, so consecutive ones always belong to the same chunk.
    """
    for is_brief, group in itertools.groupby(deliveries, lambda each: type(each[0]) is tuple):
        some = list(group)
        yield from [(report_of([each[0] for each in some]), [])] if is_brief else some


class ChannelLoop(Protocol):
    """An event loop that waits on channels and calls their readers, such as a `Reactor`."""

    def connect(self, channel: Channel, read: Callable[[], object]) -> None: ...

    def disconnect(self, channel: Channel) -> None: ...

    def watch_backlog(self, channel: Channel) -> None:
        """Arrange to send the channel's unsent data, if any, once it becomes writable."""


class LauncherListener(Protocol):
    """The owner of a `Launcher`, which receives its workers' messages and exits."""

    def on_message(self, worker: WorkerProcess, message: Any, segments: list[Segment]) -> None: ...

    def on_exit(self, worker: WorkerProcess, cause: str) -> None:
        """Handle a worker's exit. All of its messages have been delivered by now."""

    def on_breakdown(self, error: OSError | None) -> None:
        """Handle a connection that cannot be read or, if `error` is None, the launcher's own exit."""


class Launcher:
    """Starts the launcher process, asks it for workers, and reads the messages from it and from them."""

    def __init__(
        self, lines: ChannelLoop, listener: LauncherListener, decode: Callable[[bytearray], Any] = pickle.loads
    ) -> None:
        """Start the launcher process. `decode` deserializes the workers' messages."""
        self._lines, self._listener, self._decode = lines, listener, decode
        self._workers: dict[int, WorkerProcess] = {}  # by serial
        self._oom_kills = system.machine.oom_kills()
        self._cause = ""  # why the launcher itself exited
        self._log = Segment(system.files.nameless())
        self._channel, theirs = Channel.pair()
        flags = ["-O"] * sys.flags.optimize + ["-X", f"utf8={sys.flags.utf8_mode}", "-X", "parallel_magics_launcher"]
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOT, *_path()],
            env=_environment(),
            stdin=theirs.fd,
            stdout=subprocess.DEVNULL,
            stderr=self._log.fd,
            **system.processes.APART,
        )
        lines.connect(self._channel, self._read_exits)

    def start(self, index: int, preload: Collection[str], gpu: Gpu | None = None) -> WorkerProcess:
        """Ask for a new worker, and return its handle at once. `preload` names libraries to import before a fork."""
        worker = WorkerProcess(index, self._channel, self._process.pid, preload, gpu)
        self._workers[worker.serial] = worker
        self._lines.connect(worker.channel, functools.partial(self._read, worker))
        self._lines.watch_backlog(self._channel)
        return worker

    def preload(self, command: Preload) -> None:
        """Have the launcher import modules in advance, so that the workers it forks later have them."""
        self._channel.send(command)
        self._lines.watch_backlog(self._channel)

    def drop(self, worker: Member) -> None:
        """Kill a worker, and report nothing more about it to the listener."""
        if process := self._workers.pop(worker.serial, None):
            self._lines.disconnect(process.channel)
            process.end()
            process.disown()
            pages.remove_page(str(process.serial))

    def _read(self, worker: WorkerProcess) -> bool:
        """Pass a worker's available messages to the listener. Return whether there may be more."""
        try:
            deliveries = worker.channel.receive(self._decode)
        except BlockingIOError:
            return False
        except EOFError:  # the launcher will report the exit; kill the worker in case it only closed its connection
            self._lines.disconnect(worker.channel)
            worker.end()
            return False
        except OSError as error:
            self._listener.on_breakdown(error)
            return False
        worker.pid = worker.pid or worker.page.pid
        for message, segments in _with_briefs_joined(deliveries):
            if worker.serial in self._workers:
                self._listener.on_message(worker, message, segments)
        return worker.serial in self._workers

    def _read_exits(self) -> None:
        """Read the launcher's exit notices, and report each one after that worker's remaining messages."""
        try:
            exits: list[Exited] = [message for message, _ in self._channel.receive()]
        except BlockingIOError:
            return
        except EOFError:
            with suppress(subprocess.TimeoutExpired):
                self._cause = self._explain(self._process.wait(1))
            return self._listener.on_breakdown(None)
        except OSError as error:
            return self._listener.on_breakdown(error)
        for serial, code in exits:
            if worker := self._workers.get(serial):
                cause = self._explain(code)
                worker.channel.link.catch_up()
                while self._read(worker):
                    pass
                if serial in self._workers:
                    self._listener.on_exit(worker, cause)

    def _explain(self, code: int) -> str:
        """Describe the cause of an exit, blaming the out-of-memory killer where that fits.

        The system gives only a count of its victims, so each new victim is attributed to one killed process.
        """
        if code != system.processes.KILLED or system.machine.oom_kills() <= self._oom_kills:
            return system.processes.describe_exit(code)
        self._oom_kills += 1
        return OUT_OF_MEMORY

    def forget_oom_kills(self) -> None:
        """Ignore the out-of-memory kills counted so far, since none of them hit a worker."""
        self._oom_kills = system.machine.oom_kills()

    def last_words(self) -> str:
        """Return the last lines that the launcher or a starting worker wrote to stderr, or say that memory ran out."""
        if self._cause == OUT_OF_MEMORY:
            return f"It was ended by {OUT_OF_MEMORY}."
        assert self._log.fd is not None
        text = system.files.read_at(self._log.fd, 2000, max(0, os.fstat(self._log.fd).st_size - 2000))
        return "\n".join(text.decode(errors="replace").splitlines()[-5:])

    def stop(self) -> None:
        for worker in list(self._workers.values()):
            self.drop(worker)
        self._lines.disconnect(self._channel)
        self._channel.close()
        self._process.kill()
        self._process.wait()

    def disown(self) -> None:
        """Close this process's connections, but leave the processes running. For a forked child of the kernel."""
        for worker in self._workers.values():
            worker.disown()
        self._channel.close()
