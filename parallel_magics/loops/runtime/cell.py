"""Runs a cell, with a call in place of each of its loops."""

import ast
import functools
import itertools
from collections.abc import Iterable
from typing import Any

from parallel_magics.errors import hide_our_frames
from parallel_magics.jobs.input.sources import without_bar
from parallel_magics.loops.analysis.usage import callee
from parallel_magics.loops.planning.remainder import remainder
from parallel_magics.loops.planning.sites import Site, refuse
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.resumable import LoopJob
from parallel_magics.options import LoopOptions

_serial = itertools.count()


def _call(runner: str, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(runner, ast.Load()), method, ast.Load()), list(arguments), [])


def _unbarred(node: ast.expr, runner: str) -> ast.expr:
    """Pass each iterable that may be a tqdm bar through the runner, also inside `enumerate` and `zip`."""
    if isinstance(node, ast.Call) and callee(node) in ("enumerate", "zip") and isinstance(node.func, ast.Name):
        arguments = [each if isinstance(each, ast.Starred) else _unbarred(each, runner) for each in node.args]
        return ast.copy_location(ast.Call(node.func, arguments, node.keywords), node)
    return ast.copy_location(_call(runner, "without_bar", node), node)


class _Runner:
    """The cell's code calls this in place of each loop."""

    def __init__(
        self,
        sites: list[Site],
        filename: str,
        namespace: dict[str, Any],
        options: LoopOptions,
        borrowed: dict[str, Any],
    ) -> None:
        self._sites, self._filename, self._namespace, self._options = sites, filename, namespace, options
        self.name, self._borrowed = f"_pm_runner{next(_serial)}", borrowed
        self.statements: list[ast.stmt] = []  # with calls in place of the loops
        self.calls: list[ast.Call] = []
        self._bars: list[Any] = []
        self._job: LoopJob | None = None

    def without_bar(self, iterable: Any) -> Any:
        return without_bar(iterable, self._bars)

    def feed(self, iterable: Iterable[Any]) -> LoopFeed:
        """A call of its own, so that the iterable goes as in `for`: pandas copies on write while a view lives."""
        try:
            return LoopFeed(iterable, self._namespace)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def run(self, number: int, feed: LoopFeed) -> Any:
        site, bars, self._bars = self._sites[number], self._bars, []
        try:
            rest = functools.partial(self._resume, number)
            job = self._job = LoopJob(site.loop, self._filename, self._namespace, self._options, feed, rest)
            return job.start(bars, site.container and site.container(), site.one_each)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def go_on(self, number: int) -> Any:
        try:
            assert self._job is not None
            return self._job.go_on()
        except BaseException as error:
            hide_our_frames(error)
            raise

    def _resume(self, number: int, job: LoopJob, whole_cell: bool) -> Any:
        call, self._job = self.calls[number], job
        again = _call(self.name, "go_on", call.args[0])
        statements = remainder(self.statements, call, ast.copy_location(again, call), self._namespace, whole_cell)
        return self.execute(statements)

    def execute(self, statements: list[ast.stmt]) -> Any:
        """Returns the value of a last expression."""
        last, namespace, extras = statements[-1], self._namespace, {self.name: self, **self._borrowed}
        module = ast.fix_missing_locations(ast.Module(statements, []))
        module.body = statements[:-1] if isinstance(last, ast.Expr) else statements
        code = compile(module, self._filename, "exec")
        namespace.update(extras)
        try:
            exec(code, namespace)
            if isinstance(last, ast.Expr):
                return eval(compile(ast.Expression(last.value), self._filename, "eval"), namespace)
            return None
        except BaseException as error:
            if self._job:
                self._job.note_end_of_cell(error)
            raise
        finally:
            self._job = None
            for name in extras:
                namespace.pop(name, None)


def _rewrite(tree: ast.Module, sites: list[Site], runner: str) -> list[ast.Call]:
    calls = {}
    for number, site in enumerate(sites):
        call = _call(runner, "run", ast.Constant(number), _call(runner, "feed", _unbarred(site.loop.iter, runner)))
        call.lineno = call.end_lineno = site.statement.lineno
        call.col_offset = call.end_col_offset = 0
        calls[site.statement] = call

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            if node in calls and isinstance(node, ast.For):
                return ast.copy_location(ast.If(calls[node], node.orelse or [ast.Pass()], []), node)
            if node in calls:
                node.value = calls[node]
            return node

    Rewriter().visit(tree)
    return list(calls.values())


def run_cell(
    tree: ast.Module,
    sites: list[Site],
    filename: str,
    namespace: dict[str, Any],
    options: LoopOptions,
    borrowed: dict[str, Any],
) -> Any:
    """Returns the value of a last expression. The `borrowed` variables are in the namespace only meanwhile."""
    runner = _Runner(sites, filename, namespace, options, borrowed)
    if not options.job.serial:
        refuse(tree, sites, namespace, options)
        compile(tree, filename, "exec")  # a syntax error is reported as the user wrote it
        runner.calls, runner.statements = _rewrite(tree, sites, runner.name), tree.body
    return runner.execute(tree.body)
