"""Makes syntax from a template of text."""

import ast
import functools
from typing import Any


@functools.lru_cache(maxsize=256)
def _parse(template: str) -> list[ast.stmt]:
    return ast.parse(template).body


def fill(template: str, at: Any, **parts: Any) -> list[ast.stmt]:
    """Return statements from a template, placed at the line of `at`. A name in capitals stands for one of `parts`."""
    place = {"lineno": at.lineno, "end_lineno": at.lineno, "col_offset": 0, "end_col_offset": 0}

    def made(node: Any) -> Any:
        """Return a new copy of a part of the template, with `parts` filled in."""
        if isinstance(node, list):
            return [part for each in map(made, node) for part in (each if isinstance(each, list) else [each])]
        if not isinstance(node, ast.AST) or not (node._fields or node._attributes):
            return node
        if isinstance(node, ast.Name) and node.id in parts:
            return parts[node.id]
        fields = {name: made(getattr(node, name)) for name in node._fields}
        if isinstance(node, ast.Expr) and isinstance(fields["value"], list):
            return fields["value"]
        return type(node)(**fields, **(place if node._attributes else {}))

    return list(made(_parse(template)))


def expression(template: str, at: Any, **parts: Any) -> Any:
    """Return one expression from a template, as `fill` does for statements."""
    [statement] = fill(f"({template},)", at, **parts)
    return statement.value.elts[0]  # type: ignore[attr-defined]
