"""A run on a pool in which each worker's result is provisional, and is checked before the consumer gets it."""

import dataclasses
import operator
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from parallel_magics.backends.checks import comparison, reasons
from parallel_magics.backends.checks.lessons import Part
from parallel_magics.backends.checks.traces import CheckSettings, Traces
from parallel_magics.backends.processes.run import PoolRun, Workload
from parallel_magics.callbacks import do_nothing
from parallel_magics.errors import CannotSend, Failure, ParallelError, UnsafeLoop, headline
from parallel_magics.jobs import backoff, failures
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.jobs.run import Delivery, Kind, RunSpec, Setback
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping
from parallel_magics.pool.accounts import Arrival, Loss
from parallel_magics.pool.members import Member
from parallel_magics.pool.modules import own_modules
from parallel_magics.transfer import references
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.origin import is_library_file
from parallel_magics.transfer.reducers import mapped
from parallel_magics.transfer.tracking import registries
from parallel_magics.worker.messages import BULK_ITEM_CHANGED, Action, Change, Findings, OutputEvent, Permission

_UNPROVEN_SECONDS = 2.0  # the longest that the first item's output is held back, in case that item must run again
_OF_LOOKUPS = (KeyError, LookupError, RuntimeError)
_QUICK_SECONDS = 0.0003  # for items quicker than this, watching each separately is too costly
_JUDGED_SECONDS = 0.2  # how long each worker must have worked before `_gains_nothing` judges the run
_LEAST_SPEED_UP = 1.3  # by the workers' own clocks, which miss the kernel's share and their slowing of each other
_BLOCK_SECONDS, _LONGEST_BLOCK = 0.02, 1024
_QUICK_BLOCK_SECONDS = 0.004  # seeding and checking a block takes a few hundredths of this
_PAYING_SECONDS = 0.25  # a run has paid off once it has applied this much work, which dwarfs a restart


class Effort(NamedTuple):
    """The time that workers have spent on the items that they have finished."""

    items: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    bookkeeping: float = 0.0  # the part of the seconds that plain Python would not have spent


class CheckedRun(PoolRun):
    """A run that holds results back until their worker has checked for changes that the kernel would miss.

    Trouble leads to a setback instead of an error: the job discards the attempts from the first doubtful item on, and
    continues in another way. If the job must use workers, only trouble that they can retry is a setback.
    """

    def __init__(
        self, spec: RunSpec, delivery: Delivery, choice: PoolChoice, workload: Workload, settings: CheckSettings
    ) -> None:
        self._unchecked: dict[Member, list[Arrival]] = {}  # reports held back until their worker's next check
        self._spoilt: dict[Member, Setback] = {}  # the workers whose later results cannot be trusted either
        self._lasting: dict[Member, Action] = {}  # each worker's latest side effect that must not be repeated
        self._acted_unseen: set[Member] = set()  # workers in which compiled code has made a write call
        self._bookkeeping: dict[Member, float] = {}  # each worker's seconds that plain Python would not have spent
        self._verdicts: dict[str | None, Setback | None] = {}  # `_judge`'s latest answer for each changed variable
        self._settings, self._lessons, self.must_use_workers = settings, settings.lessons, settings.must_use_workers
        self._has_waited = False  # whether an item has blocked, perhaps on a server called by compiled code
        self.has_large_temporaries = False  # whether any worker's `Findings` have said so
        self.comparison: comparison.Comparison | None = None
        caches = (each for each in workload.shared.variables.values() if type(each) is cpython.CACHED_FUNCTION)
        self._may_lack_settings = registries.may_lack_settings() or any(each.cache_info().currsize for each in caches)
        self._may_run_again: bool | None = None  # whether workers get another run; decided once, in `for_retry`
        self.effort, self._started, self._first = Effort(), time.perf_counter(), spec.ledger.position
        self._judged = Effort()  # the effort when `_gains_nothing` last judged the run
        self._has_break = workload.permission is Permission.NOTHING
        (own_modules.edited if self.must_use_workers else own_modules.check)(workload.shared.own_modules)
        if not self.must_use_workers:
            registries.check(workload.shared.words, workload.shared.libraries)
        self.traces = traces = Traces(self, settings, spec, workload.shared, choice.engine.is_local)
        if traces.is_a_guess and not self.must_use_workers:
            workload.permission = min(workload.permission, Permission.REPEATABLE)
        if traces.needs_order:
            delivery.ordered = spec.ledger.feed.single = True
        if self._lessons.shared_paths:  # an item that waits for its turn must never hold up an earlier one
            delivery.window = 1 if spec.options.retries else min(choice.workers, delivery.window or sys.maxsize)
            spec, spec.ledger.feed.bounded = spec._replace(options=dataclasses.replace(spec.options, chunk=1)), True
        workload.checks = traces.checks
        try:
            super().__init__(spec, delivery, choice, workload)
        except BaseException:
            traces.close()
            raise
        self._pace.is_cautious = delivery.kind is Kind.LOOP
        if any(pattern.words for _, pattern in self._lessons.patterns.values()):  # each chunk must first skip draws
            self._pace.chunk_seconds *= 3

    @property
    def unread(self) -> int:
        """How many items have finished and are not in the ledger, including those that wait for their check.

        The progress bar counts them as done.
        """
        return super().unread + sum(each.report.done for held in list(self._unchecked.values()) for each in held)

    @property
    def mean_seconds(self) -> float:
        """The average time that an item would have taken in plain Python.

        The cell's report works out from it how much time the workers have saved.
        """
        return max(0, self.effort.seconds - self.effort.bookkeeping) / max(1, self.effort.items)

    @property
    def is_next_in_doubt(self) -> bool:
        return self.traces.has_relied_on_guess or bool(self.traces.originals and self.traces.originals.outdated)

    @property
    def is_unproven(self) -> bool:
        """Whether to hold output back, since the run has only just begun and its first item may have to run again."""
        return self.ledger.position == self._first and time.perf_counter() < self._started + _UNPROVEN_SECONDS

    @property
    def lasting_action(self) -> str | None:
        """A description of an unconsumed item's side effect that must not be repeated, or None."""
        action = max(self._lasting.values(), default=None)
        if action and action.item >= self.ledger.position:
            return f"item {action.item} has already gone on to {action.words}"
        return None

    @property
    def may_have_acted(self) -> bool:
        """Whether an item may have had an effect that cannot be undone, perhaps in compiled code.

        If so, a loop that is too slow in workers must not discard the items that were sent and repeat them in the
        kernel.
        """
        return bool(self._lasting or self._acted_unseen or self._has_waited)

    @property
    def may_repeat(self) -> bool:
        """Whether it is harmless to run an item a second time, judging by what this run's items have done."""
        return not (self._lasting or self._acted_unseen or self._was_debugged)

    def worker_to_repeat(self, may_be_spoilt: bool) -> Member | None:
        """Return a worker that can run an item a second time, or None if there is none or that may do harm.

        One whose shared data a later item has changed is chosen only with `may_be_spoilt`, and if there is no other.
        """
        workers = self.workers_with_data() if self.may_repeat else []
        usable = (each for each in workers if may_be_spoilt or each not in self._spoilt)
        return min(usable, key=self._spoilt.__contains__, default=None)

    @property
    def remark(self) -> str:
        return self.traces.remark + super().remark

    @property
    def always_shows_summary(self) -> bool:
        return super().always_shows_summary or bool(self.traces.remark)

    @property
    def is_doubtful(self) -> bool:
        """Whether workers may lack something that the notebook has set or cached, or that a pickle has dropped."""
        return self._may_lack_settings or self.shared.has_unknown_pickle

    def compare(self, result_range: ResultRange) -> None:
        """Check a result against the kernel's own, if that is harmless, and is cheap or there is cause for doubt."""
        if (
            not self.comparison
            or result_range.failure
            or result_range.is_kept
            or not result_range.packet
            or result_range.packet.sent is None
        ):
            return
        total, compared = self.feed.total, self.comparison
        is_cheap = (total or 0) >= comparison.LEAST_ITEMS or self.item_seconds < comparison.QUICK_SECONDS
        if not (is_cheap or (self.is_doubtful and total != 1)) or (
            result_range.packet.objects and not self.feed.stored
        ):
            self.comparison = None
        elif compared.finds_difference(result_range, self.is_doubtful, self._has_only_computed):
            self.set_back(comparison.DIFFERS, result_range.start)
        if compared.is_over or self.setback:
            self.comparison = None

    def _has_only_computed(self, index: int) -> bool:
        """Return whether this item appears to have no side effects, and to give the same result if it runs again."""
        if mapped.has_file_backed_array([*self.shared.objects, *self.ledger.packet_of(index).objects]):
            return False
        shows = any(each.kind not in ("stdout", "stderr") for each in self.output.pending.get(index, ()))
        is_plain = not (self._notes.drawn or self._lasting or self.traces.has_seen_effects or self._has_waited)
        return is_plain and not shows

    def keep_in(self, keeping: Keeping) -> None:
        """Attach a store, in which a report is saved early only if it has passed its worker's check."""
        super().keep_in(keeping)
        keeping.note_shared_paths(self._lessons.shared_paths)
        assert self._kept_reports is not None
        self._kept_reports.may_keep = lambda arrival: (
            self._is_sound(arrival) and not self._unchecked.get(arrival.worker)
        )

    def _on_kept(self, index: int, item: FinishedItem) -> None:
        """Accept an item from the store, and process its saved traces as if a worker had sent them."""
        item.events = self.traces.take(list(item.events), None)
        super()._on_kept(index, item)

    def _is_sound(self, arrival: Arrival) -> bool:
        """Return whether the worker has checked this report and found nothing wrong, and there is no setback."""
        findings = arrival.report.findings
        return arrival.report.is_checked and not (findings.changes or findings.forbidden or self.setback)

    def stop(self, index: int, error: BaseException | None, failure: Failure | None = None) -> None:
        """Stop before item `index`. An error of parallelizing becomes a setback; one past a setback is ignored."""
        if error is not None and self._is_ours(error):
            self.set_back(Setback.of(error), index)
        elif error is None or not self.setback or index < self.end:
            super().stop(index, error, failure)

    def _is_ours(self, error: BaseException) -> bool:
        """Return whether the error comes from parallelizing a loop, and so should become a setback.

        Plain Python would not have raised such an error. A map still raises its `CannotSend`.
        """
        return (
            self.delivery.kind is Kind.LOOP and isinstance(error, CannotSend | UnsafeLoop) and not self.must_use_workers
        )

    def fail(self, index: int, error: BaseException, attempt: int) -> None:
        """Handle an item's failure, or make it a setback if running in a worker may have caused it."""
        if self._is_ours(error):
            self.set_back(Setback.of(error), index)
        elif isinstance(error, FileNotFoundError) and self._would_stop_at_once(index):
            self._lessons.needs_order = True  # an earlier item may be about to make that file
            self.set_back(self.for_retry(reasons.ITEM_FAILED, do_nothing), index)
        elif self._may_be_workers_fault(index, error):
            if self.effort.seconds > _UNPROVEN_SECONDS and not self.setback:
                self.tell(
                    f"Item {index} has raised {headline(error)}. The kernel tries it, in case only a worker does."
                )
            self.set_back(reasons.for_failure(index, error), index)
        elif not self.setback or index < self.end:
            super().fail(index, error, attempt)

    def _may_be_workers_fault(self, index: int, error: BaseException) -> bool:
        """Return whether the error may occur only in a worker, and the kernel can safely run the item again."""
        options, frames = self.options, failures.frames_of(error)
        if self.must_use_workers or options.retries or options.errors != "raise" or self.keeping or self.lasting_action:
            return False
        if isinstance(error, ParallelError | MemoryError | FileNotFoundError) or backoff.is_transient(error):
            return False
        is_missing = isinstance(error, ImportError | AttributeError)
        is_missing |= isinstance(error, NameError) and error.name in self.shared.namespace
        is_librarys = isinstance(error, Exception) and bool(frames) and is_library_file(frames[0].file)
        if self.is_doubtful:  # judge by the error's type too, since a library's compiled code leaves no frame
            return is_missing or is_librarys or type(error) in _OF_LOOKUPS or isinstance(error, OSError)
        return (is_missing or is_librarys) and (index == self._first or not self.effort.items)

    def _would_stop_at_once(self, index: int) -> bool:
        """Return whether this failure would end a map while earlier items, all safe to repeat, are still running."""
        goes_on = self.options.retries or self.options.errors == "continue"
        return not (goes_on or self.delivery.ordered or self._lasting) and index > self.ledger.position

    def _on_feed_error(self) -> None:
        """Handle an input's error. A loop's item that cannot be sent leads to a setback, if the kernel may run it."""
        if (error := self.feed.error) is not None and self.feed.unsent and self._is_ours(error):
            self.set_back(Setback.of(error), self.feed.taken)
        else:
            super()._on_feed_error()

    def _on_breakdown(self, error: BaseException, kernel_can: bool) -> None:
        """Leave the items to the kernel if only workers cannot load the job's data, and otherwise stop the job."""
        if kernel_can and not (self.error or self.must_use_workers):
            self.set_back(Setback(f"workers cannot load its functions and data ({headline(error)})"), 0)
        else:
            super()._on_breakdown(error, kernel_can)

    def set_back(self, setback: Setback, index: int) -> None:
        """Leave the items from `index` on to another run. Applied items stay, so 0 means all the others."""
        super().set_back(setback, max(index, self.ledger.position))

    def for_retry(self, setback: Setback, give_up: Callable[[], object]) -> Setback:
        """Return the setback marked so that workers retry, or call `give_up` if too many runs have been wasted."""
        if self._may_run_again is None:
            applied = self.ledger.position - self._first
            has_paid = applied > 2 * self._pace.workers and applied * self.item_seconds > _PAYING_SECONDS
            self._may_run_again = self._lessons.may_run_again(has_paid)
        return setback._replace(workers_can_retry=True) if self._may_run_again else self.given_up(setback, give_up)

    def given_up(self, setback: Setback, give_up: Callable[[], object]) -> Setback:
        """Call `give_up`, and return the setback for when workers cannot give the serial result.

        A job that must use workers continues in them anyway, with a warning.
        """
        give_up()
        return setback._replace(workers_can_retry=self.must_use_workers)

    def _on_findings(self, findings: Findings, worker: Member, first: int) -> None:
        """Turn the changes and side effects that a worker has noticed into setbacks, where they call for one."""
        super()._on_findings(findings, worker, first)
        first = min([first, *(each.report.start for each in self._unchecked.get(worker, ()))])
        self._bookkeeping[worker] = findings.bookkeeping
        self._has_waited |= findings.may_have_acted
        self.has_large_temporaries |= findings.has_large_temporaries
        if findings.has_acted_unseen:
            self._acted_unseen.add(worker)
        if findings.lasting:
            self._lasting[worker] = findings.lasting
            if self._has_break and not self.must_use_workers:
                self.wind_down(reasons.for_action(findings.lasting, True))
        if findings.forbidden:
            self._on_forbidden(findings.forbidden)
        verdicts = [each for each in map(self._judge, findings.changes) if each]
        if verdicts:
            self._spoilt.setdefault(worker, min(verdicts, key=lambda each: each.workers_can_retry))
            self._notes.changes.clear()
        if worker in self._spoilt:
            self.set_back(self._spoilt[worker], first)
        while self._notes.warnings and not self.must_use_workers:  # a setting could not be followed
            self.set_back(Setback.of(self._notes.warnings.pop(0)), 0)

    def _on_forbidden(self, action: Action) -> None:
        """Set the run back to an item that was about to do something that it is not permitted to do in a worker."""
        if not self.must_use_workers:
            self.set_back(reasons.for_action(action, self._has_break), action.item)
        elif not self._has_break:  # the item drew from a generator whose state was only a guess
            self.set_back(self.traces.without_serial_numbers(), action.item)

    def _judge(self, change: Change) -> Setback | None:
        """Return the setback for a change made in a worker, and note how the next run can handle that change.

        Return None if the job must use workers and can only warn about it.
        """
        lessons, name, setback = self._lessons, change.variable, reasons.for_change(change)
        if change == BULK_ITEM_CHANGED:
            lessons.watches_each_item = True
            return self.for_retry(reasons.SLOW_COPIES, do_nothing)
        if change.is_use and name in self._verdicts:  # another worker has reported the same use
            return self._verdicts[name]
        verdict = None if self.must_use_workers else setback
        must_not_repeat = self.lasting_action or self._was_debugged
        if name and not (self.must_use_workers and must_not_repeat and not lessons.records):
            parts, was_recorded = self._parts_of(change), name in self.traces.recorded
            if change.is_use and name not in lessons.read:
                lessons.read.add(name)
                verdict = self.for_retry(setback, lambda: lessons.refuse(name))
            elif parts and self._settings.may_record(name, parts) and lessons.record(name, parts):
                verdict = self.for_retry(setback, lambda: lessons.refuse(name))
            elif parts and (earlier := self._verdicts.get(name)) and lessons.has(parts):
                verdict = earlier
            elif was_recorded or name in lessons.variables:
                verdict = self.given_up(setback, lambda: lessons.refuse(name))
        self._verdicts[name] = verdict
        return verdict

    def _parts_of(self, change: Change) -> list[Part]:
        """Return the kernel's own objects, each with its attribute, that a worker's change refers to.

        A worker has no reference for data that a module of the user's has created, so that is looked up by name.
        """
        resolve, parts = references.resolver(self.shared.objects), list[Part]()
        module, _, variable = str(change.variable).rpartition(".")
        for owner, name in change.parts:
            if owner == 0:
                original = getattr(sys.modules.get(module), variable, None)
                if type(original).__name__ != change.type_name or len({each for each, _ in change.parts}) > 1:
                    return []
                parts.append((original, name))
            else:
                parts.append((resolve(owner) if type(owner) is int else owner, name))
        return parts

    def _on_events(self, events: list[OutputEvent], worker: Member) -> None:
        """Process the traces among a report's events, and queue the others as output."""
        self.output.add(self.traces.take(events, worker.host) if events else events)

    def _show_output_so_far(self, index: int) -> None:
        """Show what an item in the debugger has printed, even in reports that are still held back."""
        self.catch_up()
        for events in (each.report.events for held in self._unchecked.values() for each in held):
            self.output.add(
                text := [each for each in events if each.item == index and each.kind in ("stdout", "stderr")]
            )
            events[:] = [each for each in events if not any(each is shown for shown in text)]
        super()._show_output_so_far(index)

    def _on_report(self, arrival: Arrival) -> None:
        """Hold a report back until its worker has checked for changes. Wind down if the workers gain nothing."""
        report, worker, before = arrival.report, arrival.worker, self.effort
        if report.done:
            seconds, cpu = before.seconds + report.seconds, before.cpu_seconds + report.cpu_seconds
            self.effort = Effort(before.items + report.done, seconds, cpu, sum(self._bookkeeping.values()))
        self._unchecked.setdefault(worker, []).append(arrival)
        if report.is_checked or report.unloaded is not None:
            self._release(worker)
        elif report.done:
            self._pace.note_time(report.done, report.seconds)
        if (slowness_reason := self.traces.slowness_reason) and not self.must_use_workers and self._gains_nothing():
            self.wind_down(slowness_reason)

    def _gains_nothing(self) -> bool:
        """Return whether recording, waiting or skipping draws leaves the workers hardly faster than one process."""
        (items, seconds, _, bookkeeping), workers = map(operator.sub, self.effort, self._judged), self._pace.workers
        if items < 2 * workers or seconds < _JUDGED_SECONDS * workers:
            return False
        is_warm, self._judged = self._judged.items or not self._lessons.patterns, self.effort
        return bool(is_warm and (seconds - bookkeeping) * workers < _LEAST_SPEED_UP * seconds)

    def _release(self, worker: Member) -> None:
        """Pass the reports that were held back for this worker on to the ledger, except those past a setback."""
        for arrival in self._unchecked.pop(worker, ()):
            report = arrival.report
            failed = report.start + report.done
            if report.failure and report.unloaded is None and not self._is_set_back_before(failed):
                self._doubt_failure(failed)
            # A report past a setback must stay out of the ledger, or a resume would apply it.
            if report.start < self.end or not (self.setback or worker in self._spoilt):
                super()._on_report(arrival)

    def _is_set_back_before(self, index: int) -> bool:
        """Return whether a setback already discards this item, so that its failure needs no handling."""
        return self.setback is not None and self.end <= index

    def _doubt_failure(self, index: int) -> None:
        """Turn an item's failure into a setback where the item should, and safely can, run again.

        A recorder may have caused the failure, and the item's edits are not sent with its exception.
        """
        if any(each.item >= index for each in self._lasting.values()):
            return
        setback = reasons.ITEM_FAILED._replace(failed=index)
        if recorded := self.traces.recorded:
            self.set_back(self.given_up(setback, lambda: list(map(self._lessons.refuse, recorded))), index)
        elif self._settings.repeats_failures:
            self.set_back(setback, index)

    def _retry(self, items: range, attempt: int) -> None:
        self.traces.forget(items)
        super()._retry(items, attempt)

    def _redo(self, items: range, attempt: int) -> None:
        """Undo these items' file changes and run them again, or set the run back if items take turns at a file."""
        if self._lessons.shared_paths:  # a later item may be waiting in the only worker
            self.set_back(self.for_retry(reasons.ITEM_FAILED, self._lessons.shared_paths.clear), items.start)
        else:
            self.traces.undo_files(items.__contains__)
            self._retry(items, attempt)

    def _on_loss(self, loss: Loss) -> None:
        """Handle a lost worker. Its last results can no longer be checked, so those items run again if they may."""
        for worker in [each for each in self._unchecked if each.index == loss.worker]:
            if worker in self._lasting or worker in self._acted_unseen or not loss.cause or self.must_use_workers:
                self._release(worker)
            for report, _, _, chunk in self._unchecked.pop(worker, ()):
                self._redo(range(report.start, report.start + report.done + bool(report.failure)), chunk.attempt)
        super()._on_loss(loss)

    def _advance(self) -> None:
        """Tune the blocks and packing to the items' speed, advance the run, and catch up with the checks."""
        seconds = self.item_seconds or self._workload.item_seconds
        if self._lessons.patterns and self.item_seconds:  # each block sends back its generators' state
            self.feed.least_block = max(1, min(_LONGEST_BLOCK, int(_BLOCK_SECONDS / self.item_seconds)))
        elif seconds and not self._lessons.patterns:
            longest = min(_LONGEST_BLOCK, self._settings.longest_block())
            self.feed.least_block = max(1, min(longest, int(_QUICK_BLOCK_SECONDS / seconds)))
        is_quick = 0 < self.item_seconds < _QUICK_SECONDS and not (self._lasting or self._lessons.watches_each_item)
        self.feed.packs_in_bulk = self._settings.may_pack_in_bulk and is_quick
        super()._advance()
        if self._unchecked and not self._engine.chunks_of(self.account):
            self._check_the_rest()
        self.traces.attend()

    def _check_the_rest(self) -> None:
        """Ask the workers to check the results that are still held back, and release those results."""
        answers = self.ask(dict.fromkeys(self._unchecked))
        for worker in list(self._unchecked):
            if worker in answers or not self._supply.halted:
                self._release(worker)
        self._unchecked.clear()

    def ready_range(self) -> ResultRange | None:
        """Return the next result range, after comparing it and applying its traces where that is needed.

        A loop does both itself, between its ordered statements.
        """
        result_range = super().ready_range()
        if result_range and self.comparison and self.delivery.kind is not Kind.LOOP:
            self.compare(result_range)
            result_range = super().ready_range()
        if result_range and self.delivery.kind is not Kind.LOOP and self.traces.needs_order:
            return self.traces.apply_to_results(result_range)
        return result_range

    def halt(self, hurried: bool) -> None:
        """Stop the running items, and have the workers check the results that are still held back."""
        super().halt(hurried)
        if self._unchecked:
            self._check_the_rest()
        if self.setback and self.ledger.position == self._first:  # no item was applied, so drop the findings
            self._notes.forget()

    def finish(self) -> None:
        """Finish the run, and leave the files and generators as the applied items left them."""
        super().finish()
        self._notes.drawn -= self.traces.finish(may_undo=not self.lasting_action)
        if self._lessons.draws_own_numbers and self._claim and self._claim.has_seeded(self._notes.drawn):
            self._told_of_draws = True
            self.tell(self.delivery.spell(failures.NOT_SERIAL_NUMBERS))

    def close(self) -> None:
        super().close()
        self.traces.close()
        self.feed.least_block, self.feed.packs_in_bulk = 1, False
