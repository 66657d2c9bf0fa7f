"""Checks the files, variables and generators that each item used in a worker, and applies its effects in order."""

import bisect
import functools
import logging
import math
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Protocol

from parallel_magics.backends.checks import reasons
from parallel_magics.backends.checks.conflicts import NO_FILES, FileConflict, FileConflicts, KernelFiles, name_of
from parallel_magics.backends.checks.draws import DrawChain, KernelDraws
from parallel_magics.backends.checks.edits import Originals
from parallel_magics.backends.checks.files import ChangedFiles
from parallel_magics.backends.checks.lessons import Lessons, Part
from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import Failure, ParallelWarning, warn
from parallel_magics.jobs.ledger import Ledger, ResultRange
from parallel_magics.jobs.run import Delivery, Kind, RunSpec, Setback
from parallel_magics.jobs.store.keeping import Keeping
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker import accesses
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.environment.settings import worker_variables
from parallel_magics.worker.messages import TRACES, Checks, OutputEvent, Repeat, Trace
from parallel_magics.worker.tries.draws import Drawn, Key
from parallel_magics.worker.tries.journal import Edited

# Environment variables that are meant to differ in workers.
_OF_WORKERS = frozenset({*worker_variables(1), "CUDA_VISIBLE_DEVICES"})


@dataclass(kw_only=True)
class CheckSettings:
    """The settings that a consumer gives to a `CheckedRun`."""

    lessons: Lessons
    must_use_workers: bool  # an option forbids running the items in the kernel
    may_record: Callable[[str, list[Part]], bool]  # whether nothing but the items uses these parts of a variable
    repeats_failures: bool = False  # the kernel reruns a failed item, and so raises what plain Python would
    draws: KernelDraws | None = None  # None if the items get random numbers of their own
    kernel_files: KernelFiles = NO_FILES  # the files that ordered statements may use before a worker's code does
    may_pack_in_bulk: bool = False  # quick items may be packed together; changing one then costs a run
    # Returns how many quick items may share a block. That is 1 if random numbers depend on where blocks begin.
    longest_block: Callable[[], int] = lambda: 1
    repeats: Repeat | None = None  # asks a worker to run one item twice, to reveal hidden random draws
    is_early: bool = False  # the kernel is still running an earlier item, whose writes are not tracked


class TracedRun(Protocol):
    """The part of a `CheckedRun` that `Traces` uses."""

    ledger: Ledger
    delivery: Delivery
    end: float
    error: BaseException | None
    failure: Failure | None
    setback: Setback | None
    keeping: Keeping | None

    @property
    def lasting_action(self) -> str | None:
        """A description of an unconsumed item's side effect that must not be repeated, or None."""

    def set_back(self, setback: Setback, index: int) -> None:
        """Discard the attempts from item `index` on, and leave those items to another run."""

    def for_retry(self, setback: Setback, give_up: Callable[[], object]) -> Setback:
        """Return the setback marked for another try in workers, or give up if too many runs have been wasted."""

    def given_up(self, setback: Setback, give_up: Callable[[], object]) -> Setback:
        """Call `give_up`, and return the setback for when workers cannot give the serial result."""

    def halt(self, hurried: bool) -> None:
        """Stop the running items. `hurried` means that a user is waiting."""


class Traces:
    """Checks and applies one run's `Trace` events, by which workers report what each item has used.

    If an item's attempt in a worker turns out to be invalid, the run gets a setback before that item.
    """

    def __init__(
        self, run: TracedRun, settings: CheckSettings, spec: RunSpec, shared: SharedData, is_local: bool
    ) -> None:
        self._run: TracedRun = weakref.proxy(run)  # a cycle would keep the job's data until a collection
        self._settings, self._lessons, self._ledger, self._is_local = settings, settings.lessons, spec.ledger, is_local
        lessons, self._is_kept = settings.lessons, bool(spec.options.keep)
        self.recorded = lessons.variables
        self.originals = Originals(lessons, shared) if lessons.records else None
        self.chain = None  # follows the seeded generators, if items are to draw the serial numbers
        if settings.draws and not lessons.draws_own_numbers:
            self.chain = DrawChain(lessons, shared, spec.ledger.position, settings.draws)
        self._files = ChangedFiles(spec.id, bool(lessons.shared_paths), not self._is_kept) if is_local else None
        self._conflicts: defaultdict[str | None, FileConflicts] = defaultdict(FileConflicts)  # by host
        self._told: set[str] = set()  # the paths that the user has been warned about
        self.playing: Callable[[], int] | None = None  # returns the item whose ordered statements are running
        self._waiting: dict[int, list[OutputEvent]] = {}  # the traces that are not checked yet, by item
        self._order: list[int] = []  # the keys of `_waiting`, sorted
        self.checks = Checks(
            folder=self._files.folder if self._files else None,
            shared_paths=frozenset(lessons.shared_paths),
            is_kept=self._is_kept,
            draws=self.chain.for_workers if self.chain else None,
            hash_of_a_string=None if settings.must_use_workers else hash("hash"),
            repeats=None if lessons.records or lessons.patterns else settings.repeats,
        )
        self.needs_order = lessons.records or lessons.needs_order
        self.is_a_guess = lessons.records or bool(lessons.patterns)  # workers rely on predictions that may fail
        self.has_seen_effects = lessons.records
        self._has_set_variable = False  # an applied item or an ordered statement has changed the environment
        self.has_relied_on_guess = False  # an applied item has read entries or drawn numbers that others may change
        lasting = (each for each in lessons.shared_paths if not each.endswith(os.sep))  # a folder is made only once
        files_first = sorted(sorted(lasting), key=os.path.isdir)
        self._name_of_path = name_of(files_first[0]) if files_first else None

    @property
    def remark(self) -> str:
        """A note for the job's summary if items had to take turns at a file, or an empty string."""
        return reasons.remark_on_turns(self._name_of_path) if self._name_of_path else ""

    @property
    def slowness_reason(self) -> Setback | None:
        """The reason why this run is slower than usual, or None."""
        if self._name_of_path:
            return reasons.for_path(self._name_of_path)
        if self.recorded:
            return reasons.for_variable(min(self.recorded))
        return reasons.DRAWS if self._lessons.patterns else None

    def take(self, events: list[OutputEvent], host: str | None) -> list[OutputEvent]:
        """Process the traces among `events`, and return the other events, which are output."""
        for event in (each for each in events if each.kind in TRACES):
            self.has_seen_effects |= event.kind not in (Trace.PATH, Trace.VARIABLE)
            if event.kind == Trace.PATH:
                path, use, _ = event.content
                self.has_seen_effects |= use >= Use.REPLACE
                if (keeping := self._run.keeping) and (later := keeping.shared_paths.spoilt_by(event.item, path, use)):
                    self._on_conflict(FileConflict(path, event.item, later, False))
                if use < Use.REPLACE or not self._is_local:  # a local write is in the undo log instead
                    for each in {path, path.rstrip(os.sep)}:  # a folder that an item has found must not be removed
                        self._note_use(event.item, each, use, host)
                if not self._settings.must_use_workers and use is Use.READ and path in self._log_files:
                    self._run.set_back(reasons.for_log(name_of(path)), event.item)
                if not (self._settings.is_early or self._is_too_early(event.offset, path, use)):
                    continue
            elif not (self._run.delivery.kind is Kind.LOOP or self.needs_order):
                if event.kind == Trace.SETS_VARIABLE and not self._run.lasting_action:
                    self._lessons.needs_order = True
                    self._run.set_back(self._run.for_retry(reasons.for_variable("os.environ"), do_nothing), 0)
                continue
            if event.item not in self._waiting:
                bisect.insort(self._order, event.item)
            self._waiting.setdefault(event.item, []).append(event)
        self._read_log()
        return [each for each in events if each.kind not in TRACES]

    @functools.cached_property
    def _log_files(self) -> set[str]:
        """The files of the kernel's log handlers, which get an item's records only after the item has run."""
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = (each for logger in loggers for each in getattr(logger, "handlers", ()))
        return {os.path.realpath(each.baseFilename) for each in handlers if isinstance(each, logging.FileHandler)}

    def _is_too_early(self, offset: int, path: str, use: Use) -> bool:
        """Return whether a worker has used a path that an earlier, ordered statement of its iteration may use too."""
        files = self._settings.kernel_files
        return (bool(offset) and files.may_conflict_with(path, use)) or files.is_held_open(path)

    def forget(self, items: range) -> None:
        """Drop the traces of items that are about to be retried."""
        for item in items:
            self._waiting.pop(item, None)

    def attend(self) -> None:
        """Catch up with the undo log and the ledger.

        Once a failed item is next, check its traces, since its failure counts only if the attempt was valid.
        """
        run, position = self._run, self._ledger.position
        if self._ledger.traces:
            self._adopt()
        self._read_log()
        if self._files:
            self._files.advance(position)
        if run.failure and position == run.end:
            self.apply(position)

    def _adopt(self) -> None:
        """Take over the traces of the items that had finished out of order before a resume."""
        earlier, self._ledger.traces = self._ledger.traces, {}
        for result_range in self._ledger.ranges.values():
            self._waiting |= {
                item: earlier[item] for item in range(result_range.start, result_range.stop) if item in earlier
            }
        self._order = sorted(self._waiting)

    def _read_log(self) -> None:
        """Look for conflicts in the new entries of the workers' undo log."""
        for entry in self._files.read_log() if self._files else ():
            if entry.is_notice:
                self._note_use(entry.item, entry.path, entry.use, None)
            elif entry.use is Use.MAKE_FOLDER:
                self._note_use(entry.item, entry.path, Use.READ, None)  # the item relies on it, so none may remove it
                if not entry.existed:
                    self._note_use(entry.item, accesses.as_folder(entry.path), entry.use, None)
                elif not entry.is_harmless:  # another item may have made the folder
                    self._on_conflict(FileConflict(entry.path, entry.item, entry.item, False))

    def _note_use(self, item: int, path: str, use: Use, host: str | None) -> None:
        """Record an item's use of a path, and handle any conflict with another item."""
        ledger = self._ledger
        if path not in self.checks.shared_paths:
            begun_after = ledger.packet_of(item).begun_after if ledger.is_open(item) else 0
            if conflict := self._conflicts[host].add(item, path, use, begun_after, ledger.position):
                self._on_conflict(conflict)

    def _on_conflict(self, conflict: FileConflict, least: int = 0) -> None:
        """Handle a file conflict with a setback, no earlier than item `least`, or with a warning if none can help."""
        run, lessons = self._run, self._lessons
        if conflict.path in self.checks.shared_paths:
            return
        can_take_turns = self.checks.folder and not (lessons.ignores_files or run.lasting_action)
        if not can_take_turns and (self._settings.must_use_workers or run.lasting_action) and not run.setback:
            if len(self._told) < reasons.MOST_CONFLICTS_TOLD and conflict.path not in self._told:
                self._told.add(conflict.path)
                warn(reasons.out_of_turn(conflict))
            return
        setback = reasons.for_path(conflict.name)
        if can_take_turns:
            lessons.shared_paths.add(conflict.path)
            setback = run.for_retry(setback, self._ignore_files)
        # A folder is usually made as an item begins, and then it is quicker to begin again than to wait for its end.
        goes_on = conflict.first_is_sound and not conflict.path.endswith(os.sep)
        run.set_back(setback, max(least, conflict.second if goes_on else 0))

    def _ignore_files(self) -> None:
        """Stop making the items of later runs take turns at further files, since that has not helped."""
        self._lessons.ignores_files = True

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> None:
        """Check a path that an ordered statement is about to use. On a conflict, undo later items' file changes."""
        if self._files:
            self._files.claim(path)
        self._read_log()
        item = self._ledger.position if self.playing is None else self.playing()
        if use is Use.MAKE_FOLDER or path in self.checks.shared_paths:
            return
        if conflict := self._conflicts[None].add(item, path, use, item, item):
            self._on_conflict(conflict, least=item + 1)
        if conflict and (self._run.setback or self._run.failure):
            self._run.halt(hurried=False)
            for result_range in [] if self._run.setback else list(self._ledger.ranges.values()):
                self._ledger.reopen(result_range)  # a resume must write their files again
            self.undo_files(lambda each: each > item and each >= self._run.end)

    def end_iteration(self) -> None:
        """Let workers change the files that the ordered statements of the iteration have used."""
        if self._files:
            self._files.release_claims()

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Note a change to the environment. An item that has read one variable is checked when it is applied."""
        self._has_set_variable |= is_set and by_user

    def next_item(self, position: int) -> float:
        """Return the first item from `position` on that must be checked individually, or infinity.

        A loop can apply the items before it in one batch, without calling `apply` for each.
        """
        if self.originals:
            return position
        del self._order[: bisect.bisect_left(self._order, position)]
        return self._order[0] if self._order else float("inf")

    def apply(self, index: int) -> bool:
        """Check an item's traces, and apply its effects on the environment and the random generators.

        Call this before the item's ordered statements. If the attempt is invalid, set the run back and return False.
        """
        events = self._waiting.pop(index, [])
        blocks = [Drawn(*each.content) for each in events if each.kind == Trace.DRAWS]
        if setback := self._doubt(events, blocks):
            self._run.set_back(setback, index)
            return False
        self.has_relied_on_guess |= any(each.start for each in blocks) or any(e.kind == Trace.ENTRIES for e in events)
        for name, value in (each.content for each in events if each.kind == Trace.SETS_VARIABLE):
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
            self._has_set_variable = True
        if self.chain and blocks and self.chain.apply(index, blocks) and not self._run.lasting_action:
            stop = index + blocks[0].items
            self._run.set_back(self._run.for_retry(reasons.DRAWS, self._draw_own_numbers), stop)
        return True

    def _doubt(self, events: list[OutputEvent], blocks: list[Drawn]) -> Setback | None:
        """Return a setback if the item saw something in its worker that it would not have seen in a serial run."""
        run, lessons, originals = self._run, self._lessons, self.originals
        stale = originals and originals.outdated
        for _, offset, kind, content in events:
            if kind == Trace.ENTRIES and originals:
                stale = stale or originals.misread(content)
            elif kind == Trace.VARIABLE and content[2] and self._is_local and content[0] not in _OF_WORKERS:
                is_whole = content[0] == accesses.ALL_VARIABLES
                is_changed = self._has_set_variable if is_whole else os.environ.get(content[0]) != content[1]
                if is_changed and "os.environ" not in lessons.refused:
                    stale = stale or "os.environ"
            elif kind == Trace.PATH and not self._settings.must_use_workers:
                if self._is_too_early(offset, *content[:2]):
                    return reasons.FILES_ON_BOTH_SIDES
                if content[1] < Use.REPLACE and accesses.stamp(*content[:2]) != content[2]:
                    return reasons.for_path(name_of(content[0]))
        if stale:
            return run.for_retry(reasons.for_variable(stale), lambda: lessons.refuse(stale))
        return self._doubt_draws(self.chain, blocks) if self.chain and blocks else None

    def _doubt_draws(self, chain: DrawChain, blocks: list[Drawn]) -> Setback | None:
        """Return a setback if the block did not draw the random numbers that a serial run would have."""
        lessons = self._lessons
        guessed = [each for each in blocks if each.key in chain.seeded and each.start is not None]
        if chain.cannot_follow(blocks) or (guessed and self._is_kept):
            return self.without_serial_numbers()
        if not chain.is_broken(guessed):
            return None
        has_tried = lessons.patterns or (chain.for_workers.learns and all(each.start for each in guessed))
        if has_tried:
            return self.without_serial_numbers()
        lessons.learns_draws = True
        return self._run.for_retry(reasons.DRAWS, self._draw_own_numbers)

    def without_serial_numbers(self) -> Setback:
        """Give up on reproducing the serial random numbers in workers, and return the setback for that."""
        return self._run.given_up(reasons.DRAWS, self._draw_own_numbers)

    def _draw_own_numbers(self) -> None:
        """Stop predicting the serial random draws. If the job must use workers, its items get their own numbers."""
        self._lessons.draws_own_numbers, self._lessons.patterns = self._settings.must_use_workers, {}

    @property
    def has_kernel_drawn_early(self) -> bool:
        """Whether an ordered statement drew from a generator that its iteration then used in the worker.

        The worker's numbers were then not the serial ones, so the loop raises at its end.
        `DrawChain` reports each case only once.
        """
        return bool(self.chain and self.chain.is_disturbed)

    def apply_to_results(self, result_range: ResultRange) -> ResultRange | None:
        """Apply a map's items up to the first invalid one, and return the applied part of the range, or None.

        To apply an item is to check its traces and repeat its recorded edits in the kernel. For a stream, only one item
        is applied at a time, so that its reader gets each as soon as it is applied.
        """
        for offset, index in enumerate(range(result_range.start, result_range.stop)):
            is_held_back = offset and self._run.delivery.kind is Kind.STREAM
            if is_held_back or index >= self._run.end or not self.apply(index):
                if offset:
                    self._ledger.split(result_range, index, offset)
                return result_range if offset else None
            if self.originals and type(value := result_range.values[offset]) is Edited:
                result_range.values[offset] = value.result
                self.originals.apply(value.edits)
        return result_range

    def note_failed_step(self, item: int, offset: int) -> None:
        """Record that an ordered statement of `item` raised, after `offset` of its recorded values had been read.

        Its worker ran past that statement, so `undo_files` then undoes the file changes that it made from there on.
        """
        if self._files:
            self._files.failed_at = item, offset

    def undo_files(self, is_thrown_away: Callable[[int], bool]) -> None:
        """Undo the file changes of the items whose results are discarded, and warn of any that cannot be undone."""
        for error in self._files.undo(is_thrown_away) if self._files else ():
            warn(
                ParallelWarning(
                    f"An item's result was discarded, and its change to a file could not be undone: {error}"
                )
            )

    def finish(self, may_undo: bool) -> set[Key]:
        """Leave the files and generators as the applied items left them.

        Return the keys of the generators that are now in their serial state.
        """
        run, ledger = self._run, self._ledger
        has_failed = run.delivery.kind is Kind.LOOP and ledger.position in ledger.failures
        if self._files:
            self._files.read_log()
        doubted = run.end if run.setback else math.inf  # the job may have stopped before it reached its setback
        undoes_files = has_failed and may_undo and not run.keeping
        for result_range in [each for each in ledger.ranges.values() if not each.failure]:
            if result_range.stop > doubted or self._cannot_wait(result_range, undoes_files):
                ledger.reopen(result_range)
        waiting = [range(each.start, each.stop) for each in ledger.ranges.values()]
        ledger.traces = self._waiting if waiting else {}

        def is_thrown_away(item: int) -> bool:
            if item >= doubted and not (has_failed and item == ledger.position):  # that one has been applied in part
                return item >= ledger.position and (ledger.may_take_back or not ledger.is_consumed(item))
            return not (ledger.is_consumed(item) or item in ledger.failures or any(item in each for each in waiting))

        self.undo_files(is_thrown_away)
        if self._files:
            self._files.advance(ledger.position)
        if self.chain and not has_failed:
            self.chain.stop_at(ledger.position)
        return self.chain.seeded if self.chain else set()

    def _cannot_wait(self, result_range: ResultRange, undoes_files: bool) -> bool:
        """Return whether a resume must run these items again, although they have finished.

        That is so if the next run could not check or apply what they did: they have edited shared data, or drawn from a
        generator whose state was guessed. It is also so if their files are about to be undone.
        """
        items = range(result_range.start, result_range.stop)
        events = [event for item in self._waiting.keys() & items for event in self._waiting[item]]
        blocks = [Drawn(*each.content) for each in events if each.kind == Trace.DRAWS]
        # `start` is 0 for a block's own stream, which needs no check, None if the item has seeded the generator, and
        # otherwise the guess. Only a module's generator, whose key is a string, has the same key in the next run.
        is_guess = any(each.start or type(each.key) is not str for each in blocks if each.start != 0)
        has_written = undoes_files and self._files is not None and any(map(self._files.has_written, items))
        return bool(self.needs_order or is_guess or has_written or (self._lessons.patterns and self.chain))

    def close(self) -> None:
        self.playing = None
        if self._files:
            self._files.close()
