"""Inside a dedicated process: its copy of the notebook's variables, and what the user's code has done to them."""

import hashlib
import io
import linecache
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.dedicated import randomness
from parallel_magics.dedicated.messages import FAILURE, Ending, Outcome, Printed, Results, Setting, Started
from parallel_magics.errors import CannotSend, ParallelError, headline, hide_our_frames
from parallel_magics.telemetry.lanes import Stage
from parallel_magics.transfer import generators, references
from parallel_magics.transfer.adapters import torch_
from parallel_magics.transfer.handlers import handler_for
from parallel_magics.transfer.origin import module_dict, own_file
from parallel_magics.transfer.pickling import Known, Packed, Packing, pack
from parallel_magics.transfer.reducers.whole import pickling_library
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.tracking.changes import Watch, same_value
from parallel_magics.worker.changes import watch_variables
from parallel_magics.worker.commands import Services
from parallel_magics.worker.debugging.debugger import debugger
from parallel_magics.worker.environment.context import current_folder
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.reports import pack_error
from parallel_magics.worker.session import Session

_SEEN_THROUGH = {*sys.stdlib_module_names, "numpy", "pandas", "scipy", "sklearn", "torch"}  # their state is watched
_MISSING = object()


class NoItems(NamedTuple):
    """The task of a session that only holds variables."""

    local: tuple[str, ...] = ()
    cure: str = ""

    def label_values(self, values: list[Any]) -> dict[str, Any]:
        return {}

    def start(self, session: Session) -> Any:
        return self


def _hides_state(obj: object) -> bool:
    """Whether only its pickle may show a change, as with the handle of a model in compiled code."""
    library = pickling_library(type(obj))
    return library is not None and library not in _SEEN_THROUGH and not handler_for(type(obj)).track


def _digest(obj: object) -> bytes | None:
    with suppress(Exception):
        return hashlib.blake2b(pickle.dumps(obj, 5)).digest()
    return None


def _assigned(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in list(now.items()) if not name.startswith(("__", "_pm_"))}
    return {name: value for name, value in own.items() if not same_value(before.get(name, _MISSING), value)}


class Workspace:
    """Opens the variables that have come, runs the user's code on them, and reports its output and its outcome."""

    def __init__(self, setting: Setting, services: Services, segments: list[Segment]) -> None:
        self._setting, self._services, self.lane = setting, services, services.page.lanes[0]
        self.session = session = Session(setting.spec)
        self.namespace = session.namespace
        memory = segments[0].map() if segments else None
        session.unopened += [(parcel, memory) for parcel in setting.parcels]
        self.on_tick: Callable[[], object] = lambda: None  # the courier calls it ten times a second
        self.reducers: Callable[[type], Any] = lambda _: None  # for what is sent back
        self.objects: list[Any] = []  # those that have an original in the kernel, in the order that it knows
        self._watch: Watch | None = None
        capture.room, capture.locate = float("inf"), lambda: (0, 0)
        services.page.activate(0)
        services.courier.attend(self)

    def describe(self, index: int) -> None:
        """It has no items to name on its page."""

    def interim(self, at_once: bool = False) -> None:
        """Send the output so far. The caller holds the courier's lock."""
        if events := capture.take():
            self._services.channel.send(Printed(events))
        self.on_tick()

    def send(self, message: object, segment: Segment | None = None) -> None:
        """From the main thread, after the output so far."""
        with self._services.courier.lock:
            self.interim()
            self._services.channel.send(message, [segment] if segment else [])

    def open(self) -> None:
        """Take on the kernel's settings, variables and generators."""
        for file, (_, source) in self._setting.cells.items():
            linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        generators.watch_seeding()
        self._services.prepare(self.session)
        self.objects = list(self.session.objects)
        randomness.start_afresh()
        randomness.restore(self._setting.generators)
        for each in self.session.unfollowed:
            print(f"The notebook's {each.name} could not be taken on: {each.why}", file=sys.stderr)

    def run(self, work: Callable[[], Any]) -> Any:
        """Call the user's code, and watch what it does."""
        self._known = references.number(self.objects, references.SHARED)
        self._before, self._marks = dict(self.namespace), randomness.marks()
        self._environment, self._folder = dict(os.environ), current_folder()
        own = (module for module in list(sys.modules.values()) if own_file(module))
        self._modules = {
            module.__name__: dict(module_dict(module)) for module in own if module is not self.session.module
        }
        variables = {name: value for name, value in self._before.items() if not name.startswith("__")}
        self._watch = watch = watch_variables(Watch(self._known), variables)
        for label, root in self.session.roots.items():
            watch.add([root], label)
        watch.add(self.objects, "an object that the code uses")
        parts = [(part, label) for obj, _, state, label in watch.entries.values() for part in (obj, *state.parts)]
        hiding = {id(part): (part, label) for part, label in [*parts, *((v, n) for n, v in variables.items())]}
        self._hiding = [(part, label, _digest(part)) for part, label in hiding.values() if _hides_state(part)]
        self.send(Started())
        self.lane.enter(Stage.RUNNING)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return work()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            self.send(Ending())

    def finish(
        self, error: BaseException | None, extras: dict[str, Any], with_changes: bool, traceback: str = ""
    ) -> None:
        """Send the final outcome. After an error the process keeps its frames, for the debugger."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        capture.settle()
        for value in list(self.namespace.values()):  # the process is killed, and so closes nothing
            with suppress(OSError, ValueError):
                value.flush() if isinstance(value, io.IOBase) else None
        segment, failure = Segment(), None
        if error:
            debugger.hold(FAILURE, error, self.namespace)
            failure = pack_error(error, self.session).seal(segment)
            hide_our_frames(error)
        try:
            results = self.pack_results(extras, with_changes).seal(segment) if self._watch else None
        except Exception as trouble:  # such as for lack of memory
            lost = ParallelError(f"The code has ended, and its results cannot be sent back: {headline(trouble)}")
            results, traceback = None, traceback or f"{headline(lost)}\n"
            failure = failure or pack_error(lost, self.session).seal(segment)
        self.send(Outcome(results, failure, traceback), segment)
        self._services.courier.dismiss()
        self._services.page.activate(None)

    def pack_copy(self, name: str, value: object) -> Packed:
        """Pack a value so that the kernel gets new objects of its own classes. Raises `CannotSend`."""
        return self._pack(value, dict(self._numbers_of_classes()), {name: value})

    def _numbers_of_classes(self) -> Iterable[tuple[int, int]]:
        numbers = references.number(self.objects, references.SHARED)
        return ((id(obj), numbers[id(obj)]) for obj in self.objects if isinstance(obj, type))

    def _pack(self, value: object, known: Known, roots: dict[str, Any]) -> Packed:
        how = Packing(self.namespace, known=known, views=True, copies_dataframes=True, track=True, cure="")
        how.reducers = lambda cls: self.reducers(cls) or torch_.without_graphs(cls)
        return pack(value, how, lambda: roots)

    def pack_results(self, extras: dict[str, Any], with_changes: bool = True) -> Packed:
        """Pack all that can be sent of what the code has done so far. The rest is named."""
        results = Results({}, [], [], {}, {}, None, {}, dict(extras), {}, {}, [])
        known, labels = dict(self._numbers_of_classes()), list[str]()
        if with_changes:
            results, known, labels = self._changes(results)
        with suppress(CannotSend):
            return self._pack(results, known, {})
        for parts in results.bindings, results.extras, results.of_modules:
            for name, value in list(parts.items()):
                if why := self._trouble(value, known, str(name)):
                    results.left_out[name if isinstance(name, str) else ".".join(name)] = why
                    del parts[name]  # type: ignore[arg-type]
        troubles = [self._trouble(delta, known, label) for delta, label in zip(results.deltas, labels, strict=True)]
        results.unchanged.update({label: why for label, why in zip(labels, troubles, strict=True) if why})
        results.deltas[:] = [delta for delta, why in zip(results.deltas, troubles, strict=True) if not why]
        return self._pack(results, known, {})

    def _trouble(self, value: object, known: Known, name: str) -> str | None:
        try:
            self._pack(value, known, {name: value})
        except CannotSend as error:
            return str(error).partition("\n")[0]
        return None

    def _changes(self, results: Results) -> tuple[Results, Known, list[str]]:
        """Return the results with the changes, the objects that go back by reference, and each delta's variable."""
        assert self._watch is not None
        namespace, changed = self.namespace, list(self._watch.deltas_so_far())
        stuck = {label for label, delta in changed if delta is None}
        stuck |= {label for obj, label, digest in self._hiding if _digest(obj) != digest}
        copied = sorted(name for name, value in self._before.items() if name in stuck and namespace.get(name) is value)
        left = {key for key, label in self._watch.labels().items() if label in copied}
        left -= {id(obj) for obj in self.objects if isinstance(obj, type | FunctionType)}
        deltas = [(str(label), delta) for label, delta in changed if delta and label not in copied]
        modules = (
            (module, _assigned(module_dict(sys.modules.get(module)), before))
            for module, before in self._modules.items()
        )
        marks, environment = randomness.marks(), dict(os.environ)
        drawn = {module for module in marks if marks[module] != self._marks.get(module)} | {"torch.cuda"}
        results = results._replace(
            bindings=_assigned(namespace, self._before) | {name: namespace[name] for name in copied},
            deleted=[name for name in self._before if name not in namespace],
            deltas=[delta for _, delta in deltas],
            of_modules={
                (module, name): value
                for module, variables in modules
                for name, value in variables.items()
                if not isinstance(value, ModuleType)
            },
            environment={name: environment.get(name) for name, _ in environment.items() ^ self._environment.items()},
            folder=None if (folder := current_folder()) == self._folder else folder,
            generators={module: state for module, state in randomness.seeded_states().items() if module in drawn},
            unchanged={str(label): "it has no way to take them." for label in stuck if label not in self._before},
            copied=copied,
        )
        return results, {key: n for key, n in self._known.items() if key not in left}, [label for label, _ in deltas]
