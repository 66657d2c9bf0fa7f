"""A pool of processes on this machine."""

import time
from collections.abc import Sequence
from contextlib import suppress

from parallel_magics import system
from parallel_magics.errors import OutOfMemory, ParallelError
from parallel_magics.pool.engine import Engine
from parallel_magics.pool.launcher import Launcher, preload_of
from parallel_magics.pool.members import Member
from parallel_magics.pool.processes import WorkerProcess, fork_safe, start_method
from parallel_magics.pool.watchdog import start_watchdog
from parallel_magics.transfer.data_cache import data_cache
from parallel_magics.transfer.segment import Segment

_PRELOADED_BYTES = 512 << 20  # the most memory that preloading is assumed to take in one process
_START_SECONDS, _IMPORT_SECONDS = 0.4, 3.0  # slightly pessimistic estimates


class LocalEngine(Engine):
    """Runs a pool whose workers are processes on this machine."""

    launcher: Launcher | None

    def _launched(self) -> Launcher:
        """Return the launcher, starting it and the watchdog if necessary."""
        if self.launcher is None:
            self.launcher = Launcher(self.reactor, self)
            start_watchdog(self)
        return self.launcher

    def preload(self, modules: list[str], launcher_only: bool) -> bool:
        """Have the idle workers import these modules or, if there are no workers, the launcher.

        Return whether any process was asked to. None is while a job runs or memory is short.
        """
        room, command = system.memory.room(), preload_of(modules)
        with self._pool_lock():
            if self.accounts or (room and room[0] < 4 * _PRELOADED_BYTES * max(1, len(self.workers))):
                return False
            if not self.workers:
                with suppress(OSError, ValueError):  # the next job will hit the same error and report it
                    if start_method() == "forkserver":
                        self._last_used = time.perf_counter()
                        self._launched().preload(command)
                        return True
            elif not launcher_only:
                for worker in self.workers.values():
                    self._send(worker, command._replace(jobs=tuple(lane.job for lane in worker.lanes)))
                return True
        return False

    def get_ready(self, size: int, modules: list[str], at_once: int) -> float:
        """Start workers and their imports ahead of a job. Return roughly how many seconds a job would still wait."""
        self.pump(0)
        with self._pool_lock():
            if self.accounts or self.setup:
                return 0.0
            self._resize(size)
            workers = list(self.workers.values())
            lacking = [each for each in workers if each.is_importing or not each.modules.issuperset(modules)]
            for worker in lacking[:at_once]:
                if worker.ready and not worker.is_importing:
                    worker.is_importing = True
                    self._send(worker, preload_of(modules)._replace(jobs=tuple(lane.job for lane in worker.lanes)))
        return _IMPORT_SECONDS if lacking else 0.0 if all(each.ready for each in workers) else _START_SECONDS

    def _start(self, index: int) -> bool:
        try:
            gpu = self.gpus[index % len(self.gpus)] if self.gpus else None
            self.workers[index] = self._launched().start(index, fork_safe(self._libraries()), gpu)
        except (OSError, RuntimeError, ValueError) as error:
            cure = " Ask for fewer workers." if not isinstance(error, ValueError) else ""
            self._shut_down(ParallelError(f"Worker {index} cannot start: {error}.{cure}"))
            return False
        return True

    def _send(self, worker: Member, message: object, segments: Sequence[Segment] = ()) -> None:
        assert isinstance(worker, WorkerProcess)
        self.reactor.send(worker.channel, message, segments)

    def on_message(self, worker: WorkerProcess, message: object, segments: list[Segment]) -> None:
        """Map the shared memory that came with a worker's message, and handle the message."""
        try:
            memory = segments[0].map() if segments else None
        except MemoryError as error:
            self._shut_down(OutOfMemory(f"The kernel has no room for further results: {error}."))
        else:
            self._on_message(worker, message, memory)

    def on_exit(self, worker: WorkerProcess, cause: str) -> None:
        self._on_worker_exit(worker, cause)

    def on_breakdown(self, error: OSError | None) -> None:
        """Shut the pool down, because a connection cannot be read or, if `error` is None, the launcher has exited."""
        assert self.launcher is not None
        if error:
            words = f"The kernel cannot read from its workers: {error}. Close some files."
        else:
            words = "The process that starts workers has ended, so they were stopped. Run the cell again."
            words += f"\n{self.launcher.last_words()}"
        self._shut_down(ParallelError(words.strip()))

    def _let_go(self, worker: Member) -> None:
        """Kill a worker that has been removed from the pool, and free its resources."""
        assert self.launcher is not None
        self.launcher.drop(worker)

    def do_housekeeping(self) -> None:
        """Between jobs, free cached data that is no longer needed, and forget other processes' out-of-memory kills."""
        if self.launcher and not self.accounts:
            self.launcher.forget_oom_kills()
            data_cache.review()
            for worker in self.workers.values():
                if command := worker.trees_to_keep():
                    self._send(worker, command)

    def _shut_down(self, error: ParallelError) -> None:
        if self.launcher:
            data_cache.clear()  # the watchdog, which normally frees these cached copies, ends with the launcher
        super()._shut_down(error)

    def disown(self) -> None:
        """In a forked child of the kernel, close the connections to the workers but leave them running."""
        if self.launcher:
            self.launcher.disown()
