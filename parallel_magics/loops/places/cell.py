"""A cell whose other repeated work is watched too, in its own statements and in the functions that they call."""

import ast
import functools
import sys
import threading
from contextlib import ExitStack
from types import FunctionType
from typing import Any

from parallel_magics.loops.analysis.usage import walk_scope
from parallel_magics.loops.places import joblib_, numpy_
from parallel_magics.loops.places.inside import LibraryPlaces
from parallel_magics.loops.places.sampler import Sampler
from parallel_magics.loops.places.search import Search
from parallel_magics.loops.planning import awaits, statements
from parallel_magics.loops.planning.forms import PASS
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.loops.planning.templates import fill
from parallel_magics.loops.runtime import foresight
from parallel_magics.loops.runtime.cell import Cell
from parallel_magics.transfer.origin import is_users


class SearchingCell(Cell):
    """While it runs, the notebook's functions that it calls have hooks. Afterwards they are as they were."""

    def _make_hooks(self) -> Search:
        self._search = Search(self.options, follows_calls=True)
        return self._search

    def _rewrite(self) -> None:
        self._followed, self._has_calls = list[list[ast.AST]](), False
        self._search.note_patches(awaits.compiled(self._tree, self.filename), self.namespace)
        if foresight.is_free(self.options.job) and not (self._caller or self.sites):
            self._tree.body = statements.with_loops(self._tree.body, self._is_users_function)
        super()._rewrite()
        self._tree.body = self._search.hooked(self._following(self._tree.body), self.filename)

    def _is_users_function(self, name: str) -> bool:
        function = self.namespace.get(name)
        is_defined_here = any(getattr(each, "name", None) == name for each in self._tree.body)
        return is_defined_here or (type(function) is FunctionType and is_users(function))

    def _following(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """A statement's calls are followed just before it runs, since those above it may define the functions."""
        made: list[ast.stmt] = []
        for statement in block:
            inner = [] if hasattr(statement, "holds_statements") else [each for each in blocks(statement) if each]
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
        self._search.follow(self._followed[number], self.namespace, self.namespace)

    def _execute(self, body: list[ast.stmt]) -> Any:
        if self._is_plain:
            return super()._execute(body)
        search, sampler = self._search, None
        search.options, search.thread = self.options, -1 if self.options.job.serial else threading.get_ident()
        with ExitStack() as undo:
            for name in PASS, statements.NUMBER, statements.VALUES:
                undo.callback(self.namespace.pop, name, None)
            undo.callback(search.close)
            search.wake()
            undo.callback((places := LibraryPlaces(search.new_place, self.namespace)).close)
            places.when_imported("joblib", functools.partial(joblib_.watch, places))
            if not self.options.job.keep:  # their numbers would move those of the places whose items are kept
                places.when_imported("numpy", functools.partial(numpy_.watch, places))
            if self._has_calls or search.places:
                undo.callback((sampler := Sampler(search, self.namespace)).stop)
            value = super()._execute(body)
        if sampler and not self.sites and self.options.job.progress and (line := sampler.verdict()):
            print(line, file=sys.stderr)
        return value
