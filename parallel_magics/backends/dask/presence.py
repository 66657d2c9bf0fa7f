"""Placeholder tasks that make a job look like work to Dask, which counts only tasks. Items never run in them."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from parallel_magics.backends.dask.relay import parallel_magics_hold

TASK_SECONDS = 0.5  # Dask's estimate for a kind of task that has never run
_TASKS_FOR_A_CORE = 10  # an adaptive cluster adds a core for this many tasks, at its usual target of 5 s
_FIRST_CORES = 8
_NOWHERE = {"parallel-magics-waiting": 1}  # a resource that no worker has


class Backlog(NamedTuple):
    """The work that the open jobs have left."""

    items: int
    seconds: float


def waiting_tasks(backlog: Backlog, cores: int) -> int:
    """Return how many placeholder tasks should represent the backlog.

    They ask for no more cores than there are items, and for at most twice the current cores plus a few.
    """
    if not backlog.items or backlog.seconds < cores:
        return 0
    most_cores = min(backlog.items, 2 * cores + _FIRST_CORES)
    return max(1, min(int(backlog.seconds / TASK_SECONDS), _TASKS_FOR_A_CORE * most_cores))


class Presence:
    """The placeholder tasks for one client's jobs.

    Use it only in the client's event loop.

    One task on each Dask worker keeps that worker from being retired, and the scheduler from closing as idle. The other
    tasks, which can run nowhere, make an adaptive cluster grow.
    """

    def __init__(self) -> None:
        self._holds: dict[str, Any] = {}  # the future of the task on each Dask worker, by its link's token
        self._waiting: list[Any] = []

    def show(self, client: Any, addresses: Mapping[str, str], tasks: int) -> None:
        """Keep one task on each Dask worker, and about `tasks` waiting ones. `addresses` is keyed by link token."""
        self._holds = {token: hold for token, hold in self._holds.items() if token in addresses and not hold.done()}
        for token in addresses.keys() - self._holds.keys():
            self._holds[token] = client.submit(
                parallel_magics_hold, token, key=_key("job"), workers=[addresses[token]], priority=1 << 30
            )
        if (more := tasks - len(self._waiting)) > len(self._waiting) / 4:
            keys = [_key("waiting") for _ in range(more)]
            self._waiting += client.map(abs, range(more), key=keys, resources=_NOWHERE)
        del self._waiting[tasks:]

    def withdraw(self) -> None:
        """Drop the waiting tasks, since no job is open.

        The tasks on the Dask workers end by themselves within seconds, unless another job follows.
        """
        self._holds = {token: hold for token, hold in self._holds.items() if not hold.done()}
        self._waiting = []


def _key(kind: str) -> str:
    """Return a unique Dask key for a placeholder task."""
    return f"parallel-magics-{kind}-{secrets.token_hex(16)}"
