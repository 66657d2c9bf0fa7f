"""The kernel's connections to the relays. They run in the Dask client's event loop, over its own connections."""

import asyncio
import os
import secrets
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.backends.dask import wire
from parallel_magics.backends.dask.presence import Backlog, Presence, waiting_tasks
from parallel_magics.backends.dask.relay import parallel_magics_call
from parallel_magics.errors import ParallelError, headline, tell_of_fault
from parallel_magics.transfer.channel import Bell
from parallel_magics.transfer.segment import Segment

_PIECE = 16 << 20  # bytes of shared data in one message, which passes through Dask's scheduler
_IDLE_SECONDS = 5.0
_ROLL_CALL_SECONDS = 0.5
_SETTLE_SECONDS = 0.1
# Asks a Dask worker for its Python version, its host name, and whether it has this package. This is an expression for
# `eval`, since a pickled function would need the same version of Python.
_WHO = """(
    tuple(__import__("sys").version_info[:2]),
    __import__("socket").gethostname(),
    __import__("importlib.util").util.find_spec("parallel_magics") is not None,
)"""


class Unfit(ParallelError):
    """Raised when a machine cannot run the job, because of its Python version or its packages."""


class Joined(NamedTuple):
    """The event that a Dask worker has passed its checks, and can host our workers."""

    link: "RelayLink"


class Lost(NamedTuple):
    """The event that a Dask worker can no longer be reached."""

    link: "RelayLink"
    error: Exception | None  # None if the scheduler just no longer lists it


class Heard(NamedTuple):
    """The event that a relay has replied to a poll."""

    link: "RelayLink"
    reply: wire.PollReply
    offset: float  # our clock minus the relay's


@dataclass
class _Upload:
    """The progress of uploading a job's shared data to one machine."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    place: system.machine.Whereabouts | None = None
    size: int = 0


class RelayLink:
    """The connection to the relay in one Dask worker. It sends commands in order, and polls for news."""

    def __init__(self, post: "ClusterLinks", address: str, capacity: int) -> None:
        self._post, self.address, self.capacity = post, address, capacity
        self.host = self.machine = address
        self.token = secrets.token_hex(8)
        self._queue: deque[tuple[wire.Command, Segment | None]] = deque()
        # `_filled` wakes the task that sends commands, and `_needed` wakes the one that polls between jobs.
        self._filled, self._needed = asyncio.Event(), asyncio.Event()
        self._uploads: dict[int, _Upload] = {}
        self._has: set[str] = set()  # the packages that the Dask worker is known to have
        self._tasks: list[asyncio.Task[None]] = []
        self._calls, self._sending = 0, False
        self.lost = False

    def __str__(self) -> str:
        return f"{self.host} (the Dask worker {self.address})"

    async def _run(self, function: Any, *arguments: Any, seconds: float = wire.LEASE_SECONDS) -> Any:
        """Call a function in the Dask worker's own process, and wait up to `seconds` for its result."""
        call = self._post.client.run(function, *arguments, workers=[self.address])
        self._calls += 1
        try:
            return (await asyncio.wait_for(call, seconds))[self.address]
        finally:
            self._calls -= 1

    @property
    def is_quiet(self) -> bool:
        """Whether no command or call is under way, or the link is lost. `settle` waits for this after a job."""
        return self.lost or not (self._queue or self._sending or self._calls)

    async def _call(self, method: str, *arguments: Any, seconds: float = wire.LEASE_SECONDS) -> Any:
        """Call a method of the relay, and return its result. Raise `ConnectionError` if the relay has ended."""
        if (answer := await self._run(parallel_magics_call, self.token, method, *arguments, seconds=seconds)) is None:
            raise ConnectionError("parallel-magics has stopped there")
        return answer[0]

    async def greet(self) -> None:
        """Start the relay. Raise `Unfit` unless the Dask worker has the same Python and the same parallel-magics."""
        version, self.host, installed = await self._run(eval, _WHO, {})
        if tuple(version) != sys.version_info[:2]:
            theirs, ours = (".".join(map(str, each)) for each in (version, sys.version_info[:2]))
            raise Unfit(f"{self} has Python {theirs}, and the notebook has {ours}. Start the cluster with {ours}.")
        if not installed:
            raise Unfit(f"{self} lacks the package parallel-magics. Install it there.")
        try:
            release, self.machine = await self._call("greet")
        except (ImportError, AttributeError) as error:
            raise Unfit(f"{self} cannot import parallel-magics ({headline(error)}). Install it there anew.") from None
        if release != wire.release():
            await self.close()
            raise Unfit(f"{self} has another release of parallel-magics than the notebook. Install the same one.")

    async def require(self, packages: set[str]) -> None:
        """Raise `Unfit` if the Dask worker lacks any of these packages."""
        if missing := packages - self._has and await self._call("find_missing", sorted(packages - self._has)):
            names = ", ".join(missing)
            raise Unfit(f"{self} lacks {names}, which the job uses. Install {'them' if missing[1:] else 'it'} there.")
        self._has |= packages

    def open(self) -> None:
        """Start the background tasks that send commands and poll for news."""
        self._tasks = [asyncio.create_task(self._keep(work)) for work in (self._send_all, self._poll)]

    def post(self, command: wire.Command, shared: Segment | None = None) -> None:
        """Queue a command for the relay, with the shared data to upload first. Any thread may call this."""
        self._queue.append((command, shared))
        self._post.soon(self._filled.set)

    async def _keep(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run one of the link's background loops, and mark the link as lost if it raises."""
        try:
            await work()
        except Exception as error:
            self.lose(error)

    def lose(self, error: Exception | None = None) -> None:
        """Mark the link as lost, tell the engine once, and stop the link's background tasks."""
        if not self.lost:
            self.lost = True
            if error:
                self._post.tell_if_fault(error)
            self._post.tell(Lost(link=self, error=error))
            for task in self._tasks:
                task.cancel()

    async def close(self) -> None:
        """Stop the link's background tasks, and ask the relay to end with its workers."""
        self.lost = True
        for task in self._tasks:
            task.cancel()
        try:
            await self._call("close")
        except Exception as error:  # the relay ends by itself once the kernel is silent
            self._post.tell_if_fault(error)

    async def _send_all(self) -> None:
        """Keep sending the queued commands in batches, after uploading the shared data that they need."""
        while await self._filled.wait():
            self._filled.clear()
            self._needed.set()
            self._sending = True
            commands: list[wire.Command] = []
            while self._queue:
                command, shared = self._queue.popleft()
                if isinstance(command, wire.Forget):
                    self._uploads.pop(command.job, None)
                    self._post.uploads.pop((self.machine, command.job), None)
                elif isinstance(command, wire.RemoteSend):
                    if shared and command.job is not None:
                        await self._upload(command.job, shared)
                    command = command._replace(contents=[bytes(each.map()) for each in command.contents])
                commands.append(command)
            if commands:
                await self._call("obey", commands, seconds=20 * wire.LEASE_SECONDS)
            self._sending = False

    async def _upload(self, job: int, segment: Segment) -> None:
        """Upload the part of a job's shared data that the machine lacks. Dask workers on one machine share a file."""
        common = self._post.uploads.setdefault((self.machine, job), _Upload())
        async with common.lock:
            if job not in self._uploads:
                place = await self._call("open_shared", job, common.place)
                common.place = common.place or place
                self._uploads[job] = common if place == common.place else _Upload()
            upload = self._uploads[job]
            while upload.size < os.fstat(segment.fd or 0).st_size:
                data = system.files.read_at(segment.fd or 0, _PIECE, upload.size)
                await self._call("write_shared", job, upload.size, data, seconds=20 * wire.LEASE_SECONDS)
                upload.size += len(data)

    async def _poll(self) -> None:
        """Keep asking the relay for news, and pass each reply to the engine.

        Between jobs no call is left waiting, since Dask would log it as an error when the cluster closes.
        """
        while True:
            if (seconds := self._post.patience()) is None:
                self._needed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._needed.wait(), _IDLE_SECONDS)
                if (seconds := self._post.patience()) is None and not await self._post.client.nthreads([self.address]):
                    return self.lose()  # the cluster has shrunk, and would log a call to this worker as an error
            reply = await self._call("poll", seconds or 0.0, seconds=20 * wire.LEASE_SECONDS)
            self._post.tell(Heard(link=self, reply=reply, offset=time.perf_counter() - reply.time))

    async def check(self) -> None:
        """Ping the relay, and mark the link as lost if it does not answer.

        A large message may take long, so only this short one has a tight deadline.
        """
        try:
            await self._call("obey", [])
        except Exception as error:
            self.lose(error)


class ClusterLinks:
    """Manages the links to all of one client's Dask workers. For the engine, it takes the place of the launcher."""

    def __init__(self, client: Any, patience: Callable[[], float | None], backlog: Callable[[], Backlog]) -> None:
        """Start watching the cluster. `patience` returns how long a poll may wait, or None while there is no job."""
        self._client, self._loop, self.patience = weakref.ref(client), client.loop.asyncio_loop, patience
        self._backlog, self._presence = backlog, Presence()
        self.links: dict[str, RelayLink] = {}
        self.uploads: dict[tuple[str, int], _Upload] = {}
        self.required: set[str] = set()  # the packages that the open jobs need
        self.events: deque[Joined | Lost | Heard | str | ParallelError] = deque()
        self.words = ""  # the error output that came with the latest worker's exit
        self._greetings: dict[str, asyncio.Task[None]] = {}
        self._unfit: set[str] = set()
        self.bell = Bell()
        self._watching = asyncio.run_coroutine_threadsafe(self._watch(), self._loop)

    @property
    def client(self) -> Any:
        """The Dask client. Raises `ConnectionError` if it is no longer running."""
        if (client := self._client()) is None or client.status != "running":
            raise ConnectionError("the client is closed")
        return client

    def soon(self, callback: Callable[..., object], *arguments: object, delay: float = 0) -> None:
        """Schedule a callback on the client's event loop, from any thread."""
        with suppress(RuntimeError):  # the client has closed its loop
            self._loop.call_soon_threadsafe(self._loop.call_later, delay, callback, *arguments)

    def tell(self, event: Joined | Lost | Heard | str | ParallelError) -> None:
        """Queue an event for the engine, and wake the engine."""
        self.events.append(event)
        self.bell.ring()

    def tell_if_fault(self, error: Exception) -> None:
        """Report the error as an internal fault, unless it is expected.

        A machine that has gone raises `OSError`, and a client that is closing may raise anything.
        """
        if not isinstance(error, OSError) and getattr(self._client(), "status", None) == "running":
            tell_of_fault("a link to the Dask cluster", error)

    def wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine on the client's event loop, and wait for it in the calling thread, which must be another.

        This raises `Unfit`, or whatever Dask raises for a scheduler that it cannot reach.
        """
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(0.1)
                _ = self.client
            future.result()
        finally:
            future.cancel()

    async def _roll_call(self) -> list["asyncio.Task[None]"]:
        """Drop the links to Dask workers that have left, and greet new ones.

        Return the greetings that are under way.
        """
        present = await asyncio.wait_for(self.client.nthreads(), wire.LEASE_SECONDS)
        for address, link in list(self.links.items()):
            if link.lost or address not in present:
                self.links.pop(address).lose()
        for address in present.keys() - self.links.keys() - self._greetings.keys() - self._unfit:
            self._greetings[address] = asyncio.create_task(self._greet(RelayLink(self, address, present[address])))
            self._greetings[address].add_done_callback(asyncio.Task.exception)
        return list(self._greetings.values())

    async def _greet(self, link: RelayLink) -> None:
        """Connect to a new Dask worker, and tell the engine whether it has joined or is unfit."""
        try:
            await link.greet()
            await link.require(self.required)
        except Unfit as error:
            self._unfit.add(link.address)
            is_alone = not self.links and len(self._greetings) == 1 and self.patience() is not None
            self.tell(ParallelError(str(error)) if is_alone else f"{error} The job goes on without it.")
            raise
        except Exception as error:  # unless the Dask worker is leaving, the next roll call tries again
            self.tell_if_fault(error)
            await asyncio.sleep(_ROLL_CALL_SECONDS)
        else:
            self.links[link.address] = link
            link.open()
            self.tell(Joined(link))
            self.show_work()
        finally:
            del self._greetings[link.address]

    async def gather(self) -> None:
        """Connect to every new Dask worker before a job starts, and raise `Unfit` if any cannot be used."""
        self._unfit.clear()
        await asyncio.gather(*map(asyncio.shield, await self._roll_call()))

    async def require(self, packages: set[str]) -> None:
        """Raise `Unfit` if any connected Dask worker lacks one of these packages. Other errors are ignored."""
        results = await asyncio.gather(
            *(link.require(packages) for link in self.links.values()), return_exceptions=True
        )
        for error in results:
            if isinstance(error, Unfit):
                raise error

    def show_work(self) -> None:
        """Update the placeholder tasks that make the open jobs visible to Dask."""
        if self.patience() is None:
            return self._presence.withdraw()
        links = [link for link in self.links.values() if not link.lost]
        tasks = waiting_tasks(self._backlog(), sum(link.capacity for link in links))
        try:
            self._presence.show(self.client, {link.token: link.address for link in links}, tasks)
        except Exception as error:
            self.tell_if_fault(error)

    def settle(self) -> None:
        """Wait briefly for the calls under way to finish.

        The user may close the cluster right after a job, and Dask would log an unfinished call.
        """
        deadline = time.perf_counter() + _SETTLE_SECONDS
        while time.perf_counter() < deadline and not all(link.is_quiet for link in list(self.links.values())):
            time.sleep(0.001)

    async def _watch(self) -> None:
        """Keep the placeholder tasks up to date and, while there is work, watch for Dask workers that come and go."""
        checks: dict[RelayLink, asyncio.Task[None]] = {}
        next_check = 0.0
        while True:
            await asyncio.sleep(_ROLL_CALL_SECONDS)
            self.show_work()
            if self.patience() is None:
                continue
            try:
                await self._roll_call()
            except Exception as error:
                self.tell_if_fault(error)
                self.tell(lost_scheduler(error))
                return
            if time.perf_counter() > next_check:
                next_check = time.perf_counter() + _IDLE_SECONDS
                checks = {link: task for link, task in checks.items() if not task.done()}
                checks |= {
                    link: asyncio.create_task(link.check()) for link in self.links.values() if link not in checks
                }

    def last_words(self) -> str:
        """Return the error output that came with the latest worker's exit, which may explain a failed start."""
        return self.words

    def stop(self) -> None:
        """Close all links. A relay that does not get the message ends by itself later."""

        async def close_all() -> None:
            await asyncio.gather(*(link.close() for link in self.links.values()))

        self.bell.close()
        self._presence = Presence()
        with suppress(OSError, RuntimeError):  # the client, or its loop, has closed
            self._watching.cancel()
            if self.client:
                asyncio.run_coroutine_threadsafe(close_all(), self._loop).result(1)


def lost_scheduler(error: BaseException | None = None) -> ParallelError:
    """Return the error for the user when the Dask client has closed or cannot reach its scheduler."""
    why = f" ({headline(error)})" if error else ""
    return ParallelError(
        f"The Dask client has lost its scheduler, or was closed{why}. What had finished is in pm.last_job().results."
    )
