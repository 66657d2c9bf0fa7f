"""A job's shared data: everything that is sent once to each worker, rather than with the items."""

import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import CodeType
from typing import Any

from parallel_magics import system
from parallel_magics.errors import CannotSend, ParallelWarning, UnsafeLoop, warn
from parallel_magics.transfer import generators, references
from parallel_magics.transfer.data_cache import MOST_TREES, data_cache
from parallel_magics.transfer.names import Names, attribute_words, strings_in
from parallel_magics.transfer.origin import package_of
from parallel_magics.transfer.pickling import Known, Lazy, Packed, Packing, Parcel, pack, unpack
from parallel_magics.transfer.recipes import call
from parallel_magics.transfer.reducers.definitions import Definitions
from parallel_magics.transfer.scope import Attachment, Scope
from parallel_magics.transfer.segment import LARGE, LastingSegment, Segment
from parallel_magics.transfer.tracking import attachments, registries
from parallel_magics.transfer.tracking.trees import Tree
from parallel_magics.transfer.withholding import pack_withholding

_USE_NO_TABLES = {*sys.stdlib_module_names, "__main__", "numpy", "parallel_magics"}
_patch_finder = attachments.PatchFinder()
system.processes.on_fork(_patch_finder.after_fork)


def library_patches(namespace: dict[str, Any], search: bool) -> dict[str, Any]:
    """Return the notebook's functions that are patched onto libraries, by dotted path.

    Without `search`, look only where patches were last found. They can affect results, so `--keep` makes them part of a
    version.
    """
    return _by_place(_patch_finder.find(namespace, search))


def library_tables() -> dict[str, Any]:
    """Return the registries inside libraries that the notebook has added to, by dotted path."""
    return _by_place(registries.tables())


def _by_place(found: list[Attachment]) -> dict[str, Any]:
    """Return the attachments' values by their dotted paths."""
    return {".".join((each.module, *each.path, each.name)): each.value for each in found}


class SharedData:
    """Packs what a job sends once to each worker, and grows as items need further classes and variables.

    `local` variables are assigned in the workers, so their old values are not sent. `carried` ones change in the kernel
    while the job runs, so no code that is sent may use them. With `uses_cache`, large data that an earlier job has
    sent is compared with its cached copy, and is not pickled or unpickled again if it is unchanged.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        local: Collection[str] = (),
        carried: Collection[str] = (),
        uses_cache: bool = False,
    ) -> None:
        self.namespace, self._uses_cache = namespace, uses_cache
        self.own: dict[str, Any] = {}  # variables that the job's code sees besides the notebook's, such as locals
        self.trees: dict[int, Tree] = {}  # by the id of the root
        self._sources: list[Any] | None = None  # the owners of the buffers, once the cached segment is in use
        _patch_finder.holders[id(self)] = self
        self.segment = Segment()
        self.parcels: list[Parcel] = []
        self.objects: list[Any] = []  # the originals that a worker's results may refer to, in the order of numbering
        self.known: Known = {}
        self.variables: dict[str, Any] = {}
        self.own_modules: list[str] = []  # the user's own modules that the job uses
        self.libraries: set[str] = set()  # the top-level packages that the job refers to
        self.required: set[str] = set()  # the modules without which the job cannot run
        self._local, self._carried = local, carried
        # Each returns a special reducer for a class, or None: the first in the shared data, the second in items.
        self.reducers: Callable[[type], Any] | None = None
        self.item_reducers: Callable[[type], Any] | None = None
        self.words: set[str] = set()  # every name that the job's code mentions
        self.modules_seen: set[str] = set()  # modules whose data has been shared, or must not be
        self.written: set[str] = set()  # the variables that the job's code rebinds
        self.read: set[str] = set()  # the variables that the job's code reads, whether they exist or not
        # Whether unsendable parts of variables may be replaced by `Withheld`. A map allows that only in its roots.
        self.withholds_in_variables = True
        self.kernel_state: str | None = None  # why the job's code must run in the kernel, if it must
        self.has_unknown_pickle = False  # an unfamiliar library pickled an object, and may have dropped a part
        self.generators: dict[int, Any] = {}  # by id, the random generators that the job's libraries keep

    def add(self, roots: Mapping[str, object], names: Names | None = None) -> None:
        """Share `roots`, and whatever code with these `names` needs. Error messages call the roots by their keys."""
        self._append(self._pack(roots, names))

    def add_stand_ins(self, blanks: list[tuple[Any, object]]) -> None:
        """Make workers get a stand-in wherever one of these objects is sent. `blanks` pairs each with its `Blank`."""
        packed, originals = pack(((), tuple(blank for _, blank in blanks)), self._packing(), dict), dict[int, Any]()
        for key, blank in packed.originals.items():
            originals[key] = next((obj for obj, each in blanks if each is blank), blank)
        self._append(replace(packed, originals=originals))

    def needed_by(self, roots: Mapping[str, object]) -> dict[str, Any]:
        """Return the variables that `add` would share along with these roots.

        Items that run in the kernel under `seed` need this, to seed the same generators as a worker would.
        """
        return self._pack(roots, None).variables

    def _pack(self, roots: Mapping[str, object], names: Names | None) -> Packed:
        """Pickle `roots` and the variables that `names` need, without adding the pickle to the shared data."""

        def build(definitions: Definitions) -> object:
            return tuple(roots.items()), names and definitions.needs(names)

        def uses() -> tuple[Collection[str], list[str]]:
            """Return the names and strings in the job's code, which decide what may be withheld."""
            strings = [text for each in roots.values() if isinstance(each, CodeType) for text in strings_in(each)]
            return attribute_words(names, self.namespace) if names else (), strings

        how = self._packing()
        how.share_tree = self._share_tree if self._uses_cache else None
        return pack_withholding(Lazy(build), how, lambda: roots, uses, self.withholds_in_variables)

    def _share_tree(self, root: Any) -> int | None:
        """Share a large container of plain data through the cache. Return its reference, or None if unsuitable."""
        if len(self.trees) == MOST_TREES or not (cached := data_cache.tree_of(root)):
            return None
        numbers = cached.references(len(self.objects))
        if not self.known.keys().isdisjoint(numbers.keys()):
            return None
        self.parcels.append(self._seal(cached.packed)._replace(tree=cached.number))
        self.known.update(numbers)
        self.objects += cached.tree.objects
        self.trees[id(root)] = cached.tree
        if cached.packed.definitions:
            self._follow_modules(cached.packed)
        return numbers[id(root)]

    def _seal(self, packed: Packed) -> Parcel:
        """Move a pickle's large parts into the segment, switching to the cached segment if this one is unused."""
        is_large = packed.buffers or len(packed.data) >= LARGE
        if is_large and self._uses_cache and type(self.segment) is Segment and not self.segment.size:
            self.segment, self._sources = data_cache.take_segment(), []
        if self._sources is not None:
            self._sources += packed.sources
        return packed.seal(self.segment)

    def add_patches(self, search: bool = True) -> None:
        """Share the notebook's patches of libraries and, if the job may use them, its additions to registries."""
        self._attach(_patch_finder.find(self.namespace, search), must=True)
        if self.libraries - _USE_NO_TABLES or self.libraries & {*map(package_of, library_tables())}:
            self._attach(registries.tables(), must=False)

    def pack_items(self, value: object, roots: Mapping[str, object]) -> Packed:
        """Pack items. The classes and variables that they need are shared, not packed with them."""
        wanted: set[str] = set()

        def note(name: str) -> bool:
            """Record that an item needs this variable, and keep it out of the items' own pickle."""
            wanted.add(name)
            return False

        how = Packing(
            namespace=self.namespace,
            known=self.known,
            claim=note,
            share=lambda cls: self.add({cls.__qualname__: cls}),
            track=True,
            is_for_workers=True,
            orders_sets=True,
        )
        how.reducers = self.item_reducers
        packed = pack(value, how, lambda: roots)
        if wanted := {name for name in wanted if self._claim(name)}:
            self.add({}, Names(read=frozenset(wanted), written=frozenset(), mentioned=frozenset()))
        self._follow_modules(packed)
        return packed

    def open(self, parcel: Parcel, memory: memoryview | None) -> Any:
        """Unpickle a parcel that a worker has sent back. It may refer to shared data, but not to items."""
        return unpack(parcel, memory, Scope(self.namespace, reuse_classes=True), references.resolver(self.objects))[0]

    def take_over(self, other: "SharedData") -> None:
        """Make this a copy of `other`, which must have no data in its segment.

        This spares each of many small jobs from packing the same function again.
        """
        self.parcels, self.objects, self.known = other.parcels[:], other.objects[:], dict(other.known)
        self.variables, self.libraries = dict(other.variables), set(other.libraries)
        self.kernel_state, self.words, self.read = other.kernel_state, set(other.words), set(other.read)
        self.modules_seen, self.written, self.required = (
            set(other.modules_seen),
            set(other.written),
            set(other.required),
        )

    def forget_parcels(self) -> None:
        """Release the packed data once no more workers need it. What workers send back can still be unpickled."""
        if self._sources is not None and isinstance(self.segment, LastingSegment):
            data_cache.keep_segment(self.segment, self._sources)
        self.segment, self.parcels, self._sources, self._uses_cache = Segment(), [], None, False

    def _packing(self) -> Packing:
        """Return the options for pickling a part of the shared data."""
        return Packing(
            namespace=self.namespace,
            own=self.own,
            known=self.known,
            claim=self._claim,
            track=True,
            reducers=self.reducers,
            is_for_workers=True,
            orders_sets=True,
        )

    def _claim(self, name: str) -> bool:
        """Return whether a variable still has to be sent. Raise `UnsafeLoop` if the loop changes it."""
        if name in self._carried:
            raise UnsafeLoop(
                f"The loop changes `{name}`, and a function or class that an item brings with it uses `{name}`. "
                "Add --ordered, followed by the name of the loop's variable."
            )
        return name not in self.variables and name not in self._local

    def _append(self, packed: Packed) -> None:
        """Add a pickle to the shared data, and number its objects so that later pickles can refer to them."""
        self.parcels.append(self._seal(packed))
        originals = list(packed.originals.values())
        self.known.update(references.number(originals, references.SHARED, len(self.objects)))
        self.objects += originals
        self.variables.update(packed.variables)
        self._follow_modules(packed)

    def _follow_modules(self, packed: Packed) -> None:
        """Record the names and modules that a pickle uses, and share the data of the user's modules behind them."""
        assert packed.definitions is not None
        self.kernel_state = self.kernel_state or packed.definitions.kernel_state
        self.has_unknown_pickle |= packed.definitions.has_unknown_pickle
        self.words |= packed.definitions.mentioned
        self.written |= packed.definitions.written
        self.read |= packed.definitions.read
        self.required |= packed.definitions.modules | packed.definitions.imported
        used = packed.definitions.modules | packed.definitions.mentioned  # an import inside a function too
        found = attachments.own_modules_behind(used, self.modules_seen)
        self.own_modules += found
        self.libraries = {name.partition(".")[0] for name in self.modules_seen if name in sys.modules}
        self._attach([data for name in found for data in attachments.module_data(name)], must=False)
        self._add_generators()

    def _add_generators(self) -> None:
        """Share the state of the random generators that the job's libraries keep, as if variables named them."""
        for key, (module, name) in generators.of_libraries().items():
            if (package_of(module) in self.libraries or key in self.known) and key not in self.generators:
                own = self.generators[key] = getattr(sys.modules[module], name)
                self.add({f"{module}.{name}": call(generators.with_state_of, own, pickle.dumps(own))})

    def _attach(self, found: list[Attachment], must: bool) -> None:
        """Share attachments, skipping any that cannot be sent. With `must`, warn about each one skipped."""
        if not found:
            return
        roots = _by_place(found)
        value = (), tuple(call(attachments.attach, *each) for each in found)
        try:
            self._append(pack(value, self._packing(), lambda: roots))
        except (CannotSend, UnsafeLoop) as error:
            if len(found) > 1:
                for each in found:
                    self._attach([each], must)
            elif must:  # the job may have nothing to do with it, so this is no error
                warn(ParallelWarning(f"Workers run without the notebook's patch of {next(iter(roots))}. {error}"))
