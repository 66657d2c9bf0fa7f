"""A worker's state for one job: its namespace, its copy of the shared data, and the checks for changes to that copy."""

import builtins
import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

from parallel_magics.transfer import references
from parallel_magics.transfer.adapters import cuda_
from parallel_magics.transfer.kinds import dataframe_types, has_fixed_hash
from parallel_magics.transfer.names import names_in, nested_code
from parallel_magics.transfer.origin import own_file
from parallel_magics.transfer.pickling import OF_ITEMS, Known, Packing, Parcel, unpack
from parallel_magics.transfer.scope import Attachment, Scope
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.transfer.tracking.trees import Tree
from parallel_magics.worker import data_cache, resident
from parallel_magics.worker.actions import Actions
from parallel_magics.worker.changes import LostChanges
from parallel_magics.worker.environment import attached
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.environment.rng import generators_of
from parallel_magics.worker.messages import NEEDS_HASH, Action, Findings, JobSpec, Unfollowed
from parallel_magics.worker.tries.draws import SerialGenerators
from parallel_magics.worker.tries.files import ItemAccesses
from parallel_magics.worker.tries.journal import RECORDED, ItemJournal


@dataclass
class ChunkResults:
    """What the items of one chunk have produced so far."""

    running: Any  # store each item's index in `running[0]` before it starts
    mutable: bool = False  # whether any item is a mutable object that must be watched
    values: list[Any] = field(default_factory=list)
    ends: list[int] | None = None  # where each item's values end in `values`; None if each item has exactly one
    halted: bool = False  # an item has asked that no later one should run
    ready: int = 0  # how many items the reporter thread may send; a block's last item waits for its figures
    cutoff: int = sys.maxsize  # caps `done`, since an item that swallows an interrupt has not finished
    checked: int = 0  # items covered by the last check for lost changes; -1 while an earlier chunk's are unchecked
    own_types: Set[type] = frozenset()  # the task's own constants among `values`, which plain `pickle` can send
    as_copies: bool = False  # send items back by value, not as the originals

    @property
    def done(self) -> int:
        """How many of the chunk's items have finished."""
        return min(self.cutoff, len(self.values if self.ends is None else self.ends))

    def end_of(self, count: int) -> int:
        """Return how many values the first `count` items have produced.

        That is where to cut `values` between two items, as when only the finished ones are sent.
        """
        return count if self.ends is None or not count else self.ends[count - 1]


class Runner(Protocol):
    """Runs a task's items in one worker."""

    def begin(self, work: ChunkResults) -> None:
        """Start a chunk, whose items will add their values to `work`."""

    def run(self, items: Sequence[Any], start: int) -> None:
        """Run a block of items, adding each one's values to the `ChunkResults` as it finishes."""

    def answer(self, question: Any, segment: Segment) -> Any:
        """Answer a question from the kernel, such as for the last values of a loop's variables."""


class Task(Protocol):
    """What a worker should do with each item of a job. Sent with the standard `pickle`."""

    @property
    def local(self) -> Collection[str]:
        """The variables that the task itself sets."""

    @property
    def cure(self) -> str:
        """The advice to show when a value cannot be sent back."""

    def label_values(self, values: list[Any]) -> dict[str, Any]:
        """Return names for an item's values, for the error message when one cannot be sent."""

    def start(self, session: "Session") -> Runner:
        """Return a `Runner` for this task's items, once the session's shared data is loaded."""


class PersistentNamespace(NamedTuple):
    """A namespace that outlives jobs, with the variables and classes in it that no job may overwrite."""

    module: ModuleType
    kept: Collection[str]
    kept_classes: Collection[type]


def _calls_hash(obj: object) -> bool:
    """Return whether this is a function, other than a `__hash__` method, that uses the name `hash`.

    A job with such a function gets `Session._hash` in place of the built-in.
    """
    is_function = type(obj) is FunctionType and obj.__name__ != "__hash__"
    return is_function and any("hash" in code.co_names for code in nested_code(obj.__code__))  # type: ignore[attr-defined]


class _Intentions:
    """Tells whether a job's code sets out to change an object, by a property or by a method whose result it drops."""

    def __init__(self, objects: list[Any], roots: dict[str, Any]) -> None:
        """`objects` and `roots` are the job's shared data, which may still grow."""
        self._objects, self._roots = objects, roots
        self._count, self._methods, self._assigned = -1, set[str](), set[str]()

    def __call__(self, obj: object) -> bool:
        if self._count != len(self._objects):
            self._count = len(self._objects)
            codes = [each.__code__ for each in self._objects if type(each) is FunctionType]
            for code in codes + [each for each in self._roots.values() if type(each) is CodeType]:
                self._methods |= names_in(code).methods_for_effect
                self._assigned.update(() if code.co_varnames[:1] == ("self",) else names_in(code).stored_attributes)
        is_assigned = any(getattr(getattr(type(obj), name, None), "fset", None) for name in self._assigned)
        return is_assigned or any(hasattr(type(obj), name) for name in self._methods)


class Session:
    """One job in one worker: its namespace, its copy of the shared data, and its generators."""

    def __init__(self, spec: JobSpec, persistent: PersistentNamespace | None = None) -> None:
        self.spec = spec
        self.task: Task = spec.task
        self._is_persistent = persistent is not None  # the job uses a namespace that outlives it
        self.module, kept, kept_classes = persistent or PersistentNamespace(
            module=ModuleType("__main__"), kept=(), kept_classes=()
        )
        self.namespace = vars(self.module)
        self.namespace["__builtins__"] = builtins
        self.scope = Scope(
            namespace=self.namespace,
            reuse_classes=self._is_persistent or bool(resident.built),
            kept=kept,
            kept_classes=kept_classes,
        )
        self.generators = SerialGenerators(spec.entropy, spec.checks.draws, self.namespace)
        self.undo = ExitStack()  # undoes the job's patches to modules and classes
        self.roots: dict[str, Any] = {}  # shared objects that have a label and no variable, such as a map's function
        self.objects: list[Any] = []  # the copies of `SharedData.objects`, in the same order
        self._shared: Known = {}
        self._known: Known = {}
        self._trees: dict[int, Tree] = {}  # by number
        self._watched_trees: dict[int, Tree] = {}  # by the id of the root
        self._unnumbered: list[tuple[Tree, int]] = []  # trees not yet numbered, each with its start in `objects`
        self._is_meant = _Intentions(self.objects, self.roots)
        self.changes = LostChanges(self._shared, self._watched_trees, self._is_meant)
        data_cache.keep_only(spec.trees)
        self.unfollowed: list[Unfollowed] = []
        self.actions = Actions(spec.permission, lambda: self.generators.has_drawn_seeded)
        self.accesses = ItemAccesses(spec.checks, self.actions, self._note_overhead)
        self.journal: ItemJournal | None = None
        self.bookkeeping = 0.0  # seconds of overhead: copying, checking and waiting
        self.has_large_temporaries = False  # as in `Findings`
        self.runner: Runner | None = None
        self.unopened: list[tuple[Parcel, memoryview | None]] = []  # shared data that waits for a chunk to run
        self.away: dict[str, Any] = {}  # the job's variables, while another job uses the initializer's namespace
        self.broken: BaseException | None = None  # the error that kept the shared data from loading
        self.output_room = spec.output_limit  # how many more characters of output this worker may send
        self.late_bound: list[CodeType] = []  # see `Packing.late_bound`
        self.has_run = False
        self._has_dataframes = False

    @property
    def shared(self) -> Known:
        """The reference number of each object in the shared data, by its id."""
        return self._numbered(self._shared)

    @property
    def known(self) -> Known:
        """The objects that are sent back as references to the kernel's originals: shared data and current items."""
        return self._numbered(self._known) if self.spec.checks_changes else self._known

    def _numbered(self, wanted: Known) -> Known:
        """Assign reference numbers to the objects of any `Tree` that lacks them, and return `wanted`.

        This is done lazily: the numbers take a third of a tree's memory, and a job with simple results never needs
        them.
        """
        while unnumbered := self._unnumbered[:1]:  # the reporter thread may be in this loop too
            [(tree, first)] = unnumbered
            numbers = references.number(tree.objects, references.SHARED, first)
            self._shared.update(numbers)
            if self.spec.checks_changes:
                self._known.update(numbers)
            self._unnumbered = [each for each in self._unnumbered if each[0] is not tree]
        return wanted

    def watch_item(self, item: object) -> Watch:
        """Start watching an item for changes."""
        return Watch(self.known, self.shared, is_meant=self._is_meant).add([item])

    def packing(self, with_items: bool = True) -> Packing:
        """Return the options for pickling values to send back. Without `with_items`, items are sent as copies."""
        known = self.known if with_items else {key: n for key, n in list(self.known.items()) if key in self.shared}
        return Packing(
            namespace=self.namespace,
            known=known,
            views=True,
            copies_dataframes=self._has_dataframes,
            cure=self.task.cure,
            late_bound=self.late_bound,
        )

    def share(self, parcel: Parcel, memory: memoryview | None) -> None:
        """Unpickle one part of the shared data, apply its patches, and start watching it for changes."""
        if parcel.tree:
            return self._share_tree(parcel, memory)
        attachments = len(self.scope.attachments)
        (roots, _), copies = unpack(parcel, memory, self.scope, references.resolver(self.objects))
        for attachment in self.scope.attachments[attachments:]:
            attached.attach(attachment, self.undo)
        variables, self.scope.received = self.scope.received, {}
        resident.received.update(variables)
        numbers = references.number(copies, references.SHARED, len(self.objects))
        self.objects += copies
        self._note_dataframes(copies)
        self.roots.update(roots)
        if recorded := dict(roots).get(RECORDED):
            self.journal, roots = ItemJournal(recorded, self.namespace, self.changes.add), ()
        self._shared.update(numbers)
        for generator in generators_of(variables, dict(roots).values()):
            if reference := self._shared.get(id(generator.source)):
                self.generators.add_named(reference, generator)
        private = [variables.pop(name) for name in self.spec.private if name in variables]
        self.changes.variables.update(variables)
        scratch = Watch(self.shared).add(private).objects() if private else ()
        self.changes.exempt.update(id(obj) for obj in scratch if not isinstance(obj, type))
        if not self.spec.checks_changes:
            self.known.update({id(obj): numbers[id(obj)] for obj in copies if isinstance(obj, type)})
            return
        self._known.update({key: number for key, number in numbers.items() if key not in self.changes.exempt})
        for key in self.changes.exempt if self._trees and private else ():
            self.known.pop(key, None)
        self.changes.leave_out(self.generators.ids)
        self.changes.watch(variables, roots)
        if self.spec.checks.is_kept:
            self.accesses.cached_reads.add_functions([*variables.values(), *copies])
        self._watch_modules(self.scope.attachments[attachments:])
        has_other_hashes = self.spec.checks.hash_of_a_string not in (None, hash("hash"))
        if has_other_hashes and "hash" not in self.namespace and any(map(_calls_hash, copies)):
            self.namespace["hash"] = self.changes.variables["hash"] = self._hash

    def _watch_modules(self, attachments: list[Attachment]) -> None:
        """Watch those of the user's own modules that these attachments refer to, once each is imported."""
        names = defaultdict[str, set[str]](set)
        for each in attachments:
            names[each.module].update([] if each.path or each.is_table else [each.name])
        for module in names:
            importer.when_imported(module, functools.partial(self._watch_module, names[module]))

    def _watch_module(self, names: set[str], module: ModuleType) -> None:
        """Watch a module if it is one of the user's own, since an item's changes to its variables would be lost."""
        if own_file(module):
            self.changes.watch_module(module, names)

    def _hash(self, value: object) -> int:
        """Replace the built-in `hash`, leaving the item to the kernel if the hash would differ there.

        String hashes are salted per process, and most other objects hash by their address.
        """
        if not has_fixed_hash(value) and sys._getframe(1).f_code.co_name != "__hash__":
            self.actions.forbid(Action(self.accesses.running[0], NEEDS_HASH))
        return hash(value)

    def _note_overhead(self, seconds: float) -> None:
        """Count the time spent on tracking a file, or on waiting for a turn at it, as overhead and not as work."""
        self.bookkeeping += seconds

    def _share_tree(self, parcel: Parcel, memory: memoryview | None) -> None:
        """Add a `Tree` to the shared data, reusing the copy cached from an earlier job if it is unchanged."""
        tree = self._trees[parcel.tree] = data_cache.take(parcel.tree) or Tree(
            unpack(parcel, memory, self.scope, int)[0]
        )
        self._shared.update(references.number(tree.objects[:1], references.SHARED, len(self.objects)))
        self._unnumbered.append((tree, len(self.objects)))
        self.objects += tree.objects
        if not self.spec.private:  # any part of a private variable is allowed to change
            self._watched_trees[id(tree.objects[0])] = tree

    def inherit(self, variables: dict[str, Any]) -> None:
        """Record variables that were in the namespace before the job, so that they are not reported as changes."""
        self.changes.variables = variables | self.changes.variables

    def open_items(self, parcels: list[Parcel], memory: memoryview | None) -> tuple[Any, list[Any]]:
        """Unpickle a chunk's items. Return them, and the objects in them that have originals in the kernel."""
        if parcels[0].tree == OF_ITEMS:
            self.changes.plain_items = tree = Tree(unpack(parcels[0], memory, self.scope, int)[0])
            return tree.objects[0], tree.objects[1:]
        shared = references.resolver(self.objects)
        referred = []

        def resolve(reference: int) -> Any:
            referred.append(obj := shared(reference))
            return obj

        opened = [unpack(parcel, memory, self.scope, resolve) for parcel in parcels]
        self.changes.note_held(referred)
        items = opened[0][0] if len(opened) == 1 else [item for some, _ in opened for item in some]
        copies = [copy for _, some in opened for copy in some]
        self._note_dataframes(copies)
        return items, copies

    def _note_dataframes(self, copies: list[Any]) -> None:
        """Note whether the job has received a dataframe, so that those sent back are copied and share no memory."""
        if dataframes := dataframe_types():
            self._has_dataframes |= any(issubclass(cls, dataframes) for cls in set(map(type, copies)))

    def check(self, force: bool = False) -> None:
        """Check for changes to the shared data, if items have run since the last check."""
        self.changes.unchecked &= self.spec.checks_changes
        if self.changes.look(self.namespace, (self.task.local, self.spec.private, self.scope.kept), force):
            for obj in self.objects:  # the copies may now differ from the originals, so send them back by value
                if not isinstance(obj, type):
                    self.known.pop(id(obj), None)

    def findings(self) -> Findings:
        """Return what the worker has noticed so far. Each change is included only once."""
        return Findings(
            changes=self.changes.take(),
            drawn=tuple(self.generators.drawn),
            unsettled=self.changes.unchecked or bool(self.scope.closers),
            resident=bool(resident.built),
            unfollowed=tuple(self.unfollowed),
            lasting=self.actions.lasting,
            forbidden=self.actions.forbidden,
            may_have_acted=self.actions.may_have_acted or bool(resident.built) or cuda_.has_started(),
            has_acted_unseen=self.actions.has_acted_unseen,
            bookkeeping=self.bookkeeping,
            has_large_temporaries=self.has_large_temporaries,
        )

    def close(self) -> None:
        """End the job, and free its shared data now, since its functions and namespace form a reference cycle."""
        self.undo.close()
        self.runner, self.away = None, {}
        resident.received.clear()
        if resident.built:  # `per_worker` objects may still use this job's globals and handles
            return
        data_cache.put_back({number: tree for number, tree in self._trees.items() if number in self.spec.trees})
        for close in self.scope.closers:
            close()
        if not self._is_persistent:
            self.namespace.clear()
