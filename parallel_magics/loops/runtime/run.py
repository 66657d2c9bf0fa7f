"""One run of a loop: plans it, starts its job, and applies the iterations as they finish."""

import ast
import math
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from parallel_magics.errors import LostChangeWarning, SerialLoopWarning, describe_item, headline, warn
from parallel_magics.jobs import failures, pools
from parallel_magics.jobs.job import ActiveJob, Consumer
from parallel_magics.jobs.ledger import Ledger
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, jumps, target_names, walk_scope
from parallel_magics.loops.planning import programs
from parallel_magics.loops.planning.plan import Plan, make_plan
from parallel_magics.loops.planning.subexpressions import text_of
from parallel_magics.loops.runtime import finals
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.guards import Guards
from parallel_magics.loops.runtime.playback import SERIAL_AFTER, Playback
from parallel_magics.loops.worker.task import BODY, LoopTask
from parallel_magics.options import LoopOptions
from parallel_magics.transfer.names import names_in

_NOTICE_AFTER = 0.2
_LEFTOVER_SECONDS = 0.15  # after an interrupt; what takes longer to apply waits for a resume


@dataclass
class Loop:
    """What lasts from one run of a loop to the next."""

    syntax: ast.For
    filename: str
    namespace: dict[str, Any]
    options: LoopOptions
    feed: LoopFeed
    ledger: Ledger
    first: dict[str, Any] = field(default_factory=dict)  # the targets, as the first item binds them
    program: object = None  # what the records in the ledger were made by
    waiting: dict[str, finals.Final] = field(default_factory=dict)  # the temporaries that go with those records
    half_applied: int | None = None  # the iteration that the kernel's side was stopped in

    @property
    def label(self) -> str:
        cell, line = failures.cell_name(self.filename), self.syntax.lineno
        return f"Loop in {cell}, line {line}" if cell else f"Loop on line {line}"


class _OutOfTime(Exception):
    pass


def _warn_of_settings(plan: Plan, filename: str) -> None:
    """The worker's code holds steps in place of the ordered statements, so this sees only what workers run."""
    for call in walk_scope(*plan.body):
        if isinstance(call, ast.Call) and callee(call) in calls.SETTERS:
            message = (
                f"`{ast.unparse(call.func)}` on line {call.lineno} changes a setting in one worker: not in the "
                "notebook, nor for every later iteration. If that matters, set it before the loop."
            )
            warn(LostChangeWarning(message), (filename, call.lineno))


def bound_targets(loop: ast.For, filename: str, item: object) -> dict[str, Any]:
    variables = {"_pm_item": item}
    exec(programs.binding_code(loop, filename), {}, variables)
    return {name: variables[name] for name in target_names(loop.target)}


def _make_task(plan: Plan, history: int) -> LoopTask:
    labels = {len(plan.steps) + 1: tuple(plan.handed_over)}
    for number, step in enumerate(plan.steps, 1):
        error = ["the exception"] * (step.prelude is not None)
        labels[number] = (
            *(text_of(subexpression, plan.slots.texts()) for subexpression in step.subexpressions),
            *error,
            *programs.exports(step, plan),
        )
    settled = {number for number, step in enumerate(plan.steps, 1) if step.settled} | {len(plan.steps) + 1}
    local = frozenset(plan.bound - plan.private)
    return LoopTask(local, tuple(plan.temporaries), history, plan.careful, frozenset(settled), labels)


class LoopRun:
    def __init__(self, loop: Loop, bars: list[Any], again: bool = False) -> None:
        """With `again`, the iterations that were left out run too."""
        self._loop, self._namespace, namespace = loop, loop.namespace, loop.namespace
        options, filename, feed = loop.options.job, loop.filename, loop.feed
        self._plan = plan = make_plan(loop.syntax, Facts(namespace, loop.first), loop.options, loop.feed.reach)
        _warn_of_settings(plan, filename)
        choice = pools.choose_pool(options)
        self._breaks = any(isinstance(jump, ast.Break) for jump in jumps(plan.loop.body))
        # A `break` is seen late, so workers must still have the temporaries of every iteration in flight.
        window = max(64, 4 * choice.workers) if self._breaks and plan.temporaries else None
        task = _make_task(plan, history=(window or 1) + 1)
        code = programs.worker_code(plan, filename)
        shared = choice.shared_data(namespace, task.local, plan.carried.keys() - plan.bound)
        names = names_in(code)
        shared.add({BODY: code}, names._replace(read=(names.read - plan.carried.keys()) | plan.private))
        self._guards = guards = Guards(plan, shared, loop.feed.reach, feed.stored)
        if loop.program is not None:
            self._rewind(same_plan=loop.program == code, again=again)
        loop.program, feed.single, feed.bounded = code, window is not None, True
        if not plan.whole_item:
            feed.prepare_with(FunctionType(programs.preparing_code(plan, filename), namespace), plan.slots, namespace)
        consumer = Consumer(loop.label, True, window, shows_output=True, is_loop=True, bars=bars)
        consumer.live_offset = math.inf if plan.quiet and not self._breaks else 0
        consumer.on_packet, consumer.on_change, consumer.on_wait = guards.on_packet, guards.on_worker_change, self._tell
        self._job = ActiveJob(task, loop.ledger, shared, choice, options, consumer)
        self._playback = Playback(plan, filename, task, self._job, guards, options.errors == "continue")
        self._failed_at: float | None = None
        self._warn_at = time.perf_counter() + SERIAL_AFTER

    def _rewind(self, same_plan: bool, again: bool) -> None:
        """Records from before a resume are of use only if today's definitions split the loop as those did."""
        loop = self._loop
        loop.ledger.rewind(same_plan, again)
        if not loop.ledger.pieces:
            loop.waiting = {}
            loop.feed.forget_plan()

    def run(self) -> None:
        job, playback, ledger = self._job, self._playback, self._loop.ledger
        scratch = {name: self._namespace[name] for name in self._plan.private}
        try:
            try:
                self._play()
            except BaseException as error:
                frames = traceback.walk_tb(error.__traceback__)
                lines = [line for frame, line in frames if frame.f_code.co_filename == self._loop.filename]
                self._loop.half_applied = playback.position if playback.half_applied else None
                self._finish(scratch, lines[0] if lines and playback.in_iteration else None)
                raise
            self._finish(scratch, None)
            if job.error is not None and not playback.broke:
                with suppress(Exception):  # that may be the very failure
                    if job.failure:
                        self._namespace.update(bound_targets(self._plan.loop, self._loop.filename, job.failure.item))
                raise job.error
        except BaseException as error:
            ledger.pause()
            if isinstance(error, KeyboardInterrupt) or any(each.error is error for each in ledger.failures.values()):
                failures.advise_resume(error, ledger.done, job.feed.total, True, job.progress.lasted)
            raise
        self._guards.check_shared(force=True)

    def _finish(self, scratch: dict[str, Any], failing_line: int | None) -> None:
        job, ledger = self._job, self._loop.ledger
        try:
            job.halt()
            self._fetch_temporaries(failing_line)
        finally:
            self._namespace.update(scratch)
            job.finish(ledger.consumed)
            for index in [index for index in ledger.failures if self._playback.broke and index >= ledger.position]:
                del ledger.failures[index]

    def _play(self) -> None:
        job, playback = self._job, self._playback
        try:
            while not playback.broke and (piece := job.next_piece()):
                playback.play(piece, self._attend)
        except KeyboardInterrupt:
            job.hurried = True
            job.halt()
            if not playback.in_iteration:
                self._play_leftovers()
            raise

    def _play_leftovers(self) -> None:
        deadline, playback = time.perf_counter() + _LEFTOVER_SECONDS, self._playback

        def check_time() -> None:
            if time.perf_counter() + playback.seconds_each > deadline:
                raise _OutOfTime

        with suppress(_OutOfTime):
            while not playback.broke and (piece := self._job.ready_piece()):
                check_time()
                playback.play(piece, check_time)

    @property
    def broke(self) -> bool:
        return self._playback.broke

    def _attend(self) -> None:
        self._loop.feed.applied(self._playback.position)
        self._warn_of_waits()
        self._job.poll()

    def _warn_of_waits(self) -> None:
        feed = self._loop.feed
        if feed.lone_items and time.perf_counter() > self._warn_at:
            [(read, count)] = feed.lone_items.most_common(1)
            if count > max(2, feed.taken / 2):
                self._warn_at = math.inf
                message = (
                    f"The iterations run one at a time: `{ast.unparse(read)}` on line {read.lineno} reads what an "
                    "earlier one may write.\nDo the slow work that does not need it in a loop of its own."
                )
                warn(SerialLoopWarning(message), (self._loop.filename, read.lineno))

    def _tell(self) -> None:
        """While earlier iterations finish, say that a later one has failed."""
        self._loop.feed.applied(self._loop.ledger.position)
        failure, now = self._job.failure, time.perf_counter()
        if failure and not self._breaks:
            self._failed_at = self._failed_at or now
            if now - self._failed_at > _NOTICE_AFTER:
                self._failed_at = math.inf
                what, item = headline(failure.error), describe_item(failure.index, failure.item)
                what = what if item in what else f"{what}, in {item}."
                print(f"{what} It is raised once the earlier iterations finish.", file=sys.stderr)

    def _fetch_temporaries(self, failing_line: int | None) -> None:
        """After an error in the kernel's side, its iteration counts as far as that line."""
        plan, loop, last = self._plan, self._loop, self._playback.position - 1
        limits = dict.fromkeys(plan.temporaries, last)
        if failing_line is not None:
            stores = [node for node in walk_scope(*plan.loop.body) if isinstance(getattr(node, "ctx", None), ast.Store)]
            later = {node.id for node in stores if isinstance(node, ast.Name) and node.lineno >= failing_line}
            limits = {name: last if name in later else last + 1 for name in limits}
        limits = {name: limit for name, limit in limits.items() if limit >= 0}
        finals.apply(self._namespace, finals.with_earlier(finals.collect(self._job, limits), loop.waiting, limits))
        if loop.ledger.pieces and not self._playback.broke:
            limits = dict.fromkeys(plan.temporaries, max(piece.stop for piece in loop.ledger.pieces.values()) - 1)
            loop.waiting = finals.with_earlier(finals.collect(self._job, limits), loop.waiting, limits)
