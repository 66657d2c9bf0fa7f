"""The loader worker's side of an epoch: the commands that the kernel sends it, and its replies."""

import importlib
import operator
import sys
import time
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.errors import CannotSend, add_note, hide_our_frames
from parallel_magics.loaders.adapters import fastai_, torch_
from parallel_magics.loaders.plan import COLLATING, BatchSource, Seeds
from parallel_magics.loaders.running import samples
from parallel_magics.loaders.running.audit import Clues, Witness
from parallel_magics.loaders.running.slabs import SlabChanges, SlabPosition, WorkerSlabs
from parallel_magics.telemetry.gpu_memory import own_figures
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.telemetry.text import glance
from parallel_magics.transfer import references
from parallel_magics.transfer.pickling import Loose, Packed, Parcel, pack, unpack_loose
from parallel_magics.transfer.reducers import inheritance
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.commands import Services
from parallel_magics.worker.debugging.debugger import debugger
from parallel_magics.worker.messages import JobSpec, OutputEvent
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.reports import pack_error
from parallel_magics.worker.session import Session

_MOST_INLINE = 8192  # larger pickles go in a slab: a full socket would block the worker during training
_FIGURES_INTERVAL = 1.0

_slabs = WorkerSlabs()  # this worker's shared memory for batches


class EpochTask(NamedTuple):
    """A placeholder task for a loader worker's `Session`, since such a worker runs commands and no chunks."""

    local: tuple[str, ...] = ()
    cure: str = "Return tensors, arrays or plain data from the dataset and from collate_fn."

    def label_values(self, values: list[Any]) -> dict[str, Any]:
        """Name the value, for the error message when it cannot be sent."""
        return {"batch": values[0]}

    def start(self, session: Session) -> Any:
        """Return a placeholder for the runner that a `Session` expects."""
        return self


class Fetched(NamedTuple):
    """A worker's reply: a batch, the error that it raised, or only changes to the worker's slabs."""

    epoch: int
    number: int
    changes: SlabChanges
    data: bytes | None = None  # the pickle, unless it is the last of `places`
    places: list[SlabPosition] = []  # noqa: RUF012
    records: int = 0  # the number of pickled records; 0 at the end of an iterable dataset
    failed: bool = False
    events: list[OutputEvent] = []  # noqa: RUF012
    clues: Clues | None = None


class Begin(NamedTuple):
    """The command to begin an epoch.

    The shared data's segment comes with it if `mapped` is set, followed by the descriptors that the dataset needs.
    """

    epoch: int
    spec: JobSpec
    shares: list[Parcel]
    mapped: bool
    imports: tuple[str, ...]
    worker_id: int  # the worker's id in its loader, as `get_worker_info` gives it
    seeds: Seeds
    is_iterable: bool
    hash_mark: int  # the kernel's `hash(__package__)`, by which a worker tells whether it hashes strings alike
    keeps_generators: bool  # a persistent worker is getting a changed dataset, and must not be reseeded

    def run(self, services: Services, segments: list[Segment]) -> None:
        global _epoch
        End().run(services, [])
        debugger.let_go()
        _epoch = _Epoch(self, services, segments)


class Again(NamedTuple):
    """The command to start a persistent worker's next epoch with the dataset that it already has."""

    seeds: Seeds

    def run(self, services: Services, segments: list[Segment]) -> None:
        if _epoch:
            _epoch.again(self.seeds)


class Fetch(NamedTuple):
    """The command to make the batch with these keys."""

    number: int
    keys: Any  # plain keys, or a `Loose` pickle of them
    freed: list[int]  # the slabs that the kernel has finished with

    def run(self, services: Services, segments: list[Segment]) -> None:
        _slabs.give_back(self.freed)
        if _epoch:
            _epoch.fetch(self.number, self.keys)


class GiveBack(NamedTuple):
    """The command to reuse these slabs, of which the kernel no longer holds any view."""

    freed: list[int]

    def run(self, services: Services, segments: list[Segment]) -> None:
        _slabs.give_back(self.freed)
        if dropped := _slabs.take_dropped():
            services.channel.send(Fetched(epoch=-1, number=-1, changes=SlabChanges([], dropped)))


class End(NamedTuple):
    """The command to clean up after an epoch that has finished or was abandoned."""

    def run(self, services: Services, segments: list[Segment]) -> None:
        global _epoch
        if _epoch:
            torch_.clear_worker_info()
            services.close(_epoch.session)
            _epoch = capture.locate = None


class _Abandoned(BaseException):
    """Raised in a worker to stop work on an epoch that the kernel has abandoned."""


class _Epoch:
    """One epoch in a loader's worker: it loads the dataset, and makes the batches that it is asked for."""

    def __init__(self, command: Begin, services: Services, segments: list[Segment]) -> None:
        self._command, self._services, self._page, self._lane = command, services, services.page, services.page.lanes[0]
        self.session = session = Session(command.spec)
        memory = segments.pop(0).map() if command.mapped else None
        session.unopened += [(parcel, memory) for parcel in command.shares]
        inheritance.passed[:] = segments
        self._broken: BaseException | None = None
        self._ended, self._number, self._drawn, self._figures_due = False, 0, 0, 0.0
        self._keys: list[object] = []
        self._words = ""  # the current activity, such as "sample 3"
        capture.room, capture.locate = command.spec.output_limit, lambda: (0, 0)
        self._attempt(self._set_up)

    def _attempt(self, work: Any) -> None:
        """Run a setup function. If it fails, keep the error, which every batch then raises."""
        self._lane.enter(Stage.SHARED)
        self._lane.claim(0)
        self._page.activate(0)
        try:
            work()
        except BaseException as error:
            if self._lane.stage is Stage.RUNNING:
                add_note(error, f"Raised by {self._words}, in loader worker {self._command.worker_id}.")
            self._broken = error
        self._rest()

    def _set_up(self) -> None:
        """Load the dataset, and initialize this process as torch would initialize its own worker."""
        command, session = self._command, self.session
        self.at("the loading of the dataset")
        system.memory.heap.keep(256 << 20)
        for name in command.imports:
            importlib.import_module(name)
        self._services.prepare(session)
        self._source = source = BatchSource(*(session.roots[field] for field in BatchSource._fields))
        self._lane.enter(Stage.RUNNING)
        self.at("worker_init_fn")
        worker_id = command.worker_id, command.spec.workers
        torch_.init_worker(source, *worker_id, command.seeds, command.keeps_generators, _slabs.allocate)
        self._dataset = source.dataset
        if fastai_.is_feeder(source.dataset):
            self._dataset = fastai_.follow_samples(source.dataset, self)
            torch_.forget_asking()
        variables = {name: value for name, value in session.namespace.items() if name[:2] != "__"}
        self._witness = Witness(self._dataset, variables | fastai_.pipelines(source.dataset), command.is_iterable)
        if command.hash_mark != hash(__package__):
            session.namespace.setdefault("hash", self._witness.hash)
        self._start()

    def _start(self) -> None:
        """Make the function that fetches batches, which starts an iterable dataset from its beginning."""
        self._lane.enter(Stage.RUNNING)
        self.at(f"{type(self._dataset).__name__}.__iter__")
        self._ended, self._drawn = False, 0
        self._fetcher = samples.make_fetcher(self._source, None if self._dataset is not self._source.dataset else self)

    def again(self, seeds: Seeds) -> None:
        """Start a persistent worker's next epoch, unless its setup has failed."""
        if not self._broken:
            torch_.reseed_pipes(self._source.dataset, seeds)
            self._attempt(self._start)

    def at(self, words: str) -> None:
        """Record the current activity on the worker's page, or raise `_Abandoned` if the epoch is over."""
        if self._lane.job != self._command.epoch:
            raise _Abandoned
        self._words = words
        self._page.begin_item(self._number, words)

    def at_sample(self, key: object) -> None:
        """Record that the sample with this key is being loaded."""
        self._keys.append(key)
        self.at(f"sample {key if type(key) is int else _describe(key)}")

    def at_next_sample(self) -> None:
        """Record that an iterable dataset's next sample is being loaded."""
        self._drawn += 1
        self.at(f"sample {self._drawn - 1} of the worker's stream")

    def _rest(self) -> None:
        """Show this worker as idle on its page."""
        self._lane.enter(Stage.BETWEEN)
        self._page.activate(None)

    def fetch(self, number: int, keys: Any) -> None:
        """Make one batch, and send it or its error to the kernel."""
        self._number, self._keys, clues = number, [], None
        self._lane.enter(Stage.RUNNING)
        self._lane.claim(number)
        debugger.lane = self._lane
        self._page.activate(0)
        try:
            self.at(f"batch {number}")
            packed, clues = self._make(keys)
            failed = False
        except _Abandoned:
            self._rest()
            return
        except BaseException as error:
            if self._command.spec.holds_failures:
                debugger.hold((self._command.epoch, number), error, self.session.namespace)
            packed, failed = pack_error(self._explain(error), self.session), True
        finally:
            debugger.end_tracing()
        self._send(number, packed, failed, clues)

    def _make(self, keys: Any) -> tuple[Packed | None, Clues | None]:
        """Return the pickled batch and any clues for the audit. Both are None once an iterable dataset has ended."""
        if self._broken:
            raise self._broken
        session = self.session
        if type(keys) is Loose:
            keys = unpack_loose(keys, session.scope, references.resolver(session.objects))[0]
        try:
            if self._ended:
                return None, None
            batch = self._fetcher(keys)
        except StopIteration:
            self._ended = self._source.iterable
            if not self._ended:
                raise
            return None, None
        clues = self._witness.after(batch, torch_.has_asked())
        self.at(f"the sending of batch {self._number}")
        return pack(batch, session.packing(), lambda: {"batch": batch}), clues

    def _explain(self, error: BaseException) -> BaseException:
        """Return the error with a note that names the sample or activity that raised it."""
        if error is self._broken:
            return error
        words, keys = self._words, ", ".join(map(_describe, self._keys[:64]))
        if isinstance(error, StopIteration):  # left as it is, it would silently end the epoch
            hide_our_frames(error)
            error, cause = RuntimeError("the dataset raised StopIteration"), error
            error.__cause__ = cause
        if words.startswith("sample ") and self._keys:
            words += samples.place_in_whole(self._dataset, self._keys[-1])
        elif keys and (isinstance(error, CannotSend) or words == COLLATING):
            words += f" (samples {keys})"
        add_note(error, f"Raised by {words}, in worker {self._command.worker_id} of {type(self._dataset).__name__}.")
        return error

    def _send(self, number: int, packed: Packed | None, failed: bool, clues: Clues | None) -> None:
        """Send a batch or an error to the kernel, with its large buffers in slabs."""
        inline = packed is None or len(packed.data) <= _MOST_INLINE
        buffers = [*packed.buffers, *(() if inline else [packed.data])] if packed else []
        places, new, files = _slabs.lend(buffers)
        changes = SlabChanges(new, _slabs.take_dropped())
        self._page.count(packed is not None and not failed)
        self._rest()
        self._services.channel.send(
            Fetched(
                epoch=self._command.epoch,
                number=number,
                changes=changes,
                data=packed.data if packed and inline else None,
                places=places,
                records=packed.records if packed else 0,
                failed=failed,
                events=capture.take(),
                clues=clues,
            ),
            files,
        )
        if "torch.cuda" in sys.modules and time.perf_counter() > self._figures_due:
            self._figures_due = time.perf_counter() + _FIGURES_INTERVAL
            self._page.write_figures(own_figures())


def _describe(key: Any) -> str:
    """Return a sample's key as short text."""
    try:
        return str(operator.index(key))
    except TypeError:
        return glance(key)


_epoch: _Epoch | None = None
