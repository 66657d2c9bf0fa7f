"""A cell whose other repeated work is watched too, in its own statements and in the functions that they call."""

import ast
import dataclasses
import sys
import threading
from contextlib import ExitStack
from typing import Any

from parallel_magics.jobs import pools
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import walk_scope
from parallel_magics.loops.places.joblib_ import JoblibLoops
from parallel_magics.loops.places.place import Standing
from parallel_magics.loops.places.sampler import Sampler
from parallel_magics.loops.places.search import Search
from parallel_magics.loops.planning import awaits, nesting
from parallel_magics.loops.planning.forms import PASS
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.loops.planning.templates import fill
from parallel_magics.loops.runtime.cell import Cell
from parallel_magics.loops.runtime.loop import Loop
from parallel_magics.options import Options


class SearchingCell(Cell):
    """While it runs, the notebook's functions that it calls have hooks. Afterwards they are as they were."""

    def _rewrite(self) -> None:
        self._search, self._followed = Search(self.options), list[list[ast.AST]]()
        self._search.follows_calls = True
        self._borrowed = {**self._borrowed, self._search.name: self._search}
        self._has_calls = False
        self._search.note_patches(awaits.compiled(self._tree, self.filename), self.namespace)
        super()._rewrite()
        self._tree.body = self._search.hooked(self._following(self._tree.body), self.filename)

    def _following(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """A statement's calls are followed just before it runs, since those above it may define the functions."""
        made: list[ast.stmt] = []
        for statement in block:
            inner = [each for each in blocks(statement) if each]
            own = [part for part in ast.iter_child_nodes(statement) if not any(part in each for each in inner)]
            own = own if inner else [statement]
            calls = [node for node in walk_scope(*own) if isinstance(node, ast.Call) and not hasattr(node, "is_ours")]
            if any(not ast.unparse(call.func).startswith("_pm_") for call in calls):
                self._has_calls = True
                made += fill(f"{self._name}.follow({len(self._followed)})", statement)
                self._followed.append(list(own))
            for each in inner:
                each[:] = self._following(each)
            made.append(statement)
        return made

    def follow(self, number: int) -> None:
        self._search.follow(self._followed[number], self.namespace)

    def with_hooks(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        if self._is_plain or self.options.job.serial:
            return statements
        return self._search.with_hooks(statements, self.filename, self.namespace)

    def inner_jobs(self) -> int:
        return 0 if self._is_plain else self._search.jobs + self._search.sharing

    def shares_inside(self, loop: Loop, options: Options) -> bool:
        total, usual = (
            loop.feed.total,
            Options(workers=options.workers, threads=options.threads, progress=options.progress),
        )
        if options.io and not awaits.first_in(loop.syntax.body):
            usual = dataclasses.replace(usual, io=options.io, rate=options.rate, retries=options.retries)
        if options != usual or self.options.ordered or not total:
            return False
        if 2 * total > (options.io or pools.choose_pool(options).workers):
            return False
        facts = Facts(self.namespace, loop.first_targets(options))
        if not (inner := nesting.better_inner_loop(loop.syntax, facts, self.options, total)):
            return False
        self.with_hooks(loop.syntax.body)
        for place in self._search.places:
            if place.form.node is inner:
                place.standing = Standing.AWAITED
        return True

    def _execute(self, statements: list[ast.stmt]) -> Any:
        if self._is_plain:
            return super()._execute(statements)
        search, sampler = self._search, None
        search.options, search.thread = self.options, -1 if self.options.job.serial else threading.get_ident()
        with ExitStack() as undo:
            undo.callback(self.namespace.pop, PASS, None)
            undo.callback(search.close)
            search.wake()
            undo.callback(JoblibLoops(search.new_place, self.namespace).close)
            if self._has_calls or search.places:
                undo.callback((sampler := Sampler(search, self.namespace)).stop)
            value = super()._execute(statements)
        if sampler and not self.sites and self.options.job.progress and (line := sampler.verdict()):
            print(line, file=sys.stderr)
        return value
