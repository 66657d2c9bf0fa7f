"""The limits of planning: how often a body may be gone through, and how deeply Python lets our code be nested."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.usage import index_of, walk

_BLOCKS = (ast.For, ast.While, ast.Try, ast.TryStar, ast.ExceptHandler, ast.withitem, ast.comprehension)
_SAFE_BLOCKS = 4  # however these are nested, ours and theirs stay below Python's limit of 20
_SAFE_DEPTH = 50
_SPARE_NODES = 10_000


def spare_walks(body: list[ast.stmt]) -> int:
    """How often a search for a better plan may go through the body. Thus a long one costs no more than a short one."""
    return _SPARE_NODES // len(walk(*body))


def _deepest(body: list[ast.stmt]) -> list[ast.AST]:
    """The most deeply nested node, and all that hold it."""
    index = index_of(*body)
    return max((index.ancestors(walk(statement)[-1]) for statement in body), key=len, default=[])


def is_near_limits(body: list[ast.stmt]) -> bool:
    blocks = (sum(isinstance(node, _BLOCKS) for node in walk(statement)) for statement in body)
    return max(blocks) > _SAFE_BLOCKS or len(_deepest(body)) > _SAFE_DEPTH


@contextmanager
def within_limits(body: list[ast.stmt]) -> Iterator[None]:
    """Raise `UnsafeLoop` if work on these statements runs into one of Python's limits."""
    try:
        yield
    except SyntaxError as error:
        if "too many statically nested blocks" not in error.msg:
            raise
        raise UnsafeLoop(
            f"Line {error.lineno} is inside too many blocks: Python allows 20, and to share a loop adds a few. "
            "Move the innermost blocks into a function."
        ) from None
    except RecursionError:
        if len(nodes := _deepest(body)) <= _SAFE_DEPTH:
            raise
        line = next(node.lineno for node in nodes if isinstance(node, ast.stmt))
        raise UnsafeLoop(
            f"Line {line} is a chain of about {len(nodes)} operations or branches, which is too long to plan. "
            "Divide it into shorter statements, or move it into a function."
        ) from None
