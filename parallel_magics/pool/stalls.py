"""Finds busy workers that make no progress and use no CPU."""

import time
from contextlib import suppress
from dataclasses import dataclass

from parallel_magics.pool.accounts import Account, Stall
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.pool.scheduler import Chunk
from parallel_magics.worker.lanes import Stage

LEAST_SECONDS = 10.0
USUAL_TIMES = 10
_NOISE_SECONDS, _NOISE_SHARE = 0.03, 0.01  # of CPU time: clock ticks, and our own courier


def cpu_seconds(pid: int) -> float:
    """With that of its children, since an item may be waiting for one."""
    import psutil

    total = 0.0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += sum(each.cpu_times()[:4])
    return total


@dataclass
class _Quiet:
    position: object
    since: float
    cpu: float | None = None  # not read until the position has lasted from one look to the next


class StallWatch:
    def __init__(self) -> None:
        self._quiet: dict[WorkerProcess, _Quiet] = {}

    def look(
        self,
        workers: dict[int, WorkerProcess],
        running: dict[int, tuple[int, Chunk]],
        accounts: dict[int, Account],
        launcher: int,
    ) -> None:
        """Tell each job of its workers that have stalled since the last look."""
        watched = []
        for index, worker in workers.items():
            if not worker.ready and accounts:
                account, item, stage = next(iter(accounts.values())), None, Stage.SHARED
            elif index in running and running[index][1].job in accounts:
                lane, chunk = worker.lanes[running[index][0]], running[index][1]
                account, item, stage = accounts[chunk.job], max(lane.running, chunk.start), lane.stage
            else:
                continue
            watched.append(worker)
            position = account.id, worker.done, item, stage
            if seconds := self._follow(worker, worker.pid or launcher, position, account.usual_seconds):
                account.inbox.append(Stall(item, index, stage, seconds, worker.stack(item or 0)))
        for worker in self._quiet.keys() - watched:
            del self._quiet[worker]
            worker.stalled = False

    def _follow(self, worker: WorkerProcess, pid: int, position: object, usual: float) -> float | None:
        """Sets `worker.stalled`. When it has just become so, returns for how many seconds it has been quiet."""
        now = time.monotonic()
        quiet = self._quiet.get(worker)
        if quiet is None or quiet.position != position:
            self._quiet[worker], worker.stalled = _Quiet(position, now), False
            return None
        cpu = cpu_seconds(pid)
        if quiet.cpu is None:
            quiet.cpu = cpu
        elif abs(cpu - quiet.cpu) > _NOISE_SECONDS + _NOISE_SHARE * (now - quiet.since):
            quiet.cpu, quiet.since = cpu, now
        was, worker.stalled = worker.stalled, now - quiet.since >= max(LEAST_SECONDS, USUAL_TIMES * usual)
        return now - quiet.since if worker.stalled and not was else None
