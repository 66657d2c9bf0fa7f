"""One run of a loop as plain Python, in the kernel: one that is resumed with `serial`, or has no items."""

import ast
import copy
import dataclasses
import functools
from types import CodeType
from typing import Any

from parallel_magics.backends.kernel import Enough, KernelRun
from parallel_magics.jobs.ledger import Piece
from parallel_magics.jobs.run import Delivery, Kind, RunSpec
from parallel_magics.loops.planning import programs
from parallel_magics.loops.runtime.loop import Loop


class PlainLoop:
    """Runs each iteration whole, on the notebook's own variables, so that to run one is to apply it."""

    def __init__(self, loop: Loop, spec: RunSpec, bars: list[Any]) -> None:
        self._loop, self.program, self.broke = loop, object(), False
        self._inside = False  # the latest iteration has not come to its end
        loop.check_tape({ast.unparse(node) for node in ast.walk(loop.syntax)} if loop.tape.owed else ())
        once = spec._replace(options=dataclasses.replace(spec.options, retries=0))  # a try cannot be taken back
        self.run = KernelRun(once, Delivery(kind=Kind.LOOP, ordered=True, bars=bars), self._iterate)

    @functools.cached_property
    def _code(self) -> CodeType:
        loop = self._loop
        syntax = copy.copy(loop.syntax)
        syntax.body = loop.home.with_hooks(syntax.body)
        return programs.plain_code(syntax, loop.filename, loop.tape.owed)

    def begin(self) -> None:
        pass

    def _iterate(self, item: Any) -> None:
        self._inside = True
        self.broke = self._loop.run_plainly(item, self._code)
        self._inside = False
        if self.broke:
            raise Enough

    def take(self, piece: Piece) -> None:
        self.run.consume(piece)

    def wind_up(self, error: BaseException | None) -> None:
        while piece := self.run.ready_piece():
            self.run.consume(piece)
        if self._inside and self.run.ledger.position < self.run.feed.taken:
            self._loop.half_applied = self.run.ledger.position
