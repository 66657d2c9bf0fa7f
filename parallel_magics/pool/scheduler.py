"""Decides which worker runs which items. Events go in and actions come out; there is no I/O and no clock.

Every item of a submitted chunk is always in exactly one state: queued, in one `_Lease`, or settled (reported, lost or
cancelled).
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from parallel_magics.pool.events import (
    Abandoned,
    Action,
    Cancelled,
    Chunk,
    Dismiss,
    Event,
    Expire,
    Interrupt,
    Kill,
    LaneId,
    Lose,
    Reported,
    Resized,
    Send,
    Start,
    Submitted,
    Tick,
    Trim,
    Trimmed,
    WorkerExited,
    WorkerReady,
)
from parallel_magics.telemetry.lanes import LANES, UNCLAIMED

STEAL_AFTER = 0.004  # seconds before an idle worker may take part of a chunk; a quicker one is not worth dividing
GRACE = 0.4  # seconds between interrupting a worker and killing it
_LOOK = 0.1  # the longest interval between checks of an item that has a timeout


@dataclass(slots=True)
class _Lease:
    """A chunk that has been sent to a worker, and its progress."""

    place: LaneId
    chunk: Chunk
    next: int  # the first item not yet reported
    stop: int  # the end of what the worker may still run
    wanted: int  # the end of what the job still wants
    since: float  # when the worker could begin the chunk, or it was last considered for dividing, or was cancelled
    cancelled: bool = False
    void: bool = False  # it was taken back before the worker saw it
    timed: tuple[int, float] | None = None  # the running item, and when it was first seen
    looked: float = 0.0  # when its timeout was last checked
    expired: int | None = None  # the item that has timed out

    def next_look(self) -> float | None:
        """Return when to check this chunk's timeout next, or None if there is no need."""
        if self.chunk.timeout is None or self.cancelled:
            return None
        soon = max(self.looked, self.since) + min(_LOOK, max(self.chunk.timeout / 10, STEAL_AFTER))
        return min(soon, self.timed[1] + self.chunk.timeout) if self.timed else soon


@dataclass(slots=True)
class _WorkerState:
    """What the scheduler knows of one worker."""

    ready: bool = False
    leases: list[_Lease] = field(default_factory=list)  # the first is running
    served: int = 0  # how many chunks it has ended, which count towards its quota


class Scheduler:
    """Assigns chunks to workers, enforces timeouts, and moves work from busy workers to idle ones."""

    def __init__(self, quota: int | None = None) -> None:
        """With a `quota`, each worker is replaced after that many chunks, and workers never share a chunk."""
        self.size, self._quota = 0, quota
        self._workers: dict[int, _WorkerState] = {}
        self._queue: deque[Chunk] = deque()

    def handle(self, event: Event, now: float) -> list[Action]:
        """Apply an event, and return the actions that the engine must carry out."""
        actions: list[Action] = _HANDLERS[type(event)](self, event, now) or []
        if any(isinstance(action, Lose) for action in actions):
            return actions  # nothing more starts until the next event, in case the loss ends the job
        return actions + self._dispatch(now)

    def chunks_of(self, job: int) -> int:
        """Return how many of the job's chunks are queued, or may still be reported on."""
        leased = sum(lease.chunk.job == job and not lease.void for lease in self._leases())
        return leased + sum(chunk.job == job for chunk in self._queue)

    def has_room(self) -> bool:
        """Return whether the queue is short enough to submit more chunks."""
        return len(self._queue) <= self.size

    def chunk_at(self, place: LaneId) -> Chunk:
        """Return this lane's chunk, so that the engine can tell which items a worker's report is about."""
        return self._lease(place).chunk

    def holds(self, place: LaneId) -> bool:
        """Return whether this lane has a chunk. A remote worker's answer to a trim may come after that has ended."""
        return place[0] in self._workers and any(lease.place == place for lease in self._workers[place[0]].leases)

    def next_at(self, place: LaneId) -> int:
        """Return the first item in this lane that has not been reported, which is suspect if its machine is lost."""
        return self._lease(place).next

    @property
    def busy(self) -> bool:
        """Whether any worker has a chunk, so that a cluster must still be polled. Safe to read from any thread."""
        return any(worker.leases for worker in list(self._workers.values()))

    def places(self) -> list[LaneId]:
        """Return the worker and lane of every chunk that workers hold: the lanes to read for a `Tick`."""
        return [lease.place for lease in self._leases()]

    def running(self) -> dict[int, tuple[int, Chunk]]:
        """Return the current lane and chunk of each busy worker, ignoring chunks that were taken back."""
        live = [lease for lease in self._leases() if not lease.void]
        return {lease.place[0]: (lease.place[1], lease.chunk) for lease in reversed(live)}

    def surplus(self) -> list[int]:
        """Return the idle workers beyond the pool's size, for the engine to stop."""
        return [index for index, worker in self._workers.items() if index >= self.size and not worker.leases]

    def next_tick(self) -> float | None:
        """Return the earliest time at which a `Tick` may have something to do, or None."""
        idle = any(not worker.leases for worker in self._usable().values())
        times = []
        for worker in self._workers.values():
            if worker.ready and worker.leases:
                head = worker.leases[0]
                if head.cancelled and not head.void:
                    times.append(head.since + GRACE)
                if idle and any(map(self._may_divide, worker.leases)):
                    times.append(head.since + STEAL_AFTER)
                if (look := head.next_look()) is not None:
                    times.append(look)
        return min(times, default=None)

    def _may_divide(self, lease: _Lease) -> bool:
        """Return whether an idle worker could take over some or all of this chunk."""
        if lease.cancelled or lease.next >= lease.stop or self._quota:
            return False
        waiting = lease is not self._workers[lease.place[0]].leases[0]
        return waiting or lease.chunk.block_end(lease.next) < lease.stop

    def _leases(self) -> Iterator[_Lease]:
        return (lease for worker in self._workers.values() for lease in worker.leases)

    def _lease(self, place: LaneId) -> _Lease:
        return next(lease for lease in self._workers[place[0]].leases if lease.place == place)

    def _usable(self) -> dict[int, _WorkerState]:
        """Return the workers that may be given chunks: those that are ready, and within the pool's size."""
        return {index: worker for index, worker in self._workers.items() if worker.ready and index < self.size}

    def _requeue(self, lease: _Lease, start: int, stop: int) -> None:
        """Put a lease's items from `start` to `stop` at the front of the queue, except cancelled ones."""
        if start < (stop := min(stop, lease.wanted)):
            self._queue.appendleft(replace(lease.chunk, start=start, stop=stop))

    def _end(self, lease: _Lease, suspects: range = range(0)) -> list[Action]:
        """Queue a lease's unreported items again, except the lost ones: one that timed out, or else the `suspects`."""
        if lease.expired is not None:
            suspects = range(lease.expired, lease.expired + 1)
        lost = range(max(suspects.start, lease.next), min(suspects.stop, lease.stop, lease.wanted))
        if not lost:
            self._requeue(lease, lease.next, lease.stop)
            return []
        self._requeue(lease, lost.stop, lease.stop)
        self._requeue(lease, lease.next, lost.start)
        return [Lose(chunk=lease.chunk, items=lost, timed_out=lease.expired is not None)]

    def _start_missing(self) -> list[Action]:
        missing = [index for index in range(self.size) if index not in self._workers]
        self._workers.update({index: _WorkerState() for index in missing})
        return list(map(Start, missing))

    def _dispatch(self, now: float) -> list[Action]:
        """Send queued chunks to workers, one to each before any gets a second. Start missing workers if needed."""
        if not self._queue:
            return []
        actions, usable = self._start_missing(), self._usable()
        for depth in range(1 if self._quota else LANES):
            for index, worker in usable.items():
                if self._queue and len(worker.leases) == depth:
                    chunk, taken = self._queue.popleft(), [lease.place[1] for lease in worker.leases]
                    place = index, next(lane for lane in range(LANES) if lane not in taken)
                    worker.leases.append(
                        _Lease(
                            place=place, chunk=chunk, next=chunk.start, stop=chunk.stop, wanted=chunk.stop, since=now
                        )
                    )
                    actions.append(Send(place, chunk))
        return actions

    def _on_resized(self, event: Resized, now: float) -> list[Action]:
        self.size = event.size
        return self._start_missing()

    def _on_worker_ready(self, event: WorkerReady, now: float) -> None:
        self._workers[event.worker].ready = True

    def _on_worker_exited(self, event: WorkerExited, now: float) -> list[Action]:
        """Give up the items that may have killed the worker, and queue the rest of its chunks again."""
        leases = reversed(self._workers.pop(event.worker).leases)
        return [action for lease in leases for action in self._end(lease, event.suspects[lease.place[1]])]

    def _on_submitted(self, event: Submitted, now: float) -> None:
        self._queue.append(event.chunk)

    def _on_reported(self, event: Reported, now: float) -> list[Action]:
        lease = self._lease(event.place)
        lease.next += event.settled
        return self._give_back(lease, range(0), now) if event.ended else []

    def _on_abandoned(self, event: Abandoned, now: float) -> list[Action]:
        """Give up the rest of a chunk whose worker could not load its items or the shared data."""
        lease = self._lease(event.place)
        return self._give_back(lease, range(lease.next, lease.stop), now)

    def _give_back(self, lease: _Lease, suspects: range, now: float) -> list[Action]:
        """End a lease that its worker has finished with, and dismiss the worker if it has reached its quota."""
        worker = self._workers[lease.place[0]]
        worker.leases.remove(lease)
        if worker.leases:
            worker.leases[0].since = now
        worker.served += 1
        if worker.served == self._quota:
            worker.ready = False
            return [Dismiss(lease.place[0]), *self._end(lease, suspects)]
        return self._end(lease, suspects)

    def _on_cancelled(self, event: Cancelled, now: float) -> list[Action]:
        """Drop the job's queued items from `event.first` on, and interrupt chunks with no earlier item left."""
        queue = [replace(c, stop=min(c.stop, event.first)) if c.job == event.job else c for c in self._queue]
        self._queue = deque(chunk for chunk in queue if chunk.start < chunk.stop)
        actions: list[Action] = []
        for lease in self._leases():
            if lease.chunk.job == event.job:
                lease.wanted = min(lease.wanted, event.first)
                if lease.next >= event.first and not lease.cancelled:
                    actions += self._interrupt(lease, now)
        return actions

    def _interrupt(self, lease: _Lease, now: float) -> list[Action]:
        """Mark a lease as cancelled, and return the actions that stop its worker from running it."""
        lease.cancelled, lease.since = True, now
        return [Trim(lease.place, lease.next), Interrupt(lease.place)]

    def _time(self, lease: _Lease, event: Tick, now: float) -> list[Action]:
        """Interrupt the running item if it has exceeded its timeout.

        The time counts from the first tick that finds the item running, so no item is stopped early.
        """
        if lease.chunk.timeout is None or lease.cancelled:
            return []
        running, lease.looked = event.running[lease.place], now
        if running < lease.next or lease.place in event.untimed:
            lease.timed = None
        elif not lease.timed or lease.timed[0] != running:
            lease.timed = running, now
        elif now >= lease.timed[1] + lease.chunk.timeout:
            lease.expired = running
            return [Expire(lease.place), *self._interrupt(lease, now)]
        return []

    def _on_trimmed(self, event: Trimmed, now: float) -> None:
        """Queue again the items that a trimmed lane will no longer run."""
        lease = self._lease(event.place)
        started = lease.next if event.running == UNCLAIMED else lease.chunk.block_end(event.running)
        keep = max(event.limit, started)
        if keep < lease.stop:
            self._requeue(lease, keep, lease.stop)
            lease.stop = keep
        lease.void = lease.void or (event.running == UNCLAIMED and keep == lease.chunk.start)

    def _on_tick(self, event: Tick, now: float) -> list[Action]:
        """Interrupt items that have timed out, kill workers that ignore an interrupt, and find work for idle ones."""
        actions: list[Action] = []
        spare: list[tuple[int, int, _Lease]] = []
        for index, worker in self._workers.items():
            if not (worker.ready and worker.leases):
                continue
            head = worker.leases[0]
            actions += self._time(head, event, now)
            if head.cancelled and not head.void and now >= head.since + GRACE:
                worker.ready = False
                actions.append(Kill(index))
            elif now >= head.since + STEAL_AFTER:
                spare += [(*self._spare_part(lease, event.running[lease.place]), lease) for lease in worker.leases]
                if not head.cancelled:
                    head.since = now
        idle = sum(not worker.leases for worker in self._usable().values())
        spare.sort(key=lambda part: -part[0])
        return actions + [Trim(lease.place, limit) for count, limit, lease in spare[:idle] if count > 0]

    def _spare_part(self, lease: _Lease, running: int) -> tuple[int, int]:
        """Return how many of a lease's items an idle worker could take over, and the index of the first.

        That is all of a chunk that has not started, or about half of what remains of a running one.
        """
        if lease.cancelled or self._quota:
            return 0, lease.stop
        if running == UNCLAIMED and lease is not self._workers[lease.place[0]].leases[0]:
            return lease.stop - lease.next, lease.next
        current = max(running, lease.next)
        limit = lease.chunk.block_end(max(current, (current + lease.stop + 1) // 2 - 1))
        return lease.stop - limit, limit


_HANDLERS: dict[type, Any] = {
    Resized: Scheduler._on_resized,
    WorkerReady: Scheduler._on_worker_ready,
    WorkerExited: Scheduler._on_worker_exited,
    Submitted: Scheduler._on_submitted,
    Reported: Scheduler._on_reported,
    Abandoned: Scheduler._on_abandoned,
    Cancelled: Scheduler._on_cancelled,
    Trimmed: Scheduler._on_trimmed,
    Tick: Scheduler._on_tick,
}
