"""Inside a dedicated process: its copy of the notebook's variables, and what the user's code has done to them."""

import importlib
import linecache
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from parallel_magics.dedicated import randomness
from parallel_magics.dedicated.changes import ChangeFinder
from parallel_magics.dedicated.messages import (
    FAILURE,
    CodeEnded,
    NotebookState,
    Outcome,
    Printed,
    Results,
    Sent,
    Started,
)
from parallel_magics.errors import CannotSend, ParallelError, headline, hide_our_frames
from parallel_magics.system import collector
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.transfer import generators, references
from parallel_magics.transfer.adapters import torch_
from parallel_magics.transfer.pickling import Known, Packed, Packing, pack
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.commands import Services
from parallel_magics.worker.debugging.debugger import debugger
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.reports import pack_error
from parallel_magics.worker.session import Session


class NoItems(NamedTuple):
    """A placeholder task for a `Session` that only holds variables."""

    local: tuple[str, ...] = ()
    cure: str = ""

    def label_values(self, values: list[Any]) -> dict[str, Any]:
        """Return no names, since this task has no results to send."""
        return {}

    def start(self, session: Session) -> Any:
        """Return a placeholder for the runner that a `Session` expects."""
        return self


class Workspace:
    """Loads the notebook's variables, runs the user's code on them, and reports its output and its outcome."""

    def __init__(self, notebook: NotebookState, services: Services, segments: list[Segment]) -> None:
        self._notebook, self._services, self.lane = notebook, services, services.page.lanes[0]
        self.session = session = Session(notebook.spec)
        self.namespace = session.namespace
        memory = segments[0].map() if segments else None
        session.unopened += [(parcel, memory) for parcel in notebook.parcels]
        self.on_tick: Callable[[], object] = lambda: None  # the reporter thread calls it ten times a second
        self.reducers: Callable[[type], Any] = lambda _: None  # custom pickling for what is sent back
        self.objects: list[Any] = []  # objects that have an original in the kernel, in the kernel's order
        self._changes: ChangeFinder | None = None
        capture.room, capture.locate = float("inf"), lambda: (0, 0)
        services.page.activate(0)
        services.reporter_thread.attend(self)

    def describe(self, index: int) -> None:
        """Do nothing, since a dedicated process has no items to describe on its page."""

    def interim(self, at_once: bool = False) -> None:
        """Send the output so far. The caller holds the reporter thread's lock."""
        if events := capture.take():
            self._services.channel.send(Printed(events))
        self.on_tick()

    def send(self, message: object, segment: Segment | None = None) -> None:
        """Send a message from the main thread, after any pending output."""
        with self._services.reporter_thread.lock:
            self.interim()
            self._services.channel.send(message, [segment] if segment else [])

    def open(self) -> None:
        """Load the kernel's settings, variables and generator states into this process."""
        for file, (_, source) in self._notebook.cells.items():
            linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        generators.watch_seeding()
        self._services.prepare(self.session)
        self.objects, self._path = list(self.session.objects), list(sys.path)
        for name in self._notebook.own_modules:  # now, so that changes to their variables are seen
            importlib.import_module(name)
        if not self._notebook.has_log_handlers:  # so that `logging.basicConfig` takes effect, as it would in the kernel
            logging.lastResort = logging.root.handlers.pop()
            logging.lastResort.setLevel(logging.WARNING)
        # A learning-rate scheduler marks its optimizer's `step`, and a copy lacks that mark.
        warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
        randomness.start_afresh()
        randomness.restore(self._notebook.generators)
        for each in self.session.unfollowed:
            print(f"This code runs without the notebook's {each.name}: {each.why}", file=sys.stderr)

    def run(self, work: Callable[[], Any]) -> Any:
        """Record the starting state, to find changes against, and call `work`, which an interrupt can stop."""
        self._changes = ChangeFinder(self.namespace, self.objects, self.session.roots, self._notebook.own_modules)
        self.send(Started())
        self.lane.enter(Stage.RUNNING)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return work()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            self.send(CodeEnded())

    def finish(
        self, error: BaseException | None, extras: dict[str, Any], with_changes: bool, traceback: str = ""
    ) -> None:
        """Send the final outcome. After an error the process keeps its frames, for the debugger."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        capture.settle()
        collector.flush_open_files()
        segment, failure = Segment(), None
        if error:
            debugger.hold(FAILURE, error, self.namespace)
            failure = pack_error(error, self.session).seal(segment)
            hide_our_frames(error)
        try:
            results = self.pack_results(extras, segment, with_changes) if self._changes else None
        except Exception as trouble:  # such as for lack of memory
            lost = ParallelError(f"The code has ended, and its results cannot be sent back: {headline(trouble)}")
            results, traceback = None, traceback or f"{headline(lost)}\n"
            failure = failure or pack_error(lost, self.session).seal(segment)
        self.send(Outcome(results, failure, traceback), segment)
        self._services.reporter_thread.dismiss()
        self._services.page.activate(None)

    def pack_copy(self, name: str, value: object) -> Packed:
        """Pack a copy of a variable for `job.peek`. Only classes go back by reference. Raises `CannotSend`."""
        return self._pack(value, dict(self._numbers_of_classes()), {name: value})

    def _numbers_of_classes(self) -> Iterable[tuple[int, int]]:
        """Return the id and reference number of each class that has an original in the kernel."""
        numbers = references.number(self.objects, references.SHARED)
        return ((id(obj), numbers[id(obj)]) for obj in self.objects if isinstance(obj, type))

    def _pack(self, value: object, known: Known, roots: dict[str, Any]) -> Packed:
        how = Packing(self.namespace, known=known, views=True, copies_dataframes=True, track=True, cure="")
        how.reducers = lambda cls: self.reducers(cls) or torch_.without_graphs(cls)
        return pack(value, how, lambda: roots)

    def pack_results(self, extras: dict[str, Any], segment: Segment, with_changes: bool = True) -> Sent:
        """Pack what the code has done so far. Anything that cannot be sent is left out, and listed with the reason."""
        assert self._changes is not None
        results, known = Results.of(extras), dict(self._numbers_of_classes())
        if with_changes:
            results, known = self._changes.so_far(extras)
            results.extras["its imports"] = [
                sys.modules[name] for name in self._notebook.imports if name in sys.modules
            ]
        try:
            packed = self._pack(results, known, {})
        except CannotSend:
            self._leave_out_unsendable(results, known, self._changes)
            packed = self._pack(results, known, {})
        return Sent(packed.seal(segment), [each for each in sys.path if each not in self._path])

    def _leave_out_unsendable(self, results: Results, known: Known, changes: ChangeFinder) -> None:
        """Remove the parts that cannot be pickled from `results`, and record why."""
        named: list[dict[Any, Any]] = [results.bindings, results.extras, results.of_modules]
        for parts in named:
            for name, value in list(parts.items()):
                if why := self._trouble(value, known, label := name if isinstance(name, str) else ".".join(name)):
                    results.left_out[label] = why
                    del parts[name]
        results.replaced[:] = [each for each in results.replaced if not self._trouble(each, known, "")]
        for edits in results.deltas, results.assignments:
            troubles = [self._trouble(edit, known, changes.label_of(edit[0])) for edit in edits]
            results.unchanged.update(
                {changes.label_of(edit[0]): why for edit, why in zip(edits, troubles, strict=True) if why}
            )
            edits[:] = [edit for edit, why in zip(edits, troubles, strict=True) if not why]

    def _trouble(self, value: object, known: Known, name: str) -> str | None:
        """Return why a value cannot be sent, or None if it can."""
        try:
            self._pack(value, known, {name: value})
        except CannotSend as error:
            return str(error).partition("\n")[0]
        return None
