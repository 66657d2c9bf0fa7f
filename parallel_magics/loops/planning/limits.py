"""Limits on planning: how often a loop's body may be walked, and how deeply Python lets generated code be nested."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.usage import index_of, walk

_SAFE_DEPTH = 50  # syntax up to this depth cannot be the cause of a `RecursionError`
_SPARE_NODES = 7000  # how many syntax nodes the extra walks of a body may visit in all


def spare_walks(body: list[ast.stmt]) -> int:
    """Return how many extra walks of the body a search for a better plan may make.

    A longer body gets fewer, so that the search costs no more than for a short one.
    """
    return _SPARE_NODES // len(walk(*body))


@contextmanager
def within_limits(body: list[ast.stmt]) -> Iterator[None]:
    """Raise `UnsafeLoop` if work on these statements runs into one of Python's limits."""
    try:
        yield
    except SyntaxError as error:
        if "too many statically nested blocks" not in error.msg:
            raise
        raise UnsafeLoop(
            f"Line {error.lineno} is inside too many blocks: Python limits them, and to share a loop adds a few. "
            "Move the innermost blocks into a function."
        ) from None
    except RecursionError:
        nodes = max((index_of(each).ancestors(walk(each)[-1]) for each in body), key=len)
        if len(nodes) <= _SAFE_DEPTH:
            raise
        line = next(node.lineno for node in nodes if isinstance(node, ast.stmt))
        raise UnsafeLoop(
            f"Line {line} is a chain of about {len(nodes)} operations or branches, which is too long to plan. "
            "Divide it into shorter statements, or move it into a function."
        ) from None
