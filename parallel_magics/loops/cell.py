"""Finds the loops of a cell, refuses what the syntax alone rules out, and runs the cell."""

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from parallel_magics.errors import UnsafeLoop, hide_our_frames
from parallel_magics.loops import comprehensions
from parallel_magics.loops.remainder import blocks, remainder
from parallel_magics.loops.resumable import LoopJob
from parallel_magics.loops.usage import DEFINITIONS, callee, jumps, walk_scope
from parallel_magics.options import LoopOptions
from parallel_magics.pool.sources import without_bar

_OPAQUE = {
    **{
        name: f"calls {name}(), which hides the variables that it uses"
        for name in ("eval", "exec", "globals", "locals")
    },
    "get_ipython": "has a magic or a shell command, which only the kernel can run",
}
_serial = itertools.count()


@dataclass
class Site:
    """One loop or comprehension of a cell."""

    statement: ast.stmt
    loop: ast.For
    container: Callable[[], Any] | None = None  # makes a comprehension's result
    one_each: bool = False  # that is a list with one element for each item


class _Plain(ast.NodeTransformer):
    """The body runs inside a function, where a global takes no annotation and needs no declaring."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.AnnAssign) and node.value:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        if isinstance(node, ast.AnnAssign | ast.Global):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, DEFINITIONS) else self.generic_visit(node)


def find_sites(statements: list[ast.stmt]) -> Iterator[Site]:
    for statement in statements:
        if isinstance(statement, ast.For):
            body = [_Plain().visit(each) for each in copy.deepcopy(statement.body)]
            yield Site(statement, ast.copy_location(ast.For(statement.target, statement.iter, body, []), statement))
        elif isinstance(value := getattr(statement, "value", None), ast.ListComp | ast.SetComp | ast.DictComp):
            one_each = isinstance(value, ast.ListComp) and len(value.generators) == 1 and not value.generators[0].ifs
            yield Site(statement, *comprehensions.as_loop(value), one_each)
        for block in blocks(statement):
            yield from find_sites(block)


def refuse(tree: ast.Module, sites: list[Site], namespace: dict[str, Any], options: LoopOptions) -> None:
    """Raises `UnsafeLoop`."""
    for node in walk_scope(tree):
        if isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith):
            raise UnsafeLoop(f"Line {node.lineno} uses `await`, which %%parallel cannot run. Move it to another cell.")
    for site in sites:
        loop = site.loop
        if site.container:
            comprehensions.refuse_late_binding(site.statement.value)  # type: ignore[attr-defined]
        if any(isinstance(node, ast.Attribute | ast.Subscript) for node in ast.walk(loop.target)):
            raise UnsafeLoop(f"The target `{ast.unparse(loop.target)}` on line {loop.lineno} must be made of names.")
        for jump in jumps(loop.body):
            if isinstance(jump, ast.Break) and not options.allow_break:
                raise UnsafeLoop(
                    f"Line {jump.lineno} has a `break`, and later iterations may have started by then. "
                    "If that does no harm, add --allow-break."
                )
        for node in (node for statement in loop.body for node in ast.walk(statement)):
            if fault := _fault(node, namespace):
                raise UnsafeLoop(f"Line {node.lineno} {fault}. Move it out of the loop, or use --serial.")  # type: ignore[attr-defined]


def _fault(node: ast.AST, namespace: dict[str, Any]) -> str | None:
    if isinstance(node, ast.alias) and node.name == "*":
        return "has `import *`, which hides the variables that it sets"
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        return None
    name = "locals" if node.func.id in ("vars", "dir") and not node.args else node.func.id
    return _OPAQUE.get(name) if name == "get_ipython" or name not in namespace else None


def _unbarred(node: ast.expr, runner: str) -> ast.expr:
    """Pass each iterable that may be a tqdm bar through the runner, also inside `enumerate` and `zip`."""
    if isinstance(node, ast.Call) and callee(node) in ("enumerate", "zip") and isinstance(node.func, ast.Name):
        arguments = [each if isinstance(each, ast.Starred) else _unbarred(each, runner) for each in node.args]
        return ast.copy_location(ast.Call(node.func, arguments, node.keywords), node)
    method = ast.Attribute(ast.Name(runner, ast.Load()), "without_bar", ast.Load())
    return ast.copy_location(ast.Call(method, [node], []), node)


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

    def run(self, number: int, iterable: Iterable[Any]) -> Any:
        site, bars, self._bars = self._sites[number], self._bars, []
        try:
            rest = functools.partial(self._resume, number)
            job = self._job = LoopJob(site.loop, self._filename, self._namespace, self._options, iterable, rest)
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
        again = ast.Call(ast.Attribute(ast.Name(self.name, ast.Load()), "go_on", ast.Load()), call.args[:1], [])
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
        method = ast.Attribute(ast.Name(runner, ast.Load()), "run", ast.Load())
        call = ast.Call(method, [ast.Constant(number), _unbarred(site.loop.iter, runner)], [])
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
