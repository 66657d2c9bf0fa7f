"""One run's use of a store: finds the items that are already stored, and stores those that finish."""

import functools
import itertools
import json
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import LostChangeWarning, ParallelWarning, headline, tell_of_fault, warn
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.store import facts, folder, records, unlisted, words
from parallel_magics.jobs.store.bodies import Bodies
from parallel_magics.jobs.store.digests import digest
from parallel_magics.jobs.store.keys import ItemKey, Keys
from parallel_magics.jobs.store.secrets import has_credentials
from parallel_magics.jobs.store.side_effects import SideEffects
from parallel_magics.jobs.store.version_records import VersionRecords
from parallel_magics.jobs.store.versions import Version, registered
from parallel_magics.options import Options
from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.transfer.generators import GLOBAL_SOURCES, global_source, is_seeded
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.shared import library_patches
from parallel_magics.transfer.tracking.attachments import is_accessor
from parallel_magics.transfer.tracking.changes import Watch, apply_delta
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.cached_reads import CachedReads
from parallel_magics.worker.environment import rng
from parallel_magics.worker.messages import TRACES, OutputEvent, Trace

_INTERVAL = 0.25
_WARNING = digest(b"warning")  # the key of a warning that was given when a version's items ran
_SIDE_EFFECT = digest(b"side effect")  # the key of the name of something shared that a version's items have changed
_SHARED_PATHS = digest(b"shared paths")  # the key of the paths that several of a version's items have used


class NotKept(Exception):
    """Says why an item cannot be stored, or why its stored record cannot be used."""


@dataclass(kw_only=True, slots=True)
class FinishedItem:
    """The outcome of an item that has run, or that has been loaded from the store."""

    values: list[Any]
    events: Collection[OutputEvent] = ()
    changes: Collection[Any] = ()  # the changes made to the item, if it ran in the kernel
    drawn: Collection[Any] = ()  # the generators that it may have drawn from: modules' names, or objects
    halts: bool = False  # the item has ended the loop, so no later item is wanted
    is_flat: bool = False  # its record is known to hold only plain values


class KeptWork:
    """Describes a map to the store, and converts its items to and from records. Loops use a subclass."""

    kind = "map"
    marks: Mapping[str, object] = {}
    keeping: "Keeping"

    def __init__(
        self,
        name: str,
        version: Version,
        namespace: dict[str, Any],
        local: Collection[str] = (),
        own: Mapping[str, Any] | None = None,
    ) -> None:
        """Describe the work called `name`. `namespace`, `local` and `own` are as for `Version`."""
        self.name, self.version, self.namespace, self.local, self.own = name, version, namespace, local, own
        self.further_parts: dict[str, bytes] = {}  # also part of the version, but absent from some older stores

    def version_of(self, definition: Any) -> Version:
        """Return the version of a function or class that is in an item.

        It goes into the item's key, so that the item runs again once that code has been edited.
        """
        return Version(definition, self.namespace, self.local, self.own)

    def describe(self, part: str) -> str:
        """Return what messages call this part of the version."""
        return f"`{part or self.name}`"

    def divide(self, values: list[Any], count: int) -> Iterable[list[Any]]:
        """Split the values of `count` consecutive items into one list for each item."""
        return ([value] for value in values)

    def to_record(self, packet: Packet, index: int, key: ItemKey, item: FinishedItem) -> tuple[Any, ...]:
        """Return an item's record: its result, its output and its changes. May raise `NotKept`."""
        item.is_flat = not (item.events or item.changes) and all_flat(item.values)
        return item.values[0], tuple(event[1:] for event in item.events), tuple(item.changes)

    def from_record(self, packet: Packet, index: int, key: ItemKey, record: tuple[Any, ...]) -> FinishedItem:
        """Rebuild an item's outcome from its record, and apply its changes. May raise `NotKept`."""
        if len(record) == 1:
            return FinishedItem(values=[record[0]])
        for delta in record[2]:
            apply_delta(*delta)
        return FinishedItem(values=[record[0]], events=[OutputEvent(index, *each) for each in record[1]])


class _Pending(NamedTuple):
    """An item that is not in the store, and so has to run."""

    key: ItemKey
    watch: Watch | None


class KeepableRun(Protocol):
    """What `start` needs of a run."""

    options: Options
    ledger: Ledger

    def keep_in(self, keeping: "Keeping") -> None:
        """Attach a store to the run, before it starts."""

    def close(self) -> None: ...


def start(run: KeepableRun, work: KeptWork, copies_items: bool) -> None:
    """Attach a store to a run that has not begun. If that fails, as with `ParallelError`, close the run."""
    try:
        run.keep_in(Keeping(run.options, run.ledger, work, copies_items))
    except BaseException:
        run.close()
        raise


def _seeds(options: Options) -> bytes:
    """Return a digest of the user's random seeds: the `seed` option, or else the state of the seeded generators."""
    if options.seed is not None:
        return digest(b"seed %d" % options.seed)
    return digest(ascii([(name, rng.kernel_entropy(None)[name]) for name in _seeded()]).encode())


def _seeded() -> list[str]:
    """Return the names of the modules whose global generator the user has seeded."""
    return [name for name in GLOBAL_SOURCES if name in sys.modules and is_seeded(global_source(name))]


class Keeping:
    """Looks up one run's items in a store, and writes the results of those that had to run.

    Only `put` and `note_side_effect` may be called from a thread other than the job's, or after the run has ended.
    """

    def __init__(self, options: Options, ledger: Ledger, work: KeptWork, copies_items: bool) -> None:
        """Open the store, and find the records of this version. Raise `ParallelError` if the folder is unusable.

        If the run works on the original items, and so `copies_items` is False, its changes to them are stored too.
        """
        assert options.keep is not None
        self._folder, self._reuses, self.ledger, self.work = options.keep, options.reuse, ledger, work
        work.keeping = weakref.proxy(self)  # a cycle would keep the job's data until a collection
        segments, version = folder.claim(options.keep), work.version
        patches = library_patches(work.namespace, search=not copies_items)
        version.add({place: patch for place, patch in patches.items() if not is_accessor(patch)})
        version.complete()
        may_draw = options.io and any("rand" in word for word in version.words)
        self._all_draw = bool(may_draw and _seeded())  # with threads, we cannot tell which calls draw random numbers
        seeds = _seeds(options)
        # Records may be filed under several digests of this code: that of the current format, then those of format 1.
        versions = [
            version.detailed_parts | work.further_parts | registered(patches, work.namespace) | {words.FORMAT: b"\2"}
        ]
        if of_wrappers := version.of_wrappers():  # older records of format 2 lack this part
            versions.insert(0, versions[0] | {words.WRAPPERS: of_wrappers})
        of_format_2 = 2 * len(versions)
        versions += [version.parts | work.further_parts, version.parts][: 1 + bool(work.further_parts)]  # of format 1
        shelves = [
            VersionRecords(options.keep, segments, work.kind, work.name, parts | seed)
            for parts in versions
            for seed in ({}, {words.SEED: seeds})
        ]
        self._shelves = shelves[:2]  # these are written to; the second is for the items that draw random numbers
        ours = [shelf.reader.paths for shelf in shelves]
        others = [each for each in shelves[0].others(options.reuse) if each.paths not in ours]
        self._readers = [shelf.reader for shelf in shelves if shelf.reader.places]
        self._tally = words.StoreTally(work.describe, others[0].changed if others else [])
        changed = next(filter(None, (reader.read(_SIDE_EFFECT) for reader in self._readers)), None)
        if changed and not options.reuse:
            self._readers = []
            self._tally.unusable = f"they change {bytes(changed).decode()}, which only `--reuse` does without"
        self._of_format_2 = [shelf.reader for shelf in shelves[:of_format_2]]
        # For each reader of another version that `reuse` allows, the names of the parts that differ.
        self._changes: dict[records.RecordReader, list[str]] = {}
        for other in others if options.reuse else ():
            self._readers.append(reader := records.RecordReader(other.paths))
            self._changes[reader] = other.changed
        self._unlisted = unlisted.digests_of(version.seen)
        # This serves the items that run in this process. Each worker has its own.
        self.cached_reads = CachedReads(obj for obj, _ in version.seen.values())
        self.bodies, self._copies_items = Bodies(version, work.marks), copies_items
        self._keys = Keys(
            work.version_of, ledger.repeats, ledger.feed.stored and not ledger.feed.outgoing, version.sentinels
        )
        listed = (reader.read(_SHARED_PATHS) for reader in self._readers)
        self.shared_paths = facts.SharedPaths(path for body in listed if body for path in json.loads(bytes(body)))
        # Note the missing files now, since an item that has to run may recreate one before the others are looked up.
        ledger.gone_files.update(path for path in self.shared_paths.paths if not os.path.exists(path))
        self._pending: dict[int, _Pending] = {}
        self._last_writers: facts.LastWriters = ledger.last_writers or facts.LastWriters()
        ledger.last_writers = self._last_writers
        self._unapplied = deque[tuple[int, records.Writer, bytes]]()  # the index, writer and key of recent records
        self._used: set[records.RecordReader] = set()
        # Workers are checked for such changes by the run, which then leaves the items to the kernel.
        self._side_effects = None if copies_items else SideEffects(version)
        self._untold_side_effect = ""  # what the items have changed, until `attend` has warned of it
        # `_is_void` is set by `take_back`, after which no item is stored.
        self._closed, self._is_void = threading.Event(), False
        self._thread: threading.Thread | None = None
        self._has_told_of_disk, self._started = False, time.time_ns()
        self.on_kept: Callable[[int, FinishedItem], object] = lambda index, item: None
        self.on_tick: Callable[[], object] = do_nothing  # called in the writing thread, before each write

    @property
    def remark(self) -> str:
        """The closing line's sentences about the store."""
        return self._tally.remark(self.ledger.kept)

    @property
    def hint(self) -> str:
        """Text for the end of the progress bar that says why stored items are not used, or an empty string."""
        return self._tally.hint

    def sift(self, packet: Packet) -> list[int]:
        """Add the packet's stored items to the ledger as finished, and return the indices of the others."""
        missing, result_range = list[int](), None
        while self._unapplied and self._unapplied[0][0] < self.ledger.position:
            self._unapplied.popleft()
        for index, item in enumerate(packet.sent, packet.start):
            key = self._keys.of(index, item)
            if found := self._readers and self._find(packet, index, key):
                kept, size = found
                result_range = result_range or ResultRange(
                    start=index, stop=index, packet=packet, values=[], is_kept=True
                )
                result_range.stop, result_range.size = index + 1, result_range.size + size
                result_range.values += kept.values
                if kept.events or kept.halts or kept.drawn:
                    self.on_kept(index, kept)
                continue
            self._enter(result_range)
            result_range = None
            is_watched = key.seen and not self._copies_items
            self._pending[index] = _Pending(key, Watch(key.seen or (), key.opaque).add([item]) if is_watched else None)
            missing.append(index)
            self._tally.missing += 1
        self._enter(result_range)
        if missing and not self._thread:
            self._thread = threading.Thread(target=self._write, name="parallel-magics store", daemon=True)
            self._thread.start()
        return missing

    def _enter(self, result_range: ResultRange | None) -> None:
        """Add a range of stored results, if there is one, to the ledger as finished."""
        if result_range:
            with Uninterrupted():
                self.ledger.add(result_range)

    def _find(self, packet: Packet, index: int, key: ItemKey) -> tuple[FinishedItem, int] | None:
        """Return an item's stored outcome and its size in bytes, or None if it has no usable record."""
        for reader in self._readers:
            if not (body := reader.read(key.digest) or reader.read(_at(key.digest, index))):
                continue
            try:
                record = self.bodies.open(body, key.seen)
                details, used, draws = (record[4:] and record[4]) or (b"", (), ())
                if used and reader not in self._changes and (why := self._why_stale(index, key, used)):
                    raise NotKept(why)
                if details not in key.all_details and reader in self._of_format_2:
                    raise NotKept("an item has changed")
                kept = self.work.from_record(packet, index, key, record)
                kept.events = [*kept.events, *(OutputEvent(index, 0, Trace.DRAWS, each) for each in draws)]
            except Exception as error:
                is_ours = type(error) in (NotKept, LookupError)
                self._tally.unusable = str(error) if is_ours else f"they cannot be opened ({headline(error)})"
                continue
            if used:
                self._note_writes(index, key, used, has_run=False)
            if used and self._tally.missing and reader not in self._changes:
                self.shared_paths.note_early_use(index, used)
            if len(record) > 3:
                kept.drawn = record[3]
            if reader not in self._used:
                self._begin_to_use(reader)
            if reader in self._changes:
                self._tally.reused += 1
            return kept, len(body)
        return None

    def _why_stale(self, index: int, key: ItemKey, used: Collection[facts.Fact]) -> str | None:
        """Return why a stored item that has used these files and variables must run again, or None if it need not."""
        self.shared_paths.note(index, used)
        after_others = self.shared_paths.why_stale(used) if self._tally.missing else None
        why = facts.changed(used, self.ledger.gone_files, self.ledger.replaced_files)
        if why := why or facts.changed_state(used, self._unlisted) or after_others or self._why_overwritten(key, used):
            # The item will replace its files again, which undoes what later items have written to them.
            self.ledger.replaced_files.update({name: self._started for kind, name, _ in used if kind == "replaced"})
        return why

    def _why_overwritten(self, key: ItemKey, used: Collection[facts.Fact]) -> str | None:
        """Return a reason if a file that a stored item wrote has been changed, other than by the items after it."""
        places = facts.places_of_states(key.digest, used)
        for name, own in ((name, value) for kind, name, value in used if kind == "left"):
            body = next(filter(None, (reader.read(places[name]) for reader in self._readers)), None)
            if (state := json.loads(bytes(body)) if body else own) and not facts.is_as_left(name, state):
                return f"the file {name!r}, which one wrote, has changed"
        return None

    def _note_writes(self, index: int, key: ItemKey, used: Collection[facts.Fact], has_run: bool) -> None:
        """Record which files an item wrote and when, so that a later item that wrote one before then runs again."""
        for place in self._last_writers.note(index, key.digest, used, has_run):
            self._shelves[0].writer.add(place, b"null")
        replaced = self.ledger.replaced_files
        replaced.update({name: max(at, replaced.get(name, 0)) for kind, name, at in used if kind == "replaced"})

    def _begin_to_use(self, reader: records.RecordReader) -> None:
        """Note the first use of a version's records, and repeat any warning that was stored with them."""
        self._used.add(reader)
        self._tally.note_use(self._changes.get(reader))
        if (text := reader.read(_WARNING)) and reader not in self._changes:
            warn(LostChangeWarning(f"When the kept items ran: {text.decode()}"))

    def put(self, packet: Packet, index: int, item: FinishedItem) -> None:
        """Store the outcome of an item that `sift` did not find. If that is impossible, note why."""
        if (pending := self._pending.pop(index, None)) is None or self._is_void:
            return
        key, item.drawn = pending.key, item.drawn or ["threads"] * self._all_draw
        try:
            if pending.watch:
                item.changes = pending.watch.deltas()
            traces = [each for each in item.events if each.kind in TRACES]
            item.events = [each for each in item.events if each.kind not in TRACES]
            key.digest = key.afterwards(
                {e.content[0] for e in traces if e.kind == Trace.PATH and e.content[1] > Use.LIST}
            )
            draws = [each.content for each in traces if each.kind == Trace.DRAWS and each.content[3] is not None]
            # Each is a `Drawn` as a tuple, in which 0 is `key`, 2 is `start` and 3 is `end`.
            if any(type(each[0]) is not str or each[2] is not None for each in draws):
                raise NotKept("it has used a seeded generator that it has not seeded itself, or that is no module's")
            cached = (OutputEvent(index, 0, *each) for each in self.cached_reads.events())
            states = (("state", *each) for each in self._unlisted.items())
            used = key.all_details[-1], (*facts.facts_of([*traces, *cached], self._started), *states), tuple(draws)
            if used[1]:
                self.shared_paths.note(index, used[1])
                self._note_writes(index, key, used[1], has_run=True)
            record = (*self.work.to_record(packet, index, key, item), tuple(item.drawn), used if any(used) else ())
            body = self.bodies.pack(
                record if any(record[1:]) else record[:1], key.seen, item.is_flat and not item.drawn
            )
        except Exception as error:
            if why := str(error) if type(error) is NotKept else f"`pickle` cannot take it ({headline(error)})":
                self._tally.note_unkept(why)
            return
        writer = self._shelves[bool(item.drawn)].writer
        writer.add(place := _at(key.digest, index) if item.drawn else key.digest, body)
        self._unapplied.append((index, writer, place))
        if self._closed.is_set():
            self._flush()

    def leave_out(self, index: int, why: str) -> None:
        """Record that an item will not be stored, and why."""
        self._pending.pop(index, None)
        self._tally.note_unkept(why)

    @functools.cached_property
    def generators(self) -> list[rng.Generator]:
        """The random generators that the work's code can reach by name.

        An item that runs in the kernel is checked for draws from them, which decide whether it may be stored.
        """
        return list(rng.named_generators(self.work.version.values.values()))

    def put_extra(self, key: ItemKey, name: str, value: tuple[Any, ...], most_bytes: int) -> None:
        """Store a named value beside an item, such as a loop's temporary, with every string of the shared data cut out.

        Raise `NotKept` if the value is too large or may hold credentials. Errors from pickling are raised too.
        """
        if len(body := self.bodies.pack(value, key.seen, is_flat=False, strictly=True)) > most_bytes or has_credentials(
            body
        ):
            raise NotKept
        if not self._is_void:
            self._shelves[0].writer.add(digest(key.digest + name.encode()), body)

    def has_extra(self, key: ItemKey, name: str) -> bool:
        """Return whether an earlier run's `put_extra` has stored a value under this name for the item.

        If a loop's last item lacks one of its large temporaries, it must run again to give that variable its value.
        """
        return any(digest(key.digest + name.encode()) in reader.places for reader in self._readers)

    def extra(self, key: ItemKey, name: str) -> Any:
        """Return the value that `put_extra` stored under this name, or an empty tuple."""
        for reader in self._readers:
            if body := reader.read(digest(key.digest + name.encode())):
                return self.bodies.open(body, key.seen)
        return ()

    def note_warning(self, warning: Warning) -> None:
        """Store a warning, so that any later run that uses these results repeats it."""
        for shelf in self._shelves:
            if shelf.writer.paths or shelf is self._shelves[0]:
                shelf.writer.add(_WARNING, str(warning).encode(errors="replace"))

    def note_side_effect(self, changed: str) -> None:
        """Record that items change something shared, so that a later job does not skip them."""
        if self._side_effects and not self._is_void:
            self._side_effects, self._untold_side_effect = None, changed
            self._shelves[0].writer.add(_SIDE_EFFECT, changed.encode(errors="replace"))

    def _look_for_side_effects(self, force: bool) -> None:
        """Check whether the items that have run in this process have changed what they share."""
        side_effects = self._side_effects if self._tally.missing else None
        if side_effects and (part := side_effects.changed_part(force)) is not None:
            self.note_side_effect(self.work.describe(part))

    def note_shared_paths(self, paths: Collection[str]) -> None:
        """Record paths that several items use in turn, so that a later job checks at its start that they exist."""
        self.shared_paths.add(map(facts.movable, paths))

    def take_back(self, all_items: bool = True) -> None:
        """Withdraw what this run has stored, and store nothing more, because its results may be wrong.

        Without `all_items`, the records of applied items stay, since the job's next run does not store them again.
        """
        self._flush()
        self._is_void = True
        for index, writer, place in list(self._unapplied):
            if index >= self.ledger.position:
                writer.add(place, b"")
        for shelf in self._shelves:
            shelf.writer.take_back() if all_items else shelf.writer.flush()

    def _write(self) -> None:
        """Flush the records at intervals until the store is closed. This is the writing thread's main loop."""
        while not self._closed.wait(_INTERVAL):
            try:
                self.on_tick()
            except Exception as error:
                tell_of_fault("the thread that keeps results", error)
            self._flush(sync=True)

    def _flush(self, sync: bool = False) -> None:
        if self.shared_paths.has_grown and not self._is_void:
            self.shared_paths.has_grown = False
            self._shelves[0].writer.add(_SHARED_PATHS, json.dumps(sorted(self.shared_paths.paths)).encode())
        for shelf in self._shelves:
            shelf.writer.flush(sync)

    def attend(self) -> None:
        """Warn once if the items change what they share, and once if the store can no longer be written to."""
        self._look_for_side_effects(force=False)
        if changed := self._untold_side_effect:
            self._untold_side_effect = ""
            if not self._reuses:
                warn(ParallelWarning(words.side_effect(changed)))
        if not self._has_told_of_disk and (error := self._shelves[0].writer.error or self._shelves[1].writer.error):
            self._has_told_of_disk = True
            warn(ParallelWarning(words.cannot_write(self._folder, error)))

    def finish(self) -> Iterator[str]:
        """Write the waiting records, warn of items that could not be stored, and yield any message about damage."""
        for place, state in () if self._is_void else self._last_writers.final_states().items():
            self._shelves[0].writer.add(place, json.dumps(state).encode())
        self._look_for_side_effects(force=True)
        self._flush()
        self.attend()
        readers = {*self._readers, *(shelf.reader for shelf in self._shelves)}
        damaged = set(itertools.chain.from_iterable(reader.damaged for reader in readers))
        if damaged and self._tally.missing:
            yield words.damaged(self._folder, len(damaged))
        if self._tally.unkept:
            warn(ParallelWarning(self._tally.about_unkept()))

    def close(self) -> None:
        """Write the waiting records, end the writing thread, and close the readers. `put` still works afterwards."""
        self._look_for_side_effects(force=True)
        self._closed.set()
        self.on_kept, self.on_tick = lambda index, item: None, do_nothing
        self._flush()
        for reader in (*self._readers, self._shelves[0].reader):
            reader.close()
            reader.places = {}


def _at(key: bytes, index: int) -> bytes:
    """Combine a key with the item's position, for an item whose random numbers depend on that."""
    return digest(key + b"position %d" % index)
