"""A pool of processes on this machine."""

import signal
from collections.abc import Sequence

from parallel_magics.errors import ParallelError
from parallel_magics.pool import pages
from parallel_magics.pool.engine import Engine
from parallel_magics.pool.keeper import start_keeper
from parallel_magics.pool.members import Member
from parallel_magics.pool.processes import Launcher, WorkerProcess, fork_safe
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.messages import Exited


class LocalEngine(Engine):
    launcher: Launcher | None

    def _processes(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers.values() if isinstance(worker, WorkerProcess)]

    def _start(self, index: int) -> bool:
        try:
            if self.launcher is None:
                self.launcher = Launcher()
                self.switchboard.connect(self.launcher.channel, self.launcher)
                start_keeper(self)
            gpu = self.gpus[index % len(self.gpus)] if self.gpus else None
            worker = self.workers[index] = WorkerProcess(index, self.launcher, fork_safe(self._libraries()), gpu)
        except (OSError, ValueError) as error:
            cure = " Ask for fewer workers." if isinstance(error, OSError) else ""
            self._shut_down(ParallelError(f"Worker {index} cannot start: {error}.{cure}"))
            return False
        self.switchboard.connect(worker.channel, worker)
        self.switchboard.watch_backlog(self.launcher.channel)
        return True

    def _send(self, worker: Member, message: object, segments: Sequence[Segment] = ()) -> None:
        assert isinstance(worker, WorkerProcess)
        self.switchboard.send(worker.channel, message, segments)

    def _read(self, owner: Launcher | WorkerProcess) -> bool:
        """Returns whether there may be more."""
        try:
            deliveries = owner.channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            if isinstance(owner, Launcher):
                words = f"The process that starts workers has ended, so they were stopped.\n{owner.last_words()}"
                self._shut_down(ParallelError(words.strip()))
            else:  # the launcher will tell why; a worker that has only closed its socket is of no use
                self.switchboard.disconnect(owner.channel)
                owner.signal(signal.SIGKILL)
            return False
        except OSError as error:
            self._shut_down(ParallelError(f"The kernel cannot read from its workers: {error}. Close some files."))
            return False
        for message, segments in deliveries:
            if isinstance(owner, Launcher):
                self._on_exit(owner, message)
            elif self.workers.get(owner.index) is owner:
                self._on_message(owner, message, segments[0].map() if segments else None)
        return owner.channel.link.fileno() >= 0

    def _on_exit(self, launcher: Launcher, message: Exited) -> None:
        for worker in [each for each in self._processes() if each.serial == message.serial]:
            cause = launcher.explain_exit(message.code)
            while self._read(worker):  # its last reports
                pass
            self._bury(worker, cause)

    def _let_go(self, worker: Member) -> None:
        assert isinstance(worker, WorkerProcess)
        self.switchboard.disconnect(worker.channel)
        worker.signal(signal.SIGKILL)
        worker.disown()
        pages.remove_page(str(worker.serial))

    def look_around(self) -> None:
        if self.launcher and not self.accounts:
            self.launcher.forget_oom_kills()

    def disown(self) -> None:
        for worker in self._processes():
            worker.disown()
        if self.launcher:
            self.launcher.channel.close()
