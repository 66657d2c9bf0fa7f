"""The relay, which runs in a Dask worker's event loop, starts our worker processes, and forwards their messages.

Dask cannot stop running code, and tries a crashing task four times, so items never run in Dask's own process.
"""

import asyncio
import importlib.util
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from parallel_magics import system
from parallel_magics.backends.dask import wire
from parallel_magics.pool.launcher import Launcher
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.telemetry.gauges import Gauge
from parallel_magics.telemetry.gpu_memory import Attribution
from parallel_magics.telemetry.rows import device_rows, worker_row
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.segment import Segment

_FIGURES_INTERVAL = 0.9
_MOST_FRAMES = 8
_LOG = logging.getLogger("distributed.worker")

_relays: dict[str, "_Relay"] = {}  # by the token of a kernel's link


async def parallel_magics_call(token: str, method: str, *arguments: Any) -> Any:
    """Call a method of the relay for `token`, and return its result in a list, or None if there is no such relay.

    The kernel makes all its calls to a relay through this function.
    """
    if method == "greet":
        _relays[token] = _Relay(token)
    if (relay := _relays.get(token)) is None:
        return None
    relay.heard = time.perf_counter()
    return [await getattr(relay, method)(*arguments)]


def parallel_magics_hold(token: str) -> None:
    """Keep Dask from retiring this worker, by sleeping as a task for as long as the relay has a job.

    The task secedes from Dask's thread pool, to leave its place to the user's tasks.
    """
    sys.modules["distributed"].secede()
    logging.getLogger("distributed.worker.state_machine").addFilter(_is_not_our_hold)
    time.sleep(1)  # this task may start before the job's first poll has set `has_job`
    while (relay := _relays.get(token)) and relay.has_job:
        time.sleep(0.1)


def _is_not_our_hold(record: logging.LogRecord) -> bool:
    """Filter out Dask's warning that `parallel_magics_hold` is still running when a worker closes right after a job."""
    return "execute('parallel-magics-job-" not in record.getMessage()


def _is_not_our_call(record: logging.LogRecord) -> bool:
    """Filter out the line that Dask logs for each of our calls, which would flood its log."""
    return record.args != (parallel_magics_call.__name__,)


class _RelayedWorker:
    """One worker process that a relay has started, and what the kernel is told of its state."""

    def __init__(self, serial: int, process: WorkerProcess) -> None:
        self.serial, self.process, self.chunks = serial, process, [0] * len(process.lanes)
        self.gauge: Gauge | None = None

    def state(self, gpus: Attribution | None) -> wire.RemoteState:
        """Return a copy of the worker's lanes, with its figures for the monitor if `gpus` is given."""
        lanes = [lane.cells.tobytes() for lane in self.process.lanes]
        return wire.RemoteState(
            serial=self.serial, chunks=self.chunks[:], lanes=lanes, figures=self._figures(gpus) if gpus else None
        )

    def _figures(self, gpus: Attribution) -> dict[str, Any] | None:
        """Return the worker's state, resource use and stack for the monitor, or None if it has no process."""
        process, page = self.process, self.process.page
        with suppress(psutil.Error):
            if not process.pid:
                return None
            gauge = self.gauge = self.gauge or Gauge(process.pid)
            gauge.read()
            if gauge.shares_age >= 1:
                gauge.read_shares()
            row, lane = worker_row(process.entry(0) | {"ready": True}, page, gauge), page.active
            still = process.stalled_for((row["job"], row["item_index"], row["done"], lane and lane.stage), 0)
            keys = "state", "item", "item_index", "item_seconds", "job", "cpu_percent", "memory_bytes"
            frames = process.stack(lane.running)[:_MOST_FRAMES] if lane and (row["item_seconds"] or 0) > 0.3 else []
            figures = {key: row[key] for key in keys} | {"gpus": gpus.of(process.pid, page.figures())}
            return {"row": figures, "frames": frames, "still": still if lane else None, "devices": device_rows(gpus)}
        return None


class _ChannelRegistry:
    """Registers the workers' and the launcher's channels with the asyncio event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def connect(self, channel: Channel, read: Callable[[], object]) -> None:
        channel.link.on_readable(self._loop, read)

    def disconnect(self, channel: Channel) -> None:
        channel.link.on_readable(self._loop, None)
        channel.link.on_writable(self._loop, None)

    def watch_backlog(self, channel: Channel) -> None:
        """Send what the channel can take now, and the rest of its unsent data whenever there is room."""
        channel.flush()
        channel.link.on_writable(self._loop, (lambda: self.watch_backlog(channel)) if channel.backlog else None)


class _Relay:
    """Starts and directs our worker processes inside one Dask worker, for one kernel."""

    def __init__(self, token: str) -> None:
        self._token, self._lines = token, _ChannelRegistry()
        self._launcher: Launcher | None = None
        self._charges: dict[int, _RelayedWorker] = {}  # the workers that this relay has started, by serial
        self._shared: dict[int, Segment] = {}  # each job's shared data
        self._news: list[wire.News] = []
        self._woken = asyncio.Event()
        self._figures_due = 0.0
        self.heard, self.has_job = time.perf_counter(), False  # `heard`: the time of the kernel's last call
        self._guard = asyncio.create_task(self._close_after_kernel())
        _LOG.addFilter(_is_not_our_call)

    async def _close_after_kernel(self) -> None:
        """Close the relay once the kernel has been silent for `wire.LEASE_SECONDS`."""
        try:
            while time.perf_counter() < self.heard + wire.LEASE_SECONDS:
                await asyncio.sleep(1)
        finally:
            self._close()

    async def greet(self) -> wire.Welcome:
        """Return this side's release and machine, so that the kernel can check them."""
        return wire.Welcome(wire.release(), system.machine.identity())

    async def find_missing(self, packages: list[str]) -> list[str]:
        """Return those of the packages that are not installed here."""
        importlib.invalidate_caches()
        return [name for name in packages if importlib.util.find_spec(name) is None]

    async def open_shared(self, job: int, neighbours: system.machine.Whereabouts | None) -> system.machine.Whereabouts:
        """Open the file for a job's shared data, and return where it is.

        The file of another relay on this machine (`neighbours`) is reused if it can be opened.
        """
        fd = system.machine.borrow_file(neighbours) if neighbours else None
        segment = self._shared[job] = Segment(system.files.nameless() if fd is None else fd)
        return neighbours if neighbours and fd is not None else system.machine.whereabouts(segment.fd or 0)

    async def write_shared(self, job: int, offset: int, data: bytes) -> None:
        """Store a piece of a job's shared data, which the kernel uploads into the file from `open_shared`."""
        system.files.write_at(self._shared[job].fd or 0, data, offset)

    async def poll(self, seconds: float) -> wire.PollReply:
        """Wait up to `seconds` for news, and return it with each worker's state. Between jobs `seconds` is 0."""
        self.has_job = seconds > 0
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), seconds)
        self._woken.clear()
        news, self._news, gpus = self._news, [], None
        if time.perf_counter() >= self._figures_due:
            self._figures_due, gpus = time.perf_counter() + _FIGURES_INTERVAL, Attribution()
        states = [charge.state(gpus) for charge in self._charges.values()]
        return wire.PollReply(time.perf_counter(), [*news, *states])

    async def obey(self, commands: list[wire.Command]) -> None:
        """Carry out the kernel's commands, in order. An empty list serves as a ping."""
        for command in commands:
            match command:
                case wire.Wake():
                    self._woken.set()
                case wire.Forget(job):
                    self._shared.pop(job, None)
                case wire.RemoteStart():
                    self._start(command)
                case _ if charge := self._charges.get(command.serial):  # else it has died, as the kernel will hear
                    self._direct(charge, command)

    async def close(self) -> None:
        self._guard.cancel()
        self._close()

    def _tell(self, news: wire.News) -> None:
        """Queue news for the kernel, and end the poll that is waiting."""
        self._news.append(news)
        self._woken.set()

    def _direct(self, charge: _RelayedWorker, command: wire.Command) -> None:
        """Carry out a command that is addressed to one worker."""
        process = charge.process
        match command:
            case wire.RemoteSend(_, body, job, contents):
                segments = [] if job is None else [self._shared[job]]
                for content in contents:
                    segments.append(Segment())
                    segments[-1].add(content)
                process.channel.send_bytes(body, segments)
                self._lines.watch_backlog(process.channel)
            case wire.Assign(_, lane, job, stop):
                charge.chunks[lane] += 1
                process.assign(lane, job, stop)
            case wire.RemoteTrim(serial, lane, limit):
                self._tell(
                    wire.RemoteTrimmed(
                        serial=serial,
                        lane=lane,
                        chunk=charge.chunks[lane],
                        limit=limit,
                        running=process.trim(lane, limit),
                    )
                )
            case wire.RemoteInterrupt(_, lane):
                process.interrupt(lane)
            case wire.RemoteExpire(serial, lane):
                self._tell(wire.Expired(serial, process.stack(process.lanes[lane].running)))
            case wire.RemoteKill():
                process.kill()
            case wire.Stop():
                self._drop(charge)

    def _start(self, command: wire.RemoteStart) -> None:
        """Start a worker, and the launcher if necessary. A failure is reported as that worker's exit."""
        try:
            self._launcher = self._launcher or Launcher(self._lines, self, decode=bytes)
            process = self._launcher.start(command.number, command.preload)
            self._charges[command.serial] = _RelayedWorker(command.serial, process)
        except (OSError, ValueError) as error:
            self._tell(wire.RemoteExited(serial=command.serial, cause=str(error), chunks=[], remains=[], last_words=""))

    def _charge_of(self, worker: WorkerProcess) -> _RelayedWorker:
        """Return the relay's record of this worker process."""
        return next(charge for charge in self._charges.values() if charge.process is worker)

    def on_message(self, worker: WorkerProcess, message: bytes, segments: list[Segment]) -> None:
        """Forward a worker's message to the kernel, with a copy of its shared memory. The launcher calls this."""
        memory = segments[0].map() if segments else None
        self._tell(
            wire.Message(
                serial=self._charge_of(worker).serial, body=message, content=memory.tobytes() if memory else None
            )
        )

    def on_exit(self, worker: WorkerProcess, cause: str) -> None:
        """Tell the kernel that a worker has exited, and what it was doing. The launcher calls this."""
        assert self._launcher is not None
        charge, remains = self._charge_of(worker), [worker.remains(lane) for lane in range(len(worker.lanes))]
        self._tell(
            wire.RemoteExited(
                serial=charge.serial,
                cause=cause,
                chunks=charge.chunks,
                remains=remains,
                last_words=self._launcher.last_words(),
            )
        )
        self._drop(charge)

    def on_breakdown(self, error: OSError | None) -> None:
        """Report every worker as exited, because a connection has failed or (with None) the launcher has ended."""
        for charge in list(self._charges.values()):
            self.on_exit(
                charge.process, f"its Dask worker's {error}" if error else "the end of the process that started it"
            )
        self._stop_launcher()

    def _drop(self, charge: _RelayedWorker) -> None:
        """Kill a worker and forget it, without telling the kernel."""
        assert self._launcher is not None
        self._launcher.drop(self._charges.pop(charge.serial).process)

    def _stop_launcher(self) -> None:
        if self._launcher:
            self._launcher.stop()
        self._launcher = None
        self._charges.clear()

    def _close(self) -> None:
        _relays.pop(self._token, None)
        self._stop_launcher()
        self._shared.clear()
        self._woken.set()
        if not _relays:
            _LOG.removeFilter(_is_not_our_call)
