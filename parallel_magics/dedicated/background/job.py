"""A background cell as the notebook sees it: what it may assign and change, and its results when they arrive."""

import copy
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from parallel_magics.dedicated import arrival, randomness
from parallel_magics.dedicated.background import objects
from parallel_magics.dedicated.background.cell import RunningCell
from parallel_magics.dedicated.background.needs import Needs
from parallel_magics.dedicated.background.process import FAILURES, HANDOVER, RESULTS, TIMELINE
from parallel_magics.dedicated.messages import FAILURE, Results
from parallel_magics.errors import (
    Failure,
    LostChangeWarning,
    ParallelError,
    WorkerDied,
    add_note,
    hide_our_frames,
    warn,
)
from parallel_magics.jobs import debugging, failures
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.reporting.timeline import Timeline
from parallel_magics.loops.runtime.stopped import Handover
from parallel_magics.pool.interrupts import Uninterrupted
from parallel_magics.transfer.kinds import same_value
from parallel_magics.transfer.shared import SharedData

_MISSING = object()
_OF_ENVIRONMENT = {"environ", "getenv", "putenv", "load_dotenv"}

# Background cells whose results are not yet applied, or whose error is not yet raised, oldest first.
pending: list["BackgroundJob"] = []


class Claims:
    """What a background cell may do to the notebook, and so what later statements must wait for."""

    def __init__(
        self, names: set[str], changes: dict[objects.Key, Any], draws: bool, namespace: dict[str, Any]
    ) -> None:
        # The variables that the cell may assign, the objects that it may change, and whether it may make seeded draws.
        self.names, self.changes, self.draws = set(names), changes, draws
        self.before = {name: namespace.get(name, _MISSING) for name in names}
        self.assigned_since: set[str] = set()  # the variables that later statements have assigned
        self.words: set[str] = set()  # the names that the cell's code mentions
        self.is_replaced = False  # a later background cell assigns all that this one does
        self.generators = randomness.marks()
        self._namespace = namespace

    def kept(self) -> set[str]:
        """Return the variables that later cells have assigned, which this cell's results must not replace."""
        now = self._namespace
        differ = {name for name, value in self.before.items() if not same_value(now.get(name, _MISSING), value)}
        return self.assigned_since | differ

    def reason(self, needs: Needs) -> str | None:
        """Return why statements with these needs must wait, as a clause to follow the cell's name, or None."""
        if needs.may_use_anything:
            return "since this line may use any variable"
        if names := sorted(needs.names & self.names - self.kept()):
            return f"which assigns `{names[0]}`"
        if self.changes and not self.changes.keys().isdisjoint(needs.objects):
            name = needs.variable_that_holds(lambda held: not self.changes.keys().isdisjoint(held))
            return f"which may change {f'`{name}`' if name else 'an object that this line uses'}"
        if "chdir" in self.words and needs.makes_calls:
            return "which changes the working folder"
        if not (_OF_ENVIRONMENT.isdisjoint(self.words) or _OF_ENVIRONMENT.isdisjoint(needs.words)):
            return "since both use the environment's variables"
        return "since both may draw from a seeded generator" if self.draws and needs.may_draw else None


class BackgroundJob(objects.Opaque):
    """What `pm.last_job()` gives for a background cell. It has the methods of any job."""

    def __init__(
        self,
        cell: RunningCell,
        shared: SharedData,
        claims: Claims,
        needed: list["BackgroundJob"],
        make_stopped: Callable[[Handover], Job],
    ) -> None:
        self.cell, self.claims, self.needed, self.shared = cell, claims, needed, shared
        self.brought: list[Any] = []  # the new objects in the cell's results, for later cells' results to refer to
        # The lists of objects that the cell's results may refer to: its own shared data, and earlier cells' results.
        self.spaces = [shared.objects, *(each.brought for each in needed)]
        self.has_arrived = False
        self.touched: set[int] = set()  # ids of the cell's objects that later statements have used without waiting
        self.reads_later: set[str] = set()  # the variables read by the functions that the cell defines
        self.cell_id: str | None = None
        self._namespace, self._variables = shared.namespace, claims.names | shared.variables.keys()
        self._make_stopped: Callable[[Handover], Job] | None = make_stopped
        self._error: BaseException | None = None
        self._extras: dict[str, Any] = {}
        self._stopped: Job | None = None  # the cell's loop, if that has stopped and can be resumed

    def __dir__(self) -> list[str]:
        return ["cancel", "failures", "peek", "plot", "results", "resume", "wait"]

    def __repr__(self) -> str:
        entry = self.cell.entry()
        return f"<Job {entry['label']}: {entry['state']}, {entry['done']:,} done, {entry['failed']:,} failed>"

    @property
    def is_spent(self) -> bool:
        """Whether the results have been applied, and a resume would have nothing to do.

        If not, `pm.last_job` prefers this job to a later one of another thread.
        """
        return self.has_arrived and (self._stopped is None or self._stopped.is_spent)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the cell to end, apply its results, and raise its error unless that was raised before."""
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        try:
            while not self.cell.has_ended.wait(max(0, min(0.1, deadline - time.perf_counter()))):
                if time.perf_counter() >= deadline:
                    raise TimeoutError(f"{self.cell.name.capitalize()} is still running after {timeout:g} s.")
            self.arrive()
            self._raise_once()
        except BaseException as error:
            hide_our_frames(error)
            raise

    def cancel(self) -> None:
        """Stop the cell, wait for it to end, and apply what it had finished."""
        self.cell.cancel()
        while not self.cell.has_ended.wait(0.1):
            pass
        self.arrive()
        if self.cell.state == "cancelled":
            self.forget_error()

    def peek(self, name: str) -> Any:
        """Return a copy of one of the cell's variables as it is now, even while the cell runs."""
        try:
            if name not in self._variables:
                own = arrival.listed(sorted(self.claims.names)[:8]) or "none"
                raise ParallelError(f"{self.cell.name.capitalize()} has no variable {name!r}. It assigns {own}.")
            if not self.has_arrived and (answer := self.cell.peek(name)):
                return arrival.open_parcel(*answer, self._namespace, self._objects())[0]
            self.arrive()
            if name not in self._namespace:
                raise ParallelError(f"{self.cell.name.capitalize()} has ended without assigning `{name}`.")
            return copy.deepcopy(self._namespace[name])
        except BaseException as error:
            hide_our_frames(error)
            raise

    def resume(self, **options: Any) -> Any:
        """Continue the cell's stopped loop, in the foreground."""
        if not self.cell.has_ended.is_set():
            raise ParallelError("This job is still running. Call job.wait() or job.cancel() first.")
        self.arrive()
        self.forget_error()
        if self._stopped:
            return self._stopped.resume(**options)
        if self.cell.state != "finished" or self.failures:
            keeping = "" if self.cell.has_ranks else ": with --keep, finished items are not run twice"
            raise ParallelError(
                f"{self.cell.name.capitalize()} did not stop in a loop over a list, a range or the like, so it cannot "
                f"be resumed. Run it again{keeping}."
            )
        print(f"Nothing is left to run: {self.cell.name} had finished.", file=sys.stderr)
        return None

    def _about_job(self, what: str) -> Any:
        """Return a saved detail of the cell's last job, such as its results. Raise if the cell is still running."""
        if not self.cell.has_ended.is_set():
            raise ParallelError(f"{self.cell.name.capitalize()} is still running. Use job.peek(name), or job.wait().")
        self.arrive()
        return self._extras.get(what)

    @property
    def results(self) -> dict[int, Any]:
        return self._about_job(RESULTS) or {}

    @property
    def failures(self) -> list[Failure]:
        return self._about_job(FAILURES) or []

    def plot(self) -> Any:
        return (self._about_job(TIMELINE) or Timeline()).figure(self.cell.entry()["label"])

    def _objects(self) -> list[Any]:
        """Return the objects that the cell's results may refer to, in the order of their reference numbers."""
        return [obj for space in self.spaces for obj in space]

    def arrive(self) -> None:
        """Apply the ended cell's results to the notebook, once. Only the thread that runs cells may call this."""
        if self.has_arrived:
            return
        for earlier in self.needed:
            if earlier.cell.has_ended.is_set():
                earlier.arrive()
        with Uninterrupted():
            self.has_arrived = True
            try:
                self._take_outcome()
            except ParallelError as error:
                self._error = error
            self.spaces, self.brought, self.needed, self.shared = [], [], [], SharedData({})
            self.cell.let_go()
            self._make_stopped = None
            if not self._error:
                self.forget_error()
        self.cell.show_at_last()

    def _take_outcome(self) -> None:
        """Apply whatever results the cell has sent, and keep its error to raise later."""
        cell, name = self.cell, self.cell.name
        self._error = cell.error
        if cause := next((each for each in self.needed if each.cell is cell.failed_with), None):
            self._error = cause._error or self._error
        if cell.outcome:
            (outcome, segment), known = cell.outcome, self._objects()
            if outcome.results:
                results, self.brought[:] = arrival.open_results(outcome.results, segment, self._namespace, known)
                self._apply(results)
            if outcome.error and cell.state == "failed":
                self._note_failure(arrival.open_parcel(outcome.error, segment, self._namespace, known)[0])
        if cell.state == "cancelled":
            advice = " What had finished is applied, and --resume goes on from there." * bool(self._stopped)
            self._error = ParallelError(f"{name.capitalize()} was cancelled in the background.{advice}")

    def _note_failure(self, error: BaseException) -> None:
        """Keep the cell's error to raise later, and make it available to `%debug`."""
        name = self.cell.name
        if isinstance(error, SystemExit):  # re-raising it would end the kernel
            error = WorkerDied(failures.located(f"{name} called sys.exit({error.code!r})", failures.frames_of(error)))
        add_note(error, f"Raised by {name}, which ran in the background.")
        if self.cell.contact:
            debugging.note_origin(error, self.cell.contact, FAILURE, name, "the background")
        self._error = error
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__  # for %debug
        vars(sys)["last_exc"] = error

    def _apply(self, results: Results) -> None:
        """Apply the results to the notebook, update other pending cells' claims, and warn of lost changes."""
        namespace, claims, name = self._namespace, self.claims, self.cell.name
        self._extras, kept = results.extras, claims.kept()
        unsent = {each: why for each, why in results.left_out.items() if each.isidentifier() and each not in kept}
        is_kept = [each.claims.kept() for each in pending]
        lines = arrival.apply(results._replace(deleted=[*results.deleted, *unsent]), namespace, kept)
        assigned, is_later = {*results.bindings, *results.deleted, *unsent} - kept, False
        for other, kept_by_other in zip(pending, is_kept, strict=True):
            is_later |= other is self
            for each in assigned & other.claims.before.keys() - kept_by_other if is_later else ():
                other.claims.before[each] = namespace.get(each, _MISSING)
            other.claims.assigned_since |= set() if is_later else assigned
        self._restore_generators(results)
        lines += [f"`{each}` is unbound after {name}: {why}" for each, why in unsent.items()]
        if lines:
            print("\n".join(lines), file=sys.stderr)
        edits = [*results.deltas, *results.assignments, *results.replaced]
        if late := [edit[0] for edit in edits if id(edit[0]) in self.touched]:
            what = next((f"`{each}`" for each, value in namespace.items() if value is late[0]), None)
            words = f"{name.capitalize()} has changed {what or f'a {type(late[0]).__name__}'} in a way that its code"
            warn(
                LostChangeWarning(f"{words} did not show, and a later cell has used it meanwhile. Run that cell again.")
            )
        if (handover := results.extras.pop(HANDOVER, None)) and self._make_stopped:
            self._stopped = self._make_stopped(handover)

    def _restore_generators(self, results: Results) -> None:
        """Adopt the cell's generator states, except for a generator that the kernel has used meanwhile."""
        now, then = randomness.marks(), self.claims.generators
        used = {module for module in results.generators if module in then and now[module] != then[module]}
        randomness.restore({module: state for module, state in results.generators.items() if module not in used})
        for other in pending:
            other.claims.generators |= {key: mark for key, mark in randomness.marks().items() if mark != now.get(key)}
        if used:
            words = f"{self.cell.name.capitalize()} and a later cell have both drawn from the seeded `{min(used)}`"
            warn(
                LostChangeWarning(
                    f"{words}, so the later one got other numbers than if it had waited. "
                    "Run `%parallel wait` before the later cell."
                )
            )

    def _raise_once(self) -> None:
        """Raise the cell's error, if any, and clear it from every pending cell that shares it."""
        if error := self._error:
            for job in [each for each in pending if each._error is error]:
                job.forget_error()
            raise error

    def forget_error(self) -> None:
        """Drop the error of a cell whose results have arrived, so that no later cell waits for it or raises it."""
        if self.has_arrived:
            self._error, self.claims.changes, self.claims.before = None, {}, {}
            if self in pending:
                pending.remove(self)
