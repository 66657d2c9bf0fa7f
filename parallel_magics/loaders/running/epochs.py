"""The kernel's side of an epoch: it hands sampler keys to the workers as torch does, and collects their batches."""

import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from parallel_magics import errors
from parallel_magics.errors import ParallelError
from parallel_magics.jobs import debugging, randomness
from parallel_magics.jobs.failures import located
from parallel_magics.jobs.reporting.output import Output, output_limit, shell
from parallel_magics.loaders.plan import EpochPlan, Queue, Seeds
from parallel_magics.loaders.running.audit import Audit
from parallel_magics.loaders.running.columns import stacked
from parallel_magics.loaders.running.fetching import Again, Begin, EpochTask, Fetch, Fetched
from parallel_magics.loaders.running.workers import LoaderWorker, loader_workers
from parallel_magics.pool.context import current_context
from parallel_magics.pool.modules import own_modules
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.stalls import StallDetector
from parallel_magics.telemetry.text import duration
from parallel_magics.transfer import references
from parallel_magics.transfer.adapters import multiprocessing_
from parallel_magics.transfer.data_cache import data_cache
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.pickling import Loose, Packing, pack, unpack_loose
from parallel_magics.transfer.reducers.inheritance import InheritedResources
from parallel_magics.transfer.scope import Scope
from parallel_magics.transfer.segment import LastingSegment
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker import resident
from parallel_magics.worker.messages import JobSpec

_LOOK = 0.2  # seconds between checks for a timeout or a stall
_epochs = itertools.count()

NextKeys = Callable[[], Any]  # draws the next batch's keys, and raises StopIteration after the last


class WorkerDied(errors.WorkerDied, RuntimeError):
    """A loader worker has died. This is also a `RuntimeError`, which existing code expects from torch."""


class ItemTimeout(errors.ItemTimeout, RuntimeError):
    """A batch has exceeded the loader's timeout. This is also a `RuntimeError`, as in torch."""


class LoaderState:
    """What a loader keeps from one epoch to the next."""

    def __init__(self) -> None:
        self.audit = Audit()
        self.segment = LastingSegment()


class Epochs:
    """Supplies batches to one torch iterator: for one epoch, or for all of them if the workers are persistent."""

    def __init__(self, memory: LoaderState) -> None:
        self._memory, self._pid = memory, os.getpid()
        self.workers: list[LoaderWorker] = []
        self._shared, self._inherited = SharedData({}), InheritedResources()  # the dataset, and what it inherits
        # batch number -> worker index, for batches requested but not yet taken, in request order
        self._owed: dict[int, int] = {}
        self._arrived: dict[int, tuple[Fetched, list[memoryview]]] = {}  # by batch number: the reply and its buffers
        self._numbers = itertools.count()
        self._begun = 0  # the number of epochs begun
        self._sent: object = None  # the data last sent, to detect whether the dataset has changed
        self._stopped: str | None = None  # why the epoch has ended early
        self.cold = False  # this epoch had to start workers

    def begin(self, plan: EpochPlan, seeds: Seeds, next_keys: NextKeys) -> None:
        """Start an epoch: set up the workers, and request the batches to prefetch."""
        self._plan, self._stopped, self._owed, self._arrived = plan, None, {}, {}
        self._active, self._turns = [True] * plan.workers, itertools.cycle(range(plan.workers))
        self._output, self._longest_wait = Output(output_limit()), 0.0
        self._memory.audit.begin_epoch()
        try:
            self._send_dataset(plan, seeds)
            for _ in range(plan.prefetch * plan.workers):
                self._ask(next_keys)
        except BaseException:
            self.close("it could not begin")
            raise

    def _pack(self, plan: EpochPlan, inherited: InheritedResources) -> SharedData:
        """Pickle the dataset, the loader's functions and the notebook's library patches for the workers."""
        shared = SharedData(vars(sys.modules["__main__"]), uses_cache=True)
        shared.segment = self._memory.segment = self._memory.segment.renewed()
        shared.reducers = inherited.reducer_for
        with plan.guard, multiprocessing_.spawning(inherited):
            shared.add(stacked(plan.source)._asdict())
        shared.add_patches()
        own_modules.warn_of_edits(shared.own_modules)
        return shared

    def _send_dataset(self, plan: EpochPlan, seeds: Seeds) -> None:
        """Acquire workers if needed, and send them the epoch's dataset and seeds.

        As with a fork, each epoch starts from the dataset as it is now. Persistent workers keep their copy if it has
        not changed.
        """
        loader_workers.reactor.pump(0)
        if len(self.workers) != plan.workers or any(worker.death for worker in self.workers):
            self.close(None)
        inherited, goes_on, sent = InheritedResources(), bool(self.workers), self._sent
        try:
            shared = self._pack(plan, inherited)
        except BaseException:
            inherited.close()
            raise
        self._begun += 1
        self._sent = shared.parcels, self._memory.segment, self._memory.segment.files
        if goes_on and self._sent == sent:
            inherited.close()
            self.cold = False
            with loader_workers.reactor.locked():
                for worker in self.workers:
                    loader_workers.send(worker, Again(seeds))
            return
        self._inherited.close()
        self._shared, self._inherited = shared, inherited
        if not goes_on:
            self._epoch = next(_epochs)
            self.workers = loader_workers.acquire(self._epoch, plan.workers, plan.imports)
            # Replacements for persistent workers must not repeat the random numbers of the earlier ones.
            seeds = seeds._replace(base=seeds.base ^ (self._begun - 1) << 16)
        self.cold = not all(worker.process.ready for worker in self.workers)
        spec = JobSpec(
            task=EpochTask(),
            context=current_context(),
            workers=plan.workers,
            threads=1,
            entropy=randomness.of_seed(0),
            private=(),
            output_limit=output_limit(),
            factories=resident.living_factories(),
            trees=data_cache.numbers(),
            holds_failures=shell() is not None,
            checks_changes=False,
        )
        with loader_workers.reactor.locked():
            for worker_id, worker in enumerate(self.workers):
                command = Begin(
                    epoch=self._epoch,
                    spec=spec,
                    shares=shared.parcels,
                    mapped=shared.segment.fd is not None,
                    imports=plan.imports,
                    worker_id=worker_id,
                    seeds=seeds,
                    is_iterable=plan.is_iterable,
                    hash_mark=hash(__package__),
                    keeps_generators=goes_on,
                )
                worker.process.trees.update(parcel.tree for parcel in shared.parcels if parcel.tree)
                loader_workers.send(worker, command, [shared.segment, *inherited.descriptors])

    def _ask(self, next_keys: NextKeys) -> None:
        """Draw the next batch's keys, and send them to a worker.

        Keys are drawn exactly when torch would draw them, since a sampler may share the model's generator.
        """
        try:
            keys = next_keys()
        except StopIteration:
            return
        if not any(self._active):
            return
        if self._plan.in_order:
            worker_id = next(worker_id for worker_id in self._turns if self._active[worker_id])
        else:
            worker_id = min(itertools.compress(itertools.count(), self._active), key=list(self._owed.values()).count)
        if not all_flat(keys if type(keys) is list else [keys]):
            how = Packing(namespace=self._shared.namespace, known=self._shared.known)
            keys = pack(keys, how, lambda: {"the sampler's keys": keys}).loose(snapshot=True)
        number, worker = next(self._numbers), self.workers[worker_id]
        with loader_workers.reactor.locked():
            self._owed[number] = worker_id
            loader_workers.send(worker, Fetch(number=number, keys=keys, freed=worker.mirror.take_freed()))

    def next(self, next_keys: NextKeys) -> Any:
        """Return the next batch. As in torch, the epoch can continue after the dataset raises an error."""
        while self._owed:
            try:
                number = self._wait()
            except BaseException as error:
                self.close(f"of {type(error).__name__}")
                raise
            worker_id, (message, views) = self._owed.pop(number), self._arrived.pop(number)
            self._active[worker_id] &= message.records > 0
            self._ask(next_keys)
            if message.events:
                self._output.add(message.events)
                self._output.show_item(0)
            if message.clues:
                self._memory.audit.add(message.clues, self._plan.name, self._plan.workers)
            if message.records:
                return self._open(message, views, worker_id)
        if self._stopped:
            raise ParallelError(f"This epoch has ended, because {self._stopped}. Iterate over the loader again.")
        if not self._plan.persistent:
            self.close(None)
        raise StopIteration

    def _open(self, message: Fetched, views: list[memoryview], worker_id: int) -> Any:
        """Unpickle and return a batch, or raise the error that the worker sent in its place."""
        data = views.pop() if message.data is None else message.data
        resolve = references.resolver(self._shared.objects)
        value = unpack_loose(
            Loose(data=data, buffers=tuple(views), memo_keys=(), records=message.records),
            Scope(self._shared.namespace),
            resolve,
        )[0]
        if not message.failed:
            return value
        if isinstance(value, SystemExit):  # re-raising it would end the user's own program
            raise WorkerDied(f"The dataset called sys.exit({value.code!r}).") from value
        contact = loader_workers.contact(self.workers[worker_id])
        debugging.note_origin(value, contact, (message.epoch, message.number), f"batch {message.number}")
        raise value

    def _collect(self) -> int | None:
        """Empty the workers' inboxes, and return the number of a batch that can be taken now, if any."""
        for worker in self.workers:
            while worker.inbox:
                message, views = worker.inbox.popleft()
                if message.number in self._owed:
                    self._arrived[message.number] = message, views
        wanted = itertools.islice(self._owed, 1) if self._plan.in_order else self._owed
        return next((number for number in wanted if number in self._arrived), None)

    def _wait(self) -> int:
        """Wait for a batch and return its number, handling deaths, timeouts, stalls and breakpoints meanwhile."""
        since = looked = time.perf_counter()
        detector: StallDetector | None = StallDetector()
        while (number := self._collect()) is None:
            awaited = list(self._owed.values())[: 1 if self._plan.in_order else None]
            for worker_id in awaited:
                if self.workers[worker_id].death and not self.workers[worker_id].inbox:
                    raise self._death(worker_id)
            loader_workers.reactor.pump(min(_LOOK, self._plan.timeout or _LOOK), until=self._has_mail)
            if (worker := self.workers[awaited[0]]).lane.stage is Stage.PAUSED and worker.process.replies:
                debugging.attend(loader_workers.contact(worker), worker.page.text)
                since, detector = time.perf_counter(), StallDetector()
            worker, now = self.workers[awaited[0]], time.perf_counter()
            if now - looked < min(_LOOK, self._plan.timeout or _LOOK) or worker.inbox or worker.death:
                continue
            looked = now
            # Startup does not count towards the timeout.
            if not worker.process.ready or worker.lane.stage is Stage.SHARED:
                since = now
            elif 0 < self._plan.timeout < now - since:
                opening = f"The loader timed out after {self._plan.timeout:g} s. {self._doing(worker)}"
                raise ItemTimeout(located(opening, worker.process.stack(-1)))
            if detector and self._tell_of_stall(worker, detector):
                detector = None
        self._longest_wait = max(self._longest_wait, time.perf_counter() - since)
        return number

    def _has_mail(self) -> bool:
        """Return whether any worker has sent a batch, so that `_wait` should wake up and look at it."""
        return any(worker.inbox for worker in self.workers)

    def _doing(self, worker: LoaderWorker) -> str:
        """Return a sentence that says what the worker is working on."""
        return f"Worker {worker.worker_id} of {self._plan.name} is on {worker.page.text or 'its start'}"

    def _tell_of_stall(self, worker: LoaderWorker, detector: StallDetector) -> bool:
        """Print a notice if the worker has stalled, and return whether it has."""
        position = worker.worker_id, worker.page.done, worker.page.text
        if seconds := worker.process.pid and detector.stalled_for(worker.process.pid, position, self._longest_wait):
            opening = (
                f"The loader has stalled: no progress and no CPU use for {duration(seconds)}. {self._doing(worker)}"
            )
            advice = "It goes on waiting. An interrupt ends the epoch, and so would the loader's timeout."
            print(located(opening, worker.process.stack(-1), advice), file=sys.stderr, flush=True)
        return bool(seconds)

    def _death(self, worker_id: int) -> WorkerDied:
        """Return the error to raise for the dead worker with this index."""
        death, who = self.workers[worker_id].death, f"worker {worker_id} of {self._plan.name}"
        assert death is not None
        opening = f"{death.words} killed {who} with {death.cause}" if death.words else f"{who} ended with {death.cause}"
        advice = "The next epoch has a new worker."
        advice += " A breakpoint() in the dataset lets you step through that sample." * bool(death.words)
        return WorkerDied(located(opening, death.frames, advice))

    def queue(self) -> Queue | None:
        """Return the state of the prefetch queue, or None without workers. Safe to call from any thread.

        The monitor shows from it how many batches are ready, and which worker the loop is waiting for.
        """
        workers, owed = self.workers, dict(self._owed)
        if not workers:
            return None
        there = {*self._arrived.copy(), *(message.number for worker in workers for message, _ in worker.inbox.copy())}
        owing = [worker_id for number, worker_id in owed.items() if number not in there]
        capacity = self._plan.prefetch * self._plan.workers
        return Queue(
            ready=len(owed) - len(owing), capacity=capacity, blocker=next(iter(owing), None), pids=[], owing=set(owing)
        )

    def close(self, reason: str | None = None) -> None:
        """Release the workers. With a `reason`, asking for another batch raises an error that gives it."""
        workers, self.workers, self._owed, self._arrived = self.workers, [], {}, {}
        self._stopped = reason
        if os.getpid() == self._pid:
            self._inherited.close()
            loader_workers.release(workers) if workers else None
