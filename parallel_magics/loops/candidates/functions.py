"""Recompiles a function with hooks around its candidate loops."""

import ast
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from parallel_magics.loops.planning.forms import LoopSyntax, with_hooks
from parallel_magics.loops.planning.generators import as_listing
from parallel_magics.transfer.recompiling import source_of, with_constants

_MARK = "\0place "  # followed by a number, this is the placeholder for a candidate loop


class Rewritten(NamedTuple):
    """A function's recompiled code, with a placeholder constant for each candidate loop."""

    code: CodeType
    forms: list[LoopSyntax]
    syntax: ast.AST

    def with_candidates(self, candidates: Sequence[object], original: CodeType) -> CodeType:
        """Return the code with these objects in place of the placeholders."""
        return with_constants(self.code, {f"{_MARK}{number}": each for number, each in enumerate(candidates)}, original)


@functools.lru_cache(maxsize=512)
def rewritten(code: CodeType, filename: str, lists: bool = False) -> Rewritten | None:
    """Recompile a function's code with hooks, or return None if that is impossible.

    With `lists`, a generator function is changed to return at once all that it would have yielded.
    """
    if "locals" in code.co_names:  # it would see our variables, and we would change the dict that it gets
        return None
    if not (source := source_of(code, filename)) or isinstance(source.node, ast.AsyncFunctionDef):
        return None
    forms: list[LoopSyntax] = []

    def hook(form: LoopSyntax) -> ast.expr:
        forms.append(form)
        return ast.Constant(f"{_MARK}{len(forms) - 1}")

    body = as_listing(source.body) if lists else source.body
    made = source.compiled_with(with_hooks(body, hook)) if body else None
    return made and Rewritten(made, forms, ast.Module([], []) if isinstance(source.node, ast.Lambda) else source.node)
