"""Finds busy workers that make no progress and use no CPU."""

import time

from parallel_magics.pool.accounts import RunAccount, Stall
from parallel_magics.pool.events import Chunk
from parallel_magics.pool.members import Member
from parallel_magics.telemetry.lanes import Stage


class StallWatch:
    """Checks a pool's workers once a second, and notifies each job of those that have stalled."""

    def __init__(self) -> None:
        self._watched: list[Member] = []
        self._told: set[int] = set()  # the jobs that were open when all workers were last found stalled

    def look(
        self,
        workers: dict[int, Member],
        running: dict[int, tuple[int, Chunk]],
        accounts: dict[int, RunAccount],
    ) -> None:
        """Notify each job of its workers that have stalled since the last call."""
        watched = []
        for index, worker in workers.items():
            if not worker.ready and accounts:
                account, item, stage = next(iter(accounts.values())), None, Stage.SHARED
            elif index in running and running[index][1].job in accounts:
                lane, chunk = worker.lanes[running[index][0]], running[index][1]
                account, item, stage = accounts[chunk.job], max(lane.running, chunk.start), lane.stage
                if stage is Stage.PAUSED:
                    worker.stalled_for(None, 0)  # time in the debugger is not a stall, so restart the clock
                    continue
            else:
                continue
            watched.append(worker)
            seconds = worker.stalled_for((account.id, worker.done, item, stage), account.usual_seconds)
            if seconds and not worker.stalled:
                account.inbox.append(
                    Stall(item=item, worker=index, stage=stage, seconds=seconds, frames=worker.stack(item or 0))
                )
            worker.stalled = (
                (worker.stalled or {"job": account.id, "item": item, "since": time.perf_counter() - seconds})
                if seconds
                else None
            )
        if workers and all(worker.stalled for worker in workers.values()):
            self._tell_those_that_wait(workers[min(workers)], running, accounts)
        for worker in set(self._watched).difference(watched):
            worker.stalled = None
        self._watched = watched

    def _tell_those_that_wait(
        self, worker: Member, running: dict[int, tuple[int, Chunk]], accounts: dict[int, RunAccount]
    ) -> None:
        """Notify the jobs that have nothing running that they are held up by another job's stalled item."""
        assert worker.stalled is not None
        for job in accounts.keys() - self._told - {chunk.job for _, chunk in running.values()} if running else ():
            item, seconds = worker.stalled["item"], time.perf_counter() - worker.stalled["since"]
            accounts[job].inbox.append(
                Stall(
                    item=item,
                    worker=worker.index,
                    stage=Stage.RUNNING,
                    seconds=seconds,
                    frames=worker.stack(item or 0),
                    foreign=True,
                )
            )
        self._told = set(accounts)
