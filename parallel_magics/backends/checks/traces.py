"""Checks what each try has used besides its item, and applies what it has done, when its turn has come."""

import bisect
import math
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Protocol

from parallel_magics.backends.checks import reasons
from parallel_magics.backends.checks.draws import DrawChain, KernelDraws
from parallel_magics.backends.checks.edits import Originals
from parallel_magics.backends.checks.files import ChangedFiles
from parallel_magics.backends.checks.lessons import Lessons, Part
from parallel_magics.backends.checks.meetings import Meeting, Meetings, name_of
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

_OF_WORKERS = frozenset({*worker_variables(1), "CUDA_VISIBLE_DEVICES"})  # variables that are meant to differ there


@dataclass(kw_only=True)
class Terms:
    """What a consumer tells a checked run of its job."""

    lessons: Lessons
    must_use_workers: bool  # an option keeps the kernel from running its items
    may_record: Callable[[str, list[Part]], bool]  # whether nothing but the items uses these parts of a variable
    repeats_failures: bool = False  # the kernel runs an item again that has failed, and so raises what Python would
    draws: KernelDraws | None = None  # unless its items get numbers of their own
    kernel_uses_files: bool = False  # in calls of its ordered statements
    may_pack_in_bulk: bool = False  # a change to an item may then cost a run
    repeats: Repeat | None = None
    is_early: bool = False  # the kernel is still at an earlier item, and nobody sees what that writes


class TracedRun(Protocol):
    """The run."""

    ledger: Ledger
    delivery: Delivery
    end: float
    error: BaseException | None
    failure: Failure | None
    setback: Setback | None
    keeping: Keeping | None

    @property
    def lasting_action(self) -> str | None: ...

    def set_back(self, setback: Setback, index: int) -> None: ...

    def for_retry(self, setback: Setback, give_up: Callable[[], object]) -> Setback: ...

    def given_up(self, setback: Setback, give_up: Callable[[], object]) -> Setback: ...

    def halt(self, hurried: bool) -> None: ...


class Traces:
    """The events of one run that are no output. It sets the run back before an item whose try does not hold."""

    def __init__(self, run: TracedRun, terms: Terms, spec: RunSpec, shared: SharedData, is_local: bool) -> None:
        self._run: TracedRun = weakref.proxy(run)  # a cycle would keep the job's data until a collection
        self._terms, self._lessons, self._ledger, self._is_local = terms, terms.lessons, spec.ledger, is_local
        lessons, self._is_kept = terms.lessons, bool(spec.options.keep)
        self.recorded = lessons.variables
        self.originals = Originals(lessons, shared) if lessons.records else None
        self._chain = None
        if terms.draws and not lessons.draws_own_numbers:
            self._chain = DrawChain(lessons, shared, spec.ledger.position, terms.draws)
        self._files = ChangedFiles(spec.id, bool(lessons.shared_paths)) if is_local else None
        self._meetings: defaultdict[str | None, Meetings] = defaultdict(Meetings)  # on each machine
        self._told: set[str] = set()
        self.playing: Callable[[], int] | None = None  # tells whose ordered statements run
        self._waiting: dict[int, list[OutputEvent]] = {}  # by item
        self._order: list[int] = []  # their keys
        self.checks = Checks(
            folder=self._files.folder if self._files else None,
            shared_paths=frozenset(lessons.shared_paths),
            is_kept=self._is_kept,
            draws=self._chain.for_workers if self._chain else None,
            hash_of_a_string=None if terms.must_use_workers else hash("hash"),
            repeats=None if lessons.records or lessons.patterns else terms.repeats,
        )
        self.needs_order = lessons.records or lessons.needs_order
        self.is_a_guess = lessons.records or bool(lessons.patterns)  # so that any try may be thrown away
        self.has_seen_effects = lessons.records
        self._name_of_path = name_of(min(lessons.shared_paths)) if lessons.shared_paths else None

    @property
    def remark(self) -> str:
        return reasons.remark_on_turns(self._name_of_path) if self._name_of_path else ""

    @property
    def slowness_reason(self) -> Setback | None:
        """Why the run is slower than a usual one, if it is."""
        if self._name_of_path:
            return reasons.for_path(self._name_of_path)
        if self.recorded:
            return reasons.for_variable(min(self.recorded))
        return reasons.DRAWS if self._lessons.patterns else None

    def take(self, events: list[OutputEvent], host: str | None) -> list[OutputEvent]:
        """Returns those that are output."""
        for event in (each for each in events if each.kind in TRACES):
            self.has_seen_effects |= event.kind not in (Trace.PATH, Trace.VARIABLE)
            if event.kind == Trace.PATH:
                path, use, _ = event.content
                self.has_seen_effects |= use >= Use.REPLACE
                if use < Use.REPLACE or not self._is_local:  # else it is in the log
                    self._meet(event.item, path, use, host)
                if not (self._terms.is_early or (event.offset and self._terms.kernel_uses_files)):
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

    def forget(self, items: range) -> None:
        for item in items:
            self._waiting.pop(item, None)

    def attend(self) -> None:
        """A failure counts only once its own try has been checked."""
        run, position = self._run, self._ledger.position
        if self._ledger.traces:
            self._adopt()
        self._read_log()
        if self._files:
            self._files.advance(position)
        if run.failure and position == run.end:
            self.apply(position)

    def _adopt(self) -> None:
        """Take over the traces of the items that had finished out of turn before a resume."""
        earlier, self._ledger.traces = self._ledger.traces, {}
        for piece in self._ledger.pieces.values():
            self._waiting |= {item: earlier[item] for item in range(piece.start, piece.stop) if item in earlier}
        self._order = sorted(self._waiting)

    def _read_log(self) -> None:
        for entry in self._files.read_log() if self._files else ():
            if entry.is_notice:
                self._meet(entry.item, entry.path, entry.use, None)
            elif entry.use is Use.MAKE_FOLDER and entry.existed and not entry.is_harmless:  # another may have made it
                self._on_meeting(Meeting(entry.path, entry.item, entry.item, False))

    def _meet(self, item: int, path: str, use: Use, host: str | None) -> None:
        ledger = self._ledger
        if path not in self.checks.shared_paths:
            begun_after = ledger.packet_of(item).begun_after if ledger.is_open(item) else 0
            if meeting := self._meetings[host].add(item, path, use, begun_after, ledger.position):
                self._on_meeting(meeting)

    def _on_meeting(self, meeting: Meeting, least: int = 0) -> None:
        run, lessons = self._run, self._lessons
        if meeting.path in self.checks.shared_paths:
            return
        can_take_turns = self.checks.folder and not (lessons.ignores_files or run.lasting_action)
        if not can_take_turns and (self._terms.must_use_workers or run.lasting_action) and not run.setback:
            if len(self._told) < reasons.MOST_MEETINGS_TOLD and meeting.path not in self._told:
                self._told.add(meeting.path)
                warn(reasons.out_of_turn(meeting))
            return
        setback = reasons.for_path(meeting.name)
        if can_take_turns:
            lessons.shared_paths.add(meeting.path)
            setback = run.for_retry(setback, self._ignore_files)
        run.set_back(setback, max(least, meeting.second if meeting.first_is_sound else 0))

    def _ignore_files(self) -> None:
        self._lessons.ignores_files = True

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> None:
        """An ordered statement is about to use a file. What later items have done to that is undone first."""
        self._read_log()
        item = self._ledger.position if self.playing is None else self.playing()
        if use is Use.MAKE_FOLDER or path in self.checks.shared_paths:
            return
        if meeting := self._meetings[None].add(item, path, use, item, item):
            self._on_meeting(meeting, least=item + 1)
        if meeting and self._run.setback:
            self._run.halt(hurried=False)
            self.undo_files(lambda each: each > item and each >= self._run.end)

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Each try that has read it is checked in its turn."""

    def next_item(self, position: int) -> float:
        """The first item from `position` on that must be checked by itself."""
        if self.originals:
            return position
        del self._order[: bisect.bisect_left(self._order, position)]
        return self._order[0] if self._order else float("inf")

    def apply(self, index: int) -> bool:
        """Call it before the item's ordered statements. Returns False, and sets the run back, if its try is wrong."""
        events = self._waiting.pop(index, [])
        blocks = [Drawn(*each.content) for each in events if each.kind == Trace.DRAWS]
        if setback := self._doubt(events, blocks):
            self._run.set_back(setback, index)
            return False
        for name, value in (each.content for each in events if each.kind == Trace.SETS_VARIABLE):
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        if self._chain and blocks and self._chain.apply(index, blocks) and not self._run.lasting_action:
            stop = index + blocks[0].items
            self._run.set_back(self._run.for_retry(reasons.DRAWS, self._draw_own_numbers), stop)
        return True

    def _doubt(self, events: list[OutputEvent], blocks: list[Drawn]) -> Setback | None:
        run, lessons, originals = self._run, self._lessons, self.originals
        stale = originals and originals.outdated
        for _, offset, kind, content in events:
            if kind == Trace.ENTRIES and originals:
                stale = stale or originals.misread(content)
            elif kind == Trace.VARIABLE and content[2] and self._is_local and content[0] not in _OF_WORKERS:
                if os.environ.get(content[0]) != content[1] and "os.environ" not in lessons.refused:
                    stale = stale or "os.environ"
            elif kind == Trace.PATH and not self._terms.must_use_workers:
                if offset and self._terms.kernel_uses_files:
                    return reasons.FILES_ON_BOTH_SIDES
                if content[1] < Use.REPLACE and accesses.stamp(*content[:2]) != content[2]:
                    return reasons.for_path(name_of(content[0]))
        if stale:
            return run.for_retry(reasons.for_variable(stale), lambda: lessons.refuse(stale))
        return self._doubt_draws(self._chain, blocks) if self._chain and blocks else None

    def _doubt_draws(self, chain: DrawChain, blocks: list[Drawn]) -> Setback | None:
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
        return self._run.given_up(reasons.DRAWS, self._draw_own_numbers)

    def _draw_own_numbers(self) -> None:
        self._lessons.draws_own_numbers, self._lessons.patterns = self._terms.must_use_workers, {}

    @property
    def has_kernel_drawn_early(self) -> bool:
        return bool(self._chain and self._chain.is_disturbed)

    def apply_to_results(self, piece: ResultRange) -> ResultRange | None:
        """Apply a map's items, as far as their tries hold. A stream's reader gets each as soon as it is applied."""
        for offset, index in enumerate(range(piece.start, piece.stop)):
            is_held_back = offset and self._run.delivery.kind is Kind.STREAM
            if is_held_back or index >= self._run.end or not self.apply(index):
                if offset:
                    self._ledger.split(piece, index, offset)
                return piece if offset else None
            if self.originals and type(value := piece.values[offset]) is Edited:
                piece.values[offset] = value.result
                self.originals.apply(value.edits)
        return piece

    def note_failed_step(self, item: int, offset: int) -> None:
        """The loop stops at an ordered statement, of whose iteration's record so many values have been read."""
        if self._files:
            self._files.failed_at = item, offset

    def undo_files(self, is_thrown_away: Callable[[int], bool]) -> None:
        for error in self._files.undo(is_thrown_away) if self._files else ():
            warn(ParallelWarning(f"A try was thrown away, and its change to a file could not be undone: {error}"))

    def finish(self, may_undo: bool) -> set[Key]:
        """Leave the files and generators as the applied items have. Returns the generators that are in that state."""
        run, ledger = self._run, self._ledger
        has_failed = run.delivery.kind is Kind.LOOP and ledger.position in ledger.failures
        if self._files:
            self._files.read_log()
        doubted = run.end if run.setback else math.inf  # the job may have stopped before it came to its setback
        undoes_files = has_failed and may_undo and not run.keeping
        for piece in [each for each in ledger.pieces.values() if not each.failure]:
            if piece.stop > doubted or self._cannot_wait(piece, undoes_files):
                ledger.reopen(piece)
        waiting = [range(each.start, each.stop) for each in ledger.pieces.values()]
        ledger.traces = self._waiting if waiting else {}

        def is_thrown_away(item: int) -> bool:
            if item >= doubted:
                return item >= ledger.position and (ledger.may_take_back or not ledger.is_consumed(item))
            return not (ledger.is_consumed(item) or item in ledger.failures or any(item in each for each in waiting))

        self.undo_files(is_thrown_away)
        if self._chain and not has_failed:
            self._chain.stop_at(ledger.position)
        return self._chain.seeded if self._chain else set()

    def _cannot_wait(self, piece: ResultRange, undoes_files: bool) -> bool:
        """Whether a resume must run these items again. The next run could not check their traces."""
        items = range(piece.start, piece.stop)
        events = [event for item in self._waiting.keys() & items for event in self._waiting[item]]
        blocks = [Drawn(*each.content) for each in events if each.kind == Trace.DRAWS]
        # Only a module's generator has the same key in the next run.
        is_guess = any(each.start or type(each.key) is not str for each in blocks if each.start != 0)
        has_written = undoes_files and self._files is not None and any(map(self._files.has_written, items))
        return bool(self.needs_order or is_guess or has_written or (self._lessons.patterns and self._chain))

    def close(self) -> None:
        self.playing = None
        if self._files:
            self._files.close()
