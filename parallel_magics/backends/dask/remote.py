"""The kernel's proxy for a worker on another machine."""

import sys
import time
from typing import Any

from parallel_magics.backends.dask import wire
from parallel_magics.backends.dask.links import ClusterLinks, Heard, RelayLink
from parallel_magics.pool.members import Member, Remains
from parallel_magics.telemetry.lanes import LANES, Lane
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.telemetry.stalls import patience

_KILL_SECONDS = 0.4  # an interrupt must return even if the machine does not answer


class RemoteWorker(Member):
    """The kernel's proxy for a worker on another machine. Its lanes are copies, as of the relay's last reply."""

    def __init__(self, index: int, post: ClusterLinks, link: RelayLink, preload: list[str]) -> None:
        super().__init__(index, None)
        self.link, self.host, self.page, self._post = link, link.host, None, post
        self.lanes = [Lane(memoryview(bytearray(64)).cast("q")) for _ in range(LANES)]
        self.chunks = [0] * LANES  # how many chunks each lane has been assigned
        self.sources: object = None  # the user's modules that the worker has been sent
        self.last: list[Remains] = [Remains(on_purpose=False)] * LANES  # what each lane was doing at the exit
        self._asked = [sys.maxsize] * LANES  # the limit of a trim that is not answered yet
        self._figures: dict[str, Any] = {"row": {}, "frames": [], "still": None, "devices": []}
        self._heard = time.perf_counter()  # when the figures arrived
        link.post(wire.RemoteStart(serial=self.serial, number=index, preload=preload))

    def assign(self, lane: int, job: int, stop: int) -> None:
        """Prepare a lane for a chunk that is about to be sent, both in our copy and on the worker's machine."""
        self.chunks[lane] += 1
        self._asked[lane] = sys.maxsize
        self.lanes[lane].reset(job, stop)
        self.link.post(wire.Assign(serial=self.serial, lane=lane, job=job, stop=stop))

    def trim(self, lane: int, limit: int) -> None:
        """Ask the relay to let no block start from `limit` on. The answer comes later, to `note_trim`."""
        if limit < self._asked[lane]:
            self._asked[lane] = limit
            self.link.post(wire.RemoteTrim(serial=self.serial, lane=lane, limit=limit))

    def note_trim(self, answer: wire.RemoteTrimmed) -> bool:
        """Record the answer to a `trim`. Return False if it is about an earlier chunk."""
        if answer.chunk != self.chunks[answer.lane]:
            return False
        self.lanes[answer.lane].cells[0] = answer.running
        if answer.limit == self._asked[answer.lane]:
            self._asked[answer.lane] = sys.maxsize
        return True

    def note_expiry(self, lane: int) -> None:
        """Save a timed-out item's last known stack for the timeout's report, and ask the relay for a fresh one."""
        self.expiry = self._figures["frames"]
        self.link.post(wire.RemoteExpire(self.serial, lane))

    def interrupt(self, lane: int) -> None:
        self.link.post(wire.RemoteInterrupt(self.serial, lane))

    def kill(self) -> None:
        """Ask the relay to kill the worker, and report its exit after a moment even if the relay does not answer."""
        self.link.post(wire.RemoteKill(self.serial))
        end = wire.RemoteExited(
            serial=self.serial,
            cause="SIGKILL",
            chunks=[-1] * LANES,
            remains=[Remains(on_purpose=True)] * LANES,
            last_words="",
        )
        self._post.soon(
            self._post.tell, Heard(link=self.link, reply=wire.PollReply(0, [end]), offset=0), delay=_KILL_SECONDS
        )

    def stack(self, item: int) -> list[Frame]:
        """Return the stack that the relay last reported, whichever item it was for."""
        return list(self._figures["frames"])

    def stalled_for(self, position: object, usual: float) -> float | None:
        """Return for how many seconds the relay has seen no progress, or None if that is too short for a stall."""
        seconds: float | None = self._figures["still"]
        return seconds if seconds and seconds >= patience(usual, may_be_meant=False) else None

    def remains(self, lane: int) -> Remains:
        """Return what the dead worker was doing in this lane."""
        return self.last[lane]

    def note_state(self, state: wire.RemoteState) -> None:
        """Update our copies of the lanes and figures. Ignore a lane's state if it is about an earlier chunk."""
        for lane, chunk, own, cells in zip(self.lanes, state.chunks, self.chunks, state.lanes, strict=True):
            if chunk == own:
                lane.cells[:] = memoryview(cells).cast("q")
        if state.figures:
            self._figures, self._heard = state.figures, time.perf_counter()

    def note_progress(self) -> None:
        """Drop the reported stack and stall time, which are out of date once the worker has moved on."""
        self._figures = self._figures | {"still": None, "frames": []}

    def note_exit(self, end: wire.RemoteExited, offset: float) -> None:
        """Record what each lane was doing when the worker exited. A chunk that was still on its way is not blamed."""
        for lane, (chunk, remains) in enumerate(zip(end.chunks, end.remains, strict=True)):
            since = remains.since and remains.since + offset
            self.last[lane] = (
                remains._replace(since=since) if chunk == self.chunks[lane] else Remains(remains.on_purpose)
            )

    def entry(self, pool: int) -> dict[str, Any]:
        """Return the worker's entry for the status board, with the figures that its relay last reported."""
        row = dict(self._figures["row"])
        if row.get("item_seconds") is not None:
            row["item_seconds"] += time.perf_counter() - self._heard
        if not self.shares:  # the figures may be from before the job's end
            row |= dict.fromkeys(("item", "item_index", "item_seconds", "job")) | {"state": "idle"}
        return super().entry(pool) | {"done": self.done, "remote": self._figures | {"row": row}}
