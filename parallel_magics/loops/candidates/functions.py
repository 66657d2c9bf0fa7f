"""Puts hooks around a function's repeated work."""

import ast
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from parallel_magics.loops.planning.forms import LoopSyntax, with_hooks
from parallel_magics.loops.planning.generators import as_listing
from parallel_magics.transfer.recompiling import source_of, with_constants

_MARK = "\0place "  # with its number, it is the constant that stands for a place


class Rewritten(NamedTuple):
    """A function's code, with marks for its places."""

    code: CodeType
    forms: list[LoopSyntax]
    syntax: ast.AST

    def with_places(self, candidates: Sequence[object], original: CodeType) -> CodeType:
        return with_constants(self.code, {f"{_MARK}{number}": each for number, each in enumerate(candidates)}, original)


@functools.lru_cache(maxsize=512)
def rewritten(code: CodeType, filename: str, lists: bool = False) -> Rewritten | None:
    """None if the function cannot be compiled again. One that `lists` returns at once what it would have yielded."""
    if not (source := source_of(code, filename)) or isinstance(source.node, ast.AsyncFunctionDef):
        return None
    forms: list[LoopSyntax] = []

    def hook(form: LoopSyntax) -> ast.expr:
        forms.append(form)
        return ast.Constant(f"{_MARK}{len(forms) - 1}")

    body = as_listing(source.body) if lists else source.body
    made = source.compiled_with(with_hooks(body, hook)) if body else None
    return made and Rewritten(made, forms, ast.Module([], []) if isinstance(source.node, ast.Lambda) else source.node)
