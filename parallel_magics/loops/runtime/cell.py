"""Runs a `%%parallel` cell, after replacing each of its loops with a call that runs the loop as a job."""

import abc
import ast
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from parallel_magics.errors import hide_our_frames
from parallel_magics.jobs import failures, latest
from parallel_magics.jobs.input.sources import without_bar
from parallel_magics.jobs.job import Job
from parallel_magics.loops.analysis.usage import callee, usage
from parallel_magics.loops.planning import awaits, mending
from parallel_magics.loops.planning.remainder import remainder
from parallel_magics.loops.planning.sites import Site
from parallel_magics.loops.runtime import threads
from parallel_magics.loops.runtime.consumer import LoopConsumer
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.loop import Hooks, Loop
from parallel_magics.loops.runtime.stopped import Handover, consumer_of, handover_of, stopped_loops
from parallel_magics.loops.runtime.unbegun import note_unbegun
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.options import LoopOptions
from parallel_magics.pool import interrupts

_serial = itertools.count()


def _call(runner: str, method: str, *arguments: ast.expr) -> ast.Call:
    """Return the syntax of `runner.method(*arguments)`."""
    return ast.Call(ast.Attribute(ast.Name(runner, ast.Load()), method, ast.Load()), list(arguments), [])


def _unbarred(node: ast.expr, runner: str) -> ast.expr:
    """Wrap each iterable that may be a tqdm bar in a call of `Cell.without_bar`, also inside `enumerate` and `zip`."""
    if isinstance(node, ast.Call) and callee(node) in ("enumerate", "zip") and isinstance(node.func, ast.Name):
        arguments = [each if isinstance(each, ast.Starred) else _unbarred(each, runner) for each in node.args]
        return ast.copy_location(ast.Call(node.func, arguments, node.keywords), node)
    return ast.copy_location(_call(runner, "without_bar", node), node)


def _rewrite(tree: ast.Module, sites: list[Site], runner: str) -> list[ast.Call]:
    """Replace each loop in `tree` with a call of `run` on the variable named by `runner`, and return those calls."""
    calls = {}
    for number, site in enumerate(sites):
        call = _call(runner, "run", ast.Constant(number), _call(runner, "feed", _unbarred(site.loop.iter, runner)))
        call.lineno = call.end_lineno = site.statement.lineno
        call.col_offset = call.end_col_offset = 0
        vars(call)["is_ours"] = True
        calls[site.statement] = call

    class Rewriter(ast.NodeTransformer):
        """Puts each call in place of its loop."""

        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            if node in calls and isinstance(node, ast.For):
                return ast.copy_location(
                    ast.If(calls[node], node.orelse or [ast.copy_location(ast.Pass(), node)], []), node
                )
            if node in calls:
                node.value = calls[node]
            return node

    Rewriter().visit(tree)
    return list(calls.values())


class Cell(abc.ABC):
    """The code of a `%%parallel` cell.

    While the cell runs, this object is in the notebook's namespace, and the rewritten code calls it for each loop.
    """

    def __init__(
        self,
        tree: ast.Module,
        sites: list[Site],
        filename: str,
        namespace: dict[str, Any],
        options: LoopOptions,
        caller: dict[str, Any],
    ) -> None:
        """Rewrite the cell's loops. If the magic is used inside a function, `caller` holds the locals that it reads."""
        self.sites, self.filename, self.namespace, self.options = sites, filename, namespace, options
        self._name, self._caller = f"_pm_runner{next(_serial)}", caller
        self._hooks = self._make_hooks()
        self._tree, self._calls = tree, list[ast.Call]()
        # The tqdm bars that were taken off the next loop's iterable.
        self._bars: list[Any] = []
        self.on_iteration: Callable[[], object] = lambda: None  # a background cell saves its progress here
        self._job: Job | None = None  # the job of the loop that the cell has reached
        self._raised: BaseException | None = None  # the exception that this loop raised
        if not self._is_plain:
            awaits.compiled(tree, filename)  # report any syntax error against the user's code, before it is rewritten
            self._rewrite()

    @abc.abstractmethod
    def _make_hooks(self) -> Hooks:
        """Return the object that finds candidate loops in the statements that the kernel runs."""

    def _rewrite(self) -> None:
        """Replace the cell's loops, in its syntax tree, with calls of `run`."""
        self._calls = _rewrite(self._tree, self.sites, self._name)

    @property
    def _is_plain(self) -> bool:
        """Whether the cell runs exactly as written, because of `--serial`."""
        return self.options.job.serial and not (self.options.resume or self.options.job.rate)

    def start(self) -> Any:
        """Run the cell, or resume it with `--resume`.

        Return the value of its last statement, if that is an expression.
        """
        if self.options.resume:
            return self._take_over()
        before = latest.last_job()
        filled = (mending.outputs(site) for site in self.sites)
        stopped_loops.begin_cell(self.sites, usage(*self._tree.body).binds.union(*filled))
        try:
            if self._is_plain:
                interrupts.stop_waiting()
            return self._execute(self._tree.body)
        except KeyboardInterrupt as interrupt:
            if latest.last_job() is before:
                note_unbegun(failures.cell_name(self.filename), interrupt, again=None)
            raise

    def _take_over(self) -> Any:
        """Resume the stopped loop, using this cell's version of its code and options."""
        job, number = self.find_stopped()
        consumer = consumer_of(job)
        loop = consumer.loop
        loop.site, loop.filename, loop.name = self.sites[number], self.filename, self._name_of(number)
        loop.options, loop.hooks, loop.learnt = self.options, self._hooks, {}
        consumer.cell, consumer.stopped_cell = self, True
        consumer.note_text()
        return job.go_on(self.options.job)

    def find_stopped(self) -> tuple[Job, int]:
        """Return the job of the stopped loop that this cell resumes, and that loop's number in this cell.

        Also tell the user what the resume will skip.
        """
        (job := stopped_loops.for_resume(self.sites)).check_resumable()
        consumer = consumer_of(job)
        assert isinstance(consumer.cell, Cell)
        earlier, loop = consumer.cell, consumer.loop
        number = mending.counterpart(earlier.sites, earlier._number_of(loop), self.sites)
        for line in mending.changed_above(earlier._above(earlier._number_of(loop)), self._above(number)):
            note = "but --resume skips the statements above the loop. If it matters, run it in a cell of its own."
            print(f"Line {line} has changed, {note}", file=sys.stderr)
        for name in sorted(mending.outputs(self.sites[number]) - mending.outputs(loop.site)):
            print(f"`{name}` is new in the loop, so it gets only the items that are left.", file=sys.stderr)
        if job.is_spent:
            print(
                "The loop had finished, so only the statements after it run. Without --resume it runs again.",
                file=sys.stderr,
            )
        return job, number

    def stopped_job(self, handover: Handover) -> Job:
        """Make the job of a loop that has stopped in another process, so that it can be resumed in this one."""
        feed = LoopFeed(items := iter(handover.rest), self.namespace, items, handover.position)
        feed.total, feed.was_iterator = handover.position + len(handover.rest), False
        job = self._new_job(handover.number, feed)
        job.ledger.feed = feed
        job.ledger.skip(handover.position)
        consumer_of(job).begin_with(handover.values)
        consumer_of(job).stopped_cell = True
        job.stop_unseen()
        stopped_loops.note(job)
        return job

    def handover(self) -> Handover | None:
        """Describe the loop that is running in this cell, or that stopped it, so that another process can resume it."""
        job = self._job or stopped_loops.latest()
        if not job or (consumer := consumer_of(job)).cell is not self:
            return None
        if job.life.is_over:
            if not consumer.stopped_cell:
                return None
            consumer.loop.take_back_iteration()
        return handover_of(job, self._number_of(consumer.loop))

    def between_iterations(self) -> None:
        """Call `on_iteration`, now that the variables are exactly as the applied iterations left them."""
        self.on_iteration()

    @property
    def values_so_far(self) -> dict[str, Any]:
        """The running comprehension's partial result, under each name that its statement will assign.

        A background cell answers `job.peek` from this, since those names are not assigned until the loop ends.
        """
        consumer = consumer_of(job) if (job := self._job) and not job.life.is_over else None
        if consumer is None or consumer.container is None:
            return {}
        return dict.fromkeys(usage(consumer.loop.site.statement).binds, consumer.container)

    def _number_of(self, loop: Loop) -> int:
        return next(number for number, site in enumerate(self.sites) if site is loop.site)

    def _name_of(self, number: int) -> str:
        """Return the name by which a store knows the loop with this number."""
        return f"{number}: {ast.unparse(self.sites[number].loop.target)}"

    def _above(self, number: int) -> list[ast.stmt]:
        """Return the statements above the loop with this number, which a resume skips."""
        return mending.statements_above(self._tree.body, self.sites[number], self._name)

    def without_bar(self, iterable: Any) -> Any:
        """Return the iterable inside a tqdm bar, and keep the bar for the loop's job. Return any other as it is."""
        return without_bar(iterable, self._bars)

    def feed(self, iterable: Iterable[Any]) -> LoopFeed:
        """Wrap a loop's iterable in a `LoopFeed`.

        This is a separate call from `run`, so that the iterable is released as early as in a `for` statement. That
        matters because pandas copies on write for as long as a view is alive.
        """
        try:
            return LoopFeed(iterable, self.namespace)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def run(self, number: int, feed: LoopFeed) -> Any:
        """Run the cell's loop with this number as a new job. The rewritten code calls this in place of the loop."""
        try:
            self._job = self._new_job(number, feed)
            return self.go_on()
        except BaseException as error:
            hide_our_frames(error)
            raise

    def _new_job(self, number: int, feed: LoopFeed) -> Job:
        bars, self._bars = self._bars, []
        loop = Loop(
            site=self.sites[number],
            filename=self.filename,
            name=self._name_of(number),
            variables=Variables(self.namespace, self._caller),
            options=self.options,
            hooks=self._hooks,
            feed=feed,
            is_explicit=True,
        )
        return Job(LoopConsumer(loop, self, bars), self.options.job)

    def go_on(self) -> Any:
        """Run the current loop's job, whether new or resumed, and remember it for a later `--resume`."""
        job = self._job
        assert job is not None and isinstance(job.consumer, LoopConsumer)
        try:
            outcome = job.consumer.run_loop(job)
            interrupts.checkpoint()  # raise a pending interrupt here, while the rest of the cell can be resumed
            return outcome
        except BaseException as error:
            self._raised = error
            hide_our_frames(error)
            raise
        finally:
            # A finished job must not displace an earlier one of this cell that still has failed items to retry.
            last = stopped_loops.latest()
            if not (job.is_spent and last and last is not job and last.ledger.failures and not last.refusal):
                stopped_loops.note(job)

    def resume(self, job: Job, whole: bool) -> Any:
        """Continue a stopped loop and then, with `whole`, run the rest of the cell."""
        assert isinstance(job.consumer, LoopConsumer)
        call = self._calls[self._number_of(job.consumer.loop)]
        self.options = dataclasses.replace(self.options, job=job.options)
        again = ast.copy_location(_call(self._name, "go_on"), call)
        statements = remainder(self._tree.body, call, again, self.namespace, whole)
        self._job = job
        return self._execute(statements)

    def _execute(self, body: list[ast.stmt]) -> Any:
        """Run statements in the notebook's namespace, and return the value of the last one if it is an expression."""
        if not body:
            return None
        last, namespace, extras = body[-1], self.namespace, {self._name: self}
        module = ast.fix_missing_locations(ast.Module(body, []))
        module.body = body[:-1] if isinstance(last, ast.Expr) else body
        try:
            code = awaits.compiled(module, self.filename)
            namespace.update(extras)
            threads.evaluate(code, namespace)
            if isinstance(last, ast.Expr):
                scope = namespace | self._caller if self._caller else namespace
                return threads.evaluate(awaits.compiled(ast.Expression(last.value), self.filename), scope)
            return None
        except BaseException as error:
            if self._job and isinstance(loop := self._job.consumer, LoopConsumer):
                loop.stopped_cell = error is self._raised  # otherwise the cell caught the loop's error and went on
                stopped_loops.note(self._job)
            raise
        finally:
            self._job = self._raised = None
            for name in extras:
                namespace.pop(name, None)
