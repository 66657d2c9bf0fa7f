"""A loop as a job that can be stopped and resumed."""

import ast
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

from parallel_magics.errors import ParallelError, ParallelWarning, UnsafeLoop, warn
from parallel_magics.jobs import failures
from parallel_magics.jobs.ledger import Ledger
from parallel_magics.jobs.record import Job
from parallel_magics.loops.planning import comprehensions
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.run import Loop, LoopRun, bound_targets
from parallel_magics.options import LoopOptions
from parallel_magics.pool.interrupts import Patient


class LoopJob(Job):
    def __init__(
        self,
        syntax: ast.For,
        filename: str,
        namespace: dict[str, Any],
        options: LoopOptions,
        feed: LoopFeed,
        in_cell: Callable[["LoopJob", bool], Any],
    ) -> None:
        """`in_cell` calls `go_on` in the loop's place, and then, if told so, runs the rest of the cell."""
        feed.line = syntax.lineno
        self._loop = Loop(syntax, filename, namespace, options, feed, Ledger(feed))
        super().__init__(self._loop.label, self._loop.ledger.timeline)
        self._in_cell, self._failures = in_cell, self._loop.ledger.failures
        self._container: Any = None  # a comprehension's result
        self._one_each = False
        self._values: dict[int, Any] | list[Any] = []  # those of a comprehension with one for each item
        self._applied = 0
        self._stopped_by: BaseException | None = None
        self._stopped_cell = False
        self._refusal: str | None = None
        self._end: Literal["input", "break"] | None = None  # once no further iteration is due

    @property
    def results(self) -> dict[int, Any]:
        """An iteration has no value, unless it makes one element of a list."""
        if isinstance(self._values, dict):
            return dict(sorted(self._values.items()))
        applied = (index for index in range(self._applied) if index not in self._failures)
        return dict(zip(applied, self._values, strict=False)) if self._one_each else dict.fromkeys(applied)

    def start(self, bars: list[Any], container: Any, one_each: bool) -> Any:
        """Returns the comprehension's result, or else False if the loop ended by `break`."""
        loop, self._container, self._one_each = self._loop, container, one_each
        if not (ahead := loop.feed.peek()) and loop.feed.error is None:
            for bar in bars:
                bar.close()
            self._end = "input"
            with self._running():
                return self._outcome()
        if not ahead and loop.options.job.errors == "raise":
            raise loop.feed.error  # type: ignore[misc]
        # Unpacking would use an iterator up. And None says nothing of the other items.
        if ahead and (not isinstance(ahead[0], Iterator) or isinstance(loop.syntax.target, ast.Name)):
            try:
                loop.first = bound_targets(loop.syntax, loop.filename, ahead[0])
            except Exception:
                if loop.options.job.errors == "raise":
                    raise
            loop.first = {name: value for name, value in loop.first.items() if value is not None}
        return self._run(bars)

    def note_end_of_cell(self, error: BaseException) -> None:
        """If the cell caught the loop's exception, it has gone on by itself."""
        self._stopped_cell = error is self._stopped_by
        self._stopped_by = None

    def _is_spent(self) -> bool:
        return bool(self._end) and not self._failures and not self._stopped_cell

    def _resume(self) -> Any:
        if self._refusal:
            raise ParallelError(self._refusal)
        if self._is_spent():
            return self._container
        whole_cell, self._stopped_cell = self._stopped_cell, False
        try:
            return self._in_cell(self, whole_cell)
        except BaseException:
            self._stopped_cell |= whole_cell and not self._end
            raise

    def go_on(self) -> Any:
        loop = self._loop
        if self._end and not self._failures:
            return self._outcome()
        if loop.half_applied is not None:
            message = (
                f"Iteration {loop.half_applied} was stopped in the kernel, and now runs again from its first line. "
                "What its earlier lines did, they do twice."
            )
            warn(ParallelWarning(message), (loop.filename, loop.syntax.lineno))
        if self._end:
            print("The iterations that were left out run now, after the others.", file=sys.stderr)
        return self._run([])

    def _run(self, bars: list[Any]) -> Any:
        loop, again, owed = self._loop, bool(self._end), set(self._failures)
        known = self.results if again and self._one_each else None
        if self._container is not None:
            loop.namespace[comprehensions.RESULT] = self._container
        try:
            run = LoopRun(loop, bars, again)
            loop.half_applied = None
            try:
                with self._running(), Patient():
                    run.run()
                    self._end = "input"
            except BaseException as error:
                self._stopped_by = error
                if isinstance(error, UnsafeLoop):
                    self._refusal = "This loop was refused while it ran. Mend it as the message says, and run its cell."
                raise
            finally:
                self._end = "break" if run.broke else self._end
                self._note_results(known, owed)
        finally:
            loop.namespace.pop(comprehensions.RESULT, None)
        if self._failures:
            failures.list_failures(self._label, self.failures, self._applied, is_loop=True)
        if self._end == "break" and self._failures:
            self._refusal = "This loop has ended by `break`."
        if self._end == "break" or not self._failures:  # the last job need not keep the input alive
            loop.feed, loop.first = LoopFeed((), {}), {}
            loop.ledger, loop.waiting = Ledger(loop.feed), {}
        return self._outcome()

    def _note_results(self, known: dict[int, Any] | None, owed: set[int]) -> None:
        position = self._loop.ledger.position
        self._applied = max(self._applied, position)
        if known is not None:  # the late elements belong in their items' places
            late = [index for index in sorted(owed) if index < position and index not in self._failures]
            self._values = known | dict(zip(late, self._container[len(known) :], strict=False))
            self._container[:] = self.results.values()
        elif self._one_each:
            self._values = list(self._container)

    def _outcome(self) -> Any:
        return self._end != "break" if self._container is None else self._container
