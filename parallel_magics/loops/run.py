"""Runs one loop: plans it, starts its job, and applies the iterations as they finish."""

import ast
import math
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from parallel_magics.errors import LostChangeWarning, describe_item, warn
from parallel_magics.loops import calls, finals, programs
from parallel_magics.loops.facts import Facts
from parallel_magics.loops.guards import Guards
from parallel_magics.loops.holes import text_of
from parallel_magics.loops.iterable import Reach, reach_of
from parallel_magics.loops.pending import LoopFeed
from parallel_magics.loops.plan import Plan, make_plan
from parallel_magics.loops.playback import Playback
from parallel_magics.loops.task import BODY, LoopTask
from parallel_magics.loops.usage import callee, jumps, target_names, walk_scope
from parallel_magics.options import LoopOptions
from parallel_magics.pool import default
from parallel_magics.pool.job import Consumer, Job
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.shared import SharedData

_NOTICE_AFTER = 0.2


def run_loop(
    loop: ast.For,
    filename: str,
    iterable: Iterable[Any],
    namespace: dict[str, Any],
    options: LoopOptions,
    bars: list[Any],
) -> bool:
    """Returns False if the loop ended by `break`."""
    iterator = iter(iterable)
    reach, feed = reach_of(iterator, namespace), LoopFeed(iterable, iterator)
    if not (ahead := feed.peek()):
        for bar in bars:
            bar.close()
        if feed.error:
            raise feed.error
        return True
    lazy = isinstance(ahead[0], Iterator) and not isinstance(loop.target, ast.Name)
    first = {} if lazy else _bound_targets(loop, filename, ahead[0])  # unpacking would use an iterator up
    first = {name: value for name, value in first.items() if value is not None}  # None says nothing of the rest
    plan = make_plan(loop, Facts(namespace, first), options, reach)
    _warn_of_settings(plan, filename)
    return _Run(plan, filename, feed, namespace, options, bars, reach).run()


def _warn_of_settings(plan: Plan, filename: str) -> None:
    """The worker's code holds steps in place of the ordered statements, so this sees only what workers run."""
    for call in walk_scope(*plan.body):
        if isinstance(call, ast.Call) and callee(call) in calls.SETTERS:
            message = (
                f"`{ast.unparse(call.func)}` on line {call.lineno} changes a setting in one worker: not in the "
                "notebook, nor for every later iteration. If that matters, set it before the loop."
            )
            warn(LostChangeWarning(message), (filename, call.lineno))


def _bound_targets(loop: ast.For, filename: str, item: object) -> dict[str, Any]:
    variables = {"_pm_item": item}
    exec(programs.binding_code(loop, filename), {}, variables)
    return {name: variables[name] for name in target_names(loop.target)}


def _make_task(plan: Plan, history: int) -> LoopTask:
    labels = {len(plan.steps) + 1: tuple(plan.handed_over)}
    for number, step in enumerate(plan.steps, 1):
        error = ["the exception"] * (step.prelude is not None)
        labels[number] = (
            *(text_of(hole, plan.slots.texts()) for hole in step.holes),
            *error,
            *programs.exports(step, plan),
        )
    settled = {number for number, step in enumerate(plan.steps, 1) if step.settled} | {len(plan.steps) + 1}
    local = frozenset(plan.bound - plan.private)
    return LoopTask(local, tuple(plan.temporaries), history, plan.careful, frozenset(settled), labels)


class _Run:
    def __init__(
        self,
        plan: Plan,
        filename: str,
        feed: LoopFeed,
        namespace: dict[str, Any],
        options: LoopOptions,
        bars: list[Any],
        reach: Reach,
    ) -> None:
        self._plan, self._filename, self._feed, self._namespace = plan, filename, feed, namespace
        self._breaks = any(isinstance(jump, ast.Break) for jump in jumps(plan.loop.body))
        # A `break` is seen late, so workers must still have the temporaries of every iteration in flight.
        window = max(64, 4 * default.pool.shape(options.job)[0]) if self._breaks and plan.temporaries else None
        task = _make_task(plan, history=(window or 1) + 1)
        feed.single, feed.watches = window is not None, True
        if not plan.whole_item:
            feed.prepare_with(FunctionType(programs.preparing_code(plan, filename), namespace), plan.slots, namespace)
        code = programs.worker_code(plan, filename)
        shared = SharedData(namespace, task.local, plan.carried.keys() - plan.bound)
        names = names_in(code)
        shared.add({BODY: code}, names._replace(read=(names.read - plan.carried.keys()) | plan.private))
        self._guards = guards = Guards(plan, shared, reach, feed.stored)
        consumer = Consumer(f"Loop on line {plan.loop.lineno}", True, True, window, True, True, bars=bars)
        consumer.live_offset = math.inf if plan.quiet and not self._breaks else 0
        consumer.on_batch, consumer.on_change, consumer.on_wait = (
            guards.on_batch,
            guards.on_worker_change,
            self._tell,
        )
        self._job = Job(task, feed, shared, options.job, consumer)
        self._playback = Playback(plan, filename, self._job, guards)
        self._failed_at: float | None = None

    def run(self) -> bool:
        job, playback = self._job, self._playback
        scratch = {name: self._namespace[name] for name in self._plan.private}
        failing_line = None
        try:
            self._play()
        except BaseException as error:
            lines = [
                line
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_code.co_filename == self._filename
            ]
            failing_line = lines[0] if lines and playback.in_iteration else None
            job.failure = None
            raise
        finally:
            try:
                job.halt()
                self._fetch_temporaries(failing_line)
            finally:
                self._namespace.update(scratch)
                job.failure = None if playback.broke else job.failure
                job.finish(playback.position)
        if job.failure:
            for item in job.failure.item:
                with suppress(Exception):  # that may be the very failure
                    self._namespace.update(_bound_targets(self._plan.loop, self._filename, item))
            raise job.failure.error
        self._guards.check_shared(force=True)
        return not playback.broke

    def _play(self) -> None:
        job, playback = self._job, self._playback
        playing = False
        try:
            for piece in job.pieces():
                playing = True
                playback.play(piece, self._attend)
                playing = False
                if playback.broke:
                    return
        except KeyboardInterrupt:
            for piece in job.leftovers() if not playing else ():
                playback.play(piece, lambda: None)
                if playback.broke:
                    break
            raise

    def _attend(self) -> None:
        self._feed.applied(self._playback.position)
        self._job.poll()

    def _tell(self) -> None:
        """While earlier iterations finish, say that a later one has failed."""
        failure, now = self._job.failure, time.monotonic()
        if failure and failure.item and not self._breaks:
            self._failed_at = self._failed_at or now
            if now - self._failed_at > _NOTICE_AFTER:
                self._failed_at = math.inf
                what = f"{type(failure.error).__name__}: {str(failure.error).partition(chr(10))[0][:200]}"
                item = describe_item(failure.index, failure.item[0])
                print(f"{what}, in {item}. It is raised once the earlier iterations finish.", file=sys.stderr)

    def _fetch_temporaries(self, failing_line: int | None) -> None:
        """After an error in the kernel's side, its iteration counts as far as that line."""
        plan, last = self._plan, self._playback.position - 1
        limits = dict.fromkeys(plan.temporaries, last)
        if failing_line is not None:
            stores = [node for node in walk_scope(*plan.loop.body) if isinstance(getattr(node, "ctx", None), ast.Store)]
            later = {node.id for node in stores if isinstance(node, ast.Name) and node.lineno >= failing_line}
            limits = {name: last if name in later else last + 1 for name in limits}
        if limits := {name: limit for name, limit in limits.items() if limit >= 0}:
            finals.fetch(self._job, limits)
