"""Adds hooks to a cell's candidate loops, in its own statements and in the functions that they call."""

import ast
import builtins
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import FrameType, FunctionType
from typing import Any

from parallel_magics.jobs.reporting import output, rows
from parallel_magics.loops.analysis.usage import children, lookups, own_calls
from parallel_magics.loops.candidates.inside import LibraryLoops
from parallel_magics.loops.candidates.sampler import Sampler
from parallel_magics.loops.candidates.search import Search
from parallel_magics.loops.planning import statements
from parallel_magics.loops.planning.forms import PASS
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.loops.planning.templates import fill
from parallel_magics.loops.runtime import foresight
from parallel_magics.loops.runtime.cell import Cell
from parallel_magics.options import LoopOptions
from parallel_magics.telemetry.text import duration
from parallel_magics.transfer.origin import is_users

_WORTH_A_LINE = 1.0  # seconds in the kernel from which a cell prints why its work ran there


class CellHooks:
    """Finds the candidate loops of one cell while it runs. Both `%%parallel` and `%parallel on` use it."""

    def __init__(self, options: LoopOptions, namespace: dict[str, Any]) -> None:
        self.search, self._namespace = Search(options, follows_calls=True), namespace
        self._name = f"{self.search.name}_calls"
        self._followed: list[list[ast.AST]] = []  # the syntax of each statement that `follow` is called for
        # The cell's first statements, while they can define nothing. Their functions are hooked before the cell starts.
        self._opening, self._is_opening = list[ast.AST](), True
        self._has_calls = False
        self.cause: rows.Cause | None = None  # set at the end, if the cell was slow and ran mostly in the kernel
        self.seconds = self.kernel_seconds = 0.0

    def prepare(self, body: list[ast.stmt], joins_calls: bool) -> list[ast.stmt]:
        """Note whether the cell may patch a library, so that its jobs search for patches, and return its statements.

        With `joins_calls`, consecutive calls of the user's functions may become a loop, so that they run in parallel.
        """
        self.search.watch_for_patches(body, self._namespace)
        if not (joins_calls and foresight.matches_plain_python(self.search.options.job)):
            return body
        return statements.with_loops(body, functools.partial(self._is_users_function, body))

    def _is_users_function(self, body: list[ast.stmt], name: str) -> bool:
        function = self._namespace.get(name)
        is_defined_here = any(getattr(each, "name", None) == name for each in body)
        return is_defined_here or (type(function) is FunctionType and is_users(function))

    def hooked(self, body: list[ast.stmt], filename: str) -> list[ast.stmt]:
        """Return the statements with hooks. They can run only inside `running`."""
        return self.search.hooked(self._following(body), filename, may_recur=False)

    def _following(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """Insert a call of `follow` before each statement that makes calls.

        A statement's functions are hooked only just before it runs, since the statements above it may define them.
        """
        made: list[ast.stmt] = []
        for statement in block:
            inner = [] if hasattr(statement, "holds_statements") else [each for each in blocks(statement) if each]
            own: list[ast.AST] = [statement]
            if inner:
                own = [part for part in children(statement) if not any(part in each for each in inner)]
            calls = own_calls(*own)
            if self._is_opening:
                self._opening += own
            elif not all(getattr(lookups(call)[-1], "id", "").startswith("_pm_") for call in calls):
                made += fill("HOOKS.follow(NUMBER)", statement, HOOKS=self._name, NUMBER=len(self._followed))
                self._followed.append(own)
            self._is_opening &= isinstance(statement, ast.Assign) and not calls
            self._has_calls |= bool(calls) or isinstance(statement, ast.ClassDef)
            for each in inner:
                each[:] = self._following(each)
            made.append(statement)
        return made

    def follow(self, number: int) -> None:
        """Hook the functions that the next statement may call. The rewritten code calls this."""
        self.search.follow(self._followed[number], self._namespace, self._namespace)

    @contextmanager
    def running(self, options: LoopOptions, outside: FrameType, libraries: LibraryLoops) -> Iterator[None]:
        """Activate the hooks for the duration of a `with` block. The frames from `outside` up are not the cell's."""
        search, sampler, namespace, row = self.search, None, self._namespace, rows.of_cell()
        search.options, search.thread = options, -1 if options.job.serial else threading.get_ident()
        with ExitStack() as undo:
            undo.callback(self._close)
            # As builtins, these outlast a `%reset` in the cell, and `globals()` does not show them.
            vars(builtins).update({self._name: self, search.name: search})
            search.wake()
            libraries.begin_cell(search, namespace)
            undo.callback(libraries.end_cell)
            search.follow(self._opening, namespace, namespace)
            if self._has_calls or search.candidates:
                undo.callback((sampler := Sampler(search, namespace, outside)).stop)
            if row:
                row.is_parallel = True
            yield
        if sampler:
            self.cause, self.seconds, self.kernel_seconds = sampler.cause(), sampler.seconds, sampler.kernel_seconds
        if row and self.cause and not row.causes:
            row.causes.append(self.cause)

    def _close(self) -> None:
        """Close the search, and remove the variables that the hooks have needed."""
        try:
            self.search.close()
        finally:
            for name in self._name, self.search.name:
                vars(builtins).pop(name, None)
            for name in PASS, statements.NUMBER, statements.VALUES:
                self._namespace.pop(name, None)


class SearchingCell(Cell):
    """A `%%parallel` cell that also looks for candidate loops, besides running its own loops."""

    def _make_hooks(self) -> Search:
        self._cell_hooks = CellHooks(self.options, self.namespace)
        return self._cell_hooks.search

    def _rewrite(self) -> None:
        """Replace the cell's own loops with calls, and put hooks around its candidate loops."""
        tree, hooks = self._tree, self._cell_hooks
        tree.body = hooks.prepare(tree.body, joins_calls=not (self._caller or self.sites))
        super()._rewrite()
        tree.body = hooks.hooked(tree.body, self.filename)

    def _execute(self, body: list[ast.stmt]) -> Any:
        """Run the cell with its hooks active. If much of its time went to the kernel, print where and why."""
        if self._is_plain:
            if row := rows.of_cell():
                row.causes.append(rows.Cause(0.0, "line 1", "it has --serial", "Take that option off."))
            return super()._execute(body)
        libraries = LibraryLoops(self.options.job)
        with closing(libraries), self._cell_hooks.running(self.options, sys._getframe(), libraries):
            value = super()._execute(body)
        cause, is_told = self._cell_hooks.cause, self.options.job.progress and not (self.sites or output.is_relayed)
        if cause and is_told and self._cell_hooks.kernel_seconds >= _WORTH_A_LINE:
            share = f"{duration(cause.seconds)} of {duration(self._cell_hooks.seconds)}"
            words = ". ".join(filter(None, (cause.why, cause.advice))).rstrip(".")
            print(f"%%parallel: {share} went to {cause.where}, in the kernel: {words}.", file=sys.stderr)
        return value
