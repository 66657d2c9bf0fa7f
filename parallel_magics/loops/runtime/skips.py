"""Checks a worker's guess of whether an iteration is skipped."""

import ast
from typing import Any

from parallel_magics.jobs.run import Setback
from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.guesses import Skip
from parallel_magics.loops.planning.templates import fill
from parallel_magics.loops.runtime.variables import Variables


class SkipGuard:
    """Evaluates the test that skips an iteration on both the real variables and the workers' copies, and compares."""

    def __init__(self, skip: Skip, loop: ast.For, variables: Variables) -> None:
        template = "TARGET = _pm_item\nABOVE\n_pm_skips = True if TEST else False"
        statements = copied(fill(template, loop, TARGET=loop.target, ABOVE=skip.statements, TEST=skip.test))
        self._code = compile(ast.fix_missing_locations(ast.Module(statements, [])), "<skip>", "exec")
        self._skip, self._variables, name = skip, variables, min(skip.copies)
        why = f"line {skip.test.lineno} skips an item for what an earlier one has put in `{name}`"
        self._setback = Setback(why, "Take the repeated items out before the loop.", name)

    def check(self, item: object) -> Setback | None:
        """Return the reason why this item's iteration must not be applied, or None if it may be."""
        return None if self._outcome(item, {}) == self._outcome(item, self._skip.copies) is not None else self._setback

    def _outcome(self, item: object, copies: dict[str, Any]) -> object:
        """Return whether the test skips the item when `copies` replace the real variables, or None if it raises."""
        scope = {**self._variables.merged(), **copies, "_pm_item": item}
        try:
            exec(self._code, scope)
        except Exception:  # the kernel raises it when it runs the iteration
            return None
        return scope["_pm_skips"]
