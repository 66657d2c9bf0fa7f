"""A pool on a Dask cluster: one worker of ours for each thread of each Dask worker."""

import functools
import math
import pickle
import sys
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.backends.dask import bundle, wire
from parallel_magics.backends.dask.links import ClusterLinks, Heard, Joined, Lost, RelayLink, Unfit, lost_scheduler
from parallel_magics.backends.dask.presence import TASK_SECONDS, Backlog
from parallel_magics.backends.dask.remote import RemoteWorker
from parallel_magics.errors import ParallelError, headline
from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.pool import events
from parallel_magics.pool.accounts import RunAccount
from parallel_magics.pool.engine import Engine
from parallel_magics.pool.members import Member, Remains
from parallel_magics.pool.processes import fork_safe
from parallel_magics.pool.watchdog import start_watchdog
from parallel_magics.telemetry.lanes import LANES, Stage
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.environment.imports import Sources
from parallel_magics.worker.messages import Report, RunChunk, report_of

CALL_COST = 0.0018  # seconds for one call through Dask's scheduler
_MOST_MACHINES_LOST = 3  # an item that was running on this many lost machines is taken to be the cause
_EMPTY_SECONDS = 3.0  # how long a job waits on an empty cluster before the user is told
_WAITING = "The Dask cluster has no workers, so the job waits for one. An interrupt keeps what has finished."

_engines: "weakref.WeakKeyDictionary[Any, ClusterEngine]" = weakref.WeakKeyDictionary()
_names: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
system.processes.on_fork(_engines.clear)


def choose_pool(client: Any) -> PoolChoice:
    """Return the pool for a Dask client, connecting to its cluster if necessary."""
    if client.asynchronous:
        raise TypeError("pool takes a Dask client that was not made with asynchronous=True")
    variables = vars(sys.modules["__main__"])
    if client.status != "running":  # a resumed job uses the variable's current client, as with its function
        name = _names.get(client, "")
        if not (isinstance(today := variables.get(name), type(client)) and today.status == "running"):
            cure = f" as `{name}`, after which a job can be resumed" if name else ""
            raise ParallelError(f"The Dask client is {client.status}. Connect a new one{cure}.")
        client = today
    if client not in _names:
        _names[client] = next((name for name, each in list(variables.items()) if each is client and name[0] != "_"), "")
    publisher.start()
    engine = _engines.get(client) or _engines.setdefault(client, ClusterEngine())
    engine.connect(client)
    return PoolChoice(engine=engine, workers=engine.size_for(1), threads=1)


def chunk_cost(workers_per_link: float) -> float:
    """Estimate a chunk's overhead in seconds, by which a job decides how large to make its chunks.

    A chunk takes one Dask call each way, which it shares with some other chunks for the same Dask worker.
    """
    return Engine.chunk_cost + 2 * CALL_COST / math.sqrt(workers_per_link)


class ClusterEngine(Engine):
    """Runs a pool whose workers are started by relays on a Dask cluster, as its machines come and go."""

    is_local = False
    chunk_cost = chunk_cost(1)
    launcher: ClusterLinks | None

    def __init__(self) -> None:
        super().__init__()
        self._links: list[RelayLink] = []
        self._vacant: list[int] = []  # workers that the scheduler waits for, and no machine has room for
        self._remote: dict[int, RemoteWorker] = {}  # by each worker's serial number
        self._sources: dict[int, Sources] = {}  # the source of the user's modules, for each open job
        self._latest_sources = Sources({})  # workers keep these, so equal ones are not sent again
        self._timed: set[int] = set()  # the jobs that have a timeout
        self._strikes: Counter[tuple[int, int]] = Counter()  # machines lost while running each (job, item)
        self._empty_since: float | None = None
        self._opened: dict[int, float] = {}  # when each open job was opened
        self._first_joined = 0.0  # when the cluster last ceased to be empty

    def connect(self, client: Any) -> None:
        """Connect to the cluster if that has not been done, and take in the Dask workers that it has now."""
        with self._pool_lock():
            self._last_used = time.perf_counter()
            if self.launcher is None:
                self.launcher = ClusterLinks(client, self._patience, self._backlog)
                self.reactor.connect(self.launcher.bell, functools.partial(self._read, self.launcher))
                start_watchdog(self)
            post = self.launcher
        self._wait_for(post, post.gather())
        with self._pool_lock():
            self._read(post)

    def _wait_for(self, post: ClusterLinks, work: Any) -> None:
        """Wait for `work` on the cluster's links, and turn any failure into a `ParallelError` for the user."""
        try:
            post.wait_for(work)
        except Unfit as error:
            raise ParallelError(str(error)) from None
        except Exception as error:
            raise lost_scheduler(error) from None

    def _patience(self) -> float | None:
        """Return how long a poll may wait for news, or None if there is no work.

        The wait is short for a job with a timeout, which needs to know soon which item is running.
        """
        return 0.1 if self._timed else 1.0 if self.accounts or self.scheduler.busy else None

    def _backlog(self) -> Backlog:
        """Estimate the work that the open jobs have left, so that an adaptive cluster can scale to it.

        Until one of a job's items has finished, each is assumed to take as long as the workers have spent so far.
        """
        items, seconds = 0, 0.0
        for account in list(self.accounts.values()):
            left = account.items_left
            began = max(self._opened.get(account.id, 0.0), self._first_joined) if self._links else math.inf
            items += left
            seconds += left * (account.usual_seconds or max(TASK_SECONDS, time.perf_counter() - began))
        return Backlog(items=items, seconds=seconds)

    def size_for(self, wanted: int) -> int:
        """Return how many workers a job gets: the cluster's capacity, whatever is `wanted`.

        That is never less than the pool's present size, or than 1.
        """
        return max(1, self.scheduler.size, sum(link.capacity for link in self._links))

    def open(self, account: RunAccount, size: int, chunks: list[events.Chunk]) -> None:
        """Start a job, once the cluster is known to have the packages that it needs. Errors go to its inbox."""
        try:
            if (post := self.launcher) is None:
                raise self.last_error or lost_scheduler()
            packed = bundle.pack_for(account.spec.context, account.shared)
            self._wait_for(post, post.require(packed.packages))
        except ParallelError as error:
            account.inbox.append(error)
            return
        account.spec = account.spec._replace(context=packed.context)
        with self._pool_lock():
            post.required = post.required | packed.packages
            self._opened[account.id] = time.perf_counter()
            known = (each for each in (self._latest_sources, *self._sources.values()) if each == packed.sources)
            self._sources[account.id] = self._latest_sources = next(known, packed.sources)
            if chunks[0].timeout is not None:
                self._timed.add(account.id)
                self._tell_all(wire.Wake())
        if self.launcher is post:
            super().open(account, self.size_for(size), chunks)
            post.soon(post.show_work)
        else:
            account.inbox.append(self.last_error or lost_scheduler())

    def close(self, account: RunAccount) -> None:
        """Unregister a run. After the last one, wait briefly for the Dask calls that are under way."""
        super().close(account)
        if (post := self.launcher) and not (self.accounts or self.reactor.reentered):
            post.settle()

    def _close(self, account: RunAccount) -> None:
        super()._close(account)
        self._timed.discard(account.id)
        self._sources.pop(account.id, None)
        self._opened.pop(account.id, None)
        self._tell_all(wire.Forget(account.id))
        if not self.accounts and self.launcher:
            self.launcher.required = set()
            self.launcher.soon(self.launcher.show_work)
            self._strikes.clear()
            self._tell_all(wire.Wake())

    def _tell_all(self, command: wire.Command) -> None:
        for link in self._links:
            link.post(command)

    def _start(self, index: int) -> bool:
        """Start a worker on a Dask worker that has room. If none has, start it when another joins."""
        taken = Counter(worker.link for worker in self._remote.values())
        roomy = [link for link in self._links if taken[link] < link.capacity and not link.lost]
        if not (roomy and self.launcher):
            self._vacant.append(index)
            return True
        worker = RemoteWorker(index, self.launcher, roomy[0], fork_safe(self._libraries()))
        self.workers[index] = self._remote[worker.serial] = worker
        return True

    def _send(self, worker: Member, message: object, segments: Sequence[Segment] = ()) -> None:
        """Send a message to a worker through its relay. Before a chunk, send any of the user's modules it lacks."""
        assert isinstance(worker, RemoteWorker)
        used, job, shared = [each for each in segments if each.fd is not None], None, None
        if isinstance(message, RunChunk):
            if worker.sources is not (sources := self._sources[message.job]):
                worker.sources = sources
                self._send(worker, sources)
            if message.shares and segments[0].fd is not None:
                job, shared = message.job, used.pop(0)
        worker.link.post(
            wire.RemoteSend(serial=worker.serial, body=pickle.dumps(message, 5), job=job, contents=used), shared
        )

    def _let_go(self, worker: Member) -> None:
        """Have the relay end a worker that has been removed from the pool."""
        self._remote.pop(worker.serial).link.post(wire.Stop(worker.serial))

    def _read(self, post: ClusterLinks) -> None:
        """Handle the events that the links have queued for the engine."""
        post.bell.silence()
        while post.events and self.launcher is post:
            match post.events.popleft():
                case Heard(_, reply, offset):
                    for news in reply.news:
                        if worker := self._remote.get(news.serial):
                            self._on_news(worker, news, offset)
                case Joined(link):
                    self._on_joined(link)
                case Lost(link, error):
                    self._on_lost(link, error)
                case str(words):
                    self._remark(words)
                case ParallelError() as error:
                    self._shut_down(error)

    def _remark(self, words: str) -> None:
        """Send a message for the user to every open job."""
        for account in self.accounts.values():
            account.inbox.append(words)

    def _on_news(self, worker: RemoteWorker, news: wire.News, offset: float) -> None:
        """Handle one piece of news from a remote worker. Adding `offset` converts its times to the kernel's clock."""
        match news:
            case wire.Message(_, body, content):
                message = pickle.loads(body)
                if type(message) is tuple:
                    message = report_of([message])
                    worker.note_progress()
                elif isinstance(message, Report):
                    message = message._replace(time=message.time + offset, last_began=message.last_began + offset)
                    worker.note_progress() if message.done or message.ended else None
                self._on_message(worker, message, memoryview(bytearray(content)) if content else None)
            case wire.RemoteState():
                worker.note_state(news)
            case wire.RemoteTrimmed(_, lane, _, limit, running):
                if worker.note_trim(news) and self.scheduler.holds((worker.index, lane)):
                    self._handle(events.Trimmed(place=(worker.index, lane), limit=limit, running=running))
            case wire.Expired(_, frames):
                worker.expiry = frames
            case wire.RemoteExited():
                worker.note_exit(news, offset)
                if self.launcher:
                    self.launcher.words = news.last_words
                self._on_worker_exit(worker, news.cause)

    def _on_joined(self, link: RelayLink) -> None:
        """Start our workers on a new Dask worker: first those that had no room, and then more for the open jobs."""
        if not self._links:
            self._first_joined = time.perf_counter()
        self._links.append(link)
        self.chunk_cost = chunk_cost(max(1, sum(each.capacity for each in self._links) / len(self._links)))
        vacant, self._vacant = self._vacant, []
        for index in vacant:
            self._start(index)
        if self.accounts:
            self._resize(self.size_for(1))

    def _on_lost(self, link: RelayLink, error: Exception | None) -> None:
        """Handle a lost Dask worker. Its items run again elsewhere, but one that was on several lost machines fails."""
        if link not in self._links:
            return
        self._links.remove(link)
        running = self.scheduler.running()
        for worker in [each for each in self._remote.values() if each.link is link]:
            worker.last = [Remains(on_purpose=True)] * LANES
            if worker.index in running:
                lane, chunk = running[worker.index]
                item = max(worker.lanes[lane].running, self.scheduler.next_at((worker.index, lane)))
                self._strikes[chunk.job, item] += 1
                if self._strikes[chunk.job, item] >= _MOST_MACHINES_LOST:
                    worker.last[lane] = Remains(
                        on_purpose=False, stage=Stage.RUNNING, suspects=range(item, item + 1), frames=worker.stack(item)
                    )
            self._on_worker_exit(worker, f"the loss of its Dask worker, {_MOST_MACHINES_LOST} times over")
        with suppress(ConnectionError):  # raised if the client has closed, which is reported separately
            if self.launcher and self.launcher.client:
                why = f" ({headline(error)})" if error else ""
                self._remark(f"{link} has left or was lost{why}. Its unfinished items run again elsewhere.")

    def do_housekeeping(self) -> None:
        """Shut down if the client has closed, and tell the user if jobs are waiting on an empty cluster."""
        try:
            _ = self.launcher and self.launcher.client
        except ConnectionError:
            self._shut_down(lost_scheduler())
        if self._links or not self.accounts:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = time.perf_counter()
        elif time.perf_counter() > self._empty_since + _EMPTY_SECONDS:
            self._empty_since = float("inf")
            self._remark(_WAITING)

    def _shut_down(self, error: ParallelError) -> None:
        if self.launcher:
            self.reactor.disconnect(self.launcher.bell)
        super()._shut_down(error)
        self._links, self._vacant, self._timed = [], [], set()

    def disown(self) -> None:
        # Do nothing in a forked child of the kernel, since the connections belong to the Dask client.
        pass
